"""What threads are made of: atomic operations, and calls of C functions and of other loops."""

from __future__ import annotations

import functools
import platform
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from lodflow_numpy.tuned.jit.compiler import COMPILED_LOOPS, LOCK
from lodflow_numpy.tuned.jit.extension import Pointer, gives_nothing, instruction
from lodflow_numpy.tuned.jit.ir_values import INT32, INT64, call

POINTER, INTEGER, FLOAT = range(3)  # the kinds of a loop's parameters
_MACHINE = platform.machine().lower()


def _gives_int(*kinds: Any) -> Any:
    return types.int64


@instruction(_gives_int)
def peek(builder: ir.IRBuilder, address: Any) -> Any:
    """Read a word that other threads write."""
    return builder.load_atomic(address, "seq_cst", 8)


def _atomic(operation: str) -> Any:
    """`function(address, value)`, which changes a word at once and gives its old value."""

    def emit(builder: ir.IRBuilder, address: Any, value: Any) -> Any:
        return builder.atomic_rmw(operation, address, value, "seq_cst")

    return instruction(_gives_int)(emit)


exchange, fetch_add, fetch_or = map(_atomic, ("xchg", "add", "or"))


@instruction(lambda *kinds: types.boolean)
def replace(builder: ir.IRBuilder, address: Any, old: Any, new: Any) -> Any:
    """Store `new` if the word is still `old`, and say whether it was."""
    return builder.extract_value(builder.cmpxchg(address, old, new, "seq_cst", "seq_cst"), 1)


@instruction(gives_nothing)
def pause(builder: ir.IRBuilder) -> None:
    """Tell the processor that this thread only waits."""
    if _MACHINE in ("x86_64", "amd64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif _MACHINE in ("aarch64", "arm64"):  # ARM's `yield` takes no time
        call(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


def c_function(name: str, result: Any = INT64) -> Any:
    """A function of this process whose parameters are words. A double comes back as its bits."""

    def emit(builder: ir.IRBuilder, *arguments: Any) -> Any:
        value = call(builder, name, result, *arguments)
        return builder.bitcast(value, INT64) if isinstance(result, ir.DoubleType) else value

    return instruction(_gives_int)(emit)


@instruction(_gives_int)
def word_at(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, INT64.as_pointer()))


@instruction(_gives_int)
def address_of(builder: ir.IRBuilder, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, INT64)


@functools.cache
def _adapter(is_float: tuple[bool, ...]) -> tuple[int, Any]:
    """The address of `adapter(loop, words)`, which calls a loop, and what keeps that code alive."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64, INT64]), "adapter")
    builder, (loop, words) = ir.IRBuilder(function.append_basic_block()), function.args
    words = builder.inttoptr(words, INT64.as_pointer())
    # Numba's functions first take places for a result and for an exception.
    arguments = [builder.alloca(INT64), builder.alloca(INT64)]
    for at, holds_float in enumerate(is_float):
        word = builder.load(builder.gep(words, [INT64(at)]))
        arguments.append(builder.bitcast(word, ir.DoubleType()) if holds_float else word)
    kind = ir.FunctionType(INT32, [each.type for each in arguments])
    builder.call(builder.inttoptr(loop, kind.as_pointer()), arguments)
    builder.ret_void()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        opt=0, jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine.get_function_address("adapter"), engine


@functools.cache
def native_form(loop: Any) -> tuple[int, int, np.ndarray]:
    """For a `loop[dtype]`: the addresses of its adapter and its code, and its parameters' kinds."""
    compiled = COMPILED_LOOPS[loop]
    kinds = [
        POINTER if isinstance(x, Pointer) else FLOAT if isinstance(x, types.Float) else INTEGER
        for x in compiled.signature.args
    ]
    with LOCK:
        adapter = _adapter(tuple(kind == FLOAT for kind in kinds))[0]
        code = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return adapter, code, np.array(kinds, np.int64)
