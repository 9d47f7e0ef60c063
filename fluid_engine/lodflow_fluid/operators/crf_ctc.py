"""Op types for CTC, the linear-chain CRF and the edit distance, on LoD and padded batches."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentError, LoDError, ShapeError
from lodflow_core.host import check_op, check_same_lod, require
from lodflow_core.lod import LoD
from lodflow_core.primitives import (
    filled,
    lengths_of,
    require_float,
    require_integer,
    require_rank,
    require_shape,
    subject,
    take,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._lod import (
    as_column,
    innermost,
    named_like,
    one_per_row,
    packed,
    padded,
    padded_places,
)
from lodflow_ops import functional as ops
from lodflow_ops.activations import log_softmax_rows
from lodflow_ops.ctc import alignment_loss, checked_labels, collapsed, require_enough_frames
from lodflow_ops.labels import paired_sequences


def _sequences(op_name: str, role: str, x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x` under a LoD of one level: its own, or that of `lengths` if it is padded."""
    return innermost(op_name, x, role) if lengths is None else packed(op_name, x, lengths, role)


def id_sequences(op_name: str, role: str, x: Tensor, lengths: Tensor | None) -> Tensor:
    """The same for integers, as [rows]."""
    return one_per_row(
        op_name, role, _sequences(op_name, role, require_integer(op_name, x, role), lengths)
    )


def _require_both_or_neither(op_name: str, first: Tensor | None, second: Tensor | None) -> None:
    if (first is None) != (second is None):
        raise ArgumentError(
            f"{op_name}: only one of input_length and label_length is given.",
            fix="give both for padded batches, or neither for LoD tensors.",
        )


def _declare_ctc(op: Operator) -> None:
    op.output_var("Loss").declare(shape=(-1, 1), dtype=op.input_var("Logits").dtype, lod_level=0)


@operator("warpctc", outputs="Loss WarpCTCGrad", declare=_declare_ctc)
def _warpctc(
    Logits: Tensor,
    Label: Tensor,
    LogitsLength: Tensor | None = None,
    LabelLength: Tensor | None = None,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
) -> Any:
    op_name = "warpctc"
    _require_both_or_neither(op_name, LogitsLength, LabelLength)
    logits = require_float(op_name, Logits)
    if LogitsLength is not None:
        require_rank(op_name, "the input", logits, "steps", "batch", "classes")
        logits = ops.transpose(logits, (1, 0, 2))
    logits = _sequences(op_name, "the input", logits, LogitsLength)
    require_rank(op_name, "the input", logits, "frames", "classes")
    classes, fix = logits.shape[1], "give the last layer one output a class and one for the blank."
    require(
        blank >= 0 and blank < classes,
        lambda: ArgumentError(
            f"{op_name}: blank is {blank}, but {subject(Logits)} has {classes} classes.", fix=fix
        ),
    )
    labels = id_sequences(op_name, "the label", Label, LabelLength)
    lod, label_lod, _ = paired_sequences(op_name, logits=logits, labels=labels)
    ids = checked_labels(op_name, named_like(labels, Label), classes, blank)
    fix = "give it more frames (a wider image, a smaller stride), or leave the example out."
    lacking = require_enough_frames(op_name, ids, lod, label_lod, subject(Logits), fix)
    losses = alignment_loss(log_softmax_rows(logits), ids, lod, label_lod, blank=blank)
    losses = ops.where(lacking > 0, 0, losses)
    if norm_by_times:  # scales the gradient alone
        scaled = losses / ops.cast(ops.maximum(lengths_of(lod), 1), losses.dtype)
        losses = ops.stop_gradient(losses) + (scaled - ops.stop_gradient(scaled))
    return {"Loss": as_column(losses)}


def _declare_alignment(op: Operator) -> None:
    x = op.input_var("Input")
    op.output_var("Output").declare(shape=x.shape, dtype=x.dtype, lod_level=0)


@operator("ctc_align", outputs="Output OutputLength", declare=_declare_alignment)
def _ctc_align(
    Input: Tensor,
    InputLength: Tensor | None = None,
    *,
    blank: int = 0,
    merge_repeated: bool = True,
    padding_value: int = 0,
) -> Any:
    ids = id_sequences("ctc_greedy_decoder", "the input", Input, InputLength)
    kept = collapsed(ids, blank, merge_repeated)
    if InputLength is None:
        return {"Output": as_column(kept)}
    places = padded_places(kept.lod, Input.shape[1])
    lengths = ops.cast(as_column(lengths_of(kept.lod)), Input.dtype)
    return ops.where(places < 0, padding_value, take(kept, places)), lengths


