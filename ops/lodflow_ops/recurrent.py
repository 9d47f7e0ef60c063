"""GRU and LSTM over packed sequences, with PyTorch's gate orders and equations."""

from __future__ import annotations

from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import flag
from lodflow_core.control import scan
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ArgumentTypeError
from lodflow_core.host import index_maps
from lodflow_core.ir import AnyLoD
from lodflow_core.primitives import (
    column,
    filled,
    lengths_of,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    sequence_input,
    sigmoid,
    split,
    take_rows,
    tanh,
    where,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.linear import linear_op

# Both ops take the input already projected to the gates, so that the projection is one large
# product outside the loop. The LoD has one level. A missing initial state means zeros.


@fused_compound("gru")
def _gru(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> Tensor:
    return Tensor.spec(gates.dtype, (gates.shape[0], weight.shape[0]), gates.lod)


@fused_compound("lstm")
def lstm_states(
    gates: Tensor,
    weight: Tensor,
    initial_hidden: Tensor | None,
    initial_cell: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the hidden and the cell state at every row."""
    shape = (gates.shape[0], weight.shape[0])
    return Tensor.spec(gates.dtype, shape, gates.lod), Tensor.spec(gates.dtype, shape, gates.lod)


def start_state(initial: Tensor | None, weight: Tensor, lod: AnyLoD) -> Tensor:
    """`initial` [sequences, H], or zeros if it is None."""
    return filled((lod.count(), weight.shape[0]), 0, weight.dtype) if initial is None else initial


@wide_decomposition(_gru)
def _scan_gru(
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> Tensor:
    def step(hidden: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        reset, update, candidate = split(given, 3)
        own_reset, own_update, own_candidate = split(linear_op(hidden, weight, bias), 3)
        candidate = tanh(candidate + sigmoid(reset + own_reset) * own_candidate)
        hidden = candidate + sigmoid(update + own_update) * (hidden - candidate)
        return hidden, hidden

    start = start_state(initial, weight, lod)
    return scan(step, view(gates, gates.shape, lod), start, reverse=reverse)[0]


@wide_decomposition(lstm_states)
def _scan_lstm(
    gates: Tensor,
    weight: Tensor,
    initial_hidden: Tensor | None,
    initial_cell: Tensor | None,
    lod: AnyLoD,
    *,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    def step(state: tuple[Tensor, Tensor], given: Tensor) -> tuple[Any, Any]:
        hidden, cell = state
        ingate, forget, candidate, output = split(given + linear_op(hidden, weight, None), 4)
        cell = sigmoid(forget) * cell + sigmoid(ingate) * tanh(candidate)
        hidden = sigmoid(output) * tanh(cell)
        return (hidden, cell), (hidden, cell)

    start = start_state(initial_hidden, weight, lod), start_state(initial_cell, weight, lod)
    return scan(step, view(gates, gates.shape, lod), start, reverse=reverse)[0]


def checked_operands(
    op_name: str, parts: int, gates: Any, weight: Any, states: tuple[Any, ...]
) -> tuple[Tensor, Tensor, list[Tensor | None], Any]:
    """Check `gates` [rows, parts * H], `weight` [H, parts * H] and `states` [sequences, H].

    Returns them as tensors, and the innermost LoD level.
    """
    gates, _ = sequence_input(op_name, require_float(op_name, gates), -1)
    weight = require_float(op_name, weight, "the weight")
    require_rank(op_name, "the weight", weight, "hidden", f"{parts} * hidden")
    size, lod = weight.shape[0], index_maps.segments(gates.lod)
    fix = f"for H hidden units, the gates are [rows, {parts} * H] and the weight [H, {parts} * H]."
    require_shape(op_name, "the weight", weight, (size, parts * size), fix)
    require_shape(op_name, "the array of gates", gates, (gates.shape[0], parts * size), fix)
    starts = [None if each is None else require_float(op_name, each) for each in states]
    require_same_dtype(op_name, gates, weight, *starts)
    for start in starts:
        if start is not None:
            fix = "give one row of the hidden size for each innermost sequence."
            require_shape(op_name, "the initial state", start, (lod.count(), size), fix)
    return gates, weight, starts, lod


def state_pair(op_name: str, initial: Any) -> tuple[Any, ...]:
    """An LSTM's initial (hidden, cell), which is (None, None) if it is not given."""
    if initial is not None and not (isinstance(initial, tuple | list) and len(initial) == 2):
        raise ArgumentTypeError(
            f"{op_name}: the initial state is not a pair.", fix="pass (hidden, cell)."
        )
    return tuple(initial or (None, None))


def final_states(states: Tensor, initial: Tensor | None, lod: AnyLoD, reverse: bool) -> Tensor:
    """Each sequence's last state [sequences, H]. An empty sequence keeps its initial state."""
    last = take_rows(states, index_maps.end_rows(lod, not reverse), None, lod.count())
    if initial is not None:
        last = where(column(lengths_of(lod), 2) > 0, last, view(initial, last.shape, None))
    return view(last, last.shape, index_maps.levels(states.lod, 0, -1))


@replayed
def gru(
    gates: Any, weight: Any, bias: Any = None, initial: Any = None, *, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Run a GRU along each innermost sequence. `nn.GRU` is the layer to use.

    `gates` [rows, 3H] is the projected input, ordered reset, update, candidate; `weight` [H, 3H]
    and `bias` [3H] project the state. With p = h @ weight + bias: r = sigmoid(gates_r + p_r),
    z = sigmoid(gates_z + p_z), n = tanh(gates_n + r * p_n), and h' = (1 - z) * n + z * h.
    `initial` is [sequences, H]. Returns the states [rows, H] and the final ones [sequences, H].
    """
    gates, weight, (initial,), lod = checked_operands("gru", 3, gates, weight, (initial,))
    if bias is not None:
        bias = require_float("gru", bias, "the bias")
        require_same_dtype("gru", gates, bias)
        require_shape("gru", "the bias", bias, weight.shape[1:], "give one bias for each gate.")
    states = _gru(gates, weight, bias, initial, lod, reverse=flag("gru", "reverse", reverse))
    return states, final_states(states, initial, lod, reverse)


@replayed
def lstm(
    gates: Any, weight: Any, initial: Any = None, *, reverse: bool = False
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Run an LSTM along each innermost sequence. `nn.LSTM` is the layer to use.

    `gates` [rows, 4H] is the projected input with the bias, ordered input, forget, candidate,
    output; `weight` [H, 4H] projects the state. `initial` is (hidden, cell), each [sequences, H].
    Returns the hidden states [rows, H] and the final (hidden, cell).
    """
    pair = state_pair("lstm", initial)
    gates, weight, starts, lod = checked_operands("lstm", 4, gates, weight, pair)
    hidden, cell = lstm_states(
        gates, weight, *starts, lod, reverse=flag("lstm", "reverse", reverse)
    )
    final_hidden = final_states(hidden, starts[0], lod, reverse)
    return hidden, (final_hidden, final_states(cell, starts[1], lod, reverse))
