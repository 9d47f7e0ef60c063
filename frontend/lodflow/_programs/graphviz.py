"""A model's data flow in Graphviz's DOT language."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from lodflow._programs.summary import Step, Summary
from lodflow_core import files
from lodflow_core.errors import ArgumentError

_SOURCE_SUFFIXES = (".dot", ".gv")
_RENDERED_SUFFIXES = (".svg", ".png", ".pdf")
_LONGEST_LABEL = 120
_STYLES = {
    "op": 'shape=box, style="rounded,filled", fillcolor="#e3edf9"',
    "port": 'shape=ellipse, style=filled, fillcolor="#dff2df"',
    "weight": 'shape=note, color="#888888", fontcolor="#555555"',
}


def _label(*lines: str) -> str:
    """Names stay text: Graphviz reads backslashes and entities even within quotes."""

    def escaped(line: str) -> str:
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:_LONGEST_LABEL])
        return shown.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escaped, lines)) + '"'


class _Graph:
    def __init__(self, summary: Summary) -> None:
        self._weights = summary.weights
        self.lines: list[str] = []
        self.edges: dict[str, None] = {}
        self.sources: dict[str, list[str]] = {}  # for each name, the nodes that its value is from

    def node(self, style: str, *lines: str, after: list[str]) -> str:
        name = f"n{len(self.lines)}"
        self.lines.append(f"{name} [label={_label(*lines)}, {_STYLES[style]}];")
        self.edges.update(dict.fromkeys(f"{source} -> {name};" for source in after))
        return name

    def behind(self, names: list[str]) -> list[str]:
        for name in names:
            if name not in self.sources and name in self._weights:
                shape = str(list(self._weights[name].shape))
                self.sources[name] = [self.node("weight", name, shape, after=[])]
        return list(dict.fromkeys(x for name in names for x in self.sources.get(name, ())))

    def add(self, steps: list[Step], entry: list[str]) -> None:
        for step in steps:
            after = self.behind(step.reads)
            if step.is_bookkeeping:
                made = after
            elif step.blocks:
                self.lines.append(f'subgraph cluster{len(self.lines)} {{ color="#888888";')
                made = [self.node("op", step.op, after=after)]
                for block in step.blocks:
                    self.add(block, made)
                self.lines.append("}")
            else:
                made = [self.node("op", step.op, after=after or entry)]
            self.sources.update(dict.fromkeys(step.writes, made))


def as_dot(summary: Summary) -> str:
    """Inputs, weights, ops and outputs. The ops of a loop or a branch stand in a frame."""
    graph = _Graph(summary)
    for name, kind in summary.inputs.items():
        graph.sources[name] = [graph.node("port", name, kind, after=[])]
    graph.add(summary.steps or [], [])
    for name, kind in summary.outputs.items():
        graph.node("port", name, kind, after=graph.behind([name]))
    body = ['node [fontname="Helvetica", fontsize=11];', *graph.lines, *graph.edges]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def _rendered(source: bytes, suffix: str) -> bytes:
    fix = "install Graphviz, or write a .dot file and open it in any Graphviz viewer."
    program = shutil.which("dot")
    if program is None:
        raise ArgumentError(f"A {suffix} file is drawn by `dot`, which is not installed.", fix=fix)
    done = subprocess.run([program, f"-T{suffix[1:]}"], input=source, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[:200]
        raise ArgumentError(f"`dot` could not draw the graph: {reason}", fix=fix)
    return done.stdout


def write_graph(summary: Summary, target: Path, overwrite: bool) -> None:
    suffix, known = target.suffix.lower(), (*_SOURCE_SUFFIXES, *_RENDERED_SUFFIXES)
    if summary.steps is None:
        raise ArgumentError(
            "This file holds weights only, so it has no graph.", fix="name a model or a program."
        )
    if suffix not in known:
        raise ArgumentError(
            f"A graph cannot be written as {target.name}.", fix=f"end it in {', '.join(known)}."
        )
    source = as_dot(summary).encode()
    with files.Outputs([target], overwrite) as outputs:
        content = source if suffix in _SOURCE_SUFFIXES else _rendered(source, suffix)
        with files.system_errors(target, "written"):
            outputs.draft(target).write_bytes(content)
