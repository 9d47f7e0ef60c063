"""Padded habits are refused, and the code in each fix gives what was meant."""

import math
import re

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops

SEQUENCES = [np.float32([3, 1, 2]), np.float32([-5, 4]), np.float32([0, 7, 0, 6])]


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


# The habit, and what it means for one sequence.
ANY_SHAPE = {
    "softmax": (ops.softmax, softmax),
    "log_softmax": (ops.log_softmax, lambda x: np.log(softmax(x))),
    "layer_norm": (ops.layer_norm, lambda x: (x - x.mean()) / x.std()),
    "argmax": (lambda x: ops.argmax(x, -1), np.argmax),
    "argmin": (lambda x: ops.argmin(x, -1), np.argmin),
    "argsort": (ops.argsort, lambda x: np.argsort(x, kind="stable")),
    "argsort/down": (lambda x: ops.argsort(x, -1, True), lambda x: np.argsort(-x, kind="stable")),
    "top_k": (lambda x: ops.top_k(x, 1), np.max),
}
FLAT = {
    "cumsum": (ops.cumsum, np.cumsum),
    "cumsum/reverse": (lambda x: ops.cumsum(x, 0, True), lambda x: x[::-1].cumsum()[::-1]),
    "logsumexp": (lambda x: ops.logsumexp(x, -1), lambda x: np.log(np.exp(x).sum())),
    "gather_along": (lambda x: ops.gather_along(x, [1]), lambda x: x[1]),
    **{
        name: (lambda x, name=name: getattr(ops, name)(x, -1), getattr(np, name))
        for name in ("sum", "mean", "max", "min", "any", "all")
    },
}


def batch(*row):
    return lf.tensor([x.reshape(-1, *row) for x in SEQUENCES])


@pytest.mark.parametrize(
    ("name", "row"), [*((name, ()) for name in ANY_SHAPE | FLAT), *((n, (1,)) for n in ANY_SHAPE)]
)
def test_the_fix_gives_what_the_habit_meant(name, row):
    habit, meaning = (ANY_SHAPE | FLAT)[name]
    for run in (habit, lf.compile(habit)):
        with pytest.raises(lf.LodflowError) as caught:
            run(batch(*row))
    code = re.match(r"use (.*?),? within each sequence", caught.value.fix)[1]
    names = {"ops": ops, "math": math, "x": batch(*row), "k": 1, "indices": [[1]] * 3}
    code, _, definitions = code.partition(", with ")
    for definition in reversed(definitions.split(" and ")):
        exec(definition, names)
    found = eval(code, names)
    found = found[0] if isinstance(found, tuple) else found
    wanted = np.concatenate([np.ravel(meaning(x)) for x in SEQUENCES])
    np.testing.assert_allclose(found.numpy().ravel(), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("habit", "fix"),
    [
        (lambda: ops.concat([batch(), batch()], -1), "sequence_concat"),
        (lambda: ops.split(batch(), 3), "sequence_slice"),
        (lambda: (batch(1) @ ops.transpose(batch(1))) @ batch(1), "attention"),
        (lambda: ops.cross_entropy(batch(1), [0] * 9), "binary_cross_entropy_with_logits"),
    ],
)
def test_other_habits_are_refused(habit, fix):
    with pytest.raises(lf.LodflowError, match=fix):
        habit()


def test_calls_with_one_meaning_go_on_working():
    assert ops.cumsum(lf.tensor([[1, 2, 3]])).tolist() == [[1, 3, 6]]
    assert ops.softmax(batch(1).values).numpy().ravel().tolist() == [1] * 9
    assert batch(1).sum(-1).tolist() == batch().tolist()
    assert batch().sum(0).item() == batch().sum().item() == 18
    assert len(ops.concat([batch(), batch()])) == 6


@pytest.mark.parametrize("wrap", [lambda f: f, lf.compile])
@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        (ops.softmax, lambda x: ops.cross_entropy(x.values, [0, 1, 2])),
        (ops.softmax, lambda x: ops.ctc_loss(x, [[1]])),
        (ops.sigmoid, lambda x: ops.binary_cross_entropy_with_logits(x, ops.ones_like(x))),
    ],
)
def test_an_activation_before_a_loss_of_logits_is_refused(activation, loss, wrap):
    x = lf.tensor(np.eye(3, dtype="float32"), lengths=[3], requires_grad=True)
    with pytest.raises(lf.LodflowError, match="applied twice"):
        wrap(lambda x: loss(activation(x)))(x)
    assert wrap(lambda x: loss(ops.log_softmax(x)))(x).item() > 0


def step(last, added):
    start = lf.LoD.from_lengths([[1], [1]])
    ids, scores = lf.tensor([0], lod=start), lf.tensor([last], lod=start)
    return ops.beam_step(ids, scores, np.float32([added]) + last, beam_size=1, end_id=9)[0]


@pytest.mark.parametrize(
    ("last", "added"), [(0.0, [0.3, 0.7]), (-2.0, [0.3, 0.7, -math.inf]), (0.0, [0.1, 0.4])]
)
def test_probabilities_in_a_beam_step_are_refused(last, added):
    with pytest.raises(lf.LodflowError, match="logarithms"):
        step(last, added)


@pytest.mark.parametrize(
    ("last", "added"), [(0.0, [-math.inf, 1.0]), (0.0, [-0.5, 1.5]), (-2.0, [0.1, 0.4])]
)
def test_logarithms_with_a_bonus_are_taken(last, added):
    assert step(last, added).values.tolist() == [1]
