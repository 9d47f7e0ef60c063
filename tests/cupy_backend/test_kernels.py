"""The CUDA kernels against NumPy, on sizes around the edges of warps, tiles and blocks."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from agreement import Inputs, agree

import lodflow as lf
from lodflow import ops
from lodflow_core.primitives.rows import first_occurrence

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]
EDGES = [0, 1, 31, 32, 33, 0, 255, 257, 1000, 2]


@pytest.fixture(params=["float32", "float64"])
def floats(request):
    return Inputs(request.param)


def special_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        tiny = ml_dtypes.finfo(dtype).smallest_subnormal
        return np.array([0, -0.0, 1, -1, 2.5, -7.25, 3, tiny, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, -1, -3, limits.min, limits.max, limits.max - 1]
    return np.array([x for x in values if x >= limits.min], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pair_of_special_values(cuda, dtype):
    values = special_values(dtype)
    names = "add subtract multiply floor_divide remainder maximum minimum equal less less_equal"
    functions = [getattr(ops, name) for name in names.split()]
    for function in (*functions, lambda a, b: ops.abs(a) * ops.sign(ops.negative(b))):
        results = []
        for backend in ("numpy", cuda):
            with lf.use_backend(backend):
                results.append(function(values[:, None], values).numpy())
        np.testing.assert_array_equal(*results, err_msg=str(function), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_is_cast_moved_and_reduced(cuda, dtype):
    x = lf.tensor(np.arange(60).reshape(20, 3).astype(dtype), lengths=[7, 0, 13])
    agree(cuda, lambda x: [x.astype(other) for other in DTYPES], x)
    agree(cuda, lambda x: (x.values.T, x[:, 1:], ops.concat([x, x], 1), x[[2, 0]]), x)
    agree(cuda, lambda x: (x.max(0), x.min(1), x.sum(), x.argmax(0), ops.argsort(x, 1)), x)
    agree(cuda, lambda x: (ops.sequence_pool(x, "max"), ops.where(x > 0, x, x[:, :1])), x)
    special = lf.tensor(special_values(dtype))
    agree(cuda, lambda x: (x.max(), x.min(), x.argmax(0), ops.argsort(x)), special)


def test_random_broadcasts_transposes_and_reductions(cuda):
    inputs = Inputs("float64")
    for rank in [*range(9), *range(2, 6)]:
        shape = inputs.rng.integers(2, 4 if rank > 4 else 7, rank)
        a, b = (inputs(*np.where(inputs.rng.random(rank) < 0.4, 1, shape).tolist()) for _ in "ab")
        order = inputs.rng.permutation(rank).tolist()
        axes = order[: rank // 2 + 1]
        agree(
            cuda, lambda a, b, order=order: ops.transpose(ops.where(a > b, a * b, b), order), a, b
        )
        x = inputs(*shape.tolist())
        agree(cuda, lambda x, axes=axes: (x.T, x.sum(axes), x.max(axes)), x)


@pytest.mark.parametrize(
    "shape", [(70001,), (3, 20000), (9001, 3), (2, 2500, 9), (700, 33), (5, 0)]
)
def test_long_axes(cuda, shape):
    x, axis = Inputs("float64")(*shape), int(np.argmax(shape))
    agree(cuda, lambda x: (x.sum(axis), x.min(axis), x.argmax(axis), ops.softmax(x, axis)), x)
    agree(cuda, lambda x: ops.cumsum(x, axis), x, slack=10)


def test_a_float32_sum_of_many_segments_keeps_its_digits(cuda):
    values = np.random.default_rng(0).uniform(1, 2, 50_000).astype("float32")
    with lf.use_backend(cuda):
        sums = ops.sequence_pool(lf.tensor(values, lengths=[100] * 500), "sum").numpy()
    np.testing.assert_allclose(sums, values.reshape(500, 100).sum(1, dtype=float), 5e-7)


@pytest.mark.parametrize("shape", [(1,), (513,), (3, 1500), (40000,), (1300, 2)])
def test_sorting_is_stable(cuda, shape):
    values = np.random.default_rng(1).integers(-20, 20, shape).astype("float32")
    values[values == 3] = np.nan
    agree(cuda, lambda x: ops.argsort(x, int(np.argmax(shape))), lf.tensor(values))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (37,), (2, 5)])
def test_segments(cuda, floats, shape):
    def reduce(x):
        return *(ops.sequence_pool(x, mode) for mode in ("sum", "max")), ops.sequence_softmax(x)

    agree(cuda, reduce, floats(EDGES, *shape))
    agree(cuda, reduce, floats([2, 0, 3, 1] * 40, *shape))


@pytest.mark.parametrize(("count", "height"), [(1, 1), (600, 3), (1500, 900), (0, 4)])
def test_embedding(cuda, floats, count, height):
    ids = floats.ids([count], height)
    agree(cuda, lambda *x: ops.embedding(*x, padding_id=2), ids, floats(height, 5))
    agree(cuda, lambda ids: first_occurrence(ids.values - 1, height), ids)


@pytest.mark.parametrize(("rows", "width"), [(0, 3), (1, 1), (2500, 2), (9, 33), (3, 5000)])
def test_row_functions(cuda, floats, rows, width):
    x, labels = floats(rows, width, scale=3), floats.ids([rows], width, -1).values
    agree(cuda, lambda x: (ops.log_softmax(x), ops.gelu(x), ops.dropout(x, 0.3)), x)
    agree(cuda, lambda *x: ops.layer_norm(*x, epsilon=0.1), x, floats(width), floats(width))
    options = {"ignore_index": -1, "reduction": "none", "label_smoothing": 0.1}
    agree(cuda, lambda *x: ops.cross_entropy(*x, **options), x, labels)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7, 5), (5, 1)),
        ((3, 4, 5), (5, 6)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((4, 0), (0, 3)),
        ((1, 1),) * 2,
    ],
)
def test_products(cuda, floats, a, b):
    agree(cuda, ops.matmul, floats(*a), floats(*b))
    if len(b) == 2:
        layer = floats(*a), floats(*b), floats(b[1])
        agree(cuda, lambda *x: ops.relu(ops.linear(*x)), *layer, compiled=True)


def run_cells(gates, weight, bias, peepholes, hidden, cell, *, reverse):
    three = 3 * weight.shape[0]
    narrow = gates[:, :three], weight[:, :three]
    return (
        *ops.gru(*narrow, bias, hidden, reverse=reverse),
        *ops.classic_gru(*narrow, hidden, reverse=reverse),
        ops.lstm(gates, weight, reverse=reverse)[1][1],
        *ops.peephole_lstm(gates, weight, peepholes, (hidden, cell), reverse=reverse)[0],
    )


def check_cells(cuda, floats, lengths, size, reverse):
    weights = floats(size, 4 * size, scale=size**-0.5), floats(3 * size), floats(3, size, scale=0.3)
    inputs = floats(lengths, 4 * size), *weights, *(floats(len(lengths), size) for _ in "hc")
    agree(cuda, lambda *x: run_cells(*x, reverse=reverse), *inputs)


@pytest.mark.parametrize("large_from", [None, 1, 4])
@pytest.mark.parametrize(
    ("lengths", "size", "reverse"),
    [([3, 0, 5, 1, 5, 2, 0, 4, 4], 19, True), ([2, 1, 3] * 13, 41, False), ([1, 2], 130, False)],
)
def test_recurrent(cuda, floats, monkeypatch, lengths, size, reverse, large_from):
    """Resident, by cuBLAS, and handed from one to the other."""
    if large_from:
        recurrent = cuda.table["gru"][0].run.__globals__
        monkeypatch.setitem(recurrent, "LARGE_STEP", large_from * size * size * 3 // 2)
    check_cells(cuda, floats, lengths, size, reverse)


@pytest.mark.parametrize(("count", "size"), [(300, 128), (70, 260), (40, 1024), (3, 1100)])
def test_recurrent_at_full_size(cuda, floats, request, count, size):
    if "emulated" in request.node.name:
        pytest.skip("needs a GPU: too large to emulate")
    check_cells(cuda, floats, floats.rng.integers(0, 14, count).tolist(), size, count == 70)


@pytest.mark.parametrize(("causal", "dropout"), [*itertools.product([False, True], [0.0, 0.3])])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width", "value_width"),
    [
        ([3, 0, 16, 5, 17, 32], [4, 3, 32, 0, 1, 33], 2, 5, 3),
        ([67, 20], [35, 70], 1, 70, 65),
        ([2, 0], [0, 0], 1, 1, 1),
        ([0], [3], 2, 2, 2),
        ([9], [2], 1, 2, 0),
    ],
)
def test_attention(cuda, floats, queries, keys, heads, width, value_width, causal, dropout):
    inputs = [floats(queries, heads * width)]
    inputs += [floats(keys, heads * each) for each in (width, value_width)]
    agree(cuda, lambda *x: ops.attention(*x, heads=heads, causal=causal, dropout=dropout), *inputs)


@pytest.mark.parametrize(("lengths", "tags"), [([70, 0, 1, 33], 5), ([3, 2], 260), ([4], 1)])
def test_crf(cuda, floats, lengths, tags):
    def run(emissions, labels, *scores):
        return ops.crf_loss(emissions, labels, *scores), ops.crf_decode(emissions, *scores)

    scores = floats(tags, tags), floats(tags), floats(tags)
    agree(cuda, run, floats(lengths, tags), floats.ids(lengths, tags), *scores, slack=10)


def test_ctc(cuda, floats):
    logits, labels = floats([300, 0, 5, 2, 40], 9), floats.ids([140, 0, 0, 3, 16], 9, 1)
    agree(cuda, lambda *x: ops.ctc_loss(*x, too_short="zero") / 100, logits, labels, slack=10)


def test_convolution(cuda, floats):
    options = {"stride": (2, 1), "padding": ((1, 2), (0, 3)), "dilation": (1, 2), "groups": 2}
    agree(cuda, lambda *x: ops.conv2d(*x, **options), floats(3, 4, 9, 11), floats(6, 2, 3, 2))


@pytest.mark.parametrize("mode", ["max", "mean"])
def test_pooling(cuda, floats, mode):
    x, options = floats(2, 3, 9, 11), {"stride": (2, 1), "padding": ((4, 1), (0, 3))}
    agree(cuda, lambda x: ops.pool2d(x, mode, (3, 2), ceil_mode=True, **options), x)
    agree(cuda, lambda x: ops.adaptive_pool2d(ops.floor(x) + 0 * x, mode, (4, 13)), x)
