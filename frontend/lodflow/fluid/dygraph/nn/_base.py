"""What the standard layers share."""

from __future__ import annotations

from typing import Any

from lodflow.fluid import initializer
from lodflow.fluid.dygraph.layers import Layer
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentTypeError, ShapeError
from lodflow_fluid import op_table
from lodflow_fluid.eager.tracer import require_eager
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.var_types import VarTypeLike


class StandardLayer(Layer):
    """A layer of one op or a few, followed by the activation `act`, if there is one."""

    def __init__(
        self, dtype: VarTypeLike = "float32", act: Any = None, name: str | None = None
    ) -> None:
        super().__init__(name, dtype)
        if act is not None:
            if not isinstance(act, str):
                raise ArgumentTypeError(
                    f"{type(self).__name__}: act is {act!r:.60}.",
                    fix="give a name, such as 'relu'.",
                )
            op_table.lookup(act)
        self._act = act

    def _count(self, name: str, value: Any) -> int:
        return whole_number(type(self).__name__, name, value, 1)

    def _weight(self, attr: Any, shape: list[int], default: Any = None) -> Any:
        """`default` is an initializer, or the number to start from."""
        if attr is False:
            raise ArgumentTypeError(
                f"{type(self).__name__} needs its parameters, but one's attribute is False.",
                fix="freeze it with ParamAttr(trainable=False) instead.",
            )
        default = initializer.Constant(default) if isinstance(default, float) else default
        return self.create_parameter(shape, attr, self._dtype, default_initializer=default)

    def _bias(self, attr: Any, shape: list[int]) -> Any:
        return self.create_parameter(shape, attr, self._dtype, is_bias=True)

    def _shape_of(self, x: Any, role: str = "the input") -> list[int]:
        if not isinstance(x, Variable):
            (require_eager if in_dygraph_mode() else name_of)(f"{type(self).__name__}: {role}", x)
        return list(x.shape)

    def _misfit(self, x: Any, needed: str) -> ShapeError:
        return ShapeError(
            f"{type(self).__name__}: the input has the shape {list(x.shape)}, but the layer was "
            f"built for {needed}.",
            fix="build it with the input's sizes, or reshape the input.",
        )

    def _op(
        self,
        op_type: str,
        inputs: dict[str, Any],
        outputs: str = "Out",
        spare: str = "",
        /,
        **attrs: Any,
    ) -> Any:
        """Append an op and return its first output. `spare` outputs exist only in a program."""
        made = self._helper.emit(op_type, inputs, attrs, " ".join([outputs, *self._spares(spare)]))
        return made[0] if isinstance(made, tuple) else made

    def _spares(self, slots: str) -> list[str]:
        tracer = building.tracer
        return slots.split() if tracer is None or tracer.recorder is not None else []

    def _finish(self, x: Any, bias: Any = None, axis: int = 1) -> Any:
        x = x if bias is None else self._op("elementwise_add", {"X": x, "Y": bias}, axis=axis)
        return x if self._act is None else self._op(self._act, {"X": x})
