"""The mistake: a predictor's input is filled, but its LoD is never set.

Before: Fluid 1.8.5 said that an input of the pooling op had no LoD.

Now: the error names the input, and `set_lod`.

Source: https://github.com/PaddlePaddle/Paddle/issues/30571
"""

from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    LoDError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started

_core: Any = fluid.core  # its names load on first use


def _config(folder: Path) -> Any:
    total = layers.sequence_pool(fluid.data("words", [None, 1], lod_level=1), "sum")
    fluid.io.save_inference_model(str(folder), ["words"], [total], started())
    return _core.AnalysisConfig(str(folder))


def mistake(folder: Path) -> None:
    predictor = _core.create_paddle_predictor(_config(folder))
    predictor.get_input_tensor("words").copy_from_cpu(ones(5, 1))
    with refused(LoDError, "'words' ... set_lod([[0, 3, 5]])"):
        predictor.zero_copy_run()


def corrected(folder: Path) -> None:
    predictor = _core.create_paddle_predictor(_config(folder))
    predictor.get_input_tensor("words").copy_from_cpu(ones(5, 1))
    predictor.get_input_tensor("words").set_lod([[0, 3, 5]])
    predictor.zero_copy_run()
    totals = predictor.get_output_tensor(predictor.get_output_names()[0]).copy_to_cpu()
    expect_equal(rounded(totals), [[3], [2]])
