"""Whole training steps: their waits, their errors and their state."""

import threading

import numpy as np
import pytest
from agreement import plain

import lodflow as lf
from lodflow import nn, ops
from lodflow.errors import IndexRangeError, LoDError
from lodflow_core.dispatch import replay


class Model(nn.Module):
    def __init__(self):
        self.embed, self.gru = nn.Embedding(50, 8), nn.GRU(8, 4, bidirectional=True)
        self.encoder, self.out = nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 3)

    def forward(self, words):
        return self.out(ops.sequence_pool(self.encoder(self.gru(self.embed(words))), "max"))


class Training:
    def __init__(self, make_optimizer=lf.optim.Adam, compiled=True):
        lf.seed(1)
        self.model = Model()
        self.optimizer = make_optimizer(self.model.parameters(), 0.01)
        self.step = lf.compile(self._step) if compiled else self._step

    def _step(self, words, labels):
        loss = ops.cross_entropy(self.model(words), labels)
        self.optimizer.minimize(loss)
        return loss

    def state(self):
        variables = (*self.model.parameters(), *self.optimizer.named_variables().values())
        return [x.numpy() for x in variables]


def batch(seed, count=5):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 7, count)
    return lf.tensor(rng.integers(50, size=lengths.sum()), lengths=lengths), rng.integers(
        3, size=count
    )


OPTIMIZERS = {
    "adam": lambda *x: lf.optim.AdamW(*x, epsilon=1e-3, weight_decay=0.1),
    "sparse-sgd": lf.optim.SGD,
    "nesterov": lambda *x: lf.optim.SGD(*x, momentum=0.9, nesterov=True, clip_norm=0.5),
}


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_follows_the_cpu(cuda, optimizer, compiled):
    states = []
    for backend in (plain(), lf.use_backend(cuda)):
        with backend:
            training = Training(OPTIMIZERS[optimizer], compiled)
            losses = [training.step(*batch(seed)).item() for seed in range(3)]
            states.append([np.array(losses), *training.state()])
    for wanted, found in zip(*states, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_waits_once(cuda, optimizer):
    with lf.use_backend(cuda):
        training = Training(OPTIMIZERS[optimizer])
        training.step(*batch(0))
        before = cuda.device.waits
        assert np.isfinite(training.step(*batch(1)).item())
        assert cuda.device.waits == before + 1


def test_launches_do_not_grow_with_the_batch_and_adam_is_one(emulation):
    machine, counts = emulation.machine, []
    with lf.use_backend(emulation.open()):
        training = Training()
        training.step(*batch(0))
        for count in (4, 24):
            launches, waits = len(machine.calls), machine.synchronisations
            training.step(*batch(1, count)).item()
            assert machine.calls[launches:].count("update") == 1
            assert machine.synchronisations == waits + 1
            counts.append(len(machine.calls) - launches)
    assert counts[0] == counts[1]


def test_what_a_lod_derives_is_sent_once(emulation):
    x = lf.tensor(np.ones((5, 2), "float32"), lengths=[2, 3])
    run = lf.compile(lambda x: ops.sequence_pool(ops.sequence_reverse(x), "mean"))
    with lf.use_backend(emulation.open()):
        run(x)
        uploads = emulation.machine.calls.count("upload")
        assert run(x).tolist() == [[1, 1], [1, 1]]
    assert emulation.machine.calls.count("upload") == uploads


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    ("word", "label"), [(50, 0), (-1, 0), (2**62, 2**62), (0, 3), (0, -(2**63))]
)
def test_a_bad_id_gives_the_cpus_error_and_changes_nothing(cuda, word, label, compiled):
    messages = []
    for backend in (plain(), lf.use_backend(cuda)):
        with backend:
            training = Training(compiled=compiled)
            training.step(*batch(0))
            before = training.state()
            with pytest.raises(IndexRangeError) as caught:
                training.step(lf.tensor([[1, 2], [3, word]]), [1, label])
            messages.append(str(caught.value))
            np.testing.assert_equal(training.state(), before)
            assert np.isfinite(training.step(*batch(1)).item())
    assert messages[0] == messages[1]


def test_a_bad_id_comes_before_the_error_that_follows_it(cuda):
    table = lf.Variable(np.ones((4, 1), "float32"))

    @lf.compile
    def run(ids, other):
        return ops.embedding(ids, table) + other[:, None]

    with lf.use_backend(cuda):
        with pytest.raises(IndexRangeError, match="id 9"):
            run(lf.tensor([[1], [9, 2]]), lf.tensor([[1, 2], [3]]))
        with pytest.raises(LoDError):
            run(lf.tensor([[1], [3, 2]]), lf.tensor([[1, 2], [3]]))


def test_one_threads_bad_id_is_not_anothers(cuda):
    table, outcomes = lf.Variable(np.arange(4.0, dtype="float32")[:, None]), {}
    look_up = lf.compile(lambda ids: ops.embedding(ids, table).sum())

    def work(id_):
        seen = outcomes[id_] = set()
        with lf.use_backend(cuda):
            for _ in range(40):
                try:
                    seen.add(look_up([id_, 1]).item())
                except IndexRangeError:
                    seen.add("refused")

    work(0)
    threads = [threading.Thread(target=work, args=[id_]) for id_ in (2, 7, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == {0: {1}, 2: {3}, 7: {"refused"}, 3: {4}}


def test_a_feed_may_change_as_soon_as_it_is_sent(cuda):
    array = np.arange(12.0).reshape(3, 4)
    sent = cuda.device.from_host(array.T[::-1])
    wanted, array[...] = array.T[::-1].copy(), 0
    np.testing.assert_array_equal(cuda.device.to_host(sent), wanted, strict=True)


def test_replayed_eager_calls_keep_their_values_and_errors(cuda, monkeypatch):
    monkeypatch.setattr(replay.cache, "patience", 1)
    with lf.use_backend(cuda):
        table = lf.nn.Parameter(np.ones((3, 2), "float32"))
        for count in (1, 2, 3):
            rows = lf.ops.embedding(lf.tensor([[0] * count, [2]], lod_depth=1), table) * 2.0
            assert lf.grad(rows.sum(), table).tolist() == [[2 * count] * 2, [0, 0], [2, 2]]
        assert rows.node.origin is not None
        with pytest.raises(lf.errors.IndexRangeError, match="id 3 is outside"):
            lf.ops.embedding(lf.tensor([[0, 1], [3]]), table)
