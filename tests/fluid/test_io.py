"""Saving and loading through fluid.io: files from Paddle 1.8.5, and what happens to bad ones."""

import os
import pickle
import random
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lodflow import fluid
from lodflow.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    GradientError,
    LodflowError,
    MissingFileError,
)
from lodflow.fluid import layers
from lodflow_fluid import formats, op_table
from lodflow_fluid.formats import programs, schema, signatures

HERE = Path(__file__).parent
SAVED, MODELS = HERE / "fixtures" / "saved", HERE / "fixtures" / "models"
FEED = {"x": np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)}
exchange = SimpleNamespace(**runpy.run_path(str(HERE / "exchange.py")))


def network(width=1):
    """The one in record_files.py, with its startup program run."""
    main, startup, exe = fluid.Program(), fluid.Program(), fluid.Executor(fluid.CPUPlace())
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        out = layers.fc(layers.fc(fluid.data("x", [-1, 3]), 2), width)
        loss = layers.mean(layers.square(out))
        fluid.optimizer.Adam(0.1).minimize(loss)
    exe.run(startup)
    return SimpleNamespace(main=main, exe=exe, out=out, loss=loss)


def snapshot():
    scope = fluid.global_scope()
    return {name: np.array(scope.find_var(name).get_tensor()) for name in scope.local_var_names()}


def edited(name, tmp_path, edit):
    folder = shutil.copytree(MODELS / name, tmp_path / "model")
    record = formats.read_model(folder).program
    edit(record)
    (folder / "__model__").write_bytes(programs.serialize_program(record))
    return folder


@pytest.mark.parametrize("name", sorted(os.listdir(MODELS)))
def test_a_model_from_fluid_gives_its_results_also_when_saved_again(name, tmp_path):
    folder, exe = MODELS / name, fluid.Executor(fluid.CPUPlace())
    exchange.compare(exchange.run_with_executor(fluid, folder), folder)
    program, feeds, targets = fluid.io.load_inference_model(
        folder, exe, params_filename=exchange.params_name(folder)
    )
    fluid.io.save_inference_model(tmp_path, feeds, targets, exe, program)
    shutil.copy(folder / "io.npz", tmp_path)
    exchange.compare(exchange.run_with_predictor(fluid, tmp_path), folder)


@pytest.mark.parametrize(
    "load",
    [
        lambda net: fluid.load(net.main, SAVED / "static"),
        lambda net: fluid.io.load_persistables(net.exe, SAVED, net.main, "combined"),
        lambda net: fluid.set_program_state(net.main, fluid.load_program_state(SAVED / "static")),
    ],
    ids=["load", "load_persistables", "set_program_state"],
)
def test_training_goes_on_from_fluids_checkpoint(load):
    net = network()
    load(net)
    losses = [net.exe.run(net.main, FEED, [net.loss])[0] for _ in range(3)]
    np.testing.assert_allclose(losses, np.load(SAVED / "next_losses.npy"), rtol=1e-4)


def test_our_parameter_files_are_fluids_byte_for_byte(tmp_path):
    net = network()
    fluid.load(net.main, SAVED / "static")
    fluid.io.save_persistables(net.exe, tmp_path, net.main, "combined")
    assert (tmp_path / "combined").read_bytes() == (SAVED / "combined").read_bytes()


