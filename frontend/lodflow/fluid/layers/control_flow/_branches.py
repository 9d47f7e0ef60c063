"""`cond`, `case`, `switch_case`, `Switch` and `IfElse`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers import nn, tensor
from lodflow.fluid.layers.control_flow import _blocks
from lodflow.fluid.layers.control_flow._conditions import equal
from lodflow_core.base import require_callable, trees
from lodflow_core.control import matching_leaves
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DTypeError, TraceError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import FLOAT_TYPES, VarType

__all__ = ["IfElse", "Switch", "case", "cond", "switch_case"]


Branch = Callable[[], Any]


def _conditional(op_name: str, condition: Variable, is_scalar: bool = True) -> Any:
    complete = functools.partial(
        _blocks.append_conditional, condition=condition, is_scalar=is_scalar
    )
    return _blocks.sub_block(op_name, complete)


def _branch_result(value: Any, parent: Block) -> Any:
    """Copy a branch's result into a variable that outlives the branch."""
    if not isinstance(value, Variable) or value.type == VarType.LOD_TENSOR_ARRAY:
        outlives = not isinstance(value, Variable) or value.block.idx <= parent.idx
        if outlives:
            return value
    return tensor.assign(value, parent.create_var(dtype=value.dtype, type=value.type))


def _traced_branch(condition: Variable, branch: Branch) -> Any:
    parent = default_main_program().current_block()
    with _conditional("cond", condition):
        leaves, tree = trees.flatten(branch())
        return trees.unflatten(tree, [_branch_result(each, parent) for each in leaves])


def _as_variable(value: Any, other: Any) -> Variable:
    if isinstance(value, int | float):
        plain = {bool: "bool", int: "int64"}.get(type(value), "float32")
        return tensor.fill_constant([1], getattr(other, "dtype", plain), value)
    return _blocks.require_variable("cond", "a branch's result", value)


@api
def select_input(inputs: list[Variable], mask: Variable) -> Variable:
    """The one of `inputs` at the index `mask` [1]."""
    block = default_main_program().current_block()
    out = block.create_var(dtype=inputs[0].dtype, type=inputs[0].type)
    block.append_op("select_input", {"X": inputs, "Mask": mask}, {"Out": out})
    return out


@api
def cond(
    pred: Variable,
    true_fn: Branch | None = None,
    false_fn: Branch | None = None,
    name: str | None = None,
) -> Any:
    """The result of `true_fn()` if `pred`, a bool [1], holds, and else that of `false_fn()`.

    Only the layers made inside the chosen function run. Both return the same nesting.
    """
    _blocks.require_condition("cond", pred)
    given = {"true_fn": true_fn, "false_fn": false_fn}
    require_callable("cond", **{key: each for key, each in given.items() if each is not None})
    if in_dygraph_mode():
        chosen = true_fn if pred.numpy().item() else false_fn
        return chosen() if chosen else None
    LayerHelper("cond", name=name)
    if_true = _traced_branch(pred, true_fn) if true_fn else None
    if_false = _traced_branch(nn.logical_not(pred), false_fn) if false_fn else None
    ours, tree = trees.flatten(if_true)
    fix = "return the same nesting from both functions, or nothing from either."
    theirs = matching_leaves("cond", "the result of false_fn", tree, if_false, fix)
    mask, results = tensor.cast(pred, "int32") if ours else pred, []
    for a, b in zip(ours, theirs, strict=True):
        is_same = a is b and not isinstance(a, int | float)
        pair = [] if is_same else [_as_variable(b, a), _as_variable(a, b)]
        results.append(a if is_same else select_input(pair, mask))
    return trees.unflatten(tree, results)


def _pairs(op_name: str, given: Any, example: str) -> list[tuple[Any, Branch]]:
    is_list = isinstance(given, list | tuple) and len(given) > 0
    if not is_list or not all(isinstance(x, list | tuple) and len(x) == 2 for x in given):
        raise ArgumentTypeError(f"{op_name} takes a list of pairs.", fix=f"give {example}.")
    for _, branch in given:
        require_callable(op_name, branch=branch)
    return list(given)


def _chain(op_name: str, pairs: list[tuple[Any, Branch]], default: Branch | None) -> Any:
    if default is None:
        *pairs, (_, default) = pairs
    require_callable(op_name, default=default)
    for pred, branch in reversed(pairs):
        default = functools.partial(cond, pred, branch, default)
    return default()


@api
def case(pred_fn_pairs: Any, default: Branch | None = None, name: str | None = None) -> Any:
    """The result of the first function whose condition holds; else of `default`, or the last."""
    LayerHelper("case", name=name)
    return _chain("case", _pairs("case", pred_fn_pairs, "[(condition, function), ...]"), default)


@api
def switch_case(
    branch_index: Variable, branch_fns: Any, default: Branch | None = None, name: str | None = None
) -> Any:
    """The result of the function at `branch_index` [1]; else of `default`, or the highest.

    `branch_fns` is a list of functions, a list of `(index, function)`, or a dict.
    """
    LayerHelper("switch_case", name=name)
    if _blocks.require_variable("switch_case", "the index", branch_index).dtype in FLOAT_TYPES:
        raise DTypeError("switch_case: the index is not an integer.", fix="cast it to int64.")
    if isinstance(branch_fns, dict):
        branch_fns = list(branch_fns.items())
    elif isinstance(branch_fns, list | tuple) and all(map(callable, branch_fns)):
        branch_fns = list(enumerate(branch_fns))
    pairs = _pairs("switch_case", branch_fns, "[(0, function), ...], a dict or a list of functions")
    keys = [key for key, _ in pairs]
    if not all(isinstance(key, int) for key in keys) or len(set(keys)) < len(keys):
        raise ArgumentError(f"switch_case: the indices are {keys}.", fix="give distinct ints.")
    if default is None:
        *pairs, (_, default) = sorted(pairs, key=lambda pair: pair[0])
    index = branch_index if branch_index.dtype == VarType.INT64 else branch_index.astype("int64")
    tests = [(equal(index, tensor.fill_constant([1], "int64", k)), f) for k, f in pairs]
    return _chain("switch_case", tests, default)


