"""Importing the `_pb2` files of protoc before 3.19, whose code today's protobuf refuses.

Such a file also holds its whole definition as bytes, so the module is built from those.
"""

from __future__ import annotations

import ast
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _definition(tree: ast.Module) -> bytes | None:
    """The argument in `FileDescriptor(serialized_pb=...)`, which only old files have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg == "serialized_pb":
            value = node.value.args[0] if isinstance(node.value, ast.Call) else node.value
            text = ast.literal_eval(value)
            return text.encode("latin1") if isinstance(text, str) else text
    return None


def _imports_definitions(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom) and "_pb2" in ast.unparse(statement)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        tree = ast.parse(self.get_data(self.path), self.path)
        definition = _definition(tree)
        if definition is None:
            return super().exec_module(module)
        from google.protobuf import descriptor_pool
        from google.protobuf.internal import builder

        names = vars(module)
        tree.body = list(filter(_imports_definitions, tree.body))
        exec(compile(tree, self.path, "exec"), names)
        names["DESCRIPTOR"] = file = descriptor_pool.Default().AddSerializedFile(definition)
        builder.BuildMessageAndEnumDescriptors(file, names)
        builder.BuildTopDescriptorsAndMessages(file, module.__name__, names)


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.endswith("_pb2") or name.startswith("google.protobuf."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
