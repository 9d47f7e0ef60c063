"""WMT 2016's image captions, English and German.

A sample is three lists of ids: the source between "<s>" and "<e>", the target after "<s>", and
the target before "<e>".
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lodflow._paddle.dataset import _archives, common
from lodflow_core.errors import ArgumentError, api
from lodflow_core.files import Outputs, system_errors

__all__ = ["fetch", "get_dict", "test", "train", "validation"]

DATA_URL = "http://paddlemodels.bj.bcebos.com/wmt/wmt16.tar.gz"
DATA_MD5 = "0c38be43600334966403524a40dcd81e"
TOTAL_EN_WORDS, TOTAL_DE_WORDS = 11250, 19220
START_MARK, END_MARK, UNK_MARK = "<s>", "<e>", "<unk>"

_LANGUAGES = ("en", "de")


@api
def fetch() -> str:
    """Download the data set unless it is cached, and return its path."""
    return common.download(DATA_URL, "wmt16", DATA_MD5, "wmt16.tar.gz")


def _column(language: str) -> int:
    if language not in _LANGUAGES:
        raise ArgumentError(f"wmt16: the language is {language!r}.", fix="give 'en' or 'de'.")
    return _LANGUAGES.index(language)


@api
def get_dict(lang: str, dict_size: int, reverse: bool = False) -> dict[Any, Any]:
    """Ids for the three marks and then the most frequent words; with `reverse`, words for ids."""
    column = _column(lang)
    size = min(dict_size, (TOTAL_EN_WORDS, TOTAL_DE_WORDS)[column])
    # A vocabulary that Fluid left here may order ties differently, and trained weights fit it.
    path = Path(common.DATA_HOME, "wmt16", f"{lang}_{size}.dict")
    words = path.read_text(encoding="utf-8").split() if path.is_file() else []
    if len(words) != size:
        pairs = _archives.sentence_pairs(fetch(), "wmt16/train")
        counts = Counter(word for pair in pairs for word in pair[column])
        frequent = counts.most_common(size - 3 if size >= 3 else None)
        words = [START_MARK, END_MARK, UNK_MARK, *(word for word, _ in frequent)]
        with system_errors(path, "written"), Outputs([path], overwrite=True) as outputs:
            outputs.draft(path).write_bytes("".join(f"{word}\n" for word in words).encode())
    return dict(enumerate(words)) if reverse else {word: index for index, word in enumerate(words)}


def _reader(part: str, source_size: int, target_size: int, language: str) -> common.Reader:
    column = _column(language)
    archive, source_ids = fetch(), get_dict(language, source_size)
    target_ids = get_dict(_LANGUAGES[1 - column], target_size)
    start, end, unknown = (source_ids[mark] for mark in (START_MARK, END_MARK, UNK_MARK))

    def read() -> Iterator[_archives.Translation]:
        for pair in _archives.sentence_pairs(archive, f"wmt16/{part}"):
            source = [source_ids.get(word, unknown) for word in pair[column]]
            target = [target_ids.get(word, unknown) for word in pair[1 - column]]
            yield [start, *source, end], [start, *target], [*target, end]

    return read


@api
def train(src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> common.Reader:
    """The training pairs, from `src_lang` to the other language."""
    return _reader("train", src_dict_size, trg_dict_size, src_lang)


@api
def test(src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> common.Reader:
    """The test pairs, from `src_lang` to the other language."""
    return _reader("test", src_dict_size, trg_dict_size, src_lang)


@api
def validation(src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> common.Reader:
    """The validation pairs, from `src_lang` to the other language."""
    return _reader("val", src_dict_size, trg_dict_size, src_lang)
