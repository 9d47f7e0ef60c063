"""`lodflow.torch.wrap`."""

import copy
import dataclasses
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import lodflow as lf
import lodflow.torch as lt
from lodflow import errors, nn, ops

BACKENDS = ["numpy", pytest.param("jax", marks=pytest.mark.full)]


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        self.layers = [nn.Linear(16, 32), nn.Linear(32, 2)]
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return self.layers[1](self.drop(ops.tanh(self.layers[0](x))))


def by_hand(module, x):
    first, second = module.layers
    return torch.tanh(x @ first.weight + first.bias) @ second.weight + second.bias


@pytest.fixture
def x():
    return torch.randn(40, 16, requires_grad=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_are_shared_and_every_change_is_seen(run, backend, x, assert_same):
    net = Net()
    code, array = run(net), net.layers[0].weight.storage
    module = lt.wrap(code)
    assert list(module.state_dict()) == list(net.state_dict())
    assert np.shares_memory(module.layers[0].weight.detach().numpy(), array)
    other = lt.wrap(Net()).state_dict()

    def step():
        module(x).square().mean().backward()
        torch.optim.Adam(module.parameters(), lr=0.1, foreach=True).step()

    with lf.use_backend(backend):
        for change in (
            step,
            lambda: module.layers[0].weight.data.mul_(0.5),
            lambda: module.load_state_dict(other),
            lambda: net.load_state_dict(Net().state_dict()),
            lambda: lf.optim.SGD(net.parameters(), 0.1).minimize(net(x.detach()).mean()),
            lambda: module.load_state_dict(copy.deepcopy(other), assign=True),
            lambda: setattr(module.layers[0].weight, "data", torch.randn(32, 16).T / 4),
            lambda: module.layers[0].weight.data.mul_(0.5),
            module.share_memory,
            step,
        ):
            with torch.no_grad():
                before = [module(x) for _ in range(3)][-1]  # a kernel packs a weight that it reuses
            change()
            expected = by_hand(module, x)
            assert change == module.share_memory or not torch.equal(expected, before)
            with torch.no_grad():
                state = {name: torch.tensor(y.numpy()) for name, y in net.state_dict().items()}
                torch.testing.assert_close(state, dict(module.state_dict()))
                torch.testing.assert_close(torch.tensor(code(x.detach()).numpy()), expected)
                torch.testing.assert_close(module(x), expected)
            assert_same([module(x).mean(0)], [expected.mean(0)], [x, *module.parameters()])


def test_gradcheck_after_double_and_functional_call_leaves_no_trace(run, gradcheck, x):
    net = Net()
    module = lt.wrap(run(net))
    module(x)
    gradcheck(module.double(), lambda f, x: f(x), x := x.double())
    assert net.layers[0].weight.dtype == np.float64
    scaled = {name: 2 * p for name, p in module.named_parameters()}
    first = torch.func.functional_call(module, scaled, x)
    assert np.array_equal(net.layers[0].weight.numpy(), module.layers[0].weight.detach())
    found = torch.autograd.grad(first.sum() + module(x).sum(), x)
    doubled = copy.deepcopy(module)
    doubled.load_state_dict(scaled)
    expected = torch.autograd.grad(by_hand(doubled, x).sum() + by_hand(module, x).sum(), x)
    torch.testing.assert_close(found, expected)


def test_pruning_and_parametrizations(x, assert_same):
    module = lt.wrap(Net())
    first, second = module.layers
    prune.l1_unstructured(first, "weight", 0.5)
    parametrizations.weight_norm(second)
    for _ in range(2):
        for weight in module.parameters():
            weight.data.mul_(0.5)
        y = module(x)
        assert torch.equal(first.weight, first.weight_orig * first.weight_mask)
        assert_same([y], [by_hand(module, x)], list(module.parameters()))


def test_modes_and_seeds(run, x):
    net = Net(dropout=0.5)
    module = lt.wrap(run(net))
    torch.nn.Sequential(module).eval()
    assert not net.drop.training
    state = torch.get_rng_state()
    torch.testing.assert_close(module(x), by_hand(module, x))
    assert torch.equal(state, torch.get_rng_state())
    net.train()
    assert module.training and module.drop.training

    def seeded(call):
        torch.manual_seed(1)
        y = call(x)
        return y, module(x), torch.autograd.grad(y.sum(), x)

    first = seeded(module)
    lf.seed(5)
    torch.testing.assert_close(seeded(module), first)
    torch.testing.assert_close(seeded(lambda x: checkpoint(module, x, use_reentrant=False)), first)
    assert not torch.equal(first[0], first[1])
    own = lf.ops.random_uniform((2,)).tolist()
    lf.seed(5)
    assert lf.ops.random_uniform((2,)).tolist() == own  # lodflow's own numbers are left alone
    module.drop.eval()
    torch.testing.assert_close(module(x), by_hand(module, x))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not module(x).requires_grad


def test_a_tied_weight_gets_the_sum_of_its_gradients(run, x, assert_same):
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    module = lt.wrap(run(nn.Sequential(first, second)))
    weight, *biases = module.parameters()
    assert_same([module(x[:2])], [(x[:2] @ weight + biases[0]) @ weight + biases[1]], [weight])


def test_frozen_and_unused_weights(run, x):
    net = Net()
    net.unused = nn.Linear(2, 2)
    net.layers[0].weight.requires_grad = False
    module = lt.wrap(run(net))
    module.layers[0].bias.requires_grad_(False)
    net.layers[1].bias.requires_grad = False
    for _ in range(2):
        module(x).sum().backward()
    (name,) = (name for name, p in module.named_parameters() if p.grad is not None)
    (once,) = torch.autograd.grad(by_hand(module, x).sum(), module.layers[1].weight)
    torch.testing.assert_close(module.get_parameter(name).grad, 2 * once)
    assert lt.wrap(net.layers[1]).weight is module.layers[1].weight
    assert not module.requires_grad_(False)(x.detach()).requires_grad


@pytest.mark.parametrize("backend", BACKENDS)
def test_running_statistics_are_buffers(run, backend, assert_same):
    module, theirs = lt.wrap(run(nn.BatchNorm(3))), torch.nn.BatchNorm1d(3)
    batches = [torch.randn(6, 3, requires_grad=True) for _ in range(2)]
    with lf.use_backend(backend):
        assert_same(list(map(module, batches)), list(map(theirs, batches)), batches)
        with torch.inference_mode():
            module(batches[0]), theirs(batches[0])
        torch.testing.assert_close(
            list(module.buffers()), [theirs.running_mean, theirs.running_var]
        )
        assert_same([module.eval()(batches[0])], [theirs.eval()(batches[0])], batches[:1])


@pytest.mark.parametrize("kind", ["jagged", "gaps", "packed"])
def test_sequences_and_nests_cross(run, kind, forms, assert_same):
    @dataclasses.dataclass
    class Result:
        pooled: object
        rest: object

    embed = nn.Embedding(7, 3)

    def code(ids, *, given):
        rows = embed(ids) * given["x"] * given["by"]
        return Result(ops.sequence_pool(rows, "sum"), [rows, ops.argmax(rows, 1), None])

    module, form = lt.wrap(run(code)), forms(kind, [2, 1, 3])
    assert list(module.state_dict()) == ["embed.weight"]
    ids, x = torch.randint(7, (6,)), torch.randn(6, 3, requires_grad=True)
    given = form.of(x)
    result, expected = module(form.of(ids), given={"x": given, "by": 2}), module.embed.weight[ids]
    expected = expected * x * 2
    pooled = torch.stack([rows.sum(0) for rows in form.split(expected)])
    found = [result.pooled, form.rows(result.rest[0])]
    assert_same(found, [pooled, expected], [x, module.embed.weight])
    assert torch.equal(form.rows(result.rest[1]), expected.argmax(1))
    assert kind == "packed" or result.rest[0].shape == given.shape


def test_new_sequences_are_jagged():
    x = torch.randn(3, 2, requires_grad=True)
    y = torch.add(*lt.wrap(lambda x: [ops.with_lod(x, lf.LoD([0, 0, 1, 3])) for _ in "ab"])(x))
    assert y.offsets().tolist() == [0, 0, 1, 3] and y.to_padded_tensor(0).shape == (3, 2, 2)
    assert torch.equal(torch.autograd.grad(y.values().sum(), x)[0], torch.full((3, 2), 2.0))


def test_copies_have_weights_of_their_own(run, x):
    net = Net()
    modules = [lt.wrap(run(net)), lt.wrap(net.forward), lt.wrap(lambda x: net(x))]
    torch.save(modules[0], file := io.BytesIO())
    loaded, expected = torch.load(io.BytesIO(file.getvalue()), weights_only=False), modules[0](x)
    for clone in (loaded, *map(copy.deepcopy, modules)):
        torch.testing.assert_close(clone(x), expected)
        clone(x).sum().backward()
        torch.optim.SGD(clone.eval().parameters(), lr=1).step()
        assert not torch.equal(clone(x), expected)
        assert torch.equal(torch.tensor(clone.unwrapped(x.detach()).numpy()), clone(x))
        assert net.training and torch.equal(modules[0](x), expected)


def test_threads_and_autocast():
    module, batches = lt.wrap(Net()), [torch.randn(rows, 16) for rows in range(1, 17)]

    def gradients(run):
        return lambda x: torch.autograd.grad(run(x).sum(), list(module.parameters()))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradients(module), batches))
    torch.testing.assert_close(found, list(map(gradients(lambda x: by_hand(module, x)), batches)))
    with torch.autocast("cpu"):
        y = module(batches[0].bfloat16())
    torch.testing.assert_close(y, by_hand(module, batches[0].bfloat16().float()))


