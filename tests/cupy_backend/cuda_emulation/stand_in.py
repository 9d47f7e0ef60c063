"""A stand-in for the part of CuPy that the backend uses, on host memory.

It refuses what CuPy refuses, and more: memory starts out poisoned, arrays have guards on both
sides, a download arrives only at the next synchronisation, and those are counted.
"""

import bisect
import ctypes
import functools
import struct
import threading
import types
import weakref

import ml_dtypes
import numpy as np

GUARD, GUARD_BYTE = 128, 0xFB
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
LAG = 200
_TYPES = dict(
    zip((0, 1, 2, 14), map(np.dtype, ("f4", "f8", "f2", ml_dtypes.bfloat16)), strict=True)
)


class Fault(AssertionError):
    """What would be a crash, a hang or silent damage on a GPU."""


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Allocation:
    def __init__(self, machine, size, poison):
        self.gpu, self.size = machine.current.gpu, size
        self.bytes = np.empty(size + 2 * GUARD, np.uint8)
        self.start = self.bytes.ctypes.data + GUARD
        if not machine.only_counts:
            self.bytes[...] = poison
            self.bytes[:GUARD] = self.bytes[-GUARD:] = GUARD_BYTE

    def is_intact(self):
        guard = bytes([GUARD_BYTE]) * GUARD
        return self.bytes[:GUARD].tobytes() == self.bytes[-GUARD:].tobytes() == guard


class Pinned(np.ndarray):
    ptr = property(lambda self: self.ctypes.data)


class Current(threading.local):
    gpu, on_default_stream = 0, 0


