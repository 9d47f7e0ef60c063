"""Patterns of ops that share a launch, since each launch from Python costs more than a small op."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from lodflow_core.backend import Backend
from lodflow_core.compiler import Block, Kind, Op, Value, identical, split_gradient_inputs
from lodflow_cupy import scheduling
from lodflow_cupy.kernels import layer_norm, products, recurrent, reductions
from lodflow_cupy.kernels.table import FUSED, PRIMITIVES
from lodflow_cupy.launcher import FLOATS
from lodflow_cupy.memory import Array
from lodflow_cupy.scheduling import Joint

_NORMS = ("layer_norm", "rms_norm")
_MOST_PROJECTIONS = 4  # since all their results are then held at once


class _Graph:
    """A block as it stands, and who makes and reads its values."""

    def __init__(self, block: Block, backend: Backend) -> None:
        self.ops, self._backend = block.ops, backend
        self._makers = {x: op for op in block.ops for x in op.outputs}
        used = (*(x for op in block.ops for x in op.inputs), *block.results)
        self.uses = Counter(x for x in used if isinstance(x, Value))

    def is_ours(self, op: Op, *names: str) -> bool:
        """Whether the op has one of these names, and no plugin has replaced its kernel."""
        definition = op.definition
        if definition.name not in names or definition.kind is Kind.RUNTIME:
            return False
        name = (definition.forward_op or definition).name
        own = FUSED.by_op.get(name) or PRIMITIVES.by_op[name]
        return self._backend.find(definition, op.inputs, op.attrs) is own

    def maker(self, x: Any, name: str) -> Op | None:
        op = self._makers.get(x)
        return op if op and self.is_ours(op, name) else None

    def addition(self, x: Any) -> Op | None:
        """The op that adds two matrices of one shape to give `x`."""
        op = self.maker(x, "add")
        if op is None or not op.inputs[0].ndim == op.inputs[1].ndim == 2:
            return None
        return op if all(map(identical, op.inputs[0].shape, op.inputs[1].shape)) else None

    def is_weight_gradient(self, op: Op) -> bool:
        is_product = self.is_ours(op, "matmul") and op.inputs[0].ndim == 2
        return is_product and op.attrs["transpose_a"] and not op.attrs["transpose_b"]

    def side_by_side(
        self, key_of: Callable[[Op], Hashable], most: int, run: Callable[..., Sequence[Any]]
    ) -> Iterator[Joint]:
        """Joints of independent ops. `run(ops, each one's inputs)` gives all their outputs."""
        for group in scheduling.independent(self.ops, key_of, most):
            ends = list(itertools.accumulate((len(op.inputs) for op in group), initial=0))
            parts = list(itertools.starmap(slice, itertools.pairwise(ends)))
            inputs = [x for op in group for x in op.inputs]
            outputs = [x for op in group for x in op.outputs]
            yield Joint(group, inputs, outputs, partial(_in_parts, partial(run, group), parts))


def _in_parts(run: Callable[..., Any], parts: Sequence[slice], *inputs: Any) -> Sequence[Any]:
    return run([inputs[part] for part in parts])


def _needed(op: Op, gradients: Sequence[Any]) -> list[Any]:
    return list(itertools.compress(gradients, op.attrs["needs"]))


def _residual_norms(graph: _Graph) -> Iterator[Joint]:
    """A norm adds the bias of the linear layer before it, and the residual."""
    for norm in graph.ops:
        if not (graph.is_ours(norm, *_NORMS) and (add := graph.addition(norm.inputs[0]))):
            continue
        for residual, branch in (add.inputs, add.inputs[::-1]):
            if graph.uses[branch] == 1 and (linear := graph.maker(branch, "linear")):
                inputs = residual, *linear.inputs, *norm.inputs[1:]
                run = partial(layer_norm.residual_norm, **norm.attrs)
                yield Joint([linear, add, norm], inputs, [*add.outputs, *norm.outputs], run)
                break


def _norm_gradient(op: Op, *flat: Any) -> list[Any]:
    saved, *inputs, output, first, second = flat
    gradient = layer_norm.norm_gradient(saved, inputs, [output], [first, second], **op.attrs)
    return _needed(op, gradient)


def _norm_gradients(graph: _Graph) -> Iterator[Joint]:
    """A norm's gradient adds what reaches it by a branch and by the residual."""
    for op in graph.ops:
        if graph.is_ours(op, *(f"{name}_grad" for name in _NORMS)):
            *rest, g = op.inputs
            if graph.uses[g] == 1 and (add := graph.addition(g)):
                inputs = *rest, *add.inputs
                yield Joint([add, op], inputs, op.outputs, partial(_norm_gradient, op))


