"""`while_loop`, `cond` and `TensorArray`, against Python's own loops, branches and lists."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow import ops
from lodflow_conformance import generator
from lodflow_conformance.batches import MIXED, NO_SEQUENCES, ONE_ROW
from lodflow_conformance.cases.sequences import pool
from lodflow_conformance.packed import Array, Packed, keeping_lod, rows_of, with_values
from lodflow_conformance.records import Case

# A compiling backend compiles for every size that a loop passes through, so use few batches.
_FEW_BATCHES = (MIXED, ONE_ROW, NO_SEQUENCES)


def _repeat(times: Any, body: Any, initial: Any) -> Any:
    """Repeat `state = body(step, state)`."""
    return ops.while_loop(
        lambda loop: loop[0] < times, lambda loop: (loop[0] + 1, body(*loop)), (0, initial)
    )[1]


def _layers_reference(x: Packed, weight: Array, times: Any) -> Packed:
    rows = x.rows
    for step in range(times):
        rows = np.tanh(rows @ weight + step) + x.rows
    return x.with_rows(rows)


def _halve_until_small(x: Any) -> Any:
    state = {"x": x, "steps": 0, "factor": 1}
    return ops.while_loop(
        lambda s: (s["x"] * s["x"]).sum() > 0.7,
        lambda s: {"x": s["x"] / 2, "steps": s["steps"] + 1, "factor": s["factor"] / 2},
        state,
    )


def _halve_until_small_reference(x: Packed) -> Any:
    steps = 0
    while np.sum((x.rows / 2**steps) ** 2) > 0.7:
        steps += 1
    return x.with_rows(x.rows / 2**steps), steps, 0.5**steps


def _grow_reference(x: Packed) -> Packed:
    for _ in range(2):
        x = x.with_items([[*rows, *(np.sin(row) for row in rows[:1])] for rows in x.items()])
    return x


def _grow(step: Any, x: Any) -> Any:
    return ops.sequence_concat([x, ops.sin(ops.sequence_slice(x, 0, 1, clip=True))])


def _pool_levels_reference(x: Any, times: Any) -> Any:
    for _ in range(times):
        x = keeping_lod(np.tanh)(pool(x, "sum"))
    return x


def _nested_loops(x: Any, ids: Any, table: Any) -> Any:
    def outer(times: Any, state: Any) -> Any:
        return _repeat(times, lambda _, inner: ops.sin(inner) * ops.embedding(ids, table), state)

    return _repeat(3, outer, x)


def _nested_loops_reference(x: Array, ids: Array, table: Array) -> Array:
    for _ in range(0 + 1 + 2):
        x = np.sin(x) * table[ids]
    return x


def _branches(x: Any, y: Any, weight: Any) -> Any:
    return [
        ops.cond(flag, lambda: (ops.tanh(x @ weight), 1), lambda: (x * y, x.shape[0]))
        for flag in (weight[0, 0] > 0, weight[0, 0] <= 0, x.shape[0] > 5, False)
    ]


def _branches_reference(x: Packed, y: Packed, weight: Array) -> Any:
    rows = len(x.rows)
    return [
        (x.with_rows(np.tanh(x.rows @ weight)), 1) if flag else (x.with_rows(x.rows * y.rows), rows)
        for flag in (weight[0, 0] > 0, weight[0, 0] <= 0, rows > 5, False)
    ]


def _guarded(x: Any, ids: Any, table: Any) -> Any:
    """Each branch that is not taken would fail, or spoil the gradient."""
    return (
        ops.cond(x.shape[0] > 0, lambda: x.max(), lambda: table.sum()),
        ops.cond((ids < 7).all(), lambda: ops.embedding(ids, table), lambda: x),
        ops.cond((x < 0).all(), lambda: ops.sqrt(-x), lambda: ops.sqrt(x)),
    )


def _guarded_reference(x: Packed, ids: Packed, table: Array) -> Any:
    return x.rows.max() if len(x.rows) else table.sum(), x, x.with_rows(np.sqrt(x.rows))


def _array_operations(a: Any, b: Any, index: Any) -> Any:
    array = ops.TensorArray([a]).write(2, b).write(1, a * 2)
    changed = array.write(index, ops.sin(b)).append(a)
    return array[0], array.read(-1), array[index], changed.concat(), changed.length


def _array_operations_reference(a: Packed, b: Packed, index: Array) -> Any:
    parts = [a, b.with_rows(np.sin(b.rows)), b, a]
    joined = a.with_items([rows for part in parts for rows in part.items()])
    return a, b, a.with_rows(a.rows * 2), joined, 4


def _history(x: Any, weight: Any) -> Any:
    def body(step: Any, array: Any) -> Any:
        return array.append(ops.tanh(array[step] @ weight) + array[0])

    array = _repeat(3, body, ops.TensorArray([x]))
    return array.stack(), array[-2]


def _history_reference(x: Packed, weight: Array) -> Any:
    items = [x.rows]
    for _ in range(3):
        items.append(np.tanh(items[-1] @ weight) + x.rows)
    return np.stack(items), x.with_rows(items[-2])


def _collect_some(x: Any) -> Any:
    def body(step: Any, array: Any) -> Any:
        return ops.cond(step % 2 == 0, lambda: array.append(x.values[step:] * step), lambda: array)

    return _repeat(4, body, ops.TensorArray()).concat()


def _forks(x: Any) -> Any:
    """Each step reads an old version, and writes one that is then dropped."""

    def body(step: Any, state: Any) -> Any:
        array, old, total = state
        fork = old.write(0, array[step] * 3)
        return array.append(ops.sin(array[-1])), array, total + fork[0] + old[0] + old[-1]

    start = ops.TensorArray([x])
    array, old, total = _repeat(34, body, (start, start, x))
    return total, array[-1], old[-1], start.concat(), old.length


def _forks_reference(x: Array) -> Any:
    items = [x]
    for _ in range(34):
        items.append(np.sin(items[-1]))
    total = x + sum(items[at] * 3 + x + items[max(at - 1, 0)] for at in range(34))
    return total, items[-1], items[-2], x, 34


def _parts_of(step: Any, x: Any, y: Any, table: Any, ids: Any) -> Any:
    """Parts that overlap, so that their gradients come to more rows than the whole has."""
    looked_up = table[ids[step % 3 : step % 3 + 2]]
    return x[step % 4] * x[-1] + y[:, step % 3 : step % 3 + 2].sum(1) * looked_up.sum(0)


def _parts_in_turn(*inputs: Any) -> Any:
    return sum(_parts_of(step, *inputs) for step in range(14))


def _parts_inputs(d: Any) -> Any:
    return d.floats(4, 3), d.floats(3, 5), d.floats(6, 3), np.array([5, 0, 5, 2])


CASES = [
    Case(
        "while_loop",
        lambda d: (d.sequences(5), d.floats(5, 5, scale=0.4), np.array(d.count() % 4)),
        lambda x, weight, times: _repeat(times, lambda at, h: ops.tanh(h @ weight + at) + x, x),
        _layers_reference,
    ),
    Case(
        "while_loop/until_a_value_is_small",
        lambda d: d.sequences(5),
        _halve_until_small,
        _halve_until_small_reference,
    ),
    Case(
        "while_loop/sequences_grow",
        lambda d: d.sequences(5),
        lambda x: _repeat(2, _grow, x),
        _grow_reference,
        batches=_FEW_BATCHES,
    ),
    Case(
        "while_loop/width_grows",
        lambda d: d.sequences(1),
        lambda x: _repeat(3, lambda _, h: ops.concat([h, h.sum(1, keepdims=True) * x], 1), x),
        keeping_lod(lambda x: np.hstack([x, *(x * x * (1 + x) ** power for power in range(3))])),
        batches=_FEW_BATCHES,
    ),
    Case(
        "while_loop/lod_depth_changes",
        lambda d: d.sequences(5, depth=3),
        lambda x: [
            _repeat(times, lambda _, h: ops.tanh(ops.sequence_pool(h, "sum")), x)
            for times in (1, 3)
        ],
        lambda x: [_pool_levels_reference(x, times) for times in (1, 3)],
        batches=_FEW_BATCHES,
    ),
    Case(
        "while_loop/number_becomes_a_tensor",
        lambda d: d.sequences(5),
        lambda x: _repeat(3, lambda step, total: total + (x * x).sum() * step, 0),
        lambda x: 3 * np.sum(x.rows**2),
    ),
    Case(
        "while_loop/nested",
        lambda d: (d.sequences(5), d.ids(0, 7), d.floats(7, 5)),
        _nested_loops,
        keeping_lod(_nested_loops_reference),
    ),
    Case(
        "while_loop/picks_parts",
        _parts_inputs,
        lambda *inputs: _repeat(
            14, lambda step, total: total + _parts_of(step, *inputs), inputs[0][0] * 0
        ),
        _parts_in_turn,
    ),
    Case("while_loop/picks_parts_unrolled", _parts_inputs, _parts_in_turn, _parts_in_turn),
    Case(
        "while_loop/dropout",
        lambda d: d.sequences(5),
        lambda x: ops.dropout(_repeat(2, lambda _, h: ops.dropout(h, 0.25), x), 0.25),
        keeping_lod(
            lambda x: x * np.prod([generator.dropout(n, x * 0 + 1, 0.25) for n in range(3)], 0)
        ),
    ),
    Case(
        "cond",
        lambda d: (d.sequences(5), d.sequences(5), d.floats(5, 5)),
        _branches,
        _branches_reference,
    ),
    Case(
        "cond/branches_differ_in_size_and_lod",
        lambda d: (d.sequences(5, depth=2), np.array([True, False])),
        lambda x, flags: [
            ops.cond(flags[at], lambda: ops.sequence_pool(x, "mean", level=0), lambda: x[:, 1:]) * 2
            for at in (0, 1)
        ],
        lambda x, flags: (pool(x, "mean", 0) * 2, with_values(x, rows_of(x)[:, 1:] * 2)),
        batches=_FEW_BATCHES,
    ),
    Case(
        "cond/only_the_chosen_branch_runs",
        lambda d: (d.sequences(5, positive=True), d.ids(7, 9), d.floats(7, 5)),
        _guarded,
        _guarded_reference,
    ),
    Case(
        "cond/dropout",
        lambda d: (d.sequences(5), np.array([0, 1])),
        lambda x, flags: [
            ops.cond(flags[at], lambda: ops.dropout(x), lambda: x) for at in (0, 1, 1)
        ],
        keeping_lod(lambda x, _: (x, generator.dropout(0, x, 0.5), generator.dropout(1, x, 0.5))),
    ),
    Case(
        "TensorArray",
        lambda d: (d.sequences(5), d.sequences(5, other=True), np.array(1)),
        _array_operations,
        _array_operations_reference,
        batches=_FEW_BATCHES,
    ),
    Case(
        "TensorArray/in_a_loop",
        lambda d: (d.sequences(5), d.floats(5, 5, scale=0.4)),
        _history,
        _history_reference,
        batches=_FEW_BATCHES,
    ),
    Case("TensorArray/old_versions", lambda d: d.floats(2, 3), _forks, _forks_reference),
    Case(
        "TensorArray/filled_in_a_branch",
        lambda d: d.sequences(5),
        _collect_some,
        lambda x: np.concatenate([x.rows * 0, x.rows[2:] * 2]),
        batches=_FEW_BATCHES,
    ),
]
