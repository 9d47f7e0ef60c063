"""The `lodflow` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from lodflow_core.errors import LodflowError

_BUILT_IN = ("backends", "run", "inspect", "convert", "predict", "finetune")
_COMMAND_GROUP = "lodflow.commands"


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lodflow", description="Train and run models on variable-length data without padding."
    )
    parser.add_argument("--version", action="version", version=metadata.version("lodflow"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    modules = {name: f"lodflow.commands.{name}" for name in _BUILT_IN}
    for entry in metadata.entry_points(group=_COMMAND_GROUP):
        modules.setdefault(entry.name, entry.module)
    for name, module_name in modules.items():
        try:
            module = importlib.import_module(module_name)
            summary, add_arguments, run = module.SUMMARY, module.add_arguments, module.run
        except Exception as error:  # a stranger's broken command must not stop the others
            print(f"lodflow: the command {name!r} cannot be loaded: {error}", file=sys.stderr)
            continue
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.set_defaults(run=run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    arguments = _make_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except LodflowError as error:
        if os.environ.get("LODFLOW_TRACEBACK") == "full":
            raise
        error.site = None  # the only "user's line" here is the launcher script
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
