"""`install()`: makes `import paddle.fluid`, and the imports below it, resolve to lodflow."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import Any

from lodflow.fluid._names import ALIASES, find_module, prepare_for_import
from lodflow.fluid._unsupported import SEE_DOCS, stand_in_for
from lodflow_core.errors import MissingModuleError, UnsupportedError, api


def _is_probe() -> bool:
    """Whether the caller only asks if a module exists, as `importlib.util.find_spec` does."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name == "_find_spec":
        frame = frame.f_back
    return frame is None or frame.f_code.co_name != "_find_and_load_unlocked"


class _Aliases:
    """Finds and loads a `paddle` module as the very module of ours that stands for it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "paddle":
            return None
        module = find_module(name)
        if module is not None:
            is_package = hasattr(module, "__path__")
            return ModuleSpec(name, self, loader_state=module, is_package=is_package)  # type: ignore[arg-type]
        if _is_probe():
            return None
        error = MissingModuleError(f"lodflow does not provide {name}.", fix=SEE_DOCS)
        error.name = name
        raise error

    def get_code(self, name: str) -> Any:
        """For `-m`."""
        spec: Any = getattr(find_module(name), "__spec__", None)
        if spec is None:
            stand_in_for(name, None)()
        return spec.loader.get_code(spec.name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        real = sys.modules[module.__name__] = module.__spec__.loader_state
        prepare_for_import(real)


@api
def install() -> None:
    """Make `paddle` and `paddle.fluid` mean lodflow in this process. Nothing is written to disk."""
    loaded = sys.modules.get("paddle")
    if loaded is not None and loaded.__name__ != ALIASES["paddle"]:
        raise UnsupportedError(
            "Another package named paddle has been imported already.",
            fix="call lodflow.fluid.install() before anything imports paddle.",
        )
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
