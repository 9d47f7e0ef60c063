"""Trains in each way that is named, and saves every rank's weights and losses."""

import sys

import backends
import numpy as np
import tagger

import lodflow as lf
from lodflow import distributed


def train(optimizer, mode, rows):
    lf.seed(distributed.rank())  # only rank 0's weights may count
    model = tagger.Tagger()
    parallel = distributed.DataParallel(model, tagger.OPTIMIZERS[optimizer](model.parameters()))
    lf.seed(0)

    def step(words, tags):
        return parallel.minimize(model(words, tags), count=tags.shape[0])

    def by_halves(words, tags):
        loss, count = model(words, tags), (tags >= 0).sum()
        # The ranks disagree on which gradients are sparse.
        gradients = lf.grad(loss, model.parameters(), sparse=distributed.rank() == 0)
        parallel.apply_gradients(gradients, count)
        return distributed.all_reduce(loss * tags.shape[0]) / distributed.all_reduce(count)

    step = {"eager": step, "compiled": lf.compile(step), "halves": lf.compile(by_halves)}[mode]
    batches = distributed.Batches(tagger.batched(distributed.shard(tagger.sentences(int(rows)))))
    losses = [step(*batch).item() for _ in range(2) for batch in batches]
    assert batches.epoch == 2 and getattr(step, "trace_count", 1) == 1
    return {**tagger.state_of(model), "losses": losses}


backends.choose(sys.argv[1])
for way in sys.argv[2:]:
    np.savez(f"{way}.{distributed.rank()}.npz", **train(*way.split("-")))
