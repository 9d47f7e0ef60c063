"""Dygraph's variables, layers, hooks, schedules and optimizer state, with further arguments."""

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
            param.set_value(t.rng.uniform(-0.5, 0.5, param.shape).astype(param.numpy().dtype))
    return layer


def state(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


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


def train(optimizer, compute_loss, count=3):
    rates = []
    for _ in range(count):
        loss = compute_loss()
        loss.backward()
        optimizer.minimize(loss)
        optimizer.clear_gradients()
        rates.append(float(optimizer.current_step_lr()))
    return rates


def arrays(optimizer):
    found = optimizer.state_dict().items()
    return {key: value.numpy() for key, value in found if key != "LR_Scheduler"}


def fit(t, D, name, *arguments, **options):
    model, loss = regression(t, D)
    optimizer = getattr(t.fluid.optimizer, name)(
        *arguments, parameter_list=model.parameters(), **options
    )
    rates = train(optimizer, loss)
    return dict(state(model), rates=rates, **arrays(optimizer))


def calls(schedule, count=8):
    return [float(schedule().numpy()[0]) for _ in range(count)]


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
def case_momentum_with_a_schedule(t, D):
    return fit(t, D, "Momentum", D.ExponentialDecay(0.2, 2, 0.5), 0.8, use_nesterov=True)


@eager
def case_adam_state(t, D):
    return fit(t, D, "Adam", 0.05, epsilon=1e-3, regularization=t.fluid.regularizer.L2Decay(0.1))


@eager
def case_rmsprop_clipped_by_value(t, D):
    return fit(
        t, D, "RMSProp", 0.02, epsilon=1e-3, grad_clip=t.fluid.clip.GradientClipByValue(0.05)
    )


@eager
def case_adamax_clipped_by_norm(t, D):
    return fit(t, D, "Adamax", 0.02, grad_clip=t.fluid.clip.GradientClipByNorm(0.05))


@eager
def case_lamb_with_a_schedule_from_layers(t, D):
    return fit(t, D, "Lamb", t.layers.piecewise_decay([1], [0.1, 0.02]))


@eager
def case_parameter_attributes(t, D):
    F = t.fluid
    weight = F.ParamAttr(learning_rate=0.5, regularizer=F.regularizer.L1Decay(0.05))
    model, loss = regression(t, D, param_attr=weight, bias_attr=F.ParamAttr(trainable=False))
    train(F.optimizer.SGD(0.3, parameter_list=model.parameters()), loss)
    return state(model)


@eager
def case_cleared_gradients_still_drive_momentum(t, D):
    model, loss = regression(t, D)
    optimizer = t.fluid.optimizer.Momentum(0.2, 0.9, parameter_list=model.parameters())
    x = D.to_variable(t.rand(2, 3))
    train(optimizer, loss, 1)
    train(optimizer, lambda: t.layers.mean(model[1](x)), 2)
    return state(model)


@eager
def case_ernie_adamw(t, D):
    L = t.layers

    class LinearDecay(D.learning_rate_scheduler.LearningRateDecay):
        def step(self):
            if self.step_num < 2:
                return self.create_lr_var(0.1 * self.step_num / 2)
            return (1 - self.create_lr_var(self.step_num / 8.0)) ** 1.0 * 0.1

    class AdamW(t.fluid.optimizer.AdamOptimizer):
        def apply_optimize(self, loss, startup_program, params_grads):
            super().apply_optimize(loss, startup_program, params_grads)
            for p, _ in params_grads:
                if not p.name.endswith("b_0"):
                    L.assign(p * (1.0 - 0.5 * float(self.current_step_lr())), p)

    model, loss = regression(t, D)
    clip = t.fluid.clip.GradientClipByGlobalNorm(0.3)
    optimizer = AdamW(
        LinearDecay(), epsilon=1e-3, parameter_list=model.parameters(), grad_clip=clip
    )
    rates = train(optimizer, loss, 5)
    return dict(state(model), rates=rates, last=optimizer._global_learning_rate().numpy())


def case_resuming_an_optimizer(t):
    D, saved = t.fluid.dygraph, None
    for _ in range(2):
        with D.guard(t.place):
            model, loss = regression(t, D)
            optimizer = t.fluid.optimizer.Adam(
                D.NoamDecay(100, 3), epsilon=1e-3, parameter_list=model.parameters()
            )
            if saved:
                model.set_dict(saved[0])
                optimizer.set_dict(saved[1])
            rates = train(optimizer, loss)
            schedule = optimizer.state_dict()["LR_Scheduler"]
            saved = state(model), dict(arrays(optimizer), LR_Scheduler=schedule)
    return dict(saved[0], rates=rates, step=schedule["step_num"])


@eager
def case_step_schedules(t, D):
    schedules = [
        D.NaturalExpDecay(0.5, 3, 0.4, staircase=True, begin=2),
        D.InverseTimeDecay(0.5, 2, 0.3, step=2),
        D.PolynomialDecay(1.0, 3, 0.1, 2.0, cycle=True),
        D.PolynomialDecay(1.0, 5),
        D.CosineDecay(1.0, 2, 5),
        D.NoamDecay(9, 3, learning_rate=2.0),
        D.PiecewiseDecay([2, 7], [3.0, 2.0, 1.0], 1, 2),
        D.LinearLrWarmup(0.4, 4, 0.1, 0.5),
        D.LinearLrWarmup(D.ExponentialDecay(1.0, 1, 0.5), 3, 0.0, 0.5, begin=0),
    ]
    return dict(rates=[calls(each) for each in schedules])


@eager
def case_epoch_schedules(t, D):
    schedules = [
        D.StepDecay(0.5, 3),
        D.MultiStepDecay(0.5, [1, 4], 0.5),
        D.LambdaDecay(0.5, lambda e: 0.9**e),
    ]
    rates = []
    for epoch in [None] * 5 + [1]:
        rates.append([calls(each, 2) for each in schedules])
        for each in schedules:
            each.epoch(epoch)
    return dict(
        rates=rates,
        last=[calls(each, 1) for each in schedules],
        keys=sorted(schedules[0].state_dict()),
    )


@eager
def case_plateaus(t, D):
    schedules = [
        D.ReduceLROnPlateau(1.0, decay_rate=0.5, patience=1, cooldown=1, min_lr=0.2),
        D.ReduceLROnPlateau(1.0, "max", 0.5, 0, threshold=0.5, threshold_mode="abs"),
    ]
    rates = []
    for loss in [3, 2, 2, 2.2, 4, 2, 3, 3, 1, 5, 5, 5, 5, 5]:
        for each in schedules:
            each.step(D.to_variable(np.array([loss], "float32")))
        rates.append([calls(each, 1) for each in schedules])
    return dict(rates=rates, keys=sorted(schedules[0].state_dict()))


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
