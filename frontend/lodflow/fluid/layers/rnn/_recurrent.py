"""GRUs and LSTMs over LoD tensors, their single steps, and cuDNN's LSTM."""

from __future__ import annotations

import copy
import math
from typing import Any

from lodflow.fluid._arguments import (
    require_variable,
    warn_of_fixed_activations,
    warn_of_ignored,
    width_of,
)
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers import nn, tensor
from lodflow.fluid.param_attr import ParamAttr, ParamAttrLike
from lodflow_core.base import one_of, real_number, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.operators.recurrent import ACTIVATIONS, cudnn_shapes
from lodflow_fluid.var_types import VarTypeLike

__all__ = ["dynamic_gru", "dynamic_lstm", "dynamic_lstmp", "gru_unit", "lstm", "lstm_unit"]


def _hidden_size(op_name: str, size: Any, parts: int) -> int:
    if whole_number(op_name, "size", size, 1) % parts:
        raise ArgumentError(
            f"{op_name}: size is {size}, which is not a multiple of {parts}.",
            fix=f"size is the width of the input: {parts} times the number of hidden units.",
        )
    return size // parts


def _weight(
    helper: LayerHelper, attr: Any, shape: list[int], dtype: VarTypeLike, **options: Any
) -> Any:
    """A parameter that the op cannot do without."""
    if attr is False:
        role = "bias_attr" if options.get("is_bias") else "param_attr"
        raise ArgumentError(
            f"{role} is False, but this {helper.layer_type} layer needs that parameter.",
            fix="leave it out; to keep the parameter fixed, pass ParamAttr(trainable=False).",
        )
    return helper.create_parameter(attr, shape, dtype, **options)


def _gru_parameters(
    helper: LayerHelper, x: Any, size: int, param_attr: ParamAttrLike, bias_attr: ParamAttrLike
) -> dict[str, Any]:
    dtype = require_variable(helper.layer_type, "the input", x).dtype
    return {
        "Weight": _weight(helper, param_attr, [size, 3 * size], dtype),
        "Bias": helper.create_parameter(bias_attr, [1, 3 * size], dtype, is_bias=True),
    }


@api
def dynamic_gru(
    input: Variable,
    size: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Variable | None = None,
    origin_mode: bool = False,
) -> Variable:
    """Run a GRU along each sequence: `input` [rows, 3 * size] to the states [rows, size].

    The input is already projected, and ordered update (u), reset, candidate (c). The next state is
    (1 - u) * h + u * c, or with `origin_mode` u * h + (1 - u) * c. `h_0` is [sequences, size].
    """
    helper, size = LayerHelper("gru"), whole_number("dynamic_gru", "size", size, 1)
    inputs = {
        "Input": input,
        "H0": h_0,
        **_gru_parameters(helper, input, size, param_attr, bias_attr),
    }
    attrs = {
        "is_reverse": is_reverse,
        "gate_activation": gate_activation,
        "activation": candidate_activation,
        "origin_mode": origin_mode,
    }
    return helper.emit("gru", inputs, attrs, "Hidden BatchGate BatchResetHiddenPrev BatchHidden")[0]


