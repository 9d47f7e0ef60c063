"""The examples of the pages on saved programs, exchange and feeding run."""

import re
from pathlib import Path

import pytest

from lodflow import fluid


@pytest.mark.parametrize("page", ["programs", "exchange", "feeding"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        exec(example, {"__name__": "__main__"})
