"""Reverse-mode gradients. Rules are written in ops, so one engine serves eager and traced code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import lodflow_core as core
from lodflow_core import nan_check
from lodflow_core.context import context, override
from lodflow_core.errors import GradientError, ShapeError, api
from lodflow_core.host import require
from lodflow_core.program import Block, Cut, Op
from lodflow_core.registry import Kind, OpDef, define
from lodflow_core.tensor import Marked, Tensor
from lodflow_core.tracing import keep, leaf, mark_cut, replay, view
from lodflow_core.values import Dim, Value, same_shape

_MAX_WIDENED = 8  # slices of one value; so few are quicker to widen and add than to scatter


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A gradient that is zero outside some rows: `rows` [n, ...] are added at `ids` [n].

    An id may occur more than once, and a negative one marks a row to leave out.
    """

    ids: Tensor
    rows: Tensor
    height: Dim

    @api
    def to_dense(self) -> Tensor:
        """The whole gradient, [height, ...]."""
        return core.ops.scatter_add(self.rows, self.ids, self.height)

    __array_ufunc__ = None  # NumPy's scalars defer to the operators below

    @api
    def __add__(self, other: Any) -> Any:
        """Sparse if both are, so that gradients can be accumulated over batches."""
        if not isinstance(other, SparseRows):
            return self if isinstance(other, int) and other == 0 else self.to_dense() + other
        require(
            self.height == other.height,
            lambda: ShapeError(
                f"add: the gradients are of tables with {self.height} and {other.height} rows.",
                fix="add only gradients of one parameter.",
            ),
        )
        return accumulate(self, other)

    @api
    def __mul__(self, factor: Any) -> Any:
        is_scalar = getattr(factor, "ndim", 0) == 0 and not isinstance(factor, list | tuple)
        return replace(self, rows=self.rows * factor) if is_scalar else self.to_dense() * factor

    @api
    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    __radd__, __rmul__ = __add__, __mul__


def dense(gradient: Any) -> Any:
    return gradient.to_dense() if isinstance(gradient, SparseRows) else gradient


def accumulate(first: Any, second: Any) -> Any:
    """The sum of two gradients of one value. None stands for zero."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, SparseRows) and isinstance(second, SparseRows):
        ids = core.ops.concat([first.ids, second.ids])
        return SparseRows(ids, core.ops.concat([first.rows, second.rows]), first.height)
    if not isinstance(first, Tensor | SparseRows):
        return core.control.arrays.add_gradients(first, second)
    return core.ops.add(dense(first), dense(second))


def typed_like(gradient: Any, primal: Any) -> Any:
    """`gradient` as a dense value with the sizes and LoD of `primal`; zeros for None."""
    if not isinstance(primal, Tensor):
        return core.control.arrays.no_gradient() if gradient is None else gradient
    if gradient is None:
        return core.ops.zeros_like(primal)
    return view(dense(gradient), primal.shape, primal.lod)


def gradient_key(value: Value) -> Hashable:
    """What a value's gradient is kept under. All reads of a variable share one."""
    if value.node is not None:
        return value.node.serial, value.index
    variable = getattr(value, "variable", None)
    return id(value if variable is None else variable)


def _tracked(values: Iterable[Any]) -> list[Value]:
    return [value for value in values if isinstance(value, Value) and value.tracked]


def history(outputs: Sequence[Any]) -> list[Op]:
    """The recorded ops behind `outputs`, oldest first."""
    found: dict[int, Op] = {}
    waiting = _tracked(outputs)
    while waiting:
        op = waiting.pop().node
        if op is not None and op.serial not in found:
            found[op.serial] = op
            waiting += _tracked(op.inputs)
    return [found[serial] for serial in sorted(found)]


def leaves_of(outputs: Sequence[Any]) -> list[Value]:
    """The parameters and other sources that `outputs` were computed from."""
    values = [*outputs, *(value for op in history(outputs) for value in op.inputs)]
    return list(dict.fromkeys(value for value in _tracked(values) if value.node is None))


