"""`lodflow conformance`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from lodflow_core import plugins
from lodflow_core.errors import ArgumentError

SUMMARY = "check backends' values, gradients and errors against independent references"

_REPORTS = {"json": "JSON", "junit": "JUnit XML", "html": "one HTML page"}
_MAX_SECONDS = 86400


def _part(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2/8, the second of eight parts")
    return int(number), int(count)


def _seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and 0.1 <= float(text) <= _MAX_SECONDS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.1 to {_MAX_SECONDS}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="a backend to check; may be repeated (default: every installed one)",
    )
    parser.add_argument(
        "-k",
        dest="pattern",
        default="",
        metavar="PATTERN",
        help="only cases whose names match, as in pytest: 'gru and not float32'",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="print the cases' names and run none")
    instead.add_argument(
        "--show", metavar="NAME", help="print a scenario and the message that it gives"
    )
    parser.add_argument(
        "--sample", action="store_true", help="run a fixed subset that touches every op"
    )
    parser.add_argument(
        "--part",
        type=_part,
        default=(1, 1),
        metavar="N/COUNT",
        help="run only the Nth of COUNT equal shares, to spread the suite over processes",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="fail a case that takes longer (default: %(default)g)",
    )
    for kind, description in _REPORTS.items():
        parser.add_argument(
            f"--{kind}", type=Path, metavar="FILE", help=f"write a report as {description}"
        )


def run(arguments: argparse.Namespace) -> int:
    from lodflow_conformance import runner  # every command imports this module

    files = {kind: path for kind in _REPORTS if (path := getattr(arguments, kind)) is not None}
    choice = runner.Choice(arguments.backend, arguments.pattern, arguments.sample, arguments.part)
    if files and (arguments.list or arguments.show is not None):
        raise ArgumentError(
            f"--{next(iter(files))} reports a run, and --list and --show make none.",
            fix="leave one of them out.",
        )
    if arguments.list:
        return runner.list_checks(choice, arguments.timeout)
    if arguments.show is None:
        return runner.run_checks(choice, arguments.timeout, files)
    if choice.pattern or choice.sample or choice.part != (1, 1):
        raise ArgumentError(f"--show does not go with {choice}.", fix="leave one of them out.")
    selected = os.environ.get("LODFLOW_BACKEND", "").strip() or plugins.DEFAULT_BACKEND
    return runner.show_scenario(arguments.show, choice.backends or [selected], arguments.timeout)
