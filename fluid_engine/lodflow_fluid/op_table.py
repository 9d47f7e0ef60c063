"""The table of Fluid's op types. It serves layers, `append_op`, dygraph and loaded models alike.

An entry is a function of core tensors, in a module under `operators/`. Its positional parameters
are the op's input slots, and its keyword-only parameters are the attributes, annotated with their
types.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lodflow_core.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from lodflow_core.primitives import dense
from lodflow_fluid.host_tensors import as_host_tensor, folded, size_of, sizes_of

__all__ = [
    "Long",
    "OpType",
    "as_host_tensor",
    "attribute_type",
    "control_operator",
    "host_operator",
    "is_known",
    "lookup",
    "operator",
    "size_of",
    "sizes_of",
]

Long: TypeAlias = int  # annotates an attribute that Fluid stores in 64 bits
_F = TypeVar("_F", bound=Callable[..., Any])
_TYPE_NAMES = {
    "Block": "BLOCK",
    "Long": "LONG",
    "bool": "BOOL",
    "float": "FLOAT",
    "int": "INT",
    "str": "STRING",
}
_NO_DEFAULT = inspect.Parameter.empty


class Slot(NamedTuple):
    is_optional: bool
    takes_many: bool
    takes_sparse: bool


class Attribute(NamedTuple):
    type: str  # its name in Fluid's model files, such as "INTS"
    default: Any
    parameter: str


def _is_list(annotation: str) -> bool:
    return re.search(r"\b(list|Sequence|tuple)\b", annotation) is not None


def _type_name(annotation: str) -> str:
    words = re.findall(r"\w+", annotation)
    name = next((_TYPE_NAMES[word] for word in words if word in _TYPE_NAMES), "INT")
    return f"{name}S" if _is_list(annotation) else name


@dataclass
class OpType:
    """One op type: its slots, its attributes and its translation."""

    name: str
    function: Callable[..., Any]
    outputs: tuple[str, ...] = ()
    inputs: dict[str, Slot] = field(default_factory=dict)
    attrs: dict[str, Attribute] = field(default_factory=dict)
    declare: Callable[[Any], None] | None = None
    infers: bool = False
    # "values" for a function of tensors, "control" for one of (op, frame), and "before" or
    # "after" for one of (op, scope) that runs outside the plan.
    kind: str = "values"
    has_effect: bool = False  # it runs even if nothing needs its outputs

    def read_signature(self) -> None:
        for name, parameter in inspect.signature(self.function).parameters.items():
            annotation, default = parameter.annotation, parameter.default
            text = annotation.__name__ if type(annotation) is type else str(annotation)
            if parameter.kind is parameter.KEYWORD_ONLY:
                self.attrs[name.removesuffix("_")] = Attribute(_type_name(text), default, name)
            elif self.kind == "values" and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                is_optional = default is not _NO_DEFAULT
                self.inputs[name] = Slot(is_optional, _is_list(text), "SparseRows" in text)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {
            name: list(each.default) if isinstance(each.default, tuple) else each.default
            for name, each in self.attrs.items()
            if each.default is not _NO_DEFAULT and each.default is not None
        }

    def check_slots(self, inputs: Mapping[str, Sequence[Any]]) -> None:
        """Require the inputs to be those that the translation takes."""
        if self.kind != "values":
            return
        for name, values in inputs.items():
            if len(values) and name not in self.inputs:
                raise ArgumentError(
                    f"The op {self.name} has no input {name!r} in lodflow.",
                    fix=f"use the inputs {', '.join(self.inputs)}.",
                )
            if len(values) > 1 and not self.inputs[name].takes_many:
                raise ArgumentTypeError(
                    f"{self.name}: its {name} takes one variable, not a list of {len(values)}.",
                    fix="pass one variable; join several with layers.concat.",
                )
        for name, slot in self.inputs.items():
            if not slot.is_optional and not len(inputs.get(name, ())):
                raise ArgumentTypeError(
                    f"{self.name}: nothing was given for its input {name}.", fix="pass a variable."
                )

    def settings(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments of the translation."""
        found = {}
        for name, attribute in self.attrs.items():
            if name in attrs:
                found[attribute.parameter] = attrs[name]
            elif attribute.default is _NO_DEFAULT:
                raise ArgumentError(
                    f"{self.name}: the attribute {name!r} is missing.", fix="add it to attrs."
                )
        return found

    def run(
        self,
        inputs: Mapping[str, Sequence[Any]],
        attrs: Mapping[str, Any],
        wanted: Collection[str] | None = None,
    ) -> dict[str, list[Any]]:
        """Translate one op: core values by input slot, to core values by `wanted` output slot."""
        if self.kind != "values":
            raise UnsupportedError(
                f"The op {self.name} works only in a static program.",
                fix="in dygraph, use Python's own loops, branches and lists.",
            )
        self.check_slots(inputs)
        arguments: dict[str, Any] = {}
        for name, values in inputs.items():
            if len(values):
                slot = self.inputs[name]
                if slot.takes_many:
                    arguments[name] = list(values if slot.takes_sparse else map(dense, values))
                else:
                    arguments[name] = values[0] if slot.takes_sparse else dense(values[0])
        result: Any = folded(self.name, arguments, attrs)
        if result is None:
            result = self.function(**arguments, **self.settings(attrs))
        if not isinstance(result, dict):
            is_several = isinstance(result, tuple) and len(self.outputs) > 1
            result = dict(zip(self.outputs, result if is_several else (result,), strict=False))
        outputs = {}
        for name, value in result.items():
            if wanted is None or name in wanted:
                value = value() if callable(value) else value
                if value is not None:
                    outputs[name] = list(value) if isinstance(value, (list, tuple)) else [value]
        return outputs


