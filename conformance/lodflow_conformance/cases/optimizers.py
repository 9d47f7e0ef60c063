"""Optimizer updates: a few steps on real state, which kernels may overwrite in place."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow.errors import IndexRangeError
from lodflow_conformance.batches import LARGER, MIXED, NO_SEQUENCES, Draw
from lodflow_conformance.comparison import as_tensor, expect_close
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.packed import Array
from lodflow_conformance.records import Case, Check
from lodflow_ops import updates

_RATE, _VOCABULARY, _WIDTH, _PADDING_ID = 0.05, 23, 19, 3

_SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {},
    "SGD/momentum": {"momentum": 0.9},
    "SGD/nesterov_and_decay": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    "SGD/clip_value": {"clip_value": 0.5},
    "Adam": {},
    "Adam/settings": {"betas": (0.5, 0.9), "epsilon": 0.1, "weight_decay": 0.1},
    "AdamW": {"weight_decay": 0.2, "clip_norm": 2.0},
}


def _clipped(gradients: list[Array], settings: dict[str, Any]) -> list[Array]:
    bound, most = settings.get("clip_value", np.inf), settings.get("clip_norm", np.inf)
    gradients = [np.clip(gradient, -bound, bound) for gradient in gradients]
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
    return [gradient * most / norm if norm > most else gradient for gradient in gradients]


def _update(kind: str, settings: dict[str, Any], step: int, state: Array, gradient: Array) -> None:
    """Change `state`, which stacks a parameter and its two moments."""
    parameter, mean, square = state
    if kind == "AdamW":
        parameter *= 1 - _RATE * settings["weight_decay"]
    else:
        gradient = gradient + settings.get("weight_decay", 0) * parameter
    if kind == "SGD":
        momentum = settings.get("momentum", 0)
        mean[:] = momentum * mean + gradient
        parameter -= _RATE * (gradient + momentum * mean if settings.get("nesterov") else mean)
        return
    first, second = settings.get("betas", (0.9, 0.999))
    mean[:] = first * mean + (1 - first) * gradient
    square[:] = second * square + (1 - second) * gradient**2
    spread = np.sqrt(square / (1 - second**step)) + settings.get("epsilon", 1e-8)
    parameter -= _RATE * mean / (1 - first**step) / spread


def _check(name: str, compiled: bool, dtype: str) -> None:
    """The table's gradient is sparse, with repeated and padding ids; the scale's is dense."""
    kind, settings, draw = name.partition("/")[0], _SETTINGS[name], Draw(MIXED, name)
    initial = [draw.floats(_VOCABULARY, _WIDTH), draw.floats(_WIDTH)]
    states = [np.stack([x, 0 * x, 0 * x]) for x in initial]
    table, scale = parameters = [lf.Variable(x, dtype, requires_grad=True) for x in initial]
    optimizer = getattr(lf.optim, kind)(parameters, _RATE, **settings)

    def train(ids: lf.Tensor, weights: lf.Tensor) -> lf.Tensor:
        before = scale.detach()
        looked_up = ops.embedding(ids, table, padding_id=_PADDING_ID)
        optimizer.minimize((looked_up * scale * weights).sum())
        return before

    run = lf.compile(train) if compiled else train
    for step, batch in enumerate((MIXED, NO_SEQUENCES, LARGER, MIXED), 1):
        draw = Draw(batch, f"{name} {step}")
        ids, weights = draw.ids(0, _VOCABULARY), draw.floats(draw.rows, _WIDTH)
        gradients = [np.zeros_like(x) for x in initial]
        for word, weight in zip(ids.rows, weights, strict=True):
            if word != _PADDING_ID:
                gradients[0][word] += weight * states[1][0]
                gradients[1] += weight * states[0][0][word]
        given, old_scale = as_tensor(weights.astype(dtype)), states[1][0].astype(dtype)
        if step == 4:  # the steps after a refused one go on as if it had never been tried
            with refused(IndexRangeError, "is outside the table"):
                run(as_tensor(ids.with_rows(ids.rows + _VOCABULARY // 2)), given)
        before = run(as_tensor(ids), given)
        for state, gradient in zip(states, _clipped(gradients, settings), strict=True):
            _update(kind, settings, step, state, gradient)
        expect_close(f"the scale as read before step {step}", before, old_scale)
        expect_close(f"the table after step {step}", table, states[0][0].astype(dtype))
        expect_close(f"the scale after step {step}", scale, states[1][0].astype(dtype))
        expect_equal(optimizer.steps, step)


def _checks(name: str) -> Iterator[Check]:
    for mode, dtype in (("eager", "float32"), ("compiled", "float32"), ("compiled", "float64")):
        run = functools.partial(_check, name, mode == "compiled", dtype)
        in_sample = (mode, dtype) == ("compiled", "float32")
        yield Check(f"optim/{name}-{mode}-{dtype}", run, in_sample)


CASES = [
    *(check for name in _SETTINGS for check in _checks(name)),
    Case(
        "adam_rate",
        lambda draw: (np.array(0.01), np.array([0.729]), np.array([0.5])),
        lambda *state: updates.adam_rate(*state, beta1=0.9, beta2=0.8),
        lambda rate, first, second: (
            np.array(rate * (1 - second[0]) ** 0.5 / (1 - first[0])),
            0.9 * first,
            0.8 * second,
        ),
        gradient=False,
    ),
]
