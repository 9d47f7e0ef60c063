"""`torch.nn.GRU` and `torch.nn.LSTM`, computed by lodflow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lodflow.torch._checks import checked, require_one_dtype, widened
from lodflow.torch._layouts import Batch, as_batch, count_of, packing_of
from lodflow.torch._library import Call, Operator, Tensors
from lodflow_core.errors import ArgumentTypeError, ShapeError, api
from lodflow_core.primitives import take
from lodflow_core.tensor import Tensor
from lodflow_ops import functional as ops
from lodflow_ops.recurrent import final_states

Weights = dict[str, Tensor]  # of one direction of one layer, by PyTorch's names
States = Sequence[Any]  # the hidden state, and for an LSTM the cell state


def _gru(x: Tensor, weights: Weights, initial: States, reverse: bool) -> tuple[Tensor, States]:
    gates = ops.linear(x, weights["weight_ih"].T, weights.get("bias_ih"))
    own = weights["weight_hh"].T, weights.get("bias_hh")
    outputs, final = ops.gru(gates, *own, initial[0], reverse=reverse)
    return outputs, [final]


def _lstm(x: Tensor, weights: Weights, initial: States, reverse: bool) -> tuple[Tensor, States]:
    bias = weights["bias_ih"] + weights["bias_hh"] if "bias_ih" in weights else None
    gates, weight = ops.linear(x, weights["weight_ih"].T, bias), weights["weight_hh"].T
    if "weight_hr" not in weights:
        return ops.lstm(gates, weight, initial, reverse=reverse)
    # The projection folds into the recurrent weight. Only the initial state comes projected
    # already, so its share is added to the gates of each sequence's first step.
    (hidden, cell), projection, lod = initial, weights["weight_hr"].T, x.lod
    if hidden is not None:
        first = lod.lengths()[lod.row_ids()] - 1 if reverse else 0
        owners = Tensor.wrap(np.where(lod.positions() == first, lod.row_ids(), -1))
        gates = gates + take(hidden @ weight, owners)
    outputs, (_, cell) = ops.lstm(gates, projection @ weight, (None, cell), reverse=reverse)
    outputs = ops.linear(outputs, projection)
    return outputs, [final_states(outputs, hidden, lod, reverse), cell]


def _layer(call: Call, mode: str, layout: str, directions: int, names: str) -> Tensors:
    """One layer. Its values are the input, the weights of each direction, and any initial states.

    The results are the output, and each final state [directions, sequences, size].
    """
    packing = packing_of(mode, layout, call.values[0], call.indices)
    x, rest = call.read(0, packing), map(call.read, range(1, len(call.values)))
    weights = [dict(zip(names.split(), rest, strict=False)) for _ in range(directions)]
    initial, outputs, finals = list(rest), [], []
    for direction, own in enumerate(weights):
        start: States = [state[direction] for state in initial] if initial else (None, None)
        output, final = (_gru if mode == "GRU" else _lstm)(x, own, start, direction == 1)
        outputs.append(output)
        finals.append(final)
    states = [ops.stack(parts) for parts in zip(*finals, strict=True)]
    return [call.tape.write(ops.concat(outputs, axis=1), packing), *map(call.tape.write, states)]


def _shapes(
    values: Tensors, indices: Any, mode: str, layout: str, directions: int, names: str
) -> list[tuple[Any, ...]]:
    x, (gates, size) = values[0], values[2].shape
    count, sizes = count_of(layout, x, indices), [size] if mode == "GRU" else [size, gates // 4]
    return [(*x.shape[:-1], directions * size), *((directions, count, each) for each in sizes)]


LAYER = Operator("rnn", "str mode, str layout, int directions, str names", _layer, _shapes)


def _input(layer: Any, given: Any, offsets: Any, dtype: torch.dtype) -> tuple[Batch, bool]:
    """The input as a batch, which is time-major if it is padded; and whether it was a batch."""
    batch = as_batch(layer.mode, "the input", given, offsets, batch_first=False)
    x = checked(layer.mode, "the input", widened(batch.values, dtype))
    if x.dim() not in (2, batch.axes + 1) or x.shape[-1] != layer.input_size:
        padded = "batch, steps" if layer.batch_first else "steps, batch"
        raise ShapeError(
            f"{layer.mode}: the input has the shape {tuple(x.shape)}, but "
            f"[{padded if batch.axes == 2 else 'rows'}, {layer.input_size}] is needed.",
            fix="give each item input_size features.",
        )
    is_batched = x.dim() == batch.axes + 1
    if batch.axes == 2:
        x = x.unsqueeze(1) if not is_batched else x.transpose(0, 1) if layer.batch_first else x
    return Batch(batch.layout, x, batch.indices, given), is_batched


def _initial_states(layer: Any, hx: Any, batch: Batch, is_batched: bool) -> dict[str, torch.Tensor]:
    """Each part of `hx` by its name, as [layers * directions, sequences, size]."""
    if layer.mode == "LSTM" and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        raise ArgumentTypeError("LSTM: hx is not a pair.", fix="pass (h_0, c_0).")
    parts = {"hx": hx} if layer.mode == "GRU" else {"h_0": hx[0], "c_0": hx[1]}
    count = [count_of(batch.layout, batch.values, batch.indices)] if is_batched else []
    sizes = layer.proj_size or layer.hidden_size, layer.hidden_size
    for (name, part), size in zip(list(parts.items()), sizes, strict=False):
        part = checked(layer.mode, name, widened(part, batch.values.dtype))
        wanted = (layer.num_layers * (2 if layer.bidirectional else 1), *count, size)
        if part.shape != wanted:
            raise ShapeError(
                f"{layer.mode}: {name} has the shape {tuple(part.shape)}, but {wanted} is needed.",
                fix="a state is [layers * directions, batch, size], also with batch_first; "
                "without the batch axis if the input has none.",
            )
        parts[name] = part if is_batched else part.unsqueeze(1)
    return parts


def _layers(layer: Any, given: Any, hx: Any, offsets: Any) -> tuple[Any, Tensors]:
    mode, directions = layer.mode, 2 if layer.bidirectional else 1
    names = ["weight_ih", "weight_hh"]
    names += ["bias_ih", "bias_hh"] * layer.bias + ["weight_hr"] * (layer.proj_size > 0)
    # Read by name at each call: parametrizations and weight dropout put new tensors there.
    paths = [
        [f"{name}_l{depth}{suffix}" for suffix in ("", "_reverse")[:directions] for name in names]
        for depth in range(layer.num_layers)
    ]
    weights = {x: checked(mode, x, widened(getattr(layer, x))) for own in paths for x in own}
    batch, is_batched = _input(layer, given, offsets, weights["weight_ih_l0"].dtype)
    initial = {} if hx is None else _initial_states(layer, hx, batch, is_batched)
    require_one_dtype(mode, {**weights, "the input": batch.values, **initial})
    x, finals = batch.values, []
    for depth, own in enumerate(paths):
        if depth and layer.dropout:
            x = torch.nn.functional.dropout(x, layer.dropout, layer.training)
        values = [x, *(weights[path] for path in own)]
        values += [part.narrow(0, depth * directions, directions) for part in initial.values()]
        x, *final = LAYER(values, batch.indices, mode, batch.layout, directions, " ".join(names))
        finals.append(final)
    states = [torch.cat(parts) for parts in zip(*finals, strict=True)]
    if not is_batched:
        return x.squeeze(1), [state.squeeze(1) for state in states]
    return x.transpose(0, 1) if batch.axes == 2 and layer.batch_first else batch.like(x), states


_untraced_layers = torch.compiler.disable(_layers)


def _run(*arguments: Any) -> tuple[Any, Tensors]:
    # torch.compile leaves the graph at any GRU or LSTM unless this is set. It would then compile
    # each of our helpers alone.
    return (_layers if torch._dynamo.config.allow_rnn else _untraced_layers)(*arguments)


class GRU(torch.nn.GRU):
    """`torch.nn.GRU` with lodflow's kernels: the same arguments, parameters and results.

    The input may also be a jagged tensor [batch, j, input_size], or rows [rows, input_size] with
    `offsets` [batch + 1], and the output then has that form too. An empty sequence keeps its
    initial state.
    """

    @api
    def forward(self, input: Any, hx: Any = None, *, offsets: Any = None) -> tuple[Any, Any]:
        """Return `(output, h_n)`. `hx` and `h_n` are [layers * directions, batch, hidden_size]."""
        output, (hidden,) = _run(self, input, hx, offsets)
        return output, hidden


class LSTM(torch.nn.LSTM):
    """`torch.nn.LSTM` with lodflow's kernels, `proj_size` too. It takes the inputs of `GRU`."""

    @api
    def forward(self, input: Any, hx: Any = None, *, offsets: Any = None) -> tuple[Any, Any]:
        """Return `(output, (h_n, c_n))`. Each state is [layers * directions, batch, size]."""
        output, (hidden, cell) = _run(self, input, hx, offsets)
        return output, (hidden, cell)
