"""The workloads as Fluid 1.8 programs, for Paddle and for `lodflow.fluid` alike."""

from __future__ import annotations

import tempfile
from typing import Any

import numpy as np
from workloads import ADAM_RATE, HEAD_WIDTH, SGD_RATE, Batch, Step, Workload, pad


def _bigru(layers: Any, x: Any, size: int, form: str) -> Any:
    bias = None if form == "predictor" else False  # Paddle's predictor fuses only an fc with a bias
    both = [
        layers.dynamic_gru(layers.fc(x, 3 * size, bias_attr=bias), size, is_reverse=reverse)
        for reverse in (False, True)
    ]
    return layers.concat(both, axis=1)


def _encoder_layer(layers: Any, x: Any, bias: Any, sizes: Workload) -> Any:
    def dense(x: Any, size: int, act: str | None = None) -> Any:
        return layers.fc(x, size, num_flatten_dims=2, act=act)

    def heads() -> Any:
        shape = [0, 0, sizes.heads, HEAD_WIDTH]
        split = layers.reshape(dense(x, sizes.embed), shape, inplace=True)
        return layers.transpose(split, [0, 2, 1, 3])

    scores = layers.matmul(heads(), heads(), transpose_y=True, alpha=HEAD_WIDTH**-0.5)
    mixed = layers.transpose(layers.matmul(layers.softmax(scores + bias), heads()), [0, 2, 1, 3])
    mixed = layers.reshape(mixed, [0, 0, sizes.embed], inplace=True)
    x = layers.layer_norm(x + dense(mixed, sizes.embed), begin_norm_axis=2)
    x = x + dense(dense(x, sizes.hidden, "relu"), sizes.embed)
    return layers.layer_norm(x, begin_norm_axis=2)


def _transformer(fluid: Any, sizes: Workload) -> Any:
    layers = fluid.layers
    x = fluid.embedding(fluid.data("ids", [None, None], "int64"), [sizes.vocab, sizes.embed])
    mask, bias = fluid.data("mask", [None, None]), fluid.data("bias", [None, sizes.heads, -1, -1])
    for _ in range(sizes.layers):
        x = _encoder_layer(layers, x, bias, sizes)
    shares = layers.unsqueeze(mask / layers.reduce_sum(mask, 1, keep_dim=True), [1])
    return layers.reshape(layers.matmul(shares, x), [-1, sizes.embed])


def _features(fluid: Any, sizes: Workload, form: str) -> Any:
    """One row a sequence, or for a tagger one row a token."""
    if sizes.model == "transformer":
        return _transformer(fluid, sizes)
    layers, ids = fluid.layers, fluid.data("ids", [None, 1], "int64", lod_level=1)
    x = layers.embedding(ids, [sizes.vocab, sizes.embed], is_sparse=True)
    if sizes.model == "bag_of_words":
        return layers.tanh(layers.sequence_pool(x, "sum"))
    for _ in range(sizes.layers):
        if sizes.model == "lstm":
            gates = layers.fc(x, 4 * sizes.hidden, bias_attr=False)
            x = layers.dynamic_lstm(gates, 4 * sizes.hidden, use_peepholes=False)[0]
        else:
            x = _bigru(layers, x, sizes.hidden, form)
    if sizes.model == "tagger":
        return x
    return layers.sequence_pool(x, "last" if sizes.model == "lstm" else "max")


def _build(fluid: Any, sizes: Workload, form: str) -> Any:
    """Add the model to the default programs, and return what a step fetches."""
    layers = fluid.layers
    if sizes.model == "regression":
        guess = layers.fc(fluid.data("x", [None, sizes.embed]), 1)
        losses = layers.square_error_cost(guess, fluid.data("y", [None, 1]))
    else:
        scores = layers.fc(_features(fluid, sizes, form), sizes.classes)
        if sizes.model == "tagger":
            layers.create_parameter([sizes.classes + 2, sizes.classes], "float32", name="moves")
            return layers.crf_decoding(scores, fluid.ParamAttr(name="moves"))
        losses = layers.softmax_with_cross_entropy(scores, fluid.data("label", [None, 1], "int64"))
    loss = layers.mean(losses)
    if sizes.model in ("regression", "bag_of_words"):
        fluid.optimizer.SGD(SGD_RATE).minimize(loss)
    else:
        fluid.optimizer.Adam(ADAM_RATE).minimize(loss)
    return loss


def _feed(fluid: Any, place: Any, sizes: Workload, batch: Batch) -> dict[str, Any]:
    if sizes.model == "regression":
        return {"x": batch.ids, "y": batch.labels}
    feed = {} if sizes.model == "tagger" else {"label": batch.labels.reshape(-1, 1)}
    if sizes.model == "transformer":
        feed["ids"], real = pad(batch)
        feed["mask"] = real.astype("float32")
        keys = (feed["mask"][:, None, None, :] - 1) * 1e9  # Paddle is slower if it has to broadcast
        feed["bias"] = keys.repeat(real.shape[1], axis=2).repeat(sizes.heads, axis=1)
    else:
        ids = feed["ids"] = fluid.LoDTensor()
        ids.set(batch.ids.reshape(-1, 1), place)
        ids.set_recursive_sequence_lengths([batch.lengths.tolist()])
    return feed


def _predicting(fluid: Any, executor: Any, program: Any, fetch: Any, threads: int) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        fluid.io.save_inference_model(folder, ["ids"], [fetch], executor, program)
        config = fluid.core.AnalysisConfig(folder)
        config.disable_glog_info()
        config.switch_use_feed_fetch_ops(False)
        config.set_cpu_math_library_num_threads(threads)
        predictor = fluid.core.create_paddle_predictor(config)
    ids = predictor.get_input_tensor("ids")
    tags = predictor.get_output_tensor(predictor.get_output_names()[0])

    def step(batch: Batch) -> Any:
        ids.copy_from_cpu(batch.ids.reshape(-1, 1))
        ids.set_lod([[0, *batch.lengths.cumsum().tolist()]])
        predictor.zero_copy_run()
        return tags.copy_to_cpu()

    return step


def make_step(fluid: Any, sizes: Workload, form: str, threads: int) -> Step:
    """A new model, and the function that runs it on one batch.

    `form` is "executor", "parallel" (a replica on each thread) or "predictor" (taggers only).
    """
    program, startup, scope, place = (
        fluid.Program(),
        fluid.Program(),
        fluid.Scope(),
        fluid.CPUPlace(),
    )
    program.random_seed = startup.random_seed = 1
    with fluid.program_guard(program, startup), fluid.unique_name.guard():
        fetch = _build(fluid, sizes, form)
    executor = fluid.Executor(place)
    with fluid.scope_guard(scope):
        executor.run(startup)
        if form == "predictor":
            return _predicting(fluid, executor, program, fetch, threads)
    if form == "parallel":
        loss_name = None if sizes.model == "tagger" else fetch.name
        program = fluid.CompiledProgram(program).with_data_parallel(
            loss_name, places=fluid.cpu_places(threads)
        )
    options = {"scope": scope, "return_numpy": False, "use_program_cache": True}

    def step(batch: Batch) -> Any:
        feed = _feed(fluid, place, sizes, batch)
        return np.array(executor.run(program, feed, [fetch.name], **options)[0])

    return step
