"""A small model and its data, for the jobs and for the process that they are compared with."""

import numpy as np

import lodflow as lf
from lodflow import datasets, nn, ops

VOCABULARY, ROWS, BATCH = 200, 13, 2  # with 2 or 3 ranks, only rank 0 has a last batch
OPTIMIZERS = {
    "sgd": lambda parameters: lf.optim.SGD(parameters, 0.5),
    "adam": lambda parameters: lf.optim.AdamW(parameters, 0.02, epsilon=1e-4, clip_norm=0.3),
}


class Tagger(nn.Module):
    def __init__(self, is_noisy=False):
        # The second table has fewer rows than a batch, so its gradient travels whole.
        self.words, self.kinds = nn.Embedding(VOCABULARY, 8), nn.Embedding(4, 8)
        self.gru, self.out, self.unused = nn.GRU(8, 8), nn.Linear(8, 3), nn.Linear(2, 2)
        self.noise = nn.Sequential(
            *([nn.Dropout(0.3), nn.BatchNorm(8)] if is_noisy else [ops.tanh])
        )

    def forward(self, words, tags):
        x = self.noise(self.words(words) + self.kinds(words % 3))
        return ops.cross_entropy(self.out(self.gru(x)), tags)


def sentences(count=ROWS):
    rng = np.random.default_rng(5)
    lengths = rng.integers(2, 12, count) * (np.arange(count) != 4)
    rows = [(rng.integers(0, 30, n), rng.integers(0, 3, n)) for n in lengths]
    return datasets.GeneratorDataset(rows, ["words", "tags"], shuffle=True)


def batched(dataset, size=BATCH):
    return dataset.batch(size, ragged=["words", "tags"])


def state_of(model):
    return {name: x.numpy() for name, x in model.state_dict().items()}
