"""Texts for the benchmarks of pretrained models: a file's, or else made from the manual."""

import re
from pathlib import Path

import numpy as np


def add_arguments(parser):
    parser.add_argument("--file", help="a data file of short texts; by default the manual's prose")
    parser.add_argument("--text", default="text", metavar="COLUMN", help="its column of texts")


def column(path, name):
    from lodflow import datasets

    rows = datasets.open_dataset(path).project(name).create_tuple_iterator(output_numpy=True)
    return [str(value) for (value,) in rows]


def from_manual(count, seed=0):
    """Runs of the manual's words, of log-normal length with a median of 10."""
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    prose = re.sub(r"```.*?```|`.*?`", "", "".join(x.read_text("utf-8") for x in pages), flags=re.S)
    words, random = re.findall(r"\b[A-Za-z]+[.,]?", prose), np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(np.log(10), 0.55, count), 1, 80).astype(int)
    starts = random.integers(len(words) - 80, size=count)
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def chosen(arguments, count):
    """`count` texts, spread evenly over the file."""
    if arguments.file is None:
        return from_manual(count)
    texts = column(arguments.file, arguments.text)
    return [texts[at * len(texts) // count] for at in range(count)]
