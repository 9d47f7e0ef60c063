"""Data-parallel training: the ranks average their gradients in each step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.distributed.collectives import copy_from_first_rank, on_host
from lodflow.distributed.gradients import checked_count, reduce_gradients
from lodflow.distributed.ranks import job, rendezvous
from lodflow.io import _variables
from lodflow.optim import Optimizer, reach
from lodflow_core.base import context, override
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_core.execution import COPY
from lodflow_core.ir import Kind, Op, Scalar
from lodflow_core.plugins import Backend
from lodflow_core.primitives import random_state
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import BlockBuilder, leaf
from lodflow_ops import functional as ops

_DRAWS_PER_RANK = 1 << 40


def separate_random_streams() -> None:
    """Let each rank draw its own dropout masks. The seed stays, as the shards' order follows it."""
    if job().size > 1:
        seed, counter = random_state.STATE.numpy().tolist()
        own = counter % _DRAWS_PER_RANK + job().rank * _DRAWS_PER_RANK
        random_state.STATE.assign(np.array([seed, own], np.int64))


def _as_count(call: str, count: Any) -> Any:
    if isinstance(count, np.ndarray | np.generic) and count.ndim == 0:
        count = count.item()
    if isinstance(count, Scalar) or (isinstance(count, Tensor) and count.ndim == 0):
        return count
    if isinstance(count, bool) or not isinstance(count, int | float):
        shape = getattr(count, "shape", None)
        found = f"has the shape {shape}" if shape else f"is {count!r:.40}"
        raise ArgumentTypeError(
            f"{call}: count {found}, but it must be one number.",
            fix="give the number of terms in this rank's mean loss, such as labels.shape[0].",
        )
    return checked_count(call, count)


def _can_fail(op: Op) -> bool:
    return not op.outputs or op.definition.kind is Kind.HOST or any(True for _ in op.blocks())


def _sync_before_writing(builder: BlockBuilder, step: Variable) -> None:
    """End the program with a rendezvous, since an op after the update may fail on one rank."""
    block, done = builder.block, len(builder.block.ops)

    def work(backend: Backend, *values: Tensor) -> Sequence[Tensor]:
        rendezvous("the end of a compiled step")
        return values

    def close() -> None:
        if builder.parent is None and not any(map(_can_fail, block.ops[done:])):
            on_host("rendezvous", work, [], [])
        else:  # pass a value through, so that the compiled region with the checks ends first
            step.assign(on_host("rendezvous", work, [COPY(step)], [Tensor.spec(step.dtype, ())])[0])

    builder.trace.closers[step] = close


class DataParallel:
    """Takes the steps of `optimizer` on all ranks at once, as one process would on their batches.

    Making it gives every rank the state that `model` (a module, or a dict or list of them) and
    `optimizer` have on rank 0, and a random stream of its own.
    """

    @api
    def __init__(self, model: Any, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentTypeError(
                f"DataParallel: a {type(optimizer).__name__} is not an optimizer.",
                fix="call DataParallel(model, optimizer), once for each optimizer.",
            )
        self.model, self.optimizer = model, optimizer
        variables = _variables("DataParallel", model, {"optimizer": optimizer})
        known = set(variables.values())
        outside = (x for x in optimizer.parameters if x not in known)
        variables.update({f"parameter {at}": x for at, x in enumerate(outside)})
        copy_from_first_rank("DataParallel", variables)
        separate_random_streams()

    @api
    def minimize(self, loss: Tensor, count: Any) -> Tensor:
        """Take one step, and return the mean loss over all ranks' batches.

        `loss` is the mean of `count` terms on this rank: its tokens, say, or its sequences. A rank
        whose count is 0 adds nothing.
        """
        count = _as_count("minimize", count)
        gradients = self.optimizer._gradients("minimize", loss)
        with override(grad_enabled=False):
            flags = reach.conditions(loss, self.optimizer.parameters)
            return self._step("minimize", gradients, count, ops.reshape(leaf(loss), ()), flags)

    @api
    def apply_gradients(self, gradients: Iterable[Any], count: Any) -> None:
        """Take one step with this rank's gradients of a mean of `count` terms.

        There is one for each of the optimizer's parameters: dense, sparse or None (unused).
        """
        count = _as_count("apply_gradients", count)
        self._step("apply_gradients", self.optimizer._checked(gradients), count, 0.0, {})

    def _step(
        self,
        call: str,
        gradients: list[Any],
        count: Any,
        loss: Any,
        flags: Mapping[Variable, Tensor],
    ) -> Tensor:
        optimizer = self.optimizer
        gradients, loss, flags = reduce_gradients(
            call, gradients, optimizer.parameters, count, loss, optimizer._step, flags
        )
        optimizer._apply(gradients, flags)
        if context.builder is not None and job().size > 1:
            _sync_before_writing(context.builder, optimizer._step)
        return loss
