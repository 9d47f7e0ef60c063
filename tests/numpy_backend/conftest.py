import ctypes
import math
import mmap
import sys

import numpy as np
import pytest

import lodflow as lf
from lodflow_numpy.tuned import threads

TOLERANCE = {"float32": 3e-5, "float64": 1e-11}


class Data:
    """Seeded inputs of one float type."""

    def __init__(self, dtype):
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def array(self, *shape, scale=1.0):
        return (scale * self.rng.normal(size=shape)).astype(self.dtype)

    def dense(self, *shape, scale=1.0):
        return lf.tensor(self.array(*shape, scale=scale), requires_grad=True)

    def packed(self, lengths, *shape):
        lod = lf.LoD.from_lengths(lengths)
        return lf.tensor(self.array(lod.rows, *shape), lod=lod, requires_grad=True)


@pytest.fixture(params=["float32", "float64"])
def data(request):
    return Data(request.param)


def _evaluate(function, inputs, kernels, compiled=False):
    def with_gradients(*inputs):
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        sources = [x for x in inputs if getattr(x, "requires_grad", False)]
        if not sources:
            return outputs
        return outputs + lf.grad(sum(lf.ops.sin(y).sum() for y in outputs), sources)

    lf.seed(3)
    with lf.use_backend("numpy", kernels=kernels):
        run = lf.compile(with_gradients) if compiled else with_gradients
        return [each.numpy() for each in run(*inputs)]


@pytest.fixture
def agree(monkeypatch):
    """Check values and gradients: near plain's, and the same bits on one thread as on three."""
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)

    def check(function, *inputs, compiled=False, exact=False):
        monkeypatch.setattr(threads.pool, "size", 1)
        expected = _evaluate(function, inputs, ["plain"])
        alone = _evaluate(function, inputs, ["plain", "numba"], compiled)
        monkeypatch.setattr(threads.pool, "size", 3)
        shared = _evaluate(function, inputs, ["plain", "numba"], compiled)
        for number, (want, one, three) in enumerate(zip(expected, alone, shared, strict=True)):
            note = f"result {number}"
            np.testing.assert_array_equal(one, three, err_msg=note, strict=True)
            size = np.abs(want[np.isfinite(want)]).max(initial=1)
            tolerance = 0 if exact else TOLERANCE.get(want.dtype.name, 0) * size
            np.testing.assert_allclose(one, want, 0, tolerance, err_msg=note, strict=True)

    return check


def _fenced(shape, dtype, at_end):
    """An array full of NaN that touches a page which cannot be read or written."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    pages[:] = 255
    for start in (0, page + inner):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, pages, page + inner - size if at_end else page)


@pytest.fixture
def fenced():
    if sys.platform == "win32":
        pytest.skip("needs mprotect")
    return _fenced
