import os
import signal
import threading

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops
from lodflow_core.base.thread_state import uninterrupted


def tagger():
    """A program with two inputs, of which the scores need only one."""
    program, embed, out = lf.Program(), nn.Embedding(10, 4), nn.Linear(4, 3)
    with program:
        words = program.input("words", [None], "int64", lod_depth=1)
        labels = program.input("labels", [None], "int64")
        scores = out(ops.sequence_pool(embed(words), "sum"))
        loss = ops.cross_entropy(scores, labels)
    return program, embed, out, scores, loss


def test_a_program_computes_what_a_loop_over_sequences_does():
    program, embed, out, scores, _ = tagger()
    for words in ([[1, 2, 3], [], [4]], [[9]], [[0, 0], [5, 6]]):
        got = lf.Executor().run(program, {"words": words}, scores)
        pooled = np.stack([embed.weight.numpy()[each].sum(0) for each in words])
        np.testing.assert_allclose(got, pooled @ out.weight.numpy() + out.bias.numpy(), atol=1e-5)


def test_fetches_keep_their_nesting_and_may_be_sizes_and_lods():
    program = lf.Program()
    with program:
        x = program.input("x", [None, 2], lod_depth=1)
        fetch = {"twice": x * 2, "about": (x.shape[0], x.lod, x.lod.count())}
    got = lf.Executor().run(program, {"x": [[[1, 2]], [[3, 4], [5, 6]]]}, fetch)
    assert got["twice"].tolist() == [[[2, 4]], [[6, 8], [10, 12]]]
    assert got["about"] == (3, lf.LoD([0, 1, 3]), 2)


def test_a_missing_feed_is_named_only_when_it_is_needed():
    program, *_, loss = tagger()
    with pytest.raises(errors.FeedError, match=r"'labels' was not fed(.|\n)*program.input"):
        lf.Executor().run(program, {"words": [[1]]}, loss)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"word": [[1]]}, "did you mean 'words'"),
        ({"words": np.array([1, 2])}, "1 LoD level, but its feed has 0"),
        ({"words": lf.tensor([[[1]]])}, "1 LoD level, but its feed has 2"),
        ({"words": [[1.0]]}, "is int64, but its feed is float32"),
        ({"words": [[[1, 2]]]}, r"but its feed has \(1, 2\)"),
        ({"words": [["a"]]}, "'words' cannot take its feed"),
        ({"words": None}, "'words' cannot take its feed"),
        ({"words": [[1]], "labels": [[1], [2, 0]]}, "'labels' cannot take its feed"),
    ],
)
def test_a_feed_that_does_not_fit_is_named(feed, message):
    program, _, _, scores, _ = tagger()
    with pytest.raises(errors.FeedError, match=message):
        lf.Executor().run(program, feed, scores)


def test_feeds_with_one_meaning_are_converted():
    program = lf.Program()
    with program:
        total = program.input("x", [None]).sum() + program.input("n", [], "int64")
    got = lf.Executor().run(program, {"x": np.array([0.5, 2.0]), "n": np.int32(3)}, total)
    assert (got.dtype, got.item()) == (np.float32, 5.5)


def test_a_size_check_at_run_time_names_the_sizes_and_the_line_that_built_it():
    program, *_, loss = tagger()
    with pytest.raises(errors.ShapeError) as caught:
        lf.Executor().run(program, {"words": [[1], [2]], "labels": [0, 1, 2]}, loss)
    assert "'labels' has the shape (3,), but (2,)" in str(caught.value)
    assert "loss = ops.cross_entropy(scores, labels)" in str(caught.value)


def test_ops_added_after_a_run_take_part_in_the_next():
    program, counter = lf.Program(), lf.Variable(0)
    with program:
        x = program.input("x", [], "int64")
    assert lf.Executor().run(program, {"x": 4}, x).item() == 4
    with program:
        counter.assign(counter + x)
    assert lf.Executor().run(program, {"x": 4}, x).item() == counter.item() == 4
    assert lf.Executor().run(program, {"x": 4}, counter).item() == 8


def test_a_value_of_another_program_or_of_a_loop_body_cannot_be_fetched():
    program, inner = lf.Program(), []
    with program:
        x = program.input("x", [])
        ops.while_loop(lambda y: y < 5, lambda y: inner.append(y + 1) or inner[-1], x)
    for value in (inner[-1], tagger()[3]):
        with pytest.raises(errors.TraceError, match="exists only inside"):
            lf.Executor().run(program, {"x": 0}, value)


def test_a_program_lists_its_inputs_state_blocks_and_lines():
    program, layer = lf.Program(), nn.Linear(2, 2)
    with program:
        x = program.input("x", [None, 2], lod_depth=1)
        ops.scan(lambda h, row: (layer(h + row), None), x, ops.zeros((x.lod.count(), 2)))
    text = str(program)
    for part in ("input %x: float32[n0, 2]@lod0", "state $weight: float32[2, 2]", " = scan("):
        assert part in text
    assert any(
        line.startswith("      ") and "linear(" in line and "# test_executor.py:" in line
        for line in text.splitlines()
    )


def test_ctrl_c_waits_for_the_write_of_state():
    steps = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("written")
    assert steps == ["written"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.skipif(os.name == "nt", reason="signals a process")
@pytest.mark.parametrize("delay", [0.001, 0.003, 0.011, 0.02])
def test_ctrl_c_never_leaves_a_step_half_made(delay):
    weights = [nn.Parameter(np.zeros(2000, "float32")) for _ in range(30)]
    optimizer = lf.optim.SGD(weights, lr=1.0)
    step = lf.compile(lambda: optimizer.minimize(sum(w.sum() for w in weights)))
    step()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(10**6):
            step()
    assert {float(x) for w in weights for x in w.numpy()} == {-float(optimizer.steps)}
