"""Attention on PyTorch's tensors, without work on padding."""

from __future__ import annotations

from typing import Any

from lodflow.torch._checks import checked, require_one_dtype, widened
from lodflow.torch._layouts import Batch, as_batch, is_ragged, packing_of, require_row_axes
from lodflow.torch._library import Call, Operator, Tensors
from lodflow.torch._tape import draw_seed
from lodflow_core.base import flag, override, real_number, whole_number
from lodflow_core.errors import ShapeError, api
from lodflow_ops import functional as ops
from lodflow_ops.attention import checked_window
from lodflow_ops.dropout import dropout_rate

_NAME = "attention"
_OPTIONS = (
    "int heads, int kv_heads, bool causal, int? left, int? right, float? scale, float dropout"
)


def _attend(call: Call, layouts: str, *options: Any) -> Tensors:
    """The values are query, key, value and any bias; the indices those of three, and a seed."""
    heads, kv_heads, causal, left, right, scale, dropout = options
    packings = [
        packing_of(_NAME, layout, call.values[at], call.indices[2 * at : 2 * at + 2])
        for at, layout in enumerate(layouts.split())
    ]
    with override(seeds=lambda: int(call.indices[-1])):
        mixed = ops.attention(
            *map(call.read, range(3), packings),
            heads=heads,
            kv_heads=kv_heads,
            causal=causal,
            window=None if left is None and right is None else (left, right),
            bias=call.read(3) if len(call.values) > 3 else None,
            scale=scale,
            dropout=dropout,
        )
    return [call.tape.write(mixed, packings[0])]


def _shapes(values: Tensors, indices: Any, layouts: str, heads: int, kv_heads: int, *_: Any) -> Any:
    return [(*values[0].shape[:-1], values[2].shape[-1] // kv_heads * heads)]


ATTEND = Operator(_NAME, f"str layouts, {_OPTIONS}", _attend, _shapes)


def _head_counts(batches: list[Batch], heads: Any, kv_heads: Any) -> tuple[int, int]:
    """The numbers of heads, from tensors that have an axis for them."""
    found = [batch.values.shape[-2] for batch in batches]
    if heads not in (None, found[0]) or kv_heads not in (None, found[1]) or found[1] != found[2]:
        raise ShapeError(
            f"{_NAME}: the query, key and value have {found} heads on their last axis but one, "
            f"with heads={heads} and kv_heads={kv_heads}.",
            fix="put the heads after the sequence's axis, and as many in the key as in the value.",
        )
    return found[0], found[1]


@api
def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    offsets: Any = None,
    key_offsets: Any = None,
    mask: Any = None,
    key_mask: Any = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    bias: Any = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Any:
    """Scaled dot-product attention: each query attends to the keys of its own sequence.

    Each of the three is [rows, ...] with `offsets` [batch + 1], a jagged tensor, a PackedSequence,
    or padded [batch, steps, ...] with a `mask` [batch, steps] that is true at each real item. The
    key and the value have the query's offsets or mask, unless `key_offsets` or `key_mask` is given.
    An item is [heads, width], or [heads * width] with `heads=`; the key and the value may have
    fewer, `kv_heads`. The result has the form of the query, with zeros at its padding.

    `causal`, `window`, `bias` and `scale` are those of `lodflow.ops.attention`, and count only real
    items. `dropout` always acts, so pass 0 for evaluation.
    """
    if key_offsets is None and key_mask is None and not is_ragged(key):
        key_offsets, key_mask = offsets, mask
    batches = [
        as_batch(_NAME, "the query", query, offsets, mask),
        as_batch(_NAME, "the key", key, key_offsets, key_mask),
        as_batch(_NAME, "the value", value, key_offsets, key_mask),
    ]
    roles = dict(zip(("the query", "the key", "the value"), batches, strict=True))
    tensors = {role: checked(_NAME, role, widened(x.values)) for role, x in roles.items()}
    has_heads = batches[0].values.dim() == batches[0].axes + 2
    for role, batch in roles.items():
        require_row_axes(_NAME, role, batch, *["heads"] * has_heads, "width")
    if has_heads:
        heads, kv_heads = _head_counts(batches, heads, kv_heads)
        tensors = {role: x.flatten(-2) for role, x in tensors.items()}
    heads = whole_number(_NAME, "heads", 1 if heads is None else heads, 1)
    kv_heads = whole_number(_NAME, "kv_heads", heads if kv_heads is None else kv_heads, 1)
    if bias is not None:
        tensors["the bias"] = checked(_NAME, "the bias", widened(bias))
    require_one_dtype(_NAME, tensors)
    scale = None if scale is None else real_number(_NAME, "scale", scale)
    dropout = dropout_rate(_NAME, dropout)
    (mixed,) = ATTEND(
        list(tensors.values()),
        [*(x for batch in batches for x in batch.indices), draw_seed() if dropout else None],
        " ".join([batch.layout for batch in batches]),
        *(heads, kv_heads, flag(_NAME, "causal", causal)),
        *(*(checked_window(_NAME, window) or (None, None)), scale, dropout),
    )
    return batches[0].like(mixed.unflatten(-1, (heads, -1)) if has_heads else mixed)
