"""The backward pass: walks recorded ops in reverse and applies each one's VJP."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

from lodflow_core.autodiff.totals import Totals, gradient_key
from lodflow_core.base.thread_state import context, interceptors, override
from lodflow_core.dispatch.ops import decompose
from lodflow_core.dispatch.recipes import Origin, Recipe, make_recipe, unbound_copies
from lodflow_core.dispatch.replay import replaying_backend
from lodflow_core.errors import GradientError
from lodflow_core.ir.graph import Block, Cut, Op
from lodflow_core.ir.registry import VJP, OpDef
from lodflow_core.ir.values import Value, same_shape
from lodflow_core.primitives.creation import zeros_like
from lodflow_core.primitives.rows import dense
from lodflow_core.primitives.shapes import narrow
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import keep, leaf, view
from lodflow_core.tracing.rewrite import replay


def typed_like(gradient: Any, primal: Any) -> Any:
    """`gradient` as a dense value with the sizes and LoD of `primal`; zeros for None."""
    if not isinstance(primal, Tensor):
        return primal.no_gradient() if gradient is None else gradient
    if gradient is None:
        return zeros_like(primal)
    if (
        type(gradient) is Tensor
        and gradient._lod is primal._lod
        and same_shape(gradient._shape, primal._shape)
    ):
        return gradient
    return view(dense(gradient), primal._shape, primal._lod)


def _needing_grad(values: Iterable[Any]) -> list[Value]:
    return [value for value in values if isinstance(value, Value) and value.needs_grad]


def history(outputs: Sequence[Any]) -> list[Op]:
    """The recorded ops that `outputs` were computed by, oldest first."""
    found: dict[int, Op] = {}
    waiting = list(outputs)
    for value in waiting:  # it grows meanwhile
        if isinstance(value, Value) and value.needs_grad:
            op = value.node
            if op is not None and op.serial not in found:
                found[op.serial] = op
                waiting += op.inputs
    return [found[serial] for serial in sorted(found)]


def leaves_of(outputs: Sequence[Any]) -> list[Value]:
    """The parameters and other sources that `outputs` were computed from."""
    values = [*outputs, *(value for op in history(outputs) for value in op.inputs)]
    leaves = {gradient_key(x): x for x in _needing_grad(values) if x.node is None}
    return [_without_data(x) if x.index and x.block is None else x for x in leaves.values()]


def _without_data(source: Value) -> Value:
    """A copy with the same gradient key and no data, so that it keeps no batch alive."""
    stand_in = source.clone(keep)
    stand_in.needs_grad, stand_in.index = True, source.index
    return stand_in


def cut_values(block: Block) -> set[Value]:
    """The values of `block` that have a `Cut` in their history, within the block."""
    found: set[Value] = set()
    for op in block.ops:
        is_tainted = bool(found) and not found.isdisjoint(_needing_grad(op.inputs))
        found.update(
            x for x in op.outputs if type(x.node) is Cut or (is_tainted and x.node is not None)
        )
    return found


def second_derivative() -> GradientError:
    """The error for differentiating through a gradient."""
    return GradientError(
        "The loss depends on a gradient, and lodflow has no second derivatives.",
        fix="if that gradient is meant as a constant, write gradient.detach(); else estimate it "
        "by a difference of two losses.",
    )


def _require_unchanged(op: Op) -> None:
    for variable, version in op.versions:
        if variable.version != version:
            raise GradientError(
                "A parameter has changed since this loss was computed, so its gradient would be "
                "wrong.",
                f"The parameter was used at {op.site}" if op.site else "",
                fix="compute the loss again after each update, or .detach() what is carried over.",
            )


def vjp_of(definition: OpDef) -> VJP:
    """The op's gradient rule, or else one that runs its decomposition again."""
    return definition.vjp or _vjp_of_decomposition


def _vjp_of_decomposition(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    with override(grad_enabled=True):
        inputs = [
            leaf(x, True) if needed else x for x, needed in zip(op.inputs, needs, strict=True)
        ]
        outputs = decompose(op.definition, inputs, op.attrs, op.outputs)
    return input_gradients(outputs, cotangents, inputs, needs)


def input_gradients(
    outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any], needs: Sequence[bool]
) -> list[Any]:
    """`backpropagate` in the form of a VJP: one entry for each input, None where not needed."""
    found = iter(backpropagate(outputs, cotangents, list(compress(inputs, needs))))
    return [next(found) if needed else None for needed in needs]


