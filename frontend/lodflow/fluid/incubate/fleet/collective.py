"""Fleet's collective mode: each trainer is an MPI rank, and all apply the mean gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow import distributed
from lodflow.fluid import io
from lodflow.fluid._trainers import require_job
from lodflow.fluid._unsupported import NO_SERVERS, unsupported
from lodflow.fluid.compiler import BuildStrategy, CompiledProgram, ExecutionStrategy
from lodflow.fluid.contrib import mixed_precision
from lodflow.fluid.incubate.fleet.base.role_maker import RoleMakerBase
from lodflow.fluid.optimizer import RecomputeOptimizer
from lodflow_core.base import one_of
from lodflow_core.errors import ArgumentError, ArgumentTypeError, UnsupportedError, api
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.program import Program

__all__ = ["Collective", "CollectiveOptimizer", "DistributedStrategy", "TrainStatus", "fleet"]

_HOME = "incubate.fleet.collective"
_NO_CHECK_POINTS = "it is made for HDFS", "use fleet.save_persistables and io.load_persistables."
TrainStatus = unsupported(f"{_HOME}.TrainStatus", *_NO_CHECK_POINTS)


class DistributedStrategy(BuildStrategy):
    """How the trainers work together."""

    mode = "nccl2"
    collective_mode: str | None = None
    use_local_sgd = use_dist_fc = forward_recompute = use_amp = False
    dist_fc_config = None
    amp_loss_scaling = 2**15
    recompute_checkpoints: Sequence[Any] = ()
    exec_strategy: ExecutionStrategy | None = None

    def __init__(self) -> None:
        self.recompute_checkpoints, self.exec_strategy = [], ExecutionStrategy()


class CollectiveOptimizer:
    """An optimizer whose program shares its gradients among the trainers."""

    @api
    def __init__(self, optimizer: Any, strategy: DistributedStrategy | None = None) -> None:
        strategy = strategy or DistributedStrategy()
        if not isinstance(strategy, DistributedStrategy):
            raise ArgumentTypeError(
                f"distributed_optimizer: the strategy is a {type(strategy).__name__}.",
                fix="give a DistributedStrategy of fleet.collective.",
            )
        self._optimizer, self._strategy = optimizer, strategy

    def _distribute(self, loss: Any, startup_program: Program | None) -> None:
        strategy, program = self._strategy, loss.block.program
        one_of("DistributedStrategy", "mode", strategy.mode, ("nccl2", "collective"))
        if strategy.use_local_sgd or strategy.collective_mode == "local_sgd":
            raise UnsupportedError(
                "lodflow does not provide local SGD.",
                fix="leave use_local_sgd and collective_mode at their defaults.",
            )
        if strategy.use_dist_fc:
            raise UnsupportedError(
                "lodflow does not split a layer among trainers.", fix="leave use_dist_fc off."
            )
        strategy.num_trainers, strategy.trainer_id = fleet.worker_num(), fleet.worker_index()
        strategy.trainers_endpoints = fleet.worker_endpoints()
        fleet.startup_program = startup_program or building.startup
        fleet._origin_program, fleet._transpiled_program = program.clone(), program
        compiled = CompiledProgram(program)
        compiled.with_data_parallel(loss.name, strategy, strategy.exec_strategy)
        fleet.main_program = program if strategy.mode == "collective" else compiled

    @api
    def backward(
        self,
        loss: Any,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Any:
        """The pairs of parameter and mean gradient."""
        arguments = startup_program, parameter_list, no_grad_set, callbacks
        pairs = self._optimizer.backward(loss, *arguments)
        self._distribute(loss, startup_program)
        fleet._origin_program = loss.block.program  # the optimizer's state is still to come
        return pairs

    @api
    def apply_gradients(self, params_grads: Any) -> Any:
        return self._optimizer.apply_gradients(params_grads)

    @api
    def minimize(
        self,
        loss: Any,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> Any:
        """As the optimizer's own. Then run `fleet.main_program`."""
        strategy = self._strategy
        if strategy.forward_recompute:
            self._optimizer = RecomputeOptimizer(self._optimizer)
            self._optimizer._set_checkpoints(strategy.recompute_checkpoints)
        if strategy.use_amp:
            scale = strategy.amp_loss_scaling
            self._optimizer = mixed_precision.decorate(self._optimizer, init_loss_scaling=scale)
        options = {"parameter_list": parameter_list, "no_grad_set": no_grad_set}
        given = {name: value for name, value in options.items() if value is not None}
        result = self._optimizer.minimize(loss, startup_program=startup_program, **given)
        self._distribute(loss, startup_program)
        return result


