"""Dense layers, one call each: results, LoDs, gradients, and the ops and variables it appends."""

import numpy as np

# Attributes that only tune Paddle's kernels or its parameter servers.
HINTS = ("op_", "use_cudnn", "use_mkldnn", "use_quantizer", "fuse", "Scale_", "scale_x", "scale_y")
HINTS += ("scale_out", "force_", "x_data", "y_data", "workspace", "exhaustive", "@", "head_number")
HINTS += ("remote", "trainer_id", "height_sections", "epmap", "table_names", "grad_inplace")
# Cases that lodflow builds from fewer or more general ops.
OTHER_OPS = {"attention_with_one_head", "clamp", "fill_like", "hsigmoid", "hsigmoid_own_tree"}
OTHER_OPS |= {
    "npair_loss",
    "group_norm",
    "group_norm_bare",
    "reverse",
    "sampled_softmax",
    "sampled_softmax_given",
    "spectral_norm",
}
# Cases where Paddle declares a wrong shape or type, or knows less than lodflow.
MISDECLARED = {"adaptive_pool2d_index", "affine_grid", "expand", "finite", "flatten", "pad2d"}
MISDECLARED |= {"random", "sampling_id", "topk_by_variable"}


class Inputs:
    """Makes a case's inputs, named in the order of their making."""

    def __init__(self, t):
        self.t, self.fluid, self.has_gradients = t, t.fluid, False

    def given(self, value, dtype=None, lod=None, grad=False, fixed=False):
        value = np.array(value, dtype)
        self.has_gradients |= grad
        shape = list(value.shape) if fixed else None
        return self.t.input("in" + str(len(self.t.feed)), value, lod, grad, shape)

    def real(self, *shape, low=-1.0, high=1.0, grad=True, dtype="float32", **options):
        return self.given(self.t.rand(*shape, low=low, high=high), dtype, grad=grad, **options)

    def fixed(self, *shape, **options):
        return self.real(*shape, fixed=True, **options)

    def plain(self, *shape, **options):
        return self.real(*shape, grad=False, **options)

    def rows(self, *shape, **options):
        """Five rows in three sequences."""
        return self.real(5, *shape, lod=[[2, 0, 3]], **options)

    def chances(self, *shape, **options):
        weights = self.t.rand(*shape, low=0.1)
        return self.given(weights / weights.sum(-1, keepdims=True), **options)

    def ids(self, high, *shape, low=0, dtype="int64", **options):
        return self.given(self.t.ints(high, *shape, low=low), dtype, **options)

    def sizes(self, *values):
        return self.given(values, "int32", fixed=True)

    def number(self, value):
        return self.given([value], "float32", fixed=True)


def shown(value):
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(shown, value)) + "]"
    return value if isinstance(value, str) else format(float(value), ".5g")


def listing(program):
    """Each op as a line of text."""
    block, lines = program.global_block(), []
    for op in block.ops:
        parts = [f"{s}<{','.join(op.input(s))}" for s in sorted(op.input_names) if op.input(s)]
        parts += [f"{s}>{','.join(op.output(s))}" for s in sorted(op.output_names) if op.output(s)]
        attrs = sorted(op.all_attrs().items())
        settings = [f"{name}={shown(value)}" for name, value in attrs if not name.startswith(HINTS)]
        parts += [each for each in settings if each not in ("is_test=0", "data_format=AnyLayout")]
        parts = [each for each in parts if not each.startswith("class_count=")]  # lodflow's own
        lines.append(" ".join([op.type, *parts]))
    return lines


def declared(variable):
    dtype = str(variable.dtype).split(".")[-1]
    return f"{shown(variable.shape)} {dtype} lod={variable.lod_level} stop={variable.stop_gradient}"


def as_case(name, build, gradients=True, values=True):
    def case(t):
        inputs, L = Inputs(t), t.layers
        built = build(L, inputs)
        built = list(built) if isinstance(built, (list, tuple)) else [built]
        outputs = {f"out{at}": each for at, each in enumerate(built)}
        programs = t.fluid.default_startup_program(), t.fluid.default_main_program()
        facts = {"ops": [line for each in programs for line in listing(each)]}
        facts["declared"] = [declared(each) for each in built]
        if name in OTHER_OPS:
            del facts["ops"]
        if name in MISDECLARED:
            del facts["declared"]
        if not values:
            found = t.forward(**outputs)
            return dict(
                facts, types=[f"{np.array(v).shape} {np.array(v).dtype}" for v in found.values()]
            )
        has_parameters = bool(programs[1].global_block().all_parameters())
        if gradients and (inputs.has_gradients or has_parameters):
            floats = [each for each in built if "FP" in str(each.dtype)]
            total = L.sums([L.reduce_sum(L.sin(each)) * 0.1 for each in floats])
            return dict(t.backward(total, **outputs), **facts)
        return dict(t.forward(**outputs), **facts)

    return case


def start(L, v, name, shape, *args, **options):
    initializer = getattr(v.fluid.initializer, name)(*args, **options)
    return L.create_parameter(shape, "float32", default_initializer=initializer)


def started(L, v, name, shape, *args, **options):
    """The values that an initializer gives, in a variable that the trial does not overwrite."""
    initializer = getattr(v.fluid.initializer, name)(*args, **options)
    frozen = v.fluid.ParamAttr(initializer=initializer, trainable=False)
    return L.create_parameter(shape, "float32", attr=frozen) * 1.0


