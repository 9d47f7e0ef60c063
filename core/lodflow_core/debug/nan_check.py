"""LODFLOW_CHECK_NAN=1: stop at the first op that makes a NaN or an infinity.

Only an op's inputs and outputs, and a VJP's results, are checked, never the steps in between. So
the outcome is the same whether a backend has a kernel for the op or decomposes it. The check runs
on the host: at once in eager code, and as a `CHECK` op after the op in a program.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.autodiff.backward import input_gradients, vjp_of
from lodflow_core.base.thread_state import context, interceptors, override
from lodflow_core.dispatch.ops import record
from lodflow_core.errors import NonFiniteError, plural
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, OpDef, runtime
from lodflow_core.lod import LoD
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.rows import SparseRows
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import as_tuple, is_recorded, leaf

# These cannot create a NaN, and using them to mask one is not a mistake.
_NEVER_CHECKED = frozenset(
    (
        *("from_host", "copy", "reshape", "transpose", "broadcast_to", "narrow", "widen", "concat"),
        *("take", "where", "abs", "negative"),
    )
)
# An infinity is a valid result of these: the extreme of no values, or an impossible CTC label.
_MAY_BE_INFINITE = frozenset(("max", "min", "pool2d", "ctc"))
# For these, an infinite result is accepted only where the same element of an input is infinite.
_ELEMENTWISE = frozenset(
    (
        *("exp", "log", "log1p", "sqrt", "sin", "cos", "cast"),
        *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    )
)
_MAX_INPUTS_SHOWN = 4


def _made(name: str, result: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Where `result` holds a NaN, or an infinity that it did not get from an input."""
    made = np.isinf(result) & (name not in _MAY_BE_INFINITE)
    for x in inputs:
        made = made & (np.isfinite(x) if name in _ELEMENTWISE else np.isfinite(x).all())
    return made | np.isnan(result)


def _place(made: np.ndarray, at: tuple[int, ...], lod: LoD | None) -> str:
    if made.size == 1:
        return "It is the only value"
    within = ""
    if lod is not None:
        within = f" (sequence {lod.row_ids()[at[0]]}, position {lod.positions()[at[0]]})"
    return f"The first is at {list(at)}{within}, of {made.sum()} in {plural(made.size, 'value')}"


def _span(x: np.ndarray) -> str:
    low, high = x.min(), x.max()
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def _examine(
    name: str,
    is_gradient: bool,
    lod: LoD | None,
    result: np.ndarray,
    inputs: Callable[[], list[Any]],
) -> None:
    if np.isfinite(result).all():
        return
    given = inputs()
    made = _made("" if is_gradient else name, result, given)
    if not made.any():
        return
    at = tuple(int(index) for index in np.argwhere(made)[0])
    found, place = "a NaN" if np.isnan(result[at]) else "an infinity", _place(made, at, lod)
    if is_gradient:
        raise NonFiniteError(
            f"The gradient of {name} made {found}, in the backward pass.",
            f"{place}.",
            fix="keep its input away from where the slope is infinite, such as 0 for sqrt and log, "
            "even in a branch that `where` drops; or scale the loss down.",
        )
    if name in _ELEMENTWISE:
        given = [np.broadcast_to(x, result.shape)[at] for x in given]
    if any(np.isnan(x).any() for x in given):
        raise NonFiniteError(
            f"{name} was given a NaN, which no op has made.",
            f"{place} of its result.",
            fix="look for it in the data that is fed, the constants and the weights.",
        )
    spans = [_span(x) for x in given if x.size][:_MAX_INPUTS_SHOWN]
    raise NonFiniteError(
        f"{name} made {found}.",
        f"{place} of its result.",
        f"It was computed from {' and '.join(spans)}." if spans else "",
        fix="keep its input in range, with a clip or a small constant; if values grow from step to "
        "step, lower the learning rate.",
    )


