"""The schedule that watches a metric."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from minitensor.optim.lr_scheduler.base import LRScheduler, PerGroup
from minitensor.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rates by `factor` once `step(metric)` has seen no improvement more than `patience` times in a row.

    An improvement beats the best so far by `threshold`: a share of it in the mode "rel", or an amount in "abs". The
    `cooldown` epochs after a cut do not count. No rate goes below `min_lr`, and a cut of `eps` or less is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: PerGroup = 0,
        eps: float = 1e-8,
    ) -> None:
        self._require(mode in ("min", "max"), "mode must be 'min' or 'max'", repr(mode))
        self._require(threshold_mode in ("rel", "abs"), "threshold_mode must be 'rel' or 'abs'", repr(threshold_mode))
        self._require(0 <= factor < 1, "factor must be from 0 to below 1", factor)
        self._require(min(patience, cooldown) >= 0, "patience and cooldown must not be negative", (patience, cooldown))
        self.min_lrs = self._per_group(optimizer, "min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else float(min_lr)  # for groups that come later
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        super().__init__(optimizer)

    def _begin(self, last_epoch: int) -> None:
        self.last_epoch, self._last_lr = last_epoch + 1, self._rates()
        self.best = math.inf if self.mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        share = margin if self.best >= 0 else -margin  # or a negative metric that stays flat would count as improving
        bar = self.best * (1 + share) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar

    def _cut(self) -> None:
        rates = self._rates()
        if len(rates) != len(self.min_lrs):
            floors = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = self._per_group(self.optimizer, "min_lrs", floors)
        lowered = [max(rate * self.factor, floor) for rate, floor in zip(rates, self.min_lrs, strict=True)]
        self._set_rates([new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)])

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take in an epoch's metric. `epoch` only sets `last_epoch`."""
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else self._checked_epoch(epoch)
        self.best, self.num_bad_epochs = (value, 0) if self._improves(value) else (self.best, self.num_bad_epochs + 1)
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._cut()
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()
