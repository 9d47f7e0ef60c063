"""Long sums, narrow floats, and values at the ends of a type's range."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import lodflow as lf
from lodflow import nn, ops, optim
from lodflow_conformance.comparison import (
    as_tensor,
    expect_close,
    flattened,
    in_precision,
    is_float,
)
from lodflow_conformance.expectations import expect, expect_equal
from lodflow_conformance.packed import Array, Packed, rows_of, with_values
from lodflow_conformance.records import Check

_LONG = 5000  # adding 1 to a float16 has no effect from 2048 on
_VERY_LONG = 200_000
# Tolerances, relative to the largest element of a result.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5}
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


def _near(centre: float, spread: float, *shape: int) -> Array:
    return centre + spread * np.random.default_rng(shape).uniform(-1, 1, shape)


def _rows(centre: float, spread: float, rows: int, *shape: int) -> Packed:
    return Packed(_near(centre, spread, rows, *shape), [[3, rows - 5, 0, 2]])


def _ids(limit: int, count: int) -> Array:
    return np.arange(count) % limit


def _expect_digits(label: str, actual: lf.Tensor, exact: Array, dtype: str, slack: float) -> None:
    expect_equal(actual.dtype.name, dtype)
    error, size = np.abs(actual.numpy().astype(float) - exact).max(), np.abs(exact).max()
    expect(
        error
        <= slack * _TOLERANCES[dtype] * size + float(ml_dtypes.finfo(dtype).smallest_subnormal),
        f"{label} is off by {error:.3g}, where float64 gives values of up to {size:.3g}",
    )


def _against_float64(
    call: Callable[..., Any], inputs: Callable[[], Any], dtype: str, slack: float, compiled: bool
) -> None:
    """The other cases check float64 against references, so here it can be the reference."""

    def with_gradients(*given: lf.Tensor) -> list[lf.Tensor]:
        outputs = flattened(call(*given))
        first = outputs[0].values.astype("float64").reshape(-1)
        loss = (first * ((ops.arange(first.shape[0]) % 3 + 1).astype("float64") / 4)).sum()
        return [*outputs, *lf.grad(loss, [x for x in given if x.requires_grad])]

    rounded = [in_precision(x, dtype) for x in flattened(inputs())]
    wide = [with_values(x, rows_of(x).astype(float)) if is_float(x) else x for x in rounded]
    run = lf.compile(with_gradients) if compiled else with_gradients
    found, exact = (run(*(as_tensor(x, is_float(x)) for x in xs)) for xs in (rounded, wide))
    for at, (ours, theirs) in enumerate(zip(found, exact, strict=True)):
        _expect_digits(f"result {at}, counting the gradients,", ours, theirs.numpy(), dtype, slack)


def _sums(n: int) -> dict[str, tuple[Any, ...]]:
    """Ops that sum `n` terms. Equal terms are the worst case, since their errors do not cancel."""
    tenths = partial(_rows, 0.1, 0, n, 2)
    return {
        "sum": (lambda x: (x.sum(0), x.sum(), ops.transpose(x).sum(1)), tenths),
        "sum/apart": (lambda x: x.sum((0, 2)), lambda: _near(0.1, 0, n // 2, 2, 2), 10),
        "mean": (lambda x: (x.mean(0), x.mean()), lambda: _rows(20.1, 0, n, 2)),
        "cumsum": (lambda x: ops.cumsum(x.values, 0), tenths),
        "logsumexp": (lambda x: ops.logsumexp(x, 0), lambda: _rows(9, 0.1, n, 2)),
        "sequence_pool/sum": (lambda x: ops.sequence_pool(x, "sum"), tenths),
        "sequence_pool/mean": (lambda x: ops.sequence_pool(x * 201, "mean"), tenths),
        "sequence_softmax": (lambda x: ops.sequence_softmax(x)[1], lambda: _rows(9, 0.1, n, 2)),
        "sequence_expand": (
            lambda x, like: ops.sequence_expand(x, like) * 0.1,
            lambda: (_near(1, 1, 4, 2), Packed(_ids(2, n), tenths().lengths)),
        ),
        "embedding": (
            lambda table, ids: ops.sequence_pool(ops.embedding(ids, table), "sum") * 0.1,
            lambda: (_near(0.1, 0, 3, 2), Packed(_ids(2, n), tenths().lengths)),
        ),
        "add/broadcast": (lambda x, b: (x + b) * 0.1, lambda: (tenths(), _near(1, 1, 2))),
        "linear": (
            lambda *inputs: ops.linear(*inputs) * 0.1,
            lambda: (tenths(), _near(1, 0.5, 2, 3), _near(1, 1, 3)),
            10,  # the order of a product's terms is up to a vendor's library
        ),
        "softmax": (ops.softmax, lambda: _near(9, 0.1, 2, n)),
        "log_softmax": (ops.log_softmax, lambda: _near(9, 0.1, 2, n)),
        "layer_norm": (ops.layer_norm, lambda: _near(3000, 300, 2, n)),
        "layer_norm/weights": (
            ops.layer_norm,
            lambda: (_rows(3000, 20, n // 4, 5), _near(1, 0.5, 5), _near(0, 1, 5)),
            10,
        ),
        "batch_norm": (ops.batch_norm, lambda: _rows(300, 100, n, 2)),
        "batch_norm/planes": (ops.batch_norm, lambda: _near(300, 100, 1, 2, n)),
        "cross_entropy": (ops.cross_entropy, lambda: (_near(0, 40, n, 3), _ids(3, n))),
        "cross_entropy/many_classes": (
            partial(ops.cross_entropy, ignore_index=-1, label_smoothing=0.1),
            lambda: (_near(0, 40, 2, n), _ids(3, 2)),
        ),
        "mse_loss": (ops.mse_loss, lambda: (_near(0, 300, n), _near(1, 0, n))),
        "binary_cross_entropy_with_logits": (
            ops.binary_cross_entropy_with_logits,
            lambda: (_near(0, 90, n), _near(0.5, 0.5, n)),
        ),
    }


def _recurrent(op: Callable[..., Any], gates: int, *others: Array) -> tuple[Any, ...]:
    return op, lambda: (_rows(0.5, 1, 300, 2 * gates), _near(0, 0.5, 2, 2 * gates), *others)


def _images(op: Callable[..., Any], *weights: Array) -> tuple[Any, ...]:
    return op, lambda: (_near(100, 20, 1, 2, 50, 50), *weights)


_NARROW_ONLY: dict[str, tuple[Any, ...]] = {
    "divide/by_a_count": (lambda x: x.sum() / x.shape[0], lambda: _near(0.5, 0, 70_000), 4),
    "divide/large_gradient": (
        lambda a, b: a / b * 100,
        lambda: (_near(50_000, 0, 3), _near(100, 0, 3)),
    ),
    "multiply/by_a_tiny_number": (lambda x: x * 1e-8, lambda: _near(5e4, 1e4, 3)),
    "max/ties": (lambda x: x.max() * 1000, lambda: _near(1, 0, 70_000)),
    "sigmoid": (ops.sigmoid, lambda: _near(-12, 0.5, 9)),
    "silu": (ops.silu, lambda: _near(-12, 0.5, 9)),
    "gelu_tanh": (partial(ops.gelu, approximate="tanh"), lambda: _near(-3, 0.2, 9)),
    "rms_norm": (ops.rms_norm, lambda: _near(0, 3000, 2, _LONG)),
    "normalize": (ops.normalize, lambda: _near(0, 300, 2, _LONG)),
    "rotary": (lambda x: ops.rotary(x, [4097, 3], [1.0, 0.3]), lambda: _near(0, 1, 2, 8)),
    "gelu": (ops.gelu, lambda: _near(-3, 0.2, 9)),
    "batch_norm/given_statistics": (
        lambda x, *pair: ops.batch_norm(x, statistics=pair)[0],
        lambda: (_near(3000, 20, 9, 2), _near(3000, 0, 2), _near(1e-3, 0, 2) + 50),
    ),
    "attention": (
        ops.attention,
        lambda: (_rows(0, 1, 9, 4), _rows(0, 1, _LONG, 4), _rows(50, 50, _LONG, 2)),
    ),
    "attention/large_scores": (
        lambda query, key, value: ops.attention(query.detach(), key.detach(), value),
        lambda: (_rows(200, 0.2, 40, 4), _rows(200, 0.2, 41, 4), _rows(0, 1, 41, 2)),
        10,  # scores near 80,000 have few digits to spare in float32 too
    ),
    "crf_loss": (
        ops.crf_loss,
        lambda: (_rows(300, 2, 300, 3), Packed(_ids(3, 300), [[3, 295, 0, 2]]), _near(0, 1, 3, 3)),
        4,
    ),
    "ctc_loss": (
        ops.ctc_loss,
        lambda: (_rows(0, 5, 300, 4), Packed(_ids(3, 22) + 1, [[1, 20, 0, 1]])),
    ),
    "gru": _recurrent(ops.gru, 3, _near(0, 1, 6)),
    "lstm": _recurrent(ops.lstm, 4),
    "classic_gru": _recurrent(ops.classic_gru, 3),
    "peephole_lstm": _recurrent(ops.peephole_lstm, 4, _near(0, 0.2, 3, 2)),
    "sequence_conv": (
        ops.sequence_conv,
        lambda: (_rows(1, 1, _LONG, 2), _near(1, 1, 3, 2, 2), _near(0, 1, 2)),
    ),
    "pool2d": _images(lambda x: ops.pool2d(x, "mean", 40, stride=5)),
    "adaptive_pool2d": _images(lambda x: ops.adaptive_pool2d(x, "mean", (1, 2))),
    "conv2d": _images(lambda *xs: ops.conv2d(*xs) * 0.1, _near(1, 1, 2, 2, 3, 3), _near(0, 1, 2)),
    "conv2d_transpose": _images(
        lambda *xs: ops.conv2d_transpose(*xs) * 0.1, _near(1, 1, 2, 1, 3, 3)
    ),
}


def _digit_checks(dtype: str, calls: dict[str, tuple[Any, ...]]) -> list[Check]:
    return [
        Check(
            f"precision/{name}-{'compiled' if compiled else 'eager'}-{dtype}",
            partial(_against_float64, call, inputs, dtype, slack[0] if slack else 1, compiled),
            in_sample=compiled and name in ("mean", "sequence_pool/sum", "embedding"),
        )
        for name, (call, inputs, *slack) in calls.items()
        for compiled in ((False, True) if name in ("mean", "layer_norm", "gru") else (True,))
    ]


def _sparse_update(dtype: str, count: int) -> None:
    """Each row alone is too small to change the table."""
    table = nn.Parameter(np.ones((3, 2), dtype))
    optimizer, step = optim.SGD([table], 1.0), float(ml_dtypes.finfo(dtype).eps) / 8
    train = lf.compile(lambda ids: optimizer.minimize((ops.embedding(ids, table) * step).sum()))
    train(np.ones(count, "int64"))
    expect_close("the table", table, np.array([[1] * 2, [1 - count * step] * 2, [1] * 2], dtype))


def _clipping() -> None:
    gradient = lf.tensor(np.full(_LONG, 60_000, "float16"))
    expect_close("the norm", optim.global_norm([gradient]), np.float64(6e4 * _LONG**0.5), 1e5)
    (clipped,) = optim.clip_by_global_norm([gradient], 0.1)
    expect_close("the gradient", clipped, np.full(_LONG, 0.1 / _LONG**0.5, "float16"))


def _random_normal() -> None:
    """A uniform number that is rounded up to 1 would give an infinity."""
    drawn = ops.random_normal(20_000, dtype="float16")
    expect(bool(ops.isfinite(drawn).all()), "some numbers are not finite")


def _beam_scores() -> None:
    """After a first score of -2048, float16 cannot add the others, nor tell them apart."""
    following = np.array([[-math.inf, -2048, -4000], *[[-math.inf, -0.75, -0.5]] * 2], "float16")
    ids, scores = ops.beam_search(
        lambda state, ids: (state, ops.gather(following, ids)),
        None,
        start_id=[0],
        end_id=0,
        beam_size=1,
        max_length=5,
    )
    expect_equal(ids.tolist(), [[[1, 2, 2, 2, 2]]])
    expect_equal((scores.dtype.name, scores.tolist()), ("float16", [[-2050]]))


def _in_both_modes(
    call: Callable[..., Any], inputs: Sequence[Array], wanted: Sequence[Any]
) -> None:
    for run in (call, lf.compile(call)):
        for at, pair in enumerate(zip(run(*map(as_tensor, inputs)), wanted, strict=True)):
            expect_close(f"result {at}", *pair, slack=0)


def _cast_floats(dtype: str) -> None:
    edges = [sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64, 100) for sign in (1, -1)]
    x = in_precision(np.array([math.nan, math.inf, -math.inf, -0.9, -1.5, 126.9, *edges]), dtype)

    def saturated(name: str) -> Array:
        low, high = int(np.iinfo(name).min), int(np.iinfo(name).max)
        return np.array([0 if v != v else int(min(max(v, low), high)) for v in x.tolist()], name)

    wanted = [*map(saturated, _INTEGERS), x != 0, in_precision(x.astype(float), "float16")]
    _in_both_modes(lambda x: [x.astype(to) for to in (*_INTEGERS, bool, "float16")], [x], wanted)


def _cast_to_bfloat16() -> None:
    x = np.array([257, 259, -257.01, 3.4e38, 1e-30, math.nan, -math.inf], "float32")
    wanted = np.array([256, 260, -258, math.inf, 1e-30, math.nan, -math.inf], "bfloat16")
    _in_both_modes(lambda x: [x.astype("bfloat16")], [x], [wanted])


def _cast_integers() -> None:
    x = np.array([-1, 128, -129, 256, 70_000, -(2**31) - 1, 2**40 + 5, -(2**63)])
    wanted = [np.array([v % 2**64 for v in x.tolist()], "uint64").astype(to) for to in _INTEGERS]
    wanted.append(in_precision(x.astype(float), "float16"))
    _in_both_modes(lambda x: [x.astype(to) for to in (*_INTEGERS, "float16")], [x], wanted)


def _integer_limits(dtype: str) -> None:
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    a, b = np.array([7, 0, low, high, low], dtype), np.array([0, 0, 0, 0, -1 if low else 1], dtype)
    wanted = np.array([0, 0, 0, 0, low], dtype), np.zeros(5, dtype)
    _in_both_modes(lambda a, b: (a // b, a % b), [a, b], wanted)


def _narrow_integer_sums(dtype: str) -> None:
    x = np.full(300, 1 if dtype == "bool" else np.iinfo(dtype).max, dtype)
    totals = int(x[0]) * np.arange(1, 301)

    def call(x: lf.Tensor) -> Any:
        return x.sum(), ops.cumsum(x), ops.sequence_pool(ops.with_lod(x, lf.LoD([0, 300])), "sum")

    _in_both_modes(call, [x], [totals[-1], totals, totals[-1:]])


CASES = [
    *_digit_checks("float16", {**_sums(_LONG), **_NARROW_ONLY}),
    *_digit_checks("bfloat16", {**_sums(_LONG), **_NARROW_ONLY}),
    Check("precision/sparse_update-bfloat16", partial(_sparse_update, "bfloat16", _LONG), False),
    Check("precision/cast/bfloat16_rounds_to_even", _cast_to_bfloat16, False),
    *_digit_checks("float32", _sums(_VERY_LONG)),
    Check("precision/sparse_update-float16", partial(_sparse_update, "float16", _LONG), False),
    Check("precision/sparse_update-float32", partial(_sparse_update, "float32", _VERY_LONG), False),
    Check("precision/clip_by_global_norm", _clipping, False),
    Check("precision/random_normal", _random_normal, False),
    Check("precision/beam_search", _beam_scores, False),
    *(
        Check(f"precision/cast/beyond_the_range-{x}", partial(_cast_floats, x), x == "float32")
        for x in ("float16", "bfloat16", "float32", "float64")
    ),
    Check("precision/cast/integers_wrap", _cast_integers, False),
    *(
        Check(f"precision/floor_divide/by_zero-{x}", partial(_integer_limits, x), False)
        for x in ("int8", "int32", "int64", "uint8", "uint64")
    ),
    *(
        Check(f"precision/sum/narrow_integers-{x}", partial(_narrow_integer_sums, x), False)
        for x in ("bool", "int8", "uint8", "int32")
    ),
]
