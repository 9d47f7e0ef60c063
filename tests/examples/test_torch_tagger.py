import random
import runpy
from pathlib import Path

import pytest


@pytest.fixture
def main():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/torch_tagger.py"))["main"]


def test_it_learns_to_tag_names(main, tmp_path):
    choose = random.Random(0).choices
    phrases = ["Ada B-PER\nKing I-PER", "King B-LOC\nRoad I-LOC", "left O", "the O\nking O"]
    sentences = ["\n".join(choose(phrases, k=1 + at % 4)) for at in range(110)]
    (tmp_path / "train.conll").write_text("\n\n".join(sentences) + "\n")
    assert main([str(tmp_path / "train.conll"), "--epochs=8", "--width=48"]) > 0.95


def test_one_sentence_is_too_few(main, tmp_path, capsys):
    (tmp_path / "train.conll").write_text("Ada B-PER\nleft O\n")
    with pytest.raises(SystemExit):
        main([str(tmp_path / "train.conll")])
    assert "too few sentences" in capsys.readouterr().err
