"""The manual: its Python examples run, each page from top to bottom, and its links work."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lodflow as lf
from lodflow import fluid

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text_of(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    text, namespace = text_of(page), {"__name__": "__main__"}
    monkeypatch.chdir(tmp_path)
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.scope_guard(fluid.Scope()):
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            lines_before = "\n" * text.count("\n", 0, block.start(1))  # for a failure's line number
            exec(compile(lines_before + block[1], str(ROOT / page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page}" not in text_of("README.md")] == []


@pytest.mark.parametrize(
    ("module", "page"), [(lf.ops, "tensors"), (lf.nn, "training"), (lf.optim, "training")]
)
def test_the_manual_names_everything(module, page):
    words = set(re.findall(r"\w+", text_of(f"docs/{page}.md")))
    assert not set(module.__all__) - words - {"Optimizer"}


def test_the_api_reference_has_every_public_name(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", f"--site-dir={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True)
    html = "".join(page.read_text(encoding="utf-8") for page in tmp_path.rglob("index.html"))
    modules = [f"lodflow.{name}" for name in lf.__all__ if inspect.ismodule(getattr(lf, name))]
    modules += [f"lodflow_core.{name}" for name in ("backend", "compiler", "collectives")]
    modules.append("lodflow.torch")
    names = {
        f"{module}.{name}"
        for module in ("lodflow", *modules)
        for name in importlib.import_module(module).__all__
    }
    assert not names - set(re.findall(r'<h\d id="([\w.]+)"', html))
    functions = re.findall(r'class="doc doc-object doc-function">\s*<h\d id="([\w.]+)"', html)
    assert {"lodflow.ops.add", "lodflow.Tensor.sum"} <= set(functions)  # bound at run time
