"""GRU and LSTM as one `lax.scan` over sequences that are packed into slots.

Padding every sequence to the longest would mostly compute on nothing. The gradients are written
out, so that those of the weights are single large products outside the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from lodflow_core.backend import Kernels, is_narrow
from lodflow_core.compiler import Tensor
from lodflow_jax.calls import Call
from lodflow_jax.kernels.slots import Slots, with_slots
from lodflow_jax.padding import Array, resize_axis

KERNELS = Kernels()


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
    call: Call,
    saved: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
) -> Sequence[Any]:
    _, weight, _, initial, _ = inputs
    slots, transposed = Slots(call, saved[0].shape[:2]), weight.T

    def step_back(later: Array, given: Any) -> Any:
        arriving, continues, before, reset, update, candidate, own_candidate = given
        g = later + arriving
        g_candidate = g * (1 - update) * (1 - candidate * candidate)
        g_update = g * (before - candidate) * update * (1 - update)
        g_reset = g_candidate * own_candidate * reset * (1 - reset)
        g_own = jnp.concatenate([g_reset, g_update, g_candidate * reset], 1)
        g_before = g * update + jnp.matmul(g_own, transposed, precision=call.frame.precision)
        return jnp.where(continues, g_before, 0), (g_own, g_candidate, g_before)

    given = (slots.spread(cotangents[0]), slots.continues, *saved)
    _, (g_own, g_candidate, g_before) = lax.scan(
        step_back, jnp.zeros_like(saved[0][0]), given, reverse=True
    )
    g_gates = jnp.concatenate([g_own[..., : 2 * len(weight)], g_candidate], -1)
    return (
        slots.packed(g_gates),
        _weight_gradient(call, saved[0], g_own),
        g_own.sum((0, 1)),
        slots.at_starts(g_before, initial),
    )


@KERNELS.add("gru", accepts=_accepts, gradient=_gru_gradient)
@with_slots
def gru(
    call: Call,
    gates: Array,
    weight: Array,
    bias: Any,
    initial: Array | None,
    lod: Any,
    *,
    reverse: bool,
    save: bool,
) -> tuple[Array, Any]:
    slots = Slots(call)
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

    given = slots.spread(gates), slots.continues, slots.starts(initial)
    _, (states, saved) = lax.scan(step, jnp.zeros((slots.count, len(weight)), gates.dtype), given)
    return slots.packed(states), saved


def _classic_gru_gradient(
    call: Call,
    saved: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
) -> Sequence[Any]:
    _, weight, initial, _ = inputs
    slots, shared = Slots(call, saved[0].shape[:2]), 2 * len(weight)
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

    given = (slots.spread(cotangents[0]), slots.continues, *saved)
    _, (g_both, g_candidate, g_before) = lax.scan(
        step_back, jnp.zeros_like(saved[0][0]), given, reverse=True
    )
    g_weights = [
        _weight_gradient(call, saved[0], g_both),
        _weight_gradient(call, saved[0] * saved[1], g_candidate),
    ]
    return (
        slots.packed(jnp.concatenate([g_both, g_candidate], -1)),
        jnp.concatenate(g_weights, 1),
        slots.at_starts(g_before, initial),
    )


@KERNELS.add("classic_gru", accepts=_accepts, gradient=_classic_gru_gradient)
@with_slots
def classic_gru(
    call: Call,
    gates: Array,
    weight: Array,
    initial: Array | None,
    lod: Any,
    *,
    reverse: bool,
    save: bool,
) -> tuple[Array, Any]:
    slots, shared = Slots(call), 2 * len(weight)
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

    given = slots.spread(gates), slots.continues, slots.starts(initial)
    _, (states, saved) = lax.scan(step, jnp.zeros((slots.count, len(weight)), gates.dtype), given)
    return slots.packed(states), saved


def _peephole_gradient(
    call: Call,
    saved: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
) -> Sequence[Any]:
    _, weight, peepholes, initial_hidden, initial_cell, _ = inputs
    slots, transposed = Slots(call, saved[0].shape[:2]), weight.T

    def step_back(later: Any, given: Any) -> Any:
        arriving, continues, cell_before, ingate, forget, candidate, output, tanh_cell = given
        g_hidden = later[0] + _or_zero(arriving[0])
        g_cell = later[1] + _or_zero(arriving[1]) + g_hidden * output * (1 - tanh_cell * tanh_cell)
        g_output = g_hidden * tanh_cell * output * (1 - output)
        if peepholes is not None:
            g_cell += g_output * peepholes[2]
        parts = [
            g_cell * candidate * ingate * (1 - ingate),
            g_cell * cell_before * forget * (1 - forget),
            g_cell * ingate * (1 - candidate * candidate),
            g_output,
        ]
        g_gates = jnp.concatenate(parts, 1)
        earlier = [jnp.matmul(g_gates, transposed, precision=call.frame.precision), g_cell * forget]
        if peepholes is not None:
            earlier[1] += parts[0] * peepholes[0] + parts[1] * peepholes[1]
        return [jnp.where(continues, g, 0) for g in earlier], (g_gates, earlier)

    given = ([slots.spread(g) for g in cotangents], slots.continues, *saved[1:])
    _, (g_gates, earlier) = lax.scan(
        step_back, [jnp.zeros_like(saved[0][0])] * 2, given, reverse=True
    )
    g_peepholes = None
    if peepholes is not None:
        cell_before, ingate, forget, candidate = saved[1:5]
        g_ingate, g_forget, _, g_output = jnp.split(g_gates, 4, -1)
        cell = forget * cell_before + ingate * candidate
        seen = [g_ingate * cell_before, g_forget * cell_before, g_output * cell]
        g_peepholes = jnp.stack([each.sum((0, 1)) for each in seen])
    return (
        slots.packed(g_gates),
        _weight_gradient(call, saved[0], g_gates),
        g_peepholes,
        slots.at_starts(earlier[0], initial_hidden),
        slots.at_starts(earlier[1], initial_cell),
    )


def _run_lstm(
    call: Call,
    gates: Array,
    weight: Array,
    peepholes: Array | None,
    initial_hidden: Array | None,
    initial_cell: Array | None,
    lod: Any,
    *,
    reverse: bool,
    save: bool,
) -> tuple[Array, Array, Any]:
    slots = Slots(call)

    def step(state: Any, given: Any) -> Any:
        gates, continues, starts = given
        before = [
            jnp.where(continues, x, _or_zero(start)) for x, start in zip(state, starts, strict=True)
        ]
        gates = gates + jnp.matmul(before[0], weight, precision=call.frame.precision)
        ingate, forget, candidate, output = jnp.split(gates, 4, 1)
        if peepholes is not None:
            ingate, forget = ingate + before[1] * peepholes[0], forget + before[1] * peepholes[1]
        ingate, forget, candidate = lax.logistic(ingate), lax.logistic(forget), jnp.tanh(candidate)
        cell = forget * before[1] + ingate * candidate
        output = lax.logistic(output if peepholes is None else output + cell * peepholes[2])
        tanh_cell = jnp.tanh(cell)
        state = [output * tanh_cell, cell]
        return state, (state, (*before, ingate, forget, candidate, output, tanh_cell))

    given = (
        slots.spread(gates),
        slots.continues,
        [slots.starts(initial_hidden), slots.starts(initial_cell)],
    )
    zeros = jnp.zeros((slots.count, len(weight)), gates.dtype)
    _, ((hidden, cell), saved) = lax.scan(step, [zeros, zeros], given)
    return slots.packed(hidden), slots.packed(cell), saved


KERNELS.add("peephole_lstm", accepts=_accepts, gradient=_peephole_gradient)(with_slots(_run_lstm))


def _lstm_gradient(
    call: Call, saved: Any, inputs: Sequence[Any], *rest: Any, reverse: bool
) -> Sequence[Any]:
    found = _peephole_gradient(
        call, saved, (*inputs[:2], None, *inputs[2:]), *rest, reverse=reverse
    )
    return *found[:2], *found[3:]


@KERNELS.add("lstm", accepts=_accepts, gradient=_lstm_gradient)
@with_slots
def lstm(call: Call, gates: Array, weight: Array, *rest: Any, **attrs: Any) -> Any:
    return _run_lstm(call, gates, weight, None, *rest, **attrs)
