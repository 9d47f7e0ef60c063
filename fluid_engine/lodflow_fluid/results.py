"""The NumPy arrays that Fluid code is handed."""

from __future__ import annotations

from typing import Any

import numpy as np


class OneNumber(np.ndarray):
    """An array of one element that converts to a number, as in the NumPy of Fluid's day.

    A loss has the shape [1], and Fluid code writes `"%f" % loss`, which NumPy 2.4 refuses.
    """

    def _number(self) -> Any:
        return self.item() if self.size == 1 else np.asarray(self)

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else as_result(np.asarray(array))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def as_result(array: np.ndarray) -> np.ndarray:
    """`array` itself, or a `OneNumber` view if it has one element."""
    return array.view(OneNumber) if array.size == 1 and array.ndim else array
