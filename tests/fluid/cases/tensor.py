"""Dense tensor operations: arithmetic, reductions, shape changes, indexing and constants."""

import numpy as np


def real(t, name, *shape, **bounds):
    return t.input(name, t.rand(*shape, **bounds), grad=True)


def fixed(t, name, *shape, **bounds):
    """Like `real`, but every dimension is known when the program is built."""
    return t.input(name, t.rand(*shape, **bounds), grad=True, shape=list(shape))


def backward_all(t, **outputs):
    """Every output, and the gradients of a differently weighted sum of them."""
    L = t.layers
    parts = [
        L.reduce_sum(L.sin(outputs[k])) * (0.01 * (i + 1)) for i, k in enumerate(sorted(outputs))
    ]
    return t.backward(L.sums(parts), **outputs)


def case_add_on_middle_axis(t):
    x, y = real(t, "x", 2, 3, 4), fixed(t, "y", 3)
    return t.backward(t.layers.elementwise_add(x, y, axis=1, act="tanh"))


def case_mul_with_trailing_one_on_axis_zero(t):
    x, y = real(t, "x", 4, 3, 2), real(t, "y", 4, 1)
    return t.backward(t.layers.elementwise_mul(x, y, axis=0))


def case_sub_div_default_axis(t):
    x, y = real(t, "x", 2, 3, 4), fixed(t, "y", 3, 4, low=0.5, high=2.0)
    return backward_all(t, sub=t.layers.elementwise_sub(x, y), div=t.layers.elementwise_div(x, y))


def case_broadcast_both_sides(t):
    x, y = fixed(t, "x", 2, 1, 4), fixed(t, "y", 2, 3, 1)
    return backward_all(t, add=t.layers.elementwise_add(x, y), mul=t.layers.elementwise_mul(x, y))


def case_max_min_pow(t):
    L = t.layers
    x, y = real(t, "x", 3, 4, low=0.3, high=1.5), fixed(t, "y", 4, low=0.3, high=1.5)
    return backward_all(
        t, hi=L.elementwise_max(x, y), lo=L.elementwise_min(x, y), power=L.elementwise_pow(x, y)
    )


def case_integer_arithmetic(t):
    L = t.layers
    x, y = t.input("x", t.ints(50, 3, 4)), t.input("y", t.ints(7, 3, 4, low=1))
    return t.forward(
        mod=L.elementwise_mod(x, y), floor=L.elementwise_floordiv(x, y), mixed=x * y - x + 3
    )


def case_operators(t):
    x, y = real(t, "x", 3, 4), real(t, "y", 3, 4, low=0.5, high=2.0)
    return backward_all(t, a=(x + y) * x - x / y, b=2.0 - x * 3, c=1.0 / y + y**2, d=-x / 4)


def case_comparison_operators(t):
    x, y = t.input("x", t.ints(3, 3, 4)), t.input("y", t.ints(3, 3, 4))
    z = t.input("z", t.rand(3, 4))
    return t.forward(
        lt=x < y,
        ge=x >= y,
        eq=x == y,
        ne=x != y,
        positive=z > 0.0,
        flags=(z <= 0.25).astype("float32"),
    )


def case_variable_slicing(t):
    x = fixed(t, "x", 4, 5, 3)
    return backward_all(
        t, row=x[1], block=x[1:3, :2], last=x[:, -1], flipped=x[:, ::-1], tail=x[:, 2:, 1]
    )


def case_matmul_batched(t):
    x, y, w = real(t, "x", 2, 3, 4), real(t, "y", 2, 5, 4), fixed(t, "w", 4, 2)
    scores = t.layers.matmul(x, y, transpose_y=True, alpha=0.5)
    return backward_all(t, scores=scores, projected=t.layers.matmul(x, w))


def case_matmul_vectors(t):
    m, u, v = fixed(t, "m", 3, 4), fixed(t, "u", 4), fixed(t, "v", 4)
    return backward_all(t, dot=t.layers.matmul(u, v), image=t.layers.matmul(m, v))


def case_mul_flattens(t):
    x, y = real(t, "x", 2, 3, 4), fixed(t, "y", 12, 5)
    w = fixed(t, "w", 4, 2)
    return backward_all(t, one=t.layers.mul(x, y), two=t.layers.mul(x, w, x_num_col_dims=2))


