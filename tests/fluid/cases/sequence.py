"""The sequence_* layers and their relatives."""

import numpy as np


def sequences(t, lengths, *width, name="x", dtype="float32"):
    return t.input(name, t.rand(sum(lengths[-1]), *width, dtype=dtype), lengths, grad=True)


def pooled(t, kind):
    return t.backward(t.layers.sequence_pool(sequences(t, [[3, 1, 4]], 2), kind))


def appended(t, kind, inputs, attrs, dtype="float32", slot="Out"):
    block = t.fluid.default_main_program().global_block()
    out = block.create_var(name="appended", dtype=dtype)
    block.append_op(type=kind, inputs=inputs, outputs={slot: out}, attrs=attrs)
    return out


def column(values, dtype="int64"):
    return np.array(values, dtype).reshape(-1, 1)


def matched(t):
    x, y = sequences(t, [[3, 1, 4]], 3), sequences(t, [[2, 5, 3]], 3, name="y")
    return x, y, t.fluid.contrib.layers.match_matrix_tensor(x, y, 2, act="tanh")


def case_pool_sum(t):
    return pooled(t, "sum")


def case_pool_average(t):
    return pooled(t, "average")


def case_pool_sqrt(t):
    return pooled(t, "sqrt")


def case_pool_max(t):
    return pooled(t, "max")


def case_first_and_last_step(t):
    x = sequences(t, [[2, 1, 3]], 3)
    first, last = t.layers.sequence_first_step(x), t.layers.sequence_last_step(x)
    return t.backward(first + 2 * last, first=first, last=last)


def case_pool_empty_sequences(t):
    x = sequences(t, [[0, 3, 0, 2]], 2)
    kinds = ("sum", "average", "sqrt", "max", "first", "last")
    pools = {k: t.layers.sequence_pool(x, k, pad_value=0.25) for k in kinds}
    return t.backward(t.layers.concat([pools[k] for k in kinds], axis=1), **pools)


def case_pool_two_levels(t):
    inner = t.layers.sequence_pool(sequences(t, [[2, 0, 2], [1, 3, 0, 2]], 2), "average")
    return t.backward(t.layers.sequence_pool(inner, "sum"), inner=inner)


def case_softmax(t):
    return t.backward(t.layers.sequence_softmax(sequences(t, [[3, 1, 4]], 1)))


def case_softmax_two_levels(t):
    return t.backward(t.layers.sequence_softmax(sequences(t, [[1, 2], [2, 0, 3]])))


def case_conv(t):
    return t.backward(t.layers.sequence_conv(sequences(t, [[4, 1, 2]], 3), 2, act="tanh"))


def case_conv_even_filter(t):
    return t.backward(t.layers.sequence_conv(sequences(t, [[5, 0, 2]], 2), 3, filter_size=4))


def case_conv_padding_start(t):
    x = sequences(t, [[4, 3]], 2)
    return t.backward(
        t.layers.sequence_conv(x, 2, filter_size=3, padding_start=-2, bias_attr=False)
    )


def case_conv_pool(t):
    return t.backward(t.fluid.nets.sequence_conv_pool(sequences(t, [[3, 4]], 3), 2, 3, act="tanh"))


def case_expand_rows(t):
    x = t.input("x", t.rand(3, 2), grad=True)
    y = t.input("y", t.rand(5, 1), [[2, 0, 3]])
    return t.backward(t.layers.sequence_expand(x, y))


def case_expand_sequences_outer_level(t):
    x = sequences(t, [[2, 1]], 2)
    y = t.input("y", t.rand(8, 1), [[2, 3], [1, 2, 1, 3, 1]])
    return t.backward(t.layers.sequence_expand(x, y, ref_level=0))


def case_expand_sequences_inner_level(t):
    x = sequences(t, [[1, 2, 2]], 2)
    y = t.input("y", t.rand(4, 1), [[2, 1], [1, 0, 3]])
    return t.backward(t.layers.sequence_expand(x, y, ref_level=1))


def case_expand_as(t):
    x = t.input("x", t.rand(3, 2), grad=True)
    return t.backward(t.layers.sequence_expand_as(x, t.input("y", t.rand(6, 1), [[3, 1, 2]])))


def case_concat(t):
    parts = [sequences(t, [[2, 0, 1]], 2), sequences(t, [[1, 2, 3]], 2, name="y")]
    return t.backward(t.layers.sequence_concat(parts))


