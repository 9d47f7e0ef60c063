"""The tuned image, CRF and CTC kernels against their decompositions, on random arguments."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops
from lodflow_numpy.tuned import convolutions

LENGTHS = [[3, 0, 7, 1, 7, 2, 0, 5, 4, 40], [0, 0], [], [1]]


def pairs(rng, low, high, *shape):
    return rng.integers(low, high, (2, *shape)).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(agree, data, seed, monkeypatch):
    monkeypatch.setattr(convolutions, "_PATCH_BYTES", 1)  # so that small batches have chunks
    rng, groups = np.random.default_rng(seed), [1, 1, 2, 3][seed % 4]
    options = {"stride": pairs(rng, 1, 4), "dilation": pairs(rng, 1, 3), "groups": groups}
    options["padding"] = pairs(rng, 0, 4, 2)
    x = data.dense([11, 1, 0][seed % 3], 6 if groups < 3 else 3, *pairs(rng, 8, 40))
    weight = data.dense(6, x.shape[1] // groups, *pairs(rng, 1, 5), scale=0.2)
    agree(lambda *x: ops.conv2d(*x, **options), x, weight, data.dense(6), compiled=seed % 2)
    agree(lambda *x: ops.conv2d_transpose(*x, **options), data.dense(3, 6, 8, 19), weight)


@pytest.mark.parametrize("seed", range(6))
def test_pooling_with_ties(agree, data, seed):
    rng = np.random.default_rng(seed)
    options = {"stride": pairs(rng, 1, 4), "padding": pairs(rng, 0, 3, 2), "ceil_mode": seed % 2}
    size, x = pairs(rng, 1, 5), data.array(3, 2, *pairs(rng, 4, 12)).round()
    for mode in ("max", "mean"):
        agree(
            lambda x, mode=mode: (
                ops.pool2d(x, mode, size, **options),
                ops.adaptive_pool2d(x, mode, size),
            ),
            lf.tensor(x, requires_grad=True),
        )


@pytest.mark.parametrize("shape", [(5, 3, 7, 5), (4, 2, 1), (0, 3, 2, 2), (2, 3, 0)])
def test_batch_norm(agree, data, shape):
    weights = data.dense(shape[1]), data.dense(shape[1])
    agree(lambda *x: ops.batch_norm(*x)[0], data.dense(*shape), *weights)
    agree(lambda x: ops.batch_norm(x)[1], lf.tensor(data.array(*shape)), compiled=True)


@pytest.mark.parametrize(("lengths", "tags"), [*zip(LENGTHS, [37, 3, 3, 1], strict=True)])
def test_crf(agree, data, lengths, tags):
    x, weights = data.packed(lengths, tags), [data.dense(tags, tags), *map(data.dense, [tags] * 2)]
    path = data.rng.integers(tags, size=sum(lengths))
    agree(lambda x, *w: ops.crf_loss(x, path, *w, reduction="none") / 100, x, *weights)
    rounded = [lf.tensor(each.numpy().round(), lod=each.lod) for each in (x, *weights)]
    agree(ops.crf_decode, *rounded, exact=True)


def test_viterbi_with_nan_and_infinity(agree, data):
    rows = data.array(40, 19)
    rows[3, 5], rows[14], rows[25, 2:] = np.nan, -np.inf, np.inf
    agree(ops.crf_decode, lf.tensor(rows, lengths=[10] * 4), lf.tensor(data.array(19, 19)))


@pytest.mark.parametrize("lengths", LENGTHS)
def test_ctc(agree, data, lengths):
    sizes = [data.rng.integers(length // 2 + 2) for length in lengths]
    labels = lf.tensor(data.rng.integers(1, 4, sum(sizes)), lengths=sizes)
    options = {"reduction": "none", "too_short": "zero"}
    agree(lambda x: ops.ctc_loss(x, labels, **options) / 100, data.packed(lengths, 5))
