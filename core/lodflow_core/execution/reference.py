"""Running one op on raw arrays on another backend, as the fallback of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from lodflow_core.autodiff.backward import backpropagate, typed_like
from lodflow_core.base.thread_state import override
from lodflow_core.ir.registry import OPS
from lodflow_core.plugins.kernels import Backend, Steady, bind
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import as_tuple, leaf


def _typed(x: Any, backend: Backend) -> Any:
    x = x.array if isinstance(x, Steady) else x
    x = np.asarray(x) if isinstance(x, np.generic) else x
    return Tensor.wrap(x, None, backend.device) if hasattr(x, "dtype") else x


def reference_run(backend: Backend, name: str, raw: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """What a kernel for the op `name` would return, from `backend`'s kernel or decomposition."""
    definition, inputs = OPS[name], [_typed(x, backend) for x in raw]
    with override(backend=backend, builder=None, grad_enabled=False, inside_op=True):
        if kernel := backend.find(definition, inputs, attrs):
            raw = [x.storage if isinstance(x, Tensor) else x for x in inputs]
            found = bind(kernel, definition, attrs, False)(*raw)
            return found if definition.gradient_op is None else found[:-1]  # less the residuals
        assert definition.decompose is not None
        results = definition.decompose(*inputs, **attrs)
        arrays = tuple(backend.device.copy(x.storage) for x in as_tuple(results))
        return arrays if len(arrays) > 1 else arrays[0]


def reference_gradient(
    backend: Backend,
    name: str,
    raw: Sequence[Any],
    cotangents: Sequence[Any],
    needs: Sequence[bool],
    attrs: dict[str, Any],
) -> list[Any]:
    """What a gradient kernel would return, by differentiating the op's decomposition."""
    decompose = OPS[name].decompose
    assert decompose is not None
    with override(backend=backend, builder=None, grad_enabled=True, inside_op=True):
        pairs = [(_typed(x, backend), needed) for x, needed in zip(raw, needs, strict=True)]
        inputs = [leaf(x, True) if needed else x for x, needed in pairs]
        sources, outputs = list(compress(inputs, needs)), as_tuple(decompose(*inputs, **attrs))
        found = backpropagate(outputs, [_typed(g, backend) for g in cotangents], sources)
        arrays = (typed_like(g, x).storage for g, x in zip(found, sources, strict=True))
        return [next(arrays) if needed else None for needed in needs]
