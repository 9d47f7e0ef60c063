"""Recipes: an eager call with its checks already made, as one generated function.

A recipe comes from a trace of the call, so the ops' rules remain the only rules. It launches the
kernels that eager code would, one by one, and records the same ops for the backward pass.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from lodflow_core.base.thread_state import context, override
from lodflow_core.dispatch.ops import note_state
from lodflow_core.errors import user_site
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import Kind
from lodflow_core.ir.values import Residuals, Symbol, Value
from lodflow_core.plugins.kernels import Backend, bind
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing.builder import CONSTANT, STOP_GRADIENT, VIEW, BlockBuilder
from lodflow_core.tracing.rewrite import Renaming

Recipe = Callable[..., Any]
_MAX_KEPT_BYTES = 1 << 14  # of a constant or an index map, which the recipe would keep alive


@dataclasses.dataclass(slots=True, eq=False)
class Origin:
    """The traced op behind the eager ones that a recipe records, and the recipes of its VJP."""

    op: Op
    backend: Backend
    vjps: dict[Hashable, Recipe | None] = dataclasses.field(default_factory=dict)


class _Unfit(Exception):
    """The call does something that a recipe cannot repeat."""


def make_recipe(call: Callable[[], Any], params: Sequence[Any], backend: Backend) -> Recipe | None:
    """A function that does what `call()` does, given the actual value for each of `params`.

    `params` are the unbound values and the variables that `call` uses, or literals. The recipe runs
    in the device's scope. None if `call` needs a tensor's values, other state or a decomposition.
    """
    values = [x for x in params if isinstance(x, Value) and not isinstance(x, Variable)]
    try:
        # The override undoes `with builder` even if Ctrl-C strikes as that ends.
        with override(builder=None, pending=None, recorder=None), BlockBuilder() as builder:
            builder.trace.is_recipe = True
            builder.add_params(dict.fromkeys(y for x in values for y in (*x.symbols(), x)))
            result = call()
        if builder.writes or builder.trace.closers:
            return None
        writer = _Writer(backend, params, builder.trace.reads)
        for op in builder.block.ops:
            writer.add(op)
        return writer.finish(result)
    except Exception:  # the ordinary path serves the call, or says what is wrong with it
        return None


def unbound_copies(items: Sequence[Any]) -> list[Any]:
    """`items` with new values and symbols in place of those of another trace, to use as params."""
    values, renaming = [x for x in items if isinstance(x, Value)], Renaming()
    renaming.clone(list(dict.fromkeys(y for x in values for y in (*x.symbols(), x))))
    return list(map(renaming, items))


@functools.lru_cache(1024)
def _compiled(source: str) -> Any:
    """Calls that differ only in their sizes have the same source."""
    return compile(source, "<lodflow recipe>", "exec")


class _Writer:
    """Writes a recipe's source. It holds only names made here; values reach it through `scope`."""

    def __init__(
        self, backend: Backend, params: Sequence[Any], reads: dict[Variable, Tensor]
    ) -> None:
        self.backend = backend
        self.scope: dict[str, Any] = {
            **{"__name__": __name__, "device": backend.device, "backend": backend},
            **{"new": object.__new__, "Tensor": Tensor, "Residuals": Residuals, "Op": Op},
            **{"context": context, "user_site": user_site, "note_state": note_state},
        }
        self.lines = [f"def recipe({', '.join(f'p{at}' for at in range(len(params)))}):"]
        self.raw: dict[Value, str] = {}  # the name of each value's array, or of the host value
        self.objects: dict[Value, str] = {}  # that of its tensor, once there is one
        self.state: set[Value] = set()  # the reads of variables
        self.shared: set[Value] = set()  # those and the constants, which no result may alias
        self.has_site = False
        for at, x in enumerate(params):
            if isinstance(x, Variable):
                if x in self.objects:
                    raise _Unfit
                self.objects[x] = f"p{at}"
                if x not in reads:
                    continue
                x = reads[x]
                x.variable = None  # a recipe must not keep it alive
                self.state.add(x)
                self.shared.add(x)
            if isinstance(x, Value):
                self._take(x, f"p{at}")
        if len(self.state) < len(reads):
            raise _Unfit

    def _line(self, text: str) -> None:
        self.lines.append(f" {text}")

    def _literal(self, value: Any) -> str:
        if isinstance(value, np.ndarray) and value.nbytes > _MAX_KEPT_BYTES:
            raise _Unfit
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def _new_name(self, value: Value) -> str:
        self.raw[value] = name = f"v{len(self.lines)}_{len(self.raw)}"
        return name

    def _take(self, x: Value, name: str) -> None:
        """Unpack the argument `name`, for which `x` stood in the trace."""
        if isinstance(x, Symbol):
            self.raw[x] = name
            return
        self.objects[x], data = name, f"{name}.storage"
        if isinstance(x, Tensor):
            data += f" if {name}.device is device else {name}.data_on(device)"
            places = [*(f"_shape[{axis}]" for axis in range(x.ndim)), "_lod"]
            for part, place in zip((*x.shape, x.lod), places, strict=True):
                if isinstance(part, Symbol) and part not in self.raw:
                    self._line(f"{self._new_name(part)} = {name}.{place}")
        self._line(f"{self._new_name(x)} = {data}")

    def _raw(self, x: Any) -> str:
        return self.raw[x] if isinstance(x, Value) else self._literal(x)

    def _wrap(self, x: Any, node: str | None = None) -> str:
        """Write a new tensor over the array of `x`, with the op `node` as its history."""
        name = f"t{len(self.lines)}"
        if type(x) is Residuals:
            self._line(f"{name} = Residuals()")
            self._line(f"{name}.storage = {self.raw[x]}; {name}.backend = backend")
            return name
        if type(x) is not Tensor:
            raise _Unfit
        is_static = not any(isinstance(size, Symbol) for size in x.shape)
        fields = {
            **{"block": None, "name": None, "variable": None, "device": "device", "node": node},
            **{"needs_grad": node is not None, "index": x.index if node else 0},
            **{"storage": self.raw[x], "_dtype": self._literal(x.dtype), "_lod": self._raw(x.lod)},
            "_shape": self._literal(x.shape) if is_static else _tuple(map(self._raw, x.shape)),
        }
        self._line(f"{name} = new(Tensor)")
        self._line("; ".join(f"{name}.{field} = {text}" for field, text in fields.items()))
        return name

    def _object(self, x: Any) -> str:
        """The name of what eager code would hold for `x`."""
        if not isinstance(x, Value) or isinstance(x, Symbol):
            return self._raw(x)
        if x not in self.objects:
            if x.needs_grad:  # a source or a cut of the call's own making
                raise _Unfit
            self.objects[x] = self._wrap(x)
        return self.objects[x]

    def add(self, op: Op) -> None:
        """Write the lines of one traced op."""
        definition, device = op.definition, self.backend.device
        if definition is CONSTANT:
            (output,), data = op.outputs, device.from_host(op.attrs["value"])
            if output.needs_grad or op.attrs["value"].nbytes > _MAX_KEPT_BYTES:
                raise _Unfit
            self.raw[output] = self._literal(data)
            self.objects[output] = self._literal(Tensor.wrap(data, output.lod, device))
            self.shared.add(output)
            return
        if any(x.node is op and not x.needs_grad for x in op.outputs):
            raise _Unfit  # the call has switched a result's gradient off, at an unknown point
        is_recorded = any(x.node is op for x in op.outputs)
        call = ", ".join(map(self._raw, op.inputs))
        if definition.kind is Kind.HOST:
            call = f"{self._literal(definition.rule)}({call})"
        elif definition not in (VIEW, STOP_GRADIENT):
            if definition.kind is Kind.RUNTIME or "." in definition.name:
                raise _Unfit
            kernel = self.backend.find(definition, op.inputs, op.attrs)
            if kernel is None or kernel.in_place:
                raise _Unfit
            call = f"{self._literal(bind(kernel, definition, op.attrs, is_recorded))}({call})"
        if definition.aliases and any(x in self.shared for x in op.inputs if type(x) is Tensor):
            call = f"device.copy({call})"
        targets = ", ".join(map(self._new_name, op.outputs))
        self._line(f"[{targets}] = {call}" if definition.many else f"{targets or '_'} = {call}")
        if is_recorded:
            self._record(op)

    def _record(self, op: Op) -> None:
        """Write what `ops.record` does, with all that the trace has settled left out."""
        if not self.has_site:
            self.has_site = True
            self._line("site = context.site or user_site(2)")  # past the recipe and its caller
        inputs, outputs = _tuple(map(self._object, op.inputs)), _tuple(map(self._wrap, op.outputs))
        definition, attrs = self._literal(op.definition), self._literal(op.attrs)
        self._line(f"op = Op({definition}, {inputs}, {attrs}, {outputs}, site)")
        self._line(f"op.origin = {self._literal(Origin(op, self.backend))}")
        reads_state = any(x in self.state for x in op.inputs if type(x) is Tensor)
        if reads_state and op.definition is not VIEW:  # a view has made its own copy
            self._line("note_state(op)")
        self.objects.update({x: self._wrap(x, "op") for x in op.outputs if x.node is op})

    def _result(self, x: Any) -> str:
        if type(x) in (list, tuple):
            items = _tuple(map(self._result, x))
            return items if type(x) is tuple else f"[{items[1:-1]}]"
        if type(x) is dict:
            return f"{{{', '.join(f'{self._literal(k)}: {self._result(x[k])}' for k in x)}}}"
        if type(x) is functools.partial:  # a call for the recipe to make
            return f"{self._literal(x.func)}{_tuple(map(self._result, x.args))}"
        if dataclasses.is_dataclass(x):
            parts = (self._result(getattr(x, field.name)) for field in dataclasses.fields(x))
            return f"{self._literal(type(x))}{_tuple(parts)}"
        if isinstance(x, Value):
            if x in self.shared and x not in self.state:
                raise _Unfit
        elif x is not None and type(x) not in (int, bool, str):
            raise _Unfit
        return self._object(x)

    def finish(self, result: Any) -> Recipe:
        """The function, which returns what `result` stood for."""
        self._line(f"return {self._result(result)}")
        exec(_compiled("\n".join(self.lines)), self.scope)
        return self.scope.pop("recipe")


def _tuple(items: Any) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
