import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf

spec = importlib.util.spec_from_file_location("g2p", Path(__file__).parents[2] / "examples/g2p.py")
g2p = importlib.util.module_from_spec(spec)
spec.loader.exec_module(g2p)

CLEAN = "read R IY1 D\nread(2) R EH1 D # past\nlead L IY1 D\nlead(2) L IY0 D\n"
EXPECTED = {"read": [("R", "IY", "D"), ("R", "EH", "D")], "lead": [("L", "IY", "D")]}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff;;; a header\n\n" + CLEAN.upper().rstrip(),
        re.sub(r"(?m)^(\S+) ", "\\1\t", CLEAN),
        CLEAN.replace(" ", "\t"),
    ],
)
def test_a_lexicon_reads_the_same_however_it_was_saved(text, tmp_path):
    (tmp_path / "words").write_bytes(text.encode())
    assert g2p.read_lexicon(tmp_path / "words", "utf-8") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "--encoding"),
        (b"a AH\nbee\n", "words:2: 'bee' has no phonemes"),
        (b"", "fewer than 2 words"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_lexicon_is_refused_with_the_cause(content, message, tmp_path):
    if content is not None:
        (tmp_path / "words").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        g2p.read_lexicon(tmp_path / "words", "utf-8")


def test_the_dictionary_is_split_by_word_without_importing_its_wrapper():
    lexicon = g2p.read_lexicon(g2p.cmudict_path(), "utf-8")
    known, held_out = g2p.split_by_word(lexicon)
    assert len(known) + len(held_out) == len(lexicon) and not known.keys() & held_out.keys()
    assert len({p for each in lexicon.values() for phonemes in each for p in phonemes}) == 39
    assert "cmudict" not in sys.modules


def test_errors_are_counted_against_the_nearest_pronunciation():
    guesses = [("R", "EH", "D"), ("L", "AY")]
    assert g2p.error_rates(guesses, EXPECTED) == (2 / 6, 1 / 2)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.full)])
@pytest.mark.parametrize("beam", ["1", "3"])
def test_it_learns_a_regular_spelling(backend, beam, tmp_path, capsys):
    rng = np.random.default_rng(0)
    words = {"".join(rng.choice(list("abcde"), rng.integers(2, 6))) for _ in range(1500)}
    lines = [f"{word} {' '.join(word.upper())}" for word in sorted(words)]
    (tmp_path / "words").write_text("\n".join(lines))
    with lf.use_backend(backend):
        g2p.main(["--data", str(tmp_path / "words"), "--epochs", "3", "--beam", beam, "bead"])
    output = capsys.readouterr().out
    assert float(re.search(r"phoneme error ([\d.]+)%", output)[1]) < 5
    assert re.search(r"bead +B E A D", output)
