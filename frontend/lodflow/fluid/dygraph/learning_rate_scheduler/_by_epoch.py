"""Learning rates that the user advances, once an epoch."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lodflow.fluid.dygraph.learning_rate_scheduler._by_step import LearningRateDecay
from lodflow.optim.settings import listed, setting
from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.eager.variable import VarBase
from lodflow_fluid.var_types import VarTypeLike


class _HeldRate(LearningRateDecay):
    """A schedule that the user advances. Updates leave its `learning_rate` as it is."""

    learning_rate: Any

    def _current(self) -> Any:
        return self.create_lr_var(self.learning_rate)

    @api
    def __call__(self) -> Any:
        return self._current()


class ReduceLROnPlateau(_HeldRate):
    """Multiplies the rate by `decay_rate` when `step(loss)` has seen no gain for `patience` calls.

    A gain must exceed `threshold`: a share of the best loss, or with `threshold_mode="abs"` an
    amount. The `cooldown` calls after a cut are passed over. With `mode="max"`, more is better.
    """

    keys = ("cooldown_counter", "best_loss", "num_bad_epochs", "epoch_num", "learning_rate")

    @api
    def __init__(
        self,
        learning_rate: Any,
        mode: str = "min",
        decay_rate: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        eps: float = 1e-8,
        dtype: VarTypeLike = "float32",
    ) -> None:
        op_name = "ReduceLROnPlateau"
        super().__init__(dtype=dtype)
        self.learning_rate = float(self._number("the learning rate", learning_rate))
        self.mode = one_of(op_name, "mode", str(mode).lower(), ("min", "max"))
        self.threshold_mode = one_of(
            op_name, "threshold_mode", str(threshold_mode).lower(), ("rel", "abs")
        )
        self.decay_rate = setting(op_name, "decay_rate", decay_rate, below=1)
        self.patience = whole_number(op_name, "patience", patience)
        self.cooldown = whole_number(op_name, "cooldown", cooldown)
        self.threshold, self.verbose = self._amount("threshold", threshold), verbose
        self.min_lr, self.eps = self._amount("min_lr", min_lr), self._amount("eps", eps)
        self.cooldown_counter = self.num_bad_epochs = self.epoch_num = 0
        self.best_loss: float | None = None

    def _is_better(self, current: float, best: float) -> bool:
        margin = self.threshold * (best if self.threshold_mode == "rel" else 1)
        return current < best - margin if self.mode == "min" else current > best + margin

    @api
    def step(self, loss: Any) -> None:  # type: ignore[override]
        """Take note of an epoch's loss: one number."""
        loss = loss.item() if isinstance(loss, np.ndarray) and loss.size == 1 else loss
        if not isinstance(loss, VarBase | numbers.Real):
            raise ArgumentTypeError(
                f"ReduceLROnPlateau: the loss is {loss!r:.60}.", fix="give one number."
            )
        loss = float(loss)
        self.epoch_num += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            return
        if self.best_loss is None or self._is_better(loss, self.best_loss):
            self.best_loss, self.num_bad_epochs = loss, 0
        else:
            self.num_bad_epochs += 1
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            old, new = self.learning_rate, max(self.learning_rate * self.decay_rate, self.min_lr)
            if old - new > self.eps:
                self.learning_rate = new
                if self.verbose:
                    print(
                        f"Epoch {self.epoch_num}: the learning rate falls from {old:g} to {new:g}."
                    )


class _EpochDecay(_HeldRate):
    keys = ("epoch_num", "learning_rate")

    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        self.base_lr = self._amount("the learning rate", learning_rate)
        self.epoch(0)

    def get_lr(self) -> float:
        raise NotImplementedError

    @api
    def epoch(self, epoch: int | None = None) -> None:
        """Go on to the next epoch, or to the given one."""
        self.epoch_num: int = self.epoch_num + 1 if epoch is None else epoch
        self.learning_rate = self.get_lr()


class StepDecay(_EpochDecay):
    """Multiplies the rate by `decay_rate` after every `step_size` calls of `epoch()`."""

    @api
    def __init__(self, learning_rate: float, step_size: int, decay_rate: float = 0.1) -> None:
        self._period = whole_number("StepDecay", "step_size", step_size, 1)
        self.decay_rate = setting("StepDecay", "decay_rate", decay_rate, below=1)
        super().__init__(learning_rate)
        self.step_size = step_size

    def get_lr(self) -> float:
        return self.base_lr * self.decay_rate ** (self.epoch_num // self._period)


class MultiStepDecay(_EpochDecay):
    """Multiplies the rate by `decay_rate` when `epoch()` reaches each of the `milestones`."""

    @api
    def __init__(
        self, learning_rate: float, milestones: Sequence[int], decay_rate: float = 0.1
    ) -> None:
        op_name = "MultiStepDecay"
        self.milestones = [
            self._amount("a milestone", x) for x in listed(op_name, "milestones", milestones)
        ]
        if any(first >= second for first, second in pairwise(self.milestones)):
            raise ArgumentError(f"{op_name}: the milestones do not rise.", fix="sort them.")
        self.decay_rate = setting(op_name, "decay_rate", decay_rate, below=1)
        super().__init__(learning_rate)

    def get_lr(self) -> float:
        return self.base_lr * self.decay_rate ** sum(x <= self.epoch_num for x in self.milestones)


class LambdaDecay(_EpochDecay):
    """The rate times `lr_lambda(epoch)`, where `epoch()` counts the epochs."""

    @api
    def __init__(self, learning_rate: float, lr_lambda: Callable[[int], float]) -> None:
        if not callable(lr_lambda):
            raise ArgumentTypeError(
                f"LambdaDecay: lr_lambda is {lr_lambda!r:.60}.", fix="give a function of the epoch."
            )
        self.lr_lambda = lr_lambda
        super().__init__(learning_rate)

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.epoch_num)
