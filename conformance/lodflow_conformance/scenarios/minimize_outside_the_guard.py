"""The mistake: `minimize` is called after the `program_guard` has ended, so its state goes to the
default startup program.

Before: Fluid 1.8.5 guessed that the startup program had been run before `minimize`.

Now: the error says that two startup programs are in use.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import TraceError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, rounded


def mistake(folder: Path) -> None:
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        loss = layers.mean(layers.create_parameter([1], "float32", attr=all_ones()))
    fluid.optimizer.SGD(0.1).minimize(loss)
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(startup)
    with refused(TraceError, "'learning_rate_0' ... another startup program ... program_guard"):
        executor.run(main, fetch_list=[loss])


def corrected(folder: Path) -> None:
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        loss = layers.mean(layers.create_parameter([1], "float32", attr=all_ones()))
        fluid.optimizer.SGD(0.1).minimize(loss)
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(startup)
    (result,) = executor.run(main, fetch_list=[loss])
    expect_equal(rounded(result), [1])
