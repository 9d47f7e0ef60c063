"""Fine-tune a small ERNIE-style text classifier in Fluid's dygraph.

The encoder first learns to fill in masked words, and is saved. A classifier then loads it and is
fine-tuned on a tab-separated file of `label<TAB>text` lines, with any line endings. Without
--data, the script makes up short reviews and writes them as Windows does, with CRLF.
"""

from __future__ import annotations

import argparse
import random
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import datasets, fluid

layers, dygraph = fluid.layers, fluid.dygraph

SPECIAL = ["[PAD]", "[CLS]", "[MASK]", "[UNK]"]
PAD, CLS, MASK, UNK = range(len(SPECIAL))
LONGEST, LARGEST_VOCABULARY, HEADS, DEPTH, BATCH = 64, 20_000, 4, 2, 32
HELD_OUT_EVERY = 5


class Block(dygraph.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.merge = dygraph.Linear(width, 3 * width), dygraph.Linear(width, width)
        self.feed_forward = dygraph.Sequential(
            dygraph.Linear(width, 4 * width, act="gelu"), dygraph.Linear(4 * width, width)
        )
        self.norms = dygraph.LayerList([dygraph.LayerNorm(width) for _ in range(2)])
        self.dropout = dygraph.Dropout(0.1, dropout_implementation="upscale_in_train")

    def forward(self, x: Any, bias: Any) -> Any:
        size = x.shape[2] // HEADS
        q, k, v = (
            layers.transpose(layers.reshape(part, [0, 0, HEADS, size]), [0, 2, 1, 3])
            for part in layers.split(self.qkv(x), 3, 2)
        )
        weights = layers.softmax(layers.matmul(q, k, transpose_y=True, alpha=size**-0.5) + bias)
        attended = layers.transpose(layers.matmul(weights, v), [0, 2, 1, 3])
        x = self.norms[0](x + self.dropout(self.merge(layers.reshape(attended, x.shape))))
        return self.norms[1](x + self.dropout(self.feed_forward(x)))


class Ernie(dygraph.Layer):
    """Ids [batch, length] to vectors [batch, length, width]."""

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.words = dygraph.Embedding([vocabulary_size, width])
        self.positions = dygraph.Embedding([LONGEST, width])
        self.norm = dygraph.LayerNorm(width)
        self.blocks = dygraph.LayerList([Block(width) for _ in range(DEPTH)])

    def forward(self, ids: Any) -> Any:
        places = dygraph.to_variable(np.arange(ids.shape[1], dtype="int64"))
        x = self.norm(self.words(ids) + self.positions(places))
        bias = layers.unsqueeze((ids == PAD).astype("float32") * -1e4, [1, 2])
        for block in self.blocks:
            x = block(x, bias)
        return x


class Classifier(dygraph.Layer):
    def __init__(self, vocabulary_size: int, width: int, classes: int) -> None:
        super().__init__()
        self.encoder = Ernie(vocabulary_size, width)
        self.pooler = dygraph.Linear(width, width, act="tanh")
        self.head = dygraph.Linear(width, classes)

    def forward(self, ids: Any) -> Any:
        return self.head(self.pooler(self.encoder(ids)[:, 0]))


class AdamW(fluid.optimizer.AdamOptimizer):
    """Adam whose matrices also decay, written as ERNIE does."""

    def apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any) -> Any:
        ops = super().apply_optimize(loss, startup_program, params_grads)
        for parameter, _ in params_grads:
            if len(parameter.shape) > 1:
                layers.assign(parameter * (1 - 0.01 * self.current_step_lr()), parameter)
        return ops


def write_reviews(path: Path, count: int = 1500) -> None:
    """A "not" turns a verdict round, so no single word gives the label away. Reviews repeat."""
    choose = random.Random(0).choice
    verdicts = {
        "positive": ["good", "lovely", "clean", "charming", "superb", "pleasant"],
        "negative": ["bad", "dull", "dirty", "noisy", "awful", "tiresome"],
    }
    lines = ["label\ttext"]
    for _ in range(count):
        label, other = choose([("positive", "negative"), ("negative", "positive")])
        verdict = choose([choose(verdicts[label]), f"not {choose(verdicts[other])}"])
        opening = choose(["", "to be honest, ", "we all felt that ", "after two days, "])
        subject = choose(["room", "film", "service", "garden", "book", "journey", "kitchen"])
        lines.append(f"{label}\t{opening}the {subject} {choose(['was', 'is', 'seems'])} {verdict}.")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\r\n")


