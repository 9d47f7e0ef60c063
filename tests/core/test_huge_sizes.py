"""A size that no memory holds is a lodflow error."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import nn, ops
from lodflow.errors import SizeError

IDS = [0, 1]
HUGE_CALLS = {
    "zeros": lambda n: ops.zeros((n,)),
    "arange": ops.arange,
    "one_hot": lambda n: ops.one_hot(IDS, n),
    "compiled": lambda n: lf.compile(lambda ids: ops.one_hot(ids, n))(lf.tensor(IDS)),
    "sequence_pad": lambda n: ops.sequence_pad(lf.tensor([[1], [2, 3]]), length=n),
    "Embedding": lambda n: nn.Embedding(n, 2),
}


@pytest.mark.parametrize("size", [2**62, 2**63 - 1])
@pytest.mark.parametrize("name", HUGE_CALLS)
def test_a_huge_size_is_refused_at_the_users_line(name, size):
    with pytest.raises(SizeError) as caught:
        HUGE_CALLS[name](size)
    assert caught.value.site.filename == __file__


def test_the_sizes_of_many_parts_are_not_a_shape():
    assert len(ops.split(ops.ones((400,)), [20] * 20)) == 20


def test_the_users_own_allocation_keeps_its_error():
    with pytest.raises(ValueError, match="too big") as caught:
        lf.compile(lambda x: np.zeros(2**62))(lf.tensor(IDS))
    assert type(caught.value) is ValueError
