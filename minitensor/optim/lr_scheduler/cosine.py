"""Schedules that follow half a cosine."""

import math

from minitensor.optim.lr_scheduler.base import LRScheduler, RelativeLR, half_cosine, taking_last_step
from minitensor.optim.optimizer import Optimizer


class CosineAnnealingLR(RelativeLR):
    """Lowers the rates to `eta_min` along half a cosine, in `T_max` epochs. After that they rise again."""

    @taking_last_step
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._require(T_max >= 0, "T_max must not be negative", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: float) -> float:
        # Not in the constructor: a run that is all warm-up makes a cosine of no length, and never steps it.
        self._require(self.T_max > 0 or not epoch, "T_max must be positive to take a step", self.T_max)
        return half_cosine(epoch / self.T_max) if epoch else 1

    def _rates_at(self, epoch: float) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * self._height(epoch) for base in self.base_lrs]

    def _advanced(self, rates: list[float]) -> list[float]:
        if not self.last_epoch:
            return rates
        now, before = self._height(self.last_epoch), self._height(self.last_epoch - 1)
        if before == 0:  # at the bottom there is no height left to scale
            return [rate + (base - self.eta_min) * now for rate, base in zip(rates, self.base_lrs, strict=True)]
        return [self.eta_min + (rate - self.eta_min) * (now / before) for rate in rates]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rates to `eta_min` in `T_0` epochs and starts again, taking `T_mult` times as long each time.

    As in OneFlow, each restart multiplies the peak by `decay_rate`, and after `restart_limit` descents, unless that is
    0, the rates stay at `eta_min`.
    """

    decay_rate = 1.0
    restart_limit = 0

    @taking_last_step
    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        *,
        decay_rate: float = 1.0,
        restart_limit: int = 0,
    ) -> None:
        self._require(isinstance(T_0, int) and T_0 > 0, "T_0 must be a positive integer", T_0)
        self._require(isinstance(T_mult, int) and T_mult > 0, "T_mult must be a positive integer", T_mult)
        rule = "last_epoch must be an integer; give decay_rate by keyword"
        self._require(not isinstance(last_epoch, float), rule, last_epoch)
        self._require(0 <= decay_rate < math.inf, "decay_rate must be finite and not negative", decay_rate)
        self._require(restart_limit >= 0, "restart_limit must not be negative", restart_limit)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.decay_rate, self.restart_limit = decay_rate, restart_limit
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        growing = self.T_mult > 1
        restarts = round(math.log(self.T_i / self.T_0, self.T_mult)) if growing else self.last_epoch // self.T_0
        height = 0 if 0 < self.restart_limit <= restarts else half_cosine(self.T_cur / self.T_i)
        return [self.eta_min + (base * self.decay_rate**restarts - self.eta_min) * height for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Go on by one epoch, or to `epoch`, which may be a fraction."""
        self._side_effect()
        if epoch is None and not self._is_initial:
            position, period = self.T_cur + 1, self.T_i
        else:
            position, period = self._checked_epoch(self.last_epoch + 1 if epoch is None else epoch), self.T_0
            self.last_epoch = math.floor(position) - 1
        while position >= period and self.T_mult > 1:
            position, period = position - period, period * self.T_mult
        self.T_cur: float = position % period
        self.T_i: int = period
        super().step()


class CosineDecayLR(LRScheduler):
    """OneFlow's: lowers the rates to `alpha` times their initial values in `decay_steps` epochs, and stays there."""

    def __init__(self, optimizer: Optimizer, decay_steps: int, alpha: float = 0.0, last_step: int = -1) -> None:
        self._require(decay_steps > 0, "decay_steps must be positive", decay_steps)
        self._require(0 <= alpha < math.inf, "alpha must be finite and not negative", alpha)
        self.decay_steps, self.alpha = decay_steps, alpha
        super().__init__(optimizer, last_step)

    def get_lr(self) -> list[float]:
        factor = self.alpha + (1 - self.alpha) * half_cosine(min(self.last_epoch / self.decay_steps, 1))
        return [base * factor for base in self.base_lrs]
