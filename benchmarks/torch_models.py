"""The workloads in eager PyTorch, each in the ordinary forms that might be its fastest."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn
from workloads import ADAM_RATE, SGD_RATE, Batch, Step, Workload, pad


class Model(nn.Module):
    """A subclass encodes a batch to rows of `width`, which a linear layer then scores."""

    FORMS: tuple[str, ...] = ("packed", "padded")

    def __init__(self, sizes: Workload, form: str, width: int, sparse: bool = False) -> None:
        super().__init__()
        self.form = form
        self.embed = nn.Embedding(sizes.vocab, sizes.embed, sparse=sparse)
        nn.init.xavier_uniform_(self.embed.weight)
        self.out = nn.Linear(width, sizes.classes)

    def sent(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.out.weight.device, non_blocking=True)

    def packed(self, batch: Batch) -> rnn.PackedSequence:
        ids, lengths = self.sent(pad(batch)[0]), torch.from_numpy(batch.lengths)
        packed = rnn.pack_padded_sequence(ids, lengths, True, enforce_sorted=False)
        return packed._replace(data=self.embed(packed.data))

    def forward(self, batch: Batch) -> Any:
        return functional.cross_entropy(self.out(self.encode(batch)), self.sent(batch.labels))


class Regression(nn.Linear):
    FORMS = ("dense",)

    def __init__(self, sizes: Workload, form: str) -> None:
        super().__init__(sizes.embed, 1)

    def forward(self, batch: Any) -> Tensor:
        x, y = (torch.from_numpy(each).to(self.weight.device) for each in (batch.ids, batch.labels))
        return functional.mse_loss(super().forward(x), y)


class BagOfWords(Model):
    FORMS = ("embedding_bag",)

    def __init__(self, sizes: Workload, form: str) -> None:
        super().__init__(sizes, form, sizes.embed, sparse=True)

    def encode(self, batch: Batch) -> Tensor:
        ids, starts = self.sent(batch.ids), self.sent(batch.lengths.cumsum() - batch.lengths)
        table = self.embed.weight
        return functional.embedding_bag(ids, table, starts, mode="sum", sparse=True).tanh()


class BiGRU(Model):
    def __init__(self, sizes: Workload, form: str) -> None:
        super().__init__(sizes, form, 2 * sizes.hidden)
        if form == "packed":
            self.gru = nn.GRU(sizes.embed, sizes.hidden, sizes.layers, bidirectional=True)
        else:
            widths = [sizes.embed] * 2 + [2 * sizes.hidden] * 2 * (sizes.layers - 1)
            self.grus = nn.ModuleList(nn.GRU(width, sizes.hidden) for width in widths)

    def padded_states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """States [longest, sequences, width] and their mask. Reversal respects each length."""
        ids, mask = pad(batch)
        steps = np.arange(ids.shape[1])[:, None]
        flipped = (
            self.sent((batch.lengths - 1 - steps) % len(steps)),
            self.sent(np.arange(len(ids))),
        )
        x = self.embed(self.sent(ids).T)
        for ahead, back in zip(self.grus[::2], self.grus[1::2], strict=True):
            x = torch.cat([ahead(x)[0], back(x[flipped])[0][flipped]], 2)
        return x, self.sent(mask).T

    def encode(self, batch: Batch) -> Tensor:
        if self.form == "padded":
            states, mask = self.padded_states(batch)
            return states.masked_fill(~mask[..., None], -torch.inf).max(0).values
        packed = self.packed(batch)
        states = self.gru(packed)[0].data
        # A scatter avoids padding; row i of any time step is the i-th longest sequence.
        rank = np.concatenate([np.arange(size) for size in packed.batch_sizes.tolist()])
        owner = packed.sorted_indices[self.sent(rank)][:, None].expand_as(states)
        blank = states.new_zeros(len(batch.lengths), states.shape[1])
        return blank.scatter_reduce(0, owner, states, "amax", include_self=False)


class LSTM(Model):
    def __init__(self, sizes: Workload, form: str) -> None:
        super().__init__(sizes, form, sizes.hidden)
        self.lstm = nn.LSTM(sizes.embed, sizes.hidden, sizes.layers)

    def encode(self, batch: Batch) -> Tensor:
        if self.form == "packed":
            return self.lstm(self.packed(batch))[1][0][-1]
        states = self.lstm(self.embed(self.sent(pad(batch)[0]).T))[0]
        return states[self.sent(batch.lengths - 1), self.sent(np.arange(len(batch.lengths)))]


class Transformer(Model):
    FORMS = ("padded",)

    def __init__(self, sizes: Workload, form: str) -> None:
        super().__init__(sizes, form, sizes.embed)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(sizes.embed, sizes.heads, sizes.hidden, 0, batch_first=True)
            for _ in range(sizes.layers)
        )

    def on_packed_rows(self, layer: Any, x: Tensor, lengths: list[int]) -> Tensor:
        """The form "unpadded": a layer's weights by hand, attending one sequence at a time."""
        attention, mixed = layer.self_attn, []
        projected = functional.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        for rows in projected.split(lengths):
            parts = rows.view(1, len(rows), 3, attention.num_heads, -1).permute(2, 0, 3, 1, 4)
            heads = functional.scaled_dot_product_attention(*parts)[0]
            mixed.append(heads.transpose(0, 1).flatten(1))
        x = layer.norm1(x + attention.out_proj(torch.cat(mixed)))
        return layer.norm2(x + layer.linear2(layer.linear1(x).relu()))

    def encode(self, batch: Batch) -> Tensor:
        if self.form == "unpadded":
            x = self.embed(self.sent(batch.ids))
            for layer in self.layers:
                x = self.on_packed_rows(layer, x, batch.lengths.tolist())
            return torch.segment_reduce(x, "mean", lengths=self.sent(batch.lengths), unsafe=True)
        ids, mask = map(self.sent, pad(batch))
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~mask)
        return (x * mask[..., None]).sum(1) / self.sent(batch.lengths)[:, None]


