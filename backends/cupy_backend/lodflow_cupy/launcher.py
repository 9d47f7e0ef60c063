"""Launching kernels. CuPy checks no argument and a wrong one corrupts memory, so we check them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, TypeVar

import cupy
import numpy as np

from lodflow_core.backend import Compilation, accumulator, bfloat16
from lodflow_cupy import sources
from lodflow_cupy.compiler import cached_kernel
from lodflow_cupy.memory import Array, current, empty

THREADS = sources.constant("layout", "THREADS")
FLOATS = tuple(map(np.dtype, ("float32", "float64")))
NARROW_FLOATS = (np.dtype("float16"), bfloat16())
ALL_FLOATS = (*FLOATS, *NARROW_FLOATS)
# Arithmetic on any other type is done in one of these.
NUMBERS = (*FLOATS, *map(np.dtype, ("int32", "int64", "uint64")))
ALL_TYPES = tuple(sources.C_TYPES)
BOOL, INT64 = np.dtype("bool"), np.dtype("int64")

_DTYPES = {spelling: dtype for dtype, spelling in sources.C_TYPES.items()}
_Entry = TypeVar("_Entry")
_MAX_BLOCKS = 1 << 13  # of an elementwise launch; its threads loop over the rest
_SHARED_BYTES_BY_DEFAULT = 48 << 10

TABLE_WORDS = sources.constant("layout", "TABLE_WORDS")
_ONE_TABLE = np.dtype((np.void, 8 * TABLE_WORDS))

DECLARED: list[CudaKernel] = []


class Table(np.ndarray):
    """The `Table` of the CUDA source. CuPy passes a NumPy array of one element by value."""

    @classmethod
    def of(cls, words: Sequence[int]) -> Table:
        """The arrays at any addresses among `words` must be kept until the launch."""
        filled = np.zeros(TABLE_WORDS, INT64)
        filled[: len(words)] = words
        return filled.view(_ONE_TABLE, cls)


_SCALARS = {"Int": (int, np.int64), "double": (float,), "Table": (Table,)}


def tablefuls(entries: Sequence[_Entry], words: int) -> list[Sequence[_Entry]]:
    """`entries`, of that many words each, in runs that fit a `Table`."""
    most = TABLE_WORDS // words
    return [entries[at : at + most] for at in range(0, len(entries), most)]


class CudaKernel:
    """A kernel template of a `.cu` file, and the element types that it may be compiled for."""

    def __init__(self, file: str, name: str, dtypes: Sequence[np.dtype]) -> None:
        self.file, self.name, self.dtypes = file, name, tuple(dtypes)
        self._parameters = sources.parameters(file, name)
        self._fitting: set[tuple[type, ...]] = set()
        DECLARED.append(self)

    def instantiation(self, dtype: np.dtype) -> str:
        return f"{self.name}<{sources.C_TYPES[dtype]}>"

    def __call__(
        self,
        dtype: np.dtype,
        blocks: int,
        *arguments: Any,
        threads: int = THREADS,
        persistent_bytes: int = 0,
    ) -> None:
        """Launch the instantiation for `dtype`, without waiting.

        If `persistent_bytes` is given, each block gets that much shared memory and the launch is
        cooperative.
        """
        if not blocks:
            return
        function, arrays = current.device.functions.get((self, dtype)) or self._load(dtype)
        if tuple(map(type, arguments)) not in self._fitting:
            self._check_kinds(arguments)
        for at, wanted in arrays:
            x = arguments[at]
            if x is not None and not (x._c_contiguous and (x.dtype is wanted or _is(x, wanted))):
                raise self._misuse(at, f"a contiguous array of {wanted}", f"{x.dtype}{x.shape}")
        if not persistent_bytes:
            function((blocks,), (threads,), arguments)
            return
        if persistent_bytes > _SHARED_BYTES_BY_DEFAULT:
            driver = cupy.cuda.driver
            limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function.ptr, limit, current.device.persistent_bytes)
        function((blocks,), (threads,), arguments, persistent_bytes, enable_cooperative_groups=True)

    def over(self, dtype: np.dtype, out: Array, count: int, *arguments: Any) -> Array:
        """Launch a kernel of (out, count, ...) with a thread for each of `count`."""
        self(dtype, blocks_for(count), out, count, *arguments)
        return out

    def fill(self, dtype: np.dtype, shape: tuple[int, ...], *arguments: Any) -> Array:
        """A new array, made by a kernel of (out, count, ...) with a thread for each element."""
        out = empty(shape, dtype)
        count = out.size
        self(dtype, blocks_for(count), out, count, *arguments)
        return out

    def _misuse(self, at: int, wanted: str, given: str) -> TypeError:
        name = self._parameters[at].name
        return TypeError(f"The CUDA kernel {self.name} takes {wanted} as {name}, not {given}.")

    def _check_kinds(self, arguments: Sequence[Any]) -> None:
        if len(arguments) != len(self._parameters):
            raise TypeError(
                f"The CUDA kernel {self.name} takes {len(self._parameters)} arguments, "
                f"not {len(arguments)}."
            )
        for at, (parameter, x) in enumerate(zip(self._parameters, arguments, strict=True)):
            if parameter.is_pointer:
                if not isinstance(x, Array | None):
                    raise self._misuse(at, "a device array", type(x).__name__)
            elif type(x) not in _SCALARS[parameter.type]:
                raise self._misuse(at, parameter.type, type(x).__name__)
        self._fitting.add(tuple(map(type, arguments)))

    def _load(self, dtype: np.dtype) -> tuple[Any, list[tuple[int, np.dtype | None]]]:
        if dtype not in self.dtypes:
            raise TypeError(f"The CUDA kernel {self.name} is not declared for {dtype}.")
        device, name, started = current.device, self.instantiation(dtype), time.perf_counter()
        image, symbol, from_cache = cached_kernel(
            sources.text(self.file), name, device.architecture
        )
        module = cupy.cuda.function.Module()
        module.load(image)
        types = {**_DTYPES, "T": dtype, "Wide<T>": accumulator(dtype), "void": None}
        arrays = [
            (at, types[each.type]) for at, each in enumerate(self._parameters) if each.is_pointer
        ]
        seconds = time.perf_counter() - started
        Compilation(name, "its first use", seconds, from_cache).record(device.compilations)
        # If two threads load it, both keep the first: a module must outlive its launches.
        return device.functions.setdefault((self, dtype), (module.get_function(symbol), arrays))


def _is(x: Array, dtype: np.dtype | None) -> bool:
    return dtype is None or x.dtype == dtype


def blocks_for(count: int) -> int:
    """The grid of an elementwise launch."""
    return min(-(-count // THREADS), _MAX_BLOCKS)


def threads_for(width: int) -> int:
    """A block size for looping over `width` elements: whole warps, up to `THREADS`."""
    return min(-(-width // 32) * 32, THREADS)
