"""The plain data of programs: op definitions, values, ops and blocks."""

from lodflow_core.ir.graph import Block, Cut, Op
from lodflow_core.ir.registry import OPS, RECORDS, Kind, OpDef, compound, record, runtime
from lodflow_core.ir.values import (
    AnyLoD,
    Dim,
    Residuals,
    Scalar,
    Shape,
    Symbol,
    SymbolicLoD,
    Value,
    identical,
    kind_of,
    same_shape,
    shapes_match,
    symbolic_misuse,
)

__all__ = [
    "OPS",
    "RECORDS",
    "AnyLoD",
    "Block",
    "Cut",
    "Dim",
    "Kind",
    "Op",
    "OpDef",
    "Residuals",
    "Scalar",
    "Shape",
    "Symbol",
    "SymbolicLoD",
    "Value",
    "compound",
    "identical",
    "kind_of",
    "record",
    "runtime",
    "same_shape",
    "shapes_match",
    "symbolic_misuse",
]
