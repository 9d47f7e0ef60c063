"""Layers over the last axis, and over single elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import warn_of_ignored
from lodflow.fluid.dygraph.nn._base import StandardLayer
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow.optim.settings import listed
from lodflow_core.base import flag, one_of, real_number, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.eager.variable import VarBase
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike
from lodflow_ops import functional as ops

_GRU_ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")  # in the order of the op's codes


@replayed_layer
def _fused_linear(input: Any, weight: Any, bias: Any) -> VarBase | None:
    """The product and the bias as one op; None if they do not fit it, or are being recorded."""
    tracer, inputs = building.tracer, (input, weight, bias)
    if tracer is None or tracer.recorder is not None:
        return None
    if not all(isinstance(x, VarBase) and x.dtype == input.dtype for x in inputs):
        return None
    fits = len(input.shape) > 1 and input.shape[-1] == weight.shape[0]
    return tracer.call(ops.linear, *inputs) if fits else None


class Linear(StandardLayer):
    """act(input @ weight + bias): [..., input_dim] to [..., output_dim]."""

    @api
    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        act: str | None = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype, act)
        shape = [self._count("input_dim", input_dim), self._count("output_dim", output_dim)]
        self.weight, self.bias = self._weight(param_attr, shape), self._bias(bias_attr, shape[1:])

    @api
    def forward(self, input: Variable) -> Any:
        if (fused := _fused_linear(input, self.weight, self.bias)) is not None:
            return self._finish(fused)
        shape, width = self._shape_of(input), self.weight.shape[0]
        if shape and shape[-1] not in (width, -1):
            raise self._misfit(input, f"a last size of {width}")
        product = self._op("matmul", {"X": input, "Y": self.weight})
        return self._finish(product, self.bias, len(shape) - 1)


class Embedding(StandardLayer):
    """Rows of a table of `size` [ids, width]: [...] to [..., width]. `padding_idx` gives zeros.

    Every table's gradient is kept as rows; `is_sparse` lets `lazy_mode` and `gradient()` see that.
    """

    @api
    def __init__(
        self,
        size: Sequence[int],
        is_sparse: bool = False,
        is_distributed: bool = False,
        padding_idx: int | None = None,
        param_attr: ParamAttrLike = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype)
        shape = [self._count("a size", x) for x in listed("Embedding", "size", size)]
        if len(shape) != 2:
            raise ArgumentError(
                f"Embedding: size is {shape}.", fix="give [vocabulary size, width]."
            )
        if flag("Embedding", "is_distributed", is_distributed):
            warn_of_ignored("Embedding", "is_distributed", "The table is kept in this process.")
        self._is_sparse, self._padding_idx = flag("Embedding", "is_sparse", is_sparse), -1
        if padding_idx is not None:
            if whole_number("Embedding", "padding_idx", padding_idx, -shape[0]) >= shape[0]:
                raise ArgumentError(
                    f"Embedding: padding_idx is {padding_idx}, but the table has {shape[0]} rows.",
                    fix="give the id of one of them.",
                )
            self._padding_idx = int(padding_idx) % shape[0]
        self._size, self.weight = shape, self._weight(param_attr, shape)

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        attrs = {"is_sparse": self._is_sparse, "padding_idx": self._padding_idx}
        return self._op("lookup_table_v2", {"W": self.weight, "Ids": input}, **attrs)


class Dropout(StandardLayer):
    """Zeroes each element with probability `p`, except after `eval()` or a static `is_test`.

    "downgrade_in_infer" multiplies by 1 - p in tests; "upscale_in_train" divides in training.
    """

    @api
    def __init__(
        self,
        p: float = 0.5,
        seed: int | None = None,
        dropout_implementation: str = "downgrade_in_infer",
        is_test: bool = False,
    ) -> None:
        super().__init__()
        self._dropout_prob = real_number("Dropout", "p", p, 0, 1)
        self._seed = None if seed is None else whole_number("Dropout", "seed", seed, None)
        self._dropout_implementation = one_of(
            "Dropout",
            "dropout_implementation",
            dropout_implementation,
            ("downgrade_in_infer", "upscale_in_train"),
        )
        self._is_test = flag("Dropout", "is_test", is_test) and not in_dygraph_mode()
        if is_test and not self._is_test:
            warn_of_ignored("Dropout", "is_test in dygraph", "Call eval() for test mode.")

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        seed = self._seed or default_main_program().random_seed
        return self._op(
            "dropout",
            {"X": input},
            "Out",
            "Mask",
            dropout_prob=self._dropout_prob,
            is_test=self._is_test or not self.training,
            fix_seed=bool(seed),
            seed=seed,
            dropout_implementation=self._dropout_implementation,
        )


class GRUUnit(StandardLayer):
    """One step of a GRU of width D = size / 3, as `layers.gru_unit`.

    From a projected input [batch, 3D] and `hidden` [batch, D] it gives the new hidden state, the
    old one after the reset gate, and the gates [batch, 3D].
    """

    @api
    def __init__(
        self,
        size: int,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        origin_mode: bool = False,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype)
        width = whole_number("GRUUnit", "size", size, 3) // 3
        self.activation, self.gate_activation = (
            _GRU_ACTIVATIONS.index(one_of("GRUUnit", name, given, _GRU_ACTIVATIONS))
            for name, given in (("activation", activation), ("gate_activation", gate_activation))
        )
        if flag("GRUUnit", "origin_mode", origin_mode):
            warn_of_ignored("GRUUnit", "origin_mode", "layers.gru_unit applies it.")
        self.weight = self._weight(param_attr, [width, 3 * width])
        self.bias = self._bias(bias_attr, [1, 3 * width])

    @api
    def forward(self, input: Variable, hidden: Any) -> tuple[Any, Any, Any]:
        self._shape_of(input), self._shape_of(hidden, "hidden")
        inputs = {"Input": input, "HiddenPrev": hidden, "Weight": self.weight, "Bias": self.bias}
        attrs = {
            "activation": self.activation,
            "gate_activation": self.gate_activation,
            "origin_mode": False,
        }
        gate, reset, new = self._helper.emit(
            "gru_unit", inputs, attrs, "Gate ResetHiddenPrev Hidden"
        )
        return new, reset, gate


class PRelu(StandardLayer):
    """x where it is positive, and else weight * x. The weight starts at 1.

    There is one for "all" elements, one for each "channel", or one for each "element" of an
    example of `input_shape`.
    """

    @api
    def __init__(
        self,
        mode: str,
        channel: int | None = None,
        input_shape: Sequence[int] | None = None,
        param_attr: ParamAttrLike = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype, name="prelu")
        self._mode, shape = one_of("PRelu", "mode", mode, ("all", "channel", "element")), [1]
        if mode == "channel":
            shape = [1, self._count("channel", channel), 1, 1]
        elif mode == "element":
            sizes = listed("PRelu", "input_shape", input_shape)[1:]
            shape = [1, *(self._count("a size", each) for each in sizes)]
        self.weight = self._weight(param_attr, shape, 1.0)

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        return self._op("prelu", {"X": input, "Alpha": self.weight}, mode=self._mode)


class BilinearTensorProduct(StandardLayer):
    """out[n, k] = x[n] @ weight[k] @ y[n] + bias[k], then `act`: [batch, output_dim]."""

    @api
    def __init__(
        self,
        input1_dim: int,
        input2_dim: int,
        output_dim: int,
        name: str | None = None,
        act: str | None = None,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype, act)
        self._name = name
        shape = [self._count("a size", each) for each in (output_dim, input1_dim, input2_dim)]
        self.weight, self.bias = (
            self._weight(param_attr, shape),
            self._bias(bias_attr, [1, shape[0]]),
        )

    @api
    def forward(self, x: Any, y: Any) -> Any:
        self._shape_of(x, "x"), self._shape_of(y, "y")
        out = self.create_variable(self._name, dtype=self._dtype)
        inputs = {"X": x, "Y": y, "Weight": self.weight, "Bias": self.bias}
        self._helper.append_op("bilinear_tensor_product", inputs, {"Out": out})
        return self._finish(out)
