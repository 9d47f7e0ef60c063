"""The result of a layer whose counterpart in PyTorch returns a pair."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator

from lodflow_core.errors import ArgumentTypeError, hide_frames, user_site
from lodflow_core.tensor import Marked, Tensor
from lodflow_core.tracing import alias


class Outputs(Marked):
    """A tensor that refuses `out, h = gru(x)`, which would otherwise unpack two sequences."""

    __slots__ = ()

    @classmethod
    def only(cls, x: Tensor) -> Tensor:
        """The values of `x` as a new tensor of this class."""
        return cls.of(alias(x))

    def __iter__(self) -> Iterator[Tensor]:
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if (dis.opname[operation], count) in (("UNPACK_SEQUENCE", 2), ("UNPACK_EX", 1)):
            try:
                raise ArgumentTypeError(
                    "This layer returns only its outputs, so this would unpack sequences.",
                    fix="write `out = layer(x)`; a GRU or LSTM also gives its state with "
                    "`out, state = layer(x, return_state=True)`.",
                    site=user_site(),
                )
            except ArgumentTypeError as error:
                hide_frames(error)
                raise
        return super().__iter__()
