"""`lodflow.torch` under `torch.compile`, `opcheck`, other backends and DistributedDataParallel."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from torch.nn.utils import rnn
from torch.utils._python_dispatch import TorchDispatchMode

import lodflow as lf
import lodflow.torch as lt

full = pytest.mark.full


class Tagger(torch.nn.Module):
    """Every layer of `lodflow.torch` between PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 3)
        self.lstm = lt.LSTM(4, 2, 2, batch_first=True, bidirectional=True)
        self.gru, self.crf = lt.GRU(4, 4, batch_first=True), lt.CRF(3, batch_first=True)
        self.wrapped = lt.wrap(lf.nn.Linear(4, 4))

    def forward(self, words, tags, lengths):
        mask = torch.arange(words.shape[1]) < lengths[:, None]
        x = rnn.pack_padded_sequence(self.embed(words), lengths, True, enforce_sorted=False)
        x = rnn.pad_packed_sequence(self.lstm(x)[0], True, total_length=words.shape[1])[0]
        x = self.wrapped(self.gru(x)[0]).tanh()
        emissions = self.out(x + lt.attention(x, x, x, mask=mask, heads=2))
        return -self.crf(emissions, tags, mask, "mean"), self.crf.decode(emissions, mask)


def batch(seed, count=4):
    generator = torch.Generator().manual_seed(seed)
    ranges = (0, 9, (count, 5 + seed)), (0, 3, (count, 5 + seed)), (1, 6, (count,))
    return [torch.randint(*each, generator=generator) for each in ranges]


def trained(model, call, batches):
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
    for each in batches:
        loss, paths = call(*each)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        results.append((loss.detach(), paths))
    return results, model.state_dict()


@full
def test_a_model_trains_under_torch_compile():
    torch.compiler.reset()
    model, batches = Tagger(), [batch(0), batch(1), batch(2, count=3)]
    twin = copy.deepcopy(model)
    found = trained(model, torch.compile(model), batches)
    torch.testing.assert_close(found, trained(twin, twin, batches))


@full
def test_the_layers_need_no_graph_break_and_no_second_forward_pass(assert_same, monkeypatch):
    gru, crf, calls, original = lt.GRU(3, 3), lt.CRF(3), [], lf.ops.attention

    def loss(x, tags, offsets):
        x = gru(x, offsets=offsets)[0]
        x = lt.attention(x, x, x, offsets=offsets, causal=True, window=(2, None))
        return crf(x * 2, tags, reduction="none", offsets=offsets)

    monkeypatch.setattr(
        "lodflow_ops.functional.attention", lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for offsets in ([0, 2, 2, 7], [0, 4, 5, 6, 9, 11]):
        x, tags = torch.randn(offsets[-1], 3, requires_grad=True), torch.randint(3, offsets[-1:])
        with torch._dynamo.config.patch(allow_rnn=True):  # which torch.nn.GRU needs too
            results = [[run(x, tags, torch.tensor(offsets))] for run in (compiled, loss)]
        assert_same(*results, [x, *gru.parameters(), *crf.parameters()])
    assert len(calls) == 4


@full
def test_opcheck():
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "lodflow":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Recorder():
        Tagger()(*batch(0))[0].backward()
    assert len({op for op, _ in calls}) == 6
    for op, args in calls:
        is_forward = "backward" not in op.name()

        def fresh(x, is_forward=is_forward):
            return x.detach().clone().requires_grad_(is_forward and x.is_floating_point())

        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, fresh, args))


@full
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats(dtype):
    narrow = Tagger().to(dtype)
    wide, found = copy.deepcopy(narrow).float(), []
    for model in (narrow, wide):
        loss = model(*batch(0))[0]
        found.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert {x.dtype for x in found[0]} == {dtype}
    torch.testing.assert_close(*found, atol=0.03, rtol=0.03, check_dtype=False)


@full
def test_another_backend_gives_the_same():
    model = Tagger()
    twin = copy.deepcopy(model)
    found = trained(model, lf.use_backend("jax")(model), [batch(0)] * 2)
    torch.testing.assert_close(found, trained(twin, twin, [batch(0)] * 2))


def one_rank(rank, store):
    """Two ranks, each on half of a batch, must train as one process does on all of it."""
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    torch.manual_seed(rank)
    lf.seed(rank)
    model = Tagger()
    parallel = torch.nn.parallel.DistributedDataParallel(model)  # gives both rank 0's weights
    twin, batches = copy.deepcopy(model), [batch(seed) for seed in range(3)]
    found = trained(model, parallel, [[x[rank::2] for x in each] for each in batches])[1]
    torch.testing.assert_close(found, trained(twin, twin, batches)[1])
    torch.distributed.destroy_process_group()


@full
def test_distributed_data_parallel(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=os.environ | loopback) for command in commands]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2])
