"""Initializers. Each puts the op that gives a variable its first value into a block."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentTypeError, ShapeError, api
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType, numpy_dtype, var_type

__all__ = [
    "MSRA",
    "Bilinear",
    "BilinearInitializer",
    "Constant",
    "ConstantInitializer",
    "Initializer",
    "MSRAInitializer",
    "Normal",
    "NormalInitializer",
    "NumpyArrayInitializer",
    "TruncatedNormal",
    "TruncatedNormalInitializer",
    "Uniform",
    "UniformInitializer",
    "Xavier",
    "XavierInitializer",
]

_VALUE_LISTS = {"b": "bool_values", "f": "fp32_values"}


def array_attributes(values: np.ndarray) -> dict[str, Any]:
    """The attributes of the `assign_value` op that makes `values`."""
    dtype = var_type(values.dtype)
    integers = "int64_values" if dtype == VarType.INT64 else "int32_values"
    listed = (values.view(np.uint8) if dtype == VarType.BOOL else values).reshape(-1).tolist()
    return {
        "dtype": dtype,
        "shape": list(values.shape),
        _VALUE_LISTS.get(values.dtype.kind, integers): listed,
    }


class Initializer:
    """The base class. A subclass's `__call__(var, block)` adds an op that writes `var`."""

    def __call__(self, var: Variable, block: Block) -> Any:
        raise NotImplementedError

    def _compute_fans(self, var: Variable) -> tuple[int, int]:
        """A matrix is [inputs, outputs], and a filter [outputs, inputs, ...]."""
        shape = tuple(var.shape) or (1,)
        if len(shape) <= 2:
            return shape[0], shape[-1]
        field = math.prod(shape[2:])
        return shape[1] * field, shape[0] * field


def _fill(var: Variable, block: Block, op_type: str, **attrs: Any) -> Any:
    attrs = {"shape": list(var.shape), "dtype": var.dtype, **attrs}
    if "seed" in attrs:
        attrs["seed"] = attrs["seed"] or block.program.random_seed
    return block._prepend_op(op_type, outputs={"Out": var}, attrs=attrs, stop_gradient=True)


class ConstantInitializer(Initializer):
    """Every element is `value`."""

    @api
    def __init__(self, value: float = 0.0, force_cpu: bool = False) -> None:
        try:
            self._value = float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"Constant: the value is {value!r:.60}.",
                fix="give a number, or use NumpyArrayInitializer for an array.",
            ) from None
        self._force_cpu = force_cpu

    def __call__(self, var: Variable, block: Block) -> Any:
        return _fill(var, block, "fill_constant", value=self._value, force_cpu=self._force_cpu)


class UniformInitializer(Initializer):
    """Evenly from `low` to `high`. `diag_num` elements, `diag_step` + 1 apart, are `diag_val`."""

    @api
    def __init__(
        self,
        low: float = -1.0,
        high: float = 1.0,
        seed: int = 0,
        diag_num: int = 0,
        diag_step: int = 0,
        diag_val: float = 1.0,
    ) -> None:
        self._low = real_number("Uniform", "low", low)
        self._high = real_number("Uniform", "high", high, self._low)
        self._seed = whole_number("Uniform", "seed", seed, None)
        self._diagonal = {
            "diag_num": whole_number("Uniform", "diag_num", diag_num),
            "diag_step": whole_number("Uniform", "diag_step", diag_step),
            "diag_val": real_number("Uniform", "diag_val", diag_val),
        }

    def __call__(self, var: Variable, block: Block) -> Any:
        bounds = {"min": self._low, "max": self._high}
        return _fill(var, block, "uniform_random", seed=self._seed, **bounds, **self._diagonal)


class NormalInitializer(Initializer):
    """From a normal distribution with the mean `loc` and the deviation `scale`."""

    _op_type = "gaussian_random"

    @api
    def __init__(self, loc: float = 0.0, scale: float = 1.0, seed: int = 0) -> None:
        op_name = type(self).__name__
        self._mean = real_number(op_name, "loc", loc)
        self._std_dev = real_number(op_name, "scale", scale, 0)
        self._seed = whole_number(op_name, "seed", seed, None)

    def __call__(self, var: Variable, block: Block) -> Any:
        return _fill(var, block, self._op_type, mean=self._mean, std=self._std_dev, seed=self._seed)


