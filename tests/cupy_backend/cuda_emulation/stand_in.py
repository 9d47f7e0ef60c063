"""A stand-in for the part of CuPy that the backend uses, on host memory.

It refuses what CuPy refuses, and more: memory starts out poisoned, arrays have guards on both
sides, a download arrives only at the next synchronisation, and those are counted.
"""

import bisect
import ctypes
import struct
import threading
import types
import weakref

import numpy as np

GUARD, GUARD_BYTE = 128, 0xFB
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3


class Fault(AssertionError):
    """What would be a crash, a hang or silent damage on a GPU."""


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Allocation:
    def __init__(self, machine, size, poison):
        self.gpu, self.size = machine.current.gpu, size
        self.bytes = np.full(size + 2 * GUARD, GUARD_BYTE, np.uint8)
        self.bytes[GUARD : GUARD + size] = poison
        self.start = self.bytes.ctypes.data + GUARD

    def is_intact(self):
        guard = bytes([GUARD_BYTE]) * GUARD
        return self.bytes[:GUARD].tobytes() == self.bytes[-GUARD:].tobytes() == guard


class Pinned(np.ndarray):
    ptr = property(lambda self: self.ctypes.data)


class Current(threading.local):
    gpu, on_default_stream = 0, 0


class Machine:
    """Two small GPUs. `build(source)` gives a library of the kernels in that source."""

    def __init__(self, build):
        self.build, self.current, self.lock = build, Current(), threading.RLock()
        self.driver_version, self.gpu_count, self.count_error = 13000, 2, None
        self.capacity = 1 << 31
        self.synchronisations, self.uploads, self.launches = 0, 0, []
        self._starts, self._allocations = [], weakref.WeakValueDictionary()
        self._pinned, self._downloads, self._being_read = weakref.WeakValueDictionary(), [], []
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

    def require_on_device(self, address, size):
        with self.lock:
            for at in reversed(range(bisect.bisect_right(self._starts, address))):
                if (found := self._allocations.get(self._starts[at])) is not None:
                    if address + size <= found.start + found.size and found.gpu == self.current.gpu:
                        return
                    break
        raise Fault(f"{size} bytes at {address:#x} are not in one array of this GPU")

    def alloc_pinned_memory(self, size):
        memory = Pinned(size, np.uint8)
        memory[...] = 0xFF
        self._pinned[memory.ptr] = memory
        return memory

    def memcpy_async(self, target, source, size, kind, stream):
        if kind != DEVICE_TO_HOST:
            self.require_on_device(target, size)
        if kind != HOST_TO_DEVICE:
            self.require_on_device(source, size)
        with self.lock:
            if kind == DEVICE_TO_HOST:
                self._downloads.append((target, ctypes.string_at(source, size)))
                return
            if kind == HOST_TO_DEVICE:
                if source not in self._pinned:
                    raise Fault("an upload from memory that is not pinned would wait")
                self.uploads += 1
                self._being_read.append(weakref.ref(self._pinned[source]))
            ctypes.memmove(target, source, size)

    def memcpy(self, target, source, size, kind):
        self.synchronise(0)
        self.require_on_device(target, size)
        ctypes.memmove(target, source, size)

    def memset_async(self, target, value, size, stream):
        self.require_on_device(target, size)
        ctypes.memset(target, value, size)

    def synchronise(self, stream):
        with self.lock:
            self.synchronisations += 1
            being_read, self._being_read = self._being_read, []
            for target, content in self._downloads:
                ctypes.memmove(target, content, len(content))
            self._downloads.clear()
        if any(memory() is None for memory in being_read):
            raise Fault("a pinned buffer was freed while it was being uploaded")

    def device_count(self):
        if self.count_error:
            raise CUDARuntimeError(self.count_error)
        return self.gpu_count

    def gemm(self, dtype, flip_a, flip_b, m, n, k, alpha, a, b, beta, c, batch):
        """Column-major, as cuBLAS. `a`, `b` and `c` are (address, leading size, batch stride)."""
        size = np.dtype(dtype).itemsize

        def matrix(address, leading, stride, rows, columns, flip=False):
            rows, columns = (columns, rows) if flip else (rows, columns)
            if min(rows, columns, batch) < 1 or leading < rows:
                raise Fault(f"cuBLAS refuses {rows} x {columns} with the leading size {leading}")
            extent = size * ((batch - 1) * stride + (columns - 1) * leading + rows)
            self.require_on_device(address, extent)
            memory = (ctypes.c_char * extent).from_address(address)
            strides = (size * stride, size, size * leading)
            view = np.ndarray((batch, rows, columns), dtype, memory, strides=strides)
            return view.mT if flip else view

        scale, keep = (np.frombuffer(ctypes.string_at(x, size), dtype)[0] for x in (alpha, beta))
        out = matrix(*c, m, n)
        with np.errstate(all="ignore"):
            product = scale * (matrix(*a, m, k, flip_a) @ matrix(*b, k, n, flip_b))
            out[...] = product + keep * out if keep else product
        self.launches.append("gemm")


