import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import errors, nn, ops, optim

SETTINGS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.8, "nesterov": True}),
    (optim.SGD, {"clip_norm": 0.5}),
    (optim.SGD, {"clip_value": 0.7, "clip_norm": 2.0}),
    (optim.Adam, {}),
    (optim.Adam, {"betas": (0.5, 0.8), "epsilon": 0.01, "weight_decay": 0.1}),
    (optim.AdamW, {}),
    (optim.AdamW, {"weight_decay": 0.3, "clip_norm": 0.5}),
]
BATCHES = [[[1, 1, 3], [1]], [[0], []], [[], []], [[4, 3, 4]]]


def reference_step(kind, settings, rate, step, values, gradients, moments):
    limit = settings.get("clip_value", math.inf)
    gradients = [np.clip(g, -limit, limit) for g in gradients]
    norm = math.sqrt(sum((g**2).sum() for g in gradients))
    if norm > settings.get("clip_norm", math.inf):
        gradients = [g * settings["clip_norm"] / norm for g in gradients]
    decay = settings.get("weight_decay", 0.01 if kind is optim.AdamW else 0)
    for p, g, (first, second) in zip(values, gradients, moments, strict=True):
        if kind is optim.AdamW:
            p *= 1 - rate * decay
        else:
            g = g + decay * p
        if kind is optim.SGD:
            momentum = settings.get("momentum", 0)
            first[...] = momentum * first + g
            p -= rate * (g + momentum * first if settings.get("nesterov") else first)
        else:
            beta1, beta2 = settings.get("betas", (0.9, 0.999))
            first[...] = beta1 * first + (1 - beta1) * g
            second[...] = beta2 * second + (1 - beta2) * g**2
            scale = np.sqrt(second / (1 - beta2**step)) + settings.get("epsilon", 1e-8)
            p -= rate * first / (1 - beta1**step) / scale


