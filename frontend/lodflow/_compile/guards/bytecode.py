"""What each line of a function reads and stores, as paths such as `self.config["scale"]`.

Only loads, stores and a few calls are modelled. Any other instruction reads all that it takes
from the stack, so an unknown one makes a guard stricter and never loses it.
"""

from __future__ import annotations

import dis
import enum
import functools
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_IGNORED = frozenset({"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"})
_FORMATS = frozenset(
    {"BUILD_STRING", "CONVERT_VALUE", "FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC"}
)
_LOGGING = (".debug", ".info", ".warning", ".error")
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


class Root(enum.Enum):
    """Where the first name of a path is looked up."""

    LOCAL = enum.auto()  # or in a closure
    GLOBAL = enum.auto()
    IMPORT = enum.auto()


class Use(enum.Enum):
    """What a line does with a path."""

    READ = enum.auto()
    CALL_WITHOUT_ARGUMENTS = enum.auto()
    LENGTH = enum.auto()
    STORE = enum.auto()
    INCREMENT = enum.auto()  # the old value only goes into the new one, as in `calls += 1`


class Constant(NamedTuple):
    """A constant in the code, such as an attribute's name or a literal key."""

    value: Any


class Step(NamedTuple):
    """`kind` is "attribute", "item" or "get". `key` is None if it is computed."""

    kind: str
    key: Constant | Path | None


class Path(NamedTuple):
    """A name, and the attributes and items that are taken from it in turn."""

    name: str
    root: Root
    line: int
    offset: int  # of the instruction that loads the name
    steps: tuple[Step, ...] = ()

    def then(self, kind: str, key: object) -> Path:
        """This path with one more step."""
        known = key if isinstance(key, Constant | Path) else None
        return self._replace(steps=(*self.steps, Step(kind, known)))

    def __str__(self) -> str:
        text = self.name
        for kind, key in self.steps:
            if kind == "attribute" and isinstance(key, Constant):
                text += f".{key.value}"
            else:
                text += f"[{key.value!r}]" if isinstance(key, Constant) else f"[{key or '...'}]"
        return text


class _Arithmetic(NamedTuple):
    """The result of an operator whose left operand is `path`."""

    path: Path


class _Text(NamedTuple):
    """A string formatted from `parts`, or a call that prints them. If unused, it needs no guard."""

    parts: list[Any]


@dataclass
class Line:
    """The paths that one line of source uses, and how it uses each."""

    uses: list[tuple[Path, Use]] = field(default_factory=list)
    # Attributes of values that have no path, such as the result of a call.
    loose_attributes: set[str] = field(default_factory=set)


