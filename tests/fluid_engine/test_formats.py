"""Fluid's file formats, against files that Paddle 1.8.5 wrote and against damaged ones."""

import collections
import io
import os
import pickle
import pickletools
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from lodflow.errors import CheckpointError, FileAccessError, LodflowError, MissingFileError
from lodflow_fluid import formats
from lodflow_fluid.formats import folders, pickles, programs, schema, tensors
from lodflow_fluid.formats.programs import (
    BlockIndex,
    BlockRecord,
    OpRecord,
    ProgramRecord,
    VariableRecord,
)

FIXTURES = Path(__file__).parents[1] / "fluid" / "fixtures"
MODELS = sorted((FIXTURES / "models").iterdir())
SAVED = FIXTURES / "saved"


def written(tensor):
    stream = io.BytesIO()
    tensors.write_tensor(stream, tensor)
    return stream.getvalue()


def read(data):
    return folders.read_combined(data, [VariableRecord("w")])["w"]


def pickled(state):
    stream = io.BytesIO()
    pickles.write_state(stream, state)
    return stream.getvalue()


def rewritten(program):
    return programs.parse_program(programs.serialize_program(program), "test")


@pytest.mark.parametrize("folder", MODELS, ids=lambda path: path.name)
def test_a_model_is_written_back_as_fluid_wrote_it(folder):
    model = formats.read_model(folder)
    with np.load(folder / "io.npz") as recorded:
        assert set(model.feeds) == {k[5:] for k in recorded if k[:5] == "feed:" and ".lod" not in k}
    for name, tensor in model.read_tensors().items():
        original = folder / name if (folder / name).exists() else folder / "params"
        assert written(tensor) in original.read_bytes()

    def attributes(data):
        ops = [op for block in schema.parse_message("Program", data).blocks for op in block.ops]
        return [{a.name: a.SerializeToString() for a in op.attributes} for op in ops]

    ours = attributes(programs.serialize_program(model.program))
    theirs = attributes((folder / "__model__").read_bytes())
    assert all(old.items() <= new.items() for old, new in zip(theirs, ours, strict=True))
    again = rewritten(model.program)
    assert [b.variables for b in again.blocks] == [b.variables for b in model.program.blocks]
    assert [(o.reads, o.writes) for o in again.all_ops()] == [
        (o.reads, o.writes) for o in model.program.all_ops()
    ]


def test_a_lod_is_kept():
    data = (SAVED / "words").read_bytes()
    tensor = read(data)
    assert tensor.offsets == [[0, 1, 3], [0, 2, 2, 5]]
    assert tensor.array.tolist() == [[0], [1], [2], [3], [4]]
    assert written(tensor) == data


@pytest.mark.parametrize("dtype", [dtype.name for dtype in schema.DTYPES.values()])
def test_arrays_of_any_type_and_layout_come_back(dtype):
    rng = np.random.default_rng(0)
    for shape in [(1,), (0, 3), (2, 0), (3, 4), (2, 3, 4)]:
        array = rng.integers(0, 100, shape).astype(dtype).T
        for copy in (
            read(written(tensors.StoredTensor(array))).array,
            pickles.parse_state(pickled({"a": array}), "test")["a"],
            pickle.loads(pickled({"a": array}))["a"],
        ):
            np.testing.assert_array_equal(copy, array, strict=True)
            assert copy.flags.writeable


def test_each_form_of_weights_gives_the_same_arrays():
    expected = formats.read_weights(SAVED / "static.pdparams")
    assert sorted(expected) == ["fc_0.b_0", "fc_0.w_0", "fc_1.b_0", "fc_1.w_0"]
    for weights in (
        formats.read_weights(SAVED / "separate"),
        formats.read_weights(SAVED / "static.pdmodel"),
        formats.read_weights(SAVED, "static.pdmodel", "combined"),
    ):
        np.testing.assert_equal({name: weights[name] for name in expected}, expected)
    assert list(formats.read_weights(SAVED / "separate" / "fc_0.w_0")) == ["fc_0.w_0"]
    assert len(formats.read_weights(FIXTURES / "models" / "ocr_ctc" / "params")) == 23


