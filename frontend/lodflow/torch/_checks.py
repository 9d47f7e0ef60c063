"""Which of PyTorch's tensors lodflow can take, and their memory as NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from lodflow_core.dtypes import bfloat16, is_bfloat16
from lodflow_core.errors import (
    ArgumentTypeError,
    BackendError,
    DTypeError,
    GradientError,
    UnsupportedError,
)

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def array_of(x: torch.Tensor) -> np.ndarray:
    """An array on the memory of `x`."""
    if x.dtype is torch.bfloat16:  # which neither library can hand to the other
        return x.detach().resolve_neg().view(torch.int16).numpy().view(bfloat16())
    return x.numpy(force=True)


def tensor_on(array: np.ndarray) -> torch.Tensor:
    """A tensor on the memory of `array`."""
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def checked(caller: str, role: str, x: Any, dtypes: tuple[Any, ...] = FLOATS) -> torch.Tensor:
    """`x`, which must be a dense tensor on the CPU with one of `dtypes`."""
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(
            f"{caller}: {role} is a {type(x).__name__}, not a PyTorch tensor.",
            fix="convert it with torch.as_tensor.",
        )
    if x.device.type != "cpu":
        raise BackendError(
            f"{caller}: {role} is on the device {x.device}, but lodflow.torch takes CPU tensors.",
            fix="move the layer and its inputs with .cpu().",
        )
    if x.is_nested or x.layout != torch.strided:
        raise ArgumentTypeError(
            f"{caller}: {role} is a {'nested' if x.is_nested else 'sparse'} tensor.",
            fix="pass a dense tensor; sequences may also be nested with layout=torch.jagged.",
        )
    if x.dtype not in dtypes:
        wanted = ".float()" if torch.float32 in dtypes else ".long()"
        raise DTypeError(
            f"{caller}: {role} is {x.dtype}, which it cannot take.",
            fix=f"convert it with {'.bool()' if dtypes[0] is torch.bool else wanted}.",
        )
    if torch.jit.is_tracing():  # which would record the result as a constant
        raise UnsupportedError(
            f"{caller}: torch.jit.trace cannot record lodflow's work.",
            fix="for export, load the state dict into PyTorch's own layer, or use "
            "lodflow.io.save_program.",
        )
    if torch.compiler.is_compiling():
        return x
    if forward_ad.unpack_dual(x).tangent is not None:
        raise GradientError(
            f"{caller}: {role} has a tangent, but lodflow has no forward-mode derivatives.",
            fix="use backward() or torch.autograd.grad.",
        )
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"{caller}: torch.func's transforms, such as grad and vmap, do not work on lodflow.",
            fix="use backward() or torch.autograd.grad, and a loop in place of vmap.",
        )
    return x


def widened(x: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Under autocast, a narrow float `x` as `dtype`: lodflow's layers keep their precision."""
    is_narrow = isinstance(x, torch.Tensor) and x.dtype in (torch.bfloat16, torch.float16)
    return x.to(dtype) if is_narrow and torch.is_autocast_enabled("cpu") else x


def require_one_dtype(caller: str, tensors: dict[str, torch.Tensor]) -> None:
    """Require all `tensors`, which are keyed by their roles, to have the type of the first."""
    (first, like), *others = tensors.items()
    for role, x in others:
        if x.dtype != like.dtype:
            raise DTypeError(
                f"{caller}: {first} is {like.dtype}, but {role} is {x.dtype}.",
                fix=f"give them one type, for instance with .to({like.dtype}).",
            )
