"""What needs no launcher: arguments, checkpoints and the choice of kernels."""

import os
import types
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf
from lodflow import distributed, errors, nn
from lodflow_core import collectives
from lodflow_core.hookspecs import hookimpl
from lodflow_core.plugins import discovery as plugins
from lodflow_core.plugins.kernels import KernelSet
from lodflow_mpi import launchers
from lodflow_mpi import plugin as mpi_plugin
from lodflow_numpy import plugin as numpy_plugin

TWO_RANKS = Path(__file__).parents[1] / "fixtures/distributed-checkpoint-v1.safetensors"


def minimize(count):
    model = nn.Linear(1, 1)
    parallel = distributed.DataParallel(model, lf.optim.SGD(model.parameters(), 0.1))
    parallel.minimize(model([[1.0]]).sum(), count)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: minimize(-1), "count is -1"),
        (lambda: minimize(float("nan")), "count is nan"),
        (lambda: minimize(None), "must be one number"),
        (lambda: minimize(lf.tensor([1, 2])), r"shape \(2,\)"),
        (lambda: distributed.DataParallel(nn.Linear(1, 1), None), "not an optimizer"),
        (lambda: distributed.all_reduce(1, "mean"), "reduction"),
        (lambda: distributed.all_reduce(True), "no sum"),
        (lambda: distributed.all_reduce([[1], [2, 3]]), "has a LoD"),
        (lambda: distributed.all_gather(1), "scalar"),
        (lambda: distributed.broadcast(1, root=1), "no rank 1"),
        (lambda: distributed.shard([1, 2]), "not a dataset"),
        (lambda: distributed.Batches(3), "not a series"),
        (lambda: distributed.Batches([]).load_state_dict({}), "not the state"),
        (lambda: distributed.save_checkpoint("x", nn.Linear(1, 1), None, []), "Batches"),
        (lambda: lf.compile(distributed.barrier)(), "cannot be part of a program"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(lf.LodflowError, match=message):
        mistake()


def test_a_list_of_batches_resumes(tmp_path):
    model, batches = nn.Linear(1, 1), distributed.Batches([10, 11, 12])
    assert list(batches) == [10, 11, 12] and next(iter(batches)) == 10
    distributed.save_checkpoint(tmp_path / "job", model, None, batches, extra={"best": 0.5})
    resumed = distributed.Batches([10, 11, 12])
    assert distributed.load_checkpoint(tmp_path / "job", model, None, resumed) == {"best": 0.5}
    assert (resumed.epoch, list(resumed), resumed.epoch) == (1, [11, 12], 2)


def test_another_list_of_batches_does_not_resume():
    batches = distributed.Batches([10, 11, 12])
    next(iter(batches))
    for other in ([11, 10, 12], [10, 11]):
        with pytest.raises(errors.CheckpointError, match="other batches"):
            distributed.Batches(other).load_state_dict(batches.state_dict())


def test_a_checkpoint_of_two_ranks_loads_without_its_positions():
    model = nn.Linear(2, 1)
    with pytest.raises(errors.CheckpointError, match="2 ranks, but this job has 1"):
        distributed.load_checkpoint(TWO_RANKS, model, None, distributed.Batches([]))
    assert model.weight.tolist() != [[1], [2]]
    assert distributed.load_checkpoint(TWO_RANKS, model) == {"note": "two ranks"}
    assert model.weight.tolist() == [[1], [2]]
    assert lf.io.load_checkpoint(TWO_RANKS, model)["note"] == "two ranks"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (None, "no position"),
        ({"version": 2}, "version 2"),
        ([], "damaged"),
        ({"version": 1, "ranks": [{"state": {"random_state": "AA=="}, "batches": {}}]}, "damaged"),
        ({"version": 1, "ranks": [{"state": {}, "batches": {"source": {}}}]}, "another kind"),
    ],
)
def test_an_unfit_checkpoint_changes_nothing(saved, message, tmp_path):
    extra = {} if saved is None else {"lodflow.distributed": saved}
    lf.io.save_checkpoint(tmp_path / "job", nn.Linear(2, 1), extra=extra)
    model = nn.Linear(2, 1)
    before = model.weight.numpy()
    with pytest.raises(errors.CheckpointError, match=message):
        distributed.load_checkpoint(tmp_path / "job", model, None, distributed.Batches([]))
    np.testing.assert_array_equal(model.weight, before)


def test_another_plugin_can_replace_one_collective(monkeypatch):
    class Faster:
        def all_reduce(self, device, arrays, weight, reduction):
            return "faster"

        @hookimpl
        def lodflow_kernel_sets(self, backend_name):
            return [KernelSet("faster", lambda: collectives.kernels_of(self), 200)]

    monkeypatch.setenv("PMI_SIZE", "2")
    found = {"numpy": numpy_plugin, "mpi": mpi_plugin, "faster": Faster()}
    entries = [types.SimpleNamespace(name=name, load=lambda x=x: x) for name, x in found.items()]
    backend = plugins.Plugins(entries).open("numpy", ["plain", "mpi", "faster"])
    assert collectives.find(backend, "all_reduce")([], 1, "sum") == "faster"
    assert backend.table["broadcast"][0].run.__module__ == "lodflow_mpi.kernels"


@pytest.mark.parametrize(("chosen", "wanted"), [({}, "4"), ({"OMP_NUM_THREADS": "7"}, None)])
def test_ranks_share_their_machines_processors(chosen, wanted, monkeypatch):
    monkeypatch.setattr(os, "environ", {"MPI_LOCALNRANKS": "3", **chosen})
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    monkeypatch.setattr(launchers, "cpu_quota", lambda: 99.5)
    launchers.share_processors()
    assert os.environ.get("LODFLOW_NUM_THREADS") == wanted


def test_the_manual_names_everything():
    text = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    assert not [name for name in distributed.__all__ if name not in text]
