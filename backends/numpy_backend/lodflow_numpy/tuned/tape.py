"""A tape: calls of compiled loops that run one after another, without Python between them.

It is written once for some weights, and serves any small number of rows. So each argument of a
loop is stored as `frame[slot] + rows * factor + constant`, where the frame holds one run's
addresses and sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, threads, workers
from lodflow_numpy.tuned.arrays import INT64, Array, Shape
from lodflow_numpy.tuned.jit.system import FLOAT, INTEGER, POINTER, native_form
from lodflow_numpy.tuned.table import FLOAT32

_BYTES, _CACHE_LINE = np.dtype(np.uint8), 64
_MAX_LIVE = 64  # buffers in use at once, each of which a new one is placed against
_ZERO, _SCRATCH, _ARENA = 0, workers.SCRATCH_SLOT, 2  # the first slots of a frame


class Unfit(Exception):
    """The weights, or one run's inputs, need the ops' own kernels."""


class Link(NamedTuple):
    """How an op is written to a tape: `write(tape, *inputs, **attrs)` returns its outputs.

    `inputs` has a letter for each of the op's inputs, and the last one repeats. "m" is a float32
    `Matrix`, and "g" a `Given` (or a literal). "w" is a weight as the kernel gets it (or None), and
    "W" one that is `Steady`, so that the tape may keep a packed copy.
    """

    inputs: str
    write: Callable[..., Any]
    accepts: Callable[..., Any] | None  # sees the inputs' types, as a kernel's does


LINKS: dict[str, Link] = {}


def link(name: str, inputs: str, accepts: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Register the decorated function as the op's `Link`. It must give its kernel's very bits."""

    def register(write: Callable[..., Any]) -> Callable[..., Any]:
        LINKS[name] = Link(inputs, write, accepts)
        return write

    return register


@dataclass(frozen=True)
class Word:
    """A size or an address that is known only when the tape runs."""

    slot: int = _ZERO
    factor: int = 0
    constant: int = 0


def per_row(factor: int, constant: int = 0) -> Word:
    """rows * factor + constant."""
    return Word(_ZERO, factor, constant)


ROWS = per_row(1)


@dataclass(frozen=True)
class Given:
    """An input that only `Tape.each_run` can read."""

    at: int


@dataclass(eq=False)
class _Buffer:
    shape: Shape  # of one row
    dtype: np.dtype
    slot: int = _ARENA
    factor: int = 0  # in the arena, it starts this many bytes a row in

    @property
    def row_bytes(self) -> int:
        return _aligned(math.prod(self.shape) * self.dtype.itemsize)


@dataclass(frozen=True)
class Matrix:
    """Some columns of the tape's rows. As a loop's argument, it is the address of the first."""

    buffer: _Buffer
    start: int
    width: int

    @property
    def spaced(self) -> tuple[Matrix, int]:
        """As `arrays.spaced_rows`."""
        return self, math.prod(self.buffer.shape)

    def columns(self, start: int, width: int) -> Matrix:
        if not 0 <= start <= start + width <= self.width:
            raise Unfit
        return Matrix(self.buffer, self.start + start, width)


@dataclass
class _Step:
    loop: Any
    unit: int
    words: Sequence[Any]  # the count, the work, and the loop's other arguments
    buffers: set[_Buffer] = field(init=False)

    def __post_init__(self) -> None:
        self.buffers = {x.buffer for x in self.words if isinstance(x, Matrix)}


def _aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def _offsets(rows: int, lod: LoD) -> tuple[Array, int]:
    offsets = arrays.offsets_over(lod, rows)
    return offsets, len(offsets) - 1


def _only_sequence(rows: int, lod: LoD) -> tuple[Array]:
    if len(offsets := arrays.offsets_over(lod, rows)) != 2:
        raise Unfit
    return (offsets,)


