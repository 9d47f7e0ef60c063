"""The plugin contract. A plugin is a module in the entry-point group `lodflow.backends`.

It implements any of these hooks under `@hookimpl`, and imports nothing heavy until it is used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from lodflow_core.collectives import Job
    from lodflow_core.plugins.kernels import Backend, BackendInfo, CompiledRegion, KernelSet, Region

hookspec = pluggy.HookspecMarker("lodflow")
hookimpl = pluggy.HookimplMarker("lodflow")


@hookspec
def lodflow_backend() -> BackendInfo | None:
    """Describe the backend that this plugin provides."""


@hookspec
def lodflow_kernel_sets(backend_name: str) -> list[KernelSet] | None:
    """Offer kernel sets for the backend of that name, which may be another plugin's."""


@hookspec(firstresult=True)
def lodflow_compile_region(backend: Backend, region: Region) -> CompiledRegion | None:
    """Compile a run of ops as one call, or return None if the backend is not this plugin's.

    It is called only for backends whose device has `compiles` set.
    """


@hookspec(firstresult=True)
def lodflow_job() -> Job | None:
    """Join the other processes that a launcher started with this one; None if there are none."""


@hookspec(firstresult=True)
def lodflow_job_id() -> int | None:
    """A number that all ranks of this launch know without talking, and that other launches lack.

    The ranks make their fresh seed from it. None if the process runs alone, or there is none.
    """
