"""The linear-chain CRF and chunk evaluation."""

import numpy as np

CHUNK_RESULTS = ("precision", "recall", "f1", "guessed", "true", "correct")


def column(values, dtype="int64"):
    return np.array(values, dtype).reshape(-1, 1)


def tokens(t, name, rows, dtype="int64"):
    return t.input(
        name, column([x for row in rows for x in row], dtype), [[len(row) for row in rows]]
    )


def chunk_scores(t, guess, truth, *args, **kwargs):
    names = ("precision", "recall", "f1", "guessed", "true", "correct")
    scores = t.layers.chunk_eval(
        tokens(t, "guess", guess), tokens(t, "truth", truth), *args, **kwargs
    )
    return t.forward(**dict(zip(names, scores)))


def random_chunks(t, scheme, tags, **options):
    lengths = [[40, 0, 1, 25, 14]]
    truth = t.ints(3 * tags + 1, 80, 1)
    guess = np.where(t.rand(80, 1) < 0.6, truth, t.ints(3 * tags + 1, 80, 1))
    guess, truth = t.input("guess", guess, lengths), t.input("truth", truth, lengths)
    scores = t.layers.chunk_eval(guess, truth, scheme, 3, **options)
    return t.forward(**dict(zip(CHUNK_RESULTS, scores)))


def case_crf(t):
    emission = t.input("emission", t.rand(8, 3), [[3, 1, 4]], grad=True)
    label = t.input("label", t.ints(3, 8, 1), [[3, 1, 4]])
    weights = t.fluid.ParamAttr(name="transition")
    cost = t.layers.linear_chain_crf(emission, label, weights)
    path, hits = (
        t.layers.crf_decoding(emission, weights),
        t.layers.crf_decoding(emission, weights, label),
    )
    return t.backward(cost, path=path, hits=hits)


def case_crf_padded(t):
    emission = t.input("emission", t.rand(2, 4, 3), grad=True)
    label, length = t.input("label", t.ints(3, 2, 4, 1)), t.input("length", column([2, 4]))
    weights = t.fluid.ParamAttr(name="transition")
    cost = t.layers.linear_chain_crf(emission, label, weights, length)
    return t.backward(cost, path=t.layers.crf_decoding(emission, weights, length=length))


def case_chunk_iob(t):
    return chunk_scores(
        t, [[0, 1, 4, 2, 3, 2], [3, 4, 0]], [[0, 1, 4, 2, 3, 3], [2, 4, 0]], "IOB", 2
    )


def case_chunk_iobes_with_exclusion(t):
    guess, truth = [[0, 1, 2, 8, 7, 3], [4, 6, 3, 3]], [[0, 1, 2, 8, 7, 8], [4, 6, 0, 2]]
    return chunk_scores(t, guess, truth, "IOBES", 2, excluded_chunk_types=[1])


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
