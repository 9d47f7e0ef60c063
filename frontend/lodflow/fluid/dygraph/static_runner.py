"""StaticModelRunner: a saved inference model as a layer that can be trained further."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.dygraph.layers import Layer
from lodflow.fluid.io._inference_models import runnable
from lodflow_core.base import context, listed, override
from lodflow_core.errors import FeedError, UnsupportedError, api, plural
from lodflow_core.primitives import dense
from lodflow_core.tensor import Tensor
from lodflow_fluid.eager.conversion import require_dygraph, to_variable
from lodflow_fluid.eager.variable import ParamBase, VarBase
from lodflow_fluid.formats import models
from lodflow_fluid.formats.models import PathLike
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.context import building, switched
from lodflow_fluid.lowering.frames import Frame, Walk, never_written

__all__ = ["StaticModelRunner"]

_SUFFIX = "@LOADED"  # keeps the loaded names apart from those of new layers


class StaticModelRunner(Layer):
    """The model that `save_inference_model` wrote, with its weights as parameters.

    It starts in training mode. A call takes the model's inputs in order, as arrays or variables.
    """

    @api
    def __init__(
        self,
        model_dir: PathLike,
        model_filename: str | None = None,
        params_filename: str | None = None,
    ) -> None:
        require_dygraph("StaticModelRunner", "or use fluid.io.load_inference_model")
        super().__init__()
        saved = models.read_model(model_dir, model_filename, params_filename)
        with switched(building, tracer=None):
            self._program = runnable(saved.program, saved.path)
        block = self._program.global_block()
        self._inputs = [block.var(name) for name in saved.program.feeds]
        self._outputs = [block.var(name) for name in saved.program.fetches]
        ops = [op for op in block.ops if op.type not in ("feed", "fetch")]
        self._ops, _ = dataflow.needed_ops(ops, self._outputs)
        written = {each.name for op in self._ops for each in dataflow.writes(op)}
        for name, stored in saved.read_tensors().items():
            array = stored.array
            is_trained = array.dtype.kind == "f" and name not in written
            settings = {"name": name + _SUFFIX, "trainable": is_trained}
            parameter = ParamBase(None, array.shape, array.dtype, **settings)
            parameter.set_value(array)
            parameter.stop_gradient = not is_trained
            self.add_parameter(parameter.name, parameter)

    @api
    def forward(self, *inputs: Any) -> Any:
        """The model's output, or a list if it has several."""
        tracer = building.tracer
        if len(inputs) != len(self._inputs):
            raise FeedError(
                f"The model takes {plural(len(self._inputs), 'input')}, and got {len(inputs)}.",
                fix=f"give one value each for {listed([x.name for x in self._inputs])}, in order.",
            )
        if tracer.recorder is not None:
            raise UnsupportedError(
                "TracedLayer cannot trace a StaticModelRunner.",
                fix="load the model with load_inference_model, and add layers to its program.",
            )
        for op in dataflow.nested(self._ops):
            if op.has_attr("is_test"):
                op._set_attr("is_test", not self.training)
        variables = {each.name + _SUFFIX: each for each in self._program.list_vars()}
        state = {variables[name]: parameter for name, parameter in self._parameters.items()}
        given = state | dict(zip(self._inputs, map(to_variable, inputs), strict=True))
        frame = Frame(Walk(self._ops, self._outputs, never_written))
        frame.walk.differentiates = tracer._train_mode
        frame.values.update({variable: dense(x._read()) for variable, x in given.items()})
        results = [VarBase() for _ in self._outputs]
        with override(grad_enabled=tracer._train_mode, backend=tracer.backend or context.backend):
            frame.run(self._ops)
            for variable, parameter in state.items():  # such as batch norm's moving statistics
                parameter._write(frame.read(variable))
            for result, variable in zip(results, self._outputs, strict=True):
                value: Tensor = frame.read(variable)
                result._write(value, not value.needs_grad, is_borrowed=True)
        return results[0] if len(results) == 1 else results
