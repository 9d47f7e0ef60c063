"""Whole dygraph programs, tiny, built with the idioms of published Fluid models."""

import functools
import os

import numpy as np

WORDS, WIDTH, BEAM, END = 9, 4, 2, 1


def eager(case):
    @functools.wraps(case)
    def run(t):
        with t.fluid.dygraph.guard(t.place):
            return case(t, t.fluid.dygraph, t.layers)

    return run


def fill(t, model):
    state = sorted(model.state_dict().items())
    model.set_dict({key: t.rand(*value.shape) for key, value in state})
    return model


def descend(optimizer, model, loss):
    loss.backward()
    optimizer.minimize(loss)
    model.clear_gradients()
    return loss.numpy()


def run_op(layer, op, inputs, outputs, **attrs):
    made = {
        slot: layer._helper.create_variable_for_type_inference(d) for slot, d in outputs.items()
    }
    layer._helper.append_op(type=op, inputs=inputs, outputs=made, attrs=attrs)
    return made


@eager
def case_tagger_that_appends_its_own_ops(t, D, L):
    F = t.fluid

    class Transitions(D.Layer):
        def __init__(self, name):
            super().__init__()
            self._table = self.create_parameter([5, 3], F.ParamAttr(name, learning_rate=0.2))

        weight = property(lambda self: self._table, lambda self, new: setattr(self, "_table", new))

    class Tagger(D.Layer):
        def __init__(self):
            super().__init__()
            decayed = F.ParamAttr(regularizer=F.regularizer.L2DecayRegularizer(0.01))
            self.words = D.Embedding([WORDS, 3 * WIDTH], param_attr="words")
            self.units = [self.add_sublayer("unit", D.GRUUnit(3 * WIDTH, decayed))]
            self.first, self.out = D.to_variable(np.zeros((2, WIDTH), "f")), D.Linear(WIDTH, 3)
            self.trained, self.decoding = Transitions("trained"), Transitions("crfw")

        def forward(self, ids, tags, length):
            x, hidden, states = self.words(ids), self.first, []
            for n in reversed(range(x.shape[1])):
                hidden = self.units[0](L.reshape(x[:, n : n + 1, :], [-1, x.shape[2]]), hidden)[0]
                states.insert(0, L.reshape(hidden, [-1, 1, hidden.shape[1]]))
            inputs = {"Emission": [self.out(L.concat(states, 1))], "Length": [length]}
            slots = dict.fromkeys(
                ["Alpha", "EmissionExps", "TransitionExps", "LogLikelihood"], "float32"
            )
            training = dict(inputs, Transition=self.trained.weight, Label=[tags])
            cost = run_op(self, "linear_chain_crf", training, slots, is_test=False)
            self.decoding.weight = self.trained.weight
            inputs.update(Transition=self.decoding.weight, Label=None)
            path = run_op(self, "crf_decoding", inputs, {"ViterbiPath": "float32"}, is_test=False)
            return L.mean(cost["LogLikelihood"]), path["ViterbiPath"]

    model = fill(t, Tagger())
    optimizer = F.optimizer.AdamOptimizer(0.05, parameter_list=model.parameters())
    loader = F.io.DataLoader.from_generator(capacity=2, return_list=True)
    samples = [(t.ints(WORDS, 3), t.ints(3, 3), n) for n in (3, 1, 2, 3)]
    loader.set_sample_list_generator(F.io.batch(lambda: iter(samples), 2), places=t.place)
    losses, counts = [], []
    for ids, tags, length in loader():
        loss, path = model(ids, tags, length)
        losses.append(descend(optimizer, model, loss))
        slots = dict.fromkeys(["Precision", "Recall", "F1-Score"], "float32")
        slots.update({"Num%sChunks" % kind: "int64" for kind in ("Infer", "Label", "Correct")})
        inputs = {"Inference": [path], "Label": [tags], "SeqLength": [length]}
        scheme = dict(num_chunk_types=1, chunk_scheme="IOB", excluded_chunk_types=[])
        counts.append(
            [x.numpy() for x in run_op(model, "chunk_eval", inputs, slots, **scheme).values()]
        )
    F.save_dygraph(model.state_dict(), os.path.join(t.tmp, "step"))
    saved = F.load_dygraph(os.path.join(t.tmp, "step"))[0]
    return dict(saved, losses=losses, counts=counts, path=path.numpy())


