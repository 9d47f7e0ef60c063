"""The ops with which a saved model lists its inputs and outputs. Runs bind both by name."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.op_table import host_operator


@host_operator("feed", when="never")
def _feed(op: Any, scope: Any, *, col: int = 0) -> None:
    """Nothing: the value comes from `feed=`."""


@host_operator("fetch", when="never")
def _fetch(op: Any, scope: Any, *, col: int = 0) -> None:
    """Nothing: the results are those in `fetch_list=`."""
