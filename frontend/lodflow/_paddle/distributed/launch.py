"""`lodflow run -m paddle.distributed.launch SCRIPT`: one MPI rank for each selected GPU.

It starts `mpiexec` on its own command line, and in each rank runs the script.
"""

from __future__ import annotations

import argparse
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from lodflow import distributed
from lodflow.fluid._trainers import FIRST_PORT, set_variables
from lodflow_core.errors import ArgumentError, DistributedError, MissingFileError, plural
from lodflow_fluid.places import get_cuda_device_count

__all__ = ["launch"]

_NAME = "paddle.distributed.launch"
_IS_RANK = "LODFLOW_LAUNCHED"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"lodflow run -m {_NAME}")
    add = parser.add_argument
    add("--selected_gpus", "--gpus", help="such as 0,1; by default, all that are visible")
    add("--log_dir", help="write each trainer's output to workerlog.N here")
    add("--cluster_node_ips", default="127.0.0.1", help="several need your own mpiexec")
    add("--started_port", type=int, default=FIRST_PORT, help="for the names of the endpoints")
    for name in ("--node_ip", "--print_config", "--log_level"):
        add(name, help="without effect")
    add("--use_paddlecloud", action="store_true", help="without effect")
    add("training_script")
    add("training_script_args", nargs=argparse.REMAINDER)
    return parser


def _devices(selected: str | None) -> list[str]:
    """The trainers' GPUs, numbered among the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if selected is None:
        return [str(at) for at in range(len(visible) or get_cuda_device_count() or 1)]
    chosen = selected.replace(",", " ").split()
    if not chosen or not all(each in visible if visible else each.isdecimal() for each in chosen):
        raise ArgumentError(
            f"--selected_gpus is {selected!r}.",
            fix=f"choose among CUDA_VISIBLE_DEVICES, {','.join(visible)}."
            if visible
            else "give the GPUs' numbers, such as 0,1.",
        )
    return [str(visible.index(each)) for each in chosen] if visible else chosen


def _start_ranks(count: int, machines: list[str]) -> int:
    if len(machines) > 1:
        raise DistributedError(
            f"{_NAME} starts trainers on one machine, but --cluster_node_ips has {len(machines)}.",
            fix=f"run this command under an mpiexec that starts {count} on each machine.",
        )
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if mpiexec is None:
        raise DistributedError(
            f"{_NAME} needs mpiexec to start {count} trainers, and there is none on PATH.",
            fix="load your cluster's MPI library, or on one machine, pip install mpi4py mpich.",
        )
    rank = [sys.executable, "-u", "-m", "lodflow", "run", "-m", _NAME, *sys.argv[1:]]
    command = [mpiexec, "-n", str(count), *rank]
    with subprocess.Popen(command, env={**os.environ, _IS_RANK: "1"}) as job:
        try:
            return job.wait()
        finally:
            job.terminate()  # mpiexec passes it on to the ranks


def _write_output_to(log_dir: str) -> None:
    os.makedirs(log_dir, exist_ok=True)
    with open(Path(log_dir, f"workerlog.{distributed.rank()}"), "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def launch() -> None:
    """Start the trainers that the command line asks for, and exit with their status."""
    arguments = _parser().parse_args()
    script, machines = arguments.training_script, arguments.cluster_node_ips.split(",")
    if not os.path.exists(script):
        raise MissingFileError(f"There is no script {script!r}.", fix="check the path.")
    devices, size = _devices(arguments.selected_gpus), distributed.size()
    count = len(devices) * len(machines)
    if size == 1 and count > 1 and _IS_RANK not in os.environ:
        status = _start_ranks(len(devices), machines)
        if status and arguments.log_dir:
            print(f"A trainer failed: see {arguments.log_dir}/workerlog.*", file=sys.stderr)
        sys.exit(status)
    if size != count:
        raise DistributedError(
            f"{_NAME} is to run {plural(count, 'trainer')}, but the MPI job has "
            f"{plural(size, 'rank')}.",
            fix="give --selected_gpus one GPU for each rank of a machine.",
        )
    ports = range(arguments.started_port, arguments.started_port + len(devices))
    names = [f"{machine}:{port}" for machine in machines for port in ports]
    set_variables(names, devices[distributed.local_rank() % len(devices)])
    if arguments.log_dir:
        _write_output_to(arguments.log_dir)
    sys.argv[:] = [script, *arguments.training_script_args]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    launch()
