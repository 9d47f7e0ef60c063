"""Values that ops consume and produce, and the symbols that stand for host values in a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import lodflow_core as core
from lodflow_core.context import context
from lodflow_core.errors import TraceError, api
from lodflow_core.lod import LoD

if TYPE_CHECKING:
    from lodflow_core.program import Block, Op

QUOTE = "\0"


class Value:
    """Something an op takes or gives. It is symbolic if `block` is set, and concrete otherwise."""

    __slots__ = ("block", "index", "node", "tracked")
    __hash__ = object.__hash__

    def __init__(self) -> None:
        self.block: Block | None = None
        self.tracked = False  # whether gradients flow to it
        self.node: Op | None = None  # the op that made it, if that was recorded for gradients
        self.index = 0  # its place among that op's outputs

    def symbols(self) -> Iterator[Symbol]:
        """The host values that this value's type mentions."""
        return iter(())

    def clone(self, rename: Callable[[Any], Any]) -> Value:
        """A new, unbound value of the same type, with the symbols in that type renamed."""
        raise NotImplementedError


class Opaque(Value):
    """Whatever a kernel or a loop keeps for its gradient. Only that gradient looks inside."""

    __slots__ = ("backend", "storage")

    def __init__(self) -> None:
        super().__init__()
        self.storage: Any = None
        self.backend: Any = None  # whose kernel made `data`, in eager code

    def clone(self, rename: Callable[[Any], Any]) -> Opaque:
        return Opaque()


def unknown_yet(what: str, fix: str) -> TraceError:
    return TraceError(
        f"{what} is not known yet: this code is being traced into a program for any input.", fix=fix
    )


class Symbol(Value):
    """A host value that is known only when the program runs; by itself, a NumPy array."""

    __slots__ = ()

    def clone(self, rename: Callable[[Any], Any]) -> Symbol:
        return Symbol()

    def __repr__(self) -> str:
        if context.quoted is None:
            return "?"
        context.quoted.append(self)
        return f"{QUOTE}{len(context.quoted) - 1}{QUOTE}"


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        operands = (*others, self) if swap else (self, *others)
        return core.host.arithmetic(name, *operands)

    return method


class Scalar(Symbol):
    """A Python int, float or bool that is known only when the program runs, such as a row count."""

    __slots__ = ("kind",)
    __array_ufunc__ = None  # NumPy's scalars defer to the operators below
    __hash__ = object.__hash__

    def __init__(self, kind: type = int) -> None:
        super().__init__()
        self.kind = kind

    def clone(self, rename: Callable[[Any], Any]) -> Scalar:
        return Scalar(self.kind)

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

    @api
    def __bool__(self) -> NoReturn:
        raise unknown_yet(
            "This size or condition",
            "pass it to ops and operators as it is; branch with ops.cond, loop with ops.scan or "
            "ops.while_loop.",
        )

    __index__ = __int__ = __float__ = __bool__


class SymbolicLoD(Symbol):
    """A LoD that is known only when the program runs.

    Its `depth` is None where that changes from one step of a loop to the next; the value may then
    be no LoD at all.
    """

    __slots__ = ("depth", "known_rows")

    def __init__(self, depth: int | None, known_rows: Dim | None = None) -> None:
        super().__init__()
        self.depth = depth
        self.known_rows = known_rows

    def clone(self, rename: Callable[[Any], Any]) -> SymbolicLoD:
        rows = rename(self.known_rows)
        return SymbolicLoD(self.depth, None if rows is self.known_rows else rows)

    @property
    def rows(self) -> Dim:
        """The number of packed rows."""
        return core.host.lod_rows(self) if self.known_rows is None else self.known_rows

    def count(self, level: int = -1) -> Dim:
        """The number of sequences at `level`."""
        return core.host.lod_count(self, level if self.depth is None else level % self.depth)

    def longest(self, level: int = -1) -> Dim:
        """The greatest length at `level`."""
        return core.host.lod_longest(self, level if self.depth is None else level % self.depth)

    @api
    def lengths(self, level: int = -1) -> NoReturn:
        raise unknown_yet(
            "This LoD",
            "use ops.sequence_lengths(x) or ops.sequence_positions(x), which are tensors.",
        )

    row_ids = row_offsets = positions = tolist = lengths

    @property
    def offsets(self) -> NoReturn:
        self.lengths()


Dim: TypeAlias = int | Scalar
Shape: TypeAlias = tuple[Dim, ...]
AnyLoD: TypeAlias = LoD | SymbolicLoD


def identical(first: Any, second: Any) -> bool:
    """Whether two sizes or LoDs are known to be equal, without running anything."""
    if first is second:
        return True
    return not isinstance(first, Symbol) and not isinstance(second, Symbol) and first == second


def shapes_match(first: Shape, second: Shape) -> Any:
    """Whether two shapes are equal: a bool if that is known, else a condition for `require`."""
    fits: Any = len(first) == len(second)
    for ours, theirs in zip(first, second if fits else (), strict=False):
        fits = fits & (ours == theirs)
    return fits


def same_shape(first: Shape, second: Shape) -> bool:
    """Whether two shapes are known to be equal."""
    return len(first) == len(second) and all(map(identical, first, second))
