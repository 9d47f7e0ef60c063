"""The suite reaches every op, and catches kernels that are wrong on purpose."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from lodflow import ops
from lodflow_conformance import scenario_checks, suite
from lodflow_conformance.expectations import Mismatch, reaches_caller
from lodflow_conformance.records import Case
from lodflow_core.ir.registry import OPS, Kind
from lodflow_core.plugins import discovery as plugins
from lodflow_core.plugins.kernels import Kernel
from lodflow_core.tensor import Tensor


def plain_with(**kernels):
    plain = plugins.open_backend("numpy", ["plain"])
    table = {**plain.table, **{name: [kernel] for name, kernel in kernels.items()}}
    return suite.Configuration("test", dataclasses.replace(plain, table=table))


def plain_kernel(name):
    return plugins.open_backend("numpy", ["plain"]).table[name][0].run


def test_every_public_op_has_a_case():
    named = {each.name.partition("/")[0] for each in suite.records() if isinstance(each, Case)}
    assert set(ops.__all__) - named == set()


def test_names_are_unique():
    counts = Counter(check.name for check in suite.checks())
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_sample_alone_reaches_every_primitive_and_compound(monkeypatch):
    configuration, reached = plain_with(), set()
    find = configuration.backend.find

    def recording_find(definition, inputs, attrs):
        reached.add(definition.name)
        return find(definition, inputs, attrs)

    def recording(definition, rule):
        return lambda *inputs, **attrs: reached.add(definition.name) or rule(*inputs, **attrs)

    monkeypatch.setattr(configuration.backend, "find", recording_find)
    for op in OPS.values():
        if op.forward_op is not None:  # a fused gradient, which is not looked up without a kernel
            monkeypatch.setattr(op, "rule", recording(op, op.rule))
    for check in suite.checks():
        if check.in_sample:
            configuration.run(check)
    wanted = {name for name, op in OPS.items() if op.kind in (Kind.PRIMITIVE, Kind.COMPOUND)}
    assert wanted - reached == set()


def test_a_hidden_kernel_set_gets_a_configuration_of_its_own():
    found = [each.backend.kernel_sets for each in suite.configurations("numpy")]
    assert found[0] == ("plain",)
    assert found[-1] == plugins.open_backend("numpy").kernel_sets
    assert len(set(found)) == len(found)


def one_gradient_element_off(saved, inputs, outputs, cotangents, needs):
    (x,), (g,) = inputs, cotangents
    erf = plain_kernel("erf")
    right = g * ((1 + erf(x * 0.5**0.5)) / 2 + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5)
    right.reshape(-1)[-1:] += 0.02
    return (right,)


def right_gelu(x, save):
    return x * (1 + plain_kernel("erf")(x * 0.5**0.5)) / 2, None


def sum_without_empty_sequences(x, lod):
    starts = np.minimum(lod.offsets[0][:-1], max(len(x) - 1, 0))
    return np.add.reduceat(x, starts, axis=0) if len(x) else plain_kernel("segment_sum")(x, lod)


def overwriting_negative(x):
    return np.negative(x, out=x)


WRONG_KERNELS = {
    "a wrong value": ("tanh", Kernel(lambda x: np.tanh(x) * 1.001), "tanh-", "output 0 differs"),
    "a wrong type": ("exp", Kernel(lambda x: np.exp(x, dtype=float)), "exp-", "dtype float64"),
    "float64 computed as float32": (
        "sin",
        Kernel(lambda x: np.sin(x.astype(np.float32)).astype(x.dtype)),
        "sin-",
        "output 0 differs",
    ),
    "a wrong gradient": (
        "gelu",
        Kernel(right_gelu, gradient=one_gradient_element_off),
        "gelu-compiled-float32",
        "finite differences",
    ),
    "a swallowed NaN": ("maximum", Kernel(np.fmax), "special_values/", "expected nan"),
    "a wrong empty sequence": (
        "segment_sum",
        Kernel(sum_without_empty_sequences),
        "sequence_pool/sum-",
        "expected 0.0",
    ),
    "a changed input": (
        "negative",
        Kernel(overwriting_negative),
        "negative-eager",
        "after the call",
    ),
    "a missing range check": (
        "check_range",
        Kernel(lambda *inputs, report: None),
        "error/embedding/id_too_large",
        "nothing was raised",
    ),
    "a lost update of a repeated id": (
        "sgd_rows",
        Kernel(lambda p, ids, rows, rate: p - rate * last_row_wins(rows, ids, len(p))),
        "optim/SGD-",
        "the table after step",
    ),
    "other random numbers": (
        "uniform",
        Kernel(lambda key, *shape: np.random.default_rng(key).random(shape, np.float32)),
        "dropout-",
        "output 0 differs",
    ),
}


def last_row_wins(rows, ids, height):
    dense = np.zeros((height, *rows.shape[1:]), rows.dtype)
    dense[ids[ids >= 0]] = rows[ids >= 0]
    return dense


@pytest.mark.parametrize(
    ("op", "kernel", "prefix", "complaint"), WRONG_KERNELS.values(), ids=WRONG_KERNELS
)
def test_a_wrong_kernel_is_caught(op, kernel, prefix, complaint):
    configuration = plain_with(**{op: kernel})
    with pytest.raises(Mismatch, match=complaint):
        for check in suite.checks():
            if check.name.startswith(prefix):
                configuration.run(check)


def test_an_op_that_drops_its_lod_is_caught(monkeypatch):
    monkeypatch.setattr(OPS["tanh"], "rule", lambda x: Tensor.spec(x.dtype, x.shape))
    (check,) = (each for each in suite.checks() if each.name == "tanh-eager-float64")
    with pytest.raises(Mismatch, match=r"output 0 has the LoD \[\], expected \[\["):
        plain_with().run(check)


def test_a_known_failure_must_fail_only_where_no_higher_set_hides_it(monkeypatch):
    installed = plugins.installed()
    listed = {"plain": {"cos-eager-float64": "why"}, "numba": {"sin-eager-float64": " "}}
    sets = [
        dataclasses.replace(each, known_failures=listed.get(each.name, {}))
        for each in installed.kernel_sets("numpy")
    ]
    monkeypatch.setattr(installed, "kernel_sets", lambda name: sets)
    monkeypatch.delenv("LODFLOW_DISABLE_KERNELS", raising=False)
    base, tuned = suite.configurations("numpy")
    assert base.known_failures == {"cos-eager-float64": ("why", True)}
    assert tuned.known_failures == {"cos-eager-float64": ("why", False)}
    with pytest.raises(Mismatch, match="it gives no reason"):
        tuned.run(tuned.checks()[-1])


def test_the_founding_scenarios_come_first():
    first = [check.name for check in suite.checks()[:10:2]]
    assert first == [f"scenario/{name}-mistake" for name in scenario_checks.FOUNDING]


@pytest.mark.parametrize("scenario", scenario_checks.found(), ids=lambda each: each.name)
def test_a_scenario_tells_its_story(scenario):
    story = scenario.story
    assert tuple(story) in (scenario_checks.LABELS[:3], scenario_checks.LABELS)
    assert all(story.values())
    assert story.get("Source", "https://").startswith("https://")


def test_a_users_exception_must_arrive_as_itself():
    with reaches_caller(KeyError, "KeyError: 'label'"):
        raise KeyError("label")
    with pytest.raises(Mismatch, match="got RuntimeError"), reaches_caller(KeyError, "label"):
        raise RuntimeError("the queue is killed")
    with pytest.raises(Mismatch, match="nothing was raised"), reaches_caller(KeyError, "label"):
        pass
