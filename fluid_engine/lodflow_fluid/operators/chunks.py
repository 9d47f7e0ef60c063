"""The op type that scores the chunks, such as named entities, in sequences of tags."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import IndexRangeError
from lodflow_core.host import check_same_lod, index_op
from lodflow_core.lod import Index, LoD
from lodflow_core.primitives import index_tensor, subject, to_host
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators.crf_ctc import id_sequences
from lodflow_ops import functional as ops

# What each tag of a chunk type means: begin, inside, end or single.
SCHEMES = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}


def _chunks(
    owner: str, labels: Index, lod: LoD, scheme: str, types: int, excluded: Sequence[int]
) -> tuple[Index, Index, Index]:
    """The first row, last row and type of each chunk."""
    letters = SCHEMES[scheme]
    outside = types * len(letters)
    wrong = (labels < 0) | (labels > outside)
    if wrong.any():
        at = int(np.argmax(wrong))
        raise IndexRangeError(
            f"chunk_eval: row {at} of {owner} is {labels[at]}, but {types} chunk types under "
            f"{scheme} give the labels 0 to {outside}.",
            fix="a label is type * tags per type + tag, and the next number means outside; "
            "num_chunk_types does not count that one.",
        )
    kinds, tags = np.divmod(labels, len(letters))
    opens = np.array([letter in "BS" for letter in letters])[tags] | (lod.positions() == 0)
    closes = np.array([letter in "ES" for letter in letters])[tags]
    joins = np.zeros(len(labels) + 1, bool)  # whether a row continues the one before
    joins[1:-1] = (kinds[1:] == kinds[:-1]) & ~opens[1:] & ~closes[:-1]
    counts = (kinds != types) & ~np.isin(kinds, excluded)
    first = np.flatnonzero(counts & ~joins[:-1])
    return first, np.flatnonzero(counts & ~joins[1:]), kinds[first]


@index_op("chunk_counts")
def _chunk_counts(owners: tuple[str, str], guess: Index, truth: Index, *rest: Any) -> Index:
    """The number of guessed, true and correct chunks."""
    guessed, true = _chunks(owners[0], guess, *rest), _chunks(owners[1], truth, *rest)
    _, ours, theirs = np.intersect1d(guessed[0], true[0], assume_unique=True, return_indices=True)
    is_correct = (guessed[1][ours] == true[1][theirs]) & (guessed[2][ours] == true[2][theirs])
    return np.array([len(guessed[0]), len(true[0]), is_correct.sum()], np.int64)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return ops.cast(part, "float32") / ops.cast(ops.maximum(whole, 1), "float32")


def _declare_scores(op: Operator) -> None:
    for slot in op.output_names:
        dtype = "int64" if slot.startswith("Num") else "float32"
        op.output_var(slot).declare(shape=(1,), dtype=dtype, lod_level=0)


@operator(
    "chunk_eval",
    outputs="Precision Recall F1-Score NumInferChunks NumLabelChunks NumCorrectChunks",
    declare=_declare_scores,
)
def _chunk_eval(
    Inference: Tensor,
    Label: Tensor,
    SeqLength: Tensor | None = None,
    *,
    num_chunk_types: int,
    chunk_scheme: str = "IOB",
    excluded_chunk_types: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    op_name = "chunk_eval"
    scheme = one_of(op_name, "chunk_scheme", chunk_scheme, tuple(SCHEMES))
    types = whole_number(op_name, "num_chunk_types", num_chunk_types)
    guess = id_sequences(op_name, "the input", Inference, SeqLength)
    truth = id_sequences(op_name, "the label", Label, SeqLength)
    check_same_lod(op_name, guess.lod, truth.lod)
    counts = _chunk_counts(
        (subject(Inference), subject(Label, "the label")),
        *(to_host(guess), to_host(truth), truth.lod, scheme, types, tuple(excluded_chunk_types)),
    )
    guessed, true, correct = ops.split(index_tensor(counts, 3), 3)
    scores = _ratio(correct, guessed), _ratio(correct, true), _ratio(2 * correct, guessed + true)
    return *scores, guessed, true, correct
