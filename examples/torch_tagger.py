"""Train a BiLSTM-CRF tagger in a plain PyTorch loop, with lodflow's LSTM and CRF.

    pip install torch
    python examples/torch_tagger.py train.conll --test test.conll

The files have a word and its tag on each line, and a blank line after each sentence.
"""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from lodflow import metrics
from lodflow.datasets import CoNLLDataset
from lodflow.torch import CRF, LSTM  # in place of torchcrf.CRF and torch.nn.LSTM

Sentence = tuple[list[str], list[str]]  # its words and its tags
UNKNOWN = 0


def read(path: str) -> list[Sentence]:
    rows = CoNLLDataset(path).create_dict_iterator(output_numpy=True)
    return [(row["words"].tolist(), row["tags"].tolist()) for row in rows]


def features(word: str) -> list[str]:
    """The word, its two ends, and its shape, such as "Xx" for "London"."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in word
    )
    lower, shape = word.lower(), "".join(dict.fromkeys(kinds))
    return [f"word {lower}", f"start {lower[:3]}", f"end {lower[-3:]}", f"shape {shape}"]


def vocabulary(sentences: Iterable[Sentence]) -> dict[str, int]:
    """An id for each feature that occurs twice. The others teach the model about unknown ones."""
    counts = Counter(x for words, _ in sentences for word in words for x in features(word))
    return {x: at for at, x in enumerate((x for x, n in counts.items() if n > 1), UNKNOWN + 1)}


class Tagger(nn.Module):
    def __init__(self, known: int, tags: int, width: int) -> None:
        super().__init__()
        self.embed, self.dropout = nn.Embedding(known + 1, width // 4), nn.Dropout(0.3)
        self.lstm = LSTM(width // 4 * 4, width, batch_first=True, bidirectional=True)
        self.out, self.crf = nn.Linear(2 * width, tags), CRF(tags, batch_first=True)
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Feature ids [batch, steps, 4] to the scores of the tags, [batch, steps, tags]."""
        x = pack_padded_sequence(ids, mask.sum(1), batch_first=True, enforce_sorted=False)
        x = self.lstm(x._replace(data=self.dropout(self.embed(x.data).flatten(1))))[0]
        x = x._replace(data=self.out(self.dropout(x.data)))
        return pad_packed_sequence(x, batch_first=True)[0]


def collate(rows: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    ids, tags = (pad_sequence(column, batch_first=True) for column in zip(*rows, strict=True))
    lengths = torch.tensor([len(row[1]) for row in rows])
    return ids, tags, torch.arange(ids.shape[1]) < lengths[:, None]


def main(arguments: list[str] | None = None) -> float:
    """Train, and return the last epoch's F1 on the test sentences."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a CoNLL file")
    parser.add_argument("--test", help="another; by default a tenth of the first is held out")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.epochs < 1 or options.width < 4:
        parser.error("give at least one epoch, and a width of at least 4")
    torch.manual_seed(options.seed)

    train = read(options.train)
    if options.test:
        test = read(options.test)
    else:
        random.Random(options.seed).shuffle(train)
        held_out = max(len(train) // 10, 1)
        train, test = train[held_out:], train[:held_out]
    if not train or not test:
        parser.error("there are too few sentences to train on some and test on others")
    known, names = vocabulary(train), sorted({tag for _, tags in train + test for tag in tags})

    def encoded(words: list[str], tags: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        ids = [[known.get(x, UNKNOWN) for x in features(word)] for word in words]
        return torch.tensor(ids), torch.tensor([names.index(tag) for tag in tags])

    batches = DataLoader([encoded(*each) for each in train], 32, shuffle=True, collate_fn=collate)
    test_batches = DataLoader([encoded(*each) for each in test], 128, collate_fn=collate)
    model = Tagger(len(known), len(names), options.width)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    for epoch in range(1, options.epochs + 1):
        start, total = time.perf_counter(), 0.0
        model.train()
        for ids, tags, mask in batches:
            loss = -model.crf(model(ids, mask), tags, mask, reduction="mean")
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            total += loss.item()
        model.eval()
        with torch.no_grad():
            decoded = [model.crf.decode(model(ids, mask), mask) for ids, _, mask in test_batches]
        predicted = [[names[tag] for tag in path] for paths in decoded for path in paths]
        precision, recall, f1 = metrics.span_f1(predicted, [tags for _, tags in test])
        print(
            f"epoch {epoch}: loss {total / len(batches):.3f}, precision {precision:.3f}, "
            f"recall {recall:.3f}, F1 {f1:.3f} ({time.perf_counter() - start:.1f} s)"
        )
    return f1


if __name__ == "__main__":
    main()
