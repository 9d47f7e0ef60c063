"""Gradient clipping. An optimizer applies it before the regularizers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lodflow.fluid.framework import name_scope
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.optim.settings import setting
from lodflow_core.base import real_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, UnsupportedError, api
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import (
    default_main_program,
    in_dygraph_mode,
    require_program,
)
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Parameter
from lodflow_fluid.var_types import VarType

__all__ = [
    "ErrorClipByValue",
    "GradientClipByGlobalNorm",
    "GradientClipByNorm",
    "GradientClipByValue",
    "set_gradient_clip",
]

Pairs = list[tuple[Any, Any]]
Filter = Callable[[Any], bool] | None


def _bounds(op_name: str, low: Any, high: Any) -> tuple[float, float]:
    high = real_number(op_name, "max", high)
    low = -high if low is None else real_number(op_name, "min", low)
    if low > high:
        raise ArgumentError(
            f"{op_name}: min is {low:g}, which is above max, {high:g}.",
            fix="give max first, then min; without a min, max must be positive.",
        )
    return low, high


class BaseErrorClipAttr:
    """Base of what may be set as a variable's `error_clip`."""


class ErrorClipByValue(BaseErrorClipAttr):
    """As `variable._set_error_clip(...)`: bounds the gradient that flows back from a variable."""

    @api
    def __init__(self, max: float, min: float | None = None) -> None:
        self.min, self.max = _bounds("ErrorClipByValue", min, max)

    def __str__(self) -> str:
        return f"ByValue, min={self.min:f}, max={self.max:f}"


def append_error_clips(params_grads: Pairs) -> None:
    """Lowering clips at the op that writes a variable, but a parameter has none."""
    for param, grad in params_grads:
        if (clip := param.error_clip) is not None and grad is not None:
            with grad.block.program._backward_role_guard():
                attrs = {"min": clip.min, "max": clip.max}
                grad.block.append_op("clip_by_value", {"X": grad}, {"Out": grad}, attrs)


def _clipped(op_type: str, pairs: Sequence[tuple[Any, Any]], **attrs: Any) -> list[Any]:
    helper, grads = LayerHelper(op_type), [grad for _, grad in pairs]
    results = [helper.create_variable_for_type_inference(grad.dtype) for grad in grads]
    with helper.main_program._optimized_guard(pairs[0]), name_scope("gradient_clip"):
        helper.append_op(type=op_type, inputs={"X": grads}, outputs={"Out": results}, attrs=attrs)
    for result, grad in zip(results, grads, strict=True):
        result.type = grad.type
    return results


class GradientClipBase:
    """Base of the clips. `need_clip(parameter)` chooses the gradients that take part."""

    def __init__(self, need_clip: Filter = None) -> None:
        if need_clip is not None and not callable(need_clip):
            raise ArgumentTypeError(
                f"{type(self).__name__}: need_clip is {need_clip!r:.60}.",
                fix="give a function of a parameter that returns True or False.",
            )
        self._need_clip_func = need_clip

    @api
    def __call__(self, params_grads: Iterable[tuple[Any, Any]]) -> Pairs:
        """The pairs of parameter and gradient, with the gradients clipped."""
        clip = self._dygraph_clip if in_dygraph_mode() else self._static_clip
        return clip(list(params_grads))

    def _clip(self, pairs: Pairs) -> list[Any]:
        raise NotImplementedError

    def _static_clip(self, params_grads: Pairs) -> Pairs:
        pairs, needs = [pair for pair in params_grads if pair[1] is not None], self._need_clip_func
        chosen = [at for at, (param, _) in enumerate(pairs) if needs is None or needs(param)]
        clipped = self._clip([pairs[at] for at in chosen]) if chosen else []
        for at, grad in zip(chosen, clipped, strict=True):
            pairs[at] = pairs[at][0], grad
        return pairs

    _dygraph_clip = _static_clip


class GradientClipByValue(GradientClipBase):
    """Keeps each element from `min` to `max`; `min` is `-max` by default."""

    @api
    def __init__(self, max: float, min: float | None = None, need_clip: Filter = None) -> None:
        super().__init__(need_clip)
        self.min, self.max = _bounds("GradientClipByValue", min, max)

    def __str__(self) -> str:
        return f"Gradient Clip By Value, min = {self.min:f}, max={self.max:f}"

    def _clip(self, pairs: Pairs) -> list[Any]:
        def clipped(pair: tuple[Any, Any]) -> Any:
            is_lazy = pair[1].type == VarType.SELECTED_ROWS
            return _clipped("clip_by_value", [pair], min=self.min, max=self.max, lazy_mode=is_lazy)

        return [clipped(pair)[0] for pair in pairs]


