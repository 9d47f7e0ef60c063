"""CSV, TSV and JSON Lines as other programs write them, and as lodflow exports them."""

import csv
import json
import random
from math import nan

import numpy as np
import pytest

import lodflow.datasets as ds
from lodflow_core import errors
from lodflow_datasets.columns import measure_depths
from lodflow_datasets.values import to_nested_lists

CLEAN = {"text": ["a cat", "dog"], "score": [1234.5, 2.0]}
BIG = 2**53 + 1


def table(dataset):
    rows = list(dataset.create_tuple_iterator(output_numpy=True))
    names = dataset.get_col_names()
    return {name: [to_nested_lists(row[n]) for row in rows] for n, name in enumerate(names)}


@pytest.fixture
def read(tmp_path):
    def read(suffix, text, **options):
        (tmp_path / f"f.{suffix}").write_bytes(text.encode())
        return table(ds.open_dataset(tmp_path / f"f.{suffix}", **options))

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", "Report\ntext,score\na cat,1234.5\ndog,2\n"),
        ("csv", "Report,\n,\ntext,score\na cat,1234.5\ndog,2\n"),
        ("csv", "Pets, by score\n\ntext,score\na cat,1234.5\ndog,2\n"),
        ("csv", "Made by:,me\n# 2024\ntext,score\na cat,1234.5\ndog,2\n"),
        ("csv", "Pets, by score\n\ntext;score\na cat;1234,5\ndog;2\n"),
        ("csv", "sep=|\r\ntext|score\r\na cat|1234.5\r\ndog|2\r\n"),
        ("csv", "text;score\na cat;1.234,5\ndog;2,00\n"),
        ("csv", "text;score\na cat;1\xa0234,5\ndog;2\n"),
        ("csv", ",text,score\n7,a cat,1234.5\n3,dog,2.0\n"),
        ("csv", '"";"text";"score"\n"1";"a cat";1234,5\n"2";"dog";2\n'),
        ("csv", '"text","score"\n"a cat","1234.5"\n"dog","2"\n'),
        ("csv", "text,score\ra cat,1234.5\rdog,2\n"),
        ("tsv", "My pets\n\ntext\tscore\na cat\t1234.5\ndog\t2\n"),
        ("tsv", '"text"\t"score"\n"a cat"\t1234.5\n"dog"\t2\n'),
        ("tsv", 'My pets\n"text"\t"score"\n"1"\t"a cat"\t1234.5\n"2"\t"dog"\t2\n'),
        ("tsv", '""\t"text"\t"score"\n"1"\t"a cat"\t1234.5\n"2"\t"dog"\t2\n'),
        ("tsv", "text\tscore\n1\ta cat\t1234.5\n2\tdog\t2\n"),
        ("jsonl", '{"text":"a cat",\r"score":1234.5}\n{"id":1,"text":"dog","score":2}\n'),
    ],
)
def test_ordinary_files_read_like_the_clean_one(read, suffix, text):
    assert read(suffix, text) == CLEAN
    if suffix != "jsonl" and not text.startswith("Pets"):
        assert read(suffix, text, column_names=list(CLEAN)) == CLEAN


