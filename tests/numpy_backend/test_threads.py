"""The pool of threads, and its manners towards BLAS, other threads, fork and Ctrl-C."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import lodflow as lf
from lodflow import ops
from lodflow_numpy.tuned import blas, gemm, products, threads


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
    assert threads.configured_count() == (expected or 11)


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
    monkeypatch.setattr(products, "_MIN_BLAS_SIDE", 8)
    monkeypatch.setattr(blas, "_MIN_PART_WORK", 1)
    inputs = data.dense(600, 9), data.dense(9, 11), data.dense(11)
    agree(lambda *x: ops.relu(ops.linear(*x)), *inputs, compiled=True)
    agree(ops.matmul, data.dense(9, 11), data.dense(11, 600))
    agree(ops.matmul, data.dense(700, 100), data.dense(100, scale=0.1))
    for left, right in [(5, 1), (5, 3)], [(1, 3), (4, 1)], [(0, 1), (1, 2)], [(1, 1), (0, 1)]:
        agree(ops.matmul, data.dense(*left, 4, 6), data.dense(*right, 6, 7))