@api
def gru_unit(
    input: Variable,
    hidden: Variable,
    size: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """One step of `dynamic_gru`, for `input` [batch, size] and `hidden` [batch, size / 3].

    Returns the new state, the old one times the reset gate, and the activated gates [batch, size].
    As in Fluid, the activations are always tanh and sigmoid; asking for others gives a warning.
    """
    op_name, names = "gru_unit", list(ACTIVATIONS)
    helper = LayerHelper(op_name)
    parameters = _gru_parameters(
        helper, input, _hidden_size(op_name, size, 3), param_attr, bias_attr
    )
    one_of(op_name, "activation", activation, names)
    one_of(op_name, "gate_activation", gate_activation, names)
    if (activation, gate_activation) != ("tanh", "sigmoid"):
        warn_of_fixed_activations(op_name, "dygraph.GRUUnit and dynamic_gru apply others.")
    attrs = {
        "activation": names.index("tanh"),
        "gate_activation": names.index("sigmoid"),
        "origin_mode": origin_mode,
    }
    inputs = {"Input": input, "HiddenPrev": hidden, **parameters}
    return helper.emit(op_name, inputs, attrs, "Gate ResetHiddenPrev Hidden")[::-1]


def _lstm_starts(op_name: str, h_0: Any, c_0: Any) -> dict[str, Any]:
    if (h_0 is None) != (c_0 is None):
        raise ArgumentError(
            f"{op_name}: only one of h_0 and c_0 is given.", fix="give both or neither."
        )
    return {"H0": h_0, "C0": c_0}


@api
def dynamic_lstm(
    input: Variable,
    size: int,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: VarTypeLike = "float32",
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """Run an LSTM along each sequence of `input` [rows, size]; `size` is 4 * hidden units.

    The input is already projected, and ordered candidate, input, forget, output. `h_0` and `c_0`
    are [sequences, size / 4]. Returns the hidden and the cell states, each [rows, size / 4].
    """
    helper, units = LayerHelper("lstm", name=name), _hidden_size("dynamic_lstm", size, 4)
    biases = (7 if use_peepholes else 4) * units
    inputs = {
        "Input": input,
        **_lstm_starts("dynamic_lstm", h_0, c_0),
        "Weight": _weight(helper, param_attr, [units, size], dtype),
        "Bias": _weight(helper, bias_attr, [1, biases], dtype, is_bias=True),
    }
    attrs = {
        "use_peepholes": use_peepholes,
        "is_reverse": is_reverse,
        "gate_activation": gate_activation,
        "cell_activation": cell_activation,
        "candidate_activation": candidate_activation,
    }
    return helper.emit("lstm", inputs, attrs, "Hidden Cell BatchGate BatchCellPreAct")[:2]


def _for_projection(attr: Any) -> Any:
    """The ParamAttr of the projection: a named one gets a suffix, to differ from the weight's."""
    attr = copy.copy(ParamAttr._to_attr(attr))
    if getattr(attr, "name", None) is not None:
        attr.name = f"{attr.name}_proj"
    return attr


@api
def dynamic_lstmp(
    input: Variable,
    size: int,
    proj_size: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    dtype: VarTypeLike = "float32",
    name: str | None = None,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
) -> tuple[Variable, Variable]:
    """`dynamic_lstm` with the hidden state projected to `proj_size` before it recurs.

    `h_0` is [sequences, proj_size]. The clips bound the cell and the activated projection.
    Returns the projections [rows, proj_size] and the cell states [rows, size / 4].
    """
    op_name = "dynamic_lstmp"
    if proj_activation not in ("identity", cell_activation):
        warn_of_ignored(op_name, "proj_activation", "It applies the cell's, or 'identity'.")
    helper, units = LayerHelper("lstmp", name=name), _hidden_size(op_name, size, 4)
    width = whole_number(op_name, "proj_size", proj_size, 1)
    biases = (7 if use_peepholes else 4) * units
    inputs = {
        "Input": input,
        **_lstm_starts(op_name, h_0, c_0),
        "Weight": _weight(helper, param_attr, [width, size], dtype),
        "ProjWeight": _weight(helper, _for_projection(param_attr), [units, width], dtype),
        "Bias": _weight(helper, bias_attr, [1, biases], dtype, is_bias=True),
    }
    attrs = {
        "use_peepholes": use_peepholes,
        "is_reverse": is_reverse,
        "cell_clip": real_number(op_name, "cell_clip", cell_clip or 0, 0),
        "proj_clip": real_number(op_name, "proj_clip", proj_clip or 0, 0),
        "gate_activation": gate_activation,
        "cell_activation": cell_activation,
        "candidate_activation": candidate_activation,
        "proj_activation": proj_activation,
    }
    slots = "Projection Cell BatchHidden BatchGate BatchCellPreAct"
    return helper.emit("lstmp", inputs, attrs, slots)[:2]


@api
def lstm_unit(
    x_t: Variable,
    hidden_t_prev: Variable,
    cell_t_prev: Variable,
    forget_bias: float = 0.0,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """One LSTM step, with an `fc` over [x, h] that is ordered input, forget, output, candidate.

    `x_t` is [batch, width]. Returns the hidden and the cell state, each [batch, hidden].
    """
    helper = LayerHelper("lstm_unit", name=name)
    size = 4 * width_of("lstm_unit", cell_t_prev, "cell_t_prev")
    joined = tensor.concat([x_t, hidden_t_prev], axis=1)
    gates = nn.fc(joined, size, param_attr=param_attr, bias_attr=bias_attr)
    inputs = {"X": gates, "C_prev": cell_t_prev}
    return helper.emit("lstm_unit", inputs, {"forget_bias": forget_bias}, "C H")[::-1]


@api
def lstm(
    input: Variable,
    init_h: Variable,
    init_c: Variable,
    max_len: int,
    hidden_size: int,
    num_layers: int,
    dropout_prob: float = 0.0,
    is_bidirec: bool = False,
    is_test: bool = False,
    name: str | None = None,
    default_initializer: Any = None,
    seed: int = -1,
) -> tuple[Variable, Variable, Variable]:
    """A stack of LSTMs over `input` [steps, batch, width], with cuDNN's flat weight.

    The states are [num_layers * directions, batch, hidden_size]. Returns the last layer's output
    [steps, batch, directions * hidden_size], and the final hidden and cell states. Dropout acts
    between layers. `max_len` only sized cuDNN's buffers, and is no limit here.
    """
    op_name, helper = "lstm", LayerHelper("cudnn_lstm", name=name)
    attrs = {
        "input_size": width_of(op_name, input),
        "hidden_size": whole_number(op_name, "hidden_size", hidden_size, 1),
        "num_layers": whole_number(op_name, "num_layers", num_layers, 1),
        "max_len": whole_number(op_name, "max_len", max_len, None),
        "dropout_prob": real_number(op_name, "dropout_prob", dropout_prob, 0, 1),
        "is_bidirec": bool(is_bidirec),
        "is_test": is_test,
        "seed": seed,
    }
    shapes = cudnn_shapes(input.shape[-1], hidden_size, num_layers, 2 if is_bidirec else 1)
    shape = [sum(map(math.prod, shapes))]
    weight = _weight(helper, None, shape, input.dtype, default_initializer=default_initializer)
    inputs = {"Input": input, "InitH": init_h, "InitC": init_c, "W": weight}
    return helper.emit("cudnn_lstm", inputs, attrs, "Out last_h last_c")
