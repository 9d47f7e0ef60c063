import gzip

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import lodflow.datasets as ds
from lodflow_core import errors

ROWS = [['say "hi", 猫', 1, 0.5, [1, 2]], ["007", -2, 3.0, []]]
SAMPLES = {
    "csv": 'text,n,score,ids\n"say ""hi"", 猫",1,0.5,"[1,2]"\n007,-2,3,[]\n',
    "tsv": 'text\tn\tscore\tids\nsay "hi", 猫\t1\t0.5\t[1,2]\n007\t-2\t3\t[]\n',
    "jsonl": '{"text":"say \\"hi\\", 猫","n":1,"score":0.5,"ids":[1,2]}\n'
    '{"n":-2,"text":"007","score":3,"ids":[]}\n',
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("kind", SAMPLES)
def test_ordinary_variants(write, lists_of, rows_of, kind):
    text = SAMPLES[kind]
    for content in [
        text,
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.replace("\n", "\r")[:-1],
        "\n" + text.replace("\n", "\n\n"),
        gzip.compress(text.encode(), mtime=0),
    ]:
        assert lists_of(ds.open_dataset(write(f"f.{kind}", content))) == ROWS
    for encoding in ("utf-16", "gbk"):
        path = write(f"f.{kind}", text.replace("猫", "猫狗").encode(encoding))
        with pytest.raises(errors.DataError, match=f"(?s)line [12]: the byte.*'{encoding}'"):
            lists_of(ds.open_dataset(path))
        dataset = ds.open_dataset(write(path.name, text.encode(encoding)), encoding=encoding)
        assert lists_of(dataset) == ROWS
    assert [value.dtype.name for value in rows_of(dataset)[1][1:]] == ["int64", "float64", "int64"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("f.csv", "a|b\n1|2\n", r"field_delim='\|'"),
        ("f.tsv", "a,b\n1,2\n", "field_delim=','"),
        ("f.csv", "text\nhello, you\nbye, now\n", "skip_lines"),
        ("f.csv", "word,,\na,b,c\nx,y,z\n", "skip_lines"),
        ("f.csv", "a,a\n1,2\n", "'a' stands twice"),
        ("f.csv", "1,2\n3,4\n", "look like data"),
        ("f.tsv", "a cat\t1\na dog\t0\n", "look like data"),
        ("f.tsv", "a\tyes\nb\tno\nc\tyes\nd\tyes\n", "look like data"),
        ("f.tsv", "a\tb\nx\ty\na\tb\nx\ty\n", "line 3 repeats the header"),
        ("f.csv", 'a,b\n1,"x\n2,y\n', "line 2: a quoted field"),
        ("f.csv", 'a,b\n1,"x\ny"\n2\n', "line 4 has 1 field"),
        ("f.csv", "a,b\n1,x\n2,y\nN/A,z\n", "line 4, column 'a': 'N/A'"),
        ("f.tsv", "a\tb\n1,5\tx\n2,5\ty\n", "line 2, column 'a': '1,5'"),
        ("f.csv", "", "empty"),
        ("f.jsonl", '{"a":1}\n{"a":\n', "line 2 is not a JSON object"),
        ("f.jsonl", '[{"a":1}]', "begins an array"),
        ("f.jsonl", '{"label":1}\n{"Label":1}', "lacks the key 'label'(.|\n)*mean 'Label'"),
        ("f.jsonl", '{"a":1,"a":2}', "'a' stands twice"),
        ("f.jsonl", '{"a":true}\n{"a":null}', "line 2, column 'a'.*missing"),
        ("f.jsonl", '{"a":1}\n{"a":"1"}', "line 2, column 'a'.*is str"),
        ("f.jsonl", '{"a":1}\n{"a":[]}', "line 2, column 'a'"),
        ("f.jsonl", '{"a":[]}\n{"a":1}', "line 2, column 'a'"),
        ("f.jsonl", '{"a":[99999999999999999999999]}', "64 bits"),
        pytest.param("f.jsonl", '{"a":' + "[" * 10**5, "too deeply", id="deep"),
        pytest.param("f.jsonl", '{"a":' + "[" * 40 + "]" * 40 + "}", "32 deep", id="nested"),
        ("f.parquet", "PAR1 and no more", "damaged"),
        ("f.bin", "what is this", "file_type="),
    ],
)
def test_bad_files_are_refused_with_the_cause(write, name, content, words):
    with pytest.raises(errors.DataError, match=words) as caught:
        list(ds.open_dataset(write(name, content)))
    assert name in str(caught.value)


