import pytest

from lodflow import fluid


@pytest.fixture(autouse=True)
def _fresh_programs():
    """Each test has default programs, generated names and a global scope of its own."""
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
        yield


@pytest.fixture(params=["never", "always"], ids=["planned", "interpreted"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", request.param)
