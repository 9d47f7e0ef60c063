"""ParallelExecutor: the older spelling of a data-parallel CompiledProgram with its Executor."""

from __future__ import annotations

import copy
from typing import Any

from lodflow.fluid._trainers import require_job
from lodflow.fluid.compiler import BuildStrategy, CompiledProgram, ExecutionStrategy
from lodflow.fluid.executor import Executor
from lodflow_core.errors import ArgumentTypeError, api, runs_user_code
from lodflow_fluid.graph.default_programs import default_main_program
from lodflow_fluid.graph.program import Program
from lodflow_fluid.places import CPUPlace, CUDAPlace
from lodflow_fluid.scope import Scope, global_scope

__all__ = ["BuildStrategy", "ExecutionStrategy", "ParallelExecutor"]


class ParallelExecutor:
    """Runs one program in one scope, as one replica for each of `cpu_places` or `cuda_places`."""

    @api
    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: Program | None = None,
        share_vars_from: ParallelExecutor | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        if num_trainers != 1 or trainer_id != 0:
            require_job("ParallelExecutor", num_trainers, trainer_id)
            build_strategy = copy.copy(build_strategy) or BuildStrategy()
            build_strategy.num_trainers, build_strategy.trainer_id = num_trainers, trainer_id
        if not isinstance(share_vars_from, ParallelExecutor | None):
            raise ArgumentTypeError(
                f"share_vars_from is a {type(share_vars_from).__name__}.",
                fix="give the ParallelExecutor that trains.",
            )
        self._scope: Scope = share_vars_from._scope if share_vars_from else scope or global_scope()
        self._executor = Executor(CUDAPlace(0) if use_cuda else CPUPlace())
        program = CompiledProgram(main_program or default_main_program())
        self._compiled = program.with_data_parallel(loss_name, build_strategy, exec_strategy)

    @property
    def device_count(self) -> int:
        """The number of replicas."""
        return self._compiled._replica_count(self._executor.place)

    @runs_user_code
    def run(
        self, fetch_list: Any, feed: Any = None, feed_dict: Any = None, return_numpy: bool = True
    ) -> list[Any]:
        """As `Executor.run`. Each fetch has the replicas' results one after another."""
        feed = feed_dict if feed is None else feed
        return self._executor.run(
            self._compiled, feed, fetch_list, scope=self._scope, return_numpy=return_numpy
        )

    def drop_local_exe_scopes(self) -> None:
        """Nothing: no temporary outlives a run."""