WITH_GRADIENTS = {
    # Elementwise
    "add_smaller_first": lambda L, v: L.elementwise_add(v.fixed(3), v.fixed(2, 3, 4), axis=1),
    "sub_smaller_first": lambda L, v: L.elementwise_sub(v.fixed(4), v.real(2, 3, 4)),
    "mul_by_one_number": lambda L, v: L.elementwise_mul(v.rows(3), v.fixed(1), name="scaled"),
    "mul_rows_by_column": lambda L, v: L.elementwise_mul(v.rows(3), v.rows(1), axis=0, act="relu"),
    "mul_rows_by_vector": lambda L, v: L.elementwise_mul(v.rows(3), v.real(5), axis=0),
    "add_trailing_ones": lambda L, v: L.elementwise_add(v.real(2, 3, 4, 2), v.fixed(3, 1), axis=1),
    "div_middle": lambda L, v: L.elementwise_div(v.real(2, 3, 4, 2), v.fixed(3, 4, low=0.5), 1),
    "add_column_to_wide": lambda L, v: L.elementwise_add(v.rows(1), v.real(5, 3)),
    "add_batch_to_fixed": lambda L, v: L.elementwise_add(v.fixed(1, 3), v.real(4, 3)),
    "max_min_ties": lambda L, v: [
        f(v.given([[1, 2, 3]], "float32", grad=True), v.given([[2, 2, 2]], "float32", grad=True))
        for f in (L.elementwise_max, L.elementwise_min)
    ],
    "negative_integers": lambda L, v: [
        f(v.ids(9, 4, 3, low=-9), v.given([2, -3, 4], "int64", fixed=True))
        for f in (L.elementwise_div, L.elementwise_floordiv, L.elementwise_mod)
    ],
    "integer_power": lambda L, v: L.elementwise_pow(v.ids(5, 3, 2, low=-4), v.ids(4, 3, 2)),
    "float_mod": lambda L, v: L.elementwise_mod(
        v.plain(3, 4, low=-5, high=5), v.given([1.5, -2, 0.7, 3], "float32", fixed=True)
    ),
    "comparisons": lambda L, v: [
        f(v.ids(3, 5, 2, lod=[[2, 3]]), v.ids(3, 2, fixed=True))
        for f in (L.less_than, L.less_equal, L.greater_than, L.greater_equal, L.equal, L.not_equal)
    ],
    "compare_into": lambda L, v: L.less_than(
        v.number(1), v.number(2), cond=L.fill_constant([1], "bool", 0)
    ),
    "equal_floats": lambda L, v: [
        L.equal(v.given([1e-9, 1e-7, 1.0], "float32"), v.given([0, 0, 1], "float32")),
        L.elementwise_equal(v.ids(2, 4), v.ids(2, 4)),
    ],
    "logical_named": lambda L, v: [
        L.logical_and(
            v.ids(2, 5, 2, dtype="bool", lod=[[2, 3]]), v.ids(2, 5, 2, dtype="bool"), name="both"
        ),
        L.logical_not(v.ids(2, 3, dtype="bool")),
        L.logical_xor(v.ids(2, 4, dtype="bool"), v.ids(2, 4, dtype="bool")),
    ],
    "scale_by_variable": lambda L, v: L.scale(v.rows(2), v.number(3), 0.5, act="tanh"),
    "scale_named": lambda L, v: L.scale(v.real(2, 2), 2, 1, False, name="twice"),
    "scale_integers": lambda L, v: L.scale(v.ids(9, 2, 3), 2.7, 1.9),
    "increment": lambda L, v: [
        L.increment(v.given([4], "int64", fixed=True), 2, in_place=False),
        L.increment(L.zeros([1], "float32"), 0.5),
    ],
    "is_empty": lambda L, v: [L.is_empty(v.plain(0, 2)), L.is_empty(v.plain(1, 2))],
    "pow_by_variable": lambda L, v: [
        L.pow(v.rows(2, low=0.2), v.number(2.5)),
        L.pow(v.real(2, 2), 3.0),
    ],
    "clip": lambda L, v: [
        L.clip(v.rows(3), -0.2, 0.5),
        L.clip(v.real(2, 2), 0.0, 1.0, name="kept"),
    ],
    "clamp": lambda L, v: [
        L.clamp(v.real(3, 3), -0.5, 0.2),
        L.clamp(v.real(3, 3), v.number(-0.1), v.number(0.4)),
    ],
    "clip_by_norm": lambda L, v: [
        L.clip_by_norm(v.plain(3, 2), 0.5),
        L.clip_by_norm(v.plain(3, 2), 9.0),
    ],
    "sums": lambda L, v: [L.sums([v.rows(2), v.real(5, 2)]), L.sum(v.real(2, 2))],
    "finite": lambda L, v: [
        f(v.given(x, "float32"))
        for f in (L.isfinite, L.has_nan, L.has_inf)
        for x in ([1, np.inf], [np.nan, 0], [1, 2])
    ],
    "allclose": lambda L, v: [
        L.allclose(
            v.given([1, np.nan], "float32"),
            v.given([1.001, np.nan], "float32"),
            0.01,
            equal_nan=same,
        )
        for same in (True, False)
    ],
    "addcmul": lambda L, v: L.addcmul(v.real(2, 3), v.real(2, 3), v.fixed(3), 0.5),
    "cast": lambda L, v: [
        L.cast(L.cast(v.rows(2), "float64"), "float32"),
        L.cast(v.ids(3, 4), np.float32) * v.real(4),
    ],
    # Activations
    "inverse_trigonometry": lambda L, v: [
        L.asin(v.rows(4)),
        L.acos(v.real(4, 4)),
        L.atan(v.real(4, 4, low=-30, high=30)),
    ],
    "activation_arguments": lambda L, v: [
        f(v.rows(4, low=-4, high=4), *a)
        for f, a in [
            (L.elu, [0.3]),
            (L.relu6, [2.0]),
            (L.stanh, [0.3, 2.0]),
            (L.hard_sigmoid, [0.4, 0.3]),
            (L.brelu, [-1.0, 2.0]),
            (L.leaky_relu, [0.3]),
            (L.soft_relu, [5.0]),
            (L.selu, [1.5, 0.5]),
            (L.hard_swish, [5.0, 5.0, 2.0]),
            (L.softshrink, [1.0]),
            (L.hard_shrink, [1.0]),
            (L.thresholded_relu, [0.5]),
            (L.gelu, [True]),
        ]
    ],
    "activation_names": lambda L, v: [
        L.relu(v.real(2, 2), name="a"),
        L.tanh(v.real(2, 2), name="b"),
        L.log(v.real(2, 2, low=0.1), name="c"),
        L.log1p(v.real(2, 2, low=0)),
        L.mish(v.real(2, 2)),
        L.selu(v.real(2, 2)),
        L.gelu(v.real(2, 2)),
        L.erf(v.rows(2)),
        L.softshrink(v.real(2, 2)),
        L.sign(v.rows(2)),
        L.abs(v.real(2, 2)),
    ],
    "activations_at_zero": lambda L, v: [
        f(v.given([0, -1, 1], "float32", grad=True))
        for f in (L.relu, L.abs, L.leaky_relu, L.relu6, L.elu, L.ceil)
    ],
    "activations_far_out": lambda L, v: [
        f(v.given([-90, -20, 0.5, 20, 80], "float32", grad=True))
        for f in (L.softplus, L.logsigmoid, L.sigmoid, L.elu, L.swish)
    ],
    "prelu": lambda L, v: [
        L.prelu(v.fixed(2, 3, 2, 2), mode) for mode in ("all", "channel", "element")
    ],
    "maxout": lambda L, v: [
        L.maxout(v.real(2, 6, 2, 2), 3),
        L.maxout(v.real(1, 2, 2, 4), 2, axis=-1),
    ],
    "softmax_over_rows": lambda L, v: L.softmax(v.rows(3), axis=0, name="chances"),
    "log_softmax": lambda L, v: [
        L.log_softmax(v.rows(3)),
        L.log_softmax(v.real(2, 3, 2), 1, "float32"),
    ],
    # Reductions
    "reduce_rows": lambda L, v: [
        f(v.rows(3, 2), dim=d, keep_dim=k)
        for f, d, k in [
            (L.reduce_sum, -1, False),
            (L.reduce_mean, [1, 2], False),
            (L.reduce_max, [0, 1], True),
            (L.reduce_min, 1, True),
            (L.reduce_prod, 1, False),
        ]
    ],
    "reduce_to_one": lambda L, v: [
        L.reduce_sum(v.rows(), dim=0),
        L.reduce_mean(v.rows(2)),
        L.reduce_sum(v.real(2, 3), dim=[]),
        L.mean(v.rows(2), name="average"),
    ],
    "reduce_keeping_all": lambda L, v: [
        L.reduce_sum(v.plain(2, 3), keep_dim=True),
        L.reduce_min(v.plain(2, 3, 2), keep_dim=True),
    ],
    "reduce_ties": lambda L, v: L.reduce_max(
        v.given([[1, 3, 3], [2, 2, 2]], "float32", grad=True), 1
    ),
    "reduce_integers": lambda L, v: [
        f(v.ids(9, 3, 5, low=-9, dtype="int32"), 1)
        for f in (L.reduce_sum, L.reduce_max, L.reduce_prod, L.reduce_mean)
    ],
    "reduce_truth": lambda L, v: [
        L.reduce_all(v.ids(2, 5, 2, dtype="bool", lod=[[2, 3]]), 1),
        L.reduce_any(v.ids(2, 3, 2, dtype="bool"), -1, True),
    ],
    "logsumexp": lambda L, v: L.logsumexp(v.real(2, 3), 1, True),
    "cumsum": lambda L, v: [
        L.cumsum(v.rows(3), 0, exclusive=True),
        L.cumsum(v.real(2, 3, 2), 1, reverse=True),
        L.cumsum(v.ids(5, 2, 3, dtype="int32")),
    ],
    "arg_extremes": lambda L, v: [
        L.argmax(v.rows(3, grad=False), -1),
        L.argmin(v.plain(2, 3, 4), 1),
    ],
    "argsort": lambda L, v: [
        *L.argsort(v.rows(3, grad=False), 0, descending=True),
        *L.argsort(v.plain(2, 4, 2), 1),
    ],
    "topk_by_variable": lambda L, v: L.topk(v.rows(2, 4, grad=False), v.sizes(3)),
    "topk_vector": lambda L, v: L.topk(v.plain(6), 1),
    "unique": lambda L, v: [
        *L.unique(v.ids(4, 9)),
        *L.unique_with_counts(v.given([2.5, 1, 2.5, 0, 1], "float32"), "int64"),
    ],
    # Products
    "matmul_transposed": lambda L, v: L.matmul(
        v.real(2, 4, 3), v.real(2, 5, 4), True, True, 2.0, "both"
    ),
    "matmul_rows": lambda L, v: [
        L.matmul(v.rows(3), v.fixed(3, 2)),
        L.matmul(v.rows(2, 3), v.fixed(4, 3), transpose_y=True),
    ],
    "matmul_matrix_by_batch": lambda L, v: [
        L.matmul(v.fixed(2, 3), v.real(4, 3, 2)),
        L.matmul(v.fixed(3), v.real(2, 3, 4)),
        L.matmul(v.real(2, 2, 3, 4), v.real(2, 2, 4, 2)),
    ],
    "matmul_outer": lambda L, v: L.matmul(v.fixed(3), v.fixed(4), True, True),
    "mul_both_flattened": lambda L, v: L.mul(v.rows(2, 3), v.fixed(3, 2, 2, 2), 1, 2),
    "small_products": lambda L, v: [
        L.bmm(v.fixed(2, 3, 4), v.fixed(2, 4, 2)),
        L.dot(v.fixed(4), v.fixed(4)),
        L.dot(v.fixed(2, 4), v.fixed(2, 4)),
        L.addmm(v.fixed(2, 3), v.fixed(2, 4), v.fixed(4, 3), 0.5, 2.0),
        L.t(v.real(2, 3)),
    ],
    "bilinear_tensor_product": lambda L, v: [
        L.bilinear_tensor_product(v.rows(3), v.real(5, 2), 4, "tanh"),
        L.bilinear_tensor_product(v.real(2, 2), v.real(2, 2), 1, bias_attr=False),
    ],
    "cos_sim_with_one_row": lambda L, v: L.cos_sim(v.rows(3), v.real(1, 3)),
    "l2_normalize": lambda L, v: [
        L.l2_normalize(v.rows(3, 2), -1, 0.1),
        L.l2_normalize(v.real(4), 3),
    ],
    # Layers with parameters
    "fc_rows_named": lambda L, v: L.fc(v.rows(2, 3), 4, 2, act="relu", name="head"),
    "fc_two_inputs": lambda L, v: L.fc(
        [v.rows(2), v.real(5, 3)], 2, param_attr=["left", "right"], bias_attr="bias"
    ),
    "fc_last_axis": lambda L, v: L.fc(v.real(2, 3, 4, dtype="float64"), 2, -1),
    "embedding_grid": lambda L, v: L.embedding(v.ids(6, 2, 3, 1), [6, 2], padding_idx=-2),
    "embedding_flat": lambda L, v: v.fluid.embedding(
        v.ids(6, 5, lod=[[1, 1], [2, 3]]), (6, 2), dtype="float64"
    ),
    "layer_norm_bare": lambda L, v: [
        L.layer_norm(v.rows(2, 3), False, False, 2),
        L.layer_norm(v.real(2, 3), shift=False, act="tanh", name="norm"),
    ],
    "batch_norm_channels_last": lambda L, v: L.batch_norm(
        v.real(2, 2, 3, 4), "relu", data_layout="NHWC", name="norm"
    ),
    "batch_norm_rows": lambda L, v: [
        L.batch_norm(v.rows(3), momentum=0.5),
        L.batch_norm(v.real(2, 3, 4), epsilon=1e-3),
    ],
    "batch_norm_of_one_row": lambda L, v: L.batch_norm(v.real(1, 2)),
    "batch_norm_global_statistics": lambda L, v: L.batch_norm(
        v.real(2, 3, 2, 2), use_global_stats=True
    ),
    "group_norm": lambda L, v: [
        L.group_norm(v.real(2, 4, 2, 3), 2, param_attr="gain", bias_attr="shift", act="tanh"),
        L.group_norm(v.real(2, 2, 3, 6), 3, 1e-3, "g", "s", data_layout="NHWC"),
    ],
    "instance_norm": lambda L, v: L.instance_norm(v.real(2, 3, 2, 3)),
    "lrn": lambda L, v: L.lrn(v.real(2, 5, 2, 2), 3, 2.0, 0.1),
    "affine_channel": lambda L, v: [
        L.affine_channel(v.real(2, 3, 2, 2), v.fixed(3), v.fixed(3), act="relu"),
        L.affine_channel(v.real(2, 2, 2, 3), v.fixed(3), v.fixed(3), "NHWC"),
    ],
    "dropout_rows": lambda L, v: L.dropout(
        v.rows(2), 0.0, seed=3, dropout_implementation="upscale_in_train"
    ),
    "position_encoding_of_sequences": lambda L, v: L.add_position_encoding(
        v.real(5, 4, lod=[[2, 3]]), 2.0, 0.5
    ),
    "position_encoding_of_pairs": lambda L, v: L.add_position_encoding(v.real(2, 3, 2), 1.0, 1.0),
    # Images
    "conv2d_same": lambda L, v: L.conv2d(v.real(2, 2, 5, 6), 3, [2, 3], 2, "SAME", bias_attr=False),
    "conv2d_valid_channels_last": lambda L, v: L.conv2d(
        v.real(2, 5, 4, 2), 3, 2, padding="valid", data_format="NHWC"
    ),
    "conv2d_four_paddings": lambda L, v: [
        L.conv2d(v.real(1, 1, 4, 4), 2, 3, padding=p)
        for p in ([1, 0, 2, 1], [[0, 0], [0, 0], [1, 1], [2, 2]])
    ],
    "same_padding_with_more": lambda L, v: [
        L.conv2d(v.real(1, 1, 5, 5), 2, 3, padding="SAME", dilation=2),
        L.conv2d_transpose(v.real(1, 2, 3, 4), 2, None, 3, "SAME", 2),
    ],
    "conv2d_depthwise": lambda L, v: L.conv2d(v.real(1, 3, 4, 4), 6, 3, groups=3, use_cudnn=False),
    "conv2d_transpose": lambda L, v: L.conv2d_transpose(
        v.real(2, 2, 3, 4), 3, filter_size=[3, 2], stride=2, padding=[1, 0], act="tanh"
    ),
    "conv2d_transpose_groups": lambda L, v: L.conv2d_transpose(
        v.real(1, 4, 3, 3), 6, filter_size=2, dilation=2, groups=2
    ),
    "conv2d_transpose_to_size": lambda L, v: [
        L.conv2d_transpose(v.real(1, 2, 3, 3), 2, [7, 8], stride=2),
        L.conv2d_transpose(v.real(1, 2, 3, 3), 2, [8, 7], 3, stride=2),
    ],
    "conv2d_transpose_channels_last": lambda L, v: L.conv2d_transpose(
        v.real(1, 3, 3, 2), 2, filter_size=3, padding=[1, 0, 0, 1], data_format="NHWC"
    ),
    "pool2d_same": lambda L, v: [
        L.pool2d(v.real(1, 2, 5, 6), [2, 3], kind, 2, "SAME") for kind in ("max", "avg")
    ],
    "pool2d_channels_last": lambda L, v: L.pool2d(
        v.real(2, 5, 4, 2), 2, "avg", [2, 1], [1, 0, 0, 1], data_format="NHWC"
    ),
    "pool2d_ceil": lambda L, v: [
        L.pool2d(v.real(1, 2, 6, 5), 3, "avg", 2, 1, ceil_mode=True, exclusive=e)
        for e in (True, False)
    ],
    "pool2d_global_max": lambda L, v: L.pool2d(
        v.real(2, 2, 3, 4), 2, pool_padding=1, global_pooling=True
    ),
    "adaptive_pool2d": lambda L, v: [
        L.adaptive_pool2d(v.real(2, 2, 5, 7), [3, 2], kind) for kind in ("max", "avg")
    ],
    "adaptive_pool2d_index": lambda L, v: L.adaptive_pool2d(
        v.plain(1, 2, 5, 4), 2, require_index=True
    ),
    "resize_bilinear": lambda L, v: [
        L.resize_bilinear(v.real(1, 2, 3, 4), [5, 3], align_corners=c, align_mode=m)
        for c, m in ((True, 1), (False, 0), (False, 1))
    ],
    "resize_nearest": lambda L, v: [
        L.resize_nearest(v.real(1, 2, 3, 4), scale=1.7, align_corners=c) for c in (True, False)
    ],
    "resize_by_variables": lambda L, v: [
        L.image_resize(v.real(1, 3, 4, 2), v.sizes(4, 6), data_format="NHWC"),
        L.image_resize(v.real(1, 1, 3, 4), [v.sizes(2), 5], resample="NEAREST"),
        L.resize_bilinear(v.real(1, 1, 3, 2), scale=v.number(2)),
    ],
    "image_resize_short": lambda L, v: L.image_resize_short(v.real(1, 1, 3, 5), 4),
    "grid_sampler": lambda L, v: L.grid_sampler(
        v.real(2, 2, 3, 4), v.real(2, 3, 4, 2, low=-1.3, high=1.3)
    ),
    "affine_grid": lambda L, v: [
        L.affine_grid(v.real(2, 2, 3), [2, 1, 3, 4]),
        L.affine_grid(v.real(2, 2, 3), v.sizes(2, 1, 2, 3)),
    ],
    "rearranged_pixels": lambda L, v: [
        L.pixel_shuffle(v.real(2, 8, 2, 3), 2),
        L.shuffle_channel(v.plain(2, 6, 2, 1), 2),
    ],
    "unfold": lambda L, v: L.unfold(v.real(2, 2, 4, 5), [2, 3], [1, 2], [1, 0, 0, 1], [2, 1]),
    "pad2d": lambda L, v: [
        L.pad2d(v.real(1, 2, 3, 4), [2, 1, 0, 3], "reflect"),
        L.pad2d(v.real(1, 2, 3, 2), v.sizes(1, 0, 2, 1), pad_value=0.5, data_format="NHWC"),
    ],
    # Shapes
    "reshape_by_variables": lambda L, v: [
        L.reshape(v.real(2, 6), v.sizes(3, -1)),
        L.reshape(v.real(2, 6), [0, v.sizes(2), 3]),
        L.reshape(v.real(2, 6), [-1, v.sizes(4)]),
        L.reshape(v.real(2, 6), [6, 2], v.sizes(4, 3)),
    ],
    "reshape_rows": lambda L, v: [
        L.reshape(v.rows(4), s) for s in ([0, 2, 2], [5, -1], [-1, 2], [-1, 4], [-1])
    ],
    "reshape_in_place": lambda L, v: L.reshape(
        L.tanh(v.real(2, 6)), [-1, 3], act="relu", inplace=True
    ),
    "squeeze": lambda L, v: [
        L.squeeze(v.rows(1, 2, 1), [-1]),
        L.squeeze(v.fixed(1, 3, 1), [0, 2]),
        L.squeeze(v.rows(1), [1]),
        L.squeeze(v.real(1, 3), [0]),
    ],
    "unsqueeze": lambda L, v: [
        L.unsqueeze(v.rows(2), 1),
        L.unsqueeze(v.rows(2), [0]),
        L.unsqueeze(v.real(2, 3), [-1, 1]),
        L.unsqueeze(v.real(2, 3), [2, 0]),
    ],
    "unsqueeze_by_variables": lambda L, v: [
        L.unsqueeze(v.real(2, 3), L.assign(np.array([1], "int32"))),
        L.unsqueeze(v.real(2, 3), [L.fill_constant([1], "int32", 2), 0]),
    ],
    "flatten": lambda L, v: [L.flatten(v.rows(2, 3), axis) for axis in (0, 1, 2, 3)],
    "transpose_rows": lambda L, v: L.transpose(v.rows(2, 3), [0, 2, 1]),
    "concat": lambda L, v: [
        L.concat([v.rows(2), v.rows(1)], -1),
        L.concat([v.real(2, 2), v.fixed(1, 2)]),
        L.concat([v.real(2, 2)], 1),
        L.concat([v.real(2, 2), v.real(2, 2)], L.fill_constant([1], "int32", 1)),
    ],
    "split": lambda L, v: [
        *L.split(v.rows(6), [2, -1, 1]),
        *L.split(v.real(4, 2), 2, 0),
        *L.split(v.real(2, 5), [v.sizes(2), -1], 1),
        *L.split(v.real(2, 4), 2, L.fill_constant([1], "int32", 1)),
    ],
    "stack": lambda L, v: [
        L.stack([v.rows(2), v.rows(2)], -1),
        L.stack([v.real(2, 3)]),
        *L.unstack(v.fixed(2, 3), 0, 2),
        *L.unstack(v.rows(2), -1),
    ],
    "expand": lambda L, v: [
        L.expand(v.rows(2), [1, 3]),
        L.expand(v.real(2, 1, 2), [v.sizes(2), 3, 1]),
        L.expand(v.real(2, 2), v.sizes(2, 2)),
        L.expand_as(v.fixed(1, 2), v.plain(3, 4, fixed=True)),
    ],
    "slice": lambda L, v: [
        L.slice(v.rows(4), [1], [1], [3]),
        L.slice(v.rows(4), [0], [1], [-1]),
        L.slice(v.fixed(3, 4), [0, 1], [-9, 2], [2, 2**31 - 1]),
    ],
    "slice_by_variables": lambda L, v: [
        L.slice(v.real(3, 4), [0, 1], v.sizes(1, 0), v.sizes(3, -1)),
        L.slice(v.real(3, 4), [1, 0], [v.sizes(1), 0], [3, v.sizes(2)]),
    ],
    "slice_partly_by_variables": lambda L, v: L.slice(
        v.fixed(3, 4, 5), [0, 2], [v.sizes(1), 0], [3, -1]
    ),
    "strided_slice": lambda L, v: [
        L.strided_slice(v.fixed(5, 6), [0, 1], [4, -5], [1, 9], [-2, 3]),
        L.strided_slice(v.rows(6), [1], [v.sizes(1)], v.sizes(6), [2]),
        L.strided_slice(v.fixed(5), [0], [-1], [-9], [-1]),
    ],
    "crop": lambda L, v: [
        L.crop(v.fixed(3, 4), [2, 2], [1, 2]),
        L.crop(v.fixed(3, 4), v.plain(2, 3, fixed=True)),
        L.crop_tensor(v.fixed(3, 4), [-1, 2], [1, 1]),
        L.crop_tensor(v.fixed(3, 4), v.sizes(2, 2), [v.sizes(1), 0]),
    ],
    "pad": lambda L, v: [
        L.pad(v.rows(2), [0, 0, 1, 2]),
        L.pad(v.rows(2), [1, 0, 0, 0], -1.0),
        L.pad_constant_like(v.plain(3, 4), v.real(2, 3), 2.0),
    ],
    "reverse": lambda L, v: [
        L.reverse(v.rows(3), 1),
        L.reverse(v.real(2, 3, 2), [0, 2]),
        L.flip(v.real(2, 3), [-1]),
        L.roll(v.real(3, 4), [1, -5], [0, 1]),
        L.roll(v.real(2, 3), 2),
    ],
    "triangles": lambda L, v: [L.tril(v.real(2, 3, 4), 1), L.triu(v.real(3, 3), -1)],
    "shape_rank_size": lambda L, v: [f(v.rows(3, grad=False)) for f in (L.shape, L.size)],
    "rows_with_fed_sizes": lambda L, v: [
        L.reshape(v.rows(4), [0, v.sizes(4)]),
        L.reshape(v.rows(4), v.sizes(5, 2, 2)),
        L.unsqueeze(v.rows(2), [L.fill_constant([1], "int32", 1)]),
        L.slice(v.rows(4), [1], [v.sizes(1)], [3]),
        *L.split(v.rows(4), [v.sizes(1), 3], 1),
    ],
    "rows_through_columns": lambda L, v: [
        L.flip(v.rows(2), [1]),
        L.tril(v.rows(2)),
        L.index_select(v.rows(3), v.ids(3, 2), 1),
        L.index_sample(v.rows(3), v.ids(3, 5, 2)),
        L.dot(v.rows(2), v.rows(2)),
        L.smooth_l1(v.rows(2), v.rows(2)),
    ],
    "images_in_sequences": lambda L, v: [
        layer(v.real(2, 1, 3, 3, lod=[[1, 1]]), *rest)
        for layer, *rest in [
            (L.conv2d, 2, 2),
            (L.pool2d, 2),
            (L.pad2d, [1] * 4),
            (L.resize_nearest, [2, 2]),
            (L.instance_norm,),
        ]
    ],
    "concat_two_levels": lambda L, v: L.concat(
        [v.real(5, 2, lod=[[1, 2], [2, 0, 3]]) for _ in range(2)]
    ),
    "concat_learns_the_rows": lambda L, v: L.concat([v.real(2, 2), v.fixed(2, 3)], 1),
    # Indices
    "gather": lambda L, v: [
        L.gather(v.rows(2), v.ids(5, 7, 1, lod=[[3, 4]]), overwrite=False),
        L.gather(v.real(4), v.given([3, 0], "int32")),
    ],
    "gather_nd": lambda L, v: [
        L.gather_nd(v.real(3, 3, 2), v.ids(3, 2, 4, 2)),
        L.gather_nd(v.rows(2), v.ids(5, 5, 1)),
    ],
    "scatter_repeated": lambda L, v: L.scatter(
        v.plain(4, 2), v.given([1, 3, 1], "int32"), v.plain(3, 2)
    ),
    "scatter_nd": lambda L, v: [
        L.scatter_nd_add(v.fixed(3, 3, 2), v.ids(3, 4, 2, fixed=True), v.fixed(4, 2)),
        L.scatter_nd(v.ids(3, 2, 2, 1, fixed=True), v.fixed(2, 2, 4), [3, 4]),
    ],
    "index_select_and_sample": lambda L, v: [
        L.index_select(v.real(2, 4), v.ids(4, 5), 1),
        L.index_sample(v.real(2, 4), v.ids(4, 2, 3)),
    ],
    "multiplex": lambda L, v: L.multiplex(
        [v.real(4, 2) for _ in range(3)], v.ids(3, 4, 1, dtype="int32")
    ),
    "one_hot": lambda L, v: [
        L.one_hot(v.ids(4, 5, 1, lod=[[2, 3]]), v.sizes(4)),
        L.one_hot(v.ids(7, 2, 3, 1, low=-2), 4, True),
        v.fluid.one_hot(v.ids(7, 5, lod=[[2, 3]], dtype="int32"), 4, True),
    ],
    "where": lambda L, v: [L.where(v.ids(2, 2, 3, 2, dtype="bool")), L.nonzero(v.ids(2, 3, 3))],
    "shard_index": lambda L, v: L.shard_index(v.ids(20, 6, 1), 20, 3, 1),
    # Making tensors
    "fill_constant": lambda L, v: [
        L.fill_constant([2], "int64", 2**53 + 1),
        L.fill_constant([1], "float64", 0.1),
        L.fill_constant([2], "bool", True),
        L.fill_constant([1], "int32", 2.9),
        L.fill_constant(v.sizes(2, 1), "float32", v.number(3)),
        L.fill_constant([v.given([2], "int64", fixed=True), 3], "float32", 1),
    ],
    "fill_like": lambda L, v: [
        L.fill_constant_batch_size_like(v.rows(3, grad=False), [-1, 2], "int64", 4),
        L.fill_constant_batch_size_like(v.plain(2, 3), [4, 1], "float32", 1.5, 1, 1),
        L.zeros_like(v.rows(2, grad=False)),
        L.ones_like(v.ids(3, 2, 2)),
        L.full_like(v.plain(2, 2), 2.5),
        L.full([2], 3, dtype="int32"),
    ],
    "assign": lambda L, v: [
        L.assign(v.rows(2)),
        L.assign(np.array([[1.5, 2]], "float32")),
        L.assign(np.array([2**40])),
        L.assign(np.array([True, False])),
        L.assign(v.real(2, 2), L.create_tensor("float32")),
    ],
    "ranges": lambda L, v: [
        L.range(5, -2, -3, "int64"),
        L.range(0.5, 2, 0.4, "float32"),
        L.range(0, v.sizes(3), 1, "int32"),
        L.arange(1, 4),
        L.linspace(0, 1, 4, "float32"),
        L.linspace(v.number(2), 3, v.sizes(1), "float32"),
    ],
    "matrices": lambda L, v: [
        L.eye(2, 3, [2], "int64"),
        L.eye(2),
        L.diag(v.plain(3, fixed=True)),
        L.diag(np.array([1, 2], "int32")),
    ],
    "global_var": lambda L, v: L.create_global_var([2, 1], 0.5, "float64", True) * 1.0,
    "starting_values": lambda L, v: [
        started(L, v, "Constant", [2], 3),
        started(L, v, "NumpyArrayInitializer", [2], np.array([1, 2], "float32")),
    ],
    # Losses
    "cross_entropy_grid": lambda L, v: [
        L.cross_entropy(v.chances(2, 3, 4, grad=True), v.ids(4, 2, 3, 1)),
        L.cross_entropy(v.chances(3, 4, grad=True), v.ids(4, 3)),
    ],
    "cross_entropy_soft": lambda L, v: L.cross_entropy(
        v.chances(5, 3, grad=True, lod=[[2, 3]]), v.chances(5, 3), True
    ),
    "cross_entropy_of_zero": lambda L, v: L.cross_entropy(
        v.given([[0, 1], [1, 0]], "float32"), v.given([[0], [0]], "int64")
    ),
    "softmax_loss_on_axis": lambda L, v: [
        L.softmax_with_cross_entropy(v.real(2, 4, 3), v.ids(4, 2, 1, 3), axis=1),
        L.softmax_with_cross_entropy(
            v.real(2, 4, 3), L.softmax(v.plain(2, 4, 3), axis=1), True, axis=1
        ),
    ],
    "softmax_loss_rows": lambda L, v: L.softmax_with_cross_entropy(
        v.rows(4), v.ids(4, 5, 1), numeric_stable_mode=False
    ),
    "sigmoid_loss_ignoring": lambda L, v: L.sigmoid_cross_entropy_with_logits(
        v.rows(3), v.ids(2, 5, 3, low=-1, dtype="float32"), -1, normalize=True
    ),
    "square_error": lambda L, v: [
        L.square_error_cost(v.rows(1), v.plain(5, 1)),
        L.mse_loss(v.real(2, 2), v.real(2, 2)),
    ],
    "smooth_l1": lambda L, v: [
        L.smooth_l1(v.real(3, 2, 2), v.real(3, 2, 2)),
        L.smooth_l1(v.real(3, 4), v.real(3, 4), v.plain(3, 4), v.plain(3, 4), 2.0),
    ],
    "huber_and_log_loss": lambda L, v: [
        L.huber_loss(v.rows(1), v.real(5, 1), 0.4),
        L.log_loss(v.rows(1, low=0.1, high=0.9), v.ids(2, 5, 1, dtype="float32")),
    ],
    "kldiv_loss": lambda L, v: [
        L.kldiv_loss(v.real(3, 4), v.plain(3, 4, low=-0.2), how)
        for how in ("mean", "sum", "batchmean", "none")
    ],
    "rank_losses": lambda L, v: [
        L.rank_loss(v.ids(2, 4, 1, dtype="float32"), v.real(4, 1), v.real(4, 1)),
        L.margin_rank_loss(
            v.given([[1], [-1], [1], [-1]], "float32"), v.real(4, 1), v.real(4, 1), 0.3
        ),
        L.bpr_loss(v.rows(4), v.ids(4, 5, 1)),
    ],
    "dice_loss": lambda L, v: L.dice_loss(v.chances(2, 3, 4, grad=True), v.ids(4, 2, 3, 1)),
    "npair_loss": lambda L, v: L.npair_loss(
        v.fixed(4, 3), v.fixed(4, 3), v.ids(2, 4, dtype="float32", fixed=True)
    ),
    "label_smooth_prior": lambda L, v: L.label_smooth(
        v.rows(3, grad=False), v.chances(1, 3, fixed=True), 0.3
    ),
    "hsigmoid": lambda L, v: L.hsigmoid(v.rows(3), v.ids(6, 5, 1), 6),
    "hsigmoid_own_tree": lambda L, v: L.hsigmoid(
        v.real(2, 3),
        v.ids(4, 2, 1),
        4,
        bias_attr=False,
        path_table=v.given([[0, 2, -1], [0, 1, 3]], "int64"),
        path_code=v.given([[1, 0, -1], [0, 1, 1]], "int64"),
        is_custom=True,
    ),
    "sampled_softmax_given": lambda L, v: L.sampled_softmax_with_cross_entropy(
        v.real(2, 6),
        v.given([[1], [4]], "int64"),
        3,
        use_customized_samples=True,
        customized_samples=v.given([[1, 0, 1, 5], [4, 0, 1, 5]], "int64"),
        customized_probabilities=v.plain(2, 4, low=0.1),
    ),
    "accuracy": lambda L, v: L.accuracy(v.plain(5, 4), v.ids(4, 5, 1), v.sizes(2)),
    "auc": lambda L, v: L.auc(v.chances(9, 2), v.ids(2, 9, 1), num_thresholds=15, slide_steps=3)[
        :2
    ],
    # Nets
    "glu": lambda L, v: v.fluid.nets.glu(v.rows(4)),
    "attention_with_one_head": lambda L, v: v.fluid.nets.scaled_dot_product_attention(
        v.real(2, 3, 4), v.real(2, 5, 4), v.real(2, 5, 6)
    ),
    "sequence_conv_pool": lambda L, v: v.fluid.nets.sequence_conv_pool(
        v.real(5, 2, lod=[[2, 3]]), 3, 2, pool_type="sqrt"
    ),
    "img_conv_group": lambda L, v: v.fluid.nets.img_conv_group(
        v.real(2, 1, 4, 4),
        [2, 2],
        2,
        [1, 0],
        [3, 2],
        "relu",
        conv_with_batchnorm=[False, True],
        pool_type="avg",
    ),
}

