"""The fused GRU, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, gemm, rnn_groups
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.gemm import PACKED, Weight
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, invoke, is_given, lanes
from lodflow_numpy.tuned.jit.maths import sigmoid, tanh
from lodflow_numpy.tuned.jit.rows import length_of, row_at
from lodflow_numpy.tuned.jit.vectors import flushed, load, prefetch, store
from lodflow_numpy.tuned.products import column_sums
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float, negligible
from lodflow_numpy.tuned.tape import Given, Matrix, Tape, link, per_row


# fmt: off
@Loop
def _forward(
    count: int, group: Ints, offsets: Ints, size: int, reverse: int,
    gates: Floats, gates_row: int, weight: Floats, bias: Floats,
    states: Floats, projected: Floats, out: Floats, saved: Floats, product: int,
) -> None:
    """A row of `saved` is the reset, update and candidate gates, and the candidate's projection."""
    live = count
    for step in range(length_of(offsets, group[0])):
        while length_of(offsets, group[live - 1]) <= step:
            live -= 1
        invoke(
            product, live, 3 * size, size, states, size, 1, weight, PACKED,
            projected, 3 * size, bias, 0, 0,
        )
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            ahead = row_at(offsets, group[min(rank + 1, live - 1)], step, reverse)
            for at in range(0, size, lanes(out)):
                prefetch(gates + (ahead * gates_row + at), 3, size)
                prefetch(out + (ahead * size + at))
                left, state = size - at, states + (rank * size + at)
                given, own = gates + (row * gates_row + at), projected + (rank * 3 * size + at)
                reset = sigmoid(load(given, left) + load(own, left))
                update = sigmoid(load(given + size, left) + load(own + size, left))
                own_candidate = load(own + 2 * size, left)
                candidate = tanh(load(given + 2 * size, left) + reset * own_candidate)
                hidden = candidate + update * (load(state, left) - candidate)
                store(state, left, hidden)
                store(out + (row * size + at), left, hidden)
                if is_given(saved):
                    prefetch(saved + (ahead * 4 * size + at), 4, size)
                    kept = saved + (row * 4 * size + at)
                    store(kept, left, reset)
                    store(kept + size, left, update)
                    store(kept + 2 * size, left, candidate)
                    store(kept + 3 * size, left, own_candidate)


@Loop
def _backward(
    count: int, group: Ints, offsets: Ints, size: int, reverse: int,
    saved: Floats, out: Floats, starts: Floats, d_out: Floats, d_out_row: int, transposed: Floats,
    d_states: Floats, d_projected: Floats, d_gates: Floats, d_own_candidates: Floats,
    previous: Floats, least: float, product: int,
) -> None:
    """Leaves the initial states' gradient in `d_states`, and each row's old state in `previous`."""
    live = 0
    for step in range(length_of(offsets, group[0]) - 1, -1, -1):
        while live < count and length_of(offsets, group[live]) > step:
            live += 1
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            ahead = row_at(offsets, group[min(rank + 1, live - 1)], step, reverse)
            before = (row + 1 if reverse else row - 1) * size
            old_hidden = out + before if step else starts + rank * size
            for at in range(0, size, lanes(out)):
                prefetch(saved + (ahead * 4 * size + at), 4, size)
                prefetch(out + ((ahead + 1 if reverse else ahead - 1) * size + at))
                prefetch(d_out + (ahead * d_out_row + at))
                prefetch(d_gates + (ahead * 3 * size + at), 3, size)
                prefetch(d_own_candidates + (ahead * size + at))
                prefetch(previous + (ahead * size + at))
                left, kept = size - at, saved + (row * 4 * size + at)
                reset, update = load(kept, left), load(kept + size, left)
                candidate, hidden = load(kept + 2 * size, left), load(old_hidden + at, left)
                d_state = d_states + (rank * size + at)
                d_hidden = load(d_state, left) + load(d_out + (row * d_out_row + at), left)
                d_hidden = flushed(d_hidden, least)
                d_mixed = d_hidden * (1.0 - update)
                d_update = d_mixed * update * (hidden - candidate)
                d_candidate = d_mixed * (1.0 - candidate * candidate)
                d_own_candidate = d_candidate * reset
                d_reset = d_own_candidate * (1.0 - reset) * load(kept + 3 * size, left)
                store(d_state, left, d_hidden * update)
                given, own = d_gates + (row * 3 * size + at), d_projected + (rank * 3 * size + at)
                store(given, left, d_reset)
                store(given + size, left, d_update)
                store(given + 2 * size, left, d_candidate)
                store(own, left, d_reset)
                store(own + size, left, d_update)
                store(own + 2 * size, left, d_own_candidate)
                store(d_own_candidates + (row * size + at), left, d_own_candidate)
                store(previous + (row * size + at), left, hidden)
        invoke(
            product, live, size, 3 * size, d_projected, 3 * size, 1, transposed, PACKED,
            d_states, size, d_states, size, 0,
        )
# fmt: on


