"""Checkpoints as they are really found, and what is wrong with them."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from lodflow import errors, models, nn

TEXTS = ["The ferry left, é [MASK] <mask>", ""]


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)
    return folder


def test_old_weight_names_load(tiny, changed):
    def older(weights):
        renamed = {key.replace("Norm.weight", "Norm.gamma"): x for key, x in weights.items()}
        renamed = {"bert." + key.replace("Norm.bias", "Norm.beta"): x for key, x in renamed.items()}
        return {**renamed, "bert.embeddings.position_ids": np.arange(64), "cls.bias": np.ones(3)}

    found = models.Embedder(rewrite_weights(changed("bert-embed"), older))(TEXTS)
    assert np.array_equal(found, models.Embedder(tiny("bert-embed"))(TEXTS))


def test_a_tied_table_is_found_under_either_name(tiny, changed):
    def only_the_head(weights):
        return {"lm_head.weight": weights.pop("transformer.wte.weight"), **weights}

    folder = rewrite_weights(changed("gpt2-generate"), only_the_head)
    assert models.Generator(folder)("fog") == models.Generator(tiny("gpt2-generate"))("fog")


@pytest.mark.parametrize(
    ("name", "older"),
    [
        (
            "llama-generate",
            lambda rope: {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope},
        ),
        ("modernbert-classify", lambda rope: {"layer_types": None}),
    ],
)
def test_older_spellings_of_settings_mean_the_same(name, older, tiny, changed):
    model = models.load(tiny(name))
    folder = changed(name, rope_parameters=None, **older(dict(model.config["rope_parameters"])))
    ids = [list(range(5, 40))]
    assert np.array_equal(models.load(folder)(ids).numpy(), model(ids).numpy())


@pytest.mark.parametrize("name", ["bert-classify", "roberta-classify", "gpt2-generate"])
def test_a_tokenizer_is_made_from_the_older_files(name, tiny, changed, tmp_path):
    from tokenizers import Tokenizer

    folder, mask = changed(name), "[MASK]" if name == "bert-classify" else "<mask>"
    items = [f"The ferry left {mask}", "", *[("the fog", "late")] * ("classify" in name)]
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    wanted = [x.tolist() for x in models.load(tiny(name)).tokenizer(items)]
    models.load(folder).save(tmp_path / "saved")
    for each in (folder, tmp_path / "saved"):
        assert [x.tolist() for x in models.load(each).tokenizer(items)] == wanted


def test_padding_and_cuts_in_the_tokenizers_file_do_not_count(tiny, changed):
    from tokenizers import Tokenizer

    path = str(changed("bert-tag") / "tokenizer.json")
    inner = Tokenizer.from_file(path)
    inner.enable_padding(length=40)
    inner.enable_truncation(4)
    inner.save(path)
    found, wanted = (
        models.load(x).tokenizer(TEXTS)[0] for x in (changed("bert-tag"), tiny("bert-tag"))
    )
    assert found.tolist() == wanted.tolist()


def test_only_berts_tokenizers_tell_the_parts_of_a_pair(changed):
    folder = changed("bert-classify", "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    assert not models.load(folder).tokenizer([("a", "b")])[1].numpy().any()


def test_an_older_llama_tokenizer_adds_no_space_after_a_special_token(changed):
    from tokenizers import Tokenizer, normalizers
    from tokenizers.models import BPE

    folder = changed("llama-generate", "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    inner = Tokenizer(BPE({"▁": 0, "a": 1, "</s>": 2}, []))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.save(str(folder / "tokenizer.json"))
    assert models.load(folder).tokenizer(["a</s>a a"])[0].tolist() == [[0, 1, 2, 1, 0, 1]]


def test_a_decoder_with_a_new_head_is_saved_ready_for_padded_batches(changed, tmp_path):
    changed("gpt2-generate", "tokenizer_config.json", pad_token=None)
    folder, saved = changed("gpt2-generate", pad_token_id=None), tmp_path / "saved"
    models.load(folder, "classify", labels=["a", "b"]).save(saved)
    assert json.loads((saved / "config.json").read_text())["pad_token_id"] == 2
    assert json.loads((saved / "tokenizer_config.json").read_text())["pad_token"] == "</s>"
    assert not (saved / "chat_template.jinja").exists()


def test_a_folder_without_a_tokenizer_runs_on_ids(changed):
    folder = changed("bert-tag")
    (folder / "tokenizer.json").unlink()
    assert models.load(folder)([[2, 7, 3]]).shape == (3, 5)
    with pytest.raises(errors.MissingFileError, match=r"tokenizer\.json does not exist"):
        models.Tagger(folder)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("bert-tag", {"model_type": "bart"}, "architecture 'bart'.*\n.*'modernbert'"),
        ("bert-tag", {"model_type": ["bert"]}, "architecture"),
        ("bert-tag", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert-tag", {"is_decoder": True}, "is_decoder"),
        ("gpt2-generate", {"is_causal": False}, "is_causal"),
        ("bert-tag", {"hidden_act": "mish"}, "hidden_act to 'mish'"),
        ("bert-tag", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert-tag", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("bert-tag", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("bert-tag", {"hidden_size": "16"}, "hidden_size is '16'"),
        ("bert-tag", {"num_attention_heads": 3}, "16 cannot be cut into 3 heads"),
        ("bert-tag", {"num_hidden_layers": 10**6}, r"lack 'encoder\.layer\.2\."),
        ("bert-tag", {"intermediate_size": 13}, r"shape \[12, 16\], but .* \[13, 16\]"),
        ("bert-tag", {"id2label": {"1": "O"}}, "id2label"),
        ("llama-generate", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type to 'yarn'"),
        (
            "llama-generate",
            {"rope_scaling": {"type": "longrope"}, "rope_parameters": None},
            "longr",
        ),
        ("llama-generate", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("modernbert-classify", {"layer_types": ["full_attention"]}, "layer_types"),
        ("t5-generate", {"relative_attention_max_distance": 2}, "buckets"),
    ],
)
def test_a_setting_is_honoured_or_refused(name, values, message, changed):
    with pytest.raises(errors.LodflowError, match=message) as raised:
        models.load(changed(name, **values))
    assert raised.value.fix and raised.value.site.filename == __file__


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, r"config\.json does not exist"),
        ("config.json", "[" * 100_000, r"config\.json is damaged"),
        ("tokenizer.json", "{}", r"tokenizer\.json is damaged"),
        ("model.safetensors", None, r"model\.safetensors does not exist"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("2_Dense/model.safetensors", None, r"2_Dense/model\.safetensors does not exist"),
        ("1_Pooling/config.json", None, r"1_Pooling/config\.json does not exist"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "pooling_mode to 'median'"),
        (
            "2_Dense/config.json",
            '{"out_features": 7, "activation_function": "os.abort"}',
            "os.abort",
        ),
        ("modules.json", '[{"type": "own.Module", "path": ""}]', "own.Module"),
        ("modules.json", '[{"type": "sentence_transformers.Transformer", "path": ".."}]', "inside"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, content, message, changed):
    path = changed("bert-embed") / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(errors.LodflowError, match=message):
        models.Embedder(changed("bert-embed"))


def test_shards_must_all_be_in_the_folder(changed):
    folder = changed("llama-generate")
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(errors.MissingFileError, match=shard.name):
        models.load(folder)
    changed("llama-generate", "model.safetensors.index.json", weight_map={"a": "../b"})
    with pytest.raises(errors.CheckpointError, match="not a file inside its folder"):
        models.load(folder)


def test_pickled_weights_are_never_opened(changed):
    folder = changed("bert-tag")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(errors.UnsupportedError, match=r"pytorch_model\.bin(.|\n)*save_pretrained"):
        models.Tagger(folder)


@pytest.mark.parametrize(
    ("kind", "name", "fix"),
    [
        (models.Classifier, "bert-embed", "Embedder for it, or train a head"),
        (models.Classifier, "bert-tag", "Tagger for it"),
        (models.Tagger, "bert-classify", "Classifier for it"),
        (models.Generator, "bert-embed", "GPT-2"),
        (models.Generator, "gpt2-classify", "Classifier for it"),
    ],
)
def test_a_missing_head_is_an_error(kind, name, fix, tiny):
    with pytest.raises(errors.CheckpointError, match=f"without the head(.|\n)*{fix}"):
        kind(tiny(name))


def test_a_save_leaves_nothing_of_an_earlier_model(tiny, changed):
    folder = changed("bert-embed")
    (folder / "notes.txt").write_text("mine")
    model = models.load(tiny("gpt2-classify"))
    with pytest.raises(errors.ExistingFileError):
        model.save(folder, overwrite=False)
    model.save(folder)
    assert not (folder / "modules.json").exists() and (folder / "notes.txt").exists()
    assert json.loads((folder / "config.json").read_text())["label2id"]["yes"] == 2


def test_a_layer_that_transformers_has_no_place_for_is_not_dropped(tiny, tmp_path):
    model = models.load(tiny("bert-tag"))
    model.head[-1] = nn.Linear(16, 9)
    with pytest.raises(
        errors.ArgumentError, match=r"head\.layers\.1\.weight(.|\n)*save_checkpoint"
    ):
        model.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_names_that_are_no_models(tiny, tmp_path):
    with pytest.raises(errors.MissingFileError, match="does not exist"):
        models.load(tmp_path / "nothing")
    with pytest.raises(errors.FileAccessError, match="is a file"):
        models.load(tiny("bert-tag") / "config.json")


def test_no_network_is_one_error(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound and not listening, so connections are refused
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        own = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
        done = subprocess.run(
            [sys.executable, "-c", "import lodflow; lodflow.models.Embedder('some/model')"],
            env={**own, **hub},
            capture_output=True,
            text=True,
        )
    assert done.stderr.count("Traceback") == 1 and len(done.stderr.splitlines()) < 10
    assert "cannot be downloaded" in done.stderr and "Fix: connect" in done.stderr
