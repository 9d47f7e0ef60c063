"""Losses that look at a few of very many classes: by sampling them, or along a tree."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow.fluid._arguments import known_sizes, require_variable
from lodflow.fluid.initializer import NumpyArrayInitializer
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable

__all__ = ["hsigmoid", "nce", "sampled_softmax_with_cross_entropy"]


_SAMPLERS = ("uniform", "log_uniform", "custom_dist")


def _width(op_name: str, role: str, x: Any) -> int:
    return known_sizes(op_name, require_variable(op_name, role, x), slice(1, 2))[0]


def alias_tables(custom_dist: Any, classes: int) -> dict[str, np.ndarray]:
    """The inputs from which Fluid's own `nce` samples, by Walker's method."""
    chances = np.asarray([] if custom_dist is None else custom_dist, np.float64)
    if chances.shape != (classes,) or not (chances >= 0).all() or not abs(chances.sum() - 1) < 1e-2:
        raise ArgumentError(
            f"nce: custom_dist is not a distribution over {classes} classes.",
            fix="give one chance for each class, summing to 1.",
        )
    shares, aliases = chances * classes / chances.sum(), np.full(classes, -1, np.int32)
    poor, rich = (np.flatnonzero(side).tolist() for side in (shares < 1, shares >= 1))
    while poor and rich:
        taker, giver = poor.pop(), rich.pop()
        aliases[taker] = giver
        shares[giver] -= 1 - shares[taker]
        (poor if shares[giver] < 1 else rich).append(giver)
    return {
        "CustomDistProbs": chances.astype(np.float32),
        "CustomDistAlias": aliases,
        "CustomDistAliasProbs": np.where(aliases < 0, 1, shares).astype(np.float32),
    }


@api
def nce(
    input: Variable,
    label: Variable,
    num_total_classes: int,
    sample_weight: Variable | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    num_neg_samples: int | None = None,
    name: str | None = None,
    sampler: str = "uniform",
    custom_dist: Any = None,
    seed: int = 0,
    is_sparse: bool = False,
) -> Variable:
    """Noise-contrastive estimation for `input` [rows, width] and `label` [rows, n]: [rows, 1].

    The noise is 10 classes a row by default: "uniform", "log_uniform" or from "custom_dist".
    """
    width, classes = (
        _width("nce", "the input", input),
        whole_number("nce", "num_total_classes", num_total_classes, 2),
    )
    count = whole_number(
        "nce", "num_neg_samples", 10 if num_neg_samples is None else num_neg_samples, 1
    )
    kind = _SAMPLERS.index(one_of("nce", "sampler", sampler, _SAMPLERS))
    tables = alias_tables(custom_dist, classes) if sampler == "custom_dist" else {}
    helper, inputs = LayerHelper("nce", name=name), {"Input": input, "Label": label}
    inputs["Weight"] = helper.create_parameter(param_attr, [classes, width], input.dtype)
    inputs["Bias"] = helper.create_parameter(bias_attr, [classes, 1], input.dtype, is_bias=True)
    for slot, table in tables.items():
        start = NumpyArrayInitializer(table)
        inputs[slot] = helper.create_parameter(None, [classes], table.dtype, False, start, True)
    attrs = {"num_total_classes": classes, "num_neg_samples": count, "sampler": kind}
    attrs.update(seed=seed, is_sparse=is_sparse)
    outputs = "Cost SampleLogits SampleLabels"
    return helper.emit("nce", {**inputs, "SampleWeight": sample_weight}, attrs, outputs)[0] / (
        count + 1
    )


@api
def hsigmoid(
    input: Variable,
    label: Variable,
    num_classes: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    name: str | None = None,
    path_table: Variable | None = None,
    path_code: Variable | None = None,
    is_custom: bool = False,
    is_sparse: bool = False,
) -> Variable:
    """The hierarchical sigmoid loss of `input` [rows, width] and `label` [rows, 1]: [rows, 1].

    The tree is complete and binary. With `is_custom` it has `num_classes` inner nodes, and each row
    gives its nodes in `path_table` and its turns in `path_code`, both padded with -1.
    """
    width = _width("hsigmoid", "the input", input)
    classes = whole_number("hsigmoid", "num_classes", num_classes, 1 if is_custom else 2)
    if {path_table is not None, path_code is not None} != {bool(is_custom)}:
        raise ArgumentError(
            "hsigmoid: a tree of your own needs is_custom=True, path_table and path_code.",
            fix="give all three, or none.",
        )
    helper, nodes = (
        LayerHelper("hierarchical_sigmoid", name=name),
        classes if is_custom else classes - 1,
    )
    weight = helper.create_parameter(param_attr, [nodes, width], input.dtype)
    bias = helper.create_parameter(bias_attr, [nodes, 1], input.dtype, is_bias=True)
    inputs = {"X": input, "W": weight, "Bias": bias, "Label": label}
    outputs = {slot: helper.temporary(input.dtype) for slot in ("Out", "PreOut")}
    helper.write(
        "hierarchical_sigmoid",
        {**inputs, "PathTable": path_table, "PathCode": path_code},
        {**outputs, "W_Out": helper.temporary(input.dtype, True)},
        {"num_classes": classes, "is_sparse": bool(is_sparse and is_custom)},
    )
    return outputs["Out"]


@api
def sampled_softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    num_samples: int,
    num_true: int = 1,
    remove_accidental_hits: bool = True,
    use_customized_samples: bool = False,
    customized_samples: Variable | None = None,
    customized_probabilities: Variable | None = None,
    seed: int = 0,
) -> Variable:
    """The softmax loss over each row's `num_true` labels and `num_samples` drawn classes.

    `logits` is [rows, classes], `label` [rows, num_true] and the result [rows, 1].
    """
    op_name, helper = "sampled_softmax_with_cross_entropy", LayerHelper("sample_logits")
    width = whole_number(op_name, "num_true", num_true, 1) + whole_number(
        op_name, "num_samples", num_samples, 1
    )
    if _width(op_name, "label", label) != num_true:
        raise ArgumentError(
            f"{op_name}: the label has the shape {tuple(label.shape)}, but num_true is {num_true}.",
            fix="set num_true to the number of labels a row.",
        )
    inputs: dict[str, Any] = {"Logits": logits, "Labels": label}
    if use_customized_samples:
        inputs.update(
            CustomizedSamples=customized_samples, CustomizedProbabilities=customized_probabilities
        )
    attrs = {
        "num_samples": num_samples,
        "seed": seed,
        "remove_accidental_hits": remove_accidental_hits,
    }
    attrs["use_customized_samples"] = use_customized_samples
    slots = ("Samples", "Probabilities", "SampledLogits", "SampledLabels", "LogitsDim", "LabelsDim")
    # Fluid's op writes samples that were given back where they came from.
    outputs = {slot: inputs.get(f"Customized{slot}") for slot in slots}
    outputs = {slot: helper.temporary(None) if x is None else x for slot, x in outputs.items()}
    helper.write("sample_logits", inputs, outputs, attrs)
    scores, places = outputs["SampledLogits"], outputs["SampledLabels"]
    each = helper.emit("one_hot_v2", {"X": places}, {"depth": width}, stop_gradient=True)
    wanted = helper.emit("reduce_sum", {"X": each}, {"dim": [1]}, stop_gradient=True)
    scored = {"Logits": scores, "Label": wanted.astype(logits.dtype)}
    return (
        helper.emit("softmax_with_cross_entropy", scored, {"soft_label": True}, "Softmax Loss")[1]
        / num_true
    )
