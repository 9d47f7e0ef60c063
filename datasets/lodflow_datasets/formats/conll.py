"""The step that reads CoNLL files: a word on each line, and a blank line after each sentence."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from pathlib import Path

import numpy as np

from lodflow_core.base import shorten
from lodflow_core.errors import DataError, plural
from lodflow_datasets.formats.lines import BOM, Line, file_lines
from lodflow_datasets.pipeline.node import Rereadable, Run
from lodflow_datasets.values import Row

_SAMPLE_LINES = 20_000  # how many lines tell the columns apart
_CONLLU_WIDTH, _CONLLU_TAG = 10, 3
_SPAN_TAG = re.compile(r"O|[BIESLUM]([-_].+)?")
_NUMBER = re.compile(r"[0-9]+")
_NOT_A_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # CoNLL-U's contractions and empty nodes
_QUOTED = re.compile(r'".+"')
_WORD_HEADINGS = {"word", "words", "token", "tokens", "form"}
_TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}
Cells = list[str]


def _lines(path: Path, encoding: str | None) -> Iterator[Line]:
    """The lines of a file without their ends. One between sentences is empty; a header is too."""
    is_first = True
    for number, line in file_lines(path, encoding):
        line = line.removeprefix(BOM).rstrip(" \t\r\n")  # files that were joined have several
        is_header = is_first and _is_header(line)
        is_first = is_first and not line
        yield number, "" if is_header or "-DOCSTART-" in line.split(None, 2)[:2] else line


def _is_header(line: str) -> bool:
    names = set(line.lower().replace('"', "").split())
    return bool(names & _WORD_HEADINGS and names & _TAG_HEADINGS) and not any(
        map(_SPAN_TAG.fullmatch, line.split())
    )


def _split(line: str) -> Cells:
    # Between tabs a word may hold spaces, or be one. Other white space is always part of a word.
    if "\t" in line:
        cells = [cell.strip(" ") or cell for cell in line.split("\t")]
    else:
        cells = _filled(line.split(" "))
    if line[-1:] == '"' and len(cells) > 1 and all(map(_QUOTED.fullmatch, cells)):  # as R writes
        return [cell[1:-1].replace('""', '"') for cell in cells]
    return cells


def _filled(cells: Cells) -> Cells:
    return [cell for cell in cells if cell]


def _counts_up(cells: Iterable[str]) -> bool:
    """Whether numbers number their rows, and are not words that happen to be numbers."""
    numbers = [int(cell[:18]) for cell in cells if _NUMBER.fullmatch(cell)]
    fits = [later in (0, 1, earlier + 1) for earlier, later in pairwise(numbers)]
    return 10 * sum(fits) >= 9 * len(fits)


def _mostly(pattern: re.Pattern[str], cells: Iterable[str]) -> bool:
    counts = Counter(cells)
    return 2 * sum(n for cell, n in counts.items() if pattern.fullmatch(cell)) > counts.total()


@dataclass(frozen=True)
class _Layout:
    width: int
    is_numbered: bool
    word: int
    tag: int | None
    tags: frozenset[str]  # those of the first lines

    def cells(self, line: str) -> Cells | None:
        """The cells of a line, or None if it is no row of this file."""
        cells = _split(line)
        cells = cells if len(cells) == self.width else _filled(cells)  # aligned with more tabs
        return cells if len(cells) == self.width else None

    def is_comment(self, line: str, is_within_sentence: bool) -> bool:
        """Whether a line that starts with "#" is a comment, and not the row of such a word."""
        if self.is_numbered or is_within_sentence:
            return self.is_numbered
        if (cells := self.cells(line)) is None:
            return True
        if "\t" in line and " " not in cells[0]:
            return False
        tag = cells[-1 if self.tag is None else self.tag]
        is_tag = tag in self.tags or _SPAN_TAG.fullmatch(tag) or not re.search("[a-z0-9]", tag)
        return cells[0].split(" ")[0] == "#" and ("=" in cells[1:] or not is_tag)


class _Sample:
    """The first rows of a file, from which its layout is found."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with closing(_lines(path, encoding)) as lines:  # type: ignore[type-var]
            texts = [line for _, line in islice(lines, _SAMPLE_LINES)]
        plain = [line for line in texts if not line.startswith("#")]
        if not any(plain):
            plain = [line for line in texts if _SPAN_TAG.fullmatch((_split(line) or [""])[-1])]
        rows = list(map(_split, plain))
        if len({len(row) for row in rows if row}) > 1:
            rows = list(map(_filled, rows))
        widths = Counter(len(row) for row in rows if row)
        self.width = max(widths, key=widths.__getitem__, default=0)
        self.sentences = [
            list(group) for fits, group in groupby(rows, lambda row: len(row) == self.width) if fits
        ]
        self.columns = list(zip(*(row for each in self.sentences for row in each), strict=True))
        self.spans = [at for at, cells in enumerate(self.columns) if _mostly(_SPAN_TAG, cells)]
        self.is_numbered = (
            self.width > 2
            and _mostly(_NUMBER, self.columns[0])
            and not {"0", "1"}.isdisjoint(self.columns[0])
            and _counts_up(self.columns[0])
        )

    def _unclear(self, problem: str, role: str, places: Iterable[int]) -> DataError:
        return DataError(
            f"{self.path}: {problem}.",
            *(
                f"Column {at}: {', '.join(map(shorten, [*dict.fromkeys(self.columns[at])][:4]))}."
                for at in islice(places, _CONLLU_WIDTH)
            ),
            fix=f"choose one with {role}_column= (--{role}-column), counting from 0.",
        )

    def place(self, role: str, given: int) -> int:
        if not -self.width <= given < self.width:
            raise self._unclear(f"there is no column {given}", role, range(self.width))
        return given % self.width

    def refuse_title(self, tag: int) -> None:
        """A title of the right width would pass for a sentence."""
        first, *rest = self.columns[tag]
        is_alone = all(map(_SPAN_TAG.fullmatch, rest)) and any("-" in each for each in rest)
        if is_alone and not _SPAN_TAG.fullmatch(first):
            raise DataError(
                f"{self.path} starts with {shorten(' '.join(self.sentences[0][0]))}, but "
                f"{shorten(first)} is unlike the other tags.",
                fix="remove a title, or start it with '# '; to keep it, give tag_column=.",
            )

    def word(self, tag: int | None) -> int:
        others = [at for at in range(self.is_numbered, self.width) if at != tag] or [0]
        word = next((at for at in others if at not in self.spans), others[0])
        if word > others[0] and self.spans[-1] > word:
            word = others[0]  # a few words, such as "I", look like tags
        long = [each for each in self.sentences if len(each) > 2]
        if (
            len(others) > 1
            and self.width > 2
            and long
            and all(len({row[word] for row in each}) == 1 for each in long)
        ):
            raise self._unclear("it is not clear which column holds the words", "word", others)
        return word

    def tag(self, word: int) -> int:
        others = [at for at in range(self.is_numbered, self.width) if at != word]
        if not others:
            raise DataError(
                f"{self.path} has one column, so it has no tags.",
                f"Its first word is {shorten(self.columns[0][0])}.",
                fix="put a tab or a space between a word and its tag, or read only the words with "
                "columns_list=['words'] (--columns).",
            )
        spans = [at for at in others if at in self.spans]
        if not self.is_numbered and len(others) > 2 and spans == others[-2:]:
            return spans[-1]  # CoNLL-2003 has phrases before its entities
        if not spans and self.is_numbered and self.width == _CONLLU_WIDTH:
            return _CONLLU_TAG
        others = spans or others
        used = [at for at in others if not set(self.columns[at]) <= {"_", "-", "O", ""}]
        candidates = used or others
        if len({self.columns[at] for at in candidates}) > 1:
            raise self._unclear("more than one column could hold the tags", "tag", candidates)
        return candidates[-1]