def test_a_gradient_is_never_lost_or_stale(x):
    net, hidden = Net(), {}
    module = lt.wrap(net)
    with pytest.raises(errors.GradientError, match="not an argument"):
        lt.wrap(lambda y: y * x)(x.detach())
    late = lt.wrap(lambda x: hidden["net"](x))
    hidden["net"] = Net()
    with pytest.raises(errors.GradientError, match="nothing would train or save it"):
        late(x)
    (gradient,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    with pytest.raises(errors.GradientError, match="no second derivatives"):
        gradient.sum().backward()
    for change, message in (
        (torch.no_grad(module.layers[1].weight.zero_), "modified by an inplace operation"),
        (lambda: net.layers[1].weight.assign(np.ones((32, 2))), "A parameter has changed"),
    ):
        loss = module(x).sum()
        change()
        with pytest.raises(RuntimeError, match=message):
            loss.backward()


def test_a_buffer_that_the_gradient_needs_may_not_change(run, x):
    scale, calls = lf.Variable([2.0]), lf.Variable(0)
    module = lt.wrap(run(lambda x: (calls.assign(calls + 1), x * scale)[1]))
    loss = module(x).sum()
    module.calls.zero_()
    assert (torch.autograd.grad(loss, x, retain_graph=True)[0] == 2).all()
    module.scale.mul_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_argument_that_the_code_keeps_is_its_own():
    kept, x = [], torch.ones(2)
    module = lt.wrap(lambda x: kept.append(x) or x - kept[0])
    module(x)
    assert module(x.add_(1)).tolist() == [1, 1]


@pytest.mark.parametrize("read", [lambda x: x.weight.detach(), lambda x: x.weight.data])
def test_compiled_code_follows_pytorchs_own_weights(read):
    layer, x = torch.nn.LayerNorm(2), torch.ones(2)
    module = lt.wrap(lf.compile(lambda x: x * read(layer)))
    for change in (
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(2)),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(2))),
    ):
        module(x), module(x), change()
        assert torch.equal(module(x), layer.weight)
    with torch.inference_mode():
        made = torch.full((2,), 3.0)
        assert lt.wrap(lf.compile(lambda x: x * made))(x).tolist() == [3, 3]


