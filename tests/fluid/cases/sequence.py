"""The sequence_* layers and their relatives."""

import numpy as np


def sequences(t, lengths, *width, name="x"):
    return t.input(name, t.rand(sum(lengths[-1]), *width), lengths, grad=True)


def pooled(t, kind):
    return t.backward(t.layers.sequence_pool(sequences(t, [[3, 1, 4]], 2), kind))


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
