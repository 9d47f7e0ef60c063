"""DataLoader and PyReader: batches that are read and converted ahead, in a thread."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lodflow.fluid._readers import epochs, reader_variable, samples
from lodflow.fluid._readers.batches import batch
from lodflow.fluid._readers.sources import (
    Inputs,
    Queue,
    Source,
    converted,
    from_arrays,
    from_samples,
    require_inputs,
)
from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.dataloader import BatchSampler, Dataset
from lodflow_core.base import real_number, shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_datasets.arguments import function
from lodflow_datasets.pipeline.generator import is_indexable
from lodflow_fluid.eager.conversion import to_variable
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.places import require_place

__all__ = ["BatchSampler", "DataLoader", "Dataset", "PyReader", "default_collate_fn"]

_BATCHES_PER_WORKER = 2


def place_count(op_name: str, places: Any) -> int:
    listed = places if isinstance(places, list | tuple) and places else [places]
    return 1 if places is None else len([require_place(op_name, each) for each in listed])


def as_dygraph_values(tensors: Iterable[Any]) -> list[Any]:
    return list(map(to_variable, tensors))


def by_place(items: Iterator[Any], count: int, drop_last: bool) -> Iterator[list[Any]]:
    """Lists of one item for each place."""
    while (group := list(islice(items, count))) and (len(group) == count or not drop_last):
        yield group


class GeneratorLoader:
    """What `DataLoader.from_generator` returns.

    If `iterable`, each loop over it is an epoch. In a static program a step is a list of one feed
    dict for each place, and in dygraph a list of variables. Otherwise the program reads from it
    between `start()` and `reset()`.
    """

    _setter = "set_sample_list_generator or set_batch_generator"

    @api
    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        drop_last: bool = True,
    ) -> None:
        op_name = "PyReader" if isinstance(self, PyReader) else "DataLoader"
        inputs = None if in_dygraph_mode() else require_inputs(op_name, feed_list)
        if capacity is None:
            raise ArgumentError(
                f"{op_name}: capacity is not given.",
                fix="say how many batches may be read ahead, as in capacity=16.",
            )
        self._kind, self._source = op_name, Source(op_name, inputs, capacity, self._setter)
        self._iterable = bool(iterable) or inputs is None
        self._return_list, self._source.drop_last, self._place_count = return_list, drop_last, 1
        self._steps: Iterator[Any] | None = None  # the epoch that `next(loader)` reads
        if inputs is not None and not iterable:
            block = inputs[0].block.program.global_block()
            reader = reader_variable.declare_reader(self._source, None, use_double_buffer, block)
            reader_variable.add_read_op(block, reader, inputs, first=True)

    @property
    def iterable(self) -> bool:
        return self._iterable

    @property
    def queue(self) -> Queue:
        return Queue(self._source)

    def _set(self, op_name: str, reader: Any, conversion: Any, places: Any) -> GeneratorLoader:
        self._place_count = place_count(op_name, places)
        self._source.set_reader(op_name, reader, conversion)
        self._steps = None
        return self

    @api
    def set_sample_generator(
        self, reader: Any, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> GeneratorLoader:
        """Take single samples, each with one value for every input, and batch them."""
        batches = batch(epochs.as_reader("set_sample_generator", reader), batch_size, drop_last)
        return self._set("set_sample_generator", batches, from_samples, places)

    @api
    def set_sample_list_generator(self, reader: Any, places: Any = None) -> GeneratorLoader:
        """Take lists of samples, such as `paddle.batch` makes."""
        return self._set("set_sample_list_generator", reader, from_samples, places)

    @api
    def set_batch_generator(self, reader: Any, places: Any = None) -> GeneratorLoader:
        """Take whole batches: one array, LoDTensor or nested list for each input."""
        return self._set("set_batch_generator", reader, from_arrays, places)

    def _require_started_kind(self, method: str) -> None:
        if self._iterable:
            raise ArgumentError(
                f"This {self._kind} is iterable, so it has no {method}().",
                fix="loop with `for data in loader():` and pass feed=data; or, in a static "
                "program, make it with iterable=False.",
            )

    @api
    def start(self) -> None:
        """Begin an epoch. A run after its last batch raises `core.EOFException`."""
        self._require_started_kind("start")
        self._source.start()

    @api
    def reset(self) -> None:
        """End the epoch, and drop what was read ahead."""
        self._require_started_kind("reset")
        self._source.reset()

    def __call__(self) -> GeneratorLoader:
        return self

    @api
    def __iter__(self) -> Iterator[Any]:
        if not self._iterable:
            raise ArgumentError(
                f"This {self._kind} was made with iterable=False, so the program reads from it.",
                fix="call start(), and run without feed= until fluid.core.EOFException; or make "
                "it with iterable=True.",
            )
        batches, self._steps = self._source.new_pass(), None
        alive = weakref.ref(batches)  # leaving the loop drops the pass, which stops its thread
        self._source.waiting = lambda: getattr(alive(), "waiting", 0)
        return epochs.with_user_frames(
            _steps(
                batches,
                self._source.inputs,
                self._return_list,
                self._place_count,
                self._source.drop_last,
            )
        )

    def __next__(self) -> Any:
        try:
            self._steps = self._steps or iter(self)
            return next(self._steps)
        except BaseException as error:
            self._steps = None
            epochs.blame_user(error)
            raise

    next = __next__


def _steps(
    batches: Iterator[Any], inputs: Inputs, as_lists: bool, places: int, drop_last: bool
) -> Iterator[Any]:
    if inputs is None:
        return map(as_dygraph_values, batches)
    names = [each.name for each in inputs]
    held = (list(map(LoDTensor.of, tensors)) for tensors in batches)
    feeds = held if as_lists else (dict(zip(names, each, strict=True)) for each in held)
    return by_place(feeds, places, drop_last)


class PyReader(GeneratorLoader):
    """`DataLoader.from_generator` under its older names."""

    _setter = "decorate_sample_list_generator or decorate_batch_generator"

    @api
    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        super().__init__(feed_list, capacity, use_double_buffer, iterable, return_list)

    @api
    def decorate_sample_generator(
        self, sample_generator: Any, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> None:
        """Take single samples, each with one value for every input, and batch them."""
        op_name = "decorate_sample_generator"
        batches = batch(epochs.as_reader(op_name, sample_generator), batch_size, drop_last)
        self._set(op_name, batches, from_samples, places)

    @api
    def decorate_sample_list_generator(self, reader: Any, places: Any = None) -> None:
        """Take lists of samples, such as `paddle.batch` makes."""
        self._set("decorate_sample_list_generator", reader, from_samples, places)

    @api
    def decorate_batch_generator(self, reader: Any, places: Any = None) -> None:
        """Take whole batches: one array, LoDTensor or nested list for each input."""
        self._set("decorate_batch_generator", reader, from_arrays, places)


@api
def default_collate_fn(batch: Sequence[Any]) -> list[np.ndarray]:
    """Stack a list of samples into one array [samples, ...] for each of their values."""
    rows = [(sample,) if isinstance(sample, np.ndarray) else sample for sample in batch]
    return [samples.stacked(at, each) for at, each in enumerate(samples.columns_of(rows, None))]


def _collated(
    dataset: Any, groups: Iterable[Any], collate: Any, prepare: Any = None
) -> Iterator[Any]:
    if prepare is not None:
        prepare()
    for indices in groups:
        yield collate([dataset[index] for index in indices])


class DataLoader:
    """Batches of a dataset that has `__getitem__` and `__len__`. See also `from_generator`.

    `num_workers` processes each call `worker_init_fn(number)` and then make every n-th batch.
    """

    @api
    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Variable] | None = None,
        places: Any = None,
        return_list: bool = False,
        batch_sampler: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[..., Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
    ) -> None:
        if not is_indexable(dataset):
            raise ArgumentTypeError(
                f"DataLoader: {shorten(dataset)} has no __getitem__ and __len__.",
                fix="for a reader, use DataLoader.from_generator(feed_list, capacity).",
            )
        if batch_sampler is None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, drop_last)
        elif batch_size != 1 or shuffle or drop_last:
            raise ArgumentError(
                "DataLoader: batch_size, shuffle or drop_last is given beside a batch_sampler.",
                fix="set them on the sampler.",
            )
        self.dataset, self.batch_sampler, self.places = dataset, batch_sampler, places
        self.feed_list, self.return_list = feed_list, return_list
        self.collate_fn = collate_fn and function("collate_fn", collate_fn)
        self.worker_init_fn = worker_init_fn and function("worker_init_fn", worker_init_fn)
        self.num_workers = whole_number("DataLoader", "num_workers", num_workers)
        self.timeout = real_number("DataLoader", "timeout", timeout, 0)
        self._is_dygraph, self._place_count = in_dygraph_mode(), place_count("DataLoader", places)
        is_declared = not self._is_dygraph and (feed_list is not None or not return_list)
        self._inputs = require_inputs("DataLoader", feed_list) if is_declared else None

    def _batches(self) -> Iterator[Any]:
        collate, count = self.collate_fn or default_collate_fn, self.num_workers
        if not count:
            return _collated(self.dataset, self.batch_sampler, collate)
        groups = [list(indices) for indices in self.batch_sampler]

        def worker(number: int) -> epochs.BackgroundPass:
            prepare = self.worker_init_fn and functools.partial(self.worker_init_fn, number)
            share = functools.partial(
                _collated, self.dataset, groups[number::count], collate, prepare
            )
            make = functools.partial(epochs.in_process, share, _BATCHES_PER_WORKER)
            return epochs.BackgroundPass(make, _BATCHES_PER_WORKER, self.timeout or None)

        return epochs.in_turn([worker(number) for number in range(count)])

    def __iter__(self) -> Iterator[Any]:
        items = converted(epochs.opened_later(self._batches), self._inputs, from_arrays)
        timeout = None if self.num_workers else self.timeout or None  # workers keep their own
        batches = epochs.BackgroundPass(lambda workers: items, _BATCHES_PER_WORKER, timeout)
        if self._inputs is None and not self._is_dygraph:
            held = (list(map(LoDTensor.of, tensors)) for tensors in batches)
            return epochs.with_user_frames(by_place(held, self._place_count, True))
        steps = _steps(batches, self._inputs, self.return_list, self._place_count, True)
        return epochs.with_user_frames(steps)

    __call__ = __iter__

    def __len__(self) -> int:
        return len(self.batch_sampler)

    @staticmethod
    @api
    def from_generator(
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
    ) -> GeneratorLoader:
        """A loader for `feed_list` that keeps up to `capacity` batches of a reader ready.

        `drop_last` drops the last batches if they are too few for all places. In dygraph,
        `use_multiprocess` runs the reader in a process.
        """
        loader = GeneratorLoader(
            feed_list, capacity, use_double_buffer, iterable, return_list, drop_last
        )
        loader._source.uses_process = bool(use_multiprocess) and in_dygraph_mode()
        return loader

    from_dataset = staticmethod(
        unsupported(
            "io.DataLoader.from_dataset",
            "it reads through the pipe commands of Fluid's C++ Dataset",
            fix="read the files with lodflow.datasets, and pass that to set_batch_generator.",
        )
    )
