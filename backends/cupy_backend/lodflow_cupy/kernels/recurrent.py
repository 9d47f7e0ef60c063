"""GRU and LSTM. See `cuda/recurrent.cu` for the layout and the two ways to run a step.

The early steps of a large batch are large products, which go to cuBLAS. The other steps are too
small to be worth a launch each, so one persistent kernel runs them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
from lodflow_cupy.launcher import FLOATS, CudaKernel, blocks_for
from lodflow_cupy.memory import Array, address, current, empty, runtime, zeros

_FORWARD, _BACKWARD = (CudaKernel("recurrent", name, FLOATS) for name in ("forward", "backward"))
_REGROUP = CudaKernel("recurrent", "regroup", FLOATS)
_CELLS = sources.enum("recurrent", "Cell")
_UNITS, _RANKS, _TEAM, _MAX_TEAMS, _COUNTER_PITCH = (
    sources.constant("recurrent", name)
    for name in ("UNITS", "RANKS", "TEAM", "MAX_TEAMS", "COUNTER_PITCH")
)
_COUNTER = np.dtype("uint32")
LARGE_STEP = 80_000_000  # multiplications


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
    """One layer over one batch: its forward pass, and what that keeps for the gradient."""

    def __init__(
        self,
        cell: str,
        weight: Array,
        extra: Array | None,
        initial_cell: Array | None,
        lod: LoD,
        reverse: bool,
    ) -> None:
        self.is_classic, self.is_lstm = cell == "classic_gru", cell == "lstm"
        self.weight, self.lod, self.dtype = weight, lod, weight.dtype
        self.schedule = schedule = lod.derived(_Schedule, lambda: _Schedule(lod))
        self.size, self.width = size, width = weight.shape
        self.before = empty((lod.rows, size), self.dtype)
        self.saved = empty((lod.rows, 4 * size), self.dtype)
        self.cells = empty((lod.rows, size), self.dtype) if self.is_lstm else None
        self.table = derived(lod, "steps", lambda: schedule.table)
        self.layer = (
            *(_CELLS[cell], size, self.table, schedule.steps, schedule.count, int(reverse)),
            *(weight, extra, initial_cell, self.before, self.saved, self.cells),
        )
        # For each phase, the columns of the weight that it multiplies by.
        self.phases = [(0, 2 * size), (2 * size, size)] if self.is_classic else [(0, width)]
        self.first_persistent = schedule.steps
        self.members = -(-size // _UNITS)
        self.bytes = (_UNITS * width + 2 * _MAX_TEAMS * _TEAM) * self.dtype.itemsize
        if (
            0 < self.members <= current.device.processors
            and self.bytes <= current.device.persistent_bytes
        ):
            least = -(-LARGE_STEP * len(self.phases) // weight.size)
            self.first_persistent = int(np.count_nonzero(schedule.active >= least))

    def _persistent(self, kernel: CudaKernel, *arguments: Any) -> None:
        step = self.first_persistent
        if step == self.schedule.steps:
            return
        tiles = -(-int(self.schedule.active[step]) // _RANKS)
        groups = min(current.device.processors // self.members, tiles)
        kernel(
            self.dtype,
            groups * self.members,
            *(*self.layer, *arguments, None, step, 0, zeros((groups, _COUNTER_PITCH), _COUNTER)),
            threads=_TEAM * min(-(-tiles // groups), _MAX_TEAMS),
            persistent_bytes=self.bytes,
        )

    def _large_steps(self) -> list[tuple[int, int, int, int]]:
        """For each cuBLAS step: its index, first row, active count and the next step's count."""
        count = self.first_persistent
        starts, active = self.schedule.starts[:count], self.schedule.active[: count + 1].tolist()
        return list(zip(range(count), starts.tolist(), active, active[1:], strict=False))

    def _start(self, initial: Array | None) -> None:
        active = int(self.schedule.active[0])
        target, size = address(self.before), active * self.size * self.dtype.itemsize
        if initial is None:
            runtime.memsetAsync(target, 0, size, 0)
        else:
            at = self.schedule.steps + 2
            ranked = take(initial, self.table[at : at + active])
            runtime.memcpyAsync(target, address(ranked), size, runtime.memcpyDeviceToDevice, 0)

    def state_rows(self, phase: int, start: int = 0, transposed: bool = False) -> Matrix:
        """What a phase multiplies by the weight: the state, or the state after its reset."""
        if phase:
            return Matrix(self.saved, 4 * self.size, (4 * start + 3) * self.size, transposed)
        return Matrix(self.before, self.size, start * self.size, transposed)

    def forward(self, gates: Array, initial: Array | None) -> Array:
        size, width = self.size, self.width
        hidden = empty((len(gates), size), self.dtype)
        if not hidden.size:
            return hidden
        self._start(initial)
        steps = self._large_steps()
        products = empty((self.schedule.count, width), self.dtype) if steps else None
        for step, start, active, _ in steps:
            for phase, (column, columns) in enumerate(self.phases):
                factors = self.state_rows(phase, start), Matrix(self.weight, width, column)
                blas.multiply(Matrix(products, width, column), *factors, active, size, columns)
                arguments = (gates, hidden, products, step, phase, None)
                _FORWARD(self.dtype, blocks_for(active * size), *self.layer, *arguments)
        self._persistent(_FORWARD, gates, hidden)
        return hidden

    def backward(
        self, d_hidden: Array | None, d_cells: Array | None = None, *, peepholes: bool
    ) -> _Gradients:
        size, width, found = self.size, self.width, _Gradients(self, peepholes)
        if not found.gates.size:
            return found
        arrays = (d_hidden, d_cells, found.gates, found.products, found.peepholes, found.carry)
        self._persistent(_BACKWARD, *arrays)
        steps = self._large_steps()
        arrived = empty(found.carry.shape, self.dtype) if steps else None
        for step, start, active, active_next in reversed(steps):
            for phase, (column, columns) in enumerate(self.phases):
                first, rows = (start, active) if phase else (start + active, active_next)
                if rows:
                    sent = Matrix(found.products, width, first * width + column)
                    weight = Matrix(self.weight, width, column, transposed=True)
                    blas.multiply(Matrix(arrived, size), sent, weight, rows, columns, size)
                arguments = (*arrays, arrived, step, phase, None)
                _BACKWARD(self.dtype, blocks_for(active * size), *self.layer, *arguments)
        return found


