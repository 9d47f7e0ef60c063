"""`wrap`: any lodflow code as a `torch.nn.Module`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lodflow._torch_gradients import is_crossing
from lodflow.exchange import to_torch
from lodflow.nn.module import Module, members, uncompiled
from lodflow.torch._checks import checked, widened
from lodflow.torch._layouts import Batch, Packing, as_batch, is_ragged, packing_of
from lodflow.torch._state import DTYPES, Part, bind, tensor_of
from lodflow.torch._tape import Tape, draw_seed, refuse_second_derivative
from lodflow_core.autodiff import history
from lodflow_core.base import override, require_callable, trees
from lodflow_core.errors import ArgumentTypeError, GradientError, LoDError, UnsupportedError, api
from lodflow_core.ir import Op
from lodflow_core.tensor import Tensor, Variable

Binding = tuple[Variable, Any, bool]  # a variable, its owner, and whether it is trained


def _bindings(variables: Sequence[Variable]) -> list[Binding]:
    return [(x, x.owner, x.needs_grad) for x in variables]


def _restore(bindings: Sequence[Binding]) -> None:
    for variable, owner, is_trained in bindings:
        variable.lend(owner)
        variable.needs_grad = is_trained


@contextlib.contextmanager
def _bound_as(bindings: Sequence[Binding]) -> Iterator[None]:
    """Put variables back where they lay, in case a later call has given them other tensors."""
    moved = [x for x in bindings if x[0].owner is not x[1] or x[0].needs_grad != x[2]]
    present = _bindings([variable for variable, *_ in moved])
    try:
        _restore(moved)
        yield
    finally:
        _restore(present)


class _Gradients(torch.autograd.Function):
    """Ties gradients to what they were computed from, so that differentiating them is refused."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Any], *inputs: Any) -> tuple[Any, ...]:
        return tuple(gradients)

    backward = staticmethod(refuse_second_derivative)


class _Results(torch.autograd.Function):
    """Gives the results of a finished call their place in PyTorch's graph."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, results: list[Any], *inputs: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        pairs = zip(results, tape.results, strict=True)
        ctx.mark_non_differentiable(*(result for result, (y, _) in pairs if not y.needs_grad))
        # The tape shares the memory of the inputs, so PyTorch must refuse a change to one.
        ctx.save_for_backward(tape.handle(), *inputs)
        return tuple(results)

    @staticmethod
    @api
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        handle, *inputs = ctx.saved_tensors
        tape = Tape.behind(handle)
        if tape is None:
            raise GradientError(
                "wrap: a saved-tensor hook has replaced what this call kept for its gradient.",
                fix="call the wrapped module outside saved_tensors_hooks, or save memory with "
                "torch.utils.checkpoint.",
            )
        with _bound_as(tape.notes):
            found = tape.gradients(cotangents, list(tape.sources))
        if torch.is_grad_enabled():
            found = _Gradients.apply(found, *inputs, *cotangents)
        by_position = dict(zip(tape.sources, found, strict=True))
        return None, None, *map(by_position.get, range(len(inputs)))


class _Crossing:
    """The tensors of one call, on their way into lodflow and back."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.tape = Tape()
        self._dtype = next((x.dtype for x in weights if x.is_floating_point()), torch.float32)
        self.inputs: list[torch.Tensor] = []
        self._batches: list[tuple[Batch, Packing]] = []

    def enter(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor | PackedSequence):
            return x
        values, packing = x, None
        if is_ragged(x):
            batch = as_batch("wrap", "an argument", x)
            values = batch.values
        values = checked("wrap", "an argument", widened(values, self._dtype), DTYPES)
        if is_ragged(x):
            packing = packing_of("wrap", batch.layout, values, batch.indices)
            self._batches.append((batch, packing))
        needs_grad = torch.is_grad_enabled() and values.requires_grad
        self.inputs.append(values)
        if not isinstance(values, torch.nn.Parameter):
            values = values.detach().clone()  # the code may keep it, and the caller refill it
        return self.tape.read(len(self.inputs) - 1, values, needs_grad, packing)

    def leave(self, outputs: list[Tensor]) -> list[Any]:
        forms = list(map(self._form_of, outputs))
        results = [self.tape.write(y, form[0]) for y, form in zip(outputs, forms, strict=True)]
        if self.tape.sources and any(y.needs_grad for y in outputs):
            results = _Results.apply(self.tape, results, *self.inputs)
        return [like(values) for values, (_, like) in zip(results, forms, strict=True)]

    def _form_of(self, y: Tensor) -> tuple[Packing | None, Callable[[Any], Any]]:
        """How a result's rows lie in PyTorch, and what makes the result of them."""
        if y.lod is None:
            return None, lambda values: values
        # PyTorch combines two jagged tensors only if they have the very same offsets.
        alike = [(packing, batch.like) for batch, packing in self._batches if packing.lod == y.lod]
        if alike:
            return next((form for form in alike if form[0].lod is y.lod), alike[0])
        if y.lod.depth > 1:
            raise LoDError(
                f"wrap: a result has {y.lod.depth} LoD levels, but a jagged tensor has one.",
                fix="return its .values, and its lengths as tensors of their own.",
            )
        # An empty stand-in with these sequences, whose offsets later results will share.
        empty = to_torch(Tensor.wrap(np.empty((y.lod.rows, 0), np.float32), y.lod))
        self._batches.append((as_batch("wrap", "a result", empty), Packing(y.lod, (y.lod.rows,))))
        return self._form_of(y)


