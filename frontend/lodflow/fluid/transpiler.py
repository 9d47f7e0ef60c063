"""Fluid's rewriters of programs."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._unsupported import unsupported

__all__ = [
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "memory_optimize",
    "release_memory",
]

_NO_SERVERS = "it has no parameter servers", "train in one process."
DistributeTranspiler = unsupported("DistributeTranspiler", *_NO_SERVERS)
DistributeTranspilerConfig = unsupported("DistributeTranspilerConfig", *_NO_SERVERS)


def memory_optimize(
    input_program: Any,
    skip_opt_set: Any = None,
    print_log: bool = False,
    level: int = 0,
    skip_grads: bool = True,
) -> None:
    """Nothing, as in Fluid 1.8: a plan frees each value after its last use."""


def release_memory(input_program: Any, skip_opt_set: Any = None) -> None:
    """Nothing, as in Fluid 1.8: a plan frees each value after its last use."""