def test_dygraph_training_goes_on_from_fluids_checkpoint(tmp_path):
    with fluid.dygraph.guard():
        layer, x = fluid.dygraph.Linear(3, 2), fluid.dygraph.to_variable(FEED["x"])
        schedule = fluid.dygraph.NoamDecay(4, 3)
        optimizer = fluid.optimizer.Adam(schedule, parameter_list=layer.parameters())
        weights, moments = fluid.load_dygraph(SAVED / "dygraph")
        layer.set_dict(weights)
        optimizer.set_dict(moments)
        for expected in np.load(SAVED / "next_dygraph_losses.npy"):
            loss = layers.mean(layers.square(layer(x)))
            loss.backward()
            optimizer.minimize(loss)
            layer.clear_gradients()
            np.testing.assert_allclose(loss.numpy(), expected, rtol=1e-4)
        fluid.save_dygraph(optimizer.state_dict(), tmp_path / "ours")
        assert fluid.load_dygraph(tmp_path / "ours")[0] is None
        fluid.save_dygraph(layer.state_dict(), tmp_path / "ours")
    ours, theirs = (fluid.load_dygraph(x, True) for x in (tmp_path / "ours", SAVED / "dygraph"))
    for mine, fluids in zip(ours, theirs, strict=True):
        assert set(mine) == set(fluids)
        assert mine["StructuredToParameterName@@"] == fluids["StructuredToParameterName@@"]


def test_what_load_dygraph_gave_can_be_saved_again(tmp_path):
    states = fluid.load_dygraph(SAVED / "dygraph", keep_name_table=True)
    for state in states:
        fluid.save_dygraph(state, tmp_path / "copy")
    np.testing.assert_equal(fluid.load_dygraph(tmp_path / "copy", keep_name_table=True), states)


@pytest.mark.parametrize("writer", ["fluid", "lodflow"])
def test_a_pdmodel_loads_as_its_forward_part(writer, tmp_path):
    net, prefix = network(), SAVED / "static"
    if writer == "lodflow":
        fluid.load(net.main, prefix)
        fluid.save(net.main, prefix := tmp_path / "ours")
    program = fluid.Program.parse_from_string(prefix.with_suffix(".pdmodel").read_bytes())
    assert {op.type for op in program.global_block().ops} == {
        *("mul", "elementwise_add", "square", "mean")
    }
    with fluid.scope_guard(fluid.Scope()):
        fluid.load(program, prefix)
        with pytest.raises(GradientError, match="train nothing"):
            net.exe.run(program, FEED, [net.loss.name])
        losses = [net.exe.run(program.clone(True), FEED, [net.loss.name])[0] for _ in range(2)]
    np.testing.assert_allclose(losses, np.load(SAVED / "next_losses.npy")[[0, 0]], rtol=1e-4)


def test_an_old_model_without_attributes_gets_fluids_defaults(tmp_path):
    folder = shutil.copytree(MODELS / "bigru_crf", tmp_path / "model")
    message = schema.parse_message("Program", (folder / "__model__").read_bytes())
    message.ClearField("version")
    for op, read in zip(
        message.blocks[0].ops, formats.read_model(folder).program.all_ops(), strict=True
    ):
        usual = {
            name for name, x in signatures.defaults(read.type).items() if read.attrs[name] == x
        }
        for attribute in [each for each in op.attributes if each.name.decode() in usual]:
            op.attributes.remove(attribute)
    assert b"origin_mode" not in message.SerializeToString()
    (folder / "__model__").write_bytes(message.SerializeToString())
    exchange.compare(exchange.run_with_executor(fluid, folder), folder)


def test_unknown_ops_are_listed_together_when_the_model_is_loaded(tmp_path):
    def edit(record):
        record.blocks[0].ops[3].type = "my_custom_op"
        record.blocks[1].ops[0].type = record.blocks[1].ops[1].type = "listen_and_serv"

    with pytest.raises(LodflowError, match="2 op types") as caught:
        fluid.io.load_inference_model(edited("attention_beam_search", tmp_path, edit), None)
    assert caught.value.details == [
        "Not provided: 'listen_and_serv' (2 ops).",
        "Not part of Fluid 1.8: 'my_custom_op' (1 op).",
    ]
    assert not snapshot()


def test_an_absurd_size_in_an_op_is_refused_when_the_model_is_loaded(tmp_path):
    def edit(record):
        next(op for op in record.all_ops() if op.type == "fill_constant").attrs["shape"] = [
            10**6
        ] * 2

    with pytest.raises(CheckpointError, match=r"shape=\[1000000, 1000000\], beyond the limit"):
        fluid.io.load_inference_model(edited("attention_beam_search", tmp_path, edit), None)