def _require_no_lost_gradient(
    outputs: list[Tensor], recorded: Sequence[Op], variables: Sequence[Variable]
) -> None:
    known = set(map(id, variables))
    if any(map(is_crossing, recorded)):
        raise GradientError(
            "wrap: the code uses a PyTorch tensor that needs a gradient and is not an argument.",
            fix="pass that tensor as an argument, or .detach() it.",
        )
    for x in (*outputs, *(x for op in recorded for x in op.inputs)):
        if isinstance(x, Variable) and x.needs_grad and id(x) not in known:
            raise GradientError(
                f"wrap: the result depends on a parameter of the shape {x.shape} that was not "
                "found when the code was wrapped, so nothing would train or save it.",
                fix="make it an attribute of a lodflow module before wrapping that, or freeze it.",
            )


class _Holder(Module):
    """Holds the code, so that the layers inside a function are found and copied with it."""

    def __init__(self, code: Callable[..., Any]) -> None:
        self.code = code


def _named_members(holder: _Holder) -> list[tuple[list[str], Any]]:
    """Each module and variable of the code, with the steps of its name."""
    code = uncompiled(holder.code)
    root = getattr(code, "__self__", code)
    if isinstance(root, Module):
        return [(name.split(".") if name else [], member) for name, member in members(root)]
    plain = str.maketrans("", "", "<>")
    return [(name.translate(plain).split(".")[1:], x) for name, x in members(holder)]


