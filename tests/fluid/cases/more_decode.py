"""Beam search, CTC, CRF and their metrics on further arguments, shapes and LoDs."""

import numpy as np

END = 1
CHUNK_RESULTS = ("precision", "recall", "f1", "guessed", "true", "correct")


def column(values, dtype="int64"):
    return np.array(values, dtype).reshape(-1, 1)


def tokens(t, name, rows, dtype="int64"):
    return t.input(
        name, column([x for row in rows for x in row], dtype), [[len(row) for row in rows]]
    )


def beam_step(t, lengths, previous, scores, beam_size, ids=None, **options):
    rows = len(previous)
    ids, scores, parents = t.layers.beam_search(
        t.input("pre_ids", column(previous), lengths),
        t.input("pre_scores", t.rand(rows, 1, high=0), lengths),
        None if ids is None else t.input("ids", ids, lengths),
        t.input("scores", scores, lengths),
        beam_size,
        END,
        return_parent_idx=True,
        **options,
    )
    return t.forward(ids=ids, scores=scores, parents=parents)


def case_beam_over_columns(t):
    return beam_step(t, [[2, 1], [1, 1, 1]], [3, END, 2], t.rand(3, 5, high=0), 3)


def case_beam_after_earlier_step(t):
    lengths = [[2, 0, 3], [2, 0, 0, 1, 1]]
    return beam_step(t, lengths, [3, 4, 2, 2], t.rand(4, 2, high=0), 2, t.ints(9, 4, 2, low=2))


def case_beam_wider_than_candidates(t):
    scores = t.rand(2, 2, low=0.1)
    return beam_step(t, [[1, 1], [1, 1]], [0, END], scores, 5, is_accumulated=False)


def case_beam_by_inner_level(t):
    return beam_step(t, [[1, 1], [2, 1]], [0, 2, 3], t.rand(3, 3, high=0), 2, level=1)


def case_beam_with_scores_of_one_level(t):
    ids, scores = t.layers.beam_search(
        t.input("pre_ids", column([0, 2, 3])),
        t.input("pre_scores", t.rand(3, 1)),
        None,
        t.input("scores", t.rand(3, 4), [[2, 1]]),
        2,
        END,
    )
    return t.forward(ids=ids, scores=scores)


def case_backtrace_by_hand(t):
    steps = [
        ([0, 0], [[1, 1], [1, 1]]),
        ([2, END, 3, 4], [[1, 1], [2, 2]]),
        ([5, END, END, END], [[2, 2], [1, 1, 0, 2]]),
        ([END, 6], [[2, 2], [2, 0, 0, 0]]),
    ]
    all_ids, all_scores = t.layers.create_array("int64"), t.layers.create_array("float32")
    for number, (ids, lengths) in enumerate(steps):
        at = t.layers.fill_constant([1], "int64", number)
        scores = t.rand(len(ids), 1) - number
        t.layers.array_write(t.input(f"ids{number}", column(ids), lengths), at, all_ids)
        t.layers.array_write(t.input(f"scores{number}", scores, lengths), at, all_scores)
    ids, scores = t.layers.beam_search_decode(all_ids, all_scores, 2, END)
    return t.forward(ids=ids, scores=scores)


def case_gather_tree_int32(t):
    ids, parents = t.ints(9, 6, 1, 4, dtype="int32"), t.ints(4, 6, 1, 4, dtype="int32")
    return t.forward(out=t.layers.gather_tree(t.input("ids", ids), t.input("parents", parents)))


def case_gather_tree_one_step(t):
    ids, parents = t.input("ids", t.ints(9, 1, 2, 2)), t.input("parents", t.ints(2, 1, 2, 2))
    return t.forward(out=t.layers.gather_tree(ids, parents))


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


def peaked(t, path):
    return np.eye(4, dtype="float32")[np.array(path)] + t.rand(*np.shape(path), 4, low=0, high=0.3)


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


def case_crf_with_empty_sequence(t):
    emission = t.input("emission", t.rand(7, 5) * 4, [[2, 0, 5]], grad=True)
    label, weights = t.input("label", t.ints(5, 7, 1), [[2, 0, 5]]), t.fluid.ParamAttr(name="w")
    cost = t.layers.linear_chain_crf(emission, label, weights)
    return t.backward(cost, path=t.layers.crf_decoding(emission, weights))


def case_crf_float64(t):
    emission = t.input("emission", t.rand(4, 2, dtype="float64"), [[1, 3]], grad=True)
    return t.backward(
        t.layers.linear_chain_crf(emission, t.input("label", t.ints(2, 4, 1), [[1, 3]]))
    )


def case_crf_padded_with_flat_labels(t):
    emission = t.input("emission", t.rand(3, 4, 3), grad=True)
    label, length = (
        t.input("label", t.ints(3, 3, 4)),
        t.input("length", np.array([3, 0, 1], "int64")),
    )
    weights = t.fluid.ParamAttr(name="w")
    cost = t.layers.linear_chain_crf(emission, label, weights, length)
    return t.backward(cost, hits=t.layers.crf_decoding(emission, weights, label, length))


def random_chunks(t, scheme, tags, **options):
    lengths = [[40, 0, 1, 25, 14]]
    truth = t.ints(3 * tags + 1, 80, 1)
    guess = np.where(t.rand(80, 1) < 0.6, truth, t.ints(3 * tags + 1, 80, 1))
    guess, truth = t.input("guess", guess, lengths), t.input("truth", truth, lengths)
    scores = t.layers.chunk_eval(guess, truth, scheme, 3, **options)
    return t.forward(**dict(zip(CHUNK_RESULTS, scores)))


def case_chunks_iob(t):
    return random_chunks(t, "IOB", 2, excluded_chunk_types=[0, 2])


def case_chunks_ioe(t):
    return random_chunks(t, "IOE", 2)


def case_chunks_iobes(t):
    return random_chunks(t, "IOBES", 4)


def case_chunks_plain(t):
    return random_chunks(t, "plain", 1)


def case_chunks_padded(t):
    truth = t.ints(5, 3, 9)
    guess = t.input("guess", np.where(t.rand(3, 9) < 0.7, truth, 4).reshape(3, 9, 1))
    length = t.input("length", np.array([9, 0, 4], "int64"))
    scores = t.layers.chunk_eval(
        guess, t.input("truth", truth.reshape(3, 9, 1)), "IOB", 2, seq_length=length
    )
    return t.forward(**dict(zip(CHUNK_RESULTS, scores)))


def case_no_chunks(t):
    scores = t.layers.chunk_eval(
        tokens(t, "guess", [[2, 2]]), tokens(t, "truth", [[2, 2]]), "IOB", 1
    )
    return t.forward(**dict(zip(CHUNK_RESULTS, scores)))
