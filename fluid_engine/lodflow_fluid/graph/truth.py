"""What a static variable means as a Python condition."""

from __future__ import annotations

import dis
import linecache
from types import FrameType
from typing import TYPE_CHECKING

from lodflow_core.errors import TraceError, user_site

if TYPE_CHECKING:
    from lodflow_fluid.graph.variable import Variable

_EQUALITIES = ("equal", "not_equal")
_CONDITIONS = frozenset(
    (
        *_EQUALITIES,
        *("less_than", "less_equal", "greater_than", "greater_equal"),
        *("logical_and", "logical_or", "logical_xor", "logical_not"),
        *("reduce_all", "reduce_any", "is_empty", "isfinite", "isnan", "isinf"),
    )
)
_SEARCHES = ("CONTAINS_OP", "CALL", "PRECALL")  # `x in items`, `items.index(x)` and the like


def truth_of(variable: Variable, caller: FrameType) -> bool:
    """True, as `if variable:` asks whether there is one. A comparison has no answer yet."""
    op, site = variable.op, user_site()
    if op is None or op.type not in _CONDITIONS or site is None:
        return True
    if site != (caller.f_code.co_filename, caller.f_lineno):  # lodflow's own test
        return True
    if op.type in _EQUALITIES and op.site == site:
        x, y = op.input_var("X"), op.input_var("Y")
        instruction = dis.opname[caller.f_code.co_code[caller.f_lasti]]
        are_weights = all(hasattr(each, "trainable") for each in (x, y))
        if instruction.startswith(_SEARCHES) or x is y or are_weights:
            return (x is y) == (op.type == "equal")  # it asks which variable this is
    # A mask that was made earlier is tested for being there, and an assert guards nothing.
    is_mask = op.site != site and any(size != 1 for size in variable.shape)
    if is_mask or linecache.getline(*site).lstrip().startswith("assert"):
        return True
    raise TraceError(
        f"Python needs the result of {op.type} now, but a static variable has a value only while "
        "its program runs.",
        f"It was made at {op.site}" if op.site != site else "",
        fix="branch with layers.cond(condition, true_fn, false_fn), or loop with "
        "layers.while_loop. To ask which variable it is, use `is` or `is not None`.",
    )
