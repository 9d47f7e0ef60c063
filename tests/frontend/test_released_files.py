"""Saved programs and pickles that the release fddaadf wrote must load, and give what they gave."""

import functools
import importlib.util
import json
import pickle
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid
from lodflow._tensor_files import PROGRAM

FOLDER = Path(__file__).parents[1] / "fixtures" / "fddaadf"
NAMES = json.loads((FOLDER / "names.json").read_text())  # all that the release defined
with tarfile.open(FOLDER / "files.tar.gz") as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}

# What the release defined but could not put in a file.
NEVER_STORED = {
    "op": {
        "check_nan",  # left out when saving
        "region",  # made only by planning
        "fluid_gradient_hook",  # holds a function
        "print_tensor",  # holds an iterator
    },
    # No op holds these. Sites are stored under a tag of their own.
    "record": {
        *("Attribute", "BackendInfo", "Compilation", "Event", "Formula", "Fusion", "Kernel"),
        *("KernelSet", "Maybe", "Options", "RankTable", "Region", "Report", "Run", "SavedModel"),
        *("Signature", "Slot", "Span", "SparseRows", "Step", "Steps", "StoredTensor", "Term"),
        *("Update", "Site", "ResetSite", "OneLevelResetSite"),
    },
    "error": set(),
}


def stems(suffix):
    return [Path(name).stem for name in FILES if name.endswith(suffix)]


@pytest.fixture
def uses(monkeypatch):
    """The module of the user's classes that the pickles name."""
    spec = importlib.util.spec_from_file_location("uses", FOLDER / "uses.py")
    monkeypatch.setitem(sys.modules, "uses", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    fluid.Executor(fluid.CPUPlace())  # defines `check_plain_array`, which only it makes
    folder = tmp_path_factory.mktemp("programs")
    for name in stems(".safetensors"):
        (folder / name).write_bytes(FILES[f"programs/{name}.safetensors"])
    return folder


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert {**found, "values": None} == {**wanted, "values": None}
        tolerance = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}.get(wanted["dtype"])
        if tolerance:
            np.testing.assert_allclose(found["values"], wanted["values"], tolerance, tolerance)
        else:
            assert found["values"] == wanted["values"]
    elif isinstance(wanted, list):
        assert isinstance(found, list), found
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        assert found == wanted


@pytest.mark.parametrize("name", stems(".safetensors"))
@pytest.mark.parametrize(
    ("backend", "kernels"),
    [
        pytest.param("numpy", ["plain"], id="plain"),
        pytest.param("numpy", None, id="numba", marks=pytest.mark.full),
        pytest.param("jax", None, id="jax", marks=pytest.mark.full),
    ],
)
def test_a_saved_program_gives_its_recorded_results(name, backend, kernels, programs, uses):
    with lf.use_backend(backend, kernels=kernels):
        program = lf.io.load_program(programs / name)
        for arguments, wanted in json.loads(FILES[f"programs/{name}.json"]):
            assert_same(uses.outcome(program, arguments), wanted)


@pytest.mark.parametrize("name", stems(".pickle"))
def test_a_pickle_gives_its_recorded_results(name, uses):
    load = functools.partial(pickle.loads, FILES[f"pickles/{name}.pickle"])
    with lf.use_backend("numpy", kernels=["plain"]):
        assert_same(uses.use(name, load), json.loads(FILES[f"pickles/{name}.json"]))


def names_in(item):
    """Each op, record and error class in a program's JSON, as (kind, name)."""
    if isinstance(item, dict):
        yield from [("op", item["op"])] if "op" in item else []
        item = list(item.values())
    elif isinstance(item, list) and item[:1] in (["record"], ["error"]):
        yield item[0], item[1]
    for each in item if isinstance(item, list) else ():
        yield from names_in(each)


def test_the_programs_hold_all_that_the_release_could_store(programs):
    held = {x for path in programs.iterdir() for x in names_in(json.loads(PROGRAM.read(path)[1]))}
    for kind, left_out in NEVER_STORED.items():
        assert {name for each, name in held if each == kind} == set(NAMES[kind]) - left_out


def test_the_pickles_hold_every_layer_and_optimizer_of_the_release():
    pickled = {name.partition("-")[2] for name in stems(".pickle")}
    assert set(NAMES["public"]) <= pickled


@pytest.mark.parametrize("name", ["lodflow_core.ops.crf", "lodflow_core.values"])
def test_only_a_pickle_may_name_a_module_that_has_moved(name, monkeypatch):
    monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    with pytest.raises(ModuleNotFoundError):
        exec(f"import {name}")