class Machine:
    """Two GPUs, small by default. `build(source)` gives a library of the kernels in that source.

    `calls` names every launch, product, copy and fill. With `only_counts`, none of them is run, and
    all that is read back is zeros.
    """

    def __init__(self, build, processors=12, shared_bytes=99 << 10, major=9, only_counts=False):
        self.build, self.current, self.lock = build, Current(), threading.RLock()
        self.processors, self.shared_bytes, self.major = processors, shared_bytes, major
        self.driver_version, self.gpu_count, self.count_error = 13000, 2, None
        self.capacity, self.only_counts, self.math_mode = 1 << 31, only_counts, 0
        self.synchronisations, self.calls, self.exports, self.descending = 0, [], [], False
        self._starts, self._allocations = [], weakref.WeakValueDictionary()
        self.pinned, self._downloads, self._being_read = weakref.WeakValueDictionary(), [], []
        self.ndarray = type("ndarray", (DeviceArray,), {"machine": self, "__slots__": ()})

    def allocate(self, size, poison):
        if size > self.capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size} bytes")
        allocation = Allocation(self, size, poison)
        with self.lock:
            if len(self._starts) > 2 * len(self._allocations) + 1000:
                self._starts = sorted(self._allocations.keys())
            bisect.insort(self._starts, allocation.start)
            self._allocations[allocation.start] = allocation
        return allocation

    def properties(self, number):
        return {
            "name": b"CPU emulation, not a GPU",
            "major": self.major,
            "minor": 0,
            "multiProcessorCount": self.processors,
            "sharedMemPerBlockOptin": self.shared_bytes,
            "cooperativeLaunch": 1,
        }

    def holder(self, address):
        """The allocation that `address` lies in, or None."""
        with self.lock:
            for at in reversed(range(bisect.bisect_right(self._starts, address))):
                if (found := self._allocations.get(self._starts[at])) is not None:
                    return found if address <= found.start + found.size else None
        return None

    def require_on_device(self, address, size):
        found = self.holder(address)
        if not found or address + size > found.start + found.size or found.gpu != self.current.gpu:
            raise Fault(f"{size} bytes at {address:#x} are not in one array of this GPU")

    def require_session(self, gpu, what):
        if self.current.gpu != gpu or not self.current.on_default_stream:
            raise Fault(f"{what} outside its GPU's session")

    def alloc_pinned_memory(self, size):
        memory = Pinned(size, np.uint8)
        memory[...] = 0xFF
        self.pinned[memory.ptr] = memory
        return memory

    def memcpy_async(self, target, source, size, kind, stream):
        if kind != DEVICE_TO_HOST:
            self.require_on_device(target, size)
        if kind != HOST_TO_DEVICE:
            self.require_on_device(source, size)
        with self.lock:
            self.calls.append(("upload", "download", "copy")[kind - 1])
            if kind == DEVICE_TO_HOST:
                content = bytes(size) if self.only_counts else ctypes.string_at(source, size)
                self._downloads.append((target, content))
                return
            if kind == HOST_TO_DEVICE:
                if source not in self.pinned:
                    raise Fault("an upload from memory that is not pinned would wait")
                buffer = weakref.ref(self.pinned[source])
                self._being_read.append((len(self.calls), self.current.gpu, buffer))
            if not self.only_counts:
                ctypes.memmove(target, source, size)

    def memcpy(self, target, source, size, kind):
        self.synchronise(0)
        self.require_on_device(target, size)
        ctypes.memmove(target, source, size)

    def memset_async(self, target, value, size, stream):
        self.require_on_device(target, size)
        self.calls.append("fill")
        if not self.only_counts:
            ctypes.memset(target, value, size)

    def finish_uploads(self, gpu, count):
        """The uploads among the first `count` calls are done, so their buffers may now be freed."""
        with self.lock:
            done = [x for x in self._being_read if x[0] <= count and x[1] == gpu]
            self._being_read = [x for x in self._being_read if x[0] > count or x[1] != gpu]
        if any(buffer() is None for _, _, buffer in done):
            raise Fault("a pinned buffer was freed while it was being uploaded")

    def synchronise(self, stream):
        with self.lock:
            self.synchronisations += 1
            for target, content in self._downloads:
                ctypes.memmove(target, content, len(content))
            self._downloads.clear()
            self.finish_uploads(self.current.gpu, len(self.calls))

    def device_count(self):
        if self.count_error:
            raise CUDARuntimeError(self.count_error)
        return self.gpu_count

    def gemm(self, flip_a, flip_b, m, n, k, alpha, a, b, beta, c, batch, compute):
        """Column-major, as cuBLAS. `a`, `b` and `c` are (address, type, leading size, stride)."""
        wide = np.dtype({68: "float32", 70: "float64", 77: "float32"}[compute])
        if compute == 77 and (a[1] or self.major < 8):
            raise Fault("TF32 is for float32, from Ampere on")
        if a[1] != b[1] or _TYPES[c[1]] not in (wide, _TYPES[a[1]]):
            raise Fault("cuBLAS does not support these types")
        if _TYPES[a[1]] == ml_dtypes.bfloat16 and self.major < 8:
            raise Fault("cuBLAS has no bfloat16 on this GPU")
        if _TYPES[c[1]] != wide and not self.math_mode & 16:
            raise Fault("cuBLAS may add partial sums in the narrow type of the result")

        def matrix(address, kind, leading, stride, rows, columns, flip=False):
            rows, columns = (columns, rows) if flip else (rows, columns)
            if min(rows, columns, batch) < 1 or leading < rows or stride < 0:
                raise Fault(f"cuBLAS refuses {rows} x {columns} with the leading size {leading}")
            size = _TYPES[kind].itemsize
            extent = size * ((batch - 1) * stride + (columns - 1) * leading + rows)
            self.require_on_device(address, extent)
            memory = (ctypes.c_char * extent).from_address(address)
            strides = (size * stride, size, size * leading)
            view = np.ndarray((batch, rows, columns), _TYPES[kind], memory, strides=strides)
            return view.mT if flip else view

        out, factors = matrix(*c, m, n), (matrix(*a, m, k, flip_a), matrix(*b, k, n, flip_b))
        self.calls.append("tf32_gemm" if compute == 77 else "narrow_gemm" if a[1] > 1 else "gemm")
        if self.only_counts:
            return
        scale, keep = (
            np.frombuffer(ctypes.string_at(x, wide.itemsize), wide)[0] for x in (alpha, beta)
        )
        with np.errstate(all="ignore"):
            product = scale * np.matmul(*(x.astype(wide, copy=False) for x in factors))
            out[...] = product + keep * out if keep else product


class Event:
    """It is done once the host is `LAG` calls ahead of it."""

    def __init__(self, machine, disable_timing):
        self.machine, self.gpu = machine, machine.current.gpu

    def record(self):
        self.machine.require_session(self.gpu, "an event was recorded")
        self.count = len(self.machine.calls)

    @property
    def done(self):
        if is_done := len(self.machine.calls) >= self.count + LAG:
            self.machine.finish_uploads(self.gpu, self.count)
        return is_done


class Capsule:
    """What `__dlpack__` gives to a consumer on the GPU."""

    def __init__(self, array):
        self.array = array


