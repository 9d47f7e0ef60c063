"""`lodflow.torch.attention` against PyTorch's, one sequence at a time."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import lodflow.torch as lt
from lodflow import errors


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def one_sequence(query, key, value, causal=False, window=None, bias=None, scale=None):
    if not len(query) or not len(key):
        return query.new_zeros(*query.shape[:2], value.shape[2])
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    left, right = window or (99, 99)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    added = query.new_zeros(ahead.shape) if bias is None else bias.T[:, ahead.clamp(-2, 2) + 2]
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    mask = added.masked_fill(hidden, -torch.inf)
    mixed = scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
    return mixed.transpose(0, 1)


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.full), {"causal": True, "scale": 0.3}, {"window": (1, 1)}],
)
def test_every_form_agrees_with_pytorch(form, options, assert_same):
    rows = int(form.lengths.sum())
    sources = [randn(rows, 4, 3), randn(rows, 2, 3), randn(rows, 2, 5)]
    bias = {"bias": randn(5, 4)} if "window" in options else {}
    found = lt.attention(*map(form.of, sources), **form.options, **options, **bias)
    sequences = zip(*map(form.split, sources), strict=True)
    expected = torch.cat([one_sequence(*each, **options, **bias) for each in sequences])
    assert_same([form.rows(found)], [expected], [*sources, *bias.values()])
    if "mask" in form.options:
        assert not found[~form.mask].any()


def test_keys_of_other_lengths_in_another_form_and_heads_in_one_axis(form, forms, assert_same):
    own = forms("padded", [2, 1, 0, 3])
    sources = [randn(6, 4, 3), *(randn(int(form.lengths.sum()), 2, 3) for _ in range(2))]
    query, key, value = (x.flatten(1) for x in sources)
    options = {f"key_{name}": x for name, x in form.options.items()} | {"heads": 4, "kv_heads": 2}
    found = lt.attention(own.of(query), form.of(key), form.of(value), mask=own.mask, **options)
    sequences = zip(own.split(sources[0]), *map(form.split, sources[1:]), strict=True)
    expected = torch.cat([one_sequence(*each) for each in sequences]).flatten(1)
    assert_same([own.rows(found)], [expected], sources)


def test_a_jagged_result_has_the_structure_of_its_query():
    x = torch.nested.as_nested_tensor([randn(rows, 4) for rows in (2, 0, 1)], layout=torch.jagged)
    assert (lt.attention(x, x, x, heads=2) + x).to_padded_tensor(0).shape == (3, 2, 4)


def test_gradcheck_with_dropout_that_follows_pytorchs_seed():
    def attend(*given, seed=0):
        if seed is not None:
            torch.manual_seed(seed)
        return lt.attention(*given[:3], bias=given[3], offsets=[0, 4, 4, 6], heads=2, dropout=0.4)

    given = randn(6, 4), randn(6, 4), randn(6, 4), randn(3, 2)
    assert torch.autograd.gradcheck(attend, given, fast_mode=True)
    first, following = attend(*given), attend(*given, seed=None)
    assert torch.equal(first, attend(*given)) and not torch.equal(first, following)


X = torch.zeros(2, 5, 2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lt.attention(X, X, X, heads=5), errors.ShapeError, "heads=5"),
        (lambda: lt.attention(X, X, X.double()), errors.DTypeError, "the value is torch.float64"),
        (lambda: lt.attention(X, X[:, :, 0], X), errors.ShapeError, "the key is"),
        (lambda: lt.attention(X, X[:1], X[:1]), errors.LoDError, "2 sequences"),
        (lambda: lt.attention(X, X, X[:, :3]), errors.LoDError, "key and value"),
        (lambda: lt.attention(*[X[0, 0]] * 3), errors.ShapeError, "with their offsets"),
        (lambda: lt.attention(X, X, X, window=3), errors.LodflowError, "window"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
