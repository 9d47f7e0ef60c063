"""Registering a lodflow function as a PyTorch operator, which `torch.compile` keeps whole.

Each is a pair, `lodflow::name` and `lodflow::name_backward`. The first also returns the handle of
its tape. That is only a cache: if the handle has been copied, the second computes the tape again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from lodflow.torch._layouts import Index, Packing
from lodflow.torch._tape import Tape, refuse_second_derivative
from lodflow_core.base import override
from lodflow_core.errors import user_site
from lodflow_core.tensor import Tensor

Tensors = list[torch.Tensor]


class Call:
    """The inputs of one call of an operator: `values` may have gradients, `indices` have none."""

    def __init__(self, values: Tensors, indices: Sequence[Any], needs: Sequence[bool]) -> None:
        self.values, self.indices, self._needs, self.tape = values, indices, needs, Tape()

    def read(self, position: int, packing: Packing | None = None) -> Tensor:
        """One of `values` as a lodflow tensor."""
        return self.tape.read(position, self.values[position], self._needs[position], packing)


class Operator:
    """An operator `(values, indices, *options)`, whose `options` have the given schema.

    `compute(call, *options)` returns what `call.tape.write` gives for each result, and
    `shapes(values, indices, *options)` their shapes. All have the type of the first value.
    """

    def __init__(
        self, name: str, options: str, compute: Callable[..., Tensors], shapes: Callable[..., Any]
    ) -> None:
        self._compute, self._shapes = compute, shapes
        shared = f"Tensor[] values, Tensor?[] indices, bool[] needs, {options}"

        def define(name: str, run: Any, fake: Any, arguments: str) -> Any:
            schema = f"({arguments}) -> Tensor[]"
            made = torch.library.custom_op(f"lodflow::{name}", run, mutates_args=(), schema=schema)
            made.register_fake(fake)
            return made

        self.forward = define(name, self._forward, self._fake_forward, shared)
        self.backward = define(
            f"{name}_backward",
            self._backward,
            self._fake_backward,
            f"Tensor handle, Tensor[] cotangents, bool[] used, {shared}",
        )
        self.forward.register_autograd(self._differentiate, setup_context=self._save)
        self.backward.register_autograd(refuse_second_derivative)

    def __call__(self, values: Tensors, indices: Sequence[Index], *options: Any) -> Tensors:
        needs = [torch.is_grad_enabled() and x.requires_grad for x in values]
        return self.forward(values, list(indices), needs, *options)[:-1]

    def _run(
        self, values: Tensors, indices: Any, needs: Any, *options: Any
    ) -> tuple[Tape, Tensors]:
        call = Call(values, indices, needs)
        with override(grad_enabled=any(needs), site=user_site()):  # one search serves every op
            return call.tape, self._compute(call, *options)

    def _forward(self, *arguments: Any) -> Tensors:
        tape, results = self._run(*arguments)
        return [*results, tape.handle()]

    def _fake_forward(self, values: Tensors, indices: Any, needs: Any, *options: Any) -> Tensors:
        results = map(values[0].new_empty, self._shapes(values, indices, *options))
        return [*results, values[0].new_empty(1, dtype=torch.uint8)]

    def _backward(self, handle: Any, given: Tensors, used: list[bool], *arguments: Any) -> Tensors:
        """`given` are the cotangents of the results that were `used`."""
        (values, _, needs, *_), tape, remaining = arguments, Tape.behind(handle), iter(given)
        wanted = list(compress(range(len(needs)), needs))
        if tape is None or not tape.sources.keys() >= set(wanted):
            tape = self._run(*arguments)[0]
        found = tape.gradients([next(remaining) if each else None for each in used], wanted)
        return [
            values[at].new_zeros(values[at].shape) if g is None else g
            for at, g in zip(wanted, found, strict=True)
        ]

    def _fake_backward(self, handle: Any, given: Any, used: Any, *arguments: Any) -> Tensors:
        values, _, needs, *_ = arguments
        return [x.new_empty(x.shape) for x in compress(values, needs)]

    def _save(self, ctx: Any, inputs: Any, output: Tensors) -> None:
        values, indices, _, *ctx.options = inputs
        ctx.set_materialize_grads(False)
        # The tape shares the memory of these, so PyTorch must refuse a change to one.
        ctx.save_for_backward(output[-1], *values, *indices)

    def _differentiate(self, ctx: Any, cotangents: Sequence[Index]) -> tuple[Any, ...]:
        (handle, *saved), (needs, *others) = ctx.saved_tensors, ctx.needs_input_grad
        values, indices = saved[: len(needs)], saved[len(needs) :]
        used = [g is not None for g in cotangents[:-1]]
        given = list(compress(cotangents, used))
        found = iter(self.backward(handle, given, used, values, indices, needs, *ctx.options))
        nothing = [[None] * len(each) if isinstance(each, list) else None for each in others]
        return [next(found) if needed else None for needed in needs], *nothing
