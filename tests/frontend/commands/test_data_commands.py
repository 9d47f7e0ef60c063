import itertools
import subprocess
import sys

import pytest

import lodflow.datasets as ds
from lodflow.cli import main

TEXT = "".join(f'{{"ids":{list(range(1, n + 2))},"name":"row {n}"}}\n' for n in (0, 2, 2, 29))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(TEXT.replace(", ", ","))
    return tmp_path


def test_a_tour_of_all_formats_changes_nothing(folder):
    names = ["a.jsonl", "b.record", "c.mindrecord", "d.parquet", "e.csv", "f.tsv.gz", "g.jsonl"]
    for source, target in itertools.pairwise(names):
        assert main(["convert", source, target]) == 0
    assert (folder / "g.jsonl").read_text() == (folder / "a.jsonl").read_text()


@pytest.mark.parametrize("name", ["a.jsonl", "b.record"])
def test_inspect_shows_schema_rows_and_lengths(folder, capsys, name):
    main(["convert", "a.jsonl", "b.record"])
    assert main(["inspect", name]) == 0
    lines = [line.split()[:5] for line in capsys.readouterr().out.splitlines()]
    assert ["Rows", "4"] in lines and ["ids", "int64[*]", "1", "9.2", "30"] in lines
    bars = [line[:2] for line in lines]
    assert ["1-3", "3"] in bars and ["4-6", "0"] in bars and ["28-30", "1"] in bars
    assert (["Checksums", "2", "verified"] in lines) == (name == "b.record")


def test_inspect_finds_a_flipped_bit(folder, capsys):
    main(["convert", "a.jsonl", "b.record"])
    content = (folder / "b.record").read_bytes()
    (folder / "b.record").write_bytes(content.replace(b"row 29", b"row 28"))
    assert main(["inspect", "b.record"]) == 1
    assert "b.record is damaged or truncated: the checksum of batch 0" in capsys.readouterr().err


def test_names_are_shown_as_text(folder, capsys):
    ds.GeneratorDataset([([1], 2), ([], 3)], ["[/bold]:smile:", "\x1b[2J"]).save("[red]")
    assert main(["inspect", "[red]"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("[/bold]:smile:") == 2 and "[red]" in shown and "\x1b" not in shown


def test_convert_keeps_files_and_takes_reading_options(folder, capsys):
    (folder / "t.txt").write_bytes("标题\n1;猫\n".encode("gbk"))
    options = ["--from=csv", "--encoding=gbk", "--delimiter=;", "--skip-lines=1", "--names=n,w"]
    assert main(["convert", "t.txt", "a.jsonl", *options]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(["convert", "t.txt", "a.jsonl", *options, "--text=n", "--overwrite"]) == 0
    assert (folder / "a.jsonl").read_text("utf-8") == '{"n":"1","w":"猫"}\n'
    assert main(["inspect", "a.jsonl", "--delimiter=;"]) == 1
    assert "no meaning" in capsys.readouterr().err


def test_convert_draws_a_progress_bar_on_a_terminal(folder, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["convert", "a.jsonl", "b.parquet"]) == 0
    assert "4/4" in capsys.readouterr().err


def test_the_commands_import_nothing_heavy():
    script = (
        "import sys, lodflow.commands.convert, lodflow.commands.inspect\n"
        "print([name for name in ('pyarrow', 'rich') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_header_that_looks_like_data_needs_the_option(folder, capsys):
    (folder / "n.csv").write_text("0,1\n5,6\n")
    assert main(["inspect", "n.csv"]) == 1 and "--header" in capsys.readouterr().err
    assert main(["inspect", "n.csv", "--header"]) == 0


def test_convert_names_the_keys_that_it_leaves_out(folder, capsys):
    (folder / "k.jsonl").write_text('{"a":1}\n{"a":2,"note":"x"}\n{"a":3}\n')
    assert main(["convert", "k.jsonl", "k.csv"]) == 0 and "'note'" in capsys.readouterr().out
    assert main(["convert", "k.jsonl", "k.tsv", "--columns=a,note"]) == 0
    assert (folder / "k.tsv").read_text() == "a\tnote\n1\t\n2\tx\n3\t\n"