class ConllRows(Rereadable):
    """One row for each sentence. Each file's layout is found from its own first lines."""

    def __init__(
        self, paths: Sequence[Path], encoding: str | None, word: int | None, tag: int | None
    ) -> None:
        super().__init__(recipe=("conll", word, tag))
        self.paths, self._encoding, self._word, self._tag = paths, encoding, word, tag
        self.columns = ("words", "tags")
        self._layouts: list[_Layout] = []

    def find_layouts(self) -> None:
        """Call this once the columns are chosen."""
        self._layouts = [self._layout(_Sample(path, self._encoding)) for path in self.paths]

    def _layout(self, sample: _Sample) -> _Layout:
        if not sample.width:
            return _Layout(2, False, 0, 1, frozenset())
        tag = None if self._tag is None else sample.place("tag", self._tag)
        word = sample.word(tag) if self._word is None else sample.place("word", self._word)
        if tag is None and "tags" in self.columns:
            sample.refuse_title(tag := sample.tag(word))
        tags = frozenset(sample.columns[-1 if tag is None else tag])
        return _Layout(sample.width, sample.is_numbered, word, tag, tags)

    def identity(self) -> object:
        return [path.stat().st_size for path in self.paths]

    def depths(self) -> dict[str, int]:
        return dict.fromkeys(self.columns, 1)

    def _sentences(self) -> Iterator[tuple[_Layout, list[Cells]]]:
        for path, layout in zip(self.paths, self._layouts, strict=True):
            rows: list[Cells] = []
            for number, line in _lines(path, self._encoding):
                if not line and rows:
                    yield layout, rows
                    rows = []
                if not line or (line[0] == "#" and layout.is_comment(line, bool(rows))):
                    continue
                if (cells := layout.cells(line)) is None:
                    raise DataError(
                        f"{path}, line {number} has {plural(len(_split(line)), 'column')}, but "
                        f"most lines have {layout.width}.",
                        f"The line is {shorten(line)}.",
                        fix="give each word all its columns, with tabs between them if a word has "
                        "spaces, and start a comment with '# '.",
                    )
                if not (layout.is_numbered and _NOT_A_WORD.fullmatch(cells[0])):
                    rows.append(cells)
            if rows:
                yield layout, rows

    def count(self, run: Run) -> int:
        return sum(1 for _ in self._sentences())

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        for layout, rows in islice(self._sentences(), start, None):
            places = [layout.word if name == "words" else layout.tag for name in self.columns]
            yield tuple(np.array([row[at] for row in rows]) for at in places if at is not None)
