import json

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops


@pytest.fixture(autouse=True)
def on_numpy():
    with lf.use_backend("numpy"):
        yield


def calls_of(found, op):
    return [(line.partition(": ")[2], calls) for name, line, calls, _ in found.rows() if name == op]


@pytest.mark.parametrize("wrap", [lf.compile, lambda step: step], ids=["compiled", "eager"])
def test_ops_are_counted_at_the_users_lines(wrap, capsys, tmp_path):
    layer, x = nn.Linear(3, 2), lf.tensor(np.ones((4, 3), np.float32))
    optimizer = lf.optim.SGD(layer.parameters(), 0.1)

    @wrap
    def step(x):
        y = layer(x)
        optimizer.minimize(ops.cos(y).sum())

    step(x)
    with lf.profile(tmp_path / "trace.json", top=3) as found:
        step(x), step(x)
    step(x)
    assert calls_of(found, "linear") == [("y = layer(x)", 2)]
    assert calls_of(found, "sgd") == [("optimizer.minimize(ops.cos(y).sum())", 4)]
    printed = capsys.readouterr().out
    assert printed == f"{found}\n" and len(printed.splitlines()) == 6 and " more)" in printed
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(calls for _, _, calls, _ in found.rows())
    assert all(x["args"]["line"].endswith("y = layer(x)") for x in events if x["name"] == "linear")


def test_a_loop_is_not_charged_for_its_body(tmp_path):
    x = lf.tensor(np.ones((5, 2), np.float32), lengths=[5])
    run = lf.compile(lambda x: ops.scan(lambda s, row: (ops.cos(s), s), x, x.values[:1])[1])
    with lf.profile(tmp_path / "trace", quiet=True) as found:
        run(x)
    seconds = {op: seconds for op, _, _, seconds in found.rows()}
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    (whole,) = [event["dur"] / 1e6 for event in events if event["name"] == "scan"]
    assert calls_of(found, "cos")[0][1] == 5 and 0 < seconds["scan"] <= whole - seconds["cos"]


def test_an_error_keeps_its_line_and_ends_the_profile(capsys):
    look_up = lf.compile(lambda ids: ops.gather(lf.tensor([1.0, 2.0]), ids))
    with pytest.raises(errors.LodflowError, match="look_up = "), lf.profile(quiet=True) as found:
        look_up(np.array([5]))
    before = found.rows()
    look_up(np.array([1]))
    assert found.rows() == before and not capsys.readouterr().out


@pytest.mark.parametrize("options", [{"top": 0}, {"trace": 3}, {"quiet": "no"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(errors.LodflowError, match=next(iter(options))):
        lf.profile(**options)
