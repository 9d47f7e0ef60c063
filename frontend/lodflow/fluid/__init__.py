"""Paddle Fluid 1.8's API, translated to lodflow's ops. `install()` makes it `paddle.fluid`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from lodflow.fluid import _moved
from lodflow.fluid._names import add_paddle_names
from lodflow_core.errors import api
from lodflow_datasets import feeders

if TYPE_CHECKING:
    from lodflow.fluid.data import data as data

# Names load on first use, so that a program pays only for the parts that it needs.
_NAMES_BY_MODULE = {
    "_aliases": "install",
    "backward": "append_backward gradients",
    "compiler": "BuildStrategy CompiledProgram ExecutionStrategy",
    "core": "CPUPlace CUDAPinnedPlace CUDAPlace LoDTensor LoDTensorArray Scope Tensor",
    "data_feeder": "DataFeeder",
    "dygraph": "Layer VarBase disable_dygraph disable_imperative enable_dygraph enable_imperative "
    "load_dygraph save_dygraph",
    "dygraph.nn": "BCELoss BatchNorm BilinearTensorProduct Conv2D Conv2DTranspose Conv3D "
    "Conv3DTranspose Dropout Embedding GRUUnit GroupNorm InstanceNorm L1Loss LayerNorm Linear "
    "MSELoss NCE NLLLoss PRelu Pool2D SpectralNorm TreeConv",
    "executor": "Executor global_scope scope_guard",
    "framework": "Program Variable cpu_places cuda_pinned_places cuda_places default_main_program "
    "default_startup_program device_guard get_flags in_dygraph_mode is_compiled_with_cuda "
    "load_op_library name_scope program_guard require_version set_flags",
    "input": "embedding one_hot",
    "data": "data",
    "io": "load load_program_state save set_program_state",
    "lod_tensor": "create_lod_tensor create_random_int_lodtensor",
    "parallel_executor": "ParallelExecutor",
    "param_attr": "ParamAttr WeightNormParamAttr",
    "transpiler": "DistributeTranspiler DistributeTranspilerConfig memory_optimize release_memory",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_MODULES = (
    "average backward clip compiler contrib core dygraph evaluator executor framework initializer "
    "io layers metrics nets optimizer profiler regularizer transpiler unique_name"
)
__all__ = sorted([*_HOMES, *_MODULES.split()])


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


globals()["__getattr__"] = api(__getattr__)  # `@api` would hide it from type checkers
add_paddle_names(sys.modules[__name__])
_moved.register()


def _dataset_feeder() -> Any:
    from lodflow.fluid import _feature_datasets

    return _feature_datasets


feeders.register(_dataset_feeder)
