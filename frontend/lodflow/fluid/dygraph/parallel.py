"""Dygraph's data parallelism, for a single process."""

from __future__ import annotations

import os
from typing import Any

from lodflow.fluid.dygraph.layers import Layer
from lodflow.fluid.places import _numbers_in
from lodflow_core.errors import UnsupportedError, api

__all__ = ["DataParallel", "ParallelEnv", "prepare_context"]


class ParallelEnv:
    """This process's place among the trainers, from the variables that Paddle's launcher sets."""

    @api
    def __init__(self) -> None:
        self.nranks = (_numbers_in("PADDLE_TRAINERS_NUM") or [1])[0]
        self.local_rank = (_numbers_in("PADDLE_TRAINER_ID") or [0])[0]
        self.dev_id = (_numbers_in("FLAGS_selected_gpus") or [0])[0]
        self.trainer_endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")


Env = ParallelEnv


class ParallelStrategy:
    """The trainers that `DataParallel` works with."""

    def __init__(self) -> None:
        self.nranks, self.local_rank = 1, 0
        self.trainer_endpoints: list[str] = []
        self.current_endpoint = ""


def _require_one_trainer(what: str, strategy: Any) -> None:
    count = (ParallelEnv() if strategy is None else strategy).nranks
    if count > 1:
        raise UnsupportedError(
            f"{what}: there are {count} trainers, but lodflow's dygraph trains in one process.",
            fix="start the script once, without paddle.distributed.launch or PADDLE_TRAINERS_NUM.",
        )


@api
def prepare_context(strategy: ParallelStrategy | None = None) -> None:
    """Check that there is one trainer, for which Fluid too returns None."""
    _require_one_trainer("prepare_context", strategy)


class DataParallel(Layer):
    """Wraps a layer for several trainers. With one, it changes nothing, not even the state dict."""

    @api
    def __init__(self, layers: Layer, strategy: ParallelStrategy | None) -> None:
        _require_one_trainer("DataParallel", strategy)
        super().__init__(
            f"{layers.full_name()}_data_parallel" if isinstance(layers, Layer) else None
        )
        self.add_sublayer("_layers", layers)
        self._strategy = strategy

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._layers(*inputs, **kwargs)

    def scale_loss(self, loss: Any) -> Any:
        """The loss divided by the number of trainers."""
        return loss

    def apply_collective_grads(self) -> None:
        """Sum the gradients over the trainers. A single trainer's are that sum already."""

    def state_dict(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
    ) -> dict[str, Any]:
        return self._layers.state_dict(destination, include_sublayers, structured_name_prefix)
