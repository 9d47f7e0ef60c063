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


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("file", FILES)
def test_every_instantiation_compiles(file, architecture):
    names = [kernel.instantiation(dtype) for kernel in declared(file) for dtype in kernel.dtypes]
    image, symbols, log = compiler.compile_kernels(
        sources.text(file), names, architecture, "--ptxas-options=-v"
    )
    assert image.startswith(b"\x7fELF")
    assert "warning" not in log
    spills = dict(re.findall(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores", log))
    for name, symbol in zip(names, symbols, strict=True):
        assert int(spills[symbol]) <= (512 if "double" in name else 64), name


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
