"""Programs that were read from a file, as functions."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lodflow._compile.arguments import LoDArgument
from lodflow._compile.compiled import Compiled
from lodflow._programs.contents import Contents, Slot, is_named_tuple, leaves_of
from lodflow_core import dtypes
from lodflow_core.base import context, override
from lodflow_core.debug import nan_check
from lodflow_core.errors import CheckpointError, FeedError, LodflowError, api, plural
from lodflow_core.executor import checked_feed
from lodflow_core.host import require
from lodflow_core.ir import SymbolicLoD, shapes_match
from lodflow_core.lod import LoD
from lodflow_core.primitives import random_state
from lodflow_core.program import Input
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import abstract, replay, view
from lodflow_ops import functional as ops

_ABSENT = object()


def describe(x: Any) -> str:
    """A type for people, such as `int64[?, 1], 1 LoD level`."""
    if not isinstance(x, Tensor):
        return getattr(
            getattr(x, "kind", None), "__name__", type(x).__name__.removeprefix("Symbolic")
        )
    depth = abstract.depth_of(x.lod)
    levels = "a LoD that varies" if depth is None else plural(depth, "LoD level")
    return f"{x.dtype}{list(x.shape)}" + (f", {levels}" if depth != 0 else "")


def _member(nest: Any, key: Any, name: str | None) -> Any:
    if isinstance(nest, Mapping):
        return nest.get(key if name is None else name, _ABSENT)
    if isinstance(nest, list | tuple):
        return nest[key] if isinstance(key, int) and 0 <= key < len(nest) else _ABSENT
    return _ABSENT if name is None else getattr(nest, name, _ABSENT)


def _feeds(saved: Any, given: Any, path: str) -> Iterator[Any]:
    """What `given` has in the places of the inputs. What was fixed may be left out, not changed."""
    if isinstance(saved, Slot):
        if given is _ABSENT:
            raise FeedError(
                f"The input {path} is missing.", fix="nest the arguments as when it was saved."
            )
        yield given
    elif isinstance(saved, dict | list | tuple):
        is_sequence = isinstance(given, list | tuple) and not isinstance(saved, dict)
        if is_sequence and len(given) != len(saved):
            raise FeedError(
                f"{path} has {plural(len(given), 'item')}, but had {len(saved)} when it was saved.",
                fix="nest the arguments as they were then.",
            )
        for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
            name = saved._fields[key] if is_named_tuple(saved) else None  # type: ignore[union-attr]
            step = f"[{key!r}]" if name is None else f".{name}"
            yield from _feeds(item, _member(given, key, name), path + step)
    elif saved is not ... and given is not _ABSENT:
        is_plain = given is None or isinstance(given, int | float | str)
        if not is_plain or given != saved:
            raise FeedError(
                f"{path} was fixed at {saved!r:.60} when the program was saved, so it cannot be "
                f"{given!r:.60}.",
                fix="leave it out; a number that is to vary is passed as a tensor when saving.",
            )


def _as_feed(declared: Input, value: Any) -> Tensor:
    known = declared.spec
    if isinstance(value, SymbolicLoD):
        return ops.with_lod(ops.zeros((value.rows, 0), bool), value)
    if isinstance(value, LoD):
        value = LoDArgument(value)
    if isinstance(value, Tensor) and (value.needs_grad or context.builder is not None):
        is_float = dtypes.is_float(value.dtype) and dtypes.is_float(known.dtype)
        value = ops.cast(value, known.dtype) if is_float else value
        if context.builder is not None:
            return value
    with override(builder=None):
        found = checked_feed(declared, value)
    return Tensor.wrap(found.storage, found.lod) if isinstance(found, LoDArgument) else found


def _fitted(declared: Input, x: Tensor) -> list[Any]:
    """The parts of a traced tensor, which must have the input's type."""
    known = declared.spec

    def error() -> FeedError:
        return FeedError(
            f"The input {declared.tensor.name!r} is {describe(known)}, but it is given "
            f"{describe(x)}.",
            fix="pass a tensor of the type that it had when the program was saved.",
        )

    kind = x.dtype, x.ndim, abstract.depth_of(x.lod)
    require(kind == (known.dtype, known.ndim, abstract.depth_of(known.lod)), error)
    pairs = zip(known.shape, x.shape, strict=True)
    shape = tuple(have if abstract.varies(want) else want for want, have in pairs)
    require(shapes_match(x.shape, shape), error)
    return abstract.flatten(known, view(x, shape, x.lod))


class LoadedProgram:
    """What `load_program` returns: call it as the saved function was called.

    `input_names` and `output_names` list the tensors that go in and come out, and `weights` holds
    its variables by name.
    """

    def __init__(self, path: Path, contents: Contents) -> None:
        self._path, self._contents = path, contents
        self._run = Compiled(self._replay)
        self.input_names = [str(each.tensor.name) for each in contents.inputs]
        self.output_names = [
            leaf.path
            for leaf in leaves_of(contents.returned, "result")
            if isinstance(leaf.value, Slot)
        ]
        self.weights: dict[str, Variable] = {
            name: each
            for name, each in contents.variables.items()
            if each is not random_state.STATE
        }

    def _replay(self, *feeds: Tensor) -> list[Any]:
        contents, builder = self._contents, context.builder
        assert builder is not None
        arguments = [
            part
            for declared, x in zip(contents.inputs, feeds, strict=True)
            for part in _fitted(declared, builder.lift(x))
        ]
        block = nan_check.with_checks(contents.block) if nan_check.is_on() else contents.block
        results = replay(block, [*arguments, *map(builder.read, contents.variables.values())])
        count = len(contents.results)
        for name, value in zip(contents.written, results[count:], strict=True):
            builder.write(contents.variables[name], value)
        return results[:count]

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = list(self._contents.arguments)
        bound = dict(zip(names, args, strict=False))
        wrong = [name for name in kwargs if name in bound or name not in names]
        if len(args) > len(names) or wrong:
            problem = f"cannot take {wrong[0]}=" if wrong else f"got {len(args)} arguments"
            raise FeedError(
                f"The program in {self._path} {problem}.", fix=f"call it with ({', '.join(names)})."
            )
        return {**bound, **kwargs}

    @api
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        contents, bound = self._contents, self._bind(args, kwargs)
        given = [
            value
            for name, saved in contents.arguments.items()
            for value in _feeds(saved, bound.get(name, _ABSENT), name)
        ]
        feeds = list(map(_as_feed, contents.inputs, given))
        try:
            results = self._run(*feeds)
        except (LodflowError, MemoryError):
            raise
        except Exception as error:  # its checks have been lost, or its ops changed
            if os.environ.get("LODFLOW_TRACEBACK") == "full":
                raise
            raise CheckpointError(
                f"The program in {self._path} failed in a way that none of its checks foresaw.",
                f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}",
                *getattr(error, "__notes__", ())[:1],
                fix="if the file was edited, save it again; LODFLOW_TRACEBACK=full shows more.",
            ) from None
        return _filled(contents.returned, results)

    def __repr__(self) -> str:
        return f"<LoadedProgram {self._path.name}({', '.join(self._contents.arguments)})>"


def _filled(nest: Any, results: Sequence[Any]) -> Any:
    if isinstance(nest, dict):
        return {key: _filled(item, results) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        items = [_filled(item, results) for item in nest]
        return type(nest)(*items) if is_named_tuple(nest) else type(nest)(items)
    return results[nest.index] if isinstance(nest, Slot) else nest
