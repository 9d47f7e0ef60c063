"""Module and Parameter."""

from __future__ import annotations

import copy
import textwrap
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType
from typing import Any, Self

from lodflow import _state
from lodflow._compile.compiled import Compiled
from lodflow._compile.guards.conditions import PLAIN
from lodflow._compile.guards.sources import is_library_class
from lodflow.nn import serving, strays
from lodflow.nn.enclosed import attributes_held, copy_function, enclosed
from lodflow_core import dtypes
from lodflow_core.base import Absent, context, flag, guard, override, set_guarded
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentTypeError, DTypeError, api
from lodflow_core.primitives import random_state
from lodflow_core.tensor import Tensor, Variable

MAX_NESTED_CALLABLES = 8
MAX_ITEMS_SEARCHED = 64  # in each container of an object that a module holds
_CONTAINERS = (list, tuple, dict, deque)


class Parameter(Variable):
    """A variable that is trained."""

    __slots__ = ("__weakref__",)

    @api
    def __init__(
        self, value: Any, dtype: DTypeLike | None = None, *, requires_grad: bool = True
    ) -> None:
        super().__init__(value, dtype, requires_grad=requires_grad)


def parameter_dtype(dtype: DTypeLike) -> Any:
    """Check a layer's `dtype` argument, which must be a float type."""
    dtype = dtypes.as_dtype(dtype)
    if not dtypes.is_float(dtype):
        raise DTypeError(
            f"A layer's weights cannot be {dtype}.", fix="use dtype='float32' or 'float64'."
        )
    return dtype


def uniform_parameter(shape: tuple[int, ...], bound: float, dtype: DTypeLike) -> Parameter:
    """A parameter of `shape`, drawn uniformly between `-bound` and `bound`."""
    dtype = parameter_dtype(dtype)
    return Parameter(random_state.host_generator().uniform(-bound, bound, shape), dtype)