@eager
def case_layer_that_makes_its_weights_at_the_first_call(t, D, L):
    class Dense(D.Layer):
        def __init__(self):
            super().__init__("float32")
            self.__weights = []

        def _build_once(self, inputs):
            for n, (x, attr) in enumerate(self._helper.iter_inputs_and_params(inputs, None)):
                weight = self.create_parameter([x.shape[1], 2], attr, self._dtype)
                self.__weights.append(self.add_parameter("_w%d" % n, weight))
            self._b = self.create_parameter([2], None, is_bias=True)

        def forward(self, inputs):
            out = {"Out": self._dtype}
            pairs = [{"X": x, "Y": w} for x, w in zip(inputs, self.__weights)]
            parts = [run_op(self, "mul", pair, out, x_num_col_dims=1)["Out"] for pair in pairs]
            total = run_op(self, "sum", {"X": parts}, out, use_mkldnn=False)["Out"]
            total = run_op(self, "elementwise_add", {"X": [total], "Y": [self._b]}, out, axis=1)
            return self._helper.append_activation(total["Out"], act="softsign")

    model, inputs = Dense(), [D.to_variable(t.rand(3, n)) for n in (2, 4)]
    model(inputs)
    out = fill(t, model)(inputs)
    loss = L.reduce_mean(L.cos_sim(out, inputs[0]))
    loss.backward(D.BackwardStrategy())
    return dict({p.name: p.gradient() for p in model.parameters()}, out=out.numpy())


@eager
def case_language_model_that_carries_its_state(t, D, L):
    F = t.fluid

    class Model(F.Layer):
        def __init__(self):
            super().__init__()
            self.words = F.Embedding([WORDS, WIDTH])
            self.weights = [self.add_parameter("w", self.create_parameter([2 * WIDTH, 2 * WIDTH]))]
            self.norm, self.out = F.LayerNorm(WIDTH), F.Linear(WIDTH, WORDS)

        def forward(self, ids, label, state):
            x, state, states = L.reshape(self.words(ids), [-1, 3, WIDTH]), state[0], []
            for n in range(3):
                gate, new = L.split(L.matmul(L.concat([x[:, n, :], state], 1), self.weights[0]), 2)
                state = state * L.sigmoid(gate) + L.tanh(new)
                states.append(state)
            costs = L.softmax_with_cross_entropy(self.out(self.norm(L.stack(states, 1))), label)
            mask = L.sequence_mask(D.to_variable(np.array([3, 2])), L.shape(ids)[1], "float32")
            return L.reduce_sum(L.reduce_mean(L.squeeze(costs, [2]) * mask, [0])), L.stack([state])

    model, clip = fill(t, Model()), F.clip.GradientClipByGlobalNorm(1.0)
    sgd = F.optimizer.SGD(
        L.piecewise_decay([1, 2], [1.0, 0.5, 0.1]), model.parameters(), None, clip
    )
    state, seen = D.to_variable(np.zeros((1, 2, WIDTH), "float32")), []
    for _ in range(3):
        loss, state = model(*[D.to_variable(t.ints(WORDS, 2, 3, 1)) for _ in "xy"], state)
        state = state.detach()
        seen.append([descend(sgd, model, loss), sgd._global_learning_rate().numpy()])
    return dict(seen=seen, printed="%.3f" % sgd._global_learning_rate().numpy())


