"""The arrays that the JAX device holds."""

from __future__ import annotations

from typing import Any


class DeviceArray:
    """A buffer, padded at the end of any axis, and its true shape.

    The buffer is a NumPy array until XLA first needs it.
    """

    __slots__ = ("buffer", "dtype", "shape")

    def __init__(self, buffer: Any, shape: tuple[int, ...]) -> None:
        self.buffer, self.shape, self.dtype = buffer, shape, buffer.dtype
