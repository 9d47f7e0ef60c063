"""LoD: the nested offsets that divide packed rows into sequences."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate, pairwise
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lodflow_core.errors import ArgumentTypeError, LoDError, Site, api, plural, user_site

Index = NDArray[np.int64]
_T = TypeVar("_T")

MAX_DEPTH = 32
_MAX_CHECKED_IN_PYTHON = 256


def frozen(array: ArrayLike) -> Index:
    """Return `array` as read-only int64, so that cached indices can be shared."""
    result = np.ascontiguousarray(array, dtype=np.int64)
    result.setflags(write=False)
    return result


def offsets_of(lengths: Any) -> Index:
    """Return 0 followed by the running sum of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def brief(values: Any, most: int = 8) -> str:
    """Format a list of numbers, leaving out the middle of a long one."""
    items = [str(value) for value in values[: most + 1]]
    if len(values) > most:
        items = [*items[: most - 2], "...", str(values[-1])]
    return f"[{', '.join(items)}]"


def _has_axes(item: object) -> bool:
    return getattr(item, "ndim", 1) > 0 and not isinstance(item, str | bytes)


def _parse_levels(given: Any, argument: str) -> list[Index]:
    """Read one flat list of whole numbers, or a list of such lists."""
    example = "[0, 3, 5]" if argument == "offsets" else "[3, 2]"
    fix = (
        f"give the {argument} as a list of whole numbers, such as {example}, "
        "or one such list a level."
    )
    if getattr(given, "lod", None) is not None:  # a tensor made from one list a level
        given = given.tolist()
    elif hasattr(given, "__array__"):
        given = np.asarray(given)
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | dict | set):
        given = list(given)
    if not isinstance(given, list | np.ndarray) or getattr(given, "ndim", 1) == 0:
        raise LoDError(f"LoD: the {argument} are {given!r:.60}, not a list.", fix=fix)
    is_nested = len(given) > 0 and isinstance(given[0], Iterable) and _has_axes(given[0])
    if is_nested and len(given) > MAX_DEPTH:
        raise LoDError(f"LoD: {len(given)} levels are more than the limit of {MAX_DEPTH}.", fix=fix)
    levels = []
    for number, level in enumerate(given if is_nested else [given]):
        try:
            array = np.asarray(level)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise LoDError(
                f"LoD: level {number} of the {argument} is not a flat list of whole numbers.",
                fix=fix,
            )
        levels.append(array.astype(np.int64))
    return levels


def _single_level(given: Any) -> list[int] | None:
    """`given` if it is one short list of ints, which Python checks faster than NumPy; else None."""
    if type(given) is list and len(given) == 1 and type(given[0]) is list:
        given = given[0]
    is_short = type(given) is list and 0 < len(given) <= _MAX_CHECKED_IN_PYTHON
    return given if is_short and set(map(type, given)) == {int} else None


def _check_offsets(levels: list[Index]) -> None:
    for number, level in enumerate(levels):
        if len(level) == 0 or level[0] != 0:
            raise LoDError(
                f"LoD: the offsets of level {number}, {brief(level)}, do not start at 0.",
                fix="if these are lengths, pass them as lengths= or use LoD.from_lengths.",
            )
        drops = np.flatnonzero(level[1:] < level[:-1])
        if len(drops):
            at = drops[0]
            raise LoDError(
                f"LoD: the offsets of level {number}, {brief(level)}, fall from {level[at]} to "
                f"{level[at + 1]} at position {at + 1}.",
                fix="offsets never decrease; if these are lengths, pass them as lengths=.",
            )
    for number, (outer, inner) in enumerate(pairwise(levels)):
        if outer[-1] != len(inner) - 1:
            raise LoDError(
                f"LoD: level {number} holds {plural(int(outer[-1]), 'sequence')} in all, but level "
                f"{number + 1} describes {len(inner) - 1}.",
                fix="an outer level counts the sequences of the next level, not rows.",
            )


