"""Explains a failed run by its cause: a feed, a missing startup run, or an earlier line."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lodflow_core.errors import (
    ArgumentError,
    DTypeError,
    FeedError,
    IndexRangeError,
    LoDError,
    LodflowError,
    ShapeError,
    Site,
    TraceError,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid import feed_conversion
from lodflow_fluid.execution import origins
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Parameter, Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.lowering.frames import never_written
from lodflow_fluid.scope import global_scope
from lodflow_fluid.var_types import OpRole, numpy_dtype

if TYPE_CHECKING:
    from lodflow_fluid.execution.requests import Request

Finding = tuple[str, str]  # a fact, and its fix
_MAX_SUSPECTS, _MAX_DETAILS = 3, 4
_ABOUT_VALUES = (ArgumentError, DTypeError, IndexRangeError, LoDError, ShapeError)
# Core's ops word their errors for the native API.
_FLUIDS_NAMES = {"crf_loss": "linear_chain_crf", "crf_decode": "crf_decoding"}
_FLUIDS_TERMS = {
    "ops.transpose": "layers.transpose",
    "ops.concat": "layers.concat",
    ", or drop one LoD with .values to pair them by row": ", with the same lengths",
    "build it from ints, or convert it with .astype('int64')": (
        "declare the input with dtype='int64', or convert it with layers.cast"
    ),
    "reshape it; x[..., None] adds an axis": "use layers.reshape or layers.unsqueeze",
}


class Run(NamedTuple):
    """Where a program was last run, and the ops that it had then."""

    site: Site | None
    ops: list[Operator]


def _not_fed(request: Request, variable: Variable) -> FeedError:
    unknown = list(map(str, request.unknown_feeds))
    close = difflib.get_close_matches(variable.name, unknown, n=1) or unknown
    needer, fix = "what is fetched needs", f"add {variable.name!r} to feed=."
    if variable not in dataflow.needed_ops(request.ops, request.fetched)[1]:
        needer = "the program's updates need"
        if any(op.has_role(OpRole.Optimize) for op in request.ops):
            fix = f"to train, {fix} To predict, run program.clone(for_test=True)."
    return FeedError(
        f"The input {variable.name!r} was not fed, but {needer} it.",
        f"It was declared at {variable.site}" if variable.site else "",
        f"The feed has {close[0]!r}, which is no variable of this program." if close else "",
        fix=fix,
    )


def _startup_not_run(request: Request, variable: Variable, startup: Program) -> TraceError:
    cause = f"The variable {variable.name!r} has no value"
    made = f"It was made at {variable.site}" if variable.site else ""
    parameters = request.program.all_parameters()
    if parameters and not any(startup.global_block().has_var(each.name) for each in parameters):
        return TraceError(
            f"{cause}: it is set by another startup program than the parameters are.",
            made,
            fix="make it, or call minimize, under the network's program_guard(main, startup).",
        )
    if startup is not building.startup:
        return TraceError(
            f"{cause}: its startup program, which is not the default one, has not been run.",
            made,
            fix="first run the startup program that was given to program_guard.",
        )
    fix = "first call exe.run(fluid.default_startup_program())."
    return TraceError(f"{cause}: the startup program has not been run.", made, fix=fix)


def _not_initialised(request: Request, variable: Variable) -> TraceError:
    startup = request.program._startup or building.startup
    setters = [op for op in startup.global_block().ops if variable.name in op.output_arg_names]
    cause, run = f"The variable {variable.name!r} has no value", startup._last_run
    made = f"It was made at {variable.site}" if variable.site else ""
    if not setters:
        fix = "load it, feed it, or set it with scope.var(name).get_tensor().set(array, place)."
        return TraceError(f"{cause}, and the startup program does not give it one.", made, fix=fix)
    if run is None:
        return _startup_not_run(request, variable, startup)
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


def _with_rebuilt_hint(error: TraceError, request: Request, variable: Variable) -> TraceError:
    """Point out a network that was built twice: its new names miss the first one's weights."""
    pattern, scope = re.sub(r"\d+", r"\\d+", re.escape(variable.name)), global_scope()
    for name in scope.local_var_names() if isinstance(variable, Parameter) else ():
        is_alike = re.fullmatch(pattern, name) and not request.program.global_block().has_var(name)
        if is_alike and tuple(scope.var(name).get_tensor().shape()) == variable.shape:
            error.details.append(f"The scope holds {name!r}, of that shape, from another program.")
            error.fix = (
                "to share its weights, build each program under fluid.unique_name.guard(), or use "
                f"clone(for_test=True). For new weights, {error.fix}"
            )
            break
    return error


