"""CoNLL-2005's test set, for semantic roles.

A sample is one predicate of a sentence, as nine lists with an id for each word: the words; the
five words around the predicate, each repeated; the predicate; 1 at those five words; the tags.
"""

from __future__ import annotations

import gzip
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from lodflow._paddle.dataset import _archives, common
from lodflow_core.errors import api

__all__ = ["get_dict", "get_embedding", "test"]

_HOST = "http://paddlemodels.bj.bcebos.com/"
DATA_URL = _HOST + "conll05st/conll05st-tests.tar.gz"
DATA_MD5 = "387719152ae52d60422c016e92a742fc"
WORDDICT_URL = _HOST + "conll05st%2FwordDict.txt"
WORDDICT_MD5 = "ea7fb7d4c75cc6254716f0177a506baa"
VERBDICT_URL = _HOST + "conll05st%2FverbDict.txt"
VERBDICT_MD5 = "0d2977293bbb6cbefab5b0f97db1e77c"
TRGDICT_URL = _HOST + "conll05st%2FtargetDict.txt"
TRGDICT_MD5 = "d8c7f03ceb5fc2e5a0fa7503a4353751"
EMB_URL = _HOST + "conll05st%2Femb"
EMB_MD5 = "bf436eb0faa1f6f9103017f8be57cdb7"
UNK_IDX = 0


def _entries(url: str, md5sum: str) -> list[str]:
    lines = Path(common.download(url, "conll05st", md5sum)).read_bytes().splitlines()
    return [line.decode().strip() for line in lines]


def _numbered(words: Iterable[str]) -> dict[str, int]:
    return {word: index for index, word in enumerate(words)}


@api
def get_dict() -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """The ids of words, predicates and tags. Tags go B, I for each role, and then O."""
    words, verbs = _entries(WORDDICT_URL, WORDDICT_MD5), _entries(VERBDICT_URL, VERBDICT_MD5)
    roles = {tag[2:] for tag in _entries(TRGDICT_URL, TRGDICT_MD5) if tag[:2] in ("B-", "I-")}
    tags = [f"{place}-{role}" for role in sorted(roles) for place in "BI"]
    return _numbered(words), _numbered(verbs), _numbered([*tags, "O"])


@api
def get_embedding() -> str:
    """The path of trained word vectors: 16 bytes of header, then float32 [words, 32]."""
    return common.download(EMB_URL, "conll05st", EMB_MD5)


def _tags(brackets: Iterable[str]) -> Iterator[str]:
    """IOB tags for a column such as `(A0*`, `*)`, `(V*)`, `*`."""
    role = None
    for mark in brackets:
        if mark.startswith("("):
            role = mark[1:].partition("*")[0]
            yield f"B-{role}"
        else:
            yield f"I-{role}" if role else "O"
        if mark.endswith(")"):
            role = None


def _columns(archive: str, kind: str) -> list[list[str]]:
    name = f"conll05st-release/test.wsj/{kind}/test.wsj.{kind}.gz"
    (text,) = (gzip.decompress(file.read()) for file in _archives.members(archive, name.__eq__))
    return [line.decode().split() for line in text.splitlines()]


def _predicates(archive: str) -> Iterator[tuple[list[str], str, list[str]]]:
    """A sentence's words, one of its predicates, and the tags for that one."""
    rows = zip(_columns(archive, "words"), _columns(archive, "props"), strict=False)
    for is_sentence, group in itertools.groupby(rows, lambda row: bool(row[1])):
        if is_sentence:
            words, properties = zip(*group, strict=True)
            lemmas, *columns = zip(*properties, strict=True)
            verbs = (lemma for lemma in lemmas if lemma != "-")
            for verb, column in zip(verbs, columns, strict=False):
                yield [word for (word,) in words], verb, list(_tags(column))


@api
def test() -> common.Reader:
    """The Wall Street Journal test set. The training set is not free."""
    word_ids, verb_ids, tag_ids = get_dict()
    archive = common.download(DATA_URL, "conll05st", DATA_MD5)

    def read() -> Iterator[tuple[list[int | None] | list[int], ...]]:
        for words, verb, tags in _predicates(archive):
            ids = [word_ids.get(word, UNK_IDX) for word in ("bos", "bos", *words, "eos", "eos")]
            center, length = tags.index("B-V"), len(words)
            yield (
                ids[2:-2],
                *([each] * length for each in ids[center : center + 5]),
                [verb_ids.get(verb)] * length,
                [int(abs(position - center) <= 2) for position in range(length)],
                [tag_ids.get(tag) for tag in tags],
            )

    return read


@api
def fetch() -> None:
    """Download the files that are not cached."""
    test()
    get_embedding()