class _Interpreter:
    """Runs through the instructions in order, with paths on the stack in place of values."""

    def __init__(self, code: CodeType) -> None:
        self.lines: defaultdict[int, Line] = defaultdict(Line)
        self._stack: list[Any] = []
        self._cells = {*code.co_cellvars, *code.co_freevars}
        self._line = code.co_firstlineno
        for instruction in dis.get_instructions(code):
            if instruction.is_jump_target or instruction.opcode in _JUMPS:
                self._read(*self._pop(len(self._stack)))
            self._line = (instruction.positions and instruction.positions.lineno) or self._line
            if instruction.opname not in _IGNORED and instruction.opcode not in _JUMPS:
                self._run(instruction)
        self._read(*self._stack)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _use(self, path: Path, use: Use) -> None:
        self.lines[path.line].uses.append((path, use))

    def _read(self, *items: object) -> None:
        for item in items:
            path = item.path if isinstance(item, _Arithmetic) else item
            if isinstance(path, Path):
                self._use(path, Use.READ)
            elif isinstance(item, _Text):
                self._read(*item.parts)

    def _extend(self, owner: object, kind: str, key: object) -> Path | None:
        if isinstance(key, _Arithmetic | _Text) or not isinstance(owner, Path):
            self._read(key)
        if isinstance(owner, Path):
            return owner.then(kind, key)
        self._read(owner)
        if kind == "attribute" and isinstance(key, Constant):
            self.lines[self._line].loose_attributes.add(key.value)
        return None

    def _store(self, target: Path | None, value: object) -> None:
        if target and isinstance(value, _Arithmetic) and str(value.path) == str(target):
            self._use(target, Use.INCREMENT)
            return
        self._read(value)
        if target:
            self._use(target, Use.STORE)

    def _call(self, count: int) -> Any:
        first, second, *arguments = self._pop(count + 2)
        callee = first or second
        name = str(callee) if isinstance(callee, Path) else ""
        subject = arguments[0] if arguments else None
        if name == "len" and isinstance(subject, Path):
            self._use(subject, Use.LENGTH)
        elif name == "vars" and arguments:
            return self._extend(subject, "attribute", Constant("__dict__"))
        elif name in ("getattr", "hasattr") and count > 1:
            self._read(*arguments[2:])
            return self._extend(subject, "attribute", arguments[1])
        elif name == "setattr" and count == 3:
            self._store(self._extend(subject, "attribute", arguments[1]), arguments[2])
        elif name.endswith(".get") and arguments:
            self._read(*arguments[1:])
            return self._extend(callee._replace(steps=callee.steps[:-1]), "get", subject)
        elif name == "print" or name.endswith(_LOGGING):
            return _Text([first, second, *arguments])
        elif name and not arguments:
            self._use(callee, Use.CALL_WITHOUT_ARGUMENTS)
        else:
            self._read(first, second, *arguments)
        return None

    def _run(self, instruction: dis.Instruction) -> None:
        op, value, push = instruction.opname, instruction.argval, self._stack.append
        effect = dis.stack_effect(instruction.opcode, instruction.arg)
        height, place = len(self._stack), (self._line, instruction.offset)
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            if effect == 2 and sys.version_info < (3, 13):  # a NULL for a call comes first
                push(None)
            push(Path(value, Root.LOCAL if op == "LOAD_DEREF" else Root.GLOBAL, *place))
        elif op == "IMPORT_NAME":
            self._pop(2)
            push(Path(value, Root.IMPORT, *place))
        elif op == "IMPORT_FROM":
            push(
                self._extend(self._stack[-1] if self._stack else None, "attribute", Constant(value))
            )
        elif op == "MATCH_CLASS":
            *others, names = self._pop(3)
            self._read(*others)
            line = others[0].line if isinstance(others[0], Path) else self._line
            self.lines[line].loose_attributes.update(names.value if names else ())
        elif op in _FORMATS:
            push(_Text(self._pop(1 - effect)))
        elif op == "POP_TOP":
            self._read(*(item for item in self._pop(1) if not isinstance(item, _Text)))
        elif "LOAD_FAST" in op and op != "LOAD_FAST_AND_CLEAR":
            names = value if isinstance(value, tuple) else (value,)
            if op.startswith("STORE"):
                self._read(*self._pop(1))
                names = names[1:]
            for name in names:  # loading a cell itself only builds a closure
                push(None if name in self._cells else Path(name, Root.LOCAL, *place))
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(Constant(value))
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            push(self._extend(self._pop(1)[0], "attribute", Constant(value)))
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]"):
            owner, key = self._pop(2)
            push(self._extend(owner, "item", key))
        elif op == "BINARY_OP":
            left, right = self._pop(2)
            self._read(right, None if isinstance(left, Path) else left)
            push(_Arithmetic(left) if isinstance(left, Path) else None)
        elif op in ("STORE_GLOBAL", "STORE_DEREF"):
            self._store(
                Path(value, Root.GLOBAL if op == "STORE_GLOBAL" else Root.LOCAL, *place),
                *self._pop(1),
            )
        elif op == "STORE_ATTR":
            stored, owner = self._pop(2)
            self._store(self._extend(owner, "attribute", Constant(value)), stored)
        elif op == "STORE_SUBSCR":
            stored, owner, key = self._pop(3)
            self._store(self._extend(owner, "item", key), stored)
        elif op == "CALL":
            return push(self._call(value))  # in 3.11, PRECALL has part of its stack effect
        elif op in ("COPY", "SWAP"):
            items = self._pop(value)
            last = items[-1:] if op == "SWAP" else items[:1]
            self._stack += [*last, *items[1 : value - (op == "SWAP")], items[0]]
        elif op != "PUSH_NULL":
            self._read(*self._pop(max(1 - effect, 1)))
        self._stack += [None] * (height + effect - len(self._stack))


@functools.lru_cache(maxsize=1024)
def lines_of(code: CodeType) -> dict[int, Line]:
    """The uses on each line of `code`, without those of the functions defined in it."""
    return dict(_Interpreter(code).lines)
