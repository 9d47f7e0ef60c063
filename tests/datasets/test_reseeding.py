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
