"""What a backend is made of: a device, and sets of kernels."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.errors import BackendError, LodflowError
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import OPS, Kind, OpDef
from lodflow_core.tensor import Tensor

Function = Callable[..., Any]


def primitives() -> list[str]:
    """The names of the ops that every backend must supply."""
    return sorted(name for name, op in OPS.items() if op.kind is Kind.PRIMITIVE)


def cache_folder(name: str) -> Path | None:
    """Where a backend keeps what it compiled; None if that is switched off or cannot be written."""
    chosen = os.environ.get("LODFLOW_CACHE_DIR")
    if chosen == "":
        return None
    try:
        base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        folder = Path(chosen or Path(base or Path.home() / ".cache") / "lodflow") / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


@dataclass(frozen=True)
class Compilation:
    """One compilation by a backend: of what, why, and how long it took."""

    what: str
    reason: str
    seconds: float
    from_cache: bool  # whether the persistent cache had it

    def __str__(self) -> str:
        source = ", from the cache" if self.from_cache else ""
        return f"{self.what}: {self.reason} ({self.seconds:.2f} s{source})"

    def record(self, history: list[Compilation]) -> None:
        """Add this to a device's `compilations`, and print it if the user asked for that."""
        history.append(self)
        if os.environ.get("LODFLOW_LOG_COMPILATIONS", "") not in ("", "0"):
            print(f"lodflow compiled {self}", file=sys.stderr)


@dataclass
class _Notice:
    """Says once why a first run is slow: at a terminal, or anywhere once `is_wanted` is set."""

    is_wanted: bool = False
    is_given: bool = False

    def give(self, text: str) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone
            if not self.is_given and (self.is_wanted or sys.stderr.isatty()):
                self.is_given = True
                sys.stderr.write(f"lodflow: {text}\n")


cold_start = _Notice()


class Device:
    """Where a backend keeps its arrays, which need only `shape` and a NumPy `dtype`.

    This base class keeps NumPy arrays on the host.
    """

    description = "CPU"
    # If set, kernels run only inside regions, which `lodflow_compile_region` compiles.
    compiles = False
    compilations: Sequence[Compilation] = ()

    def from_host(self, array: np.ndarray) -> Any:
        """The device's form of `array`. They may share memory; kernels never write to inputs."""
        return array

    def state_from_host(self, array: np.ndarray) -> Any:
        """As `from_host`, but a copy, since updates write into it."""
        return self.from_host(np.array(array, order="C"))

    def to_host(self, data: Any) -> np.ndarray:
        """A NumPy array with the values of `data`. They may share memory."""
        return np.asarray(data)

    def copy(self, data: Any) -> Any:
        """An array that shares no memory with `data`."""
        return np.array(data, order="C")

    def session(self) -> contextlib.AbstractContextManager[Any]:
        """Settings that must hold while kernels run, and no longer."""
        return np.errstate(all="ignore")

    def scope(self) -> Any:
        """An object whose `run(function, *args, **kwargs)` makes one call as in a session.

        Every eager op uses it, so a device may offer a cheaper one than this.
        """
        return _InSession(self)

    def synchronize(self) -> None:
        """Wait until all that was launched is done, so that it can be timed."""

    def settle(self, results: Sequence[Any]) -> None:
        """Raise the error of the first deferred check that failed. State is written only after.

        `results` are about to be returned, so a device that has to wait may fetch them in the same
        transfer.
        """

    def can_compile(self, op: Op) -> bool:
        """Whether this loop or branch can be part of a region. Otherwise the host runs it."""
        return False

    def run_op(self, backend: Backend, op: Op, arguments: Sequence[Any]) -> Sequence[Any]:
        """Run one eager op and return its outputs' data. Called only if `compiles` is set."""
        raise NotImplementedError


@dataclass(slots=True)
class _InSession:
    device: Device

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self.device.session():
            return function(*args, **kwargs)