def test_a_variable_name_in_a_model_cannot_leave_its_folder(tmp_path):
    def edit(record):
        record.blocks[0].variables["x"] = programs.VariableRecord("../outside", persistable=True)

    shutil.copy(SAVED / "words", tmp_path / "outside")
    with pytest.raises(CheckpointError, match=r"'\.\./outside' names no file inside"):
        fluid.io.load_inference_model(edited("text_cnn", tmp_path, edit), None)


@pytest.mark.parametrize(
    ("load", "file"),
    [
        (lambda net: fluid.io.load_params(net.exe, SAVED / "separate", net.main), r"fc_1\.w_0"),
        (lambda net: fluid.io.load_persistables(net.exe, SAVED, net.main, "combined"), "combined"),
        (lambda net: fluid.load(net.main, SAVED / "static"), r"static\.pdparams"),
        (lambda net: fluid.load(net.main, SAVED / "separate"), r"fc_1\.w_0"),
    ],
    ids=["separate", "combined", "pdparams", "folder"],
)
def test_a_changed_class_count_is_named_and_nothing_is_loaded(load, file):
    net = network(width=7)
    before = snapshot()
    shapes = rf"'fc_1\.\w_0' is float32\[(2, )?1\] in .*{file}, but float32\[(2, )?7\]"
    with pytest.raises(CheckpointError, match=shapes) as caught:
        load(net)
    assert caught.value.site.filename == __file__
    np.testing.assert_equal(snapshot(), before)


def test_a_state_dict_is_checked_as_a_whole():
    net = network()
    before, state = snapshot(), fluid.load_program_state(SAVED / "static")
    for wrong, message in (np.zeros(1), r"float64\[1\] in the dict"), ("text", "not an array"):
        with pytest.raises(CheckpointError, match=message):
            fluid.set_program_state(net.main, {**state, "fc_1.b_0": wrong})
    np.testing.assert_equal(snapshot(), before)
    with pytest.warns(UserWarning, match="no variables for 'other'"):
        fluid.set_program_state(net.main, {**state, "other": np.zeros(1)})


def test_missing_parts_of_a_checkpoint_are_named(tmp_path):
    net = network()
    with pytest.raises(MissingFileError, match="Did you mean 'static'"):
        fluid.load(net.main, SAVED / "statik")
    with pytest.raises(ArgumentError, match="var_list"):
        fluid.load(net.main, SAVED / "combined")
    with pytest.raises(CheckpointError, match="left over"):
        fluid.io.load_vars(net.exe, SAVED, net.main, ["fc_0.b_0"], filename="combined")
    with pytest.raises(MissingFileError, match="params_filename="):
        fluid.io.load_inference_model(MODELS / "ocr_ctc", net.exe)
    with pytest.raises(MissingFileError, match="model_filename="):
        fluid.io.load_inference_model(SAVED / "separate", net.exe)
    shutil.copy(SAVED / "static.pdparams", tmp_path)
    with pytest.raises(MissingFileError, match=r"static\.pdopt does not exist"):
        fluid.load(net.main, tmp_path / "static")
    (tmp_path / "static.pdparams").write_bytes(pickle.dumps({"fc_0.w_0": np.zeros((3, 2))}))
    with pytest.raises(CheckpointError, match=r"pdparams lacks 'fc_0\.b_0', which is float32\[2\]"):
        fluid.load(net.main, tmp_path / "static")


def test_a_folder_that_lacks_a_parameter_is_loaded_with_a_warning(tmp_path):
    folder = shutil.copytree(SAVED / "separate", tmp_path / "weights")
    (folder / "fc_1.w_0").unlink()
    with pytest.warns(UserWarning, match=r"stay as they are: 'fc_1\.w_0'"):
        fluid.load(network().main, folder)


