"""Chains: stretches of a plan that run as one `Tape` when there are few rows.

For one text or one token, the Python around the kernels takes a quarter of the time, and only one
thread can run it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from operator import is_
from typing import Any

from lodflow_core.backend import Backend, Steady
from lodflow_core.compiler import (
    STOP_GRADIENT,
    VIEW,
    Block,
    Op,
    Tensor,
    Value,
    as_tuple,
    count_uses,
    identical,
    kernel_of,
    shortcut,
)
from lodflow_numpy.tuned import gemm, products
from lodflow_numpy.tuned.jit.compiler import CompileError
from lodflow_numpy.tuned.table import FLOAT32
from lodflow_numpy.tuned.tape import LINKS, Given, Tape, Unfit, link

MAX_ROWS = min(256, products.MIN_BLAS_SIDE - 1)
# With more multiply-adds a loop, Python's share is small, and Ctrl-C should not wait for them all.
_MAX_WORK = 1 << 24
_FEWEST_LOOPS = 3
_VIEWS = (VIEW.name, STOP_GRADIENT.name, "narrow")

for _name in _VIEWS[:2]:
    link(_name, "m")(lambda tape, x: x)


@link("narrow", "mg", lambda x, start, size, *, axis: axis == 1 and type(start) is int)
def _narrow(tape: Tape, x: Any, start: Any, size: Any, *, axis: int) -> Any:
    return x.columns(start, size)


def _is_known(shape: Sequence[Any]) -> bool:
    return all(type(size) is int and size > 0 for size in shape)


def _is_matrix(x: Any, rows: Any) -> bool:
    is_floats = isinstance(x, Tensor) and x.dtype == FLOAT32 and x.ndim == 2
    return is_floats and identical(x.shape[0], rows) and _is_known(x.shape[1:])


def _roles(op: Op) -> str:
    return (letters := LINKS[op.definition.name].inputs).ljust(len(op.inputs), letters[-1])


def _has_link(op: Op, weights: Collection[Value], uses: Collection[Value]) -> bool:
    """Whether the op has a link that suits its inputs and its outputs."""
    found = LINKS.get(op.definition.name)
    if found is None or not getattr(op.inputs[0], "ndim", 0):
        return False
    if op.definition.gradient_op is not None and op.outputs[-1] in uses:  # saved for a gradient
        return False
    rows = op.inputs[0].shape[0]
    for role, x in zip(_roles(op), op.inputs, strict=False):
        if role == "m" and not _is_matrix(x, rows):
            return False
        if role in "wW" and x is not None and not (x in weights and _is_known(x.shape)):
            return False
    return _is_known(op.outputs[0].shape[1:]) and (
        found.accepts is None or found.accepts(*op.inputs, **op.attrs)
    )


class _Chain:
    """Runs `block`, whose first `count` inputs are weights, or gives None if no tape suits."""

    def __init__(self, block: Block, count: int) -> None:
        self._block, self._count = block, count
        self._first = [*map(id, block.inputs)].index(id(block.ops[0].inputs[0]))  # a matrix
        work = sum(math.prod(x.shape) for x in block.inputs[:count])  # for each row
        self._max_rows = min(MAX_ROWS, _MAX_WORK * _loops(block.ops) // max(work, 1))
        self._latest: tuple[Sequence[Any], dict[bool, Tape | None]] | None = None

    def __call__(self, *inputs: Any) -> Sequence[Any] | None:
        rows, latest = len(inputs[self._first]), self._latest
        if latest is None:
            latest = self._latest = inputs[: self._count], {}
        elif not all(map(is_, latest[0], inputs)):
            self._latest = inputs[: self._count], {}
            return None  # weights that have changed once may do so before every run
        if not 0 < rows <= self._max_rows:
            return None
        (weights, tapes), has_few_rows = latest, rows <= gemm.FEW_ROWS
        if has_few_rows not in tapes:
            tapes[has_few_rows] = self._written(weights, has_few_rows)
        try:
            return tape(rows, inputs) if (tape := tapes[has_few_rows]) else None
        except (Unfit, CompileError):
            return None

    def _written(self, weights: Sequence[Any], has_few_rows: bool) -> Tape | None:
        tape, inputs = Tape(has_few_rows), self._block.inputs
        given = {x: Given(at) for at, x in enumerate(inputs)}
        fixed, matrices = dict(zip(inputs, weights, strict=False)), dict[Value, Any]()

        def argument(role: str, x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            if role == "m" and x not in matrices:
                matrices[x] = tape.read(given[x], x.shape[1])  # type: ignore[attr-defined]
            if role == "W" and not isinstance(fixed[x], Steady):
                raise Unfit
            return {"m": matrices, "g": given}.get(role, fixed)[x]

        try:
            for op in self._block.ops:
                write = LINKS[op.definition.name].write
                outputs = write(tape, *map(argument, _roles(op), op.inputs), **op.attrs)
                matrices.update(zip(op.outputs, as_tuple(outputs), strict=False))
            tape.finish([matrices[x] for x in self._block.results])
        except (Unfit, CompileError):
            return None
        return tape


def _loops(ops: Sequence[Op]) -> int:
    return sum(op.definition.name not in _VIEWS for op in ops)


def _is_light(op: Op, weights: Collection[Value]) -> bool:
    """Whether a chain may wait for the op, without keeping more floats alive."""
    floats = (x for x in op.outputs if isinstance(x, Tensor) and x.dtype.kind == "f")
    return op.definition is VIEW or all(x in weights for x in floats)


def _stretches(
    ops: Sequence[Op], weights: Collection[Value], is_linked: Callable[[Op], bool]
) -> list[Op | list[Op]]:
    """The ops in a valid order, with those of each chain in a list."""
    found: list[Op | list[Op]] = []
    chain: list[Op] = []
    made: set[Value] = set()
    for op in ops:
        is_link = is_linked(op)
        if is_link:
            roles = zip(_roles(op), op.inputs, strict=False)
            outside = [x for role, x in roles if role != "m"]
            goes_on = not chain or identical(op.inputs[0].shape[0], chain[0].inputs[0].shape[0])
        else:
            outside, goes_on = list(op.inputs), _is_light(op, weights)
        if chain and not (goes_on and made.isdisjoint(x for x in outside if isinstance(x, Value))):
            found.append(chain)
            chain, made = [], set()
        if is_link:
            chain.append(op)
            made.update(op.outputs)
        else:
            found.append(op)
    return [*found, chain]


def _shortcut(ops: list[Op], uses: Counter[Value], viewed: dict[Value, Value]) -> Op:
    made = {x for op in ops for x in op.outputs}
    weights, others = dict[Value, None](), dict[Value, None]()
    for op in ops:
        roles = _roles(op)
        # Each layer has its own view of the positions, but their angles are worked out once.
        op.inputs = tuple(
            viewed.get(x, x) if role == "g" and isinstance(x, Value) else x
            for role, x in zip(roles, op.inputs, strict=False)
        )
        for role, x in zip(roles, op.inputs, strict=False):
            if isinstance(x, Value) and x not in made:
                (weights if role in "wW" else others)[x] = None
    inside = count_uses(Block((), ops))
    results = [x for op in ops for x in op.outputs if uses[x] > inside[x]]
    block = Block(weights | others, ops, results)
    return shortcut(block, _Chain(block, len(weights)))


def join_chains(
    own: Collection[int], block: Block, backend: Backend, weights: Collection[Value]
) -> None:
    """Put a shortcut before each chain of a plan. `own` are the ids of the kernels with links."""
    uses, ops = count_uses(block), list[Op]()
    viewed: dict[Value, Value] = {}
    for op in block.ops:
        if op.definition is VIEW:
            viewed[op.outputs[0]] = viewed.get(op.inputs[0], op.inputs[0])

    def is_linked(op: Op) -> bool:
        if not _has_link(op, weights, uses):
            return False
        return (kernel := kernel_of(op, backend)) is None or id(kernel) in own

    for each in _stretches(block.ops, weights, is_linked):
        if isinstance(each, Op):
            ops.append(each)
        elif _loops(each) < _FEWEST_LOOPS:
            ops += each
        else:
            ops += _shortcut(each, uses, viewed), *each
    block.ops = ops
