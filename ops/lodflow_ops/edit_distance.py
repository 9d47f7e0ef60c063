"""The edit distance between sequences of ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.errors import api
from lodflow_core.host import index_maps, index_op
from lodflow_core.lod import Index, LoD
from lodflow_core.primitives import cast, index_tensor, to_host
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.labels import id_sequences, paired_sequences


@index_op("edit_distances")
def _edit_distances(first: Index, lod: LoD, second: Index, other_lod: LoD) -> Index:
    """Levenshtein distances, computing one row of every pair's table at a time.

    The pairs' rows are concatenated without padding.
    """
    lengths, other_lengths = lod.lengths(), other_lod.lengths()
    order = np.argsort(-lengths, kind="stable")
    lengths, starts, widths = lengths[order], lod.offsets[0][order], other_lengths[order] + 1
    edges, places = index_maps.spans(other_lod.offsets[0][order], widths)
    pair = np.repeat(np.arange(len(order)), widths)
    costs = np.arange(edges[-1]) - edges[pair]
    against = np.concatenate([np.zeros(1, second.dtype), second])[places]
    # Subtracting this ramp turns insertions into a running minimum. Its jump between pairs keeps
    # that minimum from crossing into the next pair.
    ramp = costs + pair * 2 * (lod.longest() + other_lod.longest() + 1)
    for step in range(lod.longest()):
        active = int(np.searchsorted(-lengths, -step))
        end = edges[active]
        row = costs[:end] + 1
        differs = against[1:end] != first[starts[pair[1:end]] + step]
        np.minimum(row[1:], costs[: end - 1] + differs, out=row[1:])
        row[edges[:active]] = step + 1
        costs[:end] = np.minimum.accumulate(row - ramp[:end]) + ramp[:end]
    distances = np.empty(len(order), np.int64)
    distances[order] = costs[edges[1:] - 1]
    return distances


@api
def edit_distance(hypotheses: Any, references: Any) -> Tensor:
    """The fewest insertions, deletions and substitutions between paired sequences of ids [rows].

    Innermost sequence i of one pairs with that of the other. The result is int64 [sequences], with
    the outer levels. Divide by `sequence_lengths(references)` for an error rate.
    """
    op_name = "edit_distance"
    ours = id_sequences(op_name, "the array of hypotheses", hypotheses)
    theirs = id_sequences(op_name, "the array of references", references)
    lod, other_lod, outer = paired_sequences(op_name, hypotheses=ours, references=theirs)
    first, second = (to_host(cast(ids, "int64")) for ids in (ours, theirs))
    distances = index_tensor(_edit_distances(first, lod, second, other_lod), lod.count())
    return view(distances, distances.shape, outer)