_TYPES: dict[str, OpType] = {}


def _register(name: str, **fields: Any) -> Callable[[_F], _F]:
    def decorate(function: _F) -> _F:
        if name in _TYPES:
            raise ValueError(f"the Fluid op type {name!r} is defined twice")
        _TYPES[name] = OpType(name, function, **fields)
        _TYPES[name].read_signature()
        return function

    return decorate


def operator(
    name: str,
    outputs: str | Sequence[str] = "Out",
    declare: Callable[[Any], None] | None = None,
    infer: bool = True,
    has_effect: bool = False,
) -> Callable[[_F], _F]:
    """Register a translation. It returns one value, a tuple ordered as `outputs`, or a dict.

    An output may be a function, which is called only if that output is used. `declare(op)` corrects
    the outputs' declarations where Fluid's differ from what the translation gives.
    """
    slots = tuple(outputs.split() if isinstance(outputs, str) else outputs)
    return _register(name, outputs=slots, declare=declare, infers=infer, has_effect=has_effect)


def control_operator(
    name: str, declare: Callable[[Any], None] | None = None, has_effect: bool = False
) -> Callable[[_F], _F]:
    """Register `function(op, frame, **attrs)`, which reads and writes the frame's variables."""
    return _register(name, kind="control", declare=declare, has_effect=has_effect)


def host_operator(name: str, when: str = "before") -> Callable[[_F], _F]:
    """Register `function(op, scope)`, which runs "before" the plan and gives feeds, or "after"."""
    return _register(name, kind=when)


def is_known(name: str) -> bool:
    return name in _TYPES


def known_types() -> list[str]:
    return sorted(_TYPES)


def lookup(name: str) -> OpType:
    if not is_known(name):
        close = difflib.get_close_matches(str(name), _TYPES, n=1, cutoff=0.85)
        fix = f"did you mean {close[0]!r}?" if close else "build it from the layers that there are."
        if str(name).endswith("_grad"):
            fix = "use the forward program, and add its gradients with append_backward or minimize."
        raise UnsupportedError(f"lodflow does not provide the Fluid op type {name!r}.", fix=fix)
    return _TYPES[name]


def attribute_type(op_type: str, name: str, value: Any) -> str:
    """The name of an attribute's type in Fluid's files, judged by its value if it is not listed."""
    if is_known(op_type) and name in _TYPES[op_type].attrs:
        return _TYPES[op_type].attrs[name].type
    if name == "op_role_var":
        return "STRINGS"
    if isinstance(value, list | tuple):
        return f"{attribute_type('', '', value[0]) if value else 'INT'}S"
    return _type_name(type(value).__name__)
