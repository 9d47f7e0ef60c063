import importlib.util
from pathlib import Path

import pytest

from lodflow.errors import DataError

path = Path(__file__).parents[2] / "examples/ernie_classifier.py"
spec = importlib.util.spec_from_file_location("ernie_classifier", path)
ernie = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ernie)


def test_crlf_reads_like_lf(tmp_path):
    ernie.write_reviews(tmp_path / "crlf.tsv", 10)
    text = (tmp_path / "crlf.tsv").read_bytes()
    assert text.count(b"\r\n") == 11
    (tmp_path / "lf.tsv").write_bytes(text.replace(b"\r\n", b"\n"))
    found = []
    for name in ("crlf.tsv", "lf.tsv"):
        training, held_out, *names = ernie.read(tmp_path / name)
        found.append([[[x.tolist() for x in row] for row in rows] for rows in (training, held_out)])
        assert names[1] == ["negative", "positive"]
    assert found[0] == found[1]
    assert list(map(len, found[0])) == [8, 2]


@pytest.mark.full
def test_it_learns_from_a_file_of_ones_own(tmp_path):
    lines = [f"{label}\t这 {word} {n}" for n in range(10) for label, word in ("a好", "b坏")]
    (tmp_path / "own.tsv").write_bytes("\r\n".join(["\ufefflabel\ttext", *lines, ""]).encode())
    steps = ["--pretraining-steps", "2", "--steps", "40"]
    assert ernie.main(["--data", str(tmp_path / "own.tsv"), "--width", "16", *steps]) == 1


def test_a_line_without_a_tab_is_named(tmp_path):
    (tmp_path / "bad.tsv").write_bytes(b"a\tfine\r\nb wrong\r\n")
    with pytest.raises(DataError, match="line 2"):
        ernie.main(["--data", str(tmp_path / "bad.tsv")])


@pytest.mark.full
def test_it_learns_negation():
    assert ernie.main([]) > 0.95
