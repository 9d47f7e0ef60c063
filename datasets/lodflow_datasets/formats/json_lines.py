"""The step that reads JSON Lines files."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lodflow_core.base import listed, nearest, shorten
from lodflow_core.errors import DataError
from lodflow_datasets.arguments import column_list
from lodflow_datasets.formats.cells import decode_json
from lodflow_datasets.formats.fields import peek
from lodflow_datasets.formats.lines import BOM, file_lines
from lodflow_datasets.formats.text_rows import LEAVE_OUT, Cells, TextRows
from lodflow_datasets.values import MAX_RANK, UnfitValueError

_LINES_FOR_KEYS = 1000
_KeyPath = tuple[str, ...]  # the keys that lead to a value in nested objects


class JsonLinesRows(TextRows):
    """Rows of JSON objects. The columns are the keys that most of the first lines have.

    With `has_chosen_columns`, rarer keys can be selected too. A line may leave those out.
    """

    def __init__(
        self, paths: Sequence[Path], encoding: str | None, has_chosen_columns: bool
    ) -> None:
        super().__init__(paths, "json lines")
        self._encoding, self._has_chosen_columns = encoding, has_chosen_columns
        records = [record for *_, record in peek(self.objects(), _LINES_FOR_KEYS)[0]]
        counts = Counter(key for record in records for key in record)
        if not counts:
            raise DataError(f"{paths[0]} holds no object with keys, so it has no columns.")
        self._required = {
            key for key, count in counts.items() if 2 * count + (key in records[0]) > len(records)
        } or set(records[0] or counts)
        key_paths = dict.fromkeys(keys for record in records for keys in _key_paths(record, ()))
        parents = {keys[:length] for keys in key_paths for length in range(1, len(keys))}
        offered = [
            keys
            for key in counts
            if has_chosen_columns or key in self._required
            for keys in key_paths
            if keys[0] == key and keys not in parents
        ]
        self.columns = column_list(str(paths[0]), [".".join(keys) for keys in offered])
        self._key_paths = dict(zip(self.columns, offered, strict=True))
        self.unread_keys: dict[str, None] = {}  # those met so far, in order

    def objects(self) -> Iterator[tuple[Path, int, dict[str, Any]]]:
        for path in self.paths:
            for line, text in file_lines(path, self._encoding):
                text = text.removeprefix(BOM)  # files that were joined have several
                if text.strip():
                    yield path, line, _json_object(text, path, line)

    def records(self) -> Iterator[Cells]:
        key_paths = [self._key_paths[name] for name in self.columns]
        wanted = dict.fromkeys(keys[0] for keys in key_paths)
        for path, line, record in self.objects():
            if record.keys() != wanted.keys():
                extra = [key for key in record if key not in wanted]
                for key in wanted:
                    if key in self._required and key not in record:
                        raise DataError(
                            f"{path}, line {line} lacks the key {key!r}; the columns are "
                            f"{listed(self.columns)}.",
                            nearest(key, extra),
                            fix=f"add the key, with null if it has no value, or {LEAVE_OUT}.",
                        )
                if not self._has_chosen_columns:
                    self.unread_keys.update(dict.fromkeys(extra))
            cells = []
            try:
                for keys in key_paths:
                    cells.append(_follow(record, keys))
            except UnfitValueError as unfit:
                raise unfit.at(f"{path}, line {line}", self.columns[len(cells)]) from None
            yield path, line, cells

    def parse(self, cell: Any, kind: Any) -> Any:
        if isinstance(cell, dict):
            if cell:
                raise UnfitValueError(
                    f"the value is an object, {shorten(cell)}, unlike those of the first lines",
                    f"mend the line, or {LEAVE_OUT}.",
                )
            return None
        return _as_text(cell, 0) if isinstance(kind, str) and cell is not None else cell


def _as_text(value: Any, depth: int) -> Any:
    if isinstance(value, list) and depth < MAX_RANK:
        return [_as_text(item, depth + 1) for item in value]
    return json.dumps(value) if isinstance(value, int | float) else value


def _key_paths(value: Any, keys: _KeyPath, depth: int = 0) -> Iterator[_KeyPath]:
    if depth < MAX_RANK and isinstance(value, dict) and (value or not keys):
        for key, item in value.items():
            yield from _key_paths(item, (*keys, key), depth + 1)
    elif depth < MAX_RANK and isinstance(value, list) and {dict, list} & set(map(type, value)):
        for item in value:
            yield from _key_paths(item, keys, depth + 1)
    else:
        yield keys


def _follow(value: Any, keys: _KeyPath, depth: int = 0) -> Any:
    """The value at the end of `keys`. A list of objects gives a list of such values."""
    if keys and isinstance(value, dict):
        return _follow(value.get(keys[0]), keys[1:], depth)
    if keys and isinstance(value, list) and depth < MAX_RANK:
        return [_follow(item, keys, depth + 1) for item in value]
    if keys and value is not None:
        raise UnfitValueError(
            f"{shorten(value)} stands where other lines have an object",
            f"mend the line, or {LEAVE_OUT}.",
        )
    return value


def _json_object(text: str, path: Path, line: int) -> dict[str, Any]:
    try:
        record = decode_json(text)
        if isinstance(record, dict):
            return record
        problem = "it is not an object"
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "it is nested too deeply"
    if line == 1 and text.lstrip().startswith("["):
        problem = "it begins an array, and JSON Lines has none around its rows"
    raise DataError(
        f"{path}, line {line} is not a JSON object: {problem}.",
        f"The line is {shorten(text.strip())}.",
        fix="write each row as one whole JSON object on a line of its own.",
    )
