"""What the data sets share: files in archives, vocabularies and sentence pairs."""

from __future__ import annotations

import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any

Translation = tuple[list[int], list[int], list[int]]


def members(archive: str, is_wanted: Callable[[str], Any]) -> Iterator[IO[bytes]]:
    """The files of a tar archive whose names are wanted, in its order. Nothing is unpacked."""
    with tarfile.open(archive) as tar:
        for member in tar:
            if is_wanted(member.name) and (file := tar.extractfile(member)):
                yield file


def lines(archive: str, ending: str) -> Iterator[bytes]:
    """The lines of the archive's files whose names end so."""
    for file in members(archive, lambda name: name.endswith(ending)):
        yield from file


def sentence_pairs(archive: str, ending: str) -> Iterator[list[list[str]]]:
    """The words of both sentences, from each line that has two with a tab between them."""
    for line in lines(archive, ending):
        sentences = line.decode().strip().split("\t")
        if len(sentences) == 2:
            yield [sentence.split() for sentence in sentences]


def vocabulary(counts: Counter[Any], cutoff: int) -> dict[Any, int]:
    """Ids for the words seen more than `cutoff` times, most frequent first, and then "<unk>"."""
    words = sorted(
        (word for word, count in counts.items() if count > cutoff),
        key=lambda word: (-counts[word], word.encode() if isinstance(word, str) else word),
    )
    return {word: index for index, word in enumerate([*words, "<unk>"])}
