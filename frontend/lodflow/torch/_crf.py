"""A CRF layer with the interface of pytorch-crf."""

from __future__ import annotations

from typing import Any

import torch

from lodflow.torch._checks import INTEGERS, checked, widened
from lodflow.torch._layouts import (
    Batch,
    as_batch,
    count_of,
    is_ragged,
    packing_of,
    require_row_axes,
)
from lodflow.torch._library import Call, Operator, Tensors
from lodflow_core.base import flag, whole_number
from lodflow_core.errors import ArgumentError, LoDError, ShapeError, api
from lodflow_core.lod import brief
from lodflow_ops import functional as ops

_REDUCTIONS = ("none", "sum", "mean", "token_mean")


def _log_likelihood(call: Call, layout: str, tags_layout: str, reduction: str) -> Tensors:
    """The values are emissions, transitions, start and end; the indices those of two batches."""
    *indices, given = call.indices
    packing = own = packing_of("CRF", layout, call.values[0], indices[:2])
    if tags_layout:
        own = packing_of("CRF", tags_layout, given, indices[2:])
    if own.lod != packing.lod:
        raise LoDError(
            f"CRF: the emissions have the lengths {brief(packing.lod.lengths())}, but the tags "
            f"{brief(own.lod.lengths())}.",
            fix="give one tag for each row of emissions.",
        )
    tags, scores = call.tape.read(-1, given, False, own), map(call.read, (1, 2, 3))
    loss = ops.crf_loss(
        call.read(0, packing), tags, *scores, reduction="none" if reduction == "none" else "sum"
    )
    count = {"mean": packing.lod.count(), "token_mean": packing.lod.rows}.get(reduction, 1)
    return [call.tape.write(-loss if count <= 1 else loss / -count)]


def _shapes(values: Tensors, indices: Any, layout: str, tags_layout: str, reduction: str) -> Any:
    return [(count_of(layout, values[0], indices[:2]),) if reduction == "none" else ()]


LOG_LIKELIHOOD = Operator(
    "crf", "str layout, str tags_layout, str reduction", _log_likelihood, _shapes
)


class CRF(torch.nn.Module):
    """A linear-chain conditional random field, with pytorch-crf's arguments and parameters.

    Emissions are padded, [steps, batch, num_tags] or with `batch_first` [batch, steps, num_tags],
    and `mask` is true at each real item. They may also be a jagged tensor, a PackedSequence, or
    rows [rows, num_tags] with `offsets` [batch + 1]. What is masked is skipped wherever it lies,
    and its tags are not read. An empty sequence has the log-likelihood 0.
    """

    @api
    def __init__(
        self, num_tags: int, batch_first: bool = False, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_tags = tags = whole_number("CRF", "num_tags", num_tags, 1)
        self.batch_first = flag("CRF", "batch_first", batch_first)
        self.start_transitions, self.end_transitions, self.transitions = (
            torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            for shape in ((tags,), (tags,), (tags, tags))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw every score uniformly between -0.1 and 0.1."""
        for scores in (self.start_transitions, self.end_transitions, self.transitions):
            torch.nn.init.uniform_(scores, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}" + ", batch_first=True" * self.batch_first

    def _operands(self, emissions: Any, mask: Any, offsets: Any) -> tuple[Batch, Tensors]:
        role = "the tensor of emissions"
        batch = as_batch("CRF", role, emissions, offsets, mask, self.batch_first)
        values = [checked("CRF", role, widened(batch.values))]
        require_row_axes("CRF", role, batch, "tags")
        if batch.values.shape[-1] != self.num_tags:
            raise ShapeError(
                f"CRF: the emissions have {batch.values.shape[-1]} scores for each item, but there "
                f"are {self.num_tags} tags.",
                fix="give the layer before the CRF num_tags outputs.",
            )
        for name in ("transitions", "start_transitions", "end_transitions"):
            values.append(checked("CRF", name, getattr(self, name)))
        dtype = torch.promote_types(values[0].dtype, values[1].dtype)
        return batch, [x.to(dtype) for x in values]

    @api
    def forward(
        self,
        emissions: Any,
        tags: Any,
        mask: Any = None,
        reduction: str = "sum",
        *,
        offsets: Any = None,
    ) -> torch.Tensor:
        """The log-likelihood of `tags`, whose negative is the loss.

        `tags` has the form of `emissions` without the last axis. `reduction` is "sum", "mean",
        "token_mean", or "none" for [batch].
        """
        if reduction not in _REDUCTIONS:
            raise ArgumentError(
                f"CRF: there is no reduction {reduction!r}.", fix=f"use one of {_REDUCTIONS}."
            )
        batch, values = self._operands(emissions, mask, offsets)
        role, own = "the tensor of tags", Batch("", tags, (None, None), tags)
        if is_ragged(tags):
            own = as_batch("CRF", role, tags)
        shape = checked("CRF", role, own.values, INTEGERS).shape
        if len(shape) != 1 if own.layout else shape != batch.values.shape[:-1]:
            raise ShapeError(
                f"CRF: the tags are {tuple(shape)}, but the emissions {tuple(batch.values.shape)}.",
                fix="give the tags the shape of the emissions without its last axis.",
            )
        indices = *batch.indices, *own.indices, own.values
        return LOG_LIKELIHOOD(values, indices, batch.layout, own.layout, reduction)[0]

    @torch.compiler.disable
    @api
    def decode(self, emissions: Any, mask: Any = None, *, offsets: Any = None) -> list[list[int]]:
        """The best tags of each sequence, by Viterbi."""
        batch, values = self._operands(emissions, mask, offsets)
        call = Call(values, batch.indices, [False] * len(values))
        packing = packing_of("CRF", batch.layout, batch.values, batch.indices)
        return ops.crf_decode(call.read(0, packing), *map(call.read, (1, 2, 3))).tolist()