@pytest.mark.parametrize("mark", [";", "\t", ", "])
def test_csv_with_another_separator(write, lists_of, mark):
    path = write("f.csv", f'a{mark}b\n1{mark}"x, y"\n')
    assert lists_of(ds.open_dataset(path)) == [[1, "x, y"]]


def test_csv_with_mindspores_arguments(write, lists_of, rows_of):
    path = write("f.csv", "1;;x\n02;2.5;\n")
    names = ["a", "b", "c"]
    assert lists_of(ds.CSVDataset(path, ";", None, names, shuffle=False))[1] == ["02", "2.5", ""]
    typed = ds.CSVDataset(path, ";", [0, 9.0, "-"], names, shuffle=False)
    assert lists_of(typed) == [[1, 9.0, "x"], [2, 2.5, "-"]]
    assert [value.dtype.name for value in rows_of(typed)[0][:2]] == ["int32", "float32"]


def test_several_files_are_matched_by_column_name(write, lists_of):
    paths = [write("1.tsv", "a\tb\n1\t2\n"), write("2.tsv", "b\ta\n4\t3\n")]
    assert lists_of(ds.TSVDataset(paths, "a", column_types={"a": "int8"})) == [[1], [3]]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl.gz", "parquet", "arrow"])
def test_every_format_gives_back_what_was_saved(tmp_path, lists_of, suffix):
    rows = [(*row, [[1], [2, 3]], True, ["a", "b"]) for row in ROWS]
    dataset = ds.GeneratorDataset(rows, list("abcdefg"), shuffle=False)
    dataset.save(tmp_path / f"f.{suffix}")
    assert lists_of(ds.open_dataset(tmp_path / f"f.{suffix}")) == lists_of(dataset)


@pytest.mark.parametrize(("name", "value"), [("f.tsv", "a\tb"), ("f.tsv", " "), ("f.jsonl", b"a")])
def test_text_formats_refuse_what_they_would_change(tmp_path, name, value):
    with pytest.raises(errors.DataError, match="row 0, column 'x'"):
        ds.GeneratorDataset([value], "x").save(tmp_path / name)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize("writer", [pa.parquet.write_table, pa.feather.write_feather, write_stream])
def test_files_of_other_programs(tmp_path, lists_of, writer):
    table = pa.table(
        {
            "ids": pa.array([[1, 2], [], [3]], pa.list_(pa.int16())),
            "boxes": [[[1, 2]], [], [[3, 4], [5, 6]]],
            "document": [[["a"], ["b", "c"]], [[]], []],
            "vector": pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
            "label": pa.array(["x", "y", "x"]).dictionary_encode(),
            "when": pa.array([1, 2, 3], pa.timestamp("s")),
            "gap": [[1], [2], [3, None]],
        }
    )
    path = tmp_path / "f"
    writer(table, path)
    dataset = ds.open_dataset(path, columns_list=table.column_names[:5])
    ((ids, boxes, document, vector, label),) = dataset.batch(3)
    assert (ids.tolist(), ids.dtype) == ([[1, 2], [], [3]], np.int16)
    assert (boxes.shape, boxes.lod.tolist()) == ((3, 2), [[0, 1, 1, 3]])
    assert document.tolist() == table["document"].to_pylist()
    assert (vector.shape, vector.lod, label.tolist()) == ((3, 2), None, ["x", "y", "x"])
    assert lists_of(dataset.skip(2).project("ids")) == [[[3]]]
    with pytest.raises(errors.DataError, match=r"column 'when'.*timestamp"):
        lists_of(ds.open_dataset(path))
    with pytest.raises(errors.DataError, match=r"row 2, column 'gap'.*null"):
        lists_of(ds.open_dataset(path, columns_list="gap"))


