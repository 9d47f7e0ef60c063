"""Checks that every rank makes by itself. Each prints its name once it has passed everywhere."""

import contextlib
import multiprocessing
import sys
from pathlib import Path

import backends
import numpy as np
import pytest
import tagger

import lodflow as lf
from lodflow import distributed, errors, nn, ops
from lodflow_mpi import kernels

RANK, SIZE = distributed.rank(), distributed.size()


def check_reductions_of_every_type():
    for dtype in ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"):
        every = np.random.default_rng(1).integers(0, 9, (SIZE, 2, 3)).astype(dtype)
        for reduction in ("max", "min", "sum")[: 2 if dtype == "bool" else 3]:
            found = distributed.all_reduce(lf.tensor(every[RANK], dtype=dtype), reduction)
            assert found.dtype == dtype
            np.testing.assert_array_equal(found, getattr(every, reduction)(0))
        found = distributed.broadcast(lf.tensor(every[RANK], dtype=dtype), root=SIZE - 1)
        np.testing.assert_array_equal(found, every[-1])
    with_nan = np.where(np.arange(SIZE) == RANK, np.nan, 1.0)
    assert np.isnan(distributed.all_reduce(with_nan, "max").numpy()).all()
    assert distributed.all_reduce(np.zeros((0, 2))).shape == (0, 2)


def check_gathering_rows_and_sequences():
    def nest(rank):
        return [[[rank, 1], []], [[2]] * 100][:rank]

    own = lf.tensor(nest(RANK), dtype="int64") if RANK else lf.tensor(nest(1))[:0]
    wanted = [each for rank in range(SIZE) for each in nest(rank)]
    assert distributed.all_gather(own).tolist() == wanted
    pooled = lf.compile(lambda x: ops.sequence_pool(distributed.all_gather(x * 2), "sum"))
    assert pooled(own).tolist() == [[2 * sum(inner) for inner in each] for each in wanted]
    rows = lf.compile(distributed.all_gather)(np.full((RANK, 2), RANK))
    assert rows.tolist() == [[rank, rank] for rank in range(SIZE) for _ in range(rank)]


def check_a_parameter_moves_only_if_some_rank_reaches_it():
    for wrap in (lf.compile, lambda function: function):
        heads = [nn.Parameter([1.0]) for _ in range(4)]
        parallel = distributed.DataParallel(heads, lf.optim.AdamW(heads, 0.1))

        def step(first, heads=heads, parallel=parallel):
            chosen = ops.cond(first, lambda: heads[1].sum(), lambda: heads[2].sum())
            parallel.minimize(chosen if RANK else chosen + heads[0].sum(), 1)

        wrap(step)(lf.tensor(True))
        assert [head.item() == 1 for head in heads] == [False, False, True, True]


def check_a_collective_inside_a_loop():
    @lf.compile
    def grow(x):
        return ops.while_loop(lambda x: x < 20, lambda x: distributed.all_reduce(x) + 1, x)

    assert grow(lf.tensor(1)).item() == {1: 20, 2: 31, 3: 40}[SIZE]


def check_buffers_of_any_size():
    arrays = [np.arange(n, dtype=dtype) for n in (3, 0, 50, 4, 9) for dtype in ("f4", "f8")]
    device, collectives = lf.get_backend().device, kernels.HostCollectives()
    with pytest.MonkeyPatch.context() as patch, device.session():
        patch.setattr(kernels, "BUFFER_BYTES", 64)
        patch.setattr(kernels, "_MAX_GATHERED_BYTES", 64)
        sums = collectives.all_reduce(device, list(map(device.from_host, arrays)), 0.5, "sum")
        for found, array in zip(sums, arrays, strict=True):
            np.testing.assert_array_equal(device.to_host(found), array * SIZE / 2)
        rows = distributed.all_gather(np.arange(30) + 30 * RANK)
        assert rows.tolist() == list(range(30 * SIZE))


