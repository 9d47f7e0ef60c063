"""Predictors of saved models."""

import numpy as np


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
