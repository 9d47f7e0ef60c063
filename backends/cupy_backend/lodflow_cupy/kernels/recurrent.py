"""GRU and LSTM. See `cuda/recurrent.cu` for the layout and the two ways to run a step.

The early steps of a large batch are large products, which go to cuBLAS. The other steps are too
small to be worth a launch each, so one persistent kernel runs them all. Layers of one size over one
LoD, such as the two directions, share their launches.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.backend import LoD
from lodflow_cupy import blas, sources
from lodflow_cupy.blas import Matrix
from lodflow_cupy.kernels.elementwise import add
from lodflow_cupy.kernels.indexing import take
from lodflow_cupy.kernels.products import matmul
from lodflow_cupy.kernels.reductions import sum_rows
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.kernels.transfers import derived
from lodflow_cupy.launcher import FLOATS, CudaKernel, Table, blocks_for
from lodflow_cupy.memory import Array, address, address_or_null, current, empty, runtime, zeros

_FORWARD, _BACKWARD = (CudaKernel("recurrent", name, FLOATS) for name in ("forward", "backward"))
_REGROUP = CudaKernel("recurrent", "regroup", FLOATS)
_CELLS = sources.enum("recurrent", "Cell")
_UNITS, _RANKS, _TEAM, _MAX_TEAMS, _COUNTER_PITCH, _LAYER_WORDS = (
    sources.constant("recurrent", name)
    for name in ("UNITS", "RANKS", "TEAM", "MAX_TEAMS", "COUNTER_PITCH", "LAYER_WORDS")
)
_COUNTER = np.dtype("uint32")
LARGE_STEP = 500_000_000  # multiplications
_LEAST_SHARE = 2  # slices of a block; fewer would only make more blocks meet at each barrier
# For each op: its cell, and its inputs between the gates and the LoD, as methods of `_Gradients`.
LAYERS = {
    "gru": ("gru", ["weight", "extra", "initial_hidden"]),
    "classic_gru": ("classic_gru", ["weight", "initial_hidden"]),
    "lstm": ("lstm", ["weight", "initial_hidden", "initial_cell"]),
    "peephole_lstm": ("lstm", ["weight", "extra", "initial_hidden", "initial_cell"]),
}


class _Schedule:
    """The order of the steps over a LoD."""

    def __init__(self, lod: LoD) -> None:
        offsets, lengths = lod.offsets[0], lod.lengths()
        self.order = np.argsort(-lengths, kind="stable")
        # The active sequences at each step, followed by a 0.
        self.active = len(lengths) - np.cumsum(np.bincount(lengths, minlength=1))
        self.starts = np.append(0, np.cumsum(self.active))
        self.steps, self.count = len(self.active) - 1, len(lengths)
        self.table = np.concatenate(
            [self.starts, self.order, offsets[self.order], offsets[self.order + 1] - 1]
        )

    def ranks(self) -> np.ndarray:
        """Each sequence's rank; -1 if it is empty."""
        ranks = np.argsort(self.order)
        return np.where(ranks < self.active[0], ranks, -1)


class _Run:
    """One layer over one batch, with what its forward pass keeps for the gradient."""

    def __init__(self, op: str, inputs: Sequence[Any], reverse: bool) -> None:
        self.cell, self.roles = LAYERS[op]
        self.is_classic, self.is_lstm = self.cell == "classic_gru", self.cell == "lstm"
        given, lod = dict(zip(self.roles, inputs[1:], strict=False)), inputs[-1]
        self.weight, self.lod, self.dtype = given["weight"], lod, given["weight"].dtype
        self.schedule = schedule = lod.derived(_Schedule, lambda: _Schedule(lod))
        self.size, self.width = size, width = self.weight.shape
        self.before = empty((lod.rows, size), self.dtype)
        self.saved = empty((lod.rows, 4 * size), self.dtype)
        self.cells = empty((lod.rows, size), self.dtype) if self.is_lstm else None
        self.table = derived(lod, "steps", lambda: schedule.table)
        self.reverse, self.initial = reverse, given["initial_hidden"]
        weights = self.weight, given.get("extra"), given.get("initial_cell")
        self.arrays = *weights, self.before, self.saved, self.cells
        # For each phase, the columns of the weight that it multiplies by.
        self.phases = [(0, 2 * size), (2 * size, size)] if self.is_classic else [(0, width)]

    def start(self) -> None:
        """Write the state before the first step."""
        active = int(self.schedule.active[0])
        target, size = address(self.before), active * self.size * self.dtype.itemsize
        if self.initial is None:
            runtime.memsetAsync(target, 0, size, 0)
        else:
            at = self.schedule.steps + 2
            ranked = take(self.initial, self.table[at : at + active])
            runtime.memcpyAsync(target, address(ranked), size, runtime.memcpyDeviceToDevice, 0)

    def state_rows(self, phase: int, start: int = 0, transposed: bool = False) -> Matrix:
        """What a phase multiplies by the weight: the state, or the state after its reset."""
        if phase:
            return Matrix(self.saved, 4 * self.size, (4 * start + 3) * self.size, transposed)
        return Matrix(self.before, self.size, start * self.size, transposed)