# Paddle's gradient of these is missing, wrong or of another kind (sparse).
FORWARD_ONLY = {
    "embedding_sparse": lambda L, v: L.embedding(v.ids(6, 4, 1), [6, 2], is_sparse=True),
    "group_norm_bare": lambda L, v: L.group_norm(v.plain(2, 4, 2, 3), 2),
    "clipped_activations": lambda L, v: [
        L.soft_relu(v.plain(4, 4), 0.5),
        L.hard_swish(v.plain(4, 4), 1.0, 3.0, 0.5),
        L.mish(v.plain(4, 4), 0.5),
    ],
    "batch_norm_testing": lambda L, v: L.batch_norm(
        v.plain(2, 3, 2, 2), is_test=True, in_place=True
    ),
}

# Random results: only the ops, shapes and types can be compared.
RANDOM = {
    "initializers": lambda L, v: [
        start(L, v, "Uniform", [2, 3], -0.1, 0.2, 7),
        start(L, v, "Normal", [2], 1.0, 2.0),
        start(L, v, "TruncatedNormal", [2], scale=0.02),
        start(L, v, "Xavier", [4, 2, 3, 3]),
        start(L, v, "Xavier", [5], False),
        start(L, v, "Xavier", [2, 3], fan_in=10, fan_out=20),
        start(L, v, "MSRA", [4, 2, 3, 3]),
        start(L, v, "MSRA", [4, 6], False),
    ],
    "random": lambda L, v: [
        L.uniform_random([2, 3], "float32", 0.0, 2.0, 5),
        L.uniform_random([v.sizes(2), 3]),
        L.uniform_random(v.sizes(2, 2)),
        L.gaussian_random([2, 3], 1.0, 2.0),
        L.gaussian_random([v.sizes(2), 3]),
        L.randint(2, 5, [3]),
        L.randperm(4),
    ],
    "random_like": lambda L, v: [
        L.uniform_random_batch_size_like(v.plain(3, 2), [-1, 4]),
        L.gaussian_random_batch_size_like(v.rows(2, grad=False), [-1, 4]),
        L.gaussian_random_batch_size_like(v.plain(3, 2), [4, 1], 1, 1),
    ],
    "sampling_id": lambda L, v: L.sampling_id(v.chances(4, 3)),
    "dropout": lambda L, v: L.dropout(v.rows(3), 0.5, name="thinned"),
    "nce": lambda L, v: [
        L.nce(v.real(3, 2), v.ids(9, 3, 1), 9),
        L.nce(
            v.real(3, 2),
            v.ids(9, 3, 2),
            9,
            v.plain(3, 1),
            bias_attr=False,
            num_neg_samples=2,
            sampler="log_uniform",
        ),
    ],
    "sampled_softmax": lambda L, v: L.sampled_softmax_with_cross_entropy(
        v.real(2, 9), v.ids(9, 2, 1), 3
    ),
    "spectral_norm": lambda L, v: L.spectral_norm(v.fixed(3, 4, 2), 1, 2),
}

globals().update({"case_" + name: as_case(name, build) for name, build in WITH_GRADIENTS.items()})
globals().update(
    {"case_" + name: as_case(name, build, False) for name, build in FORWARD_ONLY.items()}
)
globals().update(
    {"case_" + name: as_case(name, build, False, False) for name, build in RANDOM.items()}
)
