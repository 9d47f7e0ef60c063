"""ParamAttr: how a layer is to make and train a parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from lodflow_core.errors import ArgumentTypeError, api

__all__ = ["ParamAttr", "WeightNormParamAttr"]


def _is_a(value: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


class ParamAttr:
    """A parameter's name, initializer, share of the learning rate and regularizer."""

    @api
    def __init__(
        self,
        name: str | None = None,
        initializer: Any = None,
        learning_rate: float = 1.0,
        regularizer: Any = None,
        trainable: bool = True,
        do_model_average: bool = True,
        gradient_clip: Any = None,
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise ArgumentTypeError(
                f"ParamAttr: the name is {name!r:.60}.", fix="give a string, or None."
            )
        if isinstance(initializer, type) or not (initializer is None or callable(initializer)):
            raise ArgumentTypeError(
                f"ParamAttr: the initializer is {initializer!r:.60}.",
                fix="give an instance, such as fluid.initializer.Constant(0.0).",
            )
        self.name, self.initializer, self.learning_rate = name, initializer, learning_rate
        self.regularizer, self.trainable = regularizer, trainable
        self.do_model_average, self.gradient_clip = do_model_average, gradient_clip

    @staticmethod
    def _to_attr(arg: Any) -> Any:
        """A ParamAttr from any of its short forms, a list from a list, and False from False."""
        if isinstance(arg, ParamAttr) or arg is False:
            return arg
        if arg is None or arg is True:
            return ParamAttr()
        if isinstance(arg, list | tuple):
            return [ParamAttr._to_attr(each) for each in arg]
        if isinstance(arg, str):
            return ParamAttr(name=arg)
        if _is_a(arg, "WeightDecayRegularizer"):
            return ParamAttr(regularizer=arg)
        if _is_a(arg, "Initializer"):
            return ParamAttr(initializer=arg)
        raise ArgumentTypeError(
            f"{arg!r:.60} cannot describe a parameter.",
            fix="give a ParamAttr, a name, an initializer, a regularizer, None or False.",
        )

    def _to_kwargs(self, with_initializer: bool = False) -> dict[str, Any]:
        settings = {
            "name": self.name,
            "optimize_attr": {"learning_rate": self.learning_rate},
            "regularizer": self.regularizer,
            "trainable": self.trainable,
            "do_model_average": self.do_model_average,
        }
        if self.gradient_clip is not None:
            settings["gradient_clip_attr"] = self.gradient_clip
        return {**settings, "initializer": self.initializer} if with_initializer else settings


class WeightNormParamAttr(ParamAttr):
    """A weight `g * v / norm(v)`, where the norm is over every axis but `dim`."""

    @api
    def __init__(
        self,
        dim: int | None = None,
        name: str | None = None,
        initializer: Any = None,
        learning_rate: float = 1.0,
        regularizer: Any = None,
        trainable: bool = True,
        do_model_average: bool = False,
    ) -> None:
        super().__init__(name, initializer, learning_rate, regularizer, trainable, do_model_average)
        self.dim = dim


# A ParamAttr, a name, an initializer or a regularizer; False for no parameter; a list for several.
ParamAttrLike: TypeAlias = ParamAttr | str | bool | Callable[..., Any] | list[Any] | None
