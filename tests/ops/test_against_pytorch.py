"""Ops that promise PyTorch's meaning, beside PyTorch."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodflow as lf
from lodflow import errors, nn, ops

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(("size", "dilation"), [(1, 1), (4, 1), (3, 2)])
def test_conv1d_agrees_on_each_sequence_alone(size, dilation, groups):
    sequences = [normal(length, 4) for length in (9, 0, 1, 4, 6)]
    for stride, padding in itertools.product((1, 2, 5), (0, 1, 2, 5)):
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        layer = nn.Conv1d(4, 8, size, dtype="float64", **options)
        weight, bias = torch.tensor(layer.weight.numpy().T), torch.tensor(layer.bias.numpy())
        for rows, ours in zip(sequences, layer(lf.tensor(sequences)).to_arrays(), strict=True):
            if len(rows) and len(rows) + 2 * padding > (size - 1) * dilation:
                assert_allclose(ours, F.conv1d(torch.tensor(rows.T), weight, bias, **options).T)
            else:
                assert ours.shape == (0, 8)


def test_a_strided_convolution_at_an_outer_level_keeps_the_inner_sequences():
    x = lf.tensor(normal(8, 2), lengths=[[2, 1], [3, 2, 3]])
    weight, options = normal(3, 2, 2), {"stride": 2, "padding": 1}
    result = ops.sequence_conv(x, weight, level=0, **options)
    flat = ops.sequence_conv(lf.tensor(x.numpy(), lengths=[5, 3]), weight, **options)
    assert result.lod == lf.LoD.from_lengths([[2, 1], [2, 1, 2]])
    assert_allclose(result.numpy(), flat.numpy())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_weighted_losses(reduction, smoothing):
    logits, weight, soft = normal(6, 4), np.array([2, 0, 0.5, 1]), normal(6, 4) % 1
    options = {"reduction": reduction, "label_smoothing": smoothing}
    for labels, more in ((np.array([0, 1, -100, 3, 2, 0]), {"ignore_index": -100}), (soft, {})):
        theirs = F.cross_entropy(*map(torch.tensor, (logits, labels, weight)), **options, **more)
        assert_allclose(ops.cross_entropy(logits, labels, weight=weight, **options, **more), theirs)
    assert_allclose(
        ops.binary_cross_entropy_with_logits(logits, soft, pos_weight=weight, reduction=reduction),
        F.binary_cross_entropy_with_logits(
            *map(torch.tensor, (logits, soft)), pos_weight=torch.tensor(weight), reduction=reduction
        ),
    )


def test_labels_and_weights_that_do_not_fit_are_refused():
    logits = normal(2, 3)
    with pytest.raises(errors.ShapeError, match="one weight for each class"):
        ops.cross_entropy(logits, [0, 1], weight=[1, 2])
    with pytest.raises(errors.DTypeError, match="must hold integers"):
        ops.cross_entropy(logits, [[0.0], [1.0]])
    with pytest.raises(errors.ArgumentError, match="labels are probabilities"):
        ops.cross_entropy(logits, logits % 1, ignore_index=0)


def test_norms_and_tanh_gelu():
    x = normal(3, 5) * [[1], [0], [30]]
    theirs = torch.tensor(x)
    assert_allclose(nn.RMSNorm(5, dtype="float64")(x).numpy(), F.rms_norm(theirs, [5], eps=1e-6))
    plain = nn.LayerNorm(5, bias=False, dtype="float64")
    assert len(list(plain.parameters())) == 1
    assert_allclose(plain(x).numpy(), F.layer_norm(theirs, [5]))
    assert_allclose(ops.normalize(x, 0), F.normalize(theirs, dim=0))
    assert_allclose(ops.gelu(x, approximate="tanh"), F.gelu(theirs, approximate="tanh"), atol=1e-12)
