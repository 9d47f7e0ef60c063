"""The device and its arrays."""

import numpy as np

from lodflow_core.backend import Device


class Buffer:
    """An array on the device. lodflow reads its `shape` and `dtype`, and nothing else.

    It is never written to, so two tensors may share one.
    """

    __slots__ = ("dtype", "memory", "shape")

    def __init__(self, values: np.typing.ArrayLike) -> None:
        self.memory = np.array(values, order="C")
        self.memory.flags.writeable = False
        self.shape, self.dtype = self.memory.shape, self.memory.dtype


class ToyDevice(Device):
    description = "a pretend accelerator"

    def from_host(self, array: np.ndarray) -> Buffer:
        return Buffer(array)

    def to_host(self, data: Buffer) -> np.ndarray:
        return data.memory

    def copy(self, data: Buffer) -> Buffer:
        return Buffer(data.memory)