@pytest.mark.parametrize(
    ("suffix", "text", "expected"),
    [
        ("tsv", "a\nfirst\none\rtwo\n", {"a": ["first", "one\rtwo"]}),
        ("csv", "a,b\r\nx\ry,z\r\n", {"a": ["x\ry"], "b": ["z"]}),
        ("csv", 'a,b\r"x\ny",z\r', {"a": ["x\ny"], "b": ["z"]}),
        ("tsv", "a\nx\u2028y\x85z\n", {"a": ["x\u2028y\x85z"]}),
        ("tsv", '"a"\t"b"\n"x \\"y\\""\t"C:\\d"\n', {"a": ['x "y"'], "b": ["C:\\d"]}),
        ("tsv", '"a"\t"b"\n"p53"\t"12"\t1\n', {"row_name": ["p53"], "a": ["12"], "b": [1]}),
        ("tsv", 'a\tb\n"x ""y"""\t1\n"p\nq"\t2\n', {"a": ['x "y"', "p\nq"], "b": [1, 2]}),
        ("tsv", 'a\tb\n"x"\t"y"\n"p"\t"q"\n', {"a": ['"x"', '"p"'], "b": ['"y"', '"q"']}),
        ("tsv", 'a\tb\n"x\t1\ny"\t2\n', {"a": ['"x', 'y"'], "b": [1, 2]}),
        ("csv", "a,b\n'=1,''+2\n", {"a": ["'=1"], "b": ["''+2"]}),
        ("csv", "a;b\n1.000;0,5\n", {"a": [1000], "b": [0.5]}),
        ("csv", "a;b\n1.000;x,y\n", {"a": [1.0], "b": ["x,y"]}),
        (
            "csv",
            "a,b,c\n1,,NA\n,2.5,\nNA,,US\n",
            {"a": [1.0, nan, nan], "b": [nan, 2.5, nan], "c": ["NA", "", "US"]},
        ),
        ("csv", f"a,b\n{BIG},{2**64 - 1}\n-1,0\n", {"a": [BIG, -1], "b": [2**64 - 1, 0]}),
        (
            "jsonl",
            '{"a":1,"b":null,"c":[1]}\n{"a":null,"b":"x","c":null}',
            {"a": [1.0, nan], "b": ["", "x"], "c": [[1], []]},
        ),
        ("jsonl", '{"a":[1,null]}', {"a": [[1.0, nan]]}),
        ("jsonl", '{"a":1,"x":0}\n{"a":2}\n{"a":3}', {"a": [1, 2, 3]}),
        (
            "jsonl",
            '{"t":null,"s":[]}\n{"t":{"de":"x"},"s":[{"n":1},{"n":2}]}',
            {"t.de": ["", "x"], "s.n": [[], [1, 2]]},
        ),
        # As earlier releases exported them.
        (
            "csv",
            '"a","b","c"\n"1.10",0,"[1]"\n"=1",1,"[]"\n"12",2,"[]"\n',
            {"a": ["1.10", "=1", "12"], "b": [0, 1, 2], "c": [[1], [], []]},
        ),
        ("csv", '"a"\n"1e5"\n', {"a": ["1e5"]}),
    ],
)
def test_values(read, suffix, text, expected):
    assert repr(read(suffix, text)) == repr(expected)


def test_options_settle_what_the_file_does_not(read):
    assert read("tsv", 'a\n"x ""y"""\n', quoted=False) == {"a": ['"x ""y"""']}
    assert read("tsv", 'a\n"x"\n', quoted=True) == {"a": ["x"]}
    assert read("csv", "x;1,5\ny;2,5\n", column_names=["a", "b"])["b"] == [1.5, 2.5]
    assert read("tsv", "x\ry\t1\nz\t2\n", column_names=["a", "b"])["a"] == ["x\ry", "z"]
    assert read("jsonl", '{"t":{"a":1,"b":2},"c":3}', columns_list="t") == {"t.a": [1], "t.b": [2]}
    with pytest.raises(errors.DataError, match=r"line 3, column 'a'.*missing.*int32"):
        read("csv", "a,b\n1,x\n,y\n", column_types={"a": "int32"})
    with pytest.raises(errors.DataError, match=r"line 2, column 'a'.*decimal commas"):
        read("csv", "a;b\n0.5;x\n1,234;y\n")
    with pytest.raises(errors.DataError, match="too large"):
        read("csv", f"a\n{BIG}.0\n", column_types={"a": "int64"})


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "numbers", [[BIG, 0.5], [0.5, BIG], [BIG, None], [2**64 + 1, 1], [10**40, 1]]
)
def test_no_integer_is_rounded_and_both_fixes_work(read, suffix, numbers):
    if suffix == "csv":
        text = "a,b\n" + "".join(f"{n or ''},x\n" for n in numbers)
    else:
        text = "".join(json.dumps({"a": n}) + "\n" for n in numbers)
    with pytest.raises(errors.DataError, match=r"(?s)line \d, column 'a'.*'str'.*'float64'"):
        read(suffix, text)
    assert read(suffix, text, column_types={"a": "str"})["a"] == [str(n or "") for n in numbers]
    floats = read(suffix, text, column_types={"a": "float64"})["a"]
    np.testing.assert_array_equal(floats, [float(n or nan) for n in numbers])