class DeviceArray:
    """Like `cupy.ndarray`, it never becomes a NumPy array by itself. It has no arithmetic."""

    __slots__ = ("_allocation", "_view", "base")
    __array_ufunc__ = None

    def __init__(self, shape, dtype):
        dtype = np.dtype(dtype)
        size = int(np.prod(shape, dtype=object)) * dtype.itemsize
        # Floats start as NaN. Integers must not start as -1, which is a harmless id.
        self._allocation = self.machine.allocate(size, 0xFF if dtype.kind in "fV" else 0x5A)
        self._view = self._allocation.bytes[GUARD : GUARD + size].view(dtype).reshape(shape)
        self.base = None

    def _viewing(self, view):
        other = type(self).__new__(type(self))
        other._allocation, other._view = self._allocation, view
        other.base = self if self.base is None else self.base
        return other

    shape = property(lambda self: self._view.shape)
    dtype = property(lambda self: self._view.dtype)
    size = property(lambda self: self._view.size)
    ndim = property(lambda self: self._view.ndim)
    nbytes = property(lambda self: self._view.nbytes)
    strides = property(lambda self: self._view.strides)
    device = property(lambda self: types.SimpleNamespace(id=self._allocation.gpu))
    _c_contiguous = property(lambda self: self._view.flags.c_contiguous)
    data = property(lambda self: types.SimpleNamespace(ptr=self._view.ctypes.data))

    def __len__(self):
        return len(self._view)

    def reshape(self, *shape):
        assert self._c_contiguous
        return self._viewing(self._view.reshape(*shape))

    def __getitem__(self, key):
        keys = key if isinstance(key, tuple) else (key,)
        assert all(isinstance(each, int | slice) for each in keys)
        return self._viewing(self._view[(*keys, ...)])

    def get(self):
        return self._view.copy()

    def copy(self):
        """As in CuPy, the copy is on the current GPU, and is made on the current stream."""
        self.machine.require_session(self._allocation.gpu, "an array was copied")
        other = type(self)(self.shape, self.dtype)
        other._view[...] = self._view
        return other

    def __dlpack_device__(self):
        return 2, self._allocation.gpu

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """As in CuPy, the consumer is made to wait for the current stream, and for no other."""
        self.machine.require_session(self._allocation.gpu, "an array was exported")
        if dl_device == (1, 0):
            return self.get().__dlpack__(max_version=max_version)
        self.machine.exports.append(stream)
        return Capsule(self)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def _read(self, *arguments):
        raise Fault("reading a device array like this waits for the GPU")

    __bool__ = __int__ = __float__ = __index__ = __iter__ = _read


class Function:
    def __init__(self, machine, library, symbol):
        self.machine, self.library, self.name = machine, library, symbol.partition("__")[0]
        self.gpu, self.shared_limit, self.ptr = machine.current.gpu, 48 << 10, self
        if library is not None:
            self.thunk, letters = library[symbol], library[f"{symbol}_letters"]
            letters.restype = ctypes.c_char_p
            self.letters = letters().decode()

    def _slot(self, letter, x):
        """As CuPy packs it, but only if that is what the C++ parameter is."""
        if letter in "pc" and x is None:
            return 0
        if letter in "pc" and isinstance(x, DeviceArray):
            if x._c_contiguous and x._allocation.gpu == self.gpu:
                return x.data.ptr if x.size else 0  # CuPy gives an empty array no memory
        elif letter == "i" and type(x) in (int, np.int64):
            return int(x) % 2**64
        elif letter == "d" and type(x) is float:
            return struct.unpack("Q", struct.pack("d", x))[0]
        elif letter == "t" and isinstance(x, np.ndarray) and x.size == 1 and x.nbytes <= 3584:
            return x.__array_interface__["data"][0]
        raise Fault(f"{self.name} cannot take {x!r} for a parameter of the kind {letter!r}")

    def __call__(self, grid, block, args, shared_mem=0, enable_cooperative_groups=False):
        machine, (blocks,), (threads,) = self.machine, grid, block
        machine.require_session(self.gpu, f"{self.name} was launched")
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0):
            raise Fault(f"{self.name} cannot be launched with {blocks} x {threads}")
        is_crowded = enable_cooperative_groups and blocks > machine.processors
        if is_crowded or shared_mem > min(self.shared_limit, machine.shared_bytes):
            raise Fault(f"{self.name} does not fit the GPU")
        if machine.only_counts:
            return machine.calls.append(self.name)
        used = [x._allocation for x in args if isinstance(x, DeviceArray)]
        for table in (x for x in args if isinstance(x, np.ndarray)):
            words = np.frombuffer(table.tobytes(), np.int64)
            used += filter(None, map(machine.holder, words[words > 1 << 20].tolist()))
        slots = [self._slot(*pair) for pair in zip(self.letters, args, strict=True)]
        with machine.lock:
            machine.calls.append(self.name)
            machine.descending = not machine.descending
            status = self.library.launch(
                *(self.thunk, (ctypes.c_uint64 * len(slots))(*slots), blocks, threads),
                ctypes.c_size_t(shared_mem),
                *(bool(enable_cooperative_groups), machine.descending),
            )
        if status:
            raise Fault(f"{self.name} {'hangs' if status == 1 else 'overruns shared memory'}")
        if not all(x.is_intact() for x in used):
            raise Fault(f"{self.name} wrote outside an array")


