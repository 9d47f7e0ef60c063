"""Collectives on tensors. In a program each is one op, which the host runs between regions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from lodflow.distributed.ranks import job, matched_rendezvous
from lodflow_core import collectives, dispatch
from lodflow_core.base import context, one_of, override, whole_number
from lodflow_core.errors import ArgumentError, DTypeError, LoDError, ShapeError, api
from lodflow_core.ir import Kind, Op, OpDef, Scalar, SymbolicLoD, Value, symbolic_misuse
from lodflow_core.lod import LoD
from lodflow_core.plugins import Backend, current_backend
from lodflow_core.primitives import as_tensor
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import leaf

Work = Callable[..., Sequence[Any]]


def on_host(name: str, work: Work, inputs: Sequence[Any], outputs: Sequence[Value]) -> list[Any]:
    """Run `work(backend, *inputs)` now, or while tracing, append it as an op with `outputs`.

    It takes and returns eager tensors and host values.
    """

    def checked_work(backend: Backend, values: Sequence[Any]) -> Sequence[Any]:
        with override(grad_enabled=False), backend.device.session():
            backend.device.settle(())  # raise deferred errors before any data is sent
            return work(backend, *values)

    def runner(op: Op, backend: Backend) -> Callable[..., Any]:
        device, are_tensors = backend.device, [isinstance(x, Tensor) for x in op.inputs]

        def run(*raw: Any) -> list[Any]:
            pairs = zip(raw, are_tensors, strict=True)
            values = [Tensor.wrap(x, None, device) if is_tensor else x for x, is_tensor in pairs]
            results = checked_work(backend, values)
            return [x.data_on(device) if isinstance(x, Tensor) else x for x in results]

        return run

    builder = context.builder
    if builder is None:
        for value in inputs:
            if isinstance(value, Value) and value.block is not None:
                raise symbolic_misuse(value)
        return list(checked_work(current_backend(), inputs))
    definition = OpDef(name, Kind.RUNTIME, runner, runner=runner, many=True)
    builder.append(definition, [builder.lift(value) for value in inputs], {}, outputs)
    return list(outputs)


def transfer(backend: Backend, name: str, tensors: Any, *settings: Any) -> Any:
    """Call a collective's kernel on one eager tensor, or on a list of them."""
    kernel, device = collectives.find(backend, name), backend.device
    if isinstance(tensors, Tensor):
        return Tensor.wrap(kernel(tensors.data_on(device), *settings), None, device)
    arrays = kernel([x.data_on(device) for x in tensors], *settings)
    return [Tensor.wrap(array, None, device) for array in arrays]


def describe_type(dtype: np.dtype, shape: Iterable[Any]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _without_lod(op_name: str, x: Any) -> Tensor:
    x = as_tensor(op_name, x)
    if x.lod is not None:
        raise LoDError(
            f"{op_name}: the tensor has a LoD, which may differ from rank to rank.",
            fix="pass x.values, or join the ranks' sequences with all_gather.",
        )
    return x


def _elementwise(call: str, name: str, x: Tensor, *settings: Any) -> Tensor:
    if job().size == 1:
        return leaf(x)

    def work(backend: Backend, x: Tensor) -> list[Tensor]:
        matched_rendezvous(call, [describe_type(x.dtype, x.shape)])
        return transfer(backend, name, [x], *settings)

    return on_host(name, work, [x], [Tensor.spec(x.dtype, x.shape)])[0]


@api
def all_reduce(x: Any, reduction: str = "sum") -> Tensor:
    """The "sum", "max" or "min" over the ranks, element by element. No gradient flows back."""
    x = _without_lod("all_reduce", x)
    one_of("all_reduce", "reduction", reduction, ("sum", "max", "min"))
    if x.dtype.kind == "b" and reduction == "sum":
        raise DTypeError(
            "all_reduce: truth values have no sum.",
            fix="cast them to int64, or use 'max' for any and 'min' for all.",
        )
    return _elementwise(f"all_reduce({reduction})", "all_reduce", x, 1, reduction)


@api
def broadcast(x: Any, root: int = 0) -> Tensor:
    """The `x` of the rank `root`. Every rank passes one of the same type and shape."""
    x, root = _without_lod("broadcast", x), whole_number("broadcast", "root", root)
    if root >= job().size:
        raise ArgumentError(
            f"broadcast: there is no rank {root}.", fix=f"give a root from 0 to {job().size - 1}."
        )
    return _elementwise(f"broadcast(root={root})", "broadcast", x, root)


@api
def all_gather(x: Any) -> Tensor:
    """The ranks' rows [n, ...], or sequences, joined in the order of the ranks; n may differ."""
    x = as_tensor("all_gather", x)
    if x.ndim == 0:
        raise ShapeError("all_gather: a scalar has no rows to join.", fix="pass x[None].")
    if job().size == 1:
        return leaf(x)

    def work(backend: Backend, x: Tensor, lod: LoD | None) -> list[Any]:
        lengths = (
            [lod.lengths(level).tolist() for level in range(lod.depth)] if lod is not None else []
        )
        signature = [describe_type(x.dtype, ["n", *x.shape[1:]]), f"a LoD depth of {len(lengths)}"]
        counts, nests = zip(
            *matched_rendezvous("all_gather", signature, [x.shape[0], lengths]), strict=True
        )
        levels = [np.cumsum([0, *chain(*level)]) for level in zip(*nests, strict=True)]
        joined = LoD(levels) if levels else None
        rows = transfer(backend, "all_gather", x, counts)
        return [sum(counts), joined, Tensor.wrap(rows.storage, joined, rows.device)]

    count = Scalar()
    lod = SymbolicLoD(None if x.lod is None else x.lod.depth, count)
    rows = Tensor.spec(x.dtype, (count, *x.shape[1:]), None if x.lod is None else lod)
    return on_host("all_gather", work, [x, x.lod], [count, lod, rows])[-1]


def copy_from_first_rank(call: str, variables: dict[str, Variable]) -> None:
    """Give the variables of every rank the values that they have on rank 0."""
    if job().size == 1:
        return

    def work(backend: Backend) -> list[Tensor]:
        matched_rendezvous(
            call, [f"{name} {describe_type(x.dtype, x.shape)}" for name, x in variables.items()]
        )
        return transfer(backend, "broadcast", list(variables.values()), 0)

    values = on_host("broadcast", work, [], [])
    dispatch.assign_all(zip(variables.values(), values, strict=True))
