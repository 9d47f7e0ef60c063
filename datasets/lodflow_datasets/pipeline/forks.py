"""Keep forked workers out of libraries whose threads or GPU context do not survive a fork."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any

from lodflow_core import plugins
from lodflow_core.base import context
from lodflow_core.tensor import Tensor
from lodflow_datasets.pipeline.reachable import package_of

STUCK_STATUS = 87
_STUCK_SECONDS = 5.0
_IDLE_SHARE = 0.02  # of one processor; watching takes far less


def broken_packages() -> set[str]:
    """The loaded libraries that would hang or fail in a fork of this process."""
    broken: set[str] = {
        name for name in ("jax", "jaxlib", "cupy", "tensorflow") if name in sys.modules
    }
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch"].cuda.is_initialized():
            broken.add("torch")
    with contextlib.suppress(KeyError, AttributeError, ValueError):  # no pool was started yet
        if sys.modules["numba"].threading_layer() == "omp":
            broken.add("numba")
    return broken


def needs_broken_package(named: Iterable[Any]) -> bool:
    """Whether one of these objects needs a library that would hang or fail in a fork."""
    broken = broken_packages()
    for item in named if broken else ():
        if issubclass(type(item), Tensor):
            item = item.data
        package = package_of(item)
        if "torch" in broken and _is_on_gpu(item):
            return True
        if package in broken - {"torch"} and (package != "numba" or _is_parallel(item)):
            return True
    return False


def _is_on_gpu(item: Any) -> bool:
    torch = sys.modules["torch"]
    if issubclass(type(item), torch.nn.Module):
        return any(parameter.is_cuda for parameter in item.parameters())
    return issubclass(type(item), torch.Tensor) and item.is_cuda


def _is_parallel(compiled: Any) -> bool:
    return bool(getattr(compiled, "targetoptions", {}).get("parallel"))


def prepare_child() -> None:
    """Make a forked worker use one thread and the numpy backend."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(1, "openmp")
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["torch"].set_num_threads(1)
    # Ops give the same results on every backend, and this one works in a fork.
    in_environment = os.environ.get("LODFLOW_BACKEND", "").strip() or "numpy"
    if in_environment != "numpy" or (
        plugins.is_backend_chosen() and plugins.current_backend().name != "numpy"
    ):
        # Leave out the tuned kernels, which every worker would load again in every epoch.
        disabled = ",".join(plugins.disabled_sets() | {"numba"})
        os.environ.update(LODFLOW_BACKEND="numpy", LODFLOW_DISABLE_KERNELS=disabled)
        context.backend = None
        plugins.set_backend("numpy")
    if broken := broken_packages() - {"torch", "numba"}:
        threading.Thread(target=_exit_if_stuck, args=(broken,), daemon=True).start()


def _exit_if_stuck(broken: set[str]) -> None:
    """Exit if a thread stays idle inside a `broken` library, which means a deadlock."""
    was_inside = False
    while True:
        used = time.process_time()
        time.sleep(_STUCK_SECONDS / 2)
        is_inside = any(
            str(frame.f_globals.get("__name__")).partition(".")[0] in broken
            for top in sys._current_frames().values()
            for frame, _ in traceback.walk_stack(top)
        )
        if was_inside and is_inside and time.process_time() - used < _IDLE_SHARE * _STUCK_SECONDS:
            os._exit(STUCK_STATUS)
        was_inside = is_inside