def missing_value(request: Request, variable: Variable) -> LodflowError:
    """The error for a variable that is needed and has no value."""
    if variable.is_data:
        return _not_fed(request, variable)
    if variable.persistable:
        return _with_rebuilt_hint(_not_initialised(request, variable), request, variable)
    if variable.op is not None and variable.op.type == "feed":
        return _not_fed(request, variable)
    return never_written(variable)


def _state_mismatch(variable: Variable, holder: LoDTensor) -> Finding | None:
    held = holder._data.dtype, tuple(holder.shape())
    declared = numpy_dtype(variable.dtype), variable.shape
    if held == declared or not variable.shape or -1 in variable.shape:
        return None
    return (
        f"{variable.name!r} is declared as {declared[0]} {declared[1]}, but the scope holds "
        f"{held[0]} {held[1]}.",
        "give it a value as declared. If another model has the same names, use a Scope for each.",
    )


def _lost_lod(behind: Sequence[Variable], feeds: Mapping[Variable, Tensor]) -> Finding | None:
    """Why an input has no LoD, though no feed differs from its declaration."""
    if (dropper := origins.lod_dropper(behind)) and dropper.site:
        return (
            f"The LoD was lost in {dropper.type.removesuffix('2')}, at {dropper.site}",
            "use the value from before that line, or give it a LoD with layers.lod_reset.",
        )
    plain = [each for each in behind if each in feeds]
    if plain and all(feeds[each].lod is None for each in plain):
        where = f" ({plain[0].site.place})" if plain[0].site else ""
        return (
            f"The input {plain[0].name!r} is declared with lod_level=0{where}, and fed no LoD.",
            f"declare it with lod_level=1, and {feed_conversion.LOD_FIX}",
        )
    return None


def _findings(
    error: LodflowError,
    behind: Sequence[Variable],
    feeds: Mapping[Variable, Tensor],
    holders: Mapping[Variable, LoDTensor | None],
) -> list[Finding]:
    """The values behind a failing op that are not as they were declared."""
    about_lod, found = isinstance(error, LoDError), []
    for variable in behind:
        if variable in feeds and isinstance(error, ShapeError | LoDError):
            found.append(feed_conversion.mismatch(variable, feeds[variable], about_lod))
        elif (holder := holders.get(variable)) is not None and not about_lod:
            found.append(_state_mismatch(variable, holder))
    if about_lod and not any(found) and "has no LoD" in error.cause:
        found.append(_lost_lod(behind, feeds))
    return [each for each in found if each is not None]


def explain(
    error: LodflowError,
    request: Request,
    feeds: Sequence[Tensor],
    holders: Sequence[LoDTensor | None],
) -> None:
    """Add to an op's error the feeds behind it, and what is wrong with them."""
    if error.site is None or not isinstance(error, _ABOUT_VALUES):
        return
    failing = [op for op in dataflow.nested(request.ops) if op.site == error.site]
    behind = list(origins.upstream(request.ops, failing))
    fed = dict(zip(request.fed, feeds, strict=False))
    found = _findings(error, behind, fed, dict(zip(request.state, holders, strict=True)))
    if (op_name := error.cause.partition(":")[0]) in _FLUIDS_NAMES:
        error.cause = error.cause.replace(op_name, _FLUIDS_NAMES[op_name], 1)
    room = _MAX_DETAILS - len(error.details)
    error.details += [fact for fact, _ in found[: max(min(room, _MAX_SUSPECTS), 1)]]
    error.fix = found[0][1] if found else _in_fluids_terms(error.fix)
    sources = [each for each in behind if each in fed]
    if isinstance(error, IndexRangeError):
        is_named = any(repr(each.name) in str(error) for each in sources)
        integers = [each for each in sources if fed[each].dtype.kind in "iu"]
        sources = [] if is_named else integers or sources
    said = " ".join([error.cause, *error.details])
    line = origins.sources_line(said, failing, [] if found else sources)
    if line and len(error.details) < _MAX_DETAILS:
        error.details.append(line)


def _in_fluids_terms(fix: str | None) -> str | None:
    for native, fluids in _FLUIDS_TERMS.items():
        fix = fix and fix.replace(native, fluids)
    return fix
