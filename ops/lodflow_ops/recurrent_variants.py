"""The GRU that resets its state before projecting it, and the LSTM with peepholes.

Each has a second op that takes a bias and the other common gate order. If a backend has no kernel
for it, it decomposes into a reordering of the gates and the first op.
"""

from __future__ import annotations

from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import flag
from lodflow_core.control import scan
from lodflow_core.errors import api
from lodflow_core.ir import AnyLoD, compound
from lodflow_core.primitives import (
    concat,
    require_float,
    require_same_dtype,
    require_shape,
    sigmoid,
    split,
    sum,
    tanh,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.linear import linear_op
from lodflow_ops.recurrent import (
    checked_operands,
    final_states,
    lstm_states,
    start_state,
    state_pair,
)


@fused_compound("classic_gru")
def classic_gru_states(
    gates: Tensor, weight: Tensor, initial: Tensor | None, lod: AnyLoD, *, reverse: bool
) -> Tensor:
    """The states [rows, H], from `gates` [rows, 3H] and `weight` [H, 3H]."""
    return Tensor.spec(gates.dtype, (gates.shape[0], weight.shape[0]), gates.lod)


@fused_compound("peephole_lstm")
def peephole_lstm_states(
    gates: Tensor,
    weight: Tensor,
    peepholes: Tensor,
    initial_hidden: Tensor | None,
    initial_cell: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the hidden and the cell state at every row."""
    shape = (gates.shape[0], weight.shape[0])
    return Tensor.spec(gates.dtype, shape, gates.lod), Tensor.spec(gates.dtype, shape, gates.lod)


@wide_decomposition(classic_gru_states)
def _scan_classic_gru(
    gates: Tensor, weight: Tensor, initial: Tensor | None, lod: AnyLoD, *, reverse: bool
) -> Tensor:
    size = weight.shape[0]
    gate_weight, candidate_weight = weight[:, : 2 * size], weight[:, 2 * size :]

    def step(hidden: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        reset, update, candidate = split(given, 3)
        own_reset, own_update = split(linear_op(hidden, gate_weight, None), 2)
        reset_state = sigmoid(reset + own_reset) * hidden
        candidate = tanh(candidate + linear_op(reset_state, candidate_weight, None))
        hidden = candidate + sigmoid(update + own_update) * (hidden - candidate)
        return hidden, hidden

    start = start_state(initial, weight, lod)
    return scan(step, view(gates, gates.shape, lod), start, reverse=reverse)[0]


@wide_decomposition(peephole_lstm_states)
def _scan_peephole_lstm(
    gates: Tensor,
    weight: Tensor,
    peepholes: Tensor,
    initial_hidden: Tensor | None,
    initial_cell: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    peep_ingate, peep_forget, peep_output = (peepholes[gate] for gate in range(3))

    def step(state: tuple[Tensor, Tensor], given: Tensor) -> tuple[Any, Any]:
        hidden, cell = state
        ingate, forget, candidate, output = split(given + linear_op(hidden, weight, None), 4)
        ingate, forget = sigmoid(ingate + cell * peep_ingate), sigmoid(forget + cell * peep_forget)
        cell = forget * cell + ingate * tanh(candidate)
        hidden = sigmoid(output + cell * peep_output) * tanh(cell)
        return (hidden, cell), (hidden, cell)

    start = start_state(initial_hidden, weight, lod), start_state(initial_cell, weight, lod)
    return scan(step, view(gates, gates.shape, lod), start, reverse=reverse)[0]


@api
def classic_gru(
    gates: Any, weight: Any, initial: Any = None, *, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Run the GRU of Cho et al., which resets the state before projecting it.

    `gates` [rows, 3H] is the projected input with the bias, ordered reset, update, candidate, like
    the columns of `weight` [H, 3H]: r, z = sigmoid(gates_rz + h @ weight_rz),
    n = tanh(gates_n + (r * h) @ weight_n), and h' = (1 - z) * n + z * h.
    `initial` is [sequences, H]. Returns the states [rows, H] and the final ones [sequences, H].
    """
    gates, weight, (initial,), lod = checked_operands("classic_gru", 3, gates, weight, (initial,))
    reverse = flag("classic_gru", "reverse", reverse)
    states = classic_gru_states(gates, weight, initial, lod, reverse=reverse)
    return states, final_states(states, initial, lod, reverse)


@api
def peephole_lstm(
    gates: Any, weight: Any, peepholes: Any, initial: Any = None, *, reverse: bool = False
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Run an LSTM whose gates also see the cell state. The other arguments are those of `lstm`.

    The rows of `peepholes` [3, H] weigh the old cell for the input and the forget gate, and the
    new cell for the output gate.
    Returns (hidden, cell) at every row, each [rows, H], and the final (hidden, cell).
    """
    op_name = "peephole_lstm"
    gates, weight, starts, lod = checked_operands(
        op_name, 4, gates, weight, state_pair(op_name, initial)
    )
    peepholes = require_float(op_name, peepholes, "the array of peepholes")
    require_same_dtype(op_name, gates, peepholes)
    fix = "give one row each for the input, the forget and the output gate."
    require_shape(op_name, "the array of peepholes", peepholes, (3, weight.shape[0]), fix)
    reverse = flag(op_name, "reverse", reverse)
    hidden, cell = peephole_lstm_states(gates, weight, peepholes, *starts, lod, reverse=reverse)
    final_hidden = final_states(hidden, starts[0], lod, reverse)
    return (hidden, cell), (final_hidden, final_states(cell, starts[1], lod, reverse))


@compound("regroup_gates")
def regroup_gates(
    x: Tensor, bias: Tensor | None, *, order: tuple[int, ...], signs: tuple[int, ...]
) -> Tensor:
    """Convert between gate orders: block i of the result is `signs[i] * (x + bias)[order[i]]`.

    `x` is [rows, len(order) * H], cut into blocks of H columns; `bias` is [len(order) * H].
    """
    return Tensor.spec(x.dtype, x.shape, x.lod)


@regroup_gates.decomposition
def _join_blocks(
    x: Tensor, bias: Tensor | None, *, order: tuple[int, ...], signs: tuple[int, ...]
) -> Tensor:
    blocks = split(x if bias is None else x + bias, len(order))
    picked = [
        blocks[at] if sign > 0 else -blocks[at] for at, sign in zip(order, signs, strict=True)
    ]
    return view(concat(picked, 1), x.shape, None)


@regroup_gates.gradient
def _regroup_back(
    g: Tensor, y: Tensor, x: Tensor, bias: Any, order: tuple[int, ...], signs: tuple[int, ...]
) -> Any:
    back = tuple(map(order.index, range(len(order))))
    d_x = regroup_gates(g, None, order=back, signs=tuple(signs[at] for at in back))
    return lambda: d_x, lambda: sum(d_x.values, 0)


@fused_compound("update_first_gru")
def update_first_gru(
    gates: Tensor,
    gate_weight: Tensor,
    candidate_weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
    keeps: bool,
) -> Tensor:
    """`classic_gru` ordered update, reset, candidate, with weights [H, 2H] and [H, H].

    If `keeps`, the update gate multiplies the old state; otherwise it multiplies the candidate.
    """
    return Tensor.spec(gates.dtype, (gates.shape[0], gate_weight.shape[0]), gates.lod)


@wide_decomposition(update_first_gru)
def _regroup_gru(
    gates: Tensor,
    gate_weight: Tensor,
    candidate_weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
    keeps: bool,
) -> Tensor:
    signs = (1, 1 if keeps else -1, 1)  # 1 - sigmoid(x) = sigmoid(-x)
    gates = regroup_gates(gates, bias, order=(1, 0, 2), signs=signs)
    gate_weight = regroup_gates(gate_weight, None, order=(1, 0), signs=signs[:2])
    weight = concat([gate_weight, candidate_weight], 1)
    return classic_gru_states(gates, weight, initial, lod, reverse=reverse)


@fused_compound("candidate_first_lstm")
def candidate_first_lstm(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    peepholes: Tensor | None,
    initial_hidden: Tensor | None,
    initial_cell: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """`peephole_lstm`, or `lstm`, ordered candidate, input, forget, output."""
    shape = (gates.shape[0], weight.shape[0])
    return Tensor.spec(gates.dtype, shape, gates.lod), Tensor.spec(gates.dtype, shape, gates.lod)


@wide_decomposition(candidate_first_lstm)
def _regroup_lstm(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    peepholes: Tensor | None,
    *rest: Any,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    layout = {"order": (1, 2, 0, 3), "signs": (1, 1, 1, 1)}
    given = regroup_gates(gates, bias, **layout), regroup_gates(weight, None, **layout)
    if peepholes is None:
        return lstm_states(*given, *rest, reverse=reverse)
    return peephole_lstm_states(*given, peepholes, *rest, reverse=reverse)