def backpropagate(
    outputs: Sequence[Any],
    cotangents: Sequence[Any],
    sources: Sequence[Any],
    recorded: Sequence[Op] | None = None,
) -> list[Any]:
    """The gradient for each of `sources`: a value, `SparseRows`, or None if it has none.

    `cotangents` has one entry for each of `outputs`, of that output's shape, or None. `recorded`
    is their `history`, if the caller has it already.
    """
    wanted = {gradient_key(source) for source in sources}
    on_path, totals = set(wanted), Totals()
    path = _path(history(outputs) if recorded is None else recorded, on_path)
    backend = replaying_backend()
    with override(grad_enabled=False, site=(site := context.site)):
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if cotangent is not None and isinstance(output, Value) and output.needs_grad:
                if type(output.node) is not Cut:
                    totals.add(gradient_key(output), _as_term(cotangent, output))
                elif gradient_key(output) in on_path:
                    raise output.node.attrs["error"]()
        for op, needs, keys in reversed(path):
            context.site, key = op.site, op.serial
            if len(op.outputs) == 1:
                arrived = [totals.get(key, key in wanted)]
                if arrived[0] is None:
                    continue
            else:
                arrived = [totals.get(x, x in wanted) for x in range(key, key + len(op.outputs))]
                if all(gradient is None for gradient in arrived):
                    continue
            if op.versions:
                _require_unchanged(op)
            if op.definition is narrow and totals.defer_slice(
                op, typed_like(arrived[0], op.outputs[0])
            ):
                continue
            gradients = None
            if op.origin is not None and op.origin.backend is backend:
                gradients = _replayed_vjp(op, arrived, needs)
            if gradients is None:
                gradients = _typed_vjp(op, arrived, needs)
            for at, gradient in enumerate(gradients):
                if gradient is not None:
                    if type(op.inputs[at].node) is Cut:
                        raise op.inputs[at].node.attrs["error"]()
                    totals.add(keys[at], gradient)
        context.site = site
        return [totals.get(gradient_key(source), True) for source in sources]


def _as_term(gradient: Any, value: Any) -> Any:
    return typed_like(gradient, value) if isinstance(gradient, Tensor) else gradient


def _typed_vjp(op: Op, arrived: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """The gradient of each input that needs one, with that input's type."""
    cotangents = [
        None if gradient is None else typed_like(gradient, output)
        for gradient, output in zip(arrived, op.outputs, strict=True)
    ]
    gradients = (interceptors.gradient or vjp_of(op.definition))(op, cotangents, needs)
    return [
        _as_term(gradient, value) if needed else None
        for value, gradient, needed in zip(op.inputs, gradients, needs, strict=False)
    ]


def _replayed_vjp(op: Op, arrived: Sequence[Any], needs: Sequence[bool]) -> list[Any] | None:
    """`_typed_vjp` from a recipe, for an op that a recipe has recorded. None if there is none."""
    origin = op.origin
    key = (type(arrived[0]), *needs) if len(arrived) == 1 else (*map(type, arrived), *needs)
    try:
        recipe = origin.vjps[key]
    except KeyError:
        recipe = origin.vjps[key] = _vjp_recipe(origin, arrived, needs)
    return recipe and origin.backend.device.scope().run(recipe, *op.inputs, *op.outputs, *arrived)


def _vjp_recipe(origin: Origin, arrived: Sequence[Any], needs: Sequence[bool]) -> Recipe | None:
    if not all(x is None or type(x) is Tensor for x in arrived):
        return None
    traced, count = origin.op, len(origin.op.inputs)
    values = unbound_copies([*traced.inputs, *traced.outputs])
    op = Op(traced.definition, values[:count], traced.attrs, values[count:], None)
    pairs = zip(arrived, op.outputs, strict=True)
    cotangents = [None if x is None else output.clone(keep) for x, output in pairs]
    params = [*values, *cotangents]
    return make_recipe(lambda: _typed_vjp(op, cotangents, needs), params, origin.backend)


def _path(ops: Sequence[Op], on_path: set[Hashable]) -> list[tuple[Op, list[bool], list[Any]]]:
    """The ops that depend on the keys `on_path`, to which their outputs' keys are added.

    With each op come flags for the inputs that need a gradient, and its inputs' keys.
    """
    path = []
    for op in ops:
        needs, keys = [], []
        for x in op.inputs:
            keys.append(key := gradient_key(x) if isinstance(x, Value) and x.needs_grad else None)
            needs.append(key in on_path)
        if True in needs:
            path.append((op, needs, keys))
            if len(op.outputs) == 1:
                on_path.add(op.serial)
            else:
                on_path.update(range(op.serial, op.serial + len(op.outputs)))
    return path


def block_vjp(
    block: Block, arguments: Sequence[Any], needs: Sequence[bool], cotangents: Sequence[Any]
) -> list[Any]:
    """Trace the VJP of `block`: replay it on `arguments`, then backpropagate `cotangents`.

    Returns one gradient for each argument, or None where `needs` is false.
    """
    cut = cut_values(block)
    for result, cotangent in zip(block.results, cotangents, strict=True):
        if cotangent is not None and isinstance(result, Value) and result in cut:
            raise second_derivative()  # replaying would turn that gradient into a constant
    with override(grad_enabled=True):
        inputs = [
            leaf(value, needed) if needed or getattr(value, "needs_grad", False) else value
            for value, needed in zip(arguments, needs, strict=True)
        ]
        results = replay(block, inputs)
    return input_gradients(results, cotangents, inputs, needs)
