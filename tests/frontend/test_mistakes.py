"""An ordinary mistake gives one short error at the user's line, and changes no state."""

import traceback
from types import SimpleNamespace

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops, optim
from lodflow_core.primitives import random_state

X = lf.tensor(np.ones((3, 4), "float32"), lengths=[2, 0, 1])


@pytest.fixture
def my():
    layers = {
        "embed": nn.Embedding(5, 4),
        "linear": nn.Linear(4, 2),
        "gru": nn.GRU(4, 2, bidirectional=True),
        "lstm": nn.LSTM(4, 2),
        "attention": nn.MultiHeadAttention(4, 2),
    }
    model = nn.Sequential(*layers.values())
    return SimpleNamespace(**layers, model=model, adam=optim.Adam(model.parameters()))


def check(my, mistake, kind, words):
    variables = [*my.model.parameters(), *my.adam.named_variables().values(), random_state.STATE]
    before = [variable.tolist() for variable in variables]
    with pytest.raises(kind, match=words) as caught:
        mistake()
    error = caught.value
    assert error.fix and error.site.filename == __file__ and len(str(error).splitlines()) <= 6
    assert {frame.filename for frame in traceback.extract_tb(error.__traceback__)} == {__file__}
    assert "".join(traceback.format_exception(error)).count("Traceback") == 1
    assert [variable.tolist() for variable in variables] == before


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda my: my.embed([[1], [5]]), errors.IndexRangeError, "id 5 is outside"),
        (lambda my: my.embed(X), errors.DTypeError, "must hold integers"),
        (lambda my: my.linear([[1, 2], [3]]), errors.DTypeError, "embedding first"),
        (lambda my: my.linear(np.ones((1, 4))), errors.DTypeError, "float64"),
        (lambda my: my.linear(X[:, :3]), errors.ShapeError, "rows of 4 features"),
        (lambda my: my.linear(X, X), errors.ArgumentTypeError, "too many positional"),
        (lambda my: my.gru(X.values), errors.LoDError, "GRU: .* no LoD"),
        (lambda my: my.gru(X, np.zeros((2, 3, 2))), errors.ShapeError, r"\(3, 4\) is needed"),
        (lambda my: my.gru(X, True), errors.ArgumentTypeError, "return_state="),
        (lambda my: my.gru.step(X.values), errors.ArgumentError, "whole sequences"),
        (lambda my: my.lstm(X, ops.zeros((3, 2))), errors.ArgumentTypeError, "not a pair"),
        (lambda my: my.attention(X, X[:2]), errors.LoDError, "3 sequences, but the key has 2"),
        (lambda my: my.attention(X, X[:, :2]), errors.ShapeError, r"MultiHeadAttention \(key\)"),
        (lambda my: my.attention(X, attn_mask=X), errors.ArgumentTypeError, "attn_mask"),
        (lambda my: my.adam.minimize(my.linear(X)), errors.GradientError, "one number"),
        (lambda my: my.adam.minimize(X.sum()), errors.GradientError, "does not depend"),
        (lambda my: my.adam.minimize(0.5), errors.GradientError, "not a tensor"),
        (
            lambda my: my.adam.minimize(ops.cross_entropy(my.linear(X), [0, 1, 2])),
            errors.IndexRangeError,
            "label 2 is outside",
        ),
        (lambda my: my.adam.apply_gradients(None), errors.ArgumentTypeError, "must be a list"),
        (lambda my: my.adam.apply_gradients([X]), errors.ArgumentError, "1 gradients"),
        (
            lambda my: my.adam.apply_gradients([*my.adam.parameters[:-1], X]),
            errors.ShapeError,
            "a gradient has the shape",
        ),
    ],
)
def test_while_running(my, run, mistake, kind, words):
    check(my, run(lambda: mistake(my)), kind, words)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda my: nn.Linear(4, 0), errors.ArgumentError, "outputs is 0"),
        (lambda my: nn.Linear(4, 2, dtype=int), errors.DTypeError, "cannot be int64"),
        (lambda my: nn.Linear(4, 2, bias="no"), errors.ArgumentError, "bias"),
        (lambda my: nn.GRU(4, 2, num_layers=2), errors.ArgumentTypeError, r"GRU\(inputs, hidden"),
        (lambda my: nn.LSTM(4, 2, dropout=0.1), errors.ArgumentError, "only one"),
        (lambda my: nn.Conv1d(4, 2, 5, groups=4), errors.ArgumentError, "form 4 groups"),
        (lambda my: nn.LayerNorm(4, epsilon=-1), errors.ArgumentError, "epsilon"),
        (lambda my: nn.Dropout(50), errors.ArgumentError, "0 to 1"),
        (lambda my: nn.TransformerEncoderLayer(4, 3), errors.ArgumentError, "3 heads"),
        (lambda my: nn.Sequential([my.gru]), errors.ArgumentTypeError, "one by one"),
        (lambda my: nn.Sequential(nn.Dropout), errors.ArgumentTypeError, "already built"),
        (lambda my: nn.ModuleList, errors.UnknownAttributeError, "plain list"),
        (lambda my: nn.Module()(X), errors.ArgumentTypeError, "no forward"),
        (lambda my: my.model[5], errors.IndexRangeError, "5 layers"),
        (lambda my: my.model.to("cuda"), errors.UnknownAttributeError, "set_backend"),
        (lambda my: my.model.train("eval"), errors.ArgumentError, "mode"),
        (lambda my: my.model.load_state_dict("a.pt"), errors.ArgumentTypeError, "load_checkpoint"),
        (lambda my: setattr(my.linear, "bias", np.ones(2)), errors.ArgumentTypeError, "assign"),
        (lambda my: optim.SGD(my.model, 0.1), errors.ArgumentTypeError, "model.parameters"),
        (lambda my: optim.SGD([{"params": []}], 0.1), errors.ArgumentTypeError, "one or more"),
        (lambda my: optim.SGD([my.linear.bias]), errors.ArgumentTypeError, "'lr'"),
        (lambda my: optim.SGD([my.linear.bias], 1, nesterov=True), errors.ArgumentError, "needs"),
        (lambda my: optim.Adam([my.linear.bias], eps=1), errors.ArgumentTypeError, "epsilon="),
        (lambda my: optim.Adam([my.linear.bias], betas=(1, 0)), errors.ArgumentError, "below 1"),
        (lambda my: my.adam.step(), errors.UnknownAttributeError, "minimize"),
        (lambda my: setattr(my.adam, "lr", "1e-3"), errors.ArgumentError, "lr is '1e-3'"),
        (lambda my: setattr(my.adam, "learning_rate", 1), errors.UnknownAttributeError, r"\.lr"),
        (lambda my: setattr(my.adam, "weight_decay", 1), errors.UnknownAttributeError, "fixed"),
        (lambda my: optim.SGD([my.linear.bias], lambda t: -1).lr, errors.ArgumentError, "is -1"),
        (lambda my: optim.clip_by_global_norm(X, 1), errors.ArgumentTypeError, "must be a list"),
        (lambda my: optim.clip_by_value([X], 0), errors.ArgumentError, "above 0"),
        (lambda my: optim.piecewise_constant([2, 1], [1, 2, 3]), errors.ArgumentError, "rising"),
        (lambda my: optim.cosine_decay(0.1, 0), errors.ArgumentError, "steps is 0"),
        (lambda my: lf.compile(lambda x: x.sum().item())(X), errors.TraceError, "no value yet"),
        (lambda my: lf.compile(lambda x: len(x))(X), errors.TraceError, "lod.count"),
    ],
)
def test_while_setting_up(my, mistake, kind, words):
    check(my, lambda: mistake(my), kind, words)
