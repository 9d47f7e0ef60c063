"""A Griffe extension that documents functions which are made or bound at run time.

In the source, the elementwise ops and many of Tensor's methods look like plain attributes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import griffe

import lodflow  # noqa: F401  (importing it binds the methods)
from lodflow_core.base import hints

_PACKAGES = ("lodflow_core", "lodflow_ops")


def _function(name: str, function: Callable[..., Any]) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in inspect.signature(function).parameters.values()
    ]
    text = inspect.getdoc(function)
    return griffe.Function(
        name,
        parameters=griffe.Parameters(*parameters),
        docstring=griffe.Docstring(text) if text else None,
    )


def _inspect_attributes(parent: griffe.Object) -> None:
    for name, member in list(parent.members.items()):
        if member.is_alias or name.startswith("_"):
            continue
        if member.is_module or member.is_class:
            _inspect_attributes(member)
        elif member.is_attribute:
            value = inspect.getattr_static(griffe.dynamic_import(parent.path), name, None)
            if type(value).__module__ == hints.__name__:  # only there to raise a helpful error
                parent.del_member(name)
            elif inspect.isfunction(value):
                parent.set_member(name, _function(name, value))
            elif isinstance(value, property) and value.__doc__:
                member.docstring = griffe.Docstring(value.__doc__)


class RuntimeFunctions(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **context: Any) -> None:
        if pkg.name in _PACKAGES:
            _inspect_attributes(pkg)
