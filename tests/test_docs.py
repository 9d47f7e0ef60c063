"""The Python examples of the manual run, each page from top to bottom."""

import re
from pathlib import Path

import pytest

import lodflow as lf

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tensors.md",
        "docs/training.md",
        "docs/backends.md",
        "docs/writing-a-backend.md",
        "docs/images.md",
        "docs/decoding.md",
        "docs/fluid.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert blocks
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # so failures name the right line
        exec(compile(lines_before + block[1], str(ROOT / page), "exec"), namespace)


@pytest.mark.parametrize(
    ("module", "page"), [(lf.ops, "tensors"), (lf.nn, "training"), (lf.optim, "training")]
)
def test_the_manual_names_everything(module, page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    assert not set(module.__all__) - set(re.findall(r"\w+", text)) - {"Optimizer"}
