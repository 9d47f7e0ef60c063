"""Pretrained architectures give the CPU's results."""

from pathlib import Path

import numpy as np
import pytest
from agreement import plain

import lodflow as lf
from lodflow import models, ops

FOLDERS = Path(__file__).parents[1] / "fixtures" / "models"
TEXTS = ["the ferry left late.", "fog", "where is my parcel? it"]
full = pytest.mark.full


def on_both(cuda, run):
    results = []
    for backend in (plain(), lf.use_backend(cuda)):
        with backend:
            results.append(run())
    return results


@pytest.mark.parametrize("precision", ["float32", pytest.param("int8", marks=full)])
def test_embeddings(cuda, precision):
    folder = FOLDERS / "bert-embed"
    results = on_both(cuda, lambda: models.Embedder(folder, precision=precision)(TEXTS))
    np.testing.assert_allclose(*results, 0, 1e-5 if precision == "float32" else 2e-2)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=full) for name in ("gpt2", "t5", "flan-t5"))]
)
def test_decoding_with_the_cache(cuda, name):
    folder = FOLDERS / f"{name}-generate"
    wanted, found = on_both(cuda, lambda: models.Generator(folder)(TEXTS, max_new_tokens=6))
    assert found == wanted and any(found)


@full
@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "modernbert", "mpnet", "roberta"])
def test_logits_and_gradients(cuda, name):
    ids = lf.tensor([[5, 9, 40, 7] * 6, [8], [11, 12, 13]])

    def run():
        model = models.load(FOLDERS / f"{name}-classify")
        parameters = list(model.parameters())

        @lf.compile
        def step(ids):
            logits = model(ids)
            return logits, *lf.grad(ops.sin(logits).sum(), parameters)

        return [x.numpy() for x in step(ids)]

    for wanted, found in zip(*on_both(cuda, run), strict=True):
        np.testing.assert_allclose(found, wanted, 0, 1e-4 * max(np.abs(wanted).max(), 1))
