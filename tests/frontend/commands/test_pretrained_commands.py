"""`lodflow predict` and `lodflow finetune`."""

import csv
import datetime
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from lodflow import cli, datasets, models
from lodflow.commands import predict
from lodflow.models import finetuning

MODELS = Path(__file__).parents[2] / "fixtures" / "models"
TEXTS = ["the ferry left", "", "=1+1", "007", "where is the fog?\nlate, and its crew is late too"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lodflow(capsys):
    def run(command, model, *arguments, fails=False):
        assert cli.main([command, str(MODELS / model), *map(str, arguments)]) == fails
        return capsys.readouterr()

    return run


def write_csv(path, header, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read(path):
    rows = datasets.open_dataset(path).create_dict_iterator(output_numpy=True)
    return [{name: value.tolist() for name, value in row.items()} for row in rows]


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture
def table():
    return write_csv(
        "in.csv", ["id", "Text", "label"], [(at, x, "own") for at, x in enumerate(TEXTS)]
    )


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out.csv"])
def test_predict_embeds_and_keeps_the_other_columns(out, table, lodflow, monkeypatch):
    monkeypatch.setattr(predict, "ROWS_AT_ONCE", 2)
    shown = lodflow("predict", "bert-embed", table, "--out", out, "--prompt-name", "query")
    rows, embedder = read(out), models.Embedder(MODELS / "bert-embed")
    assert (column(rows, "id"), column(rows, "Text")) == (list(range(5)), TEXTS)
    with pytest.warns(datasets.DataWarning, match="1 of 5"):
        wanted = embedder(TEXTS, prompt_name="query")
    np.testing.assert_allclose(column(rows, "embedding"), wanted, atol=1e-5)
    assert shown.err.count("Warning") == 1 and "1 of 5 texts had to be cut" in shown.err


def test_predict_classifies_pairs_without_replacing_a_column(table, lodflow):
    lodflow("predict", "bert-classify", table, "--out", "out.jsonl", "--text", "text", "label")
    rows, wanted = (
        read("out.jsonl"),
        models.Classifier(MODELS / "bert-classify")([(x, "own") for x in TEXTS]),
    )
    assert column(rows, "label") == ["own"] * 5
    assert column(rows, "predicted_label") == [x.label for x in wanted]
    assert column(rows, "score") == pytest.approx([x.score for x in wanted], abs=1e-5)


def test_predict_tags_texts_and_words(table, lodflow):
    tagger = models.Tagger(MODELS / "bert-tag")
    lodflow("predict", "bert-tag", table, "--out", "out.jsonl")
    for row, entities in zip(read("out.jsonl"), tagger(TEXTS), strict=True):
        for key in ("start", "end", "label", "text"):
            assert row[f"entities.{key}"] == [getattr(x, key) for x in entities]
    Path("in.conll").write_text("the O\nferry B-X\n\nfog O\n")
    lodflow("predict", "bert-tag", "in.conll", "--out", "words.jsonl")
    wanted = tagger.tag_words([["the", "ferry"], ["fog"]])
    assert column(read("words.jsonl"), "predicted_tags") == wanted


def test_predict_generates(table, lodflow):
    options = "--max-new-tokens", 4, "--num-beams", 2, "--chat"
    lodflow("predict", "gpt2-generate", table, "--out", "out.parquet", *options)
    wanted = models.Generator(MODELS / "gpt2-generate")(
        TEXTS, max_new_tokens=4, num_beams=2, chat=True
    )
    assert column(read("out.parquet"), "generated") == wanted


def test_predict_keeps_cells_as_they_are_spelled(lodflow):
    rows = [["+49", "1.10", "TRUE", "7", "-5", "fog"], ["007", "1e3", "n/a", "", "=A1", "the"]]
    lodflow(
        "predict", "bert-classify", write_csv("in.csv", [*"abcde", "text"], rows), "--out", "o.csv"
    )
    with open("o.csv", encoding="utf-8", newline="") as file:
        found = [row[:6] for row in csv.reader(file)]
    rows[1][4] = "'\u2060=A1"
    assert found[1:] == rows


def test_predict_keeps_nulls_objects_and_rare_keys(lodflow):
    lines = [{"text": "fog", "n": None, "meta": {"x": 1}}, {"text": "the", "n": 2, "label": "own"}]
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for out in ("o.jsonl", "o.parquet", "o.csv"):
        lodflow("predict", "bert-classify", "in.jsonl", "--out", out)
    found = list(map(json.loads, Path("o.jsonl").read_text().splitlines()))
    assert [x | {"predicted_label": 0, "score": 0} for x in lines] == [
        x | {"predicted_label": 0, "score": 0} for x in found
    ]
    table = pyarrow.parquet.read_table("o.parquet").to_pydict()
    assert (table["n"], table["meta"]) == ([None, 2], [{"x": 1}, None])
    assert Path("o.csv").read_text().splitlines()[1].startswith('fog,,"{""x"":1}",,')


def test_parquet_columns_that_no_tensor_holds_are_kept_or_passed_over(lodflow):
    times = [datetime.datetime(2020, 1, 2, 3), None]
    table = pyarrow.table({"body": ["fog", "the"], "at": times, "n": [1, None], "class": [0, 1]})
    pyarrow.parquet.write_table(table, "in.parquet")
    for out in ("o.parquet", "o.jsonl"):
        lodflow("predict", "bert-embed", "in.parquet", "--out", out)
    assert pyarrow.parquet.read_table("o.parquet").drop_columns("embedding") == table
    assert '"at":"2020-01-02T03:00:00"' in Path("o.jsonl").read_text()
    lodflow("finetune", "bert-embed", "in.parquet", "--out", "tuned", "--epochs", 1)
    assert models.Classifier("tuned").labels == ["0", "1"]


def test_predict_reads_plain_lines_and_samples_each_anew(lodflow, monkeypatch):
    monkeypatch.setattr(predict, "ROWS_AT_ONCE", 2)
    Path("in.txt").write_bytes(b"the, fog\r\n\r\n" * 5)
    options = "--temperature", 9, "--seed", 1, "--max-new-tokens", 6
    lodflow("predict", "gpt2-generate", "in.txt", "--out", "o.jsonl", *options)
    assert column(read("o.jsonl"), "text") == ["the, fog"] * 5
    assert len(set(column(read("o.jsonl"), "generated"))) == 5


def test_predict_on_no_rows_writes_no_rows(lodflow):
    lodflow("predict", "bert-embed", write_csv("in.csv", ["text"], []), "--out", "out.parquet")
    assert read("out.parquet") == []


@pytest.mark.full
def test_predict_takes_no_more_memory_for_ten_times_the_rows(lodflow):
    peaks = []
    for count in (10, 10_000, 100_000):
        source = write_csv("in.csv", ["text"], (["the fog"] for _ in range(count)))
        tracemalloc.start()
        lodflow("predict", "bert-embed", source, "--out", "out.jsonl", "--overwrite")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        ([{"text": 5}], [], "row 1, column 'text': 5 is not text"),
        ([{"text": "a"}, {"text": None}], [], "row 2, column 'text': the value is null"),
        ([{"text": "a"}], ["--out", "o.npy"], "does not tell a format"),
        ([{"a": "x", "b": "y"}], [], "not clear which column"),
        ([{"text": "x"}], ["--text", "txet"], "Did you mean 'text'"),
        ([{"a": "x", "b": "y"}], ["--text", "a,b"], "takes single texts"),
        ([{"text": "x"}], ["--top-k", 5], "--top-k has no meaning"),
        ([{"text": "x"}], ["--task", "tag"], "without the head"),
    ],
)
def test_predict_refuses_and_writes_nothing(lines, arguments, message, lodflow):
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    shown = lodflow("predict", "bert-embed", "in.jsonl", "--out", "o.jsonl", *arguments, fails=True)
    assert message in shown.err and "Fix:" in shown.err
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


