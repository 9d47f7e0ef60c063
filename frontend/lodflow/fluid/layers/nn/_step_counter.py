"""The counter of a program's runs."""

from __future__ import annotations

from lodflow.fluid import initializer
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core.base import whole_number
from lodflow_core.errors import UnsupportedError, api
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable

__all__ = ["autoincreased_step_counter"]


@api
def autoincreased_step_counter(
    counter_name: str | None = None, begin: int = 1, step: int = 1
) -> Variable:
    """An int64 [1] that each run first raises by `step`, from `begin` - 1.

    Calls with one `counter_name` share a counter, and the first decides how it counts.
    """
    op_name, helper = "autoincreased_step_counter", LayerHelper("global_step_counter")
    begin, step = (
        whole_number(op_name, "begin", begin, None),
        whole_number(op_name, "step", step, None),
    )
    if in_dygraph_mode():
        raise UnsupportedError(f"{op_name} counts the runs of a program.", fix="count in Python.")
    counter, is_new = helper.create_or_get_global_variable(
        counter_name or "@STEP_COUNTER@",
        dtype="int64",
        shape=[1],
        persistable=True,
        stop_gradient=True,
        belong_to_optimizer=True,
    )
    if is_new:
        helper.set_variable_initializer(counter, initializer.Constant(begin - 1))
        slots = {"X": counter}, {"Out": counter}
        counter.block._prepend_op("increment", *slots, {"step": float(step)})
    return counter
