"""Checks that a decoded program is one that tracing could have made.

Types are compared as far as they are known without data. Sizes that vary are checked by the
program's own host ops when it runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from lodflow._programs.contents import Contents, Slot, leaves_of
from lodflow_core.ir import Kind, Op, Residuals, Scalar, Symbol, Value
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import BlockBuilder, as_tuple


class Malformed(Exception):
    """Holds the reason why a text is not a program."""


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise Malformed(reason)


def _may_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return (
            isinstance(first, Tensor)
            and isinstance(second, Tensor)
            and (first.dtype, first.ndim) == (second.dtype, second.ndim)
            and all(
                isinstance(ours, Scalar) or isinstance(theirs, Scalar) or ours == theirs
                for ours, theirs in zip(first.shape, second.shape, strict=True)
            )
        )
    is_host = [isinstance(x, Symbol) or not isinstance(x, Value) for x in (first, second)]
    return all(is_host) or type(first) is type(second)


def _agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(_may_equal, first, second))


def _is_sound_runtime_op(op: Op) -> bool:
    inputs, outputs, attrs = op.inputs, op.outputs, op.attrs
    match op.definition.name:
        case "constant":
            return not inputs and _agree([Tensor.wrap(attrs["value"])], outputs)
        case "view" | "stop_gradient":
            return _agree(inputs, outputs)
        case "cond":
            first, second = op.blocks()
            takes = _agree(inputs[1:], [*first.inputs, *second.inputs])
            return takes and _agree(first.results, outputs) and _agree(second.results, outputs)
        case "while":
            body = attrs["body"]
            carried = body.params, body.results[1:]
            return _agree(inputs[1:], body.inputs) and all(_agree(x, outputs[:-1]) for x in carried)
        case "scan":
            body, layout = attrs["body"], attrs["layout"]
            *_, carried, sliced, captured = layout.split(inputs)
            return (
                len(body.params) == 2 + layout.carried + 2 * layout.sliced
                and len(body.results) == len(outputs) == layout.carried + layout.gathered
                and len(sliced) == layout.sliced
                and _agree(carried, outputs[: layout.carried])
                and _agree(captured, body.captured)
            )
    return True


def check_op(op: Op, builder: BlockBuilder) -> None:
    """Apply the op's own rule to its inputs again, and compare the outputs' types."""
    definition = op.definition
    if definition.kind is Kind.RUNTIME:
        is_sound = _is_sound_runtime_op(op)
    elif definition.kind is Kind.HOST:
        assert definition.host_outputs is not None
        inspect.signature(definition.rule).bind(*op.inputs)
        with BlockBuilder(builder):
            outputs = as_tuple(definition.host_outputs(*op.inputs))
        is_sound = not op.attrs and _agree(outputs, op.outputs)
    else:
        with BlockBuilder(
            builder
        ):  # takes the checks that the rule adds; the program has them already
            outputs = as_tuple(definition.rule(*op.inputs, **op.attrs))
        saved = [] if definition.gradient_op is None else [Residuals()]
        is_sound = _agree([*outputs, *saved], op.outputs)
    expect(is_sound, f"the types of an op {definition.name} do not fit together")


def _slots(nest: Any) -> list[int]:
    return [leaf.value.index for leaf in leaves_of(nest, "") if isinstance(leaf.value, Slot)]


def check_interface(contents: Contents) -> None:
    """Check the block against the inputs, the state and the nests around them."""
    block, variables = contents.block, contents.variables
    parts = [part for each in contents.inputs for part in each.flat_args]
    expect(
        _agree([*parts, *variables.values()], block.inputs),
        "its inputs and weights are not those that its ops take",
    )
    expect(
        _agree(
            [variables[name] for name in contents.written], block.results[len(contents.results) :]
        ),
        "the state that it writes does not fit",
    )
    expect(
        _slots(contents.arguments) == list(range(len(contents.inputs)))
        and _slots(contents.returned) == list(range(len(contents.results))),
        "its arguments or results are not those of its ops",
    )
