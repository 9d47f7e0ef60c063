import json
import random
import sqlite3
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lodflow.datasets as ds
from lodflow_core import errors
from lodflow_datasets.formats.mindrecord_layout import pack_integers

NAMES = ["all_types", "first_row_shape", "many_pages", "ragged_ints", "two_shards"]
pytestmark = pytest.mark.filterwarnings("ignore::lodflow.datasets.DataWarning")


def as_written(value, kind):
    if kind in ("string", "bytes"):
        return value if kind == "string" else bytes.fromhex(value["hex"])
    if isinstance(value, dict):
        return np.array(value["values"], kind).reshape(value["shape"])
    return np.array(value, kind)


def assert_holds(dataset, fixture):
    rows = dataset.create_dict_iterator(output_numpy=True)
    for got, want in zip(rows, fixture["rows"], strict=True):
        for name, field in fixture["schema"].items():
            expected = as_written(want[name], field["type"])
            if isinstance(expected, np.ndarray):
                np.testing.assert_array_equal(got[name], expected, strict=True)
            else:
                assert got[name].item() == expected


def header_of(content):
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])


def with_header(content, header):
    text = json.dumps(header).encode()
    return (len(text).to_bytes(8, "little") + text).ljust(16384, b"\0") + content[16384:]


@pytest.mark.parametrize("name", NAMES)
def test_files_of_mindspore_are_read_and_written_again(fixtures, tmp_path, name):
    fixture = json.loads((fixtures / f"mindrecord/{name}.json").read_text("utf-8"))
    dataset = ds.MindDataset(fixtures / "mindrecord" / fixture["files"][-1], shuffle=False)
    assert_holds(dataset, fixture)
    dataset.save(tmp_path / "again", file_type="mindrecord")
    assert_holds(ds.MindDataset(tmp_path / "again", shuffle=False), fixture)


def test_our_blob_page_equals_mindspores(fixtures, tmp_path):
    theirs = fixtures / "mindrecord/ragged_ints.mindrecord"
    ds.MindDataset(theirs, shuffle=False).save(tmp_path / "f.mindrecord")
    ours = (tmp_path / "f.mindrecord").read_bytes()
    assert ours[16384:][:817] == theirs.read_bytes()[16384:][:817]
    assert (
        header_of(ours)["schema"][0]["schema"]
        == header_of(theirs.read_bytes())["schema"][0]["schema"]
    )
    assert pack_integers(np.array([1, -200, 70000, 2**40, 5])) == bytes.fromhex(
        "00000005 1b00 01 38ff 70110100 0000000000010000 05"
    )


def test_the_index_points_at_every_record(tmp_path):
    rows = [(np.full(n * 40 + 1, n, "float32"), "w" * 50 * n) for n in range(90)]
    ds.GeneratorDataset(rows, ["x", "text"], shuffle=False).save(tmp_path / "f.mindrecord")
    content = (tmp_path / "f.mindrecord").read_bytes()
    header = header_of(content)
    database = sqlite3.connect(tmp_path / "f.mindrecord.db")
    lines = database.execute("SELECT * FROM INDEXES ORDER BY ROW_ID").fetchall()
    database.close()
    assert len(header["page"]) > 8
    for (x, text), (_, raw, start, stop, _, blob, first, last) in zip(rows, lines, strict=True):
        raw_page, blob_page = (
            content[header["header_size"] + n * header["page_size"] :] for n in (raw, blob)
        )
        assert raw_page[start:stop].endswith(text.encode())
        assert blob_page[first + 8 : last] == x.tobytes()


def test_the_first_rows_shape_warns_once(fixtures, rows_of):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = ds.MindDataset(fixtures / "mindrecord/first_row_shape.mindrecord")
        rows_of(dataset.repeat(2).batch(2))
    (warning,) = caught
    assert warning.filename == __file__
    assert "'feats' is read as [-1, 2]" in str(warning.message)


def test_another_varying_axis_is_read_flat_or_as_given(fixtures, tmp_path, rows_of):
    content = (fixtures / "mindrecord/all_types.mindrecord").read_bytes()
    want = rows_of(ds.RecordDataset(fixtures / "mindrecord/all_types.mindrecord", "wide"))
    header = header_of(content)
    header["schema"][0]["schema"]["wide"]["shape"] = [2, 7]
    (tmp_path / "f").write_bytes(with_header(content, header))
    with pytest.warns(ds.DataWarning, match="'wide' is read flat"):
        flat = rows_of(ds.RecordDataset(tmp_path / "f", "wide"))
    assert [x.tolist() for (x,) in flat] == [x.ravel().tolist() for (x,) in want]
    shaped = rows_of(
        ds.MindDataset(tmp_path / "f", "wide", shuffle=False, shapes={"wide": (2, -1)})
    )
    assert [x.tolist() for (x,) in shaped] == [x.tolist() for (x,) in want]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([np.ones((2, 3)), np.ones((3, 2))], "row 1, column 'x'.*only one axis"),
        ([np.uint64(1), np.uint64(2**63)], "row 1, column 'x'.*beyond"),
        ([["a", "b"]], "row 0, column 'x'.*array of str"),
        ([[[1], [2, 3]]], "row 0, column 'x'.*only one axis"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, rows, words):
    with pytest.raises(errors.DataError, match=words):
        ds.GeneratorDataset(rows, "x", shuffle=False).save(tmp_path / "f.mindrecord")
    assert list(tmp_path.iterdir()) == []


