"""The ops with which a saved model lists its inputs and outputs. Runs bind both by name."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import LoDError
from lodflow_core.host import check_op
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import host_operator
from lodflow_fluid.scope import Scope


@host_operator("feed", when="never")
def _feed(op: Operator, scope: Scope, *, col: int = 0) -> None:
    """Nothing: the value comes from `feed=`."""


@host_operator("fetch", when="never")
def _fetch(op: Operator, scope: Scope, *, col: int = 0) -> None:
    """Do nothing: `fetch_list=` decides the results."""


@check_op("check_plain_array")
def check_plain_array(name: str, lod: Any) -> None:
    if lod is not None:
        raise LoDError(
            f"The fetched variable {name!r} has a LoD, which a NumPy array cannot hold.",
            fix="pass return_numpy=False, then read np.array(result) and result.lod().",
        )