class GradientClipByNorm(GradientClipBase):
    """Scales each gradient down so that its Euclidean norm is at most `clip_norm`."""

    @api
    def __init__(self, clip_norm: float, need_clip: Filter = None) -> None:
        super().__init__(need_clip)
        self.clip_norm = setting("GradientClipByNorm", "clip_norm", clip_norm, positive=True)

    def __str__(self) -> str:
        return f"Gradient Clip By Norm, clip_norm={self.clip_norm:f}"

    def _clip(self, pairs: Pairs) -> list[Any]:
        return [_clipped("clip_by_norm", [pair], max_norm=self.clip_norm)[0] for pair in pairs]


class GradientClipByGlobalNorm(GradientClipBase):
    """Scales the gradients down together so that their joint norm is at most `clip_norm`.

    Under `set_gradient_clip`, the clips of one `group_name` act as one.
    """

    @api
    def __init__(
        self, clip_norm: float, group_name: str = "default_group", need_clip: Filter = None
    ) -> None:
        super().__init__(need_clip)
        self.clip_norm = setting("GradientClipByGlobalNorm", "clip_norm", clip_norm, positive=True)
        self.group_name = group_name

    def __str__(self) -> str:
        return f"Gradient Clip By GlobalNorm, global_norm={self.clip_norm:f}"

    def _clip(self, pairs: Pairs) -> list[Any]:
        return _clipped("clip_by_global_norm", pairs, max_norm=self.clip_norm)


def require_clip(label: str, given: Any) -> GradientClipBase:
    if not isinstance(given, GradientClipBase):
        raise ArgumentTypeError(
            f"{label} is {given!r:.60}.",
            fix="give a clip, such as fluid.clip.GradientClipByGlobalNorm(1.0).",
        )
    return given


@api
def set_gradient_clip(
    clip: GradientClipBase, param_list: Sequence[Any] | None = None, program: Program | None = None
) -> None:
    """Have a later `minimize` clip these parameters (or names); by default, all that exist now."""
    if in_dygraph_mode():
        raise UnsupportedError(
            "set_gradient_clip works only on a static program.",
            fix="pass the clip to the optimizer, as grad_clip=.",
        )
    require_clip("set_gradient_clip: the clip", clip)
    program = default_main_program() if program is None else program
    block = require_program("set_gradient_clip", program).global_block()
    given = block.all_parameters() if param_list is None else as_list(param_list)
    parameters: list[Any] = [block.var(each) if isinstance(each, str) else each for each in given]
    if not all(isinstance(each, Parameter) for each in parameters):
        raise ArgumentTypeError(
            "set_gradient_clip: param_list holds something that is not a parameter.",
            fix="list parameters, or their names.",
        )
    for parameter in parameters:
        parameter.gradient_clip_attr = clip


@api
def append_gradient_clip_ops(param_grads: Iterable[tuple[Any, Any]]) -> Pairs:
    """Clip each gradient as `set_gradient_clip` asked for its parameter."""
    pairs = [pair for pair in param_grads if pair[1] is not None]
    groups: dict[Any, tuple[Any, list[int]]] = {}
    for at, (param, _) in enumerate(pairs):
        clip = getattr(param, "gradient_clip_attr", None)
        if clip is None:
            continue
        needs = require_clip(f"The clip of {param.name!r}", clip)._need_clip_func
        if needs is not None and not needs(param):
            continue
        is_global = isinstance(clip, GradientClipByGlobalNorm)
        first, places = groups.setdefault(clip.group_name if is_global else clip, (clip, []))
        if is_global and first.clip_norm != clip.clip_norm:
            raise ArgumentError(
                f"The clips of the group {clip.group_name!r} have the norms {first.clip_norm:g} "
                f"and {clip.clip_norm:g}.",
                fix="give them one clip_norm, or each its own group_name.",
            )
        places.append(at)
    for clip, places in groups.values():
        for at, grad in zip(places, clip._clip([pairs[at] for at in places]), strict=True):
            pairs[at] = pairs[at][0], grad
    return pairs


def error_clip_callback(block: Block, context: Any) -> None:
    """Fluid needs this among `append_backward`'s callbacks. Here an `error_clip` always applies."""
