"""Layer: parameters and sublayers, with a `forward` that uses them."""

from __future__ import annotations

import difflib
import itertools
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lodflow.fluid.dygraph import _unregistered
from lodflow.fluid.dygraph.layer_object_helper import LayerObjectHelper
from lodflow.fluid.initializer import (
    BilinearInitializer,
    ConstantInitializer,
    NumpyArrayInitializer,
)
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    TraceError,
    UnsupportedError,
    api,
)
from lodflow_fluid import unique_name
from lodflow_fluid.eager.conversion import require_dygraph
from lodflow_fluid.eager.state_dicts import (
    SWAPPED_FIX,
    checked_array,
    is_of_an_optimizer,
    require_state_dict,
)
from lodflow_fluid.eager.variable import ParamBase, VarBase
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.variable import Parameter
from lodflow_fluid.var_types import VarType, VarTypeLike

__all__ = ["Layer"]

_FIXED_INITIALIZERS = (BilinearInitializer, ConstantInitializer, NumpyArrayInitializer)
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_hook_numbers = itertools.count()


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class HookRemoveHelper:
    """What registering a hook returns."""

    def __init__(self, hooks: OrderedDict[int, Any], hook: Callable[..., Any]) -> None:
        if not callable(hook):
            raise ArgumentTypeError(f"The hook is {hook!r:.60}.", fix="give a function.")
        self._hooks, self._hook_id = weakref.ref(hooks), next(_hook_numbers)
        hooks[self._hook_id] = hook

    def remove(self) -> None:
        """Stop calling the hook."""
        if (hooks := self._hooks()) is not None:
            hooks.pop(self._hook_id, None)


