"""The table of ops. Each has a shape rule, and may have a gradient and a decomposition."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from lodflow_core.errors import ArgumentError, is_own_module, user_site

if TYPE_CHECKING:
    from lodflow_core.ir.graph import Op

_Class = TypeVar("_Class", bound=type)
VJP = Callable[["Op", Sequence[Any], Sequence[bool]], Sequence[Any]]


class Kind(enum.Enum):
    """Who runs an op."""

    PRIMITIVE = "primitive"  # every backend supplies a kernel
    COMPOUND = "compound"  # decomposed, unless the backend has a kernel
    HOST = "host"  # a Python function of sizes and LoDs
    RUNTIME = "runtime"  # run by the executor itself: control flow, arrays, constants


@dataclass(eq=False, repr=False)
class OpDef:
    """One op. Calling it runs it, or adds it to the program being traced.

    Tensors and host values (sizes, LoDs) are positional; static attributes are keywords.
    """

    name: str
    kind: Kind
    # The shape rule: checks the inputs and returns unbound outputs. For a host op, its function.
    rule: Callable[..., Any]
    vjp: VJP | None = None
    decompose: Callable[..., Any] | None = None
    # Builds the callable of a runtime op: `runner(op, backend, *bodies)`, where each of
    # `bodies` runs one of its sub-blocks.
    runner: Callable[..., Callable[..., Any]] | None = None
    # Makes a host op's unbound outputs from its inputs.
    host_outputs: Callable[..., Any] | None = None
    # Drops the work behind unused outputs: `trim(op, used)`.
    trim: Callable[..., None] | None = None
    # Attributes that were added after the op's release, each with the value that it had before.
    defaults: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, list[Any]] = field(default_factory=dict)  # by backend, outside any set
    many: bool = False  # its kernel returns a tuple, however many outputs there are
    aliases: bool = False  # an output may share memory with an input
    updates: int = 0  # this many leading inputs are state, which the outputs replace
    gradient_op: OpDef | None = None  # the fused backward op; the last output is its residuals
    forward_op: OpDef | None = None  # the reverse link

    __call__: ClassVar[Callable[..., Any]]  # `apply`, attached by `dispatch.ops`

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Attach `rule(g, output, *inputs, **attrs)` as the gradient of an op with one output.

        It returns one function for each leading input (None where no gradient flows), so that only
        the gradients that are needed get computed.
        """

        def vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
            makers = rule(cotangents[0], op.outputs[0], *op.inputs, **op.attrs)
            if not isinstance(makers, tuple):
                return [makers() if makers and needs[0] else None]
            found = []
            for make, needed in zip(makers, needs):  # noqa: B905 (`strict=` doubles its cost)
                found.append(make() if make and needed else None)
            return found

        self.vjp = vjp
        return rule

    def decomposition(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Attach this compound's definition in other ops. Its tensors arrive without their LoD."""
        self.decompose = function
        return function


OPS: dict[str, OpDef] = {}


def _definer() -> str:
    """The name of the module that is defining an op, ignoring core's own helpers."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals["__name__"].startswith("lodflow_core."):
        if frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return frame.f_globals["__name__"]


def define(name: str, kind: Kind, rule: Callable[..., Any], **options: Any) -> OpDef:
    """Register an op. `options` are fields of `OpDef`. Other packages' names need a dot."""
    # A dot marks the ops of other packages, which a notebook's cell may define again.
    if "." not in name and (name in OPS or not is_own_module(_definer())):
        raise ArgumentError(
            f"The op name {name!r} is taken, or reserved for lodflow.",
            fix=f"put your package's name first, as in 'my_package.{name}'.",
            site=user_site(),
        )
    if "." in name and kind is Kind.PRIMITIVE:
        raise ArgumentError(
            f"{name} cannot be a primitive, since every backend would have to supply it.",
            fix="define it with compound, and give it a decomposition.",
            site=user_site(),
        )
    definition = OPS[name] = OpDef(name, kind, rule, **options)
    return definition


def primitive(name: str, **options: Any) -> Callable[[Callable[..., Any]], OpDef]:
    """Define a primitive from its shape rule."""
    return lambda rule: define(name, Kind.PRIMITIVE, rule, **options)


def compound(name: str, **options: Any) -> Callable[[Callable[..., Any]], OpDef]:
    """Define a compound from its rule, which checks the inputs and returns `Tensor.spec`s.

    Attach a decomposition. Without a gradient rule, the gradient is that of the decomposition.
    """
    return lambda rule: define(name, Kind.COMPOUND, rule, **options)


def runtime(name: str, runner: Callable[..., Any], **options: Any) -> OpDef:
    """Define an op that the executor runs. It has no shape rule: the caller makes its outputs."""
    return define(name, Kind.RUNTIME, runner, runner=runner, **options)


class Record(NamedTuple):
    """A class of plain data that ops take as an attribute, and the names it is saved under."""

    name: str
    kind: type
    fields: dict[str, str]  # each attribute under its stored name


RECORDS: dict[str, Record] = {}


def record(name: str, *stored_fields: str) -> Callable[[_Class], _Class]:
    """Let saved programs hold a NamedTuple or a frozen dataclass, under these names."""

    def register(kind: Any) -> Any:
        if name in RECORDS:
            raise ValueError(f"the record {name!r} is defined twice")
        attributes = [each.name for each in fields(kind)] if is_dataclass(kind) else kind._fields
        RECORDS[name] = Record(name, kind, dict(zip(stored_fields, attributes, strict=True)))
        return kind

    return register
