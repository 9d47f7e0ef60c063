"""`lodflow conformance`."""

from __future__ import annotations

import argparse
import os

from lodflow_core import plugins

SUMMARY = "check a backend's values, gradients and errors against independent references"


def _part(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2/8, the second of eight parts")
    return int(number), int(count)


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
    parser.add_argument(
        "--part",
        type=_part,
        default=(1, 1),
        metavar="N/COUNT",
        help="run only the Nth of COUNT equal shares, to spread the suite over processes",
    )


def run(arguments: argparse.Namespace) -> int:
    from lodflow_conformance import runner  # loads pytest, which no other command needs

    selected = os.environ.get("LODFLOW_BACKEND", "").strip() or plugins.DEFAULT_BACKEND
    installed = plugins.installed()
    return runner.run(
        arguments.backend or [selected],
        arguments.pattern,
        sample=arguments.sample,
        list_only=arguments.list,
        others=() if arguments.backend else [*installed.infos, *installed.broken],
        part=arguments.part,
    )
