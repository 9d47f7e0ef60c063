"""Module and Parameter."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, Self

from lodflow import _state
from lodflow_core import dtypes, random_state
from lodflow_core.context import context
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_core.tensor import Variable


class Parameter(Variable):
    """A variable that is trained."""

    __slots__ = ()

    @api
    def __init__(self, value: Any, dtype: Any = None, *, requires_grad: bool = True) -> None:
        super().__init__(value, dtype, requires_grad=requires_grad)


def uniform_parameter(shape: tuple[int, ...], bound: float, dtype: Any) -> Parameter:
    values = random_state.host_generator().uniform(-bound, bound, shape)
    return Parameter(values.astype(dtypes.as_dtype(dtype)))


class Module:
    """Base of layers and models. Subclasses set attributes and define `forward`.

    Parameters, variables and modules are found in attributes, and in lists, tuples and dicts there.
    There is no need to call `super().__init__()`.
    """

    _training = True
    _revision = 0  # counts changes of attributes, after which compiled functions trace again

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if context.scope is None and name not in ("training", "_training"):
            self.__dict__["_revision"] = self._revision + 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError(
            f"{type(self).__name__} has no forward method.", fix="define forward(self, ...)."
        )

    @api
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.scope is not None:
            context.scope.trace.guard(self, "_revision")
            for name, variable in self.state_dict().items():  # for the program's listing
                variable.name = variable.name or name
        return self.forward(*args, **kwargs)

    @property
    def training(self) -> bool:
        """Whether dropout is on. It is until `eval()` is called."""
        if context.scope is not None:
            context.scope.trace.guard(self, "_training")
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = bool(mode)

    def train(self, mode: bool = True) -> Self:
        """Switch this module and all within it to training, or with False to evaluation."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def modules(self) -> list[Module]:
        """This module and all within it."""
        return [member for _, member in members(self) if isinstance(member, Module)]

    def state_dict(self) -> dict[str, Variable]:
        """Every parameter and variable, once, under a name such as `layers.0.weight`."""
        return {name: member for name, member in members(self) if isinstance(member, Variable)}

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, x) for name, x in self.state_dict().items() if isinstance(x, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Every parameter, once. Optimizers pass over those that are frozen."""
        return [parameter for _, parameter in self.named_parameters()]

    @api
    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Set every variable from arrays or tensors under the names of `state_dict`: all or none."""
        _state.restore(self.state_dict(), values, "the state dict")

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
            for path, member in _children(self)
            if isinstance(member, Module)
        ]
        if settings or not lines:
            return f"{name}({settings})"
        return "\n".join([f"{name}(", textwrap.indent("\n".join(lines), "  "), ")"])


def _children(
    holder: Any, prefix: str = "", seen: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """The modules and variables in a module or container, but not those within these modules."""
    holder = vars(holder) if isinstance(holder, Module) else holder
    for key, member in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if isinstance(member, Module | Variable):
            yield f"{prefix}{key}", member
        elif isinstance(member, list | tuple | dict) and id(member) not in seen:
            yield from _children(member, f"{prefix}{key}.", seen | {id(member)})


def members(root: Any) -> list[tuple[str, Any]]:
    """`root` and every module and variable within it, each under the first name that it has."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(name: str, member: Any) -> None:
        if id(member) not in found:
            found[id(member)] = name, member
            if not isinstance(member, Variable):
                for path, child in _children(member, name and f"{name}."):
                    visit(path, child)

    visit("", root)
    return list(found.values())