class Tagger(BiGRU):
    """PyTorch has no CRF, so Viterbi is a loop over time: in NumPy for one sentence."""

    def __init__(self, sizes: Workload, form: str) -> None:
        super().__init__(sizes, form)
        self.register_buffer("moves", torch.randn(sizes.classes, sizes.classes))
        self.host_moves = self.moves.numpy().copy()

    def forward(self, batch: Batch) -> np.ndarray:
        if self.form == "padded":
            states, mask = self.padded_states(batch)
        elif len(batch.lengths) == 1:
            states = self.gru(self.embed(self.sent(batch.ids))[:, None])[0]
        else:
            states = rnn.pad_packed_sequence(self.gru(self.packed(batch))[0])[0]
            mask = self.sent(pad(batch)[1]).T
        emissions, origins = self.out(states), []
        if len(batch.lengths) == 1:
            scores, *rest = emissions.cpu().numpy()
            for emitted in rest:
                arriving = scores[:, :, None] + self.host_moves
                origins.append(arriving.argmax(1))
                scores = arriving.max(1) + emitted
        else:
            scores = emissions[0]
            for emitted, is_real in zip(emissions[1:], mask[1:, :, None], strict=True):
                best, origin = (scores[:, :, None] + self.moves).max(1)
                origins.append(origin)
                scores = torch.where(is_real, best + emitted, scores)
            scores, origins = scores.cpu().numpy(), torch.stack(origins).cpu().numpy()
        sequences, path = np.arange(len(scores)), [scores.argmax(1)]
        for step in reversed(range(len(origins))):
            before = origins[step][sequences, path[-1]]
            path.append(np.where(step + 1 < batch.lengths, before, path[-1]))
        return np.stack(path[::-1], 1)[pad(batch)[1]]


MODELS: dict[str, Any] = {
    "regression": Regression,
    "bag_of_words": BagOfWords,
    "bigru": BiGRU,
    "lstm": LSTM,
    "tagger": Tagger,
    "transformer": Transformer,
}


def make_step(sizes: Workload, form: str, device: str = "cpu") -> Step:
    """A new model in one of its `FORMS`, and the function that runs it on one batch."""
    torch.manual_seed(1)
    model = MODELS[sizes.model](sizes, form).to(device)
    if sizes.model == "tagger":
        return torch.inference_mode()(model.eval().forward)
    if sizes.model in ("regression", "bag_of_words"):
        optimizer: Any = torch.optim.SGD(model.parameters(), SGD_RATE)
    else:
        optimizer = torch.optim.Adam(model.parameters(), ADAM_RATE, fused=True)

    def step(batch: Batch) -> float:
        torch.set_flush_denormal(True)  # a mode of the thread, which lodflow must not inherit
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        torch.set_flush_denormal(False)
        return loss.item()

    return step
