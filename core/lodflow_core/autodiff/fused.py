"""Compound ops whose backward pass is also a single op, so that a kernel can fuse it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base.thread_state import context, override
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import Kind, OpDef, define
from lodflow_core.tracing.builder import keep


def fused_compound(
    name: str, defaults: dict[str, Any] | None = None
) -> Callable[[Callable[..., Any]], OpDef]:
    """Define a compound whose gradient is one op too, `<name>_grad`, from its rule.

    A kernel supplies both. Without one, the gradient is that of the decomposition.
    """

    def gradient_rule(saved: Any, *rest: Any, needs: tuple[bool, ...], **attrs: Any) -> Any:
        return tuple(x.clone(keep) for x, needed in zip(rest, needs, strict=False) if needed)

    gradient_op = define(
        f"{name}_grad", Kind.COMPOUND, gradient_rule, many=True, defaults=defaults or {}
    )

    def vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        *outputs, saved = op.outputs
        flat = (saved, *op.inputs, *outputs, *cotangents[:-1])
        # Only the backend that ran the forward kernel can read its residuals.
        with override(backend=saved.backend or context.backend):
            gradients = iter(gradient_op(*flat, needs=tuple(needs), **op.attrs))
        return [next(gradients) if needed else None for needed in needs]

    def decorate(rule: Callable[..., Any]) -> OpDef:
        forward = define(
            name,
            Kind.COMPOUND,
            rule,
            vjp=vjp,
            gradient_op=gradient_op,
            defaults=defaults or {},
        )
        gradient_op.forward_op = forward
        return forward

    return decorate