def test_headers_of_numbers(write):
    for header in ("land,2020,2021,2022", "label,0,1,2"):
        dataset = ds.CSVDataset(write("f.csv", f"{header}\nx,0,1,5\ny,0,1,5\n"))
        assert dataset.get_col_names() == header.split(",")
    assert ds.CSVDataset(write("f.csv", "0,1\n0,0\n"), header=True).get_col_names() == ["0", "1"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow", "list", "concat"])
def test_a_column_that_varies_late_has_a_lod_in_every_batch(tmp_path, kind):
    rows = [([1] * (1 + n // 1100), [[1, 2]] * (1 + n // 1100), [n, n]) for n in range(1200)]
    dataset = ds.GeneratorDataset(rows, ["a", "b", "fixed"], shuffle=False)
    if kind == "list":
        dataset = ds.Dataset.from_list(rows)
    elif kind == "concat":
        dataset = ds.GeneratorDataset(rows[:300], dataset.get_col_names()) + dataset
    elif kind == "arrow":
        table = pa.table(list(map(list, zip(*rows, strict=True))), dataset.get_col_names())
        pyarrow.feather.write_feather(table, tmp_path / "f")
        dataset = ds.open_dataset(tmp_path / "f")
    else:
        dataset.save(tmp_path / f"f.{kind}")
        dataset = ds.open_dataset(tmp_path / f"f.{kind}")
    for a, b, fixed in dataset.batch(100).create_tuple_iterator():
        assert a.lod.depth == b.lod.depth == 1 and b.shape[1:] == (2,) and fixed.shape == (100, 2)


def test_no_flipped_bit_changes_our_parquet_files(tmp_path, write, lists_of):
    rows = [[list(range(n)), n] for n in range(5)]
    ds.GeneratorDataset(rows, ["a", "b"], shuffle=False).save(tmp_path / "f.parquet")
    content = (tmp_path / "f.parquet").read_bytes()
    for place in range(len(content)):
        changed = bytearray(content)
        changed[place] ^= 2
        try:
            dataset = ds.open_dataset(write(f"{place}.parquet", changed))
            assert lists_of(dataset) == rows and dataset.get_col_names() == ["a", "b"]
        except errors.DataError as error:
            assert f"{place}.parquet" in str(error)
    table = pyarrow.parquet.read_table(tmp_path / "f.parquet")
    copied = pyarrow.parquet.read_metadata(tmp_path / "f.parquet").metadata[b"lodflow.crc32"]
    table = table.replace_schema_metadata({b"lodflow.crc32": copied})
    pyarrow.parquet.write_table(table.slice(1), tmp_path / "g.parquet")
    assert lists_of(ds.ParquetDataset(tmp_path / "g.parquet")) == rows[1:]


def test_joined_files_empty_rows_and_quoted_separators(write, lists_of):
    assert lists_of(ds.open_dataset(write("f.jsonl", '\ufeff{"a":1}\n' * 2))) == [[1], [1]]
    assert lists_of(ds.open_dataset(write("f.csv", 'a;"b,c"\nx;y\n'))) == [["x", "y"]]
    path = write("f.csv", "a,b\n1,2\n,\n")
    assert lists_of(ds.open_dataset(path)) == [[1, 2]]
    assert lists_of(ds.CSVDataset(path, column_defaults=[7, 8], shuffle=False)) == [[1, 2], [7, 8]]


@pytest.mark.parametrize("options", [{}, {"column_types": {"a": "int32"}}])
def test_an_empty_list_fits_among_lists_of_lists(tmp_path, write, lists_of, options):
    text = '{"a":[]}\n{"a":[[1,2]]}\n{"a":[[1,2],[3,4]]}\n{"a":[]}\n'
    dataset = ds.JSONLinesDataset(write("f.jsonl", text), **options)
    dataset.save(tmp_path / "f")
    for source in dataset, ds.RecordDataset(tmp_path / "f"):
        ((batch,),) = source.batch(4)
        assert batch.shape == (3, 2) and batch.lod.tolist() == [[0, 0, 1, 3, 3]]
