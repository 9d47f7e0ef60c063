"""GRU and LSTM as one `lax.scan` over sequences that are packed into slots.

Padding every sequence to the longest would mostly compute on nothing. The gradients are written
out, so that those of the weights are single large products outside the loop.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lodflow_core.backend import Kernels, LoD, is_narrow
from lodflow_core.compiler import Tensor
from lodflow_jax.buckets import SMALLEST
from lodflow_jax.padding import Array, Call, resize, resize_axis, rows_at
from lodflow_jax.tables import Table, with_tables

KERNELS = Kernels()


def _pack(lod: LoD) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Each sequence's slot and first step, and the shape [steps, slots] that holds them."""
    lengths = lod.lengths().tolist()
    # Use as many slots as stay full while the longest sequence runs. The count grows by factors of
    # 4, so that similar batches get the same count and no count reuses another's code.
    count = SMALLEST
    while 4 * count * max(lod.longest(), 1) <= lod.rows:
        count *= 4
    loads = [(0, lane) for lane in range(count)]
    lanes, starts = np.zeros((2, len(lengths)), np.int64)
    for sequence in np.argsort(-lod.lengths(), kind="stable").tolist():
        load, lane = starts[sequence], lanes[sequence] = loads[0]
        heapq.heapreplace(loads, (load + lengths[sequence], lane))
    return lanes, starts, (max(loads)[0], count)


def _lane_tables(*inputs: Any, reverse: bool) -> Sequence[np.ndarray]:
    lod: LoD = inputs[-1]

    def make() -> Sequence[np.ndarray]:
        lanes, starts, shape = lod.derived("lanes", lambda: _pack(lod))
        owners, positions = lod.row_ids(), lod.positions()
        if reverse:
            positions = lod.lengths()[owners] - 1 - positions
        steps, lanes = starts[owners] + positions, lanes[owners]
        rows, beginning = np.full((2, *shape), -1)
        rows[steps, lanes] = np.arange(lod.rows)
        beginning[steps, lanes] = np.where(positions == 0, owners, -1)
        return rows, beginning, steps, lanes

    return lod.derived(("lane tables", reverse), make)


_with_lanes = with_tables(
    _lane_tables,
    *[Table("the steps or lanes of a recurrent layer", 2)] * 2,
    *[Table("the rows of a recurrent layer", fill=0)] * 2,
)


class _Lanes:
    """Moves values between packed rows [rows, width] and slots [steps, slots, width]."""

    def __init__(self, call: Call, shape: Sequence[int] | None = None) -> None:
        rows, beginning, self._steps, self._lanes = call.tables
        # A gradient must use the padded sizes of its forward kernel.
        self._rows, self._beginning = (resize(x, shape or x.shape, -1) for x in (rows, beginning))
        self.continues = ((self._rows >= 0) & (self._beginning < 0))[..., None]
        self.count = self._rows.shape[1]

    def spread(self, x: Array | None) -> Array | None:
        return None if x is None else rows_at(x, self._rows)

    def starts(self, initial: Array | None) -> Array | None:
        """Each sequence's initial state, at the place where it begins."""
        return None if initial is None else rows_at(initial, self._beginning)

    def packed(self, x: Array) -> Array:
        return x.at[self._steps, self._lanes].get(mode="clip")

    def at_starts(self, x: Array, initial: Array | None) -> Array | None:
        """The reverse of `starts`."""
        if initial is None:
            return None
        targets = jnp.where(self._beginning < 0, len(initial), self._beginning)
        return jnp.zeros_like(initial).at[targets].add(x, mode="drop")


def _or_zero(x: Array | None) -> Any:
    return 0 if x is None else x


def _weight_gradient(call: Call, states: Array, gradients: Array) -> Array:
    return jnp.einsum("tlh,tlg->hg", states, gradients, precision=call.frame.precision)


def _accepts(*inputs: Any, reverse: bool) -> bool:
    """The widths must be fixed, since the gates are cut apart at fixed places."""
    widths = [
        *inputs[1].shape,
        *(x.shape[-1] for x in inputs if isinstance(x, Tensor) and x.ndim == 2),
    ]
    return all(isinstance(size, int) for size in widths) and not is_narrow(inputs[0].dtype)


