"""The pipeline type and its transforms, with MindSpore's signatures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar

from lodflow_core.base import flag, listed, shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api, runs_user_code
from lodflow_datasets import arguments, config
from lodflow_datasets.arguments import column_list, column_places, worker_count
from lodflow_datasets.pipeline import batching, combinators, holdout, map_filter, selection
from lodflow_datasets.pipeline.collate import Pad, parse_pad_info
from lodflow_datasets.pipeline.layout import Layout
from lodflow_datasets.pipeline.node import Node
from lodflow_datasets.readable import Readable

Columns = str | Sequence[str]
Function = Callable[..., Any]
BatchSize = int | Callable[[batching.BatchInfo], int]
Ragged = Columns | Mapping[str, int] | None
PadInfo = Mapping[str, Any] | None


def nodes_of(op_name: str, datasets: Any) -> list[Node]:
    given = list(datasets) if isinstance(datasets, list | tuple) else [datasets]
    for dataset in given:
        if not isinstance(dataset, Readable):
            raise ArgumentTypeError(f"{op_name}: {shorten(dataset)} is not a dataset.")
    return [dataset._node for dataset in given]


def _batch_size(op_name: str, value: BatchSize) -> BatchSize:
    return value if callable(value) else whole_number(op_name, "batch_size", value, 1)


class Dataset(Readable):
    """A lazy pipeline of rows. A transform returns a new dataset and leaves this one as it is."""

    # Propeller's constructors. They return a FeatureDataset, whose module binds them.
    from_list: ClassVar[Callable[..., Any]]
    from_generator_func: ClassVar[Callable[..., Any]]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with the columns {listed(self._node.columns)}>"

    def _places(self, name: str, columns: Columns) -> list[int]:
        return column_places(name, columns, self._node.columns)

    def _replacement(self, places: list[int], outputs: Columns | None) -> map_filter.Replacement:
        columns = self._node.columns
        names = [columns[place] for place in places] if outputs is None else outputs
        return map_filter.Replacement(columns, places, column_list("output_columns", names))

    def _layout(self, op_name: str, ragged: Ragged, columns: Sequence[str] = ()) -> Layout:
        if ragged is None or (isinstance(ragged, list | tuple | Mapping) and not ragged):
            return Layout(op_name, None if ragged is None else {})
        names = column_list("ragged", list(ragged) if isinstance(ragged, Mapping) else ragged)
        column_places("ragged", names, columns or self._node.columns)
        depths = ragged if isinstance(ragged, Mapping) else dict.fromkeys(names, 1)
        return Layout(
            op_name, {n: whole_number(op_name, f"ragged[{n!r}]", depths[n], 1) for n in names}
        )

    @api
    def map(
        self,
        operations: Function | Sequence[Function],
        input_columns: Columns | None = None,
        output_columns: Columns | None = None,
        num_parallel_workers: int | None = None,
        *,
        python_multiprocessing: bool = False,
        max_rowsize: Any = None,
        cache: None = None,
        callbacks: None = None,
        offload: bool | None = None,
    ) -> Dataset:
        """Apply a function, or several in turn, to `input_columns` (by default the first column).

        It gets one array for each input column and returns one value for each output column.
        Workers are threads, or processes with `python_multiprocessing`.
        """
        arguments.unsupported("map", cache=cache, callbacks=callbacks, offload=offload or None)
        given = operations if isinstance(operations, list | tuple) and operations else [operations]
        places = [0] if input_columns is None else self._places("input_columns", input_columns)
        node = map_filter.Map(
            self._node,
            [arguments.function("An operation of map", operation) for operation in given],
            self._replacement(places, output_columns),
            worker_count("map", num_parallel_workers),
            flag("map", "python_multiprocessing", python_multiprocessing),
        )
        return Dataset(node)

    @api
    def filter(
        self,
        predicate: Function,
        input_columns: Columns | None = None,
        num_parallel_workers: int | None = None,
    ) -> Dataset:
        """Keep the rows for which `predicate`, given `input_columns` (by default all), is true."""
        places = None if input_columns is None else self._places("input_columns", input_columns)
        test, workers = (
            arguments.function("predicate", predicate),
            worker_count("filter", num_parallel_workers),
        )
        return Dataset(map_filter.Filter(self._node, test, places, workers))

    @api
    def shuffle(self, buffer_size: int, *, seed: int | None = None) -> Dataset:
        """Shuffle through a buffer of rows, anew in each epoch. `seed` replaces the global one.

        Over a source with random access the buffer holds no rows, only their positions.
        """
        size = whole_number("shuffle", "buffer_size", buffer_size, 1)
        own_seed = None if seed is None else whole_number("shuffle", "seed", seed)
        return Dataset(selection.Shuffle(self._node, size, own_seed))

    @api
    def repeat(self, count: int | None = None) -> Dataset:
        """Repeat `count` times, by default for ever. Each repetition is shuffled anew."""
        return Dataset(
            combinators.Repeat(self._node, arguments.count_or_all("repeat", "count", count))
        )

    @api
    def take(self, count: int = -1) -> Dataset:
        """Keep the first `count` rows, or all for -1.

        Of shuffled rows, `take` and `skip` keep the same ones in every epoch, in a new order.
        """
        return Dataset(
            holdout.sliced(self._node, take=arguments.count_or_all("take", "count", count))
        )

    @api
    def skip(self, count: int) -> Dataset:
        """Leave out the first `count` rows."""
        return Dataset(holdout.sliced(self._node, skip=whole_number("skip", "count", count)))

    @api
    def shard(self, num_shards: int, shard_id: int, *, equal: bool = False) -> Dataset:
        """Keep every `num_shards`-th row, from row `shard_id` on. Each row is in one shard.

        `equal` repeats rows from the beginning until all shards are the same size.
        """
        return Dataset(
            selection.shard(self._node, num_shards, shard_id, flag("shard", "equal", equal))
        )

    @runs_user_code
    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple[Dataset, ...]:
        """Divide into parts, by row counts or fractions. No row ever moves to another part.

        The parts follow the seed. With none given, they are the same in every process.
        """
        total, seed = self.get_dataset_size(), config.get_seed()
        bounds = pairwise(accumulate(selection.split_sizes(sizes, total), initial=0))
        parts = []
        for first, stop in bounds:
            part: Node
            part = selection.SplitPart(
                self._node, total, first, stop, flag("split", "randomize", randomize), seed
            )
            if self._node.is_shuffled:  # a part holds its input's order still, so shuffle after it
                part = selection.shuffle_all(part)
            parts.append(Dataset(part))
        return tuple(parts)

    @api
    def concat(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """Append other datasets with the same columns. `a + b` does the same."""
        others = nodes_of("concat", datasets)
        aligned = [combinators.in_column_order(node, self._node.columns) for node in others]
        return Dataset(combinators.Concat(self._node, *aligned))

    __add__ = concat

    @api
    def zip(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """Put other datasets' columns beside these, for as many rows as the shortest has."""
        return Dataset(combinators.Zip(self._node, *nodes_of("zip", datasets)))

    @api
    def project(self, columns: Columns) -> Dataset:
        """Keep these columns, in this order."""
        places = self._places("columns", columns)
        return Dataset(combinators.Project(self._node, places, column_list("columns", columns)))

    @api
    def rename(self, input_columns: Columns, output_columns: Columns) -> Dataset:
        """Give columns new names."""
        replacement = self._replacement(
            self._places("input_columns", input_columns), output_columns
        )
        if len(replacement.outputs) != len(replacement.places):
            raise ArgumentError("rename: input_columns and output_columns differ in length.")
        names = replacement.columns
        return Dataset(combinators.Project(self._node, range(len(names)), names))

    @api
    def prefetch(self, size: int = 2) -> Dataset:
        """Run the steps before this one in a background thread, up to `size` rows ahead."""
        return Dataset(combinators.Prefetch(self._node, whole_number("prefetch", "size", size, 1)))

    @api
    def batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        *,
        ragged: Ragged = None,
        per_batch_map: Function | None = None,
        input_columns: Columns | None = None,
        output_columns: Columns | None = None,
        python_multiprocessing: bool = False,
        max_rowsize: Any = None,
    ) -> Dataset:
        """Join rows. A column of fixed shape S becomes [batch, *S]. A column of shape [n, *S],
        where n varies, becomes [sum of n, *S] with a LoD, in every batch.

        `ragged` names exactly the columns that get a LoD, if they should not be found from the
        data; a dict also gives each one's least depth. `per_batch_map(*lists, batch_info)` changes
        the lists of values of `input_columns` before they are joined.
        """
        size, drop = (
            _batch_size("batch", batch_size),
            flag("batch", "drop_remainder", drop_remainder),
        )
        workers = worker_count("batch", num_parallel_workers)
        if per_batch_map is None:
            if input_columns is not None or output_columns is not None:
                raise ArgumentError("batch: input_columns and output_columns need a per_batch_map.")
            return Dataset(
                batching.Batch(self._node, self._layout("batch", ragged), size, drop, {})
            )
        places = self._places("input_columns", input_columns or self._node.columns)
        replacement = self._replacement(places, output_columns)
        node = batching.MappedBatch(
            *(self._node, self._layout("batch", ragged, replacement.columns), size, drop, {}),
            function=arguments.function("per_batch_map", per_batch_map),
            replacement=replacement,
            workers=workers,
            processes=flag("batch", "python_multiprocessing", python_multiprocessing),
        )
        return Dataset(node)

    @api
    def padded_batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        pad_info: PadInfo = None,
    ) -> Dataset:
        """Pad and stack rows: [batch, *longest]. By default every column is padded with 0.

        `pad_info` is `{column: (shape, value)}`, with None for the batch's longest. Columns that
        it leaves out are joined as by `batch`.
        """
        worker_count("padded_batch", num_parallel_workers)
        size, drop = (
            _batch_size("padded_batch", batch_size),
            flag("padded_batch", "drop_remainder", drop_remainder),
        )
        pads = parse_pad_info(pad_info, self._node.columns)
        return Dataset(batching.Batch(self._node, Layout("padded_batch", None), size, drop, pads))

    def _row_length(self, columns: Columns, function: Function | None) -> batching.RowLength:
        if function is not None:
            arguments.function("element_length_function", function)
        return batching.RowLength(
            self._places("column_names", columns), function, self._node.columns
        )

    def _pads(self, op_name: str, pad: bool, pad_info: PadInfo) -> dict[str, Pad]:
        if flag(op_name, "pad", pad):
            return parse_pad_info(pad_info, self._node.columns)
        if pad_info is not None:
            raise ArgumentError("pad_info is given, but pad is False.", fix="pass pad=True.")
        return {}

    @api
    def bucket_batch_by_length(
        self,
        column_names: Columns,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        element_length_function: Function | None = None,
        pad_info: PadInfo = None,
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
        *,
        pad: bool = True,
        ragged: Ragged = None,
    ) -> Dataset:
        """Batch rows of like length. Bucket i holds boundaries[i - 1] <= length < boundaries[i].

        Batches are padded as by `padded_batch`, or with `pad=False` joined as by `batch`.
        `pad_to_bucket_boundary` makes each None in a `pad_info` shape the boundary less 1.
        """
        boundaries = arguments.whole_numbers(
            "bucket_batch_by_length", "bucket_boundaries", bucket_boundaries
        )
        sizes = arguments.whole_numbers(
            "bucket_batch_by_length", "bucket_batch_sizes", bucket_batch_sizes
        )
        if any(low >= high for low, high in pairwise(boundaries)) or not boundaries:
            raise ArgumentError(f"bucket_boundaries is {boundaries}, which does not increase.")
        if len(sizes) != len(boundaries) + 1:
            raise ArgumentError(
                f"bucket_batch_sizes has {len(sizes)} sizes for {len(boundaries) + 1} buckets.",
                fix="give one more size than there are boundaries.",
            )
        if pad_to_bucket_boundary and not pad:
            raise ArgumentError("pad_to_bucket_boundary is given, but pad is False.")
        node = batching.BucketBatch(
            self._node,
            self._layout("bucket_batch_by_length", ragged),
            self._row_length(column_names, element_length_function),
            boundaries,
            sizes,
            self._pads("bucket_batch_by_length", pad, pad_info),
            flag("bucket_batch_by_length", "pad_to_bucket_boundary", pad_to_bucket_boundary),
            flag("bucket_batch_by_length", "drop_remainder", drop_remainder),
        )
        return Dataset(node)

    @api
    def batch_by_tokens(
        self,
        column_names: Columns,
        max_tokens: int,
        *,
        buffer_size: int = 4096,
        element_length_function: Function | None = None,
        pad: bool = False,
        pad_info: PadInfo = None,
        ragged: Ragged = None,
    ) -> Dataset:
        """Batch rows of like length so that their lengths sum to at most `max_tokens`.

        A row's length is that of the longest of `column_names`. Each `buffer_size` rows are
        sorted and cut into batches, which come in random order; 1 keeps the rows' order. With
        `pad`, the padding counts too. A row beyond the budget is a batch by itself.
        """
        node = batching.TokenBatch(
            self._node,
            self._layout("batch_by_tokens", ragged),
            self._row_length(column_names, element_length_function),
            whole_number("batch_by_tokens", "max_tokens", max_tokens, 1),
            whole_number("batch_by_tokens", "buffer_size", buffer_size, 1),
            self._pads("batch_by_tokens", pad, pad_info),
        )
        return Dataset(node)

    def get_batch_size(self) -> int:
        """Return the size given to the last `batch`: 1 without one, and -1 if the size varies."""
        for node in self._node.walk():
            if isinstance(node, batching.Batching):
                return getattr(node, "fixed_size", None) or -1
        return 1

    def get_repeat_count(self) -> int:
        """Return the count given to the last `repeat`: 1 without one, and -1 for no end."""
        for node in self._node.walk():
            if isinstance(node, combinators.Repeat):
                return -1 if node.times is None else node.times
        return 1


@api
def zip_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Put the datasets' columns side by side, for as many rows as the shortest has."""
    nodes = nodes_of("zip", datasets)
    if not nodes:
        raise ArgumentError("zip: no dataset is given.")
    return Dataset(combinators.Zip(*nodes))
