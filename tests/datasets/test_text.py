import gzip
import io
import itertools
import sys

import numpy as np
import pytest

import lodflow.datasets as ds
from lodflow_core import errors

DATA = 'a "cat\tentailment\n猫狗 dog a\tneutral\n'
WORDS, LABELS = '[UNK]\na\n"cat\n猫狗\n', "neutral\nentailment\n"
ROWS = [[[1, 2], 1], [[3, 0, 1], 0]]
VARIANTS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "blank lines at the end": lambda text: (text + "\r\n\n").encode(),
    "spaces": lambda text: text.replace("\t", " \t ").replace("\n", "  \n").encode(),
    "trailing tab": lambda text: text.replace("\n", "\t\n").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode()),
}


def features(**vocabularies):
    words = vocabularies.get("words", {"a": 1, b'"cat': 2, "猫狗": 3})
    labels = vocabularies.get("labels", {b"neutral": 0, "entailment": 1})
    text = ds.TextColumn("text", 0, vocab_dict=words)
    return ds.FeatureColumns([text, ds.LabelColumn("label", labels)])


@pytest.fixture
def build(tmp_path):
    def build(content, columns=None, **options):
        (tmp_path / "train.tsv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        options = {"data_file": tmp_path / "train.tsv", "repeat": False, **options}
        return (columns or features()).build_dataset("train", use_gz=False, **options)

    return build


@pytest.mark.parametrize("variant", [*VARIANTS, "gbk", "utf-16"])
def test_variants_read_like_the_clean_file(tmp_path, build, lists_of, variant):
    encode = VARIANTS.get(variant, lambda text: text.encode(variant))
    encoding = None if variant in VARIANTS else variant
    (tmp_path / "words").write_bytes(encode(WORDS))
    (tmp_path / "labels").write_bytes(encode(LABELS))
    columns = ds.FeatureColumns(
        [
            ds.TextColumn("text", 0, tmp_path / "words", encoding=encoding),
            ds.LabelColumn("label", vocab_file=tmp_path / "labels", encoding=encoding),
        ]
    )
    assert lists_of(build(encode(DATA), columns, encoding=encoding)) == ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (DATA + "\na\tentailmnt\r\n", ["line 4", "'label'", "'entailmnt'", "mean 'entailment'"]),
        (DATA + "a cat\n", ["line 3", "1 field", "'label' is missing", "'a cat'"]),
        (DATA + "a\tneutral\tmore\n", ["line 3", "3 fields", "'more'"]),
        ("sentence\tgold\n" + DATA, ["line 1", "'gold'", "header=True"]),
        (DATA + "text\tlabel\n" + DATA, ["line 3", "like a header"]),
        (DATA.encode("gbk"), ["line 2", "encoding='gbk'"]),
        ("a\tneutral\n".encode("utf-16-le"), ["line 1", "encoding='utf-16-le'"]),
        (gzip.compress(DATA.encode(), mtime=0)[:-9], ["truncated"]),  # the bytes are the test id
    ],
)
def test_bad_lines_are_named_through_a_reader_thread(build, content, words):
    with pytest.raises(errors.DataError) as caught:
        list(build(content).padded_batch(2).buffered())
    assert all(word in str(caught.value) for word in ["train.tsv", *words]), caught.value


def test_headers(build, lists_of):
    assert lists_of(build("Text\tLabel\n" + DATA)) == ROWS
    assert lists_of(build("sentence\tlabel\n" + DATA)) == ROWS
    assert lists_of(build("sentence\tgold\n" + DATA, header=True)) == ROWS