@dataclass(frozen=True)
class BackendInfo:
    """A backend's name, and how to start it."""

    name: str
    summary: str
    # Takes what follows the colon in "name:device", or None. Raises if the backend cannot run.
    open: Callable[[str | None], Device]
    install: str = ""  # what to install when it cannot


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op: `run(*inputs, **attrs)` on raw arrays and host values.

    - `accepts(*inputs, **attrs)` sees the inputs' types, not their data, and may decline.
    - `gradient(saved, inputs, outputs, cotangents, needs, **attrs)` is the backward pass of a fused
      compound. It returns one entry for each input; the cotangent of an unused output is None.
      `run` then also gets `save=`, and returns its residuals, `saved`, as a last output.
    - `in_place`: it may overwrite the state that it updates, and must not fail.
    - `together(calls, **attrs)` is the foreach form of an in-place kernel. Each of `calls` holds
      the inputs of one update, whose state must stay in the same arrays.
    - `deferred`: a check that leaves its error to `Device.settle`. In a program it gets `site=`,
      the user's line.
    - `steady`: the positions of the inputs that `run` may get as a `Steady`.
    """

    run: Function
    accepts: Function | None = None
    gradient: Function | None = None
    in_place: bool = False
    together: Function | None = None
    deferred: bool = False
    steady: tuple[int, ...] = ()


@dataclass(slots=True)
class Steady:
    """A weight or other input that a kernel may prepack.

    A kernel gets the same object for as long as `array` is unchanged, so it can cache a packed form
    in `derived`.
    """

    array: Any
    derived: dict[Hashable, Any] = field(default_factory=dict)  # for kernels to fill


@dataclass(frozen=True)
class Fusion:
    """One kernel for two ops, where only `second` uses `first`'s output, as its first input.

    It is called with the inputs of `first`, the other inputs of `second`, and both ops' attributes.
    If `second` is an update, it takes the output at the position `at`, and so the inputs of `first`
    come there.
    """

    first: str
    second: str
    kernel: Kernel
    at: int = 0


class Term(NamedTuple):
    """One op of a formula. Its `inputs` index the formula's operands, then its earlier terms."""

    op: str
    inputs: tuple[int, ...]
    run: Function  # the op's own kernel


@dataclass(frozen=True)
class Formula:
    """Elementwise fusion: builds one kernel for a tree of ops of one shape and type.

    `accepts(op_name, output, *inputs)` sees types, not data. `build(terms, dtype)` returns a
    function of at most `most_operands` operands, which may need broadcasting.
    """

    accepts: Function
    build: Function
    most_operands: int


# Changes a plan's lowered block in place, before it is fused. It may reorder the ops, and replace
# some by runtime ops that give the same values. It is not called for a backend that compiles.
Rewrite = Callable[[Block, "Backend"], None]
# The same for a whole plan, once it is fused and prepacked. It also gets the values that are as a
# rule the same objects in every run, and may add a `shortcut` before a stretch of ops.
Finisher = Callable[[Block, "Backend", Collection[Any]], None]


class Kernels:
    """The kernels of one set, by op name."""

    def __init__(self) -> None:
        self.by_op: dict[str, Kernel] = {}
        self.fusions: list[Fusion] = []
        self.formula: Formula | None = None
        self.rewrites: list[Rewrite] = []
        self.finishers: list[Finisher] = []

    def add(self, name: str, **options: Any) -> Callable[[Function], Function]:
        """Register the decorated function as the kernel of an op. Options are those of `Kernel`."""

        def register(run: Function) -> Function:
            kernel, definition = Kernel(run, **options), OPS.get(name)
            if definition is None or definition.kind not in (Kind.PRIMITIVE, Kind.COMPOUND):
                raise BackendError(f"There is no op named {name!r} that a kernel can implement.")
            if name in self.by_op:
                raise BackendError(f"One kernel set implements {name!r} twice.")
            if (definition.gradient_op is None) != (kernel.gradient is None):
                verb = "needs" if kernel.gradient is None else "cannot have"
                raise BackendError(f"A kernel for {name!r} {verb} a gradient kernel.")
            self.by_op[name] = kernel
            return run

        return register

    def fuse(
        self, first: str, second: str, at: int = 0, **options: Any
    ) -> Callable[[Function], Function]:
        """Register the decorated function as a `Fusion` of two ops."""

        def register(run: Function) -> Function:
            self.fusions.append(Fusion(first, second, Kernel(run, **options), at))
            return run

        return register