class Wrapped(Part):
    """lodflow code as a `torch.nn.Module`. See `wrap`."""

    @api
    def __init__(self, code: Callable[..., Any]) -> None:
        require_callable("wrap", code=code)
        if isinstance(code, torch.nn.Module | type):
            raise ArgumentTypeError(
                f"wrap: this is a {'class' if isinstance(code, type) else 'PyTorch module'}.",
                fix="pass an instance of lodflow.nn.Module, or a function of lodflow tensors.",
            )
        super().__init__()
        self._holder = _Holder(code)
        self._slots: list[tuple[Variable, list[str]]] = []
        for path, member in _named_members(self._holder):
            if isinstance(member, Variable):
                self._part(path[:-1])._hold(path[-1], tensor_of(member))
                self._slots.append((member, path))
            else:
                self._part(path)._module = member
        self._layout = [(x._modules, *item) for x in self.modules() for item in x._modules.items()]
        self._bind()
        self.register_load_state_dict_post_hook(Wrapped._follow)

    @property
    def unwrapped(self) -> Any:
        """The lodflow module or function. That of a copy has the copy's weights."""
        return self._holder.code

    def _tensors(self) -> list[torch.Tensor]:
        for siblings, key, part in self._layout:
            if siblings.get(key) is not part:
                raise UnsupportedError(
                    f"wrap: the layer {key!r} was replaced or removed inside the wrapper, but the "
                    "lodflow code still calls its own.",
                    fix="replace it in the lodflow module and wrap that again, or put PyTorch's "
                    "layer after the wrapper.",
                )
        return [self._part(path[:-1])._held(path[-1]) for _, path in self._slots]

    def _bind(self) -> list[torch.Tensor]:
        """Put each variable on the tensor that PyTorch now has under its name."""
        tensors = self._tensors()
        for (variable, path), tensor in zip(self._slots, tensors, strict=True):
            bind(variable, tensor, ".".join(path))
        return tensors

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._follow()
        return self

    def _follow(self, *_: Any) -> None:
        """Bind now, so that lodflow's side sees new tensors too. A call says why if it cannot."""
        if all(x.device.type == "cpu" and x.dtype in DTYPES for x in self._tensors()):
            self._bind()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow()

    def _get_name(self) -> str:
        code = uncompiled(self._holder.code)
        return f"wrap[{getattr(code, '__name__', type(code).__name__)}]"

    @torch.compiler.disable
    @api
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the code with lodflow's tensors in place of PyTorch's, and convert its results."""
        if torch.compiler.is_exporting():
            raise UnsupportedError(
                "wrap: torch.export cannot record lodflow's work.",
                fix="save the lodflow code with lodflow.io.save_program.",
            )
        variables = [variable for variable, _ in self._slots]
        before, tensors = _bindings(variables), self._bind()
        crossing = _Crossing(tensors)
        # Such a tensor is here for one call, as in functional_call.
        passing = [
            old
            for old, x in zip(before, tensors, strict=True)
            if old[1] and isinstance(old[1].tensor, torch.nn.Parameter) and type(x) is torch.Tensor
        ]
        try:
            for variable, tensor in zip(variables, tensors, strict=True):
                if torch.is_grad_enabled() and tensor.requires_grad:
                    crossing.tape.sources[len(crossing.inputs)] = variable, None
                if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad:
                    crossing.inputs.append(tensor)
            crossing.tape.notes = _bindings(variables)
            with override(grad_enabled=torch.is_grad_enabled(), seeds=lambda: int(draw_seed())):
                leaves, tree = trees.flatten((args, kwargs), lambda x: type(x) is PackedSequence)
                args, kwargs = trees.unflatten(tree, map(crossing.enter, leaves))
                leaves, tree = trees.flatten(self._holder.code(*args, **kwargs))
            outputs = [y for y in leaves if isinstance(y, Tensor)]
            if torch.is_grad_enabled():
                recorded = history(outputs)
                _require_no_lost_gradient(outputs, recorded, variables)
                # PyTorch must also refuse a change to a buffer that the backward pass reads.
                read = {id(x) for op in recorded for x, _ in op.versions if not x.needs_grad}
                pairs = zip(variables, tensors, strict=True)
                crossing.inputs += (tensor for x, tensor in pairs if id(x) in read)
            results = iter(crossing.leave(outputs))
        finally:
            _restore(passing)
        return trees.unflatten(
            tree, [next(results) if isinstance(y, Tensor) else y for y in leaves]
        )


@api
def wrap(code: Callable[..., Any]) -> Wrapped:
    """A `torch.nn.Module` that runs a lodflow module or function, compiled or not.

    The code's parameters are the module's `torch.nn.Parameter`s, and its other variables are
    buffers, under lodflow's names and on the same memory. `train()` and `eval()` switch the code's
    layers, and its random numbers follow `torch.manual_seed`.

    Tensors are converted in both directions, also inside tuples, lists, dicts and dataclasses. A
    jagged tensor [batch, j, ...] or a PackedSequence enters as rows [rows, ...] with a LoD. A
    result with the sequences of an argument takes that argument's form; any other is jagged.
    """
    return Wrapped(code)
