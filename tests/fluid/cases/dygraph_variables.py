"""Dygraph's variables: operators, slices and gradients."""

import functools

import numpy as np


def eager(case):
    @functools.wraps(case)
    def run(t):
        with t.fluid.dygraph.guard(t.place):
            return case(t, t.fluid.dygraph)

    return run


def leaf(t, *shape, **options):
    x = t.fluid.dygraph.to_variable(t.rand(*shape, **options))
    x.stop_gradient = False
    return x


def fill(t, layer):
    for _, param in sorted(layer.named_parameters(), key=lambda item: item[0]):
        if param.trainable:
            param.set_value(t.rand(*param.shape, low=-0.5, high=0.5))
    return layer


def backward(t, layer, out, **inputs):
    t.layers.reduce_sum(t.layers.sin(out)).backward()
    wrt = dict(inputs, **{name: p for name, p in layer.named_parameters() if p.trainable})
    return dict({"d_" + name: v.gradient() for name, v in wrt.items()}, out=out.numpy())


@eager
def case_functions_and_operators(t, D):
    L, x, y = t.layers, leaf(t, 3, 4), leaf(t, 4, 2)
    out = L.concat([L.softmax(L.matmul(x, y)), x[:, 1:3] * 2 - 1], axis=1)
    total = L.reduce_sum(out * out)
    total.backward()
    return dict(
        out=out.numpy(), total=total.numpy(), dx=x.gradient(), dy=y.gradient(), shape=out.shape
    )


@eager
def case_clear_gradients(t, D):
    layer = fill(t, D.Linear(3, 2))
    first = backward(t, layer, layer(D.to_variable(t.rand(4, 3))))
    layer.clear_gradients()
    cleared = layer.weight.gradient()
    second = backward(t, layer, layer(D.to_variable(t.rand(2, 3))))
    return dict(first=first["d_weight"], cleared=cleared, second=second["d_weight"])


@eager
def case_no_grad_and_detach(t, D):
    layer, x = fill(t, D.Linear(3, 3)), leaf(t, 2, 3)
    with D.no_grad():
        constant = layer(x)
    hidden = layer(x)
    flags = [v.stop_gradient for v in (constant, hidden, hidden.detach(), D.to_variable(t.rand(2)))]
    return dict(backward(t, layer, hidden * hidden.detach() + constant, x=x), flags=flags)


@eager
def case_gradients_of_intermediates_and_of_a_vector(t, D):
    x = leaf(t, 2, 3)
    hidden = t.layers.tanh(x * 2)
    out = hidden * hidden
    out.backward()
    return dict(dx=x.gradient(), dhidden=hidden.gradient(), dout=out.gradient())


@eager
def case_stop_gradient_set_after_use(t, D):
    x = leaf(t, 3)
    cut, restored = x * x, t.layers.exp(x)
    restored.stop_gradient = True
    restored.stop_gradient = False
    total = t.layers.reduce_sum(cut * x + restored)
    cut.stop_gradient = True
    total.backward()
    return dict(dx=x.gradient())


@eager
def case_stopping_a_copy_leaves_the_original(t, D):
    x = leaf(t, 3)
    same = t.layers.reshape(t.layers.cast(x, "float32"), [3])
    same.stop_gradient = True
    t.layers.reduce_sum(x * same).backward()
    return dict(dx=x.gradient())


@eager
def case_gradient_from_an_intermediate_on(t, D):
    hidden = D.to_variable(t.rand(3)) * 2
    hidden.stop_gradient = False
    (hidden * hidden).backward()
    return dict(dhidden=hidden.gradient())


@eager
def case_second_backward_replaces(t, D):
    x, other = leaf(t, 3), leaf(t, 3)
    square = x * x + other
    (square * 3).backward(retain_graph=True)
    first = x.gradient()
    t.layers.sin(square).backward(D.BackwardStrategy())
    second = x.gradient()
    (x * 3).backward()
    return dict(first=first, second=second, third=x.gradient(), other=other.gradient())


@eager
def case_slices(t, D):
    x = leaf(t, 5, 6)
    parts = [
        x[::2],
        x[::-1],
        x[1:, 4:0:-1],
        x[-1],
        x[2, 3],
        x[:, -4::3],
        x[3, 1::2],
        x[1, ::-1],
        x[::1, -1],
    ]
    t.layers.sums([t.layers.reduce_sum(t.layers.sin(part)) for part in parts]).backward()
    return dict({str(at): part.numpy() for at, part in enumerate(parts)}, dx=x.gradient())


@eager
def case_python_numbers(t, D):
    x, n = D.to_variable(np.array([2.5], "float32")), D.to_variable(np.array([2], "int64"))
    rows = [row.numpy() for row in D.to_variable(t.rand(3, 2))]
    numbers = [float(x), int(x), len(n), [4, 5, 6][n], bool(x > 3), bool(n == 2), int(n * 7 // 4)]
    return dict(numbers=[float(each) for each in numbers], rows=rows, text="%.2f" % (x**2).numpy())


@eager
def case_shared_memory(t, D):
    array = t.rand(3)
    shared, copied = D.to_variable(array), D.to_variable(array, zero_copy=False)
    before = (shared * 2).numpy()
    array[0] = 7
    return dict(before=before, shared=(shared * 2).numpy(), copied=copied.numpy())


@eager
def case_grad(t, D):
    x, y, unused = leaf(t, 2, 3), leaf(t, 3), leaf(t, 1)
    hidden = t.layers.tanh(x)
    outputs, seed = [hidden * y, t.layers.exp(x)], D.to_variable(t.rand(2, 3))
    dx, dy, none = D.grad(outputs, [x, y, unused], [seed, None], True, allow_unused=True)
    (direct,) = D.grad(outputs, x, no_grad_vars=hidden)
    flags = [none is None, x.gradient() is None, dx.stop_gradient]
    return dict(dx=dx.numpy(), dy=dy.numpy(), direct=direct.numpy(), flags=flags)
