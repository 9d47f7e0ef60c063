import importlib.util
import re
from pathlib import Path

import pytest

import lodflow as lf

spec = importlib.util.spec_from_file_location("ocr", Path(__file__).parents[2] / "examples/ocr.py")
ocr = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ocr)


def test_lines_are_filled_up_to_one_width_and_keep_their_own():
    feed = ocr.Printer(0).feed(["i", "wwww"])
    short, long = feed["widths"]
    assert feed["images"].shape[:3] == (2, 1, ocr.HEIGHT)
    assert short < long == feed["images"].shape[3] // ocr.SHRINK
    assert not feed["images"][0, ..., (short + 1) * ocr.SHRINK :].any()


def test_errors_are_counted_by_character_and_by_line():
    assert ocr.error_rates(["abc", "", "xy"], ["abc", "q", "xzzy"]) == (3 / 8, 2 / 3)


def test_text_that_cannot_be_rendered_is_refused_before_training(capsys):
    with pytest.raises(SystemExit):
        ocr.main(["two words"])
    assert "'two words' is not made of a-z and 0-9" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.full)])
@pytest.mark.full
def test_it_learns_to_read_short_lines(backend, capsys):
    with lf.use_backend(backend):
        ocr.main(["--steps", "250", "--longest", "2", "ok"])
    output = capsys.readouterr().out
    assert float(re.search(r"character error ([\d.]+)%", output)[1]) < 25  # untrained: over 90
    assert re.search(r"ok +read as \w+", output)
