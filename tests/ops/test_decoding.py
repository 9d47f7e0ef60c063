"""The CRF, CTC and beam search against the enumeration of every path."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodflow as lf
from lodflow import nn, ops, optim
from lodflow.errors import ArgumentError, ArgumentTypeError, ShapeError, TraceError


def paths(choices, length):
    return itertools.product(range(choices), repeat=length)


@pytest.mark.parametrize("seed", range(4))
def test_the_crf_agrees_with_every_path_written_out(seed, run):
    rng, crf = np.random.default_rng(seed), nn.CRF(3, dtype="float64")
    moves, start, end = values = [rng.normal(size=x.shape) for x in crf.parameters()]
    crf.load_state_dict(dict(zip(crf.state_dict(), values, strict=True)))
    sequences = [rng.normal(size=(length, 3)) for length in rng.integers(1, 5, 4)]
    tags = [rng.integers(0, 3, len(rows)).tolist() for rows in sequences]
    both = run(lambda x, tags: (crf(x, tags, reduction="none"), crf.decode(x)))
    losses, best = both(lf.tensor(sequences), lf.tensor(tags))
    for rows, given, loss, found in zip(
        sequences, tags, losses.tolist(), best.tolist(), strict=True
    ):
        scores = {
            path: start[path[0]]
            + rows[range(len(rows)), path].sum()
            + moves[path[:-1], path[1:]].sum()
            + end[path[-1]]
            for path in paths(3, len(rows))
        }
        assert loss == pytest.approx(np.logaddexp.reduce([*scores.values()]) - scores[tuple(given)])
        assert tuple(found) == max(scores, key=scores.get)


def test_the_crf_learns_transitions_that_the_emissions_do_not_show(run):
    crf, tags = nn.CRF(3), lf.tensor([[2, 0, 1, 2, 0], [], [2, 0]])
    emissions, optimizer = (
        lf.tensor(np.zeros((7, 3), "float32"), lod=tags.lod),
        optim.SGD(crf.parameters(), 1),
    )
    step = run(lambda x, tags: optimizer.minimize(crf(x, tags)))
    for _ in range(10):
        step(emissions, tags)
    assert crf.decode(emissions).tolist() == tags.tolist()


@pytest.mark.parametrize("blank", [0, 2])
@pytest.mark.parametrize("frames", [0, 1, 4])
def test_ctc_gives_each_label_the_chances_of_the_paths_that_spell_it(frames, blank):
    logits = np.random.default_rng(frames).normal(size=(frames, 3))
    chances, totals = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), defaultdict(float)
    for path in paths(3, frames):
        label = tuple(each for each, _ in itertools.groupby(path) if each != blank)
        totals[label] += chances[range(frames), list(path)].prod()
    labels = lf.tensor([np.array(label, "int64") for label in totals])
    losses = ops.ctc_loss(lf.tensor([logits] * len(totals)), labels, blank=blank, reduction="none")
    assert_allclose(np.exp(-losses.numpy()), [*totals.values()])


def test_a_label_that_cannot_fit_leaves_the_other_gradients_whole(run):
    logits = lf.tensor(np.zeros((3, 3), "float32"), lengths=[1, 2], requires_grad=True)
    slopes = run(lambda x: lf.grad(ops.ctc_loss(x, [[1, 2], [1]], too_short="inf"), x))(logits)
    assert_allclose(slopes.numpy() * 6, [[0, 0, 0], [0, -1, 1], [0, -1, 1]], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_edit_distances_of_random_pairs(seed):
    def distance(first, second):
        row = list(range(len(second) + 1))
        for i, ours in enumerate(first, 1):
            above, row = row, [i]
            for j, theirs in enumerate(second):
                row.append(min(above[j] + (ours != theirs), above[j + 1] + 1, row[j] + 1))
        return row[-1]

    rng = np.random.default_rng(seed)
    first, second = (
        [rng.integers(0, 3, length).tolist() for length in rng.integers(0, 4 + 9 * seed, 30)]
        for _ in range(2)
    )
    assert ops.edit_distance(first, second).tolist() == list(map(distance, first, second))


def chain(table):
    """A step whose chances depend on the last id and on the step's number, which is its state."""
    return lambda number, ids: (number + 1, ops.gather(table, number * 3 + ids))


def test_a_beam_wide_enough_for_everything_lists_every_hypothesis_in_order(run):
    table = np.log(np.random.default_rng(0).dirichlet(np.ones(3), 9))
    search = run(
        lambda start: ops.beam_search(
            chain(table), start, start_id=0, end_id=0, beam_size=99, max_length=3
        )
    )
    (ids,), (scores,) = (each.tolist() for each in search(np.zeros(1, "int64")))
    wanted = {}
    for path in paths(3, 3):
        path = path[: (*path, 0).index(0) + 1]
        steps = enumerate(itertools.pairwise((0, *path)))
        wanted[tuple(filter(None, path))] = sum(table[3 * at + a, b] for at, (a, b) in steps)
    assert list(map(tuple, ids)) == sorted(wanted, key=wanted.get, reverse=True)
    assert_allclose(scores, sorted(wanted.values(), reverse=True))


def test_a_search_stops_once_everything_has_ended():
    calls = []

    def step(state, ids):
        calls.append(len(ids))
        return None, ops.gather(np.float32([[-9, -9, 0], [0, 0, 0], [-9, 0, -9]]), ids)

    options = {"end_id": 1, "beam_size": 1, "max_length": 10**9}
    assert ops.beam_search(step, None, start_id=[0, 2], **options)[0].tolist() == [[[2]], [[]]]
    assert calls == [2, 2]


def test_a_prefix_with_no_way_on_is_no_hypothesis(run):
    # From 0 to the end or to 2, and from 2 nowhere.
    table = np.float32([[-np.inf, -2, -1], [0, 0, 0], [-np.inf] * 3])
    options = {"end_id": 1, "beam_size": 2, "max_length": 5}
    search = run(
        lambda starts: ops.beam_search(
            lambda _, ids: (None, ops.gather(table, ids)), None, start_id=starts, **options
        )
    )
    assert [each.tolist() for each in search(np.array([2, 0]))] == [[[], [[]]], [[], [-2]]]


def test_a_nan_score_shows_in_the_result():
    def step(state, ids):
        return state, state

    scores = np.float32([[0, -1, -2, -3, np.nan], [0, -1, -2, -3, -4]])
    _, found = ops.beam_search(step, scores, start_id=0, end_id=1, beam_size=1, max_length=2)
    assert_allclose(found.numpy(), [np.nan, 0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"step": None}, ArgumentTypeError, "not a function"),
        ({"step": lambda state, ids: state}, TraceError, "did not return a pair"),
        ({"step": lambda state, ids: ([state], state)}, TraceError, "the step's state"),
        ({"initial": None}, ArgumentError, "number of sources"),
        ({"context": np.zeros((3, 1))}, ShapeError, "3 rows, but there are 2 sources"),
        ({"start_id": [0, 0, 0]}, ShapeError, "one for each source"),
        ({"beam_size": 0}, ArgumentError, "beam_size is 0"),
        ({"max_length": 0}, ArgumentError, "max_length is 0"),
    ],
)
def test_a_wrong_search_is_refused(changes, error, message):
    arguments = {"step": lambda state, ids: (state, state), "initial": np.zeros((2, 3))}
    arguments |= {"start_id": 0, "end_id": 1, "beam_size": 2, "max_length": 2}
    with pytest.raises(error, match=message):
        ops.beam_search(**arguments | changes)
