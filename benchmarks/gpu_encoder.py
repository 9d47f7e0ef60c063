"""Inference with an encoder of random weights, in lodflow and in PyTorch."""

from __future__ import annotations

from typing import Any

from workloads import Batch, Step, Workload, pad

TORCH_FORMS = ("padded", "nested")  # the second is PyTorch's own way to skip the padding


def lodflow_step(sizes: Workload, backend: str, dtype: str) -> Step:
    """A step that gives each sequence's mean state."""
    import lodflow as lf
    from lodflow import nn, ops

    with lf.use_backend(backend) as opened:
        lf.seed(1)
        shape = sizes.embed, sizes.heads, sizes.hidden
        layers = [nn.Embedding(sizes.vocab, sizes.embed, dtype=dtype)] + [
            nn.TransformerEncoderLayer(*shape, dropout=0, activation="gelu", dtype=dtype)
            for _ in range(sizes.layers)
        ]

    @lf.compile
    def encode(x: lf.Tensor) -> lf.Tensor:
        for layer in layers:
            x = layer(x)
        return ops.sequence_pool(x, "mean").astype("float32")

    def step(batch: Batch) -> Any:
        with lf.use_backend(opened), lf.no_grad():
            return encode(lf.tensor(batch.ids, lengths=batch.lengths)).numpy()

    return step


def torch_step(sizes: Workload, form: str, device: str, dtype: str) -> Step:
    """The same, on a padded batch."""
    import torch
    from torch import nn

    torch.manual_seed(1)
    shape = sizes.embed, sizes.heads, sizes.hidden
    layer = nn.TransformerEncoderLayer(*shape, 0, "gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, sizes.layers, enable_nested_tensor=form == "nested")
    embed = nn.Embedding(sizes.vocab, sizes.embed)
    for module in (embed, encoder):
        module.to(device, getattr(torch, dtype)).eval()

    @torch.inference_mode()
    def step(batch: Batch) -> Any:
        ids, mask = (torch.from_numpy(x).to(device, non_blocking=True) for x in pad(batch))
        states = encoder(embed(ids), src_key_padding_mask=~mask) * mask[..., None]
        return (states.sum(1) / mask.sum(1, keepdim=True)).float().cpu().numpy()

    return step
