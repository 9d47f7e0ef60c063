"""The entry point of the `jax` backend."""

from __future__ import annotations

import importlib

from lodflow_core.backend import (
    Backend,
    BackendInfo,
    CompiledRegion,
    Device,
    KernelSet,
    Region,
    hookimpl,
)


def _open(which: str | None) -> Device:
    from lodflow_jax.device import XlaDevice

    return XlaDevice(which)


def _kernel_set(name: str, file: str, priority: int, summary: str) -> KernelSet:
    module = f"lodflow_jax.kernels.{file}"
    return KernelSet(name, lambda: importlib.import_module(module).KERNELS, priority, summary)


@hookimpl
def lodflow_backend() -> BackendInfo:
    install = 'install lodflow with its jax extra: pip install ".[jax]" in its checkout.'
    return BackendInfo("jax", "XLA through JAX, on a CPU, GPU or TPU", _open, install)


@hookimpl
def lodflow_kernel_sets(backend_name: str) -> list[KernelSet] | None:
    if backend_name != "jax":
        return None
    return [
        _kernel_set("primitives", "primitives", 0, "every primitive, on padded arrays"),
        _kernel_set("lanes", "recurrent", 10, "GRU and LSTM on sequences packed into slots"),
        _kernel_set("tiles", "attention", 10, "attention in tiles, and its cache"),
        _kernel_set("images", "images", 10, "convolutions as XLA's own"),
    ]


@hookimpl
def lodflow_compile_region(backend: Backend, region: Region) -> CompiledRegion | None:
    if backend.name != "jax":
        return None
    from lodflow_jax.regions import RegionProgram

    return RegionProgram(backend, region)
