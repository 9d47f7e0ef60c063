import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodflow as lf
from lodflow import errors, nn, ops, optim

VALUES = [0.0, 1.0, -1.0, 2.5, -7.25, 3.0, np.inf, -np.inf, np.nan]
UNARY = "negative abs sign floor exp log log1p sqrt sin cos tanh sigmoid erf relu softplus square"
ALONG = "isnan isfinite sum mean max min argmax argmin argsort cumsum softmax logsumexp any"
BINARY = "add subtract multiply divide floor_divide remainder power maximum minimum less equal"


def floats(x):
    return x.numpy().astype(float)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.full)])
def test_each_op_gives_float32_s_result_rounded(backend):
    def results(a, b):
        found = [getattr(ops, name)(x) for name in f"{UNARY} {ALONG}".split() for x in (a, a[:6])]
        found += [getattr(ops, name)(a[:, None], b) for name in BINARY.split()]
        return [*found, a * 0.1, 3 - a, ops.top_k(a, 3)[1], ops.sample(a[None, :6], uniform=[0.5])]

    narrow, wide = lf.tensor(VALUES, "bfloat16"), lf.tensor(VALUES)
    with lf.use_backend(backend):
        for ours, theirs in zip(results(narrow, narrow), results(wide, wide), strict=True):
            theirs = theirs.astype("bfloat16") if theirs.dtype == "float32" else theirs
            assert ours.dtype == ours.numpy().dtype == theirs.dtype
            assert_array_equal(floats(ours), floats(theirs))


def test_it_is_a_float_that_never_mixes_with_another():
    x = lf.tensor([[1.5], [], [2.0, 3.0]], "bfloat16")
    assert x.tolist() == [[1.5], [], [2, 3]] and "dtype=bfloat16" in repr(x)
    assert (x * lf.tensor(2)).dtype == (x + np.ones(3)).dtype == x.dtype
    for data in (x.to_arrays(), list(x.numpy()), x.numpy()[0], pickle.loads(pickle.dumps(x))):
        assert lf.tensor(data).dtype == x.dtype
    for other in ("float16", "float32"):
        with pytest.raises(errors.DTypeError, match=f"bfloat16 and another is {other}"):
            x + x.astype(other)


def test_steps_too_small_for_the_type_add_up_and_are_saved(tmp_path):
    def build():
        weight = nn.Parameter([1.0, 1.0], "bfloat16")
        return [weight], optim.Adam([weight], 1e-3, clip_norm=1.0)

    model, optimizer = build()
    for _ in range(20):
        lf.io.save_checkpoint(tmp_path / "state", model, optimizer)
        model, optimizer = build()
        lf.io.load_checkpoint(tmp_path / "state", model, optimizer)
        lf.distributed.DataParallel(model, optimizer).minimize(model[0].sum(), 1)
    np.testing.assert_allclose(floats(model[0]), 0.98, atol=2e-3)


def test_a_fresh_process_loads_a_program_and_only_then_ml_dtypes(tmp_path):
    layer, x = nn.Linear(2, 2, dtype="bfloat16"), lf.tensor([[1.0, 2.0]], "bfloat16")
    lf.io.save_program(tmp_path / "program", lambda x: layer(x) * 0.5, x)
    script = (
        "import sys, lodflow as lf; assert 'ml_dtypes' not in sys.modules; "
        "lf.set_backend('numpy'); print(lf.io.load_program(sys.argv[1])([[1.0, 2.0]]).tolist())"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, tmp_path / "program"], text=True)
    assert shown.strip() == str((layer(x) * 0.5).tolist())


def test_pytorch_shares_its_memory():
    torch = pytest.importorskip("torch")
    theirs = torch.tensor([[1.5, -2.0], [3.0, 1e30]], dtype=torch.bfloat16).T
    ours = lf.from_torch(theirs)
    assert ours.dtype == "bfloat16" and ours.tolist() == theirs.tolist()
    back = lf.to_torch(ours)
    assert back.data_ptr() == theirs.data_ptr() and torch.equal(back, theirs)
    assert lf.to_torch(ours.max()).item() == theirs.max().item()
