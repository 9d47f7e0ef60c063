"""Building programs: variables, declarations, copies, text, and LoDTensor."""

import copy
import pickle

import numpy as np
import pytest

from lodflow import errors, fluid
from lodflow.fluid import layers


def block():
    return fluid.default_main_program().global_block()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: layers.matmul(x, fluid.data("y", [4, 2])), r"\(\?, 3\)"),
        (lambda x: layers.data("a", [3]) + layers.data("b", [4]), r"\(\?, 4\)"),
        (lambda x: x + np.ones(3), "combined with a ndarray"),
        (lambda x: x.astype("int64") * 0.5, "holds integers"),
        (lambda x: x.astype("complex64"), "element types"),
        (lambda x: x[:, ::0], "step is 0"),
        (lambda x: x[0, 3], "out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[[0, 1]], "layers.gather"),
        (list, "does not tell how many"),
        (lambda x: x.numpy(), "static program"),
        (lambda x: fluid.data("x", [None, 4]), "exists with the shape"),
        (lambda x: fluid.data("z", [None, "3"]), "list of ints"),
        (lambda x: layers.fc(x, 2, act="rleu"), "'rleu'"),
        (lambda x: [layers.fc(x, n, param_attr="w") for n in (2, 3)], "'w' exists"),
        (lambda x: layers.create_parameter([-1, 2], "float32"), "must be known"),
        (lambda x: fluid.backward.append_backward(x * 2), "one number"),
        (lambda x: block().append_op("relu", {"Y": x}, {"Out": x}), "no input 'Y'"),
        (lambda x: block().append_op("relu_grad", {"X": x}, {"Out": x}), "append_backward"),
        (lambda x: fluid.program_guard(fluid.Program), "with the brackets"),
        (lambda x: fluid.require_version("2.0.0"), "provides Fluid 1.8.5"),
        (lambda x: fluid.ParamAttr(initializer=fluid.initializer.Xavier), "an instance"),
    ],
)
def test_mistakes_surface_when_the_program_is_built(build, message):
    with pytest.raises(errors.LodflowError, match=message) as caught:
        build(fluid.data("x", [None, 3]))
    assert caught.value.site.filename == __file__


def test_a_wrong_declaration_does_not_stop_a_valid_program():
    x, index = layers.data("x", [2]), layers.data("index", [3])  # it is fed as int64 [n]
    picked = layers.gather(x, index)
    feed = {"x": np.eye(2, dtype="float32"), "index": np.array([1])}
    assert fluid.Executor(fluid.CPUPlace()).run(feed=feed, fetch_list=picked)[0].tolist() == [
        [0, 1]
    ]


@pytest.mark.parametrize(
    "key",
    [
        np.s_[..., 1],
        np.s_[::2, 1],
        np.s_[::-2],
        np.s_[3:0:-1],
        np.s_[:1:-1, 0],
        np.s_[-2::-1],
        np.s_[1, ::-1],
        np.s_[-1:-1:-1],
    ],
    ids=str,
)
def test_subscripts_mean_what_they_do_in_numpy(key):
    values = np.arange(15).reshape(5, 3)
    picked = fluid.data("x", [None, 3], "int64")[key]
    (result,) = fluid.Executor(fluid.CPUPlace()).run(feed={"x": values}, fetch_list=[picked])
    np.testing.assert_array_equal(result, values[key])


def test_large_integers_stay_exact_in_operators():
    big = 2**40 + 1
    results = fluid.Executor(fluid.CPUPlace()).run(
        feed={"n": [3]}, fetch_list=[(fluid.data("n", [1], "int64") + big) * np.int64(2)]
    )
    assert results[0].tolist() == [(3 + big) * 2]


