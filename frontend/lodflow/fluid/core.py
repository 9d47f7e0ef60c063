"""The names that Fluid keeps in its compiled module, `paddle.fluid.core`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from lodflow_core.errors import LodflowError, api
from lodflow_fluid.eager.variable import VarBase as VarBase
from lodflow_fluid.errors import EOFException
from lodflow_fluid.lod_tensor import LoDTensor, LoDTensorArray
from lodflow_fluid.places import (
    CPUPlace,
    CUDAPinnedPlace,
    CUDAPlace,
    Place,
    get_cuda_device_count,
    is_compiled_with_cuda,
)
from lodflow_fluid.scope import Scope
from lodflow_fluid.var_types import AttrType, OpRole, VarType

__all__ = [
    "AttrType",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "EOFException",
    "EnforceNotMet",
    "LoDTensor",
    "LoDTensorArray",
    "Place",
    "Scope",
    "Tensor",
    "VarDesc",
    "get_cuda_device_count",
    "grad_var_suffix",
    "is_compiled_with_cuda",
    "is_compiled_with_mkldnn",
    "op_proto_and_checker_maker",
]


class VarDesc:
    """The home of `VarType`."""

    VarType = VarType


EnforceNotMet = LodflowError
Tensor, _Scope = LoDTensor, Scope
op_proto_and_checker_maker = SimpleNamespace(
    OpRole=OpRole,
    kOpRoleAttrName=lambda: "op_role",
    kOpRoleVarAttrName=lambda: "op_role_var",
    kOpNameScopeAttrName=lambda: "op_namescope",
    kOpDeviceAttrName=lambda: "op_device",
)


def grad_var_suffix() -> str:
    return "@GRAD"


def is_compiled_with_mkldnn() -> bool:
    return False


is_compiled_with_brpc = is_compiled_with_dist = is_compiled_with_mkldnn


@api
def __getattr__(name: str) -> Any:
    if name[:1].isupper() or name.startswith(("create_", "paddle_")):
        from lodflow.fluid import _inference  # only programs that serve a model need it

        if name in _inference.__all__:
            return globals().setdefault(name, getattr(_inference, name))
    raise AttributeError(name)
