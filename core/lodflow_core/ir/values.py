"""Values that ops consume and produce, and the symbols that stand for host values in a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import is_
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from lodflow_core.base.thread_state import context
from lodflow_core.errors import TraceError, api
from lodflow_core.lod import LoD

if TYPE_CHECKING:
    from lodflow_core.ir.graph import Block, Op

QUOTE = "\0"


class Value:
    """An input or output of an op. It is symbolic if `block` is set, and concrete otherwise."""

    __slots__ = ("block", "index", "needs_grad", "node")
    __hash__ = object.__hash__

    def __init__(self) -> None:
        self.block: Block | None = None
        self.needs_grad = False  # whether gradients flow to it
        self.node: Op | None = None  # the op that made it, if that was recorded for gradients
        self.index = 0  # its place among that op's outputs; for a leaf, a number of its own

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        for name, value in state[1].items():  # pickles may hold a slot's earlier name
            setattr(self, "needs_grad" if name == "tracked" else name, value)

    def symbols(self) -> Iterator[Symbol]:
        """The host values that this value's type mentions."""
        return iter(())

    def clone(self, rename: Callable[[Any], Any]) -> Value:
        """A new, unbound value of the same type, with the symbols in that type renamed."""
        raise NotImplementedError


class Residuals(Value):
    """What a kernel or a loop saves for its backward pass, which alone reads it."""

    __slots__ = ("backend", "storage")

    def __init__(self) -> None:
        super().__init__()
        self.storage: Any = None
        self.backend: Any = None  # whose kernel made `storage`, in eager code

    def clone(self, rename: Callable[[Any], Any]) -> Residuals:
        return Residuals()


def unknown_yet(subject: str, fix: str) -> TraceError:
    """The error for reading a value during a trace that is known only at run time."""
    return TraceError(
        f"{subject} is not known yet: this code is being traced into a program for any input.",
        fix=fix,
    )


class Symbol(Value):
    """A host value that is known only at run time. Unless a subclass, it is a NumPy array."""

    __slots__ = ()

    def clone(self, rename: Callable[[Any], Any]) -> Symbol:
        return Symbol()

    def __repr__(self) -> str:
        if context.quoted is None:
            return "?"
        context.quoted.append(self)
        return f"{QUOTE}{len(context.quoted) - 1}{QUOTE}"


class Scalar(Symbol):
    """A Python int, float or bool that is known only when the program runs, such as a row count."""

    __slots__ = ("kind",)
    __array_ufunc__ = None  # NumPy's scalars defer to this class's operators
    __hash__ = object.__hash__

    def __init__(self, kind: type = int) -> None:
        super().__init__()
        self.kind = kind

    def clone(self, rename: Callable[[Any], Any]) -> Scalar:
        return Scalar(self.kind)

    def describe(self) -> str:
        """How an error message refers to this value."""
        return "a size that is known only when the program runs"

    # These add host ops, so `host.sizes` binds them.
    __add__: ClassVar[Callable[..., Any]]
    __radd__: ClassVar[Callable[..., Any]]
    __sub__: ClassVar[Callable[..., Any]]
    __rsub__: ClassVar[Callable[..., Any]]
    __mul__: ClassVar[Callable[..., Any]]
    __rmul__: ClassVar[Callable[..., Any]]
    __truediv__: ClassVar[Callable[..., Any]]
    __rtruediv__: ClassVar[Callable[..., Any]]
    __floordiv__: ClassVar[Callable[..., Any]]
    __rfloordiv__: ClassVar[Callable[..., Any]]
    __mod__: ClassVar[Callable[..., Any]]
    __rmod__: ClassVar[Callable[..., Any]]
    __pow__: ClassVar[Callable[..., Any]]
    __rpow__: ClassVar[Callable[..., Any]]
    __and__: ClassVar[Callable[..., Any]]
    __rand__: ClassVar[Callable[..., Any]]
    __or__: ClassVar[Callable[..., Any]]
    __ror__: ClassVar[Callable[..., Any]]
    __eq__: ClassVar[Callable[..., Any]]
    __ne__: ClassVar[Callable[..., Any]]
    __lt__: ClassVar[Callable[..., Any]]
    __le__: ClassVar[Callable[..., Any]]
    __gt__: ClassVar[Callable[..., Any]]
    __ge__: ClassVar[Callable[..., Any]]
    __neg__: ClassVar[Callable[..., Any]]
    __abs__: ClassVar[Callable[..., Any]]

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

    # These add host ops, so `host.sizes` binds them.
    rows: Dim
    count: ClassVar[Callable[..., Dim]]
    longest: ClassVar[Callable[..., Dim]]

    @api
    def lengths(self, level: int = -1) -> NoReturn:
        """Raises, since the lengths are not known during a trace."""
        raise unknown_yet(
            "This LoD",
            "use ops.sequence_lengths(x) or ops.sequence_positions(x), which are tensors.",
        )

    row_ids = row_offsets = positions = tolist = lengths

    @property
    def offsets(self) -> NoReturn:
        """Raises, since the offsets are not known during a trace."""
        self.lengths()


Dim: TypeAlias = int | Scalar
Shape: TypeAlias = tuple[Dim, ...]
AnyLoD: TypeAlias = LoD | SymbolicLoD


def keep(part: Any) -> Any:
    """The identity, as the `rename` of a `clone` that keeps all symbols."""
    return part


def identical(first: object, second: object) -> bool:
    """Whether two sizes or LoDs are known to be equal, without running anything."""
    if first is second:
        return True
    return not isinstance(first, Symbol) and not isinstance(second, Symbol) and first == second


def shapes_match(first: Shape, second: Shape) -> Any:
    """Whether two shapes are equal: a bool if that is known, else a condition for `require`."""
    if same_shape(first, second):
        return True
    fits: Any = len(first) == len(second)
    for ours, theirs in zip(first, second if fits else (), strict=False):
        fits = fits & (ours == theirs)
    return fits


def same_shape(first: Shape, second: Shape) -> bool:
    """Whether two shapes are known to be equal."""
    if first is second:
        return True
    return len(first) == len(second) and (
        all(map(is_, first, second)) or all(map(identical, first, second))
    )


def symbolic_misuse(value: Value) -> TraceError:
    """The error for a traced value that is read, or used outside its block."""
    builder = context.builder
    if builder is not None and builder.sees(value):
        return TraceError(
            "This tensor has no value yet: this code is being traced into a program for any input.",
            fix="return it and read it outside; branch with ops.cond or ops.where, not with `if`.",
        )
    ops = value.block.ops if value.block else []
    site = next((op.site for op in ops if any(value is output for output in op.outputs)), None)
    return TraceError(
        "This value exists only inside the compiled function, program, loop or branch it is from.",
        f"It was made at {site}" if site else "",
        fix="return it from there (or fetch it), and use what comes back.",
    )


def kind_of(number: Any) -> type:
    """The Python type of a number, or of what a `Scalar` stands for: bool, int or float."""
    return number.kind if isinstance(number, Scalar) else type(number)