@pytest.mark.parametrize("sparse", [True, False], ids=["sparse", "dense"])
@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_updates_match_numpy(run, kind, settings, sparse):
    embed, shift = nn.Embedding(6, 2), nn.Parameter([0.5, -1.0])
    optimizer = kind([embed.weight, shift], optim.linear_decay(0.1, 10), **settings)

    @run
    def step(ids):
        loss = ops.square(embed(ids) + shift).sum()
        if sparse:
            optimizer.minimize(loss)
        else:
            optimizer.apply_gradients(optimizer.gradients(loss))

    table, bias = values = [x.numpy().astype("float64") for x in optimizer.parameters]
    moments = [np.zeros((2, *x.shape)) for x in values]
    for done, ids in enumerate(map(lf.tensor, BATCHES)):
        step(ids)
        rows, dense = 2 * (table[ids.numpy()] + bias), np.zeros_like(table)
        np.add.at(dense, ids.numpy(), rows)
        rate = 0.1 - 0.01 * done
        reference_step(kind, settings, rate, done + 1, values, [dense, rows.sum(0)], moments)
        for parameter, value in zip(optimizer.parameters, values, strict=True):
            assert_allclose(parameter.numpy(), value, atol=1e-5)
    assert optimizer.steps == len(BATCHES)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (optim.linear_decay(1.0, 4, 0.2), lambda t: max(0.2, 1 - 0.2 * t)),
        (optim.cosine_decay(1.0, 4, 0.2), lambda t: 0.6 + 0.4 * math.cos(math.pi * min(t, 4) / 4)),
        (optim.exponential_decay(2.0, 2, 0.5), lambda t: 2 * 0.5 ** (t / 2)),
        (optim.exponential_decay(2.0, 2, 0.5, staircase=True), lambda t: 2 * 0.5 ** (t // 2)),
        (optim.inverse_sqrt_decay(2.0, 3), lambda t: 2 * math.sqrt(3 / max(t, 3))),
        (
            optim.piecewise_constant([1, 4], [0.3, 0.2, 0.1]),
            lambda t: [0.3, 0.2, 0.1][(t + 2) // 3],
        ),
        (optim.warmup(0.3, 3), lambda t: 0.1 * min(t + 1, 3)),
        (optim.warmup(optim.linear_decay(1.0, 10), 2), lambda t: min(t + 1, 2) / 2 * (1 - t / 10)),
        (lambda step: 0.1 * 0.9**step, lambda t: 0.1 * 0.9**t),
    ],
)
def test_schedules(run, schedule, reference):
    weight = nn.Parameter(np.zeros(()))
    optimizer = optim.SGD([weight], schedule)
    step = run(lambda: optimizer.minimize(-weight))
    for t in range(7):
        assert optimizer.lr == pytest.approx(reference(t)) == float(schedule(t))
        step()
    assert weight.item() == pytest.approx(sum(map(reference, range(7))))


def test_the_rate_can_change_at_any_time(run):
    weight = nn.Parameter(0.0)
    optimizer = optim.SGD([weight], 1.0)
    step = run(lambda: optimizer.minimize(-weight))
    step()
    optimizer.lr *= 10
    step()
    assert getattr(step, "trace_count", 1) == 1
    for rate in (optim.warmup(100, 1), optim.warmup(1000, 1), lf.tensor(10_000.0)):
        optimizer.lr = rate
        step()
    assert weight.item() == 11111


def test_the_rate_may_be_an_input_of_the_step(run):
    weight = nn.Parameter(0.0)
    optimizer = optim.SGD([weight], 1.0)

    @run
    def step(rate):
        optimizer.lr = rate
        optimizer.minimize(-weight)

    step(lf.tensor(2.0))
    step(lf.tensor(3.0))
    assert (weight.item(), optimizer.lr) == (5, 3)


def test_freezing_and_thawing(run):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = optim.AdamW(model.parameters(), 0.1, clip_norm=1.0)
    step = run(lambda: optimizer.minimize(model([[1.0, 2.0]]).sum()))
    for is_trained in (True, False, True):
        model[0].requires_grad_(is_trained)
        before = [x.tolist() for x in model.parameters()]
        step()
        moved = [x.tolist() != old for x, old in zip(model.parameters(), before, strict=True)]
        assert moved == [is_trained, is_trained, True, True]
    model.requires_grad_(False)
    with pytest.raises(errors.GradientError, match="frozen"):
        step()


def test_a_shared_parameter_gets_one_update_with_the_sum(run):
    embed = nn.Embedding(3, 2)
    table = embed.weight.numpy()
    optimizer = optim.SGD([embed.weight, embed.weight], 1.0)
    run(lambda: optimizer.minimize((embed([1]) @ embed.weight.T).sum()))()
    gradient = np.tile(table[1], (3, 1))
    gradient[1] += table.sum(0)
    assert_allclose(embed.weight.numpy(), table - gradient, atol=1e-6)


def test_accumulated_gradients_equal_one_large_batch(run):
    models = []
    for batches in ([[[1, 2], [], [2, 0, 1]]], [[[1, 2], []], [[2, 0, 1]]]):
        lf.seed(0)
        model = nn.Sequential(nn.Embedding(3, 2), nn.GRU(2, 2), ops.sum)
        model[1].layers[0][0].state_bias.requires_grad = False
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        gradients = run(lambda ids, m=model, o=optimizer: o.gradients(m(ids)))
        parts = [gradients(lf.tensor(ids)) for ids in batches]
        run(optimizer.apply_gradients)([sum(each) for each in zip(*parts, strict=True)])
        models.append(model)
    for first, second in zip(*(model.parameters() for model in models), strict=True):
        assert_allclose(first.numpy(), second.numpy(), atol=1e-6)


def test_two_optimizers_share_a_loss(run):
    a, b = nn.Parameter(2.0), nn.Parameter(3.0)
    optimizers = optim.SGD([a], 1.0), optim.SGD([b], 10.0)

    @run
    def step():
        loss = a * b
        for optimizer, gradients in [(each, each.gradients(loss)) for each in optimizers]:
            optimizer.apply_gradients(gradients)

    step()
    assert (a.item(), b.item()) == (-1, -17)


def test_an_optimizer_goes_on_from_anothers_state():
    a, b = nn.Parameter(1.0), nn.Parameter(1.0)
    first, second = optim.Adam([a], 0.25), optim.Adam([b], optim.warmup(0.25, 1))
    first.minimize(a * a)
    b.assign(a)
    second.load_state_dict(first.state_dict())
    first.minimize(a * a)
    second.minimize(b * b)
    assert (b.item(), second.steps) == (a.item(), 2)


def test_a_stale_loss_is_refused():
    weight = nn.Parameter(2.0)
    optimizer, loss = optim.SGD([weight], 0.25), weight * weight
    optimizer.minimize(loss)
    with pytest.raises(errors.GradientError, match="has changed"):
        optimizer.minimize(loss)
    assert (weight.item(), optimizer.steps) == (1, 1)


def test_clipping_sums_a_repeated_row_first(run):
    sparse = lf.SparseRows(lf.tensor([2, 0, 2]), lf.tensor([[1.0], [-4.0], [2.0]]), 3)
    gradients = [sparse, None, lf.tensor([12.0])]
    assert run(optim.global_norm)(gradients).item() == 13
    scaled = run(optim.clip_by_global_norm)(gradients, 6.5)
    assert (scaled[0].to_dense().tolist(), scaled[1]) == ([[-2], [0], [1.5]], None)
    assert run(optim.clip_by_global_norm)(gradients, 20)[2].tolist() == [12]
    bounded = run(optim.clip_by_value)(gradients, 2.5)
    assert_array_equal(bounded[0].to_dense().numpy(), [[-2.5], [0], [2.5]])


def test_the_norm_of_half_precision_does_not_overflow():
    assert optim.global_norm([lf.tensor([300, 400], "float16")]).item() == 500


def test_a_sparse_id_out_of_range_changes_nothing(run):
    first, table = nn.Parameter([1.0]), nn.Parameter([[1.0], [2.0]])
    optimizer = optim.SGD([first, table], 1.0)
    gradients = [lf.tensor([1.0]), lf.SparseRows(lf.tensor([2]), lf.tensor([[1.0]]), 2)]
    with pytest.raises(errors.IndexRangeError, match="id 2"):
        run(optimizer.apply_gradients)(gradients)
    assert (first.item(), optimizer.steps) == (1, 0)


@pytest.mark.parametrize("way", ["minimize", "gradients", "accumulated", "cond", "frozen"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"weight_decay": 0.1}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1})],
)
def test_heads_that_take_turns_move_as_in_pytorch(run, way, name, options):
    torch = pytest.importorskip("torch")
    ours = [nn.Parameter([1.0, -2.0]) for _ in range(3)]
    theirs = [torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(3)]
    optimizer = getattr(lf.optim, name)(ours, 0.1, **options)
    reference = getattr(torch.optim, name)(theirs, 0.1, **options)

    def loss(parameters, head):
        return ((parameters[0] * parameters[head]) ** 2).sum()

    @run
    def step(head):
        if way == "cond":
            optimizer.minimize(ops.cond(head == 1, lambda: loss(ours, 1), lambda: loss(ours, 2)))
        elif way == "frozen":
            optimizer.minimize(loss(ours, head) + 0 * loss(ours, 3 - head))
        elif way == "minimize":
            optimizer.minimize(loss(ours, head))
        else:
            parts = [optimizer.gradients(loss(ours, head)) for _ in range(2)]
            means = [sum(each) / 2 for each in zip(*parts, strict=True)]
            return parts[0] if way == "gradients" else lf.optim.clip_by_global_norm(means, 1e9)

    for head in (1, 1, 1, 2, 1, 2, 2):
        for at in (1, 2):
            ours[at].requires_grad = way != "frozen" or at == head
        if gradients := step(lf.tensor(head) if way == "cond" else head):
            run(optimizer.apply_gradients)(gradients)
        reference.zero_grad(), loss(theirs, head).backward(), reference.step()
        np.testing.assert_allclose(np.array(ours), [x.tolist() for x in theirs], 1e-4, 1e-6)
    resumed = getattr(lf.optim, name)(copies := copy.deepcopy(ours), 0.1, **options)
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.minimize(loss(ours, 2)), resumed.minimize(loss(copies, 2))
    np.testing.assert_array_equal(np.array(ours), np.array(copies))


@pytest.mark.parametrize("kind", [lf.optim.Adam, lf.optim.SGD])
def test_a_float16_weight_follows_updates_that_are_too_small_for_it(run, kind):
    narrow, wide = nn.Parameter([1.0, 1.0], "float16"), nn.Parameter([1.0, 1.0])
    for p in (narrow, wide):
        optimizer = kind([p], 1e-4)
        step = run(lambda p=p, optimizer=optimizer: optimizer.minimize(p.sum()))
        for at in range(60):
            if at == 10:
                p.assign([2.0, p.numpy()[1]])
            step()
    np.testing.assert_allclose(narrow.numpy(), wide.numpy(), atol=6e-4)
