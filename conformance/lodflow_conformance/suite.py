"""All checks, and the backend configurations to run them on. This is the API for other suites."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

import lodflow as lf
from lodflow_conformance import case_checks, cases, error_checks, scenario_checks
from lodflow_conformance.records import Case, Check, ErrorCase
from lodflow_core import plugins
from lodflow_core.backend import Backend
from lodflow_core.errors import BackendError


@dataclass(frozen=True)
class Configuration:
    """A backend with some of its kernel sets."""

    name: str
    backend: Backend
    is_default: bool = True

    def takes(self, check: Check, sample: bool) -> bool:
        """Compiling is slow, so there a configuration that is not the default gets a size less."""
        if self.backend.device.compiles and not self.is_default:
            return check.in_sample and not sample
        return check.in_sample or not sample

    def run(self, check: Check) -> None:
        """Raise if `check` fails here."""
        with lf.use_backend(self.backend):
            lf.seed(0)
            check.run()


def configurations(name: str) -> list[Configuration]:
    """The backend's base kernel sets alone, then with each higher priority added in turn.

    A kernel that a faster one hides is thus tested too. Raises if the backend cannot run.
    """
    default = plugins.open_backend(name)
    offered = plugins.installed().kernel_sets(default.name)[::-1]
    in_use = [each for each in offered if each.name in default.kernel_sets]
    backends = []
    for priority in sorted({each.priority for each in in_use})[:-1]:
        try:
            chosen = [each.name for each in in_use if each.priority <= priority]
            backends.append(plugins.open_backend(name, chosen))
        except BackendError:  # these sets do not supply every primitive by themselves
            continue
    return [
        Configuration(f"{name}:{'+'.join(backend.kernel_sets[::-1])}", backend, backend is default)
        for backend in (*backends, default)
    ]


def records() -> list[Case | ErrorCase | Check]:
    """The `CASES` of every module in `cases`."""
    names = (f"{cases.__name__}.{found.name}" for found in pkgutil.iter_modules(cases.__path__))
    return [record for name in names for record in importlib.import_module(name).CASES]


@functools.cache
def checks() -> tuple[Check, ...]:
    """Every check: the founding scenarios, the other scenarios, then the rest."""
    found = [check for each in scenario_checks.found() for check in scenario_checks.checks_of(each)]
    seen_ops = set()
    for record in records():
        if isinstance(record, Case):
            op = record.name.partition("/")[0]
            found += case_checks.checks_of(record, in_sample=op not in seen_ops)
            seen_ops.add(op)
        else:
            found += [record] if isinstance(record, Check) else error_checks.checks_of(record)
    return tuple(found)


def parameters(
    chosen: Sequence[Configuration], *, sample: bool = False, marks: Any = ()
) -> list[Any]:
    """Values for `pytest.mark.parametrize("configuration, check", ...)`.

    The test's body is `configuration.run(check)`.
    """
    return [
        pytest.param(configuration, check, id=f"{configuration.name}-{check.name}", marks=marks)
        for configuration in chosen
        for check in checks()
        if configuration.takes(check, sample)
    ]
