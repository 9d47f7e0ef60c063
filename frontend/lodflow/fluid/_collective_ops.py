"""The two ops that make a static program one of several trainers'."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow import distributed
from lodflow.distributed.data_parallel import separate_random_streams
from lodflow.distributed.gradients import reduce_gradients
from lodflow.distributed.ranks import matched_rendezvous
from lodflow_core.primitives import SparseRows
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.program import Program
from lodflow_fluid.op_table import host_operator, operator
from lodflow_fluid.scope import Scope
from lodflow_fluid.var_types import OpRole

_ALL_REDUCE, _BROADCAST = "all_reduce_gradients", "broadcast_state"
_CALL = "a training step"
# For each broadcast, the scopes in which it has run.
_done: weakref.WeakKeyDictionary[Operator, weakref.WeakSet[Scope]] = weakref.WeakKeyDictionary()


@operator(_ALL_REDUCE, infer=False)
def _all_reduce(
    Grad: Sequence[Tensor | SparseRows], Param: Sequence[Tensor], *, averages: bool = True
) -> list[Any]:
    return reduce_gradients(_CALL, Grad, Param, count=1 if averages else None)[0]


@host_operator(_BROADCAST)
def _broadcast(op: Operator, scope: Scope) -> None:
    """Before the first step, and so after any load, give every trainer the first one's state."""
    scopes = _done.setdefault(op, weakref.WeakSet())
    if scope in scopes:
        return
    names = sorted({each.name for each in op.block.program.list_vars() if each.persistable})
    holders = {name: found.get_tensor() for name in names if (found := scope.find_var(name))}
    state = {name: x for name, x in holders.items() if x._is_initialized() and not x.lod()}
    matched_rendezvous(_CALL, [f"{name!r} of the shape {x.shape()}" for name, x in state.items()])
    for holder in state.values():
        holder._hold(distributed.broadcast(np.array(holder)))
    separate_random_streams()
    scopes.add(scope)


def share_gradients(program: Program, averages: bool = True) -> None:
    """Have `program` train on the mean, or the sum, of all trainers' gradients."""
    block = program.global_block()
    for op in [op for op in block.ops if op.type in (_ALL_REDUCE, _BROADCAST)]:
        block._remove_op(block.ops.index(op))
    role, trains = {"op_role": OpRole.Optimize}, False
    for marker in [op for op in dataflow.nested(block.ops) if op.type == dataflow.BACKWARD]:
        pairs = zip(marker.input_vars("X"), marker.output_vars("Out"), strict=True)
        shared = {source.name: gradient for source, gradient in pairs if source.persistable}
        after = marker.block.ops.index(marker) + 1
        is_shared = any(op.type == _ALL_REDUCE for op in marker.block.ops[after : after + 1])
        if shared and not is_shared:
            gradients = list(shared.values())
            inputs, attrs = {"Grad": gradients, "Param": list(shared)}, {"averages": averages}
            marker.block._insert_op(after, _ALL_REDUCE, inputs, {"Out": gradients}, attrs | role)
        trains = trains or bool(shared)
    if trains:
        block.append_op(type=_BROADCAST, attrs=role)
