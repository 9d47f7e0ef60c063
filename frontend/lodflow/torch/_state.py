"""A lodflow module's variables as the parameters and buffers of a tree of PyTorch modules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lodflow.nn.module import Module, Parameter
from lodflow.torch._checks import FLOATS, INTEGERS, array_of, checked, tensor_on
from lodflow_core.base import set_guarded
from lodflow_core.errors import ShapeError, UnsupportedError, api
from lodflow_core.tensor import Variable

DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.uint16, torch.uint32, torch.uint64)


class _Owner:
    """The PyTorch tensor on whose memory a variable lies."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.kind = tensor, _kind(tensor)
        self.requires_grad = tensor.requires_grad  # as both sides last had it
        self._array, self._address = array_of(tensor), (tensor.data_ptr(), tensor.stride())

    def read(self) -> np.ndarray:
        tensor = self.tensor  # `.data = ...` moves it. For another kind, `bind` makes a new owner.
        address = tensor.data_ptr(), tensor.stride()
        if address != self._address and _kind(tensor) == self.kind:
            self._array, self._address = array_of(tensor), address
        return self._array

    def write(self, value: np.ndarray) -> None:
        # The old memory is left as it is, since a backward pass may still need those values.
        if value.ctypes.data != self.tensor.data_ptr():
            with torch.inference_mode(self.tensor.is_inference()):
                self.tensor.data = tensor_on(np.array(value))


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.device


def bind(variable: Variable, tensor: torch.Tensor, name: str) -> None:
    """Put `variable` on the memory of `tensor`, and give both one `requires_grad`."""
    owner: Any = variable.owner
    if owner is None or owner.tensor is not tensor or owner.kind != _kind(tensor):
        if checked("wrap", name, tensor, DTYPES).shape != variable.shape:
            raise ShapeError(
                f"wrap: {name} has the shape {tuple(tensor.shape)}, but the module was made with "
                f"{variable.shape}.",
                fix="build the lodflow module in the new size, and wrap that.",
            )
        owner = _Owner(tensor)
        variable.lend(owner)
    elif variable.needs_grad != owner.requires_grad:  # it was set on lodflow's side
        tensor.requires_grad_(variable.needs_grad)
    owner.requires_grad = tensor.requires_grad
    set_guarded(variable, "needs_grad", tensor.requires_grad)


def tensor_of(variable: Variable) -> torch.Tensor:
    """The parameter or buffer that shares the memory of `variable`, made at the first call."""
    if isinstance(variable.owner, _Owner):
        return variable.owner.tensor
    array = variable.storage
    if not (isinstance(array, np.ndarray) and array.flags.writeable):
        array = variable.numpy()
    with torch.inference_mode(False):
        tensor = tensor_on(array)
        is_trained = isinstance(variable, Parameter) or variable.needs_grad
        return torch.nn.Parameter(tensor, variable.needs_grad) if is_trained else tensor


class Part(torch.nn.Module):
    """One step in the dotted names of the variables. It shares the mode of its lodflow module."""

    _module: Module | None = None
    _mode = True

    @property
    def training(self) -> bool:
        return self._mode if self._module is None else self._module.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._mode = mode
        if self._module is not None:
            self._module.training = mode

    def __getitem__(self, key: Any) -> Any:
        """An item of what is a list or a dict in the lodflow module."""
        items = self._items()
        if str(key) in items:
            return items[str(key)]
        if isinstance(key, slice) or (isinstance(key, int) and key < 0):
            return list(self)[key]
        raise (IndexError if isinstance(key, int) else KeyError)(f"{key!r} is not in {[*items]}.")

    def __iter__(self) -> Iterator[Any]:
        """The layers and variables of a list, in order. Its other items have no part."""
        items = self._items()
        if not all(map(str.isdecimal, items)):
            raise TypeError(f"{self._get_name()} is not a list; use .children().")
        return (items[key] for key in sorted(items, key=int))

    def _items(self) -> dict[str, Any]:
        return {**self._parameters, **self._buffers, **self._modules}

    @api
    def __setattr__(self, name: str, value: Any) -> None:
        own = getattr(self._module, "__dict__", {})
        is_setting = name in own and name != "training" and not name.startswith("_")
        if is_setting and not isinstance(own[name], Variable):
            raise UnsupportedError(
                f"wrap: setting {self._get_name()}.{name} here would not reach the lodflow code.",
                fix="set it on the lodflow module, which is the wrapper's .unwrapped; after "
                "replacing a layer there, wrap that again.",
            )
        super().__setattr__(name, value)

    @api
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Only the wrapper itself runs code."""
        raise UnsupportedError(
            f"wrap: the {self._get_name()} inside a wrapper only holds weights and modes.",
            fix="wrap that lodflow layer too, and call the result. The two share their weights.",
        )

    def _part(self, path: list[str]) -> Part:
        part = self
        for key in path:  # not by add_module, which refuses names such as `type` and `forward`
            if key not in part._modules:
                part._modules[key] = Part()
            part = part._modules[key]
        return part

    def _hold(self, key: str, tensor: torch.Tensor) -> None:
        (self._parameters if isinstance(tensor, torch.nn.Parameter) else self._buffers)[key] = (
            tensor
        )

    def _held(self, key: str) -> torch.Tensor:
        """The tensor under `key`. Pruning and parametrizations make it a computed attribute."""
        tensor = self._parameters.get(key, self._buffers.get(key))
        if tensor is not None:
            return tensor
        if type(self).forward is Part.forward:  # never called, yet pruning needs a call
            for hook in self._forward_pre_hooks.values():
                hook(self, ())
        return getattr(self, key)

    def _get_name(self) -> str:
        return type(self if self._module is None else self._module).__name__
