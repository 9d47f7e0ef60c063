"""VarBase and ParamBase: variables that hold their values."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from lodflow_core.dispatch import HOLDERS
from lodflow_core.errors import ArgumentError, DTypeError, ShapeError, TraceError, api
from lodflow_core.primitives import SparseRows, dense
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import alias, leaf, snapshot
from lodflow_fluid import unique_name
from lodflow_fluid.eager import gradients
from lodflow_fluid.eager.state_dicts import checked_array
from lodflow_fluid.graph.arithmetic import _bound, _emit, _subscripts
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Parameter, Variable, declared_shape
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.operators._updates import EagerState
from lodflow_fluid.results import as_result
from lodflow_fluid.var_types import VarType, numpy_dtype, var_type

_CLEARED: Any = "cleared"  # a gradient of zeros, not allocated until it is read


class VarBase(Variable):
    """A dygraph variable: a value, and after `backward` its gradient. `shape` is a list."""

    # Most variables are temporaries, so what they seldom set is not stored in each.
    type = VarType.LOD_TENSOR
    error_clip = op = site = None
    is_data = need_check_feed = belong_to_optimizer = False
    _name: str | None = None
    _name_key = "tmp"
    _value: Any = None
    _shape = _dtype = None  # as declared, until there is a value
    _persistable = False
    _stop_gradient = True
    _is_stopped_by_user = False  # an op that writes it then passes no gradient
    _was_tracked = False
    _is_given = False  # the user chose its value, so no checkpoint has to hold it
    _shared: np.ndarray | None = None  # the user's array, whose changes it follows
    _gradient: Any = None
    _has_sparse_gradient = False
    _was_not_recorded = False  # backward() found that eval() or no_grad had been in force

    def __init__(
        self,
        block: Any = None,
        type: VarType = VarType.LOD_TENSOR,
        name: str | None = None,
        shape: Any = None,
        dtype: Any = None,
        persistable: bool | None = None,
        stop_gradient: bool = False,
        **others: Any,
    ) -> None:
        if "value" in others or isinstance(block, np.ndarray):
            raise ArgumentError("VarBase is not made from data.", fix="use dygraph.to_variable.")
        self._name, self._persistable = name, bool(persistable)
        self._is_stopped_by_user = stop_gradient
        if shape is not None:
            self._shape = declared_shape(self.name, shape)
        if dtype is not None:
            self._dtype = var_type(dtype)

    @staticmethod
    def of(value: Any, name: str | None = None) -> VarBase:
        """A variable with this lodflow tensor, which takes no gradient."""
        variable = VarBase(name=name, stop_gradient=True)
        variable._value, variable._name_key = value, "generated_var"
        return variable

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = unique_name.generate(self._name_key)
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def block(self) -> Any:  # type: ignore[override]
        return building.main.global_block()

    @property
    def shape(self) -> list[int]:  # type: ignore[override]
        value = self._value
        if isinstance(value, SparseRows):
            return [value.height, *value.rows.shape[1:]]  # type: ignore[list-item]
        return list((self._shape or ()) if value is None else value.shape)

    @property
    def dtype(self) -> VarType:
        value = self._value
        if value is None:
            return VarType.FP32 if self._dtype is None else self._dtype
        return var_type((value.rows if isinstance(value, SparseRows) else value).dtype)

    @property
    def lod_level(self) -> int:
        lod = getattr(self._value, "lod", None)
        return 0 if lod is None else lod.depth

    @property
    def persistable(self) -> bool:
        return self._persistable

    @persistable.setter
    def persistable(self, persistable: bool) -> None:
        self._persistable = persistable

    @property
    def stop_gradient(self) -> bool:
        """Whether gradients stop here. Setting it to True also cuts off the uses made so far."""
        return self._stop_gradient

    @stop_gradient.setter
    def stop_gradient(self, stops: bool) -> None:
        self._stop_gradient = self._is_stopped_by_user = bool(stops)
        value = self._value
        if not isinstance(value, Tensor) or value.dtype.kind != "f":
            return
        if self._was_tracked or isinstance(value, EagerState):
            value.needs_grad = not stops
        elif not stops:
            self._value = leaf(value, True)
        self._note_tracking()

    def declare(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the value itself gives the shape and type."""

    def _note_tracking(self) -> None:
        if getattr(self._value, "needs_grad", False):
            self._was_tracked = True
            gradients.watch(self)

    def _read(self) -> Any:
        value = self._value
        if value is None:
            raise TraceError(
                f"The variable {self.name!r} has no value.",
                fix="have an op write it, or call set_value, before it is used.",
            )
        if self._shared is not None and value.storage is not self._shared:  # a device has a copy
            value.storage, value.device = self._shared, None
        return value

    def _held(self, key: list[Any]) -> Any:
        """For `replayed_layer`, as are `_holding` and `_remade`."""
        key += VarBase, self._stop_gradient
        return self._value if self._shared is None else self._read()

    def _holding(self, value: Any) -> VarBase:
        twin = VarBase(name="input")
        twin._value, twin._stop_gradient = value, self._stop_gradient
        return twin

    def _remade(self) -> Any:
        """A call that makes a temporary like this one."""
        return partial(
            _temporary, self._read(), self._stop_gradient, bool(self._is_stopped_by_user)
        )

    def _write(self, value: Any, stops: bool = True, is_borrowed: bool = False) -> None:
        """Take an op's result. `is_borrowed` if another variable may hold the same tensor."""
        old = self._value
        if value is old:
            return
        self._shared = None
        if self._persistable and self._keep_as_state(value):
            return
        if isinstance(value, EagerState):
            value = snapshot(value)
        elif is_borrowed and isinstance(value, Tensor) and type(value) is Tensor:
            value = alias(value)
        if self._is_stopped_by_user and getattr(value, "needs_grad", False):
            value = leaf(value)
        self._value, self._was_tracked = value, False
        self._stop_gradient = stops or self._is_stopped_by_user
        self._note_tracking()

    def _keep_as_state(self, value: Any) -> bool:
        """Copy `value` into memory that updates may write; False if it must stay as it is."""
        if not isinstance(value, Tensor) or value.lod is not None:
            return False
        if value.needs_grad and not self._is_stopped_by_user:
            return False
        self._store(value)
        return True

    def _store(self, value: Tensor) -> None:
        old = self._value
        if isinstance(old, EagerState) and (old.shape, old.dtype) == (value.shape, value.dtype):
            data = value.numpy() if value.device is None else value.device.copy(value.storage)
            old.adopt(data, value.device, changed=old.needs_grad)
        else:
            self._value = EagerState(value.numpy())
            self._value.needs_grad = not self._stop_gradient and value.dtype.kind == "f"
            self._note_tracking()

    @api
    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return as_result(dense(self._read()).numpy())

    @api
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    @api
    def set_value(self, value: Any) -> None:
        """Replace the values by those of an array or a variable of the same shape."""
        stops = self._stop_gradient
        lod = getattr(self._value, "lod", None)
        self._write(Tensor.wrap(checked_array("set_value", self.name, value, self), lod))
        self._is_given = True
        if not stops:
            self.stop_gradient = False

    @api
    def detach(self) -> VarBase:
        """The same values, cut off from their history."""
        return VarBase.of(leaf(dense(self._read())))

    def value(self) -> VarBase:
        return self

    def get_tensor(self) -> LoDTensor:
        """As `variable.value().get_tensor()`: a LoDTensor whose changes reach this variable."""
        return _TensorOf(self)

    @api
    def backward(self, backward_strategy: Any = None, retain_graph: bool = False) -> None:
        """Give each variable that led to this one the gradient of this one's sum.

        Those gradients replace earlier ones. Without `retain_graph`, what was kept for them is
        released, so no later `backward` can pass through the same ops.
        """
        gradients.require_strategy("backward", backward_strategy)
        gradients.run_backward(self, retain_graph)

    def _awaits_backward(self) -> bool:
        return getattr(self._value, "needs_grad", False) and not gradients.is_released(self._value)

    def _has_new_gradient(self) -> bool:
        return self._gradient is not None and self._gradient is not _CLEARED

    def _take_gradient(self, gradient: Any) -> None:
        self._gradient = VarBase.of(gradient)
        if self._name is not None:
            self._gradient.name = self.grad_name
        if self._has_sparse_gradient and isinstance(gradient, SparseRows):
            self._gradient.type = VarType.SELECTED_ROWS

    def _grad_ivar(self) -> VarBase | None:
        """The gradient as a variable; None if there has been none."""
        if self._gradient is _CLEARED:
            self._take_gradient(Tensor.wrap(np.zeros(self.shape, numpy_dtype(self.dtype))))
        return self._gradient

    def _grad_name(self) -> str:
        return self.grad_name

    @api
    def gradient(self) -> Any:
        """The gradient as an array, or None. An `is_sparse` table's is the pair (rows, ids)."""
        gradient = self._grad_ivar()
        if gradient is None:
            return None
        if gradient.type != VarType.SELECTED_ROWS or isinstance(gradient._value, Tensor):
            return gradient.numpy()
        rows, ids = gradient._value.rows.numpy(), gradient._value.ids.numpy()
        return rows[ids >= 0], ids[ids >= 0]

    def clear_gradient(self) -> None:
        """Set the gradient, if there is one, to zeros; a sparse one to None."""
        if self._has_new_gradient():
            self._gradient = None if self._gradient.type == VarType.SELECTED_ROWS else _CLEARED

    def _number(self, use: str) -> Any:
        if any(size != 1 for size in self.shape):
            raise ShapeError(
                f"A variable of shape {self.shape} was used as {use}, but it is not one number.",
                fix="reduce it first, or take all of its values with .numpy().",
            )
        return self.numpy().item()

    @api
    def __bool__(self) -> bool:
        return bool(self._number("a condition"))

    @api
    def __float__(self) -> float:
        return float(self._number("a float"))

    @api
    def __int__(self) -> int:
        return int(self._number("an int"))

    @api
    def __index__(self) -> int:
        number = self._number("an index")
        if isinstance(number, float):
            raise DTypeError(f"An index cannot be {self.dtype}.", fix="convert it with int().")
        return int(number)

    @api
    def __len__(self) -> int:
        self._read()
        return self.shape[0]

    def __iter__(self) -> Iterator[VarBase]:
        return (self[at] for at in range(len(self)))

    @replayed_layer
    def __getitem__(self, item: Any) -> VarBase:
        """Index with ints, integer variables, `...`, and slices of any step.

        As in Fluid, an int keeps its axis if another axis has a step other than 1.
        """
        picked, keys = self, _subscripts(self, item)
        has_steps = any(isinstance(key, slice) and key.step not in (None, 1) for key in keys)
        for axis, key in enumerate(keys):
            if has_steps and isinstance(key, int) and -self.shape[axis] <= key < self.shape[axis]:
                keys[axis] = slice(key, key + 1 or None)
            elif isinstance(key, slice) and key.step not in (None, 1, -1):
                if not isinstance(key.step, int | np.integer) or key.step == 0:
                    raise ArgumentError(
                        f"A slice cannot have the step {key.step!r:.40}.", fix="give a nonzero int."
                    )
                direction = 1 if key.step > 0 else -1
                start, stop = (None if x is None else _bound(x) for x in (key.start, key.stop))
                span = range(self.shape[axis])[start : stop : key.step][::direction] or range(0)
                attrs = {"starts": [span.start], "ends": [span.stop], "strides": [span.step]}
                picked = _emit(
                    picked, "strided_slice", {"Input": picked}, {"axes": [axis], **attrs}
                )
                keys[axis] = slice(None, None, direction)
        return Variable.__getitem__(picked, tuple(keys))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._gradient, str):  # the marker is compared by identity
            self._gradient = _CLEARED
        if getattr(self._value, "needs_grad", False):
            gradients.watch(self)

    def __deepcopy__(self, memo: Any) -> VarBase:
        """The same values under a new name, without history or gradient."""
        twin = copy.copy(self)
        twin._value = twin._gradient = twin._shared = None
        twin._was_tracked, twin._name = False, unique_name.generate(f"{self.name}_deepcopy")
        if self._value is not None:
            twin._write(Tensor.wrap(np.array(self), getattr(self._value, "lod", None)))
            twin.stop_gradient = self._stop_gradient
        return twin

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        values = "no value" if self._value is None else self.numpy()
        return f"name {self.name}, dtype: {self.dtype} shape: {self.shape}\n{values}"


