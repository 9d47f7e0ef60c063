"""`lodflow backends`."""

from __future__ import annotations

import argparse
import os

from lodflow_core import plugins

SUMMARY = "list the installed backends, and why any of them cannot run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> int:
    chosen = os.environ.get("LODFLOW_BACKEND", "").strip() or plugins.DEFAULT_BACKEND
    statuses = plugins.installed().statuses()
    for status in statuses:
        mark = " (selected)" if status.name == chosen.partition(":")[0] else ""
        print(f"{status.name}{mark}: {status.summary}")
        sets = (f"{name} ({why})" if why else name for name, why in status.kernel_sets.items())
        facts = {
            "device": status.device,
            "kernel sets": ", ".join(sets),
            "cannot run": status.problem,
            "fix": status.install,
        }
        for label, text in facts.items():
            if text:
                print(f"  {label + ':':<13}{text}")
    if chosen.partition(":")[0] not in {status.name for status in statuses}:
        print(f"LODFLOW_BACKEND is {chosen!r}, which is none of these.")
    return 0
