"""A saved model with weights of its own, ready to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lodflow.fluid.executor import Executor
from lodflow.fluid.io import _values
from lodflow.fluid.io._inference_models import runnable
from lodflow_core.base import listed, nearest, shorten
from lodflow_core.errors import CheckpointError, FeedError, api, plural
from lodflow_core.tensor import Tensor
from lodflow_fluid.formats import models
from lodflow_fluid.formats.models import PathLike
from lodflow_fluid.formats.programs import ProgramRecord
from lodflow_fluid.graph.program import Program
from lodflow_fluid.places import CPUPlace, Place
from lodflow_fluid.scope import Scope


class Runnable:
    """An inference program, its scope and its executor. Threads may share one."""

    def __init__(
        self, program: Program, record: ProgramRecord, scope: Scope, place: Place, source: object
    ) -> None:
        if not record.fetches:
            raise CheckpointError(
                f"{source} names no outputs, so it is not an inference model.",
                fix="export one with fluid.io.save_inference_model.",
            )
        self.program, self.scope = program, scope
        self.feed_names, self.fetch_names = record.feeds, record.fetches
        self._executor = Executor(place)

    def require_input(self, name: str) -> str:
        if name not in self.feed_names:
            raise FeedError(
                f"The model has no input {shorten(name)}, only {listed(self.feed_names)}.",
                nearest(str(name), self.feed_names),
                fix="use one of these names.",
            )
        return name

    def bind(self, in_order: Sequence[Any], by_name: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        """One value for each input."""
        feed = dict(zip(self.feed_names, in_order, strict=False))
        feed.update((self.require_input(name), value) for name, value in by_name)
        count = len(in_order) + len(by_name)
        if count != len(self.feed_names) or len(feed) != count:
            missing = [name for name in self.feed_names if name not in feed]
            raise FeedError(
                f"The model takes {plural(len(self.feed_names), 'input')}, and got "
                f"{f'nothing for {listed(missing)}' if missing else count}.",
                fix=f"give one value each for {listed(self.feed_names)}, in this order.",
            )
        return feed

    def run(self, feed: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
        return self._executor.run(self.program, feed, names, scope=self.scope, return_numpy=False)


class LoadedModel(Runnable):
    """A Fluid model's folder as a function of lodflow tensors, run on the current backend."""

    @api
    def __init__(
        self, path: PathLike, model_filename: str | None = None, params_filename: str | None = None
    ) -> None:
        saved = models.read_model(path, model_filename, params_filename)
        program = runnable(saved.program, saved.path)
        super().__init__(program, saved.program, Scope(), CPUPlace(), saved.path)
        _values.set_values(saved.read_tensors(), self.scope)

    @api
    def __call__(self, /, *inputs: Any, **named: Any) -> list[Tensor]:
        """Take what `feed=` takes, in the order of `feed_names` or by name."""
        results = self.run(self.bind(inputs, list(named.items())), self.fetch_names)
        return [_native(result) for result in results]


def _native(result: Any) -> Any:
    return [each.tensor() for each in result] if isinstance(result, list) else result.tensor()