def test_saving_before_the_startup_program_writes_nothing(tmp_path):
    net = network()
    with fluid.scope_guard(fluid.Scope()), pytest.raises(CheckpointError, match="startup program"):
        fluid.io.save_inference_model(tmp_path / "model", ["x"], [net.out], net.exe, net.main)
    assert not os.listdir(tmp_path)


def test_mistakes_in_saving_an_inference_model(tmp_path):
    net = network()

    def save(feeds, targets, **others):
        fluid.io.save_inference_model(tmp_path, feeds, targets, net.exe, net.main, **others)

    with pytest.raises(ArgumentError, match="depend on 'x'"):
        save([], [net.out])
    with pytest.raises(ArgumentError, match="no variable 'words'"):
        save(["words"], [net.out])
    with pytest.raises(CheckpointError, match=r"gradient 'fc_0\.w_0@GRAD'"):
        save(["x"], ["fc_0.w_0@GRAD"])
    with pytest.raises(CheckpointError, match="both be written"):
        save(["x"], [net.out], params_filename="__model__")
    with pytest.raises(ArgumentTypeError):
        fluid.io.save_params(tmp_path, net.exe, net.main)
    assert not os.listdir(tmp_path)


def test_saving_an_inference_model_leaves_the_program_alone(tmp_path):
    net = network()
    before = str(net.main)
    fluid.io.save_inference_model(
        tmp_path, ["x"], [net.out], net.exe, fluid.CompiledProgram(net.main)
    )
    assert str(net.main) == before


def test_unusual_targets_and_feeds_are_saved(tmp_path):
    x, unused = fluid.data("x", [-1, 3]), fluid.data("unused", [1])
    doubled = x * 2
    doubled.persistable = True
    exe = fluid.Executor(fluid.CPUPlace())
    fluid.io.save_inference_model(tmp_path, ["x", unused.name], [x > doubled, x], exe)
    program, feeds, targets = fluid.io.load_inference_model(tmp_path, exe)
    assert feeds == ["x", "unused"]
    np.testing.assert_equal(exe.run(program, FEED, targets), [FEED["x"] < 0, FEED["x"]])


def test_the_load_layer_takes_effect_in_its_place_at_each_run(tmp_path):
    exe, path = fluid.Executor(fluid.CPUPlace()), tmp_path / "weight"
    weight = layers.create_parameter([2], "float32")
    layers.assign(np.float32([1, 2]), weight)
    before = weight * 1.0
    layers.load(weight, path)
    for source in "separate/fc_0.b_0", "separate/fc_1.b_0":
        shutil.copy(SAVED / source, path)
        (expected,) = formats.read_weights(path).values()
        np.testing.assert_equal(exe.run(fetch_list=[before, weight]), [[1, 2], expected])
        np.testing.assert_equal(snapshot()[weight.name], expected)
    with pytest.raises(LodflowError, match="cannot run from a file"):
        fluid.Program.parse_from_string(weight.block.program.desc.serialize_to_string())


def test_a_program_with_a_reader_is_fed_once_it_is_loaded(tmp_path):
    reader = layers.py_reader(2, [[-1, 3], [-1, 1]], ["float32", "int64"])
    (x, _), exe = layers.read_file(reader), fluid.Executor(fluid.CPUPlace())
    out = x * 2
    fluid.io.save_inference_model(tmp_path, [x.name], [out], exe)
    exported, _, (target,) = fluid.io.load_inference_model(tmp_path, exe)
    parsed = fluid.Program.parse_from_string(out.block.program.desc.serialize_to_string())
    for program, name in (exported, target.name), (parsed, out.name):
        np.testing.assert_equal(exe.run(program, {x.name: FEED["x"]}, [name]), [FEED["x"] * 2])


