"""Plans: a lowered block as straight-line Python, with every kernel resolved beforehand."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from lodflow_core.base.thread_state import context, override, uninterrupted, updates
from lodflow_core.errors import ArgumentError, LodflowError
from lodflow_core.execution import fusion, passes, prepack, regions
from lodflow_core.execution.lowering import lower
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, OpDef
from lodflow_core.ir.values import Value
from lodflow_core.plugins.kernels import Backend, Device, Region, bind
from lodflow_core.plugins.profiler import clock, timed
from lodflow_core.tracing.builder import CONSTANT, STOP_GRADIENT, VIEW

Function = Callable[..., Any]


class _Skipped(NamedTuple):
    ops: int
    results: Sequence[Any]


def callable_of(
    op: Op, backend: Backend, used: Collection[Value] = (), in_place: bool = False
) -> Function:
    """The op as a function of raw inputs. It writes into its state only if `in_place`."""
    definition = op.definition
    if definition.kind is Kind.HOST:
        return definition.rule
    if definition.runner is not None:
        return definition.runner(op, backend, *(build(block, backend) for block in op.blocks()))
    kernel = backend.find(definition, op.inputs, op.attrs)
    assert kernel is not None
    attrs = {**op.attrs, "site": op.site} if kernel.deferred else op.attrs
    run = bind(kernel, definition, attrs, bool(op.outputs) and op.outputs[-1] in used)
    if not kernel.in_place or in_place:
        return run
    count, copy = definition.updates, backend.device.copy
    return lambda *inputs: run(*map(copy, inputs[:count]), *inputs[count:])


def blame(error: Exception, op: Op) -> None:
    """Point an error at the line that built the op that raised it."""
    if isinstance(error, ZeroDivisionError) and op.definition.kind is Kind.HOST:
        raise ArgumentError(
            "A size was divided by zero.", fix="check for an empty batch.", site=op.site
        ) from None
    if isinstance(error, LodflowError):
        error.built_at(op.site)
    elif op.site is not None and not getattr(error, "__notes__", None):
        error.add_note(f"It was raised by the op {op.definition.name}, built at {op.site}")


def shortcut(block: Block, run: Function) -> Op:
    """An op to put right before those of `block`, which run only if `run(*inputs)` gives None.

    Otherwise it gives the block's results. A profile takes no shortcut, to see every op.
    """
    definition = OpDef("shortcut", Kind.RUNTIME, run, runner=lambda *_: run)
    skipped = _Skipped(len(block.ops), tuple(block.results))
    return Op(definition, block.inputs, {"skipped": skipped}, (), block.ops[0].site)


def _skipped_by(op: Op) -> _Skipped | None:
    return found if type(found := op.attrs.get("skipped")) is _Skipped else None


def _name_in_profiles(op: Op) -> str:
    if op.definition is regions.REGION:
        return f"region_of_{len(op.attrs['region'].block.ops)}_ops"
    return op.definition.name


def _profiled_copy(run: Any, calls: dict[str, Op], device: Device) -> Function:
    """A copy of the generated function `run` that times each of its calls."""
    scope = {**run.__globals__, "clock": type(clock)()}
    for name, op in calls.items():
        if _skipped_by(op):
            scope[name] = lambda *inputs: None
        elif op.definition.name != prepack.PREPACK:
            scope[name] = timed(scope[name], _name_in_profiles(op), op.site, device)
    return FunctionType(run.__code__, scope)


def generate(block: Block, make: Callable[[Op], Function], device: Device) -> Function:
    """One Python function for the block, which drops each value after its last use."""
    scope: dict[str, Any] = {"__name__": __name__, "clock": clock}
    names = {value: f"v{at}" for at, value in enumerate(block.inputs)}

    def constant(value: Any) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def name(value: Any) -> str:
        return names[value] if isinstance(value, Value) else constant(value)

    last_use: dict[Value, int] = {x: len(block.ops) for x in block.results if isinstance(x, Value)}
    kept = []
    for at, op in reversed(list(enumerate(block.ops))):
        if (
            not op.outputs
            or op.definition is regions.REGION
            or any(x in last_use for x in op.outputs)
        ):
            kept.append((at, op))
            for value in (*op.inputs, *op.outputs):
                if isinstance(value, Value):
                    last_use.setdefault(value, at)
    params = ", ".join(names.values())
    lines = [f"def run({params}):", f" if clock.recordings: return twin()({params})"]
    lines += [" try:", "  pass"]
    owners, calls, end = {}, {}, -1  # the ops up to `end` are behind a shortcut
    for at, op in reversed(kept):
        if op.definition is CONSTANT:
            names[op.outputs[0]] = constant(make(op)())
            continue
        arguments = ", ".join(map(name, op.inputs))
        skipped, indent = _skipped_by(op), "   " if at <= end else "  "
        outputs = skipped.results if skipped else op.outputs
        targets = ", ".join(names.setdefault(output, f"v{len(names)}") for output in outputs)
        values = dict.fromkeys(x for x in (*op.inputs, *op.outputs) if isinstance(x, Value))
        last = at + (skipped.ops if skipped else 0)
        done = [names[x] for x in values if last_use[x] <= last and names[x][0] == "v"]
        if skipped:
            calls[kernel := constant(make(op))], owners[len(lines) + 1], end = op, op, last
            lines.append(f"  if (found := {kernel}({arguments})) is not None:")
            lines += [f"   [{targets}] = found; del {', '.join(['found', *done])}", "  else:"]
            lines.append("   pass")
            continue
        targets = f"[{targets}] = " if op.definition.many else targets and f"{targets} = "
        if op.definition in (VIEW, STOP_GRADIENT):
            line = f"{indent}{targets}{arguments}"
        else:
            calls[kernel := constant(make(op))] = op
            line = f"{indent}{targets}{kernel}({arguments})"
        lines.append(f"{line}; del {', '.join(done)}" if done else line)
        owners[len(lines)] = op
    lines.append(f"  return ({''.join(name(result) + ', ' for result in block.results)})")
    lines += [" except Exception as error:", "  failed(error)", "  raise"]
    scope["failed"] = lambda error: blame(error, owners[error.__traceback__.tb_lineno])
    scope["twin"] = cache(lambda: _profiled_copy(scope["run"], calls, device))
    # The source holds only names made here; every value reaches it through `scope`.
    exec(compile("\n".join(lines), "<lodflow plan>", "exec"), scope)
    return scope["run"]


def _generate_for(
    block: Block, backend: Backend, roots: Collection[Any], remember: Callable[[Function], Function]
) -> Function:
    """Optimize `block` and generate its function.

    The inputs `roots` may be prepacked; `remember` caches each result for as long as it is valid.
    """
    device, make = backend.device, partial(callable_of, backend=backend)
    if not device.compiles:
        passes.fold_constants(block, backend, make)
        for rewrite in backend.rewrites:
            rewrite(block, backend)
        passes.fuse(block, backend, passes.count_uses(block))
        if backend.formula is not None:
            fusion.join(block, backend.formula, passes.count_uses(block), make)
        positions = partial(passes.steady_positions, backend=backend)
        function_of = partial(generate, make=make, device=device)
        prepack.prepack(block, roots, positions, function_of, remember)
        if remember is prepack.across_runs:
            prepack.gather(block, roots, function_of)
            for finish in backend.finishers:
                finish(block, backend, prepack.fixed_values(block, roots))
    return generate(block, partial(make, used=passes.count_uses(block)), device)


def build(block: Block, backend: Backend) -> Function:
    """A function that runs a lowered sub-block."""
    if backend.device.compiles:
        ops, last = regions.partition(block, backend)
        if last:
            results = {x for x in block.results if isinstance(x, Value)}
            ops.append(regions.wrapped(regions.region_block(last, results)))
        block = Block(block.inputs, ops, block.results)
    return _generate_for(block, backend, block.inputs, prepack.within_a_run)


class State(Protocol):
    """What a plan writes a new value to, such as a `Variable`."""

    def adopt(self, data: Any, device: Device | None, changed: bool = True) -> None: ...


class _Update(NamedTuple):
    op: Op
    inputs: slice  # among the results of the block that ran before
    targets: list[int]  # positions among the written state


def _writers(deferred: Sequence[_Update], backend: Backend) -> dict[Op, Function]:
    """Functions that apply the in-place updates, given the block's results and the state.

    Updates that share a kernel with a `together` (foreach) form become one call.
    """
    device = backend.device
    writers: dict[Op, Function] = {}
    groups: dict[Hashable, list[_Update]] = {}

    def write_one(
        run: Function, update: _Update, values: Sequence[Any], written: Sequence[State]
    ) -> None:
        new = run(*values[update.inputs])
        if type(new) is not tuple:
            return written[update.targets[0]].adopt(new, device)
        for at, data in zip(update.targets, new, strict=True):
            written[at].adopt(data, device)

    def write_group(
        run: Function, group: list[_Update], values: Sequence[Any], written: Sequence[State]
    ) -> None:
        calls = [values[update.inputs] for update in group]
        run(calls)
        for update, inputs in zip(group, calls, strict=True):
            for at, data in zip(update.targets, inputs, strict=False):
                written[at].adopt(data, device)

    for update in deferred:
        op = update.op
        kernel = backend.find(op.definition, op.inputs, op.attrs)
        if kernel is None or kernel.together is None:
            writers[op] = partial(write_one, callable_of(op, backend, in_place=True), update)
            continue
        key = kernel, op.outputs[0].dtype, tuple(op.attrs.items())
        if key not in groups:
            groups[key] = []
            writers[op] = partial(write_group, partial(kernel.together, **op.attrs), groups[key])
        groups[key].append(update)
    return writers


class Plan:
    """A whole block, ready to run on one backend. State is written last, or not at all.

    The block's last results are new values for state; `old` are the positions of the present values
    among its inputs. `read` are the positions of all inputs that are state. Each call names the
    state that is `written`, so one plan serves any objects that hold such values.
    """

    may_write_weights = True  # False where it writes only what no plan prepacks, such as a cache

    def __init__(
        self,
        block: Block,
        backend: Backend,
        old: Sequence[int] = (),
        read: Collection[int] = (),
    ) -> None:
        self.backend = backend
        self._fetch_count = count = len(block.results) - len(old)
        with override(builder=None, backend=backend), backend.device.session():
            block = lower(block, backend)
            if not backend.device.compiles:
                passes.eliminate_common_subexpressions(block)
            passes.separate_results(block, range(count, len(block.results)))
            inputs = block.inputs
            olds = [inputs[at] for at in old]
            state = list(zip(range(len(old)), olds, block.results[count:], strict=True))
            split = self._split_region if backend.device.compiles else self._split_updates
            self._finish = split(block, state)
            unchanged = [inputs[at] for at in set(read) - set(old)]
            self._main = _generate_for(block, backend, unchanged, prepack.across_runs)

    def __call__(self, arguments: Sequence[Any], written: Sequence[State] = ()) -> Sequence[Any]:
        # By hand, since `override` would be a tenth of a small step.
        outer = context.builder, context.backend, context.derived
        try:
            context.builder, context.backend, context.derived = None, self.backend, {}
            with self.backend.device.session():
                return self._finish(self._main(*arguments), written)
        finally:
            context.builder, context.backend, context.derived = outer

    def _split_updates(self, block: Block, state: list[Any]) -> Function:
        """Take the updates that can work in place out of `block`, to run after all else."""
        backend, count, uses = self.backend, self._fetch_count, passes.count_uses(block)
        owners = {new: (target, old) for target, old, new in state}

        def is_deferrable(op: Op) -> bool:
            kernel = op.definition.updates and backend.find(op.definition, op.inputs, op.attrs)
            return bool(kernel and kernel.in_place) and all(
                new in owners and owners[new][1] is old and uses[new] == 1
                for old, new in zip(op.inputs, op.outputs, strict=False)
            )

        deferred = dict.fromkeys(filter(is_deferrable, block.ops))
        overwritten = passes.aliases_of(
            block, (old for op in deferred for old in op.inputs[: op.definition.updates])
        )
        fused = list(passes.fuse_updates(block, deferred, backend))
        block.ops = [op for op in block.ops if op not in deferred]
        del block.results[count:]
        in_place = []
        for op in fused:
            start, own = len(block.results), op.definition.updates
            block.results += op.inputs[:own]
            block.results += [
                passes.copied(block, x) if x in overwritten else x for x in op.inputs[own:]
            ]
            targets = [owners.pop(new)[0] for new in op.outputs]
            in_place.append(_Update(op, slice(start, len(block.results)), targets))
        writers = _writers(in_place, backend)
        plain = list(enumerate((target for target, _ in owners.values()), len(block.results)))
        block.results += owners
        device = backend.device

        def finish(values: Sequence[Any], written: Sequence[State]) -> Sequence[Any]:
            fetched = values[:count]
            device.settle(fetched)
            if state:
                with uninterrupted():
                    for op, write in writers.items():
                        if clock.recordings:
                            write = timed(write, op.definition.name, op.site, device)
                        write(values, written)
                    if writers and self.may_write_weights:
                        updates.latest = object()
                    for at, target in plain:
                        written[target].adopt(values[at], device)
            return fetched

        return finish

    def _split_region(self, block: Block, state: list[Any]) -> Function:
        """Take the last region out of `block`. It alone writes state, and may donate the old."""
        ops, last = regions.partition(block, self.backend)
        inside = {output for op in last for output in op.outputs}
        tail = Block((), last)
        new = [x if x in inside else passes.copied(tail, x) for _, _, x in state]
        fetches = block.results[: self._fetch_count]
        region = regions.region_block(
            tail.ops, {*new, *(x for x in fetches if isinstance(x, Value))}
        )
        region.params = list(dict.fromkeys([*region.params, *(old for _, old, _ in state)]))
        params, results = (
            {x: at for at, x in enumerate(xs)} for xs in (region.params, region.results)
        )
        pairs = tuple((params[old], results[x]) for (_, old, _), x in zip(state, new, strict=True))
        block.ops, block.results = ops, list(region.params)
        places = []  # of each fetch, among the region's results followed by the block's
        for x in fetches:
            is_inside = isinstance(x, Value) and x in results
            places.append(results[x] if is_inside else len(results) + len(block.results))
            block.results += [] if is_inside else [x]
        prepare = self.backend.compile_region(Region(region, pairs)) if region.ops else None
        device = self.backend.device

        def finish(values: Sequence[Any], written: Sequence[State]) -> Sequence[Any]:
            outputs: Sequence[Any] = ()
            if prepare is not None:
                if clock.recordings:
                    launch = timed(prepare, "prepare_region", None, device)(*values[: len(params)])
                    launch = timed(launch, f"region_of_{len(region.ops)}_ops", None, device)
                else:
                    launch = prepare(*values[: len(params)])
                with uninterrupted():
                    outputs, error = launch()
                    for target, (_, at) in zip(written, pairs, strict=True):
                        target.adopt(outputs[at], device, changed=error is None)
                if error is not None:
                    raise error
            every = (*outputs, *values)
            return [every[at] for at in places]

        return finish