def run_forward(
    loop: Loop,
    gates: Array,
    weights: tuple[Any, ...],
    size: int,
    initial: Array | None,
    lod: LoD,
    reverse: bool,
    save: bool,
) -> tuple[Array, Array | None]:
    """Run a GRU's forward `loop` on `gates` [rows, 3H].

    Returns the states [rows, H], and with `save` the gates [rows, 4H] for the gradient.
    """
    dtype, rows = gates.dtype, len(gates)
    offsets = arrays.offsets_over(lod, rows)
    given = arrays.spaced_rows(gates, dtype, (rows, 3 * size))
    out = arrays.empty((rows, size), dtype)
    saved = arrays.empty((rows, 4 * size), dtype) if save else None

    # one sequence: skip the grouping, to save Python overhead
    if len(offsets) == 2 and initial is None:
        scratch = np.zeros(size, dtype), np.empty(3 * size, dtype)
        problem = *given, *weights, *scratch, out, saved, gemm.product[dtype]
        loop[dtype](1, rnn_groups.ONLY_SEQUENCE, offsets, size, reverse, *problem)
        return out, saved

    def arguments_for(group: Array) -> tuple[Any, ...]:
        states = rnn_groups.starting_states(initial, group, size, dtype)
        return (
            *(len(group), group, offsets, size, reverse, *given, *weights, states),
            *(arrays.empty((len(group), 3 * size), dtype), out, saved, gemm.product[dtype]),
        )

    rnn_groups.run_groups(loop[dtype], arguments_for, lod, 3 * size * size)
    return out, saved


def run_backward(
    loop: Loop,
    saved: Array,
    out: Array,
    d_out: Array | None,
    transposed: tuple[Any, ...],
    results: tuple[Array, ...],
    initial: Array | None,
    lod: LoD,
    reverse: bool,
) -> Array | None:
    """Fill `results`, the last of which is [rows, size]. Returns the gradient of `initial`."""
    dtype, (rows, size) = saved.dtype, results[-1].shape
    offsets = arrays.offsets_over(lod, rows)
    saved, out = (
        arrays.dense(saved, dtype, (rows, 4 * size)),
        arrays.dense(out, dtype, (rows, size)),
    )
    arriving = arrays.cotangent_rows(d_out, dtype, (rows, size))
    left: list[tuple[Array, Array]] = []

    def arguments_for(group: Array) -> tuple[Any, ...]:
        starts = rnn_groups.starting_states(initial, group, size, dtype)
        d_states = arrays.zeros(starts.shape, dtype)
        if initial is not None:
            left.append((group, d_states))
        return (
            *(len(group), group, offsets, size, reverse, saved, out, starts, *arriving),
            *(*transposed, d_states, arrays.empty((len(group), 3 * size), dtype), *results),
            *(negligible(dtype), gemm.product[dtype]),
        )

    rnn_groups.run_groups(loop[dtype], arguments_for, lod, 3 * size * size)
    if initial is None:
        return None
    d_initial = arrays.empty((len(offsets) - 1, size), dtype)
    for group, d_states in left:
        d_initial[group] = d_states
    return d_initial


def _checked_weight(weight: Array, dtype: np.dtype) -> Array:
    return arrays.dense(weight, dtype, (len(weight), 3 * len(weight)))


def _gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
) -> tuple[Array | None, ...]:
    (gates, weight, _, initial, lod), dtype = inputs, saved.dtype
    rows, size = len(gates), len(weight)
    d_gates = arrays.empty((rows, 3 * size), dtype)
    d_own_candidates, previous = arrays.empty((2, rows, size), dtype)
    d_initial = run_backward(
        *(_backward, saved, outputs[0], cotangents[0]),
        (gemm.packed(_checked_weight(weight, dtype).T, dtype),),
        (d_gates, d_own_candidates, previous),
        *(initial, lod, reverse),
    )
    # The projection's gradient is that of the gates, except for the candidate.
    shared, own = slice(0, 2 * size), slice(2 * size, None)
    d_weight = arrays.empty((size, 3 * size), dtype) if needs[1] else None
    d_bias = arrays.empty((3 * size,), dtype) if needs[2] else None
    for columns, d_projected in ((shared, d_gates[:, shared]), (own, d_own_candidates)):
        if d_weight is not None:
            gemm.multiply(previous.T, d_projected, out=d_weight[:, columns])
        if d_bias is not None:
            d_bias[columns] = column_sums(d_projected)
    return d_gates, d_weight, d_bias, d_initial, None


@KERNELS.add("gru", accepts=is_float, gradient=_gradient, steady=(1,))
def gru(
    gates: Array,
    weight: Weight,
    bias: Array | None,
    initial: Array | None,
    lod: LoD,
    *,
    reverse: bool,
    save: bool,
) -> tuple[Array, Array | None]:
    dtype, size = gates.dtype, len(gemm.array_of(weight))
    panels = gemm.packed_weight(weight, dtype, (size, 3 * size))
    bias = arrays.optional(bias, dtype, (3 * size,))
    return run_forward(_forward, gates, (panels, bias), size, initial, lod, reverse, save)


def write_forward(
    loop: Loop, tape: Tape, gates: Matrix, weights: tuple[Any, ...], lod: Given, reverse: bool
) -> Matrix:
    """`run_forward` as a step of a tape, for one sequence that starts from zeros."""
    size = gates.width // 3
    out, sequence = tape.new(size), (1, rnn_groups.ONLY_SEQUENCE, tape.only_sequence(lod))
    tape.whole(
        *(loop[FLOAT32], per_row(rnn_groups.ALONE * 3 * size * size), *sequence, size, reverse),
        *(*gates.spaced, *weights, tape.zeros(size), tape.scratch(3 * size), out, None),
        gemm.product[FLOAT32],
    )
    return out


@link("gru", "mWwg", rnn_groups.starts_from_zeros)
def _write(
    tape: Tape,
    gates: Matrix,
    weight: Weight,
    bias: Array | None,
    initial: None,
    lod: Given,
    *,
    reverse: bool,
) -> Matrix:
    shape = gates.width // 3, gates.width
    weights = gemm.packed_weight(weight, FLOAT32, shape), tape.weight(bias, shape[1:])
    return write_forward(_forward, tape, gates, weights, lod, reverse)