class LoD:
    """Immutable nested offsets, compared by value.

    Level 0 is the outermost. Each level's offsets index the sequences of the next level, and the
    last level's index rows: `LoD([[0, 2, 3], [0, 1, 1, 4]])` is two documents of two sentences
    and one, over 4 rows. A flat list is one level. Negative levels count from the innermost.

    >>> lod = LoD([[0, 2, 3], [0, 1, 1, 4]])
    >>> lod.depth, lod.rows, lod.lengths().tolist(), lod.lengths(0).tolist()
    (2, 4, [1, 0, 3], [2, 1])
    """

    __slots__ = ("_derived", "_levels", "_rows", "site")
    __iter__ = None  # or `__getitem__` would make it look iterable
    _derived: dict[Hashable, Any]
    _levels: tuple[Index, ...]
    _rows: int
    site: Site | None

    @api
    def __init__(self, offsets: Any) -> None:
        level = _single_level(offsets)
        if level and level[0] == 0 and level[-1] < 2**62 and level == sorted(level):
            self._fill([level], user_site(2))  # past this method and its `api`
            return
        levels = list(offsets.offsets) if isinstance(offsets, LoD) else None
        levels = levels or _parse_levels(offsets, "offsets")
        _check_offsets(levels)
        self._fill(levels, user_site())

    def _fill(self, levels: Iterable[Any], site: Site | None) -> None:
        self._levels = tuple(map(frozen, levels))
        self._rows = int(self._levels[-1][-1])
        self._derived = {}
        self.site = site

    @staticmethod
    def _trusted(levels: Iterable[Any], site: Site | None) -> LoD:
        """Build from offsets that are valid by construction."""
        lod = LoD.__new__(LoD)
        lod._fill(levels, site)
        return lod

    @staticmethod
    @api
    def from_lengths(lengths: Any) -> LoD:
        """Build from each sequence's length: one flat list, or one list a level."""
        if (short := _single_level(lengths)) and min(short) >= 0 and sum(short) < 2**62:
            return LoD._trusted([[0, *accumulate(short)]], user_site())
        levels = _parse_levels(lengths, "lengths")
        for number, level in enumerate(levels):
            if len(level) and level.min() < 0:
                at = int(np.argmax(level < 0))
                raise LoDError(
                    f"LoD: sequence {at} of level {number} has the length {level[at]}.",
                    fix="lengths are 0 or more.",
                )
            if level.sum(dtype=np.float64) >= 2**62:
                raise LoDError(
                    f"LoD: the lengths of level {number}, {brief(level)}, are too large to add up.",
                    fix="make the lengths add up to the number of rows.",
                )
        offsets = [offsets_of(level) for level in levels]
        _check_offsets(offsets)
        return LoD._trusted(offsets, user_site())

    @property
    def offsets(self) -> tuple[Index, ...]:
        """One read-only int64 array a level, each of shape [sequences + 1]."""
        return self._levels

    @property
    def depth(self) -> int:
        """The number of levels."""
        return len(self._levels)

    @property
    def rows(self) -> int:
        """The number of packed rows."""
        return self._rows

    def _level(self, level: int) -> int:
        if type(level) is int and -(depth := len(self._levels)) <= level < depth:
            return level % depth
        is_whole = isinstance(level, int | np.integer) and not isinstance(level, bool)
        if not is_whole or not -self.depth <= level < self.depth:
            raise LoDError(
                f"LoD: there is no level {level!r:.40} in a LoD of {plural(self.depth, 'level')}.",
                fix=f"use a level from 0 to {self.depth - 1}, or -1 for the innermost.",
            )
        return int(level) % self.depth

    def derived(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Return `make()`, computed once for this LoD. Backends keep device copies here."""
        if key not in self._derived:  # most are asked for once, and a KeyError takes long
            self._derived[key] = make()
        return self._derived[key]

    @api
    def count(self, level: int = -1) -> int:
        """The number of sequences at `level`."""
        return len(self._levels[self._level(level)]) - 1

    @api
    def lengths(self, level: int = -1) -> Index:
        """Each sequence's length at `level`, in items of the next level: int64 [sequences]."""
        offsets = self._levels[level := self._level(level)]
        return self.derived(("lengths", level), lambda: frozen(offsets[1:] - offsets[:-1]))

    @api
    def longest(self, level: int = -1) -> int:
        """The greatest length at `level`; 0 if there is no sequence."""
        if len(offsets := self._levels[level := self._level(level)]) == 2:
            return int(offsets[1])
        return self.derived(("longest", level), lambda: int(self.lengths(level).max(initial=0)))

    @api
    def row_offsets(self, level: int = -1) -> Index:
        """The row at which each sequence of `level` starts: int64 [sequences + 1]."""
        level = self._level(level)
        if level == self.depth - 1:
            return self._levels[level]
        return self.derived(
            ("row_offsets", level), lambda: frozen(self.row_offsets(level + 1)[self._levels[level]])
        )

    @api
    def row_ids(self, level: int = -1) -> Index:
        """For each row, the sequence of `level` that holds it: int64 [rows]."""

        def make() -> Index:
            offsets = self.row_offsets(level)
            return frozen(np.repeat(np.arange(len(offsets) - 1), offsets[1:] - offsets[:-1]))

        return self.derived(("row_ids", self._level(level)), make)

    @api
    def positions(self, level: int = -1) -> Index:
        """For each row, its position among the rows of its sequence at `level`: int64 [rows]."""

        def make() -> Index:
            offsets, rows = self.row_offsets(level), np.arange(self.rows)
            return frozen(rows if len(offsets) == 2 else rows - offsets[self.row_ids(level)])

        return self.derived(("positions", self._level(level)), make)

    def tolist(self) -> list[list[int]]:
        """The offsets as nested Python lists."""
        return [level.tolist() for level in self._levels]

    def _bytes(self) -> tuple[bytes, ...]:
        return self.derived("bytes", lambda: tuple(level.tobytes() for level in self._levels))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LoD):
            return NotImplemented
        return self is other or self._bytes() == other._bytes()

    def __hash__(self) -> int:
        return hash(self._bytes())

    @api
    def __getitem__(self, level: object) -> NoReturn:
        raise ArgumentTypeError(
            "A LoD is not a list.", fix="use .offsets[level], .lengths(level), .depth or .tolist()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LoD._trusted, (self._levels, self.site)

    def __repr__(self) -> str:
        return f"LoD([{', '.join(brief(level, 12) for level in self._levels)}])"


def nest(rows: Any, lod: LoD | None) -> Any:
    """Cut a list or an array of rows into nested lists."""
    for offsets in reversed(lod.offsets if lod is not None else ()):
        rows = [rows[start:stop] for start, stop in pairwise(offsets.tolist())]
    return rows
