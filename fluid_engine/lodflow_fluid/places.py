"""Places, and the backend that each one stands for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from lodflow_core import plugins
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, BackendError, api
from lodflow_core.plugins import Backend

_CUDA_BACKEND = "cupy"


class Place:
    """Where a program runs."""

    def _equals(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self._equals(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return type(self).__name__

    def is_cpu_place(self) -> bool:
        return isinstance(self, CPUPlace)

    def is_gpu_place(self) -> bool:
        return isinstance(self, CUDAPlace)


class CPUPlace(Place):
    """The selected backend, which is `numpy` unless another was chosen."""


class CUDAPinnedPlace(Place):
    """Host memory. As a place to run, it is the same as `CPUPlace`."""


class CUDAPlace(Place):
    """A GPU, through the `cupy` backend. A backend that the user chose explicitly wins."""

    @api
    def __init__(self, device_id: int) -> None:
        self._device_id = whole_number("CUDAPlace", "the device", device_id)

    def get_device_id(self) -> int:
        return self._device_id

    gpu_device_id = get_device_id

    def __repr__(self) -> str:
        return f"CUDAPlace({self._device_id})"


def require_place(op_name: str, place: Any) -> Place:
    if not isinstance(place, Place):
        raise ArgumentTypeError(
            f"{op_name}: {place!r:.60} is not a place.",
            fix="give fluid.CPUPlace() or fluid.CUDAPlace(0).",
        )
    return place


def backend_of(place: Place | None) -> Backend:
    """The backend that runs programs for `place` now."""
    is_gpu = isinstance(place, CUDAPlace)
    return _gpu_backend(place) if is_gpu else plugins.current_backend()


def _gpu_backend(place: Any) -> Backend:
    number = place.get_device_id()
    if plugins.is_backend_chosen():
        chosen = plugins.current_backend()
        if chosen.name != _CUDA_BACKEND or number == 0:
            return chosen
    try:
        return plugins.open_backend(f"{_CUDA_BACKEND}:{number}" if number else _CUDA_BACKEND)
    except BackendError as error:
        raise BackendError(
            f"{place} needs a GPU. {error.cause}",
            fix="to run without one, choose a backend: `lodflow run --backend numpy SCRIPT`, or "
            f"LODFLOW_BACKEND=numpy. To use one, {error.fix or 'install lodflow[cuda12].'}",
        ) from None


def _is_on_gpu(device_id: int) -> bool:
    try:
        return _gpu_backend(CUDAPlace(device_id)).name == _CUDA_BACKEND
    except BackendError:
        return False


def is_compiled_with_cuda() -> bool:
    """Whether `CUDAPlace(0)` would run on a GPU."""
    return _is_on_gpu(0)


def get_cuda_device_count() -> int:
    """The number of GPUs. A chosen backend that stands in for them counts as one."""
    count = 0
    while _is_on_gpu(count):
        count += 1
    return count or int(plugins.is_backend_chosen())


def _numbers_in(variable: str) -> list[int]:
    text = os.environ.get(variable, "")
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise ArgumentError(
            f"The environment variable {variable} is {text!r}.", fix="set it to a whole number."
        ) from None


def _cpu_count(op_name: str, given: int | None) -> int:
    count = (_numbers_in("CPU_NUM") or [1])[0] if given is None else given
    return whole_number(op_name, "the number of devices", count, 1)


@api
def cpu_places(device_count: int | None = None) -> list[CPUPlace]:
    """So many CPU places; by default as many as the environment variable CPU_NUM says, or one."""
    return [CPUPlace()] * _cpu_count("cpu_places", device_count)


@api
def cuda_pinned_places(device_count: int | None = None) -> list[CUDAPinnedPlace]:
    """As `cpu_places`."""
    return [CUDAPinnedPlace()] * _cpu_count("cuda_pinned_places", device_count)


@api
def cuda_places(device_ids: Iterable[int] | int | None = None) -> list[CUDAPlace]:
    """A place for each id; by default those in FLAGS_selected_gpus, or every GPU."""
    if device_ids is None:
        device_ids = _numbers_in("FLAGS_selected_gpus") or range(get_cuda_device_count() or 1)
    ids = device_ids if isinstance(device_ids, Iterable) else [device_ids]
    return [CUDAPlace(each) for each in ids]
