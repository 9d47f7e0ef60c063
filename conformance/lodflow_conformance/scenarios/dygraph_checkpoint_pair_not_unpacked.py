"""The mistake: both results of `load_dygraph` are passed to `set_dict`.

Before: Fluid 1.8.5 said that it could not find the parameter `weight`.

Now: the error says that `load_dygraph` returns a pair.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import ArgumentTypeError
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones


def mistake(folder: Path) -> None:
    with fluid.dygraph.guard():
        trained, fresh = (
            fluid.dygraph.Linear(2, 1, param_attr=all_ones()),
            fluid.dygraph.Linear(2, 1),
        )
        fluid.save_dygraph(trained.state_dict(), str(folder / "model"))
        with refused(ArgumentTypeError, "set_dict needs a dict, not a tuple ... returns a pair"):
            fresh.set_dict(fluid.load_dygraph(str(folder / "model")))


def corrected(folder: Path) -> None:
    with fluid.dygraph.guard():
        trained, fresh = (
            fluid.dygraph.Linear(2, 1, param_attr=all_ones()),
            fluid.dygraph.Linear(2, 1),
        )
        fluid.save_dygraph(trained.state_dict(), str(folder / "model"))
        fresh.set_dict(fluid.load_dygraph(str(folder / "model"))[0])
        expect_equal(fresh.weight.numpy(), ones(2, 1))
