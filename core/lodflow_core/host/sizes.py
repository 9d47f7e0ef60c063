"""Defining host ops; and those for arithmetic on sizes, for checks and for merging LoDs.

A host op runs at once if its inputs are known, and is added to the trace if one is a symbol. One
with no outputs is a check.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.base.binding import methods_of
from lodflow_core.base.thread_state import override
from lodflow_core.errors import ArgumentError, LoDError, LodflowError, plural
from lodflow_core.ir.registry import Kind, define, record
from lodflow_core.ir.values import (
    QUOTE,
    AnyLoD,
    Dim,
    Scalar,
    Symbol,
    SymbolicLoD,
    identical,
    kind_of,
)
from lodflow_core.lod import LoD, brief
from lodflow_core.tracing.builder import call_host

HostFunction = Callable[..., Any]


def host_op(name: str, outputs: HostFunction) -> Callable[[HostFunction], HostFunction]:
    """Define a host op, which saved programs know by `name`.

    `outputs(*inputs)` makes the symbols that stand for its results.
    """

    def decorate(function: HostFunction) -> HostFunction:
        definition = define(name, Kind.HOST, function, host_outputs=outputs)

        @functools.wraps(function)
        def call(*inputs: Any) -> Any:
            for value in inputs:
                if isinstance(value, Symbol):
                    return call_host(definition, inputs)
            return function(*inputs)

        return call

    return decorate


size_op = functools.partial(host_op, outputs=lambda *inputs: Scalar())
index_op = functools.partial(host_op, outputs=lambda *inputs: Symbol())
check_op = functools.partial(host_op, outputs=lambda *inputs: None)
_flag_op = functools.partial(host_op, outputs=lambda *inputs: Scalar(bool))


def _arithmetic_op(name: str) -> HostFunction:
    def outputs(*operands: Any) -> Scalar:
        kinds = set(map(kind_of, operands))
        if name in ("eq", "ne", "lt", "le", "gt", "ge") or (name[-1] == "_" and kinds == {bool}):
            return Scalar(bool)
        is_fraction = name == "pow" and not (isinstance(operands[1], int) and operands[1] >= 0)
        return Scalar(float if name == "truediv" or is_fraction or float in kinds else int)

    return host_op(f"size_{name.rstrip('_')}", outputs)(getattr(operator, name))


_ARITHMETIC = {
    name: _arithmetic_op(name)
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs"),
        *("and_", "or_", "eq", "ne", "lt", "le", "gt", "ge"),
    )
}
_NEUTRAL = {"add": 0, "mul": 1, "and_": True, "or_": False}


def arithmetic(name: str, *operands: Any) -> Any:
    """Apply the Python operator `name` to numbers of which at least one is a `Scalar`."""
    operands = tuple(x.item() if isinstance(x, np.generic) else x for x in operands)
    if not all(isinstance(x, Scalar | int | float) for x in operands):
        return NotImplemented
    if name in ("eq", "ne") and operands[0] is operands[1] and kind_of(operands[0]) is not float:
        return name == "eq"
    if name in _NEUTRAL:
        neutral = _NEUTRAL[name]
        for mine, other in (operands, operands[::-1]):
            if type(mine) is type(neutral) is kind_of(other) and mine == neutral:
                return other
    return _ARITHMETIC[name](*operands)


@size_op("size_max")
def size_max(first: int, second: int) -> int:
    """The greater of two sizes, either of which may be symbolic."""
    return max(first, second)


@size_op("broadcast_size")
def broadcast_size(first: int, second: int) -> int:
    """The size that two sizes broadcast to, assuming that they do."""
    return second if first == 1 else first


@_flag_op("stretches_to")
def stretches_to(size: int, target: int) -> bool:
    """Whether `size` broadcasts to `target`."""
    return size in (1, target)


@record("Complaint", "error", "lines", "fix")
class _ErrorTemplate(NamedTuple):
    """An error message with gaps for values that are known only when the program runs."""

    error: type[LodflowError]
    lines: tuple[str, ...]
    fix: str

    def __repr__(self) -> str:
        return self.error.__name__


@check_op("check")
def _check(condition: bool, template: _ErrorTemplate, *facts: Any) -> None:
    if condition:
        return

    def fill(text: str) -> str:
        parts = text.split(QUOTE)
        parts[1::2] = [str(facts[int(number)]) for number in parts[1::2]]
        return "".join(parts)

    raise template.error(*map(fill, template.lines), fix=fill(template.fix))


def require(condition: Any, make_error: Callable[[], LodflowError]) -> None:
    """Raise `make_error()` unless `condition` holds: now if that is known, else when it runs."""
    if condition is True:
        return
    if not isinstance(condition, Symbol):
        if not condition:
            raise make_error()
        return
    facts: list[Symbol] = []
    with override(quoted=facts):
        error = make_error()
    _check(
        condition,
        _ErrorTemplate(type(error), (error.cause, *error.details), error.fix or ""),
        *facts,
    )


def same_size(first: Dim, second: Dim, make_error: Callable[[], LodflowError]) -> Dim:
    """Require two sizes to be equal, and return the static one if there is one."""
    require(first == second, make_error)
    return second if isinstance(first, Scalar) and not isinstance(second, Scalar) else first


def product(sizes: Any) -> Dim:
    """The product of sizes. Static ones are multiplied first, so that fewer host ops are traced."""
    total, symbols = 1, []
    for size in sizes:
        if isinstance(size, Scalar):
            symbols.append(size)
        else:
            total *= size
    return functools.reduce(operator.mul, symbols, total) if symbols else total


@size_op("lod_rows")
def lod_rows(lod: LoD) -> int:
    """The number of packed rows."""
    return lod.rows


@size_op("lod_count")
def lod_count(lod: LoD, level: int) -> int:
    """The number of sequences at `level`."""
    return lod.count(level)


@size_op("lod_longest")
def lod_longest(lod: LoD, level: int) -> int:
    """The greatest length at `level`."""
    return lod.longest(level)


def _level_error(op_name: str, subject: str, depth: int, level: int) -> LodflowError:
    if depth == 0:
        return LoDError(
            f"{op_name}: {subject} has no LoD, so it is not divided into sequences.",
            fix="build it with lodflow.tensor(rows, lengths=[...]) or from a list of arrays; for "
            "nested lists of equal length, add lod_depth=1.",
        )
    return LoDError(
        f"{op_name}: {subject} has a LoD of {plural(depth, 'level')}, so there is no "
        f"level {level}.",
        fix=f"use a level from 0 to {depth - 1}, or -1 for the innermost, or nest the data deeper.",
    )


@check_op("check_level")
def _check_level(op_name: str, subject: str, lod: LoD | None, level: int) -> None:
    depth = 0 if lod is None else lod.depth
    if not -depth <= level < depth:
        raise _level_error(op_name, subject, depth, level)


def require_level(op_name: str, subject: str, lod: AnyLoD | None, level: object) -> int:
    """Require `lod` to have `level`. Returns it as a non-negative level if the depth is known."""
    if isinstance(level, bool) or not isinstance(level, (int, np.integer)):
        raise ArgumentError(
            f"{op_name}: the level is {level!r}.", fix="give an int: 0 is outermost, -1 innermost."
        )
    depth = 0 if lod is None else lod.depth
    if depth is None:
        _check_level(op_name, subject, lod, int(level))
        return int(level)
    if not -depth <= level < depth:
        raise _level_error(op_name, subject, depth, int(level))
    return int(level) % depth


def made_at(**lods: LoD) -> list[str]:
    """Lines for an error message that say where each LoD was made, if that is known."""
    return [f"The {name} LoD was made at {lod.site}" for name, lod in lods.items() if lod.site]


def _lod_difference(first: LoD, second: LoD) -> str:
    if first.depth != second.depth:
        return f"one has {plural(first.depth, 'level')} and the other {second.depth}"
    for level in range(first.depth):
        ours, theirs = first.lengths(level), second.lengths(level)
        if not np.array_equal(ours, theirs):
            break
    where = f" at level {level}" if first.depth > 1 else ""
    if len(ours) != len(theirs):
        return f"one has {plural(len(ours), 'sequence')}{where} and the other {len(theirs)}"
    at = int(np.argmax(ours != theirs))
    return (
        f"sequence {at}{where} has length {ours[at]} in one and {theirs[at]} in the other "
        f"(lengths {brief(ours)} and {brief(theirs)})"
    )


@check_op("check_same_lod")
def check_same_lod(op_name: str, first: LoD | None, second: LoD | None) -> None:
    """Require two LoDs to be equal, unless one is None."""
    if first is not None and second is not None and first != second:
        raise LoDError(
            f"{op_name}: the inputs' LoDs differ: {_lod_difference(first, second)}.",
            *made_at(first=first, second=second),
            fix="give both the same sequences, or drop one LoD with .values to pair them by row.",
        )


@host_op("either_lod", lambda first, second: SymbolicLoD(None))
def _either_lod(first: LoD | None, second: LoD | None) -> LoD | None:
    return second if first is None else first


def merge_lods(op_name: str, first: AnyLoD | None, second: AnyLoD | None) -> Any:
    """The LoD of a result whose rows pair up with both inputs' rows."""
    if first is None or second is None or first is second:
        return second if first is None else first
    if identical(first, second):
        return first
    if None not in (first.depth, second.depth) and first.depth != second.depth:
        raise LoDError(
            f"{op_name}: one input has a LoD of {plural(first.depth, 'level')} and the other of "
            f"{second.depth}.",
            fix="bring them to one depth, with ops.sequence_pool or ops.sequence_expand.",
        )
    check_same_lod(op_name, first, second)
    if first.depth is None and second.depth is None:
        return _either_lod(first, second)
    return second if first.depth is None else first


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        operands = (*others, self) if swap else (self, *others)
        return arithmetic(name, *operands)

    return method


@methods_of(Scalar)
class _ScalarOperators(Scalar):
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and_"), _operator("and_", True)
    __or__, __ror__ = _operator("or_"), _operator("or_", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __neg__, __abs__ = _operator("neg"), _operator("abs")


@methods_of(SymbolicLoD)
class _LoDSizes(SymbolicLoD):
    @property
    def rows(self) -> Dim:  # type: ignore[override]
        """The number of packed rows."""
        return lod_rows(self) if self.known_rows is None else self.known_rows

    def count(self, level: int = -1) -> Dim:
        """The number of sequences at `level`."""
        return lod_count(self, level if self.depth is None else level % self.depth)

    def longest(self, level: int = -1) -> Dim:
        """The greatest length at `level`."""
        return lod_longest(self, level if self.depth is None else level % self.depth)