def test_fluid_paths_are_told_from_others(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    known = [MODELS[0], MODELS[0] / "__model__", SAVED / "separate", SAVED / "static.pdopt"]
    assert all(map(formats.is_fluid_path, known))
    assert not any(map(formats.is_fluid_path, [tmp_path, tmp_path / "table.csv", tmp_path / "no"]))


def test_omitted_attributes_get_defaults_and_given_ones_fluids_types():
    message = schema.new_message("Program")
    message.blocks.add(index=0, parent=-1).ops.add(type=b"gru")
    (old,) = programs.parse_program(message.SerializeToString(), "test").all_ops()
    assert (old.attrs["origin_mode"], old.attrs["activation"]) == (False, "tanh")

    op = OpRecord(
        "fill_constant", attrs={"shape": (2, 3), "value": 1, "force_cpu": 0, "mine": 2**40}
    )
    data = programs.serialize_program(ProgramRecord([BlockRecord(0, -1, ops=[op])]))
    (stored,) = schema.parse_message("Program", data).blocks[0].ops
    types = {a.name.decode(): schema.ATTRIBUTE_TYPES[a.type] for a in stored.attributes}
    assert [types[name] for name in op.attrs] == ["LONGS", "FLOAT", "BOOLEAN", "LONG"]
    assert b"ShapeTensorList" in [slot.name for slot in stored.inputs]

    op.attrs["shape"] = [2.5]
    with pytest.raises(LodflowError, match=r"'shape' of a 'fill_constant' op holds 2\.5"):
        programs.serialize_program(ProgramRecord([BlockRecord(0, -1, ops=[op])]))


def loop(inner):
    return OpRecord("while", attrs={"sub_block": BlockIndex(inner)})


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([BlockRecord(0, -1, ops=[loop(0)])], "runs block 0"),
        ([BlockRecord(0, -1, ops=[loop(1)])], "runs block 1"),
        ([BlockRecord(0, -1, ops=[loop(1), loop(1)]), BlockRecord(1, 0)], "runs block 1"),
        ([BlockRecord(0, -1), BlockRecord(1, 1)], "wrong index or parent"),
        ([BlockRecord(i, i - 1) for i in range(40)], "deeper than the limit of 32"),
        (
            [BlockRecord(i, min(i - 1, 0), ops=[loop(i + 1)] * (i < 39)) for i in range(40)],
            "deeper than the limit of 32",
        ),
        ([BlockRecord(0, -1, {"x": VariableRecord("x", shape=(1,) * 33)})], "limit of 32"),
        ([BlockRecord(0, -1, ops=[OpRecord("fetch", {"X": ["x"]})])], "names no variable"),
    ],
)
def test_impossible_programs_are_refused(blocks, message):
    with pytest.raises(CheckpointError, match=message):
        rewritten(ProgramRecord(blocks))


def test_a_kind_in_place_of_an_element_type_is_no_type():
    """As Fluid's sampled_softmax_with_cross_entropy declares some of its outputs."""
    message = schema.new_message("Program")
    described = message.blocks.add(index=0, parent=-1).variables.add(name=b"x").type
    described.kind = described.lod_tensor.tensor.dtype = schema.KIND_NUMBERS["LOD_TENSOR"]
    (block,) = programs.parse_program(message.SerializeToString(), "test").blocks
    assert block.variables["x"].dtype is None


def test_a_huge_program_is_refused_unread(tmp_path):
    with open(tmp_path / "__model__", "wb") as file:
        file.truncate(programs.MAX_PROGRAM_BYTES + 1)
    with pytest.raises(CheckpointError, match="limit of 128 MiB"):
        formats.read_model(tmp_path)


def header(*dims, levels=0):
    described = schema.new_message("Tensor")
    described.dtype = 5
    described.dims.extend(dims)
    data = described.SerializeToString()
    return struct.pack("<IQIi", 0, levels, 0, len(data)) + data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header(2**40, 2**20), "but only 0 follow"),
        (header(0, 2**62, 2**62), "impossible"),
        (header(-1, 4), "impossible"),
        (header(1, levels=2**60), "LoD levels"),
        (struct.pack("<IQQ", 0, 1, 2**62), "ends inside"),
        (header(1) + bytes(9), "5 bytes left over"),
        (written(tensors.StoredTensor(np.zeros(3), [[0, 4]])), "LoD does not fit"),
        (b"version https://git-lfs.github.com/spec/v1", "does not begin as a Fluid tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_tensors_are_refused(data, message):
    with pytest.raises(CheckpointError, match=message):
        read(data)


@pytest.mark.parametrize("name", ["../w", "a/../../w", "/w", "..\\w", "C:w", "\\\\host\\a\\w", ""])
def test_a_name_cannot_leave_the_folder(name, tmp_path):
    with pytest.raises(CheckpointError, match="names no file inside"):
        folders.read_separate(tmp_path, [VariableRecord(name)])
    with pytest.raises(CheckpointError, match="names no file inside"):
        folders.tensor_writers(tmp_path, {name: tensors.StoredTensor(np.zeros(1))}, None)


def test_missing_truncated_and_mismatched_parameters_are_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "models" / "text_cnn", tmp_path / "model")
    path = folder / "fc_0.w_0"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(CheckpointError, match=r"model.fc_0\.w_0 is trunc.*'fc_0\.w_0' .*\[18, 4\]"):
        formats.read_weights(folder)
    path.write_bytes(written(tensors.StoredTensor(np.zeros((18, 7), "float32"))))
    with pytest.raises(
        CheckpointError, match=r"\[18, 7\] in .*model.fc_0\.w_0, but float32\[18, 4"
    ):
        formats.read_weights(folder)
    path.unlink()
    with pytest.raises(MissingFileError, match=r"model.fc_0\.w_0, the file for .*\[18, 4\]"):
        formats.read_weights(folder)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "__model__")
    with pytest.raises(FileAccessError, match="pipe"):
        formats.read_model(tmp_path)


