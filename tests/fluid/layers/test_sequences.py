"""Sequence layers where Fluid's own results are no guide: its bugs, its limits, and bad input."""

import itertools

import numpy as np
import pytest

from lodflow import errors, fluid
from lodflow.fluid import layers


class Session:
    """Declares each input from its value, and runs the default programs."""

    def __init__(self):
        self.feed, self.rng = {}, np.random.default_rng(0)
        self.executor = fluid.Executor(fluid.CPUPlace())

    def floats(self, *shape, dtype="float32"):
        return self.rng.uniform(-1, 1, shape).astype(dtype)

    def input(self, value, lengths=None, name=None, level=None):
        name, value = name or f"input{len(self.feed)}", np.asarray(value)
        level = len(lengths or ()) if level is None else level
        variable = fluid.data(name, [-1, *value.shape[1:]], str(value.dtype), level)
        variable.stop_gradient = value.dtype.kind != "f"
        place = fluid.CPUPlace()
        self.feed[name] = fluid.create_lod_tensor(value, lengths, place) if lengths else value
        return variable

    def rows(self, lengths, *width, name=None):
        return self.input(self.floats(sum(lengths), *width), [lengths], name)

    def ids(self, *sequences, name=None):
        flat = np.array([x for each in sequences for x in each], "int64").reshape(-1, 1)
        return self.input(flat, [list(map(len, sequences))], name)

    def start(self):
        self.executor.run(fluid.default_startup_program())

    def fetch(self, *variables):
        return self.executor.run(feed=self.feed, fetch_list=list(variables), return_numpy=False)

    def run(self, *variables):
        self.start()
        return [np.array(each) for each in self.fetch(*variables)]


@pytest.fixture
def s():
    return Session()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def value_of(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


def test_softmax_of_extreme_scores(s):
    x = s.input(np.array([300, 300, -200, -200, -200], "float32"), [[2, 3]])
    np.testing.assert_allclose(s.run(layers.sequence_softmax(x))[0], [1 / 2] * 2 + [1 / 3] * 3)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: layers.dynamic_lstm(x, 8, dtype="float64")[1],
        lambda x: layers.dynamic_lstm(x, 8, use_peepholes=False, dtype="float64")[1],
        lambda x: layers.dynamic_lstmp(x, 8, 3, dtype="float64", cell_clip=0.3, proj_clip=0.1)[0],
        lambda x: layers.sequence_pool(layers.sequence_conv(x, 2), "sqrt"),
        lambda x: layers.row_conv(x, 2),
    ],
    ids=["cell", "cell without peepholes", "clipped projection", "conv and pool", "row_conv"],
)
def test_float64_gradients_by_finite_differences(s, layer):
    rows, direction, lengths = s.floats(5, 8, dtype="float64"), s.floats(5, 8), [[2, 0, 3]]
    x = s.input(rows, lengths, "x")
    loss = layers.reduce_sum(layers.sin(layer(x)))
    (gradient,) = s.run(*fluid.gradients(loss, x))
    ends = []
    for step in (1e-6, -1e-6):
        moved = rows + step * direction.astype("float64")
        s.feed["x"] = fluid.create_lod_tensor(moved, lengths, fluid.CPUPlace())
        ends.append(np.array(s.fetch(loss)[0]).item())
    assert np.abs(gradient).max() > 1e-3
    assert (gradient * direction).sum() == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)


def test_the_projection_gets_the_cells_activation_as_in_fluid(s):
    x = s.rows([1], 8)
    options = {"param_attr": "w", "use_peepholes": False, "proj_activation": "sigmoid"}
    with pytest.warns(UserWarning, match="ignores proj_activation"):
        projection, cell = s.run(*layers.dynamic_lstmp(x, 8, 3, **options))
    hidden = sigmoid(np.array(s.feed[x.name])[:, 6:]) * np.tanh(cell)
    np.testing.assert_allclose(projection, np.tanh(hidden @ value_of("w_proj")), rtol=1e-5)


