"""Errors for names that other frameworks have, saying what to write here instead."""

from __future__ import annotations

from typing import Any, NoReturn

from lodflow_core.errors import UnknownAttributeError, api


class Absent:
    """A class attribute that does not exist: reading it raises an error with `fix`.

    A subclass or an instance may still define the name.
    """

    def __init__(self, fix: str) -> None:
        self._fix = fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _refuse(self, instance: object) -> NoReturn:
        message = f"{type(instance).__name__} has no attribute {self._name!r}."
        raise UnknownAttributeError(message, fix=self._fix)

    @api
    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else self._refuse(instance)


class Unsettable(Absent):
    """An absent attribute that cannot be set either, since nothing would read it."""

    @api
    def __set__(self, instance: object, value: object) -> None:
        self._refuse(instance)
