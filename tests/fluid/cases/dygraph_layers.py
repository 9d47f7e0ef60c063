"""Dygraph's layers, containers, hooks, checkpoints and tracing."""

import functools
import os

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
            param.set_value(t.rng.uniform(-0.5, 0.5, param.shape).astype(param.numpy().dtype))
    return layer


def backward(t, layer, out, **inputs):
    t.layers.reduce_sum(t.layers.sin(out)).backward()
    wrt = dict(inputs, **{name: p for name, p in layer.named_parameters() if p.trainable})
    return dict({"d_" + name: v.gradient() for name, v in wrt.items()}, out=out.numpy())


def state(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


def perceptron(t, D):
    return fill(t, D.Sequential(D.Linear(4, 3, act="tanh"), D.Linear(3, 2)))


def descend(model, optimizer, compute_loss, count=3):
    losses = []
    for _ in range(count):
        loss = compute_loss()
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        losses.append(loss.numpy())
    return dict(state(model), losses=losses)


def through(t, layer, *inputs):
    """The output, every gradient, and the parameters' names."""
    out = fill(t, layer)(*inputs)
    t.layers.reduce_sum(t.layers.sin(out)).backward()
    wrt = dict(layer.named_parameters(), **{str(at): x for at, x in enumerate(inputs)})
    found = {"d_" + name: x.gradient() for name, x in wrt.items() if not x.stop_gradient}
    names = [layer.full_name()] + [p.name for p in layer.parameters()]
    return dict(found, out=out.numpy(), names=names)


def regression(t, D, **first_layer):
    model = fill(t, D.Sequential(D.Linear(4, 3, act="tanh", **first_layer), D.Linear(3, 2)))
    x, y = D.to_variable(t.rand(5, 4)), D.to_variable(t.rand(5, 2))
    return model, lambda: t.layers.mse_loss(model(x), y)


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
    return descend(
        model, optimizer, lambda: L.mean(L.softmax_with_cross_entropy(model(ids), label))
    )


@eager
def case_modes(t, D):
    layer, x = D.Linear(3, 2), leaf(t, 2, 3)

    @D.no_grad
    def quietly():
        return layer(x).stop_gradient, t.layers.dropout(x, 0.25).numpy()

    flag, dropped = quietly()
    D.Linear(1, 1).eval()
    flags = [flag, layer.training, layer(x).stop_gradient]
    with D.base._switch_tracer_mode_guard_(True):
        flags.append(layer(x).stop_gradient)
    layer.train()
    return dict(flags=flags + [layer(x).stop_gradient, D.enabled()], dropped=dropped)


@eager
def case_hooks(t, D):
    layer, x = fill(t, D.Linear(3, 2)), D.to_variable(t.rand(2, 3))
    before = layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    layer.register_forward_post_hook(lambda _, inputs, out: out + t.layers.reduce_sum(inputs[0]))
    layer.register_forward_post_hook(lambda *_: None)
    hooked = layer(x).numpy()
    before.remove()
    return dict(hooked=hooked, later=layer(x).numpy())


@eager
def case_shared_layers_and_paths(t, D):
    class MyGRUBlock2D(D.Layer):
        def __init__(self, shared):
            super().__init__()
            self.first = shared
            self.gains = D.ParameterList([self.create_parameter([2]) for _ in range(2)])
            self.rest = D.Sequential(("again", shared), ("norm", D.BatchNorm(2)))
            self.add_parameter("shift", self.create_parameter([2], "shift", is_bias=True))

    model = MyGRUBlock2D(D.Linear(2, 2, bias_attr=False))
    return dict(
        keys=list(model.state_dict(structured_name_prefix="m.")),
        own=list(model.state_dict(include_sublayers=False)),
        named=[[path, p.name] for path, p in model.named_parameters("top")],
        layers=[path for path, _ in model.named_sublayers(include_self=True)],
        counts=[len(model.sublayers()), len(model.parameters(False))],
        names=[model.full_name(), model.create_variable().name, model.create_variable("v").name],
    )


@eager
def case_editing_containers(t, D):
    layers = D.LayerList([D.Linear(1, size) for size in (1, 2, 3)])
    layers.insert(1, D.Linear(1, 4))
    del layers[0]
    layers.append(D.Linear(1, 5)).extend([D.Linear(1, 6)])
    layers[2] = D.Linear(1, 7)
    chain = D.Sequential(D.Linear(1, 2), D.Linear(2, 3))
    del chain[1]
    chain["last"] = D.Linear(2, 4)
    return dict(
        widths=[layer.weight.shape[1] for layer in layers],
        sliced=[layer.weight.shape[1] for layer in layers[1:3]],
        keys=list(layers.state_dict()) + list(chain.state_dict()),
        shape=chain(D.to_variable(t.rand(3, 1))).shape,
    )


@eager
def case_set_dict_by_generated_names(t, D):
    layer = D.Linear(2, 3)
    values = {p.name: t.rand(*p.shape) for p in layer.parameters()}
    layer.load_dict(dict(values, extra=t.rand(1)), use_structured_name=False)
    layer.bias.value().get_tensor().set(t.rand(3), t.place)
    return state(layer)


@eager
def case_helper_ops_as_in_simnet(t, D):
    class FC(D.Layer):
        def _build_once(self, inputs):
            pairs = self._helper.iter_inputs_and_params(inputs, None)
            for at, (x, attr) in enumerate(pairs):
                self.add_parameter("w%d" % at, self.create_parameter([x.shape[1], 2], attr))

        def forward(self, inputs):
            new, products = self._helper.create_variable_for_type_inference, []
            for x, weight in zip(inputs, self.parameters()):
                products.append(new(self._dtype))
                self._helper.append_op(
                    type="mul",
                    inputs={"X": x, "Y": weight},
                    outputs={"Out": products[-1]},
                    attrs={"x_num_col_dims": 1, "y_num_col_dims": 1},
                )
            total = new(self._dtype)
            self._helper.append_op(
                type="sum",
                inputs={"X": products},
                outputs={"Out": total},
                attrs={"use_mkldnn": False},
            )
            return self._helper.append_activation(total, act="softsign")

    layer, inputs = FC(), [leaf(t, 2, 3), leaf(t, 2, 4)]
    layer(inputs)
    out = fill(t, layer)(inputs)
    out.backward()
    return dict(
        out=out.numpy(), dx=inputs[1].gradient(), dw=layer.w0.gradient(), name=layer.w1.name
    )


@eager
def case_helper_crf_as_in_lac(t, D):
    layer = D.Layer()
    layer.transition = layer.create_parameter([5, 3])
    fill(t, layer)
    emission, label = leaf(t, 2, 4, 3), D.to_variable(t.ints(3, 2, 4))
    inputs = {"Emission": [emission], "Transition": layer.transition}
    inputs["Length"] = [D.to_variable(np.array([4, 2], "int64"))]
    slots = ["Alpha", "EmissionExps", "TransitionExps", "LogLikelihood"]
    outputs = {slot: [layer.create_variable(dtype="float32")] for slot in slots}
    append, path = layer._helper.append_op, layer.create_variable(dtype="int64")
    append(
        type="linear_chain_crf",
        inputs=dict(inputs, Label=[label]),
        outputs=outputs,
        attrs={"is_test": False},
    )
    append(type="crf_decoding", inputs=dict(inputs, Label=None), outputs={"ViterbiPath": [path]})
    cost = outputs["LogLikelihood"][0]
    t.layers.mean(cost).backward()
    return dict(
        cost=cost.numpy(), path=path.numpy(), de=emission.gradient(), dt=layer.transition.gradient()
    )


@eager
def case_linear_float64_without_bias(t, D):
    return through(
        t, D.Linear(3, 2, bias_attr=False, dtype="float64"), leaf(t, 2, 3, dtype="float64")
    )


@eager
def case_conv_groups(t, D):
    layer = D.Conv2D(
        4, 6, [3, 2], stride=[2, 1], padding=[1, 0], dilation=[1, 2], groups=2, act="sigmoid"
    )
    return through(t, layer, leaf(t, 2, 4, 5, 6))


@eager
def case_conv_transpose(t, D):
    return through(t, D.Conv2DTranspose(2, 4, 3, [8, 7], padding=1, stride=2), leaf(t, 2, 2, 4, 4))


@eager
def case_pools(t, D):
    x = leaf(t, 2, 2, 5, 5)
    whole = D.Pool2D(pool_type="avg", global_pooling=True)(x).numpy()
    return dict(through(t, D.Pool2D(2, "avg", 2, ceil_mode=True), x), whole=whole)


@eager
def case_batch_norm_channels_last(t, D):
    layer = D.BatchNorm(3, "tanh", epsilon=1e-3, data_layout="NHWC", moving_mean_name="mean")
    return dict(through(t, layer, leaf(t, 2, 2, 2, 3)), **state(layer))


@eager
def case_batch_norm_global_statistics(t, D):
    layer = D.BatchNorm(
        3, param_attr=t.fluid.ParamAttr(), bias_attr=t.fluid.ParamAttr(), use_global_stats=True
    )
    layer._mean.set_value(t.rand(3))
    return dict(through(t, layer, leaf(t, 2, 3, 2, 2)), **state(layer))


@eager
def case_batch_norm_under_no_grad_still_learns_statistics(t, D):
    layer = D.BatchNorm(2)
    with D.no_grad():
        out = layer(leaf(t, 4, 2))
    return dict(state(layer), out=out.numpy())


@eager
def case_layer_norm_over_two_axes(t, D):
    return through(
        t, D.LayerNorm([2, 3], shift=False, epsilon=1e-3, act="tanh"), leaf(t, 2, 2, 2, 3)
    )


@eager
def case_instance_norm(t, D):
    return through(t, D.InstanceNorm(2), leaf(t, 2, 2, 3, 2))


@eager
def case_group_norm(t, D):
    attr, x = t.fluid.ParamAttr(), leaf(t, 2, 4, 3, 2)
    plain = D.GroupNorm(4, 2)(x).numpy()
    return dict(through(t, D.GroupNorm(4, 2, param_attr=attr, bias_attr=attr), x), plain=plain)


@eager
def case_spectral_norm(t, D):
    layer = fill(t, D.SpectralNorm([2, 3, 2], dim=1, power_iters=2))
    return dict(out=layer(leaf(t, 2, 3, 2)).numpy(), keys=list(layer.state_dict()))


@eager
def case_prelu(t, D):
    model = D.Sequential(
        D.PRelu("all"), D.PRelu("channel", 3), D.PRelu("element", input_shape=[2, 3, 2, 2])
    )
    return through(t, model, leaf(t, 2, 3, 2, 2))


@eager
def case_bilinear(t, D):
    return through(t, D.BilinearTensorProduct(2, 3, 4, act="tanh"), leaf(t, 3, 2), leaf(t, 3, 3))


@eager
def case_gru_unit_outputs(t, D):
    cell = fill(t, D.GRUUnit(6, activation="relu", bias_attr=False))
    outputs = cell(leaf(t, 2, 6), leaf(t, 2, 2))
    return {str(at): out.numpy() for at, out in enumerate(outputs)}


@eager
def case_sparse_embedding(t, D):
    layer = fill(t, D.Embedding([6, 2], is_sparse=True))
    optimizer = t.fluid.optimizer.Adagrad(0.1, parameter_list=layer.parameters())
    loss = t.layers.reduce_sum(
        t.layers.sin(layer(D.to_variable(np.array([[4, 1], [4, 0]], "int64"))))
    )
    loss.backward()
    rows, ids = layer.weight.gradient()
    optimizer.minimize(loss)
    layer.clear_gradients()
    return dict(state(layer), rows=rows, ids=ids, is_gone=layer.weight.gradient() is None)


@eager
def case_distance_losses(t, D):
    x, y = leaf(t, 3, 2), D.to_variable(t.rand(3, 2))
    kinds = [(kind, how) for kind in ("MSELoss", "L1Loss") for how in ("none", "mean", "sum")]
    return {kind + how: getattr(D, kind)(how)(x, y).numpy() for kind, how in kinds}


@eager
def case_bce_loss(t, D):
    x, y = leaf(t, 3, 2, low=0.1, high=0.9), D.to_variable(t.rand(3, 2, low=0.0))
    sure = D.to_variable(np.array([0, 1, 1], "float32"))
    edges = D.BCELoss(reduction="none")(sure, sure[::-1]).numpy()
    return dict(through(t, D.BCELoss(D.to_variable(t.rand(2, low=0.5))), x, y), edges=edges)


@eager
def case_nll_loss(t, D):
    weight, label = (
        D.to_variable(t.rand(4, low=0.5)),
        D.to_variable(np.array([3, 1, 0, 3], "int64")),
    )
    maps = D.NLLLoss(reduction="none")(leaf(t, 2, 3, 2, 2), D.to_variable(t.ints(3, 2, 2, 2)))
    return dict(
        through(t, D.NLLLoss(weight, ignore_index=1), leaf(t, 4, 4), label), maps=maps.numpy()
    )


@eager
def case_data_parallel_alone(t, D):
    model, loss = regression(t, D)
    wrapped = D.parallel.DataParallel(model, D.parallel.ParallelStrategy())
    scaled = wrapped.scale_loss(loss())
    scaled.backward()
    wrapped.apply_collective_grads()
    env, keys = D.parallel.Env(), list(wrapped.state_dict())
    ranks = [env.nranks, env.local_rank, env.dev_id]
    return dict(loss=scaled.numpy(), keys=keys, ranks=ranks, name=wrapped.full_name())


def case_traced_layer_with_two_results(t):
    D, L = t.fluid.dygraph, t.layers

    class Pair(D.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.out = D.Embedding([7, 3]), D.Linear(3, 2)
            self.norm, self.drop = D.BatchNorm(2), D.Dropout(0.5)

        def forward(self, ids, shift):
            hidden = self.norm(self.out(L.reduce_sum(self.words(ids), 1)))
            return self.drop(hidden) + shift, L.softmax(hidden * 2)

    with D.guard(t.place):
        model, ids = fill(t, Pair()), t.ints(7, 5, 2)
        model.eval()
        _, traced = D.TracedLayer.trace(
            model, [D.to_variable(t.ints(7, 3, 4)), D.to_variable(t.rand(2))]
        )
        first, second = traced([D.to_variable(ids), D.to_variable(t.rand(2))])
        traced.save_inference_model(t.tmp, feed=[0], fetch=[1])
    program, feeds, fetches = t.fluid.io.load_inference_model(t.tmp, t.exe)
    loaded = t.exe.run(program, {feeds[0]: ids}, fetches)[0]
    types = [op.type for op in traced.program.global_block().ops]
    return dict(first=first, second=second, loaded=loaded, feeds=feeds, types=types)


def case_layers_in_a_static_program(t):
    D = t.fluid.dygraph
    model = D.Sequential(D.BatchNorm(2), D.Pool2D(2), D.Linear(3, 3, act="tanh"), D.LayerNorm(3))
    return t.backward(model(t.input("x", t.rand(3, 2, 4, 4), grad=True)))