def case_full_reductions_have_shape_one(t):
    L, x = t.layers, real(t, "x", 2, 3, low=0.5, high=1.5)
    return backward_all(
        t,
        total=L.reduce_sum(x),
        average=L.reduce_mean(x),
        mean=L.mean(x),
        hi=L.reduce_max(x),
        product=L.reduce_prod(x),
    )


def case_reductions_along_axes(t):
    L, x = t.layers, real(t, "x", 2, 3, 4)
    return backward_all(
        t,
        total=L.reduce_sum(x, dim=[0, 2]),
        average=L.reduce_mean(x, dim=-1, keep_dim=True),
        hi=L.reduce_max(x, dim=1),
        lo=L.reduce_min(x, dim=0, keep_dim=True),
    )


def case_common_activations(t):
    x = real(t, "x", 3, 5, low=-3.0, high=3.0)
    names = "relu sigmoid tanh gelu softplus softsign logsigmoid abs square exp".split()
    return backward_all(t, **{n: getattr(t.layers, n)(x) for n in names})


def case_activation_defaults(t):
    x = real(t, "x", 4, 5, low=-8.0, high=8.0)
    names = "leaky_relu elu relu6 swish hard_sigmoid hard_swish stanh brelu soft_relu selu".split()
    names += "tanh_shrink softshrink hard_shrink thresholded_relu cos atan erf".split()
    return backward_all(t, **{n: getattr(t.layers, n)(x) for n in names})


def case_unary_math(t):
    L, x = t.layers, real(t, "x", 3, 4, low=0.4, high=3.0)
    return backward_all(
        t,
        log=L.log(x),
        sqrt=L.sqrt(x),
        rsqrt=L.rsqrt(x),
        inverse=L.reciprocal(x),
        power=L.pow(x, 1.5),
    )


def case_rounding(t):
    L, x = (
        t.layers,
        t.input("x", np.array([[-2.5, -1.2, -0.5, 0.0], [0.5, 1.5, 2.5, 2.7]], "float32")),
    )
    return t.forward(floor=L.floor(x), ceil=L.ceil(x), nearest=L.round(x), sign=L.sign(x))


def case_scale_and_clip(t):
    L, x = t.layers, real(t, "x", 3, 4)
    return backward_all(
        t,
        after=L.scale(x, 2.0, 0.5),
        before=L.scale(x, 2.0, 0.5, bias_after_scale=False),
        clipped=L.clip(x, -0.3, 0.6),
    )


def case_cast(t):
    L, x = t.layers, t.input("x", t.rand(3, 4, low=-4.0, high=4.0))
    whole = L.cast(x, "int64")
    return t.forward(
        whole=whole, small=L.cast(x, "int32"), wide=L.cast(x, "float64"), flag=L.cast(whole, "bool")
    )


def case_concat_and_split(t):
    L = t.layers
    joined = L.concat([real(t, "x", 3, 2), real(t, "y", 3, 4)], axis=1)
    first, _, third = L.split(joined, 3)
    head, rest = L.split(joined, [1, 5], dim=1)
    return backward_all(t, joined=joined, first=first, third=third, head=head, rest=rest)


def case_stack_and_unstack(t):
    stacked = t.layers.stack([real(t, "x", 2, 3), real(t, "y", 2, 3)], axis=1)
    a, b, c = t.layers.unstack(stacked, axis=2)
    return backward_all(t, stacked=stacked, a=a, b=b, c=c)


def case_reshape_and_transpose(t):
    L, x = t.layers, real(t, "x", 2, 3, 4)
    heads = L.transpose(L.reshape(x, [0, 0, 2, 2]), [0, 2, 1, 3])
    return backward_all(t, heads=heads, rows=L.reshape(heads, [-1, 6]), kept=L.reshape(x, [0, -1]))


def case_squeeze_unsqueeze_flatten(t):
    L, x = t.layers, real(t, "x", 2, 1, 3, 1)
    return backward_all(
        t,
        one=L.squeeze(x, [1]),
        every=L.squeeze(x, []),
        wider=L.unsqueeze(x, [0, 2]),
        flat=L.flatten(x, axis=3),
    )


def case_slice_and_expand(t):
    L, x = t.layers, real(t, "x", 3, 4, 2)
    part = L.slice(x, axes=[0, 1], starts=[1, -3], ends=[1000, -1])
    return backward_all(t, part=part, tiled=L.expand(part, [2, 1, 3]))


def case_gather(t):
    x = real(t, "x", 5, 3)
    rows = t.input("rows", np.array([4, 0, 2], "int64"))
    pairs = t.input("pairs", np.array([[0, 2], [3, 1], [0, 2]], "int32"))
    return backward_all(t, picked=t.layers.gather(x, rows), cells=t.layers.gather_nd(x, pairs))