def _gru_gradient(
    call: Call, saved: Any, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, reverse: bool
) -> Sequence[Any]:
    _, weight, _, initial, _ = inputs
    lanes, transposed = _Lanes(call, saved[0].shape[:2]), weight.T

    def step_back(later: Array, given: Any) -> Any:
        arriving, continues, before, reset, update, candidate, own_candidate = given
        g = later + arriving
        g_candidate = g * (1 - update) * (1 - candidate * candidate)
        g_update = g * (before - candidate) * update * (1 - update)
        g_reset = g_candidate * own_candidate * reset * (1 - reset)
        g_own = jnp.concatenate([g_reset, g_update, g_candidate * reset], 1)
        g_before = g * update + jnp.matmul(g_own, transposed, precision=call.frame.precision)
        return jnp.where(continues, g_before, 0), (g_own, g_candidate, g_before)

    given = (lanes.spread(cotangents[0]), lanes.continues, *saved)
    _, (g_own, g_candidate, g_before) = lax.scan(
        step_back, jnp.zeros_like(saved[0][0]), given, reverse=True
    )
    g_gates = jnp.concatenate([g_own[..., : 2 * len(weight)], g_candidate], -1)
    return (
        lanes.packed(g_gates),
        _weight_gradient(call, saved[0], g_own),
        g_own.sum((0, 1)),
        lanes.at_starts(g_before, initial),
    )


@KERNELS.add("gru", accepts=_accepts, gradient=_gru_gradient)
@_with_lanes
def gru(
    call: Call,
    gates: Array,
    weight: Array,
    bias: Any,
    initial: Any,
    lod: Any,
    *,
    reverse: bool,
    save: bool,
) -> tuple[Array, Any]:
    lanes = _Lanes(call)
    bias = 0 if bias is None else resize_axis(bias, 0, weight.shape[1])

    def step(hidden: Array, given: Any) -> Any:
        gates, continues, start = given
        before = jnp.where(continues, hidden, _or_zero(start))
        own = jnp.split(jnp.matmul(before, weight, precision=call.frame.precision) + bias, 3, 1)
        reset, update, candidate = jnp.split(gates, 3, 1)
        reset, update = lax.logistic(reset + own[0]), lax.logistic(update + own[1])
        candidate = jnp.tanh(candidate + reset * own[2])
        hidden = candidate + update * (before - candidate)
        return hidden, (hidden, (before, reset, update, candidate, own[2]))

    given = lanes.spread(gates), lanes.continues, lanes.starts(initial)
    _, (states, saved) = lax.scan(step, jnp.zeros((lanes.count, len(weight)), gates.dtype), given)
    return lanes.packed(states), saved


def _classic_gru_gradient(
    call: Call, saved: Any, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, reverse: bool
) -> Sequence[Any]:
    _, weight, initial, _ = inputs
    lanes, shared = _Lanes(call, saved[0].shape[:2]), 2 * len(weight)
    gate_transposed, candidate_transposed = jnp.split(weight.T, [shared])

    def step_back(later: Array, given: Any) -> Any:
        arriving, continues, before, reset, update, candidate = given
        g = later + arriving
        g_candidate = g * (1 - update) * (1 - candidate * candidate)
        g_update = g * (before - candidate) * update * (1 - update)
        g_kept = jnp.matmul(g_candidate, candidate_transposed, precision=call.frame.precision)
        g_both = jnp.concatenate([g_kept * before * reset * (1 - reset), g_update], 1)
        g_before = jnp.matmul(g_both, gate_transposed, precision=call.frame.precision)
        g_before += g * update + g_kept * reset
        return jnp.where(continues, g_before, 0), (g_both, g_candidate, g_before)

    given = (lanes.spread(cotangents[0]), lanes.continues, *saved)
    _, (g_both, g_candidate, g_before) = lax.scan(
        step_back, jnp.zeros_like(saved[0][0]), given, reverse=True
    )
    g_weights = [
        _weight_gradient(call, saved[0], g_both),
        _weight_gradient(call, saved[0] * saved[1], g_candidate),
    ]
    return (
        lanes.packed(jnp.concatenate([g_both, g_candidate], -1)),
        jnp.concatenate(g_weights, 1),
        lanes.at_starts(g_before, initial),
    )


@KERNELS.add("classic_gru", accepts=_accepts, gradient=_classic_gru_gradient)
@_with_lanes
def classic_gru(
    call: Call, gates: Array, weight: Array, initial: Any, lod: Any, *, reverse: bool, save: bool
) -> tuple[Array, Any]:
    lanes, shared = _Lanes(call), 2 * len(weight)
    gate_weight, candidate_weight = jnp.split(weight, [shared], 1)

    def step(hidden: Array, given: Any) -> Any:
        gates, continues, start = given
        before = jnp.where(continues, hidden, _or_zero(start))
        own = jnp.matmul(before, gate_weight, precision=call.frame.precision)
        reset, update = jnp.split(lax.logistic(gates[:, :shared] + own), 2, 1)
        own = jnp.matmul(reset * before, candidate_weight, precision=call.frame.precision)
        candidate = jnp.tanh(gates[:, shared:] + own)
        hidden = candidate + update * (before - candidate)
        return hidden, (hidden, (before, reset, update, candidate))

    given = lanes.spread(gates), lanes.continues, lanes.starts(initial)
    _, (states, saved) = lax.scan(step, jnp.zeros((lanes.count, len(weight)), gates.dtype), given)
    return lanes.packed(states), saved


