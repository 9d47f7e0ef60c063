"""NVRTC compiles every instantiation of every kernel. It needs no driver."""

import importlib
import re
from pathlib import Path

import pytest

cupy = pytest.importorskip("cupy")
try:
    cupy.cuda.nvrtc.getVersion()
except RuntimeError:
    pytest.skip("NVRTC is not installed", allow_module_level=True)

from lodflow_core.errors import BackendError  # noqa: E402
from lodflow_cupy import compiler, launcher, sources  # noqa: E402

importlib.import_module("lodflow_cupy.kernels.sets")
FILES = sorted(path.stem for path in Path(sources.__file__).with_name("cuda").glob("*.cu"))


def declared(file):
    return [kernel for kernel in launcher.DECLARED if kernel.file == file]


def check_compiles(file, names, architecture):
    image, symbols, log = compiler.compile_kernels(
        sources.text(file), names, architecture, "--ptxas-options=-v"
    )
    assert image.startswith(b"\x7fELF")
    assert "warning" not in log
    pattern = r"properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores"
    found = {symbol: tuple(map(int, sizes)) for symbol, *sizes in re.findall(pattern, log)}
    for name, symbol in zip(names, symbols, strict=True):
        stack, spills = found[symbol]
        assert spills <= (512 if "double" in name else 96), name
        assert stack <= 512, f"{name} copies its Table for each thread"


@pytest.mark.parametrize("file", FILES)
def test_every_kernel_compiles(file):
    dtype = launcher.FLOATS[0]
    names = [x.instantiation(dtype if dtype in x.dtypes else x.dtypes[0]) for x in declared(file)]
    narrow = ["add_bias<Half>", "add_bias<BrainHalf>"] * (file == "elementwise")
    check_compiles(file, names + narrow, 90)


@pytest.mark.full
@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("file", FILES)
def test_every_instantiation_compiles(file, architecture):
    names = [kernel.instantiation(dtype) for kernel in declared(file) for dtype in kernel.dtypes]
    check_compiles(file, names, architecture)


@pytest.mark.parametrize("file", FILES)
def test_every_kernel_is_declared(file):
    assert sources.text(file).count("__global__") == len(declared(file))


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    image, _, _ = compiler.compile_kernels(sources.text("layout"), ["widen<float>"], 990)
    assert b".entry" in image


def test_a_gpu_that_is_too_old_and_a_broken_kernel_say_so():
    with pytest.raises(BackendError, match="sm_20"):
        compiler.compile_kernels(sources.text("layout"), ["widen<float>"], 20)
    broken = sources.text("layout").replace("T();", "nothing;")
    with pytest.raises(BackendError, match=r"layout\.cu\(\d+\).*nothing"):
        compiler.compile_kernels(broken, ["widen<float>"], 90)


def test_the_cache_is_used_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("LODFLOW_CACHE_DIR", str(tmp_path))
    request = sources.text("layout"), "widen<float>", 90
    image, symbol, from_cache = compiler.cached_kernel(*request)
    assert not from_cache
    assert compiler.cached_kernel(*request) == (image, symbol, True)
    (stored,) = (tmp_path / "cuda").iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert compiler.cached_kernel(*request) == (image, symbol, False)
