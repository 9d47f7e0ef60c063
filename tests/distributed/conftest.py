import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"
LIMIT_SECONDS = 300  # a hang fails its test; a cold cache of kernels needs a minute or two


def _run(command, folder, variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "LODFLOW_BACKEND": "numpy", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # mpiexec passes it on to the ranks
            try:
                pytest.fail(f"The job hangs: {process.communicate(timeout=30)}")
            finally:
                process.kill()  # leaving the block would wait for it
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


@pytest.fixture(scope="session")
def launch():
    """Runs a script of jobs/ in a folder: under mpiexec, or for one rank with plain Python."""
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=places)

    def run(ranks, folder, script, *arguments, fails=False, **variables):
        if ranks > 1 and not (mpiexec and importlib.util.find_spec("mpi4py")):
            pytest.skip("needs mpi4py and mpiexec")
        launcher = [mpiexec, "-n", str(ranks)] if ranks > 1 else []
        variables["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"  # for Open MPI
        result = _run([*launcher, sys.executable, JOBS / script, *arguments], folder, variables)
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result

    return run
