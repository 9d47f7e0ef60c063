"""Comparing a backend with the plain NumPy kernels, on values and gradients."""

import numpy as np

import lodflow as lf

_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 5e-5, "float64": 1e-11}


class Inputs:
    """Seeded floats that track gradients."""

    def __init__(self, dtype="float32"):
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def __call__(self, *shape, scale=1.0):
        """A list of lengths in the first place makes a LoD."""
        lod = lf.LoD.from_lengths(shape[0]) if shape and isinstance(shape[0], list) else None
        values = scale * self.rng.normal(size=shape if lod is None else (lod.rows, *shape[1:]))
        return lf.tensor(np.asarray(values, self.dtype), lod=lod, requires_grad=True)

    def ids(self, lengths, limit, low=0):
        return lf.tensor(self.rng.integers(low, limit, sum(lengths)), lengths=lengths)


def plain():
    """The CPU kernels that need no compiling."""
    return lf.use_backend("numpy", kernels=["plain"])


def _results(backend, function, inputs, compiled):
    def run(*inputs):
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        sources, smooth = ([x for x in xs if x.requires_grad] for xs in (inputs, outputs))
        return outputs + (
            lf.grad(sum(lf.ops.sin(y).sum() for y in smooth), sources) if smooth else []
        )

    with backend:
        lf.seed(5)
        return [x.numpy() for x in (lf.compile(run) if compiled else run)(*inputs)]


def agree(backend, function, *inputs, compiled=False, slack=1):
    """The backend is near NumPy, and gives the same bits when it runs again."""
    expected = _results(plain(), function, inputs, False)
    found, again = (_results(lf.use_backend(backend), function, inputs, compiled) for _ in range(2))
    for at, (wanted, first, second) in enumerate(zip(expected, found, again, strict=True)):
        options = {"err_msg": f"result {at}", "strict": True}
        name = wanted.dtype.name
        if name == "bfloat16":  # NumPy's assertions do not know its NaN
            assert first.dtype == wanted.dtype
            wanted, first, second = (x.astype("float32") for x in (wanted, first, second))
        if wanted.dtype.kind == "f":
            size = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            tolerance = slack * _TOLERANCES[name] * size
            np.testing.assert_allclose(first, wanted, 0, tolerance, **options)
        else:
            np.testing.assert_array_equal(first, wanted, **options)
        np.testing.assert_array_equal(second, first, **options)