def test_the_workspace_of_cudnns_lstm_is_declared_for_fluid_and_never_read(tmp_path):
    x, exe = fluid.data("x", [2, 5, 4]), fluid.Executor(fluid.CPUPlace())
    state, feed = layers.zeros([1, 5, 3], "float32"), {"x": np.ones((2, 5, 4), "float32")}
    out = layers.lstm(x, state, state, 5, 3, 1, is_test=True)[0]
    exe.run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, ["x"], [out], exe)
    (block,) = formats.read_model(tmp_path).program.blocks
    (cache,) = next(op for op in block.ops if op.type == "cudnn_lstm").inputs["Cache"]
    assert block.variables[cache].kind == "RAW"
    program, _, targets = fluid.io.load_inference_model(tmp_path, exe)
    np.testing.assert_equal(exe.run(program, feed, targets), exe.run(None, feed, [out]))


def test_ops_that_fluid_computes_wrongly_are_written_in_a_form_that_it_gets_right(tmp_path):
    x, exe = fluid.data("x", [-1, 3]), fluid.Executor(fluid.CPUPlace())
    fluid.io.save_inference_model(tmp_path, ["x"], [2**x, layers.reduce_sum(x * x, [0, 1])], exe)
    (block,) = formats.read_model(tmp_path).program.blocks
    ops = {op.type: op for op in block.ops}
    assert block.variables[ops["elementwise_pow"].inputs["X"][0]].shape == (-1, 3)
    assert ops["reduce_sum"].attrs["reduce_all"]
    program, _, targets = fluid.io.load_inference_model(tmp_path, exe)
    powers, total = exe.run(program, FEED, targets)
    np.testing.assert_allclose(powers, 2 ** FEED["x"], rtol=1e-6)
    np.testing.assert_allclose(total, [np.square(FEED["x"]).sum()], rtol=1e-6)


def test_op_types_have_fluids_defaults():
    """Layers may leave an attribute out, and a file that does means Fluid's default."""
    for op_type in set(op_table.known_types()) & set(signatures.signatures()):
        ours, fluids = op_table.lookup(op_type).defaults, signatures.defaults(op_type)
        for name in set(ours) & set(fluids):
            assert ours[name] == pytest.approx(fluids[name]), (op_type, name)


def mutate_structure(record, rng):
    """Damage that protobuf's own checks let through."""
    block = rng.choice(record.blocks)
    op, variable = rng.choice(block.ops), rng.choice(list(block.variables.values()))
    slots = rng.choice([op.inputs, op.outputs])
    slot, name = rng.choice(list(slots)), rng.choice(list(op.attrs))
    match rng.randrange(6), op.attrs[name]:
        case 0, _:
            slots[slot] = rng.choices(list(block.variables), k=rng.randrange(3))
        case 1, _:
            op.type = rng.choice(block.ops).type
        case 2, _:
            block.ops.remove(op)
        case 3, _:
            variable.kind = rng.choice(list(schema.KIND_NUMBERS))
        case _, str():
            op.attrs[name] = "nonsense"
        case _, list():
            op.attrs[name] = op.attrs[name][1:]
        case _, value:
            op.attrs[name] = type(value)(rng.choice([-7, 0, 3, 99]))


