"""Pretrained models, trained and run through `lodflow.torch.wrap`."""

from pathlib import Path

import pytest
import torch

import lodflow as lf
import lodflow.torch as lt
from lodflow import models

FIXTURES = Path(__file__).parents[2] / "fixtures" / "models"
OTHERS = ["mpnet-classify", "modernbert-classify", "gpt2-generate", "llama-generate"]
IDS = [[5, 6, 7, 8], [9], [10, 5]]


def rows(y):
    return y.values() if y.is_nested else y


@pytest.fixture
def ids():
    return torch.nested.nested_tensor(list(map(torch.tensor, IDS)), layout=torch.jagged)


@pytest.mark.parametrize(
    "name", ["bert-tag", *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]
)
def test_pytorchs_optimizer_trains_it_as_lodflows_does(name, ids, tmp_path):
    model, twin = (models.load(FIXTURES / name) for _ in range(2))
    wrapped = lt.wrap(model)
    assert not wrapped.training
    theirs, ours = (
        torch.optim.SGD(wrapped.parameters(), 0.01),
        lf.optim.SGD(twin.parameters(), 0.01),
    )
    for _ in range(2):
        theirs.zero_grad()
        rows(wrapped(ids)).tanh().mean().backward()
        theirs.step()
        ours.minimize(lf.ops.tanh(twin(IDS)).mean())
    model.save(tmp_path / "tuned")
    found, before = (models.load(x)(IDS).numpy() for x in (tmp_path / "tuned", FIXTURES / name))
    torch.testing.assert_close(found, twin(IDS).numpy(), atol=1e-4, rtol=1e-4)
    assert abs(found - before).max() > 1e-3


@pytest.mark.parametrize(
    "run", ["compiled", pytest.param("eager", marks=pytest.mark.full)], indirect=True
)
def test_a_change_to_quantised_weights_is_seen(run, ids):
    model, twin = (models.load(FIXTURES / "bert-tag", precision="int8") for _ in range(2))
    wrapped = lt.wrap(run(model))
    with torch.no_grad():
        before = [rows(wrapped(ids)) for _ in range(3)][-1]
        for buffer in wrapped.buffers():
            if buffer.is_floating_point():
                buffer.data.mul_(0.5)
            else:
                buffer.data.copy_(buffer.flip(0))
        twin.load_state_dict(wrapped.state_dict())
        torch.testing.assert_close(rows(wrapped(ids)).numpy(), twin(IDS).numpy(), atol=1e-3, rtol=0)
        assert not torch.equal(rows(wrapped(ids)), before)
