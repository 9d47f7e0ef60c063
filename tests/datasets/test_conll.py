import gzip
import json

import pytest

import lodflow.datasets as ds
from lodflow import cli, errors

EXPECTED = [
    (["#", "Ada", "#win", "1"], ["O", "B-PER", "O", "O"]),
    (["#lodflow", "I"], ["B-creative-work", "O"]),
]
LAYOUTS = {
    "two columns": ("", "{word} {tag}"),
    "wnut": ("", "{word}\t{tag}"),
    "quoted": ("", '"{word}"\t"{tag}"'),
    "tags first": ("", "{tag}\t{word}"),
    "conll-2003": ("-DOCSTART- -X- -X- O\n\n", "{word} NNP B-NP {tag}"),
    "comments": ("# sent_id = 1\n# newdoc\n", "{word} _ _ {tag}"),
    "short comments": ("# newdoc\n# 17\n", "{word} {tag}"),
    "multiconer": ("# id 5b\tdomain=en\n", "{word} _ _ {tag}"),
    "universal ner": ("# text = a\tb\n", "{at}\t{word}\t{tag}\t-\tann{at}"),
}
FORMS = {
    "plain": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final line end": str.rstrip,
    "more blank lines": lambda text: "\n" + text.replace("\n\n", "\n\t\n \n\n"),
    "trailing space": lambda text: text.replace("\n", " \n"),
}


def read(dataset):
    rows = dataset.create_tuple_iterator(output_numpy=True)
    return [tuple(column.tolist() for column in row) for row in rows]


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.conll"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def text_of(layout):
    head, line = LAYOUTS[layout]
    return "".join(
        head
        + "".join(
            line.format(at=at, word=word, tag=tag) + "\n"
            for at, (word, tag) in enumerate(zip(*sentence, strict=True), 1)
        )
        + "\n"
        for sentence in EXPECTED
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sentences(file, layout, form):
    dataset = ds.CoNLLDataset(file(FORMS[form](text_of(layout))))
    assert read(dataset) == EXPECTED and dataset.get_dataset_size() == 2


def test_conllu_gives_words_with_their_parts_of_speech(file):
    rows = ["1-2|du|_|_|_", "1|de|de|ADP|P", "2|le|le|DET|D", "2.1|x|x|X|X", "3|10 000|_|NUM|N"]
    path = file("# a\n" + "".join(row.replace("|", "\t") + "\t_" * 5 + "\n" for row in rows))
    assert read(ds.CoNLLDataset(path)) == [(["de", "le", "10 000"], ["ADP", "DET", "NUM"])]
    assert read(ds.CoNLLDataset(path, ["tags"], tag_column=-6)) == [(["P", "D", "N"],)]


def test_files_keep_their_own_layouts_and_sentences(file):
    first = file("word\ttag\na\u00a0b\t\tO\nlong\tO", "a.bio")
    paths = [first, file("", "b.bio"), file(text_of("universal ner"))]
    dataset = ds.CoNLLDataset(paths)
    assert read(dataset) == [(["a\u00a0b", "long"], ["O", "O"]), *EXPECTED]
    assert read(dataset.skip(2)) == EXPECTED[1:]
    words, _ = next(iter(dataset.batch(3).create_tuple_iterator(output_numpy=True)))
    assert words.lod.lengths().tolist() == [2, 4, 2]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a B-X B-Y\nb O I-Y\n", "tag_column=", {"tag_column": 1}, (["a", "b"], ["B-X", "O"])),
        ("a DT det\nb NN root\n", "'DT', 'NN'", {"tag_column": 1}, (["a", "b"], ["DT", "NN"])),
        ("d a O\nd b O\nd c O\n", "word_column=", {"word_column": 1}, ([*"abc"], [*"OOO"])),
        ("My data\nb B-X\n", "title", {"tag_column": 1}, (["My", "b"], ["data", "B-X"])),
        ("a\nb\n", "no tags", {"columns_list": ["words"]}, (["a", "b"],)),
    ],
)
def test_a_doubt_is_an_error_that_names_its_option(file, text, message, options, expected):
    with pytest.raises(errors.DataError, match=message):
        ds.CoNLLDataset(file(text))
    assert read(ds.CoNLLDataset(file(text), **options)) == [expected]


def test_a_bad_line_or_column_is_named(file):
    with pytest.raises(errors.DataError, match="line 3 has 3 columns, but most lines have 2"):
        read(ds.CoNLLDataset(file("a O\nb O\nNew York B-LOC\n")))
    with pytest.raises(errors.DataError, match="no column 2"):
        ds.CoNLLDataset(file("a O\n"), tag_column=2)


@pytest.mark.parametrize("suffix", ["conll", "conllu", "iob", "IOB2", "bio", "iob2.gz"])
def test_the_command_line_knows_the_suffixes(file, tmp_path, capsys, suffix):
    data = text_of("conll-2003").encode()
    path = str(file(gzip.compress(data) if suffix.endswith("gz") else data, f"a.{suffix}"))
    assert cli.main(["inspect", path]) == 0 and "conll" in capsys.readouterr().out
    assert cli.main(["convert", path, str(tmp_path / "a.jsonl"), "--tag-column", "1"]) == 0
    last = (tmp_path / "a.jsonl").read_text().splitlines()[-1]
    assert json.loads(last) == {"words": ["#lodflow", "I"], "tags": ["NNP", "NNP"]}
    with pytest.raises(errors.ArgumentError, match="not written"):
        ds.open_dataset(path).save(tmp_path / f"b.{suffix}")


def test_tags_with_underscores_are_told_from_other_columns(tmp_path):
    (path := tmp_path / "a.conll").write_text("Ada NNP B_PER\nKing NNP I_PER\nleft VBD O\n")
    (row,) = ds.CoNLLDataset(path).create_dict_iterator(output_numpy=True)
    assert row["tags"].tolist() == ["B_PER", "I_PER", "O"]


def test_words_that_are_numbers_do_not_number_the_rows(file):
    path = file("1 CD B-N\n1999 CD B-N\n7 CD O\n\n42 CD B-N\nkg NN O\n")
    assert [words for words, _ in read(ds.CoNLLDataset(path))] == [["1", "1999", "7"], ["42", "kg"]]
