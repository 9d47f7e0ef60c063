"""Rewrite the table of Paddle's modules and their names. Run it with Paddle 1.8.5."""

import importlib
import json
import re
import sys
from pathlib import Path
from types import ModuleType

import paddle

TABLE = Path(__file__).resolve().parents[2] / "frontend/lodflow/fluid/_names.json"
STANDARD_LIBRARY = Path(json.__file__).parents[1]
PLAIN = (str, bytes, int, float, tuple, type(None))


def paddles_modules():
    root = Path(paddle.__file__).parent
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root.parent).with_suffix("").parts
        name = ".".join(part for part in parts if part != "__init__")
        # These messages are also pslib's, and only one of the two can be loaded.
        if "tests" in parts or name == "paddle.fluid.distributed.ps_pb2":
            continue
        try:
            yield name, importlib.import_module(name)
        except ImportError as error:
            print("Paddle cannot import", name, "either:", error)


def is_at_hand(module):
    """Whether a program on lodflow is likely to have this module too."""
    path = str(getattr(sys.modules.get(module), "__file__", STANDARD_LIBRARY))
    is_standard = path.startswith(str(STANDARD_LIBRARY)) and "site-packages" not in path
    is_paddles = module.startswith("paddle")
    return module in ("numpy", "six") or (module in sys.modules and is_standard and not is_paddles)


def without_avx(module):
    return module.replace("core_avx", "core")


def homes_of(modules):
    """For each object's id, the module that defines it and its name there."""
    homes = {}
    for module, loaded in modules.items():
        source = Path(loaded.__file__).read_text(encoding="latin-1")  # core names its library
        assigned = re.findall(r"(?m)^(\w+) *=", source)
        for name, value in vars(loaded).items():
            home = without_avx(getattr(value, "__module__", None) or "")
            original = getattr(value, "__name__", name)
            if getattr(sys.modules.get(home), original, None) is value:
                homes[id(value)] = home, original
            elif name in assigned or (name in vars(loaded).get("__all__", ()) and "ops" in module):
                homes[id(value)] = module, name
            homes.setdefault(id(value), (module, name))
    return homes


def describe(module, modules, homes):
    fields = vars(modules[module])
    entry = {"package": "__path__" in fields, "own": [], "modules": [], "from": {}, "values": {}}
    for name, value in sorted(fields.items()):
        is_starred = name in fields["__all__"] if "__all__" in fields else name[0] != "_"
        marked = "*" * is_starred + name
        home, original = homes[id(value)]
        if name.startswith("__") or type(value).__module__ == "__future__":
            continue
        if isinstance(value, ModuleType):
            target = without_avx(value.__name__)
            if target in modules or is_at_hand(target):
                entry["modules"].append(f"{marked}={target}")
            elif target.startswith("paddle"):  # a namespace of the compiled module
                entry["own"].append(marked)
        elif isinstance(value, PLAIN):
            if name.isupper() and isinstance(value, (str, int)) and not str(value).startswith("/"):
                entry["values"][marked] = value
        elif name[0] == "_" and not callable(value):
            continue
        elif (home, original) == (module, name):
            entry["own"].append(marked)
        elif home in modules or (is_at_hand(home) and home != "builtins"):
            renamed = "" if original == name else "=" + original
            entry["from"].setdefault(home, []).append(marked + renamed)
    entry["own"], entry["modules"] = " ".join(entry["own"]), " ".join(entry["modules"])
    entry["from"] = {home: " ".join(names) for home, names in sorted(entry["from"].items())}
    return {key: value for key, value in entry.items() if value}


if __name__ == "__main__":
    modules = dict(paddles_modules())
    homes = homes_of(modules)
    rows = [f'"{name}": {json.dumps(describe(name, modules, homes))}' for name in sorted(modules)]
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
