"""Attention's options and its cache: kernels against the decomposition and a loop, and misuse."""

import copy
import dataclasses
import tracemalloc

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops
from lodflow_conformance.cases.attention import attend
from lodflow_conformance.packed import Packed
from lodflow_core.plugins import discovery as plugins

KERNEL_SETS = {"plain": ["plain"], "tuned": ["plain", "numba"]}


@pytest.fixture(params=KERNEL_SETS)
def kernels(request):
    with lf.use_backend("numpy", kernels=KERNEL_SETS[request.param]):
        yield


def decomposing():
    """A backend that has no kernel for attention or its cache."""
    plain, names = plugins.open_backend("numpy", ["plain"]), ("attention", "cached_attention")
    table = {name: each for name, each in plain.table.items() if name not in (*names, "put_rows")}
    return lf.use_backend(dataclasses.replace(plain, table=table))


def rows(rng, lengths, width, **options):
    values = rng.normal(size=(sum(lengths), width)).astype("float32")
    return lf.tensor(values, lengths=list(lengths), **options)


def random_options(rng):
    kv_heads, sides = int(rng.integers(1, 3)), [None, 0, 1, 7, 40]
    return {
        "heads": kv_heads * int(rng.integers(1, 4)),
        "kv_heads": kv_heads,
        "causal": bool(rng.integers(2)),
        "window": (sides[rng.integers(5)], sides[rng.integers(5)]),
    }


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def no_kept_memory(monkeypatch):
    """The tuned kernels reuse blocks, which tracemalloc would not see."""
    monkeypatch.setattr("lodflow_numpy.tuned.memory.MIN_BYTES", 1 << 62)


