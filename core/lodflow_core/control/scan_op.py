"""The `scan` op: a counted loop over rows that are in time-major order already.

A *steps* LoD has one sequence a step. Sliced inputs and gathered outputs each have one. The first,
`batch`, counts the active sequences; a row-wise carried value is cut or zero-filled to that many
rows at each step, and to its initial rows at the end. Other carried values keep their shape.

    inputs:  batch, *input steps, *output steps, *carried, *sliced, *captured
    params:  step, active, *rows of each slice, *carried, *slices
    results: *carried, *output slices
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lodflow_core.autodiff.backward import block_vjp, typed_like
from lodflow_core.base.thread_state import context
from lodflow_core.control import weight_gradients
from lodflow_core.control.schedules import one_row_a_step
from lodflow_core.dtypes import accumulator
from lodflow_core.errors import ShapeError
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import record, runtime
from lodflow_core.ir.values import AnyLoD, Dim, Scalar, identical
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.creation import filled
from lodflow_core.primitives.elementwise import add
from lodflow_core.primitives.promotion import cast, widened
from lodflow_core.primitives.rows import SparseRows
from lodflow_core.primitives.shapes import concat_steps, narrow, pad, reshaped
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing.builder import BlockBuilder, carries_gradient, view
from lodflow_core.tracing.rewrite import Renaming

Stepped = tuple[Tensor, Any]  # a tensor and its steps LoD


@record("Layout", "rowwise", "carried", "sliced", "gathered")
class Layout(NamedTuple):
    """How many inputs and outputs of each kind a scan has. Row-wise carried values come first."""

    rowwise: int
    carried: int
    sliced: int
    gathered: int

    def split(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Group a scan's inputs: (batch, input steps, output steps, carried, sliced, captured)."""
        edges = accumulate((1, self.sliced, self.gathered, self.carried, self.sliced))
        return inputs[0], *(inputs[a:b] for a, b in pairwise([*edges, len(inputs)]))


class Step(NamedTuple):
    """What a scan's body returns. `gathered` are concatenated over steps, `summed` added up."""

    carried: Sequence[Tensor]
    gathered: Sequence[Stepped]
    summed: Sequence[Tensor] = ()


def fit_rows(x: Tensor, rows: int) -> Tensor:
    """`x` [n, ...] cut or padded with zeros to [rows, ...]."""
    return x if x.shape[0] == rows else (narrow if rows < x.shape[0] else pad)(x, 0, rows, axis=0)