def test_a_failed_write_changes_nothing(tmp_path):
    def full_disk(stream):
        raise OSError(28, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    writers = [(tmp_path / name, lambda stream: stream.write(b"new")) for name in ("a", "b/c/d")]
    with pytest.raises(FileAccessError, match="No space"):
        folders.write_files([*writers, (tmp_path / "e", full_disk)])
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_long_names_with_one_ending_stay_apart(tmp_path):
    arrays = {f"{at}_{'x' * 60}": np.full(1, at) for at in range(3)}
    stored = {name: tensors.StoredTensor(array) for name, array in arrays.items()}
    folders.write_files(folders.tensor_writers(tmp_path, stored, None))
    np.testing.assert_equal(formats.read_weights(tmp_path), arrays)


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_any_protocol_are_read(protocol):
    state = collections.OrderedDict(
        swapped=np.arange(6, dtype=">i4").reshape(2, 3),
        fortran=np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        empty=np.zeros((0, 2), "float32"),
        schedule={"step_num": np.int64(3), "rates": [0.5, (1, None, True, "é", 2**70)]},
    )
    np.testing.assert_equal(pickles.parse_state(pickle.dumps(state, protocol), "test"), dict(state))


def test_a_pickle_from_python_2_is_read():
    data = (
        b"\x80\x02}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x04\x00\x00\x80\xbftbs."
    )
    np.testing.assert_array_equal(pickles.parse_state(data, "test")["w"], np.float32([-1]))


def test_our_pickles_need_only_what_the_numpy_beside_fluid_has():
    opcodes = list(pickletools.genops(pickled({"w": np.ones(2), "rate": np.float32(1)})))
    assert max(opcode.proto for opcode, _, _ in opcodes) == 2
    used = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    assert used == {"numpy ndarray", "numpy dtype", "_codecs encode"}


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for protocol in (0, 2, 4):
        with pytest.raises(CheckpointError, match=r"refers to '\w+\.mkdir'"):
            pickles.parse_state(pickle.dumps({"w": MakesFolder()}, protocol), "test")
    assert not (tmp_path / "made").exists()


def doubling():
    nested = [0]
    for _ in range(30):
        nested = [nested, nested]
    return pickle.dumps({"w": nested}, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps({"w": np.array([None])}, 2), "array of the type 'O8'"),
        (pickle.dumps([np.zeros(1)], 2), "no dict"),
        (b"\x80\x02}U\x01w)" + b"\x85" * 10_000 + b"s.", "limit of 32 levels"),
        (b"\x80\x02})" + b"\x85" * 10_000 + b"Ns.", "not a name"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "breaks off"),
        (b"\x80\x02}U\x01wcnumpy\nndarray\n\x8a\x06\0\0\0\0\0\x01\x85Rs.", "other than arrays"),
        (doubling(), "limit of .* items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_pickles_are_refused(data, message):
    with pytest.raises(CheckpointError, match=message):
        pickles.parse_state(data, "test")


def mutated(data, rng):
    at = rng.randrange(len(data))
    return rng.choice(
        [
            data[:at],
            data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :],
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + b"\xff" * 8 + data[at + 8 :],
            data[:at] + data[at + rng.randrange(1, 9) :],
            data[:at] + data[rng.randrange(len(data)) :],
        ]
    )


@pytest.mark.parametrize("name", ["words", "static.pdmodel", "dygraph.pdopt", "static.pdparams"])
def test_mutated_files_give_only_clear_errors(name):
    data, rng, refused = (SAVED / name).read_bytes(), random.Random(name), 0
    parse = {"words": lambda data, _: read(data), "static.pdmodel": programs.parse_program}
    for _ in range(400):
        try:
            parse.get(name, pickles.parse_state)(mutated(data, rng), "The data given")
        except CheckpointError as error:
            refused += 1
            assert "The data given" in error.cause and error.fix and len(str(error)) < 600
    assert refused > 150
