"""The table that the modules of this package add their kernels to."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from lodflow_core.backend import BackendError, Kernels
from lodflow_core.compiler import Tensor

if numba.config.DISABLE_JIT:
    raise BackendError("NUMBA_DISABLE_JIT is set, and these kernels run only when compiled.")

KERNELS = Kernels()
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_float(first: Tensor, *rest: Any, **attrs: Any) -> bool:
    """Whether an op's first input has a type that loops are compiled for."""
    return first.dtype in (FLOAT32, FLOAT64)


def negligible(dtype: np.dtype) -> float:
    """The threshold below which a decaying value is flushed to 0, to avoid denormals."""
    return 1e-30 if dtype == FLOAT32 else 1e-290
