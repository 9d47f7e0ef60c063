import numpy as np
import pytest

import lodflow as lf
from lodflow import nn, ops


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (3, "tensor(3, dtype=int64)"),
        ([[4, 8, 15], [], [16]], "tensor([[4, 8, 15], [], [16]], dtype=int64, lod_depth=1)"),
        ([[[1], []], []], "tensor([[[1], []], []], dtype=int64, lod_depth=2)"),
        ([[True], []], "tensor([[True], []], dtype=bool, lod_depth=1)"),
        ([[]], "tensor([[]], shape=(0,), dtype=int64, lod_depth=1)"),
        ([[1.0, 2], [3, 4]], "tensor([[1., 2.],\n        [3., 4.]], dtype=float32)"),
        (
            [np.ones((2, 2)), np.zeros((1, 2))],
            "tensor([[[1., 1.],\n         [1., 1.]],\n        [[0., 0.]]], dtype=float64, "
            "lod_depth=1)",
        ),
    ],
)
def test_a_tensor_shows_its_nesting(data, text):
    assert repr(lf.tensor(data)) == text


def test_a_parameter_says_what_it_is():
    assert repr(nn.Parameter([1.0])) == "Parameter([1.], dtype=float32, requires_grad=True)"


@pytest.mark.parametrize("lengths", [[[7] * 7**level for level in range(6)], [49] * 7**4, [7**6]])
def test_a_large_tensor_is_cut_short_and_gives_its_shape(lengths):
    text = repr(lf.tensor(np.arange(7**6), lengths=lengths))
    assert "..." in text and "shape=(117649,)" in text and len(text) < 5000
    assert text.count("[") == text.count("]")


def test_printing_while_tracing():
    with lf.Program() as program:
        x = program.input("x", [None, 2], lod_depth=1)
        assert repr(x) == "tensor(<traced>, shape=(?, 2), dtype=float32, lod_depth=1)"
        assert repr(lf.Variable([1])) == "Variable([1], dtype=int64)"


def test_a_program_lists_inputs_state_loops_and_the_users_lines():
    layer = nn.Linear(2, 2)
    optimizer = lf.optim.SGD(layer.parameters(), 0.1)

    @lf.compile
    def step(frames, start):
        _, last = ops.scan(lambda state, row: (state + row, row), layer(frames), start)
        optimizer.minimize(last.sum())
        return last

    text = str(step.trace(lf.tensor([[[1.0, 2]], []]), ops.zeros((2, 2))))
    for part in ("input %frames: float32[n0, 2]@lod0", "state $weight: float32[2, 2]", "yield"):
        assert part in text
    assert "write $weight" in text and "# test_display.py:" in text
