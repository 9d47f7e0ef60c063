"""The CUDA kernels against NumPy, on sizes around the edges of warps, tiles and blocks."""

import ml_dtypes
import numpy as np
import pytest
from agreement import Inputs, agree, plain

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
        for backend in (plain(), lf.use_backend(cuda)):
            with backend:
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
    agree(cuda, lambda *x: ops.rms_norm(*x, epsilon=0.1), x, floats(width))
    agree(cuda, lambda x: (ops.rms_norm(x), ops.gelu(x, "tanh")), x)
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


def test_a_norm_of_one_element_has_no_gradient_under_fused_multiply_add(cuda):
    floats = Inputs()
    x, scale, g = floats(40, 1), floats(1), floats(40, 1).detach()
    with lf.use_backend(cuda):
        d_x = lf.grad((ops.layer_norm(x, scale, epsilon=1e-12) * g).sum(), x)
    assert not d_x.numpy().any()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_rotary(cuda, dtype, interleaved):
    x, positions = Inputs(dtype)(7, 3 * 10), np.array([0, 1, 2, 50, 999, 70000, 3], "int32")
    for frequencies in (0.3 ** np.arange(5, dtype=each) for each in ("float32", "float64")):
        inputs = x, lf.tensor(positions), lf.tensor(frequencies, dtype=frequencies.dtype)
        agree(cuda, lambda *x: ops.rotary(*x, interleaved=interleaved), *inputs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_products_have_float32_sums(cuda, dtype):
    floats = Inputs(dtype)
    agree(cuda, ops.matmul, floats(2, 3, 17, scale=0.3), floats(17, 5))
    layer = floats(9, 33, scale=0.2), floats(33, 7), floats(7)
    agree(cuda, lambda *x: ops.gelu(ops.linear(*x)), *layer)
    agree(cuda, lambda *x: ops.relu(ops.linear(*x)), *layer, compiled=True)
    ones = lf.tensor(np.ones((4097, 1), dtype))
    with lf.use_backend(cuda):
        assert (ones.T @ ones).item() == 4096  # a narrow sum would stop at 2048 or 256
        assert ops.linear(ones.T, ones, -4096 * ones[0]).item() == 1


@pytest.mark.parametrize(
    ("major", "precision", "dtype", "calls"),
    [
        (9, "float32", "float16", "narrow_gemm"),
        (9, "tf32", "bfloat16", "narrow_gemm"),
        (9, "tf32", "float32", "tf32_gemm"),
        (9, "tf32", "float64", "gemm"),
        (7, "tf32", "float32", "gemm"),
        (7, "float32", "bfloat16", "cast cast gemm cast"),
    ],
)
def test_what_cublas_is_asked_for(emulate, monkeypatch, major, precision, dtype, calls):
    monkeypatch.setenv("LODFLOW_CUDA_PRECISION", precision)
    emulation, x = emulate(major=major), lf.tensor(np.full((2, 2), 3, dtype), dtype=dtype)
    with lf.use_backend(emulation.open()):
        assert (x @ x).tolist() == [[18, 18]] * 2
    assert [x for x in emulation.machine.calls if "load" not in x] == calls.split()


def test_more_arrays_than_one_launch_has_addresses_for(cuda):
    floats = Inputs()
    agree(cuda, lambda x: ops.concat([x, x[:, :1]] * 80, 1), floats(2, 3).detach())
    results = []
    for backend in (plain(), lf.use_backend(cuda)):
        parameters = [lf.nn.Parameter(np.full(2, at, "float32")) for at in range(60)]
        optimizer = lf.optim.SGD(parameters, 0.25)
        with backend:
            lf.compile(lambda o, xs: o.minimize((ops.concat(xs) ** 2).sum()))(optimizer, parameters)
        results.append([x.tolist() for x in parameters])
    assert results[0] == results[1] == [[at / 2] * 2 for at in range(60)]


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
