import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import lodflow as lf
from lodflow import distributed, errors, nn, ops, optim
from lodflow._tensor_files import CHECKPOINT
from lodflow.io import load_checkpoint, save_checkpoint
from lodflow_core.primitives import random_state

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def small(outputs=1):
    model = nn.Linear(2, outputs)
    return model, optim.Adam(model.parameters(), 0.5)


def state(model, *optimizers):
    owners = [owner.named_variables().values() for owner in (model, *optimizers)]
    return [x.numpy().tobytes() for owner in [*owners, [random_state.STATE]] for x in owner]


@pytest.mark.parametrize(
    "make_optimizers",
    [
        lambda x: [optim.AdamW(x, optim.warmup(optim.cosine_decay(0.1, 6), 2), clip_norm=1.0)],
        lambda x: [optim.SGD(x[:1], 0.1, momentum=0.9), optim.Adam(x[1:], 0.01)],
    ],
    ids=["one optimizer", "two"],
)
def test_resuming_is_identical_to_an_unbroken_run(run, path, make_optimizers):
    def start(seed):
        lf.seed(seed)
        model = nn.Sequential(nn.Embedding(9, 4), nn.Dropout(0.5), nn.LSTM(4, 3, 2, dropout=0.5))
        optimizers = make_optimizers(model.parameters())

        @run
        def step(ids):
            loss = ops.square(model(ids) - 1).mean()
            for optimizer, gradients in [(each, each.gradients(loss)) for each in optimizers]:
                optimizer.apply_gradients(gradients)

        return model, optimizers, lambda at: step([[at, 1, 2], [], [8] * at])

    model, optimizers, step = start(1)
    for at in range(6):
        if at == 3:
            save_checkpoint(path, model, optimizers, extra={"next": at})
        step(at)
    unbroken = state(model, *optimizers)
    model, optimizers, step = start(2)
    step(0)  # a step that was compiled before loading goes on from what is loaded
    for at in range(load_checkpoint(path, model, optimizers)["next"], 6):
        step(at)
    assert state(model, *optimizers) == unbroken


def test_a_file_of_version_1_opens():
    model, optimizer = small()
    assert load_checkpoint(VERSION_1, model, optimizer) == {"epoch": 3, "name": "façade"}
    assert (model.weight.tolist(), model.bias.tolist()) == ([[0.75], [2.25]], [2.75])
    assert (optimizer.steps, optimizer.lr, random_state.STATE.tolist()) == (1, 0.25, [7, 0])
    assert optimizer.state_dict()["#0/mean"].numpy()[:, 0] == pytest.approx([0.1, -0.2])


def test_the_layout_is_that_of_version_1(path):
    model, optimizer = small()
    save_checkpoint(path, model, optimizer, extra=load_checkpoint(VERSION_1, model, optimizer))
    with safetensors.safe_open(path, "np") as new, safetensors.safe_open(VERSION_1, "np") as old:
        assert (new.keys(), new.metadata()) == (old.keys(), old.metadata())


def test_layers_keep_their_names_in_files():
    assert list(nn.GRU(1, 1).state_dict()) == [
        f"layers.0.0.{name}"
        for name in ("input_weight", "state_weight", "input_bias", "state_bias")
    ]
    parts = [f"attention.{name}" for name in ("query", "key", "value", "output")]
    parts += ["expand", "contract", "attention_norm", "feedforward_norm"]
    names = [f"{part}.{name}" for part in parts for name in ("weight", "bias")]
    assert list(nn.TransformerEncoderLayer(2, 1).state_dict()) == names


def test_a_file_cut_at_any_length_changes_nothing(path):
    whole, (model, optimizer) = VERSION_1.read_bytes(), small()
    before = state(model, optimizer)
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(errors.CheckpointError, match="truncated"):
            load_checkpoint(path, model, optimizer)
    assert state(model, optimizer) == before


def test_a_flipped_bit_in_any_byte_changes_nothing(path):
    whole, (model, optimizer) = VERSION_1.read_bytes(), small()
    before = state(model, optimizer)
    for at, bit in enumerate(np.random.default_rng(0).integers(0, 8, len(whole))):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << int(bit)]) + whole[at + 1 :])
        with pytest.raises(errors.CheckpointError):
            load_checkpoint(path, model, optimizer)
    assert state(model, optimizer) == before


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: small(3), r"'model/weight' is float32\[2, 1\] in .* but float32\[2, 3\] here"),
        (lambda: (nn.Sequential(small()[0]),), r"(?s)lacks 'model/layers.0.weight'.*takes its"),
        (lambda: (m := small()[0], optim.SGD(m.parameters(), 1)), "optimizer/bias/mean"),
    ],
    ids=["shape", "name", "optimizer"],
)
def test_a_file_that_does_not_fit_changes_nothing(make, words):
    owners = make()
    before = state(*owners)
    with pytest.raises(errors.CheckpointError, match=words):
        load_checkpoint(VERSION_1, *owners)
    assert state(*owners) == before


