"""The packed attention kernels against NumPy, on sizes around the edges of their tiles."""

import itertools

import numpy as np
import pytest
from agreement import Inputs, agree, plain

import lodflow as lf
from lodflow import nn, ops


def operands(floats, queries, keys, heads, kv_heads, width, value_width):
    shared = (floats(keys, kv_heads * each) for each in (width, value_width))
    return floats(queries, heads * width), *shared


@pytest.mark.parametrize(
    ("causal", "dropout"),
    [(False, 0.0), (True, 0.3), pytest.param(True, 0.0, marks=pytest.mark.full)],
)
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width", "value_width"),
    [
        ([3, 0, 16, 5, 17, 32], [4, 3, 32, 0, 1, 33], 2, 5, 3),
        ([67, 20], [35, 70], 1, 70, 65),
        ([18], [33], 1, 130, 260),
        ([2, 0], [0, 0], 1, 1, 1),
        ([0], [3], 2, 2, 2),
        ([9], [2], 1, 2, 0),
    ],
)
def test_tiles(cuda, floats, queries, keys, heads, width, value_width, causal, dropout):
    inputs = operands(floats, queries, keys, heads, heads, width, value_width)
    agree(cuda, lambda *x: ops.attention(*x, heads=heads, causal=causal, dropout=dropout), *inputs)


WINDOWS = [None, (0, 0), (3, 17), (40, None), (None, 2), (2**45, 2**33)]


@pytest.mark.parametrize(
    "seed", [pytest.param(at, marks=[pytest.mark.full] * (at >= 6)) for at in range(36)]
)
def test_bias_window_and_shared_heads(cuda, floats, seed):
    rng = np.random.default_rng(seed)
    queries, keys = rng.choice([0, 1, 15, 16, 17, 33, 50, 70], (2, 3)).tolist()
    heads, kv_heads = [(2, 1), (4, 2), (2, 2)][seed % 3]
    reach = [5, 0, 300, 40, 1][seed % 5]
    options = {"heads": heads, "kv_heads": kv_heads, "window": WINDOWS[seed % 6]}
    options |= {"causal": seed % 4 == 3, "dropout": 0.2 * (seed % 7 == 1)}
    inputs = operands(floats, queries, keys, heads, kv_heads, 3, 2)
    bias = floats(2 * reach + 1, heads)
    agree(cuda, lambda bias, *x: ops.attention(*x, bias=bias, **options), bias, *inputs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats(cuda, dtype):
    floats = Inputs(dtype)
    inputs = *operands(floats, [20, 3], [40, 3], 2, 1, 6, 6), floats(5, 2)
    agree(cuda, lambda q, k, v, b: ops.attention(q, k, v, heads=2, kv_heads=1, bias=b), *inputs)


@pytest.mark.parametrize("size", [1e2, 1e5])
@pytest.mark.parametrize("has_bias", [False, True])
def test_large_scores_have_the_right_gradient(cuda, size, has_bias):
    """Each query takes one value. A score that is rounded in another way would be far off."""
    floats = Inputs()
    inputs = *(floats([40, 3], 32, scale=size) for _ in "qk"), floats([40, 3], 32)
    bias = floats(7, 1).detach() if has_bias else None
    agree(cuda, lambda *x: ops.attention(*x, bias=bias), *inputs)


@pytest.mark.parametrize("window", [None, (20, 0)])
def test_the_cache(cuda, floats, window):
    steps = [[35, 0, 2], [1, 1, 1], [0, 0, 0], [17, 40, 0], [1, 1, 1]]
    inputs = [
        [operands(floats, lengths, lengths, 4, 2, 3, 3) for _ in range(2)] for lengths in steps
    ]
    options = {"heads": 4, "kv_heads": 2, "causal": True, "window": window, "bias": floats(9, 4)}
    reading, results = floats([2, 0, 19], 12), []
    for backend in (plain(), lf.use_backend(cuda)):
        cache, found = nn.KeyValueCache(2, 6, dtype=floats.dtype), []
        with backend, lf.no_grad():
            for at, (lengths, layers) in enumerate(zip(steps, inputs, strict=True)):
                if at == 3:
                    cache.select([2, 0, 0])
                for layer, past in zip(layers, cache.extend(lengths), strict=True):
                    found.append(ops.attention(*layer, past=past, **options).numpy())
            past = cache.extend([0, 0, 0])[1]
            found.append(ops.attention(reading, None, None, past=past, **options).numpy())
        results.append(np.concatenate(found))
    np.testing.assert_allclose(*results, 0, 1e-5)


def test_no_option_falls_back_to_padding(emulation):
    floats, calls = Inputs(), emulation.machine.calls
    inputs, bias = operands(floats, [3, 2], [3, 2], 2, 1, 2, 2), floats(3, 2)
    options = {"heads": 2, "kv_heads": 1, "window": (1, 1), "bias": bias}
    with lf.use_backend(emulation.open()):
        cache = nn.KeyValueCache(1, 2)
        with lf.no_grad():
            ops.attention(*inputs, past=cache.extend([3, 2])[0], **options)
            past, start = cache.extend([3, 2])[0], len(calls)
            ops.attention(*inputs, past=past, **options)
        assert set(calls[start:]) == {"upload", "attend", "put_rows"}
        start = len(calls)
        lf.grad(ops.attention(*inputs, **options).sum(), [bias, *inputs])
    assert "attend_keys_backward" in calls[start:]
    assert not {"gemm", "softmax"} & set(calls[start:])


@pytest.mark.parametrize(("width", "causal"), [*itertools.product([64, 128], [False, True])])
def test_at_full_size(cuda, floats, width, causal):
    if "emulation" in cuda.device.description:
        pytest.skip("needs a GPU: too large to emulate")
    lengths = [512, 1, 300, 77]
    inputs = *operands(floats, lengths, lengths, 12, 4, width, width), floats(257, 12)
    options = {"heads": 12, "kv_heads": 4, "causal": causal}
    agree(cuda, lambda q, k, v, bias: ops.attention(q, k, v, bias=bias, **options), *inputs)
