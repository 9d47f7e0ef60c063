"""Time `lodflow.torch` beside `torch.nn` and pytorch-crf, and print a table.

    pip install torch pytorch-crf
    python benchmarks/torch_layers.py --threads 1

Each pair is first checked to agree, and then timed in turns. A step is forward and backward on 32
sequences with log-normal lengths (median 20), 128 wide; the CRF has 17 tags.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

BATCH, WIDTH, HEADS, TAGS = 32, 128, 4, 17
Step = Callable[[], Any]


def comparisons() -> Iterator[tuple[str, str, Step, Step]]:
    """Each step's name, the peer's name, the peer's step and lodflow's."""
    import numpy as np
    import torch
    import torchcrf
    from torch.nn.functional import scaled_dot_product_attention
    from torch.nn.utils.rnn import pack_padded_sequence

    import lodflow.torch

    torch.manual_seed(0)
    drawn = np.random.RandomState(0).lognormal(np.log(20), 0.7, BATCH)
    lengths = torch.tensor(drawn.astype(int).clip(1, 200))
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    padded = torch.randn(*mask.shape, WIDTH, requires_grad=True)
    packed = pack_padded_sequence(padded.detach(), lengths, batch_first=True, enforce_sorted=False)
    packed.data.requires_grad_()
    even = torch.randn(round(lengths.float().mean().item()), BATCH, WIDTH, requires_grad=True)

    def twins(theirs: Any, ours: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
        theirs, ours = theirs(*args, **options), ours(*args, **options)
        ours.load_state_dict(theirs.state_dict())
        return theirs, ours

    def recur(layer: Any, x: Any) -> Any:
        y = layer(x)[0]
        rows, outputs = (x.data, y.data) if x is packed else (x, y)
        return outputs, torch.autograd.grad(outputs.square().sum(), [rows, *layer.parameters()])

    for name, detail, options in (
        ("GRU", "bidirectional", {"bidirectional": True}),
        ("LSTM", "2 layers", {"num_layers": 2}),
    ):
        classes = getattr(torch.nn, name), getattr(lodflow.torch, name)
        layers = twins(*classes, WIDTH, WIDTH, **options)
        for form, x in (("packed", packed), ("equal lengths", even)):
            steps = (partial(recur, layer, x) for layer in layers)
            yield f"{name}, {detail}, {form}", f"torch.nn.{name}", *steps

    emissions = torch.randn(*mask.shape, TAGS, requires_grad=True)
    tags = torch.randint(TAGS, mask.shape)

    def score(crf: Any) -> Any:
        likelihood = crf(emissions, tags, mask)
        return likelihood, torch.autograd.grad(likelihood, [emissions, *crf.parameters()])

    crfs = twins(torchcrf.CRF, lodflow.torch.CRF, TAGS, batch_first=True)
    yield "CRF loss", "pytorch-crf", *(partial(score, crf) for crf in crfs)
    decoders = (torch.no_grad(partial(crf.decode, emissions, mask)) for crf in crfs)
    yield "CRF decoding, no gradient", "pytorch-crf", *decoders

    def their_attention(x: Any) -> Any:
        x = x.transpose(1, 2)
        y = scaled_dot_product_attention(x, x, x, mask[:, None, None]).transpose(1, 2)
        return y * mask[:, :, None, None]

    def attend(function: Any) -> Any:
        y = function(padded.unflatten(2, (HEADS, -1)))
        return y, torch.autograd.grad(y.square().sum(), padded)

    functions = their_attention, lambda x: lodflow.torch.attention(x, x, x, mask=mask)
    steps = (partial(attend, function) for function in functions)
    yield "Attention, padded with a mask", "scaled_dot_product_attention", *steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "LODFLOW_NUM_THREADS"):
        os.environ[name] = str(options.threads)
    clock = time.process_time if options.cpu_time else time.perf_counter
    import torch

    def milliseconds(step: Step) -> float:
        start = clock()
        step()
        return 1000 * (clock() - start)

    print("| Step | Peer | Peer, ms | lodflow, ms | Speed-up |\n|---|---|---|---|---|")
    for name, peer, their_step, our_step in comparisons():
        torch.testing.assert_close(our_step(), their_step(), rtol=2e-3, atol=2e-3)
        times = [(milliseconds(their_step), milliseconds(our_step)) for _ in range(options.rounds)]
        theirs, ours = map(statistics.median, zip(*times, strict=True))
        print(f"| {name} | {peer} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
