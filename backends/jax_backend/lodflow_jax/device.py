"""The JAX device."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from lodflow_core.backend import Backend, BackendError, Compilation, Device
from lodflow_core.compiler import Op
from lodflow_jax import cache, control
from lodflow_jax.arrays import DeviceArray
from lodflow_jax.eager import EagerOps
from lodflow_jax.padding import resize
from lodflow_jax.tables import padded

_PRECISIONS = ("highest", "high", "default")


def _choose_device(which: str | None) -> Any:
    """The JAX device for None, "1", "gpu" or "gpu:1"."""
    platform, _, number = (f":{which}" if which and which.isdigit() else which or "").partition(":")
    try:
        return jax.local_devices(backend=platform or None)[int(number or 0)]
    except (RuntimeError, IndexError, ValueError):
        if which is None:
            raise
        have = ", ".join(f"{each.platform}:{at}" for at, each in enumerate(jax.local_devices()))
        raise BackendError(
            f"JAX has no device {which!r}; it has {have}.",
            fix="use one of those, or install JAX's plugin for the accelerator.",
        ) from None


def _sharding_on(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # newer releases' name
    return (make or jax.sharding.SingleDeviceSharding)(device)


class XlaDevice(Device):
    compiles = True

    def __init__(self, which: str | None) -> None:
        self.device = _choose_device(which)
        self.description = f"{self.device.device_kind} ({self.device.platform}:{self.device.id})"
        self.precision = os.environ.get("LODFLOW_JAX_PRECISION") or "highest"
        if self.precision not in _PRECISIONS:
            raise BackendError(
                f"LODFLOW_JAX_PRECISION is {self.precision!r}.",
                fix=f"set it to one of {', '.join(_PRECISIONS)}.",
            )
        self.compilations: list[Compilation] = []
        self._eager = EagerOps()
        self._resizers: dict[Hashable, Any] = {}

    def session(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(True)  # only for this thread and inside the block

    def from_host(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray(array, array.shape)

    def to_host(self, data: DeviceArray) -> np.ndarray:
        array = np.asarray(data.buffer)
        return array if array.shape == data.shape else array[tuple(map(slice, data.shape))]

    def copy(self, data: DeviceArray) -> DeviceArray:
        return DeviceArray(self.duplicate(data.buffer), data.shape)

    def duplicate(self, buffer: Any) -> Any:
        if isinstance(buffer, np.ndarray):
            return buffer.copy()
        with self.session():
            return jax.device_put(buffer, self.device, may_alias=False)

    def buffer(self, data: DeviceArray, shape: tuple[int, ...]) -> Any:
        """The buffer of `data`, padded or cut to `shape`."""
        buffer = data.buffer
        if isinstance(buffer, np.ndarray):
            if buffer.shape != shape:
                return padded(buffer, shape, buffer.dtype)
            # A copy, since XLA works on after the call returns and the caller may own this array.
            buffer = data.buffer = jax.device_put(np.array(buffer, order="C"), self.device)
        if buffer.shape == shape:
            return buffer
        key = buffer.dtype, buffer.shape, shape
        if key not in self._resizers:
            reason = f"padding of {buffer.shape} is to become {shape}"
            self._resizers[key] = self.compile(
                lambda _, x: resize(x, shape), ([], buffer), "resize", reason
            )
        return self._resizers[key]([], buffer)

    def compile(
        self, function: Callable[..., Any], inputs: Sequence[Any], label: str, reason: str
    ) -> Any:
        """Compile `function` for inputs like these. The first input's buffers are donated."""
        started, hits = time.perf_counter(), cache.hit_count()
        place = _sharding_on(self.device)
        forms = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), inputs
        )
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.disable_jit(False),
        ):
            lowered = jax.jit(function, donate_argnums=0, out_shardings=place).lower(*forms)
        with cache.persistent_cache():
            executable = lowered.compile()
        seconds = time.perf_counter() - started
        Compilation(label, reason, seconds, cache.hit_count() > hits).record(self.compilations)
        return executable

    def can_compile(self, op: Op) -> bool:
        return control.can_compile(op)

    def run_op(self, backend: Backend, op: Op, arguments: Sequence[Any]) -> Sequence[Any]:
        return self._eager.run(backend, op, arguments)