def test_empty_values_warn_that_mindspore_misreads_them(tmp_path):
    with pytest.warns(ds.DataWarning, match="row 1, column 'x'"):
        ds.GeneratorDataset([[1, 2], []], "x", shuffle=False).save(tmp_path / "f.mindrecord")


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    dtype=st.sampled_from(
        ["bool", "int8", "uint16", "int32", "uint32", "int64", "float16", "float64"]
    ),
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    lengths=st.lists(st.integers(0, 6), min_size=1, max_size=6),
    seed=st.integers(0, 99),
)
def test_random_rows_keep_shape_and_dtype(tmp_path_factory, dtype, shape, lengths, seed):
    generator, rows = np.random.default_rng(seed), []
    for length in lengths:
        shape[seed % len(shape)] = length
        numbers = generator.integers(-(2**63), 2**63, shape) >> generator.integers(0, 64, shape)
        numbers = numbers % 999 if dtype == "float16" else numbers
        rows.append((numbers.astype(dtype), np.array(length).astype(dtype)))
    path = tmp_path_factory.mktemp("rows") / "f.mindrecord"
    ds.GeneratorDataset(rows, ["x", "y"], shuffle=False).save(path)
    read = ds.MindDataset(path, shuffle=False).create_tuple_iterator(output_numpy=True)
    for got, want in zip(read, rows, strict=True):
        np.testing.assert_array_equal(got[0], want[0], strict=True)
        np.testing.assert_array_equal(got[1], want[1], strict=True)


def mutations(content, generator, count):
    header = header_of(content)
    used = [range(8 + len(json.dumps(header, separators=(",", ":"))))]
    for page in header["page"]:
        start = header["header_size"] + page["page_id"] * header["page_size"]
        used.append(range(start, start + page["page_size"]))
    for _ in range(count):
        changed = bytearray(content)
        changed[generator.choice(generator.choice(used))] ^= 1 << generator.randrange(8)
        yield changed


def header_mutations(content, generator, count):
    odd = [None, -1, 0, 2**31, 2**63, 10**30, 1.5, "x", [], {}, [-1, -1], [2**40], True]
    for _ in range(count):
        header = part = header_of(content)
        while True:
            key = generator.choice(list(part) if isinstance(part, dict) else range(len(part)))
            if not (isinstance(part[key], dict | list) and part[key] and generator.random() < 0.85):
                break
            part = part[key]
        part[key] = generator.choice(odd)
        yield with_header(content, header)


@pytest.mark.parametrize("name", ["all_types", "ragged_ints", "first_row_shape"])
def test_mutated_files_give_only_clear_errors(fixtures, tmp_path, name, rows_of):
    content, generator = (fixtures / f"mindrecord/{name}.mindrecord").read_bytes(), random.Random(0)
    refused = 0
    changed = [*mutations(content, generator, 250), *header_mutations(content, generator, 150)]
    for number, mutated in enumerate(changed):
        path = tmp_path / f"{number}.mindrecord"
        path.write_bytes(mutated)
        try:
            rows_of(ds.MindDataset([path]).batch(3))
        except errors.DataError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 150  # MindSpore writes no checksum, so a changed value cannot be told


def test_damage_to_a_file_of_ours_is_always_found(tmp_path):
    rows = [([n, 300], 0.5, "text") for n in range(4)]
    ds.GeneratorDataset(rows, ["a", "b", "c"]).save(tmp_path / "f.mindrecord")
    content = (tmp_path / "f.mindrecord").read_bytes()
    cuts = [content[:size] for size in (0, 5, 100, 16384, len(content) - 1)]
    for number, changed in enumerate([*mutations(content, random.Random(1), 200), *cuts]):
        path = tmp_path / f"{number}.mindrecord"
        path.write_bytes(changed)
        with pytest.raises(errors.DataError, match=path.name):
            ds.MindDataset(path)


def test_padded_samples(fixtures, lists_of):
    path = fixtures / "mindrecord/ragged_ints.mindrecord"
    padding = {"padded_sample": {"label": 99, "ids": [0]}, "num_padded": 3, "num_shards": 4}
    shards = [lists_of(ds.MindDataset(path, ["label"], shard_id=n, **padding)) for n in range(4)]
    assert [len(shard) for shard in shards] == [3] * 4
    assert sum(shard.count([99]) for shard in shards) == 3
