"""Runs the cases in cases/ on Fluid 1.8.5 or on lodflow.fluid. It stays valid Python 3.7.

A case is a function `case_NAME(t)` in cases/FAMILY.py. It gets a `Trial` and returns a dict of
results: arrays, LoD tensors, numbers, strings, or nested lists of numbers or strings.
expected/FAMILY.npz holds what the real Fluid gave.
"""

import functools
import runpy
import tempfile
import zlib
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent
RTOL, ATOL = 2e-4, 2e-5
SEED = "@seed"  # its key among a case's recorded results


@functools.lru_cache(maxsize=None)
def _archive(family):
    path, found = ROOT / "expected" / (family + ".npz"), {}
    if path.exists():
        with np.load(str(path)) as archive:
            for key, array in archive.items():
                case, _, result = key.partition(":")
                found.setdefault(case, {})[result] = array
    return found


def seed_of(name):
    """The seed that FAMILY/CASE was recorded with, which lets a case move to another family."""
    family, _, case = name.partition("/")
    return int(_archive(family).get(case, {}).get(SEED, zlib.crc32(name.encode())))


def seeded(name, parameter=""):
    return np.random.RandomState(zlib.crc32(parameter.encode(), seed_of(name)))


class Trial:
    """One case's Fluid module, random numbers, executor, feed and scratch folder."""

    def __init__(self, fluid, name, tmp):
        self.fluid, self.layers, self.tmp = fluid, fluid.layers, tmp
        self.name, self.rng = name, seeded(name)
        self.place = fluid.CPUPlace()
        self.exe = fluid.Executor(self.place)
        self.feed, self._wants_grad = {}, []

    def rand(self, *shape, low=-1.0, high=1.0, dtype="float32"):
        return self.rng.uniform(low, high, shape).astype(dtype)

    def ints(self, high, *shape, low=0, dtype="int64"):
        return self.rng.randint(low, high, shape).astype(dtype)

    def input(self, name, value, lengths=None, grad=False, shape=None):
        """Declare a feed variable. `lengths` holds one list of sequence lengths per LoD level."""
        var = self.fluid.data(
            name, shape or [-1] + list(value.shape[1:]), str(value.dtype), len(lengths or [])
        )
        self.feed[name] = (
            self.fluid.create_lod_tensor(value, lengths, self.place) if lengths else value
        )
        if grad:
            var.stop_gradient = False
            self._wants_grad.append(var)
        return var

    def start(self):
        """Run the startup program, then give each trainable parameter values seeded by its name."""
        self.exe.run(self.fluid.default_startup_program())
        for param in self._parameters():
            tensor = self.fluid.global_scope().find_var(param.name).get_tensor()
            old = np.array(tensor)
            new = seeded(self.name, param.name).uniform(-0.5, 0.5, old.shape)
            tensor.set(new.astype(old.dtype), self.place)

    def fetch(self, program=None, **variables):
        names = sorted(variables)
        values = self.exe.run(
            program or self.fluid.default_main_program(),
            feed=self.feed,
            fetch_list=[variables[n] for n in names],
            return_numpy=False,
        )
        return dict(zip(names, values))

    def forward(self, **outputs):
        """Results of one run: the outputs, with their LoD."""
        self.start()
        return self.fetch(**outputs)

    def backward(self, out, **others):
        """Results of one run: the outputs, and the gradients of sum(sin(out))."""
        wrt = self._wants_grad + self._parameters()
        self.fluid.backward.append_backward(self.layers.reduce_sum(self.layers.sin(out)))
        self.start()
        results = self.fetch(out=out, **others, **{"d_" + v.name: v.name + "@GRAD" for v in wrt})
        return {k: np.array(v) if k.startswith("d_") else v for k, v in results.items()}

    def _parameters(self):
        block = self.fluid.default_main_program().global_block()
        return [p for p in block.all_parameters() if p.trainable]


def flatten(results):
    """Turn results into named arrays. A LoD level becomes an array of its own."""
    flat = {}
    for key, value in results.items():
        flat[key] = np.array(value)
        for level, offsets in enumerate(value.lod() if hasattr(value, "lod") else []):
            flat["%s.lod%d" % (key, level)] = np.array(offsets, "int64")
    if not flat or any(v.dtype == object for v in flat.values()):
        raise ValueError("a case returns at least one result, and each is a regular array")
    return flat


def evaluate(fluid, name, function):
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    scope, names = fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard()
    with tempfile.TemporaryDirectory() as tmp, programs, scope, names:
        return flatten(function(Trial(fluid, name, tmp)))


def compare(got, want):
    if set(got) != set(want):
        raise AssertionError("results %s, expected %s" % (sorted(got), sorted(want)))
    for key, expected in want.items():
        actual = got[key]
        if actual.shape != expected.shape:
            raise AssertionError("%s: shape %s, expected %s" % (key, actual.shape, expected.shape))
        if expected.dtype.kind != "U" and actual.dtype != expected.dtype:
            raise AssertionError("%s: dtype %s, expected %s" % (key, actual.dtype, expected.dtype))
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, RTOL, ATOL, err_msg=key)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=key)


def cases(family):
    """The family's cases by name."""
    names = runpy.run_path(str(ROOT / "cases" / (family + ".py")))
    return {key[len("case_") :]: value for key, value in names.items() if key.startswith("case_")}


def families():
    return sorted(path.stem for path in (ROOT / "cases").glob("*.py"))


def recorded(family):
    """What Fluid gave: a dict of arrays for each case."""
    return {
        case: {key: array for key, array in results.items() if key != SEED}
        for case, results in _archive(family).items()
    }