@pytest.mark.parametrize("rounds", [12, pytest.param(150, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["text_cnn", "ocr_ctc", "attention_beam_search"])
def test_mutated_models_load_and_run_or_give_clear_errors(name, rounds, tmp_path):
    folder, rng, refused = (
        shutil.copytree(MODELS / name, tmp_path / "model"),
        random.Random(name),
        0,
    )
    for _ in range(rounds):
        record = formats.read_model(MODELS / name).program
        mutate_structure(record, rng)
        try:
            (folder / "__model__").write_bytes(programs.serialize_program(record))
            with warnings.catch_warnings(action="ignore"):
                exchange.run_with_executor(fluid, folder)
        except LodflowError as error:
            refused += 1
            assert len(str(error).splitlines()) < 12
    assert refused


@pytest.mark.full
@pytest.mark.skipif("LODFLOW_TEST_PADDLE" not in os.environ, reason="names a Python with Paddle")
@pytest.mark.parametrize("order", [1, -1], ids=["to Fluid", "from Fluid"])
def test_the_cases_are_exchanged_with_the_real_fluid(order, tmp_path):
    sides = [(sys.executable, "lodflow.fluid"), (os.environ["LODFLOW_TEST_PADDLE"], "paddle.fluid")]
    for action, (python, module) in zip(("export", "run"), sides[::order], strict=True):
        command = [python, HERE / "exchange.py", action, module, tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert action == "export" or done.returncode == 0, done.stdout


def test_a_combined_file_replaces_separate_files_only_if_they_are_outdated(tmp_path):
    net = network()
    fluid.io.save_params(net.exe, tmp_path, net.main)
    (tmp_path / "notes").write_text("mine")
    fluid.io.save_params(net.exe, tmp_path, net.main, "all")
    fluid.io.load_params(net.exe, tmp_path, net.main)
    net.exe.run(net.main, FEED)
    fluid.io.save_params(net.exe, tmp_path, net.main, "all")
    assert sorted(os.listdir(tmp_path)) == ["all", "notes"]


def test_saving_or_loading_nothing_by_a_slip_is_refused(tmp_path):
    net = network()
    fluid.io.save_params(net.exe, tmp_path, net.main)
    for call in (fluid.io.save_persistables, fluid.io.load_persistables):
        with pytest.raises(CheckpointError, match="program is empty"):
            call(net.exe, tmp_path)
    layers.fc(fluid.data("x", [-1, 3]), 2, name="other")
    with pytest.raises(CheckpointError, match=r"(?s)load nothing.*other\.w_0.*fc_0\.w_0"):
        fluid.io.load_vars(net.exe, tmp_path, predicate=lambda x: (tmp_path / x.name).exists())


@pytest.fixture
def pretrained(tmp_path):
    """The default programs hold a network, whose weight "w" has a file and no value yet."""
    loss = layers.mean(layers.fc(fluid.data("x", [-1, 3]), 1, param_attr="w"))
    fluid.optimizer.SGD(0.1).minimize(loss)
    exe = fluid.Executor(fluid.CPUPlace())
    with fluid.scope_guard(fluid.Scope()):
        exe.run(fluid.default_startup_program())
        fluid.io.save_params(exe, tmp_path)
        return exe, snapshot()["w"]


@pytest.mark.parametrize("ran_before", [False, True])
def test_a_startup_run_may_not_erase_a_load_that_nothing_used(pretrained, ran_before, tmp_path):
    exe, saved = pretrained
    if ran_before:
        exe.run(fluid.default_startup_program())
    fluid.io.load_params(exe, tmp_path)
    with pytest.raises(CheckpointError, match="erase all that was loaded"):
        exe.run(fluid.default_startup_program())
    assert (snapshot()["w"] == saved).all()


@pytest.mark.parametrize("fold", ["load train", "train load", "load save"])
def test_each_fold_may_start_afresh(pretrained, fold, tmp_path):
    exe, saved = pretrained
    steps = {
        "load": lambda: fluid.io.load_params(exe, tmp_path),
        "train": lambda: exe.run(feed=FEED),
        "save": lambda: fluid.io.save_params(exe, tmp_path / "copy"),
    }
    for _ in range(2):
        exe.run(fluid.default_startup_program())
        assert (snapshot()["w"] != saved).all()
        for name in fold.split():
            steps[name]()


@pytest.mark.parametrize("name", ["new", "fc_0.b_0"])
def test_something_else_or_one_part_may_be_initialized_after_a_load(pretrained, name, tmp_path):
    (exe, saved), startup = pretrained, fluid.Program()
    with fluid.program_guard(fluid.Program(), startup):
        layers.create_global_var([1], 7, "float32", persistable=True, name=name)
    fluid.io.load_params(exe, tmp_path)
    exe.run(startup)
    assert (snapshot()["w"] == saved).all() and snapshot()[name] == 7
