"""Programs and their parts, the default programs, and the guards that choose among them."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lodflow.fluid import core as core
from lodflow.fluid import unique_name as unique_name
from lodflow.fluid._unsupported import unsupported
from lodflow_core.debug import nan_check
from lodflow_core.errors import ArgumentError, ArgumentTypeError, TraceError, UnsupportedError, api
from lodflow_fluid.eager.variable import ParamBase as ParamBase
from lodflow_fluid.eager.variable import VarBase as VarBase
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.context import building, switched
from lodflow_fluid.graph.default_programs import (
    default_main_program,
    default_startup_program,
    in_dygraph_mode,
    program_guard,
    require_program,
)
from lodflow_fluid.graph.default_programs import grad_var_name as grad_var_name
from lodflow_fluid.graph.operator import Operator, as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import GRAD_SUFFIX, Parameter, Variable
from lodflow_fluid.guards import guard_function
from lodflow_fluid.places import (
    CPUPlace,
    Place,
    cpu_places,
    cuda_pinned_places,
    cuda_places,
    is_compiled_with_cuda,
)
from lodflow_fluid.var_types import FLOAT_TYPES, VarTypeLike, var_type

__all__ = [
    "Block",
    "Operator",
    "Parameter",
    "Program",
    "Variable",
    "cpu_places",
    "cuda_pinned_places",
    "cuda_places",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "get_flags",
    "in_dygraph_mode",
    "is_compiled_with_cuda",
    "load_op_library",
    "name_scope",
    "program_guard",
    "require_version",
    "set_flags",
]

FLUID_VERSION = "1.8.5"
GRAD_VAR_SUFFIX = GRAD_SUFFIX
convert_np_dtype_to_dtype_ = var_type
load_op_library = unsupported(
    "load_op_library",
    "such a library is compiled against Paddle's C++ classes",
    fix="build the op from layers.",
)


def dtype_is_floating(dtype: VarTypeLike) -> bool:
    return var_type(dtype) in FLOAT_TYPES


@api
def switch_main_program(program: Program) -> Program:
    """Make `program` the default main program, and return the old one."""
    old, building.main = building.main, require_program("switch_main_program", program)
    return old


@api
def switch_startup_program(program: Program) -> Program:
    """Make `program` the default startup program, and return the old one."""
    old, building.startup = building.startup, require_program("switch_startup_program", program)
    return old


@guard_function
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Label the ops added inside a `with` block, in their `op_namescope`. No name changes."""
    uses = building.name_scope_uses
    label = f"{prefix}_{uses[str(prefix)]}" if uses[str(prefix)] else prefix
    uses[str(prefix)] += 1
    path = f"{building.name_scope}{label}/" if prefix else building.name_scope
    with switched(building, name_scope=path, name_scope_uses=Counter()):
        yield


@api
def device_guard(device: str | None = None) -> Any:
    """Label ops with "cpu" or "gpu". It is a hint: a program runs on one backend."""
    if device not in (None, "", "cpu", "gpu"):
        raise ArgumentError(f"device_guard: the device is {device!r}.", fix="give 'cpu' or 'gpu'.")
    return switched(building, device=device or "")


def _only_in_mode(func: Callable[..., Any], is_dygraph: bool) -> Callable[..., Any]:
    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        if in_dygraph_mode() != is_dygraph:
            raise TraceError(
                f"{func.__name__} works only in {'dygraph' if is_dygraph else 'a static program'}.",
                fix=f"call it {'inside' if is_dygraph else 'outside'} fluid.dygraph.guard().",
            )
        return func(*args, **kwargs)

    return api(call)


def dygraph_only(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function that may be called only in dygraph."""
    return _only_in_mode(func, is_dygraph=True)


def dygraph_not_support(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function that may be called only while a static program is built."""
    return _only_in_mode(func, is_dygraph=False)


def _get_var(name: str, program: Program | None = None) -> Variable:
    return (program or default_main_program()).global_block().var(name)


def _cpu_num() -> int:
    return len(cpu_places())


def _dygraph_tracer() -> Any:
    return building.tracer


def _set_dygraph_tracer(tracer: Any) -> None:
    building.tracer = tracer


def _dygraph_guard(tracer: Any) -> Any:
    return switched(building, tracer=tracer)


def _current_expected_place() -> Place:
    return getattr(building.tracer, "place", None) or CPUPlace()


def _version_numbers(name: str, version: Any) -> list[int]:
    if not isinstance(version, str):
        raise ArgumentTypeError(
            f"require_version: {name} is {version!r:.40}.", fix="give a string such as '1.6.0'."
        )
    if not re.fullmatch(r"\d+(\.\d+){0,3}", version):
        raise ArgumentError(
            f"require_version: {name} is {version!r:.40}.", fix="give a version such as '1.6.0'."
        )
    return [*map(int, version.split(".")), 0, 0, 0][:4]


@api
def require_version(min_version: str, max_version: str | None = None) -> None:
    """Fail unless Fluid 1.8.5, which lodflow stands in for, lies between the two versions."""
    ours = _version_numbers("lodflow's", FLUID_VERSION)
    is_too_old = ours < _version_numbers("min_version", min_version)
    if is_too_old or (
        max_version is not None and ours > _version_numbers("max_version", max_version)
    ):
        wanted = (
            f"{min_version} or later" if max_version is None else f"{min_version} to {max_version}"
        )
        raise UnsupportedError(
            f"This code needs Paddle {wanted}, but lodflow provides Fluid {FLUID_VERSION}.",
            fix="use a release of the code that was written for Paddle 1.8.",
        )


# Fluid's flags tune its allocator and kernels, so they are kept and have no effect.
_flags: dict[str, Any] = {
    "FLAGS_eager_delete_tensor_gb": 0.0,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_check_nan_inf": nan_check.is_on(),
    "FLAGS_cudnn_deterministic": False,
    "FLAGS_use_mkldnn": False,
}


@api
def set_flags(flags: Mapping[str, Any]) -> None:
    """Record Fluid's tuning flags. FLAGS_check_nan_inf does what LODFLOW_CHECK_NAN does."""
    if not isinstance(flags, Mapping):
        raise ArgumentTypeError("set_flags takes a dict.", fix="give {'FLAGS_name': value}.")
    nan_check.switch(bool(flags.get("FLAGS_check_nan_inf", nan_check.is_on())))
    _flags.update(flags)


@api
def get_flags(flags: Any) -> dict[str, Any]:
    """The recorded values of one flag or several."""
    for name in as_list(flags):
        if name not in _flags:
            raise ArgumentError(f"get_flags: {name!r} has no value.", fix="set it with set_flags.")
    return {name: _flags[name] for name in as_list(flags)}
