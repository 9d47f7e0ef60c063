"""Further ways to save and load, and predictors."""

import os
import pickle

import numpy as np


def trained(t):
    x = t.input("x", t.rand(5, 4))
    hidden = t.layers.dropout(t.layers.batch_norm(t.layers.fc(x, 3)), 0.0)
    out = t.layers.fc(hidden, 2, param_attr="head/w")
    loss = t.layers.mean(t.layers.square(out))
    rate = t.layers.exponential_decay(0.1, 1, 0.5)
    t.fluid.optimizer.Momentum(rate, 0.9).minimize(loss)
    t.start()
    t.exe.run(feed=t.feed)
    return hidden, out, loss


def listing(t):
    found = [os.path.join(root, name) for root, _, names in os.walk(t.tmp) for name in names]
    return sorted(os.path.relpath(path, t.tmp).replace(os.sep, "/") for path in found)


def after_loading(t, loss, load):
    with t.fluid.scope_guard(t.fluid.Scope()):
        t.exe.run(t.fluid.default_startup_program())
        load()
        return dict(losses=[t.exe.run(feed=t.feed, fetch_list=[loss])[0] for _ in range(2)])


def tagger(t):
    words = t.input("words", t.ints(9, 6, 1), [[2, 4]])
    scale = t.input("scale", t.rand(6, 1))
    scores = t.layers.fc(t.layers.embedding(words, [9, 4]) * scale, 3)
    targets = [scores, t.layers.argmax(scores, 1), t.layers.sequence_pool(scores, "max")]
    t.start()
    t.fluid.io.save_inference_model(t.tmp, ["words", "scale"], targets, t.exe)
    config = t.fluid.core.AnalysisConfig(t.tmp)
    config.disable_glog_info()
    return config, np.array(t.feed["words"]), t.feed["scale"]


def described(tensors):
    results = {f"values{at}": tensor.as_ndarray() for at, tensor in enumerate(tensors)}
    return dict(
        results,
        names=[tensor.name for tensor in tensors],
        lod=tensors[0].lod,
        dtypes=[int(tensor.dtype) for tensor in tensors],
        ids=tensors[1].data.int64_data(),
    )


def case_nested_folders_and_a_slash_in_a_name(t):
    _, _, loss = trained(t)
    folder = os.path.join(t.tmp, "a", "b")
    t.fluid.io.save_persistables(t.exe, folder)
    results = after_loading(t, loss, lambda: t.fluid.io.load_persistables(t.exe, folder))
    return dict(results, files=listing(t))


def case_load_takes_a_folder(t):
    _, _, loss = trained(t)
    t.fluid.io.save_persistables(t.exe, t.tmp)
    return after_loading(t, loss, lambda: t.fluid.load(loss.block.program, t.tmp, t.exe))


def case_load_takes_a_combined_file(t):
    _, _, loss = trained(t)
    main, path = loss.block.program, os.path.join(t.tmp, "all")
    t.fluid.io.save_params(t.exe, t.tmp, filename="all")
    parameters = t.fluid.io.get_program_parameter(main)
    results = after_loading(t, loss, lambda: t.fluid.load(main, path, t.exe, parameters))
    return dict(results, **t.fluid.load_program_state(path, parameters))


def case_load_takes_a_suffix(t):
    _, _, loss = trained(t)
    main, path = loss.block.program, os.path.join(t.tmp, "epoch.1")
    t.fluid.save(main, path)
    keys = {}
    for suffix in "pdparams", "pdopt":
        with open(f"{path}.{suffix}", "rb") as file:
            keys[suffix] = sorted(pickle.load(file))
    return dict(after_loading(t, loss, lambda: t.fluid.load(main, path + ".pdopt", t.exe)), **keys)


def case_state_of_a_folder(t):
    trained(t)
    t.fluid.io.save_persistables(t.exe, t.tmp)
    return t.fluid.load_program_state(t.tmp)


def case_bytes_in_memory(t):
    _, _, loss = trained(t)
    data = t.fluid.io.save_persistables(t.exe, None)
    results = after_loading(t, loss, lambda: t.fluid.io.load_persistables(t.exe, None, None, data))
    return dict(results, size=len(data))


def case_predicate(t):
    _, _, loss = trained(t)
    io = t.fluid.io
    io.save_vars(
        t.exe, t.tmp, predicate=lambda v: io.is_persistable(v) and "velocity" not in v.name
    )

    def has_file(variable):
        return os.path.isfile(os.path.join(t.tmp, variable.name))

    results = after_loading(t, loss, lambda: io.load_vars(t.exe, t.tmp, predicate=has_file))
    return dict(results, files=listing(t))


def case_persistable_result_with_lod(t):
    out = t.layers.tanh(t.input("x", t.rand(5, 2), [[2, 3]]))
    out.persistable = True
    t.forward(out=out)
    t.fluid.io.save_persistables(t.exe, t.tmp)
    scope = t.fluid.Scope()
    with t.fluid.scope_guard(scope):
        t.fluid.io.load_persistables(t.exe, t.tmp)
    tensor = scope.find_var(out.name).get_tensor()
    return dict(values=np.array(tensor), offsets=tensor.lod())


