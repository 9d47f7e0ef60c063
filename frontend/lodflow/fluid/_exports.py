"""Collects a package's public names from the modules that implement it."""

from __future__ import annotations

import sys


def export_submodules(package: str) -> list[str]:
    """Set the package's `__all__` to the names in those of its loaded modules, and return it.

    Type checkers cannot read a computed `__all__`, and follow star imports if they see none.
    """
    below = [
        each for name, each in sys.modules.copy().items() if name.rpartition(".")[0] == package
    ]
    names = sorted(name for each in below for name in vars(each).get("__all__", ()))
    vars(sys.modules[package])["__all__"] = names
    return names
