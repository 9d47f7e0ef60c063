"""Vectors in LLVM's IR, with Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from lodflow_numpy.tuned.jit.target import VECTOR_BYTES

BIT, INT32, INT64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)


def is_single(element: Any) -> bool:
    return isinstance(element, ir.FloatType)


def vector_of(element: Any) -> Any:
    return ir.VectorType(element, VECTOR_BYTES // (4 if is_single(element) else 8))


def constants(element: Any, values: Sequence[Any]) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), [element(each) for each in values])


def shuffle(builder: ir.IRBuilder, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, constants(INT32, picks))


def repeat(builder: ir.IRBuilder, scalar: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    return shuffle(builder, builder.insert_element(blank, scalar, INT32(0)), blank, [0] * count)


def call(builder: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}f{32 if is_single(vector.element) else 64}"


def first_lanes(builder: ir.IRBuilder, count: Any, lanes: int) -> Any:
    """The mask of the lanes below `count`, which may be any int64."""
    count = call(builder, "llvm.smin.i64", INT64, count, INT64(lanes))
    count = builder.trunc(call(builder, "llvm.smax.i64", INT64, count, INT64(0)), INT32)
    return builder.icmp_signed("<", constants(INT32, range(lanes)), repeat(builder, count, lanes))


def read(
    builder: ir.IRBuilder, address: Any, vector: Any, mask: Any = None, fill: Any = None
) -> Any:
    """Load a vector. Memory under the lanes that `mask` leaves out is not touched."""
    address = builder.bitcast(address, vector.as_pointer())
    if mask is None:
        return builder.load(address, align=1)
    name, fill = f"llvm.masked.load.{_suffix(vector)}.p0", fill or ir.Constant(vector, None)
    return call(builder, name, vector, address, INT32(1), mask, fill)


def write(builder: ir.IRBuilder, address: Any, value: Any, mask: Any = None) -> None:
    address = builder.bitcast(address, value.type.as_pointer())
    if mask is None:
        builder.store(value, address, align=1)
    else:
        name = f"llvm.masked.store.{_suffix(value.type)}.p0"
        call(builder, name, ir.VoidType(), value, address, INT32(1), mask)


def fetch(builder: ir.IRBuilder, address: Any) -> None:
    """Prefetch a cache line. It cannot fault."""
    to_read, in_second_level, as_data = INT32(0), INT32(2), INT32(1)
    hint = builder.bitcast(address, cgutils.voidptr_t), to_read, in_second_level, as_data
    call(builder, "llvm.prefetch.p0", ir.VoidType(), *hint)


@dataclass(frozen=True)
class Lanes:
    """A vector of floats. Sums and products may fuse, but NaN and infinity keep their meaning."""

    builder: ir.IRBuilder
    value: Any

    @property
    def count(self) -> int:
        return self.value.type.count

    @property
    def is_single(self) -> bool:
        return is_single(self.value.type.element)

    def like(self, value: Any) -> Lanes:
        """An IR vector or a Python number as a vector of this type."""
        if isinstance(value, int | float):
            value = constants(self.value.type.element, [float(value)] * self.count)
        return value if isinstance(value, Lanes) else Lanes(self.builder, value)

    def _arithmetic(self, name: str, other: Any) -> Lanes:
        emit = getattr(self.builder, name)
        return self.like(emit(self.value, self.like(other).value, flags=("contract",)))

    def __add__(self, other: Any) -> Lanes:
        return self._arithmetic("fadd", other)

    def __sub__(self, other: Any) -> Lanes:
        return self._arithmetic("fsub", other)

    def __mul__(self, other: Any) -> Lanes:
        return self._arithmetic("fmul", other)

    def __truediv__(self, other: Any) -> Lanes:
        return self._arithmetic("fdiv", other)

    def __neg__(self) -> Lanes:
        return self.like(self.builder.fneg(self.value))

    def compare(self, relation: str, other: Any) -> Any:
        """A mask. As in Python, only != holds for NaN."""
        emit = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        return emit(relation, self.value, self.like(other).value)

    def unless(self, mask: Any, other: Any) -> Lanes:
        """`other` where `mask` is set, and this vector elsewhere."""
        return self.like(self.builder.select(mask, self.like(other).value, self.value))

    def at_most(self, limit: Any) -> Lanes:
        return self.unless(self.compare(">", limit), limit)

    def at_least(self, limit: Any) -> Lanes:
        return self.unless(self.compare("<", limit), limit)

    def apply(self, name: str, *others: Lanes) -> Lanes:
        """One of LLVM's elementwise intrinsics."""
        name, values = f"llvm.{name}.{_suffix(self.value.type)}", [x.value for x in (self, *others)]
        return self.like(call(self.builder, name, self.value.type, *values))

    def each(self, name: str) -> Lanes:
        """A function of the C library, lane by lane."""
        builder, result = self.builder, self.value
        for lane in map(INT32, range(self.count)):
            item = builder.extract_element(self.value, lane)
            result = builder.insert_element(result, call(builder, name, item.type, item), lane)
        return self.like(result)
