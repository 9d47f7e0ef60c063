"""The `.cu` files: their text, and the signatures and constants that Python must agree with."""

from __future__ import annotations

import functools
import re
from importlib import resources
from typing import NamedTuple

import numpy as np

from lodflow_core.backend import bfloat16

C_TYPES = {
    np.dtype(name): spelling
    for name, spelling in {
        "bool": "bool",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "int64": "Int",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned",
        "uint64": "Bits",
        "float16": "Half",
        bfloat16().name: "BrainHalf",
        "float32": "float",
        "float64": "double",
    }.items()
}


class Parameter(NamedTuple):
    name: str
    type: str  # "T", "Wide<T>", "void", "Table" or one of C_TYPES
    is_pointer: bool


@functools.cache
def text(file: str) -> str:
    """`cuda/<file>.cu` with the common header in front."""
    folder = resources.files("lodflow_cupy") / "cuda"
    return "".join(
        f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}'
        for name in ("common.cuh", f"{file}.cu")
    )


def parameters(file: str, kernel: str) -> list[Parameter]:
    """The parameters of a kernel, parsed from its signature."""
    source = text(file).replace("\\\n", " ")
    (listed,) = re.findall(rf"__global__ void (?:\w+\(.*\) )?{kernel}\(([^)]*)\)", source)
    for macro, body in re.findall(r"#define (\w+_PARAMETERS) (.*)", source):
        listed = listed.replace(macro, body)
    return [
        Parameter(name, kind, bool(star))
        for kind, star, name in re.findall(r"(?:const )?([\w<>]+)(\*?) (\w+)", listed)
    ]


def enum(file: str, name: str) -> dict[str, int]:
    """The members of an enum, in lower case, with their numbers."""
    (members,) = re.findall(rf"enum {name} {{([^}}]*)}}", text(file))
    return {member.lower(): at for at, member in enumerate(re.findall(r"\w+", members))}


def constant(file: str, name: str) -> int:
    """The value of a `constexpr int`."""
    (value,) = re.findall(rf"constexpr int .*\b{name} = (\d+)", text(file))
    return int(value)
