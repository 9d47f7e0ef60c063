"""Embedder, Classifier and Tagger."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import lodflow as lf
from lodflow import datasets, errors, models
from lodflow.models import texts, words

pytestmark = pytest.mark.filterwarnings("ignore:.* cut to")

TASKS = [
    (models.Embedder, "bert-embed"),
    (models.Classifier, "bert-classify"),
    (models.Tagger, "bert-tag"),
    (models.Generator, "gpt2-generate"),
]


def texts_of(results):
    return [case["text"] for case in results["forward"]]


def test_an_embedder_follows_its_settings_and_saves_them(tiny, recorded, tmp_path):
    results, embedder = recorded("bert-embed"), models.Embedder(tiny("bert-embed"))
    embedder.save(tmp_path)
    items, vectors = texts_of(results), results["vectors"]
    for each in (embedder, models.Embedder(tmp_path)):
        assert (each.width, each.max_length) == (7, 20)
        np.testing.assert_allclose(each(items), vectors["passage"], atol=2e-5)
        np.testing.assert_allclose(each(items, prompt_name="query"), vectors["query"], atol=2e-5)
    np.testing.assert_allclose(
        embedder(items[0], prompt="where is "), vectors["query"][0], atol=2e-5
    )
    with pytest.raises(errors.LodflowError, match=r"no prompt named 'doc'.*'passage', 'query'"):
        embedder(items, prompt_name="doc")


def test_the_older_settings_files_mean_the_same(changed):
    folder = changed("bert-embed", "sentence_bert_config.json", max_seq_length=6)
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "config_sentence_transformers.json").unlink()
    (folder / "0_Transformer").mkdir()
    for path in [x for x in folder.iterdir() if x.is_file() and x.name != "modules.json"]:
        shutil.move(path, folder / "0_Transformer")
    parts = [("Transformer", "0_Transformer"), ("Pooling", "1_Pooling"), ("Normalize", "2_Gone")]
    listed = [{"type": f"sentence_transformers.models.{x}", "path": y} for x, y in parts]
    (folder / "modules.json").write_text(json.dumps(listed))
    body, text = models.load(folder), "the ferry left the harbour late"
    ids = body.tokenizer([text])[0].tolist()[0]
    first = body([[*ids[:5], ids[-1]]]).numpy()[0]
    np.testing.assert_allclose(
        models.Embedder(folder)(text), first / np.linalg.norm(first), atol=1e-5
    )


@pytest.mark.parametrize(("name", "pick"), [("t5-generate", np.mean), ("llama-generate", None)])
def test_a_model_without_settings_is_pooled_by_its_kind(name, pick, tiny):
    body = models.load(tiny(name), "encode")
    states = body(*body.tokenizer(["the ferry left"])).numpy()
    wanted = states[-1] if pick is None else pick(states, 0)
    np.testing.assert_allclose(models.Embedder(tiny(name))("the ferry left"), wanted, atol=1e-5)


def test_a_result_does_not_depend_on_its_batch_or_on_training_mode(tiny, monkeypatch):
    random, embedder = np.random.default_rng(0), models.Embedder(tiny("mpnet-classify"))
    items = [" ".join(random.choice(["the", "fog", "late"], n)) for n in random.integers(0, 30, 20)]
    alone = [embedder(item) for item in items]
    embedder.model.train()
    monkeypatch.setattr(texts, "BATCH_TOKENS", 100)
    monkeypatch.setattr(texts, "TOKENIZED_AT_ONCE", 7)
    np.testing.assert_allclose(embedder(items), alone, atol=1e-5)
    assert embedder.model.training


def test_changed_weights_are_used(tiny):
    classifier = models.Classifier(tiny("bert-classify"))
    before, last = classifier.logits("the fog"), classifier.model.head[-1]
    last.weight.assign(2 * last.weight.numpy())
    last.bias.assign(2 * last.bias.numpy())
    np.testing.assert_allclose(classifier.logits("the fog"), 2 * before, atol=1e-5)


def test_cut_texts_are_counted_at_the_callers_line(tiny):
    embedder = models.Embedder(tiny("bert-embed"), max_length=8)
    with pytest.warns(datasets.DataWarning, match="2 of 3 texts were cut to 8 tokens") as shown:
        embedder(["the " * 9, "the", "fog " * 30])
    assert (len(shown), shown[0].filename, embedder.cut_count) == (1, __file__, 2)
    with pytest.raises(errors.ArgumentError, match="65, but the model takes 64"):
        embedder.max_length = 65


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(side, changed):
    from tokenizers import Tokenizer

    folder = changed("bert-classify", "tokenizer_config.json", truncation_side=side)
    ours, theirs = (
        models.load(folder).tokenizer,
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    letters = list("abcdefghijklmn")
    pairs = [(" ".join(letters[:a]), " ".join(letters[:b])) for a in range(12) for b in range(12)]
    for limit in (9, 10):
        theirs.enable_truncation(limit, direction=side)
        wanted = [(x.ids, x.type_ids) for x in theirs.encode_batch(pairs)]
        assert [x[:2] for x in ours.encode(pairs, limit)] == wanted


def test_a_classifier_gives_labels_and_probabilities(tiny, recorded):
    cases, classifier = (
        recorded("bert-classify")["forward"],
        models.Classifier(tiny("bert-classify")),
    )
    items, logits = [case["text"] for case in cases], np.array([case["output"] for case in cases])
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(classifier.scores(items), chances, atol=1e-5)
    labels, scores = zip(*classifier(items), strict=True)
    assert list(labels) == [("no", "maybe", "yes")[at] for at in logits.argmax(1)]
    np.testing.assert_allclose(scores, chances.max(1), atol=1e-5)
    with pytest.raises(errors.ArgumentError, match="3 labels"):
        classifier.rank("a", ["b"])


def test_a_cross_encoder_ranks_with_its_own_activation(tiny, changed):
    passages, ranker = ["the fog", "late", "its crew"], models.Classifier(tiny("roberta-classify"))
    logits = ranker.logits([("where", passage) for passage in passages])[:, 0]
    order, scores = zip(*ranker.rank("where", passages), strict=True)
    assert list(order) == np.argsort(-logits).tolist()
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[list(order)])), atol=1e-6)
    identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
    raw = models.Classifier(changed("roberta-classify", sentence_transformers=identity))
    assert raw.rank("where", passages)[0][1] == pytest.approx(logits.max(), abs=1e-6)


def test_a_cross_encoders_own_file_counts_and_is_not_lost(changed, tmp_path):
    path = changed("roberta-classify") / "config_sentence_transformers.json"
    path.write_text(json.dumps({"activation_fn": "torch.nn.modules.linear.Identity"}))
    models.Classifier(path.parent).save(tmp_path / "saved")
    again = models.Classifier(tmp_path / "saved")
    assert again.scores("fog") == again.logits("fog")
    path.write_text(json.dumps({"default_prompt_name": "query"}))
    with pytest.raises(errors.UnsupportedError, match="default_prompt_name"):
        models.Classifier(path.parent)


def test_entities_are_those_of_transformers(tiny, recorded):
    results = recorded("bert-tag")
    found = models.Tagger(tiny("bert-tag"))(texts_of(results))
    assert sum(map(len, found)) > 3
    for text, own, wanted in zip(texts_of(results), found, results["entities"], strict=True):
        assert [[x.start, x.end, x.label] for x in own] == [x[:3] for x in wanted]
        assert [x.score for x in own] == pytest.approx([x[3] for x in wanted], abs=1e-4)
        assert all(x.text == text[x.start : x.end] for x in own)


@pytest.mark.parametrize("name", ["bert-tag", "xlm-roberta-tag", "roberta-classify"])
def test_words_are_whole_with_every_kind_of_tokenizer(name, tiny):
    tokenizer, text = models.load(tiny(name)).tokenizer, "  the harbours,  (B2b) crew. "
    (found,) = words.found_in(tokenizer, [text])
    wanted = ["the", "harbours", ",", "(", "B2b", ")", "crew", "."]
    assert [text[start:end] for start, end in found.spans] == wanted
    (given,) = words.given_as(tokenizer, [["the", "harbours", "it's", "crew"]])
    pieces = np.split(given.encoding.ids[:-1], given.firsts)[1:]
    assert [tokenizer.decode(x).replace(" ", "") for x in pieces] == [
        "the",
        "harbours",
        "it's",
        "crew",
    ]


@pytest.mark.parametrize("length", [3, 10, 23, 64])
def test_windows_decide_each_word_once_and_away_from_their_edges(length, tiny):
    tokenizer = models.load(tiny("bert-tag")).tokenizer
    (text,) = words.found_in(tokenizer, ["the harbours left its jazz crew " * 12])
    windows, ids = list(text.windows(length)), np.array(text.encoding.ids)
    assert np.concatenate([x.words for x in windows]).tolist() == list(range(72))
    for at, window in enumerate(windows):
        assert len(window.ids) == length and (window.ids[0], window.ids[-1]) == (ids[0], ids[-1])
        assert np.array(window.ids)[window.rows].tolist() == ids[text.firsts[window.words]].tolist()
        margin = (length - 2) // 8
        assert at == 0 or window.rows.min() > margin - 1
        assert at == len(windows) - 1 or window.rows.max() < length - margin


def test_a_long_text_is_tagged_to_its_end(tiny):
    tagger, sentence = models.Tagger(tiny("bert-tag"), max_length=16), ["the", "", "fog"] * 40
    (tags,) = tagger.tag_words([sentence])
    assert len(tags) == 120 and set(tags[1::3]) == {"O"} and tagger.cut_count == 0
    text = "the ferry left its crew " * 40
    assert tagger(text)[-1].end > len(text) - 30


@pytest.mark.parametrize(("kind", "name"), TASKS)
def test_nothing_empty_texts_and_any_iterable_work(kind, name, tiny):
    task = kind(tiny(name))
    assert len(task([])) == 0 and len(task(["", " ", "the"])) == 3
    wanted = repr(task(["the", "fog"]))
    assert repr(task(np.array(["the", "fog"]))) == repr(task(iter(["the", "fog"]))) == wanted


@pytest.mark.parametrize(("kind", "name"), TASKS)
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a", None], "item 1 is None, not text"),
        (["a", float("nan")], "drop the rows without text"),
        ([b"a"], "decode it first"),
        (["\ud800"], "not valid Unicode"),
        ({"text": ["a"]}, "pass the column"),
        (5, "not a list of texts"),
    ],
)
def test_what_is_not_text_is_refused(kind, name, given, message, tiny):
    with pytest.raises(errors.LodflowError, match=message) as raised:
        kind(tiny(name))(given)
    assert raised.value.site.filename == __file__


def test_a_new_head_is_trained_in_a_loop_of_ones_own(tiny, tmp_path):
    model = models.load(tiny("bert-embed"), "classify", labels=["boat", "weather"]).train()
    optimizer, items = lf.optim.Adam(model.parameters(), 0.02), ["the ferry", "the fog"]
    for _ in range(25):
        optimizer.minimize(lf.ops.cross_entropy(model(*model.tokenizer(items)), [0, 1]))
    model.save(tmp_path)
    assert [x.label for x in models.Classifier(tmp_path)(items)] == ["boat", "weather"]


def test_neither_transformers_nor_pytorch_is_imported(tiny):
    code = (
        "import sys, lodflow; assert 'tokenizers' not in sys.modules; "
        f"lodflow.models.load({str(tiny('bert-tag'))!r}); "
        "assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