def passes_cut(result: Any, block: Block) -> bool:
    """Whether a gradient of `result` would meet, inside `block`, a value that is cut."""
    waiting, seen = _tracked([result]), set()
    while waiting:
        value = waiting.pop()
        if value.block is block and value.node is not None and value.node not in seen:
            if type(value.node) is Cut:
                return True
            seen.add(value.node)
            waiting += _tracked(value.node.inputs)
    return False


def second_derivative() -> GradientError:
    return GradientError(
        "The loss depends on a gradient, and lodflow has no second derivatives.",
        fix="if that gradient is meant as a constant, write gradient.detach(); else estimate it "
        "by a difference of two losses.",
    )


class Unreached(Marked):
    """The zero gradient of a source that the loss does not depend on. Optimizers pass over it."""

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
    loss: Tensor, found: Sequence[Any], sources: Sequence[Tensor], sparse: bool = False
) -> list[Any]:
    """Gradients as users get them: typed like their sources, and refusing a further gradient."""
    cut = Cut(leaves_of([loss]), second_derivative) if context.grad_enabled else None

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


def _require_unchanged(op: Op) -> None:
    if any(variable.version != version for variable, version in op.versions):
        raise GradientError(
            "A parameter has changed since this loss was computed, so its gradient would be wrong.",
            f"The parameter was used at {op.site}" if op.site else "",
            fix="compute the loss again after each update, or .detach() what is carried over.",
        )


