"""Fluid's rewriters of programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._trainers import require_job
from lodflow.fluid._unsupported import NO_SERVERS, unsupported
from lodflow_core.errors import UnsupportedError, api
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.default_programs import require_program
from lodflow_fluid.graph.program import Program

__all__ = [
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "memory_optimize",
    "release_memory",
]


class DistributeTranspilerConfig:
    """Set `mode` to "nccl2" or "collective". The other settings tune what MPI does here."""

    mode = "pserver"
    collective_mode: str | None = None
    nccl_comm_num, hierarchical_allreduce_inter_nranks = 1, 0
    use_hierarchical_allreduce = print_log = False
    wait_port = sync_mode = True


class DistributeTranspiler:
    """Makes a program one of several trainers', which are the ranks of an MPI job."""

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = config or DistributeTranspilerConfig()

    @api
    def transpile(
        self,
        trainer_id: int,
        program: Program | None = None,
        pservers: str = "127.0.0.1:6174",
        trainers: int | str | Sequence[str] = 1,
        sync_mode: bool = True,
        startup_program: Program | None = None,
        current_endpoint: str = "127.0.0.1:6174",
    ) -> None:
        """Have `program` share its gradients among `trainers`, a list of endpoints."""
        if self.config.mode not in ("nccl2", "collective"):
            unsupported(f"DistributeTranspiler's mode {self.config.mode!r}", *NO_SERVERS)()
        if self.config.collective_mode == "local_sgd":
            raise UnsupportedError(
                "lodflow does not provide local SGD.", fix='use the mode "grad_allreduce".'
            )
        listed = trainers.split(",") if isinstance(trainers, str) else trainers
        count = listed if isinstance(listed, int) else len(listed)
        require_job("transpile", count, trainer_id)
        if count > 1:
            from lodflow.fluid._collective_ops import share_gradients

            share_gradients(require_program("transpile", program or building.main))


def memory_optimize(
    input_program: Any,
    skip_opt_set: Any = None,
    print_log: bool = False,
    level: int = 0,
    skip_grads: bool = True,
) -> None:
    """Nothing, as in Fluid 1.8: a plan frees each value after its last use."""


def release_memory(input_program: Any, skip_opt_set: Any = None) -> None:
    """Nothing, as in Fluid 1.8: a plan frees each value after its last use."""
