"""Predictors and their tensors. What they share with Fluid is in cases/predictors.py."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid
from lodflow.errors import ArgumentError, ArgumentTypeError, FeedError, MissingFileError
from lodflow.fluid._inference.models import LoadedModel
from lodflow.fluid.core import AnalysisConfig, PaddleBuf, PaddleTensor, create_paddle_predictor

HERE = Path(__file__).parent
MODELS = HERE / "fixtures" / "models"
exchange = SimpleNamespace(**runpy.run_path(str(HERE / "exchange.py")))


@pytest.fixture
def tagger():
    return exchange.predictor_for(fluid, MODELS / "bigru_crf")


def sentences(seed):
    rng = np.random.default_rng(seed)
    offsets = [0, *np.cumsum(rng.integers(1, 9, rng.integers(1, 5))).tolist()]
    return rng.integers(0, 50, (offsets[-1], 1)), [offsets]


def through_run(predictor, seed):
    words, offsets = sentences(seed)
    return [(x.as_ndarray(), x.lod) for x in predictor.run([PaddleTensor(words, lod=offsets)])]


def through_handles(predictor, seed):
    (words, offsets), handle = sentences(seed), predictor.get_input_tensor("words")
    handle.copy_from_cpu(words)
    handle.set_lod(offsets)
    predictor.zero_copy_run()
    outputs = map(predictor.get_output_tensor, predictor.get_output_names())
    return [(x.copy_to_cpu(), x.lod()) for x in outputs]


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_threads_share_a_predictor_from_its_first_run(tagger, pool):
    shared = list(pool.map(lambda seed: through_run(tagger, seed), range(60)))
    cloned = list(pool.map(lambda seed: through_handles(tagger.clone(), seed), range(60)))
    expected = [through_run(tagger, seed) for seed in range(60)]
    np.testing.assert_equal(shared, expected)
    np.testing.assert_equal(cloned, expected)


def test_threads_make_and_run_predictors_of_different_models(pool):
    folders = sorted(MODELS.iterdir()) * 2
    results = pool.map(lambda folder: exchange.run_with_predictor(fluid, folder), folders)
    for result, folder in zip(results, folders, strict=True):
        exchange.compare(result, folder)


def test_a_predictor_keeps_to_itself():
    with fluid.scope_guard(scope := fluid.Scope()), fluid.dygraph.guard():
        folder = MODELS / "text_cnn"
        exchange.compare(exchange.run_with_predictor(fluid, folder), folder)
    assert not scope.local_var_names()


def test_a_model_in_memory_and_a_copied_config():
    folder, config = MODELS / "ocr_ctc", AnalysisConfig()
    program, weights = (folder / "__model__").read_bytes(), (folder / "params").read_bytes()
    config.set_model_buffer(program, len(program), weights, len(weights))
    config.switch_ir_optim(False)
    twin = AnalysisConfig(config)
    config.set_model("elsewhere")
    assert twin.model_from_memory() and not twin.ir_optim() and not config.model_from_memory()
    exchange.compare(
        exchange.run_with_predictor(fluid, folder, create_paddle_predictor(twin)), folder
    )


def test_an_inner_variable_can_be_watched(tagger):
    handle = tagger.get_output_tensor("embedding_0.tmp_0")
    through_handles(tagger, 0)
    table = np.array(tagger.scope().find_var("embedding_0.w_0").get_tensor())
    np.testing.assert_array_equal(handle.copy_to_cpu(), table[sentences(0)[0][:, 0]])


def test_other_types_are_converted_without_losing_values(tagger):
    words, offsets = sentences(1)
    (tags, *_) = tagger.run([PaddleTensor(words.astype("int32"), lod=offsets)])
    np.testing.assert_array_equal(tags.as_ndarray(), through_run(tagger, 1)[0][0])
    assert PaddleTensor(np.array([0.5])).as_ndarray().tolist() == [0.5]
    assert PaddleTensor([0.5]).dtype == fluid.core.PaddleDType.FLOAT32


def test_a_tensor_copies_unless_told_not_to():
    array = np.zeros(2, "float32")
    copied, shared = PaddleTensor(array), PaddleTensor(array, copy=False)
    array += 1
    assert (copied.data.float_data(), shared.data.float_data()) == ([0, 0], [1, 1])


def test_mistakes_name_the_input(tagger):
    tensor = PaddleTensor(np.arange(4), lod=[[0, 4]])
    with pytest.raises(FeedError, match="takes 1 input, and got 2"):
        tagger.run([tensor, tensor])
    with pytest.raises(FeedError, match="nothing for 'words'"):
        tagger.run([])
    with pytest.raises(ArgumentTypeError, match="list of PaddleTensors"):
        tagger.run([np.arange(4)])
    tensor.shape = [5, 1]
    with pytest.raises(FeedError, match=r"'words' is int64\[5, 1\].* 40 bytes.* 32"):
        tagger.run([tensor])
    tensor.shape, tensor.data = [4, 1], PaddleBuf([1, 2, 3, 4])
    with pytest.raises(FeedError, match="holds float32"):
        tagger.run([tensor])
    tensor.data, tensor.lod = PaddleBuf(np.arange(4)), [[1, 3]]
    with pytest.raises(FeedError, match="'words' has a wrong LoD"):
        tagger.run([tensor])
    with pytest.raises(lf.errors.IndexRangeError, match="words"):
        tagger.run([PaddleTensor([[999]], lod=[[0, 1]])])
    with pytest.raises(FeedError, match="Did you mean 'words'"):
        tagger.get_input_tensor("word")
    with pytest.raises(FeedError, match="'words' has no value"):
        tagger.zero_copy_run()


def test_mistakes_in_a_config():
    with pytest.raises(ArgumentError, match="names no model"):
        create_paddle_predictor(AnalysisConfig())
    with pytest.raises(MissingFileError, match="Did you mean 'text_cnn'"):
        create_paddle_predictor(AnalysisConfig(MODELS / "textcnn"))
    with pytest.raises(ArgumentTypeError, match="AnalysisConfig"):
        create_paddle_predictor(str(MODELS / "text_cnn"))
    with pytest.raises(ArgumentTypeError, match="set of names"):
        AnalysisConfig().quantizer_config().set_enabled_op_types("mul")


def quantized(folder, op_types=()):
    files = [folder / "__model__", folder / "params"] if exchange.params_name(folder) else [folder]
    config = AnalysisConfig(*files)
    config.enable_quantizer()
    config.quantizer_config().set_enabled_op_types(op_types)
    predictor = create_paddle_predictor(AnalysisConfig(config))
    return predictor, {op.type for block in predictor._model.program.blocks for op in block.ops}


@pytest.mark.parametrize("folder", sorted(MODELS.iterdir()), ids=lambda folder: folder.name)
def test_a_quantised_model_keeps_its_results(folder):
    predictor, types = quantized(folder)
    assert "quantized_mul" in types and not types & {"mul", "lookup_table"}
    found = exchange.run_with_predictor(fluid, folder, predictor)
    for at, (array, offsets) in enumerate(found):
        want, want_offsets = exchange.recorded(folder, "fetch")[str(at)]
        assert (array.dtype, [list(level) for level in offsets]) == (want.dtype, want_offsets)
        # The weights are nearly random, so a beam search meets ties and then goes another way.
        share = 0.6 if "beam" in folder.name else 0.9
        assert np.isclose(array, want, 0.05, 0.05).mean() > share


def test_only_the_enabled_op_types_are_quantised():
    assert {"quantized_mul", "lookup_table"} <= quantized(MODELS / "text_cnn", {"fc"})[1]


def test_a_tied_table_is_quantised_once_and_a_weight_with_other_users_is_kept(tmp_path):
    main, startup, exe = fluid.Program(), fluid.Program(), fluid.Executor(fluid.CPUPlace())
    with fluid.program_guard(main, startup), fluid.scope_guard(fluid.Scope()):
        x = fluid.embedding(fluid.data("ids", [None, 3], "int64"), [40, 24], param_attr="table")
        x = fluid.layers.fc(x, 24, num_flatten_dims=2, param_attr="w")
        table, w = map(main.global_block().var, ("table", "w"))
        y = fluid.layers.matmul(x, table, transpose_y=True) + fluid.layers.mean(w)
        exe.run(startup)
        (expected,) = exe.run(main, {"ids": (ids := np.arange(6).reshape(2, 3))}, [y])
        fluid.io.save_inference_model(str(tmp_path), ["ids"], [y], exe, main)
    predictor, types = quantized(tmp_path)
    assert {"quantized_mul", "quantized_lookup_table", "mul"} <= types
    assert np.array(predictor.scope().find_var("table").get_tensor()).dtype == np.uint8
    found = predictor.run([PaddleTensor(ids)])[0].as_ndarray()
    np.testing.assert_allclose(found, expected, 0, 0.05 * np.abs(expected).max())


def test_a_model_is_a_function_of_lodflow_tensors():
    folder = MODELS / "stacked_lstm_sentiment"
    words, (offsets,) = exchange.recorded(folder, "feed")["words"]
    model, tensor = LoadedModel(folder), lf.tensor(words, lengths=np.diff(offsets))
    for results in model(tensor), model(words=tensor):
        exchange.compare([(x.numpy(), x.lod.tolist() if x.lod else []) for x in results], folder)
    with pytest.raises(FeedError, match="and got 2"):
        model(tensor, words=tensor)