def tokenize(field: bytes) -> list[str]:
    """Words and punctuation; Chinese by the character."""
    return re.findall(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+|\S", field.decode().lower())


def read(path: Path) -> tuple[Any, Any, list[str], list[str]]:
    """Rows of (ids, label) to train on and to test on, the vocabulary, and the labels."""

    def rows(*columns: Any) -> Any:
        return datasets.FeatureColumns(columns).build_dataset("text", data_file=path, repeat=False)

    words: Counter[str] = Counter()
    names: set[str] = set()
    for label, text in rows(datasets.RawBytesColumn("label"), datasets.RawBytesColumn("text")):
        names.add(label.item().decode().strip())
        words.update(tokenize(text.item()))
    vocabulary = SPECIAL + [word for word, _ in words.most_common(LARGEST_VOCABULARY)]
    labels = sorted(names)
    examples = rows(
        datasets.LabelColumn("label", {label: at for at, label in enumerate(labels)}),
        datasets.TextColumn(
            "text", UNK, None, {w: at for at, w in enumerate(vocabulary)}, tokenize
        ),
    ).map(lambda label, ids: (np.concatenate([[CLS], ids])[:LONGEST], label[None]))
    held_out, training, *more = (examples.shard(HELD_OUT_EVERY, at) for at in range(HELD_OUT_EVERY))
    for shard in more:
        training = training.chain(shard)
    return training, held_out, vocabulary, labels


def train(phase: str, model: Any, compute_loss: Callable[..., Any], rows: Any, steps: int) -> None:
    decay = dygraph.PolynomialDecay(3e-3, steps, 0.0)
    optimizer = AdamW(
        dygraph.LinearLrWarmup(decay, steps // 10, 0.0, 3e-3),
        parameter_list=model.parameters(),
        grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0),
    )
    batches = rows.repeat().shuffle(10_000).padded_batch(BATCH, PAD).take(steps)
    model.train()
    for step, (ids, label) in enumerate(batches.start(fluid.CPUPlace()), 1):
        loss = layers.mean(compute_loss(ids, label))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        if step % 50 == 0 or step == steps:
            print(f"{phase}, step {step}: loss {float(loss):.3f}")


def pretrain(encoder: Ernie, rows: Any, steps: int) -> None:
    generator = np.random.default_rng(0)

    def masked_word_loss(ids: Any, label: Any) -> Any:
        words = ids.numpy()
        lengths = (words != PAD).sum(1)
        hidden = np.arange(len(words)), generator.integers(np.minimum(1, lengths - 1), lengths)
        answers = dygraph.to_variable(words[hidden][:, None])
        words[hidden] = MASK
        places = dygraph.to_variable(np.stack(hidden, 1))
        vectors = layers.gather_nd(encoder(dygraph.to_variable(words)), places)
        logits = layers.matmul(vectors, encoder.words.weight, transpose_y=True)
        return layers.softmax_with_cross_entropy(logits, answers)

    train("pre-training", encoder, masked_word_loss, rows, steps)


def accuracy(model: Classifier, rows: Any) -> float:
    model.eval()
    hits = [
        model(ids).numpy().argmax(1) == label.numpy()[:, 0]
        for ids, label in rows.padded_batch(BATCH, PAD).start(fluid.CPUPlace())
    ]
    return float(np.concatenate(hits).mean())


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a file of label<TAB>text lines")
    parser.add_argument("--width", type=int, default=32, choices=(16, 32, 64, 128, 256))
    parser.add_argument("--pretraining-steps", type=int, default=100)
    parser.add_argument("--steps", type=int, default=300, help="steps of fine-tuning")
    args = parser.parse_args(argv)
    if min(args.steps, args.pretraining_steps) < 1:
        parser.error("both numbers of steps must be 1 or more")
    lf.seed(0)
    with tempfile.TemporaryDirectory() as folder, dygraph.guard():
        if args.data is None:
            write_reviews(Path(folder, "reviews.tsv"))
        training, held_out, vocabulary, labels = read(args.data or Path(folder, "reviews.tsv"))

        encoder = Ernie(len(vocabulary), args.width)
        pretrain(encoder, training, args.pretraining_steps)
        dygraph.save_dygraph(encoder.state_dict(), Path(folder, "encoder"))

        model = Classifier(len(vocabulary), args.width, len(labels))
        model.encoder.set_dict(dygraph.load_dygraph(Path(folder, "encoder"))[0])

        def loss(ids: Any, label: Any) -> Any:
            return layers.softmax_with_cross_entropy(model(ids), label)

        train("fine-tuning", model, loss, training, args.steps)
        score = accuracy(model, held_out)
    print(f"Accuracy on every {HELD_OUT_EVERY}th line, which was held out: {score:.1%}")
    return score


if __name__ == "__main__":
    main()
