"""Valid programs with corrupted inputs either run or give one good error, and keep their state."""

import contextlib
import runpy
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid
from lodflow_conformance import suite
from lodflow_conformance.batches import MIXED, Draw
from lodflow_conformance.comparison import as_tensor, flattened
from lodflow_conformance.records import Case

harness = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "fluid/harness.py")))
FLUID_CASES = {
    f"{family}/{name}": case
    for family in harness.families()
    for name, case in harness.cases(family).items()
    if "dygraph" not in family
}
# These ops are not public: their callers in the Fluid layer check the inputs.
INTERNAL = ("adam_rate", "update_first_gru", "candidate_first_lstm")
NATIVE_CASES = {
    each.name: each
    for each in suite.records()
    if isinstance(each, Case) and not each.name.startswith(INTERNAL)
}
ALWAYS_A_FAULT = {"none", "words"}


def with_element(rows, value, rng):
    changed = rows.copy()
    changed.flat[rng.integers(rows.size)] = value
    return changed


def lod_corruptions(rows, lengths):
    *outer, inner = lengths
    yield "no LoD", rows, []
    yield "a level more", rows, [[len(lengths[0])], *lengths]
    yield "one sequence", rows, [*([1] for _ in outer), [len(rows)]]
    yield "one row each", rows, [*([len(rows)] for _ in outer[:1]), [1] * len(rows)]
    yield "other boundaries", rows, [*outer, inner[1:] + inner[:1]]
    yield "empty sequences", rows[:0], [*outer, [0] * len(inner)]
    if inner:
        yield "a row more", np.concatenate([rows, rows[:1]]), [*outer, [*inner[:-1], inner[-1] + 1]]
    if outer:
        yield "a level less", rows, [inner]


def corruptions(rows, lengths, rng):
    """Ways to spoil one input: a name, rows and lengths for each."""
    yield "none", None, []
    yield "words", np.array(["red", "green"]), []
    with np.errstate(invalid="ignore"):
        retyped = rows.astype("int64" if rows.dtype.kind == "f" else "float32")
    yield "another type", retyped, lengths
    yield "an axis more", rows[..., None], lengths
    if rows.ndim == 0 or rows.size == 0:
        return
    yield "no rows", rows[:0], [[] for _ in lengths]
    if lengths:
        yield from lod_corruptions(rows, lengths)
    else:
        yield "a LoD", rows, [[1, len(rows) - 1]]
        yield "a row more", np.concatenate([rows, rows[:1]]), []
        yield "one row", rows[:1], []
    if rows.ndim > 1:
        yield "wider", np.concatenate([rows, rows[..., :1]], -1), lengths
        yield "narrower", rows[..., 1:], lengths
        yield "an axis less", rows[..., 0], lengths
    if rows.dtype.kind == "i":
        yield "a large number", with_element(rows, 1009, rng), lengths
        yield "a negative number", with_element(rows, -1009, rng), lengths
    if rows.dtype.kind == "f":
        yield "NaN", with_element(rows, np.nan, rng), lengths


def complaint(call):
    """What is wrong with the way that `call` ends, and whether it failed."""
    try:
        call()
    except lf.LodflowError as error:
        if "cannot run with its inputs" in error.cause:  # how a damaged model's op fails
            return error.cause, True
        if error.site is None or not {"tests", "cases"} & set(Path(error.site.filename).parts):
            return f"no line of the user's: {error}", True
        if not error.fix or len(str(error).splitlines()) > 7:
            return f"no fix, or too long: {error}", True
        return None, True
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_the_cases_own = frame.f_globals["__name__"].startswith("lodflow_conformance.cases")
        return None if is_the_cases_own and "NoneType" in str(error) else repr(error), True
    return None, False


def state_of(scope):
    holders = {name: scope.find_var(name).get_tensor() for name in scope.local_var_names()}
    return {name: np.array(each) for name, each in holders.items() if each._is_initialized()}


def scope_with(state):
    scope = fluid.Scope()
    for name, value in state.items():
        scope.var(name).get_tensor().set(value)
    return scope


