"""Executor: checks feeds against a program, and runs it."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base import trees
from lodflow_core.base.thread_state import override, updates
from lodflow_core.errors import ArgumentTypeError, FeedError, LodflowError, api, plural
from lodflow_core.execution.runner import Runner
from lodflow_core.ir.values import Value
from lodflow_core.plugins.discovery import current_backend, open_backend
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.conversion import from_data
from lodflow_core.primitives.parsing import convert_array, importer_of
from lodflow_core.program import Input, Program
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.abstract import depth_of, varies
from lodflow_core.tracing.builder import snapshot


def checked_feed(declared: Input, value: Any) -> Tensor:
    """Convert a feed to a tensor of the input's type, and check its shape and LoD depth."""
    spec, depth = declared.spec, depth_of(declared.spec.lod)
    about = f"The input {declared.tensor.name!r}"
    place = f"It was declared at {declared.site}"
    if not isinstance(value, Tensor):
        is_list = isinstance(value, list | tuple)
        is_foreign = importer_of(value) is not None  # it may have a LoD of its own
        try:
            wanted = spec.dtype if is_list and dtypes.is_float(spec.dtype) else None
            value = from_data(value, wanted, depth if is_list else None if is_foreign else 0)
        except LodflowError as error:
            reason = error.cause.removeprefix("tensor: ")
            raise FeedError(
                f"{about} cannot take its feed: {reason}", place, fix=error.fix
            ) from None
    if depth_of(value.lod) != depth:
        raise FeedError(
            f"{about} has {plural(depth, 'LoD level')}, but its feed has {depth_of(value.lod)}.",
            place,
            fix="feed nested lists, or lodflow.tensor(rows, lengths=...)."
            if depth
            else "feed x.values.",
        )
    pairs = zip(spec.shape, value.shape, strict=False)
    if value.ndim != spec.ndim or any(not varies(want) and want != have for want, have in pairs):
        raise FeedError(
            f"{about} has the shape {spec.shape}, but its feed has {value.shape}.",
            place,
            fix="feed a batch of that shape, or declare None for a size that varies.",
        )
    if value.dtype == spec.dtype:
        return snapshot(value)
    if dtypes.is_float(value.dtype) and not dtypes.is_float(spec.dtype) and 0 not in value.shape:
        raise FeedError(
            f"{about} is {spec.dtype}, but its feed is {value.dtype}.",
            place,
            fix=f"build the feed from ints, or convert it with .astype('{spec.dtype}').",
        )
    return Tensor.wrap(convert_array(value.numpy(), spec.dtype, about), value.lod)


class Executor:
    """Runs programs on one backend; by default, on whichever is current at each run.

    >>> import lodflow as lf
    >>> with lf.Program() as program:
    ...     total = program.input("x", [None], "int64", lod_depth=1).sum()
    >>> lf.Executor().run(program, feed={"x": [[1, 2], [3]]}, fetch=total).item()
    6
    """

    @api
    def __init__(self, backend: str | Backend | None = None) -> None:
        self._backend = None if backend is None else open_backend(backend)

    @property
    def backend(self) -> Backend:
        """The backend that the next run uses."""
        return self._backend or current_backend()

    @api
    def run(
        self, program: Program, feed: Mapping[str, Any] | None = None, fetch: Any = None
    ) -> Any:
        """Run `program`, write its state, and return the values of `fetch`, nested as it is.

        `feed` maps input names to tensors, arrays or nested lists. Only what the fetches and the
        state need is computed, and only that needs feeds. A variable is fetched as the run left
        it. A run that fails changes no state.
        """
        if not isinstance(program, Program) or not isinstance(feed, Mapping | None):
            raise ArgumentTypeError(
                f"Executor.run takes a Program and a dict, not a {type(program).__name__} and a "
                f"{type(feed).__name__}.",
                fix="call executor.run(program, feed={'name': data}, fetch=[tensor]).",
            )
        feed, (fetches, tree) = feed or {}, trees.flatten(fetch)
        key = (self.backend, tuple(feed), tuple(map(id, fetches)))
        if key not in program._runners or program.builder.is_open:
            _check_request(program, feed, fetches)
            program._runners[key] = Runner(program, feed, fetches, self.backend)
        runner = program._runners[key]
        with override(builder=None, grad_enabled=False):
            feeds = list(map(checked_feed, runner.inputs, feed.values()))
        with updates.lock if runner.written else contextlib.nullcontext():
            return trees.unflatten(tree, runner(runner.arguments(feeds)))


def _check_request(program: Program, feed: Mapping[str, Any], fetches: list[Any]) -> None:
    for name in feed:
        if name not in program.inputs:
            close = difflib.get_close_matches(str(name), program.input_names, n=1)
            raise FeedError(
                f"The feed {name!r} is not an input of the program, whose inputs are "
                f"{program.input_names}.",
                fix=f"did you mean {close[0]!r}?" if close else "feed by these names.",
            )
    for value in fetches:
        if not isinstance(value, Value | int):
            raise ArgumentTypeError(
                f"Executor.run cannot fetch {value!r:.60}.",
                fix="fetch the tensors that the program's ops returned.",
            )
