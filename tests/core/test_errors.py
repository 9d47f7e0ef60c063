import pickle
import subprocess
import sys
import traceback

import pytest

import lodflow as lf
from lodflow import errors, ops

SCRIPT = """\
import lodflow as lf
embed = lf.nn.Embedding(5147, 16)
@lf.compile
def step(review_words):
    return embed(review_words)
step(lf.tensor([[1, 2, 6203], [4]]))
"""


def test_a_script_ends_with_one_short_error_at_the_user_s_lines(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.count('File "') == 1
    assert done.stderr.splitlines()[-4:-1] == [
        "lodflow.errors.IndexRangeError: embedding: id 6203 is outside the table, which has "
        "5147 rows.",
        "  The id is row 2 of the input 'review_words' (sequence 0, position 2).",
        "  Built at train.py:5: return embed(review_words)",
    ]


def files_in_traceback():
    with pytest.raises(errors.ShapeError) as caught:
        lf.tensor([1.0, 2.0]) + lf.tensor([1.0, 2.0, 3.0])
    return {frame.filename for frame in traceback.extract_tb(caught.tb)}


def test_our_frames_are_hidden_unless_asked_for(monkeypatch):
    monkeypatch.delenv("LODFLOW_TRACEBACK", raising=False)
    assert files_in_traceback() == {__file__}
    monkeypatch.setenv("LODFLOW_TRACEBACK", "full")
    assert len(files_in_traceback()) > 1


def test_a_lod_mismatch_names_where_each_lod_was_made():
    first = lf.tensor([[1, 2], [3]])
    second = lf.tensor([[1], [2, 3]])
    with pytest.raises(errors.LoDError, match=r"first = lf.tensor(.|\n)*second = lf.tensor"):
        lf.compile(ops.add)(first, second)


def test_the_user_s_own_exception_keeps_its_type_and_leaves_tracing_off():
    with pytest.raises(KeyError, match="mine"):
        lf.compile(lambda x: ops.scan(lambda h, row: {}["mine"], x, None))([[1]])
    assert (lf.tensor(1) + 1).item() == 2


def test_every_error_is_a_built_in_too_and_survives_pickling():
    for kind in (getattr(errors, name) for name in errors.__all__ if name != "LodflowError"):
        error = kind("cause", "detail", fix="cure")
        assert any(base.__module__ == "builtins" for base in kind.__bases__)
        assert str(pickle.loads(pickle.dumps(error))) == "cause\n  detail\n  Fix: cure"
