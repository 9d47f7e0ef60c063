"""DataFeeder, and the argument checks that custom layers import from this module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from lodflow.fluid._readers import epochs
from lodflow.fluid._readers.sources import from_samples, require_inputs
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DTypeError, api, plural
from lodflow_fluid import places
from lodflow_fluid.graph.default_programs import default_main_program, require_program
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.var_types import VarTypeLike, numpy_dtype

__all__ = ["DataFeeder"]

Feed = dict[str, LoDTensor]


class DataFeeder:
    """Turns a list of samples into a feed for the variables, or names, in `feed_list`."""

    @api
    def __init__(
        self, feed_list: Sequence[Variable | str], place: Any, program: Program | None = None
    ) -> None:
        program = default_main_program() if program is None else program
        block = require_program("DataFeeder", program).global_block()
        if isinstance(feed_list, Iterable) and not isinstance(feed_list, str | Variable):
            feed_list = [block.var(x) if isinstance(x, str) else x for x in feed_list]
        self._inputs = require_inputs("DataFeeder", feed_list)
        self.place = places.require_place("DataFeeder", place)
        self.feed_names = [each.name for each in self._inputs]
        self.feed_shapes = [each.shape for each in self._inputs]
        self.feed_dtypes = [each.dtype for each in self._inputs]
        self.feed_lod_level = [each.lod_level for each in self._inputs]

    @api
    def feed(self, iterable: Iterable[Sequence[Any]]) -> Feed:
        """The feed for a list of samples, each with one value for every input.

        A value is nested once for each LoD level, and takes its input's type and shape.
        """
        tensors = map(LoDTensor.of, from_samples(self._inputs, iterable))
        return dict(zip(self.feed_names, tensors, strict=True))

    def _place_count(self, given: int | None) -> int:
        if given is not None:
            return whole_number("DataFeeder", "num_places", given, 1)
        return len(places.cuda_places() if self.place.is_gpu_place() else places.cpu_places())

    @api
    def feed_parallel(
        self, iterable: Iterable[Any], num_places: int | None = None
    ) -> Iterator[Feed]:
        """One feed for each place, from one list of samples for each."""
        batches, count = list(iterable), self._place_count(num_places)
        if len(batches) != count:
            raise ArgumentError(
                f"feed_parallel: there are {len(batches)} batches for {plural(count, 'place')}.",
                fix="give one batch for each place, or say how many there are with num_places.",
            )
        return iter([self.feed(each) for each in batches])

    @api
    def decorate_reader(
        self,
        reader: Any,
        multi_devices: bool,
        num_places: int | None = None,
        drop_last: bool = True,
    ) -> Callable[[], Iterator[Any]]:
        """A reader of feeds from one of batches; with `multi_devices`, of a list for the places."""
        source = epochs.as_reader("decorate_reader", reader)
        count = self._place_count(num_places) if multi_devices else None

        def feeds() -> Iterator[Any]:
            each = map(self.feed, epochs.opened(source))
            if count is None:
                yield from each
                return
            while len(group := list(islice(each, count))) == count:
                yield group
            if group and not drop_last:
                raise ArgumentError(
                    f"decorate_reader: the last batches are too few for {count} places.",
                    fix="pass drop_last=True.",
                )

        return lambda: epochs.with_user_frames(feeds())


@api
def convert_dtype(dtype: VarTypeLike) -> str:
    """An element type's name, such as "float32"."""
    return numpy_dtype(dtype).name


@api
def check_type(
    input: Any, input_name: str, expected_type: Any, op_name: str, extra_message: str = ""
) -> None:
    """Require an argument to be an instance of `expected_type`."""
    if not isinstance(input, expected_type):
        kinds = expected_type if isinstance(expected_type, tuple) else (expected_type,)
        raise ArgumentTypeError(
            f"{op_name}: {input_name} is a {type(input).__name__}.",
            extra_message,
            fix=f"pass a {' or a '.join(kind.__name__ for kind in kinds)}.",
        )


@api
def check_dtype(
    input_dtype: Any,
    input_name: str,
    expected_dtype: Sequence[str],
    op_name: str,
    extra_message: str = "",
) -> None:
    """Require an element type to be among those named."""
    if (name := convert_dtype(input_dtype)) not in expected_dtype:
        raise DTypeError(
            f"{op_name}: {input_name} is {name}.",
            extra_message,
            fix=f"cast it to one of {expected_dtype}.",
        )


@api
def check_variable_and_dtype(
    input: Any,
    input_name: str,
    expected_dtype: Sequence[str],
    op_name: str,
    extra_message: str = "",
) -> None:
    """Require a variable of one of the named element types."""
    check_type(input, input_name, Variable, op_name, extra_message)
    check_dtype(input.dtype, input_name, expected_dtype, op_name, extra_message)
