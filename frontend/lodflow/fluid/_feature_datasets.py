"""A propeller dataset as the input of a Fluid program."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid._readers.epochs import with_user_frames
from lodflow.fluid.reader import as_dygraph_values, by_place, place_count
from lodflow_core.errors import ArgumentError
from lodflow_core.tensor import Tensor
from lodflow_datasets.text.view import FeatureDataset
from lodflow_datasets.values import lod_of
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor


def is_active() -> bool:
    return in_dygraph_mode() or "paddle.fluid" in sys.modules


def _names(dataset: FeatureDataset) -> list[str]:
    if dataset.name is None:
        raise ArgumentError(
            "This dataset has no name, from which the inputs of a static program take theirs.",
            fix="set dataset.name = 'train'.",
        )
    return [f"{dataset.name}_placeholder_{at}" for at in range(len(dataset.get_col_names()))]


def placeholders(dataset: FeatureDataset) -> list[Variable]:
    block, names = default_main_program().global_block(), _names(dataset)
    if not all(map(block.has_var, names)):
        shapes = dataset._shapes or [[-1] * max(len(each), 1) for each in dataset.data_shapes]
        lods = [lod_of(value) for row in dataset._first_rows(1) for value in row]
        for name, shape, dtype, lod in zip(names, shapes, dataset.data_types, lods, strict=True):
            layers.data(name, shape, False, dtype, 0 if lod is None else lod.depth)
    return [block.var(name) for name in names]


def _numeric(row: list[Any]) -> list[Tensor]:
    for at, value in enumerate(row):
        if type(value) is not Tensor:
            raise ArgumentError(
                f"Column {at} of this dataset holds text, which Fluid cannot take.",
                fix="turn it into ids or drop it, with map, before start().",
            )
    return [value if value.ndim else Tensor.wrap(value.numpy().reshape(1)) for value in row]


def start(dataset: FeatureDataset, places: Any) -> Iterator[Any]:
    count, rows = place_count("start", places), map(_numeric, iter(dataset._tensors()))
    if in_dygraph_mode():
        return with_user_frames(map(as_dygraph_values, rows))
    names = _names(dataset)
    feeds = (dict(zip(names, map(LoDTensor.of, row), strict=True)) for row in rows)
    return with_user_frames(by_place(feeds, count, drop_last=True))
