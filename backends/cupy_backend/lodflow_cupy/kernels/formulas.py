"""A tree of elementwise ops in one launch. One kernel interprets them all, so none is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import Formula, Term
from lodflow_core.compiler import Tensor
from lodflow_cupy import sources
from lodflow_cupy.kernels.elementwise import common_shape, operand
from lodflow_cupy.kernels.table import FUSED
from lodflow_cupy.launcher import ALL_FLOATS, CudaKernel, Table
from lodflow_cupy.memory import Array, address

_FORMULA = CudaKernel("elementwise", "formula", ALL_FLOATS)
_CODES = {
    name: (family, op)
    for enum, family in sources.enum("elementwise", "Family").items()
    for name, op in sources.enum("elementwise", enum.title()).items()
}


def _accepts(name: str, output: Tensor, *inputs: Any) -> bool:
    is_uniform = name in _CODES and all(x.dtype == output.dtype for x in inputs)
    return is_uniform and output.dtype in ALL_FLOATS


def _build(terms: Sequence[Term], dtype: np.dtype) -> Callable[..., Array]:
    if len(terms) == 1:
        ((_, inputs, alone),) = terms
        is_repeated = len(set(inputs)) < len(inputs)
        return (lambda x: alone(x, x)) if is_repeated else alone
    assert len(terms) <= sources.constant("elementwise", "MAX_TERMS")
    code = [word for op, inputs, _ in terms for word in (*_CODES[op], inputs[0], inputs[-1])]

    def run(*given: Array) -> Array:
        shape = functools.reduce(common_shape, [x.shape for x in given])
        operands = [operand(x, shape) for x in given]
        words = [word for x, repeats, size in operands for word in (address(x), repeats, size)]
        return _FORMULA.fill(dtype, shape, Table.of(words + code), len(given), len(terms))

    return run


FUSED.formula = Formula(_accepts, _build, sources.constant("elementwise", "MAX_OPERANDS"))
