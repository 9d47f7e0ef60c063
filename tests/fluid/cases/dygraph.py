"""Eager execution: layers, gradients, optimizers, checkpoints and tracing."""

import functools
import os

import numpy as np


def eager(case):
    @functools.wraps(case)
    def run(t):
        with t.fluid.dygraph.guard(t.place):
            return case(t, t.fluid.dygraph)

    return run


def leaf(t, *shape):
    x = t.fluid.dygraph.to_variable(t.rand(*shape))
    x.stop_gradient = False
    return x


def fill(t, layer):
    for _, param in sorted(layer.named_parameters(), key=lambda item: item[0]):
        if param.trainable:
            param.set_value(t.rand(*param.shape, low=-0.5, high=0.5))
    return layer


def state(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


def backward(t, layer, out, **inputs):
    t.layers.reduce_sum(t.layers.sin(out)).backward()
    wrt = dict(inputs, **{name: p for name, p in layer.named_parameters() if p.trainable})
    return dict({"d_" + name: v.gradient() for name, v in wrt.items()}, out=out.numpy())


def fit(model, optimizer, compute_loss, count=3):
    losses = []
    for _ in range(count):
        loss = compute_loss()
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        losses.append(loss.numpy())
    return dict(state(model), losses=losses)


def perceptron(t, D):
    return fill(t, D.Sequential(D.Linear(4, 3, act="tanh"), D.Linear(3, 2)))


def regression_loss(t, D, model):
    x, y = D.to_variable(t.rand(5, 4)), D.to_variable(t.rand(5, 2))
    return lambda: t.layers.mse_loss(model(x), y)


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
def case_linear(t, D):
    layer, x = fill(t, D.Linear(4, 3, act="sigmoid")), leaf(t, 2, 3, 4)
    return backward(t, layer, layer(x), x=x)


@eager
def case_embedding_and_layer_norm(t, D):
    model = fill(
        t, D.Sequential(D.Embedding([6, 4], padding_idx=0), D.Linear(4, 5), D.LayerNorm(5))
    )
    return backward(t, model, model(D.to_variable(np.array([[1, 5, 0], [2, 1, 0]], "int64"))))


@eager
def case_conv_and_pool(t, D):
    model = fill(t, D.Sequential(D.Conv2D(2, 3, 3, padding=1, act="tanh"), D.Pool2D(2, "max", 2)))
    x = leaf(t, 2, 2, 4, 6)
    return backward(t, model, model(x), x=x)


@eager
def case_batch_norm_train_then_eval(t, D):
    layer, x = fill(t, D.BatchNorm(2, momentum=0.6)), leaf(t, 3, 2, 2, 2)
    results = backward(t, layer, layer(x), x=x)
    layer.eval()
    evaluated = layer(x).numpy()
    layer.train()
    return dict(results, evaluated=evaluated, **state(layer))


@eager
def case_dropout_in_eval_mode(t, D):
    x = D.to_variable(t.rand(3, 4))
    model = D.Sequential(D.Dropout(0.25), D.Dropout(0.5, dropout_implementation="upscale_in_train"))
    model.eval()
    out = model(x).numpy()
    model.train()
    return dict(out=out)


@eager
def case_gru_unit(t, D):
    cell, x, first = fill(t, D.GRUUnit(9)), leaf(t, 2, 3, 9), leaf(t, 2, 3)
    hidden = first
    for step in range(3):
        hidden, _, _ = cell(x[:, step], hidden)
    return backward(t, cell, hidden, x=x, first=first)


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
def case_nested_layer_names(t, D):
    class Stack(D.Layer):
        def __init__(self):
            super().__init__()
            self.gain = self.create_parameter(
                [3], default_initializer=t.fluid.initializer.Constant(2.0)
            )
            self.blocks = D.LayerList([D.Linear(3, 3) for _ in range(2)])
            self.add_sublayer("final", D.LayerNorm(3))

    model = Stack()
    return dict(
        keys=list(model.state_dict()),
        names=[p.name for p in model.parameters()],
        gain=model.gain.numpy(),
        blocks=len(model.blocks),
    )


@eager
def case_adam_with_global_norm_clip(t, D):
    model, clip = perceptron(t, D), t.fluid.clip.GradientClipByGlobalNorm(0.05)
    optimizer = t.fluid.optimizer.Adam(
        0.05, epsilon=1e-3, parameter_list=model.parameters(), grad_clip=clip
    )
    return fit(model, optimizer, regression_loss(t, D, model))


@eager
def case_partial_parameter_list_with_schedule(t, D):
    model = perceptron(t, D)
    optimizer = t.fluid.optimizer.SGD(
        D.PiecewiseDecay([2], [0.5, 0.1], 0), parameter_list=model[1].parameters()
    )
    return fit(model, optimizer, regression_loss(t, D, model), 4)


@eager
def case_set_dict(t, D):
    source, target, x = perceptron(t, D), perceptron(t, D), D.to_variable(t.rand(2, 4))
    before = target(x).numpy()
    target.set_dict(state(source))
    return dict(state(target), before=before, after=target(x).numpy())


@eager
def case_save_and_load_dygraph(t, D):
    path, target = os.path.join(t.tmp, "model"), perceptron(t, D)
    D.save_dygraph(perceptron(t, D).state_dict(), path)
    loaded, optimizer_state = D.load_dygraph(path)
    target.set_dict(loaded)
    return dict(
        state(target),
        files=sorted(os.listdir(t.tmp)),
        keys=sorted(loaded),
        alone=optimizer_state is None,
    )


def case_traced_layer(t):
    D, other = t.fluid.dygraph, t.rand(2, 4)
    with D.guard(t.place):
        out, traced = D.TracedLayer.trace(perceptron(t, D), [D.to_variable(t.rand(2, 4))])
        results = dict(eager=out.numpy(), traced=traced([D.to_variable(other)])[0])
        traced.save_inference_model(t.tmp)
    program, feeds, fetches = t.fluid.io.load_inference_model(t.tmp, t.exe)
    return dict(results, loaded=t.exe.run(program, {feeds[0]: other}, fetches)[0])


@eager
def case_fine_tune_tiny_bert(t, D):
    L = t.layers

    class Classifier(D.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.positions = D.Embedding([11, 8]), D.Embedding([5, 8])
            self.qkv, self.merge = D.Linear(8, 24, bias_attr=False), D.Linear(8, 8)
            self.feed_forward = D.Sequential(D.Linear(8, 12, act="gelu"), D.Linear(12, 8))
            self.norms = D.LayerList([D.LayerNorm(8) for _ in range(3)])
            self.pooler, self.head = D.Linear(8, 8, act="tanh"), D.Linear(8, 3)

        def forward(self, ids):
            positions = D.to_variable(np.arange(ids.shape[1], dtype="int64"))
            x = self.norms[0](self.words(ids) + self.positions(positions))
            bias = L.unsqueeze((L.cast(L.cast(ids, "bool"), "float32") - 1.0) * 1e4, [1, 2])
            q, k, v = [
                L.transpose(L.reshape(p, [0, 0, 2, 4]), [0, 2, 1, 3])
                for p in L.split(self.qkv(x), 3, 2)
            ]
            attended = L.matmul(L.softmax(L.matmul(q, k, transpose_y=True) * 0.5 + bias), v)
            x = self.norms[1](
                x + self.merge(L.reshape(L.transpose(attended, [0, 2, 1, 3]), [0, 0, 8]))
            )
            x = self.norms[2](x + self.feed_forward(x))
            return self.head(self.pooler(x[:, 0]))

    model = fill(t, Classifier())
    ids = D.to_variable(np.array([[1, 4, 7, 9, 2], [1, 10, 2, 0, 0], [1, 3, 3, 2, 0]], "int64"))
    label = D.to_variable(np.array([[2], [0], [1]], "int64"))
    optimizer = t.fluid.optimizer.Adam(
        D.NoamDecay(400, 4), epsilon=1e-4, parameter_list=model.parameters()
    )
    return fit(model, optimizer, lambda: L.mean(L.softmax_with_cross_entropy(model(ids), label)))
