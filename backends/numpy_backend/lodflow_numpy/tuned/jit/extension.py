"""Numba types for pointers, vectors and masks, and a short way to define operations on them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox

from lodflow_numpy.tuned.jit.ir_values import BIT, INT64, Lanes, repeat, vector_of

# Annotations of compiled functions. From Python, a pointer is given as an array, or None for null.
Floats: TypeAlias = Any  # a pointer to the floats that the function is compiled for
Doubles: TypeAlias = Any  # a pointer to float64
Halves: TypeAlias = Any  # a pointer to float16 or bfloat16, as their bits
Ints: TypeAlias = Any  # a pointer to int64
Words: TypeAlias = Any  # a pointer to int32, or to bytes in groups of four
Floatx: TypeAlias = Any  # one vector of those floats


class Pointer(types.CPointer):
    """An array's first element. Layout, rank and write flag thus never cause a new compilation."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"lodflow_pointer_{dtype}"


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lodflow_vector_{dtype}")


class Mask(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lodflow_mask_{dtype}")


register_model(Pointer)(models.PointerModel)


@register_model(Vector)
@register_model(Mask)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        vector = vector_of(manager.lookup(kind.dtype).get_value_type())
        is_mask = isinstance(kind, Mask)
        super().__init__(manager, kind, ir.VectorType(BIT, vector.count) if is_mask else vector)


@unbox(Pointer)
def _data_of_array(kind: Pointer, array: Any, unboxer: Any) -> Any:
    builder, pointer = unboxer.builder, unboxer.context.get_value_type(kind)
    result = cgutils.alloca_once_value(builder, pointer(None))
    with builder.if_then(builder.icmp_unsigned("!=", array, unboxer.pyapi.borrow_none())):
        # This is PyArray_DATA: NumPy's ABI puts the address right after the object's header.
        field = cgutils.pointer_add(builder, array, object.__basicsize__, pointer.as_pointer())
        builder.store(builder.load(field), result)
    return NativeValue(builder.load(result))


def _operands(context: Any, builder: ir.IRBuilder, kinds: Any, values: Any) -> list[Any]:
    """Vectors as `Lanes`, integers as int64, and floats repeated over the lanes of the others."""
    dtype = next((x.dtype for x in kinds if isinstance(x, Pointer | Vector | Mask)), None)
    operands = []
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.Integer | types.Boolean):
            value = context.cast(builder, value, kind, types.int64)
        elif isinstance(kind, types.Float):
            value = context.cast(builder, value, kind, dtype)
            value = Lanes(builder, repeat(builder, value, vector_of(value.type).count))
        elif isinstance(kind, Vector):
            value = Lanes(builder, value)
        operands.append(value)
    return operands


def instruction(
    result: Callable[..., Any], *patterns: tuple[Any, ...], key: Any = None
) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *operands)` callable from compiled code, without its first argument.

    `result` maps the arguments' types to the result's. To overload an operator, give it as `key`,
    with the `patterns` of type classes that it applies to.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generic(self: Any, kinds: Any, keywords: Any) -> Any:
            kinds = [types.unliteral(kind) for kind in kinds]
            fits = any(len(x) == len(kinds) and all(map(isinstance, kinds, x)) for x in patterns)
            return result(*kinds)(*kinds) if fits or not patterns else None

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            value = emit(builder, *_operands(context, builder, signature.args, values))
            if value is None:
                return context.get_dummy_value()
            return value.value if isinstance(value, Lanes) else value

        function = key or emit
        template = type("Typing", (AbstractTemplate,), {"key": function, "generic": generic})
        infer_global(function, types.Function(infer(template)))
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(lower)
        return emit

    return define


def gives_vector(*kinds: Any) -> Vector:
    return Vector(next(x.dtype for x in kinds if isinstance(x, Pointer | Vector | Mask)))


def gives_mask(*kinds: Any) -> Mask:
    return Mask(gives_vector(*kinds).dtype)


def gives_first(first: Any, *rest: Any) -> Any:
    return first


def gives_nothing(*kinds: Any) -> Any:
    return types.none


@instruction(gives_first, (Pointer, types.Integer), key=operator.add)
@instruction(gives_first, (Pointer, types.Integer), key=operator.iadd)
def _advance(builder: ir.IRBuilder, pointer: Any, count: Any) -> Any:
    return builder.gep(pointer, [count])


@instruction(lambda pointer: types.boolean)
def is_given(builder: ir.IRBuilder, pointer: Any) -> Any:
    """Whether the pointer came from an array and not from None."""
    return cgutils.is_not_null(builder, pointer)


@instruction(gives_first)
def null_like(builder: ir.IRBuilder, pointer: Any) -> Any:
    return pointer.type(None)


@instruction(gives_nothing)
def invoke(builder: ir.IRBuilder, address: Any, *arguments: Any) -> None:
    """Call the routine at `address` with pointers and integers."""
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@instruction(lambda pointer: types.int64)
def lanes(builder: ir.IRBuilder, pointer: Any) -> Any:
    """How many of the pointer's floats a vector holds."""
    return INT64(vector_of(pointer.type.pointee).count)
