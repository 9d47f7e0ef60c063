import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lodflow.datasets as ds
from lodflow_core import errors
from lodflow_datasets.formats import saver

NUMBERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
NUMBERS += ["float16", "float32", "float64"]


@st.composite
def columns(draw, rows):
    kind = draw(st.sampled_from([*NUMBERS, "str", "bytes"]))
    if kind in ("str", "bytes"):
        values = st.text(max_size=5) if kind == "str" else st.binary(max_size=5)
    else:
        rank = draw(st.integers(0, 3))
        shapes = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
        values = arrays.arrays(kind, shapes)
    return draw(st.lists(values, min_size=rows, max_size=rows))


tables = st.integers(1, 9).flatmap(lambda rows: st.lists(columns(rows), min_size=1, max_size=3))


def source(rows, names=("x",)):
    return ds.GeneratorDataset(lambda: iter(rows), list(names))


def assert_same(got, want):
    if isinstance(want, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    else:
        assert got.item() == want


@pytest.mark.parametrize("name", ["rows.record", "rows.parquet"])
@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(table=tables, batch_rows=st.integers(1, 4), data=st.data())
def test_random_ragged_rows_come_back(tmp_path_factory, name, table, batch_rows, data):
    path = tmp_path_factory.mktemp("rows") / name
    rows = list(zip(*table, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saver, "_BATCH_ROWS", batch_rows)
        source(rows, "abc"[: len(table)]).save(path)
    order = list(range(len(rows)))
    dataset = ds.open_dataset(path)
    if name.endswith("record"):
        order = data.draw(st.lists(st.sampled_from(order), min_size=1))
        dataset = ds.MindDataset(path, sampler=order)
    read = list(dataset.create_tuple_iterator(output_numpy=True))
    for got, index in zip(read, order, strict=True):
        for value, want in zip(got, rows[index], strict=True):
            assert_same(value, want)


def test_pyarrow_reads_the_file(tmp_path):
    rows = [([1, 2], "a", np.ones((1, 2), "float32")), ([], "", np.ones((0, 5), "float32"))]
    source(rows, ["ids", "text", "grid"]).save(tmp_path / "f")
    table = pa.ipc.open_file(tmp_path / "f").read_all()
    assert table.schema.metadata == {b"lodflow.version": b"1"}
    assert table.to_pydict() == {
        "ids": [[1, 2], []],
        "text": ["a", ""],
        "grid": [
            {"data": [1, 1], "shape": [1, 2], "lengths": []},
            {"data": [], "shape": [0, 5], "lengths": []},
        ],
    }


def test_version_1_stays_readable(fixtures, lists_of, rows_of):
    dataset = ds.RecordDataset(fixtures / "version_1.record")
    assert lists_of(dataset) == [
        [[4, 8], [[1.5, 2.5]], [1, 2, 3], "héllo", b"a\0", True],
        [[], [], [[4], [5]], "", b"", False],
    ]
    assert rows_of(dataset)[0][2].lod.tolist() == [[0, 2, 3]]


def test_a_later_version_is_named(tmp_path):
    schema = pa.schema([("x", pa.int8())], {"lodflow.version": "2"})
    pa.ipc.new_file(tmp_path / "f", schema).close()
    with pytest.raises(errors.DataError, match="version '2'"):
        ds.RecordDataset(tmp_path / "f")


def test_an_empty_list_takes_its_columns_type(tmp_path, rows_of, monkeypatch):
    monkeypatch.setattr(saver, "_BATCH_ROWS", 1)
    source([([],), ([],), (np.ones((2, 3), "int16"),), ([],)]).save(tmp_path / "f")
    rows = rows_of(ds.RecordDataset(tmp_path / "f"))
    assert [x.shape for (x,) in rows] == [(0, 3), (0, 3), (2, 3), (0, 3)]
    assert {x.dtype.name for (x,) in rows} == {"int16"}


def test_lists_of_strings_long_rows_and_no_rows(tmp_path, lists_of):
    rows = [(["a", "b\0"], list(range(3000))), ([], [1])]
    source(rows, "xy").save(tmp_path / "f")
    assert lists_of(ds.RecordDataset(tmp_path / "f")) == [list(row) for row in rows]
    source([]).save(tmp_path / "none")
    assert lists_of(ds.MindDataset(tmp_path / "none").batch(2)) == []


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (np.ones(2, "float32"), "float32"),
        (np.ones(2, "int64"), "int64"),
        (np.ones((2, 3), "int32"), "rank 2"),
        (np.int32(1), "rank 0"),
        (None, "None"),
        (np.ones(2, "complex64"), "complex64"),
    ],
)
@pytest.mark.parametrize("name", ["f", "f.mindrecord"])
def test_an_unfit_row_is_named_and_leaves_nothing(tmp_path, name, odd, words):
    rows = [(0, np.ones(3, "int32"))] * 2 + [(0, odd)]
    with pytest.raises(errors.DataError, match=f"ow 2, column 'ids'.*{words}"):
        source(rows, ["n", "ids"]).save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_save_keeps_the_earlier_file(tmp_path, column_of):
    def failing():
        yield 1
        raise OSError("the user's own")

    source([7]).save(tmp_path / "f")
    with pytest.raises(FileExistsError):
        source([8]).save(tmp_path / "f")
    with pytest.raises(OSError, match="the user's own") as caught:
        ds.GeneratorDataset(failing, "x").save(tmp_path / "f", overwrite=True)
    assert caught.type is OSError
    assert column_of(ds.RecordDataset(tmp_path / "f")) == [7]
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_a_killed_save_leaves_no_file_that_opens(tmp_path, column_of):
    source([7]).save(tmp_path / "f")
    script = (
        "import os, lodflow.datasets as ds\n"
        "def rows():\n    yield from range(20000)\n"
        f"    os.kill(os.getpid(), {int(signal.SIGTERM)})\n"
        "ds.GeneratorDataset(rows, 'x').save('f', overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode != 0
    assert column_of(ds.RecordDataset(tmp_path / "f")) == [7]
    drafts = [path for path in tmp_path.iterdir() if path.name != "f"]
    for draft in drafts:
        with pytest.raises(errors.DataError):
            ds.RecordDataset(draft)
    with contextlib.suppress(AttributeError, OSError):  # where files can be without a name
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
        assert not drafts


@pytest.mark.parametrize("lacking", ["O_TMPFILE", "link"])
def test_saving_where_files_cannot_be_without_a_name(tmp_path, monkeypatch, column_of, lacking):
    def refuse(*_, **__):
        raise PermissionError

    if lacking == "link":
        monkeypatch.setattr(os, "link", refuse)
    else:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    source([7]).save(tmp_path / "f")
    assert os.listdir(tmp_path) == ["f"] and column_of(ds.RecordDataset(tmp_path / "f")) == [7]


def test_every_flipped_byte_and_every_cut_names_the_file(tmp_path, lists_of, monkeypatch):
    monkeypatch.setattr(saver, "_BATCH_ROWS", 1)
    source([([1, 2], "a"), ([3], "bc")], "xy").save(tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    flips = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))
    ]
    for number, content in enumerate([*flips, *(whole[:n] for n in range(0, len(whole), 13))]):
        path = tmp_path / f"bad{number}"
        path.write_bytes(content)
        with pytest.raises(errors.DataError, match=path.name):
            lists_of(ds.open_dataset(path))


