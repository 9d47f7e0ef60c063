"""A pipeline with propeller's signatures, where they differ from MindSpore's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lodflow_core.base import shorten, whole_number
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    api,
    plural,
    runs_user_code,
)
from lodflow_datasets import arguments, feeders
from lodflow_datasets.arguments import count_or_all
from lodflow_datasets.dataset import Dataset, nodes_of
from lodflow_datasets.iterators import DatasetIterator
from lodflow_datasets.pipeline import combinators, generator, map_filter, selection
from lodflow_datasets.pipeline.batching import Batch
from lodflow_datasets.pipeline.collate import Pad
from lodflow_datasets.pipeline.layout import Layout
from lodflow_datasets.pipeline.node import Node
from lodflow_datasets.readable import Readable
from lodflow_datasets.values import Row, UnfitValueError, cast_value


class FeatureDataset(Readable):
    """Rows as lists of arrays. Functions get a whole row, as `fn(*row)`.

    `data_shapes` and `data_types` come from the first row unless assigned. Rows are then cast to
    the assigned types, and checked against the assigned shapes.
    """

    _plain_loops_give_numpy = True

    def __init__(self, node: Node, name: str | None = None) -> None:
        super().__init__(node)
        self.name = name
        self._shapes: Any = None
        self._types: Any = None
        self._dtypes: list[Any] = []

    def _then(self, node: Node) -> FeatureDataset:
        return FeatureDataset(node, self.name)

    @staticmethod
    @runs_user_code
    def from_list(datalist: Sequence[Any]) -> FeatureDataset:
        """Return a dataset of these rows, each a list or tuple of values."""
        if not isinstance(datalist, list | tuple):
            raise ArgumentTypeError(f"from_list: {shorten(datalist)} is not a list.")
        return FeatureDataset(generator.ListSource(lambda: datalist))

    @staticmethod
    @runs_user_code
    def from_generator_func(
        gen: Callable[[], Iterator[Any]], data_shapes: Any = None, data_types: Any = None
    ) -> FeatureDataset:
        """Return a dataset of the rows that `gen()` yields."""
        dataset = FeatureDataset(generator.FunctionSource(arguments.function("gen", gen)))
        dataset.data_shapes, dataset.data_types = data_shapes, data_types
        return dataset

    @property
    def pipeline(self) -> Dataset:
        """The same rows with MindSpore's calls, such as `batch_by_tokens` and a parallel `map`."""
        return Dataset(self._node)

    @runs_user_code
    def start(self, places: Any = None) -> Any:
        """Iterate over the batches, each a list of tensors.

        In Fluid's dygraph they are its variables. With `places`, or in a script that has imported
        `paddle.fluid`, a step is a list of one feed dict for each place, for `placeholders()`.
        """
        if places is None and not feeders.is_active():
            return self._tensors()
        return feeders.feeder("start(places)").start(self, places)

    @runs_user_code
    def placeholders(self) -> list[Any]:
        """Declare an input of the default Fluid program for each column: NAME_placeholder_0..."""
        return feeders.feeder("placeholders()").placeholders(self)

    features = placeholders

    def _tensors(self) -> DatasetIterator:
        return self._iterator(list, -1, False, None)

    @property
    def data_shapes(self) -> Any:
        """A shape for each column. -1 or None stands for any size."""
        return self._shapes or [tuple(shape) for shape in self.output_shapes()]

    @data_shapes.setter
    def data_shapes(self, shapes: Any) -> None:
        self._shapes = shapes

    @property
    def data_types(self) -> Any:
        """The name of each column's dtype."""
        return self._types or [dtype.name for dtype in self.output_types()]

    @data_types.setter
    @api
    def data_types(self, types: Any) -> None:
        self._dtypes = [arguments.element_dtype("data_types", given) for given in types or ()]
        self._types = types

    def _finish(self, row: Row) -> Row:
        if not self._shapes and not self._dtypes:
            return row
        for attribute, given in (("data_shapes", self._shapes), ("data_types", self._dtypes)):
            if given and len(given) != len(row):
                raise DataError(
                    f"{attribute} has {len(given)} entries for {plural(len(row), 'column')}."
                )
        values = list(row)
        for place, value in enumerate(row):
            try:
                if self._shapes:
                    _check_shape(value.shape, self._shapes[place])
                if self._dtypes:
                    values[place] = cast_value(value, self._dtypes[place])
            except UnfitValueError as unfit:
                raise unfit.at(f"The dataset {self.name!r}", self._node.columns[place]) from None
        return tuple(values)

    @api
    def map(self, fn: Callable[..., Any]) -> FeatureDataset:
        """Replace each row with `fn(*row)`, which may have another number of values."""
        return self._then(map_filter.MapRows(self._node, arguments.function("fn", fn)))

    @api
    def filter(self, fn: Callable[..., Any]) -> FeatureDataset:
        """Keep the rows for which `fn(*row)` is true."""
        return self._then(map_filter.Filter(self._node, arguments.function("fn", fn), None, 1))

    @api
    def shuffle(self, buffer_size: int) -> FeatureDataset:
        """Shuffle through a buffer of rows, anew in each epoch and each repetition."""
        return self._then(
            selection.Shuffle(self._node, whole_number("shuffle", "buffer_size", buffer_size, 1))
        )

    @api
    def repeat(self, n: int = -1) -> FeatureDataset:
        """Repeat `n` times, by default for ever."""
        return self._then(combinators.Repeat(self._node, count_or_all("repeat", "n", n)))

    @api
    def shard(self, num_shards: int, index: int) -> FeatureDataset:
        """Keep every `num_shards`-th row, from row `index` on."""
        return self._then(selection.shard(self._node, num_shards, index, equal=False))

    @api
    def take(self, count: int = 1) -> FeatureDataset:
        """Keep the first `count` rows."""
        return self._then(selection.Slice(self._node, take=count_or_all("take", "count", count)))

    @runs_user_code
    def chain(self, other: FeatureDataset) -> FeatureDataset:
        """Append another dataset, matching columns by their place."""
        (node,), names = nodes_of("chain", [other]), self._node.columns
        if len(node.columns) != len(names):
            raise ArgumentError(
                f"chain: one dataset has {plural(len(names), 'column')}, the other "
                f"{len(node.columns)}."
            )
        renamed = combinators.Project(node, range(len(names)), names)
        return self._then(combinators.Concat(self._node, renamed))

    @api
    def buffered(self, size: int = 10) -> FeatureDataset:
        """Read up to `size` rows ahead in a background thread."""
        return self._then(
            combinators.Prefetch(self._node, whole_number("buffered", "size", size, 1))
        )

    @api
    def batch(self, batch_size: int) -> FeatureDataset:
        """Join rows as `Dataset.batch` does: sequences get a LoD, and scalars become [batch]."""
        size = whole_number("batch", "batch_size", batch_size, 1)
        return self._then(Batch(self._node, Layout("batch", None), size, False, {}))

    @runs_user_code
    def padded_batch(
        self, batch_size: int, pad_value: Any = 0, max_seqlen: int | None = None
    ) -> FeatureDataset:
        """Stack rows: sequences become [batch, longest], or [batch, max_seqlen] with longer ones
        cut, and scalars [batch]. `pad_value` is one value, or one for each column."""
        size, names = whole_number("padded_batch", "batch_size", batch_size, 1), self._node.columns
        values = pad_value if isinstance(pad_value, list | tuple) else [pad_value] * len(names)
        if len(values) != len(names):
            raise ArgumentError(
                f"pad_value has {plural(len(values), 'value')} for {plural(len(names), 'column')}."
            )
        length = (
            None
            if max_seqlen is None
            else whole_number("padded_batch", "max_seqlen", max_seqlen, 1)
        )
        pads = {name: Pad(None, value, length) for name, value in zip(names, values, strict=True)}
        return self._then(Batch(self._node, Layout("padded_batch", None), size, False, pads))


Dataset.from_list = staticmethod(FeatureDataset.from_list)
Dataset.from_generator_func = staticmethod(FeatureDataset.from_generator_func)


def _check_shape(shape: tuple[int, ...], declared: Sequence[int | None]) -> None:
    # Fluid programs often declare another rank than they feed, such as [-1, 1] for labels.
    if len(shape) == len(declared) and any(
        size not in (None, -1, actual) for size, actual in zip(declared, shape, strict=True)
    ):
        raise UnfitValueError(f"the shape {list(shape)} does not fit data_shapes, {list(declared)}")
