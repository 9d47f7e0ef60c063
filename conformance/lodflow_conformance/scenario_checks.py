"""Finding the scenarios, parsing their docstrings, and running their two functions."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from lodflow_conformance import scenarios
from lodflow_conformance.records import Check

FOUNDING = (
    "ragged_rows_saved_and_read_back",
    "crlf_label_file_behind_a_reader",
    "feed_is_python_list",
    "startup_before_minimize",
    "beam_start_ids_one_lod_level",
)
LABELS = ("The mistake", "Before", "Now", "Source")
TWINS = ("mistake", "corrected")
PREFIX = "scenario/"


@dataclass(frozen=True)
class Scenario:
    """One file of `scenarios`."""

    name: str
    module: ModuleType

    @property
    def story(self) -> dict[str, str]:
        """The docstring's paragraphs, by label, each as one line."""
        text = inspect.cleandoc(self.module.__doc__ or "")
        _, *parts = re.split(rf"(?:\A|\n\n)({'|'.join(LABELS)}):", text)
        return {
            label: " ".join(words.split())
            for label, words in zip(parts[::2], parts[1::2], strict=True)
        }

    @property
    def code(self) -> str:
        """The file after its docstring."""
        return inspect.getsource(self.module).split('"""', 2)[-1].strip()

    def check_name(self, twin: str) -> str:
        return f"{PREFIX}{self.name}-{twin}"


@functools.cache
def found() -> tuple[Scenario, ...]:
    """Every scenario: the founding ones, then the others by name."""
    names = {each.name for each in pkgutil.iter_modules(scenarios.__path__) if each.name[0] != "_"}
    ordered = [*(name for name in FOUNDING if name in names), *sorted(names.difference(FOUNDING))]
    return tuple(
        Scenario(name, importlib.import_module(f"{scenarios.__name__}.{name}")) for name in ordered
    )


def _run_afresh(function: Callable[[Path], None]) -> None:
    from lodflow import fluid  # slow to import, and no other kind of check needs it

    with (
        tempfile.TemporaryDirectory(prefix="lodflow-", ignore_cleanup_errors=True) as folder,
        fluid.program_guard(fluid.Program(), fluid.Program()),
        fluid.scope_guard(fluid.Scope()),
        fluid.unique_name.guard(),
    ):
        function(Path(folder))


def checks_of(scenario: Scenario) -> Iterator[Check]:
    for twin in TWINS:
        run = functools.partial(_run_afresh, getattr(scenario.module, twin))
        yield Check(scenario.check_name(twin), run)
