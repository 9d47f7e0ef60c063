"""The JAX device."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from lodflow_core.backend import Backend, BackendError, Compilation, Device
from lodflow_core.compiler import Op
from lodflow_core.errors import SizeError
from lodflow_jax import cache, control
from lodflow_jax.arrays import DeviceArray
from lodflow_jax.eager import EagerOps
from lodflow_jax.padding import resize
from lodflow_jax.tables import padded

_PRECISIONS = ("highest", "high", "default")
# Otherwise a GPU adds the rows of a scatter in whatever order its threads arrive.
_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_exclude_nondeterministic_ops": True}
_MAX_UNTRIED_BYTES = 1 << 27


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


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    """XLA works on after a call returns, so this may also arise where a result is awaited."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        _, found, rest = str(error).partition("Out of memory")
        if not found and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        detail = (rest.splitlines() or [""])[0].rstrip(".")[:100]
        raise SizeError(
            f"The backend 'jax' ran out of memory{detail}.",
            fix="use smaller batches, or a smaller model.",
        ) from None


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
        self._latest: Callable[[], Any] = lambda: None  # a weak reference to the last result

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with jax.enable_x64(True), _memory_errors():  # only for this thread and inside the block
            yield

    def note_launch(self, outputs: Sequence[Any]) -> None:
        """Remember what `synchronize` must wait for. A device runs its calls in order."""
        for output in outputs:
            if isinstance(output, jax.Array):
                self._latest = weakref.ref(output)
                break

    def synchronize(self) -> None:
        if (latest := self._latest()) is not None and not latest.is_deleted():
            with _memory_errors():
                latest.block_until_ready()

    def from_host(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray(array, array.shape)

    def to_host(self, data: DeviceArray) -> np.ndarray:
        with _memory_errors():  # reading a failed result without this wait would abort Python
            array = np.asarray(jax.block_until_ready(data.buffer))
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
        function, place = cache.named_as_ours(function), _sharding_on(self.device)
        forms = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), inputs
        )
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.disable_jit(False),
        ):
            lowered = jax.jit(function, donate_argnums=0, out_shardings=place).lower(*forms)
        executable = cache.through_cache(lambda: lowered.compile(_COMPILER_OPTIONS))
        if jax.tree.leaves(inputs[0]):
            self._require_room(executable)
        seconds = time.perf_counter() - started
        Compilation(label, reason, seconds, cache.hit_count() > hits).record(self.compilations)
        return executable

    def _require_room(self, executable: Any) -> None:
        """Allocate what a large call will need, since one that fails loses what was donated."""
        if (needs := executable.memory_analysis()) is not None:
            size = needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
            if size > _MAX_UNTRIED_BYTES:
                jax.numpy.zeros(size, np.uint8, device=self.device).block_until_ready()

    def can_compile(self, op: Op) -> bool:
        return control.can_compile(op)

    def run_op(self, backend: Backend, op: Op, arguments: Sequence[Any]) -> Sequence[Any]:
        return self._eager.run(backend, op, arguments)