def case_slice(t):
    x = sequences(t, [[4, 2, 3]], 2)
    offset = t.input("offset", np.array([[1], [0], [2]], "int64"))
    length = t.input("length", np.array([[2], [2], [1]], "int64"))
    return t.backward(t.layers.sequence_slice(x, offset, length))


def case_pad(t):
    fill = t.layers.fill_constant([1], "float32", -1.0)
    out, length = t.layers.sequence_pad(sequences(t, [[2, 0, 3]], 2), fill)
    return t.backward(out, length=length)


def case_pad_to_maxlen_with_row(t):
    fill = t.layers.assign(np.array([7, 8], "float32"))
    out, length = t.layers.sequence_pad(sequences(t, [[1, 3]], 2), fill, maxlen=5)
    return t.backward(out, length=length)


def case_unpad(t):
    x = t.input("x", t.rand(3, 4, 2), grad=True)
    return t.backward(t.layers.sequence_unpad(x, t.input("length", np.array([2, 4, 1], "int64"))))


def case_unpad_matrix(t):
    x = t.input("x", t.ints(9, 3, 4))
    return t.forward(
        out=t.layers.sequence_unpad(x, t.input("length", np.array([3, 0, 2], "int64")))
    )


def case_reshape(t):
    x = sequences(t, [[2, 4]], 3)
    return t.backward(t.layers.sequence_reshape(x, 2), wider=t.layers.sequence_reshape(x, 6))


def case_reverse(t):
    x = sequences(t, [[3, 0, 1, 2]], 2)
    return t.backward(t.layers.sequence_reverse(x) * t.input("weight", t.rand(6, 2)))


def case_scatter(t):
    x = t.input("x", t.rand(2, 5), grad=True)
    index = t.input("index", np.array([[0], [3], [3], [4], [1]], "int64"), [[3, 2]])
    return t.backward(
        t.layers.sequence_scatter(x, index, sequences(t, [[3, 2]], 1, name="updates"))
    )


def case_enumerate(t):
    ids = t.input("ids", t.ints(9, 7, 1, low=1), [[4, 1, 0, 2]])
    return t.forward(
        pairs=t.layers.sequence_enumerate(ids, 2), triples=t.layers.sequence_enumerate(ids, 3, 99)
    )


def case_mask(t):
    lengths = t.input("lengths", np.array([2, 0, 4], "int64"))
    return t.forward(
        longest=t.layers.sequence_mask(lengths),
        fixed=t.layers.sequence_mask(lengths, maxlen=6, dtype="float32"),
        by_tensor=t.layers.sequence_mask(lengths, maxlen=t.layers.fill_constant([1], "int32", 5)),
    )


def case_im2sequence(t):
    x = t.input("x", t.rand(2, 2, 4, 5), grad=True)
    return t.backward(t.layers.im2sequence(x, filter_size=[2, 3], stride=[2, 1]))


def case_im2sequence_padding(t):
    x = t.input("x", t.rand(1, 2, 3, 3), grad=True)
    return t.backward(t.layers.im2sequence(x, filter_size=2, stride=2, padding=[1, 0, 0, 1]))


def case_row_conv(t):
    return t.backward(t.layers.row_conv(sequences(t, [[4, 1, 2]], 3), 2))


def case_pool_matrices(t):
    x = sequences(t, [[2, 3, 1]], 2, 3)
    pools = {k: t.layers.sequence_pool(x, k) for k in ("MAX", "Sqrt", "average", "last")}
    return t.backward(t.layers.sums([pools[k] for k in sorted(pools)]), **pools)


def case_pool_vector(t):
    return t.backward(t.layers.sequence_pool(sequences(t, [[2, 0, 3]]), "sum", pad_value=-2.0))


def case_pool_max_for_inference(t):
    x = sequences(t, [[1, 2], [3, 0, 2]], 3)
    return t.forward(out=t.layers.sequence_pool(x, "max", is_test=True, pad_value=9.0))


def case_pool_max_index(t):
    out = t.layers.sequence_pool(sequences(t, [[3, 0, 4]], 3), "max")
    return t.forward(out=out, index=out.op.output("MaxIndex")[0])


def case_pool_max_with_ties(t):
    x = t.input("x", np.array([[1, 2], [1, 0], [0, 2], [5, 5], [5, 5]], "float32"), [[3, 2]], True)
    return t.backward(t.layers.sequence_pool(x, "max"))


def case_softmax_float64(t):
    return t.backward(t.layers.sequence_softmax(sequences(t, [[1, 0, 4]], 1, dtype="float64")))


