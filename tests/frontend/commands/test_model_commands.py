import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lodflow as lf
from lodflow import nn
from lodflow.cli import main
from lodflow_fluid import formats

TESTS = Path(__file__).parents[2]
PROGRAM = TESTS / "fixtures" / "program-v1.safetensors"
MODELS, SAVED = (TESTS / "fluid" / "fixtures" / name for name in ("models", "saved"))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([str(each) for each in arguments]) == status
        printed = capsys.readouterr()
        return " ".join((printed.out + printed.err).split())

    return run


def test_inspect_shows_a_saved_program(command):
    shown = command("inspect", PROGRAM, "--graph", "graph.dot")
    for part in (
        "Inputs words int64[?], 1 LoD level limit int64[]",
        "result['doubled'] float32[?, ?, 3]",
        "7 tensors, 223 values, 892 bytes model.embed.weight float32[10, 4]",
        " gru 1 ",
    ):
        assert part in shown
    graph = Path("graph.dot").read_text()
    nodes = {line.split('"')[1]: line.split()[0] for line in graph.splitlines() if "label" in line}
    assert graph.count("subgraph") == 3 and "check_range" not in nodes
    assert f"{nodes['gru']} -> {nodes['linear']};" in graph
    assert "exists already" in command("inspect", PROGRAM, "--graph", "graph.dot", status=1)


def test_inspect_shows_a_fluid_model_with_its_sub_blocks(command):
    shown = command("inspect", MODELS / "attention_beam_search", "--graph", "graph.gv")
    for part in ("Paddle 1.8.5", "init_ids int64[?, 1], 2 LoD levels", "beam_search 1", "927 val"):
        assert part in shown
    assert 'label="beam_search"' in Path("graph.gv").read_text()


def test_names_stay_text(command):
    name = '"]; <b>&amp;\\N\x1b[2J'
    with lf.Program() as program:
        doubled = program.input(name, [None]) * 2
    lf.io.save_program("odd", program, doubled)
    assert "\x1b" not in command("inspect", "odd", "--graph", "odd.dot")
    assert r'label="\"]; <b>&amp;amp;\\N\\x1b[2J\nfloat32[?]"' in Path("odd.dot").read_text()
    if shutil.which("dot"):
        command("inspect", "odd", "--graph", "odd.svg")
        assert "&lt;b&gt;&amp;amp;\\N" in Path("odd.svg").read_text()


@pytest.mark.parametrize(
    "source",
    [MODELS / "text_cnn", MODELS / "ocr_ctc", SAVED / "dygraph.pdparams", SAVED / "separate"],
    ids=lambda path: path.name,
)
def test_convert_keeps_names_types_and_values(command, source):
    command("convert", source, "weights.safetensors")
    found, wanted = safetensors.numpy.load_file("weights.safetensors"), formats.read_weights(source)
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
    assert f"{len(wanted)} tensors" in command("inspect", "weights.safetensors")


def test_what_the_commands_refuse(command):
    shutil.copytree(MODELS / "text_cnn", "model")
    lf.io.save_checkpoint("checkpoint", nn.Linear(2, 3))
    Path("rows.jsonl").write_text('{"a": 1}\n')
    Path("cut.safetensors").write_bytes(PROGRAM.read_bytes()[:-9])
    assert "model/weight float32[2, 3]" in command("inspect", "checkpoint")
    for arguments, words in (
        (("convert", "model", "out.csv"), "only to safetensors"),
        (("convert", "model", "out.safetensors", "--columns", "a"), "--columns does not apply"),
        (("inspect", "model", "--graph", "out.txt"), ".dot"),
        (("inspect", "checkpoint", "--graph", "out.dot"), "no graph"),
        (("inspect", "rows.jsonl", "--graph", "out.dot"), "--graph does not apply"),
        (("inspect", "cut.safetensors"), "truncated"),
    ):
        assert words in command(*arguments, status=1)
    Path("model/fc_0.w_0").unlink()
    assert "fc_0.w_0" in command("convert", "model", "out.safetensors", status=1)
    assert not list(Path().glob("out*"))
    program = Path("model/__model__")
    program.write_bytes(program.read_bytes().replace(b"lookup_table", b"lookup_chair"))
    shown = command("inspect", "model", status=1)
    assert "values, not read" in shown and "1 not provided by lodflow" in shown


def test_load_program_opens_a_fluid_model():
    model = lf.io.load_program(MODELS / "text_cnn")
    assert (model.input_names, len(model.output_names)) == (["words"], 2)
    assert (
        model.weights["fc_0.b_0"].tolist()
        == formats.read_weights(MODELS / "text_cnn")["fc_0.b_0"].tolist()
    )
    both, second = model([[1, 2, 3], [4, 5]])[0], model(words=[[4, 5]])[0]
    np.testing.assert_allclose(both.numpy()[1:], second.numpy(), atol=1e-6)
    with pytest.raises(lf.errors.TraceError, match="call it outside"):
        lf.compile(model)([[1, 2]])
    with pytest.raises(lf.errors.CheckpointError, match="weights only"):
        lf.io.load_program(SAVED / "static.pdparams")


def write_raw(path, dtype, shape, data):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"w": entry}).encode()
    Path(path).write_bytes(len(header).to_bytes(8, "little") + header + data)


def test_bfloat16_weights_keep_their_type(command):
    write_raw("half.safetensors", "BF16", [1, 3], bytes.fromhex("803f 20c0 807f"))
    assert "w bfloat16[1, 3]" in command("inspect", "half.safetensors")
    with pytest.raises(lf.LodflowError, match="import ml_dtypes"):
        lf.io.load_checkpoint("half.safetensors", nn.Linear(1, 1))
    command("convert", "half.safetensors", "copy.safetensors")
    assert safetensors.numpy.load_file("copy.safetensors")["w"].tolist() == [[1, -2.5, np.inf]]


def test_a_type_that_numpy_lacks_is_named_and_not_called_damage(command):
    write_raw("tiny.safetensors", "F8_E4M3", [2], b"\x38\x40")
    shown = command("inspect", "tiny.safetensors", status=1)
    assert "'w' has the type F8_E4M3" in shown and "damaged" not in shown
