"""Choosing a GPU, what is said when there is none, and the launcher's checks."""

import subprocess
import sys

import numpy as np
import pytest
from cuda_emulation.stand_in import Capsule

import lodflow as lf
from lodflow import ops
from lodflow.errors import BackendError
from lodflow_core.plugins import discovery as plugins


@pytest.mark.parametrize(
    ("facts", "spec", "message"),
    [
        ({"driver_version": 0}, "cupy", "there is no NVIDIA driver"),
        (
            {"driver_version": 12040, "count_error": "cudaErrorInsufficientDriver: ..."},
            "cupy",
            r"supports CUDA 12.4, which is too old.*\n.*cuda12",
        ),
        ({"count_error": "cudaErrorNoDevice: ..."}, "cupy", "the driver finds no GPU"),
        ({}, "cupy:2", r"no GPU '2'; the driver finds 2 GPUs.*\n.*'cupy:0' to 'cupy:1'"),
        ({"gpu_count": 1}, "cupy:gpu", "no GPU 'gpu'; the driver finds one GPU"),
    ],
)
def test_what_is_missing_is_named(emulate, facts, spec, message):
    emulation = emulate()
    vars(emulation.machine).update(facts)
    with pytest.raises(BackendError, match=message):
        emulation.open(spec)


def test_without_cupy_the_extra_is_named():
    script = "import sys, lodflow; sys.modules['cupy'] = None; lodflow.set_backend('cupy')"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "CuPy is not installed" in errors and ".[cuda13]" in errors


def test_an_unknown_precision_is_refused(emulate, monkeypatch):
    monkeypatch.setenv("LODFLOW_CUDA_PRECISION", "fast")
    with pytest.raises(BackendError, match="LODFLOW_CUDA_PRECISION is 'fast'"):
        emulate().open()


def test_tensors_move_between_gpus(emulation):
    assert emulation.open("cupy").device is emulation.open("cupy:0").device
    x = lf.tensor([[1.0, 2.0], [3.0]])
    for spec in ("cupy:1", "cupy", "numpy", "cupy:1"):
        with lf.use_backend(spec):
            x = x + ops.sequence_expand(ops.sequence_pool(x, "max"), x)
    assert x.device.description.endswith("(cupy:1)")
    assert x.tolist() == [[31, 32], [48]]
    assert emulation.machine.current.gpu == 0


def test_out_of_memory_is_plain_and_changes_nothing(cuda):
    total = lf.Variable(1.0)

    @lf.compile
    def run(x):
        total.assign(total + (x[:, None] * x).sum())

    with lf.use_backend(cuda):
        with pytest.raises(BackendError, match=r"out of memory: float32\[.*\] needs 4096.0 GiB"):
            run(np.ones(2**20, "float32"))
        run(np.ones(2, "float32"))
    assert total.item() == 5


def test_the_launcher_checks_count_type_and_contiguity(emulation):
    device, kernel = emulation.open().device, emulation.package.kernels.layout._WIDEN
    dtype, square = np.dtype("float32"), np.ones((2, 2), "float32")
    x, out = device.from_host(square), device.from_host(square)
    with device.session():
        for arguments, message in [
            ((x, 0), "takes 6 arguments, not 5"),
            ((square, 0, 2), "a device array as x, not ndarray"),
            ((x, 0.0, 2), "Int as start, not float"),
            ((x, True, 2), "Int as start, not bool"),
            ((device.from_host(np.ones(4)), 0, 2), "array of float32 as x, not float64"),
            ((x[:, :1], 0, 2), "a contiguous array"),
        ]:
            with pytest.raises(TypeError, match=message):
                kernel(dtype, 1, out, 4, 2, *arguments)
        with pytest.raises(TypeError, match="not declared for complex64"):
            kernel(np.dtype("complex64"), 1, out, 4, 2, x, 0, 2)


def test_the_stand_in_refuses_what_cupy_refuses(emulation):
    x = emulation.open().device.from_host(np.ones(3))
    for misuse in (np.asarray, lambda x: x + np.ones(3), lambda x: np.ones(3) * x, np.exp):
        with pytest.raises(TypeError):
            misuse(x)


def test_the_stand_in_invents_no_name(emulation):
    real = pytest.importorskip("cupy")
    for module in ("runtime", "driver", "nvrtc", "memory", "function", "Stream"):
        for name in vars(getattr(emulation.cupy.cuda, module)):
            assert hasattr(getattr(real.cuda, module), name), name
    for name in ("_c_contiguous", "base", "device", "get", "copy", "__dlpack__"):
        assert hasattr(real.ndarray, name), name
    assert hasattr(real.cuda.Event, "record") and hasattr(real.cuda.Event, "done")


def test_users_cannot_select_the_emulation(emulate):
    emulation = emulate()
    assert "emulation" in emulation.open().device.description
    assert sys.modules.get("cupy") is not emulation.cupy
    assert not any("emulation" in status.device for status in plugins.installed().statuses())


def test_pinned_buffers_are_released_though_nothing_is_read(emulate):
    emulation, total = emulate(only_counts=True), lf.Variable(np.zeros(3, "float32"))
    step, machine = lf.compile(lambda x: total.assign(total + x)), emulation.machine
    with lf.use_backend(emulation.open()) as backend:
        for _ in range(1000):
            step(np.ones(3, "float32"))
        assert machine.synchronisations == 0
        assert 0 < len(machine.pinned) < 200
        backend.device.synchronize()  # it raises if one went while it was being read
    assert not machine.pinned


@pytest.mark.parametrize("kind", [lf.tensor, lf.Variable])
def test_dlpack_exports_on_the_tensors_own_device_and_stream(emulation, kind):
    with lf.use_backend("cupy:1"):
        x = kind(lf.tensor([1.0, 2.0]) * 2)
        if kind is lf.Variable:
            x.assign(x + 0)
        else:
            x = x + 0
    assert x.__dlpack_device__() == (2, 1)
    exported = x.__dlpack__(stream=77).array
    assert (exported.device.id, emulation.machine.exports[-1]) == (1, 77)
    assert (exported is x.storage) == (kind is lf.tensor)
    assert emulation.machine.current.gpu == 0


def test_dlpack_imports_share_what_they_can(emulation):
    source = emulation.open("cupy:1").device.from_host(np.arange(6.0).reshape(2, 3))

    class Producer:
        def __init__(self, array):
            self.__dlpack_device__ = array.__dlpack_device__
            self.__dlpack__ = lambda stream: Capsule(array)

    for spec, array in [("cupy:1", source), ("cupy:1", source[:, :2]), ("cupy:0", source)]:
        with lf.use_backend(spec):
            x = lf.from_dlpack(Producer(array))
            assert (x + 1).tolist() == (array.get() + 1).tolist()
        assert (x.storage is source) == (spec == "cupy:1" and array is source)
        assert x.storage.device.id == int(spec[-1])


def test_dlpack_goes_there_and_back(cuda):
    with lf.use_backend(cuda):
        x = lf.tensor([1.0, 2.0]) * 2
        assert lf.from_dlpack(x).storage.data.ptr == x.storage.data.ptr
        assert lf.from_dlpack(x).tolist() == [2, 4]
