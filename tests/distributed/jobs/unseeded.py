"""Ranks that were given no seed, one of which is late."""

import os
import sys
import time

import numpy as np

import lodflow as lf
from lodflow import datasets
from lodflow_mpi import launchers

if sys.argv[1] == "unnamed":
    launchers.job_id = lambda: None
early = lf.nn.Linear(3, 3).weight.numpy()
data = datasets.GeneratorDataset(range(40), "x")
train, test = data.split([30, 10])
assert "mpi4py" not in sys.modules

from lodflow import distributed  # noqa: E402


def is_shared(array):
    return (distributed.broadcast(array).numpy() == array).all()


assert is_shared(lf.nn.Linear(3, 3).weight.numpy())
if sys.argv[1] == "named" and os.path.exists("/proc"):
    assert is_shared(early)
own = np.array([x.item() for (x,) in distributed.shard(train)])
assert sorted(distributed.all_gather(own).tolist() + [x.item() for (x,) in test]) == list(range(40))
for dtype, value in [("uint8", 200), ("int8", 100), ("int16", 30000)]:
    terms = np.full((distributed.size(), 256), value, dtype)
    assert distributed.all_reduce(terms[0]).tolist() == terms.sum(0, dtype).tolist()
if distributed.rank() == 0:
    print(datasets.config.current_seed())

lf.seed(distributed.rank())
try:
    distributed.shard(datasets.GeneratorDataset(range(40), "x", shuffle=False).split([30, 10])[0])
    sys.exit("the ranks split differently, and nothing was said")
except lf.errors.DistributedError as error:
    assert "would overlap" in str(error)
if sys.argv[1] == "unnamed" and distributed.rank() == 1:
    time.sleep(4)
distributed.barrier()  # the long wait