class _Totals:
    """The gradient of each value so far. Parts that cover a few rows are joined only at the end."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Any] = {}
        self._narrow: dict[Hashable, Any] = {}  # the types of the sums that are kept in float32
        self._sparse: dict[Hashable, list[SparseRows]] = {}
        self._slices: dict[Hashable, dict[int, tuple[Tensor, list[Any]]]] = {}  # by axis
        self._slice_counts: Counter[Hashable] = Counter()
        self._kept_rows: Counter[Hashable] = Counter()

    def add(self, key: Hashable, gradient: Any) -> None:
        if isinstance(gradient, SparseRows):
            self._sparse.setdefault(key, []).append(gradient)
        else:
            self._accumulate(key, gradient)

    def _accumulate(self, key: Hashable, gradient: Any) -> None:
        total = self._sums.get(key)
        if total is not None and core.ops.precision.is_narrow(gradient := dense(gradient)):
            self._narrow[key] = gradient.dtype
            total, gradient = map(core.ops.precision.widened, (dense(total), gradient))
        self._sums[key] = accumulate(total, gradient)

    def took_slice(self, op: Op, gradient: Tensor) -> bool:
        """Keep the gradient of a `narrow` as it is, if its input has been sliced many times."""
        (x, start, size), axis, key = op.inputs, op.attrs["axis"], gradient_key(op.inputs[0])
        self._slice_counts[key] += 1
        if self._slice_counts[key] <= _MAX_WIDENED or not isinstance(size, int):
            return False
        self._slices.setdefault(key, {}).setdefault(axis, (x, []))[1].append((gradient, start))
        self._kept_rows[key] += size
        if isinstance(x.shape[axis], int) and self._kept_rows[key] > x.shape[axis]:
            self._add_slices(key)  # overlapping slices would take more memory than `x`
        return True

    def _add_slices(self, key: Hashable) -> None:
        del self._kept_rows[key]
        for axis, (x, slices) in self._slices.pop(key).items():
            self.add(key, core.control.partial_gradients.sum_of_slices(x, axis, slices))

    def get(self, key: Hashable, keep: bool) -> Any:
        if key in self._sparse:
            parts, join = self._sparse.pop(key), core.control.carried.concat_steps
            ids, rows = join([x.ids for x in parts]), join([x.rows for x in parts])
            joined = SparseRows(ids, rows, parts[0].height)
            self._accumulate(key, joined)
        if key in self._slices:
            self._add_slices(key)
        if key in self._narrow:
            self._sums[key] = core.ops.cast(self._sums[key], self._narrow.pop(key))
        return self._sums.get(key) if keep else self._sums.pop(key, None)


def backpropagate(
    outputs: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any]
) -> list[Any]:
    """The gradient at each of `sources`: a value, `SparseRows`, or None where nothing arrives."""
    wanted = {gradient_key(source) for source in sources}
    on_path, path = set(wanted), []
    for op in history(outputs):
        needs = [
            isinstance(x, Value) and x.tracked and gradient_key(x) in on_path for x in op.inputs
        ]
        if any(needs):
            path.append((op, needs))
            on_path.update((op.serial, index) for index in range(len(op.outputs)))
    totals = _Totals()

    def send(value: Any, gradient: Any) -> None:
        if gradient is not None and isinstance(value, Value) and value.tracked:
            if type(value.node) is Cut:
                if gradient_key(value) in on_path:
                    raise value.node.attrs["error"]()
                return
            if isinstance(gradient, Tensor):
                gradient = typed_like(gradient, value)
            totals.add(gradient_key(value), gradient)

    with override(grad_enabled=False):
        for output, cotangent in zip(outputs, cotangents, strict=True):
            send(output, cotangent)
        for op, needs in reversed(path):
            keys = [(op.serial, index) for index in range(len(op.outputs))]
            arrived = [totals.get(key, keep=key in wanted) for key in keys]
            if all(gradient is None for gradient in arrived):
                continue
            _require_unchanged(op)
            assert op.definition.pullback is not None
            with override(site=op.site):
                arrived = [
                    None if gradient is None else typed_like(gradient, output)
                    for gradient, output in zip(arrived, op.outputs, strict=True)
                ]
                if op.definition.name == "narrow" and totals.took_slice(op, arrived[0]):
                    continue
                pullback = nan_check.pulled_back if nan_check.is_on else op.definition.pullback
                gradients = pullback(op, arrived, needs)
                for value, gradient, needed in zip(op.inputs, gradients, needs, strict=False):
                    if needed:
                        send(value, gradient)
        return [totals.get(gradient_key(source), keep=True) for source in sources]


def pull_through(
    block: Block, arguments: Sequence[Any], needs: Sequence[bool], cotangents: Sequence[Any]
) -> list[Any]:
    """Trace `block` again and its gradient after it. Returns one entry for each argument."""
    for result, cotangent in zip(block.results, cotangents, strict=True):
        if cotangent is not None and passes_cut(result, block):
            raise second_derivative()  # replaying would turn that gradient into a constant
    with override(grad_enabled=True):
        inputs = [
            leaf(value, needed) if needed or getattr(value, "tracked", False) else value
            for value, needed in zip(arguments, needs, strict=True)
        ]
        results = replay(block, inputs)
    sources = [value for value, needed in zip(inputs, needs, strict=True) if needed]
    gradients = iter(backpropagate(results, cotangents, sources))
    return [next(gradients) if needed else None for needed in needs]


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

    def pullback(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        *outputs, saved = op.outputs
        flat = (saved, *op.inputs, *outputs, *cotangents[:-1])
        # What a kernel saved makes sense only to the backend that ran it.
        with override(backend=saved.backend or context.backend):
            gradients = iter(gradient_op(*flat, needs=tuple(needs), **op.attrs))
        return [next(gradients) if needed else None for needed in needs]

    def decorate(rule: Callable[..., Any]) -> OpDef:
        forward = define(
            name,
            Kind.COMPOUND,
            rule,
            pullback=pullback,
            gradient_op=gradient_op,
            defaults=defaults or {},
        )
        gradient_op.forward_op = forward
        return forward

    return decorate


def gradients(what: str, loss: Any, sources: Sequence[Tensor]) -> list[Any]:
    """The gradient of a scalar `loss` at each source; None where the loss does not depend on it."""
    if not isinstance(loss, Tensor):
        raise GradientError(
            f"{what}: the loss is a {type(loss).__name__}, not a tensor.",
            fix="pass the tensor itself, not the result of .item() or .numpy().",
        )
    if not all(isinstance(size, int) and size == 1 for size in loss.shape):
        raise GradientError(
            f"{what}: the loss has the shape {loss.shape}, but it must be one number.",
            fix="reduce it with .mean() or .sum().",
        )
    if context.scope is not None:
        loss = context.scope.lift(loss)
    elif loss.block is not None:
        raise core.dispatch.symbolic_misuse(loss)
    found = backpropagate([loss], [core.ops.ones_like(loss)], sources)
    if all(gradient is None for gradient in found):
        raise GradientError(
            f"{what}: the loss does not depend on any of the tensors that it is differentiated by.",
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