def _runner(op: Op, backend: Backend) -> Callable[..., None]:
    name, is_gradient, to_host = op.attrs["name"], op.attrs["is_gradient"], backend.device.to_host
    return lambda lod, result, *inputs: _examine(
        name, is_gradient, lod, to_host(result), lambda: list(map(to_host, inputs))
    )


# Inputs: the result's LoD, the result, and the op's float inputs.
CHECK = runtime("check_nan", _runner)


def _floats(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and dtypes.is_float(x.dtype)]


def _is_checked(definition: OpDef) -> bool:
    return (
        definition.kind in (Kind.PRIMITIVE, Kind.COMPOUND) and definition.name not in _NEVER_CHECKED
    )


def _check(name: str, result: Tensor, inputs: Sequence[Tensor], is_gradient: bool = False) -> None:
    if (builder := context.builder) is not None:
        examined = [builder.lift(x) for x in (result.lod, result, *inputs)]
        builder.append(CHECK, examined, {"name": name, "is_gradient": is_gradient}, ())
        return
    try:
        _examine(name, is_gradient, result.lod, result._host(), lambda: [x._host() for x in inputs])
    except NonFiniteError as error:
        if context.site is not None:  # the line that built the op is not the one that runs now
            error.built_at(context.site)
        raise


def _recorded_whole(definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """Run an eager fused compound so that gradients see one op, even where it is decomposed."""
    inner = [leaf(x, True) if isinstance(x, Tensor) and x.needs_grad else x for x in inputs]
    result = definition(*inner, **attrs)
    results = as_tuple(result)

    def vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        return input_gradients(results, cotangents, inner, needs)

    outputs = tuple(map(leaf, results))
    whole = OpDef(definition.name, Kind.COMPOUND, definition.rule, vjp)
    record(whole, inputs, attrs, outputs)
    return outputs if isinstance(result, tuple) else outputs[0]


def checked_apply(definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """`apply`, followed by a check of each result."""
    with override(inside_op=True):
        if context.builder is None and definition.gradient_op and is_recorded(definition, inputs):
            result = _recorded_whole(definition, inputs, attrs)
        else:
            result = definition(*inputs, **attrs)
    if _is_checked(definition):
        for output in _floats(as_tuple(result)):
            _check(definition.name, output, _floats(inputs))
    return result


def checked_vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> Sequence[Any]:
    """The op's gradient rule, followed by a check of each gradient."""
    if context.inside_op or op.definition.kind is Kind.RUNTIME:  # a loop checks its body's ops
        return vjp_of(op.definition)(op, cotangents, needs)
    with override(inside_op=True):
        gradients = vjp_of(op.definition)(op, cotangents, needs)
    needed = [each for each, is_needed in zip(gradients, needs, strict=False) if is_needed]
    for gradient in _floats(
        [each.rows if isinstance(each, SparseRows) else each for each in needed]
    ):
        _check(op.definition.name, gradient, (), is_gradient=True)
    return gradients


def with_checks(block: Block) -> Block:
    """A copy of a block that was not traced in this process, with a check after each op."""
    checked = Block(block.params, (), block.results)
    checked.captured = block.captured
    for op in block.ops:
        attrs = {key: with_checks(x) if isinstance(x, Block) else x for key, x in op.attrs.items()}
        checked.ops.append(
            Op(op.definition, op.inputs, attrs, op.outputs, op.site, op.differentiable)
        )
        if _is_checked(op.definition):
            attrs = {"name": op.definition.name, "is_gradient": False}
            checked.ops += [
                Op(CHECK, (output.lod, output, *_floats(op.inputs)), attrs, (), op.site)
                for output in _floats(op.outputs)
            ]
    return checked


def is_on() -> bool:
    """Whether ops are being checked."""
    return interceptors.op is not None


def switch(on: bool) -> None:
    """Check the ops that run or are traced from now on, or stop doing so."""
    interceptors.op, interceptors.gradient = (checked_apply, checked_vjp) if on else (None, None)


switch(os.environ.get("LODFLOW_CHECK_NAN", "").strip().lower() not in ("", "0", "false"))
