"""Leading a failed run back to its cause: a feed, a missing startup run, or an earlier line."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from lodflow.fluid import feeding
from lodflow.fluid.graph import flow
from lodflow.fluid.graph.building import building
from lodflow.fluid.graph.operator import Operator
from lodflow.fluid.graph.variable import Variable
from lodflow.fluid.lod_tensor import LoDTensor
from lodflow.fluid.lowering.frames import never_written
from lodflow.fluid.var_types import OpRole, numpy_dtype
from lodflow_core.errors import (
    DTypeError,
    FeedError,
    LoDError,
    LodflowError,
    ShapeError,
    Site,
    TraceError,
)
from lodflow_core.tensor import Tensor

if TYPE_CHECKING:
    from lodflow.fluid.lowering.requests import Request

_MOST_SUSPECTS = 3


class Run(NamedTuple):
    """Where a program was last run, and the ops that it had then."""

    site: Site | None
    ops: list[Operator]


def _not_fed(request: Request, variable: Variable) -> FeedError:
    close = difflib.get_close_matches(variable.name, map(str, request.unknown_feeds), n=1)
    return FeedError(
        f"The input {variable.name!r} was not fed, but what is fetched or updated needs it.",
        f"It was declared at {variable.site}" if variable.site else "",
        f"The feed has {close[0]!r}, which is no variable of this program." if close else "",
        fix=f"add {variable.name!r} to feed=.",
    )


def _not_initialised(request: Request, variable: Variable) -> TraceError:
    startup = request.program._startup or building.startup
    setters = [op for op in startup.global_block().ops if variable.name in op.output_arg_names]
    cause, run = f"The variable {variable.name!r} has no value", startup._last_run
    made = f"It was made at {variable.site}" if variable.site else ""
    if not setters:
        fix = "load it, feed it, or set it with scope.var(name).get_tensor().set(array, place)."
        return TraceError(f"{cause}, and the startup program does not give it one.", made, fix=fix)
    if run is None:
        fix = (
            "first call exe.run(fluid.default_startup_program()), or run your own startup program."
        )
        return TraceError(f"{cause}: the startup program has not been run.", made, fix=fix)
    ran = f"The startup program was run at {run.site}"
    if setters[0] in run.ops:
        fix = "run the startup program and this one in the same scope."
        return TraceError(f"{cause} in this scope.", ran, fix=fix)
    is_optimizers = all(
        op.has_role(OpRole.Optimize | OpRole.LRSched)
        for op in request.walk.readers.get(variable, ())
    )
    adder = "minimize" if is_optimizers else "a later line"
    return TraceError(
        f"{cause}: {adder} added it to the startup program after that had been run.",
        ran,
        fix=f"move the run of the startup program after {'minimize' if is_optimizers else 'it'}.",
        site=setters[0].site,
    )


def missing_value(request: Request, variable: Variable) -> LodflowError:
    """The error for a variable that is needed and has no value."""
    if variable.is_data:
        return _not_fed(request, variable)
    if variable.persistable:
        return _not_initialised(request, variable)
    if variable.op is not None and variable.op.type == "feed":
        return _not_fed(request, variable)
    return never_written(variable)


def _upstream(request: Request, site: Site | None) -> flow.Variables:
    """The feeds and state behind the ops that were built at `site`."""
    failing = {op for op in request.ops if any(x.site == site for x in flow.nested([op]))}
    return flow.needed_ops(request.ops, (), failing)[1]


def _state_mismatch(variable: Variable, holder: LoDTensor) -> tuple[str, str] | None:
    held = holder._data.dtype, tuple(holder.shape())
    declared = numpy_dtype(variable.dtype), variable.shape
    if held == declared or not variable.shape or -1 in variable.shape:
        return None
    return (
        f"{variable.name!r} is declared as {declared[0]} {declared[1]}, but the scope holds "
        f"{held[0]} {held[1]}.",
        "give it a value as declared. If another model has the same names, use a Scope for each.",
    )


def explain(
    error: LodflowError,
    request: Request,
    feeds: Sequence[Tensor],
    holders: Sequence[LoDTensor | None],
) -> None:
    """Name the values behind a failing op that are not as they were declared."""
    if not isinstance(error, ShapeError | LoDError | DTypeError) or error.site is None:
        return
    behind, about_lod = _upstream(request, error.site), isinstance(error, LoDError)
    suspects = [
        feeding.mismatch(variable, x, about_lod)
        for variable, x in zip(request.fed, feeds, strict=False)
        if variable in behind and not isinstance(error, DTypeError)
    ] + [
        _state_mismatch(variable, holder)
        for variable, holder in zip(request.state, holders, strict=True)
        if variable in behind and holder is not None and not about_lod
    ]
    found = [each for each in suspects if each is not None][:_MOST_SUSPECTS]
    if found:
        error.details += [fact for fact, _ in found]
        error.fix = found[0][1]