class _Layout(NamedTuple):
    """How the persistent kernel spreads each layer's slices of units over the GPU."""

    processors: int  # that one layer has
    members: int  # the blocks of a group
    share: int  # the slices of a block
    held: int  # those of them that fit its shared memory; 0 if the kernel cannot run
    bytes: int


def _layout(run: _Run, layers: int) -> _Layout:
    device, slices = current.device, -(-run.size // _UNITS)
    exchange = 2 * _MAX_TEAMS * _TEAM * run.dtype.itemsize
    one, processors = _UNITS * run.width * run.dtype.itemsize, device.processors // layers
    fitting = (device.persistent_bytes - exchange) // one
    if fitting < 1 or not processors:
        return _Layout(0, 0, 1, 0, 0)
    share = max(-(-slices // processors), min(_LEAST_SHARE, fitting, slices))
    held = min(share, fitting)
    return _Layout(processors, -(-slices // share), share, held, exchange + held * one)


def _parties(runs: Sequence[_Run]) -> list[Sequence[int]]:
    """The positions of the runs that share launches: all, unless that costs them shared memory."""
    first = runs[0]
    if len(runs) > 1 and first.before.size:
        kinds = {(run.weight.shape, run.dtype) for run in runs}
        alone, joint = _layout(first, 1), _layout(first, len(runs))
        is_resident = joint.held == joint.share
        if len(kinds) == 1 and (is_resident or (joint.held and alone.held < alone.share)):
            return [range(len(runs))]
    return [[at] for at, run in enumerate(runs) if run.before.size]


class _Pass:
    """The launches of one pass of some runs. `arrays` are each run's own for that pass."""

    def __init__(
        self, kernel: CudaKernel, runs: Sequence[_Run], arrays: Sequence[Sequence[Any]], width: int
    ) -> None:
        """`width` is that of a row of the products that cuBLAS writes."""
        self._kernel, self._run = kernel, runs[0]
        run, schedule, self._layers = runs[0], runs[0].schedule, len(runs)
        self._layout, self._first = _layout(run, len(runs)), schedule.steps
        if self._layout.held:
            least = -(-LARGE_STEP * len(run.phases) // (run.weight.size * len(runs)))
            self._first = int(np.count_nonzero(schedule.active >= least))
        starts, active = (x[: self._first + 1].tolist() for x in (schedule.starts, schedule.active))
        # For each cuBLAS step: its index, first row, active count and the next step's count.
        self.large_steps = list(zip(range(self._first), starts, active, active[1:], strict=False))
        self.products = [
            empty((active[0], width), run.dtype) if self._first else None for _ in runs
        ]
        words: list[int] = []
        for each, own, products in zip(runs, arrays, self.products, strict=True):
            words += address_or_null(products), each.reverse
            words += map(address_or_null, (*each.arrays, *own))
            words += [0] * (-len(words) % _LAYER_WORDS)
        steps = run.table, schedule.steps, schedule.count
        self._common = Table.of(words), len(runs), _CELLS[run.cell], run.size, *steps

    def finish_step(self, step: int, phase: int, active: int) -> None:
        blocks = blocks_for(active * self._run.size)
        self._kernel(self._run.dtype, blocks, *self._common, step, phase, None, 0, 0)

    def small_steps(self) -> None:
        schedule, layout = self._run.schedule, self._layout
        if self._first == schedule.steps:
            return
        tiles = -(-int(schedule.active[self._first]) // _RANKS)
        groups = min(layout.processors // layout.members, tiles)
        counters = zeros((self._layers * groups, _COUNTER_PITCH), _COUNTER)
        self._kernel(
            self._run.dtype,
            self._layers * groups * layout.members,
            *(*self._common, self._first, 0, counters, layout.share, layout.held),
            threads=_TEAM * min(-(-tiles // groups) * layout.held, _MAX_TEAMS),
            persistent_bytes=layout.bytes,
        )


def _forward(runs: Sequence[_Run], arrays: Sequence[Sequence[Array]]) -> None:
    size, width = runs[0].weight.shape
    launches = _Pass(_FORWARD, runs, arrays, width)
    for run in runs:
        run.start()
    for step, start, active, _ in launches.large_steps:
        for phase, (column, columns) in enumerate(runs[0].phases):
            for run, products in zip(runs, launches.products, strict=True):
                factors = run.state_rows(phase, start), Matrix(run.weight, width, column)
                blas.multiply(Matrix(products, width, column), *factors, active, size, columns)
            launches.finish_step(step, phase, active)
    launches.small_steps()


def _backward(found: Sequence[_Gradients]) -> None:
    runs = [each.run for each in found]
    size, width = runs[0].weight.shape
    launches = _Pass(_BACKWARD, runs, [each.arrays for each in found], size)
    launches.small_steps()
    for step, start, active, active_next in reversed(launches.large_steps):
        for phase, (column, columns) in enumerate(runs[0].phases):
            first, rows = (start, active) if phase else (start + active, active_next)
            for each, arrived in zip(found, launches.products, strict=True) if rows else ():
                sent = Matrix(each.products, width, first * width + column)
                weight = Matrix(each.run.weight, width, column, transposed=True)
                blas.multiply(Matrix(arrived, size), sent, weight, rows, columns, size)
            launches.finish_step(step, phase, active)


class _Gradients:
    """What the backward kernel writes, and the gradients that follow from it."""

    def __init__(self, run: _Run, cotangents: Sequence[Any], needs: Sequence[bool]) -> None:
        rows, self.run = run.lod.rows, run
        self._wanted = dict(zip(run.roles, needs[1:], strict=False))
        self.gates, self.products = (empty((rows, run.width), run.dtype) for _ in range(2))
        self.carry = empty((int(run.schedule.active[0]), run.size), run.dtype)
        has_peepholes = run.is_lstm and self._wanted.get("extra")
        self.peepholes = empty((rows, 3, run.size), run.dtype) if has_peepholes else None
        own = self.gates, self.products, self.peepholes, self.carry
        self.arrays = *(*cotangents, None)[:2], *own

    def of_inputs(self) -> list[Array | None]:
        wanted = self._wanted.items()
        return [self.gates, *(getattr(self, role)() if needed else None for role, needed in wanted)]

    def weight(self) -> Array:
        run = self.run
        if not run.is_classic or not self.gates.size:
            return matmul(run.before, self.products, transpose_a=True)
        out = empty(run.weight.shape, run.dtype)
        for phase, (column, columns) in enumerate(run.phases):
            factors = run.state_rows(phase, 0, True), Matrix(self.products, run.width, column)
            blas.multiply(
                Matrix(out, run.width, column), *factors, run.size, len(run.saved), columns
            )
        return out

    def _by_sequence(self, ranked: Array) -> Array:
        return take(ranked, derived(self.run.lod, "ranks", self.run.schedule.ranks))

    def initial_hidden(self) -> Array:
        run, arrived = self.run, empty(self.carry.shape, self.run.dtype)
        if arrived.size:
            factors = Matrix(self.products, run.width), Matrix(run.weight, run.width, 0, True)
            sizes = len(arrived), run.phases[0][1], run.size
            blas.multiply(Matrix(arrived, run.size), *factors, *sizes)
        return self._by_sequence(arrived if run.is_lstm else add(arrived, self.carry))

    def initial_cell(self) -> Array:
        return self._by_sequence(self.carry)

    def extra(self) -> Array:
        return sum_rows(self.peepholes if self.run.is_lstm else self.products)


def run_layers(
    op: str, calls: Sequence[tuple[Sequence[Any], bool]], save: bool
) -> list[tuple[Any, ...]]:
    """The op's outputs for each of `calls`: its inputs, with one LoD for all, and `reverse`."""
    runs = [_Run(op, inputs, reverse) for inputs, reverse in calls]
    hidden = [empty(run.before.shape, run.dtype) for run in runs]
    for party in _parties(runs):
        _forward([runs[at] for at in party], [(calls[at][0][0], hidden[at]) for at in party])
    return [
        (states, *[run.cells] * run.is_lstm, run if save else None)
        for states, run in zip(hidden, runs, strict=True)
    ]


def differentiate_layers(calls: Sequence[Sequence[Any]]) -> list[list[Array | None]]:
    """The gradients for each of `calls`: what one op saved over one LoD, cotangents and needs."""
    found = [_Gradients(*call) for call in calls]
    for party in _parties([each.run for each in found]):
        _backward([found[at] for at in party])
    return [each.of_inputs() for each in found]


def _gradient(
    run: _Run,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    reverse: bool,
) -> list[Array | None]:
    return differentiate_layers([(run, cotangents, needs)])[0]


def _run_layer(op: str, *inputs: Any, reverse: bool, save: bool) -> tuple[Any, ...]:
    return run_layers(op, [(inputs, reverse)], save)[0]


for _op in LAYERS:
    fused(_op, gradient=_gradient)(partial(_run_layer, _op))


@fused("regroup_gates")
def regroup_gates(
    x: Array, bias: Array | None, *, order: Sequence[int], signs: Sequence[int]
) -> Array:
    pairs = enumerate(zip(order, signs, strict=True))
    digits = sum((source + 8 * (sign < 0)) << 4 * at for at, (source, sign) in pairs)
    return _REGROUP.fill(x.dtype, x.shape, x, bias, x.shape[1], x.shape[1] // len(order), digits)
