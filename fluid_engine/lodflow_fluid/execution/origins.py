"""Where a failing op's inputs came from, in the names that the user gave."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.variable import Parameter, Variable

_MAX_NAMES = 4
_GENERATED_NAME = re.compile(r".*\.[wb]_\d+")


def upstream(ops: Sequence[Operator], failing: Sequence[Operator]) -> Iterator[Variable]:
    """The variables behind the `failing` ops, the nearest first, through loops and arrays."""
    writers: dict[Variable, list[Operator]] = {}
    for op in dataflow.nested(ops):
        is_update = not set(op.input_arg_names).isdisjoint(op.output_arg_names)
        if op.type != dataflow.BACKWARD and (op.type == "recurrent" or not any(op.sub_blocks())):
            for variable in dataflow.writes(op):
                if not (variable.persistable and is_update):  # every feed is behind an optimizer
                    writers.setdefault(variable, []).append(op)
    waiting, seen = list(failing), set()
    for op in waiting:
        for variable in dataflow.own_reads(op):
            if variable not in seen:
                seen.add(variable)
                waiting += writers.get(variable, ())
                yield variable


def _quoted(variables: Sequence[Variable]) -> str:
    names = ", ".join(repr(each.name) for each in variables[:_MAX_NAMES])
    more = len(variables) - _MAX_NAMES
    return f"{names} and {more} more" if more > 0 else names


def sources_line(said: str, failing: Sequence[Operator], feeds: Sequence[Variable]) -> str:
    """A line that names the feeds and the named parameters, unless `said` has them already."""
    weights = [
        each
        for op in failing
        for each in dataflow.own_reads(op)
        if isinstance(each, Parameter) and not _GENERATED_NAME.fullmatch(each.name)
    ]
    parts = [
        f"the {noun}{'s' if len(group) > 1 else ''} {_quoted(group)}"
        for noun, group in (("input", feeds), ("parameter", list(dict.fromkeys(weights))))
        if any(repr(each.name) not in said for each in group)
    ]
    return f"The op depends on {', and '.join(parts)}." if parts else ""


def lod_dropper(behind: Sequence[Variable]) -> Operator | None:
    """The nearest op whose input is declared with a LoD, and whose result is not."""
    for variable in behind:
        op = variable.op
        if op is None or variable.lod_level or variable.persistable:
            continue
        if any(each.lod_level for each in dataflow.own_reads(op)):
            return op
    return None
