"""Loop-carried variables: Fluid's mutable variables as values of core's loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lodflow_core.base import context
from lodflow_core.lod import LoD
from lodflow_core.primitives import dense, filled
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import BlockBuilder
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.host_tensors import HostTensor, as_host_tensor
from lodflow_fluid.lowering.frames import EFFECTS, Frame, Maybe
from lodflow_fluid.var_types import VarType


def is_unset(frame: Frame, variable: Variable) -> bool:
    return variable not in frame.values and variable.type != VarType.LOD_TENSOR_ARRAY


def _placeholder(like: Tensor) -> Maybe:
    shape = [size if isinstance(size, int) else 0 for size in like.shape]
    if like.lod is None or like.lod.depth is None:
        return Maybe(filled(tuple(shape), 0, like.dtype), False)
    empty = np.zeros((0, *shape[1:]), like.dtype)
    return Maybe(Tensor.wrap(empty, LoD([[0]] * like.lod.depth)), False)


def add_placeholders(
    frame: Frame, variables: Iterable[Variable], body: Callable[[Frame], None]
) -> None:
    """Give a placeholder value to each variable that `body` is the first to write."""
    unset = [each for each in variables if is_unset(frame, each)]
    if unset:
        with BlockBuilder(context.builder):  # traced only to learn the types
            trial = frame.branch()
            body(trial)
            found = {each: dense(trial.read(each)) for each in unset if each in trial.values}
        frame.values.update({each: _placeholder(like) for each, like in found.items()})


class NotOnHost(Exception):
    """A variable that was carried as a host number has become an ordinary tensor."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


def _is_counter(value: Any) -> bool:
    return isinstance(value, HostTensor) and len(value.items) == 1 and value.dtype.kind in "ib"


class Carrier:
    """Packs some variables of a frame into a nest of core values, and back."""

    def __init__(self, frame: Frame, variables: Sequence[Variable], counts: bool = False) -> None:
        self._variables = variables
        self._doubtful = {each for each in variables if isinstance(frame.values.get(each), Maybe)}
        # Counters stay host numbers, so that using one as an index never waits for the device.
        self.counters = {
            each: frame.values[each].dtype
            for each in variables
            if counts and _is_counter(frame.values.get(each))
        }

    def _packed(self, frame: Frame, variable: Variable) -> Any:
        if variable in self._doubtful:
            held = frame.values[variable]
            return tuple(held) if isinstance(held, Maybe) else (dense(held), True)
        value = dense(frame.read(variable))
        if variable not in self.counters:
            return value
        if not _is_counter(value) or value.dtype != self.counters[variable]:
            raise NotOnHost(variable)
        return value.items[0]

    def pack(self, frame: Frame) -> list[Any]:
        return [frame.values[EFFECTS], *(self._packed(frame, each) for each in self._variables)]

    def unpack(self, frame: Frame, packed: Sequence[Any]) -> Frame:
        frame.values[EFFECTS] = packed[0]
        for variable, value in zip(self._variables, packed[1:], strict=True):
            if variable in self._doubtful:
                frame.write(variable, value[0])
                frame.values[variable] = Maybe(frame.values[variable], value[1])
            elif variable in self.counters:
                frame.write(variable, as_host_tensor([value], self.counters[variable]))
            else:
                frame.write(variable, value)
        return frame
