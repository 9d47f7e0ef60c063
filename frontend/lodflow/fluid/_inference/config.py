"""Where a predictor's model is, where it runs, and whether it is quantised.

The other settings steer optimisers and libraries that lodflow does not use. They change no result,
so they are only remembered.
"""

from __future__ import annotations

import copy
import enum
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lodflow.fluid._inference.quantizer import MkldnnQuantizerConfig
from lodflow.fluid.io._inference_models import program_file
from lodflow_core import files
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.formats import folders
from lodflow_fluid.formats.models import PathLike

Source = Path | bytes


class PassStrategy:
    """A list of names of graph passes, which can be edited and is never run."""

    def __init__(self, passes: Iterable[str] = ()) -> None:
        self._passes = list(passes)

    def all_passes(self) -> list[str]:
        return list(self._passes)

    def set_passes(self, passes: Iterable[str]) -> None:
        self._passes = list(passes)

    def append_pass(self, name: str) -> None:
        self._passes.append(name)

    def insert_pass(self, index: int, name: str) -> None:
        self._passes.insert(index, name)

    def delete_pass(self, name: str) -> None:
        self._passes = [each for each in self._passes if each != name]

    def debug_string(self) -> str:
        return "\n".join(self._passes)

    def turn_on_debug(self) -> None:
        """A hint, with no passes to report on."""


@dataclass
class NativeConfig:
    """The plain form of `AnalysisConfig`: a folder, or a program's file and a combined file."""

    model_dir: str = ""
    prog_file: str = ""
    param_file: str = ""
    use_gpu: bool = False
    device: int = 0
    fraction_of_gpu_memory: float = -1.0
    specify_input_name: bool = False
    _threads: int = 1
    _buffers: tuple[bytes, bytes] | None = None

    def set_cpu_math_library_num_threads(self, count: int) -> None:
        self._threads = count

    def cpu_math_library_num_threads(self) -> int:
        return self._threads

    def _sources(self) -> tuple[Source, Source | None]:
        """The program, and the combined weights if they are not one file each."""
        if self._buffers is not None:
            return self._buffers
        weights = files.settled(Path(self.param_file)) if self.param_file else None
        if self.model_dir:
            return program_file(folders.existing_folder("model_dir", self.model_dir), None), weights
        if self.prog_file:
            return files.settled(Path(self.prog_file)), weights
        raise ArgumentError(
            "The config names no model.",
            fix="use AnalysisConfig(folder), or AnalysisConfig(program_file, params_file).",
        )


def _switch(name: str) -> Callable[..., None]:
    def switch(self: AnalysisConfig, x: bool = True) -> None:
        self._hints[name] = bool(x)

    return switch


def _hint(name: str) -> Callable[..., None]:
    def enable(self: AnalysisConfig, *settings: Any, **named_settings: Any) -> None:
        self._hints[name] = True

    return enable


def _reading(name: str, default: Any = False) -> Callable[[AnalysisConfig], Any]:
    return lambda self: self._hints.get(name, default)


