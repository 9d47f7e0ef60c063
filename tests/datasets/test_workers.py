import functools
import importlib.util
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import lodflow as lf
import lodflow.datasets as ds
from lodflow_core import errors

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
MODES = ["inline", "prefetch", "threads", "processes", "processes+prefetch"]


def mapped(function, mode, count=40, workers=3):
    dataset = ds.GeneratorDataset(range(count), "x", shuffle=False).map(
        function,
        num_parallel_workers=1 if mode in ("inline", "prefetch") else workers,
        python_multiprocessing="processes" in mode,
    )
    return dataset.prefetch(2) if "prefetch" in mode else dataset


def workers_alive():
    threads = [thread for thread in threading.enumerate() if thread.name == "lodflow-worker"]
    return threads + multiprocessing.active_children()


@pytest.mark.parametrize(
    "draw",
    [lambda x: ds.row_rng().random() + x, lambda x: np.random.randn() + random.random() + x],
    ids=["row_rng", "globals"],
)
def test_randomness_does_not_depend_on_the_workers(draw, column_of):
    np.random.seed(1)
    random.seed(1)
    results = [column_of(mapped(draw, mode, 100).shuffle(9)) for mode in MODES]
    assert all(result == results[0] for result in results) and len(set(results[0])) == 100
    assert set(column_of(mapped(draw, "threads", 100), epoch=1)).isdisjoint(results[0])
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()


def rarely_random(x):
    return x + (np.random.rand() + random.random() if x % 70 == 69 else 0.0)


class RarelyRandom:
    def __init__(self, draw=random.random):
        self.draw = draw

    def noise(self):
        return self.draw()

    def __call__(self, x):
        return x + (self.noise() if x % 70 == 69 else 0.0)


@pytest.mark.parametrize(
    "draw",
    [rarely_random, RarelyRandom(), functools.partial(lambda f, x: f(x), rarely_random)],
    ids=["function", "object", "partial"],
)
def test_rare_draws_depend_on_neither_the_workers_nor_the_callers_draws(draw):
    results = []
    for mode in MODES:
        random.seed(1)
        own, rows = random.Random(1), []
        for (x,) in mapped(draw, mode, 150):
            rows.append(x.item())
            assert random.random() == own.random()
        results.append(rows)
    assert all(rows == results[0] for rows in results) and results[0][69] != 69


def test_other_generators_keep_their_threads(column_of):
    class Source:
        def __init__(self):
            self.rows = np.random.rand(4)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            np.random.default_rng(0).random(), ds.row_rng().random(), self.rows[index]
            return threading.current_thread().name

    threads = ds.GeneratorDataset(
        Source(), "x", num_parallel_workers=2, python_multiprocessing=False
    )
    assert set(column_of(threads)) == {"lodflow-worker"}


def test_an_error_keeps_what_it_holds_in_slots():
    with pytest.raises(np.exceptions.AxisError, match="axis 3") as caught:
        list(mapped(lambda x: np.zeros(2).sum(axis=3), "processes"))
    assert caught.value.ndim == 1
    with pytest.raises(ImportError) as missing:
        list(mapped(lambda x: __import__("no_such_module"), "processes"))
    assert missing.value.name == "no_such_module"


def test_spawned_workers_run_closures_and_report_errors(column_of):
    class Oops(LookupError):
        pass

    class Source:
        def __len__(self):
            return 21

        def __getitem__(self, index):
            if index == 20:
                raise Oops(os.getpid())
            return np.random.rand() + index

    expected = column_of(ds.GeneratorDataset(Source(), "x", shuffle=False).take(20))
    ds.config.set_multiprocessing_start_method("spawn")
    got = []
    with pytest.raises(Oops) as caught:
        for (x,) in ds.GeneratorDataset(Source(), "x", shuffle=False, num_parallel_workers=2):
            got.append(x.item())
    assert got == expected and caught.value.args[0] != os.getpid()
    assert caught.traceback[-1].path.name == "test_workers.py"
    lock = threading.Lock()
    with pytest.raises(errors.WorkerError, match="cannot be sent"):
        column_of(mapped(lambda x: lock.locked(), "processes"))


