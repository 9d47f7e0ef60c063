import copy
import functools
import pickle
import types
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import errors, nn, ops

X = lf.tensor(np.arange(6, dtype="float32").reshape(3, 2), lengths=[2, 0, 1])


class Model(nn.Module):
    scale = 1.0

    def __init__(self):
        self.first = nn.Linear(2, 2)
        self.blocks = [nn.Linear(2, 2)]
        self.heads = {"tags": [nn.Sequential(nn.Linear(2, 2), ops.tanh)]}
        self.extras = []
        self.seen = lf.Variable(0)

    def score(self, x):
        for layer in (self.first, *self.blocks, *self.extras, *self.heads["tags"]):
            x = layer(x)
        return x * self.scale

    def forward(self, x):
        return self.score(x)

    @lf.compile
    def compiled_score(self, x):
        return self.score(x)


def test_the_example_of_the_design_learns(run):
    class Classifier(nn.Module):
        def __init__(self):
            self.embed, self.gru, self.out = nn.Embedding(100, 32), nn.GRU(32, 64), nn.Linear(64, 2)

        def forward(self, words):
            return self.out(ops.sequence_pool(self.gru(self.embed(words)), "max"))

    model = Classifier()
    optimizer = lf.optim.Adam(model.parameters(), lr=1e-3)

    @run
    def step(words, labels):
        loss = ops.cross_entropy(model(words), labels)
        optimizer.minimize(loss)
        return loss

    words = lf.tensor([[4, 8, 15], [], [16, 23]])
    losses = [step(words, [0, 1, 1]).item() for _ in range(20)]
    assert losses[-1] < 0.7 * losses[0]


def test_names_follow_attributes_and_containers():
    model = Model()
    layers = ["first", "blocks.0", "heads.tags.0.layers.0"]
    names = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    assert [name for name, _ in model.named_parameters()] == names
    assert list(model.state_dict()) == [*names, "seen"]
    assert repr(model).startswith("Model(\n  first: Linear(2, 2)\n  blocks.0: Linear(2, 2)\n")


def test_shared_and_circular_members_count_once():
    model = Model()
    model.blocks += [model.first, model.blocks]
    model.parent = model
    assert len(model.parameters()) == 6 and "Model(...)" in repr(model)


def test_no_parameter_is_lost():
    model = nn.Module()
    model.table = {1: nn.Linear(1, 1), "1": nn.Linear(1, 1)}
    model.queue, model.fast = deque([nn.Linear(1, 1)]), lf.compile(nn.Linear(1, 1))
    assert len(model.parameters()) == 8
    assert not model.eval().fast.training and len(model.fast.parameters()) == 2


def test_sequential_is_indexed_like_a_list():
    layers = nn.Sequential(nn.Linear(2, 3), ops.relu, nn.Linear(3, 1))
    assert len(layers) == 3 and layers[1] is ops.relu
    assert_array_equal(layers[2:](layers[:2](X)).numpy(), layers(X).numpy())


def test_the_seed_decides_the_weights():
    weights = []
    for seed in (1, 1, 2):
        lf.seed(seed)
        weights.append(Model().first.weight.tolist())
    assert weights[0] == weights[1] != weights[2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_ties_and_trains_by_itself(clone):
    model = Model().eval()
    model.blocks[0].weight = model.first.weight
    model.first.bias.requires_grad = False
    model.fast = lf.compile(model.first)
    schedule = lf.optim.warmup(lf.optim.cosine_decay(0.1, 9), 2)
    optimizer = lf.optim.Adam(model.parameters(), schedule)
    optimizer.minimize(model.compiled_score(X).sum() + model.fast(X).sum())
    twin, twins_optimizer = clone((model, optimizer))
    assert twin.blocks[0].weight is twin.first.weight
    assert not twin.training and not twin.first.bias.requires_grad
    before = model(X).numpy()
    twins_optimizer.minimize(twin(X).sum())
    assert_array_equal(model(X).numpy(), before)
    assert (twin.compiled_score(X).numpy() != before).any()
    optimizer.minimize(model(X).sum())
    assert_array_equal(model(X).numpy(), twin(X).numpy())


def test_a_state_dict_loads_wholly_or_not_at_all():
    model, other = Model(), Model()
    before, values = model(X).numpy(), other.state_dict()
    for bad in ({"seen": [0]}, {"seen": 0.5}, {"seen": [[0], []]}, {"unknown": 0}):
        with pytest.raises(errors.CheckpointError, match=next(iter(bad))):
            model.load_state_dict(values | bad)
        assert_array_equal(model(X).numpy(), before)
    model.load_state_dict(values)
    assert_array_equal(model(X).numpy(), other(X).numpy())


@pytest.mark.parametrize("method", ["__call__", "score"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "first", nn.Linear(2, 2)),
        lambda model: setattr(model, "scale", 3.0),
        lambda model: setattr(model.first, "bias", None),
        lambda model: setattr(model.first, "weight", nn.Parameter(np.eye(2), "float32")),
        lambda model: model.blocks.__setitem__(0, nn.Linear(2, 2)),
        lambda model: model.blocks.clear(),
        lambda model: model.extras.append(ops.sigmoid),
        lambda model: model.heads["tags"].append(nn.Linear(2, 2)),
        lambda model: model.heads["tags"][0].__setitem__(1, ops.sin),
        lambda model: model.load_state_dict(Model().state_dict()),
    ],
)
def test_compiled_code_follows_a_changed_module(method, change):
    model = Model()
    compiled = lf.compile(lambda x: getattr(model, method)(x))
    before = compiled(X).numpy()
    change(model)
    assert not np.allclose(model(X).numpy(), before)
    assert_allclose(compiled(X).numpy(), model(X).numpy(), atol=1e-6)


