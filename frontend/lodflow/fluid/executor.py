"""Executor: runs a Fluid program on the backend of a place, with its state in a scope."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.compiler import CompiledProgram
from lodflow_core.base import override
from lodflow_core.control import TensorArray
from lodflow_core.debug import nan_check
from lodflow_core.errors import (
    ArgumentTypeError,
    FeedError,
    LodflowError,
    TraceError,
    api,
    runs_user_code,
)
from lodflow_core.plugins import current_backend
from lodflow_core.tensor import Tensor
from lodflow_fluid import op_table
from lodflow_fluid.errors import EOFException
from lodflow_fluid.execution.requests import Options, Request
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.default_programs import require_program
from lodflow_fluid.graph.operator import Operator, as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.lod_tensor import LoDTensor, LoDTensorArray
from lodflow_fluid.places import (
    CPUPlace,
    CUDAPlace,
    Place,
    backend_of,
    is_compiled_with_cuda,
    require_place,
)
from lodflow_fluid.results import as_result
from lodflow_fluid.scope import Scope, global_scope, require_scope, scope_guard
from lodflow_ops import functional as ops

__all__ = ["Executor", "global_scope", "scope_guard"]

_MAX_REQUESTS = 256
_HOST_OPS = "host ops"  # their key among a program's requests
_NO_DATASETS = "its datasets feed a parameter server's trainers", "feed from a fluid.io.DataLoader."


def _targets(fetch_list: Any) -> tuple[Any, ...]:
    """Names and ops. What `minimize` returned stands for its ops."""
    if type(fetch_list) is not list and not isinstance(fetch_list, tuple):
        fetch_list = () if fetch_list is None else [fetch_list]
    found: list[Any] = []
    for each in fetch_list:
        if type(each) is str or type(each) is Operator:
            found.append(each)
        elif isinstance(each, Variable):
            found.append(each.name)
        elif isinstance(each, list | tuple):
            is_update = len(each) == 2 and all(isinstance(part, list) for part in each)
            is_update = is_update and all(isinstance(op, Operator) for op in each[0])
            found += _targets(each[0] if is_update else each)
        elif isinstance(each, np.ndarray | LoDTensor):
            raise ArgumentTypeError(
                "An item of fetch_list is an array, not a Variable.",
                fix="if a result took its name, as in `loss, = exe.run(...)`, rename that.",
            )
        else:
            found.append(name_of("An item of fetch_list", each))
    return tuple(found)


def _host_ops(program: Program) -> tuple[list[Operator], list[Operator]]:
    """The ops that run before the plan, and those that run after it."""
    kinds = [(op, op_table.lookup(op.type).kind) for op in program.global_block().ops]
    before, after = ([op for op, kind in kinds if kind == when] for when in ("before", "after"))
    program._requests[_HOST_OPS] = before, after
    return before, after


def _run_on_host(op: Operator, scope: Scope) -> Any:
    entry = op_table.lookup(op.type)
    try:
        return entry.function(op, scope, **entry.settings(op.attrs))
    except LodflowError as error:
        error.built_at(op.site)
        raise


def _with_read_batches(feed: Mapping[str, Any], readers: list[Operator], scope: Scope) -> Any:
    for op in readers:
        names = op.output_arg_names
        if not names or not all(name in feed for name in names):
            feed = {**(_run_on_host(op, scope) or {}), **feed}
    return feed


def _read_for_replicas(feeds: list[Any], readers: list[Operator], scope: Scope) -> list[Any]:
    """The feeds with their batches. Without `drop_last`, a test may end on fewer replicas."""
    filled = []
    try:
        for feed in feeds:
            filled.append(_with_read_batches(feed, readers, scope))
    except EOFException:
        variables: list[Any] = [op.input_var("Reader") for op in readers if op.type == "read"]
        trains = any(op.type == dataflow.BACKWARD for op in readers[0].block.ops)
        if not filled or trains or any(each.source.drop_last for each in variables):
            raise
    return filled


def _feeds(feed: Any, compiled: CompiledProgram | None, count: int) -> list[Mapping[str, Any]]:
    """One dict for each replica."""
    if feed is None or isinstance(feed, Mapping):
        feed = feed or {}
        return compiled._split(feed, count) if compiled and count > 1 else [feed]  # type: ignore[return-value]
    if not isinstance(feed, list | tuple) or not all(isinstance(x, Mapping) for x in feed):
        raise ArgumentTypeError(
            f"Executor.run: the feed is a {type(feed).__name__}, not a dict or a list of dicts.",
            fix="give {name: value}; fluid.DataFeeder(inputs, place).feed(samples) makes one.",
        )
    if not 1 <= len(feed) <= count or any(each.keys() != feed[0].keys() for each in feed):
        raise FeedError(
            f"Executor.run: the feed is a list of {len(feed)} dicts, for a program that runs on "
            f"{count} {'place' if count == 1 else 'places'}.",
            fix="give one dict a place, all with the same names; set the places with "
            "CompiledProgram(program).with_data_parallel(places=...).",
        )
    return list(feed)


def as_numpy(tensor: Any) -> Any:
    """A fetched tensor or a list of them as NumPy arrays."""
    return [as_numpy(each) for each in tensor] if isinstance(tensor, list) else np.array(tensor)


def _as_array(value: Any) -> Any:
    if isinstance(value, Tensor):
        data, device = value.storage, value.device
        return as_result(np.array(data if device is None else device.to_host(data), ndmin=1))
    return [_as_array(item) for _, item in sorted(value._items.items())]


def _as_holder(value: Any) -> Any:
    if isinstance(value, Tensor):
        return LoDTensor.of(value)
    return LoDTensorArray(_as_holder(item) for _, item in sorted(value._items.items()))


def _new_request(program: Program, key: Any, scope: Scope, fetch_list: Any) -> Request:
    fed, targets, options, _ = key
    for each in as_list(fetch_list):
        if isinstance(each, Variable) and scope.find_var(each.name) is None:
            program.global_block()._require_own(each, "Executor.run")
    for name in fed:
        if not isinstance(name, str):
            raise FeedError(
                f"Executor.run: a key of the feed is a {type(name).__name__}, not a name.",
                fix="write {variable.name: value}.",
            )
    if len(program._requests) >= _MAX_REQUESTS:
        program._changed()
    request = program._requests[key] = Request(program, fed, targets, Options(*options), scope)
    return request


def _joined(values: Sequence[Any], returns_numpy: bool) -> Any:
    """The replicas' results as one. An array's items may differ in type."""
    if not isinstance(values[0], TensorArray):
        return (_as_array if returns_numpy else _as_holder)(ops.concat(values))
    arrays = [[item for _, item in sorted(each._items.items())] for each in values]
    joined = [_joined(items, returns_numpy) for items in zip(*arrays, strict=True)]
    return joined if returns_numpy else LoDTensorArray(joined)


class Executor:
    """Runs programs. A run that fails changes no state."""

    @api
    def __init__(self, place: Place | None = None) -> None:
        if place is None:
            place = CUDAPlace(0) if is_compiled_with_cuda() else CPUPlace()
        self.place = require_place("Executor", place)
        self._is_closed = False
        backend_of(place)  # so that a missing GPU is reported on this line

    def close(self) -> None:
        """Refuse further runs."""
        self._is_closed = True

    @runs_user_code
    def run(
        self,
        program: Any = None,
        feed: Any = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """Run `program`, write its persistable variables to `scope`, and return the fetches.

        `feed` maps names to arrays, LoDTensors or nested lists. Only what is fetched, printed or
        persistable is computed, and only that needs feeds. With `use_prune`, state other than an
        optimizer's is written only on the way to a fetch. Fetching the ops that `minimize` returned
        implies that, and runs only those updates. Plans are always cached.
        """
        if self._is_closed:
            raise TraceError("This Executor was closed.", fix="make a new one.")
        compiled, count = None, 1
        if program is None:
            program = building.main
        elif isinstance(program, CompiledProgram):
            compiled, program = program, program._program
            count, source = compiled._replica_count(self.place), compiled._share_vars_from
            scope = compiled._scope = (source and source._scope) or scope or global_scope()
        elif type(program) is not Program and isinstance(program, Mapping):
            raise ArgumentTypeError(
                "Executor.run: its first argument is the program, but it is given a dict.",
                fix="write exe.run(feed=..., fetch_list=...).",
            )
        elif not isinstance(program, Program):
            require_program("Executor.run", program)
        if type(scope) is not Scope:
            scope = global_scope() if scope is None else require_scope("Executor.run", scope)
        feeds = [feed] if type(feed) is dict and count == 1 else _feeds(feed, compiled, count)
        before, after = program._requests.get(_HOST_OPS) or _host_ops(program)
        if before:
            feeds = _read_for_replicas(feeds, before, scope)
        count = len(feeds)
        backend = current_backend() if type(self.place) is CPUPlace else backend_of(self.place)
        averages = compiled is None or compiled._averages(count)
        options = (backend, return_numpy, use_prune, count, averages)
        key = (tuple(feeds[0]), _targets(fetch_list), options, nan_check.is_on())
        request = program._requests.get(key) or _new_request(program, key, scope, fetch_list)
        values = request.run(feeds, scope)
        for op in after:
            _run_on_host(op, scope)
        if count == 1 and (return_merged or compiled is None):
            return list(map(_as_array if return_numpy else _as_holder, values))
        convert = _as_array if return_numpy else _as_holder
        width = len(values) // count
        by_fetch = [values[at::width] for at in range(width)]
        if not return_merged:
            return [[convert(value) for value in each] for each in by_fetch]
        with override(backend=backend, grad_enabled=False):
            return [_joined(each, return_numpy) for each in by_fetch]

    train_from_dataset = unsupported("Executor.train_from_dataset", *_NO_DATASETS)
    infer_from_dataset = unsupported("Executor.infer_from_dataset", *_NO_DATASETS)
