"""The fused LSTM, with and without peepholes, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_numpy.tuned import arrays, gemm, rnn_groups
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.gemm import PACKED
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, invoke, is_given, lanes, null_like
from lodflow_numpy.tuned.jit.maths import sigmoid, tanh
from lodflow_numpy.tuned.jit.rows import length_of, row_at
from lodflow_numpy.tuned.jit.vectors import flushed, load, prefetch, store
from lodflow_numpy.tuned.products import column_sums
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float, negligible
from lodflow_numpy.tuned.tape import Matrix, Tape, link, per_row


# fmt: off
@Loop
def _forward(
    count: int, group: Ints, offsets: Ints, size: int, reverse: int,
    gates: Floats, gates_row: int, weight: Floats, bias: Floats, peepholes: Floats,
    ingate_at: int, candidate_at: int, hidden_states: Floats, cell_states: Floats,
    projected: Floats, hiddens: Floats, cells: Floats, saved: Floats, product: int,
) -> None:
    """A row of `saved` is the input, forget, candidate and output gates after their activations.

    In `gates`, the forget gate follows the input gate, and the output gate is last.
    """
    live, forget_at = count, ingate_at + size
    for step in range(length_of(offsets, group[0])):
        while length_of(offsets, group[live - 1]) <= step:
            live -= 1
        invoke(
            product, live, 4 * size, size, hidden_states, size, 1, weight, PACKED,
            projected, 4 * size, bias, 0, 0,
        )
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            ahead = row_at(offsets, group[min(rank + 1, live - 1)], step, reverse)
            for at in range(0, size, lanes(gates)):
                prefetch(gates + (ahead * gates_row + at), 4, size)
                prefetch(hiddens + (ahead * size + at))
                prefetch(cells + (ahead * size + at))
                left, state, place = size - at, rank * size + at, row * size + at
                given, own = gates + (row * gates_row + at), projected + (rank * 4 * size + at)
                cell = load(cell_states + state, left)
                ingate = load(given + ingate_at, left) + load(own + ingate_at, left)
                forget = load(given + forget_at, left) + load(own + forget_at, left)
                if is_given(peepholes):
                    ingate += cell * load(peepholes + at, left)
                    forget += cell * load(peepholes + (size + at), left)
                ingate, forget = sigmoid(ingate), sigmoid(forget)
                candidate = tanh(load(given + candidate_at, left) + load(own + candidate_at, left))
                cell = forget * cell + ingate * candidate
                output = load(given + 3 * size, left) + load(own + 3 * size, left)
                if is_given(peepholes):
                    output += cell * load(peepholes + (2 * size + at), left)
                output = sigmoid(output)
                hidden = output * tanh(cell)
                store(cell_states + state, left, cell)
                store(hidden_states + state, left, hidden)
                store(cells + place, left, cell)
                store(hiddens + place, left, hidden)
                if is_given(saved):
                    prefetch(saved + (ahead * 4 * size + at), 4, size)
                    kept = saved + (row * 4 * size + at)
                    store(kept, left, ingate)
                    store(kept + size, left, forget)
                    store(kept + 2 * size, left, candidate)
                    store(kept + 3 * size, left, output)


@Loop
def _backward(
    count: int, group: Ints, offsets: Ints, size: int, reverse: int,
    saved: Floats, hiddens: Floats, cells: Floats, hidden_starts: Floats, cell_starts: Floats,
    d_hiddens: Floats, d_hiddens_row: int, d_cells: Floats, d_cells_row: int, transposed: Floats,
    peepholes: Floats, d_peepholes: Floats, ingate_at: int, candidate_at: int,
    d_hidden_states: Floats, d_cell_states: Floats, d_projected: Floats, d_gates: Floats,
    previous: Floats, least: float, product: int,
) -> None:
    """Leaves the initial states' gradients, and in `previous` each row's input hidden state.

    `d_peepholes` has a row for each sequence, so that its sum does not depend on the groups.
    """
    live = 0
    for step in range(length_of(offsets, group[0]) - 1, -1, -1):
        while live < count and length_of(offsets, group[live]) > step:
            live += 1
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            ahead = row_at(offsets, group[min(rank + 1, live - 1)], step, reverse)
            before = (row + 1 if reverse else row - 1) * size
            old_hidden = hiddens + before if step else hidden_starts + rank * size
            old_cell = cells + before if step else cell_starts + rank * size
            for at in range(0, size, lanes(saved)):
                prefetch(saved + (ahead * 4 * size + at), 4, size)
                prefetch(d_gates + (ahead * 4 * size + at), 4, size)
                prefetch(d_hiddens + (ahead * d_hiddens_row + at))
                prefetch(previous + (ahead * size + at))
                left, state, place = size - at, rank * size + at, row * size + at
                kept = saved + (row * 4 * size + at)
                ingate, forget = load(kept, left), load(kept + size, left)
                candidate, output = load(kept + 2 * size, left), load(kept + 3 * size, left)
                cell, earlier_cell = load(cells + place, left), load(old_cell + at, left)
                squashed = tanh(cell)
                d_hidden = load(d_hiddens + (row * d_hiddens_row + at), left)
                d_hidden = flushed(d_hidden + load(d_hidden_states + state, left), least) * output
                d_cell = load(d_cells + (row * d_cells_row + at), left)
                d_cell += load(d_cell_states + state, left) + d_hidden * (1.0 - squashed * squashed)
                d_output = d_hidden * (1.0 - output) * squashed
                if is_given(peepholes):
                    d_cell += d_output * load(peepholes + (2 * size + at), left)
                d_cell = flushed(d_cell, least)
                d_ingate = d_cell * ingate * (1.0 - ingate) * candidate
                d_forget = d_cell * forget * (1.0 - forget) * earlier_cell
                d_candidate = d_cell * ingate * (1.0 - candidate * candidate)
                d_cell = d_cell * forget
                if is_given(peepholes):
                    d_cell += d_ingate * load(peepholes + at, left)
                    d_cell += d_forget * load(peepholes + (size + at), left)
                    total = d_peepholes + (group[rank] * 3 * size + at)
                    store(total, left, load(total, left) + d_ingate * earlier_cell)
                    store(total + size, left, load(total + size, left) + d_forget * earlier_cell)
                    store(total + 2 * size, left, load(total + 2 * size, left) + d_output * cell)
                store(d_cell_states + state, left, d_cell)
                store(previous + place, left, load(old_hidden + at, left))
                for target in d_gates + row * 4 * size, d_projected + rank * 4 * size:
                    store(target + (ingate_at + at), left, d_ingate)
                    store(target + (ingate_at + size + at), left, d_forget)
                    store(target + (candidate_at + at), left, d_candidate)
                    store(target + (3 * size + at), left, d_output)
        invoke(
            product, live, size, 4 * size, d_projected, 4 * size, 1, transposed, PACKED,
            d_hidden_states, size, null_like(saved), 0, 0,
        )
# fmt: on


def _layout(size: int, candidate_first: bool) -> tuple[int, int]:
    """The columns at which the input gate and the candidate start."""
    return (size, 0) if candidate_first else (0, 2 * size)


def _gradients(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    candidate_first: bool,
    reverse: bool,
) -> tuple[Array | None, ...]:
    (gates, weight, _, peepholes, *initials, lod), dtype = inputs, saved.dtype
    rows, size = len(gates), len(weight)
    offsets, transposed = arrays.offsets_over(lod, rows), gemm.packed(weight.T, dtype)
    saved = arrays.dense(saved, dtype, (rows, 4 * size))
    states = [arrays.dense(each, dtype, (rows, size)) for each in outputs]
    d_hiddens, d_cells = (arrays.cotangent_rows(each, dtype, (rows, size)) for each in cotangents)
    d_gates, previous = arrays.empty((rows, 4 * size), dtype), arrays.empty((rows, size), dtype)
    d_initials = [
        arrays.empty((len(offsets) - 1, size), dtype) if needed else None for needed in needs[4:6]
    ]
    peepholes = arrays.optional(peepholes, dtype, (3, size))
    d_peepholes = None if peepholes is None else arrays.zeros((len(offsets) - 1, 3 * size), dtype)
    left: list[tuple[Array, Array]] = []

    def arguments_for(group: Array) -> tuple[Any, ...]:
        starts = [rnn_groups.starting_states(each, group, size, dtype) for each in initials]
        d_states = arrays.zeros((2, len(group), size), dtype)
        if any(needs[4:6]):
            left.append((group, d_states))
        return (
            *(len(group), group, offsets, size, reverse, saved, *states, *starts),
            *(*d_hiddens, *d_cells, transposed, peepholes, d_peepholes),
            *(*_layout(size, candidate_first), *d_states),
            *(arrays.empty((len(group), 4 * size), dtype), d_gates, previous),
            *(negligible(dtype), gemm.product[dtype]),
        )

    rnn_groups.run_groups(_backward[dtype], arguments_for, lod, weight.size)
    for group, d_states in left:
        for d_initial, d_state in zip(d_initials, d_states, strict=True):
            if d_initial is not None:
                d_initial[group] = d_state
    d_weight = gemm.multiply(previous.T, d_gates) if needs[1] else None
    if d_peepholes is not None:
        d_peepholes = column_sums(d_peepholes).reshape(3, size)
    d_bias = column_sums(d_gates) if needs[2] else None
    return d_gates, d_weight, d_bias, d_peepholes, *d_initials, None


def _states(
    inputs: Sequence[Any], candidate_first: bool, reverse: bool, save: bool
) -> tuple[Array, Array, Array | None]:
    gates, weight, bias, peepholes, initial_hidden, initial_cell, lod = inputs
    dtype, rows, size = gates.dtype, len(gates), len(gemm.array_of(weight))
    offsets, given = (
        arrays.offsets_over(lod, rows),
        arrays.spaced_rows(gates, dtype, (rows, 4 * size)),
    )
    panels = gemm.packed_weight(weight, dtype, (size, 4 * size))
    peepholes = arrays.optional(peepholes, dtype, (3, size))
    bias = arrays.optional(bias, dtype, (4 * size,))
    hiddens, cells = arrays.empty((rows, size), dtype), arrays.empty((rows, size), dtype)
    saved = arrays.empty((rows, 4 * size), dtype) if save else None

    def arguments_for(group: Array) -> tuple[Any, ...]:
        states = [
            rnn_groups.starting_states(each, group, size, dtype)
            for each in (initial_hidden, initial_cell)
        ]
        return (
            *(len(group), group, offsets, size, reverse, *given, panels, bias, peepholes),
            *(*_layout(size, candidate_first), *states),
            *(arrays.empty((len(group), 4 * size), dtype), hiddens, cells, saved),
            gemm.product[dtype],
        )

    rnn_groups.run_groups(_forward[dtype], arguments_for, lod, 4 * size * size)
    return hiddens, cells, saved


def _write(
    tape: Tape, inputs: Sequence[Any], candidate_first: bool, reverse: bool
) -> tuple[Matrix, Matrix]:
    """`_states` as a step of a tape, for one sequence that starts from zeros."""
    gates, weight, bias, peepholes, _, _, lod = inputs
    size, sequence = gates.width // 4, (1, rnn_groups.ONLY_SEQUENCE, tape.only_sequence(lod))
    states = tape.new(size), tape.new(size)
    tape.whole(
        *(_forward[FLOAT32], per_row(rnn_groups.ALONE * 4 * size * size), *sequence, size, reverse),
        *(*gates.spaced, gemm.packed_weight(weight, FLOAT32, (size, 4 * size))),
        *(tape.weight(bias, (4 * size,)), tape.weight(peepholes, (3, size))),
        *(*_layout(size, candidate_first), tape.zeros(size), tape.zeros(size)),
        *(tape.scratch(4 * size), *states, None, gemm.product[FLOAT32]),
    )
    return states


def _add_kernel(name: str, lacks: int, candidate_first: bool = False) -> None:
    """Register an LSTM op. Its inputs are those of `candidate_first_lstm`, minus `lacks`.

    With `lacks` 1 it has no bias, and with 2 no peepholes either.
    """

    def filled(values: Any) -> tuple[Any, ...]:
        return (*values[:2], *[None] * lacks, *values[2:])

    def gradient(
        saved: Array,
        inputs: Sequence[Any],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        needs: Sequence[bool],
        *,
        reverse: bool,
    ) -> tuple[Array | None, ...]:
        found = _gradients(
            saved, filled(inputs), outputs, cotangents, filled(needs), candidate_first, reverse
        )
        return *found[:2], *found[2 + lacks :]

    @KERNELS.add(name, accepts=is_float, gradient=gradient, steady=(1,))
    def lstm(*inputs: Any, reverse: bool, save: bool) -> tuple[Array, Array, Array | None]:
        return _states(filled(inputs), candidate_first, reverse, save)

    def starts_from_zeros(*inputs: Any, reverse: bool) -> bool:
        return inputs[-3] is None and inputs[-2] is None

    @link(name, f"mW{'w' * (2 - lacks)}g", starts_from_zeros)
    def write(tape: Tape, *inputs: Any, reverse: bool) -> tuple[Matrix, Matrix]:
        return _write(tape, filled(inputs), candidate_first, reverse)


_add_kernel("lstm", lacks=2)
_add_kernel("peephole_lstm", lacks=1)
_add_kernel("candidate_first_lstm", lacks=0, candidate_first=True)
