"""A job that goes wrong ends, with one message that names the rank."""

import os
import re

import pytest

full = pytest.mark.full


def reports(result):
    return re.findall(r"^lodflow: (.*?)(?: \(process.*\))? (stops|was killed)", result.stderr, re.M)


def test_an_exception_ends_ranks_that_are_busy(launch, tmp_path):
    result = launch(2, tmp_path, "fail.py", "raises", fails=True)
    assert reports(result) == [("rank 1 of 2", "stops")]
    assert result.stderr.count("KeyError: ") == result.stderr.count("Traceback") == 1


@full
def test_a_mistake_on_every_rank_is_shown_once(launch, tmp_path):
    result = launch(3, tmp_path, "fail.py", "everywhere", fails=True)
    assert len(reports(result)) == result.stderr.count("KeyError: ") == 1


def test_a_rank_that_leaves_early_is_named(launch, tmp_path):
    result = launch(3, tmp_path, "fail.py", "leaves", fails=True)
    assert result.stderr.count("DistributedError: Rank 1 has ended") == len(reports(result)) == 1
    assert "distributed.barrier()" in result.stderr and "ranks.py" not in result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="its ranks fork workers")
def test_a_killed_rank_is_named_and_no_other(launch, tmp_path):
    result = launch(3, tmp_path, "fail.py", "killed", fails=True)
    assert set(re.findall(r"rank (\d)", result.stderr)) == {"1"}


@full
def test_a_rank_that_never_joins_is_not_awaited_for_ever(launch, tmp_path):
    result = launch(2, tmp_path, "fail.py", "absent", fails=True, LODFLOW_MPI_JOIN_SECONDS="2")
    assert "no such module here" in result.stderr


@full
def test_the_launcher_of_another_mpi_is_noticed(launch, tmp_path):
    launch(2, tmp_path, "fail.py", "nothing")
    result = launch(1, tmp_path, "fail.py", "nothing", fails=True, SLURM_STEP_NUM_TASKS="2")
    assert "started 2 ranks, but MPI sees only this one" in result.stderr


def test_mpi_is_needed_only_by_several_ranks(launch, tmp_path):
    (tmp_path / "alone.py").write_text(
        "import sys; sys.modules['mpi4py'] = None\n"
        "import lodflow; assert 'lodflow.distributed' not in sys.modules\n"
        "from lodflow import distributed; print(distributed.all_reduce(7).item())"
    )
    plain = {"LODFLOW_DISABLE_KERNELS": "numba"}
    assert launch(1, tmp_path, tmp_path / "alone.py", **plain).stdout == "7\n"
    result = launch(1, tmp_path, tmp_path / "alone.py", fails=True, PMI_SIZE="2", **plain)
    assert 'pip install ".[mpi]"' in result.stderr


@pytest.mark.full
def test_ranks_share_a_fresh_seed_and_say_for_whom_they_wait(launch, tmp_path):
    first = launch(2, tmp_path, "unseeded.py", "named")
    second = launch(3, tmp_path, "unseeded.py", "unnamed", LODFLOW_MPI_WAIT_SECONDS="1")
    assert int(first.stdout) != int(second.stdout) and "waiting" not in first.stderr
    waits = re.findall(r"lodflow: (.*), after .*\n.*# the long wait", second.stderr)
    assert waits == ["rank 0 is waiting for rank 1"]


def test_a_process_of_torchrun_does_not_train_alone(launch, tmp_path):
    result = launch(1, tmp_path, "fail.py", "nothing", fails=True, WORLD_SIZE="4", RANK="1")
    assert "rank 1 of 4" in result.stderr and "mpiexec -n 4" in result.stderr
