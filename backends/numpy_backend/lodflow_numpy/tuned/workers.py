"""How worker threads wait and take work, in compiled code and without the GIL.

A worker watches its mailbox for a fraction of a millisecond, and then sleeps on a lock. The caller
never waits for one to arrive: it runs every part that is not yet claimed, so a worker that sleeps
or has lost its core costs nothing. The locks are Python's own, which every system has.
"""

from __future__ import annotations

import ctypes
import sys

import numpy as np
from llvmlite import ir

from lodflow_numpy.tuned.jit.compiler import Glue, Loop, Routine, inlined
from lodflow_numpy.tuned.jit.extension import Ints, invoke
from lodflow_numpy.tuned.jit.system import (
    FLOAT,
    INTEGER,
    address_of,
    c_function,
    exchange,
    fetch_add,
    fetch_or,
    pause,
    peek,
    replace,
    word_at,
)

# The board, in words. What different threads write lies in different cache lines.
_LINE = 16
_TAKEN, _YIELD, _FINISHED_LOCK = range(3)
_UNCLAIMED, _PARTS, _ADAPTER, _CODE, _WORDS, _WIDTH = range(_LINE, _LINE + 6)
_UNFINISHED, _MAILBOXES = 2 * _LINE, 3 * _LINE  # each mailbox is followed by its worker's lock
_CALLS, _TASKS, _ASLEEP = 1, 2, 4  # a mailbox's flags
_CALLER_SLEEPS = 1 << 40  # added to the count of unfinished parts
MAX_WORKERS = 1023

# A round of waiting takes about a microsecond. Workers outwait the Python between two kernels.
_PAUSES_IN_ROUND, _WORKER_ROUNDS, _CALLER_ROUNDS = 32, 500, 200
_HEADER_BYTES = object.__basicsize__

# A tape's step is five words: its loop's adapter and code, its unit, and the start and the number
# of its arguments. These are the units of a step that is not split, and of one that may run beside
# the next.
WHOLE, WITH_NEXT = 0, -1
SCRATCH_SLOT = 1  # of a tape's frame
PART_HEADER = 2  # the adapter and the code come before a part's arguments

_acquire, _release = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")
_drop_gil, _take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
_list_item, _tuple_item = c_function("PyList_GetItem"), c_function("PyTuple_GetItem")
_as_int, _as_float = (
    c_function("PyLong_AsLongLong"),
    c_function("PyFloat_AsDouble", ir.DoubleType()),
)
_failed = c_function("PyErr_Occurred")


def _held_lock() -> int:
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    if (lock := allocate()) is None:
        raise MemoryError
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


def new_board() -> np.ndarray:
    """The memory that a pool's threads share. It is never freed, since workers outlive Python."""
    board = np.zeros(_MAILBOXES + MAX_WORKERS * _LINE, np.int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(board))
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    board[_YIELD] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
    board[_FINISHED_LOCK] = _held_lock()
    return board


def add_mailbox(board: np.ndarray, worker: int) -> None:
    """Prepare for a worker that is about to start."""
    board[_MAILBOXES + worker * _LINE + 1] = _held_lock()


@inlined
def _post(board: Ints, workers: int, flag: int) -> None:
    for worker in range(workers):
        mailbox = board + (_MAILBOXES + worker * _LINE)
        if fetch_or(mailbox, flag) == _ASLEEP:
            _release(mailbox[1])


@inlined
def _run_unclaimed(board: Ints) -> None:
    while True:
        left = peek(board + _UNCLAIMED)
        if left <= 0:
            return
        # The job is read only after the claim, which keeps it from ending.
        if replace(board + _UNCLAIMED, left, left - 1):
            words = board[_WORDS] + 8 * board[_WIDTH] * (board[_PARTS] - left)
            invoke(board[_ADAPTER], board[_CODE], words)
            if fetch_add(board + _UNFINISHED, -1) == _CALLER_SLEEPS + 1:
                _release(board[_FINISHED_LOCK])


@Loop
def serve(board: Ints, worker: int) -> None:
    """Run the parts of compiled jobs. Returns when there are tasks in Python."""
    mailbox, rounds = board + (_MAILBOXES + worker * _LINE), 0
    while True:
        for _ in range(_PAUSES_IN_ROUND):
            if peek(mailbox):
                break
            pause()
        if peek(mailbox):
            mail, rounds = exchange(mailbox, 0), 0
            _run_unclaimed(board)
            if mail & _TASKS:
                return
        elif rounds < _WORKER_ROUNDS:
            rounds += 1
            invoke(board[_YIELD])  # whoever else wants this core gets it
        elif replace(mailbox, 0, _ASLEEP):
            _acquire(mailbox[1], 1)