def test_other_columns_and_tokenizers(build, lists_of):
    def tokenizer(text):
        return [7, *text.decode(), text]

    text = ds.TextColumn("t", 0, vocab_dict={b"a\r\n": 1, "ab": 2}, tokenizer=tokenizer)
    columns = [text, ds.TextIDColumn("i"), ds.LabelColumn("l"), ds.RawBytesColumn("r")]
    dataset = build("ab\t4  5\t -3\tx y\r\n\t\t0\t\n", ds.FeatureColumns(columns))
    assert lists_of(dataset) == [[[7, 1, 0, 2], [4, 5], -3, b"x y"], [[7, 0], [], 0, b""]]
    with pytest.raises(errors.DataError, match="line 1, column 'i': 'x' is not an id"):
        lists_of(build("a\t4 x\t1\t\n", ds.FeatureColumns(columns)))


def test_a_folder_is_interleaved_and_endless(tmp_path):
    (tmp_path / "a").write_text("1\n2\n3\n")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"10\n"))
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    dataset = ds.FeatureColumns([ds.LabelColumn("n")]).build_dataset("d", data_dir=tmp_path)
    assert [int(n) for (n,) in itertools.islice(dataset, 6)] == [1, 10, 2, 3, 1, 10]


def test_propellers_calls(build, lists_of):
    dataset = build(DATA).map(lambda text, label: (text, text * 0, label)).filter(lambda *row: True)
    assert lists_of(dataset.padded_batch(2, (9, 8, 0))) == [
        [[[1, 2, 9], [3, 0, 1]], [[0, 0, 8], [0, 0, 0]], [1, 0]]
    ]
    assert lists_of(build(DATA).padded_batch(1, max_seqlen=2))[1] == [[[3, 0]], [0]]
    assert lists_of(build(DATA).chain(build(DATA)).repeat(2).shard(2, 1).take()) == ROWS[1:]
    assert [x.lod.tolist() for x, _ in build(DATA).batch(1)] == [[[0, 2]], [[0, 3]]]
    assert lists_of(ds.FeatureDataset.from_list([[1, [2]], [3, [4]]]).batch(2)) == [
        [[1, 3], [[2], [4]]]
    ]


def test_data_shapes_and_types(build):
    dataset = build(DATA).padded_batch(2)
    assert (dataset.data_shapes, dataset.data_types) == ([(2, 3), (2,)], ["int64", "int64"])
    dataset.data_shapes, dataset.data_types = ([-1, -1], [-1, 1]), ("int32", "float32")
    assert [value.dtype for value in next(iter(dataset))] == [np.int32, np.float32]
    dataset.data_shapes = [-1, 5], [-1]
    with pytest.raises(errors.DataError, match=r"column 'text'.*data_shapes"):
        next(iter(dataset))


def test_standard_input_loses_no_row_to_a_preview(monkeypatch, lists_of):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(VARIANTS["crlf"](DATA))))
    dataset = features().build_dataset_from_stdin("predict").map(lambda *row: row)
    assert dataset.data_types == ["int64", "int64"]
    assert lists_of(dataset) == ROWS


def test_an_endless_dataset_resumes_without_parsing_earlier_epochs(build):
    parsed = []
    text = ds.TextColumn("t", 0, vocab_dict={}, tokenizer=lambda raw: parsed.append(raw) or [])
    columns = ds.FeatureColumns([text, ds.LabelColumn("n")])
    dataset = build("".join(f"a\t{n}\n" for n in range(9)), columns, shuffle=True, repeat=True)
    first, second = dataset.create_tuple_iterator(), dataset.create_tuple_iterator()
    list(itertools.islice(first, 40))
    second.load_state_dict(first.state_dict())
    expected = [next(first)[1].item() for _ in range(12)]
    parsed.clear()
    assert [next(second)[1].item() for _ in range(12)] == expected
    assert len(parsed) == 18


def test_a_list_from_map_is_a_row_and_start_gives_tensors(build):
    dataset = build(DATA).map(lambda text, label: [len(text), int(label)]).padded_batch(2)
    assert [[x.numpy().tolist() for x in row] for row in dataset.start()] == [[[2, 3], [1, 0]]]
    with pytest.raises(errors.DataError, match="returned None"):
        list(build(DATA).map(lambda *row: None))


