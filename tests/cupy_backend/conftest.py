import sys
from pathlib import Path

import pytest

from lodflow_core.errors import BackendError
from lodflow_core.plugins import discovery as plugins

sys.path.insert(0, str(Path(__file__).parent))

import cuda_emulation
from agreement import Inputs


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only the emulation is slow, so a GPU always gets every case."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("cuda") == "gpu":
            item.own_markers[:] = [x for x in item.own_markers if x.name != "full"]


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.full)])
def floats(request):
    return Inputs(request.param)


@pytest.fixture(scope="session")
def emulate():
    if cuda_emulation.COMPILER is None:
        pytest.skip("the CUDA emulation needs g++")
    return cuda_emulation.Emulation


@pytest.fixture(scope="session")
def _shared_emulation(emulate):
    return emulate()


@pytest.fixture
def emulation(_shared_emulation, monkeypatch):
    """During the test, and only then, the name "cupy" means the emulation."""
    monkeypatch.setattr(plugins, "_installed", _shared_emulation.plugins)
    return _shared_emulation


def _has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


@pytest.fixture(params=["emulated", "gpu"])
def cuda(request):
    """The backend under emulation, and on a GPU if there is one."""
    if request.param == "emulated":
        return request.getfixturevalue("emulation").open()
    try:
        return plugins.open_backend("cupy")
    except BackendError as error:
        if _has_gpu():
            raise
        pytest.skip(f"needs a GPU: {error.cause}")