def test_a_list_of_layers_with_functions_between():
    net = Net()
    net.layers = [nn.Linear(1, 1), ops.relu, nn.Linear(1, 2), nn.Linear(2, 3)]
    layers = lt.wrap(net).layers
    assert [len(layer.bias) for layer in layers] == [1, 2, 3]
    assert layers[-1] is layers[3] and layers[1:] == [layers[2], layers[3]]
    with pytest.raises(IndexError):
        layers[1]


def replaced(name):
    module = lt.wrap(Net())
    module.get_submodule(name.rpartition(".")[0]).add_module(name.split(".")[-1], torch.nn.ReLU())
    return module


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: replaced("drop")(x), errors.UnsupportedError, "'drop' was replaced"),
        (lambda x: replaced("layers.1")(x), errors.UnsupportedError, "'1' was replaced"),
        (lambda x: setattr(lt.wrap(Net()), "drop", None), errors.UnsupportedError, "Net.drop"),
        (lambda x: setattr(lt.wrap(Net()).drop, "rate", 0), errors.UnsupportedError, "not reach"),
        (lambda x: lt.wrap(Net()).drop(x), errors.UnsupportedError, "only holds weights"),
        (lambda x: lt.wrap(Net), errors.ArgumentTypeError, "a class"),
        (lambda x: lt.wrap(torch.nn.ReLU()), errors.ArgumentTypeError, "PyTorch module"),
        (lambda x: lt.wrap(Net())(x.cfloat()), errors.DTypeError, "complex64"),
        (
            lambda x: lt.wrap(Net()).to(torch.float8_e5m2)(x),
            errors.DTypeError,
            "layers.0.weight is",
        ),
        (lambda x: lt.wrap(Net()).to("meta")(x), errors.BackendError, "device meta"),
        (lambda x: lt.wrap(lambda: lf.tensor([[[1], [2, 3]], []]))(), errors.LoDError, "2 LoD"),
    ],
)
def test_mistakes(call, error, message, x):
    with pytest.raises(error, match=message) as caught:
        call(x)
    assert caught.value.site.filename == __file__


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore:Converting a tensor")
def test_a_torchscript_trace_is_refused(x):
    with pytest.raises(errors.UnsupportedError, match="cannot record"):
        torch.jit.trace(lt.wrap(Net()), x)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_function_transforms_are_refused(transform, x):
    for layer in (lt.wrap(Net()), lt.GRU(16, 1)):
        with pytest.raises(errors.UnsupportedError, match="transforms"):
            transform(layer)(x)


@pytest.mark.full
def test_export_is_refused(x):
    with pytest.raises(errors.UnsupportedError, match="cannot record"):
        torch.export.export(lt.wrap(Net()), (x,))


@pytest.mark.full
def test_pytorch_is_imported_only_on_request():
    code = "from lodflow import *; import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
