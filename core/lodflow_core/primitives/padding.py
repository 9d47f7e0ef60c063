"""Between packed rows and padded arrays."""

from __future__ import annotations

from typing import Any

from lodflow_core.dispatch.replay import replayed
from lodflow_core.errors import ArgumentError, LoDError, ShapeError, api
from lodflow_core.host import index_maps
from lodflow_core.host.sizes import check_same_lod, merge_lods, product, require, require_level
from lodflow_core.ir.values import AnyLoD, SymbolicLoD
from lodflow_core.lod import LoD
from lodflow_core.primitives.elementwise import where
from lodflow_core.primitives.inputs import as_size, as_tensor, given_lod, index_tensor
from lodflow_core.primitives.rows import take, take_rows
from lodflow_core.primitives.segments import sequence_input
from lodflow_core.primitives.shapes import reshaped, stretchable
from lodflow_core.tensor import SizeLike, Tensor, TensorLike
from lodflow_core.tracing.builder import view


def _padded_index(op_name: str, x: TensorLike, length: Any, level: int) -> tuple[Tensor, Tensor]:
    x, level = sequence_input(op_name, x, level)
    lod = index_maps.segments(x.lod) if level == -1 else index_maps.levels(x.lod, level, None)
    sizes = [lod.longest(each) for each in range(known_depth(op_name, lod))]
    if length is not None:
        longest, sizes[0] = sizes[0], as_size(op_name, "length", length)
        require(
            longest <= sizes[0],
            lambda: ShapeError(
                f"{op_name}: length is {sizes[0]}, but a sequence has {longest} items.",
                fix="raise it, leave it out, or cut first with ops.sequence_slice(..., clip=True).",
            ),
        )
    index = index_tensor(index_maps.padded_rows(lod, *sizes), lod.count(0), *sizes)
    return x, view(index, index.shape, index_maps.levels(x.lod, 0, level))


def known_depth(op_name: str, lod: AnyLoD) -> int:
    """The number of levels of `lod`, which must not vary at run time."""
    if lod.depth is None:
        raise LoDError(
            f"{op_name}: the depth of this LoD changes while the program runs.",
            fix="use level=-1, or give the tensor a LoD of one depth in every step and branch.",
        )
    return lod.depth


@replayed
def sequence_pad(
    x: TensorLike, value: TensorLike = 0, *, length: SizeLike | None = None, level: int = -1
) -> Tensor:
    """Pad the sequences of `level` with `value`: [rows, ...] to [sequences, length, ...].

    `length` is the longest by default. Levels inside `level` each add a further axis, and those
    outside stay as the LoD.
    """
    x, index = _padded_index("sequence_pad", x, length, level)
    padded = take(x, index)
    if isinstance(value, int | float) and value == 0:
        return padded
    real = reshaped(index >= 0, (*index.shape, *(1,) * (x.ndim - 1)))
    return where(real, padded, stretchable("sequence_pad", "value", value, padded))


@api
def sequence_mask(x: TensorLike, *, length: SizeLike | None = None, level: int = -1) -> Tensor:
    """bool [sequences, length]: true where `sequence_pad` puts a real row."""
    return _padded_index("sequence_mask", x, length, level)[1] >= 0


@api
def sequence_unpad(padded: TensorLike, lengths: Any) -> Tensor:
    """Pack `padded` [sequences, length, ...] into [rows, ...]: the reverse of `sequence_pad`.

    `lengths` is [sequences], or one list a level for several padded axes, or the result's whole
    LoD. A LoD of `padded` stays as the outer levels.
    """
    op_name = "sequence_unpad"
    padded = as_tensor(op_name, padded, dense=True)
    outer = padded.lod
    if isinstance(lengths, Tensor):
        outer, lengths = merge_lods(op_name, outer, lengths.lod), lengths.values
    is_lod = isinstance(lengths, LoD | SymbolicLoD)
    lod = lengths if is_lod else given_lod(op_name, lengths=lengths)
    if lod is None:
        raise ArgumentError(f"{op_name}: lengths is None.", fix="give each sequence's length.")
    if outer is not None and is_lod:
        skipped = known_depth(op_name, outer)
        require_level(op_name, "the LoD given as lengths", lod, skipped)
        check_same_lod(op_name, outer, index_maps.levels(lod, 0, skipped))
        lod = index_maps.levels(lod, skipped, None)
    depth = known_depth(op_name, lod)
    need = (lod.count(0), *(lod.longest(level) for level in range(depth)))
    fits = padded.ndim > depth and padded.shape[0] == need[0]
    for have, longest in zip(padded.shape[1:], need[1:], strict=False):
        fits = fits & (longest <= have)
    require(
        fits,
        lambda: ShapeError(
            f"{op_name}: the lengths need a padded shape of {need}, but it is {padded.shape}.",
            fix="give one length for each sequence, none above the padded length.",
        ),
    )
    lead = padded.shape[: depth + 1]
    flat = reshaped(padded, (product(lead), *padded.shape[depth + 1 :]))
    whole = lod if outer is None else index_maps.nested_lods(outer, lod)
    return take_rows(flat, index_maps.padded_places(lod, *lead[1:]), whole, lod.rows)
