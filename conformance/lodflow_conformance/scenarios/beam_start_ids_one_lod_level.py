"""The mistake: `lod_reset` gives a beam search's start ids the one-level LoD of the image batch.

Before: Fluid 1.2 went on for steps and ended in a segmentation fault in `sequence_expand`. Fluid
1.8.5 failed in that op with 52 lines, none of which mentioned `lod_reset` or the missing level.

Now: the error comes before the first step, points at the `lod_reset` line, and gives the two-level
LoD that is needed.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lodflow import fluid
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused

_IMAGES, _STEPS, _END = 3, 2, 1
# Each image has its own favourite word, whatever came before.
_PROBABILITIES = np.eye(5, dtype="float32")[2:] * 0.5 + 0.1


def _decoded(start_ids: Any, images: Any, lengths: list[list[int]]) -> Any:
    layers = fluid.layers
    step, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", _STEPS)
    all_ids = layers.array_write(start_ids, step)
    all_scores = layers.array_write(layers.cast(start_ids, "float32"), step)
    rows = layers.assign(_PROBABILITIES)
    going = layers.less_than(step, limit)
    with layers.While(going).block():
        ids, scores = layers.array_read(all_ids, step), layers.array_read(all_scores, step)
        spread = layers.lod_reset(layers.sequence_expand(rows, scores), scores)
        best, words = layers.topk(spread, 1)
        ids, scores = layers.beam_search(ids, scores, words, layers.log(best) + scores, 1, _END)
        layers.increment(step)
        layers.array_write(ids, step, all_ids)
        layers.array_write(scores, step, all_scores)
        layers.less_than(step, limit, cond=going)
    sentences, _ = layers.beam_search_decode(all_ids, all_scores, 1, _END)
    place = fluid.CPUPlace()
    feed = {images.name: fluid.create_lod_tensor(_PROBABILITIES, lengths, place)}
    return fluid.Executor(place).run(feed=feed, fetch_list=[sentences], return_numpy=False)[0]


def mistake(folder: Path) -> None:
    images = fluid.layers.data("images", [5], lod_level=1)
    start_ids = fluid.layers.lod_reset(fluid.layers.zeros([_IMAGES, 1], "int64"), images)
    message = "1 LoD level, [[0, 3]] ... two levels ... [[0, 1, 2, 3], [0, 1, 2, 3]] ... lod_reset("
    with refused(LoDError, message):
        _decoded(start_ids, images, [[_IMAGES]])


def corrected(folder: Path) -> None:
    images = fluid.layers.data("images", [5], lod_level=2)
    start_ids = fluid.layers.lod_reset(fluid.layers.zeros([_IMAGES, 1], "int64"), images)
    sentences = _decoded(start_ids, images, [[1] * _IMAGES] * 2)
    expect_equal(np.array(sentences).tolist(), [0, 2, 2, 0, 3, 3, 0, 4, 4])
    expect_equal(sentences.lod(), [[0, 1, 2, 3], [0, 3, 6, 9]])
