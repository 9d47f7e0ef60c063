"""Op types that set a LoD, or repeat and regroup rows as one says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import current_site, whole_number
from lodflow_core.errors import LoDError, ShapeError, Site, plural
from lodflow_core.host import check_op, host_op, index_maps, size_op
from lodflow_core.ir import Symbol, SymbolicLoD
from lodflow_core.lod import Index, LoD, brief, frozen, offsets_of
from lodflow_core.primitives import require_rank, reshaped, subject, take_rows, to_host
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._lod import OneLevelResetSite, ResetSite, lod_of, origin_of


def _new_level(op_name: str, given: Any) -> Index:
    offsets = np.asarray(given, np.int64).reshape(-1)
    if len(offsets) == 0 or offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
        fix = "give offsets, which start at 0 and never fall"
        if len(offsets) and offsets.min() >= 0:
            fix += f"; if these are lengths, that is {brief(offsets_of(offsets))}"
        raise LoDError(
            f"{op_name}: {brief(offsets)} are not the offsets of sequences.", fix=f"{fix}."
        )
    return offsets


def _reset_outputs(op_name: str, site: Any, rows: Any, lent: Any, outer: Any, offsets: Any) -> Any:
    if lent is not None:
        return SymbolicLoD(lent.depth, rows)
    return SymbolicLoD(1 if outer is None else outer.depth and outer.depth + 1, rows)


@host_op("reset_lod", _reset_outputs)
def _reset_lod(
    op_name: str, site: Site | None, rows: int, lent: LoD | None, outer: LoD | None, offsets: Any
) -> LoD:
    """The levels of `lent`, or else those of `outer` and then `offsets`."""
    if lent is not None:
        levels = list(lent.offsets)
    elif offsets is None:
        raise LoDError(
            f"{op_name}: y has no LoD, and it does not hold integer offsets either.",
            fix="pass a y that has a LoD, or int32 offsets such as [0, 2, 5].",
        )
    else:
        levels = [*(() if outer is None else outer.offsets), _new_level(op_name, offsets)]
        if outer is not None and outer.rows != len(levels[-1]) - 1:
            raise LoDError(
                f"{op_name}: the new level has {plural(len(levels[-1]) - 1, 'sequence')}, but the "
                f"level above it counts {outer.rows}.",
                fix=f"give {outer.rows + 1} offsets, or replace the LoD with layers.lod_reset.",
            )
    if levels[-1][-1] != rows:
        raise LoDError(
            f"{op_name}: the new LoD covers {plural(int(levels[-1][-1]), 'row')}, but x "
            f"has {rows}.",
            f"Its last offsets are {brief(levels[-1])}." if lent is None else origin_of(lent, "y"),
            fix="make the last offset equal to the number of rows.",
        )
    if lent is not None and isinstance(lent.site, ResetSite):
        return lent  # errors point at the first reset
    kind = OneLevelResetSite if len(levels) == 1 else ResetSite
    return LoD._trusted(levels, site and kind(*site))


def _declare_reset(op: Operator) -> None:
    if op.input("Y"):
        depth = max(op.input_var("Y").lod_level, 1)
    else:
        depth = op.input_var("X").lod_level + 1 if op.attr("append") else 1
    x = op.input_var("X")
    op.output_var("Out").declare(shape=x.shape, dtype=x.dtype, lod_level=depth)


@operator("lod_reset", declare=_declare_reset)
def _lod_reset(
    X: Tensor, Y: Tensor | None = None, *, target_lod: Sequence[int] = (), append: bool = False
) -> Tensor:
    offsets = tuple(target_lod) if Y is None else None
    # Inside a loop, whether y has a LoD can be open; only int32 is then taken for offsets.
    if Y is not None and Y.dtype.kind == "i":
        is_offsets = Y.lod is None or (Y.lod.depth is None and Y.dtype == np.int32)
        offsets = to_host(Y) if is_offsets else None
    op_name, lent = "lod_append" if append else "lod_reset", None if Y is None else Y.lod
    lod = _reset_lod(op_name, current_site(), X.shape[0], lent, X.lod if append else None, offsets)
    return view(X, X.shape, lod)


@check_op("check_expansion")
def _check_expansion(
    op_name: str, names: tuple[str, str], rows: int, own: LoD | None, like: LoD, level: int
) -> None:
    if own is not None and own.depth > 1:
        raise LoDError(
            f"{op_name}: {names[0]} has a LoD of {own.depth} levels, but at most one is allowed.",
            origin_of(own, names[0]),
            fix="give it one level with layers.lod_reset, or use layers.sequence_expand_as.",
        )
    if not -1 <= level < like.depth:
        raise LoDError(
            f"{op_name}: ref_level is {level}, but {names[1]} has a LoD of "
            f"{plural(like.depth, 'level')}.",
            origin_of(like, names[1]),
            fix=f"use a level from 0 to {like.depth - 1}, or -1 for the last.",
        )
    count = rows if own is None else own.count()
    have = plural(count, "row" if own is None else "sequence")
    if count == like.count(level):
        return
    fix = "give x one row, or one sequence, for each sequence of y at that level."
    if isinstance(like.site, OneLevelResetSite):
        each = brief(np.arange(count + 1), 5)
        fix += (
            " If that lod_reset starts a beam search, the start ids and scores need two levels, "
            f"with one source and one prefix for each row: [{each}, {each}]."
        )
    raise LoDError(
        f"{op_name}: {names[0]} has {have}, but {names[1]} has "
        f"{plural(like.count(level), 'sequence')} at level {level % like.depth} of its LoD, which "
        f"has {plural(like.depth, 'level')}.",
        origin_of(like, names[1]),
        fix=fix,
    )


def _expanded_outputs(own: Any, like: Any, level: int) -> Any:
    return (Symbol(), SymbolicLoD(own.depth and 1))


@host_op("expanded_sequences", _expanded_outputs)
def _expanded_sequences(own: LoD | None, like: LoD, level: int) -> tuple[Index, LoD | None]:
    picked = _repeated_places(like, level)
    return (picked, None) if own is None else index_maps.picked_sequences(own, picked)


@host_op("repeated_places", lambda like, level: Symbol())
@index_maps.cached
def _repeated_places(like: LoD, level: int) -> Index:
    return frozen(np.repeat(np.arange(like.count(level)), like.lengths(level)))


@size_op("place_count")
def _place_count(places: Index) -> int:
    return len(places)


def _declare_expansion(op: Operator) -> None:
    x = op.input_var("X")
    lender = op.input_var("Y") if op.type == "sequence_expand_as" else x
    op.output_var("Out").declare(
        shape=(-1, *x.shape[1:]), dtype=x.dtype, lod_level=lender.lod_level
    )


@operator("sequence_expand", declare=_declare_expansion)
def _sequence_expand(X: Tensor, Y: Tensor, *, ref_level: int = -1) -> Tensor:
    like = lod_of("sequence_expand", Y, "y")
    names = subject(X, "x"), subject(Y, "y")
    _check_expansion("sequence_expand", names, X.shape[0], X.lod, like, ref_level)
    if X.lod is None:
        places = _repeated_places(like, ref_level)
        return take_rows(X, places, None, Y.shape[0] if ref_level == -1 else _place_count(places))
    places, lod = _expanded_sequences(X.lod, like, ref_level)
    return take_rows(X, places, lod, _place_count(places) if X.lod.depth is None else None)


@operator("sequence_expand_as", declare=_declare_expansion)
def _sequence_expand_as(X: Tensor, Y: Tensor) -> Tensor:
    like = lod_of("sequence_expand_as", Y, "y")
    names = subject(X, "x"), subject(Y, "y")
    _check_expansion("sequence_expand_as", names, X.shape[0], None, like, -1)
    return take_rows(X, index_maps.lod_row_ids(like), like, Y.shape[0])


@host_op("rescaled_lod", lambda lod, width, new_width: SymbolicLoD(lod.depth))
def _rescaled_lod(lod: LoD, width: int, new_width: int) -> LoD:
    sizes = lod.lengths() * width
    if (sizes % new_width).any():
        at = int(np.argmax(sizes % new_width != 0))
        raise ShapeError(
            f"sequence_reshape: sequence {at} holds {plural(int(sizes[at]), 'value')}, which do "
            f"not fill rows of {new_width}.",
            fix="choose a new_dim that divides every sequence's length times its width.",
        )
    return index_maps.derive([*lod.offsets[:-1], offsets_of(sizes // new_width)], lod)


@operator("sequence_reshape")
def _sequence_reshape(X: Tensor, *, new_dim: int) -> Tensor:
    op_name = "sequence_reshape"
    require_rank(op_name, "the input", X, "rows", "width")
    lod = _rescaled_lod(
        lod_of(op_name, X), X.shape[1], whole_number(op_name, "new_dim", new_dim, 1)
    )
    return reshaped(X, (lod.rows, new_dim), lod)
