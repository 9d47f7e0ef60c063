import json
import os
import subprocess
import sys

import pytest

import lodflow as lf
from lodflow import datasets as ds


def test_the_same_seed_again_replays_the_epochs(monkeypatch):
    monkeypatch.setattr(ds.config, "_seed", None)
    data = ds.GeneratorDataset([(n,) for n in range(30)], ["n"], shuffle=True)
    runs = []
    for _ in range(2):
        lf.seed(4)
        runs.append([[n.item() for (n,) in data] for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


UNSEEDED = """
import json, sys
import lodflow as lf, lodflow.datasets as ds

if len(sys.argv) > 2:
    lf.seed(int(sys.argv[2]))
rows = lambda data: [x.item() for (x,) in data]
data = ds.GeneratorDataset(range(40), "x")
print(json.dumps({
    "weights": lf.nn.Linear(2, 2).weight.tolist(),
    "seed": data.create_tuple_iterator(epoch=5).state_dict()["seed"],
    "given": ds.config.get_seed(),
    "order": rows(data),
    "split": sorted(rows(data.split([30, 10])[1])),
    "take": sorted(rows(data.take(10))),
    "shard": rows(data.shard(2, int(sys.argv[1]))),
}))
"""


def test_processes_without_a_seed_differ_but_divide_the_rows_alike():
    def run(*arguments):
        return json.loads(subprocess.check_output([sys.executable, "-c", UNSEEDED, *arguments]))

    first, second = run("0"), run("1")
    assert first["weights"] != second["weights"] and first["order"] != second["order"]
    assert first["given"] == second["given"] == 0  # so np.random.seed accepts it
    assert first["split"] == second["split"] and first["take"] == second["take"]
    assert sorted(first["shard"] + second["shard"]) == list(range(40))
    assert run("0", str(first["seed"])) == first


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_draws_its_own_seed_unless_one_was_given():
    script = """
import multiprocessing, lodflow as lf
def weight(_): return lf.nn.Linear(1, 1).weight.item()
for _ in range(2):
    weight(0)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(len(set(pool.map(weight, range(2), 1))))
    lf.seed(0)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"2", b"1"]
