import copy
import pickle

import numpy as np
import pytest

import lodflow as lf
from lodflow import LoD, errors

DOCUMENTS = LoD([[0, 2, 2, 3], [0, 1, 1, 4]])


def test_lengths_and_offsets_describe_the_same_lod():
    same = LoD.from_lengths([[2, 0, 1], [1, 0, 3]])
    assert same == DOCUMENTS and hash(same) == hash(DOCUMENTS)
    assert same.tolist() == [[0, 2, 2, 3], [0, 1, 1, 4]]
    assert LoD([0, 1, 1, 4]) != DOCUMENTS


@pytest.mark.parametrize(
    "offsets",
    [[0, 2, 4], (0, 2, 4), range(0, 5, 2), [[0, 2, 4]], np.array([0, 2, 4], "uint8")],
    ids=repr,
)
def test_ways_to_give_one_level(offsets):
    assert LoD(offsets).tolist() == [[0, 2, 4]]


def test_offsets_may_be_a_tensor_or_a_lod():
    assert LoD(lf.tensor([0, 2, 4])) == LoD([0, 2, 4])
    assert LoD(lf.tensor(DOCUMENTS.tolist())) == LoD(DOCUMENTS) == DOCUMENTS


def test_derived_values():
    assert (DOCUMENTS.depth, DOCUMENTS.rows, DOCUMENTS.count(0)) == (2, 4, 3)
    assert (DOCUMENTS.longest(0), DOCUMENTS.longest()) == (2, 3)
    assert DOCUMENTS.lengths().tolist() == [1, 0, 3]
    assert DOCUMENTS.row_offsets(0).tolist() == [0, 1, 1, 4]
    assert DOCUMENTS.row_ids(0).tolist() == [0, 2, 2, 2]
    assert DOCUMENTS.positions().tolist() == [0, 0, 1, 2]


def test_an_empty_batch():
    empty = LoD.from_lengths([])
    assert (empty.count(), empty.rows, empty.longest(), empty.tolist()) == (0, 0, 0, [[0]])


def test_a_lod_cannot_be_changed():
    given = np.array([0, 2, 4])
    lod = LoD(given)
    given[1] = 3
    assert lod.tolist() == [[0, 2, 4]]
    for each in (lod, pickle.loads(pickle.dumps(lod)), copy.deepcopy(lod)):
        assert each == lod
        assert not any(x.flags.writeable for x in (*each.offsets, each.lengths(), each.row_ids()))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: LoD([3, 2]), "do not start at 0"),
        (lambda: LoD([]), "do not start at 0"),
        (lambda: LoD([0, 3, 2]), "fall from 3 to 2 at position 2"),
        (lambda: LoD([[0, 5], [0, 2, 5]]), "level 0 holds 5 sequences"),
        (lambda: LoD([0, 1.5]), "whole numbers"),
        (lambda: LoD([0, [1]]), "whole numbers"),
        (lambda: LoD([[0, 1], 0]), "level 1"),
        (lambda: LoD(None), "not a list"),
        (lambda: LoD("012"), "not a list"),
        (lambda: LoD([[0, 1]] * 33), "limit of 32"),
        (lambda: LoD.from_lengths([2, -1]), "sequence 1 of level 0 has the length -1"),
        (lambda: LoD.from_lengths([True]), "whole numbers"),
        (lambda: LoD.from_lengths([2**70]), "whole numbers"),
        (lambda: LoD.from_lengths([2**62] * 4 + [3]), "too large"),
        (lambda: DOCUMENTS.lengths(2), "no level 2"),
        (lambda: DOCUMENTS.count("inner"), "no level 'inner'"),
        (lambda: DOCUMENTS.longest(0.0), "no level 0.0"),
    ],
)
def test_malformed(make, cause):
    with pytest.raises(errors.LoDError, match=cause) as caught:
        make()
    assert caught.value.fix and caught.value.site.filename == __file__


def test_subscripting_points_to_the_offsets():
    with pytest.raises(errors.ArgumentTypeError, match=r"\.offsets\[level\]"):
        DOCUMENTS[0]


def test_a_long_lod_prints_briefly():
    assert repr(DOCUMENTS) == "LoD([[0, 2, 2, 3], [0, 1, 1, 4]])"
    assert repr(LoD(range(1000))) == "LoD([[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ..., 999]])"
