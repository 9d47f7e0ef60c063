"""Parquet and Arrow files as Hugging Face and pandas write them."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import lodflow.datasets as ds
from lodflow_core import errors


@pytest.fixture(params=[pa.parquet.write_table, pa.feather.write_feather])
def saved(request, tmp_path):
    def saved(columns, **options):
        request.param(pa.table(columns), tmp_path / "f")
        return ds.open_dataset(tmp_path / "f", **options)

    return saved


def test_structs_give_a_column_for_each_field(saved, lists_of):
    columns = {
        "translation": [{"de": "Katze", "en": "cat"}, None],
        "image": [{"bytes": b"\x89\0", "path": None}, {"bytes": b"", "path": "b.png"}],
        "answers": [{"start": [1, 5], "text": ["a", "b"]}, {"start": [], "text": []}],
        "spans": [[{"at": {"box": [1, 2]}}, {"at": {"box": [3, 4]}}], [{"at": {"box": [5, 6]}}]],
    }
    dataset = saved(columns)
    assert dict(
        zip(dataset.get_col_names(), zip(*lists_of(dataset), strict=True), strict=True)
    ) == {
        "translation.de": ("Katze", ""),
        "translation.en": ("cat", ""),
        "image.bytes": (b"\x89\0", b""),
        "image.path": ("", "b.png"),
        "answers.start": ([1, 5], []),
        "answers.text": (["a", "b"], []),
        "spans.at.box": ([[1, 2], [3, 4]], [[5, 6]]),
    }
    chosen = saved(columns, columns_list=["answers", "translation.en"])
    assert chosen.get_col_names() == ["answers.start", "answers.text", "translation.en"]
    assert [start.lod.tolist() for start, *_ in chosen.batch(1)] == [[[0, 2]], [[0, 0]]]


def test_nulls_are_nan_or_empty_where_the_type_allows(saved, lists_of):
    columns = {"x": pa.array([None, 1], pa.float32()), "ids": [[1], None], "n": [2**53 + 1, None]}
    rows = lists_of(saved(columns, columns_list=["x", "ids"]))
    assert repr(rows) == "[[nan, [1]], [1.0, []]]"
    with pytest.raises(errors.DataError, match=r"row 1, column 'n'.*null.*int64"):
        lists_of(saved(columns))


def test_list_views_may_overlap(tmp_path, column_of):
    views = pa.ListViewArray.from_arrays([2, 0, 1], [2, 3, 0], [1, 2, 3, 4])
    pa.feather.write_feather(pa.table({"a": views}), tmp_path / "f")
    assert column_of(ds.open_dataset(tmp_path / "f")) == [[3, 4], [1, 2, 3], []]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_permuted_tensors(saved, column_of, order):
    stored = np.arange(48).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=list(order))
    storage = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    dataset = saved({"a": pa.ExtensionArray.from_storage(kind, storage)})
    assert column_of(dataset) == [row.transpose(order).tolist() for row in stored]


def test_a_footer_that_claims_no_rows(tmp_path, column_of):
    path = tmp_path / "f.parquet"
    pa.parquet.write_table(pa.table({"a": range(37)}), path)
    # In Thrift: the field num_rows, 37 doubled, then the list of one row group.
    path.write_bytes(path.read_bytes().replace(b"\x16\x4a\x19\x1c", b"\x16\x00\x19\x1c", 1))
    assert pa.parquet.read_metadata(path).num_rows == 0
    assert column_of(ds.ParquetDataset(path)) == list(range(37))