class Collective:
    """The class of `fleet`."""

    def __init__(self) -> None:
        self._role_maker: RoleMakerBase | None = None
        self.main_program: Program | CompiledProgram | None = None
        self.startup_program: Program | None = None
        self._origin_program: Program | None = None
        self._transpiled_program: Program | None = None

    @api
    def init(self, role_maker: RoleMakerBase | None = None) -> None:
        """Take this process's role, which must be its place in the MPI job."""
        role = role_maker or RoleMakerBase()
        if not isinstance(role, RoleMakerBase):
            raise ArgumentTypeError(
                f"fleet.init: {role!r:.60} is not a role maker.",
                fix="give role_maker.PaddleCloudRoleMaker(is_collective=True).",
            )
        role.generate_role()
        require_job("fleet.init", role.worker_num(), role.worker_index())
        self._role_maker = role

    def _role(self) -> RoleMakerBase:
        if self._role_maker is None:
            raise ArgumentError(
                "fleet has no role yet.",
                fix="first call fleet.init(role_maker.PaddleCloudRoleMaker(is_collective=True)).",
            )
        return self._role_maker

    @api
    def is_worker(self) -> bool:
        return self._role().is_worker()

    @api
    def is_server(self) -> bool:
        return self._role().is_server()

    @api
    def is_first_worker(self) -> bool:
        return self._role().is_first_worker()

    @api
    def worker_index(self) -> int:
        return self._role().worker_index()

    @api
    def worker_num(self) -> int:
        return self._role().worker_num()

    @api
    def worker_endpoints(self, to_string: bool = False) -> Any:
        endpoints = self._role().get_trainer_endpoints()
        return ",".join(endpoints) if to_string else endpoints

    @api
    def split_files(self, files: Sequence[str]) -> list[str]:
        """This trainer's run of `files`. The first trainers get one more than the others."""
        own = np.array_split(np.arange(len(files)), self.worker_num())[self.worker_index()]
        return [files[at] for at in own]

    @api
    def barrier_worker(self) -> None:
        distributed.barrier()

    @api
    def all_reduce_worker(self, input: np.ndarray, output: np.ndarray) -> None:
        """Write the sum of the trainers' `input` to `output`, of the same shape."""
        output[...] = distributed.all_reduce(input).numpy()

    def init_worker(self) -> None:
        """Nothing, as in Fluid's collective mode."""

    def stop_worker(self) -> None:
        """Nothing, as in Fluid's collective mode."""

    @api
    def distributed_optimizer(
        self, optimizer: Any, strategy: DistributedStrategy | None = None
    ) -> CollectiveOptimizer:
        self._role()
        return CollectiveOptimizer(optimizer, strategy)

    @api
    def save_persistables(
        self, executor: Any, dirname: Any, main_program: Any = None, filename: str | None = None
    ) -> None:
        io.save_persistables(executor, dirname, main_program or self._origin_program, filename)

    @api
    def save_inference_model(
        self,
        executor: Any,
        dirname: Any,
        feeded_var_names: Any = None,
        target_vars: Any = None,
        main_program: Any = None,
        export_for_deployment: bool = True,
    ) -> None:
        arguments = feeded_var_names, target_vars, executor, main_program or self._origin_program
        io.save_inference_model(dirname, *arguments, export_for_deployment=export_for_deployment)

    init_server = unsupported(f"{_HOME}.fleet.init_server", *NO_SERVERS)
    run_server = unsupported(f"{_HOME}.fleet.run_server", *NO_SERVERS)
    save_check_point = unsupported(f"{_HOME}.fleet.save_check_point", *_NO_CHECK_POINTS)
    load_check_point = unsupported(f"{_HOME}.fleet.load_check_point", *_NO_CHECK_POINTS)


fleet = Collective()
