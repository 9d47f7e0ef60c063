import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodflow as lf
from lodflow import errors, nn, optim

GROUPS = [
    (optim.SGD, {"momentum": 0.9}, {"momentum": 0, "weight_decay": 0.2}),
    (optim.Adam, {"weight_decay": 0.1}, {"betas": (0.5, 0.7), "epsilon": 0.1}),
    (optim.AdamW, {"weight_decay": 0.3}, {"weight_decay": 0}),
]


def pair():
    return nn.Parameter([1.0, -2.0, 3.0]), nn.Parameter([0.5, 4.0])


def loss_of(a, b):
    return (a * a).sum() * (b * b).sum()


@pytest.mark.parametrize("wrap", [lambda step: step, lf.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("kind", "shared", "own"), GROUPS)
def test_groups_step_as_separate_optimizers_do_after_one_clipping(kind, shared, own, wrap):
    (a, b), (c, d), schedule = pair(), pair(), optim.linear_decay(0.2, 10)
    groups = [{"params": a, "lr": schedule}, {"params": []}, {"params": iter([b]), **own}]
    grouped = kind(groups, 0.05, clip_norm=2.0, **shared)
    first, second = kind([c], schedule, **shared), kind([d], 0.05, **{**shared, **own})
    step = wrap(lambda: grouped.minimize(loss_of(a, b)))
    for at in range(6):
        if at == 2:
            grouped.lr = second.lr = optim.warmup(0.3, 9)
        if at == 4:
            grouped.param_groups[0]["lr"] = first.lr = 0.01
        step()
        gradients = optim.clip_by_global_norm(lf.grad(loss_of(c, d), [c, d]), 2.0)
        first.apply_gradients(gradients[:1])
        second.apply_gradients(gradients[1:])
        assert_allclose([*a.numpy(), *b.numpy()], [*c.numpy(), *d.numpy()], rtol=1e-5)
    assert (grouped.lr, grouped.param_groups[0]["lr"]) == (second.lr, first.lr)


def test_each_group_s_rate_is_saved_unless_it_is_a_schedule(tmp_path):
    def build(lr):
        a, b = pair()
        return [a, b], optim.AdamW([{"params": [a]}, {"params": [b], "lr": lr}], 0.1)

    model, optimizer = build(0.2)
    optimizer.param_groups[1]["lr"] = 0.5
    lf.distributed.DataParallel(model, optimizer).minimize(loss_of(*model), 1)
    assert_allclose(model[1].numpy(), np.array([0.5, 4]) * 0.995 - 0.5, atol=1e-5)
    lf.io.save_checkpoint(tmp_path / "state", model, optimizer)
    for lr, expected in ((0.2, 0.5), (optim.warmup(0.4, 4), 0.2)):
        (other_model, from_file), (_, from_dict) = build(lr), build(lr)
        lf.io.load_checkpoint(tmp_path / "state", other_model, from_file)
        from_dict.load_state_dict(optimizer.state_dict())
        for each in (from_file, from_dict):
            assert [group["lr"] for group in each.param_groups] == [0.1, expected]
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        twin.minimize(loss_of(*twin.parameters))
        assert (twin.steps, optimizer.steps, twin.param_groups[1]["lr"]) == (2, 1, 0.5)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (lambda a, b: [{"params": [a]}, {"params": [a, b]}], "in group 0 and in group 1"),
        (lambda a, b: [{"params": [a], "weight_dekay": 0}], "Did you mean 'weight_decay'"),
        (lambda a, b: [{"params": [a], "clip_norm": 1}], "all groups together"),
        (lambda a, b: [{"params": [a], "lr": -1}], "lr is -1"),
        (lambda a, b: [{"lr": 1}], "one or more parameters"),
        (lambda a, b: [{"params": [a]}, b], "one or more parameters"),
    ],
)
def test_a_bad_group_is_refused(groups, message):
    with pytest.raises(lf.LodflowError, match=message):
        optim.AdamW(groups(*pair()))


def test_a_setting_that_nothing_would_read_is_refused():
    optimizer = optim.Adam([{"params": [x], "lr": 0.1} for x in pair()])
    with pytest.raises(errors.ArgumentError, match="every group has its own lr"):
        optimizer.lr = 0.5
    with pytest.raises(errors.UnknownAttributeError, match="fixed"):
        optimizer.param_groups[0]["weight_decay"] = 0.5


def test_a_saved_rate_reaches_only_a_group_of_the_same_parameters(tmp_path):
    a, b = model = list(pair())
    saved = optim.Adam([{"params": [a], "lr": 0.3}, {"params": [b]}], 0.2)
    lf.io.save_checkpoint(tmp_path / "state", model, saved)
    for groups, expected in (([[b], [a]], [0.2, 0.3]), ([[a, b]], [1]), ([[a, b], []], [1, 1])):
        optimizer = optim.Adam([{"params": each} for each in groups], 1)
        lf.io.load_checkpoint(tmp_path / "state", model, optimizer)
        assert [group["lr"] for group in optimizer.param_groups] == expected


def test_a_group_s_none_is_the_optimizer_s_setting():
    groups = [{"params": pair(), "lr": None, "weight_decay": None}]
    (group,) = optim.AdamW(groups, 0.1, weight_decay=0.5).param_groups
    assert (group["lr"], group["weight_decay"]) == (0.1, 0.5)
