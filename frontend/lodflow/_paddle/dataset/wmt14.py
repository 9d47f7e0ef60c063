"""Part of WMT 2014, French and English.

A sample is three lists of ids: the source between "<s>" and "<e>", the target after "<s>", and
the target before "<e>".
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from lodflow._paddle.dataset import _archives, common
from lodflow_core.errors import api

__all__ = ["get_dict", "test", "train"]

URL_TRAIN = "http://paddlemodels.bj.bcebos.com/wmt/wmt14.tgz"
MD5_TRAIN = "0791583d57d5beb693b9414c5b36798c"
START, END, UNK = "<s>", "<e>", "<unk>"
UNK_IDX = 2

_MAX_LENGTH = 80


@api
def fetch() -> str:
    """Download the data set unless it is cached, and return its path."""
    return common.download(URL_TRAIN, "wmt14", MD5_TRAIN)


def _ids(archive: str, side: str, size: int) -> dict[str, int]:
    lines = itertools.islice(_archives.lines(archive, f"{side}.dict"), max(size, 0))
    return {line.strip().decode(): index for index, line in enumerate(lines)}


@api
def get_dict(dict_size: int, reverse: bool = True) -> tuple[dict[Any, Any], ...]:
    """The source's and the target's vocabularies: from ids to words, or without `reverse` back."""
    archive = fetch()
    both = [_ids(archive, side, dict_size) for side in ("src", "trg")]
    return tuple({index: word for word, index in ids.items()} if reverse else ids for ids in both)


def _reader(part: str, dict_size: int) -> common.Reader:
    archive = fetch()
    source_ids, target_ids = _ids(archive, "src", dict_size), _ids(archive, "trg", dict_size)

    def read() -> Iterator[_archives.Translation]:
        for source_words, target_words in _archives.sentence_pairs(archive, f"{part}/{part}"):
            source = [source_ids.get(word, UNK_IDX) for word in (START, *source_words, END)]
            target = [target_ids.get(word, UNK_IDX) for word in target_words]
            if max(len(source), len(target)) <= _MAX_LENGTH:
                yield source, [target_ids[START], *target], [*target, target_ids[END]]

    return read


@api
def train(dict_size: int) -> common.Reader:
    """The training pairs of up to 80 words."""
    return _reader("train", dict_size)


@api
def test(dict_size: int) -> common.Reader:
    """The test pairs of up to 80 words."""
    return _reader("test", dict_size)


@api
def gen(dict_size: int) -> common.Reader:
    """The pairs of up to 80 words that are meant for decoding."""
    return _reader("gen", dict_size)