class Module:
    """Base of layers and models. Subclasses set attributes and define `forward`.

    Parameters, variables and modules are found in attributes, and in the containers and functions
    there. There is no need to call `super().__init__()`.

    >>> from lodflow import nn, ops, tensor
    >>> class Encoder(nn.Module):
    ...     def __init__(self):
    ...         self.embed = nn.Embedding(100, 8)
    ...
    ...     def forward(self, words):
    ...         return ops.sequence_pool(self.embed(words), "mean")
    >>> encoder = Encoder()
    >>> encoder(tensor([[4, 8, 15], [16]])).shape, list(encoder.state_dict())
    ((2, 8), ['embed.weight'])
    """

    _training = True

    to = cuda = cpu = Absent("choose the device with lodflow.set_backend; weights follow it.")
    zero_grad = Absent("leave it out: gradients are never stored.")
    register_buffer = Absent("set an attribute to a lodflow.Variable(value).")

    @api
    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        is_data = hasattr(value, "__array__") or isinstance(value, int | float)
        if isinstance(old, Variable) and is_data and not isinstance(value, Variable):
            raise ArgumentTypeError(
                f"{type(self).__name__}.{name} is a {type(old).__name__}. A "
                f"{type(value).__name__} in its place would be neither trained nor saved.",
                fix=f"keep it and call .{name}.assign(value), or set a new {type(old).__name__}.",
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        for _, item in _items(self):
            if isinstance(item, FunctionType) and id(item) not in memo and _holds_members(item):
                copy_function(item, _holds_members, memo)
        state: Any = copy.deepcopy(self.__getstate__() or {}, memo)
        getattr(clone, "__setstate__", vars(clone).update)(state)
        return clone

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call of the module computes. Subclasses define it."""
        raise ArgumentTypeError(
            f"{type(self).__name__} has no forward method.", fix="define forward(self, ...)."
        )

    @api
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.builder is not None:
            guard(self, "forward")
            with override(recorder=None):
                for name, variable in self.named_variables().items():  # for the program's listing
                    variable.name = variable.name or name
        return self.forward(*args, **kwargs)

    @property
    def training(self) -> bool:
        """Whether dropout is on and `BatchNorm` learns, as they do until `eval()` is called."""
        guard(self, "_training")
        return self._training and not serving.is_served(self)

    @training.setter
    @api
    def training(self, mode: bool) -> None:
        serving.note_mode_change(self)
        set_guarded(self, "_training", flag("train", "mode", mode))

    @api
    def train(self, mode: bool = True) -> Self:
        """Switch this module and all within it to training, or with False to evaluation."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    @api
    def requires_grad_(self, wanted: bool = True) -> Self:
        """Train every parameter within this module, or with False freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad = wanted
        return self

    @api
    def modules(self) -> list[Module]:
        """This module and all within it."""
        return [member for _, member in members(self) if isinstance(member, Module)]

    @api
    def named_variables(self) -> dict[str, Variable]:
        """Every parameter and variable, once, under a name such as `layers.0.weight`."""
        found = {name: member for name, member in members(self) if isinstance(member, Variable)}
        if context.builder is None:
            strays.claim(found.values())
        return found

    @api
    def state_dict(self) -> dict[str, Tensor]:
        """The present value of each of `named_variables`. Later training leaves them alone."""
        return _state.snapshots(self.named_variables())

    @api
    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """(name, parameter) for every parameter, once. The names are those of `state_dict`."""
        found = members(self)
        _note_strays(found)
        return [(name, x) for name, x in found if isinstance(x, Parameter)]

    @api
    def parameters(self) -> list[Parameter]:
        """Every parameter, once. Optimizers skip those that are frozen."""
        return [parameter for _, parameter in self.named_parameters()]

    @api
    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Set every variable from the array or tensor of its name in `state_dict`, or set none."""
        _state.restore(self.named_variables(), values, "the state dict")

    def _settings(self) -> str:
        return ""

    def __repr__(self) -> str:
        return self._show(frozenset())

    def _show(self, outer: frozenset[int]) -> str:
        name, settings = type(self).__name__, self._settings()
        if id(self) in outer:
            return f"{name}(...)"
        lines = [
            f"{path}: {member._show(outer | {id(self)})}"
            for path, member in _items(self)
            if isinstance(member, Module)
        ]
        if settings or not lines:
            return f"{name}({settings})"
        return "\n".join([f"{name}(", textwrap.indent("\n".join(lines), "  "), ")"])


def _items(
    holder: Any, prefix: str = "", seen: frozenset[int] = frozenset(), limit: int | None = None
) -> Iterator[tuple[str, Any]]:
    """All that a module or container holds, apart from plain data, with containers opened."""
    items = vars(holder) if isinstance(holder, Module) else holder
    pairs = items.items() if isinstance(items, Mapping) else enumerate(items)
    for key, item in list(islice(pairs, limit)):
        if type(item) in PLAIN:
            continue
        item = uncompiled(item)
        if isinstance(item, set | frozenset) and any(isinstance(x, Module) for x in item):
            raise ArgumentTypeError(
                f"{prefix}{key} is a set of modules, which gives their parameters no names.",
                fix="use a list or a dict.",
            )
        found = [(f"{prefix}{key}", item)]
        if isinstance(item, _CONTAINERS):
            inner = _items(item, f"{prefix}{key}.", seen | {id(item)}, limit)
            found = [] if id(item) in seen else list(inner)
        if isinstance(holder, Module) and any(isinstance(x, Module | Variable) for _, x in found):
            guard(holder, str(key))
        yield from found


def _enclosed_members(
    item: Any, root: Any, seen: frozenset[int] = frozenset()
) -> list[tuple[str, Any]] | None:
    """The modules and variables inside a function or another callable.

    None if it refers to `root` or to an optimizer: it then uses the model, and is no part of it.
    """
    if not callable(item) or len(seen) == MAX_NESTED_CALLABLES:
        return []
    seen |= {id(item)}
    found: list[tuple[str, Any]] = []
    for name, inner in _items({f"<{key}>": value for key, value in enclosed(item).items()}):
        if inner is root or hasattr(type(inner), "apply_gradients"):
            return None
        if isinstance(inner, Module | Variable):
            found.append((name, inner))
        elif id(inner) not in seen:
            deeper = _enclosed_members(inner, root, seen)
            if deeper is None:
                return None
            found += [(f"{name}.{path}", member) for path, member in deeper]
    return found


def _holds_members(item: object) -> bool:
    return any(
        isinstance(x, Module | Variable) or _enclosed_members(x, None) for _, x in _items([item])
    )


def uncompiled(member: Any) -> Any:
    """The module behind `lodflow.compile(module)`; anything else as it is."""
    return member.__wrapped__ if isinstance(member, Compiled) else member


def members(root: Any) -> list[tuple[str, Any]]:
    """`root` and every module and variable within it, each under the first name that it has.

    Those inside functions come last, with names such as `layers.1.<inner>`.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    others: deque[tuple[str, Any]] = deque()

    def visit(name: str, member: Any) -> None:
        if id(member) not in seen:
            seen.add(id(member))
            while name in found:  # as for the keys 1 and "1"
                name += "'"
            found[name] = member
            for path, item in (
                () if isinstance(member, Variable) else _items(member, name and f"{name}.")
            ):
                if isinstance(item, Module | Variable):
                    visit(path, item)
                else:
                    others.append((path, item))

    visit("", root)
    while others:
        name, item = others.popleft()
        for path, member in _enclosed_members(item, root) or ():
            visit(f"{name}.{path}", member)
    listed = list(found.items())
    found.clear()  # `visit` refers to itself, and would keep these alive until a collection
    return listed


def _note_strays(found: list[tuple[str, Any]]) -> None:
    """Note the layers that these modules hold on their class or in a plain object; see `strays`."""
    strays.claim(member for _, member in found)
    for name, module in found:
        if not isinstance(module, Module):
            continue
        classes = (vars(cls) for cls in type(module).__mro__ if not is_library_class(cls))
        held = {key: x for own in classes for key, x in own.items() if not key.startswith("__")}
        for key, holder in vars(module).items():
            if not callable(holder) and not isinstance(holder, Tensor):
                held |= {f"{key}.{inner}": x for inner, x in attributes_held(holder).items()}
        for path, item in _items(held, limit=MAX_ITEMS_SEARCHED):
            if isinstance(item, Module | Parameter):
                strays.note(
                    f"{name or type(module).__name__}.{path}", (x for _, x in members(item))
                )