def test_activations_that_fluid_drops_give_a_warning(s):
    with pytest.warns(UserWarning, match="gru_unit uses sigmoid and tanh") as caught:
        layers.gru_unit(s.input(s.floats(1, 3)), s.input(s.floats(1, 1)), 3, activation="relu")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="BasicLSTMUnit uses sigmoid and tanh"):
        layers.LSTMCell(2, activation=layers.relu)


def test_rnn_takes_a_flat_list_of_states(s):
    x, h, c = s.input(s.floats(2, 3, 4)), s.input(s.floats(2, 5)), s.input(s.floats(2, 5))
    cell, states = layers.LSTMCell(5), [h, c]
    _, last = layers.rnn(cell, x, states)
    for step in range(3):
        _, states = cell(x[:, step], states)
    found = s.run(*last, *states)
    np.testing.assert_allclose(found[:2], found[2:], atol=1e-6)


@pytest.mark.parametrize("directions", [1, 2])
def test_cudnn_lstm_against_a_loop(s, directions):
    x, starts = s.floats(4, 3, 5), s.floats(2, 2 * directions, 3, 2)
    inputs = s.input(x), s.input(starts[0]), s.input(starts[1])
    found = s.run(*layers.lstm(*inputs, 4, 2, 2, 0.5, is_bidirec=directions == 2, is_test=True))
    flat, finals = iter(value_of("cudnn_lstm_0.w_0")), np.zeros_like(starts)

    def next_part(*shape):
        return np.reshape(list(itertools.islice(flat, np.prod(shape))), shape)

    widths = [5] * directions + [2 * directions] * directions
    weights = [(next_part(8, width), next_part(8, 2)) for width in widths]
    biases = [next_part(8) + next_part(8) for _ in widths]
    assert next(flat, None) is None
    for layer in range(2):
        out = np.zeros((4, 3, directions, 2))
        for direction in range(directions):
            at = layer * directions + direction
            h, c = starts[:, at]
            for step in range(4)[:: -1 if direction else 1]:
                gates = x[step] @ weights[at][0].T + h @ weights[at][1].T + biases[at]
                enter, forget, candidate, output = np.split(gates, 4, 1)
                c = sigmoid(forget) * c + sigmoid(enter) * np.tanh(candidate)
                h = out[step, :, direction] = sigmoid(output) * np.tanh(c)
            finals[:, at] = h, c
        x = out.reshape(4, 3, -1)
    for have, want in zip(found, (x, *finals), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


def test_cudnn_lstm_drops_between_layers_with_new_masks(s):
    x, start = s.input(s.floats(4, 3, 5)), s.input(s.floats(2, 3, 6))
    out, hidden, _ = layers.lstm(x, start, start, 4, 6, 2, dropout_prob=0.5, seed=3)
    first, second = s.run(out, hidden), [np.array(each) for each in s.fetch(out, hidden)]
    np.testing.assert_array_equal(first[1][0], second[1][0])
    assert first[0].all()
    assert not np.allclose(first[0], second[0])


class Bigrams(layers.RNNCell):
    """Scores the next id by the last, more sharply at each step so that no two paths tie."""

    def call(self, inputs, states):
        return inputs * (1 + states / 7), states + 1


def naive_beams(logits, beam_size, end, most):
    beams = [(0.0, (0,))]
    while len(beams[0][1]) <= most and any(ids[-1] != end for _, ids in beams):
        sharpened = logits * (1 + (len(beams[0][1]) - 1) / 7)
        log_probs = sharpened - np.log(np.exp(sharpened).sum(1, keepdims=True))
        offers = [
            (score, (*ids, end)) if ids[-1] == end else (score + log_probs[ids[-1], x], (*ids, x))
            for score, ids in beams
            for x in ([end] if ids[-1] == end else range(len(log_probs)))
        ]
        beams = sorted(offers, reverse=True)[:beam_size]
    return [ids[1:] for _, ids in beams]


@pytest.mark.parametrize("is_test", [False, True])
def test_beams_are_followed_as_they_change_places(s, is_test):
    table = s.input(s.floats(5, 5), name="table")

    def logits_after(ids):
        return layers.reshape(layers.gather(table, layers.reshape(ids, [-1])), [-1, 3, 5])

    decoder = layers.BeamSearchDecoder(Bigrams(), 0, 1, 3, logits_after)
    start = s.input(np.zeros((1, 1), "float32"))
    ids, last, lengths = layers.dynamic_decode(decoder, start, 6, False, True, is_test, True)
    s.start()
    for _ in range(12):
        logits = s.feed["table"] = s.floats(5, 5) * 3
        expected = naive_beams(logits, 3, 1, 7)
        counts = [each.index(1) + 1 if 1 in each else len(each) for each in expected]
        found = [np.array(x) for x in s.fetch(ids, lengths, last.lengths, last.cell_states)]
        assert found[0][0].T.tolist() == [list(each) for each in expected]
        assert [each.ravel().tolist() for each in found[1:]] == [counts] * 3


def test_all_blank_frames_decode_to_no_rows(s):
    out = layers.ctc_greedy_decoder(s.input(np.eye(3, dtype="float32")[[0] * 4], [[1, 3]]), 0)
    (found,) = s.fetch(out)
    assert np.array(found).shape == (0, 1)
    assert found.lod() == [[0, 0, 0]]


def test_padded_edit_distance_ignores_tokens(s):
    guess, truth = s.input([[1, 0, 2, 9], [3, 3, 9, 9]]), s.input([[0, 1, 2], [3, 0, 4]])
    lengths = s.input([3, 2]), s.input([3, 3])
    distance, count = s.run(*layers.edit_distance(guess, truth, True, [0], *lengths))
    assert distance.tolist() == [[0], [0.5]]
    assert count.tolist() == [2]


def test_two_levels_work_where_fluid_allows_one(s):
    rows = s.floats(5, 6)
    nested, flat = s.input(rows, [[1, 2], [2, 0, 3]]), s.input(rows, [[2, 0, 3]])

    def network(x):
        x = layers.sequence_conv(layers.sequence_reverse(x), 6, param_attr="conv", bias_attr=False)
        return layers.row_conv(layers.dynamic_gru(x, 2, "gru", False), 1, "row")

    outputs = network(nested), network(flat)
    s.start()
    ours, theirs = s.fetch(*outputs)
    np.testing.assert_allclose(np.array(ours), np.array(theirs), atol=1e-6)
    assert ours.lod() == [[0, 1, 3], [0, 2, 2, 5]]


def test_batches_without_rows(s):
    x, tags = s.rows([0, 0], 6), s.ids([], [])
    found = s.run(
        layers.sequence_pool(layers.dynamic_gru(layers.sequence_conv(x, 6), 2), "max"),
        layers.sequence_pad(x, layers.zeros([1], "float32"))[0],
        layers.linear_chain_crf(x, tags, "crf"),
        layers.crf_decoding(x, "crf"),
        layers.chunk_eval(tags, tags, "IOB", 2)[2],
        layers.sequence_mask(s.input(np.zeros(0, "int64"))),
    )
    assert [each.shape for each in found] == [(2, 2), (2, 0, 6), (2, 1), (0, 1), (1,), (0, 0)]
    assert not any(each.any() for each in found)


def test_layers_work_in_dygraph():
    with fluid.dygraph.guard(fluid.CPUPlace()):
        x = fluid.dygraph.to_variable(np.arange(12, dtype="float32").reshape(2, 3, 2))
        x.stop_gradient = False
        lengths = fluid.dygraph.to_variable(np.array([1, 3]))
        assert layers.sequence_mask(lengths).numpy().tolist() == [[1, 0, 0], [1, 1, 1]]
        sums = layers.sequence_pool(layers.sequence_unpad(x, lengths), "sum")
        layers.reduce_sum(sums).backward()
        assert sums.numpy().tolist() == [[0, 1], [24, 27]]
        assert x.gradient()[..., 0].tolist() == [[1, 0, 0], [1, 1, 1]]
        best, counts = layers.ctc_greedy_decoder(x, 0, lengths, padding_value=7)
        assert (best.numpy().tolist(), counts.numpy().tolist()) == ([[1, 7, 7]] * 2, [[1], [1]])


def one_level_beam(s):
    ids = layers.lod_reset(s.input(np.zeros((2, 1), "int64")), target_lod=[0, 1, 2])
    scores, at = layers.lod_reset(s.input(s.floats(2, 1)), ids), layers.zeros([1], "int64")
    return layers.beam_search_decode(
        layers.array_write(ids, at), layers.array_write(scores, at), 2, 1
    )


def beam_start_of_one_sequence(s):
    scores = layers.lod_reset(s.input(s.floats(3, 1)), target_lod=[0, 3])
    return layers.sequence_expand(s.input(s.floats(3, 2)), layers.lod_reset(scores * 2, scores))


def beam_step(s, scores, **options):
    lengths = [[1, 1], [1, 1]]
    ids, totals = s.input(np.zeros((2, 1), "int64"), lengths), s.input(s.floats(2, 1), lengths)
    return layers.beam_search(ids, totals, None, scores, 2, 1, **options)


class Forgetful(layers.RNNCell):
    def call(self, inputs, states):
        return inputs, states[0]


MISTAKES = {
    "no LoD": (
        lambda s: layers.sequence_pool(s.input(s.floats(3, 2), name="clicks", level=1), "sum"),
        r"'clicks'.*LoD.*create_lod_tensor",
    ),
    "no LoD behind a layer": (
        lambda s: layers.dynamic_gru(layers.fc(s.input(s.floats(3, 2), None, "words", 1), 6), 2),
        r"dynamic_gru: .* no LoD.*'words'|'words'.*LoD",
    ),
    "pool type": (lambda s: layers.sequence_pool(s.rows([2], 1), "mean"), r"'MEAN'.*'AVERAGE'"),
    "array for a variable": (lambda s: layers.sequence_conv(s.floats(3, 2), 2), "not a variable"),
    "lengths as offsets": (
        lambda s: layers.lod_reset(s.rows([5], 1), target_lod=[2, 3]),
        r"not the offsets.*lengths, that is \[0, 2, 5\]",
    ),
    "offsets that miss rows": (
        lambda s: layers.lod_reset(s.rows([5], 1), target_lod=[0, 4]),
        "covers 4 rows, but x has 5",
    ),
    "nothing to reset to": (lambda s: layers.lod_reset(s.rows([5], 1)), "neither y nor"),
    "floats as offsets": (
        lambda s: layers.lod_reset(s.rows([2], 1), s.input(s.floats(2))),
        "y has no LoD",
    ),
    "level that does not nest": (
        lambda s: layers.lod_append(s.rows([2, 3], 1), [0, 5]),
        "1 sequence, but the level above it counts 5",
    ),
    "expand by other sequences": (
        lambda s: layers.sequence_expand(s.rows([1, 2], 1), s.rows([1, 1, 1], 1)),
        "has 2 sequences, but .* has 3 sequences",
    ),
    "expand by a missing level": (
        lambda s: layers.sequence_expand(s.rows([1], 1), s.rows([1], 1), 1),
        "ref_level is 1",
    ),
    "beam start of one sequence": (beam_start_of_one_sequence, r"by lod_reset.*two levels"),
    "beam start of one level": (one_level_beam, r"lod_reset.* need two levels"),
    "beam scores without LoD": (
        lambda s: beam_step(s, s.input(s.floats(2, 3))),
        r"scores.* no LoD.*lod_reset|'input0' has no LoD.*lod_reset",
    ),
    "beam scores of other rows": (lambda s: beam_step(s, s.rows([3], 3)), "pre_scores|input2"),
    "tensors for arrays": (
        lambda s: layers.beam_search_decode(s.ids([1]), s.rows([1], 1), 2, 1),
        "array_write",
    ),
    "parent beyond the beams": (
        lambda s: layers.gather_tree(s.input([[[1]], [[2]]]), s.input([[[0]], [[3]]])),
        r"parents\[1, 0, 0\] is 3",
    ),
    "slice beyond its sequence": (
        lambda s: layers.sequence_slice(s.rows([2], 1), s.input([[1]]), s.input([[2]])),
        "length 2, so it has no slice of length 2 at the offset 1",
    ),
    "maxlen too short": (
        lambda s: layers.sequence_pad(s.rows([3], 1), layers.zeros([1], "float32"), 2),
        "maxlen is 2, but a sequence has 3",
    ),
    "length beyond the padding": (
        lambda s: layers.sequence_unpad(s.input(s.floats(2, 3)), s.input([0, 4])),
        "sequence 1 the length 4",
    ),
    "rows that do not divide": (
        lambda s: layers.sequence_reshape(s.rows([2, 1], 3), 2),
        "sequence 1 holds 3 values",
    ),
    "wide scores": (lambda s: layers.sequence_softmax(s.rows([2], 3)), "one value a row"),
    "index beyond the row": (
        lambda s: layers.sequence_scatter(s.input(s.floats(1, 2)), s.ids([2]), s.rows([1], 1)),
        "index 2 is outside",
    ),
    "stride": (lambda s: layers.sequence_conv(s.rows([2], 1), 1, 3, 2), "filter_stride is 2"),
    "input not projected": (
        lambda s: layers.dynamic_gru(s.rows([2], 4), 4),
        r"3 \* 4 = 12 values.*layers.fc\(input, 12\)",
    ),
    "hidden size as size": (lambda s: layers.dynamic_lstm(s.rows([2], 6), 6), "multiple of 4"),
    "state of another batch": (
        lambda s: layers.dynamic_gru(s.rows([2], 3), 1, h_0=s.input(s.floats(2, 1))),
        r"\(2, 1\), but \(1, 1\)",
    ),
    "activation": (
        lambda s: layers.dynamic_gru(s.rows([2], 3), 1, gate_activation="gelu"),
        "gate_activation is 'gelu'",
    ),
    "states lost by a cell": (
        lambda s: layers.rnn(
            Forgetful(), s.input(s.floats(1, 2, 3)), [s.input(s.floats(1, 3))] * 2
        ),
        r"nested as \[_, _\], but returned _",
    ),
    "label that cannot fit": (
        lambda s: layers.warpctc(s.rows([2, 2], 3), s.ids([1], [2, 2])),
        "sequence 1 .* 1 frame too short",
    ),
    "label beyond the classes": (
        lambda s: layers.warpctc(s.rows([2], 3), s.ids([3], name="text")),
        "label 3 is outside.*'text'",
    ),
    "blank beyond the classes": (
        lambda s: layers.warpctc(s.rows([2], 3), s.ids([1]), blank=3),
        "blank is 3",
    ),
    "empty reference": (lambda s: layers.edit_distance(s.ids([1]), s.ids([])), "normalized=False"),
    "tags of other sentences": (
        lambda s: layers.linear_chain_crf(s.rows([1, 2], 3), s.ids([0, 1], [2])),
        "sequence 0 has length 1 in one and 2",
    ),
    "tag beyond the CRF": (
        lambda s: layers.linear_chain_crf(s.rows([1], 3), s.ids([3], name="tags")),
        "tag 3 is outside.*'tags'",
    ),
    "CRF weight without a name": (
        lambda s: layers.crf_decoding(s.rows([1], 3), fluid.ParamAttr()),
        "no name",
    ),
    "chunk label beyond the scheme": (
        lambda s: layers.chunk_eval(s.ids([5]), s.ids([0]), "IOB", 2),
        "is 5, but 2 chunk types under IOB give the labels 0 to 4",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_its_cause_and_line(s, name):
    build, pattern = MISTAKES[name]
    with pytest.raises(errors.LodflowError, match=f"(?s){pattern}") as caught:
        s.run(*layers.utils.flatten(build(s)))
    assert "test_sequences.py:" in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 7
