"""Making, feeding and changing LoD, and how it travels through ordinary layers."""

import numpy as np


def describe(tensor):
    results = {"tensor": tensor, "shape": list(tensor.shape())}
    results["valid"] = tensor.has_valid_recursive_sequence_lengths()
    for level, lengths in enumerate(tensor.recursive_sequence_lengths()):
        results["lengths%d" % level] = lengths
    return results


def case_create_from_array(t):
    return describe(t.fluid.create_lod_tensor(t.rand(6, 2), [[2, 0, 4]], t.place))


def case_create_two_levels(t):
    return describe(t.fluid.create_lod_tensor(t.ints(9, 7, 1), [[2, 1], [3, 1, 3]], t.place))


def case_create_from_lists(t):
    return describe(t.fluid.create_lod_tensor([[4, 1, 7], [2, 9]], [[3, 2]], t.place))


def case_create_from_tensor(t):
    first = t.fluid.create_lod_tensor(t.rand(5, 2), [[2, 3]], t.place)
    return describe(t.fluid.create_lod_tensor(first, [[1, 1, 3]], t.place))


def case_tensor_setters(t):
    by_offsets, by_lengths = t.fluid.LoDTensor(), t.fluid.LoDTensor()
    by_offsets.set(t.rand(5, 2), t.place)
    by_offsets.set_lod([[0, 1, 3], [0, 2, 2, 5]])
    by_lengths.set(t.ints(9, 4, 1), t.place)
    by_lengths.set_recursive_sequence_lengths([[1, 3]])
    return dict(describe(by_offsets), other=by_lengths)


def case_validity(t):
    tensor, valid = t.fluid.LoDTensor(), []
    tensor.set_recursive_sequence_lengths([[2, 3]])
    for rows in (4, 5, 6):
        tensor.set(t.rand(rows, 1), t.place)
        valid.append(tensor.has_valid_recursive_sequence_lengths())
    return {"valid": valid}


def case_feeder(t):
    words = t.layers.data("words", [1], dtype="int64", lod_level=1)
    image = t.layers.data("image", [2, 2])
    label = t.layers.data("label", [1], dtype="int64")
    samples = [([3, 1, 4], t.rand(4), 1), ([5], t.rand(4), 0), ([9, 2], t.rand(4), 2)]
    return t.fluid.DataFeeder([words, image, label], t.place).feed(samples)


def case_feeder_two_levels(t):
    text = t.layers.data("text", [1], dtype="int64", lod_level=2)
    t.feed = t.fluid.DataFeeder([text], t.place).feed([([[1, 2], [3]],), ([[4, 5, 6]],)])
    sentences = t.layers.sequence_pool(t.layers.embedding(text, [7, 3]), "sum")
    return t.forward(text=text, sentences=sentences, texts=t.layers.sequence_pool(sentences, "max"))


def case_data_declarations(t):
    declared = {
        "batched": t.layers.data("a", [3, 2]),
        "exact": t.layers.data("b", [3, 2], append_batch_size=False),
        "leading": t.layers.data("c", [-1, 4], lod_level=1),
        "inner": t.layers.data("d", [4, -1], lod_level=2),
        "modern": t.fluid.data("e", [None, 5], lod_level=1),
    }
    return {k: list(v.shape) + [v.lod_level] for k, v in declared.items()}


def case_data_with_free_dimension(t):
    x = t.layers.data("x", [-1, 3], lod_level=2)
    t.feed["x"] = t.fluid.create_lod_tensor(t.rand(6, 3), [[1, 2], [2, 1, 3]], t.place)
    return t.forward(out=t.layers.sequence_pool(t.layers.fc(x, 2), "average"))


def case_reset_like_other(t):
    x = t.input("x", t.rand(6, 2), [[2, 4]], grad=True)
    y = t.input("y", t.ints(5, 6, 1), [[2, 1], [1, 3, 2]])
    return t.backward(t.layers.lod_reset(x, y))


def case_reset_from_offsets(t):
    x = t.input("x", t.rand(6, 2), grad=True)
    out = t.layers.lod_reset(x, t.input("offsets", np.array([0, 1, 4, 6], "int32")))
    return t.forward(out=out, pooled=t.layers.sequence_pool(out, "sum"))


def case_reset_to_target(t):
    x = t.input("x", t.rand(6, 2), [[3, 3]], grad=True)
    regrouped = t.layers.lod_reset(x, target_lod=[0, 1, 2, 6])
    return t.backward(t.layers.sequence_pool(regrouped, "average"), regrouped=regrouped)


def case_append(t):
    x = t.input("x", t.rand(4, 2), [[1, 3]])
    return t.forward(out=t.layers.lod_append(x, [0, 1, 2, 3, 4]))


def case_through_embedding_and_fc(t):
    ids = t.input("ids", t.ints(6, 7, 1), [[3, 0, 4]])
    vectors = t.layers.embedding(ids, [6, 3], padding_idx=2)
    return t.backward(t.layers.fc(vectors, 2, act="tanh"), vectors=vectors)


def case_through_elementwise(t):
    x = t.input("x", t.rand(5, 2), [[2, 3]])
    y = t.input("y", t.rand(5, 2), [[4, 1]])
    dense = t.input("dense", t.rand(5, 2))
    return t.forward(xy=x + y, yx=y * x, x_dense=x - dense, dense_x=dense - x, scaled=2 * x + 1)


def case_through_concat_and_split(t):
    x = t.input("x", t.rand(5, 2), [[2, 3]])
    dense = t.input("dense", t.rand(5, 4))
    wide = t.layers.concat([x, dense], axis=1)
    left, right = t.layers.split(wide, 2, dim=1)
    return t.forward(
        wide=wide, left=left, right=right, dense_first=t.layers.concat([dense, x], axis=1)
    )


def case_through_concat_rows(t):
    x = t.input("x", t.rand(5, 2), [[2, 3]])
    y = t.input("y", t.rand(3, 2), [[1, 2]])
    return t.forward(out=t.layers.concat([x, y], axis=0))


def case_through_cast_and_reshape(t):
    x = t.input("x", t.rand(4, 6) * 5, [[1, 3]])
    return t.forward(
        cast=t.layers.cast(x, "int32"),
        same_rows=t.layers.reshape(x, [-1, 2, 3]),
        more_rows=t.layers.reshape(x, [-1, 3]),
        transposed=t.layers.transpose(x, [1, 0]),
    )


def case_through_classifier(t):
    x = t.input("x", t.rand(5, 4), [[1, 1], [2, 3]], grad=True)
    label = t.input("label", t.ints(4, 5, 1), [[1, 1], [2, 3]])
    probs = t.layers.softmax(x)
    best, index = t.layers.topk(probs, 2)
    return t.backward(t.layers.cross_entropy(probs, label), probs=probs, best=best, index=index)


def case_through_reductions(t):
    x = t.input("x", t.rand(5, 3), [[2, 3]])
    return t.forward(
        per_row=t.layers.reduce_sum(x, dim=1, keep_dim=True),
        per_column=t.layers.reduce_sum(x, dim=0),
        mean=t.layers.mean(x),
        sums=t.layers.sums([x, t.layers.relu(x)]),
    )


def case_new_lod_on_each_run(t):
    out = t.layers.sequence_pool(t.input("x", t.rand(5, 2), [[2, 3]]), "sum")
    results = t.forward(first=out)
    for key, lengths in (("same_rows", [4, 1]), ("other_rows", [1, 2, 4])):
        t.feed["x"] = t.fluid.create_lod_tensor(t.rand(sum(lengths), 2), [lengths], t.place)
        results.update(t.fetch(**{key: out}))
    return results
