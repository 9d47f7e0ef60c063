"""Film reviews. A sample is a list of word ids, and 0 for praise or 1 for blame."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lodflow._paddle.dataset import _archives, common
from lodflow_core.errors import api

__all__ = ["build_dict", "test", "train"]

URL = "https://dataset.bj.bcebos.com/imdb%2FaclImdb_v1.tar.gz"
MD5 = "7c2ac02c03563afcf9b574c7e56c153a"


@api
def fetch() -> str:
    """Download the data set unless it is cached, and return its path."""
    return common.download(URL, "imdb", MD5)


@api
def tokenize(pattern: re.Pattern[str]) -> Iterator[list[bytes]]:
    """The words of each file whose name matches, in lower case and without punctuation."""
    files, punctuation = _archives.members(fetch(), pattern.match), string.punctuation.encode()
    return (file.read().translate(None, punctuation).lower().split() for file in files)


@api
def build_dict(pattern: re.Pattern[str], cutoff: int) -> dict[Any, int]:
    """Ids for the words (bytes) that those files have more than `cutoff` times, and "<unk>"."""
    return _archives.vocabulary(
        Counter(word for words in tokenize(pattern) for word in words), cutoff
    )


@api
def word_dict() -> dict[Any, int]:
    """Ids for the words that the labelled reviews have more than 150 times, and "<unk>"."""
    return build_dict(re.compile(r"aclImdb/(train|test)/(pos|neg)/.*\.txt$"), 150)


def _reader(part: str, word_idx: Mapping[Any, int]) -> common.Reader:
    unknown = word_idx["<unk>"]
    samples = [
        ([word_idx.get(word, unknown) for word in words], label)
        for label, folder in enumerate(("pos", "neg"))
        for words in tokenize(re.compile(rf"aclImdb/{part}/{folder}/.*\.txt$"))
    ]
    return lambda: iter(samples)


@api
def train(word_idx: Mapping[Any, int]) -> common.Reader:
    """The training reviews, all the positive ones first."""
    return _reader("train", word_idx)


@api
def test(word_idx: Mapping[Any, int]) -> common.Reader:
    """The test reviews, all the positive ones first."""
    return _reader("test", word_idx)