class Layer:
    """Base of dygraph's layers. A parameter or a layer that is set as an attribute belongs to it.

    Generated names start with `name_scope`, by default the class's name in snake case.
    """

    _built: bool
    _serial = 0
    _is_registered = False
    _not_loaded: tuple[tuple[str, Any], ...] = ()  # keys and parameters that set_dict did not find

    @api
    def __init__(self, name_scope: str | None = None, dtype: VarTypeLike = VarType.FP32) -> None:
        if name_scope is None:
            name_scope = _WORD_START.sub("_", type(self).__name__).lower()
        full_name = unique_name.generate(name_scope)
        vars(self).update(
            training=True,
            _serial=next(_unregistered.serials),
            _full_name=full_name,
            _helper=LayerObjectHelper(full_name),
            _built=False,
            _dtype=dtype,
            _parameters=OrderedDict(),
            _sub_layers=OrderedDict(),
            _forward_pre_hooks=OrderedDict(),
            _forward_post_hooks=OrderedDict(),
        )

    def _set_training(self, training: bool) -> None:
        if building.tracer is not None:
            building.tracer._train_mode = training
        for layer in (self, *self.sublayers()):
            layer.training = training
            for _, member in _unregistered.own_members(layer):
                if isinstance(member, Layer):
                    member._set_training(training)

    def train(self) -> None:
        """Put this layer and its sublayers in training mode, and record gradients again."""
        self._set_training(True)

    def eval(self) -> None:
        """Put this layer and its sublayers in test mode.

        As in Fluid, no layer at all records gradients until the next `train`.
        """
        self._set_training(False)

    def full_name(self) -> str:
        return self._full_name

    @api
    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookRemoveHelper:
        """Call `hook(layer, inputs)` before `forward`. What it returns replaces the inputs."""
        return HookRemoveHelper(self._forward_pre_hooks, hook)

    @api
    def register_forward_post_hook(self, hook: Callable[..., Any]) -> HookRemoveHelper:
        """Call `hook(layer, inputs, output)` after `forward`. What it returns is the output."""
        return HookRemoveHelper(self._forward_post_hooks, hook)

    @api
    def create_parameter(
        self,
        shape: Any,
        attr: Any = None,
        dtype: VarTypeLike = "float32",
        is_bias: bool = False,
        default_initializer: Any = None,
    ) -> Any:
        """A new parameter, to be set as an attribute; None if `attr` is False."""
        attr = None if isinstance(attr, str) and not attr else attr
        dtype = "float32" if dtype is None else dtype
        made = self._helper.create_parameter(attr, shape, dtype, is_bias, default_initializer)
        if isinstance(made, ParamBase):
            made._serial = next(_unregistered.serials)
            initializer = getattr(attr, "initializer", None) or default_initializer
            made._is_given = not made.trainable and isinstance(initializer, _FIXED_INITIALIZERS)
        return made

    @api
    def create_variable(
        self,
        name: str | None = None,
        persistable: bool | None = None,
        dtype: VarTypeLike = None,
        type: VarType = VarType.LOD_TENSOR,
    ) -> Any:
        """A variable without a value, named after this layer."""
        name = f"{self._full_name}.{name}" if name else None
        name = name or unique_name.generate(f"{self._full_name}._generated_var")
        return self._helper.create_variable(
            name=name, persistable=persistable, dtype=dtype, type=type
        )

    def named_sublayers(
        self,
        prefix: str = "",
        include_sublayers: bool = True,
        include_self: bool = False,
        layers_set: set[Layer] | None = None,
    ) -> Iterator[tuple[str, Layer]]:
        """Each layer below this one, once and depth first, with its path of attributes."""
        seen = set() if layers_set is None else layers_set
        if include_self and self not in seen:
            yield prefix, self
        seen.add(self)
        for name, layer in self._sub_layers.items() if include_sublayers else ():
            if layer is not None and layer not in seen:
                yield from layer.named_sublayers(_joined(prefix, name), True, True, seen)

    def sublayers(self, include_sublayers: bool = True) -> list[Layer]:
        """The layers below this one; without `include_sublayers`, none.

        Models name their sublayers by the length of that empty list, and so do their checkpoints.
        """
        return [layer for _, layer in self.named_sublayers("", include_sublayers)]

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Each parameter once, with its path of attributes."""
        seen: set[int] = set()
        for path, layer in self.named_sublayers(prefix, include_sublayers, include_self=True):
            for name, parameter in layer._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield _joined(path, name), parameter

    def parameters(self, include_sublayers: bool = True) -> list[Any]:
        listed = [x for _, x in self.named_parameters(include_sublayers=include_sublayers)]
        for layer in (self, *self.sublayers()) if include_sublayers else ():
            _unregistered.note_left_out(layer, listed)
        return listed

    def clear_gradients(self) -> None:
        """Set the gradients of the parameters to zero."""
        for _, parameter in self.named_parameters():
            if parameter.trainable:
                parameter.clear_gradient()

    def _build_once(self, *args: Any, **kwargs: Any) -> None:
        """Called with the inputs before the first `forward`, to make what depends on them."""

    @api
    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if building.tracer is None and any(isinstance(x, VarBase) for x in self.parameters(False)):
            raise TraceError(
                f"This {type(self).__name__} was made in dygraph, but is called outside it.",
                fix="call it inside `with fluid.dygraph.guard():`, or use TracedLayer.",
            )
        for key, parameter in self._not_loaded:
            if not parameter._is_given:
                raise CheckpointError(
                    f"This {type(self).__name__} still has its first values: it is in a plain list "
                    f"or dict, and the state dict that was loaded has no {key!r}.",
                    fix="Fluid does not save such a layer. Give it values with its own set_dict.",
                )
        for hook in list(self._forward_pre_hooks.values()):
            if (changed := hook(self, inputs)) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        if not self._built:
            self._build_once(*inputs, **kwargs)
            self._built = True
        outputs = self.forward(*inputs, **kwargs)
        for hook in list(self._forward_post_hooks.values()):
            if (changed := hook(self, inputs, outputs)) is not None:
                outputs = changed
        return outputs

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward().")

    @api
    def backward(self, *inputs: Any) -> None:
        raise UnsupportedError("A layer has no backward().", fix="call it on the loss.")

    def _register(self, name: str, member: Any, kind: type, table: str) -> Any:
        if not isinstance(member, kind | None):
            raise ArgumentTypeError(
                f"{type(self).__name__}.{name} must be a {kind.__name__}, not a "
                f"{type(member).__name__}.",
                fix="change a parameter's values with set_value; to replace a member by "
                "something else, `del` it first.",
            )
        if isinstance(member, Layer) and (member is self or self in member.sublayers()):
            raise ArgumentError(
                f"{type(self).__name__}.{name} would make the layer a part of itself.",
                fix="keep a reference to an outer layer in a list, which is not searched.",
            )
        getattr(self, table)[name] = member
        if member is not None:
            vars(member)["_is_registered"] = True
        return member

    @api
    def add_sublayer(self, name: str | int, sublayer: Layer) -> Layer:
        """Make `sublayer` a part of this layer, and return it."""
        return self._register(str(name), sublayer, Layer, "_sub_layers")

    @api
    def add_parameter(self, name: str, parameter: Any) -> Any:
        """Make `parameter` a part of this layer, and return it."""
        return self._register(str(name), parameter, Parameter, "_parameters")

    @api
    def _require_initialised(self) -> None:
        if "_parameters" not in vars(self):
            raise TraceError(
                f"{type(self).__name__} is used before Layer.__init__ has run.",
                fix="call super().__init__() first in its __init__.",
            )

    def __getattr__(self, name: str) -> Any:
        fields = vars(self)
        for table in ("_parameters", "_sub_layers"):
            if name in fields.get(table, ()):
                return fields[table][name]
        if name in ("_helper", "_parameters", "_sub_layers", "_forward_pre_hooks"):
            self._require_initialised()
        return object.__getattribute__(self, name)  # raises, or reveals a property's own error

    @api
    def __setattr__(self, name: str, value: Any) -> None:
        fields, tables = vars(self), (("_parameters", Parameter), ("_sub_layers", Layer))
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
            if not isinstance(value, Parameter | Layer):  # Fluid's checkpoints list those too
                return None
        for table, kind in tables:
            if isinstance(value, kind):
                self._register(name, value, kind, table)
                for other in (fields, *(fields[each] for each, _ in tables if each != table)):
                    other.pop(name, None)
                return None
        for table, kind in tables:
            if name in fields.get(table, ()):
                self._register(name, value, kind, table)
                return None
        return object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        for table in (self._parameters, self._sub_layers):
            if name in table:
                del table[name]
                return
        object.__delattr__(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._parameters, *self._sub_layers]

    def state_dict(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
    ) -> dict[str, Any]:
        """The parameters by path of attributes. A shared one appears under each of its paths.

        Unlike Fluid's, it includes the layers that this one made and keeps in plain lists or dicts.
        """
        state = OrderedDict() if destination is None else destination
        for name, parameter in self._parameters.items():
            if parameter is not None:
                state[structured_name_prefix + name] = parameter
        for name, layer in self._sub_layers.items() if include_sublayers else ():
            if layer is not None:
                state.update(layer.state_dict(state, True, f"{structured_name_prefix}{name}."))
        for path, member in _unregistered.own_members(self):
            if not isinstance(member, Layer):
                state[structured_name_prefix + path] = member
            elif include_sublayers:
                state.update(member.state_dict(state, True, f"{structured_name_prefix}{path}."))
        return state

    @api
    def set_dict(
        self,
        stat_dict: Mapping[str, Any],
        include_sublayers: bool = True,
        use_structured_name: bool = True,
    ) -> None:
        """Set every parameter from the dict, or none. Further entries are passed over.

        The keys are those of `state_dict`, or without `use_structured_name` the generated names.
        """
        require_dygraph("set_dict", "or load a program's parameters with fluid.load")
        given, values = require_state_dict("set_dict", stat_dict), []
        owners = {
            id(parameter): member
            for layer in (self, *self.sublayers())
            for _, member in _unregistered.own_members(layer)
            if isinstance(member, Layer)
            for parameter in member.state_dict().values()
        }
        listed = {
            id(member)
            for layer in (self, *self.sublayers())
            for _, member in _unregistered.own_members(layer)
        }
        absent: dict[Layer, list[tuple[str, Any]]] = {}
        for path, parameter in self.state_dict(include_sublayers=include_sublayers).items():
            key = path if use_structured_name else parameter.name
            if key in given:
                values.append((parameter, checked_array("set_dict", key, given[key], parameter)))
            elif id(parameter) in owners:  # Fluid's files lack it, which matters once it is used
                absent.setdefault(owners[id(parameter)], []).append((key, parameter))
            elif not (id(parameter) in listed and parameter._is_given):
                raise _missing(key, parameter.name if use_structured_name else path, given)
        for parameter, value in values:
            parameter.set_value(value)
        for layer, lacks in absent.items():
            vars(layer).update(_not_loaded=tuple(lacks))

    load_dict = set_dict


def _missing(key: str, other_key: str, given: Mapping[str, Any]) -> CheckpointError:
    if is_of_an_optimizer(given):
        return CheckpointError(
            f"set_dict: the state dict has no {key!r}, because it is an optimizer's.",
            fix=SWAPPED_FIX,
        )
    if other_key in given:
        fix = f"it has {other_key!r}, so pass the other value of use_structured_name."
    else:
        fix = "load the state of the same model; keep a new layer's own values with "
        fix += "{**model.state_dict(), **loaded}."
    close = difflib.get_close_matches(key, list(map(str, given)), n=1)
    return CheckpointError(
        f"set_dict: the state dict has no {key!r}.",
        f"Its nearest key is {close[0]!r}." if close else "",
        fix=fix,
    )
