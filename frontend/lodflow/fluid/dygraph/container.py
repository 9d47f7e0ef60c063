"""Layers that hold other layers or parameters in order."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from lodflow.fluid.dygraph.layers import Layer
from lodflow.optim.settings import listed
from lodflow_core.errors import ArgumentTypeError, IndexRangeError, api

__all__ = ["LayerList", "ParameterList", "Sequential"]


class _Container(Layer):
    _table = "_sub_layers"

    def _members(self) -> dict[str, Any]:
        return getattr(self, self._table)

    def _key(self, index: Any) -> str:
        """The name of the member that is called `index`, or else stands at that position."""
        names = list(self._members())
        if str(index) in self._members():
            return str(index)
        if hasattr(index, "__index__") and -len(names) <= operator.index(index) < len(names):
            return names[operator.index(index)]
        raise IndexRangeError(
            f"This {type(self).__name__} has no item {index!r:.60}.",
            fix=f"use one of its {len(names)} positions or names.",
        )

    @api
    def __getitem__(self, idx: Any) -> Any:
        return list(self)[idx] if isinstance(idx, slice) else self._members()[self._key(idx)]

    def __len__(self) -> int:
        return len(self._members())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members().values())


class Sequential(_Container):
    """Applies layers one after another. They may be given as pairs of name and layer."""

    @api
    def __init__(self, *layers: Any) -> None:
        super().__init__()
        for at, each in enumerate(layers):
            is_pair = isinstance(each, list | tuple) and len(each) == 2 and isinstance(each[0], str)
            name, layer = each if is_pair else (at, each)
            if not isinstance(layer, Layer):
                raise ArgumentTypeError(
                    f"Sequential: item {at} is a {type(layer).__name__}, not a Layer.",
                    fix="give the layers one by one, as in Sequential(*layers).",
                )
            self.add_sublayer(name, layer)

    @api
    def __setitem__(self, name: Any, layer: Layer) -> None:
        self.add_sublayer(self._key(name) if isinstance(name, int) and name < 0 else name, layer)

    @api
    def __delitem__(self, name: Any) -> None:
        del self._sub_layers[self._key(name)]

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class LayerList(_Container):
    """A list whose layers belong to the layer that holds it."""

    @api
    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(() if sublayers is None else sublayers)

    def _renumber(self, layers: list[Layer]) -> None:
        self._sub_layers.clear()
        self._sub_layers.update((str(at), layer) for at, layer in enumerate(layers))

    @api
    def __setitem__(self, idx: int, sublayer: Layer) -> None:
        self.add_sublayer(self._key(idx), sublayer)

    @api
    def __delitem__(self, idx: int | slice) -> None:
        layers = list(self)
        del layers[idx if isinstance(idx, slice) else int(self._key(idx))]
        self._renumber(layers)

    @api
    def append(self, sublayer: Layer) -> LayerList:
        self.add_sublayer(str(len(self)), sublayer)
        return self

    @api
    def insert(self, index: int, sublayer: Layer) -> None:
        layers = list(self)
        layers.insert(index, sublayer)
        self.append(sublayer)._renumber(layers)

    @api
    def extend(self, sublayers: Iterable[Layer]) -> LayerList:
        for layer in listed("LayerList", "the layers", sublayers):
            self.append(layer)
        return self


class ParameterList(_Container):
    """A list whose parameters belong to the layer that holds it."""

    _table = "_parameters"

    @api
    def __init__(self, parameters: Iterable[Any] | None = None) -> None:
        super().__init__()
        given = () if parameters is None else parameters
        for parameter in listed("ParameterList", "the parameters", given):
            self.append(parameter)

    @api
    def __setitem__(self, idx: int, param: Any) -> None:
        self.add_parameter(self._key(idx), param)

    @api
    def append(self, parameter: Any) -> ParameterList:
        self.add_parameter(str(len(self)), parameter)
        return self
