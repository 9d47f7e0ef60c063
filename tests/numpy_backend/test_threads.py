"""The pool of threads, and its manners towards BLAS, other threads, fork and Ctrl-C."""

from __future__ import annotations

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import lodflow as lf
from lodflow import ops
from lodflow_core.plugins import quota
from lodflow_numpy.tuned import blas, gemm, products, threads
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, is_given
from lodflow_numpy.tuned.jit.system import fetch_add, peek


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(threads.pool, "size", 3)


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"), [("3", "5", 3), ("", "5,2", 5), ("0", "7", 7), ("x", "", None)]
)
def test_the_count_follows_the_environment(monkeypatch, ours, openmp, expected):
    monkeypatch.setenv("LODFLOW_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(11)), raising=False)
    monkeypatch.setattr(quota, "_control_groups", list)
    assert threads.configured_count() == (expected or 11)


@pytest.mark.parametrize(
    ("group", "root", "files", "expected"),
    [
        ("0::/", "/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", "/", {"cpu.max": "max 100000"}, 11),
        ("0::/", "/", {"cpu.max": "9900000 100000"}, 11),
        ("0::/a/b", "/", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "400000 100000"}, 3),
        ("3:cpu,cpuacct:/a", "/a", {"cpu.cfs_quota_us": "500", "cpu.cfs_period_us": "1000"}, 1),
        ("3:cpu:/a/b", "/a", {"b/cpu.cfs_quota_us": "4000", "b/cpu.cfs_period_us": "1000"}, 4),
        ("3:cpu:/", "/", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "1000"}, 11),
        ("damaged", "/", {}, 11),
    ],
)
def test_the_count_keeps_within_a_quota(monkeypatch, tmp_path, group, root, files, expected):
    kind = "cgroup2" if group.startswith("0") else "cgroup"
    mounts = f"1 0 0:1 / /x rw - tmpfs tmpfs rw\n2 1 0:2 {root} {tmp_path} rw - {kind} {kind} rw"
    for name, text in {"cgroup": group, "mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(quota, "_PROCESS", tmp_path)
    monkeypatch.delenv("LODFLOW_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(11)), raising=False)
    assert threads.configured_count() == expected


@Loop
def _meet(part: int, count: int, arrived: Ints, value: float, absent: Floats, out: Floats) -> None:
    fetch_add(arrived, 1)
    while peek(arrived) < count:
        pass
    out[part] += value + is_given(absent)


def meet(parts, together, workers):
    """Run compiled parts, of which the first `together` wait for each other."""
    arrived, out = np.zeros(1, np.int64), np.zeros(parts)
    calls = [(np.int64(at), together, arrived, at or 0.5, None, out) for at in range(parts)]
    threads.run_calls(_meet[out.dtype], calls, workers)
    assert out.tolist() == [0.5, *range(1, parts)]


def test_compiled_parts_run_side_by_side_and_once_each():
    meet(3, 3, 3)
    for parts in [2, 3, 7, 40] * 100:
        meet(parts, 0, 3)


def test_idle_workers_sleep_and_wake_again():
    meet(2, 2, 2)
    mailbox, pause = threads.workers._MAILBOXES, threading.Event()
    assert any(threads.pool.board[mailbox] == 4 or pause.wait(0.01) for _ in range(3000))
    meet(2, 2, 2)


def test_compiled_parts_inside_tasks_and_from_many_callers():
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: threads.run_parts(lambda _: meet(5, 0, 3), 4, 3), range(50)))


@pytest.mark.full
def test_python_exits_while_workers_are_busy():
    code = """
import threading, numpy as np
from lodflow_numpy.tuned import gemm, threads
threads.pool.size, x = 3, np.ones((200, 200), "float32")
gemm.multiply(x, x)
work = lambda: [gemm.multiply(x, x)[0, 0] for _ in range(10**9)]
threading.Thread(target=work, daemon=True).start()
gemm.multiply(x, x)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_green_threads_leave_all_parts_to_the_caller(monkeypatch):
    class Green(threading.Thread):
        """As under gevent, it runs on the system's thread that starts it, until it gives way."""

        def start(self):
            self._native_id = threading.get_native_id()
            self.run()

    monkeypatch.setattr(threading, "Thread", Green)
    monkeypatch.setattr(threads.workers, "serve", {threads.INT64: lambda *_: pytest.fail("hangs")})
    monkeypatch.setattr(threads, "pool", threads._Pool())
    meet(3, 0, 3)
    threads.run_parts((done := []).append, 4, 2)
    assert (done, threads.pool.size) == ([0, 1, 2, 3], 1)


def test_small_work_stays_on_the_calling_thread(monkeypatch):
    monkeypatch.setattr(threads.pool, "size", 3)
    seen = []
    threads.run_range(lambda *span: seen.append((span, threading.current_thread())), 10, 1000)
    assert seen == [((0, 10), threading.current_thread())]


def test_parts_run_side_by_side():
    barrier = threading.Barrier(3, timeout=30)
    threads.run_parts(lambda part: barrier.wait(), 3, 3)


@pytest.mark.parametrize("on_caller", [False, True])
def test_an_error_or_interrupt_reaches_the_caller_and_spares_the_pool(on_caller):
    barrier, caller = threading.Barrier(2, timeout=30), threading.current_thread()
    error = KeyboardInterrupt if on_caller else MemoryError

    def task(part):
        barrier.wait()
        if (threading.current_thread() is caller) == on_caller:
            raise error

    with pytest.raises(error):
        threads.run_parts(task, 2, 2)
    test_parts_run_side_by_side()


def test_several_callers_at_once(three_threads, data):
    gates, weight = data.packed([9, 30, 4, 17], 120), data.dense(40, 120, scale=0.1)

    def gradient(factor):
        return lf.grad(ops.gru(gates * factor, weight)[0].sum(), weight).numpy()

    factors = [1.0, 2.0, 3.0] * 8
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(gradient, factors))
    np.testing.assert_array_equal(found, [gradient(factor) for factor in factors])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_starts_its_own_threads(three_threads):
    x = np.ones((200, 200), np.float32)
    gemm.multiply(x, x)

    def work():
        test_parts_run_side_by_side()
        meet(3, 3, 3)
        assert (gemm.multiply(x, x) == 200).all()

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_blas_has_one_thread_only_while_it_works_for_us(monkeypatch):
    def counts():
        return {library.num_threads for library in blas._libraries()}

    seen = []
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = counts()
        monkeypatch.setattr(np, "matmul", lambda *inputs, out: seen.append(counts()))
        blas.multiply_stacks(np.ones((2, 2, 2)), np.ones((2, 2, 2)))
        assert counts() == before
    assert len(seen) == 1 and seen[0] <= {1}


def test_products_that_go_to_blas(agree, data, monkeypatch):
    monkeypatch.setattr(products, "MIN_BLAS_SIDE", 8)
    monkeypatch.setattr(blas, "_MIN_PART_WORK", 1)
    inputs = data.dense(600, 9), data.dense(9, 11), data.dense(11)
    agree(lambda *x: ops.relu(ops.linear(*x)), *inputs, compiled=True)
    agree(ops.matmul, data.dense(9, 11), data.dense(11, 600))
    agree(ops.matmul, data.dense(700, 100), data.dense(100, scale=0.1))
    for left, right in [(5, 1), (5, 3)], [(1, 3), (4, 1)], [(0, 1), (1, 2)], [(1, 1), (0, 1)]:
        agree(ops.matmul, data.dense(*left, 4, 6), data.dense(*right, 6, 7))
