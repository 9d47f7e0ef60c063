"""CTC loss and the edit distance, on LoD and padded batches."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import whole_numbers
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers import sequence_lod
from lodflow_core.base import whole_number
from lodflow_core.errors import api
from lodflow_fluid.graph.variable import Variable

__all__ = ["edit_distance", "warpctc"]


@api
def warpctc(
    input: Variable,
    label: Variable,
    blank: int = 0,
    norm_by_times: bool = False,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> Variable:
    """The CTC loss -log p(label) of each sequence: [sequences, 1].

    `input` holds raw logits [frames, classes] and `label` ids [rows, 1], both with a LoD; or, with
    the two lengths, [steps, batch, classes] and [batch, longest label]. `norm_by_times` divides
    the gradient, and not the loss, by the number of frames. A label that cannot fit is an error.
    """
    inputs = {
        "Logits": input,
        "Label": label,
        "LogitsLength": input_length,
        "LabelLength": label_length,
    }
    attrs = {"blank": whole_number("warpctc", "blank", blank), "norm_by_times": norm_by_times}
    return LayerHelper("warpctc").emit("warpctc", inputs, attrs, "Loss WarpCTCGrad")[0]


@api
def edit_distance(
    input: Variable,
    label: Variable,
    normalized: bool = True,
    ignored_tokens: Any = None,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> tuple[Variable, Variable]:
    """The edit distance of each pair of sequences, float32 [sequences, 1], and their number [1].

    Both hold ids [rows, 1] with a LoD, or [batch, steps] with the two lengths. `ignored_tokens`
    are removed from both, and `normalized` then divides by the label's length.
    """
    op_name = "edit_distance"
    helper = LayerHelper(op_name)
    tokens = (
        [] if ignored_tokens is None else whole_numbers(op_name, "ignored_tokens", ignored_tokens)
    )
    inputs: dict[str, Any] = {
        "Hyps": input,
        "Refs": label,
        "HypsLength": input_length,
        "RefsLength": label_length,
    }
    for slot in ("Hyps", "Refs") if tokens else ():
        ids, lengths = inputs[slot], inputs.pop(f"{slot}Length")
        ids = ids if lengths is None else sequence_lod.sequence_unpad(ids, lengths)
        inputs[slot] = helper.emit("sequence_erase", {"X": ids}, {"tokens": tokens})
    return helper.emit(op_name, inputs, {"normalized": normalized}, "Out SequenceNum")
