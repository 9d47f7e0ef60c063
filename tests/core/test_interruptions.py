"""Other threads and Ctrl-C leave a step whole."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops


@pytest.fixture(params=["numpy", "jax"])
def in_threads(request):
    """Call a function 30 times in each of 4 threads that switch very often."""

    def work(function):
        with lf.use_backend(request.param):
            return [function() for _ in range(30)]

    def run(function):
        with ThreadPoolExecutor(4) as pool:
            return [each for results in pool.map(work, [function] * 4) for each in results]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("wrap", [lf.compile, lambda function: function])
def test_threads_lose_no_updates(in_threads, wrap):
    p, count = nn.Parameter(np.zeros(5000, "float32")), lf.Variable(0)
    optimizer = lf.optim.SGD([p], 1.0)

    @wrap
    def step():
        nonlocal count
        count += 1
        with contextlib.suppress(errors.GradientError):  # an eager loss may have gone stale
            return optimizer.minimize(p.sum()) or 1

    made = sum(each or 0 for each in in_threads(step))
    assert optimizer.steps == made and (p.numpy() == -made).all() and count.item() == 120
    assert made == 120 or wrap is not lf.compile


@pytest.mark.parametrize("wrap", [lf.compile, lambda function: function])
def test_threads_repeat_no_random_numbers(in_threads, wrap):
    draw = wrap(lambda: ops.random_uniform(4))
    assert len(set(in_threads(lambda: tuple(draw().tolist())))) == 120


def test_threads_that_run_one_program_lose_no_updates(in_threads):
    count = lf.Variable(0)
    with lf.Program() as program:
        count.assign(count + 1)
    in_threads(lambda: lf.Executor().run(program))
    assert count.item() == 120


def interrupted(work, entry):
    """Raise KeyboardInterrupt on entering the given Python function; say whether it was reached."""
    seen = 0

    def hook(frame, event, argument):
        nonlocal seen
        seen += event == "call"
        if seen == entry and event == "call":
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(hook)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return seen >= entry


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("part", ["step", "evaluation", "trace"])
def test_ctrl_c_anywhere_leaves_training_possible(part):
    p = nn.Parameter(np.zeros(2, "float32"))
    optimizer, backend, tracer = lf.optim.SGD([p], 1.0), lf.get_backend(), sys.gettrace()

    def evaluation():
        with lf.no_grad(), lf.use_backend("numpy", kernels=["plain"]):
            lf.no_grad(p.sum)()

    work = {
        "step": lambda: optimizer.minimize(p.sum()),
        "evaluation": evaluation,
        "trace": lambda: lf.compile(lambda: p.sum())(),
    }[part]
    work()
    entry = 1
    while interrupted(work, entry):
        before, entry = optimizer.steps, entry + 1
        optimizer.minimize(p.sum())
        assert optimizer.steps == before + 1 == -p.numpy()[0]
        assert lf.get_backend() is backend and sys.gettrace() is tracer
    assert entry > 20