class AnalysisConfig:
    """Made from a model's folder, from a program's file and a combined file, or from a config."""

    class Precision(enum.IntEnum):
        Float32 = 0
        Int8 = 1
        Half = 2

    Float32, Int8, Half = Precision.Float32, Precision.Int8, Precision.Half

    @api
    def __init__(
        self, model: PathLike | AnalysisConfig | None = None, params_file: PathLike | None = None
    ) -> None:
        self._native, self._passes = NativeConfig(), PassStrategy()
        self._hints: dict[str, Any] = {}
        self._quantizer: MkldnnQuantizerConfig | None = None
        if isinstance(model, AnalysisConfig):
            vars(self).update(copy.deepcopy(vars(model)))
        elif model is not None and model != "":
            self.set_model(model, params_file)

    @api
    def set_model(self, model: PathLike, params_file: PathLike | None = None) -> None:
        if params_file is None:
            self._set_path("model_dir", model)
            self._native.prog_file = self._native.param_file = ""
        else:
            self.set_prog_file(model)
            self.set_params_file(params_file)

    def _set_path(self, name: str, path: PathLike) -> None:
        files.as_path(f"AnalysisConfig: {name}", path)
        setattr(self._native, name, os.fspath(path))
        self._native._buffers = None

    @api
    def set_prog_file(self, path: PathLike) -> None:
        self._set_path("prog_file", path)
        self._native.model_dir = ""

    @api
    def set_params_file(self, path: PathLike) -> None:
        self._set_path("param_file", path)

    @api
    def set_model_buffer(
        self, program: bytes, program_size: int, params: bytes, params_size: int
    ) -> None:
        """Take the contents of a program's file and of a combined file."""
        if not isinstance(program, bytes | bytearray) or not isinstance(params, bytes | bytearray):
            raise ArgumentTypeError(
                "set_model_buffer takes the bytes of both files.", fix="open them with mode 'rb'."
            )
        self._native._buffers = (
            bytes(program[: whole_number("set_model_buffer", "program_size", program_size)]),
            bytes(params[: whole_number("set_model_buffer", "params_size", params_size)]),
        )

    def model_dir(self) -> str:
        return self._native.model_dir

    def prog_file(self) -> str:
        return self._native.prog_file

    def params_file(self) -> str:
        return self._native.param_file

    def model_from_memory(self) -> bool:
        return self._native._buffers is not None

    @api
    def enable_use_gpu(self, memory_pool_init_size_mb: int, device_id: int = 0) -> None:
        """Run on `CUDAPlace(device_id)`."""
        self._native.use_gpu, self._native.device = (
            True,
            whole_number("enable_use_gpu", "device_id", device_id),
        )
        self._hints["pool"] = memory_pool_init_size_mb

    def disable_gpu(self) -> None:
        self._native.use_gpu = False

    def use_gpu(self) -> bool:
        return self._native.use_gpu

    def gpu_device_id(self) -> int:
        return self._native.device

    def switch_specify_input_names(self, x: bool = True) -> None:
        """Bind the tensors given to `run` by their names, not by their positions."""
        self._native.specify_input_name = bool(x)

    def specify_input_name(self) -> bool:
        return self._native.specify_input_name

    def set_cpu_math_library_num_threads(self, count: int) -> None:
        self._native.set_cpu_math_library_num_threads(count)

    def cpu_math_library_num_threads(self) -> int:
        return self._native.cpu_math_library_num_threads()

    def pass_builder(self) -> PassStrategy:
        return self._passes

    def delete_pass(self, name: str) -> None:
        self._passes.delete_pass(name)

    def to_native_config(self) -> NativeConfig:
        return copy.copy(self._native)

    def enable_quantizer(self) -> None:
        self.quantizer_config()

    def quantizer_config(self) -> MkldnnQuantizerConfig:
        self._quantizer = self._quantizer or MkldnnQuantizerConfig()
        return self._quantizer

    switch_ir_optim, ir_optim = _switch("ir"), _reading("ir", True)
    switch_use_feed_fetch_ops, use_feed_fetch_ops_enabled = _switch("ends"), _reading("ends", True)
    switch_ir_debug = _switch("ir_debug")
    disable_glog_info, glog_info_disabled = _hint("quiet"), _reading("quiet")
    enable_mkldnn, mkldnn_enabled = _hint("mkldnn"), _reading("mkldnn")
    enable_tensorrt_engine, tensorrt_engine_enabled = _hint("tensorrt"), _reading("tensorrt")
    enable_lite_engine, lite_engine_enabled = _hint("lite"), _reading("lite")
    memory_pool_init_size_mb = _reading("pool", 100)
    fraction_of_gpu_memory_for_pool = _reading("pool_fraction", 0.0)
    enable_memory_optim, enable_profile = _hint("memory"), _hint("profile")
    set_mkldnn_cache_capacity, set_mkldnn_op = _hint("mkldnn_cache"), _hint("mkldnn_ops")
    set_optim_cache_dir, set_trt_dynamic_shape_info = _hint("cache"), _hint("tensorrt_shapes")
