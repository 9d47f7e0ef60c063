"""docs/errors.md shows what the product prints."""

import re
import runpy
import sys
import traceback
from pathlib import Path

import pytest

from lodflow import errors, fluid

PAGE = (Path(__file__).parents[2] / "docs" / "errors.md").read_text(encoding="utf-8")
# Examples that fail are marked "py", so that the test of the other pages leaves them alone.
PRELUDE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
EXAMPLES = re.findall(r"```py\n([^`]*)```\n\n```text\n(.*?)\n```", PAGE, re.DOTALL)


def printed_by(code):
    """The last lines of the traceback of `code`, run as example.py in the current folder."""
    script = Path("example.py").absolute()
    script.write_text(code, encoding="utf-8")
    names, programs = {}, fluid.program_guard(fluid.Program(), fluid.Program())
    exec(PRELUDE, names)
    with programs, fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
        with pytest.raises(errors.LodflowError) as caught:
            runpy.run_path(str(script), names)
        return "".join(traceback.format_exception_only(caught.value)).rstrip()


def example_id(at):
    return f"{at}-{re.match(r'lodflow.errors.([A-Za-z]+)', EXAMPLES[at][1])[1]}"


@pytest.mark.parametrize("at", range(len(EXAMPLES)), ids=example_id)
def test_an_example_prints_its_message(at, tmp_path, monkeypatch):
    code, message = EXAMPLES[at]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])  # and one calls fluid.install()
    modules = set(sys.modules)
    try:
        printed = printed_by(code)
    finally:
        for name in set(sys.modules) - modules:
            if name.partition(".")[0] == "paddle":
                del sys.modules[name]
    pattern = ".*".join(map(re.escape, message.split("…")))  # for what differs by machine
    assert re.fullmatch(pattern, printed), printed


@pytest.mark.parametrize("name", sorted(set(errors.__all__) - {"LodflowError"}))
def test_every_error_has_a_section(name):
    bases = ", ".join(each.__name__ for each in getattr(errors, name).__bases__[1:])
    assert f"### {name} ({bases})" in PAGE
    needs_several_processes = name == "DistributedError"
    assert needs_several_processes or f"```text\nlodflow.errors.{name}: " in PAGE