@pytest.mark.parametrize("mode", MODES)
def test_an_error_arrives_once_in_its_place_with_its_frames(mode, capfd):
    class AwkwardError(KeyError):
        def __init__(self, row, *, lock):
            super().__init__(f"row {row}")
            self.row, self.lock = row, lock

    def inner(x):
        try:
            open("/no/such/file")  # noqa: SIM115
        except OSError as error:
            raise AwkwardError(int(x), lock=threading.Lock()) from error

    def outer(x):
        return inner(x) if x >= 25 else x

    iterator, seen = mapped(outer, mode).create_tuple_iterator(), []
    with pytest.raises(AwkwardError, match="row 25") as caught:
        for (x,) in iterator:
            seen.append(x.item())
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert [frame.name for frame in frames[1:]] == ["outer", "inner"]
    assert frames[-1].line.startswith("raise AwkwardError") and caught.value.row == 25
    assert caught.value.__cause__.filename == "/no/such/file"
    assert seen == list(range(25)) and next(iterator, None) is None
    assert not workers_alive() and capfd.readouterr().err == ""


@pytest.mark.parametrize("mode", MODES)
def test_an_error_names_its_row_in_the_source(mode):
    def check(x):
        return {}["no"] if x == 1027 else x

    class Source:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return check(1000 + index)

    workers = {"num_parallel_workers": 1 if mode in ("inline", "prefetch") else 2}
    options = {**workers, "python_multiprocessing": "processes" in mode}
    rows = ds.GeneratorDataset(range(1000, 1040), "x")
    stream = ds.GeneratorDataset(lambda: iter(range(1000, 1040)), "x")
    for dataset, words in [
        (ds.GeneratorDataset(Source(), "x", **options).map(abs), "In __getitem__, for row 27."),
        (rows.repeat(2).map(check, **options), "In map, for row 27 of the source: [1027]"),
        (rows.skip(1).filter(check, **workers), "In filter, for row 27 of the source: [1027]"),
        (stream.skip(5).map(check, **options), "In map, for row 27 of the source: [1027]"),
        (stream.shuffle(9).map(check, **options), "of its input in epoch 0: [1027]"),
    ]:
        with pytest.raises(KeyError) as caught:
            list(dataset.prefetch() if "prefetch" in mode else dataset)
        (note,) = caught.value.__notes__
        assert note.endswith(words) and caught.value.__context__ is None
        assert caught.traceback[-1].name == "check"


GLOBAL_GENERATOR = np.random.default_rng(0)


class Base:
    def __init__(self, generator):
        self._generators = {"noise": generator}

    @property
    def noise(self):
        generators = self._generators
        return generators["noise"].random()

    def __call__(self, x):
        return self.noise


class Derived(Base):
    def __call__(self, x):
        return super().__call__(x)


def closure_over(generator):
    return lambda x: generator.random()


def from_torch(own):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0) if own else None
    return lambda x: torch.rand((), dtype=torch.float64, generator=generator).item()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Derived(np.random.RandomState(0)),
        lambda: Derived(np.random.RandomState(np.random.PCG64(0))),
        lambda: closure_over(random.Random(0)),
        lambda: functools.partial(lambda draw, x: draw(), np.random.default_rng(0).random),
        lambda: lambda x: GLOBAL_GENERATOR.random(),
        lambda: lambda x: lf.nn.Linear(2, 2).weight.numpy().astype("float64").sum(),
        lambda: from_torch(own=True),
        lambda: from_torch(own=False),
    ],
    ids=["attribute", "pcg", "closure", "method", "global", "lodflow", "torch", "torch's global"],
)
def test_generator_objects_are_not_cloned_into_workers_or_epochs(make, column_of):
    dataset = mapped(make(), "processes")
    first, second = column_of(dataset), column_of(dataset)
    assert len(set(first + second)) == 80
    assert column_of(mapped(make(), "processes", workers=2)) == first


def test_the_seed_of_a_generator_object_counts(column_of):
    first, second = (column_of(mapped(Base(random.Random(n)), "processes")) for n in (0, 1))
    assert set(first).isdisjoint(second)


