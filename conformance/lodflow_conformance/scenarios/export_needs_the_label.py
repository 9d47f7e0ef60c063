"""The mistake: the loss is exported for inference, though the label is not among the inputs.

Before: Fluid 1.8.5 saved the model, which failed with an error about shapes when it was run.

Now: saving fails and names the input.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def mistake(folder: Path) -> None:
    estimate = layers.fc(layers.data("size", [2]), 1, param_attr=all_ones())
    loss = layers.mse_loss(estimate, layers.data("price", [1]))
    executor = started()
    message = "the targets depend on 'price' ... the prediction instead of the loss"
    with refused(ArgumentError, message):
        fluid.io.save_inference_model(str(folder), ["size"], [loss], executor)


def corrected(folder: Path) -> None:
    estimate = layers.fc(layers.data("size", [2]), 1, param_attr=all_ones())
    layers.mse_loss(estimate, layers.data("price", [1]))
    executor = started()
    fluid.io.save_inference_model(str(folder), ["size"], [estimate], executor)
    program, _, targets = fluid.io.load_inference_model(str(folder), executor)
    expect_equal(rounded(executor.run(program, {"size": ones(1, 2)}, targets)), [[[2]]])
