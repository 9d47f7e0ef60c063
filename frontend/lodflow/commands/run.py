"""`lodflow run`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import runpy
import sys
from types import TracebackType

from lodflow_core import plugins
from lodflow_core.errors import ArgumentError, LodflowError, MissingFileError, hide_frames

SUMMARY = "run a Python script or module in which `import paddle.fluid` gives lodflow"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "lodflow run [--backend NAME] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--backend", metavar="NAME", help="run every place on this backend")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what to run, and its arguments")


def _scripts_part(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without the frames that launched the script."""
    launchers = (__name__, "runpy", "paddle.distributed.launch")
    while traceback:
        if getattr(traceback.tb_frame.f_globals.get("__spec__"), "name", None) not in launchers:
            break
        traceback = traceback.tb_next
    return traceback


def _require_target(target: str, is_module: bool) -> None:
    if not is_module and not os.path.exists(target):
        raise MissingFileError(
            f"There is no script {target!r}.", fix="check the path; for a module, add -m."
        )
    package = target.partition(".")[0]
    if is_module and not (package.isidentifier() and importlib.util.find_spec(package)):
        raise MissingFileError(
            f"There is no module {target!r}.", fix="check the name; for a script, leave out -m."
        )


def _pass_on_to_children() -> None:
    """Have the Pythons that the script starts find `paddle` and the old environment too."""
    folders = [os.path.join(os.path.dirname(__file__), "on_start"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["LODFLOW_RUN_PREFIX"] = sys.prefix
    sys.path.insert(1, os.path.join(os.path.dirname(__file__), "on_path"))


def run(arguments: argparse.Namespace) -> int:
    from lodflow import _old_environment, fluid
    from lodflow.fluid._trainers import announce_job

    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise ArgumentError("There is nothing to run.", fix="call lodflow run SCRIPT.")
    if arguments.backend is not None:
        plugins.set_backend(arguments.backend)
        os.environ["LODFLOW_BACKEND"] = arguments.backend  # for the processes that it starts
    target = command[0]
    sys.argv[:] = command
    sys.path[:1] = [
        os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    ]
    fluid.install()
    _require_target(target, arguments.is_module)
    _old_environment.restore()
    _pass_on_to_children()
    with contextlib.suppress(LodflowError):  # a script that needs the other ranks is told then
        announce_job()
    try:
        if arguments.is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except Exception as error:
        error.__traceback__ = _scripts_part(error.__traceback__)
        if isinstance(error, LodflowError):
            hide_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0
