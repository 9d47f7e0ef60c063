"""`lodflow.torch.GRU` and `LSTM` against `torch.nn`'s."""

import copy
import io
import random
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrizations, rnn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import lodflow as lf
import lodflow.torch as lt
from lodflow import errors
from lodflow.torch import _tape

full = pytest.mark.full
both = pytest.mark.parametrize("name", ["GRU", "LSTM"])
# For what the two layers do in the same code.
either = pytest.mark.parametrize("name", ["GRU", pytest.param("LSTM", marks=full)])


def twins(name, *args, **options):
    options = {"dtype": torch.float64, **options}
    theirs, ours = (getattr(x, name)(3, 4, *args, **options) for x in (torch.nn, lt))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def state(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden = randn(count, *batch, layer.proj_size or 4)
    return hidden if layer.mode == "GRU" else (hidden, randn(count, *batch, 4))


def floats(nest):
    return [x for x in tree_leaves(nest) if x is not None and x.is_floating_point()]


def loss_of(result):
    return sum(x.square().sum() for x in floats(result))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@both
@pytest.mark.parametrize("kind", ["padded", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=full) for x in range(1, 6))])
def test_every_argument_agrees_with_pytorch(name, kind, seed, assert_same):
    choose = random.Random(f"{name}{kind}{seed}").choice
    layers = choose([1, 2, 3])
    options = {key: choose([False, True]) for key in ("bias", "batch_first", "bidirectional")}
    options |= {"proj_size": choose([0, 2])} if name == "LSTM" else {}
    ours, theirs = twins(name, layers, dropout=choose([0, 0.4]) * (layers > 1), **options)
    training = choose([True, True, False])
    x = randn(5, 6)[:, ::2] if kind == "unbatched" else randn(3, 5, 5).permute(1, 2, 0)
    given = x
    if "sorted" in kind:
        lengths = [5, 3, 3, 2, 1] if kind == "sorted" else [2, 5, 1, 5, 3]
        given = rnn.pack_padded_sequence(x, lengths, enforce_sorted=kind == "sorted")
    hx = choose([None, state(ours, *[5] * (kind != "unbatched"))])
    results = []
    for layer in (ours, theirs):
        torch.manual_seed(seed)  # even the dropout masks are PyTorch's
        results.append(layer.train(training)(given, hx))
    torch.testing.assert_close(*results)
    assert [type(y) for y in results[0]] == [type(y) for y in results[1]]
    sources = [[x, *floats(hx), *layer.parameters()] for layer in (ours, theirs)]
    assert_same(*map(floats, results), *sources)


