"""The entry point. Every lodflow process imports it, so all else is imported on first use."""

from lodflow_core.backend import BackendError, BackendInfo, Device, Kernels, KernelSet, hookimpl


def _open(which: str | None) -> Device:
    from lodflow_toy.device import ToyDevice

    if which not in (None, "0"):
        raise BackendError(f"it has no device {which!r}.", fix="use 'toy' or 'toy:0'.")
    return ToyDevice()


def _load() -> Kernels:
    from lodflow_toy.kernels import KERNELS

    return KERNELS


@hookimpl
def lodflow_backend() -> BackendInfo:
    return BackendInfo("toy", "an example with only the primitives", _open)


@hookimpl
def lodflow_kernel_sets(backend_name: str) -> list[KernelSet] | None:
    return [KernelSet("primitives", _load)] if backend_name == "toy" else None
