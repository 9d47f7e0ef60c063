"""The CRF, greedy CTC decoding, chunk evaluation, and backtracing of beams."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import whole_numbers, width_of
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers.nn._reductions import topk
from lodflow.fluid.layers.nn._shapes import squeeze
from lodflow.fluid.param_attr import ParamAttr, ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable

__all__ = ["chunk_eval", "crf_decoding", "ctc_greedy_decoder", "gather_tree", "linear_chain_crf"]


@api
def ctc_greedy_decoder(
    input: Variable,
    blank: int,
    input_length: Variable | None = None,
    padding_value: int = 0,
    name: str | None = None,
) -> Any:
    """The best class of each frame, with repeats merged and then blanks dropped.

    For `input` [frames, classes] with a LoD, returns ids [rows, 1] with a LoD. For [batch, steps,
    classes] with `input_length`, returns padded ids [batch, steps] and their lengths [batch, 1].
    """
    op_name = "ctc_greedy_decoder"
    helper = LayerHelper(op_name, name=name)
    attrs = {"merge_repeated": True, "blank": whole_number(op_name, "blank", blank, None)}
    best = topk(input, 1)[1]
    if input_length is None:
        return helper.emit("ctc_align", {"Input": best}, attrs, "Output")
    attrs["padding_value"] = whole_number(op_name, "padding_value", padding_value, None)
    inputs = {"Input": squeeze(best, [2]), "InputLength": input_length}
    return helper.emit("ctc_align", inputs, attrs, "Output OutputLength")


@api
def linear_chain_crf(
    input: Variable,
    label: Variable,
    param_attr: ParamAttrLike = None,
    length: Variable | None = None,
) -> Variable:
    """The negative log-likelihood of each sequence's tags under a CRF: [sequences, 1].

    `input` is [rows, tags] and `label` [rows, 1] with a LoD; or, with `length`, [batch, steps,
    tags] and [batch, steps]. The weight [2 + tags, tags] holds the start scores, the end scores
    and then the transitions (from, to).
    """
    op_name = "linear_chain_crf"
    helper, tags = LayerHelper(op_name), width_of(op_name, input)
    weight = helper.create_parameter(param_attr, [tags + 2, tags], input.dtype)
    inputs = {"Emission": input, "Transition": weight, "Label": label, "Length": length}
    return helper.emit(op_name, inputs, outputs="Alpha EmissionExps TransitionExps LogLikelihood")[
        3
    ]


@api
def crf_decoding(
    input: Variable,
    param_attr: ParamAttrLike,
    label: Variable | None = None,
    length: Variable | None = None,
) -> Variable:
    """The best tags under the CRF weight that `param_attr` names: int64 [rows, 1].

    With `length` the result is [batch, steps], padded with 0. With `label` it is 1 where the best
    tag agrees with the label, and 0 elsewhere.
    """
    helper, name = (
        LayerHelper("crf_decoding"),
        getattr(ParamAttr._to_attr(param_attr), "name", None),
    )
    if name is None:
        raise ArgumentError(
            "crf_decoding: param_attr has no name, so it does not say which weight to decode with.",
            fix="pass ParamAttr(name='crfw') both here and to linear_chain_crf.",
        )
    weight = helper.get_parameter(name)
    inputs = {"Emission": input, "Transition": weight, "Label": label, "Length": length}
    return helper.emit("crf_decoding", inputs, outputs="ViterbiPath", dtype="int64")


@api
def chunk_eval(
    input: Variable,
    label: Variable,
    chunk_scheme: str,
    num_chunk_types: int,
    excluded_chunk_types: Any = None,
    seq_length: Variable | None = None,
) -> tuple[Variable, ...]:
    """Precision, recall and F1, and the numbers of guessed, true and correct chunks; each is [1].

    The tags are [rows, 1] with a LoD, or [batch, steps] with `seq_length`. Under `chunk_scheme`
    ("IOB", "IOE", "IOBES" or "plain"), a label is type * tags per type + tag, and the next number
    stands for outside.
    """
    op_name = "chunk_eval"
    excluded = [] if excluded_chunk_types is None else excluded_chunk_types
    attrs = {
        "chunk_scheme": chunk_scheme,
        "num_chunk_types": whole_number(op_name, "num_chunk_types", num_chunk_types),
        "excluded_chunk_types": whole_numbers(op_name, "excluded_chunk_types", excluded),
    }
    inputs = {"Inference": input, "Label": label, "SeqLength": seq_length}
    slots = "Precision Recall F1-Score NumInferChunks NumLabelChunks NumCorrectChunks"
    return LayerHelper(op_name).emit(op_name, inputs, attrs, slots)


@api
def gather_tree(ids: Variable, parents: Variable) -> Variable:
    """Each final beam's ids, found by following `parents` back. All are [steps, batch, beams]."""
    return LayerHelper("gather_tree").emit("gather_tree", {"Ids": ids, "Parents": parents})
