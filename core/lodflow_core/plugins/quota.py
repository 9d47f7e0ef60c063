"""A container's CPU quota, which a count of threads should keep within."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def _control_groups() -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, in cgroup v2 and v1."""
    groups = {}
    for line in (_PROCESS / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        if (own := groups.get(system.partition(" ")[0])) is not None:
            # A container mounts its own group, which may lie anywhere in the host's tree.
            root, folder = mount.split(" ")[3:5]
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, each) for each in (below, *below.parents))


def _quota(folder: Path) -> float:
    """The processors' worth of time that one group may use."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # the other version, or "max"
            quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def cpu_quota() -> float:
    """How many processors' worth of time this process may use; infinite if there is no limit."""
    with contextlib.suppress(OSError, ValueError):  # only Linux has control groups
        return min(map(_quota, _control_groups()), default=math.inf)
    return math.inf
