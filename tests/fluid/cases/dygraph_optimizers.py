"""Optimizers, schedules and their state in dygraph."""

import functools

import numpy as np


def eager(case):
    @functools.wraps(case)
    def run(t):
        with t.fluid.dygraph.guard(t.place):
            return case(t, t.fluid.dygraph)

    return run


def fill(t, layer):
    for _, param in sorted(layer.named_parameters(), key=lambda item: item[0]):
        if param.trainable:
            param.set_value(t.rng.uniform(-0.5, 0.5, param.shape).astype(param.numpy().dtype))
    return layer


def state(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


def descend(model, optimizer, compute_loss, count=3):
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
def case_adam_with_global_norm_clip(t, D):
    model, clip = perceptron(t, D), t.fluid.clip.GradientClipByGlobalNorm(0.05)
    optimizer = t.fluid.optimizer.Adam(
        0.05, epsilon=1e-3, parameter_list=model.parameters(), grad_clip=clip
    )
    return descend(model, optimizer, regression_loss(t, D, model))


@eager
def case_partial_parameter_list_with_schedule(t, D):
    model = perceptron(t, D)
    optimizer = t.fluid.optimizer.SGD(
        D.PiecewiseDecay([2], [0.5, 0.1], 0), parameter_list=model[1].parameters()
    )
    return descend(model, optimizer, regression_loss(t, D, model), 4)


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
