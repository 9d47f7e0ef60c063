"""The CTC loss, greedy CTC decoding and the edit distance."""

import numpy as np


def column(values, dtype="int64"):
    return np.array(values, dtype).reshape(-1, 1)


def peaked(t, path):
    return np.eye(4, dtype="float32")[np.array(path)] + t.rand(*np.shape(path), 4, low=0, high=0.3)


def tokens(t, name, rows, dtype="int64"):
    return t.input(
        name, column([x for row in rows for x in row], dtype), [[len(row) for row in rows]]
    )


def case_warpctc(t):
    logits = t.input("logits", t.rand(9, 4), [[5, 4]], grad=True)
    label = t.input("label", column([1, 1, 3, 2], "int32"), [[3, 1]])
    return t.backward(t.layers.warpctc(logits, label))


def case_warpctc_last_blank_normalised(t):
    logits = t.input("logits", t.rand(8, 4), [[3, 5]], grad=True)
    label = t.input("label", column([0, 2, 1, 0], "int32"), [[2, 2]])
    return t.backward(t.layers.warpctc(logits, label, blank=3, norm_by_times=True))


def case_warpctc_padded(t):
    logits = t.input("logits", t.rand(5, 2, 4), grad=True, shape=[5, -1, 4])
    label = t.input("label", np.array([[2, 3, 0], [1, 2, 1]], "int32"))
    frames, size = (
        t.input("frames", np.array([4, 5], "int64")),
        t.input("size", np.array([2, 3], "int64")),
    )
    return t.backward(t.layers.warpctc(logits, label, input_length=frames, label_length=size))


def case_ctc_greedy(t):
    probs = t.input("probs", peaked(t, [2, 2, 0, 2, 1, 0, 0, 3, 3, 1]), [[5, 2, 3]])
    return t.forward(out=t.layers.ctc_greedy_decoder(probs, blank=0))


def case_ctc_greedy_padded(t):
    probs = t.input("probs", peaked(t, [[1, 3, 1, 1, 2], [0, 0, 2, 1, 1]]))
    out, length = t.layers.ctc_greedy_decoder(
        probs, 3, t.input("frames", column([5, 3])), padding_value=-1
    )
    return t.forward(out=out, length=length)


def case_edit_distance(t):
    guess = tokens(t, "guess", [[1, 2, 3, 4], [5], [2, 0, 2]])
    truth = tokens(t, "truth", [[1, 3, 4], [6, 5, 7], [2, 2]])
    raw, count = t.layers.edit_distance(guess, truth, normalized=False)
    relative, _ = t.layers.edit_distance(guess, truth, ignored_tokens=[0])
    return t.forward(raw=raw, count=count, relative=relative)


def case_edit_distance_padded(t):
    distance, count = t.layers.edit_distance(
        t.input("guess", t.ints(3, 3, 5)),
        t.input("truth", t.ints(3, 3, 4)),
        input_length=t.input("guess_length", np.array([5, 0, 3], "int64")),
        label_length=t.input("truth_length", np.array([4, 2, 1], "int64")),
    )
    return t.forward(distance=distance, count=count)


def case_warpctc_empty_and_tight_labels(t):
    logits = t.input("logits", t.rand(9, 5) * 3, [[3, 2, 4]], grad=True)
    label = tokens(t, "label", [[2, 2], [], [1, 2, 3, 4]], "int32")
    return t.backward(t.layers.warpctc(logits, label))


def case_warpctc_padded_normalised(t):
    logits = t.input("logits", t.rand(6, 3, 4), grad=True, shape=[6, -1, 4])
    label = t.input("label", np.array([[2, 3], [0, 1], [3, 3]], "int32"))
    frames = t.input("frames", np.array([2, 6, 4], "int64"))
    size = t.input("size", np.array([2, 1, 2], "int64"))
    return t.backward(t.layers.warpctc(logits, label, 1, True, frames, size))


def case_ctc_greedy_with_empty_results(t):
    probs = t.input("probs", peaked(t, [3, 3, 1, 1, 1, 3, 1, 3]), [[2, 0, 2, 3, 1]])
    return t.forward(out=t.layers.ctc_greedy_decoder(probs, blank=3))


def case_ctc_greedy_padded_with_empty_results(t):
    probs = t.input("probs", peaked(t, [[0, 0, 1], [2, 2, 2], [1, 0, 1]]))
    out, length = t.layers.ctc_greedy_decoder(probs, 0, t.input("frames", column([2, 0, 3])), 9)
    return t.forward(out=out, length=length)


def case_ctc_align_without_merging(t):
    ids = tokens(t, "ids", [[1, 1, 0, 2], [0, 2, 2]], "int32")
    block = t.fluid.default_main_program().global_block()
    out = block.create_var(name="aligned", dtype="int32")
    attrs = {"blank": 0, "merge_repeated": False}
    block.append_op(type="ctc_align", inputs={"Input": ids}, outputs={"Output": out}, attrs=attrs)
    return t.forward(out=out)


def case_edit_distance_with_empty_sequences(t):
    guess = tokens(t, "guess", [[], [1, 2], [], [4, 4, 4, 1, 2, 3]])
    truth = tokens(t, "truth", [[1, 2], [], [], [1, 2, 3, 4]])
    distance, count = t.layers.edit_distance(guess, truth, False, ignored_tokens=[3, 7])
    return t.forward(distance=distance, count=count)


def case_edit_distance_padded_raw(t):
    guess, truth = t.input("guess", t.ints(3, 4, 7)), t.input("truth", t.ints(3, 4, 6))
    sizes = t.input("a", column([7, 1, 0, 4])), t.input("b", column([2, 6, 0, 4]))
    distance, count = t.layers.edit_distance(guess, truth, False, None, *sizes)
    return t.forward(distance=distance, count=count)
