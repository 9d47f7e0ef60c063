"""Fleet, the transpiler's nccl2 mode and `paddle.distributed.launch`."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lodflow import errors, fluid
from lodflow.fluid.incubate.fleet.base import role_maker
from lodflow.fluid.incubate.fleet.collective import Collective
from lodflow.fluid.incubate.fleet.parameter_server.distribute_transpiler import fleet as servers

SCRIPT = Path(__file__).parent / "jobs/fluid_fleet.py"
LAUNCH = ("-m", "paddle.distributed.launch")


def run(folder, *command, **variables):
    return subprocess.run(
        [sys.executable, "-m", "lodflow", "run", *command],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", "LODFLOW_BACKEND": "numpy", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def saved(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        return list(arrays.values())


@pytest.mark.full
def test_two_launched_trainers_equal_one_on_the_joined_batch(tmp_path):
    if not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py and mpiexec")
    alone = run(tmp_path, SCRIPT)
    assert alone.returncode == 0, alone.stderr
    options = ["--selected_gpus=5,4", "--log_dir", "logs", "--started_port", "7000"]
    done = run(tmp_path, *LAUNCH, *options, SCRIPT, "--log_dir", CUDA_VISIBLE_DEVICES="4,5")
    logs = [path.read_text() for path in sorted(tmp_path.glob("logs/*"))]
    assert logs == ["1 127.0.0.1:7000 --log_dir\n", "0 127.0.0.1:7001 --log_dir\n"], done.stderr
    assert done.returncode == 0
    np.testing.assert_equal(saved(tmp_path, "2.0"), saved(tmp_path, "2.1"))
    for got, expected in zip(saved(tmp_path, "2.0"), saved(tmp_path, "1.0"), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_under_mpiexec_a_script_reads_paddles_variables(launch, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os; e = os.environ; open(e['PADDLE_TRAINER_ID'], 'w').write(' '.join("
        "[e['PADDLE_TRAINERS_NUM'], e['PADDLE_CURRENT_ENDPOINT'], e['FLAGS_selected_gpus']]))"
    )
    (tmp_path / "cli.py").write_text("from lodflow import cli; raise SystemExit(cli.main())")
    launch(2, tmp_path, tmp_path / "cli.py", "run", "script.py")
    assert (tmp_path / "1").read_text() == "2 127.0.0.1:6171 1"


def test_a_launched_script_keeps_its_error(tmp_path):
    (tmp_path / "script.py").write_text("1 / 0")
    done = run(tmp_path, *LAUNCH, "--selected_gpus=0", "script.py")
    assert (done.returncode, done.stderr.count("File ")) == (1, 1)
    assert "ZeroDivisionError" in done.stderr


def test_trainers_that_are_no_mpi_job_are_refused():
    role = role_maker.UserDefinedCollectiveRoleMaker(1, ["a:1", "a:2"])
    with pytest.raises(errors.LodflowError, match=r"2 trainers, but the MPI job has 1 rank"):
        Collective().init(role)
    with pytest.raises(errors.LodflowError, match="mpiexec -n 3"):
        fluid.ParallelExecutor(False, main_program=fluid.Program(), num_trainers=3)
    with pytest.raises(errors.ArgumentError, match=r"fleet\.init"):
        Collective().worker_num()


def test_parameter_servers_are_refused_when_used():
    with pytest.raises(errors.UnsupportedError, match="parameter servers"):
        servers.init(None)
    with pytest.raises(errors.UnsupportedError, match="parameter servers"):
        fluid.DistributeTranspiler().transpile(0, fluid.Program())
