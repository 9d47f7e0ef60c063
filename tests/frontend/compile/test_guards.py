"""A compiled function gives what the same function gives eagerly, whatever Python state it uses."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
import os
import random
import sys
import textwrap
import threading
import time
import types
import warnings

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops

X = lf.tensor(np.ones((3, 2), "float32"), lengths=[2, 1])
LIBRARIES = (argparse, collections, dataclasses, functools, itertools, logging, os, random, time)


def program(source):
    """A fresh module that defines `f`, so that each side of a comparison has its own state."""
    namespace = {each.__name__: each for each in LIBRARIES}
    namespace |= {"np": np, "lf": lf, "nn": nn, "ops": ops, "NS": types.SimpleNamespace}
    namespace["__name__"] = "users_script"
    lf.seed(0), np.random.seed(0), random.seed(0)
    exec(textwrap.dedent(source), namespace)
    return namespace


def results(source, change, wrap):
    namespace = program(source)
    function, found = wrap(namespace["f"]), []
    for _ in range(3):
        found += [function(X).tolist() for _ in range(2)]
        exec(change, namespace)
    return found, function


CHANGES = {
    "global": ("k = 1\nf = lambda x: x * k", "k += 1"),
    "global of a helper": ("k = 1\ng = lambda: k\nf = lambda x: x * g()", "k += 1"),
    "rebound helper": ("g = ops.sin\nf = lambda x: g(x)", "g = ops.cos"),
    "closure": (
        """
        def make(k):
            def bump():
                nonlocal k
                k += 1
            return lambda x: ops.scan(lambda s, i: (s, i * k), x, ops.zeros(x.lod.count()))[0], bump
        f, bump = make(1)
        """,
        "bump()",
    ),
    "attribute": ("c = NS(a=NS(k=1))\nf = lambda x: x * c.a.k", "c.a.k += 1"),
    "alias": ("c = NS(k=1)\ndef f(x):\n  d = c\n  return x * d.k", "c.k += 1"),
    "result of a call": ("c = NS(k=1)\ng = lambda: c\nf = lambda x: x * g().k", "c.k += 1"),
    "cached settings": (
        "g = functools.cache(lambda: NS(k=1))\ng()\ndef f(x):\n  c = g()\n  return x * c.k",
        "g().k += 1",
    ),
    "either": ("a, b = NS(k=1), NS(k=2)\nf = lambda x: x * (a if x.ndim else b).k", "a.k += 1"),
    "getattr": ("c = NS(k=1)\nf = lambda x: x * getattr(c, 'j', 1)", "c.j = 3"),
    "computed getattr": (
        "c = NS(k1=1)\nf = lambda x: x * getattr(c, f'k{x.ndim - 1}')",
        "c.k1 += 1",
    ),
    "vars": ("c = NS(k=1)\ng = lambda x, k: x * k\nf = lambda x: g(x, **vars(c))", "c.k += 1"),
    "item": ("c = {'a': [1]}\nf = lambda x: x * c['a'][0]", "c['a'][0] += 1"),
    "get": ("c = {}\nf = lambda x: x * c.get('k', 1)", "c['k'] = 2"),
    "computed index": ("c = [NS(k=1)]\nf = lambda x: x * c[x.ndim - 2].k", "c[0].k += 1"),
    "loop": ("c = [NS(k=1), NS(k=1)]\nf = lambda x: x * sum(e.k for e in c)", "c[1].k += 1"),
    "comprehension": ("c = [NS(k=1), NS(k=1)]\nf = lambda x: x * [e.k for e in c]", "c[1].k += 1"),
    "length": ("c = [1]\nf = lambda x: x * len(c)", "c.append(1)"),
    "set": ("c = set()\nf = lambda x: x * (2 if 'a' in c else 1)", "c.add('a')"),
    "array": ("w = np.ones(2, 'float32')\nf = lambda x: x * w", "w[1] += 1"),
    "part of an array": ("w = np.ones((2, 2), 'float32').T\nf = lambda x: x * w[0]", "w += 1"),
    "tensor": ("w = lf.tensor(1.0)\nf = lambda x: x * w", "w = w + 1"),
    "signed zero": ("k = 0.0\nf = lambda x: x / k", "k = -k"),
    "default": ("c = [1]\ndef f(x, c=c): return x * c[0]", "c[0] += 1"),
    "partial": ("c = NS(k=1)\nf = functools.partial(lambda c, x: x * c.k, c)", "c.k += 1"),
    "decorated": ("k = 1\nf = lf.no_grad(lambda x: x * k)", "k += 1"),
    "class attribute": ("class C: k = 1\nc = C()\nf = lambda x: x * c.k", "C.k += 1"),
    "class": ("class B: k = 1\nclass C(B): pass\nf = lambda x: x * C.k", "B.k += 1"),
    "slots": ("class C: __slots__ = ('k',)\nc = C(); c.k = 1\nf = lambda x: x * c.k", "c.k += 1"),
    "property": (
        "class C:\n  j = 1\n  k = property(lambda s: s.j * 2)\nc = C()\nf = lambda x: x * c.k",
        "c.j += 1",
    ),
    "method": ("class C:\n  k = 1\n  def g(s, x): return x * s.k\nc = C(); f = c.g", "c.k += 1"),
    "patched method": (
        "class C:\n  def g(s, x): return x\nc = C()\nf = lambda x: c.g(x)",
        "C.g = lambda s, x: -x",
    ),
    "attribute dict": (
        "class D(dict): __getattr__ = dict.get\nc = D(k=1)\nf = lambda x: x * c.k",
        "c['k'] += 1",
    ),
    "library's container": (
        "c = collections.UserDict(k=1)\nf = lambda x: x * c['k']",
        "c['k'] += 1",
    ),
    "asdict": (
        "C = dataclasses.make_dataclass('C', ['k']); c = C(1)\n"
        "f = lambda x: x * dataclasses.asdict(c)['k']",
        "c.k += 1",
    ),
    "module": ("m = type(os)('settings'); m.k = 1\nf = lambda x: x * m.k", "m.k += 1"),
    "cached dict": (
        "g = functools.lru_cache(lambda: {'k': 1})\nf = lambda x: x * g()['k']",
        "g()['k'] += 1",
    ),
    "walrus": ("c = NS(k=1)\nf = lambda x: (d := c) and x * d.k", "c.k += 1"),
    "copy": ("import copy\nc = NS(k=1)\nf = lambda x: x * copy.copy(c).k", "c.k += 1"),
    "match": (
        "c = NS(k=1)\ndef f(x):\n  match c:\n    case NS(k=k):\n      return x * k",
        "c.k += 1",
    ),
    "event": ("import threading\ne = threading.Event()\nf = lambda x: x * e.is_set()", "e.set()"),
    "ctypes": ("import ctypes\nc = ctypes.c_int(1)\nf = lambda x: x * c.value", "c.value += 1"),
    "context variable": (
        "import contextvars\nc = contextvars.ContextVar('k', default=1)\nf = lambda x: x * c.get()",
        "c.set(c.get() + 1)",
    ),
    "rebound model": ("m = nn.Linear(2, 1)\nf = lambda x: m(x)", "m = nn.Linear(2, 1)"),
    "layer's setting": ("f = nn.Sequential(nn.LayerNorm(2), nn.Dropout(0.0))", "f[1].rate = 0.5"),
    "closure in a model": ("k = 1\nf = nn.Sequential(lambda x: x * k)", "k += 1"),
    "list in a module": (
        "class M(nn.Module):\n  def forward(s, x): return x * s.w[0]\nf = M(); f.w = [1]",
        "f.w[0] += 1",
    ),
    "schedule": (
        """
        p, k = nn.Parameter([1.0]), 1
        o = lf.optim.SGD([p], lf.optim.warmup(lambda step: 0.5 * k, 1))
        def f(x):
            o.minimize(p.sum())
            return p
        """,
        "k += 1",
    ),
    "stored setting": ("c = NS(k=1)\ndef f(x):\n  c.k = 2\n  return x * c.k", "c.k = 5"),
    "lazy layer": (
        "c = NS(m=None)\ndef f(x):\n  if c.m is None:\n    c.m = nn.Linear(2, 1)\n  return c.m(x)",
        "c.m = None",
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("source", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_followed_and_the_rest_is_not_traced_again(source, change):
    expected, _ = results(source, change, lambda function: function)
    found, compiled = results(source, change, lf.compile)
    np.testing.assert_allclose(flat(found), flat(expected), 1e-6)
    assert compiled.trace_count <= (6 if "is None" in source else 3)


def flat(nest):
    return [x for item in nest for x in flat(item)] if isinstance(nest, list) else [nest]


@pytest.fixture(params=[False, True], ids=["alone", "beside a thread"])
def other_threads(request):
    done = threading.Event()
    if request.param:
        threading.Thread(target=done.wait).start()
    yield
    done.set()


IMPURE = {
    "numpy": "f = lambda x: x + np.random.normal()",
    "random": "f = lambda x: x * 2 if random.random() < 0.5 else x",
    "imported name": "from random import choice\nf = lambda x: x * choice([1, 2, 3])",
    "imported module": "import random\nf = lambda x: x * random.random()",
    "local import": "def f(x):\n  import random\n  return x * random.random()",
    "cached generator": "g = functools.cache(lambda: random.Random(0))\n"
    "g()\nf = lambda x: x * g().random()",
    "generator": "g = np.random.default_rng(0)\nf = lambda x: x + g.random()",
    "generator in an object": "c = NS(g=random.Random(0))\nf = lambda x: x + c.g.gauss()",
    "counter": "c = NS(n=0)\ndef f(x):\n  c.n += 1\n  return x * c.n",
    "global counter": "n = 0\ndef f(x):\n  global n\n  n += 1\n  return x * (n > 3)",
    "counter in a dict": "c = {'n': 0}\ndef f(x):\n  c['n'] += 1\n  return x * sum(c.values())",
    "toggle": "c = NS(on=True)\ndef f(x):\n  c.on = not c.on\n  return x * c.on",
    "history": "c = []\ndef f(x):\n  c.append(1)\n  return x * len(c)",
    "queue": "c = list(range(9))\nf = lambda x: x * c.pop()",
    "iterator": "c = itertools.count()\nf = lambda x: x * next(c)",
    "array": "w = np.ones(2, 'float32')\ndef f(x):\n  global w\n  w *= 2\n  return x * w",
    "new layer": "f = lambda x: nn.Linear(2, 1)(x)",
    "new variable": "def f(x):\n  v = lf.Variable(0.0)\n  v += x.sum()\n  return +v",
}


@pytest.mark.parametrize("source", IMPURE.values(), ids=IMPURE)
def test_a_function_that_no_program_can_repeat_runs_eagerly(source, other_threads):
    expected, _ = results(source, "", lambda function: function)
    with pytest.warns(RuntimeWarning, match="runs eagerly") as caught:
        found, compiled = results(source, "", lf.compile)
    np.testing.assert_allclose(flat(found), flat(expected), 1e-6)
    assert len(caught) == 1 and caught[0].filename == __file__ and compiled.trace_count == 2
    with pytest.raises(errors.TraceError, match="cannot be traced"):
        compiled.trace(X)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize(
    "value", ["np.random.default_rng().random()", "time.perf_counter() % 1", "os.urandom(1)[0]"]
)
def test_entropy_and_clocks_do_not_repeat(value):
    function = lf.compile(program(f"import os, time\nf = lambda x: x * ({value})")["f"])
    assert len({function(X).sum().item() for _ in range(8)}) > 3


def test_random_numbers_in_a_loops_body_are_refused():
    def noisy(x):
        return ops.scan(lambda s, i: (s, i + np.random.normal()), x, ops.zeros(x.lod.count()))[0]

    with pytest.raises(errors.TraceError, match=r"np.random.normal \(test_guards.py:\d+\)"):
        lf.compile(noisy)(X)


HARMLESS = {
    "count": "n = 0\ndef f(x):\n  global n\n  n += 1\n  return x * 2",
    "count in a dict": "c = collections.Counter()\ndef f(x):\n  c['n'] += len(x.shape)\n  return x",
    "log": "c = []\ndef f(x):\n  c.append(x.shape)\n  print(x.shape)\n  return x",
    "logging": "def f(x):\n  logging.getLogger('a').info('traced')\n  return x",
    "printed": "c = NS(epoch=0)\ndef f(x):\n  print(f'{c.epoch}', c.epoch)\n  return x",
    "stashed loss": "c = NS(k=0)\ndef g(x):\n  c.k = x * 2\n  return x\nf = lambda x: g(x) + c.k",
    "kept value": "c = NS()\ndef f(x):\n  c.last = x * 2\n  return x",
    "seed": "R = np.random\nf = lambda x: x * R.RandomState(0).rand() * R.default_rng(1).random()",
    "locals": "def f(x):\n  c = NS(n=0, o=[])\n  for _ in 'ab':\n    c.n += 1\n    c.o.append(x)\n"
    "  return c.o[-1] * c.n * len(c.o)",
    "other attribute": "c = NS(k=2)\ng = lambda c: c.k\nf = lambda x: x * g(c)",
    "other key": "c = {'k': 2}\nf = lambda x: x * c['k'] * c.get('k')",
    "not taken": "c = NS(epoch=0)\ndef f(x):\n  if x.ndim > 9:\n   return c.epoch\n  return x",
}


@pytest.mark.parametrize("source", HARMLESS.values(), ids=HARMLESS)
def test_what_cannot_change_a_result_is_traced_once(source):
    change = (
        "if 'c' in dir():\n  if type(c) is NS: c.epoch = object()\n  if type(c) is dict: c[0] = []"
    )
    assert results(source, change, lf.compile)[1].trace_count == 1


def test_another_threads_draws_are_not_blamed_on_the_trace():
    asked, drawn = threading.Lock(), threading.Lock()
    asked.acquire(), drawn.acquire()
    thread = threading.Thread(target=lambda: (asked.acquire(), random.random(), drawn.release()))
    thread.start()
    function = lf.compile(lambda x: (asked.release(), drawn.acquire(timeout=5), x)[2])
    function(X), function(X), thread.join()
    assert function.trace_count == 1


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize("extra", [{}, {"w": np.ones(2, "float32")}])
def test_a_counter_in_an_argument_reaches_the_caller(extra):
    @lf.compile
    def step(x, state):
        state["n"] += 1
        return x * state["n"]

    state = {"n": 0, **extra}
    assert [step(X, state).sum().item() for _ in range(3)] == [6, 12, 18] and state["n"] == 3


def test_tensors_that_a_function_stores_in_an_argument_reach_the_caller():
    @lf.compile
    def step(x, state):
        state["total"] = x.sum() if state["total"] is None else state["total"] + x.sum()
        state["last"] = x, x * 2

    state = {"total": None}
    for _ in range(4):
        step(X, state)
    assert state["total"].item() == 24 and state["last"][1].lod == X.lod and step.trace_count == 2


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_function_is_compiled_again_once_its_cache_is_full():
    cache, runs = {}, []

    @lf.compile
    def scale(x, key):
        runs.append(key)
        if key not in cache:
            cache[key] = key * 2
        return x * cache[key]

    assert [scale(X, at % 2 + 1).sum().item() for at in range(40)] == [12, 24] * 20
    assert len(runs) < 12


def test_modes_that_a_function_sets_are_set_at_each_call_without_new_traces():
    model = nn.Sequential(nn.Dropout(1.0))
    train = lf.compile(lambda x: model.train()(x))
    predict = lf.compile(lambda x: model.eval()(x))
    for _ in range(4):
        assert train(X).sum().item() == 0 and model[0].training
        assert predict(X).sum().item() == 6 and not model[0].training
    assert train.trace_count == predict.trace_count == 1


def test_many_traces_name_what_keeps_changing():
    settings = argparse.Namespace(scale=0)
    function = lf.compile(lambda x: x * settings.scale)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for settings.scale in range(33):
            function(X)
    assert "settings.scale (test_guards.py:" in str(caught[0].message)


def test_a_debugger_or_coverage_tool_still_sees_the_traced_lines():
    def double(x):
        return x * 2

    def tracer(frame, event, argument):
        seen.append((frame.f_code, event))
        return tracer if frame.f_code is double.__code__ else None

    seen, before = [], sys.gettrace()
    sys.settrace(tracer)
    try:
        lf.compile(double)(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert (double.__code__, "line") in seen
