"""One call of lodflow on PyTorch's tensors, kept for PyTorch's backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from lodflow.torch._checks import array_of
from lodflow.torch._layouts import Packing
from lodflow_core.autodiff import SparseRows, backpropagate
from lodflow_core.base import override
from lodflow_core.errors import GradientError, api
from lodflow_core.plugins import current_backend
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf

End = tuple[Tensor, Packing | None]  # a tensor that has crossed, and how it lies in PyTorch


def _imported(values: torch.Tensor, packing: Packing | None) -> Tensor:
    array = array_of(values)
    if packing is None:
        return Tensor.wrap(np.asarray(array, order="C"))
    return Tensor.wrap(np.asarray(packing.pack(array), order="C"), packing.lod)


def _exported(x: Any, packing: Packing | None) -> torch.Tensor:
    """A copy, since PyTorch may write into it while the backward pass still needs the values."""
    array = np.asarray(x.to_dense() if isinstance(x, SparseRows) else x)
    shape = array.shape if packing is None else (*packing.outer, *array.shape[1:])
    result = torch.empty(shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if packing is None:
        array_of(result)[...] = array
    else:
        packing.unpack(array, array_of(result))
    return result


class _Handle(np.ndarray):
    tape: Tape


_handles: WeakValueDictionary[int, _Handle] = WeakValueDictionary()  # by the address of their byte


class Tape:
    """The tensors that entered and left one call. lodflow's own record lies between them."""

    def __init__(self) -> None:
        self.sources: dict[int, End] = {}  # the inputs that need a gradient, by position
        self.results: list[End] = []
        self.backend = current_backend()
        self.notes: Any = None  # whatever else the caller's backward pass needs

    def read(
        self, position: int, values: torch.Tensor, needs_grad: bool, packing: Packing | None = None
    ) -> Tensor:
        """`values` as a lodflow tensor, on the same memory if its rows lie in order."""
        x = _imported(values, packing)
        if needs_grad:
            x = leaf(x, True)
            self.sources[position] = x, packing
        return x

    def write(self, y: Tensor, packing: Packing | None = None) -> torch.Tensor:
        """The next result, as a PyTorch tensor."""
        self.results.append((y, packing))
        return _exported(y, packing)

    def gradients(
        self, cotangents: Sequence[torch.Tensor | None], positions: Sequence[int]
    ) -> list[torch.Tensor | None]:
        """The gradient of the input at each of `positions`; None if no result depends on it."""
        sent = [
            None if g is None else _imported(g, packing)
            for g, (_, packing) in zip(cotangents, self.results, strict=True)
        ]
        sources = [self.sources[at] for at in positions]
        with override(backend=self.backend, grad_enabled=False):
            found = backpropagate([y for y, _ in self.results], sent, [x for x, _ in sources])
            return [
                None if g is None else _exported(g, packing)
                for g, (_, packing) in zip(found, sources, strict=True)
            ]

    def handle(self) -> torch.Tensor:
        """A tensor of one byte whose memory keeps this tape alive.

        Saved for the backward pass, it frees the tape just when PyTorch frees its own records.
        """
        array = np.zeros(1, np.uint8).view(_Handle)
        array.tape, handle = self, torch.from_numpy(array)
        _handles[handle.data_ptr()] = array
        return handle

    @staticmethod
    def behind(handle: torch.Tensor) -> Tape | None:
        """The tape of a handle; None for a copy of one."""
        return getattr(_handles.get(handle.data_ptr()), "tape", None)


@api
def refuse_second_derivative(ctx: Any, *cotangents: Any) -> Any:
    """The backward pass of a backward pass."""
    raise GradientError(
        "The loss depends on a gradient through lodflow, which has no second derivatives.",
        fix="if that gradient is meant as a constant, leave out create_graph=True or .detach() "
        "it; else use PyTorch's own layer here.",
    )


def draw_seed() -> torch.Tensor:
    """A seed from PyTorch's generator, so that `torch.manual_seed` repeats lodflow's numbers."""
    return torch.randint(2**62, (), device="cpu")
