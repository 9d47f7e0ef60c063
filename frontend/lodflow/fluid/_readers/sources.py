"""Source: a loader's reader, the conversion of its batches, and its current epoch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid._readers import samples
from lodflow.fluid._readers.epochs import BackgroundPass, Reader, as_reader, in_process, opened
from lodflow_core.base import listed, shorten, whole_number
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    FeedError,
    LodflowError,
    plural,
    user_site,
)
from lodflow_core.primitives import from_data
from lodflow_core.tensor import Tensor
from lodflow_datasets.pipeline.workers import WorkerGroup
from lodflow_datasets.values import LoDArray, to_tensor
from lodflow_fluid.errors import EOFException
from lodflow_fluid.feed_conversion import as_feed
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor

Inputs = Sequence[Variable] | None  # None in dygraph, where nothing is declared
Conversion = Callable[[Inputs, Any], list[Tensor]]


def require_inputs(op_name: str, feed_list: Any) -> list[Variable]:
    given = [feed_list] if isinstance(feed_list, Variable) else feed_list
    if not isinstance(given, list | tuple) or not given:
        raise ArgumentTypeError(
            f"{op_name}: feed_list is {shorten(feed_list)}, but a static program needs its inputs.",
            fix="pass a list of the variables that fluid.data returned.",
        )
    for each in given:
        if not isinstance(each, Variable):
            raise ArgumentTypeError(
                f"{op_name}: feed_list holds {shorten(each)}, which is not a variable.",
                fix="pass the variables that fluid.data returned.",
            )
    return list(given)


def from_samples(inputs: Inputs, batch: Any) -> list[Tensor]:
    """A list of samples, as one tensor for each input."""
    if inputs is None:
        columns = samples.columns_of(batch, None)
        return [_undeclared(samples.stacked(at, each)) for at, each in enumerate(columns)]
    columns = samples.columns_of(batch, [each.name for each in inputs])
    return list(map(samples.joined, inputs, columns))


def _undeclared(value: Any) -> Tensor:
    if isinstance(value, LoDTensor | Tensor):
        return value.tensor() if isinstance(value, LoDTensor) else value
    if isinstance(value, list | tuple):
        value = samples.stacked(0, value)
    return from_data(np.atleast_1d(value) if np.isscalar(value) else value)


def _own_copy(value: Any) -> Any:
    """Copy an array, since the reader may refill it while this batch is queued."""
    if isinstance(value, LoDArray):
        return to_tensor(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _values_of(inputs: Inputs, batch: Any) -> Sequence[Any]:
    names = [each.name for each in inputs or ()]
    if isinstance(batch, Mapping) and names and batch.keys() >= set(names):
        return [batch[name] for name in names]
    is_bare = isinstance(batch, LoDTensor | Tensor) or (
        isinstance(batch, np.ndarray) and inputs and batch.ndim <= len(inputs[0].shape)
    )
    values = [batch] if is_bare else list(batch) if isinstance(batch, Iterator) else batch
    if not samples.is_sequence(values) or (names and len(values) != len(names)):
        wanted = f"{plural(len(names), 'array')}, for {listed(names)}" if names else "arrays"
        raise FeedError(
            f"A batch is {samples.in_words(batch)}, but it must be a list of {wanted}.",
            fix="yield one array for each input. A list of samples goes to "
            "set_sample_list_generator (decorate_sample_list_generator, decorate_paddle_reader).",
        )
    return values


def from_arrays(inputs: Inputs, batch: Any) -> list[Tensor]:
    """A whole batch's value for each input, converted as `feed=` converts it."""
    values = map(_own_copy, _values_of(inputs, batch))
    return list(map(_undeclared, values) if inputs is None else map(as_feed, inputs, values))


def converted(items: Iterator[Any], inputs: Inputs, conversion: Conversion) -> Iterator[Any]:
    for number, batch in enumerate(items):
        try:
            tensors = conversion(inputs, batch)
        except LodflowError as error:
            error.details.insert(0, f"It is batch {number} of the reader.")
            raise
        yield tensors


class Queue:
    """What a loader's `queue` tells about the batches that are read ahead."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def size(self) -> int:
        return self._source.waiting()

    def capacity(self) -> int:
        return self._source.capacity

    def close(self) -> None:
        self._source.reset()

    kill = close


class Source:
    """Gives one list of tensors a batch: to a loop, or to the `read` op once it is started."""

    def __init__(self, op_name: str, inputs: Inputs, capacity: Any, setter: str) -> None:
        self.inputs, self.capacity = inputs, whole_number(op_name, "capacity", capacity, 1)
        self.uses_process = False
        self.drop_last = True  # the last batches, if they are too few for all places
        self.waiting: Callable[[], int] = lambda: 0
        self._kind, self._setter, self._site = op_name, setter, user_site()
        self._reader: tuple[Reader, Conversion] | None = None
        self._reader_site = self._site
        self._started: BackgroundPass | None = None

    def set_reader(self, op_name: str, reader: Any, conversion: Conversion) -> None:
        self._reader, self._reader_site = (as_reader(op_name, reader), conversion), user_site()

    def new_pass(self) -> BackgroundPass:
        if self._reader is None:
            raise ArgumentError(
                f"This {self._kind} has no reader yet.",
                f"It was made at {self._site}" if self._site else "",
                fix=f"give it one first, with {self._setter}(reader).",
            )
        make = functools.partial(self._batches, *self._reader, self._reader_site)
        return BackgroundPass(make, self.capacity)

    def _batches(
        self, reader: Reader, conversion: Conversion, site: Any, workers: WorkerGroup
    ) -> Any:
        try:
            items = (
                in_process(reader, self.capacity, workers) if self.uses_process else opened(reader)
            )
            yield from converted(items, self.inputs, conversion)
        except (FeedError, ArgumentTypeError) as error:
            if error.site is None and site is not None:
                error.details.append(f"The reader was given at {site}")
            raise

    def start(self) -> None:
        self.reset()
        started = self._started = self.new_pass().start()
        self.waiting = lambda: started.waiting

    def reset(self) -> None:
        if self._started is not None:
            self._started.close()
        self._started = None

    def read(self) -> list[Tensor]:
        if self._started is None:
            raise FeedError(
                f"The program reads from a {self._kind} that is not started.",
                f"It was made at {self._site}" if self._site else "",
                fix="call its start() before each epoch, and reset() on fluid.core.EOFException.",
            )
        batch = next(self._started, None)
        if batch is None:
            raise EOFException(
                f"The {self._kind} has no more batches. Catch fluid.core.EOFException, then call "
                "reset(), and start() for another epoch."
            )
        return batch
