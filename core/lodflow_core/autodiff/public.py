"""`grad`, and the checks and result types that it shares with the optimizers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lodflow_core.autodiff.backward import backpropagate, leaves_of, second_derivative, typed_like
from lodflow_core.base.thread_state import context, override
from lodflow_core.errors import GradientError, api
from lodflow_core.ir.graph import Cut
from lodflow_core.ir.values import same_shape, symbolic_misuse
from lodflow_core.primitives.creation import ones_like
from lodflow_core.primitives.rows import SparseRows
from lodflow_core.tensor import Marked, Tensor
from lodflow_core.tracing.builder import as_tuple, leaf, mark_cut


class Unreached(Marked):
    """The zero gradient of a source that the loss does not depend on. Optimizers skip it."""

    __slots__ = ()

    def _kept(self, result: Any, stays_zero: bool) -> Any:
        is_alike = isinstance(result, Tensor) and same_shape(result.shape, self.shape)
        return Unreached.of(leaf(result)) if stays_zero and is_alike else result

    def __add__(self, other: Any) -> Any:
        is_zero = isinstance(other, Unreached) or (isinstance(other, int) and other == 0)
        return self._kept(super().__add__(other), is_zero)

    def __mul__(self, factor: Any) -> Any:
        return self._kept(super().__mul__(factor), True)

    def __truediv__(self, divisor: Any) -> Any:
        return self._kept(super().__truediv__(divisor), True)

    __radd__, __rmul__ = __add__, __mul__


def published(
    loss: Any, found: Sequence[Any], sources: Sequence[Tensor], sparse: bool = False
) -> list[Any]:
    """Convert the raw gradients of `loss`, a tensor or a tuple, into results for the user.

    Each gets its source's shape and LoD, None becomes `Unreached`, and differentiating through one
    raises an error.
    """
    cut = Cut(leaves_of(as_tuple(loss)), second_derivative) if context.grad_enabled else None

    def publish(gradient: Any, source: Tensor) -> Any:
        if gradient is None:
            return Unreached.of(leaf(typed_like(None, source)))
        if sparse and isinstance(gradient, SparseRows):
            return replace(gradient, rows=publish(gradient.rows, gradient.rows))
        result = leaf(typed_like(gradient, source))
        if cut is not None:
            mark_cut(result, cut)
        return result

    with override(grad_enabled=False):
        return list(map(publish, found, sources))


def gradients(caller: str, loss: Any, sources: Sequence[Tensor]) -> list[Any]:
    """The gradient of a scalar `loss` at each source; None where the loss does not depend on it."""
    if not isinstance(loss, Tensor):
        raise GradientError(
            f"{caller}: the loss is a {type(loss).__name__}, not a tensor.",
            fix="pass the tensor itself, not the result of .item() or .numpy().",
        )
    if not all(isinstance(size, int) and size == 1 for size in loss.shape):
        raise GradientError(
            f"{caller}: the loss has the shape {loss.shape}, but it must be one number.",
            fix="reduce it with .mean() or .sum().",
        )
    if context.builder is not None:
        loss = context.builder.lift(loss)
    elif loss.block is not None:
        raise symbolic_misuse(loss)
    found = backpropagate([loss], [ones_like(loss)], sources)
    if all(gradient is None for gradient in found):
        raise GradientError(
            f"{caller}: the loss does not depend on any of the tensors that it is "
            "differentiated by.",
            fix="compute it from them, outside no_grad and without .detach(), .item() or argmax "
            "in between.",
        )
    return found


@api
def grad(loss: Tensor, sources: Any, *, sparse: bool = False) -> Any:
    """The gradient of the scalar `loss` with respect to a tensor, or to each of several.

    Each has its source's shape and LoD, and is zero if the loss does not depend on that source.
    With `sparse`, the gradient of an embedding table is `SparseRows`. Differentiating through a
    gradient is an error; `.detach()` makes it a constant.

    >>> import lodflow as lf
    >>> x = lf.tensor([1.0, 2.0], requires_grad=True)
    >>> lf.grad((x * x).sum(), x).tolist()
    [2.0, 4.0]
    """
    listed = [sources] if isinstance(sources, Tensor) else list(sources)
    for position, source in enumerate(listed):
        if not isinstance(source, Tensor) or not source.requires_grad:
            raise GradientError(
                f"grad: source {position} does not track gradients.",
                fix="make it with lodflow.tensor(..., requires_grad=True), or as an nn.Parameter.",
            )
    results = published(loss, gradients("grad", loss, listed), listed, sparse)
    return results[0] if isinstance(sources, Tensor) else results
