"""The workloads in lodflow's native API, under `lf.compile`."""

from __future__ import annotations

from typing import Any

import numpy as np
from workloads import ADAM_RATE, SGD_RATE, Batch, Step, Workload

import lodflow as lf
from lodflow import nn, ops


def _layers(sizes: Workload) -> tuple[list[Any], str | None, int]:
    """What follows the embedding, how its rows are pooled, and their width."""
    shape = sizes.embed, sizes.hidden, sizes.layers
    if sizes.model == "bag_of_words":
        return [], "sum", sizes.embed
    if sizes.model == "lstm":
        return [nn.LSTM(*shape)], "last", sizes.hidden
    if sizes.model == "transformer":
        shape = sizes.embed, sizes.heads, sizes.hidden
        layers = [nn.TransformerEncoderLayer(*shape, dropout=0) for _ in range(sizes.layers)]
        return layers, "mean", sizes.embed
    pooling = None if sizes.model == "tagger" else "max"
    return [nn.GRU(*shape, bidirectional=True)], pooling, 2 * sizes.hidden


class Model(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        self.embed = nn.Embedding(sizes.vocab, sizes.embed)
        self.layers, self.pooling, width = _layers(sizes)
        self.out = nn.Linear(width, sizes.classes)

    def forward(self, words: lf.Tensor) -> lf.Tensor:
        x = self.embed(words)
        for layer in self.layers:
            x = layer(x)
        x = ops.sequence_pool(x, self.pooling) if self.pooling else x
        return self.out(x if self.layers else ops.tanh(x))


def _tagging(sizes: Workload) -> Step:
    model, crf = Model(sizes), nn.CRF(sizes.classes)
    crf.transitions.assign(np.random.RandomState(1).randn(*crf.transitions.shape).astype("float32"))
    tag = lf.no_grad(lf.compile(lambda words: crf.decode(model(words))))
    return lambda batch: tag(lf.tensor(batch.ids, lengths=batch.lengths)).numpy()


def _training(sizes: Workload) -> Step:
    is_regression = sizes.model == "regression"
    model = nn.Linear(sizes.embed, 1) if is_regression else Model(sizes)
    if is_regression or sizes.model == "bag_of_words":
        optimizer: Any = lf.optim.SGD(model.parameters(), SGD_RATE)
    else:
        optimizer = lf.optim.Adam(model.parameters(), ADAM_RATE)

    @lf.compile
    def train(inputs: lf.Tensor, labels: lf.Tensor) -> lf.Tensor:
        loss = (ops.mse_loss if is_regression else ops.cross_entropy)(model(inputs), labels)
        optimizer.minimize(loss)
        return loss

    return lambda batch: train(lf.tensor(batch.ids, lengths=batch.lengths), batch.labels).item()


def make_step(sizes: Workload, backend: str = "numpy") -> Step:
    """A new model, and the function that runs it on one batch."""
    with lf.use_backend(backend) as opened:
        lf.seed(1)
        run = (_tagging if sizes.model == "tagger" else _training)(sizes)

    def step(batch: Batch) -> Any:
        with lf.use_backend(opened):
            return run(batch)

    return step