def case_scatter(t):
    L, x, new = t.layers, t.input("x", t.rand(5, 2)), t.input("new", t.rand(3, 2))
    distinct = t.input("distinct", np.array([3, 0, 1], "int64"))
    repeated = t.input("repeated", np.array([2, 4, 2], "int64"))
    return t.forward(
        replaced=L.scatter(x, distinct, new), summed=L.scatter(x, repeated, new, overwrite=False)
    )


def case_pad(t):
    x, image = real(t, "x", 2, 3), real(t, "image", 2, 1, 2, 3)
    return backward_all(
        t,
        plain=t.layers.pad(x, [1, 0, 0, 2], 0.5),
        edge=t.layers.pad2d(image, [1, 1, 0, 2], "edge"),
    )


def case_one_hot_versions(t):
    ids = t.input("ids", t.ints(5, 4, 1))
    return t.forward(replaces_axis=t.layers.one_hot(ids, 5), appends_axis=t.fluid.one_hot(ids, 5))


def case_topk_argmax_argsort(t):
    L, x = t.layers, t.input("x", t.rand(3, 5))
    values, indices = L.topk(x, 2)
    ordered, order = L.argsort(x)
    return t.forward(
        values=values,
        indices=indices,
        ordered=ordered,
        order=order,
        hi=L.argmax(x),
        lo=L.argmin(x, 1),
    )


def case_cumsum(t):
    L, x = t.layers, real(t, "x", 3, 4)
    return backward_all(
        t,
        plain=L.cumsum(x),
        down=L.cumsum(x, axis=0),
        rest=L.cumsum(x, exclusive=True, reverse=True),
    )


def case_constants(t):
    L, x = t.layers, t.input("x", t.rand(3, 2))
    return t.forward(
        filled=L.fill_constant([2, 3], "int64", 7),
        per_row=L.fill_constant_batch_size_like(x, [-1, 4], "float32", 0.25),
        ones=L.ones([2], "float64"),
        zeros=L.zeros_like(x),
        matching=L.ones_like(x),
        table=L.assign(np.arange(6, dtype="int32").reshape(2, 3)),
        copy=L.assign(x),
        steps=L.range(1, 10, 4, "int32"),
    )


def case_shapes_at_build_and_run_time(t):
    L, x = t.layers, t.input("x", t.rand(3, 4, 2))
    size = L.shape(x)
    built = [L.reshape(x, [0, 8]).shape, L.reduce_sum(x, dim=1).shape, L.flatten(x).shape]
    results = t.forward(
        size=size,
        folded=L.reshape(x, [size[0] * 2, 4]),
        filled=L.fill_constant([size[0], 2], "float32", 1),
    )
    return dict(results, built=[list(s) for s in built])


def case_logical(t):
    L, a, b = t.layers, t.input("a", t.rand(3, 4) > 0), t.input("b", t.rand(3, 4) > 0)
    return t.forward(
        both=L.logical_and(a, b),
        either=L.logical_or(a, b),
        differ=L.logical_xor(a, b),
        flipped=L.logical_not(a),
        some=L.reduce_any(a, dim=0),
        every=L.reduce_all(a),
        positions=L.where(a),
    )


def case_int64_beyond_32_bits(t):
    L, x = t.layers, t.input("x", t.ints(1000, 3, 2) + 2**40)
    y = t.input("y", t.ints(1000, 3, 2, low=1))
    return t.forward(
        product=x * y,
        total=L.reduce_sum(x, dim=0),
        mod=L.elementwise_mod(x, y),
        same=L.equal(x, x + y),
    )


def case_float64_keeps_precision(t):
    x = t.input("x", t.rand(3, 4, dtype="float64"), grad=True)
    offset = t.input("offset", np.full((3, 4), 1e9))
    return t.backward(t.layers.matmul((x + offset) - offset, x, transpose_y=True))


def case_strides_norm_clip_and_scatter_add(t):
    L, x = t.layers, t.input("x", t.rand(4, 5), shape=[4, 5])
    rows = t.input("rows", np.array([[3], [0]], "int64"), shape=[2, 1])
    return t.forward(
        strided=L.strided_slice(x, [1], [0], [5], [2]),
        shrunk=L.clip_by_norm(L.sum([x, x]), 1.0),
        added=L.scatter_nd_add(x, rows, x[:2]),
    )
