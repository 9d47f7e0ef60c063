"""`take` and `skip` after a shuffle, where a row must not move from one to the other."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lodflow_core.errors import DataError
from lodflow_core.lod import Index
from lodflow_datasets import config
from lodflow_datasets.pipeline.batching import Batching
from lodflow_datasets.pipeline.combinators import Repeat
from lodflow_datasets.pipeline.node import ENDLESS, Node, Resized, Run
from lodflow_datasets.pipeline.selection import RandomDraw, SamplerOrder, Shuffle, Slice

_MAX_BUFFER_ROWS = 1000


@dataclass
class Cuts:
    """The state shared by every `take` and `skip` of one shuffle."""

    seed: int  # taken once, so that seeding between `take` and `skip` moves no row
    # For each place of a cut, the orders in which its "take" and its "skip" were read.
    orders: dict[object, dict[str, set[object]]] = field(default_factory=dict)


_cuts: weakref.WeakKeyDictionary[Node, Cuts] = weakref.WeakKeyDictionary()


def _draws_again(node: Node) -> bool:
    return isinstance(node, RandomDraw) and node.replacement


def _repeats_shuffled_rows(steps: list[Node], shufflers: list[Node]) -> bool:
    """Whether shuffled rows repeat. A slice then only limits the length, and holds none out."""
    repeats = [node for node in steps if isinstance(node, Repeat) and node.times != 1]
    return any(a in b.walk() or b in a.walk() for a in repeats for b in shufflers)


def sliced(source: Node, skip: int = 0, take: int | None = None) -> Node:
    """Leave out the first `skip` rows, or keep the first `take`."""
    plain, steps = Slice(source, skip, take), list(source.walk())
    shufflers = [node for node in steps if node.reorders or isinstance(node, SamplerOrder)]
    is_whole = not skip and (take is None or take >= (source.size() or ENDLESS))
    if not shufflers or is_whole or _repeats_shuffled_rows(steps, shufflers):
        return plain
    cuts = _cuts.setdefault(shufflers[0], Cuts(config.get_seed()))
    if any(isinstance(node, Batching | SamplerOrder) or _draws_again(node) for node in steps):
        sides = cuts.orders.setdefault((source.salt, skip or take), {})
        return _LeakChecked(plain, "skip" if skip else "take", skip or take or 0, sides)
    return Holdout(plain, cuts, getattr(shufflers[0], "buffer_size", ENDLESS))


class _Wrapper(Resized):
    """A step that keeps its input's salt, so that it does not change a state's fingerprint."""

    keeps_positions = True

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.salt, self.packed = source.salt, source.packed


class _Frozen(_Wrapper):
    """The input in the same order in every epoch."""

    def __init__(self, source: Node, cuts: Cuts) -> None:
        super().__init__(source)
        self.random_access, self._cuts = source.random_access, cuts

    def count(self, run: Run) -> int:
        return self.input.count(run.frozen(self._cuts.seed))

    def origin(self, run: Run, position: int) -> int | None:
        return self.input.origin(run.frozen(self._cuts.seed), position)

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        return self.input.read(run.frozen(self._cuts.seed), chunks)

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        return self.input.stream(run.frozen(self._cuts.seed), start)


class Holdout(_Wrapper):
    """A slice that has the same rows in every epoch, in a new order."""

    def __init__(self, plain: Slice, cuts: Cuts, buffer_size: int) -> None:
        super().__init__(plain)
        self.random_access, self.cuts = plain.random_access, cuts
        size = ENDLESS if self.random_access else min(buffer_size, _MAX_BUFFER_ROWS)
        self._shuffled = Shuffle(_Frozen(plain, cuts), size)

    def _step(self, run: Run) -> Node:
        # An outer slice has frozen the run already. Do not reshuffle for it, so that
        # skip(a).take(n) holds exactly the rows that take(a) and skip(a + n) leave out.
        is_frozen = run == run.frozen(self.cuts.seed)
        return self.input if is_frozen or not run.holds_slices else self._shuffled

    def count(self, run: Run) -> int:
        return self._step(run).count(run)

    def origin(self, run: Run, position: int) -> int | None:
        return self._step(run).origin(run, position)

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        return self._step(run).read(run, chunks)

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        return self._step(run).stream(run, start)


class _LeakChecked(_Wrapper):
    """A slice of batches or of a sampler's draws, whose rows may change in each epoch.

    It raises once a `take` and a `skip` at the same position would share rows.
    """

    def __init__(self, plain: Slice, side: str, cut: int, sides: dict[str, set[object]]) -> None:
        super().__init__(plain)
        self.random_access = plain.random_access
        self._side, self._cut, self._sides = side, cut, sides

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        return self._checked(run, self.input.read(run, chunks))

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        return self._checked(run, self.input.stream(run, start))

    def _checked(self, run: Run, items: Iterator[Any]) -> Iterator[Any]:
        first = next(items, None)  # a sampler has now been asked
        if first is not None:
            if not run.is_preview:
                self._note_order(run)
            yield first
            yield from items

    def _note_order(self, run: Run) -> None:
        steps = list(self.walk())
        order = (
            any(node.reorders for node in steps) and run.order_key,
            any(map(_draws_again, steps)) and self._side,
            *(node.first_indices for node in steps if isinstance(node, SamplerOrder)),
        )
        self._sides.setdefault(self._side, set()).add(order)
        if len(self._sides) == 2 and len(set().union(*self._sides.values())) > 1:
            raise DataError(
                f"take({self._cut}) and skip({self._cut}) would share rows, since the batches or "
                "the sampler before them deal the rows anew in each epoch.",
                fix="divide the rows first, with split() or two samplers, and batch each part.",
            )
