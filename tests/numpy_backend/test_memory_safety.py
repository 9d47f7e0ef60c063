"""Kernels called directly: on every layout, between unreadable pages, with bad ids and sizes."""

import itertools

import numpy as np
import pytest

import lodflow as lf
from lodflow_core.dtypes import as_dtype
from lodflow_numpy import tuned
from lodflow_numpy.tuned import arrays, casts, gemm, memory, narrow_products, products, threads
from lodflow_ops.quantized import rounded

KERNELS = {
    **tuned.KERNELS.by_op,
    **{f"{each.first}+{each.second}": each.kernel for each in tuned.KERNELS.fusions},
}
ADAM = {"beta1": 0.9, "beta2": 0.99, "epsilon": 1e-8, "weight_decay": 0.1}


def cases(data, width):
    """Inputs and attributes for every kernel, with ids that are out of range both ways."""
    new, lod = data.array, lf.LoD.from_lengths([0, 51, 1, 0, 7])
    keys, rows, key = lf.LoD.from_lengths([2, 9, 0, 0, 48]), 59, np.array([1, 2])
    ids = np.resize([3, -1, 0, 4, 5, 2**62, -(2**63), 3], rows)
    x, table, rate, step = new(rows, width), new(5, width), new(), np.array(2)
    attend = {"heads": 2, "kv_heads": 1, "causal": True, "window": (30, 0), "scale": None}
    groups = 2 if width in (8, 67) else 1
    images, maps = new(3, 2, 4, width), new(3, 6, 3, width + 1)
    filters = new(6, 2 // groups, 2, 3)
    steps = {"stride": (2, 1 + width % 2), "dilation": (1, 2), "before": (1, 3)}
    runs = np.array([[0, 1], [3, -1], [-1, -1], [2**62, 9], [2, 3]])
    values, scale = rounded(new(width, 2 * width + 1).astype("float32"))
    found = {
        "quantized_linear": ((x**5).astype("float32"), values, scale, scale),
        "dequantize": (values, scale, width),
        "dequantize_columns": (values, scale, ids, width),
        "unfold": (images, 2, 3, 3, width + 1),
        "fold": (new(2, 2, 3, 3, 3, width + 1), 4, width),
        "conv2d": (images, filters, new(6), 3, width + 1),
        "conv2d_transpose": (maps, filters, 4, width),
        "conv2d_weight_backward": (images, maps, filters),
        "pool2d": (images, runs, runs),
        "batch_norm": (images, new(2), new(2)),
        "ctc": (x, ids[:9], lod, lf.LoD.from_lengths([0, 6, 2, 1, 0])),
        **dict.fromkeys(
            ["crf_log_partition", "viterbi"], (x, new(width, width), new(width), new(width), lod)
        ),
        "gru": (new(rows, 3 * width), new(width, 3 * width), new(3 * width), table, lod),
        "lstm": (new(rows, 4 * width), new(width, 4 * width), table, table, lod),
        "update_first_gru": (
            *(new(rows, 3 * width), new(width, 2 * width), new(width, width), new(3 * width)),
            *(table, lod),
        ),
        "candidate_first_lstm": (
            *(new(rows, 4 * width), new(width, 4 * width), new(4 * width), new(3, width)),
            *(table, table, lod),
        ),
        "least_places": (new(rows, width + 3),),
        "classic_gru": (new(rows, 3 * width), new(width, 3 * width), table, lod),
        "peephole_lstm": (
            *(new(rows, 4 * width), new(width, 4 * width), new(3, width)),
            *(table, table, lod),
        ),
        "attention": (new(rows, 2 * width), x, new(rows, 3), lod, keys, key, new(7, 2)),
        "cached_attention": (new(rows, 2 * width), x, x, lod, lod, table, ids, keys, 0, 1),
        "linear": (x, new(width, width), new(width)),
        "linear+relu": (x, new(width, 3), new(3)),
        "matmul": (new(300, width), new(width, 300)),
        "take": (table, ids),
        "take+segment_sum": (table, ids, lod),
        "scatter_add": (x, ids, 5),
        "first_occurrence": (ids, 5),
        "segment_max_backward": (table, x, table, lod),
        "softmax_cross_entropy": (x, ids),
        "layer_norm": (x, new(width), new(width)),
        "rms_norm": (x, new(width)),
        "rotary": (new(rows, 4 * width), np.arange(rows), new(width)),
        "sample": (new(rows, 9 * width), np.abs(new(rows))),
        "cast": (x.astype("float32"),),
        "relu_backward": (x, x),
        "silu": (x,),
        "silu+multiply": (x, x),
        "dropout": (x, key),
        "concat": (new(2100, 2 * width), new(2100, width)),
        "check_range": (np.arange(rows), 0, rows, None),
        "uniform": (key, rows, width),
        "sgd": (x, x, rate),
        "sgd_rows": (table, ids, x, rate),
        "take+sgd_rows": (table, ids, x, ids, rate),
        "momentum": (x, x, x, rate),
        "adam": (x, x, x * x, x, rate, step),
        "adam_rows": (table, table, table * table, ids, x, rate, step),
        **dict.fromkeys(["segment_sum", "segment_max", "segment_softmax"], (x, lod)),
        **dict.fromkeys(
            ["sum", "softmax", "log_softmax", "relu", "gelu", "gelu_tanh", "erf"], (x,)
        ),
    }
    attrs = {
        **dict.fromkeys(["unfold", "fold"], steps),
        **{name: {**steps, "groups": groups} for name in found if name.startswith("conv2d")},
        "pool2d": {"mode": "max" if width % 2 else "sum"},
        "batch_norm": {"axis": 1, "epsilon": 1e-5},
        "ctc": {"blank": 0},
        "gru": {"reverse": True},
        "lstm": {"reverse": False},
        "update_first_gru": {"reverse": True, "keeps": False},
        "candidate_first_lstm": {"reverse": False},
        "least_places": {"count": 3},
        "classic_gru": {"reverse": False},
        "peephole_lstm": {"reverse": True},
        "attention": {**attend, "dropout": 0.2},
        "cached_attention": attend,
        "matmul": {"transpose_a": True, "transpose_b": True},
        "sum": {"axes": (0,)},
        "softmax_cross_entropy": {"smoothing": 0.1},
        "layer_norm": {"epsilon": 1e-5},
        "rms_norm": {"epsilon": 1e-5},
        "rotary": {"interleaved": width == 8},
        "sample": {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        "cast": {"dtype": np.dtype("float16")},
        "dropout": {"rate": 0.5},
        "concat": {"axis": 1},
        "check_range": {"report": None},
        "momentum": {"decay": 0.9, "nesterov": True},
        "adam": ADAM,
        "adam_rows": ADAM,
    }
    return {name: (inputs, attrs.get(name, {})) for name, inputs in found.items()}


def run(name, inputs, attrs, place):
    """The kernel's outputs and gradients, with each array first put through `place`."""

    def placed(values):
        return [place(x) if isinstance(x, np.ndarray) else x for x in values]

    kernel, given = KERNELS[name], placed(inputs)
    before = [np.array(x) for x in given if isinstance(x, np.ndarray)]
    if kernel.gradient is None:
        results = kernel.run(*given, **attrs)
        results = list(results) if isinstance(results, tuple) else [results]
    else:
        *results, saved = kernel.run(*given, **attrs, save=True)
        needs = [isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in inputs]
        found = kernel.gradient(saved, given, placed(results), placed(results), needs, **attrs)
        results += [x for x, needed in zip(found, needs, strict=True) if needed]
    if not kernel.in_place:
        for x, old in zip([x for x in given if isinstance(x, np.ndarray)], before, strict=True):
            np.testing.assert_array_equal(x, old)
            assert not any(np.shares_memory(x, result) for result in results)
    return results


def assert_same(found, expected, name):
    for have, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(have, want, err_msg=name, strict=True)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    result = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    result[...] = x
    return result


LAYOUTS = {
    "read-only": read_only,
    "unaligned": unaligned,
    "column-major": lambda x: x.copy("F"),
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "wide rows": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]] if x.ndim else x[()],
    "backwards": lambda x: np.flip(np.flip(x).copy()),
    "rows backwards": lambda x: x[::-1].copy()[::-1] if x.ndim else x,
}


