"""The one test that pytest collects. The runner gives it every configuration and check."""

from lodflow_conformance.records import Check
from lodflow_conformance.suite import Configuration


def test(configuration: Configuration, check: Check) -> None:
    configuration.run(check)