@pytest.mark.parametrize("value", [[BIG, 0.5], [[BIG], [0.5]], [np.array([BIG]), np.ones(1)]])
def test_no_integer_in_a_list_is_rounded(value):
    with pytest.raises(errors.DataError, match=f"{BIG} would be rounded"):
        table(ds.GeneratorDataset([(value,)], "a"))


PIECES = [
    *"=+-@'\",;| \\1a\ufeff\u2060\uff1d",
    '""',
    "'\u2060",
    "[1]",
    "NA",
    "1.10",
    "true",
    "sep=",
]


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_exports_read_back_exactly_and_hold_no_formula(tmp_path, suffix, rounds=150):
    rng = random.Random(0)
    pieces = PIECES + list("\t\r\n") * (suffix == "csv")

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([1, 1, 2, 3, 5])))

    makers = [text, text, lambda: str(rng.randrange(3)), lambda: f"[{rng.randrange(3)}]"]
    makers += [lambda: rng.randrange(-2, 2), lambda: [text()], lambda: rng.random() < 0.5]
    for number in range(rounds):
        names = sorted({rng.choice([text(), *"ab01"]) for _ in range(rng.randint(1, 3))})
        count = rng.randint(1, 4)
        columns = {
            n: [make() for _ in range(count)] for n in names for make in [rng.choice(makers)]
        }
        rows, path = list(zip(*columns.values(), strict=True)), tmp_path / f"{number}.{suffix}"
        try:
            ds.GeneratorDataset(rows, names, shuffle=False).save(path)
        except errors.DataError as error:
            assert "blank line" in str(error)
            continue
        assert repr(table(ds.open_dataset(path))) == repr(columns), path.read_bytes()
        with open(path, encoding="utf-8", newline="") as file:
            cells = [c for row in csv.reader(file, delimiter=",\t"[suffix == "tsv"]) for c in row]
        assert all(c in ("-1", "-2") or not c.lstrip().startswith(tuple("=+-@")) for c in cells)


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_other_readers_see_text_of_digits_unchanged(tmp_path, suffix):
    rows = [("cat", "1"), ("dog", "0")]
    ds.GeneratorDataset(rows, ["text", "label"], shuffle=False).save(tmp_path / f"f.{suffix}")
    with open(tmp_path / f"f.{suffix}", encoding="utf-8", newline="") as file:
        seen = list(map(tuple, csv.reader(file, delimiter=",\t"[suffix == "tsv"])))
    assert seen == [("text", "label"), *rows]
    assert table(ds.open_dataset(tmp_path / f"f.{suffix}"))["label"] == ["1", "0"]


def test_a_plain_value_does_not_pass_for_the_field_of_an_object(read):
    with pytest.raises(errors.DataError, match=r"line 2, column 'a\.x': 5 stands where"):
        read("jsonl", '{"a": {"x": 1}}\n{"a": 5}\n')


@pytest.mark.parametrize("seed", range(30))
def test_the_pass_that_finds_types_finds_the_same_depths_as_the_rows(seed, tmp_path):
    rng = random.Random(seed)
    kinds = [[1, 2.5], [[1, 2], [3, 4], [5]], [[[1, 2]], [[3, 4]], [[1], [2, 3]], [[1], [2]]]]
    values = kinds[seed % 3] + [None] + [[]] * (seed % 3 > 0)
    lines = [json.dumps({"a": value}) for value in [values[0], *rng.choices(values, k=2)]]
    (tmp_path / "f.jsonl").write_text("\n".join(rng.sample(lines, 3)))
    dataset = ds.JSONLinesDataset(tmp_path / "f.jsonl")
    rows = dataset.create_tuple_iterator(output_numpy=True)
    assert dataset._node.depths() == measure_depths(["a"], rows)