def symbol_of(instantiation):
    return instantiation.replace("<", "__").replace(" ", "_").removesuffix(">")


def cupy_module(machine):
    """What `import cupy` gives."""
    space = types.SimpleNamespace

    class Module:
        def load(self, image):
            self.library = None if machine.only_counts else machine.build(image.decode())

        def get_function(self, symbol):
            return Function(machine, self.library, symbol)

    class DefaultStream:
        def __enter__(self):
            machine.current.on_default_stream += 1

        def __exit__(self, *exception):
            machine.current.on_default_stream -= 1

    def gemm(handle, *x):
        *head, beta, c, kind, leading, compute, _ = x
        factors = (*head[6:9], 0), (*head[9:12], 0)
        machine.gemm(*head[:6], *factors, beta, (c, kind, leading, 0), 1, compute)

    def batched_gemm(handle, *x):
        *head, batch, compute, _ = x
        machine.gemm(*head[:6], head[6:10], head[10:14], head[14], head[15:], batch, compute)

    cupy = types.ModuleType("cupy")
    cupy.__version__, cupy.ndarray = "14.2.0", machine.ndarray
    cupy.from_dlpack = lambda source: source.__dlpack__(stream=1).array
    cupy.get_default_memory_pool = lambda: space(get_limit=lambda: 0, used_bytes=lambda: 0)
    cupy.cuda = space(
        alloc_pinned_memory=machine.alloc_pinned_memory,
        Event=functools.partial(Event, machine),
        Stream=space(null=DefaultStream()),
        memory=space(OutOfMemoryError=OutOfMemoryError),
        function=space(Module=Module),
        driver=space(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
            funcSetAttribute=lambda function, _, limit: setattr(function, "shared_limit", limit),
        ),
        runtime=space(
            CUDARuntimeError=CUDARuntimeError,
            memcpyHostToDevice=HOST_TO_DEVICE,
            memcpyDeviceToHost=DEVICE_TO_HOST,
            memcpyDeviceToDevice=DEVICE_TO_DEVICE,
            driverGetVersion=lambda: machine.driver_version,
            getDeviceCount=machine.device_count,
            getDeviceProperties=machine.properties,
            getDevice=lambda: machine.current.gpu,
            setDevice=lambda number: setattr(machine.current, "gpu", number),
            memGetInfo=lambda: (machine.capacity, machine.capacity),
            memcpy=machine.memcpy,
            memcpyAsync=machine.memcpy_async,
            memsetAsync=machine.memset_async,
            streamSynchronize=machine.synchronise,
        ),
        # The "image" is the source itself, which the host's compiler gets when it is loaded.
        nvrtc=space(
            NVRTCError=RuntimeError,
            getVersion=lambda: (0, 0),
            getSupportedArchs=lambda: (70, 90),
            createProgram=lambda source, *rest: source,
            addNameExpression=lambda program, name: None,
            compileProgram=lambda program, options: None,
            getCUBIN=str.encode,
            getLoweredName=lambda program, name: symbol_of(name),
            getProgramLog=lambda program: "",
            destroyProgram=lambda program: None,
        ),
        cublas=space(
            CUBLASError=RuntimeError,
            create=lambda: 1,
            destroy=lambda handle: None,
            setMathMode=lambda handle, mode: setattr(machine, "math_mode", mode),
            gemmEx=gemm,
            gemmStridedBatchedEx=batched_gemm,
        ),
    )
    return cupy