@eager
def case_beam_search_written_with_gathers(t, D, L):
    words, out = fill(t, D.Embedding([WORDS, WIDTH])), fill(t, D.Linear(WIDTH, WORDS))
    words.eval()
    size, start = D.to_variable(np.full(1, WORDS)), D.to_variable(t.rand(2, 1, WIDTH))
    rows = L.expand(L.unsqueeze(L.range(0, 2, 1, "int64"), [1]), [1, BEAM])
    tokens, ends = [D.to_variable(np.full((2, BEAM), n, "int64")) for n in (0, END)]
    scores = L.expand(D.to_variable(np.array([[0.0, -1e7]], "float32")), [2, 1])
    done, cache = L.zeros_like(scores), L.fill_constant([2, BEAM, 0, WIDTH], start.dtype, 0)
    only_end = D.to_variable(np.where(np.arange(WORDS) == END, 0, -1e9).astype("float32"))
    chosen, parents = [], []

    def pick(x, beams):
        return L.gather_nd(x, L.stack([rows, beams], axis=2))

    for step in range(4):
        if L.reduce_all(L.cast(done, "bool")).numpy():
            break
        x = words(tokens) + start
        cache = L.concat([cache, L.reshape(x, x.shape[:2] + [1] + x.shape[2:])], axis=2)
        new = L.log(L.softmax(out(L.reduce_mean(cache, 2)), axis=2))
        ended = L.elementwise_mul(L.expand(L.unsqueeze(done, [2]), [1, 1, WORDS]), only_end, -1)
        new = L.elementwise_add(ended - L.elementwise_mul(new, done - 1, axis=0), scores, 0)
        penalty = np.power((5.0 + step) / 6.0, 0.6)
        scores, best = L.topk(L.reshape(new / penalty, [2, -1]), BEAM)
        scores *= penalty
        beams, tokens = L.elementwise_floordiv(best, size), best % WORDS
        cache = pick(cache, best // WORDS)
        done = L.cast(
            L.logical_or(L.cast(pick(done, beams), "bool"), L.equal(tokens, ends)), "float32"
        )
        chosen.append(tokens)
        parents.append(beams)
    found = L.gather_tree(L.stack(chosen), L.stack(parents))
    lowest = L.reduce_min(scores * done, 1) + (1.0 - L.reduce_max(done, 1)) * -1e7
    return dict(found=found.numpy(), last=found[:, :, -1].numpy(), lowest=lowest.numpy())


@eager
def case_schedules_and_weight_decay_by_subclassing(t, D, L):
    class WarmUp(D.learning_rate_scheduler.LearningRateDecay):
        def step(self):
            if self.step_num < 2:
                return self.create_lr_var(0.1 * (self.step_num / 2))
            return 0.1 * (1 - self.create_lr_var(self.step_num) / 8) ** 1.0 + 0.0

    class Constant(D.learning_rate_scheduler.LearningRateDecay):
        def step(self):
            return 0.05

    class Decaying(t.fluid.optimizer.AdamOptimizer):
        def apply_optimize(self, loss, startup_program, params_grads):
            super().apply_optimize(loss, startup_program, params_grads)
            for param, _ in params_grads:
                L.assign(param * (1.0 - 0.5 * self.current_step_lr()), param)

    results = {}
    for rate in [WarmUp(0, 1, "float32"), Constant(), D.NoamDecay(16, 2, learning_rate=0.5)]:
        model, x = fill(t, D.Linear(3, 2)), D.to_variable(t.rand(4, 3))
        optimizer = Decaying(rate, parameter_list=model.parameters())
        for _ in range(4):
            descend(optimizer, model, L.mean(L.square(model(x))))
        with D.base._switch_tracer_mode_guard_(is_train=False):
            results[type(rate).__name__] = L.dropout(model(x), 0.25).numpy()
    return results


@eager
def case_skip_gram(t, D, L):
    tables = D.LayerList([fill(t, D.Embedding([WORDS, WIDTH], param_attr=name)) for name in "ab"])
    optimizer, losses = t.fluid.optimizer.Adam(0.1, parameter_list=tables.parameters()), []
    for _ in range(2):
        centre, other = [table(D.to_variable(t.ints(WORDS, 5, 1))) for table in tables]
        similarity = L.reshape(L.reduce_sum(L.elementwise_mul(centre, other), dim=-1), [-1])
        label = D.to_variable(t.ints(2, 5).astype("float32"))
        loss = L.reduce_mean(L.sigmoid_cross_entropy_with_logits(similarity, label))
        losses.append(descend(optimizer, tables, loss))
    counts = [len(tables.sublayers(include_sublayers=deep)) for deep in (False, True)]
    return dict(losses=losses, table=tables._sub_layers["0"].weight.numpy(), counts=counts)
