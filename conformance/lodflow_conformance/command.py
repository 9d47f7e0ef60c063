"""`lodflow conformance`."""

from __future__ import annotations

import argparse
import os

from lodflow_core import plugins

SUMMARY = "check a backend's values, gradients and errors against independent references"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        metavar="NAME",
        help="a backend to check; may be repeated (default: the selected one)",
    )
    parser.add_argument(
        "-k",
        dest="pattern",
        default="",
        metavar="PATTERN",
        help="only cases whose names match, as in pytest: 'gru and not float32'",
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and run none")
    parser.add_argument(
        "--sample", action="store_true", help="run a fixed subset that touches every op"
    )


def run(arguments: argparse.Namespace) -> int:
    from lodflow_conformance import runner  # loads pytest, which no other command needs

    selected = os.environ.get("LODFLOW_BACKEND", "").strip() or plugins.DEFAULT_BACKEND
    return runner.run(
        arguments.backend or [selected],
        arguments.pattern,
        sample=arguments.sample,
        list_only=arguments.list,
    )