@check_op("check_no_empty_label")
def _check_no_empty_label(lod: LoD) -> None:
    if not lod.lengths().all():
        raise LoDError(
            f"edit_distance: sequence {np.argmin(lod.lengths())} of the label is empty, so the "
            "distance cannot be divided by its length.",
            fix="pass normalized=False, or leave such examples out.",
        )


@operator("edit_distance", outputs="Out SequenceNum")
def _edit_distance(
    Hyps: Tensor,
    Refs: Tensor,
    HypsLength: Tensor | None = None,
    RefsLength: Tensor | None = None,
    *,
    normalized: bool = False,
) -> Any:
    op_name = "edit_distance"
    _require_both_or_neither(op_name, HypsLength, RefsLength)
    guesses = id_sequences(op_name, "the input", Hyps, HypsLength)
    truths = id_sequences(op_name, "the label", Refs, RefsLength)
    distances = ops.cast(ops.edit_distance(guesses, truths), "float32")
    if normalized:
        _check_no_empty_label(truths.lod)
        lengths = view(lengths_of(truths.lod), distances.shape, None)
        distances = distances / ops.cast(lengths, "float32")
    return as_column(distances), filled((1,), distances.shape[0], np.dtype("int64"))


def _crf_operands(
    op_name: str, emission: Tensor, weight: Tensor, lengths: Tensor | None
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    """The packed emissions, and the weight [2 + tags, tags] as transitions, start and end."""
    axes = ("rows", "tags") if lengths is None else ("batch", "steps", "tags")
    require_rank(op_name, "the input", require_float(op_name, emission), *axes)
    tags = emission.shape[-1]
    require(
        weight.ndim == 2 and (weight.shape[0] == tags + 2) & (weight.shape[1] == tags),
        lambda: ShapeError(
            f"{op_name}: {subject(emission)} scores {tags} tags, but the transition weight has the "
            f"shape {weight.shape}.",
            fix="the weight is [tags + 2, tags]; give the last layer one output for each tag.",
        ),
    )
    weight = weight.values
    return _sequences(op_name, "the input", emission, lengths), (weight[2:], weight[0], weight[1])


def _tags_of(op_name: str, emissions: Tensor, label: Tensor, lengths: Tensor | None) -> Tensor:
    """The label as [rows]. If it has no LoD, it is divided as the emissions are."""
    if lengths is None and label.lod is None:
        tags = one_per_row(op_name, "the label", require_integer(op_name, label, "the label"))
    else:
        tags = id_sequences(op_name, "the label", label, lengths)
        check_same_lod(op_name, emissions.lod, tags.lod)
    require_shape(op_name, "the label", tags, emissions.shape[:1], "give one tag for each row.")
    return view(tags, emissions.shape[:1], emissions.lod)


def _declare_crf(op: Operator) -> None:
    x, weight = op.input_var("Emission"), op.input_var("Transition")
    shapes = {"TransitionExps": weight.shape, "LogLikelihood": (x.shape[0], 1)}
    for slot in op.output_names:
        for var in op.output_vars(slot):
            var.declare(shape=shapes.get(slot, x.shape), dtype=x.dtype, lod_level=0)


@operator(
    "linear_chain_crf",
    outputs="LogLikelihood Alpha EmissionExps TransitionExps",
    declare=_declare_crf,
)
def _linear_chain_crf(
    Emission: Tensor, Transition: Tensor, Label: Tensor, Length: Tensor | None = None
) -> Any:
    op_name = "linear_chain_crf"
    emissions, scores = _crf_operands(op_name, Emission, Transition, Length)
    tags = _tags_of(op_name, emissions, Label, Length)
    return {"LogLikelihood": as_column(ops.crf_loss(emissions, tags, *scores, reduction="none"))}


def _declare_path(op: Operator) -> None:
    x = op.input_var("Emission")
    shape = x.shape[:2] if op.input("Length") else (x.shape[0], 1)
    op.output_var("ViterbiPath").declare(shape=shape, dtype="int64", lod_level=x.lod_level)


@operator("crf_decoding", outputs="ViterbiPath", declare=_declare_path)
def _crf_decoding(
    Emission: Tensor, Transition: Tensor, Label: Tensor | None = None, Length: Tensor | None = None
) -> Tensor:
    op_name = "crf_decoding"
    emissions, scores = _crf_operands(op_name, Emission, Transition, Length)
    path = ops.crf_decode(emissions, *scores)
    if Label is not None:
        tags = ops.cast(_tags_of(op_name, emissions, Label, Length), "int64")
        path = ops.cast(path == tags, "int64")
    if Length is None:
        return as_column(view(path, Emission.shape[:1], Emission.lod))
    return padded(path, Emission.shape[1])
