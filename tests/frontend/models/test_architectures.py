"""Each architecture against what transformers gave on tiny random weights."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lodflow as lf
from lodflow import errors, models, ops
from lodflow.models.architectures import ARCHITECTURES
from lodflow.models.architectures.positions import distance_buckets

NAMES = sorted(x.parent.name for x in Path(__file__).parents[2].glob("fixtures/models/*/rec*"))


def inputs_of(model, cases):
    model.tokenizer.max_length = 64  # the embedder's settings have a shorter one
    items = [x["text"] if isinstance(x["text"], str) else tuple(x["text"]) for x in cases]
    ids, types = model.tokenizer(items)
    assert ids.tolist() == [case["ids"] for case in cases]
    if "decoder_ids" in cases[0]:
        return (ids,), {"decoder_ids": lf.tensor([case["decoder_ids"] for case in cases])}
    return (ids, types), {}


def check_outputs(output, cases):
    found = output.to_arrays() if output.lod else output.numpy()
    for own, case in zip(found, cases, strict=True):
        np.testing.assert_allclose(own[..., :5].ravel(), case["output"], rtol=1e-3, atol=3e-5)


def test_every_architecture_has_a_checkpoint(tiny):
    assert {models.load(tiny(name)).config["model_type"] for name in NAMES} == set(ARCHITECTURES)


@pytest.mark.filterwarnings("ignore:.* cut to")
@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "numpy") for name in NAMES]
    + [pytest.param(name, "jax", marks=pytest.mark.full) for name in NAMES],
)
def test_outputs_and_gradients_are_those_of_transformers(name, backend, tiny, recorded, tmp_path):
    if backend == "jax":
        pytest.importorskip("jax")
    model, cases = models.load(tiny(name)), recorded(name)["forward"]

    def run(arguments, options):
        output = model(*arguments, **options)
        return output, lf.grad(ops.sin(output).sum(), model.parameters())

    with lf.use_backend(backend):
        output, gradients = (lf.compile(run) if backend == "jax" else run)(*inputs_of(model, cases))
        check_outputs(output, cases)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.assign(np.asarray(gradient))
    model.save(tmp_path)  # which gives the gradients the checkpoint's names and layouts
    found = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    wanted = safetensors.numpy.load_file(tiny(name) / "gradients.safetensors")
    assert all(not found[key].any() for key in found.keys() - wanted.keys())
    for key, gradient in wanted.items():
        # PyTorch trains no row of the padding id, which only a text that spells it out uses.
        own, theirs = (
            x[2:] if "embed" in key and x.ndim > 1 else x for x in (found[key], gradient)
        )
        scale = float(np.abs(gradient).max())
        np.testing.assert_allclose(own, theirs, rtol=2e-3, atol=1e-3 * scale + 2e-5, err_msg=key)


@pytest.mark.filterwarnings("ignore:.* cut to")
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_has_the_weights_that_transformers_wrote(name, tiny, recorded, tmp_path):
    model = models.load(tiny(name))
    model.save(tmp_path)
    saved, original = safetensors.numpy.load_file(tmp_path / "model.safetensors"), {}
    for path in tiny(name).glob("model*.safetensors"):
        original |= safetensors.numpy.load_file(path)
    assert saved.keys() == original.keys()
    assert all(np.array_equal(saved[key], original[key].astype("float32")) for key in saved)
    again, cases = models.load(tmp_path), recorded(name)["forward"]
    assert again.config["architectures"] == model.config["architectures"]
    arguments, options = inputs_of(again, cases)
    check_outputs(again(*arguments, **options), cases)


def test_a_model_is_copied_pickled_and_saved_as_a_program(tiny, tmp_path):
    model, ids = models.load(tiny("mpnet-classify")), lf.tensor([[0, 7, 9, 2], [0, 2]])
    lf.io.save_program(tmp_path / "program", model, ids)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in (*copies, lf.io.load_program(tmp_path / "program")):
        np.testing.assert_allclose(other(ids).numpy(), model(ids).numpy(), atol=1e-5)


def test_training_mode_has_dropout(tiny):
    model, ids = models.load(tiny("bert-tag")), lf.tensor([[2, 7, 9, 3]])
    assert not np.allclose(model.train()(ids).numpy(), model.eval()(ids).numpy())


def test_buckets_change_exactly_at_the_powers_of_two():
    later = distance_buckets(32, 128, is_causal=False)[128:]
    assert later[[0, 7, 8, 15, 16, 31, 32, 63, 64, 128]].tolist() == [
        *(0, 23, 24, 25, 26, 27, 28, 29, 30, 31)
    ]


@pytest.mark.parametrize(
    ("name", "call", "error", "words"),
    [
        ("bert-tag", lambda m: m([[5] * 65]), errors.LoDError, "65 tokens, but the model takes 64"),
        ("roberta-classify", lambda m: m([[5] * 65]), errors.LoDError, "takes 64"),
        ("bert-tag", lambda m: m(["a text"]), errors.ArgumentTypeError, "tokenizer"),
        ("bert-tag", lambda m: m(np.ones((2, 3), "int64")), errors.LoDError, "LoD"),
        ("bert-tag", lambda m: m([[500]]), errors.IndexRangeError, "id 500"),
        ("t5-generate", lambda m: m([[5]]), errors.ArgumentError, "decoder_ids"),
        ("gpt2-generate", lambda m: m([[5]], decoder_ids=[[1]]), errors.ArgumentError, "T5"),
    ],
)
def test_wrong_inputs_are_refused(name, call, error, words, tiny):
    with pytest.raises(error, match=words):
        call(models.load(tiny(name)))


@pytest.mark.parametrize("name", ["bert-embed", "llama-generate", "gpt2-generate"])
def test_int8_keeps_the_states_with_narrow_weights(tiny, name):
    wide, narrow = (models.load(tiny(name), "encode", precision=x) for x in ("float32", "int8"))
    ids = lf.tensor([[5, 9, 11, 6], [7]])
    expected, found = wide(ids).numpy(), narrow(ids).numpy()
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    assert any(x.dtype == np.uint8 for x in narrow.state_dict().values())