@pytest.mark.parametrize(
    ("name", "options"), [("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2})]
)
@pytest.mark.parametrize(
    "kind", ["gaps", *(pytest.param(x, marks=full) for x in ("offsets", "jagged"))]
)
def test_ragged_forms_agree_with_one_sequence_at_a_time(name, options, kind, forms, assert_same):
    ours, theirs = twins(name, 2, bidirectional=True, **options)
    form, rows, hx = forms(kind, [3, 0, 1, 2]), randn(6, 3), state(ours, 4)
    output, final = ours(form.of(rows), hx, **form.options)
    outputs, finals = [], []
    for at, x in enumerate(form.split(rows)):
        start = tree_map(lambda part, at=at: part[:, at], hx)
        y, last = theirs(x, start) if len(x) else (None, start)
        outputs += [y] * (y is not None)
        finals.append(floats(last))
    expected = [torch.cat(outputs), *(torch.stack(x, 1) for x in zip(*finals, strict=True))]
    sources = [[rows, *floats(hx), *layer.parameters()] for layer in (ours, theirs)]
    assert_same([form.rows(output), *floats(final)], expected, *sources)


@both
def test_gradcheck(name, gradcheck):
    layer = twins(name, 2, bidirectional=True)[0]

    def call(layer, x, *hx):
        return tuple(floats(layer(x, hx if name == "LSTM" else hx[0], offsets=[0, 2, 2, 5])))

    gradcheck(layer, call, randn(5, 3), *floats(state(layer, 3)))


@both
@pytest.mark.parametrize(("shape", "count"), [((0, 2, 3), 2), ((4, 0, 3), 0)])
def test_a_batch_without_rows(name, shape, count):
    layer = twins(name)[0]
    output, final = layer(randn(*shape))
    loss_of((output, final)).backward()
    assert output.shape == (*shape[:2], 4) and floats(final)[0].shape == (1, count, 4)
    assert not any(p.grad.any() for p in layer.parameters())


@either
def test_it_is_made_saved_and_copied_like_pytorchs(name):
    made = []
    for source in (lt, torch.nn):
        torch.manual_seed(0)
        made.append(getattr(source, name)(3, 4, 2, True, True))
    ours, theirs = made
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    ours.flatten_parameters()
    torch.save(ours, file := io.BytesIO())
    loaded, x = torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.randn(2, 5, 3)
    for clone in (ours, loaded, copy.deepcopy(ours)):
        assert type(clone) is type(ours)
        torch.testing.assert_close(clone(x), theirs(x))
    torch.testing.assert_close(loaded.double()(x.double()), theirs.double()(x.double()))


@both
def test_every_change_to_the_weights_is_seen(name):
    ours, theirs = twins(name)
    x, other = randn(40, 8, 3), twins(name)[1].state_dict()

    def step(layer):
        loss_of(layer(x)).backward()
        torch.optim.SGD([p for p in layer.parameters() if p.requires_grad], lr=1e-3).step()

    for change in (
        step,
        step,  # its gradients accumulate
        lambda layer: layer.weight_hh_l0.data.mul_(0.5),
        lambda layer: layer.load_state_dict(other),
        lambda layer: layer.load_state_dict(copy.deepcopy(other), assign=True),
        lambda layer: setattr(layer.weight_ih_l0, "data", layer.weight_ih_l0.data.T.clone().T * 2),
        lambda layer: layer.weight_ih_l0.requires_grad_(False),
        step,
        lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
        step,
    ):
        for layer in (ours, theirs):
            layer(x), layer(x), change(layer)
        torch.testing.assert_close(ours(x), theirs(x))


@either
def test_a_change_between_forward_and_backward(name):
    (ours, theirs), x = twins(name), randn(1, 2, 3)
    for changed in (ours.weight_hh_l0, x):
        loss = loss_of(ours(x))
        with torch.no_grad():
            changed.mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    x = randn(5, 3)  # a result is the caller's to change
    found = torch.autograd.grad(ours(x, offsets=[0, 5])[0].relu_().sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(theirs(x)[0].relu().sum(), x))


def test_the_tape_lives_as_long_as_pytorchs_graph():
    layer, x, before = twins("GRU")[0], randn(5, 2, 3), set(_tape._handles)
    loss = loss_of(layer(x))
    (tape,) = (weakref.ref(x.tape) for key, x in _tape._handles.items() if key not in before)
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert tape() is not None
    torch.testing.assert_close(torch.autograd.grad(loss, x), first)
    assert tape() is None
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@either
def test_checkpointing_offloading_and_lodflows_own_modes(name):
    (ours, theirs), x = twins(name, 2, dropout=0.3), randn(5, 2, 3)

    def gradient(run):
        torch.manual_seed(1)
        x.grad = None
        loss_of(run(x)).backward()
        return x.grad

    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return ours(x)

    for run in (
        offloaded,
        lf.no_grad(ours),
        lambda x: checkpoint(ours, x, use_reentrant=False),
        lambda x: checkpoint(lambda x: loss_of(ours(x)).sqrt(), x, use_reentrant=True),
    ):
        torch.testing.assert_close(gradient(run), gradient(theirs))


@either
def test_inference_autocast_and_threads(name):
    ours, theirs = twins(name, dtype=torch.float32)
    x = torch.randn(5, 2, 3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            output = ours(x.clone())[0]
        assert not output.requires_grad
        torch.testing.assert_close(output, theirs(x)[0])
    narrow = x.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        output = ours(narrow)[0]
    torch.testing.assert_close(output, theirs(narrow.float())[0])
    assert torch.autograd.grad(output.sum(), narrow)[0].dtype == torch.bfloat16

    def gradients(layer):
        return lambda x: torch.autograd.grad(loss_of(layer(x)), list(layer.parameters()))

    batches = [torch.randn(steps, 2, 3) for steps in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradients(ours), batches))
    torch.testing.assert_close(found, list(map(gradients(theirs), batches)))


X = torch.zeros(5, 2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f(X.to("meta")), errors.BackendError, "the input is on the device meta"),
        (lambda f: f.to("meta")(X), errors.BackendError, "weight_ih_l0 is on the device meta"),
        (lambda f: f(X.bfloat16()), errors.DTypeError, "the input is torch.bfloat16"),
        (lambda f: f(X.double()), errors.DTypeError, "the input is torch.float64"),
        (lambda f: f(X.long()), errors.DTypeError, "the input is torch.int64"),
        (lambda f: f(X.numpy()), errors.ArgumentTypeError, "not a PyTorch tensor"),
        (lambda f: f(X.to_sparse()), errors.ArgumentTypeError, "sparse"),
        (lambda f: f(X[..., :2]), errors.ShapeError, r"\[steps, batch, 3\] is needed"),
        (lambda f: f(X, torch.zeros(1, 2, 4)), errors.ArgumentTypeError, "not a pair"),
        (lambda f: f(X, [torch.zeros(2, 1, 4)] * 2), errors.ShapeError, r"\(1, 2, 4\) is needed"),
        (lambda f: f(X, offsets=[0, 5]), errors.ShapeError, r"\[rows, 3\] is needed"),
        (lambda f: f(X[:, 0], offsets=[0, 4]), errors.LoDError, "end at 4, but there are 5"),
        (lambda f: f(X[:, 0], offsets=[2, 3]), errors.LoDError, "do not start at 0"),
        (lambda f: f(rnn.PackedSequence(X[:, 0], torch.tensor([2, 3]))), errors.LoDError, "fit"),
    ],
)
def test_a_mistake_gives_one_error_at_the_users_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(lt.LSTM(3, 4))
    assert caught.value.site.filename == __file__
    files = {frame.filename for frame in traceback.extract_tb(caught.tb)}
    assert files == {__file__, torch.nn.modules.module.__file__}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@either
def test_higher_and_forward_derivatives_are_refused(name):
    layer, x = twins(name)[0], randn(5, 2, 3)
    (gradient,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
    with pytest.raises(errors.GradientError, match="no second derivatives") as caught:
        gradient.square().sum().backward()
    assert caught.value.site.filename == __file__
    with torch.autograd.forward_ad.dual_level(), pytest.raises(errors.GradientError):
        layer(torch.autograd.forward_ad.make_dual(x, x))