def test_what_cannot_change_the_result_is_not_traced_again():
    model = Model()
    model.calls, model.log = 0, []

    @lf.compile
    def score(x):
        model.calls += 1
        model.log.append(x.shape)
        return model(x)

    for epoch in range(3):
        model.epoch, model.scale = epoch, float("2")
        score(X)
    assert score.trace_count == model.calls == 1


def test_each_mode_is_traced_once():
    model = nn.Sequential(nn.Dropout(1.0))
    compiled = lf.compile(model)
    for mode in (True, False, True, False):
        model.train(mode)
        assert compiled(X).sum().item() == (0 if mode else 15)
    assert compiled.trace_count == 2


def test_a_variable_is_state(run):
    model = Model()

    @run
    def count(x):
        model.seen += x.shape[0]

    count(X)
    count(X[:1])
    assert model.state_dict()["seen"].item() == 5


def test_an_error_in_the_users_forward_keeps_its_type():
    class Broken(nn.Module):
        def forward(self, x):
            return len(5)

    with pytest.raises(TypeError, match="has no len") as caught:
        Broken()(X)
    assert type(caught.value) is TypeError and caught.traceback[-1].name == "forward"


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize(
    "enclose",
    [
        lambda inner: lambda x: x + inner(x),
        lambda inner: lambda x, layer=inner: layer(x),
        lambda inner: (lambda helper: lambda x: helper(x))(lambda x: inner(x)),
        lambda inner: (lambda parts: lambda x: sum(part(x) for part in parts))([inner]),
        lambda inner: eval("lambda x: x @ inner.weight + inner.bias", {"inner": inner}),
        lambda inner: functools.partial(lambda layer, x: layer(x), inner),
        lambda inner: inner.forward,
        lambda inner: lf.compile(lambda x: inner(x)),
        lambda inner: functools.wraps(ops.tanh)(lambda x: inner(x)),
        Holder,
    ],
)
def test_a_layer_inside_a_function_is_trained_saved_and_copied(enclose, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(2, 2), enclose(inner := nn.Linear(2, 2))), inner

    (model, inner), (other, _) = build(), build()
    twin, before, weight = copy.deepcopy(model), model(X).numpy(), inner.weight.numpy()
    lf.optim.SGD(model.parameters(), 0.1).minimize(model(X).sum())
    assert (inner.weight.numpy() != weight).all()
    assert_array_equal(twin(X).numpy(), before)
    lf.io.save_checkpoint(tmp_path / "c", model)
    lf.io.load_checkpoint(tmp_path / "c", other)
    assert_array_equal(other(X).numpy(), model(X).numpy())


def test_a_function_brings_only_the_layers_that_it_names():
    model, teacher = Model(), Model()
    model.block = nn.Sequential(lambda x: model.first(x) * model.scale)
    model.on_step = lambda: optimizer.minimize(teacher(X).sum())
    model.trainer = types.SimpleNamespace(student=model, teacher=teacher)
    optimizer = lf.optim.SGD(teacher.parameters(), 0.1)
    assert model.block.parameters() == model.first.parameters()
    assert list(model.state_dict()) == list(teacher.state_dict())


@pytest.mark.parametrize("place", ["namespace", "class"])
def test_a_layer_that_nothing_lists_is_not_left_untrained(run, place):
    class Model(nn.Module):
        shared = nn.Linear(2, 2)

        def __init__(self):
            self.out, self.parts = nn.Linear(2, 1), types.SimpleNamespace(head=nn.Linear(2, 2))

    model = Model()
    stray = model.shared if place == "class" else model.parts.head
    optimizer = lf.optim.SGD(model.parameters(), 0.1)
    step = run(lambda: optimizer.minimize(model.out(stray(X)).sum()))
    with pytest.raises(errors.GradientError, match=r"depends on Model\.(shared|parts\.head)"):
        step()
    stray.parameters()  # as a teacher or a discriminator is, for its own optimizer
    step()
    assert optimizer.steps == 1 and len(model.parameters()) == 2


def test_a_state_dict_keeps_its_values_and_refuses_writes():
    model = Model()
    optimizer = lf.optim.Adam(model.parameters(), 0.1)
    best, moments, before = model.state_dict(), optimizer.state_dict(), model(X).numpy()
    optimizer.minimize(model(X).sum())
    model.load_state_dict(best), optimizer.load_state_dict(moments)
    assert_array_equal(model(X).numpy(), before)
    assert optimizer.steps == 0
    with pytest.raises(errors.ArgumentTypeError, match="named_variables"):
        best["first.bias"] *= 0.5


@pytest.mark.parametrize(
    "layer",
    [
        nn.GRU,
        nn.LSTM,
        lambda *sizes: nn.Sequential(nn.GRU(*sizes), ops.tanh),
        lambda *_: nn.MultiHeadAttention(2, 1),
    ],
)
def test_a_recurrent_layers_outputs_are_not_unpacked_as_a_pair(run, layer):
    outputs = run(layer(2, 3))(X[[0, 2]])
    with pytest.raises(errors.ArgumentTypeError, match="return_state=True"):
        _, _ = outputs
    assert [len(sequence) for sequence in outputs] == [2, 1]