class _Gradients:
    """What the backward kernel writes, and the gradients that follow from it."""

    def __init__(self, run: _Run, peepholes: bool) -> None:
        rows, self.run = run.lod.rows, run
        self.gates, self.products = (empty((rows, run.width), run.dtype) for _ in range(2))
        self.carry = empty((int(run.schedule.active[0]), run.size), run.dtype)
        self.peepholes = empty((rows, 3, run.size), run.dtype) if peepholes else None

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


def _register(op: str, cell: str, roles: Sequence[str]) -> None:
    """`roles` names the op's inputs between the gates and the LoD, as methods of `_Gradients`."""

    def gradient(
        run: _Run,
        inputs: Sequence[Any],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        needs: Sequence[bool],
        *,
        reverse: bool,
    ) -> list[Array | None]:
        wanted = dict(zip(roles, needs[1:], strict=False))
        found = run.backward(*cotangents, peepholes=run.is_lstm and wanted.get("extra", False))
        return [found.gates, *(getattr(found, role)() if wanted[role] else None for role in roles)]

    @fused(op, gradient=gradient)
    def forward(gates: Array, *inputs: Any, reverse: bool, save: bool) -> tuple[Any, ...]:
        given, lod = dict(zip(roles, inputs, strict=False)), inputs[-1]
        run = _Run(cell, inputs[0], given.get("extra"), given.get("initial_cell"), lod, reverse)
        hidden = run.forward(gates, given["initial_hidden"])
        return hidden, *[run.cells] * run.is_lstm, run if save else None


_register("gru", "gru", ["weight", "extra", "initial_hidden"])
_register("classic_gru", "classic_gru", ["weight", "initial_hidden"])
_register("lstm", "lstm", ["weight", "initial_hidden", "initial_cell"])
_register("peephole_lstm", "lstm", ["weight", "extra", "initial_hidden", "initial_cell"])


@fused("regroup_gates")
def regroup_gates(
    x: Array, bias: Array | None, *, order: Sequence[int], signs: Sequence[int]
) -> Array:
    pairs = enumerate(zip(order, signs, strict=True))
    digits = sum((source + 8 * (sign < 0)) << 4 * at for at, (source, sign) in pairs)
    return _REGROUP.fill(x.dtype, x.shape, x, bias, x.shape[1], x.shape[1] // len(order), digits)