def test_an_error_in_a_users_column_keeps_its_type_and_gains_the_line(build):
    class Tag(ds.Column):
        def __init__(self, name):
            self.name, self.vocab = name, {b"a": 1}

        def raw_to_instance(self, raw):
            return self.vocab[raw]

    with pytest.raises(KeyError) as caught:
        list(build("a\nb\n", ds.FeatureColumns([Tag("tag")])).buffered())
    assert "train.tsv, line 2, column 'tag'" in caught.value.__notes__[0]


def vocabulary(tmp_path, text, **options):
    (tmp_path / "vocab.txt").write_bytes(text.encode())
    return ds.TextColumn("t", 0, tmp_path / "vocab.txt", **options).vocab


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("has_ids", [False, True])
def test_white_space_is_an_entry_of_a_vocabulary(tmp_path, end, has_ids):
    entries = ["[UNK]", *" \t\v\f\x1c\x85\xa0\u2028\u2029\u3000\ufeff", "  ", "a\rb", "##\u2028"]
    text = "".join(f"{e}\t{n}{end}" if has_ids else e + end for n, e in enumerate(entries))
    assert vocabulary(tmp_path, text) == {e.encode(): n for n, e in enumerate(entries)}


def test_empty_lines_of_a_vocabulary(tmp_path):
    assert vocabulary(tmp_path, "[CLS]\n[SEP]\n\na\n\n") == {b"[CLS]": 0, b"[SEP]": 1, b"a": 3}
    assert vocabulary(tmp_path, "a\t0\n\nb\t1\n\nc\t3\n") == {b"a": 0, b"b": 1, b"c": 3}
    assert vocabulary(tmp_path, "a\n\nb\n") == {b"a": 0, b"b": 1}
    assert vocabulary(tmp_path, "a\n \nb\n") == {b"a": 0, b" ": 1, b"b": 2}
    assert ds.LabelColumn("l", vocab_file=tmp_path / "vocab.txt").vocab == {b"a": 0, b"b": 1}


def test_a_vocabulary_does_not_borrow_the_encoding_of_the_data(build, lists_of):
    words = {"猫狗".encode("gbk"): 3}
    with pytest.raises(errors.DataError, match="give the column the vocabulary's encoding"):
        build(DATA.encode("gbk"), features(words=words), encoding="gbk")
    columns = ds.FeatureColumns([ds.TextColumn("t", 0, vocab_dict=words, encoding="gbk")])
    assert lists_of(build("猫狗 a\n".encode("gbk"), columns, encoding="gbk")) == [[[3, 0]]]


@pytest.mark.parametrize(
    "content",
    [
        "\n" + DATA.replace("\n", "\n \r\n\n"),
        DATA.replace("a ", "a\r"),
        '"text"\t"label"\n"a \\"cat"\t"entailment"\n"猫狗 dog a"\t"neutral"\n',
        '"text"\t"label"\n"1"\t"a ""cat"\t"entailment"\n"2"\t"猫狗 dog a"\t"neutral"\n',
        '"a \\"cat"\t"entailment"\n"猫狗 dog a"\t"neutral"\n',
    ],
)
def test_blank_lines_stray_crs_and_rs_quotes(build, lists_of, content):
    assert lists_of(build(content)) == ROWS


def test_a_quoted_sentence_keeps_its_quotes(build, lists_of):
    columns = ds.FeatureColumns([ds.RawBytesColumn("t"), ds.LabelColumn("n")])
    assert lists_of(build('"a"\t1\nb\t0\n', columns)) == [[b'"a"', 1], [b"b", 0]]


def test_a_resume_refuses_another_file_of_the_same_size(build):
    first = build(DATA).create_tuple_iterator()
    next(first)
    state = first.state_dict()
    with pytest.raises(errors.LodflowError, match="data"):
        build(DATA.replace("dog", "hog")).create_tuple_iterator().load_state_dict(state)