def case_conv_window_ahead(t):
    x = sequences(t, [[4, 2, 3]], 2)
    return t.backward(t.layers.sequence_conv(x, 3, 2, padding_start=1, act="relu", name="ahead"))


def case_conv_wider_than_sequences(t):
    return t.backward(t.layers.sequence_conv(sequences(t, [[2, 1]], 2), 2, 7, padding=False))


def case_conv_trained_padding(t):
    x = sequences(t, [[4, 2, 3]], 2)
    inputs = {
        "X": x,
        "Filter": t.layers.create_parameter([8, 3], "float32"),
        "PaddingData": t.layers.create_parameter([3, 2], "float32"),
    }
    attrs = {"contextLength": 4, "contextStart": -2, "paddingTrainable": True}
    return t.forward(out=appended(t, "sequence_conv", inputs, attrs))


def case_expand_rows_by_outer_level(t):
    x, y = (
        t.input("x", t.rand(2, 2, 2), grad=True),
        t.input("y", t.rand(7, 1), [[1, 3], [2, 1, 0, 4]]),
    )
    return t.backward(t.layers.sequence_expand(x, y, ref_level=0))


def case_expand_integers(t):
    x, y = t.input("x", t.ints(9, 4, 1), [[1, 0, 3]]), t.input("y", t.rand(5, 1), [[2, 2, 1]])
    return t.forward(out=t.layers.sequence_expand(x, y))


def case_expand_as_replaces_lod(t):
    x, y = sequences(t, [[1, 2]], 2), t.input("y", t.rand(5, 3), [[2, 0, 3]])
    return t.backward(t.layers.sequence_expand_as(x, y))


def case_concat_three_of_matrices(t):
    lengths = {"a": [1, 0], "b": [2, 2], "c": [0, 3]}
    parts = [sequences(t, [lengths[name]], 2, 2, name=name) for name in "abc"]
    return t.backward(t.layers.sequence_concat(parts))


def case_concat_ids(t):
    parts = [t.input("a", t.ints(9, 3, 1), [[1, 2]]), t.input("b", t.ints(9, 4, 1), [[3, 1]])]
    return t.forward(out=t.layers.sequence_concat(parts))


def case_slice_matrices(t):
    offset, length = t.input("offset", column([0, 3])), t.input("length", column([2, 1]))
    return t.backward(t.layers.sequence_slice(sequences(t, [[2, 4]], 2, 2), offset, length))


def case_pad_ids(t):
    ids = t.input("ids", t.ints(9, 5, 1), [[2, 3, 0]])
    out, length = t.layers.sequence_pad(ids, t.layers.fill_constant([1], "int64", -7), 4)
    return t.forward(out=out, length=length)


def case_pad_matrices_and_unpad(t):
    x, fill = sequences(t, [[3, 1]], 2, 2), t.input("fill", t.rand(2, 2), shape=[2, 2])
    padded, length = t.layers.sequence_pad(x, fill)
    return t.backward(t.layers.sequence_unpad(padded * padded, length), padded=padded)


def case_unpad_replaces_lod(t):
    x = t.input("x", t.rand(3, 2, 2), [[1, 2]], grad=True)
    return t.backward(t.layers.sequence_unpad(x, t.input("length", np.array([1, 0, 2], "int64"))))


def case_reshape_ids_with_empty_sequence(t):
    ids = t.input("ids", t.ints(9, 4, 2), [[1, 0, 3]])
    return t.forward(out=t.layers.sequence_reshape(ids, 1), same=t.layers.sequence_reshape(ids, 2))


def case_reverse_ids(t):
    return t.forward(out=t.layers.sequence_reverse(t.input("ids", t.ints(9, 5, 2, 2), [[4, 1]])))


def case_scatter_with_empty_sequence(t):
    x, index = t.input("x", t.rand(3, 4), grad=True), t.input("i", column([3, 3, 0]), [[2, 0, 1]])
    return t.forward(
        out=t.layers.sequence_scatter(x, index, sequences(t, [[2, 0, 1]], 1, name="u"))
    )


def case_enumerate_int32(t):
    ids = t.input("ids", t.ints(9, 4, 1, dtype="int32"), [[1, 3]])
    return t.forward(
        two=t.layers.sequence_enumerate(ids, 2), six=t.layers.sequence_enumerate(ids, 6, -1)
    )


def case_erase_two_levels(t):
    ids = t.input("ids", column([1, 2, 2, 3, 0, 2, 4]), [[1, 2], [3, 2, 2]])
    return t.forward(out=appended(t, "sequence_erase", {"X": ids}, {"tokens": [2, 4]}, "int64"))