def test_every_kernel_has_a_case(data):
    assert set(cases(data, 1)) == set(KERNELS) - {"adam_rate", "broadcast_to"}  # only NumPy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_nothing(data, layout):
    for name, case in cases(data, 21).items():
        assert_same(run(name, *case, LAYOUTS[layout]), run(name, *case, np.array), name)


@pytest.mark.parametrize("axis", [0, -1])
def test_broadcast_inputs(data, axis):
    def stretched(x):
        return np.broadcast_to(x.take([0], axis), x.shape) if x.ndim else x.copy()

    for name, case in cases(data, 21).items():
        expected = run(name, *case, lambda x: stretched(x).copy())
        assert_same(run(name, *case, stretched), expected, name)


def test_numpy_scalars(data):
    x = np.dtype(data.dtype).type(-2)
    assert KERNELS["relu"].run(x) == 0
    assert KERNELS["sgd"].run(x, x, x) == -6
    assert KERNELS["take"].run(np.array([1, x]), np.int64(1)) == x


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("width", [1, 8, 21, 67])
def test_nothing_outside_the_arrays_is_touched(data, monkeypatch, fenced, width, at_end):
    """A stray access ends the process; a read of memory that was never written gives NaN."""

    def place(x):
        result = fenced(x.shape, x.dtype, at_end)
        result[...] = x
        return result

    found = cases(data, width)
    expected = {name: run(name, *case, np.array) for name, case in found.items()}
    monkeypatch.setattr(arrays, "empty", lambda shape, dtype: fenced(shape, dtype, at_end))
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(threads.pool, "size", 3)
    for name, case in found.items():
        assert_same(run(name, *case, place), expected[name], name)