def _runner(op: Op, backend: Backend, body: Callable[..., Any]) -> Callable[..., Any]:
    device = backend.device
    layout: Layout = op.attrs["layout"]

    def fitted(carried: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        pairs = zip(carried[: layout.rowwise], sizes, strict=False)
        rowwise = [fit_rows(Tensor.wrap(data, None, device), rows).storage for data, rows in pairs]
        return [*rowwise, *carried[layout.rowwise :]]

    def run(*inputs: Any) -> Any:
        batch, input_steps, _, initial, sliced, captured = layout.split(inputs)
        wholes = [Tensor.wrap(data, None, device) for data in sliced]
        edges = [steps.offsets[0].tolist() for steps in input_steps]
        carried, collected = initial, []
        direction = -1 if op.attrs["reverse"] else 1
        for step, active in list(enumerate(batch.lengths().tolist()))[::direction]:
            sizes = [each[step + 1] - each[step] for each in edges]
            slices = [
                narrow(whole, each[step], size, axis=0).storage
                for whole, each, size in zip(wholes, edges, sizes, strict=True)
            ]
            carried = fitted(carried, [active] * layout.rowwise)
            results = body(step, active, *sizes, *carried, *slices, *captured)
            carried = results[: layout.carried]
            collected.append(
                [Tensor.wrap(data, None, device) for data in results[layout.carried :]]
            )
        if collected:
            gathered = [concat_steps(parts) for parts in zip(*collected[::direction], strict=True)]
        else:
            names = Renaming(
                pair for pair in zip(op.inputs, inputs, strict=True) if isinstance(pair[0], Scalar)
            )
            types = op.outputs[layout.carried :]
            gathered = [filled((0, *map(names, y.shape[1:])), 0, y.dtype) for y in types]
        finals = fitted(carried, [data.shape[0] for data in initial[: layout.rowwise]])
        return *finals, *(y.data_on(device) for y in gathered)

    return run


def _trim(op: Op, used: Sequence[bool]) -> None:
    layout, body = op.attrs["layout"], op.attrs["body"]
    kept = [at for at in range(len(used)) if at < layout.carried or used[at]]
    batch, input_steps, output_steps, *rest = layout.split(op.inputs)
    output_steps = [output_steps[at - layout.carried] for at in kept[layout.carried :]]
    trimmed = Block(body.params, body.ops, (body.results[at] for at in kept))
    trimmed.captured = body.captured
    op.inputs = (batch, *input_steps, *output_steps, *(x for group in rest for x in group))
    op.outputs = tuple(op.outputs[at] for at in kept)
    op.attrs = {**op.attrs, "body": trimmed, "layout": layout._replace(gathered=len(output_steps))}


def _vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """A scan in the other direction, which recomputes each step from its saved carry."""
    layout: Layout = op.attrs["layout"]
    count = layout.carried
    batch, input_steps, output_steps, initial, sliced, captured = layout.split(op.inputs)
    *_, sliced_needs, captured_needs = layout.split(needs)
    gathered = list(zip(op.outputs[count:], output_steps, strict=True))
    history = gathered[len(gathered) - count :]
    arrived = [
        (g, steps)
        for g, steps in zip(cotangents[count:], output_steps, strict=True)
        if g is not None
    ]
    floats = (at for at in range(count) if carries_gradient(initial[at]))
    differentiable = {at: place for place, at in enumerate(floats)}
    sparse: dict[int, bool] = {}
    hoisted: dict[int, int] = {}  # the number of gathered factors of each hoisted gradient

    def step_back(step: Dim, active: Dim, carried: list[Tensor], slices: list[Tensor]) -> Step:
        inputs, rest = slices[: layout.sliced], iter(slices[layout.sliced :])
        before = [next(rest) for _ in history]
        before[layout.rowwise :] = [reshaped(x, x.shape[1:]) for x in before[layout.rowwise :]]
        sent = [
            carried[differentiable[at]] if at in differentiable else None for at in range(count)
        ]
        sent += [None if g is None else next(rest) for g in cotangents[count:]]
        arguments = [step, active, *(x.shape[0] for x in inputs), *before, *inputs, *captured]
        lead = 2 + layout.sliced
        wanted = [
            *[False] * lead,
            *(at in differentiable for at in range(count)),
            *sliced_needs,
            *captured_needs,
        ]
        found = block_vjp(op.attrs["body"], arguments, wanted, sent)[lead:]
        outputs = [
            (typed_like(g, x), steps)
            for g, x, steps, needed in zip(
                found[count:], inputs, input_steps, sliced_needs, strict=False
            )
            if needed
        ]

        def stepped(x: Tensor) -> Stepped | None:
            if identical(x.shape[0], active) and weight_gradients.is_fixed(x.shape[1:]):
                return x.values, batch
            is_fixed = weight_gradients.is_fixed(x.shape)
            return (reshaped(x, (1, *x.shape)), one_row_a_step(batch)) if is_fixed else None

        summed, factors = [], weight_gradients.Factors(stepped)
        for at, g in enumerate(found[count + layout.sliced :]):
            if g is None:
                continue
            if isinstance(g, Tensor) and (parts := factors.of(g)):
                hoisted[at] = len(parts)
                outputs += parts
                continue
            # A table with one lookup for each active sequence keeps a sparse gradient.
            sparse[at] = isinstance(g, SparseRows) and identical(g.ids.shape[0], active)
            if sparse[at]:
                outputs += [
                    (g.ids, batch),
                    (view(g.rows, (active, *captured[at].shape[1:]), None), batch),
                ]
            else:
                summed.append(typed_like(g, captured[at]))
        return Step([typed_like(found[at], before[at]) for at in differentiable], outputs, summed)

    result = emit(
        batch,
        [typed_like(cotangents[at], op.outputs[at]) for at in differentiable],
        sum(at < layout.rowwise for at in differentiable),
        [*zip(sliced, input_steps, strict=True), *history, *arrived],
        step_back,
        not op.attrs["reverse"],
    )
    finals, outputs, sums = (
        iter(result.carried),
        (y for y, _ in result.gathered),
        iter(result.summed),
    )
    gradients: list[Any] = [None] * (1 + layout.sliced + layout.gathered)
    gradients += [next(finals) if at in differentiable else None for at in range(count)]
    gradients += [next(outputs) if needed else None for needed in sliced_needs]
    for at, x in enumerate(captured):
        if at in hoisted:
            gradients.append(weight_gradients.total([next(outputs) for _ in range(hoisted[at])]))
        elif sparse.get(at):
            gradients.append(SparseRows(next(outputs), next(outputs), x.shape[0]))
        else:
            gradients.append(next(sums) if at in sparse else None)
    return gradients


SCAN = runtime("scan", _runner, vjp=_vjp, trim=_trim, many=True, aliases=True)


def emit(
    batch: AnyLoD,
    initial: Sequence[Tensor],
    rowwise: int,
    sliced: Sequence[Stepped],
    body: Callable[[Any, Any, list[Tensor], list[Tensor]], Step],
    reverse: bool = False,
) -> Step:
    """Add a scan of `body(step, active, carried, slices)`, and return all steps' results."""
    outer = context.builder
    assert outer is not None
    variables: list[Variable] = []
    while True:  # twice, if the body turns out to write state, which is then carried too
        start = [*map(outer.lift, initial), *map(outer.current, variables)]
        with BlockBuilder(outer, always_runs=True) as builder:
            step, active, sizes = Scalar(), Scalar(), [Scalar() for _ in sliced]
            carried = [
                Tensor.spec(x.dtype, (active, *x.shape[1:]) if at < rowwise else x.shape)
                for at, x in enumerate(start)
            ]
            slices = [
                Tensor.spec(x.dtype, (active if steps is batch else size, *x.shape[1:]))
                for (x, steps), size in zip(sliced, sizes, strict=True)
            ]
            builder.add_params([step, active, *sizes, *carried, *slices])
            builder.writes.update(zip(variables, carried[len(initial) :], strict=True))
            given = body(step, active, carried[: len(initial)], slices)
        if len(builder.writes) == len(variables):
            break
        variables = list(builder.writes)
    start += [outer.lift(filled(x.shape, 0, accumulator(x.dtype))) for x in given.summed]
    with builder:
        totals = [Tensor.spec(accumulator(x.dtype), x.shape) for x in given.summed]
        builder.add_params(totals)
        following = [*given.carried, *builder.writes.values()]
        following += map(add, totals, map(widened, given.summed))
        carried += totals
        gathered = list(given.gathered)
        if context.grad_enabled:  # the gradient needs what each step started from
            gathered += [(x, batch) for x in carried[:rowwise]]
            gathered += [
                (reshaped(x, (1, *x.shape)), one_row_a_step(batch)) for x in carried[rowwise:]
            ]
        builder.block.params = [step, active, *sizes, *carried, *slices]
        block = builder.close([*following, *(y for y, _ in gathered)])
    for y, _ in gathered:
        if any(isinstance(size, Scalar) and size.block is block for size in y.shape[1:]):
            raise ShapeError(
                f"scan: an output has the shape {y.shape}, whose later sizes differ between steps.",
                fix="give every step's output the same width.",
            )
    finals = [Tensor.spec(x.dtype, x.shape) for x in start]
    outputs = [(Tensor.spec(y.dtype, (steps.rows, *y.shape[1:])), steps) for y, steps in gathered]
    inputs = [batch, *(steps for _, steps in (*sliced, *gathered)), *start]
    inputs += [*(outer.lift(x) for x, _ in sliced), *block.captured]
    layout = Layout(rowwise, len(start), len(sliced), len(gathered))
    attrs = {"body": block, "layout": layout, "reverse": reverse}
    outer.append(SCAN, inputs, attrs, [*finals, *(y for y, _ in outputs)])
    for variable, value in zip(variables, finals[len(initial) :], strict=False):
        outer.write(variable, value)
    sums = zip(finals[len(start) - len(totals) :], given.summed, strict=True)
    summed = [cast(total, x.dtype) for total, x in sums]
    return Step(finals[: len(initial)], outputs[: len(given.gathered)], summed)