AFTER_JAX = """
import os, jax.numpy as jnp, numpy as np, lodflow as lf, lodflow.datasets as ds

lf.set_backend("jax")
model = lf.nn.Linear(2, 1)
expected = lf.compile(model)(np.ones((1, 2), "float32")).item()
ds.config.set_multiprocessing_start_method("fork")

def run(function):
    data = ds.GeneratorDataset(range(4), "x", shuffle=False)
    data = data.map(function, num_parallel_workers=2, python_multiprocessing=True)
    return [x.item() for (x,) in data]

assert os.getpid() not in run(lambda x: os.getpid())
assert np.allclose(run(lambda x: model(np.ones((1, 2), "float32")).item()), expected)
assert run(lambda x: int(jnp.arange(x + 1).sum())) == [0, 1, 3, 6]
try:  # hidden from a reading of the code
    assert run(lambda x: int(globals()["jnp"].ones((300, 300)).cumsum()[x])) == [1, 2, 3, 4]
except lf.errors.WorkerError as error:
    assert "spawn" in error.fix
"""
AFTER_TORCH = """
import torch, lodflow.datasets as ds

torch.set_num_threads(2)
work = lambda x: (torch.ones(1000, 1000) + int(x)).exp().log().mean().round().item()
work(0)
ds.config.set_multiprocessing_start_method("fork")
data = ds.GeneratorDataset(range(4), "x", shuffle=False)
data = data.map(work, num_parallel_workers=2, python_multiprocessing=True)
assert [x.item() for (x,) in data] == [1, 2, 3, 4]
"""
AFTER_NUMBA = """
import numba, lodflow.datasets as ds

@numba.njit(parallel=True)
def total(n):
    result = 0
    for i in numba.prange(n):
        result += i
    return result

total(9)
ds.config.set_multiprocessing_start_method("fork")
data = ds.GeneratorDataset(range(4), "x", shuffle=False)
data = data.map(lambda x: total(int(x)), num_parallel_workers=2, python_multiprocessing=True)
assert [x.item() for (x,) in data] == [0, 0, 1, 3]
"""


@posix_only
@pytest.mark.parametrize("library", ["jax", "torch", "numba"])
@pytest.mark.full
def test_workers_do_not_hang_after_a_library_has_started_threads(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    script = {"jax": AFTER_JAX, "torch": AFTER_TORCH, "numba": AFTER_NUMBA}[library]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert done.returncode == 0 and b"fork" not in done.stderr, done.stderr.decode()


def test_rows_before_an_upstream_error_are_delivered():
    def rows():
        yield from ([n, n] for n in range(5))
        raise ZeroDivisionError

    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(iter(ds.GeneratorDataset(rows, "x").map(abs, num_parallel_workers=4).batch(2)))
    assert len(seen) == 2


def test_threads_run_at_the_same_time(column_of):
    barrier = threading.Barrier(3, timeout=20)
    assert column_of(mapped(lambda x: x + 0 * barrier.wait(), "threads", count=3)) == [0, 1, 2]


@pytest.mark.parametrize("mode", MODES)
def test_leaving_a_loop_stops_the_workers_and_loses_nothing(mode):
    iterator, seen = mapped(lambda x: x, mode, 200).create_tuple_iterator(), []
    for stop in (3, 70, 200):
        for (x,) in iterator:
            seen.append(x.item())
            if len(seen) == stop:
                break
        assert not workers_alive()
    assert seen == list(range(200))
    next(mapped(lambda x: x, mode).create_dict_iterator())
    assert not workers_alive()


def test_read_ahead_is_bounded():
    counter = itertools.count()
    dataset = ds.GeneratorDataset(lambda: counter, "x").map(abs, num_parallel_workers=2)
    with dataset.prefetch(5).create_tuple_iterator() as iterator:
        for _ in range(1000):
            next(iterator)
        time.sleep(0.1)
    assert next(counter) <= 1000 + 5 + 5 * 32


@posix_only
@pytest.mark.parametrize(
    ("die", "words"),
    [(lambda: os.kill(os.getpid(), 9), "SIGKILL"), (lambda: os._exit(3), "status 3")],
)
def test_a_dead_worker_is_reported_while_another_is_stuck(die, words):
    with pytest.raises(errors.WorkerError, match=words):
        list(mapped(lambda x: die() if x == 1 else time.sleep(600), "processes"))
    assert not workers_alive()


SCRIPT = """
import multiprocessing, sys, time
import lodflow.datasets as ds

def stick(x):
    time.sleep(600 * (x > 0))
    return x

data = ds.GeneratorDataset(range(99), "x", shuffle=False)
for processes in (False, True):
    data = data.map(stick if processes else abs, None, None, 2, python_multiprocessing=processes)
iterator = data.prefetch().create_tuple_iterator()
next(iterator)
print(len(multiprocessing.active_children()), flush=True)
if sys.argv[1] != "exit":
    next(iterator)
"""


@posix_only
@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill"])
def test_no_worker_outlives_the_program(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SCRIPT, ending]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "2\n"
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        elif ending == "kill":
            process.kill()
        # The workers hold these pipes too, so they end only when all have gone.
        _, complaints = process.communicate(timeout=60)
    assert complaints.count("Traceback") == (ending == "ctrl-c"), complaints
