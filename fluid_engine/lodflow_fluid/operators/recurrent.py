"""Op types for GRUs and LSTMs. Fluid's gate orders and weight layouts end here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lodflow_core.base import one_of
from lodflow_core.control import scan
from lodflow_core.errors import ShapeError
from lodflow_core.host import index_maps, product, require
from lodflow_core.ir import Dim
from lodflow_core.primitives import (
    filled,
    iota,
    narrow,
    random_state,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    subject,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._lod import all_steps, lod_of
from lodflow_ops import functional as ops
from lodflow_ops.dropout import dropout_rate, masked_by_key
from lodflow_ops.linear import linear_op
from lodflow_ops.recurrent_variants import candidate_first_lstm, update_first_gru

Activation = Callable[[Tensor], Tensor]

# In the order of gru_unit's codes.
ACTIVATIONS: dict[str, Activation] = {
    "identity": lambda x: x,
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    "relu": ops.relu,
}


def _activation(op_name: str, name: str, choice: str | int) -> Activation:
    names = tuple(ACTIVATIONS)
    if isinstance(choice, int) and 0 <= choice < len(names):
        choice = names[choice]
    return ACTIVATIONS[one_of(op_name, name, "identity" if choice == "" else choice, names)]


def _checked_gates(
    op_name: str, x: Tensor, parts: int, size: Dim, *others: Tensor | None
) -> Tensor:
    require_same_dtype(op_name, require_float(op_name, x), *others)
    width = parts * size
    require(
        x.ndim == 2 and x.shape[1] == width,
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but {size} hidden units take rows "
            f"of {parts} * {size} = {width} values.",
            fix=f"project the input first, with layers.fc(input, {width}).",
        ),
    )
    return view(x, (x.shape[0], width), x.lod)


def _checked_state(op_name: str, role: str, x: Tensor, count: Dim, size: Dim) -> Tensor:
    fix = "give one row of the hidden size for each sequence."
    require_shape(op_name, role, x, (count, size), fix)
    return view(x, (count, size), None)


def _checked_start(op_name: str, role: str, x: Tensor | None, lod: Any, size: Dim) -> Tensor | None:
    return None if x is None else _checked_state(op_name, role, x, lod.count(), size)


def _or_zeros(start: Tensor | None, x: Tensor, size: Dim) -> Tensor:
    return filled((x.lod.count(), size), 0, x.dtype) if start is None else start


def _flat_bias(op_name: str, bias: Tensor, width: Dim) -> Tensor:
    require_shape(op_name, "the bias", bias, (1, width), "let the layer create its own bias.")
    return reshaped(bias, (width,))


def _gru_weights(op_name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight [H, 3H] is two matrices end to end in memory: [H, 2H], then [H, H]."""
    size = weight.shape[0]
    fix = "let the layer create its own weight."
    require_shape(op_name, "the weight", weight, (size, 3 * size), fix)
    stacked = reshaped(weight, (3 * size, size))
    for_gates = reshaped(narrow(stacked, 0, 2 * size, axis=0), (size, 2 * size))
    return for_gates, narrow(stacked, 2 * size, size, axis=0)


