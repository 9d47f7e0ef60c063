"""The mistake: only the candidate ids of a beam search go through `lod_reset`, so its scores have
no LoD.

Before: Fluid 1.8.5 crashed with a segmentation fault, and gave no Python line.

Now: the error names the argument that lacks the LoD.

Source: https://github.com/PaddlePaddle/models/issues/2221
"""

from pathlib import Path

import numpy as np

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    last_ids = layers.data("last_ids", [1], dtype="int64", lod_level=2)
    last_scores = layers.data("last_scores", [1], lod_level=2)
    scores, ids = layers.topk(layers.data("log_chances", [4]), k=1)
    ids = layers.lod_reset(ids, last_ids)
    chosen, _ = layers.beam_search(last_ids, last_scores, ids, scores, beam_size=1, end_id=1)
    feed = {
        "last_ids": sequences(column(0), [1], [1]),
        "last_scores": sequences(0 * ones(1, 1), [1], [1]),
        "log_chances": np.array([[-4, -3, -1, -2]], "float32"),
    }
    with refused(LoDError, "beam_search ... scores ... LoD"):
        started().run(feed=feed, fetch_list=[chosen], return_numpy=False)


def corrected(folder: Path) -> None:
    last_ids = layers.data("last_ids", [1], dtype="int64", lod_level=2)
    last_scores = layers.data("last_scores", [1], lod_level=2)
    scores, ids = layers.topk(layers.data("log_chances", [4]), k=1)
    ids = layers.lod_reset(ids, last_ids)
    scores = layers.lod_reset(scores, last_ids)
    chosen, _ = layers.beam_search(last_ids, last_scores, ids, scores, beam_size=1, end_id=1)
    feed = {
        "last_ids": sequences(column(0), [1], [1]),
        "last_scores": sequences(0 * ones(1, 1), [1], [1]),
        "log_chances": np.array([[-4, -3, -1, -2]], "float32"),
    }
    (result,) = started().run(feed=feed, fetch_list=[chosen], return_numpy=False)
    expect_equal(rounded(result), [[2]])
