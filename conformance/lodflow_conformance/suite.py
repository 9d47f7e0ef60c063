"""All checks, and the backend configurations to run them on. This is the API for other suites."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import lodflow as lf
from lodflow_conformance import case_checks, cases, error_checks, scenario_checks
from lodflow_conformance.expectations import expect
from lodflow_conformance.records import Case, Check, ErrorCase
from lodflow_core import plugins
from lodflow_core.errors import BackendError
from lodflow_core.plugins import Backend

__all__ = ["Check", "Configuration", "checks", "configurations", "parameters", "records"]


class KnownFailure(NamedTuple):
    reason: str
    must_fail: bool  # false where a higher kernel set may hide the kernel that is at fault


@dataclass(frozen=True)
class Configuration:
    """A backend with some of its kernel sets."""

    name: str
    backend: Backend
    is_default: bool = True
    known_failures: Mapping[str, KnownFailure] = field(default_factory=dict, compare=False)
    # One failing check for each entry that names no check or gives no reason.
    faulty_entries: tuple[Check, ...] = field(default=(), compare=False)

    def checks(self) -> list[Check]:
        """The checks of a full run."""
        return [each for each in (*checks(), *self.faulty_entries) if self.takes(each, False)]

    def takes(self, check: Check, sample: bool) -> bool:
        """Whether `check` runs here, in a full run or in the sample.

        Compiling is slow. So on a backend that compiles, a configuration other than the default
        runs only the sample in a full run, and nothing in a sample run.
        """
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
    found = [
        Configuration(f"{name}:{'+'.join(backend.kernel_sets[::-1])}", backend, backend is default)
        for backend in (*backends, default)
    ]
    for kernel_set in in_use:
        for check_name, reason in kernel_set.known_failures.items():
            found = _with_known_failure(found, kernel_set.name, check_name, reason)
    return found


def _with_known_failure(
    found: Sequence[Configuration], kernel_set: str, name: str, reason: str
) -> list[Configuration]:
    """Mark a known failure. It must fail on the first configuration with that kernel set."""
    check = next((each for each in checks() if each.name == name), None)
    if check is None or not (isinstance(reason, str) and reason.strip()):
        fault = "no check has that name" if check is None else "it gives no reason"
        complaint = f"The kernel set {kernel_set!r} lists {name!r} as a known failure, but {fault}."
        label = f"known_failures/{kernel_set}/{str(name).encode('unicode_escape').decode()}"
        entry = Check(label, lambda: expect(False, complaint))
        return [*found[:-1], replace(found[-1], faulty_entries=(*found[-1].faulty_entries, entry))]
    updated, is_first = [], True
    for each in found:
        if kernel_set in each.backend.kernel_sets and each.takes(check, sample=False):
            known = {**each.known_failures, name: KnownFailure(reason.strip(), is_first)}
            each, is_first = replace(each, known_failures=known), False
        updated.append(each)
    return updated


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

    The test's body is `configuration.run(check)`. A known failure is an `xfail`, and fails if it
    is stale.
    """
    import pytest  # the runner's workers start without it

    def parameter(configuration: Configuration, check: Check) -> Any:
        listed = list(marks) if isinstance(marks, Collection) else [marks]
        if known := configuration.known_failures.get(check.name):
            listed.append(pytest.mark.xfail(reason=known.reason, strict=known.must_fail))
        name = f"{configuration.name}-{check.name}"
        return pytest.param(configuration, check, id=name, marks=listed)

    return [
        parameter(configuration, check)
        for configuration in chosen
        for check in configuration.checks()
        if configuration.takes(check, sample)
    ]
