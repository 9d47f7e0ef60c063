"""Optimizers, in place. A compiled step updates dozens of dense parameters with one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_cupy import sources
from lodflow_cupy.kernels.indexing import add_rows
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launcher import FLOATS, CudaKernel, Table, tablefuls
from lodflow_cupy.memory import Array, address, address_or_null, empty

_UPDATE, _ADAM_RATE = (CudaKernel("updates", name, FLOATS) for name in ("update", "adam_rate"))
_RULES = sources.enum("updates", "Rule")
_SHARE = sources.constant("updates", "SHARE")

Calls = Sequence[Sequence[Array]]


def _launch(rule: str, entries: Sequence[Sequence[Any]], *settings: float) -> None:
    """Each entry has the arrays of an `Entry`, in its order."""
    for run in tablefuls(entries, 8):
        words, blocks = [], 0
        for parameter, *rest in run:
            words += [blocks, parameter.size, address(parameter), *map(address_or_null, rest)]
            blocks += -(-parameter.size // _SHARE)
        arguments = Table.of(words), len(run), _RULES[rule], *map(float, settings)
        _UPDATE(run[0][0].dtype, blocks, *arguments)


def _register(name: str, state_count: int) -> Callable[..., Any]:
    def register(together: Callable[..., None]) -> Callable[..., None]:
        @fused(name, in_place=True, together=together)
        def alone(*inputs: Array, **attrs: Any) -> Any:
            together([inputs], **attrs)
            return inputs[:state_count] if state_count > 1 else inputs[0]

        return together

    return register


@_register("sgd", 1)
def sgd(calls: Calls) -> None:
    _launch("sgd", [(x, None, None, g, rate, None) for x, g, rate in calls], 0, 0, 0, 0)


@_register("momentum", 2)
def momentum(calls: Calls, *, decay: float, nesterov: bool) -> None:
    entries = [(x, velocity, None, g, rate, None) for x, velocity, g, rate in calls]
    _launch("nesterov" if nesterov else "momentum", entries, decay, 0, 0, 0)


@_register("adam", 3)
def adam(calls: Calls, *, beta1: float, beta2: float, epsilon: float, weight_decay: float) -> None:
    _launch("adam", calls, beta1, beta2, epsilon, weight_decay)


fused("sgd_rows", in_place=True)(add_rows)


@fused("adam_rate")
def adam_rate(*inputs: Array, beta1: float, beta2: float) -> tuple[Array, ...]:
    outputs = tuple([empty(x.shape, x.dtype) for x in inputs])
    _ADAM_RATE(inputs[0].dtype, 1, *outputs, *inputs, float(beta1), float(beta2), threads=32)
    return outputs
