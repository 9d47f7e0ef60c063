"""Which files a name stands for, and which a save under that name replaces."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

import lodflow.datasets as ds
from lodflow import errors

SUFFIXES = ["record", "mindrecord", "parquet", "csv", "tsv.gz", "jsonl"]
ROWS = list(range(12))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, num_files=1, first=0, **options):
    rows = ds.GeneratorDataset([(first + n,) for n in ROWS], ["a"], shuffle=False)
    rows.save(name, num_files, **options)


def read(name, file_type=None):
    return [int(row[0].item()) for row in ds.open_dataset(name, file_type)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_shard_opens_all_and_a_missing_one_is_named(suffix):
    save(f"d.{suffix}", 12)
    assert [read(f"d.{suffix}{end}") for end in ("", 0, 1, 11)] == [ROWS] * 4
    os.remove(f"d.{suffix}11")
    with pytest.raises(errors.MissingFileError, match=f"d.{suffix}11 does not exist"):
        read(f"d.{suffix}0")


def test_a_list_opens_only_what_it_names():
    save("d.csv", 2)
    assert len(ds.CSVDataset(["d.csv1"])) == 6 and len(ds.CSVDataset("d.csv1")) == 12


def test_a_name_without_a_suffix_may_end_in_a_digit():
    save("part1", 2, file_type="csv")
    assert read("part11", "csv") == ROWS


def test_shards_without_their_manifest_are_known_by_name():
    save("d.csv", 3)
    os.remove(".d.csv.shards")
    assert read("d.csv2") == ROWS
    save("d.csv", 2, overwrite=True)
    assert sorted(os.listdir()) == [".d.csv.shards", "d.csv0", "d.csv1"]


def test_other_files_are_neither_read_nor_removed():
    save("data.csv", 2)
    others = ["data0.csv", "data1.csv", "data.csv2", "data.csv01", "data0", "data1", "data.csv0.db"]
    for name in others:
        Path(name).write_text("a\n99\n")
    assert read("data.csv") == ROWS
    save("data.csv", overwrite=True), save("data")
    assert all(read(name, "csv") == [99] for name in others)


@pytest.mark.parametrize("name", ["epoch", "fold.csv"])
def test_files_that_were_saved_one_by_one_are_no_set(name):
    save(f"{name}0"), save(f"{name}1", first=20), save(name)
    assert read(f"{name}0") == ROWS and len(read(f"{name}1")) == 12


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_overwriting_leaves_only_the_new_files(suffix):
    for step, (before, after) in enumerate(itertools.permutations((1, 2, 3), 2)):
        os.mkdir(used := f"used{step}"), os.mkdir(fresh := f"fresh{step}")
        save(f"{used}/d.{suffix}", before, first=50)
        with pytest.raises(errors.ExistingFileError):
            save(f"{used}/d.{suffix}", after)
        save(f"{used}/d.{suffix}", after, overwrite=True), save(f"{fresh}/d.{suffix}", after)
        assert sorted(os.listdir(used)) == sorted(os.listdir(fresh))
        assert read(f"{used}/d.{suffix}") == ROWS


def test_deleting_the_shards_frees_their_name():
    save("d.csv", 2)
    os.remove("d.csv0"), os.remove("d.csv1")
    save("d.csv", 3)
    assert read("d.csv") == ROWS


def test_a_gap_among_shards_without_a_manifest_is_named():
    save("d.csv", 4)
    os.remove(".d.csv.shards"), os.remove("d.csv2")
    with pytest.raises(errors.MissingFileError, match=r"d\.csv2 does not exist"):
        read("d.csv")


def test_a_manifest_of_version_1_stays_valid_and_a_later_one_is_refused(fixtures):
    shutil.copytree(fixtures / "shards_1", "old")
    assert read("old/part1", "csv") == ROWS
    Path("old/.part.shards").write_text('{"version": 2}')
    with pytest.raises(errors.DataError, match=r"version 2.*\n(.*\n)*.*upgrade lodflow"):
        read("old/part1", "csv")
    assert len(ds.CSVDataset(["old/part0", "old/part1"])) == len(ROWS)


@pytest.mark.parametrize("source", [{"data_dir": "old"}, {"data_file": "old/a.tsv1"}])
def test_labelled_text_is_read_after_an_interrupted_save_is_finished(source, fixtures):
    shutil.copytree(fixtures / "journal_1", "old")
    columns = ds.FeatureColumns([ds.LabelColumn("a")])
    rows = [a.item() for (a,) in columns.build_dataset("train", repeat=False, **source)]
    assert sorted(rows) == (ROWS if "data_dir" in source else ROWS[6:])


def test_a_journal_of_version_1_stays_valid_and_a_later_one_is_refused(fixtures):
    """The fixture is a save of two shards over three, killed just after its commit."""
    shutil.copytree(fixtures / "journal_1", "old"), shutil.copytree("old", "later")
    assert read("old/a.tsv") == ROWS
    assert sorted(os.listdir("old")) == [".a.tsv.shards", "a.tsv0", "a.tsv1"]
    next(Path("later/.lodflow-commits").iterdir()).write_text('{"version": 2}')
    with pytest.raises(errors.DataError, match=r"version 2.*\n(.*\n)*.*upgrade lodflow"):
        read("later/a.tsv")
