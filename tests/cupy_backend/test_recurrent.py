"""Each way in which a recurrent layer can run, against NumPy."""

import pytest
from agreement import agree

from lodflow import ops

full = pytest.mark.full


def run_cells(gates, weight, bias, peepholes, hidden, cell, *, directions):
    """Compiled, the two directions of each cell share their launches."""
    three, results = 3 * weight.shape[0], []
    cells = [
        lambda g, w, **how: ops.gru(g[:, :three], w[:, :three], bias, hidden, **how),
        lambda g, w, **how: ops.classic_gru(g[:, :three], w[:, :three], hidden, **how),
        lambda g, w, **how: ops.lstm(g, w, **how)[1][1:],
        lambda g, w, **how: ops.peephole_lstm(g, w, peepholes, (hidden, cell), **how)[0],
    ]
    for run in cells:
        for reverse in directions:
            results += run(*((-gates, -weight) if reverse else (gates, weight)), reverse=reverse)
    return results


def check_cells(cuda, floats, lengths, size, directions):
    weights = floats(size, 4 * size, scale=size**-0.5), floats(3 * size), floats(3, size, scale=0.3)
    inputs = floats(lengths, 4 * size), *weights, *(floats(len(lengths), size) for _ in "hc")
    compiled = len(directions) == 2
    agree(cuda, lambda *x: run_cells(*x, directions=directions), *inputs, compiled=compiled)


def hand_over(cuda, monkeypatch, size, active):
    """Give cuBLAS the steps of about this many sequences, and more."""
    recurrent = cuda.table["regroup_gates"][0].run.__globals__
    monkeypatch.setitem(recurrent, "LARGE_STEP", active * size * size * 3 // 2)


@pytest.mark.parametrize("large_from", [None, pytest.param(1, marks=full), 8])
@pytest.mark.parametrize(
    ("lengths", "size", "directions"),
    [
        ([3, 0, 5, 1, 5, 2, 0, 4, 4, 1, 1], 11, [False, True]),
        pytest.param([3, 0, 5, 1, 5, 2, 0, 4, 4], 19, [True], marks=full),
        pytest.param([2, 1, 3] * 13, 41, [False], marks=full),
        pytest.param([1, 2], 130, [False, True], marks=full),
        pytest.param([0, 0], 3, [False, True], marks=full),
    ],
)
def test_resident_by_cublas_and_handed_over(
    cuda, floats, monkeypatch, lengths, size, directions, large_from
):
    if large_from:
        hand_over(cuda, monkeypatch, size, large_from)
    check_cells(cuda, floats, lengths, size, directions)


@pytest.mark.parametrize(
    ("processors", "slices"),
    [(2, 2), *(pytest.param(*x, marks=full) for x in [(1, 9), (2, 3), (3, 1), (4, 0)])],
)
def test_a_card_whose_shared_memory_holds_few_slices(cuda, floats, monkeypatch, processors, slices):
    size, itemsize = 19, 4 if floats.dtype == "float32" else 8
    monkeypatch.setattr(cuda.device, "processors", processors)
    monkeypatch.setattr(cuda.device, "persistent_bytes", (1024 + slices * 16 * size) * itemsize)
    check_cells(cuda, floats, [2, 1, 3] * 3, size, [False, True])


def test_layers_of_two_sizes_over_one_lod(cuda, floats):
    def run(gates, *weights):
        return [ops.gru(gates[:, : weight.shape[1]], weight)[0] for weight in weights]

    agree(cuda, run, floats([2, 3], 15), floats(5, 15), floats(2, 6), compiled=True)


@pytest.mark.parametrize("directions", [[True], [False, True]], ids=["one", "both"])
@pytest.mark.parametrize(
    ("count", "size", "processors"),
    [(300, 128, None), (70, 260, None), (200, 1024, None), (3, 1100, None), (40, 512, 8)],
)
def test_at_full_size(cuda, floats, monkeypatch, count, size, processors, directions):
    """These take cuBLAS steps, more than 48 KB of shared memory, and weights that do not fit it."""
    if "emulation" in cuda.device.description:
        pytest.skip("needs a GPU: too large to emulate")
    monkeypatch.setattr(cuda.device, "processors", processors or cuda.device.processors)
    check_cells(cuda, floats, floats.rng.integers(0, 14, count).tolist(), size, directions)


def test_more_than_48_kb_of_shared_memory(cuda, floats, monkeypatch):
    monkeypatch.setattr(cuda.device, "processors", 2)
    agree(cuda, lambda *x: ops.lstm(*x)[0], floats([2, 1], 320), floats(80, 320, scale=0.1))
