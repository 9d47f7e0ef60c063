"""CompiledProgram and its strategies. Every program is compiled here, so they add only replicas."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid._trainers import require_job
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    FeedError,
    UnknownAttributeError,
    UnsupportedError,
    api,
)
from lodflow_core.host import index_maps
from lodflow_core.tensor import Tensor
from lodflow_fluid import feed_conversion
from lodflow_fluid.graph.default_programs import require_program
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.places import CUDAPlace, Place, cpu_places, cuda_places, require_place

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy"]


class _Strategy:
    @api
    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self, name):
            raise UnknownAttributeError(
                f"{type(self).__name__} has no setting {name!r}.", fix="check its spelling."
            )
        super().__setattr__(name, value)


class ExecutionStrategy(_Strategy):
    """Hints for Fluid's scheduler. They are accepted, and have no effect."""

    num_threads, num_iteration_per_drop_scope, num_iteration_per_run = 0, 1, 1
    use_cuda = True
    allow_op_delay = use_experimental_executor = use_thread_barrier = _dry_run = False


class BuildStrategy(_Strategy):
    """How replicas' gradients combine. The other settings are hints, without effect."""

    class ReduceStrategy(enum.IntEnum):
        AllReduce, Reduce = range(2)

    class GradientScaleStrategy(enum.IntEnum):
        CoeffNumDevice, One, Customized = range(3)

    gradient_scale_strategy = GradientScaleStrategy.CoeffNumDevice
    reduce_strategy = ReduceStrategy.AllReduce
    num_trainers, trainer_id, nccl_comm_num, hierarchical_allreduce_inter_nranks = 1, 0, 1, 0
    trainers_endpoints: Sequence[str] = ()
    mkldnn_enabled_op_types: Sequence[str] = ()
    debug_graphviz_path = ""
    memory_optimize = fuse_all_optimizer_ops = fuse_all_reduce_ops = fuse_broadcast_ops = None
    enable_inplace = enable_backward_optimizer_op_deps = remove_unnecessary_lock = True
    async_mode = cache_runtime_context = enable_auto_fusion = enable_sequential_execution = False
    fuse_bn_act_ops = fuse_elewise_add_act_ops = fuse_relu_depthwise_conv = False
    is_distribution = sync_batch_norm = use_hierarchical_allreduce = False


def _shares(variable: Variable, value: Any, count: int) -> list[Tensor]:
    """A batch cut as Fluid cuts it: equal shares, of which the last may be short or absent."""
    x = feed_conversion.as_feed(variable, value)
    total, rows = len(x), np.asarray(x)
    size = -(-total // count)
    shares = []
    for start in range(0, total, size or 1):
        if x.lod is None:
            shares.append(Tensor.wrap(rows[start : start + size]))
        else:
            chosen = np.arange(start, min(start + size, total))
            picked, lod = index_maps.picked_sequences(x.lod, chosen)
            shares.append(Tensor.wrap(rows[picked], lod))
    return shares or [x]


class CompiledProgram:
    """A program that may be run as several replicas, each on its share of the batch."""

    @api
    def __init__(self, program_or_graph: Program, build_strategy: Any = None) -> None:
        self._program = require_program("CompiledProgram", program_or_graph)
        self._build_strategy = build_strategy
        self._exec_strategy: ExecutionStrategy | None = None
        self._is_data_parallel = False
        self._places: list[Place] | None = None
        self._share_vars_from: CompiledProgram | None = None
        self._loss_name: str | None = None
        self._scope: Any = None  # that of the last run
        self._join_trainers()

    @api
    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: CompiledProgram | None = None,
        places: Any = None,
    ) -> CompiledProgram:
        """Run one replica for each place: gradients are averaged, and fetches are joined.

        The replicas take turns on the executor's backend, with the results of Fluid's.
        """
        if self._is_data_parallel:
            raise ArgumentError(
                "with_data_parallel was called already.", fix="make another CompiledProgram."
            )
        if loss_name is not None:
            self._loss_name = self._program.global_block().var(name_of("loss_name", loss_name)).name
        if not isinstance(share_vars_from, CompiledProgram | None):
            raise ArgumentTypeError(
                f"share_vars_from is a {type(share_vars_from).__name__}.",
                fix="give the CompiledProgram that trains.",
            )
        self._is_data_parallel, self._share_vars_from = True, share_vars_from
        self._build_strategy = build_strategy or self._build_strategy
        self._exec_strategy = exec_strategy
        if places is not None:
            self._places = [require_place("with_data_parallel", x) for x in as_list(places)]
        self._join_trainers()
        return self

    def _join_trainers(self) -> None:
        strategy = self._build_strategy or BuildStrategy
        if strategy.num_trainers > 1:
            from lodflow.fluid._collective_ops import share_gradients

            require_job("BuildStrategy", strategy.num_trainers, strategy.trainer_id)
            share_gradients(self._program, self._averages(1))

    def _replica_count(self, place: Place) -> int:
        if not self._is_data_parallel:
            return 1
        if not self._places:
            self._places = [*(cuda_places() if isinstance(place, CUDAPlace) else cpu_places())]
        return len(self._places)

    def _averages(self, replicas: int) -> bool:
        strategy = self._build_strategy or BuildStrategy
        scales = BuildStrategy.GradientScaleStrategy
        is_several = replicas * strategy.num_trainers > 1
        refused = {
            "GradientScaleStrategy.Customized": strategy.gradient_scale_strategy
            == scales.Customized,
            "sync_batch_norm over several places": strategy.sync_batch_norm and is_several,
        }
        for setting, is_set in refused.items():
            if is_set:
                raise UnsupportedError(
                    f"lodflow does not provide BuildStrategy's {setting}.",
                    fix="leave it at its default, and scale the loss or use one place instead.",
                )
        return strategy.gradient_scale_strategy == scales.CoeffNumDevice

    def _split(self, feed: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
        """One feed for each replica that gets a share. State is given to all of them whole."""
        variables = self._program.global_block().vars
        whole = {k: v for k, v in feed.items() if k not in variables or variables[k].persistable}
        shares = {k: _shares(variables[k], v, count) for k, v in feed.items() if k not in whole}
        counts = {len(listed) for listed in shares.values()}
        if len(counts) > 1:
            few, many = (pick(shares, key=lambda k: len(shares[k])) for pick in (min, max))
            raise FeedError(
                f"The feed of {few!r} fills {len(shares[few])} of the {count} places, but that of "
                f"{many!r} fills {len(shares[many])}.",
                fix="give every input the same batch size, or feed a list with a dict a place.",
            )
        return [
            {**whole, **{name: listed[at] for name, listed in shares.items()}}
            for at in range(max(counts, default=count))
        ]