@pytest.mark.parametrize("seed", range(16))
def test_kernels_agree_with_the_decomposition(kernels, seed):
    rng = np.random.default_rng(seed)
    options = {**random_options(rng), "dropout": 0.2 * (seed % 2)}
    queries, keys = rng.choice([0, 1, 5, 17, 70, 150], (2, 3)).tolist()
    width, value_width = rng.choice([1, 8, 21], 2).tolist()
    inputs = [
        rows(rng, queries, options["heads"] * width, requires_grad=True),
        rows(rng, keys, options["kv_heads"] * width, requires_grad=True),
        rows(rng, keys, options["kv_heads"] * value_width, requires_grad=True),
    ]
    if seed % 3:
        bias = rng.normal(size=(rng.choice([1, 9, 401]), options["heads"])).astype("float32")
        inputs.append(options.setdefault("bias", lf.tensor(bias, requires_grad=True)))

    def results():
        lf.seed(seed)
        out = ops.attention(*inputs[:3], **options)
        return [x.numpy() for x in (out, *lf.grad(ops.sin(out).sum(), inputs))]

    with decomposing():
        expected = results()
    for found, wanted in zip(results(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=3e-5 * np.abs(wanted).max(initial=1))


def decode_at_random(seed, run):
    """Random steps and selections, against attention over each sequence's whole history."""
    rng = np.random.default_rng(seed)
    options = random_options(rng)
    width, bias = 9 * options["kv_heads"], rng.normal(size=(7, options["heads"])).astype("float32")
    cache, history = nn.KeyValueCache(1, width), [np.zeros((0, 2 * width))] * 3
    step = run(
        lambda q, kv, past: ops.attention(q, *ops.split(kv, 2), bias=bias, past=past, **options)
    )
    for number in range(8):
        if number % 2:
            cache.select(chosen := rng.integers(len(history), size=rng.integers(1, 5)))
            history = [history[at] for at in chosen]
        lengths = rng.choice([0, 1, 1, 2, 4, 70], len(history)).tolist()
        query, new = rows(rng, lengths, 9 * options["heads"]), rows(rng, lengths, 2 * width)
        found = step(query, new, cache.extend(lengths)[0])
        history = list(map(np.concatenate, zip(history, new.to_arrays(), strict=True)))
        totals = [list(map(len, history))]
        keys, values = (Packed(x, totals) for x in np.split(np.concatenate(history), 2, 1))
        wanted = attend(Packed(query.numpy(), [lengths]), keys, values, bias, **options)
        np.testing.assert_allclose(found.numpy(), wanted.rows, atol=2e-5)
    assert getattr(step, "trace_count", 1) == 1


@pytest.mark.parametrize("seed", range(4))
def test_decoding(kernels, run, seed):
    decode_at_random(seed, run)


def test_decoding_without_kernels(run):
    with decomposing():
        decode_at_random(0, run)


def test_a_long_sequence_needs_no_square_of_memory(kernels, no_kept_memory):
    rng, length = np.random.default_rng(0), 2000
    bias = lf.tensor(np.ones((9, 2), "float32"), requires_grad=True)

    def train(x):
        out = ops.attention(x, x, x, heads=2, bias=bias, causal=True)
        return lf.grad(out.sum(), [x, bias])

    train(rows(rng, [3], 8, requires_grad=True))
    x = rows(rng, [length] + [3] * 30, 8, requires_grad=True)
    assert peak_bytes(lambda: train(x)) < length * length * 4 // 2


def test_a_token_costs_no_copy_of_the_cache(kernels, run, no_kept_memory):
    rng, cache = np.random.default_rng(0), nn.KeyValueCache(2, 512)

    @run
    def step(x, past):
        return [ops.attention(x, x, x, heads=4, causal=True, past=each) for each in past]

    cache.reserve(4100)
    prompt, token = rows(rng, [3000, 1000], 512), rows(rng, [1, 1], 512)
    for each in cache.extend([3000, 1000]):
        each.store(prompt, prompt)
    step(token, cache.extend([1, 1]))

    def generate():
        cache.select([0, 0])
        step(token, cache.extend([1, 1]))

    keys_of_one_layer = 3000 * 512 * 4
    assert peak_bytes(generate) < keys_of_one_layer // 6


def test_the_gradient_of_a_split_is_only_joined():
    def gradient(x):
        return lf.grad(ops.attention(*ops.split(x, [8, 4, 4]), heads=2, kv_heads=1).sum(), x)

    x = rows(np.random.default_rng(0), [3, 2], 16, requires_grad=True)
    program = str(lf.compile(gradient).trace(x))
    assert program.count("concat") == 1 and "widen" not in program


def feed(cache, lengths):
    x = rows(np.random.default_rng(0), lengths, cache.width)
    past = cache.extend(lengths)
    return [ops.attention(x, x, x, past=each) for each in past], past


def test_dropped_rows_are_used_again():
    cache = nn.KeyValueCache(1, 2)
    feed(cache, [10, 10])
    capacity = cache.capacity
    for _ in range(20):
        cache.select([0, 0])
        feed(cache, [0, 10])
    cache.clear()
    feed(cache, [capacity])
    assert (cache.capacity, cache.lengths.tolist()) == (capacity, [capacity])
    feed(cache, [1])
    assert cache.capacity == 2 * capacity


def test_one_trace_serves_other_caches():
    step = lf.compile(lambda x, past: ops.attention(x, x, x, past=past[0]))
    caches = [nn.KeyValueCache(1, 1) for _ in range(2)]
    for value in range(300):
        out = step(lf.tensor([[value % 2.0]], lengths=[1]), caches[value % 2].extend([1]))
        assert out.item() == pytest.approx(value % 2)
    assert step.trace_count == 1


def test_a_copy_has_rows_of_its_own():
    cache, one = nn.KeyValueCache(1, 1), lf.tensor([[1.0]], lengths=[1])
    cache.extend([1])[0].store(one, one)
    other, many = copy.copy(cache), lf.tensor(np.zeros((128, 1), "float32"), lengths=[128])
    other.clear()
    other.extend([128])[0].store(many, many)
    assert ops.attention(one, None, None, past=cache.extend([0])[0]).item() == 1


def test_a_layer_decodes_as_it_attends():
    layer = nn.MultiHeadAttention(8, 4, kv_heads=2, window=(2, 0))
    x, bias = rows(np.random.default_rng(0), [5, 5], 8), lf.tensor(np.eye(3, 4, dtype="float32"))
    cache = nn.KeyValueCache(1, 4)
    steps = [
        layer(ops.sequence_slice(x, at, 1), bias=bias, past=cache.extend([1, 1])[0]).numpy()
        for at in range(5)
    ]
    whole = layer(x, bias=bias).numpy()
    np.testing.assert_allclose(np.stack(steps, 1).reshape(10, 8), whole, atol=1e-6)
    cache.clear()
    layer.store(x, past=cache.extend([5, 5])[0])
    read = layer.read(x, past=cache.extend([0, 0])[0], bias=bias)
    np.testing.assert_allclose(read.numpy(), whole, atol=1e-6)


X = lf.tensor([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]])


