"""The device calls in a step of each benchmark. Python issues each, so they bound a small step."""

import dataclasses
import importlib
from pathlib import Path

import pytest

from lodflow_core.plugins import discovery as plugins

LARGE_CARD = {"processors": 132, "shared_bytes": 227 << 10}
SMALL_CARD = {"processors": 28, "shared_bytes": 99 << 10}
# As defined, and at 8 times the batch and 4 times the width. docs/cuda.md has this table.
MOST_CALLS = {
    "tiny_step": (16, 16),
    "bow_train": (29, 32),
    "bigru_train": (48, 150),
    "lstm_train": (48, 220),
    "tagger_infer_b1": (26, 26),
    "tagger_infer_b64": (26, 122),
    "transformer_train": (84, 92),
}


@pytest.fixture(scope="module")
def cards(emulate):
    return [emulate(**card, only_counts=True) for card in (LARGE_CARD, SMALL_CARD)]


@pytest.mark.parametrize(
    ("name", "is_small_card"),
    [*((name, False) for name in MOST_CALLS), ("bigru_train", True), ("lstm_train", True)]
    + [pytest.param(f"tagger_infer_{x}", True, marks=pytest.mark.full) for x in ("b1", "b64")],
)
@pytest.mark.parametrize("is_large", [False, True], ids=["base", "large"])
def test_the_median_step(cards, monkeypatch, name, is_small_card, is_large):
    card = cards[is_small_card]
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(plugins, "_installed", card.plugins)
    workloads, models = map(importlib.import_module, ("workloads", "lodflow_models"))
    sizes = workloads.WORKLOADS[name].scaled(*((8, 4) if is_large else (1, 1)))
    sizes = dataclasses.replace(sizes, steps=5, vocab=100)
    step, calls, counts = models.make_step(sizes, "cupy"), card.machine.calls, []
    for batch in workloads.make_batches(sizes):
        before = len(calls)
        step(batch)
        counts.append(len(calls) - before)
    assert 0 < sorted(counts[2:])[2] <= MOST_CALLS[name][is_large]