class DeviceArray:
    """Like `cupy.ndarray`, it never becomes a NumPy array by itself. It has no arithmetic."""

    __slots__ = ("_allocation", "_view")
    __array_ufunc__ = None

    def __init__(self, shape, dtype):
        dtype = np.dtype(dtype)
        size = int(np.prod(shape, dtype=object)) * dtype.itemsize
        # Floats start as NaN. Integers must not start as -1, which is a harmless id.
        self._allocation = self.machine.allocate(size, 0xFF if dtype.kind == "f" else 0x5A)
        self._view = self._allocation.bytes[GUARD : GUARD + size].view(dtype).reshape(shape)

    def _viewing(self, view):
        other = type(self).__new__(type(self))
        other._allocation, other._view = self._allocation, view
        return other

    shape = property(lambda self: self._view.shape)
    dtype = property(lambda self: self._view.dtype)
    size = property(lambda self: self._view.size)
    ndim = property(lambda self: self._view.ndim)
    nbytes = property(lambda self: self._view.nbytes)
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

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def _read(self, *arguments):
        raise Fault("reading a device array like this waits for the GPU")

    __bool__ = __int__ = __float__ = __index__ = __iter__ = _read


class Function:
    def __init__(self, machine, library, symbol):
        self.machine, self.library, self.name = machine, library, symbol.partition("__")[0]
        self.thunk, self.gpu, self.shared_limit = library[symbol], machine.current.gpu, 48 << 10
        letters = library[f"{symbol}_letters"]
        letters.restype = ctypes.c_char_p
        self.letters, self.ptr = letters().decode(), self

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
        raise Fault(f"{self.name} cannot take {x!r} for a parameter of the kind {letter!r}")

    def __call__(self, grid, block, args, shared_mem=0, enable_cooperative_groups=False):
        machine, (blocks,), (threads,) = self.machine, grid, block
        if machine.current.gpu != self.gpu or not machine.current.on_default_stream:
            raise Fault(f"{self.name} was launched outside its GPU's session")
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0):
            raise Fault(f"{self.name} cannot be launched with {blocks} x {threads}")
        if shared_mem > self.shared_limit or (enable_cooperative_groups and blocks > PROCESSORS):
            raise Fault(f"{self.name} does not fit the GPU")
        slots = [self._slot(*pair) for pair in zip(self.letters, args, strict=True)]
        with machine.lock:
            machine.launches.append(self.name)
            status = self.library.launch(
                *(self.thunk, (ctypes.c_uint64 * len(slots))(*slots), blocks, threads),
                ctypes.c_size_t(shared_mem),
                *(bool(enable_cooperative_groups), len(machine.launches) % 2),
            )
        if status:
            raise Fault(f"{self.name} {'hangs' if status == 1 else 'overruns shared memory'}")
        if not all(x._allocation.is_intact() for x in args if isinstance(x, DeviceArray)):
            raise Fault(f"{self.name} wrote outside an array")


PROCESSORS = 12
_PROPERTIES = {
    "name": b"CPU emulation, not a GPU",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": PROCESSORS,
    "sharedMemPerBlockOptin": 99 << 10,
    "cooperativeLaunch": 1,
}


def symbol_of(instantiation):
    return instantiation.replace("<", "__").replace(" ", "_").removesuffix(">")


def cupy_module(machine):
    """What `import cupy` gives."""
    space = types.SimpleNamespace

    class Module:
        def load(self, image):
            self.library = machine.build(image.decode())

        def get_function(self, symbol):
            return Function(machine, self.library, symbol)

    class DefaultStream:
        def __enter__(self):
            machine.current.on_default_stream += 1

        def __exit__(self, *exception):
            machine.current.on_default_stream -= 1

    def gemm(dtype):
        def run(handle, flip_a, flip_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
            factors = (a, lda, 0), (b, ldb, 0)
            machine.gemm(dtype, flip_a, flip_b, m, n, k, alpha, *factors, beta, (c, ldc, 0), 1)

        return run

    def batched_gemm(dtype):
        return lambda handle, *x: machine.gemm(
            dtype, *x[:6], x[6:9], x[9:12], x[12], x[13:16], x[16]
        )

    cupy = types.ModuleType("cupy")
    cupy.__version__, cupy.ndarray = "14.2.0", machine.ndarray
    cupy.get_default_memory_pool = lambda: space(get_limit=lambda: 0, used_bytes=lambda: 0)
    cupy.cuda = space(
        alloc_pinned_memory=machine.alloc_pinned_memory,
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
            getDeviceProperties=lambda number: _PROPERTIES,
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
            getSupportedArchs=lambda: (90,),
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
            setMathMode=lambda handle, mode: None,
            sgemm=gemm("float32"),
            dgemm=gemm("float64"),
            sgemmStridedBatched=batched_gemm("float32"),
            dgemmStridedBatched=batched_gemm("float64"),
        ),
    )
    return cupy
