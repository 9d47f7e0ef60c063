import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "text-files.md"


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S)), {})
    assert capsys.readouterr().out.endswith("[[1, 2, 0], [1, 3, 0]] [0, 1]\n")