class Switch:
    """Runs the first `with switch.case(condition):` block that holds, or the default one."""

    def __init__(self, name: str | None = None) -> None:
        self.helper = LayerHelper("switch", name=name)
        self._is_open = False
        self._none_held: Variable | None = None

    def __enter__(self) -> Switch:
        self._is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False

    @api
    def case(self, condition: Variable) -> Any:
        _blocks.require_inside(self._is_open, "Switch.case", "with Switch() as switch:")
        fails = nn.logical_not(_blocks.require_condition("Switch.case", condition))
        earlier = self._none_held
        self._none_held = fails if earlier is None else nn.logical_and(earlier, fails)
        chosen = condition if earlier is None else nn.logical_and(earlier, condition)
        return _conditional("Switch", chosen)

    @api
    def default(self) -> Any:
        if self._none_held is None:
            raise TraceError("Switch.default comes before any case.", fix="put the cases first.")
        return _conditional("Switch", self._none_held)


class IfElse:
    """Sends each row through one of two blocks, as `cond`, a bool [rows, 1], says."""

    @api
    def __init__(self, cond: Variable, name: str | None = None) -> None:
        self.helper = LayerHelper("ifelse", name=name)
        self.cond = _blocks.require_condition("IfElse", cond, is_scalar=False)
        self._parent = default_main_program().current_block()
        self._side: bool | None = None
        self._split: dict[Variable, dict[bool, Variable]] = {}
        self._outputs: dict[bool, list[Variable]] = {True: [], False: []}

    @_blocks.users_block
    def _block(self, side: bool) -> Iterator[None]:
        with _conditional("IfElse", self.cond, is_scalar=False):
            self._side = side
            try:
                yield
            finally:
                self._side = None
            if not self._outputs[side]:
                raise TraceError("A block of IfElse has no output.", fix="call output(x) in it.")

    def true_block(self) -> Any:
        return self._block(True)

    def false_block(self) -> Any:
        return self._block(False)

    def _current_side(self, call: str) -> bool:
        _blocks.require_inside(self._side is not None, call, "with ie.true_block():")
        return bool(self._side)

    def _outer_variable(self, key: str, like: Variable) -> Variable:
        return self._parent.create_var(name=unique_name.generate(key), dtype=like.dtype)

    @api
    def input(self, x: Variable) -> Variable:
        """The rows of `x` that belong to the block being built."""
        side = self._current_side("IfElse.input")
        if _blocks.require_variable("IfElse.input", "x", x) not in self._split:
            key = f"ifelse_input{self.helper.name}"
            parts = self._split[x] = {each: self._outer_variable(key, x) for each in (True, False)}
            outputs = {"OutTrue": parts[True], "OutFalse": parts[False]}
            inputs = {"X": x, "Mask": self.cond}
            self._parent.append_op("split_lod_tensor", inputs, outputs, {"level": 0})
        return self._split[x][side]

    @api
    def output(self, *outs: Variable) -> None:
        """Add results of the block being built."""
        side = self._current_side("IfElse.output")
        for each in outs:
            _blocks.require_variable("IfElse.output", "an output", each)
            kept = self._outer_variable(f"{self.helper.name}_output", each)
            self._outputs[side].append(tensor.assign(each, kept))

    @api
    def __call__(self) -> list[Variable]:
        """The two blocks' outputs with the rows back in order, or the only block's outputs."""
        if_true, if_false = self._outputs[True], self._outputs[False]
        is_uneven = bool(if_true and if_false) and len(if_true) != len(if_false)
        if self._side is not None or not (if_true or if_false) or is_uneven:
            raise TraceError(
                f"IfElse has {len(if_true)} outputs if true and {len(if_false)} if false so far.",
                fix="give both blocks as many outputs, and call it after they have ended.",
            )
        if not (if_true and if_false):
            return if_true or if_false
        pairs = zip(if_true, if_false, strict=True)
        return [merge_lod_tensor(a, b, self.cond, self.cond) for a, b in pairs]


@api
def split_lod_tensor(input: Variable, mask: Variable, level: int = 0) -> tuple[Variable, Variable]:
    """The rows or sequences of `input` where `mask` holds, and the others."""
    helper, inputs = LayerHelper("split_lod_tensor"), {"X": input, "Mask": mask}
    return helper.emit("split_lod_tensor", inputs, {"level": level}, "OutTrue OutFalse")


@api
def merge_lod_tensor(
    in_true: Variable, in_false: Variable, x: Variable, mask: Variable, level: int = 0
) -> Variable:
    """The reverse of `split_lod_tensor(x, mask)`."""
    inputs = {"InTrue": in_true, "InFalse": in_false, "X": x, "Mask": mask}
    return LayerHelper("merge_lod_tensor").emit("merge_lod_tensor", inputs, {"level": level})
