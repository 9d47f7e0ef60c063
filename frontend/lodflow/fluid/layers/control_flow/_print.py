"""`Print`."""

from __future__ import annotations

from lodflow.fluid._arguments import require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core.base import one_of
from lodflow_core.errors import api
from lodflow_fluid.graph.variable import Variable

__all__ = ["Print"]


@api
def Print(
    input: Variable,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Variable:
    """Print `input` whenever it is computed, and its gradient if one flows through the result.

    It shows `summarize` elements (-1 for all), on the first `first_n` occasions (-1 for all).
    """
    helper = LayerHelper(f"print_{require_variable('Print', 'the input', input).name}")
    phase = one_of(
        "Print", "print_phase", str(print_phase).lower(), ("forward", "backward", "both")
    )
    attrs = {
        "first_n": first_n,
        "message": message or "",
        "summarize": summarize,
        "print_tensor_name": print_tensor_name,
        "print_tensor_type": print_tensor_type,
        "print_tensor_shape": print_tensor_shape,
        "print_tensor_lod": print_tensor_lod,
        "print_phase": phase.upper(),
    }
    return helper.emit("print", {"In": input}, attrs)
