"""Saves of several files, stopped before each of their file-system calls in turn."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf
import lodflow.datasets as ds
from lodflow import cli, errors, fluid
from lodflow_core.files import atomic
from lodflow_fluid.formats import folders

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
CHANGES = ("replace", "rename", "unlink", "link", "mkdir", "rmdir", "chmod")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda number: None)  # a kill loses nothing that is cached
    with fluid.scope_guard(fluid.Scope()):
        yield


def stopped(save, how, at):
    """Run `save` in a child that is stopped at its change number `at`. False if it has fewer."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 1, -signal.SIGKILL)
        return status != 0
    calls, status = itertools.count(), 2

    def hooked(real):
        def call(*args, **kwargs):
            if next(calls) == at:
                if how == "error":
                    raise OSError(errno.EIO, "Input/output error")
                os.kill(os.getpid(), getattr(signal, how))
            return real(*args, **kwargs)

        return call

    try:
        for name in CHANGES:
            setattr(os, name, hooked(getattr(os, name)))
        with contextlib.suppress(KeyboardInterrupt, errors.FileAccessError):
            save()
        status = int(next(calls) > at)
    finally:
        os._exit(status)


def each_stop(save, how="SIGKILL"):
    """Yield with the folder "out" as each stop leaves it, always from its present state."""
    start = shutil.copytree("out", f"start{len(os.listdir())}")
    for at in itertools.count():
        shutil.rmtree("out")
        shutil.copytree(start, "out")
        if not stopped(save, how, at):
            return
        yield at


