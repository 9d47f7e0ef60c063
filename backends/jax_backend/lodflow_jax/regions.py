"""A region as XLA executables, one for each combination of padded sizes."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from lodflow_core.backend import Backend, Region
from lodflow_core.compiler import Block, Op, Scalar, Symbol, Tensor, Value
from lodflow_core.errors import LodflowError, plural
from lodflow_jax import buckets
from lodflow_jax.arrays import DeviceArray
from lodflow_jax.blocks import Staged, lookup
from lodflow_jax.buckets import PaddedSizes
from lodflow_jax.calls import NO_FAILURE, Frame
from lodflow_jax.control import staged_block
from lodflow_jax.tables import padded
from lodflow_ops.updates import sgd_rows

if TYPE_CHECKING:
    from lodflow_jax.device import XlaDevice


def _sparse_updates(region: Region) -> list[Op]:
    """The sparse updates that only write state. They run last, and skip their rows on a failure."""
    block = region.block
    uses = Counter(x for op in block.ops for x in op.inputs if isinstance(x, Value))
    old_values = {block.results[new]: block.params[old] for old, new in region.state}
    return [
        op
        for op in block.ops
        if op.definition is sgd_rows
        and old_values.get(op.outputs[0]) is op.inputs[0]
        and not uses[op.outputs[0]]
    ]


def _describe(block: Block) -> str:
    site = next((op.site for op in block.ops if op.site is not None), None)
    label = block.ops[0].definition.name if len(block.ops) == 1 else plural(len(block.ops), "op")
    return label if site is None else f"{label} from {site.place} on"


class RegionProgram:
    """A `CompiledRegion`. A call stages the host's work, then finds or compiles the executable."""

    def __init__(self, backend: Backend, region: Region) -> None:
        device = cast("XlaDevice", backend.device)
        self.device, self.region = device, region
        block, self.gated = region.block, _sparse_updates(region)
        ops = [*(op for op in block.ops if op not in self.gated), *self.gated]
        checks = itertools.count()
        self.staged = staged_block(Block(block.params, ops, block.results), backend, checks)
        self.can_fail = next(checks) > 0
        self.labels = [
            *self.staged.size_labels,
            *(f.label for f in self.staged.forms for _ in range(f.rank)),
        ]
        self.donated = [old for old, _ in region.state]
        self.kept = [
            at
            for at, x in enumerate(block.params)
            if not isinstance(x, Symbol) and at not in self.donated
        ]
        # Keyed by the shapes of residuals from other regions, then by the padded sizes.
        self.executables: dict[Hashable, dict[PaddedSizes, Any]] = {}
        self.lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Callable[[], tuple[Sequence[Any], LodflowError | None]]:
        staged, params = self.staged.stage(arguments), self.region.block.params
        sizes = [*staged.sizes, *(size for table in staged.tables for size in table.shape)]
        saved = [arguments[at] for at in self.kept if not isinstance(params[at], Tensor)]
        key = tuple(leaf.shape for leaf in jax.tree.leaves(saved)) if saved else ()
        with self.lock:
            compiled = self.executables.setdefault(key, {})
            padded_sizes = buckets.best_fit(compiled, sizes) or buckets.next_padded_sizes(
                compiled, sizes
            )
            inputs = self._inputs(arguments, staged, padded_sizes)
            if padded_sizes not in compiled:
                compiled[padded_sizes] = self.device.compile(
                    lambda *inputs: self._trace(padded_sizes, *inputs),
                    inputs,
                    _describe(self.region.block),
                    self._reason(compiled, sizes),
                )

        def launch() -> tuple[Sequence[Any], LodflowError | None]:
            outputs, failure = compiled[padded_sizes](*inputs)
            self.device.note_launch(outputs)
            results = [
                DeviceArray(data, tuple(lookup(staged.host, size) for size in x.shape))
                if isinstance(x, Tensor)
                else data
                for x, data in zip(self.region.block.results, outputs, strict=True)
            ]
            if failure is None:
                return results, None
            number, *facts = np.asarray(failure.block_until_ready()).tolist()
            return results, None if number == NO_FAILURE else self.staged.error(
                number, facts, staged
            )

        return launch

    def _inputs(
        self, arguments: Sequence[Any], staged: Staged, padded_sizes: PaddedSizes
    ) -> tuple[Any, ...]:
        """What the executable takes: the donated buffers, the others, and the tables."""
        params, padded_size_of = (
            self.region.block.params,
            dict(zip(self.staged.dims, padded_sizes, strict=False)),
        )

        def buffer(at: int) -> Any:
            if not isinstance(params[at], Tensor):
                return arguments[at]
            shape = tuple(
                padded_size_of[size] if isinstance(size, Scalar) else size
                for size in params[at].shape
            )
            return self.device.buffer(arguments[at], shape)

        donated, kept = list(map(buffer, self.donated)), list(map(buffer, self.kept))
        # a donated buffer may also be passed as another input, such as a branch's result
        if donated:
            given_up = set(map(id, donated))
            kept = [self.device.duplicate(data) if id(data) in given_up else data for data in kept]
        remaining = iter(padded_sizes[len(staged.sizes) :])
        tables = [
            padded(table, tuple(itertools.islice(remaining, form.rank)), form.dtype, form.fill)
            for table, form in zip(staged.tables, self.staged.forms, strict=True)
        ]
        return donated, kept, tables

    def _trace(self, padded_sizes: PaddedSizes, donated: Any, kept: Any, tables: Any) -> Any:
        block = self.region.block
        arguments = dict(zip([*self.donated, *self.kept], [*donated, *kept], strict=True))
        failure = jnp.full(3 + self.staged.depth, NO_FAILURE, np.int64)
        frame = self.staged.frame(
            Frame({}, {}, failure, (), self.device.precision), tables, padded_sizes
        )
        inputs = [arguments.get(at) for at in range(len(block.params))]
        results = self.staged.trace(frame, inputs, tables, padded_sizes, self.gated)
        if not self.can_fail:
            return results, None
        is_sound, exempt = frame.failure[0] == NO_FAILURE, {op.outputs[0] for op in self.gated}
        for old, new in self.region.state:
            if block.results[new] not in exempt:
                results[new] = jnp.where(is_sound, results[new], arguments[old])
        return results, frame.failure

    def _reason(
        self, compiled: Sequence[PaddedSizes] | dict[PaddedSizes, Any], sizes: Sequence[int]
    ) -> str:
        def misfits(padded_sizes: PaddedSizes) -> list[str]:
            return [
                f"{label}: {size} is {'above' if size > padded_size else 'far below'} {padded_size}"
                for label, size, padded_size in zip(self.labels, sizes, padded_sizes, strict=True)
                if size > padded_size or buckets.is_wasteful(padded_size, size)
            ]

        if not compiled:
            return "first run with these types and fixed sizes"
        return min(map(misfits, compiled), key=len)[0]