class ParamBase(VarBase, Parameter):
    """A dygraph parameter. An op that writes it passes no gradient."""

    _serial = 0  # when a layer made it
    _is_registered = _has_optimizer = False

    def __init__(self, block: Any, shape: Any, dtype: Any, **settings: Any) -> None:
        name = settings.get("name") or unique_name.generate("_param_base")
        VarBase.__init__(self, name=name, shape=shape, dtype=dtype, persistable=True)
        if not self._shape or min(self._shape) < 0:
            raise ShapeError(
                f"The parameter {name!r} would have the shape {self.shape}.",
                fix="give one or more sizes, none of them negative.",
            )
        self._configure(settings)
        self._stop_gradient = bool(settings.get("stop_gradient"))

    def _keep_as_state(self, value: Any) -> bool:
        value = dense(value)
        if list(value.shape) != self.shape or var_type(value.dtype) != self.dtype:
            kind = ShapeError if list(value.shape) != self.shape else DTypeError
            raise kind(
                f"The parameter {self.name!r} is {numpy_dtype(self.dtype)}{self.shape}, so it "
                f"cannot take a value that is {value.dtype}{list(value.shape)}.",
                fix="a parameter keeps its shape and type; make a new one for another.",
            )
        self._store(value)
        return True


HOLDERS.update((VarBase, ParamBase))


def _temporary(value: Tensor, stops: bool, is_stopped_by_user: bool) -> VarBase:
    variable = VarBase.__new__(VarBase)
    variable._value, variable._stop_gradient = value, stops
    variable._is_stopped_by_user = is_stopped_by_user
    if value.needs_grad:
        variable._was_tracked = True
        gradients.watch(variable)
    return variable


class _TensorOf(LoDTensor):
    __slots__ = ("_variable",)

    def __init__(self, variable: VarBase) -> None:
        super().__init__()
        self._variable = variable
        if variable._value is not None:
            self._hold(dense(variable._read()))

    def _write_back(self) -> None:
        if self._is_initialized() and self.has_valid_recursive_sequence_lengths():
            stops = self._variable.stop_gradient
            self._variable._write(self.tensor())
            self._variable.stop_gradient, self._variable._is_given = stops, True

    @api
    def set(self, array: Any, place: Any = None, zero_copy: bool = False) -> None:
        super().set(array)
        self._write_back()

    def _set_checked(self, lod: Any) -> None:
        super()._set_checked(lod)
        self._write_back()