class Tape:
    """Links write to it, `finish` ends it, and then it is called for each run."""

    def __init__(self, has_few_rows: bool) -> None:
        self.has_few_rows = has_few_rows  # at most `gemm.FEW_ROWS`
        self._steps: list[_Step] = []
        self._waiting: _Step | None = None  # a whole step, for which another may yet come
        self._awaited: set[_Buffer] = set()  # what it writes
        self._seen: set[_Buffer] = set()
        self._kinds = [INTEGER, INTEGER, POINTER]
        self._derived: dict[Hashable, list[Word]] = {}
        self._derivations: list[tuple[Callable[..., Any], Sequence[Any]]] = []
        self._scratch, self._scratch_slots = Word(), list[int]()

    def each_run(self, kinds: str, function: Callable[..., Any], *arguments: Any) -> list[Word]:
        """Words for the results of `function(rows, *arguments)`, which every run calls once.

        `kinds` has "a" for each result that is an array, and "i" for each integer.
        """
        key = function, *(id(x) if isinstance(x, np.ndarray) else x for x in arguments)
        if key not in self._derived:
            self._derivations.append((function, arguments))
            self._derived[key] = [Word(len(self._kinds) + at) for at in range(len(kinds))]
            self._kinds += [POINTER if kind == "a" else INTEGER for kind in kinds]
        return self._derived[key]

    def number(self, x: Given | int) -> Word | int:
        """An integer input, which may be a literal."""
        return self.each_run("i", lambda rows, x: (x,), x)[0] if isinstance(x, Given) else x

    def offsets(self, lod: Given | LoD) -> list[Word]:
        """The offsets of the innermost sequences, and the number of those."""
        return self.each_run("ai", _offsets, lod)

    def only_sequence(self, lod: Given | LoD) -> Word:
        """The offsets of a LoD with one sequence. A run with more or fewer is `Unfit`."""
        return self.each_run("a", _only_sequence, lod)[0]

    def zeros(self, count: int) -> Word:
        """Floats that are zero as each run starts."""
        return self.each_run("a", lambda rows: (np.zeros(count, FLOAT32),))[0]

    def scratch(self, floats: Word | int) -> Word:
        """Memory for one thread's part of one step."""
        floats, most = floats if isinstance(floats, Word) else Word(constant=floats), self._scratch
        self._scratch = per_row(
            max(most.factor, floats.factor), max(most.constant, floats.constant)
        )
        if floats.slot not in (_ZERO, *self._scratch_slots):
            self._scratch_slots.append(floats.slot)
        return Word(_SCRATCH)

    def read(self, given: Given, width: int) -> Matrix:
        """The matrix that a run is given."""

        def dense(rows: int, x: Array) -> tuple[Array]:
            return (arrays.dense(x, FLOAT32, (rows, width)),)

        return Matrix(
            _Buffer((width,), FLOAT32, self.each_run("a", dense, given)[0].slot), 0, width
        )

    def new(self, *shape: int, dtype: np.dtype = FLOAT32) -> Matrix:
        """A contiguous array [rows, *shape]. The first step that names it must write it."""
        return Matrix(_Buffer(shape, dtype), 0, math.prod(shape))

    @staticmethod
    def weight(x: Array | None, shape: Shape, dtype: np.dtype = FLOAT32) -> Array | None:
        """`x` itself, since a copy would miss an update in place."""
        if x is not None and not (x.dtype == dtype and x.shape == shape and x.flags.c_contiguous):
            raise Unfit
        return x

    def split(self, loop: Any, count: Word | int, work: Word, *rest: Any, unit: int = 1) -> None:
        """A step that is as `threads.run_range`."""
        self._steps.append(self._next(_Step(loop, unit, (count, work, *rest))))

    def whole(self, loop: Any, work: Word, *arguments: Any) -> None:
        """A step that cannot be split. Two that do not need each other run side by side."""
        seen, step = set(self._seen), _Step(loop, workers.WHOLE, (1, work, *arguments))
        self._next(step)
        if self._waiting is None:
            self._waiting, self._awaited = step, step.buffers - seen
        else:
            self._waiting.unit = workers.WITH_NEXT
            self._stop_waiting()
            self._steps.append(step)

    def _next(self, step: _Step) -> _Step:
        if not step.buffers.isdisjoint(self._awaited):
            self._stop_waiting()
        self._seen |= step.buffers
        return step

    def _stop_waiting(self) -> None:
        self._steps += [self._waiting] if self._waiting else []
        self._waiting, self._awaited = None, set()

    def _lay_out(self) -> int:
        """Place the buffers so that those in use at once do not meet. Returns the bytes a row."""
        last = {x: at for at, step in enumerate(self._steps) for x in step.buffers}
        live: list[_Buffer] = []
        size = 0
        for at, step in enumerate(self._steps):
            for buffer in (x.buffer for x in step.words if isinstance(x, Matrix)):
                if buffer.slot == _ARENA and buffer not in live:
                    for other in live:
                        if buffer.factor + buffer.row_bytes > other.factor:
                            buffer.factor = other.factor + other.row_bytes
                    live = sorted([*live, buffer], key=lambda x: x.factor)
                    size = max(size, buffer.factor + buffer.row_bytes)
                    if len(live) > _MAX_LIVE:
                        raise Unfit
            if step.unit != workers.WITH_NEXT:
                live = [x for x in live if last[x] > at]
        return size

    def finish(self, results: Sequence[Matrix]) -> None:
        """End the tape. Each run will return these matrices as arrays."""
        self._stop_waiting()
        self._outputs = list(dict.fromkeys(x.buffer for x in results if x.buffer.slot == _ARENA))
        for buffer in self._outputs:
            buffer.slot = len(self._kinds)
            self._kinds.append(POINTER)
        self._results = [
            (x.buffer.slot, x.width < x.spaced[1] and np.s_[:, x.start : x.start + x.width])
            for x in results
        ]
        self._row_bytes, words = self._lay_out(), list[tuple[int, int, int]]()
        table = []
        for step in self._steps:  # which also keep the weights alive
            adapter, code, kinds = native_form(step.loop)
            kinds = [INTEGER] * (2 * (step.unit <= workers.WHOLE)) + kinds.tolist()
            table.append((adapter, code, step.unit, len(words), len(kinds)))
            words += [_encoded(*each) for each in zip(step.words, kinds, strict=True)]
        self._word_bytes = _aligned(8 * (workers.PART_HEADER + max(x[-1] for x in table)))
        # A step's work is shared only if it is twice the least, but a pair's if each has that.
        works = [(x.words[1], 1 + (x.unit == workers.WITH_NEXT)) for x in self._steps]
        self._most_work = max(x.factor * n for x, n in works), max(x.constant * n for x, n in works)
        self._work_slots = {x.slot for x, _ in works} - {_ZERO}
        self._play = workers.play[INT64]
        self._program = (
            *(workers.run_part[INT64], np.array(table, INT64), len(table), np.array(words, INT64)),
            *(np.array(self._kinds, INT64), len(self._kinds)),
        )

    def __call__(self, rows: int, inputs: Sequence[Any]) -> list[Array]:
        frame: list[Any] = [0, 0, None]
        for function, arguments in self._derivations:
            frame += function(rows, *[inputs[x.at] if type(x) is Given else x for x in arguments])
        frame += [arrays.empty((rows, *x.shape), x.dtype) for x in self._outputs]
        floats = rows * self._scratch.factor + self._scratch.constant
        for slot in self._scratch_slots:
            floats = max(floats, frame[slot])
        pool, (factor, constant) = threads.pool, self._most_work
        work = rows * factor + constant
        for slot in self._work_slots:
            work = max(work, frame[slot])
        helpers = pool.started(threads.count_for(work, pool.size, True) - 1)
        # After the buffers comes the frame as words, and then each part's arguments and scratch.
        frame_at = rows * self._row_bytes
        parts_at = frame_at + _aligned(8 * len(frame))
        part_bytes = self._word_bytes + _aligned(4 * floats)
        frame[_ARENA] = arena = arrays.empty((parts_at + (helpers + 2) * part_bytes,), _BYTES)
        self._play(
            *(pool.board, helpers, threads.MIN_WORK_PER_THREAD, *self._program, id(frame)),
            *(id(None), rows, arena, frame_at >> 3, parts_at >> 3),
            *(part_bytes >> 3, self._word_bytes >> 3),
        )
        return [frame[slot][columns] if columns else frame[slot] for slot, columns in self._results]


def _encoded(x: Any, kind: int) -> tuple[int, int, int]:
    if isinstance(x, Word):
        return x.slot, x.factor, x.constant
    if isinstance(x, Matrix):
        return x.buffer.slot, x.buffer.factor, x.start * x.buffer.dtype.itemsize
    if kind == POINTER:
        return _ZERO, 0, 0 if x is None else x.ctypes.data
    return _ZERO, 0, int(np.float64(x).view(INT64) if kind == FLOAT else x)
