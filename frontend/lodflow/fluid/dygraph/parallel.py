"""Dygraph's data parallelism, on `lodflow.distributed`."""

from __future__ import annotations

import os
from typing import Any

from lodflow import distributed
from lodflow.distributed.collectives import copy_from_first_rank
from lodflow.distributed.data_parallel import separate_random_streams
from lodflow.distributed.gradients import reduce_gradients
from lodflow.fluid._trainers import require_job, trainers
from lodflow.fluid.dygraph.layers import Layer
from lodflow_core.base import context, override
from lodflow_core.errors import api
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.places import _numbers_in

__all__ = ["DataParallel", "ParallelEnv", "prepare_context"]


class ParallelEnv:
    """This process's place among the trainers. As in Fluid, `local_rank` counts over all."""

    @api
    def __init__(self) -> None:
        self.nranks, self.local_rank = trainers()
        self.dev_id = (_numbers_in("FLAGS_selected_gpus") or [distributed.local_rank()])[0]
        self.trainer_endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")


Env = ParallelEnv


class ParallelStrategy:
    """The trainers that `DataParallel` works with."""

    def __init__(self) -> None:
        self.nranks, self.local_rank = 1, 0
        self.trainer_endpoints: list[str] = []
        self.current_endpoint = ""


def _job_size(op_name: str, strategy: Any) -> int:
    count = (ParallelEnv() if strategy is None else strategy).nranks
    require_job(op_name, count)
    return int(count)


@api
def prepare_context(strategy: ParallelStrategy | None = None) -> ParallelStrategy | None:
    """Join the other trainers and return the strategy. For one trainer, Fluid too returns None."""
    if _job_size("prepare_context", strategy) == 1:
        return None
    if strategy is None:
        strategy = ParallelStrategy()
        place = vars(ParallelEnv())
        vars(strategy).update({name: place[name] for name in vars(strategy)})
    return strategy


def _tracers_backend() -> override:
    return override(backend=getattr(building.tracer, "backend", None) or context.backend)


class DataParallel(Layer):
    """Wraps a layer for several trainers, which all start from the parameters of the first.

    With one trainer it changes nothing, not even the state dict.
    """

    @api
    def __init__(self, layers: Layer, strategy: ParallelStrategy | None) -> None:
        count = _job_size("DataParallel", strategy)
        super().__init__(
            f"{layers.full_name()}_data_parallel" if isinstance(layers, Layer) else None
        )
        self.add_sublayer("_layers", layers)
        self._strategy, self._count = strategy, count
        self._shared: set[str] = set()
        if count > 1:
            self._share_new_parameters()
            separate_random_streams()

    def _share_new_parameters(self) -> None:
        new = [x for x in self._layers.parameters() if x.name not in self._shared]
        with _tracers_backend():
            named = {f"parameter {at}": x._read() for at, x in enumerate(new)}
            copy_from_first_rank("DataParallel", named)
        self._shared.update(x.name for x in new)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._layers(*inputs, **kwargs)

    @api
    def scale_loss(self, loss: Variable) -> Any:
        """The loss divided by the number of trainers."""
        return loss if self._count == 1 else loss / self._count

    @api
    def apply_collective_grads(self) -> None:
        """Replace each parameter's gradient by the sum over the trainers."""
        if self._count == 1:
            return
        trained = [x for x in self._layers.parameters() if x.trainable]
        own = [x._gradient._read() if x._has_new_gradient() else None for x in trained]
        with _tracers_backend():
            values = [x._read() for x in trained]
            sums, *_ = reduce_gradients("apply_collective_grads", own, values)
        for parameter, gradient in zip(trained, sums, strict=True):
            if gradient is not None:
                parameter._take_gradient(gradient)
        if any(x.name not in self._shared for x in trained):  # made by the first forward pass
            self._share_new_parameters()

    def state_dict(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
    ) -> dict[str, Any]:
        return self._layers.state_dict(destination, include_sublayers, structured_name_prefix)
