"""Finding backends by entry point, and choosing one."""

from __future__ import annotations

import difflib
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pluggy

from lodflow_core import hookspecs
from lodflow_core.base.thread_state import context, override
from lodflow_core.errors import ArgumentTypeError, BackendError, api
from lodflow_core.plugins.kernels import (
    Backend,
    BackendInfo,
    Compilation,
    CompiledRegion,
    Device,
    Kernel,
    Kernels,
    KernelSet,
    Region,
    primitives,
)

ENTRY_POINT_GROUP = "lodflow.backends"
DEFAULT_BACKEND = "numpy"


def _reason(error: BaseException) -> str:
    if isinstance(error, BackendError):
        return error.cause
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


@dataclass
class BackendStatus:
    """What `lodflow backends` shows for one backend or broken plugin."""

    name: str
    summary: str = ""
    device: str = ""
    kernel_sets: dict[str, str] = field(default_factory=dict)  # name: "" if in use, or why not
    problem: str = ""  # why it cannot run; empty if it can
    install: str = ""


class Plugins:
    """The installed plugins. A broken one is kept with its reason and leaves the others working."""

    def __init__(self, entry_points: Iterable[Any]) -> None:
        self.manager = pluggy.PluginManager("lodflow")
        self.manager.add_hookspecs(hookspecs)
        self.infos: dict[str, BackendInfo] = {}
        self.broken: dict[str, str] = {}
        self._devices: dict[tuple[str, str], Device] = {}
        self._backends: dict[tuple[Any, ...], Backend] = {}
        self._lock = threading.RLock()
        for entry in entry_points:
            try:
                self._register(entry.name, entry.load())
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = _reason(error)

    def _register(self, name: str, plugin: Any) -> None:
        # Try it in a separate manager first, so that a misspelt hook cannot break the shared one.
        trial = pluggy.PluginManager("lodflow")
        trial.add_hookspecs(hookspecs)
        trial.register(plugin, name)
        trial.check_pending()
        infos = trial.hook.lodflow_backend()
        for info in infos:
            if info.name in self.infos:
                raise BackendError(f"another plugin provides the backend {info.name!r} already.")
        self.manager.register(plugin, name)
        self.infos.update({info.name: info for info in infos})

    def kernel_sets(self, name: str) -> list[KernelSet]:
        """Every set offered for a backend, the highest priority first."""
        offered: list[KernelSet] = []
        everyone = self.manager.get_plugins()
        for plugin_name, plugin in self.manager.list_name_plugin():
            hook = self.manager.subset_hook_caller("lodflow_kernel_sets", everyone - {plugin})
            try:
                offered += [each for sets in hook(backend_name=name) for each in sets]
            except Exception as error:
                self.broken[plugin_name] = _reason(error)
        return sorted(offered, key=lambda each: -each.priority)

    def _info(self, name: str) -> BackendInfo:
        if name in self.infos:
            return self.infos[name]
        if name in self.broken:
            raise BackendError(
                f"The plugin of the backend {name!r} cannot be loaded: {self.broken[name]}",
                fix="reinstall or remove the package that provides it.",
            )
        close = difflib.get_close_matches(name.lower(), self.infos, n=1)
        raise BackendError(
            f"There is no backend named {name!r}. Installed: {', '.join(sorted(self.infos))}.",
            fix=f"did you mean {close[0]!r}?" if close else "run `lodflow backends` to see them.",
        )

    def _device(self, info: BackendInfo, which: str) -> Device:
        if (info.name, which) not in self._devices:
            try:
                self._devices[info.name, which] = info.open(which or None)
            except Exception as error:
                fix = getattr(error, "fix", None) or info.install or None
                message = f"The backend {info.name!r} cannot run: {_reason(error)}"
                raise BackendError(message, fix=fix) from None
        return self._devices[info.name, which]

    def open(self, spec: str, kernels: Sequence[str] | None = None) -> Backend:
        """The backend "name" or "name:device", with the named kernel sets or the default ones."""
        key = (spec, None if kernels is None else frozenset(kernels), disabled_sets())
        with self._lock:
            if key not in self._backends:
                name, _, which = spec.partition(":")
                device = self._device(self._info(name), which)
                loaded, skipped = self._load_sets(name, kernels)
                for set_name, reason in skipped.items():
                    if set_name not in disabled_sets():
                        message = f"lodflow runs without the kernel set {set_name!r}: {reason}"
                        warnings.warn(message, RuntimeWarning, stacklevel=4)
                self._backends[key] = self._resolve(name, device, loaded)
            return self._backends[key]

    def _load_sets(
        self, name: str, wanted: Sequence[str] | None
    ) -> tuple[dict[str, Kernels], dict[str, str]]:
        offered = self.kernel_sets(name)
        for unknown in set(wanted or ()) - {each.name for each in offered}:
            raise BackendError(
                f"The backend {name!r} has no kernel set named {unknown!r}.",
                fix=f"choose among {', '.join(each.name for each in offered)}.",
            )
        loaded, skipped = {}, {}
        for each in offered:
            if wanted is None and each.name in disabled_sets():
                skipped[each.name] = "switched off by LODFLOW_DISABLE_KERNELS"
            elif wanted is None or each.name in wanted:
                try:
                    loaded[each.name] = each.load()
                except Exception as error:
                    if wanted is not None:
                        message = f"The kernel set {each.name!r} cannot run: {_reason(error)}"
                        raise BackendError(message) from None
                    skipped[each.name] = _reason(error)
        return loaded, skipped

    def _resolve(self, name: str, device: Device, sets: dict[str, Kernels]) -> Backend:
        table: dict[str, list[Kernel]] = {}
        for kernels in sets.values():
            for op, kernel in kernels.by_op.items():
                table.setdefault(op, []).append(kernel)
        missing = [op for op in primitives() if op not in table]
        if missing:
            raise BackendError(
                f"The backend {name!r} cannot run: its kernel sets ({', '.join(sets) or 'none'}) "
                f"lack {', '.join(missing[:6])}{' and more' if len(missing) > 6 else ''}.",
                fix="include a kernel set that supplies every primitive.",
            )
        fusions = [fusion for kernels in sets.values() for fusion in kernels.fusions]
        formula = next((kernels.formula for kernels in sets.values() if kernels.formula), None)
        rewrites = [rewrite for kernels in sets.values() for rewrite in kernels.rewrites]
        finishers = [finish for kernels in sets.values() for finish in kernels.finishers]
        backend = Backend(name, device, tuple(sets), table, fusions, formula, rewrites, finishers)

        def compile_region(region: Region) -> CompiledRegion:
            compiled = self.manager.hook.lodflow_compile_region(backend=backend, region=region)
            if compiled is None:
                raise BackendError(f"No plugin compiles regions for the backend {name!r}.")
            return compiled

        backend.compile_region = compile_region
        return backend

    def statuses(self) -> list[BackendStatus]:
        """Open every backend and kernel set, and report which can run."""
        found = []
        for name, info in sorted(self.infos.items()):
            status = BackendStatus(name, info.summary)
            status.kernel_sets = {each.name: "" for each in self.kernel_sets(name)}
            try:
                device = self._device(info, "")
                loaded, skipped = self._load_sets(name, None)
                status.kernel_sets.update(skipped)
                status.device = self._resolve(name, device, loaded).device.description
            except BackendError as error:
                status.problem = error.cause.partition("cannot run: ")[2]
                status.install = error.fix or ""
            found.append(status)
        return found + [
            BackendStatus(name, "a plugin that cannot be loaded", problem=reason)
            for name, reason in sorted(self.broken.items())
        ]