@pytest.mark.parametrize(
    ("about", "words"),
    [({"format": "lodflow.checkpoint", "version": "2"}, "upgrade"), (None, "load_state_dict")],
)
def test_newer_and_foreign_files(path, about, words):
    safetensors.numpy.save_file({"weight": np.ones(1)}, path, about)
    with pytest.raises(errors.CheckpointError, match=words):
        load_checkpoint(path, small()[0])


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (OSError(28, "No space left"), errors.FileAccessError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_a_failed_save_keeps_the_old_file(path, monkeypatch, failure, kind):
    def fail(descriptor):
        raise failure

    save_checkpoint(path, *small())
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(kind):
        save_checkpoint(path, *small())
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_loading_only_the_model():
    model, _ = small()
    before = random_state.STATE.tolist()
    load_checkpoint(VERSION_1, lf.compile(model), restore_random_state=False)
    assert model.bias.tolist() == [2.75] and random_state.STATE.tolist() == before


def test_a_schedule_stays_in_place_of_a_saved_rate():
    model, _ = small()
    optimizer = optim.Adam(model.parameters(), optim.linear_decay(1.0, 4))
    load_checkpoint(VERSION_1, model, optimizer)
    assert optimizer.lr == 0.75


def test_several_models_and_numbers_from_arrays(path):
    saved, loaded = ({"tagger": small()[0], "seen": lf.Variable([n, n] * 2)} for n in (5, 0))
    save_checkpoint(path, saved, extra={"loss": lf.tensor(0.5), "best": [np.float32(2)]})
    assert load_checkpoint(path, loaded) == {"loss": 0.5, "best": [2]}
    assert loaded["seen"].tolist() == [5] * 4
    assert state(loaded["tagger"]) == state(saved["tagger"])


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda p, m, o: save_checkpoint(m, p), errors.ArgumentTypeError, "a module is needed"),
        (lambda p, m, o: save_checkpoint(p, [m, o]), errors.ArgumentTypeError, "only modules"),
        (lambda p, m, o: save_checkpoint(p, m, {"epoch": 1}), errors.ArgumentTypeError, "extra="),
        (lambda p, m, o: save_checkpoint(p, m, extra={"m": m}), errors.ArgumentTypeError, "JSON"),
        (lambda p, m, o: save_checkpoint(p, m, extra=0), errors.ArgumentTypeError, "JSON"),
        (lambda p, m, o: save_checkpoint(p.parent / "no/a", m), errors.MissingFileError, "folder"),
        (lambda p, m, o: lf.compile(lambda: save_checkpoint(p, m))(), errors.TraceError, "between"),
        (lambda p, m, o: load_checkpoint(f"{p}s", m), errors.MissingFileError, "does not exist"),
        (lambda p, m, o: load_checkpoint(p, m, o), errors.CheckpointError, "without an optimizer"),
    ],
)
def test_mistakes(path, mistake, kind, words):
    model, optimizer = small()
    save_checkpoint(path, model)
    old = path.read_bytes()
    with pytest.raises(kind, match=words) as caught:
        mistake(path, model, optimizer)
    assert {str(entry.path) for entry in caught.traceback} == {__file__}
    assert path.read_bytes() == old


@pytest.mark.parametrize("api", [lf.io, distributed], ids=["io", "distributed"])
def test_a_parameter_outside_the_model_is_kept_with_its_optimizer(api, path):
    def build():
        model, scale = nn.Linear(2, 1), nn.Parameter(np.ones(1, "float32"))
        return model, scale, optim.Adam([*model.parameters(), scale], 0.5)

    (model, scale, optimizer), (model2, scale2, optimizer2) = build(), build()
    optimizer.minimize((model([[1.0, 2.0]]) * scale).sum())
    api.save_checkpoint(path, model, optimizer)
    api.load_checkpoint(path, model2, optimizer2)
    assert scale2.item() == scale.item() != 1
    # The first release left such parameters out.
    arrays, text = CHECKPOINT.read(path)
    del arrays["optimizer/#2/parameter"]
    CHECKPOINT.write(path, arrays, text)
    model3, scale3, optimizer3 = build()
    api.load_checkpoint(path, model3, optimizer3)
    assert scale3.item() == 1 and state(model3, optimizer3) == state(model, optimizer)