def case_inference_model_from_the_middle(t):
    hidden, out, _ = trained(t)
    names = t.fluid.io.save_inference_model(t.tmp, hidden.name, out, t.exe)
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, feeds, targets = t.fluid.io.load_inference_model(t.tmp, t.exe)
        (result,) = t.exe.run(program, {feeds[0]: t.rand(2, 3)}, targets)
    ops = [op.type for op in program.global_block().ops]
    return dict(result=result, names=names, feeds=feeds, ops=ops, files=listing(t))


def case_inference_model_from_memory_saved_again(t):
    hidden, out, _ = trained(t)
    io, contents = t.fluid.io, []
    io.save_inference_model(t.tmp, ["x"], [out, hidden], t.exe, None, "m", "p")
    for name in "mp":
        with open(os.path.join(t.tmp, name), "rb") as file:
            contents.append(file.read())
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, feeds, targets = io.load_inference_model(None, t.exe, *contents)
        io.save_inference_model(os.path.join(t.tmp, "again"), feeds, targets[::-1], t.exe, program)
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, _, targets = io.load_inference_model(os.path.join(t.tmp, "again"), t.exe)
        first, second = t.exe.run(program, t.feed, targets)
    return dict(first=first, second=second, names=[v.name for v in targets], files=listing(t))


def case_program_only_and_not_for_deployment(t):
    _, out, _ = trained(t)
    for name, value in ("program_only", True), ("export_for_deployment", False):
        folder = os.path.join(t.tmp, name)
        t.fluid.io.save_inference_model(folder, ["x"], [out], t.exe, **{name: value})
    return dict(files=listing(t))


def case_gradient_of_a_loaded_model(t):
    out = t.layers.fc(t.input("x", t.rand(3, 4)), 2, act="tanh")
    t.start()
    t.fluid.io.save_inference_model(t.tmp, ["x"], [out], t.exe)
    program, _, (target,) = t.fluid.io.load_inference_model(t.tmp, t.exe)
    with t.fluid.program_guard(program, t.fluid.Program()):
        weight = program.global_block().var("fc_0.w_0")
        (gradient,) = t.fluid.gradients(t.layers.reduce_sum(target), weight)
    program.global_block()._remove_op([op.type for op in program.global_block().ops].index("fetch"))
    return dict(gradient=t.exe.run(program, t.feed, [gradient])[0])


def case_program_through_a_string(t):
    rnn, x = t.layers.DynamicRNN(), t.input("x", t.rand(5, 2), [[2, 3]])
    with rnn.block():
        step, memory = rnn.step_input(x), rnn.memory(shape=[3])
        state = t.layers.fc([step, memory], 3, act="tanh")
        rnn.update_memory(memory, state)
        rnn.output(state)
    out = rnn()
    t.start()
    program = t.fluid.Program.parse_from_string(out.block.program.desc.serialize_to_string())
    return dict(t.fetch(program, out=out.name), blocks=program.num_blocks)


def case_predictor_by_position(t):
    config, words, scale = tagger(t)
    core = t.fluid.core
    flat = core.PaddleTensor(words.reshape(-1), "scale")
    flat.shape, flat.lod = [6, 1], [[0, 1, 6]]
    predictor = core.create_paddle_predictor(config)
    shapes = predictor.get_input_tensor_shape()
    results = described(predictor.run([flat, core.PaddleTensor(scale)]))
    return dict(results, shapes=[shapes[name] for name in predictor.get_input_names()])


def case_predictor_by_name_with_buffers(t):
    config, words, scale = tagger(t)
    core = t.fluid.core
    config.switch_specify_input_names(True)
    built = core.PaddleTensor()
    built.name, built.shape, built.dtype = "scale", [6, 1], core.PaddleDType.FLOAT32
    built.data = core.PaddleBuf(scale.reshape(-1).tolist())
    ids = core.PaddleTensor(words, "words", [[0, 3, 6]])
    results = described(core.create_paddle_predictor(config).clone().run([built, ids]))
    return dict(results, record=list(core.paddle_tensor_to_bytes(ids)))


def case_predictor_zero_copy(t):
    config, words, scale = tagger(t)
    config.switch_use_feed_fetch_ops(False)
    predictor, results = t.fluid.core.create_paddle_predictor(config), {}
    ids, output = predictor.get_input_tensor("words"), predictor.get_output_names()[0]
    predictor.get_input_tensor("scale").copy_from_cpu(scale)
    for turn, offsets in enumerate(([0, 6], [0, 2, 3, 6])):
        ids.reshape([6, 1])
        ids.copy_from_cpu(np.roll(words, turn))
        ids.set_lod([offsets])
        predictor.zero_copy_run()
        tensor = predictor.get_output_tensor(output)
        results[f"values{turn}"], results[f"offsets{turn}"] = tensor.copy_to_cpu(), tensor.lod()
    return dict(results, shape=tensor.shape(), dtype=int(tensor.type()))


def case_native_config(t):
    _, words, scale = tagger(t)
    core = t.fluid.core
    config = core.NativeConfig()
    config.model_dir = t.tmp
    inputs = [core.PaddleTensor(words, lod=[[0, 6]]), core.PaddleTensor(scale)]
    tensors = core.create_paddle_predictor(config).run(inputs)
    return {f"values{at}": tensor.as_ndarray() for at, tensor in enumerate(tensors)}