def labelled_rows(count, seed):
    random = np.random.default_rng(seed)
    for _ in range(count):
        word, others = random.choice(["ferry", "fog"]), random.choice(["the", "left", "is"], 3)
        yield " ".join(random.permutation([word, *others])), {"ferry": "10", "fog": "9"}[word]


@pytest.fixture
def finetune(lodflow):
    write_csv("train.csv", ["text", "label"], labelled_rows(128, 0))
    write_csv("test.csv", ["text", "label"], labelled_rows(40, 1))
    usual = "train.csv", "--test", "test.csv", "--epochs", 12, "--lr", 0.01
    return lambda *more, **options: lodflow("finetune", "bert-embed", *usual, *more, **options)


def test_finetune_learns_and_resumes_to_the_same_weights(finetune, monkeypatch):
    assert finetune("--out", "whole").out.splitlines()[-1] == "Accuracy: 100.00%"
    classifier = models.Classifier("whole")
    assert classifier.labels == ["9", "10"] and classifier("the fog left is").label == "9"
    assert "holds a model already" in finetune("--out", "whole", fails=True).err

    take_step = finetuning.Training.take_step

    def interrupted(self, batch):
        if self.done == 10:
            raise KeyboardInterrupt
        return take_step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(finetuning.Training, "take_step", interrupted)
        patch.setattr(finetuning, "CHECKPOINT_SECONDS", 1e9)
        finetune("--out", "broken", fails=130)
    assert "other settings" in finetune("--out", "broken", "--seed", 1, fails=True).err
    assert "Resuming after step 8" in finetune("--out", "broken").out
    weights = [Path(x, "model.safetensors").read_bytes() for x in ("whole", "broken")]
    assert weights[0] == weights[1] and not Path("broken/checkpoint.safetensors").exists()


def test_finetune_trains_a_tagger_from_conll(lodflow):
    random, tags = np.random.default_rng(0), {"ferry": "B-BOAT", "jazz": "B-ART"}
    for name in ("train", "test"):
        sentences = (random.choice(["ferry", "jazz", "the", "left"], 5) for _ in range(96))
        lines = ("".join(f"{x} {tags.get(x, 'O')}\n" for x in words) for words in sentences)
        Path(f"{name}.txt").write_text("\n".join(lines))
    options = "--test", "test.txt", "--out", "out", "--epochs", 12, "--lr", 0.01
    last = lodflow("finetune", "bert-embed", "train.txt", *options).out.splitlines()[-1]
    assert float(re.fullmatch(r"F1: (.*)%", last)[1]) > 95
    found = models.Tagger("out")("the jazz left the ferry")
    assert [(x.text, x.label) for x in found] == [("jazz", "ART"), ("ferry", "BOAT")]


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("test.csv", [("a", "9"), ("b", "11")], "test.csv, row 2: the label '11' is not in train"),
        ("train.csv", [("a", "9"), ("b", "")], "train.csv, row 2: the label is missing"),
        ("train.csv", [("a", "9"), ("b", "9")], "only the label '9'"),
        ("train.csv", [("a", "0.25"), ("b", "4.5")], "scores cannot be trained on"),
        ("train.csv", [], "has no rows"),
    ],
)
def test_finetune_refuses_bad_labels_before_it_trains(file, rows, message, finetune):
    write_csv(file, ["text", "label"], rows)
    assert message in finetune("--out", "out", fails=True).err
    assert not Path("out").exists()
