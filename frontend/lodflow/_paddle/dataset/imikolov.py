"""The Penn Treebank, for language models. A sample is n word ids, or a sentence and its shift."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lodflow._paddle.dataset import _archives, common
from lodflow_core.errors import ArgumentError, api

__all__ = ["build_dict", "test", "train"]

URL = "https://dataset.bj.bcebos.com/imikolov%2Fsimple-examples.tgz"
MD5 = "30177ea32e27c525793142b6bf2c8e2d"


class DataType:
    """What a sample is: n words in a row, or a sentence after "<s>" and before "<e>"."""

    NGRAM = 1
    SEQ = 2


@api
def fetch() -> str:
    """Download the data set unless it is cached, and return its path."""
    return common.download(URL, "imikolov", MD5)


def _sentences(archive: str, part: str) -> Iterator[list[Any]]:
    for line in _archives.lines(archive, f"simple-examples/data/ptb.{part}.txt"):
        yield ["<s>", *line.split(), "<e>"]


@api
def build_dict(min_word_freq: int = 50) -> dict[Any, int]:
    """Ids for the words seen more often than that. Words are bytes, and the three marks str."""
    archive = fetch()
    counts: Counter[Any] = Counter()
    for part in ("train", "valid"):
        for words in _sentences(archive, part):
            counts.update(words)
    return _archives.vocabulary(counts, min_word_freq)


def _reader(part: str, word_idx: Mapping[Any, int], n: int, data_type: int) -> common.Reader:
    if data_type != DataType.SEQ and (data_type != DataType.NGRAM or n < 0):
        raise ArgumentError(
            f"imikolov: n is {n} and data_type is {data_type!r}.",
            fix="give DataType.NGRAM with the number of words in a sample, or DataType.SEQ.",
        )
    archive, unknown = fetch(), word_idx["<unk>"]

    def read() -> Iterator[tuple[Any, ...]]:
        for words in _sentences(archive, part):
            ids = [word_idx.get(word, unknown) for word in words]
            if data_type == DataType.NGRAM:
                yield from (tuple(ids[start : start + n]) for start in range(len(ids) - n + 1))
            elif n <= 0 or len(ids) - 1 <= n:
                yield ids[:-1], ids[1:]

    return read


@api
def train(word_idx: Mapping[Any, int], n: int, data_type: int = DataType.NGRAM) -> common.Reader:
    """The training text. With `DataType.SEQ`, a positive `n` leaves out longer sentences."""
    return _reader("train", word_idx, n, data_type)


@api
def test(word_idx: Mapping[Any, int], n: int, data_type: int = DataType.NGRAM) -> common.Reader:
    """The validation text, in the form that `train` gives."""
    return _reader("valid", word_idx, n, data_type)