def disabled_sets() -> frozenset[str]:
    """The names of the kernel sets that LODFLOW_DISABLE_KERNELS switches off."""
    return frozenset(os.environ.get("LODFLOW_DISABLE_KERNELS", "").replace(",", " ").split())


_installed: Plugins | None = None
_process_backend: Backend | None = None
_was_set = False


def installed() -> Plugins:
    """The plugins in the entry-point group, loaded at the first call."""
    if _installed is not None:
        return _installed
    from importlib import metadata  # slow to import, and not needed until a backend is

    found = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    return install(Plugins(found))


def install(plugins: Plugins) -> Plugins:
    """Use these plugins in place of the entry-point group's."""
    global _installed
    _installed = plugins
    return plugins


def open_backend(backend: str | Backend, kernels: Sequence[str] | None = None) -> Backend:
    """The backend named "name" or "name:device". One that is open already is returned as it is."""
    if isinstance(backend, Backend):
        if kernels is not None:
            raise ArgumentTypeError(
                "kernels= goes with a backend's name, not with a backend that is open already.",
                fix=f"pass the name, {backend.name!r}.",
            )
        return backend
    if not isinstance(backend, str):
        raise ArgumentTypeError(
            f"A backend is chosen by name, not by {backend!r}.", fix="pass a name such as 'numpy'."
        )
    return installed().open(backend, [kernels] if isinstance(kernels, str) else kernels)


@api
def get_backend() -> Backend:
    """The backend that ops run on now: `.name`, `.kernel_sets` and `.device.description`."""
    global _process_backend
    backend = context.backend or _process_backend
    if backend is None:
        chosen = os.environ.get("LODFLOW_BACKEND", "").strip()
        try:
            backend = _process_backend = open_backend(chosen or DEFAULT_BACKEND)
        except BackendError as error:
            if chosen:
                error.details.append("It was chosen by the environment variable LODFLOW_BACKEND.")
            raise
    return backend


def current_backend() -> Backend:
    """`get_backend` without the overhead of an entry point, for use on hot paths."""
    return context.backend or _process_backend or get_backend()


def is_backend_chosen() -> bool:
    """Whether the current backend is the user's choice, rather than the default."""
    in_environment = bool(os.environ.get("LODFLOW_BACKEND", "").strip())
    return context.backend is not None or _was_set or in_environment


@api
def set_backend(backend: str | Backend, *, kernels: Sequence[str] | None = None) -> None:
    """Choose the backend for the whole process, as "name" or "name:device".

    `kernels` names the kernel sets to use; `["plain"]` switches NumPy's tuned set off.
    """
    global _process_backend, _was_set
    _process_backend, _was_set = open_backend(backend, kernels), True


@api
def use_backend(backend: str | Backend, *, kernels: Sequence[str] | None = None) -> Any:
    """Choose the backend for this thread, inside a `with` block. See `set_backend`."""
    return override(backend=open_backend(backend, kernels))


@api
def compilations() -> list[Compilation]:
    """What the current backend has compiled in this process, and why; oldest first."""
    return list(current_backend().device.compilations)
