"""Making LoDTensors from arrays and lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentTypeError, LoDError, api
from lodflow_core.lod import LoD, brief
from lodflow_core.primitives import from_data
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.lod_tensor import LoDTensorArray as LoDTensorArray
from lodflow_fluid.places import Place

__all__ = ["create_lod_tensor", "create_random_int_lodtensor"]


@api
def create_lod_tensor(data: Any, recursive_seq_lens: Any, place: Place | None = None) -> LoDTensor:
    """A LoDTensor of `data` [rows, ...], divided by lengths, one list a level.

    `data` may also be a list of sequences, whose items become rows of shape [1].
    """
    holder = LoDTensor()
    if isinstance(data, list | tuple):
        lod = LoD.from_lengths(recursive_seq_lens)
        given = [len(each) if hasattr(each, "__len__") else None for each in data]
        if given != lod.lengths().tolist():
            raise LoDError(
                f"create_lod_tensor: the sequences in the data have the lengths {brief(given)}, "
                f"but {brief(lod.lengths())} are given.",
                fix="give one list for each innermost sequence, or one array of all the rows.",
            )
        rows = [np.asarray(each) for each in data if len(each)] or [np.zeros(0, np.int64)]
        joined = np.asarray(from_data(rows, None, 1))
        data = joined.reshape(*joined.shape, 1) if joined.ndim == 1 else joined
    elif not hasattr(data, "__array__"):
        raise ArgumentTypeError(
            f"create_lod_tensor: the data is a {type(data).__name__}.",
            fix="give a NumPy array, a LoDTensor or a list of sequences.",
        )
    holder.set(data)
    holder.set_recursive_sequence_lengths(recursive_seq_lens)
    return holder


@api
def create_random_int_lodtensor(
    recursive_seq_lens: Any, base_shape: Sequence[int], place: Place, low: int, high: int
) -> LoDTensor:
    """int64 rows of `base_shape` from `low` to `high` inclusive, drawn from NumPy's generator."""
    rows = LoD.from_lengths(recursive_seq_lens).rows
    data = np.random.randint(low, high + 1, [rows, *base_shape]).astype(np.int64)
    return create_lod_tensor(data, recursive_seq_lens, place)