def _peephole_gradient(
    call: Call, saved: Any, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, reverse: bool
) -> Sequence[Any]:
    _, weight, peepholes, initial_hidden, initial_cell, _ = inputs
    lanes, transposed = _Lanes(call, saved[0].shape[:2]), weight.T

    def step_back(later: Any, given: Any) -> Any:
        arriving, continues, cell_before, enter, forget, candidate, output, squashed = given
        g_hidden = later[0] + _or_zero(arriving[0])
        g_cell = later[1] + _or_zero(arriving[1]) + g_hidden * output * (1 - squashed * squashed)
        g_output = g_hidden * squashed * output * (1 - output)
        if peepholes is not None:
            g_cell += g_output * peepholes[2]
        parts = [
            g_cell * candidate * enter * (1 - enter),
            g_cell * cell_before * forget * (1 - forget),
            g_cell * enter * (1 - candidate * candidate),
            g_output,
        ]
        g_gates = jnp.concatenate(parts, 1)
        earlier = [jnp.matmul(g_gates, transposed, precision=call.frame.precision), g_cell * forget]
        if peepholes is not None:
            earlier[1] += parts[0] * peepholes[0] + parts[1] * peepholes[1]
        return [jnp.where(continues, g, 0) for g in earlier], (g_gates, earlier)

    given = ([lanes.spread(g) for g in cotangents], lanes.continues, *saved[1:])
    _, (g_gates, earlier) = lax.scan(
        step_back, [jnp.zeros_like(saved[0][0])] * 2, given, reverse=True
    )
    g_peepholes = None
    if peepholes is not None:
        cell_before, enter, forget, candidate = saved[1:5]
        g_enter, g_forget, _, g_output = jnp.split(g_gates, 4, -1)
        cell = forget * cell_before + enter * candidate
        seen = [g_enter * cell_before, g_forget * cell_before, g_output * cell]
        g_peepholes = jnp.stack([each.sum((0, 1)) for each in seen])
    return (
        lanes.packed(g_gates),
        _weight_gradient(call, saved[0], g_gates),
        g_peepholes,
        lanes.at_starts(earlier[0], initial_hidden),
        lanes.at_starts(earlier[1], initial_cell),
    )


def _run_lstm(
    call: Call,
    gates: Array,
    weight: Array,
    peepholes: Any,
    initial_hidden: Any,
    initial_cell: Any,
    lod: Any,
    *,
    reverse: bool,
    save: bool,
) -> tuple[Array, Array, Any]:
    lanes = _Lanes(call)

    def step(state: Any, given: Any) -> Any:
        gates, continues, starts = given
        before = [
            jnp.where(continues, x, _or_zero(start)) for x, start in zip(state, starts, strict=True)
        ]
        gates = gates + jnp.matmul(before[0], weight, precision=call.frame.precision)
        enter, forget, candidate, output = jnp.split(gates, 4, 1)
        if peepholes is not None:
            enter, forget = enter + before[1] * peepholes[0], forget + before[1] * peepholes[1]
        enter, forget, candidate = lax.logistic(enter), lax.logistic(forget), jnp.tanh(candidate)
        cell = forget * before[1] + enter * candidate
        output = lax.logistic(output if peepholes is None else output + cell * peepholes[2])
        squashed = jnp.tanh(cell)
        state = [output * squashed, cell]
        return state, (state, (*before, enter, forget, candidate, output, squashed))

    given = (
        lanes.spread(gates),
        lanes.continues,
        [lanes.starts(initial_hidden), lanes.starts(initial_cell)],
    )
    zeros = jnp.zeros((lanes.count, len(weight)), gates.dtype)
    _, ((hidden, cell), saved) = lax.scan(step, [zeros, zeros], given)
    return lanes.packed(hidden), lanes.packed(cell), saved


KERNELS.add("peephole_lstm", accepts=_accepts, gradient=_peephole_gradient)(_with_lanes(_run_lstm))


def _lstm_gradient(call: Call, saved: Any, inputs: Any, *rest: Any, reverse: bool) -> Sequence[Any]:
    found = _peephole_gradient(
        call, saved, (*inputs[:2], None, *inputs[2:]), *rest, reverse=reverse
    )
    return *found[:2], *found[3:]


@KERNELS.add("lstm", accepts=_accepts, gradient=_lstm_gradient)
@_with_lanes
def lstm(call: Call, gates: Array, weight: Array, *rest: Any, **attrs: Any) -> Any:
    return _run_lstm(call, gates, weight, None, *rest, **attrs)
