"""Schedules that ask a function of the epoch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minitensor.optim.lr_scheduler.base import (
    LRScheduler,
    RelativeLR,
    attributes_of,
    restore_attributes,
    taking_last_step,
)
from minitensor.optim.optimizer import Optimizer


class _ByFunction(LRScheduler):
    """The state dict has the attributes of callable objects, and nothing of functions."""

    _unsaved = (*LRScheduler._unsaved, "lr_lambdas")

    @taking_last_step
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        count = len(self._groups_of(optimizer))
        self.lr_lambdas = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * count
        self._require(len(self.lr_lambdas) == count, f"expected {count} functions", len(self.lr_lambdas))
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"{type(self).__name__}: lr_lambda must be a function of the epoch, not {lr_lambda!r}")
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": [*map(attributes_of, self.lr_lambdas)]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            restore_attributes(function, attributes)


class LambdaLR(_ByFunction):
    """Sets each rate to its initial value times `lr_lambda(epoch)`. Give one function, or a list with one a group."""

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(_ByFunction, RelativeLR):
    """Multiplies each rate by `lr_lambda(epoch)` every epoch. Give one function, or a list with one a group."""

    def _rates_at(self, epoch: float) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [math.prod(map(factor, range(1, int(epoch) + 1)), start=base) for base, factor in pairs]

    def _advanced(self, rates: list[float]) -> list[float]:
        if not self.last_epoch:
            return rates
        return [rate * factor(self.last_epoch) for rate, factor in zip(rates, self.lr_lambdas, strict=True)]

    def step(self, epoch: float | None = None) -> None:
        super().step() if epoch is None else self._walk_to(epoch)