def is_same(state, other):
    return {name: x.tobytes() for name, x in state.items()} == {
        name: x.tobytes() for name, x in other.items()
    }


def sampled(names, one_in):
    marks = {name: pytest.mark.full if zlib.crc32(name.encode()) % one_in else () for name in names}
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


def may_loop_for_ever(program):
    """A loop that runs until its data converges may rightly never end on other data."""
    ops = [op for block in program.blocks for op in block.ops]
    compared = [
        x for op in ops if op.type.startswith(("less", "greater")) for x in op.input_vars("X")
    ]
    has_loop = any(op.type == "while" for op in ops)
    return has_loop and any(x.dtype == fluid.core.VarDesc.VarType.FP32 for x in compared)


class Finished(Exception):
    pass


@pytest.mark.parametrize("name", sampled(FLUID_CASES, 20))
def test_fluid_feeds(name, monkeypatch):
    rng, run, complaints = np.random.default_rng(zlib.crc32(name.encode())), fluid.Executor.run, []

    def spoiled_feeds(feed):
        for key, value in feed.items():
            yield f"{key}: missing", {each: x for each, x in feed.items() if each != key}
            if isinstance(value, np.ndarray | fluid.LoDTensor):
                levels = value.recursive_sequence_lengths() if hasattr(value, "lod") else []
                for kind, rows, lengths in corruptions(np.array(value), levels, rng):
                    spoiled = fluid.create_lod_tensor(rows, lengths) if lengths else rows
                    yield f"{key}: {kind}", {**feed, key: spoiled}

    def corrupting_run(executor, program=None, feed=None, fetch_list=None, **options):
        if not feed or not isinstance(feed, dict) or not isinstance(program, fluid.Program | None):
            return run(executor, program, feed, fetch_list, **options)
        main = program or fluid.default_main_program()
        if may_loop_for_ever(main):
            raise Finished
        for variable in main.list_vars():
            variable.need_check_feed = False  # as layers.data, so that bad shapes reach the ops
        state = state_of(options.pop("scope", None) or fluid.global_scope())
        for kind, spoiled in spoiled_feeds(feed):
            scope = scope_with(state)
            problem, failed = complaint(
                lambda: run(executor, program, spoiled, fetch_list, scope=scope, **options)  # noqa: B023
            )
            if failed and not is_same(state, state_of(scope)):
                problem = "the state changed"
            if not failed and kind.partition(": ")[2] in ALWAYS_A_FAULT:
                problem = "it was accepted"
            complaints.extend([f"{kind}: {problem}"] if problem else [])
        raise Finished

    monkeypatch.setattr(fluid.Executor, "run", corrupting_run)
    with contextlib.suppress(Finished):
        harness.evaluate(fluid, name, FLUID_CASES[name])
    assert not complaints, "\n".join(complaints)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", sampled(NATIVE_CASES, 8))
def test_native_arguments(name, compiled):
    case, rng = NATIVE_CASES[name], np.random.default_rng(zlib.crc32(name.encode()))
    inputs = [as_tensor(x) for x in flattened(case.inputs(Draw(MIXED, name)))]
    steps, complaints = lf.Variable(0.0), []

    def counted(*arguments):
        results = case.call(*arguments)
        steps.assign(steps + 1)
        return results

    call = lf.compile(counted) if compiled else counted
    for at, x in enumerate(inputs):
        levels = [np.diff(level).tolist() for level in x.lod.tolist()] if x.lod else []
        for kind, rows, lengths in corruptions(x.numpy(), levels, rng):
            if kind in ALWAYS_A_FAULT:  # a case's own code would trip over what is no tensor
                continue
            arguments = [*inputs[:at], lf.tensor(rows, lengths=lengths or None), *inputs[at + 1 :]]
            before = steps.item()
            problem, failed = complaint(lambda: call(*arguments))  # noqa: B023
            if failed and steps.item() != before:
                problem = "the state changed"
            complaints.extend([f"input {at}: {kind}: {problem}"] if problem else [])
    assert not complaints, "\n".join(complaints)
