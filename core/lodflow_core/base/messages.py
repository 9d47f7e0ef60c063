"""Users' values as they appear in error messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def shorten(value: object, most: int = 60) -> str:
    """Return the repr of a user's value, cut to fit in a message."""
    text = repr(value[: most + 1] if isinstance(value, str | bytes) else value)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def listed(names: Iterable[object], most: int = 12) -> str:
    """Return "'a', 'b'", leaving out the end of a long list."""
    items = list(names)
    text = ", ".join(shorten(item) for item in items[:most])
    return text if len(items) <= most else f"{text} and {len(items) - most} more"


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return "Did you mean ...?" for the choice most like `word`, or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].casefold(), by_folded, n=1, cutoff=0.5)
    return f"Did you mean {by_folded[matches[0]]!r}?" if matches else ""
