"""Time a training step of a BiGRU classifier in lodflow and in PyTorch, in alternating runs.

python benchmarks/bigru_train.py --threads 1
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import workloads
from workloads import BIGRU_TRAIN, Batch, Step


def lodflow_step(backend: str = "numpy") -> Step:
    """A new model, trained through the native API under `lf.compile`."""
    import lodflow as lf
    from lodflow import nn, ops

    class Classifier(nn.Module):
        def __init__(self) -> None:
            self.embed = nn.Embedding(BIGRU_TRAIN.vocab, BIGRU_TRAIN.embed)
            self.gru = nn.GRU(BIGRU_TRAIN.embed, BIGRU_TRAIN.hidden, bidirectional=True)
            self.out = nn.Linear(2 * BIGRU_TRAIN.hidden, BIGRU_TRAIN.classes)

        def forward(self, words: lf.Tensor) -> lf.Tensor:
            return self.out(ops.sequence_pool(self.gru(self.embed(words)), "max"))

    with lf.use_backend(backend):
        lf.seed(1)
        model = Classifier()
        optimizer = lf.optim.Adam(model.parameters(), lr=workloads.ADAM_RATE)

    @lf.compile
    def train(words: lf.Tensor, labels: lf.Tensor) -> lf.Tensor:
        loss = ops.cross_entropy(model(words), labels)
        optimizer.minimize(loss)
        return loss

    def step(batch: Batch) -> float:
        with lf.use_backend(backend):
            return train(
                lf.tensor(batch.ids, lengths=batch.lengths), lf.tensor(batch.labels)
            ).item()

    return step


def torch_step() -> Step:
    """The same model in PyTorch's fastest ordinary form: packed sequences and fused Adam."""
    import numpy as np
    import torch
    from torch import nn

    torch.manual_seed(1)
    embed = nn.Embedding(BIGRU_TRAIN.vocab, BIGRU_TRAIN.embed)
    nn.init.xavier_uniform_(embed.weight)
    gru = nn.GRU(BIGRU_TRAIN.embed, BIGRU_TRAIN.hidden, bidirectional=True)
    out = nn.Linear(2 * BIGRU_TRAIN.hidden, BIGRU_TRAIN.classes)
    parameters = nn.ModuleList([embed, gru, out]).parameters()
    optimizer = torch.optim.Adam(parameters, workloads.ADAM_RATE, fused=True)

    def pooled(batch: Batch) -> Any:
        padded, lengths = torch.from_numpy(workloads.pad(batch)[0]), torch.from_numpy(batch.lengths)
        ids = nn.utils.rnn.pack_padded_sequence(padded, lengths, True, enforce_sorted=False)
        states = gru(ids._replace(data=embed(ids.data)))[0].data
        # A scatter avoids padding; row i of any time step is the i-th longest sequence.
        rank = np.concatenate([np.arange(size) for size in ids.batch_sizes.tolist()])
        owner = ids.sorted_indices[rank][:, None].expand_as(states)
        blank = states.new_zeros(len(lengths), states.shape[1])
        return blank.scatter_reduce(0, owner, states, "amax", include_self=False)

    def step(batch: Batch) -> float:
        torch.set_flush_denormal(True)  # a mode of the thread, which lodflow must not inherit
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(out(pooled(batch)), torch.from_numpy(batch.labels))
        loss.backward()
        optimizer.step()
        torch.set_flush_denormal(False)
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--backend", default="numpy", help="lodflow's backend (default numpy)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default 3)")
    parser.add_argument("--no-torch", action="store_true", help="time lodflow alone")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds are 1 or more")
    workloads.limit_threads(options.threads)
    builders: dict[str, Callable[[], Step]] = {
        "lodflow": functools.partial(lodflow_step, options.backend)
    }
    if not options.no_torch:
        if importlib.util.find_spec("torch") is None:
            parser.error("PyTorch is not installed: pip install torch, or pass --no-torch")
        builders["PyTorch"] = torch_step
    batches = workloads.make_batches()
    timings = workloads.compare(builders, batches, options.rounds)
    gflops = workloads.best_sgemm_gflops()
    floor, ours = workloads.floor_ms(BIGRU_TRAIN, batches, gflops), timings["lodflow"].ms_per_step

    print(f"{BIGRU_TRAIN.name}, threads: {options.threads}, backend: {options.backend}")
    for name, (step_ms, first_ms) in timings.items():
        print(f"{name:12}{step_ms:7.1f} ms a step   (first step {first_ms / 1e3:.2f} s)")
    print(f"{'sgemm floor':12}{floor:7.1f} ms a step   ({gflops:.0f} GFLOP/s)")
    print(f"lodflow takes {ours / floor:.2f}x the floor")
    if "PyTorch" in timings:
        print(f"lodflow is {timings['PyTorch'].ms_per_step / ours:.2f}x as fast as PyTorch")


if __name__ == "__main__":
    main()
