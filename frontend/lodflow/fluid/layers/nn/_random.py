"""Layers that draw random numbers. With a seed other than 0, every run draws the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid import framework
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import named
from lodflow.fluid.layers.tensor._creation import shape_arguments
from lodflow_core.errors import api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike, var_type

__all__ = [
    "dropout",
    "gaussian_random",
    "gaussian_random_batch_size_like",
    "randint",
    "randn",
    "randperm",
    "sampling_id",
    "uniform_random",
    "uniform_random_batch_size_like",
]


@api
def dropout(
    x: Variable,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """Zero each element of `x` with the chance `dropout_prob`.

    "downgrade_in_infer" multiplies by 1 - dropout_prob in testing; "upscale_in_train" divides by it
    in training.
    """
    helper, tracer = LayerHelper("dropout", name=name), framework._dygraph_tracer()
    if not seed and helper.main_program.random_seed:
        seed = helper.main_program.random_seed
    attrs = {
        "dropout_prob": dropout_prob,
        "is_test": is_test or (tracer is not None and not tracer._train_mode),
        "fix_seed": seed is not None,
        "seed": seed or 0,
        "dropout_implementation": dropout_implementation,
    }
    if tracer is not None:
        return helper.emit("dropout", {"X": x}, attrs)
    out, mask = helper.temporary(getattr(x, "dtype", None)), helper.temporary("uint8", True)
    helper.write("dropout", {"X": x}, {"Out": out, "Mask": mask}, attrs)
    return out


@api
def uniform_random(
    shape: Any, dtype: VarTypeLike = "float32", min: float = -1.0, max: float = 1.0, seed: int = 0
) -> Variable:
    """Numbers drawn evenly from `min` to `max`. The shape, or its sizes, may be variables."""
    helper = LayerHelper("uniform_random")
    inputs, sizes = helper.sizes("shape", shape, "ShapeTensor", "ShapeTensorList", "int64")
    attrs = {"shape": sizes, "min": min, "max": max, "seed": seed, "dtype": var_type(dtype)}
    return helper.emit("uniform_random", inputs, attrs, dtype=dtype)


def _normal(
    helper: LayerHelper, shape: Any, dtype: VarTypeLike, out: Variable | None, **attrs: Any
) -> Variable:
    inputs, sizes = shape_arguments(shape)
    attrs.update(shape=sizes, dtype=var_type(dtype))
    return helper.emit("gaussian_random", inputs, attrs, dtype=dtype, out=out)


@api
def gaussian_random(
    shape: Any, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: VarTypeLike = "float32"
) -> Variable:
    """Numbers from a normal distribution. The shape, or its sizes, may be variables."""
    return _normal(
        LayerHelper("gaussian_random"), shape, dtype, None, mean=mean, std=std, seed=seed
    )


@api
def randn(
    shape: Any,
    out: Variable | None = None,
    dtype: VarTypeLike = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Variable:
    """Numbers from the standard normal distribution. The executor's place decides the device."""
    out = _normal(
        LayerHelper("randn", name=name), shape, "float32" if dtype is None else dtype, out
    )
    out.stop_gradient = stop_gradient
    return out


def _batch_like(op_type: str, x: Variable, dtype: VarTypeLike, **attrs: Any) -> Variable:
    return LayerHelper(op_type).emit(
        op_type, {"Input": x}, {**attrs, "dtype": var_type(dtype)}, dtype=dtype
    )


@api
def uniform_random_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: VarTypeLike = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
) -> Variable:
    """`uniform_random`, whose size at `output_dim_idx` is that of `input` at `input_dim_idx`."""
    axes = {"shape": shape, "input_dim_idx": input_dim_idx, "output_dim_idx": output_dim_idx}
    op_name = "uniform_random_batch_size_like"
    return _batch_like(op_name, input, dtype, min=min, max=max, seed=seed, **axes)


@api
def gaussian_random_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: VarTypeLike = "float32",
) -> Variable:
    """`gaussian_random`, whose size at `output_dim_idx` is that of `input` at `input_dim_idx`."""
    axes = {"shape": shape, "input_dim_idx": input_dim_idx, "output_dim_idx": output_dim_idx}
    op_name = "gaussian_random_batch_size_like"
    return _batch_like(op_name, input, dtype, mean=mean, std=std, seed=seed, **axes)


@api
def randint(
    low: int,
    high: int | None = None,
    shape: Any = None,
    out: Variable | None = None,
    dtype: VarTypeLike = None,
    device: str | None = None,
    stop_gradient: bool = False,
    seed: int = 0,
    name: str | None = None,
) -> Variable:
    """Integers from `low` up to but without `high`, or from 0 up to `low`; int64 [1] by default."""
    helper, dtype = LayerHelper("randint", name=name), var_type("int64" if dtype is None else dtype)
    given = [1] if shape is None else shape
    inputs, sizes = helper.sizes("shape", given, "ShapeTensor", "ShapeTensorList", "int64")
    low, high = (0, low) if high is None else (low, high)
    attrs = {"shape": sizes, "low": low, "high": high, "seed": seed, "dtype": dtype}
    out = named(name) if out is None else out
    return helper.emit("randint", inputs, attrs, "Out", stop_gradient, dtype, out)


@api
def randperm(
    n: int,
    out: Variable | None = None,
    dtype: VarTypeLike = "int64",
    device: str | None = None,
    stop_gradient: bool = True,
    seed: int = 0,
) -> Variable:
    """The numbers from 0 to `n` - 1 in a random order."""
    attrs = {"n": n, "seed": seed, "dtype": var_type(dtype)}
    return LayerHelper("randperm").emit("randperm", {}, attrs, "Out", stop_gradient, dtype, out)


@api
def sampling_id(
    x: Variable, min: float = 0.0, max: float = 1.0, seed: int = 0, dtype: VarTypeLike = "float32"
) -> Variable:
    """For each row of chances [rows, classes], a class drawn by them: [rows].

    As in Fluid, the result is int64 whatever `dtype` declares.
    """
    attrs = {"min": min, "max": max, "seed": seed}
    return LayerHelper("sampling_id").emit("sampling_id", {"X": x}, attrs, dtype=dtype)
