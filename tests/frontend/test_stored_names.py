"""The names that saved programs hold. Add to the manifest freely, but change nothing in it."""

import inspect
import json
from pathlib import Path

import pytest

import lodflow as lf
from lodflow import fluid
from lodflow._tensor_files import PROGRAM
from lodflow_core.errors import STORED_ERRORS
from lodflow_core.ir.registry import OPS, RECORDS, compound
from lodflow_core.tensor import Tensor
from lodflow_fluid import op_table

FIXTURES = Path(__file__).parents[1] / "fixtures"


def required_attributes(definition):
    parameters = inspect.signature(definition.rule).parameters.values()
    names = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    return sorted(set(names) - set(definition.defaults))


def stored_names():
    op_table.known_types(), fluid.Executor
    own = {name: op for name, op in sorted(OPS.items()) if "." not in name}
    return {
        "ops": {
            name: " ".join([op.kind.value, *required_attributes(op)]) for name, op in own.items()
        },
        "records": {name: " ".join(each.fields) for name, each in sorted(RECORDS.items())},
        "errors": sorted(STORED_ERRORS),
    }


def test_the_stored_names_are_those_of_the_manifest():
    assert stored_names() == json.loads((FIXTURES / "stored_names.json").read_text())


def test_the_manifest_keeps_every_op_and_error_of_the_release():
    released, now = json.loads((FIXTURES / "fddaadf/names.json").read_text()), stored_names()
    assert set(released["op"]) <= set(now["ops"]) and set(released["error"]) <= set(now["errors"])


@pytest.fixture
def define():
    def define(decomposition, **options):
        OPS.pop("tests.scale", None)
        op = compound("tests.scale", **options)(lambda x, **_: Tensor.spec(x.dtype, x.shape))
        op.decomposition(decomposition)
        return op

    yield define
    OPS.pop("tests.scale", None)


def test_an_op_may_gain_an_attribute_with_a_default(define, tmp_path):
    before = define(lambda x: x * 2)
    lf.io.save_program(tmp_path / "old", lambda x: before(x), [1.0])
    after = define(lambda x, *, by: x * by, defaults={"by": 2})
    lf.io.save_program(tmp_path / "same", lambda x: after(x), [1.0])
    lf.io.save_program(tmp_path / "new", lambda x: after(x, by=3), [1.0])
    results = [lf.io.load_program(tmp_path / name)([1.0]).item() for name in ("old", "same", "new")]
    assert results == [2, 2, 3] and '"by"' not in PROGRAM.read(tmp_path / "same")[1]
