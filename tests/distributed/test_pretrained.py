"""The commands for pretrained models, under mpiexec."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from lodflow import cli

MODEL = Path(__file__).parents[1] / "fixtures" / "models" / "bert-embed"
PLAIN = {"LODFLOW_DISABLE_KERNELS": "numba"}
ROWS = "text,label\n" + "".join(f"{'the fog ' * (at % 7)},{'ab'[at % 2]}\n" for at in range(33))


def test_two_ranks_train_as_one_process_does(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(MODEL, tmp_path / "model") / "config.json"
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config.write_text(json.dumps(json.loads(config.read_text()) | no_dropout))
    Path("in.csv").write_text(ROWS)
    command = ["finetune", "model", "in.csv", "--test", "in.csv", "--epochs", "2", "--out"]
    shown = launch(2, tmp_path, "command.py", *command, "two", **PLAIN).stdout
    assert shown.count("Accuracy") == 1 and shown.splitlines()[-1].startswith("Accuracy")
    assert cli.main([*command, "one"]) == 0
    one, two = (safetensors.numpy.load_file(f"{x}/model.safetensors") for x in ("one", "two"))
    for name in (x for x in one if "key.bias" not in x):  # its gradient is rounding noise
        np.testing.assert_allclose(one[name], two[name], atol=2e-5, err_msg=name)


def test_two_ranks_predict_in_order_and_fail_once(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(ROWS)
    command = ["predict", str(MODEL), "in.csv", "--out"]
    launch(2, tmp_path, "command.py", *command, "two.jsonl", **PLAIN)
    assert cli.main([*command, "one.jsonl"]) == 0
    one, two = (Path(f"{x}.jsonl").read_text().splitlines() for x in ("one", "two"))
    for first, second in zip(map(json.loads, one), map(json.loads, two), strict=True):
        np.testing.assert_allclose(first.pop("embedding"), second.pop("embedding"), atol=1e-5)
        assert first == second
    errors = launch(2, tmp_path, "command.py", *command, "two.jsonl", fails=True, **PLAIN).stderr
    assert errors.count("Error") == errors.count("exists already") == 1
