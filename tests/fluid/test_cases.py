"""lodflow.fluid against results recorded from the real Fluid."""

import functools
import importlib.util
import runpy
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import lodflow as lf
from lodflow import fluid

harness = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("harness.py"))))
recorded = functools.cache(harness.recorded)
CASES = {
    f"{family}/{name}": case
    for family in harness.families()
    for name, case in harness.cases(family).items()
}


def sampled(one_in):
    """Every case, of which a fixed sample runs by default."""
    marks = {name: pytest.mark.full if zlib.crc32(name.encode()) % one_in else () for name in CASES}
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


def check(name):
    family, case = name.split("/")
    harness.compare(harness.evaluate(fluid, name, CASES[name]), recorded(family)[case])


@pytest.fixture
def traced(monkeypatch, name):
    """A program that cannot be traced would still pass, op by op; a case says if it means to."""
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", "" if name.endswith("_op_by_op") else "never")


@pytest.mark.parametrize("name", CASES)
def test_case(name, traced):
    check(name)


@pytest.mark.parametrize("name", sampled(8))
def test_interpreted(name, monkeypatch):
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", "always")
    check(name)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
@pytest.mark.parametrize("name", sampled(120))
def test_on_jax(name, traced):
    with lf.use_backend("jax"):
        check(name)