@pytest.mark.parametrize("make", [fluid.Program.clone, copy.deepcopy])
def test_a_copy_has_blocks_ops_and_variables_of_its_own(make):
    x, flag = fluid.data("x", [2]), fluid.data("flag", [1], "bool")
    out = layers.cond(flag, lambda: x * 2, lambda: x)
    original = fluid.default_main_program()
    text, twin = str(original), make(original)
    assert str(twin) == text
    twin.block(1).ops[0]._set_attr("scale", 3.0)
    twin.global_block()._rename_var("x", "y")
    assert str(original) == text
    exe = fluid.Executor(fluid.CPUPlace())
    assert exe.run(twin, {"y": [1, 2], "flag": [True]}, [out])[0].tolist() == [3, 6]


def test_pruning_drops_and_renumbers_blocks():
    x, flag = fluid.data("x", [2]), fluid.data("flag", [1], "bool")
    layers.cond(flag, lambda: x * 2, lambda: x)
    hidden = layers.exp(x)
    out = layers.cond(flag, lambda: hidden + 1, lambda: hidden)
    pruned = fluid.default_main_program()._prune_with_input([hidden.name], [out])
    assert [(each.idx, each.parent_idx) for each in pruned.blocks] == [(0, -1), (1, 0), (2, 0)]
    assert not pruned.global_block().has_var("x")
    feed = {hidden.name: [1, 2], "flag": [True]}
    assert fluid.Executor(fluid.CPUPlace()).run(pruned, feed, [out])[0].tolist() == [2, 3]


def test_a_parameter_made_directly_joins_its_block():
    master = fluid.framework.Parameter(block=block(), shape=[2], dtype="float32", name="master")
    assert block().all_parameters()[0] is block().var("master") is master


def test_text_lists_declarations_and_attributes():
    layers.scale(fluid.data("x", [None, 3], lod_level=1), 2.5)
    text = " ".join(fluid.default_main_program().to_string(True, with_details=True).split())
    assert "data_type: FP32 dims: -1 dims: 3 } lod_level: 1" in text
    assert 'name: "scale" type: FLOAT value: 2.5' in text
    assert "stop_gradient: True" in text


def test_a_sparse_lookup_declares_a_sparse_gradient():
    ids = fluid.data("ids", [None, 1], "int64")
    parts = [layers.embedding(ids, [5, 2], is_sparse=each) for each in (True, False)]
    pairs = fluid.backward.append_backward(layers.mean(layers.sums(parts)))
    kinds = fluid.core.VarDesc.VarType
    assert [gradient.type for _, gradient in pairs] == [kinds.SELECTED_ROWS, kinds.LOD_TENSOR]


def test_a_lod_tensor_copies_what_it_is_given_and_pickles():
    values = np.arange(3.0)
    tensor = fluid.create_lod_tensor(values, [[1, 2]], fluid.CPUPlace())
    values[0] = 9
    restored = pickle.loads(pickle.dumps(tensor))
    assert (np.array(restored).tolist(), restored.lod()) == ([0, 1, 2], [[0, 1, 3]])


@pytest.mark.parametrize(
    ("data", "lengths", "message"),
    [
        (np.ones((5, 1)), [[2, 2]], r"covers 4 rows, but the tensor has the shape \[5, 1\]"),
        (np.ones((5, 1)), [[0, 2, 5]], "look like offsets"),
        ([[1, 2], [3]], [[1, 2]], r"have the lengths \[2, 1\]"),
        ("text", [[4]], "is a str"),
    ],
)
def test_create_lod_tensor_refuses_lengths_that_do_not_fit(data, lengths, message):
    with pytest.raises(errors.LodflowError, match=message):
        fluid.create_lod_tensor(data, lengths, fluid.CPUPlace())


def test_random_int_lod_tensor_includes_both_bounds():
    np.random.seed(0)
    tensor = fluid.create_random_int_lodtensor([[20, 30]], [1], fluid.CPUPlace(), 2, 4)
    assert (tensor.shape(), set(np.array(tensor).ravel())) == ([50, 1], {2, 3, 4})
