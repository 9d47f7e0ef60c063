"""Saving and loading parameters, checkpoints and inference models."""

import os
import pickle

import numpy as np


def trained_model(t):
    """A small regression after two Adam steps. Returns its prediction and its loss."""
    x, y = t.input("x", t.rand(5, 4)), t.input("y", t.rand(5, 2))
    out = t.layers.fc(t.layers.fc(x, 3, act="tanh"), 2)
    loss = t.layers.mse_loss(out, y)
    t.fluid.optimizer.Adam(0.05).minimize(loss)
    t.start()
    steps(t, loss)
    return out, loss


def steps(t, loss):
    return [t.exe.run(feed=t.feed, fetch_list=[loss])[0] for _ in range(2)]


def resume(t, save, load):
    """Save, train on, start afresh, load and train again."""
    _, loss = trained_model(t)
    save()
    continued = steps(t, loss)
    t.exe.run(t.fluid.default_startup_program())
    load()
    return dict(continued=continued, resumed=steps(t, loss), files=sorted(os.listdir(t.tmp)))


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


def case_params_one_file_each(t):
    io = t.fluid.io
    return resume(t, lambda: io.save_params(t.exe, t.tmp), lambda: io.load_params(t.exe, t.tmp))


def case_chosen_variables(t):
    io = t.fluid.io
    return resume(
        t,
        lambda: io.save_vars(
            t.exe, t.tmp, vars=t.fluid.default_main_program().all_parameters(), filename="some"
        ),
        lambda: io.load_vars(
            t.exe, t.tmp, vars=t.fluid.default_main_program().all_parameters(), filename="some"
        ),
    )


def case_persistables_one_file_each(t):
    io = t.fluid.io
    return resume(
        t, lambda: io.save_persistables(t.exe, t.tmp), lambda: io.load_persistables(t.exe, t.tmp)
    )


def case_persistables_combined(t):
    io = t.fluid.io
    return resume(
        t,
        lambda: io.save_persistables(t.exe, t.tmp, filename="all"),
        lambda: io.load_persistables(t.exe, t.tmp, filename="all"),
    )


def case_save_and_load(t):
    F, main, path = t.fluid, t.fluid.default_main_program(), os.path.join(t.tmp, "model")
    return resume(t, lambda: F.save(main, path), lambda: F.load(main, path, t.exe))


def case_program_state(t):
    F, main, path = t.fluid, t.fluid.default_main_program(), os.path.join(t.tmp, "model")
    _, loss = trained_model(t)
    F.save(main, path)
    state = F.io.load_program_state(path)
    state["fc_1.w_0"] = t.rand(3, 2)
    F.io.set_program_state(main, state)
    return dict(state, losses=steps(t, loss))


def case_inference_model_drops_training(t):
    out, _ = trained_model(t)
    t.fluid.io.save_inference_model(t.tmp, ["x"], [out], t.exe)
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, feeds, fetches = t.fluid.io.load_inference_model(t.tmp, t.exe)
        x = t.rand(3, 4)
        outs = [t.exe.run(program, {"x": x}, fetches)[0] for _ in range(2)]
    return dict(outs=outs, feeds=feeds, files=sorted(os.listdir(t.tmp)))


def case_inference_model_combined_with_lod(t):
    L, files = t.layers, dict(model_filename="graph", params_filename="weights")
    tokens = L.fc(
        L.dropout(L.embedding(t.input("words", t.ints(8, 5, 1), [[2, 3]]), [8, 4]), 0.4), 3
    )
    pooled = L.sequence_pool(tokens, "sum")
    t.start()
    t.fluid.io.save_inference_model(t.tmp, ["words"], [pooled, tokens], t.exe, **files)
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, _, fetches = t.fluid.io.load_inference_model(t.tmp, t.exe, **files)
        t.feed["words"] = t.fluid.create_lod_tensor(t.ints(8, 7, 1), [[1, 4, 2]], t.place)
        return dict(
            t.fetch(program, pooled=fetches[0], tokens=fetches[1]), files=sorted(os.listdir(t.tmp))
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
