"""Every module and name of Paddle 1.8.5 resolves, and what is not provided refuses when used."""

import abc
import copy
import inspect
import logging
import subprocess
import sys

import numpy as np
import pytest

from lodflow import fluid
from lodflow.errors import LodflowError, UnsupportedError

EVERYTHING = """
import importlib, sys, warnings
from lodflow.fluid import _names, install

install()
warnings.simplefilter("ignore", DeprecationWarning)  # of the standard modules that Paddle imports
for module in sorted(_names._table(), reverse=True):
    loaded = importlib.import_module(module)
    exec(f"from {module} import *", {})
    for name, origin in _names.origins_in(module).items():
        getattr(loaded, name)
    assert not hasattr(loaded, "misspelt"), module

import paddle.fluid as fluid
from paddle.fluid.layers import *
from paddle.fluid.layers import core
from paddle.fluid.core_avx import VarDesc
from paddle.fluid.contrib.mixed_precision.decorator import decorate
from paddle.fluid.transpiler.distribute_transpiler import DistributeTranspiler
assert core is fluid.core and VarDesc is core.VarDesc
assert yolo_box is fluid.layers.detection.yolo_box
assert decorate is fluid.contrib.mixed_precision.decorate
assert DistributeTranspiler is fluid.DistributeTranspiler
assert callable(fluid.data) and callable(fluid.layers.rnn) and callable(sys.modules["paddle"].batch)
print(len(_names._table()))
"""


def test_every_module_and_name_resolves():
    command = [sys.executable, "-c", EVERYTHING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stderr == ""
    assert int(done.stdout) > 240


def test_a_module_has_what_it_imports_in_paddle():
    assert fluid.layers.nn.Variable is fluid.Variable
    assert fluid.layers.tensor.LayerHelper is fluid.layer_helper.LayerHelper
    assert fluid.framework.np is np
    assert fluid.framework.TEMP_VAR_NAME == "@TEMP@"
    assert fluid.dygraph.layers.Layer is fluid.dygraph.Layer


@pytest.mark.parametrize(
    ("find", "words"),
    [
        (lambda: fluid.layers.yolo_box, "detection.yolo_box: it has no detection ops"),
        (lambda: fluid.contrib.slim.quantization.QuantizationTransformPass, "quantize"),
        (lambda: fluid.DatasetFactory, "DataLoader"),
        (lambda: fluid.dygraph.Conv3D, "two dimensions"),
        (lambda: fluid.incubate.fleet.parameter_server.pslib.fleet.init, "fleet.init: .* servers"),
    ],
)
def test_what_is_not_provided_refuses_only_when_used(find, words):
    lacking = find()

    class Derived(lacking, abc.ABC):
        def __init__(self):
            pass

    assert lacking is find() is copy.deepcopy(lacking)
    assert not isinstance(3, lacking)
    assert not hasattr(Derived, "misspelt")
    for use in (lacking, Derived, lambda: list(lacking)):
        with pytest.raises(UnsupportedError, match=words) as caught:
            use()
        assert caught.value.site.filename == __file__


def test_a_flag_of_a_stand_in_is_neither_true_nor_false():
    with pytest.raises(UnsupportedError, match="is_on"):
        bool(fluid.contrib.slim.Compressor.is_on)


def test_a_misspelt_name_fails_at_once():
    with pytest.raises(AttributeError, match="did you mean sequence_pool"):
        _ = fluid.layers.sequence_pol
    with pytest.raises(AttributeError, match="did you mean Compressor"):
        _ = fluid.contrib.slim.core.Compresor


def test_decorators_for_a_programs_own_layers(capsys):
    generator = fluid.layers.layer_function_generator

    @fluid.framework.dygraph_not_support
    @fluid.annotations.deprecated("1.2", "relu")
    @generator.templatedoc("relu")
    def static(x, name=None):
        """${comment}"""
        return generator.generate_activation_fn("relu")(x, name)

    eager = fluid.framework.dygraph_only(generator.autodoc("Why.")(lambda: 7))
    assert (static.__doc__, eager.__doc__[-4:]) == ("The op relu.", "Why.")
    result = static(fluid.layers.assign(np.float32([-1, 2])))
    assert fluid.Executor(fluid.CPUPlace()).run(fetch_list=[result])[0].tolist() == [0, 2]
    assert "use relu" in capsys.readouterr().err
    with pytest.raises(LodflowError, match="only in dygraph"):
        eager()
    with fluid.dygraph.guard():
        assert eager() == 7
        with pytest.raises(LodflowError, match="only in a static program"):
            static(None)


def test_private_helpers_that_programs_call(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    assert fluid.framework._cpu_num() == 3
    assert fluid.data("x", [1]) is fluid.framework._get_var("x")


def test_wrap_decorator_keeps_the_signature():
    doubled = fluid.wrapped_decorator.wrap_decorator(lambda f: lambda *a, **k: 2 * f(*a, **k))
    add = doubled(lambda a, b=1: a + b)
    assert (add(2, b=3), str(inspect.signature(add))) == (10, "(a, b=1)")


def test_a_logger_writes_in_its_format(capsys):
    logger = fluid.log_helper.get_logger("test_names", logging.INFO, "<%(message)s>")
    logger.info("hello")
    logger.handlers.clear()
    assert capsys.readouterr().err == "<hello>\n"


def test_summary_counts_parameters_and_operations(capsys):
    maps = fluid.layers.conv2d(fluid.data("x", [-1, 3, 8, 8]), 4, 3, bias_attr=False)
    maps = fluid.layers.pool2d(fluid.layers.batch_norm(maps, act="relu"), 2, pool_stride=2)
    fluid.layers.fc(maps, 5, bias_attr=False)
    fluid.contrib.model_stat.summary(fluid.default_main_program())
    printed, elements = capsys.readouterr().out, 4 * 6 * 6
    assert f"Total PARAMs: {4 * 27 + 8 + 36 * 5}(" in printed
    assert f"Total FLOPs: {elements * (2 * 27 + 2 + 1 + 1) + 36 * 5}(" in printed
    assert "(4, 6, 6)" in printed
