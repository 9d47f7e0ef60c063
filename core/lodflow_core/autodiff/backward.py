"""The backward pass: walks recorded ops in reverse and applies each one's VJP."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from lodflow_core.autodiff.totals import Totals, gradient_key
from lodflow_core.base.thread_state import interceptors, override
from lodflow_core.dispatch.ops import decompose
from lodflow_core.errors import GradientError
from lodflow_core.ir.graph import Block, Cut, Op
from lodflow_core.ir.registry import VJP, OpDef
from lodflow_core.ir.values import Value
from lodflow_core.primitives.creation import zeros_like
from lodflow_core.primitives.rows import dense
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import keep, leaf, view
from lodflow_core.tracing.rewrite import replay


def typed_like(gradient: Any, primal: Any) -> Any:
    """`gradient` as a dense value with the sizes and LoD of `primal`; zeros for None."""
    if not isinstance(primal, Tensor):
        return primal.no_gradient() if gradient is None else gradient
    if gradient is None:
        return zeros_like(primal)
    return view(dense(gradient), primal.shape, primal.lod)


def _needing_grad(values: Iterable[Any]) -> list[Value]:
    return [value for value in values if isinstance(value, Value) and value.needs_grad]


def history(outputs: Sequence[Any]) -> list[Op]:
    """The recorded ops that `outputs` were computed by, oldest first."""
    found: dict[int, Op] = {}
    waiting = _needing_grad(outputs)
    while waiting:
        op = waiting.pop().node
        if op is not None and op.serial not in found:
            found[op.serial] = op
            waiting += _needing_grad(op.inputs)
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
    if any(variable.version != version for variable, version in op.versions):
        raise GradientError(
            "A parameter has changed since this loss was computed, so its gradient would be wrong.",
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
    outputs: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any]
) -> list[Any]:
    """The gradient for each of `sources`: a value, `SparseRows`, or None if it has none.

    `cotangents` has one entry for each of `outputs`, of that output's shape, or None.
    """
    wanted = {gradient_key(source) for source in sources}
    on_path, path = set(wanted), []
    for op in history(outputs):
        needs = [
            isinstance(x, Value) and x.needs_grad and gradient_key(x) in on_path for x in op.inputs
        ]
        if any(needs):
            path.append((op, needs))
            on_path.update((op.serial, index) for index in range(len(op.outputs)))
    totals = Totals()

    def send(value: Any, gradient: Any) -> None:
        if gradient is not None and isinstance(value, Value) and value.needs_grad:
            if type(value.node) is Cut:
                if gradient_key(value) in on_path:
                    raise value.node.attrs["error"]()
                return
            if isinstance(gradient, Tensor):
                gradient = typed_like(gradient, value)
            totals.add(gradient_key(value), gradient)

    with override(grad_enabled=False):
        for output, cotangent in zip(outputs, cotangents, strict=True):
            send(output, cotangent)
        for op, needs in reversed(path):
            keys = [(op.serial, index) for index in range(len(op.outputs))]
            arrived = [totals.get(key, keep=key in wanted) for key in keys]
            if all(gradient is None for gradient in arrived):
                continue
            _require_unchanged(op)
            with override(site=op.site):
                arrived = [
                    None if gradient is None else typed_like(gradient, output)
                    for gradient, output in zip(arrived, op.outputs, strict=True)
                ]
                if op.definition.name == "narrow" and totals.defer_slice(op, arrived[0]):
                    continue
                vjp = interceptors.gradient or vjp_of(op.definition)
                gradients = vjp(op, arrived, needs)
                for value, gradient, needed in zip(op.inputs, gradients, needs, strict=False):
                    if needed:
                        send(value, gradient)
        return [totals.get(gradient_key(source), keep=True) for source in sources]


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
