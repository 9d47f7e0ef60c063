"""Random programs on random LoDs agree with the NumPy backend, on both sides of bucket edges."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops

WIDTH = 4
# Groups that share code as far as possible, so that most batches also run with more padding.
ROW_COUNTS = [(7, 8, 9, 1, 0), (33, 32, 31, 24, 25), (47, 48, 49), (64, 65, 63)]


def over_rows(x, mode):
    return ops.sequence_expand(ops.sequence_pool(x, mode), x)


def own_length(x):
    return ops.sequence_expand(ops.sequence_lengths(x), x)[..., None].astype(x.dtype)


def own_recurrence(x, w):
    def step(h, row, whole):
        h = ops.tanh(h @ w[:, :WIDTH] + row + ops.sequence_pool(whole, "mean") - row.mean(0))
        return h, h

    return ops.scan(step, x, ops.sequence_pool(x, "last"), context=x, reverse=True)[0]


def loop(x, w):
    def body(state):
        return state[0] + 1, ops.sin(state[1] @ w[:, :WIDTH])

    return ops.while_loop(lambda state: state[0] < x.lod.count() % 3, body, (0, x))[1]


def through_padding(x, w):
    padded = ops.sequence_pad(x, 0.5)
    mixed = ops.softmax(padded @ padded.transpose((0, 2, 1))) @ padded
    return ops.sequence_unpad(mixed.transpose((1, 0, 2)).reshape(mixed.shape), x.lod)


def with_other_lod(x, w):
    kept = ops.sequence_filter(x, x[..., 0] > 0.123)
    other = ops.sequence_concat([kept, ops.sequence_slice(x, 1, 3, clip=True)])
    return ops.attention(x, other, other, heads=2)


# Each maps [rows, WIDTH] to the same. Several turn zero padding into infinities or NaN.
STEPS = [
    lambda x, w: x / own_length(x),
    lambda x, w: x * ops.log(own_length(x) * 2),
    lambda x, w: (x - x.mean(0)) / ops.sqrt(ops.square(x - x.mean(0)).mean(0) + 1),
    lambda x, w: x + x.sum() / (x.shape[0] + 1) + ops.concat([x.values, w.T]).max(0),
    lambda x, w: x * ops.sigmoid(ops.cumsum(x.values, 0, reverse=True)),
    lambda x, w: x + over_rows(x, "max") - over_rows(x, "mean"),
    lambda x, w: x * over_rows(x, "first") + over_rows(x, "sqrt") / 4,
    lambda x, w: ops.sequence_softmax(x) + ops.sequence_reverse(x),
    lambda x, w: ops.layer_norm(ops.gelu(x @ w[:, :WIDTH]) + x, w[0, :WIDTH], epsilon=0.1),
    lambda x, w: x + ops.dropout(ops.sin(x), 0.3),
    lambda x, w: ops.gru((x @ w)[..., : 3 * WIDTH], w[:, : 3 * WIDTH], reverse=True)[0],
    lambda x, w: ops.lstm(x @ w, w, (ops.sequence_pool(x, "mean"),) * 2)[0],
    lambda x, w: ops.attention(x, x * 2, x, heads=2, causal=True, dropout=0.2),
    lambda x, w: ops.sequence_conv(x, w.reshape(4, WIDTH, WIDTH), dilation=2),
    lambda x, w: x + ops.gather(x.values, ops.argsort(x.values[:, 0] + ops.arange(x.shape[0]))),
    lambda x, w: x + ops.with_lod(x.T.reshape(-1, WIDTH), x.lod),
    lambda x, w: ops.cond(x.sum() > 0.123, lambda: x * over_rows(x, "sum"), lambda: ops.cos(x)),
    own_recurrence,
    loop,
    through_padding,
    with_other_lod,
]


def random_batch(rng, rows):
    count = rng.choice([1, 7, 8, 9, 12, 13]) if rows > 9 else rng.integers(1, 6)
    offsets = [0, *np.sort(rng.integers(0, rows + 1, count - 1)), rows]
    return lf.tensor(rng.normal(size=(rows, WIDTH)), offsets=offsets, requires_grad=True)


SAMPLE = 1  # the first len(STEPS) // 3 seeds take every step once


@pytest.mark.parametrize(
    "seed", [*range(SAMPLE), *(pytest.param(n, marks=pytest.mark.full) for n in range(SAMPLE, 28))]
)
def test_a_random_program_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    shuffled = np.random.default_rng(seed // SAMPLE).permutation(len(STEPS))
    chosen = shuffled[seed % SAMPLE :: SAMPLE]

    def program(x, w):
        y = x
        for at in chosen:
            y = STEPS[at](y, w)
        loss = ops.sin(y).mean() + ops.sequence_pool(y, "sum").mean()
        return y, loss, *lf.grad(loss, [x, w])

    compiled = lf.compile(program)
    # Each batch may cost a compilation, so the seeds that always run take only two.
    for rows in ROW_COUNTS[seed % len(ROW_COUNTS)][: 2 if seed < SAMPLE else None]:
        inputs = (
            random_batch(rng, rows),
            lf.tensor(rng.normal(size=(WIDTH, 4 * WIDTH)) / 2, requires_grad=True),
        )
        lf.seed(seed)
        with lf.use_backend("numpy", kernels=["plain"]):
            expected = program(*inputs)
        lf.seed(seed)
        with lf.use_backend("jax"):
            found = compiled(*inputs)
        for got, want in zip(found, expected, strict=True):
            assert (got.shape, got.dtype, got.lod) == (want.shape, want.dtype, want.lod)
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, equal_nan=False)