@Glue
def announce_tasks(board: Ints, workers: int) -> None:
    """Make the first `workers` return from `serve`."""
    _post(board, workers, _TASKS)


@inlined
def _await_parts(board: Ints) -> None:
    for _ in range(_CALLER_ROUNDS * _PAUSES_IN_ROUND):
        if peek(board + _UNFINISHED) == 0:
            return
        pause()
    if fetch_add(board + _UNFINISHED, _CALLER_SLEEPS) != 0:
        _acquire(board[_FINISHED_LOCK], 1)


@inlined
def _word_of(item: int, kind: int, none: int) -> int:
    if kind == INTEGER:
        return _as_int(item)
    if kind == FLOAT:
        return _as_float(item)
    return 0 if item == none else word_at(item + _HEADER_BYTES)  # PyArray_DATA


@inlined
def _share(
    board: Ints, workers: int, adapter: int, code: int, words: Ints, width: int, parts: int
) -> None:
    """Make a call for each `width` words, with the help of some workers."""
    if workers and replace(board + _TAKEN, 0, 1):
        board[_PARTS], board[_ADAPTER], board[_CODE] = parts, adapter, code
        board[_WORDS], board[_WIDTH], board[_UNFINISHED] = address_of(words), width, parts - 1
        exchange(board + _UNCLAIMED, parts - 1)
        _post(board, workers, _CALLS)
        invoke(adapter, code, words)  # always the first part, whose weights may be in this cache
        _run_unclaimed(board)
        _await_parts(board)
        exchange(board + _TAKEN, 0)
    else:  # there are none, or they serve another caller
        for part in range(parts):
            invoke(adapter, code, words + part * width)


@Routine
def run_part(unused: int, words: Ints) -> None:
    """The adapter of a job whose parts each name their own loop."""
    invoke(words[0], words[1], words + PART_HEADER)


@inlined
def _evaluated(word: Ints, frame: Ints, rows: int) -> int:
    return frame[word[0]] + rows * word[1] + word[2]


# fmt: off
@Glue
def play(
    board: Ints, workers: int, least_work: int, run_part: int, table: Ints, steps: int, words: Ints,
    kinds: Ints, slots: int, values: int, none: int, rows: int,
    arena: Ints, frame_at: int, parts_at: int, part_words: int, scratch_at: int,
) -> None:
    """Run a `Tape`. `values` is the id of a list with its frame. Places are in words."""
    frame, jobs = arena + frame_at, arena + parts_at
    for at in range(slots):
        item = _list_item(values, at)
        if item == 0:
            return
        frame[at] = _word_of(item, kinds[at], none)
    if _failed():
        return
    state, ready = _drop_gil(), 0
    for number in range(steps):
        step = table + 5 * number
        unit, own = step[2], words + 3 * step[3]
        count, work = _evaluated(own, frame, rows), _evaluated(own + 3, frame, rows)
        units = (count + unit - 1) // unit if unit > WHOLE else 1
        parts, skipped = min(workers + 1, units, max(1, work // least_work)), 2 * (unit <= WHOLE)
        for part in range(parts):
            job = jobs + (ready + part) * part_words
            job[0], job[1], frame[SCRATCH_SLOT] = step[0], step[1], address_of(job + scratch_at)
            job[PART_HEADER] = units * part // parts * unit
            job[PART_HEADER + 1] = min(count, units * (part + 1) // parts * unit)
            for at in range(2, step[4]):
                job[PART_HEADER + at - skipped] = _evaluated(own + 3 * at, frame, rows)
        ready += parts
        if ready and unit != WITH_NEXT:
            helpers = min(workers, ready - 1) if work >= least_work else 0
            _share(board, helpers, run_part, 0, jobs, part_words, ready)
            ready = 0
    _take_gil(state)


@Glue
def launch(
    board: Ints, workers: int, adapter: int, code: int, kinds: Ints, width: int,
    calls: int, parts: int, none: int, words: Ints,
) -> None:
    """Call a loop with each tuple of the list whose id is `calls`. `none` is the id of None."""
    for part in range(parts):
        arguments = _list_item(calls, part)
        for at in range(width):
            item = _tuple_item(arguments, at)
            if item == 0:
                return
            words[part * width + at] = _word_of(item, kinds[at], none)
    if _failed():
        return
    state = _drop_gil()
    _share(board, workers, adapter, code, words, width, parts)
    _take_gil(state)
# fmt: on