@pytest.mark.parametrize("at_end", [False, True])
def test_streamed_products(monkeypatch, fenced, at_end):
    def placed(*shape):
        result = fenced(shape, np.dtype("float32"), at_end)
        result[...] = rng.normal(size=shape)
        return result

    rng, sizes = np.random.default_rng(0), [(1, 1), (7, 16), (256, 67), (300, 24), (530, 150)]
    monkeypatch.setattr(arrays, "empty", lambda shape, dtype: fenced(shape, dtype, at_end))
    monkeypatch.setattr(gemm, "_STREAMED_COLUMNS", 128)
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)
    for rows, (depth, columns), count in itertools.product([1, 4, 5, 13, 32], sizes, [1, 3]):
        a, b, table = placed(rows, depth), placed(depth, columns), placed(columns, depth)
        bias = placed(columns)
        monkeypatch.setattr(threads.pool, "size", count)
        monkeypatch.setattr(gemm, "MAX_CACHED_BYTES", 1 << 30)
        expected = gemm.multiply(a, b, bias, relu=True)
        monkeypatch.setattr(gemm, "MAX_CACHED_BYTES", 0)
        np.testing.assert_array_equal(gemm.multiply(a, b, bias, relu=True), expected)
        np.testing.assert_allclose(gemm.multiply(a, b), a @ b.astype(float), 0, 2e-4)
        np.testing.assert_allclose(gemm.multiply(a, table.T), a @ table.T.astype(float), 0, 2e-4)


def test_an_empty_table_gives_zeros(data):
    table, ids = data.array(0, 3), np.array([0, -1, 7])
    assert not KERNELS["take"].run(table, ids).any()
    assert not KERNELS["take+segment_sum"].run(table, ids, lf.LoD([0, 3])).any()


def test_sizes_that_do_not_fit_are_refused(data):
    # A row fewer is valid in these kernels, and in these inputs.
    any_size = {
        "check_range",
        "take",
        "first_occurrence",
        "dropout",
        "uniform",
        "unfold",
        "fold",
        "pool2d",
    }
    free = {"linear", "linear+relu", "layer_norm", "rms_norm", "take+segment_sum", "sgd_rows"}
    free |= {"conv2d", "conv2d_transpose", "batch_norm"}
    free = {("matmul", 1), ("conv2d_weight_backward", 2), *((name, 0) for name in free)}
    free |= {("cached_attention", 5), ("take+sgd_rows", 0), ("take+sgd_rows", 2)}
    free |= {
        ("quantized_linear", 0),
        ("dequantize", 1),
        *(("dequantize_columns", x) for x in (1, 2)),
    }
    for name, (inputs, attrs) in cases(data, 6).items():
        for at, x in enumerate(inputs if len(inputs) > 1 and name not in any_size else ()):
            if isinstance(x, np.ndarray) and x.ndim and (name, at) not in free:
                with pytest.raises((ValueError, IndexError)):
                    run(name, [*inputs[:at], x[:-1], *inputs[at + 1 :]], attrs, np.array)


