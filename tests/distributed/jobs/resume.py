"""Trains for two epochs with dropout and batch norm: unbroken, killed, or from checkpoints."""

import os
import signal
import sys

import numpy as np
import tagger

import lodflow as lf
from lodflow import distributed


def train(name, start=None, killed_at=None):
    lf.seed(3 if start is None else 99)
    model = tagger.Tagger(is_noisy=True)
    parallel = distributed.DataParallel(model, tagger.OPTIMIZERS["adam"](model.parameters()))
    batches = distributed.Batches(tagger.batched(distributed.shard(tagger.sentences(14))))
    step = lf.compile(lambda words, tags: parallel.minimize(model(words, tags), tags.shape[0]))
    if start is not None:
        extra = distributed.load_checkpoint(f"{start}.safetensors", model, parallel, batches)
        assert extra == {"step": start}
    while batches.epoch < 2:
        for batch in batches:
            step(*batch)
            done = parallel.optimizer.steps
            if killed_at is not None:
                path = f"{done}.safetensors"
                distributed.save_checkpoint(path, model, parallel, batches, extra={"step": done})
            if done == killed_at and distributed.rank() == 1:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    np.savez(f"{name}.{distributed.rank()}.npz", **tagger.state_of(model))


if sys.argv[1] == "killed":
    train("unbroken")
    train("killed", killed_at=5)
else:
    for start in range(1, 6):
        train(f"from{start}", start)