@pytest.mark.parametrize("batches", [[[2**60, 8, 0]], [[1, 2**60, 0]], [[-1, 8, 0]], "none"])
def test_an_absurd_index_is_refused(tmp_path, batches):
    schema = pa.schema([("x", pa.int8())], {"lodflow.version": "1"})
    with pa.ipc.new_file(tmp_path / "f", schema) as writer:
        index = json.dumps({"batches": batches})
        writer.write_batch(pa.record_batch([[]], schema=schema), {"lodflow.index": index})
    with pytest.raises(errors.DataError, match="damaged"):
        ds.RecordDataset(tmp_path / "f")


def test_checksums_are_as_documented(tmp_path):
    source([1, 2]).save(tmp_path / "f")
    content, reader = (tmp_path / "f").read_bytes(), pa.ipc.open_file(tmp_path / "f")
    index = json.loads(reader.get_batch_with_custom_metadata(1)[1][b"lodflow.index"])
    ((rows, size, checksum),) = index["batches"]
    assert (rows, checksum) == (2, zlib.crc32(content[:size]))
    assert int(index["seal"], 16) == zlib.crc32(
        content[size:].replace(index["seal"].encode(), b"0" * 8)
    )


@pytest.mark.parametrize("name", ["f", "f.mindrecord"])
def test_several_files_keep_the_order_and_belong_together(tmp_path, name, column_of):
    path = tmp_path / name
    source(range(10)).save(path, num_files=3)
    for opened in (path, f"{path}1"):
        assert column_of(ds.MindDataset(opened, shuffle=False)) == list(range(10))
    assert column_of(ds.RecordDataset([f"{path}1"])) == [4, 5, 6]
    assert column_of(ds.MindDataset(path, sampler=[9, 0, 5, 1, 8])) == [9, 0, 5, 1, 8]
    last = tmp_path / f"{name}2"
    earlier = last.read_bytes()
    source(range(1, 11)).save(path, num_files=3, overwrite=True)
    last.write_bytes(earlier)
    with pytest.raises(errors.DataError, match="different saves"):
        ds.MindDataset(path)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=f"{name}2"):
        ds.MindDataset(path)


def test_random_access_columns_and_pickling(tmp_path):
    source([(n, [n] * n) for n in range(5)], ["z", "a"]).save(tmp_path / "f")
    dataset = pickle.loads(pickle.dumps(ds.RecordDataset(tmp_path / "f")))
    assert [value.tolist() for value in dataset[-2]] == [3, [3, 3, 3]]
    assert dataset.get_col_names() == ["z", "a"]
    assert ds.MindDataset(tmp_path / "f").get_col_names() == ["a", "z"]
    with pytest.raises(IndexError, match="no row 5"):
        dataset[5]


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        ds.GeneratorDataset(lambda: (np.arange(n % 64) for n in range(rows)), "x").save(
            tmp_path / f"f{rows}"
        )
        tracemalloc.start()
        for _ in ds.RecordDataset(tmp_path / f"f{rows}", shuffle=True).batch(512):
            pass
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(100_000) < 1.2 * peak(30_000)


@pytest.mark.parametrize("other", [np.ones(2, "int32"), np.ones((2, 3))])
def test_an_empty_array_keeps_its_own_dtype_and_rank_or_fails(tmp_path, other):
    for rows in ([other, np.zeros(0)], [np.zeros(0), other]):
        with pytest.raises(errors.DataError, match="row 1, column 'x'"):
            ds.GeneratorDataset(rows, "x", shuffle=False).save(tmp_path / "f")
    ds.GeneratorDataset([([],), (other,)], "x", shuffle=False).save(tmp_path / "f")