def check_sparse_gradients_travel_as_rows():
    from mpi4py import MPI

    class Counting(MPI.Intracomm):
        def Allreduce(self, source, target, operation):
            sizes.append(target.size)
            super().Allreduce(source, target, operation)

    model, sizes = tagger.Tagger(), []
    parallel = distributed.DataParallel(model, lf.optim.SGD(model.parameters(), 0.1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.current_job(), "world", Counting(kernels.current_job().world))
        parallel.minimize(model(lf.tensor([[1]]), lf.tensor([[2]])), 1)
    dense = [*model.gru.parameters(), *model.out.parameters()]
    assert sizes == [sum(x.numpy().size for x in dense)]


def check_a_failed_step_changes_no_rank():
    for wrap in (lf.compile, lambda step: step):
        model = tagger.Tagger()
        optimizer = tagger.OPTIMIZERS["adam"](model.parameters())
        parallel = distributed.DataParallel(model, optimizer)
        step = wrap(lambda words, tags, m=model, p=parallel: p.minimize(m(words, tags), 2))
        bad = tagger.VOCABULARY if RANK == 1 else 1
        data = [(lf.tensor([[1, word]]), lf.tensor([[0, 1]])) for word in (2, bad, 3)]
        caught = []
        for batch in distributed.Batches(data):
            before = tagger.state_of(model)
            try:
                step(*batch)
            except lf.LodflowError as error:
                caught.append(error)
                np.testing.assert_equal(tagger.state_of(model), before)
        (error,) = caught
        assert isinstance(error, errors.IndexRangeError if RANK == 1 else errors.DistributedError)
        assert RANK == 1 or "Rank 1 skipped" in str(error)
        assert optimizer.steps == 2


def check_a_failure_after_the_update_changes_no_rank():
    weight = nn.Parameter([1.0])
    parallel = distributed.DataParallel([weight], lf.optim.SGD([weight], 1.0))

    @lf.compile
    def step(ids):
        parallel.minimize(weight.sum(), 1)
        return ops.one_hot(ids, 3) if RANK == 1 else None

    weights = []
    for ids in distributed.Batches([lf.tensor([n]) for n in (0, 3, 1)]):
        with contextlib.suppress(errors.IndexRangeError if RANK == 1 else errors.DistributedError):
            step(ids)
        weights += weight.tolist()
    assert weights == [0, 0, -1] and parallel.optimizer.steps == 2


def check_an_update_inside_a_branch():
    weight = nn.Parameter([1.0])
    parallel = distributed.DataParallel([weight], lf.optim.SGD([weight], 1.0))

    @lf.compile
    def step(is_due):
        return ops.cond(is_due, lambda: parallel.minimize(weight.sum(), 1), lambda: ops.zeros(()))

    assert [step(lf.tensor(x)).item() for x in (True, False, True)] == pytest.approx([1, 0, 0])
    assert weight.tolist() == pytest.approx([-1]) and parallel.optimizer.steps == 2


def check_an_empty_batch_adds_no_nan():
    weight = nn.Parameter([1.0])
    parallel = distributed.DataParallel([weight], lf.optim.SGD([weight], 1.0))
    loss = weight.sum() * (2.0 if RANK == 0 else float("nan"))
    assert parallel.minimize(loss, count=int(RANK == 0)).item() == 2.0
    assert parallel.minimize(weight.sum(), count=0).item() == 0.0
    assert weight.tolist() == [-1.0]


def check_ranks_drop_other_units():
    model = tagger.Tagger()
    distributed.DataParallel(model, lf.optim.SGD(model.parameters(), 0.1))
    masks = distributed.all_gather(nn.Dropout(0.5)(ops.ones((1, 64)))).tolist()
    assert len(set(map(tuple, masks))) == SIZE


def check_empty_batches_keep_their_form():
    rows = [(np.ones((n, 2), "f4"), f"text {n}") for n in (1, 2)]
    source = lf.datasets.GeneratorDataset(rows, ["x", "text"]).batch(2, ragged=["x"])
    for as_numpy in (False, True):
        own = source.create_dict_iterator(output_numpy=as_numpy) if RANK == 1 else []
        (batch,) = distributed.Batches(own)
        assert batch["x"].shape == (3 if RANK == 1 else 0, 2) and batch["x"].lod.depth == 1
        assert len(batch["text"]) == (2 if RANK == 1 else 0)
    with pytest.raises(lf.LodflowError, match="holds a str"):
        list(distributed.Batches(["text"] * RANK))


def check_disagreements_are_errors_on_every_rank():
    model = nn.Linear(2, 3 + (RANK == 1))
    with pytest.raises(errors.DistributedError, match=r"rank 1 has model/weight float32\[2, 4\]"):
        distributed.DataParallel(model, lf.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(errors.DistributedError, match=r"Rank 1 is in barrier.*all_reduce"):
        distributed.barrier() if RANK == 1 else distributed.all_reduce(1)
    lf.seed(RANK)
    with pytest.raises(errors.DistributedError, match="would overlap"):
        distributed.shard(tagger.sentences())
    lf.seed(0)
    model = nn.Linear(2, 1)
    parallel = distributed.DataParallel(model, lf.optim.SGD(model.parameters(), 0.1))
    if RANK == 1:
        parallel.optimizer.minimize(model([[1.0, 2.0]]).sum())
    with pytest.raises(errors.DistributedError, match="rank 1 is at step 1"):
        parallel.minimize(model([[1.0, 2.0]]).sum(), 1)
    with (
        lf.use_backend("numpy", kernels=["plain"]),
        pytest.raises(errors.BackendError, match="mpi"),
    ):
        distributed.all_reduce(1)


def check_checkpoints_fail_on_every_rank():
    model, batches = nn.Linear(2, 1), distributed.Batches([np.ones(1)] * 3)
    if RANK == 0:
        Path("folder").mkdir(exist_ok=True)
    with pytest.raises(lf.LodflowError, match="folder"):
        distributed.save_checkpoint("folder", model)
    with pytest.raises(lf.LodflowError, match="absent"):
        distributed.load_checkpoint("absent", model)
    distributed.save_checkpoint("start", model, None, batches)
    next(iter(batches))
    place = batches.state_dict()
    with pytest.raises(lf.LodflowError, match="float32"):
        distributed.load_checkpoint("start", nn.Linear(3, 1), None, batches)
    assert batches.state_dict() == place


def place_and_refusal():
    with pytest.raises(errors.DistributedError, match="cannot talk"):
        distributed.barrier()
    return distributed.rank(), distributed.size()


def check_workers_know_their_rank():
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(place_and_refusal) == (RANK, SIZE)


if __name__ == "__main__":
    backends.choose(sys.argv[1])
    for name in sys.argv[2:]:
        globals()[name]()
        distributed.barrier()
        if RANK == 0:
            print(name, flush=True)
