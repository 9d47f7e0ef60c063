"""Choosing checks by name, with the expressions of pytest's `-k`."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from lodflow_core.errors import ArgumentError

_OPERATORS = ("and", "or", "not", "(", ")")
_MAX_TOKENS = 200


def no_match(pattern: str) -> ArgumentError:
    return ArgumentError(
        f"No case matches -k {pattern!r:.200}.",
        fix="give parts of the names that --list shows, joined by and, or, not.",
    )


def _matcher(node: ast.expr) -> Callable[[str], bool]:
    match node:
        case ast.Constant(value=str(word)):
            return lambda name: word in name
        case ast.UnaryOp(operand=operand):
            inner = _matcher(operand)
            return lambda name: not inner(name)
        case ast.BoolOp(op=operator, values=values):
            parts, join = list(map(_matcher, values)), all if isinstance(operator, ast.And) else any
            return lambda name: join(part(name) for part in parts)
    raise SyntaxError


def matcher(pattern: str) -> Callable[[str], bool]:
    """Whether a name holds the words of `pattern`, in any case, as and, or and not join them."""
    tokens = re.findall(r"[()]|[^\s()]+", pattern)
    if not tokens:
        return lambda name: True
    if len(tokens) > _MAX_TOKENS:
        raise ArgumentError(f"-k has over {_MAX_TOKENS} words.", fix="run it in several parts.")
    # In brackets, two words in a row are a call, which is refused, and not one string.
    source = " ".join(each if each in _OPERATORS else f"({each.lower()!r})" for each in tokens)
    try:
        matches = _matcher(ast.parse(source, mode="eval").body)
    except SyntaxError:
        raise no_match(pattern) from None
    return lambda name: matches(name.lower())
