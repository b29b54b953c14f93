"""Schedules that multiply the rates by constant, linear or polynomial factors."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from minitensor.optim.lr_scheduler.base import RelativeLR, taking_last_step
from minitensor.optim.optimizer import Optimizer


class _ByFactor(RelativeLR):
    def _factor(self, epoch: float) -> float:
        """An epoch's rates over the initial ones."""
        raise NotImplementedError

    def _change(self, epoch: int) -> float:
        """An epoch's rates over those before. `_factor` cannot tell, once it has underflowed."""
        raise NotImplementedError

    def _rates_at(self, epoch: float) -> list[float]:
        return [base * self._factor(epoch) for base in self.base_lrs]

    def _advanced(self, rates: list[float]) -> list[float]:
        factor = self._change(self.last_epoch) if self.last_epoch else self._factor(0)
        return [rate * factor for rate in rates]


class StepLR(_ByFactor):
    """Multiplies the rates by `gamma` every `step_size` epochs."""

    @taking_last_step
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._require(step_size > 0, "step_size must be positive", step_size)
        self.step_size, self.gamma = step_size, self._checked_gamma(gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _change(self, epoch: int) -> float:
        return self.gamma if epoch % self.step_size == 0 else 1


class MultiStepLR(_ByFactor):
    """Multiplies the rates by `gamma` at each of the epochs in `milestones`."""

    @taking_last_step
    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        epochs = list(milestones)
        self._require(all(epoch == int(epoch) for epoch in epochs), "milestones must be whole numbers", epochs)
        self.milestones, self.gamma = dict(Counter(map(int, epochs))), self._checked_gamma(gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if 0 <= milestone <= epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_ByFactor):
    """Multiplies the rates by `gamma` every epoch."""

    @taking_last_step
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = self._checked_gamma(gamma)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.gamma**epoch

    def _change(self, epoch: int) -> float:
        return self.gamma


class ConstantLR(_ByFactor):
    """Holds the rates at `factor` times their value for the first `total_iters` epochs."""

    @taking_last_step
    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._require(0 < factor <= 1, "factor must be above 0 and at most 1", factor)
        self._require(total_iters >= 0, "total_iters must not be negative", total_iters)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.factor if epoch < self.total_iters else 1

    def _change(self, epoch: int) -> float:
        return self._factor(epoch) / self._factor(epoch - 1)


class LinearLR(_ByFactor):
    """Scales the rates by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs: a warm-up."""

    @taking_last_step
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, "start_factor must be above 0 and at most 1", start_factor)
        self._require(0 <= end_factor <= 1, "end_factor must be between 0 and 1", end_factor)
        self._require(total_iters >= 0, "total_iters must not be negative", total_iters)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        if epoch >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters

    def _change(self, epoch: int) -> float:
        return 1 if epoch - 1 >= self.total_iters else self._factor(epoch) / self._factor(epoch - 1)


class PolynomialLR(_ByFactor):
    """Scales the rates by `(1 - epoch / total_iters) ** power`, down to zero.

    `decay_batch`, in place of `total_iters`, chooses OneFlow's form: the rates fall from their initial values to
    `end_learning_rate` (1e-4), and with `cycle` the horizon then moves on by `decay_batch` each time it is reached.
    OneFlow's arguments may also come by position, if all four do.
    """

    @taking_last_step
    def __init__(
        self,
        optimizer: Optimizer,
        total_iters: int | None = None,
        power: float = 1.0,
        last_epoch: int = -1,
        *oneflows: Any,
        decay_batch: int | None = None,
        end_learning_rate: float | None = None,
        cycle: bool = False,
    ) -> None:
        if oneflows:  # no call of PyTorch's form has this many
            given: Any = total_iters, power, last_epoch, *oneflows, -1
            total_iters, (decay_batch, end_learning_rate, power, cycle, last_epoch) = None, given[:5]
        if decay_batch is None:
            if end_learning_rate is not None or cycle:
                raise TypeError("PolynomialLR: end_learning_rate and cycle go with decay_batch=, not with total_iters")
            length = 5 if total_iters is None else total_iters
            self._require(length >= 0, "total_iters must not be negative", length)
        elif total_iters is not None:
            raise TypeError("PolynomialLR: give total_iters or decay_batch, not both")
        else:
            length, end_learning_rate = decay_batch, 1e-4 if end_learning_rate is None else end_learning_rate
            self._require(length > 0, "decay_batch must be positive", length)
            self._require(end_learning_rate >= 0, "end_learning_rate must not be negative", end_learning_rate)
        self._require(0 <= power < math.inf, "power must be finite and not negative", power)
        self.total_iters, self.power, self.end_learning_rate, self.cycle = length, power, end_learning_rate, cycle
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return max(1 - epoch / self.total_iters, 0) ** self.power if self.total_iters else 1

    def _change(self, epoch: int) -> float:
        left = self.total_iters - epoch
        return (left / (left + 1)) ** self.power if left >= 0 else 1

    def _rates_at(self, epoch: float) -> list[float]:
        horizon, end = self.total_iters, self.end_learning_rate
        if end is None:
            return super()._rates_at(epoch)
        if self.cycle:
            epoch = max(epoch, 1)  # as in OneFlow, whose first two epochs have the same rate
            horizon *= math.ceil(epoch / horizon)
        return [end + (base - end) * max(1 - epoch / horizon, 0) ** self.power for base in self.base_lrs]

    def get_lr(self) -> list[float]:
        return super().get_lr() if self.end_learning_rate is None else self._rates_at(self.last_epoch)