def _gru_step(
    given: Tensor,
    hidden: Tensor,
    weights: tuple[Tensor, Tensor],
    gate: Activation,
    squash: Activation,
    origin_mode: bool,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the new state, the old one once reset, and the activated gates."""
    size = weights[1].shape[0]
    both, candidate = ops.split(given, [2 * size, size])
    both = gate(both + linear_op(hidden, weights[0], None))
    update, reset = ops.split(both, 2)
    remembered = reset * hidden
    candidate = squash(candidate + linear_op(remembered, weights[1], None))
    start, end = (candidate, hidden) if origin_mode else (hidden, candidate)
    return start + update * (end - start), remembered, [both, candidate]


def _declare_states(op: Operator) -> None:
    """Fluid also declares the buffers of its batched form, which have no values here."""
    x = op.input_var("Input")
    rows, size = x.shape[0], op.input_var("Weight").shape[1] // (3 if op.type == "gru" else 4)
    for slot in op.output_names:
        width = {"BatchGate": x.shape[-1], "Projection": op.input_var("Weight").shape[0]}
        depth = 0 if slot.startswith("Batch") else x.lod_level
        for var in op.output_vars(slot):
            var.declare(shape=(rows, width.get(slot, size)), dtype=x.dtype, lod_level=depth)


@operator(
    "gru", outputs="Hidden BatchGate BatchResetHiddenPrev BatchHidden", declare=_declare_states
)
def _gru(
    Input: Tensor,
    Weight: Tensor,
    H0: Tensor | None = None,
    Bias: Tensor | None = None,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Any:
    op_name, size = "dynamic_gru", Weight.shape[0]
    gate = _activation(op_name, "gate_activation", gate_activation)
    squash = _activation(op_name, "candidate_activation", activation)
    x, weights = (
        _checked_gates(op_name, Input, 3, size, Weight, H0, Bias),
        _gru_weights(op_name, Weight),
    )
    bias = None if Bias is None else _flat_bias(op_name, Bias, 3 * size)
    lod = index_maps.segments(lod_of(op_name, x))
    start = _checked_start(op_name, "h_0", H0, lod, size)
    if (gate, squash) == (ops.sigmoid, ops.tanh):
        operands = (x, *weights, bias, start, lod)
        return {
            "Hidden": update_first_gru(*operands, reverse=bool(is_reverse), keeps=bool(origin_mode))
        }

    def step(hidden: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        hidden = _gru_step(given, hidden, weights, gate, squash, origin_mode)[0]
        return hidden, hidden

    given = x if bias is None else x + bias
    return {"Hidden": scan(step, given, _or_zeros(start, x, size), reverse=is_reverse)[0]}


@operator("gru_unit", outputs="Hidden ResetHiddenPrev Gate")
def _gru_unit(
    Input: Tensor,
    HiddenPrev: Tensor,
    Weight: Tensor,
    Bias: Tensor | None = None,
    *,
    activation: int = 2,
    gate_activation: int = 1,
    origin_mode: bool = False,
) -> Any:
    op_name, size = "gru_unit", Weight.shape[0]
    x = _checked_gates(op_name, Input, 3, size, Weight, HiddenPrev, Bias).values
    hidden, remembered, gates = _gru_step(
        x if Bias is None else x + _flat_bias(op_name, Bias, 3 * size),
        _checked_state(op_name, "hidden", HiddenPrev, x.shape[0], size),
        _gru_weights(op_name, Weight),
        _activation(op_name, "gate_activation", gate_activation),
        _activation(op_name, "activation", activation),
        origin_mode,
    )
    return hidden, remembered, lambda: ops.concat(gates, 1)


class _Lstm:
    """The checked operands of `lstm` or `lstmp`. Gates go candidate, input, forget, output."""

    def __init__(
        self,
        op_name: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        starts: tuple[Tensor | None, Tensor | None],
        has_peepholes: bool,
        **activations: str,
    ) -> None:
        self.gate, self.of_cell, self.of_candidate = (
            _activation(op_name, name, choice) for name, choice in activations.items()
        )
        require_rank(op_name, "the weight", weight, "hidden", "4 * hidden")
        self.weight, self.size = weight, weight.shape[1] // 4
        self.x = _checked_gates(op_name, x, 4, self.size, weight, bias, *starts)
        self.lod = index_maps.segments(lod_of(op_name, self.x))
        self.starts = (
            _checked_start(op_name, "h_0", starts[0], self.lod, weight.shape[0]),
            _checked_start(op_name, "c_0", starts[1], self.lod, self.size),
        )
        self.bias = _flat_bias(op_name, bias, (7 if has_peepholes else 4) * self.size)
        self.peepholes = None
        if has_peepholes:
            self.bias, peepholes = ops.split(self.bias, [4 * self.size, 3 * self.size])
            self.peepholes = reshaped(peepholes, (3, self.size))

    def is_standard(self) -> bool:
        return (self.gate, self.of_cell, self.of_candidate) == (ops.sigmoid, ops.tanh, ops.tanh)

    def fused(self, reverse: bool) -> tuple[Tensor, Tensor]:
        operands = (self.x, self.weight, self.bias, self.peepholes, *self.starts, self.lod)
        return candidate_first_lstm(*operands, reverse=reverse)

    def scanned(
        self, reverse: bool, project: Activation = ACTIVATIONS["identity"], cell_clip: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        def gate(x: Tensor, cell: Tensor, number: int) -> Tensor:
            return self.gate(x if self.peepholes is None else x + cell * self.peepholes[number])

        def step(state: tuple[Tensor, Tensor], given: Tensor) -> tuple[Any, Any]:
            hidden, cell = state
            candidate, enter, forget, output = ops.split(
                given + linear_op(hidden, self.weight, None), 4
            )
            cell = gate(forget, cell, 1) * cell + gate(enter, cell, 0) * self.of_candidate(
                candidate
            )
            cell = _clipped(cell, cell_clip)
            state = project(gate(output, cell, 2) * self.of_cell(cell)), cell
            return state, state

        sizes = self.weight.shape[0], self.size
        start = tuple(
            _or_zeros(x, self.x, size) for x, size in zip(self.starts, sizes, strict=True)
        )
        return scan(step, self.x + self.bias, start, reverse=reverse)[0]


def _clipped(x: Tensor, limit: float) -> Tensor:
    return ops.clip(x, -limit, limit) if limit > 0 else x


@operator("lstm", outputs="Hidden Cell BatchGate BatchCellPreAct", declare=_declare_states)
def _lstm(
    Input: Tensor,
    Weight: Tensor,
    Bias: Tensor,
    H0: Tensor | None = None,
    C0: Tensor | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
) -> Any:
    op_name, size = "dynamic_lstm", Weight.shape[0]
    fix = "let the layer create its own weight."
    require_shape(op_name, "the weight", Weight, (size, 4 * size), fix)
    layer = _Lstm(
        *(op_name, Input, Weight, Bias, (H0, C0), use_peepholes),
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )
    hidden, cell = (
        layer.fused(bool(is_reverse)) if layer.is_standard() else layer.scanned(is_reverse)
    )
    return {"Hidden": hidden, "Cell": cell}


@operator(
    "lstmp",
    outputs="Projection Cell BatchGate BatchCellPreAct BatchHidden",
    declare=_declare_states,
)
def _lstmp(
    Input: Tensor,
    Weight: Tensor,
    ProjWeight: Tensor,
    Bias: Tensor,
    H0: Tensor | None = None,
    C0: Tensor | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
) -> Any:
    op_name = "dynamic_lstmp"
    layer = _Lstm(
        *(op_name, Input, Weight, Bias, (H0, C0), use_peepholes),
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )
    shape, fix = (layer.size, Weight.shape[0]), "let the layer create its own weights."
    require_shape(op_name, "the projection's weight", ProjWeight, shape, fix)
    require_same_dtype(op_name, Input, ProjWeight)
    squash = _activation(op_name, "proj_activation", proj_activation)
    if proj_activation != "identity":  # as in Fluid, whose trained weights fit nothing else
        squash = _activation(op_name, "cell_activation", cell_activation)

    def project(hidden: Tensor) -> Tensor:
        return _clipped(squash(linear_op(hidden, ProjWeight, None)), proj_clip)

    projection, cell = layer.scanned(is_reverse, project, cell_clip)
    return {"Projection": projection, "Cell": cell}


@operator("lstm_unit", outputs="C H")
def _lstm_unit(X: Tensor, C_prev: Tensor, *, forget_bias: float = 0.0) -> Any:
    op_name = "lstm_unit"
    require_rank(op_name, "cell_t_prev", C_prev, "batch", "hidden")
    x = _checked_gates(op_name, X, 4, C_prev.shape[1], C_prev).values
    cell = _checked_state(op_name, "cell_t_prev", C_prev, x.shape[0], C_prev.shape[1])
    enter, forget, output, candidate = ops.split(x, 4)
    cell = ops.sigmoid(forget + forget_bias) * cell + ops.sigmoid(enter) * ops.tanh(candidate)
    return cell, ops.sigmoid(output) * ops.tanh(cell)


def cudnn_shapes(inputs: int, size: int, layers: int, directions: int) -> list[tuple[int, ...]]:
    """The parts of cuDNN's weight: two matrices for each layer and direction, then two biases."""
    widths = [inputs, *[size * directions] * (layers - 1)]
    matrices = [(4 * size, each) for width in widths for each in (width, size) * directions]
    return [*matrices, *[(4 * size,)] * len(matrices)]


def _dropout_key(seed: int) -> Tensor:
    """As in cuDNN, a seed starts a stream: the masks still differ from one run to the next."""
    key = random_state.next_key()
    return key if seed == -1 else ops.where(iota(2) == 0, seed, key)


@operator("cudnn_lstm", outputs="Out last_h last_c")
def _cudnn_lstm(
    Input: Tensor,
    InitH: Tensor,
    InitC: Tensor,
    W: Tensor,
    *,
    max_len: int = 20,
    dropout_prob: float = 0.0,
    is_bidirec: bool = False,
    input_size: int = 10,
    hidden_size: int = 100,
    num_layers: int = 1,
    is_test: bool = False,
    seed: int = -1,
) -> Any:
    op_name, directions = "lstm", 1 + is_bidirec
    require_rank(op_name, "the input", require_float(op_name, Input), "steps", "batch", "features")
    require_same_dtype(op_name, Input, InitH, InitC, W)
    steps, batch, _ = Input.shape
    fix = "declare the input with the width that is fed."
    require_shape(op_name, "the input", Input, (steps, batch, input_size), fix)
    states = (num_layers * directions, batch, hidden_size)
    fix = "the input is [steps, batch, features], and a state [layers * directions, batch, hidden]."
    require_shape(op_name, "init_h", InitH, states, fix)
    require_shape(op_name, "init_c", InitC, states, fix)
    shapes = cudnn_shapes(input_size, hidden_size, num_layers, directions)
    sizes = [product(shape) for shape in shapes]
    require_shape(op_name, "the weight", W, (sum(sizes),), "let the layer create its own weight.")
    parts = [reshaped(x, shape) for x, shape in zip(ops.split(W, sizes), shapes, strict=True)]
    matrices, biases = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    x = all_steps(ops.transpose(view(Input, (steps, batch, input_size), None), (1, 0, 2)))
    finals = []
    for layer in range(num_layers):
        if layer > 0 and dropout_prob > 0 and not is_test:
            x = masked_by_key(x, _dropout_key(seed), rate=dropout_rate(op_name, dropout_prob))
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            gates = ops.linear(
                x, ops.transpose(matrices[2 * at]), biases[2 * at] + biases[2 * at + 1]
            )
            weight, start = (
                ops.transpose(matrices[2 * at + 1]),
                (InitH.values[at], InitC.values[at]),
            )
            output, final = ops.lstm(gates, weight, start, reverse=direction == 1)
            outputs.append(output)
            finals.append(final)
        x = ops.concat(outputs, 1)
    out = ops.transpose(reshaped(x, (batch, steps, directions * hidden_size)), (1, 0, 2))
    return out, *(view(ops.stack(list(each)), states, None) for each in zip(*finals, strict=True))
