"""`lodflow.torch.CRF` against a sum over all paths."""

import itertools

import pytest
import torch

import lodflow.torch as lt
from lodflow import errors


@pytest.fixture
def crf():
    layer = lt.CRF(3, batch_first=True).double()
    for scores in layer.parameters():
        torch.nn.init.normal_(scores)
    return layer


def all_paths(crf, emissions):
    paths = torch.tensor(list(itertools.product(range(3), repeat=len(emissions))))
    scores = emissions[torch.arange(len(emissions)), paths].sum(1)
    scores = scores + crf.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, scores + crf.start_transitions[paths[:, 0]] + crf.end_transitions[paths[:, -1]]


def test_every_form_agrees_with_all_paths(crf, form, assert_same):
    rows = int(form.lengths.sum())
    emissions = torch.randn(rows, 3, dtype=torch.float64, requires_grad=True)
    tags, expected, best = torch.randint(3, (rows,)), [], []
    for x, own in zip(form.split(emissions), form.split(tags), strict=True):
        paths, scores = all_paths(crf, x) if len(x) else (own[None], x.new_zeros(1))
        expected.append(scores.log_softmax(0)[(paths == own).all(1)])
        best.append(paths[scores.argmax()].tolist())
    each, given = torch.cat(expected), (form.of(emissions), form.of(tags))
    reduced = {
        "none": each,
        "sum": each.sum(),
        "mean": each.mean(),
        "token_mean": each.sum() / rows,
    }
    found = [crf(*given, reduction=name, **form.options) for name in reduced]
    assert_same(found, list(reduced.values()), [emissions, *crf.parameters()])
    assert crf.decode(given[0], **form.options) == best


def test_it_has_the_interface_of_pytorch_crf(crf):
    default = lt.CRF(3)
    assert list(default.state_dict()) == ["start_transitions", "end_transitions", "transitions"]
    assert repr(default) == "CRF(num_tags=3)" and 0 < default.transitions.abs().max() <= 0.1
    default.load_state_dict(crf.state_dict())
    emissions, tags = torch.randn(4, 2, 3), torch.randint(3, (4, 2))
    mask = torch.tensor([[1, 1], [1, 1], [1, 0], [1, 0]], dtype=torch.uint8)
    for masks in ((mask, mask.T), (None, None), (None, torch.ones(2, 4, dtype=torch.int64))):
        expected = crf(emissions.transpose(0, 1), tags.T.int(), masks[1], "none")
        torch.testing.assert_close(default(emissions, tags, masks[0]), expected.sum().float())
        assert default.decode(emissions, masks[0]) == crf.decode(
            emissions.transpose(0, 1), masks[1]
        )
    with torch.autocast("cpu"):
        assert default(emissions.bfloat16(), tags).dtype == torch.float32


def test_gradcheck(crf, gradcheck):
    tags, offsets = torch.tensor([0, 2, 1, 1, 0]), torch.tensor([0, 3, 3, 5])
    gradcheck(
        crf, lambda f, x: f(x, tags, None, "none", offsets=offsets), torch.randn(5, 3).double()
    )


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_a_batch_without_rows(crf, offsets):
    emissions, tags = torch.zeros(0, 3, requires_grad=True), torch.zeros(0, dtype=torch.int64)
    loss = crf(emissions, tags, reduction="token_mean", offsets=offsets)
    loss.backward()
    assert loss == 0 and not crf.transitions.grad.any()
    assert crf.decode(emissions, offsets=offsets) == [[]] * (len(offsets) - 1)


X, TAGS = torch.zeros(2, 4, 3), torch.zeros(2, 4, dtype=torch.int64)


def jagged(rows, offsets):
    return torch.nested.nested_tensor_from_jagged(rows, torch.tensor(offsets))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: lt.CRF(0), ValueError, "num_tags"),
        (lambda f: f(X, TAGS, reduction="max"), ValueError, "no reduction 'max'"),
        (lambda f: f(X[0], TAGS[0]), ValueError, r"\[batch, steps, tags\] is needed"),
        (lambda f: f.decode(X[..., :2]), ValueError, "2 scores for each item"),
        (lambda f: f(X, TAGS.T), ValueError, r"the tags are \(4, 2\)"),
        (lambda f: f(X, TAGS, TAGS.T), ValueError, r"the mask is \(4, 2\)"),
        (lambda f: f(X, TAGS, TAGS.float()), errors.DTypeError, "the mask is torch.float32"),
        (lambda f: f(X, TAGS.float()), errors.DTypeError, "tags is torch.float32"),
        (lambda f: f(X, TAGS - 100), errors.IndexRangeError, "tag -100"),
        (lambda f: f(X.cfloat(), TAGS), errors.DTypeError, "complex64"),
        (lambda f: f(X, TAGS, TAGS, offsets=[0, 2]), errors.ArgumentError, "given twice"),
        (
            lambda f: f(jagged(X[0], [0, 1, 4]), jagged(TAGS[0], [0, 3, 4])),
            errors.LoDError,
            r"lengths \[1, 3\], but the tags \[3, 1\]",
        ),
    ],
)
def test_mistakes(crf, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(crf)
    assert caught.value.site.filename == __file__
