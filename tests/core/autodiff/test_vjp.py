"""`vjp` and `custom_vjp`."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_the_pullback_is_the_transposed_jacobian(run):
    a, b, g = floats(3, 4), floats(4, 2, seed=1), floats(3, 2, seed=2)

    @run
    def both(a, b, g):
        y, pullback = lf.vjp(lambda a, b: ops.tanh(a @ b), a, b)
        return y, pullback(g), pullback(2 * g)

    y, (da, db), (twice, _) = both(*map(lf.tensor, (a, b, g)))
    inner = g * (1 - np.tanh(a @ b) ** 2)
    for found, expected in [(da, inner @ b.T), (db, a.T @ inner), (twice, 2 * inner @ b.T)]:
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)
    assert not y.requires_grad


def test_nests_integers_and_unused_values(run):
    def function(given, unused, scale):
        return {"picked": given["x"][given["at"]] * scale, "at": given["at"]}, given["x"]

    @run
    def gradients(x, at):
        _, pullback = lf.vjp(function, {"x": x, "at": at}, x, 2)
        return pullback(({"at": None, "picked": [1.0, 10.0]}, None)), pullback((None, x))

    (given, unused, scale), (second, *_) = gradients(lf.tensor([1.0, 2, 3]), lf.tensor([2, 2]))
    assert given["x"].tolist() == [0, 0, 22] and given["at"] is None and scale is None
    assert unused.tolist() == [0, 0, 0] and second["x"].tolist() == [1, 2, 3]


def test_only_the_argument_is_differentiated_but_the_result_keeps_its_history(run):
    w = nn.Parameter([3.0])

    @run
    def gradients():
        y, pullback = lf.vjp(lambda x: x * w, w)
        _, with_parameters = lf.vjp(lambda x: x * w, [5.0], parameters=[w])
        return pullback([1.0])[0], lf.grad(y.sum(), w), with_parameters([1.0])[1][0]

    assert [x.item() for x in gradients()] == [3, 6, 5]


def test_vjp_works_under_no_grad(run):
    w = nn.Parameter([3.0])

    def both(x):
        y, pullback = lf.vjp(lambda x: x * w, x)
        return y, *pullback(x)

    with lf.no_grad():
        y, g = run(both)(w * 2)
    assert (y.item(), g.item()) == (18, 18) and not y.requires_grad


def test_a_loops_gradient_passes_through_the_result_of_vjp(run):
    @run
    def gradient(x):
        def step(total, row):
            return (total + lf.vjp(ops.square, row)[0],) * 2

        return lf.grad(ops.scan(step, x, ops.sequence_pool(x.detach(), "sum") * 0)[1].sum(), x)

    assert gradient(lf.tensor([[1.0, 2.0], [3.0]], requires_grad=True)).tolist() == [[2, 4], [6]]


@pytest.mark.parametrize(
    ("cotangent", "error", "message"),
    [
        (lambda y: (y, y), errors.GradientError, "not nested like the result"),
        (lambda y: y.values[:1], errors.ShapeError, r"cotangent of result 0 has the shape \(1,\)"),
        (lambda y: y.astype("float64"), errors.DTypeError, "is float64, but float32"),
        (lambda y: [[1.0], [2.0, 3.0]], errors.LoDError, "LoDs differ"),
    ],
)
def test_a_cotangent_must_fit(cotangent, error, message):
    y, pullback = lf.vjp(ops.exp, [[1.0, 2.0], [3.0]])
    with pytest.raises(error, match=message):
        pullback(cotangent(y))


def test_misuse_of_a_pullback():
    w, g = nn.Parameter([3.0]), lf.tensor([1.0], requires_grad=True)
    _, pullback = lf.vjp(lambda x: x * w, [1.0])
    for source in (w, g):
        with pytest.raises(errors.GradientError, match="no second derivatives"):
            lf.grad(pullback(g)[0].sum(), source)
    with pytest.raises(errors.TraceError, match="cannot enter or leave"):
        lf.compile(pullback)(g)
    w.assign([4.0])
    with pytest.raises(errors.GradientError, match="has changed"):
        pullback(g)


def custom(function, forward, backward):
    made = lf.custom_vjp(function)
    made.defvjp(forward, backward)
    return made


@lf.custom_vjp
def product(a, b):
    return a * b


# These are not the true gradients, so that the tests can tell which were used.
product.defvjp(lambda a, b: (product(a, b), (a, b)), lambda ab, g: (g * ab[1] * 10, g * ab[0] + 1))


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "how", ["eager", "inside", pytest.param("around", marks=pytest.mark.full), "saved"]
)
@pytest.mark.parametrize("where", ["top", "scan", "while", "cond"])
def test_the_rule_is_used_wherever_the_function_is(backend, how, where, tmp_path):
    def function(a, b):
        if where == "scan":
            start = ops.sequence_pool(b.detach(), "sum")
            return ops.scan(lambda state, ab: (state, product(*ab)), (a, b), start)[0]
        if where == "while":
            return ops.while_loop(
                lambda s: s[0] < 1, lambda s: (s[0] + 1, product(s[1], b)), (0, a)
            )[1]
        if where == "cond":
            return ops.cond(a.sum() > 0, lambda: product(a, b), lambda: a)
        return product(a, b)

    def gradients(a, b, function=function):
        y = function(a, b)
        return y, *lf.grad(y.sum(), [a, b])

    a, b = (lf.tensor(x, requires_grad=True) for x in ([[1.0, 2], [], [3]], [[4.0, 5], [], [6]]))
    with lf.use_backend(backend):
        if how == "saved":
            lf.io.save_program(tmp_path / "f", function, a, b)
            found = gradients(a, b, lf.io.load_program(tmp_path / "f"))
        elif how == "around":
            found = gradients(a, b, lf.compile(function))
        else:
            found = (lf.compile(gradients) if how == "inside" else gradients)(a, b)
    assert [x.numpy().tolist() for x in found] == [[4, 10, 18], [40, 50, 60], [2, 3, 4]]
    assert all(x.lod == a.lod for x in found)


def test_several_results_nested_arguments_and_constants(run):
    def function(pair, at, *, by):
        return pair[0] * by, pair[1], at

    def backward(by, cotangents):
        assert cotangents[2] is None
        return (cotangents[0] * by + cotangents[1] + 1, None), None

    made = custom(function, lambda pair, at, *, by: (function(pair, at, by=by), by), backward)
    w, unreached = nn.Parameter([1.0]), nn.Parameter([1.0])
    found = run(lambda at: lf.grad(made((w, unreached), at, by=3)[0].sum(), [w, unreached]))
    assert [g.item() for g in found(lf.tensor([7]))] == [4, 0]


def test_a_compiled_function_follows_what_the_rule_reads():
    scale = {"now": 1.0}
    reverse = custom(lambda x: x, lambda x: (x, None), lambda _, g: -scale["now"] * g)
    compiled, x = lf.compile(lambda x: reverse(x)), lf.tensor([1.0], requires_grad=True)
    for scale["now"] in (1.0, 2.0):
        assert lf.grad(compiled(x).sum(), x).item() == -scale["now"]
    reverse.defvjp(lambda x: (x, None), lambda _, g: 7 * g)
    assert lf.grad(compiled(x).sum(), x).item() == 7


def test_no_grad_runs_the_function_itself(run):
    made = custom(lambda x: x + 1, pytest.fail, pytest.fail)
    with lf.no_grad():
        assert run(made)(lf.tensor([1.0])).item() == 2


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (lambda a, b: a * b, lambda _, g: (g, g), errors.GradientError, "not return a pair"),
        (None, lambda _, g: g, errors.GradientError, "one gradient for each of 2 arguments"),
        (None, lambda _, g: None, errors.GradientError, "one gradient for each of 2 arguments"),
        (None, lambda _, g: (g, g.sum()), errors.ShapeError, r"input 1 has the shape \(\)"),
        (None, lambda _, g: (g.astype("float64"), g), errors.DTypeError, "input 0 is float64"),
    ],
)
def test_a_wrong_rule_is_named(run, forward, backward, error, message):
    made = custom(ops.multiply, forward or (lambda a, b: (a * b, None)), backward)
    with pytest.raises(error, match=message):
        run(lambda x: lf.grad(made(x, x).sum(), x))(lf.tensor([1.0, 2.0], requires_grad=True))


def test_a_gradient_that_the_rule_cannot_give_is_an_error(run):
    w, x = nn.Parameter([3.0]), lf.tensor([1.0], requires_grad=True)
    made = custom(lambda x: x * w, lambda x: (x * w, None), lambda _, g: g * w)
    assert run(lambda x: lf.grad(made(x).sum(), x))(x).item() == 3
    with pytest.raises(errors.GradientError, match="not among its positional arguments"):
        run(lambda x: lf.grad(made(x).sum(), w))(x.detach())


def test_a_missing_rule_and_a_traced_rule_with_state():
    x = lf.tensor([1.0], requires_grad=True)
    with pytest.raises(errors.GradientError, match="no gradient rule yet"):
        lf.custom_vjp(ops.exp)(x)
    noisy = custom(lambda x: x, lambda x: (x, None), lambda _, g: ops.dropout(g))
    with pytest.raises(errors.TraceError, match="draws random numbers"):
        lf.compile(noisy)(x)