def test_memory_is_used_again_only_after_its_last_view():
    shape, dtype = (100, 1000), np.dtype("float32")
    first = arrays.empty(shape, dtype)
    address, view = first.ctypes.data, first[3:].T[::2]
    del first
    others = [arrays.empty(shape, dtype) for _ in range(20)]
    assert not any(np.shares_memory(view, other) for other in others)
    del view
    assert arrays.empty(shape, dtype).ctypes.data == address
    assert address % 64 == 0


def test_kept_memory_is_level_and_bounded():
    dtype = np.dtype("float32")
    arrays.empty((1 << 16,), dtype)
    kept = memory.kept_bytes()
    for size in range(40000, 1 << 16, 100):
        arrays.empty((size,), dtype)
    assert memory.kept_bytes() == kept
    for size in (1 << 22, 1 << 21, 1 << 26):
        alive = [arrays.empty((size,), dtype) for _ in range(40 if size < 1 << 26 else 1)]
        assert memory.kept_bytes() <= 1 << 28
        del alive


@pytest.fixture(params=[x for x in ("float16", "bfloat16") if casts.is_half(as_dtype(x))])
def dtype(request):
    """A narrow float that this processor's loops can convert."""
    return as_dtype(request.param)


def test_every_narrow_value_and_every_midpoint_is_cast_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        middles = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        near = np.concatenate([wide, middles, np.nextafter(middles, 0), [65520]], dtype="float32")
        np.testing.assert_array_equal(casts.widened(every), wide)
        np.testing.assert_array_equal(
            casts.narrowed(near, dtype).astype(float), near.astype(dtype).astype(float)
        )


def check_products(dtype, place):
    """Small whole numbers have exact sums, in any order."""
    rng = np.random.default_rng(0)
    for depth, flip in itertools.product((5, 190), (False, True)):
        a, b = (
            rng.integers(-9, 9, x).astype(float) for x in ((2, 1, 3, depth), (1, 2, depth, 180))
        )
        left, right = (place(x.astype(dtype)) for x in (a, b.mT if flip else b))
        found = products.matmul(left, right, transpose_a=False, transpose_b=flip)
        np.testing.assert_array_equal(found.astype(float), (a @ b).astype(dtype).astype(float))
    for rows, depth, columns in itertools.product((0, 1, 3, 32, 40), (0, 1, 8, 39), (1, 32, 555)):
        shapes = (rows, depth), (depth, columns), (columns,)
        a, b, bias = (rng.integers(-9, 9, shape).astype(float) for shape in shapes)
        left, right, flipped, addend = (place(x.astype(dtype)) for x in (a, b, b.T, bias))
        plain = products.matmul(left, flipped, transpose_a=False, transpose_b=True)
        for found, exact in ((products.linear(left, right, addend), a @ b + bias), (plain, a @ b)):
            assert found.dtype == dtype
            np.testing.assert_array_equal(found.astype(float), exact.astype(dtype).astype(float))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_products_in_parts_on_every_layout(dtype, layout, monkeypatch):
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 10_000)
    monkeypatch.setattr(narrow_products, "_PART", 1)
    check_products(dtype, LAYOUTS[layout])


@pytest.mark.parametrize("at_end", [False, True])
def test_narrow_products_touch_nothing_outside_their_arrays(dtype, monkeypatch, fenced, at_end):
    def place(x):
        result = fenced(x.shape, x.dtype, at_end)
        result[...] = x
        return result

    monkeypatch.setattr(arrays, "empty", lambda shape, dtype: fenced(shape, dtype, at_end))
    check_products(dtype, place)
