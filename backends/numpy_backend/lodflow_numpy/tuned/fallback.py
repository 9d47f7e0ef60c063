"""Running an op on the plain kernels, where Numba fails to compile one of its loops.

Loops are compiled at their first use, which may be in the middle of a step. A kernel looks its loop
up before it writes any state, so the op can start again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import (
    Formula,
    Fusion,
    Kernel,
    Kernels,
    Term,
    open_backend,
    reference_gradient,
    reference_run,
)
from lodflow_core.compiler import OPS, OpDef, as_tuple
from lodflow_numpy.tuned.jit.compiler import CompileError

Function = Callable[..., Any]
_NOTHING_SAVED = object()  # by a forward pass that ran on the plain kernels
_reported: list[CompileError] = []


def _warn_once(error: CompileError) -> None:
    if not _reported:
        _reported.append(error)
        warnings.warn(
            f"lodflow runs without part of the kernel set 'numba': {error}\nThe results are the "
            "same, but slower. Reinstall Numba, or set LODFLOW_DISABLE_KERNELS=numba.",
            RuntimeWarning,
            stacklevel=1,
        )


def _run_plain(definition: OpDef, raw: Sequence[Any], attrs: dict[str, Any]) -> Any:
    return reference_run(open_backend("numpy", ["plain"]), definition.name, raw, attrs)


def _guarded(run: Function, instead: Function) -> Function:
    def call(*inputs: Any, **attrs: Any) -> Any:
        try:
            return run(*inputs, **attrs)
        except CompileError as error:
            _warn_once(error)
        return instead(*inputs, **attrs)

    return call


def _guarded_update(run: Function, instead: Function) -> Function:
    def call(*inputs: Any, **attrs: Any) -> Any:
        try:
            return run(*inputs, **attrs)
        except CompileError as error:
            with contextlib.suppress(RuntimeWarning):  # other state may be written already
                _warn_once(error)
        return instead(*inputs, **attrs)

    return call


def _guarded_kernel(definition: OpDef, kernel: Kernel) -> Kernel:
    def instead(*inputs: Any, save: bool = False, **attrs: Any) -> Any:
        results = _run_plain(definition, inputs, attrs)
        return results if kernel.gradient is None else (*as_tuple(results), _NOTHING_SAVED)

    def gradient(
        saved: Any, inputs: Sequence[Any], outputs: Sequence[Any], *rest: Any, **attrs: Any
    ) -> Any:
        assert kernel.gradient is not None
        if saved is not _NOTHING_SAVED:
            try:
                return kernel.gradient(saved, inputs, outputs, *rest, **attrs)
            except CompileError as error:
                _warn_once(error)
        (cotangents, needs), plain = rest, open_backend("numpy", ["plain"])
        return reference_gradient(plain, definition.name, inputs, cotangents, needs, attrs)

    if kernel.in_place:
        return dataclasses.replace(kernel, run=_guarded_update(kernel.run, instead))
    run = _guarded(kernel.run, instead)
    return dataclasses.replace(kernel, run=run, gradient=kernel.gradient and gradient)


def _guarded_fusion(fusion: Fusion) -> Fusion:
    first, second, kernel, at = OPS[fusion.first], OPS[fusion.second], fusion.kernel, fusion.at

    def instead(*inputs: Any, **attrs: Any) -> Any:
        # No second op of these fusions has attributes.
        end = at + len(inputs) + 1 - second.rule.__code__.co_argcount
        between = _run_plain(first, inputs[at:end], attrs)
        return _run_plain(second, [*inputs[:at], between, *inputs[end:]], {})

    run = (_guarded_update if kernel.in_place else _guarded)(kernel.run, instead)
    return dataclasses.replace(fusion, kernel=dataclasses.replace(kernel, run=run))


def _guarded_formula(formula: Formula) -> Formula:
    def build(terms: Sequence[Term], dtype: np.dtype) -> Function:
        def instead(*operands: Any) -> Any:
            values = list(operands)
            for term in terms:
                values.append(term.run(*(values[at] for at in term.inputs)))
            return values[-1]

        return _guarded(formula.build(terms, dtype), instead)

    return dataclasses.replace(formula, build=build)


def with_fallback(tuned: Kernels) -> Kernels:
    """The same kernels, each of which survives a failure of the compiler."""
    kernels = Kernels()
    kernels.by_op = {name: _guarded_kernel(OPS[name], each) for name, each in tuned.by_op.items()}
    kernels.fusions = list(map(_guarded_fusion, tuned.fusions))
    kernels.formula = tuned.formula and _guarded_formula(tuned.formula)
    return kernels
