"""The GRU that resets its state before projecting it, which takes two products a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, gemm
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.gemm import PACKED, Weight
from lodflow_numpy.tuned.gru import run_backward, run_forward, write_forward
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, invoke, is_given, lanes, null_like
from lodflow_numpy.tuned.jit.maths import sigmoid, tanh
from lodflow_numpy.tuned.jit.rows import length_of, row_at
from lodflow_numpy.tuned.jit.vectors import flushed, load, prefetch, store
from lodflow_numpy.tuned.products import column_sums
from lodflow_numpy.tuned.rnn_groups import starts_from_zeros
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float
from lodflow_numpy.tuned.tape import Given, Matrix, Tape, link


# fmt: off
@Loop
def _forward(
    count: int, group: Ints, offsets: Ints, size: int, reverse: int,
    gates: Floats, gates_row: int, gate_weight: Floats, candidate_weight: Floats, bias: Floats,
    reset_at: int, sign: float,
    states: Floats, projected: Floats, out: Floats, saved: Floats, product: int,
) -> None:
    """A row of `saved` holds the reset, update and candidate gates, and reset * state.

    The first two gates start at columns 0 and `size`, and `reset_at` says which is the reset gate.
    The update gate's input is multiplied by `sign`. Between the two products, a row of `projected`
    holds reset * state and the update gate.
    """
    live, update_at = count, size - reset_at
    for step in range(length_of(offsets, group[0])):
        while length_of(offsets, group[live - 1]) <= step:
            live -= 1
        invoke(
            product, live, 2 * size, size, states, size, 1, gate_weight, PACKED,
            projected, 3 * size, bias, 0, 0,
        )
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            ahead = row_at(offsets, group[min(rank + 1, live - 1)], step, reverse)
            for at in range(0, size, lanes(out)):
                prefetch(gates + (ahead * gates_row + at), 3, size)
                left = size - at
                given, own = gates + (row * gates_row + at), projected + (rank * 3 * size + at)
                reset = sigmoid(load(given + reset_at, left) + load(own + reset_at, left))
                update = load(given + update_at, left) + load(own + update_at, left)
                update = sigmoid(update * sign)
                reset_state = reset * load(states + (rank * size + at), left)
                store(own, left, reset_state)
                store(own + size, left, update)
                if is_given(saved):
                    prefetch(saved + (ahead * 4 * size + at), 4, size)
                    kept = saved + (row * 4 * size + at)
                    store(kept, left, reset)
                    store(kept + size, left, update)
                    store(kept + 3 * size, left, reset_state)
        invoke(
            product, live, size, size, projected, 3 * size, 1, candidate_weight, PACKED,
            projected + 2 * size, 3 * size, bias + (2 * size if is_given(bias) else 0), 0, 0,
        )
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            ahead = row_at(offsets, group[min(rank + 1, live - 1)], step, reverse)
            for at in range(0, size, lanes(out)):
                prefetch(out + (ahead * size + at))
                left, state = size - at, states + (rank * size + at)
                given, own = gates + (row * gates_row + at), projected + (rank * 3 * size + at)
                candidate = tanh(load(given + 2 * size, left) + load(own + 2 * size, left))
                hidden = candidate + load(own + size, left) * (load(state, left) - candidate)
                store(state, left, hidden)
                store(out + (row * size + at), left, hidden)
                if is_given(saved):
                    store(saved + (row * 4 * size + 2 * size + at), left, candidate)


@Loop
def _backward(
    count: int, group: Ints, offsets: Ints, size: int, reverse: int,
    saved: Floats, out: Floats, starts: Floats, d_out: Floats, d_out_row: int,
    gate_transposed: Floats, candidate_transposed: Floats, reset_at: int, sign: float,
    d_states: Floats, d_projected: Floats, d_gates: Floats,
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
                prefetch(saved + (ahead * 4 * size + at), 3, size)
                prefetch(out + ((ahead + 1 if reverse else ahead - 1) * size + at))
                prefetch(d_out + (ahead * d_out_row + at))
                prefetch(d_gates + (ahead * 3 * size + at), 3, size)
                prefetch(previous + (ahead * size + at))
                left, kept = size - at, saved + (row * 4 * size + at)
                update, candidate = load(kept + size, left), load(kept + 2 * size, left)
                hidden, d_state = load(old_hidden + at, left), d_states + (rank * size + at)
                d_hidden = load(d_state, left) + load(d_out + (row * d_out_row + at), left)
                d_hidden = flushed(d_hidden, least)
                d_mixed = d_hidden * (1.0 - update)
                d_update = d_mixed * update * (hidden - candidate) * sign
                d_candidate = d_mixed * (1.0 - candidate * candidate)
                store(d_state, left, d_hidden * update)
                store(previous + (row * size + at), left, hidden)
                for target in d_gates + row * 3 * size, d_projected + rank * 3 * size:
                    store(target + (size - reset_at + at), left, d_update)
                    store(target + (2 * size + at), left, d_candidate)
        # Store the gradient of reset * state where the reset gate's gradient will go.
        invoke(
            product, live, size, size, d_projected + 2 * size, 3 * size, 1,
            candidate_transposed, PACKED, d_projected + reset_at, 3 * size, null_like(out), 0, 0,
        )
        for rank in range(live):
            row = row_at(offsets, group[rank], step, reverse)
            for at in range(0, size, lanes(out)):
                left, own = size - at, d_projected + (rank * 3 * size + reset_at + at)
                reset = load(saved + (row * 4 * size + at), left)
                d_hidden, d_state = load(own, left) * reset, d_states + (rank * size + at)
                d_reset = d_hidden * (1.0 - reset) * load(previous + (row * size + at), left)
                store(d_state, left, load(d_state, left) + d_hidden)
                store(own, left, d_reset)
                store(d_gates + (row * 3 * size + reset_at + at), left, d_reset)
        invoke(
            product, live, size, 2 * size, d_projected, 3 * size, 1, gate_transposed, PACKED,
            d_states, size, d_states, size, 0,
        )
# fmt: on


def _checked_weights(gates: Array, gate_weight: Array, candidate_weight: Array) -> list[Array]:
    size = len(gate_weight)
    return [
        arrays.spaced_rows(weight, gates.dtype, (size, parts * size))[0]
        for weight, parts in ((gate_weight, 2), (candidate_weight, 1))
    ]


def _gradients(
    inputs: Sequence[Any],
    layout: tuple[int, float],
    reverse: bool,
    results: tuple[Array, Array, Array | None],
    d_weights: tuple[Array | None, ...],
) -> tuple[Array, Array | None]:
    """From (saved, output, its cotangent), fill `d_weights`; return d_gates and d_initial.

    `inputs` are those of `update_first_gru`, and `layout` is the loops' (reset_at, sign).
    """
    (gates, *weights, _, initial, lod), saved = inputs, results[0]
    dtype, rows, size = saved.dtype, len(gates), len(weights[0])
    d_gates, previous = arrays.empty((rows, 3 * size), dtype), arrays.empty((rows, size), dtype)
    panels = [gemm.packed(weight.T, dtype) for weight in _checked_weights(gates, *weights)]
    d_initial = run_backward(
        _backward, *results, (*panels, *layout), (d_gates, previous), initial, lod, reverse
    )
    factors = (previous, d_gates[:, : 2 * size]), (saved[:, 3 * size :], d_gates[:, 2 * size :])
    for d_weight, (projected, d_projected) in zip(d_weights, factors, strict=True):
        if d_weight is not None:
            gemm.multiply(projected.T, d_projected, out=d_weight)
    return d_gates, d_initial


def _halves(weight: Array) -> tuple[Array, Array]:
    return weight[:, : 2 * len(weight)], weight[:, 2 * len(weight) :]


def _classic_gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
) -> tuple[Array | None, ...]:
    gates, weight, initial, lod = inputs
    d_weight = arrays.empty(weight.shape, saved.dtype) if needs[1] else None
    d_gates, d_initial = _gradients(
        *((gates, *_halves(weight), None, initial, lod), (0, 1.0), reverse),
        (saved, outputs[0], cotangents[0]),
        (None, None) if d_weight is None else _halves(d_weight),
    )
    return d_gates, d_weight, d_initial, None


def _classic_weights(weight: Weight, dtype: np.dtype, size: int) -> tuple[Any, ...]:
    shape, parts = (size, 3 * size), ((0, 2 * size), (2 * size, 3 * size))
    return *[gemm.packed_weight(weight, dtype, shape, part) for part in parts], None, 0, 1.0


@KERNELS.add("classic_gru", accepts=is_float, gradient=_classic_gradient, steady=(1,))
def classic_gru(
    gates: Array, weight: Weight, initial: Array | None, lod: LoD, *, reverse: bool, save: bool
) -> tuple[Array, Array | None]:
    size = len(gemm.array_of(weight))
    fixed = _classic_weights(weight, gates.dtype, size)
    return run_forward(_forward, gates, fixed, size, initial, lod, reverse, save)


@link("classic_gru", "mWg", starts_from_zeros)
def _write_classic(
    tape: Tape, gates: Matrix, weight: Weight, initial: None, lod: Given, *, reverse: bool
) -> Matrix:
    fixed = _classic_weights(weight, FLOAT32, gates.width // 3)
    return write_forward(_forward, tape, gates, fixed, lod, reverse)


def _update_first_layout(size: int, keeps: bool) -> tuple[int, float]:
    return size, 1.0 if keeps else -1.0


def _update_first_gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
    keeps: bool,
) -> tuple[Array | None, ...]:
    d_weights = tuple(
        arrays.empty(inputs[at].shape, saved.dtype) if needs[at] else None for at in (1, 2)
    )
    layout = _update_first_layout(len(inputs[1]), keeps)
    results = saved, outputs[0], cotangents[0]
    d_gates, d_initial = _gradients(inputs, layout, reverse, results, d_weights)
    return d_gates, *d_weights, column_sums(d_gates) if needs[3] else None, d_initial, None


def _panels(gates: Weight, candidate: Weight, dtype: np.dtype, size: int) -> tuple[Array, Array]:
    return (
        gemm.packed_weight(gates, dtype, (size, 2 * size)),
        gemm.packed_weight(candidate, dtype, (size, size)),
    )


@KERNELS.add("update_first_gru", accepts=is_float, gradient=_update_first_gradient, steady=(1, 2))
def update_first_gru(
    *inputs: Any, reverse: bool, keeps: bool, save: bool
) -> tuple[Array, Array | None]:
    gates, gate_weight, candidate_weight, bias, initial, lod = inputs
    dtype, size = gates.dtype, len(gemm.array_of(gate_weight))
    bias = arrays.optional(bias, dtype, (3 * size,))
    fixed = (
        *_panels(gate_weight, candidate_weight, dtype, size),
        bias,
        *_update_first_layout(size, keeps),
    )
    return run_forward(_forward, gates, fixed, size, initial, lod, reverse, save)


@link("update_first_gru", "mWWwg", starts_from_zeros)
def _write_update_first(tape: Tape, *inputs: Any, reverse: bool, keeps: bool) -> Matrix:
    gates, gate_weight, candidate_weight, bias, _, lod = inputs
    size, bias = gates.width // 3, tape.weight(bias, (gates.width,))
    fixed = (
        *_panels(gate_weight, candidate_weight, FLOAT32, size),
        bias,
        *_update_first_layout(size, keeps),
    )
    return write_forward(_forward, tape, gates, fixed, lod, reverse)