def case_mask_of_matrix(t):
    lengths = t.input("lengths", np.array([[1, 5], [0, 3]], "int32"))
    return t.forward(
        longest=t.layers.sequence_mask(lengths, dtype="bool"),
        cut=t.layers.sequence_mask(lengths, maxlen=2, dtype="float64"),
    )


def case_mask_of_sequences(t):
    return t.forward(out=t.layers.sequence_mask(t.input("lengths", column([2, 1, 3]), [[1, 2]])))


def case_im2sequence_one_pixel(t):
    return t.backward(
        t.layers.im2sequence(t.input("x", t.rand(2, 3, 2, 2), grad=True), padding=[0, 1])
    )


def case_im2sequence_real_sizes(t):
    x = t.input("x", t.rand(3, 2, 4, 6))
    sizes = t.input("sizes", np.array([[8, 12], [5, 7], [4, 9]], "float32"))
    return t.forward(out=t.layers.im2sequence(x, 2, [1, 2], input_image_size=sizes, out_stride=2))


def case_im2sequence_real_sizes_with_padding(t):
    x = t.input("x", t.rand(2, 1, 4, 5))
    sizes = t.input("sizes", np.array([[2, 3], [4, 4]], "float32"))
    return t.forward(out=t.layers.im2sequence(x, 3, padding=1, input_image_size=sizes))


def case_im2sequence_real_size_of_one_image(t):
    x, sizes = t.input("x", t.rand(1, 1, 4, 5)), t.input("sizes", np.array([[2, 3]], "float32"))
    return t.forward(out=t.layers.im2sequence(x, 2, input_image_size=sizes))


def case_row_conv_long_context(t):
    return t.backward(t.layers.row_conv(sequences(t, [[2, 3]], 2), 4, act="tanh"))


def case_row_conv_padded(t):
    return t.backward(t.layers.row_conv(t.input("x", t.rand(2, 4, 3), grad=True), 1))


def case_reset_by_offsets_of_layer(t):
    x = sequences(t, [[1, 1], [2, 3]], 2)
    offsets = t.layers.assign(np.array([0, 0, 4, 5], "int32"))
    return t.backward(t.layers.sequence_pool(t.layers.lod_reset(x, offsets), "max"))


def case_append_by_tensor(t):
    x, offsets = sequences(t, [[1, 2]], 2), t.input("offsets", np.array([0, 2, 2, 3], "int32"))
    return t.forward(out=t.layers.lod_append(x, offsets))


def case_append_to_plain_rows(t):
    return t.backward(t.layers.lod_append(t.input("x", t.rand(4, 2), grad=True), [0, 3, 4]))


def case_append_takes_whole_lod(t):
    y = t.input("y", t.ints(3, 3, 1), [[2], [1, 2]])
    return t.forward(out=t.layers.lod_append(sequences(t, [[3]], 2), y))


def case_embedding_and_pool(t):
    ids = t.input("ids", column([1, 4, 2, 0, 4, 1]), [[3, 1, 2]])
    return t.backward(t.fluid.contrib.layers.fused_embedding_seq_pool(ids, [5, 3], padding_idx=-1))


def case_match_matrix(t):
    grids, products = matched(t)[2]
    return t.backward(grids, products=products)


def case_convolved_grids(t):
    x, y, (grids, _) = matched(t)
    return t.backward(
        t.fluid.contrib.layers.var_conv_2d(grids, x, y, 2, 3, [3, 2], [1, 2], act="relu")
    )


def case_largest_of_grids(t):
    x, y, (grids, _) = matched(t)
    return t.backward(t.fluid.contrib.layers.sequence_topk_avg_pooling(grids, x, y, [1, 3, 4], 2))


def case_nests(t):
    utils = t.layers.utils
    nest = {"b": (1, [2, 3]), "a": 4}
    packed = utils.pack_sequence_as(nest, [5, 6, 7, 8])
    return {
        "flat": utils.flatten(nest),
        "packed": repr(packed),
        "mapped": repr(utils.map_structure(lambda x, y: x * y, nest, packed)),
        "leaf": utils.flatten("word"),
        "kinds": [utils.is_sequence(x) for x in ("ab", [], {}, (), range(2), np.zeros(2), {1})],
        "pair": utils.convert_to_list(3, 2, "size") + utils.convert_to_list((4, 5), 2, "size"),
    }
