"""Predictors: Fluid's interface for serving a saved model."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid._inference.config import AnalysisConfig, NativeConfig
from lodflow.fluid._inference.models import Runnable
from lodflow.fluid._inference.quantizer import quantize
from lodflow.fluid._inference.tensors import Offsets, PaddleTensor, ZeroCopyTensor
from lodflow.fluid.io._inference_models import load_model
from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentTypeError, FeedError, LoDError, api
from lodflow_core.tensor import Tensor
from lodflow_fluid.feed_conversion import LOD_FIX
from lodflow_fluid.formats import folders
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.places import CPUPlace, CUDAPlace
from lodflow_fluid.scope import Scope


def _holder(name: str, array: np.ndarray, offsets: Offsets) -> LoDTensor:
    holder = LoDTensor.of(Tensor.wrap(array if array.ndim else array.reshape(1)))
    try:
        holder.set_lod(offsets)
    except LoDError as error:
        raise FeedError(
            f"The input {name!r} has a wrong LoD. {error.cause}",
            fix="give offsets, one list for each level, from 0 to the number of rows: [[0, 3, 5]] "
            "is two sequences, of 3 and 2 rows.",
        ) from None
    return holder


def _as_array(name: str, result: Any) -> np.ndarray:
    if not isinstance(result, LoDTensor):
        raise ArgumentTypeError(
            f"The output {name!r} is a tensor array, which a predictor cannot return.",
            fix="run the model with load_inference_model and an Executor.",
        )
    return np.array(result._host())


class PaddlePredictor:
    """Runs an inference model.

    Any number of threads may call `run` at once. The zero-copy tensors belong to the predictor,
    so for those each thread needs a `clone`, which shares the weights and the compiled plans.
    """

    @api
    def __init__(self, config: AnalysisConfig | NativeConfig) -> None:
        native = config.to_native_config() if isinstance(config, AnalysisConfig) else config
        if not isinstance(native, NativeConfig):
            raise ArgumentTypeError(
                f"A predictor is made from a config, not from {shorten(config)}.",
                fix="call create_paddle_predictor(AnalysisConfig(model_folder)).",
            )
        (model, weights), scope = native._sources(), Scope()
        program, record = load_model(model, weights, scope)
        for name in record.feeds:  # Fluid's predictors take any shape that the ops can work on
            program.global_block().var(name).need_check_feed = False
        if isinstance(config, AnalysisConfig) and config._quantizer is not None:
            quantize(program, scope, record.fetches, config._quantizer.op_types)
        place = CUDAPlace(native.device) if native.use_gpu else CPUPlace()
        self._model = Runnable(program, record, scope, place, folders.label(model))
        self._binds_by_name = native.specify_input_name
        self._make_handles()

    def _make_handles(self) -> None:
        self._inputs = {name: ZeroCopyTensor(name) for name in self._model.feed_names}
        self._outputs = {name: ZeroCopyTensor(name) for name in self._model.fetch_names}

    def clone(self) -> PaddlePredictor:
        twin = copy.copy(self)
        twin._make_handles()
        return twin

    def get_input_names(self) -> list[str]:
        return list(self._model.feed_names)

    def get_output_names(self) -> list[str]:
        return list(self._model.fetch_names)

    def get_input_tensor_shape(self) -> dict[str, list[int]]:
        """The declared shape of each input."""
        block = self._model.program.global_block()
        return {name: list(block.var(name).shape) for name in self._model.feed_names}

    def scope(self) -> Scope:
        return self._model.scope

    def program(self) -> Any:
        return self._model.program.desc

    def get_serialized_program(self) -> bytes:
        return self._model.program.desc.serialize_to_string()

    @api
    def run(self, inputs: Sequence[PaddleTensor]) -> list[PaddleTensor]:
        """Take one tensor for each input, in order, or by name if the config says so."""
        if not isinstance(inputs, list | tuple) or not all(
            isinstance(tensor, PaddleTensor) for tensor in inputs
        ):
            raise ArgumentTypeError(
                f"run takes a list of PaddleTensors, not {shorten(inputs)}.",
                fix="call predictor.run([PaddleTensor(array), ...]).",
            )
        model = self._model
        named = [(tensor.name, tensor) for tensor in inputs]
        bound = model.bind((), named) if self._binds_by_name else model.bind(inputs, ())
        feed = {
            name: _holder(name, tensor._array(f"The input {name!r}"), tensor.lod)
            for name, tensor in bound.items()
        }
        results = zip(
            model.fetch_names,
            self._run(feed, model.fetch_names, "set its PaddleTensor's lod to [[0, 3, 5]]"),
            strict=True,
        )
        return [PaddleTensor._of(name, _as_array(name, x), x.lod()) for name, x in results]

    def _run(self, feed: Mapping[str, Any], names: Sequence[str], lod_fix: str) -> list[Any]:
        try:
            return self._model.run(feed, names)
        except LoDError as error:
            if error.fix and LOD_FIX in error.fix:  # that advice is for an Executor
                error.fix = (
                    f"give the input its offsets, one list a level: for sequences of 3 and 2 rows, "
                    f"{lod_fix}."
                )
            raise

    @api
    def get_input_tensor(self, name: str) -> ZeroCopyTensor:
        return self._inputs[self._model.require_input(name)]

    @api
    def get_output_tensor(self, name: str) -> ZeroCopyTensor:
        """The handle of an output, or of any other variable, which the next runs then keep."""
        self._model.program.global_block().var(name)
        return self._outputs.setdefault(name, ZeroCopyTensor(name))

    @api
    def zero_copy_run(self) -> bool:
        """Run on the values of the input handles, and fill the output handles."""
        feed = {name: _holder(name, x._filled(), x._offsets) for name, x in self._inputs.items()}
        names = list(self._outputs)
        for name, result in zip(
            names, self._run(feed, names, "call set_lod([[0, 3, 5]]) on its handle"), strict=True
        ):
            self._outputs[name]._fill(_as_array(name, result), result.lod())
        return True


AnalysisPredictor = NativePaddlePredictor = PaddlePredictor


@api
def create_paddle_predictor(config: AnalysisConfig | NativeConfig) -> PaddlePredictor:
    """Load and check the model that `config` names."""
    return PaddlePredictor(config)
