"""`fluid.install_check.run_check()`."""

from __future__ import annotations

from lodflow import fluid
from lodflow_core.errors import BackendError, api
from lodflow_fluid.places import backend_of

__all__ = ["run_check"]


@api
def run_check() -> None:
    """Train a tiny model for two steps, on a GPU if there is one, and say where it ran."""
    main, startup, executor, scope = (
        fluid.Program(),
        fluid.Program(),
        fluid.Executor(),
        fluid.Scope(),
    )
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        loss = fluid.layers.mean(fluid.layers.fc(fluid.data("x", [None, 2]), 1))
        fluid.optimizer.SGD(0.1).minimize(loss)
    executor.run(startup, scope=scope)
    first, second = (executor.run(main, {"x": [[1, 2]]}, [loss], scope=scope)[0] for _ in range(2))
    backend = backend_of(executor.place)
    if not second < first:
        raise BackendError(
            f"On the backend {backend.name!r}, a loss went from {first} to {second}.",
            fix="run `lodflow conformance` to find the kernel that is wrong.",
        )
    print(f"Fluid trains on lodflow's backend {backend.name!r} ({backend.device.description}).")