def _directions(graph: _Graph) -> Iterator[Joint]:
    """Two recurrent layers over one LoD run at once."""
    saving = {op for op in graph.ops if op.outputs and op.outputs[-1] in graph.uses}

    def key_of(op: Op) -> Hashable:
        if not graph.is_ours(op, *recurrent.LAYERS):
            return None
        return op.definition, id(op.inputs[-1]), op in saving

    def run(ops: Sequence[Op], calls: Sequence[Sequence[Any]]) -> list[Any]:
        layers = [(inputs, op.attrs["reverse"]) for op, inputs in zip(ops, calls, strict=True)]
        found = recurrent.run_layers(ops[0].definition.name, layers, ops[0] in saving)
        return [x for outputs in found for x in outputs]

    return graph.side_by_side(key_of, 2, run)


def _direction_gradients(graph: _Graph) -> Iterator[Joint]:
    names = [f"{name}_grad" for name in recurrent.LAYERS]

    def key_of(op: Op) -> Hashable:
        if not graph.is_ours(op, *names):
            return None
        return op.definition, id(op.inputs[len(op.attrs["needs"])])

    def run(ops: Sequence[Op], calls: Sequence[Sequence[Any]]) -> list[Any]:
        layers = []
        for op, flat in zip(ops, calls, strict=True):
            saved, _, _, cotangents = split_gradient_inputs(flat, len(op.attrs["needs"]))
            layers.append((saved, cotangents, op.attrs["needs"]))
        found = map(_needed, ops, recurrent.differentiate_layers(layers))
        return [x for gradients in found for x in gradients]

    return graph.side_by_side(key_of, 2, run)


def _projections(graph: _Graph) -> Iterator[Joint]:
    """Linear layers of one input, such as queries, keys and values, add their biases at once."""

    def key_of(op: Op) -> Hashable:
        return (
            id(op.inputs[0]) if graph.is_ours(op, "linear") and op.inputs[2] is not None else None
        )

    return graph.side_by_side(key_of, _MOST_PROJECTIONS, lambda _, calls: products.linears(calls))


def _projection_gradients(graph: _Graph) -> Iterator[Joint]:
    """The gradients of the weights of queries, keys and values are one product."""

    def key_of(op: Op) -> Hashable:
        attention = graph.is_weight_gradient(op) and graph.maker(op.inputs[1], "attention_grad")
        return (id(op.inputs[0]), attention) if attention else None

    def run(ops: Sequence[Op], calls: Sequence[Sequence[Array]]) -> list[Array]:
        return products.weight_gradients(calls[0][0], [g for _, g in calls])

    return graph.side_by_side(key_of, 3, run)


def _bias_gradients(graph: _Graph) -> Iterator[Joint]:
    """The biases' gradients wait for each other.

    That keeps each layer's gradient for longer, but it takes the place of the layer's freed input.
    """
    of_layers = {op.inputs[1] for op in graph.ops if graph.is_weight_gradient(op)}

    def key_of(op: Op) -> Hashable:
        is_sum = graph.is_ours(op, "sum") and op.inputs[0] in of_layers
        if is_sum and tuple(op.attrs["axes"]) == (0,) and op.inputs[0].dtype in FLOATS:
            return op.inputs[0].dtype.name
        return None

    def run(ops: Sequence[Op], calls: Sequence[Sequence[Array]]) -> list[Array]:
        return [x.reshape(1, len(x)) for x in reductions.sum_each([g for (g,) in calls])]

    return graph.side_by_side(key_of, reductions.MOST_SUMS, run)


_RULES = (
    *(_directions, _direction_gradients, _residual_norms, _norm_gradients),
    *(_projections, _bias_gradients, _projection_gradients),
)


def _rewrite(block: Block, backend: Backend) -> None:
    scheduling.drop_views(block)
    for rule in _RULES:
        scheduling.join(block, rule(_Graph(block, backend)))


FUSED.rewrites.append(_rewrite)