def both_layers(x, past):
    return ops.attention(x, x, x, past=past[0]) + ops.attention(x, x, x, past=past[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, past: ops.attention(x, x, x, past=past), r"pass past\[layer\]"),
        (lambda x, past: past[2], "no layer 2"),
        (lambda x, past: past[0].store(x[:, :1], x), "the cache has 2"),
        (lambda x, past: past[0].store(*[x.astype("float64")] * 2), "float64"),
        (lambda x, past: ops.attention(x, x[::-1], x[::-1], past=past[0]), "LoDs differ"),
        (lambda x, past: ops.attention(x[:1], x, x, past=past[0]), "the cache has 2"),
        (lambda x, past: ops.attention(x, None, None, past=past[0]), "expects 3 new rows"),
        (lambda x, past: ops.attention(x, x, None, past=past[0]), "None"),
        (lambda x, past: ops.attention(x, x, x, past=past[0], dropout=0.1), "eval"),
        (lambda x, past: ops.attention(x, x, x, heads=2, kv_heads=3), "multiple of kv_heads"),
        (lambda x, past: ops.attention(x, x, x, heads=2, kv_heads=1), "2 times as wide"),
        (lambda x, past: ops.attention(x, x, x, window=3), r"\(left, right\)"),
        (lambda x, past: ops.attention(x, x, x, window=(-1, 0)), "0 or more"),
        (lambda x, past: ops.attention(x, x, x, bias=ops.zeros((2, 1))), "2 . reach . 1"),
    ],
)
def test_misuse_stores_nothing(run, call, message):
    past = nn.KeyValueCache(2, 2).extend([2, 1])
    with pytest.raises(errors.LodflowError, match=message):
        run(call)(X, past)
    assert run(both_layers)(X, past).tolist()[1] == [[10, 12]]


def test_a_past_serves_one_step(run):
    cache, step = nn.KeyValueCache(2, 2), run(both_layers)
    step(X, past := cache.extend([2, 1]))
    with pytest.raises(errors.ArgumentError, match="stored again"):
        step(X, past)
    cache.select([1, 0])
    with pytest.raises(errors.ArgumentError, match=r"stale, as cache\.select"):
        step(X, past)


def test_every_layer_must_store(run):
    cache = nn.KeyValueCache(2, 2)
    run(lambda x, past: past[0].store(x, x))(X, past := cache.extend([2, 1]))
    for call in (cache.extend, cache.select):
        with pytest.raises(errors.ArgumentError, match="layer 1 of 2 never stored"):
            call([1, 1])
    run(both_layers)(X, past)
    with pytest.raises(errors.ShapeError, match="3 lengths for a cache of 2"):
        cache.extend([1, 1, 1])
    with pytest.raises(errors.IndexRangeError, match="index 2"):
        cache.select([2])
    assert cache.lengths.tolist() == [2, 1]


def test_a_trace_cannot_capture_a_cache():
    cache = nn.KeyValueCache(2, 2)
    past = cache.extend([2, 1])
    for call in (lambda x: cache.extend([2, 1]), lambda x: both_layers(x, past)):
        with pytest.raises(errors.TraceError, match="pass `past` as an argument"):
            lf.compile(call)(X)


def test_a_gradient_through_a_cache_is_refused(run):
    x = lf.tensor(X, requires_grad=True)
    out = run(both_layers)(x, nn.KeyValueCache(2, 2).extend([2, 1]))
    with pytest.raises(errors.GradientError, match="without a cache"):
        lf.grad(out.sum(), x)
