"""Variable and Parameter: names in a block, with what is declared about their values."""

from __future__ import annotations

import enum
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lodflow_core.errors import ArgumentTypeError, ShapeError, TraceError, api, user_site
from lodflow_fluid import unique_name
from lodflow_fluid.graph import text
from lodflow_fluid.graph.arithmetic import Arithmetic
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.truth import truth_of
from lodflow_fluid.var_types import VarType, var_type

if TYPE_CHECKING:
    from lodflow_fluid.graph.block import Block
    from lodflow_fluid.graph.operator import Operator

GRAD_SUFFIX = "@GRAD"


class Trust(enum.IntEnum):
    """How far a declared shape and type can be believed."""

    GUESSED = 0  # they may well differ when the program runs
    DECLARED = 1  # they follow from `layers.data`, which does not enforce them
    EXACT = 2


def declared_shape(name: str, shape: Any) -> tuple[int, ...]:
    """A shape as a tuple of ints, with -1 for None."""
    sizes = list(shape) if isinstance(shape, Sequence | np.ndarray) else [shape]
    sizes = [-1 if size is None else size for size in sizes]
    if isinstance(shape, str) or not all(
        isinstance(size, int | np.integer) or (isinstance(size, float) and size.is_integer())
        for size in sizes
    ):
        raise ArgumentTypeError(
            f"The shape of {name!r} is {shape!r:.60}.",
            fix="give a list of ints, with -1 or None for a size that varies.",
        )
    return tuple(int(size) for size in sizes)


def _field(name: str, doc: str) -> Any:
    """A property whose change makes the program's plans stale."""

    def write(self: Variable, value: Any) -> None:
        setattr(self, f"_{name}", value)
        self.block.program._changed()

    return property(lambda self: getattr(self, f"_{name}"), write, doc=doc)


def _dygraph_only(name: str) -> Any:
    @api
    def method(self: Variable, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"{name}() needs a value, but {self.name!r} is a variable of a static program.",
            fix="fetch it with Executor.run, reach a parameter through "
            "fluid.global_scope().find_var(name).get_tensor(), or use fluid.dygraph.guard().",
        )

    return method


class Variable(Arithmetic):
    """A name that ops read and write. Its `shape` has -1 where a size varies."""

    __hash__ = object.__hash__
    _generator: Any = None  # the generator of names that was in force when it was made

    def __init__(
        self,
        block: Block,
        type: VarType = VarType.LOD_TENSOR,
        name: str | None = None,
        shape: Any = None,
        dtype: Any = None,
        lod_level: int | None = None,
        capacity: int | None = None,
        persistable: bool | None = None,
        error_clip: Any = None,
        stop_gradient: bool = False,
        is_data: bool = False,
        need_check_feed: bool = False,
        belong_to_optimizer: bool = False,
        is_listed: bool = True,
        **others: Any,
    ) -> None:
        self.block = block
        self.name = unique_name.generate("_generated_var") if name is None else name
        self.type = VarType(type)
        self._shape = None if shape is None else declared_shape(self.name, shape)
        self._dtype = None if dtype is None else var_type(dtype)
        self._lod_level = lod_level or 0
        self._persistable = bool(persistable)
        self._stop_gradient = stop_gradient
        self._trust = Trust.EXACT if persistable or need_check_feed else Trust.DECLARED
        self.error_clip, self.belong_to_optimizer = error_clip, belong_to_optimizer
        self.is_data, self.need_check_feed = is_data, need_check_feed
        self.op: Operator | None = None  # the last op that was made to write it
        self.site = user_site()
        if is_listed and building.tracer is None:
            block._add(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape or ()

    @property
    def dtype(self) -> VarType:
        return VarType.FP32 if self._dtype is None else self._dtype

    @property
    def lod_level(self) -> int:
        return self._lod_level

    persistable = _field("persistable", "Whether the value stays in the scope between runs.")
    stop_gradient = _field("stop_gradient", "Whether gradients stop here.")

    @property
    def grad_name(self) -> str:
        return self.name + GRAD_SUFFIX

    @property
    def desc(self) -> text.VariableDescription:
        return text.VariableDescription(self)

    def declare(
        self,
        shape: Any = None,
        dtype: Any = None,
        lod_level: int | None = None,
        type: VarType | None = None,
    ) -> None:
        """Change what is declared. None leaves a field as it is."""
        if shape is not None:
            shape = declared_shape(self.name, shape)
            old = self._shape
            if (
                old is None
                or len(old) != len(shape)
                or any(new not in (-1, was) for was, new in zip(old, shape, strict=True))
            ):
                self._trust = Trust.GUESSED
            self._shape = shape
        if dtype is not None:
            if self._dtype not in (None, var_type(dtype)):
                self._trust = Trust.GUESSED
            self._dtype = var_type(dtype)
        if lod_level is not None:
            self._lod_level = lod_level
        if type is not None:
            self.type = VarType(type)
        self.block.program._changed()

    def _set_error_clip(self, error_clip: Any) -> None:
        self.error_clip = error_clip
        self.block.program._changed()

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """The declaration, in the text form of Fluid's model files."""
        return text.of_variable(self, with_details)

    def __repr__(self) -> str:
        return self.to_string()

    @api
    def __bool__(self) -> bool:
        return truth_of(self, sys._getframe(2))  # the caller of api's wrapper

    @api
    def __iter__(self) -> Any:
        if not self.shape or self.shape[0] < 0:
            raise ArgumentTypeError(
                f"The variable {self.name!r} was given where a list is needed, and its shape "
                f"{self.shape} does not tell how many items it has.",
                fix="put it in a list, [variable], or index it.",
            )
        return (self[at] for at in range(self.shape[0]))

    numpy, backward = _dygraph_only("numpy"), _dygraph_only("backward")
    gradient, set_value = _dygraph_only("gradient"), _dygraph_only("set_value")
    detach, clear_gradient = _dygraph_only("detach"), _dygraph_only("clear_gradient")


class Parameter(Variable):
    """A persistable variable that optimizers update."""

    def __init__(
        self,
        block: Block,
        shape: Any,
        dtype: Any,
        type: VarType = VarType.LOD_TENSOR,
        **settings: Any,
    ) -> None:
        fields = {**settings, "persistable": True}
        super().__init__(block, type, shape=shape, dtype=dtype, **fields)
        if not self._shape or min(self._shape) < 0:
            raise ShapeError(
                f"The parameter {self.name!r} would have the shape {self._shape}, but all of its "
                "sizes must be known.",
                fix="declare the width of the layer's input, or reshape it to a known width.",
            )
        self._configure(settings)

    def _configure(self, settings: dict[str, Any]) -> None:
        self.trainable = settings.get("trainable", True)
        self.optimize_attr = settings.get("optimize_attr", {"learning_rate": 1.0})
        self.regularizer = settings.get("regularizer")
        self.gradient_clip_attr = settings.get("gradient_clip_attr")
        self.do_model_average = settings.get("do_model_average")
        self.is_distributed = False


def name_of(label: str, variable: Any) -> str:
    """The name of a variable, which may be given by name already."""
    if isinstance(variable, Variable):
        return variable.name
    if isinstance(variable, str | bytes):
        return variable if isinstance(variable, str) else variable.decode()
    is_data = isinstance(variable, np.ndarray | int | float)
    raise ArgumentTypeError(
        f"{label} is {'None' if variable is None else f'a {type(variable).__name__}'}, "
        "not a Variable.",
        fix="turn data into a variable with layers.assign or layers.fill_constant, or feed it "
        "through fluid.data."
        if is_data
        else "pass what a layer returned.",
    )