ON_NEW_KERNEL: list[Callable[[], None]] = []  # each forgets the kernels that a cache has chosen


def kernel(definition: OpDef, backend: str, **options: Any) -> Callable[[Function], Function]:
    """Make the decorated function the kernel of a compound on one backend, without a plugin.

    It takes and returns that backend's arrays. The options are those of `Kernel`.
    """

    def register(run: Function) -> Function:
        checked = Kernels()
        checked.add(definition.name, **options)(run)
        definition.kernels.setdefault(backend, []).insert(0, checked.by_op[definition.name])
        for forget in ON_NEW_KERNEL:
            forget()
        return run

    return register


@dataclass(frozen=True)
class KernelSet:
    """A named group of kernels. Where sets overlap, the one of higher priority is tried first.

    `known_failures` gives the reason for each conformance check, by name, that fails with this set.
    """

    name: str
    load: Callable[[], Kernels]  # heavy imports belong in here
    priority: int = 0
    summary: str = ""
    known_failures: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Region:
    """Ops to compile as one call. Host values, computed beforehand, are among the block's params.

    `state` pairs the positions of a param and a result that are a variable's old and new value.
    Those params may be donated. If a check fails, those results must hold the old values.
    """

    block: Block
    state: tuple[tuple[int, int], ...] = ()


# Takes the arguments and does all that may be slow or fail (compiling, above all). The function
# it returns launches the work, and gives the results and the error of a failed check, if any.
CompiledRegion = Callable[..., Callable[[], tuple[Sequence[Any], LodflowError | None]]]


@dataclass(eq=False)
class Backend:
    """A backend that is ready to run: a device, and its kernel sets resolved to one table."""

    name: str
    device: Device = field(repr=False)
    kernel_sets: tuple[str, ...]
    table: dict[str, list[Kernel]] = field(repr=False)
    fusions: list[Fusion] = field(repr=False)
    formula: Formula | None = field(default=None, repr=False)
    rewrites: Sequence[Rewrite] = field(default=(), repr=False)
    finishers: Sequence[Finisher] = field(default=(), repr=False)
    compile_region: Callable[[Region], CompiledRegion] = field(init=False, repr=False)

    def find(
        self, definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any]
    ) -> Kernel | None:
        """The best kernel that accepts these inputs; None means that the op is decomposed."""
        if definition.forward_op is not None:
            attrs = dict(attrs)
            inputs = inputs[1 : 1 + len(attrs.pop("needs"))]
            definition = definition.forward_op
        kernels = self.table.get(definition.name, ())
        if definition.kernels:
            kernels = [*definition.kernels.get(self.name, ()), *kernels]
        for kernel in kernels:
            if kernel.accepts is None or kernel.accepts(*inputs, **attrs):
                return kernel
        if definition.kind is Kind.PRIMITIVE:
            types = ", ".join(str(x.dtype) for x in inputs if isinstance(x, Tensor))
            raise BackendError(
                f"The backend {self.name!r} has no kernel for {definition.name}({types}).",
                fix="use another element type, or another backend.",
            )
        return None


def bind(kernel: Kernel, definition: OpDef, attrs: dict[str, Any], save: bool) -> Function:
    """The kernel as a function of the op's positional inputs alone."""
    if definition.forward_op is not None:
        return functools.partial(_run_gradient, kernel.gradient, **attrs)
    if definition.gradient_op is not None:
        return functools.partial(kernel.run, **attrs, save=save)
    return functools.partial(kernel.run, **attrs) if attrs else kernel.run


def split_gradient_inputs(flat: Sequence[Any], input_count: int) -> tuple[Any, ...]:
    """Group a gradient op's inputs: saved, forward inputs, forward outputs, cotangents."""
    first_output = 1 + input_count
    first_cotangent = (first_output + len(flat)) // 2
    return flat[0], flat[1:first_output], flat[first_output:first_cotangent], flat[first_cotangent:]


def _run_gradient(gradient: Any, *flat: Any, needs: tuple[bool, ...], **attrs: Any) -> Any:
    results = gradient(*split_gradient_inputs(flat, len(needs)), needs, **attrs)
    return tuple(result for result, needed in zip(results, needs, strict=False) if needed)