class TruncatedNormalInitializer(NormalInitializer):
    """As `Normal`, but never more than two deviations from the mean."""

    _op_type = "truncated_gaussian_random"


def _fan(op_name: str, name: str, given: float | None) -> float | None:
    return None if given is None else real_number(op_name, name, given, 0)


def _with_variance(fan: float, uniform: bool, seed: int) -> Initializer:
    """Numbers around 0 whose variance is 2 / `fan`."""
    fan = fan or 1  # of an empty parameter
    if uniform:
        return UniformInitializer(-math.sqrt(6 / fan), math.sqrt(6 / fan), seed)
    return NormalInitializer(0.0, math.sqrt(2 / fan), seed)


class XavierInitializer(Initializer):
    """Uniform or normal, with the variance 2 / (fan_in + fan_out). Fans follow from the shape."""

    @api
    def __init__(
        self,
        uniform: bool = True,
        fan_in: float | None = None,
        fan_out: float | None = None,
        seed: int = 0,
    ) -> None:
        self._uniform, self._seed = uniform, whole_number("Xavier", "seed", seed, None)
        self._fan_in = _fan("Xavier", "fan_in", fan_in)
        self._fan_out = _fan("Xavier", "fan_out", fan_out)

    def __call__(self, var: Variable, block: Block) -> Any:
        fans = zip((self._fan_in, self._fan_out), self._compute_fans(var), strict=True)
        total = sum(own if given is None else given for given, own in fans)
        return _with_variance(total, self._uniform, self._seed)(var, block)


class MSRAInitializer(Initializer):
    """Uniform or normal, with the variance 2 / fan_in, which suits ReLU."""

    @api
    def __init__(self, uniform: bool = True, fan_in: float | None = None, seed: int = 0) -> None:
        self._uniform, self._seed = uniform, whole_number("MSRA", "seed", seed, None)
        self._fan_in = _fan("MSRA", "fan_in", fan_in)

    def __call__(self, var: Variable, block: Block) -> Any:
        fan = self._compute_fans(var)[0] if self._fan_in is None else self._fan_in
        return _with_variance(fan, self._uniform, self._seed)(var, block)


class NumpyArrayInitializer(Initializer):
    """The elements of `value`, in the variable's type."""

    @api
    def __init__(self, value: np.ndarray) -> None:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise ArgumentTypeError(
                f"NumpyArrayInitializer: the value is {value!r:.60}.",
                fix="give a NumPy array of numbers.",
            )
        self._value = value

    def __call__(self, var: Variable, block: Block) -> Any:
        values, shape = self._value.astype(numpy_dtype(var.dtype)), tuple(var.shape)
        if [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
            raise ShapeError(
                f"NumpyArrayInitializer: the array has the shape {values.shape}, but the "
                f"parameter {var.name!r} has {shape}.",
                fix="give an array of the parameter's shape; the weight of fc is [inputs, size].",
            )
        return _fill(var, block, "assign_value", **array_attributes(values.reshape(shape)))


class BilinearInitializer(Initializer):
    """Square filters [a, b, size, size] with which `conv2d_transpose` enlarges bilinearly."""

    def __call__(self, var: Variable, block: Block) -> Any:
        shape = tuple(var.shape)
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ShapeError(
                f"Bilinear: the parameter {var.name!r} has the shape {shape}.",
                fix="use it for square filters, of shape [a, b, size, size].",
            )
        factor = math.ceil(shape[3] / 2)
        centre = (2 * factor - 1 - factor % 2) / (2 * factor)
        tent = 1 - np.abs(np.arange(shape[3]) / factor - centre)
        return NumpyArrayInitializer(np.broadcast_to(np.outer(tent, tent), shape))(var, block)


Constant, Uniform, Normal = ConstantInitializer, UniformInitializer, NormalInitializer
TruncatedNormal, Xavier = TruncatedNormalInitializer, XavierInitializer
MSRA, Bilinear = MSRAInitializer, BilinearInitializer