@contextlib.contextmanager
def read_only():
    """Permissions would not stop root."""

    def guarded(real):
        def call(path, *args, **kwargs):
            if Path(path).resolve().is_relative_to(Path("out").resolve()):
                raise OSError(errno.EROFS, "Read-only file system")
            return real(path, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield


def listing():
    return sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*"))


def check_all_stops(save_old, save_new, load, how="SIGKILL"):
    os.mkdir("out")
    Path("out/notes.txt").write_text("mine")
    save_old()
    old = load()
    shutil.copytree("out", "old")
    save_new()
    new, finished = load(), listing()
    shutil.rmtree("out"), os.rename("old", "out")
    outcomes = []
    for _ in each_stop(save_new, how):
        with read_only():
            outcomes.append(load())
        assert load() == outcomes[-1]
        save_new()
        assert listing() == finished and Path("out/notes.txt").read_text() == "mine"
    assert outcomes[0] == old != new == outcomes[-1]
    assert all(each in (old, new) for each in outcomes), outcomes


class Network:
    def __init__(self, names=("w", "layer/w")):
        self.main, startup = fluid.Program(), fluid.Program()
        self.exe, self.names = fluid.Executor(fluid.CPUPlace()), names
        with fluid.program_guard(self.main, startup), fluid.unique_name.guard():
            self.out = fluid.data("x", [None, 1])
            for name in names:
                self.out = fluid.layers.fc(self.out, 1, param_attr=name, bias_attr=False)

    def fill(self, value):
        for name in self.names:
            fluid.global_scope().var(name).get_tensor().set(np.float32([[value]]))

    def values(self):
        tensors = (fluid.global_scope().find_var(name).get_tensor() for name in self.names)
        return {np.array(tensor).item() for tensor in tensors}

    def save(self, value):
        self.fill(value)
        fluid.io.save_persistables(self.exe, "out", self.main)

    def load(self):
        fluid.io.load_persistables(self.exe, "out", self.main)
        return self.values()

    def export(self, value, params=None):
        self.fill(value)
        fluid.io.save_inference_model("out", ["x"], [self.out], self.exe, self.main, None, params)


def predict():
    return lf.io.load_program("out")(np.ones((1, 1), "float32"))[0].item()


@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT", "error"])
def test_parameter_files(how):
    net = Network()
    check_all_stops(lambda: net.save(1), lambda: net.save(2), net.load, how)


@pytest.mark.parametrize("layouts", [(None, None), (None, "all"), ("all", None), ("all", "all")])
def test_an_inference_model(layouts):
    old, new = Network(), Network(("w", "layer/w", "v"))
    check_all_stops(lambda: old.export(2, layouts[0]), lambda: new.export(3, layouts[1]), predict)
    assert predict() == 27 and os.path.exists("out/w") == (layouts[1] is None)


def test_a_predictor_given_two_files():
    def load():
        config = fluid.core.AnalysisConfig("out/__model__", "out/all")
        feed = fluid.core.PaddleTensor(np.ones((1, 1), "float32"))
        return fluid.core.create_paddle_predictor(config).run([feed])[0].as_ndarray().item()

    old, new = Network(), Network(("w", "v", "u"))
    check_all_stops(lambda: old.export(2, "all"), lambda: new.export(3, "all"), load)


def test_pickled_state():
    net = Network(("w", "count"))
    net.main.global_block().create_var(name="extra", shape=[1, 1], persistable=True)
    net.names += ("extra",)

    def save(value):
        net.fill(value)
        fluid.save(net.main, "out/model")

    def load():
        fluid.load(net.main, "out/model")
        parameters, others = fluid.load_dygraph("out/model")
        return net.values() | {parameters["w"].item(), others["extra"].item()}

    check_all_stops(lambda: save(1), lambda: save(2), load)


def save_rows(name, first, num_files, **options):
    rows = ds.GeneratorDataset([(first + n,) for n in range(6)], ["a"], shuffle=False)
    rows.save(name, num_files, **{"overwrite": True, **options})


def rows_of(name, *args):
    return [int(row[0].item()) for row in ds.open_dataset(name, *args)]


@pytest.mark.parametrize(
    ("suffix", "before", "after"),
    [
        ("record", 2, 2),
        ("record", 1, 2),
        ("mindrecord", 2, 1),
        ("csv", 3, 2),
        ("jsonl.gz", 2, 1),
        ("parquet", 1, 2),
    ],
)
def test_shards(suffix, before, after):
    name = f"out/d.{suffix}"
    check_all_stops(
        lambda: save_rows(name, 0, before),
        lambda: save_rows(name, 10, after),
        lambda: rows_of(name),
    )


def test_convert():
    save_rows("in.record", 10, 1)
    command = ["convert", "in.record", "out/d.tsv", "--num-files", "2", "--overwrite"]
    check_all_stops(
        lambda: save_rows("out/d.tsv", 0, 2),
        lambda: cli.main(command),
        lambda: rows_of("out/d.tsv1"),
    )


def write(text, names="ab"):
    targets = [Path("out", name) for name in names]
    with atomic.Outputs(targets, overwrite=True) as outputs:
        for target in targets:
            outputs.draft(target).write_text(text)


def texts():
    return [(atomic.settled(Path("out")) / name).read_text() for name in "ab"]


def half_renamed():
    os.mkdir("out"), write("1")
    next(x for x in each_stop(lambda: write("2")) if Path("out/a").read_text() == "2")
    assert Path("out/b").read_text() == "1"


@pytest.mark.parametrize("second", [lambda: write("3"), texts], ids=["a save", "a load"])
def test_a_second_interruption(second):
    half_renamed()
    assert {"".join(texts()) for _ in each_stop(second)} - {"33"} == {"22"}


@pytest.mark.parametrize("text", ["1", "from another program"])
def test_files_written_or_restored_after_the_kill_are_kept(text):
    half_renamed()
    Path("out/a").write_text(text), Path("out/b").write_text(text)
    assert texts() == [text] * 2


def test_a_deleted_draft_is_an_error_that_saving_again_cures():
    half_renamed()
    next(Path("out").glob(".b.*")).unlink()
    with pytest.raises(errors.DataError, match="old and new files are mixed"):
        texts()
    write("3")
    assert texts() == ["3", "3"] and listing() == ["a", "b"]


def test_a_journal_removes_nothing_outside_its_folder():
    os.makedirs(f"out/{atomic.JOURNALS}"), Path("mine").write_text("mine")
    entries = [["../mine", atomic.fingerprint(Path("mine")), None]]
    Path("out", atomic.JOURNALS, "x").write_text(json.dumps({"version": 1, "files": entries}))
    with pytest.raises(errors.DataError, match="outside"):
        texts()
    assert Path("mine").exists()


def test_the_drafts_of_a_save_that_is_running_are_kept():
    os.mkdir("out")
    with atomic.Outputs([Path("out/a")], overwrite=True) as outputs:
        outputs.draft(Path("out/a")).write_text("slow")
        write("quick")
    assert texts() == ["slow", "quick"]


def test_a_save_during_a_load_is_not_mixed_in(monkeypatch):
    net, saves, read = Network(), [2], folders.read_combined
    net.save(1)

    def read_then_save(*args):
        found = read(*args)
        while saves:
            net.save(saves.pop())
        return found

    monkeypatch.setattr(folders, "read_combined", read_then_save)
    assert net.load() == {2}


@pytest.mark.parametrize(
    "save",
    [
        lambda: Network().save(1),
        lambda: (os.makedirs("out/new"), lf.io.save_checkpoint("out/new/c", lf.nn.Linear(1, 1))),
        lambda: (os.mkdir("out"), save_rows("out/d.mindrecord", 0, 2)),
    ],
)
def test_every_name_is_synced_when_a_save_returns(save, monkeypatch):
    """A power cut keeps of each folder what it listed at its last fsync."""
    synced = {}

    def fsync(number):
        found = os.fstat(number)
        is_folder = stat.S_ISDIR(found.st_mode)
        synced[found.st_ino] = sorted(os.listdir(number)) if is_folder else found.st_size

    monkeypatch.setattr(os, "fsync", fsync)
    save()
    for path in (Path(), *Path().rglob("*")):
        now = sorted(os.listdir(path)) if path.is_dir() else path.stat().st_size
        assert synced[path.stat().st_ino] == now, path
