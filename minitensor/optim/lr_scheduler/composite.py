"""Schedules that are made of others."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from minitensor.optim.lr_scheduler.base import LRScheduler, taking_last_step
from minitensor.optim.lr_scheduler.plateau import ReduceLROnPlateau
from minitensor.optim.optimizer import Optimizer


class _Composite(LRScheduler):
    _unsaved = (*LRScheduler._unsaved, "_schedulers")

    def _adopt(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        for place, part in enumerate(schedulers):
            if not isinstance(part, LRScheduler):
                raise TypeError(f"{type(self).__name__}: expected a scheduler at {place}, not {type(part).__name__}")
            self._require(not isinstance(part, ReduceLROnPlateau), "cannot pass a metric on", "ReduceLROnPlateau")
            is_ours = part.optimizer is (optimizer or schedulers[0].optimizer)
            self._require(is_ours, "the schedulers must all be this optimizer's", f"another's at {place}")
        self._schedulers = list(schedulers)

    def _replay(self, optimizer: Optimizer, last_epoch: int) -> None:
        """Begin at the first epoch and step, since only that brings the parts to where they should be."""
        super().__init__(optimizer)
        self._walk_to(last_epoch + 1)

    def _step_parts(self) -> None:
        super().step()

    def step(self, epoch: float | None = None) -> None:
        self._side_effect()
        self._step_parts() if epoch is None else self._walk_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        super()._check_state(state)
        saved, ours = len(state["_schedulers"]), len(self._schedulers)
        self._require(saved == ours, f"expected the state of {ours} schedulers", saved)
        for scheduler, part in zip(self._schedulers, state["_schedulers"], strict=True):
            scheduler._check_state(part)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for scheduler, part in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(part)


class SequentialLR(_Composite):
    """Runs schedules one after another. At each of the `milestones` the next one starts, from the initial rates."""

    @taking_last_step
    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._milestones = list(milestones)
        counts = f"{len(schedulers)} schedulers and {len(milestones)} milestones"
        self._require(len(schedulers) == len(milestones) + 1, "needs a milestone between each two schedulers", counts)
        self._require(self._milestones == sorted(milestones), "milestones must not decrease", self._milestones)
        self._adopt(optimizer, schedulers)
        self._replay(optimizer, last_epoch)

    def _step_parts(self) -> None:
        self.last_epoch += 1
        current = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            current._restart()
        else:
            current.step()
        self._last_lr = self._rates()


class ChainedScheduler(_Composite):
    """Steps all of its schedules each epoch, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._require(len(schedulers) > 0, "needs at least one scheduler", "none")
        self._adopt(optimizer, schedulers)
        self._attach(schedulers[0].optimizer, -1)
        self.last_epoch, self._last_lr = schedulers[0].last_epoch, self._rates()  # making the parts has begun them

    def _begin(self, last_epoch: int) -> None:
        for scheduler in self._schedulers:
            scheduler._begin(last_epoch)
        self.last_epoch, self._last_lr = last_epoch + 1, self._rates()

    def _step_parts(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()
        self.last_epoch, self._last_lr = self.last_epoch + 1, self._rates()


class WarmupLR(_Composite):
    """OneFlow's: starts the rates at `warmup_factor` times their initial values, and hands over after `warmup_iters`.

    The warm-up is "linear" or "constant". It replaces the first epochs of the wrapped schedule, and a linear one
    climbs to meet it. With `warmup_prefix` the whole schedule comes after the warm-up instead.
    """

    def __init__(
        self,
        scheduler_or_optimizer: LRScheduler | Optimizer,
        warmup_factor: float = 1 / 3,
        warmup_iters: int = 5,
        warmup_method: str = "linear",
        warmup_prefix: bool = False,
        last_step: int = -1,
    ) -> None:
        self._require(0 <= warmup_factor <= 1, "warmup_factor must be between 0 and 1", warmup_factor)
        self._require(warmup_iters >= 0, "warmup_iters must not be negative", warmup_iters)
        is_known = warmup_method in ("linear", "constant")
        self._require(is_known, "warmup_method must be 'linear' or 'constant'", repr(warmup_method))
        self.warmup_factor, self.warmup_iters = warmup_factor, warmup_iters
        self.warmup_method, self.warmup_prefix = warmup_method, warmup_prefix
        given = scheduler_or_optimizer
        self._adopt(None, [given] if isinstance(given, LRScheduler) else [])
        self._replay(given.optimizer if isinstance(given, LRScheduler) else given, last_step)

    def _begin(self, last_epoch: int) -> None:
        """Run the wrapped schedule ahead to where it takes over. It waits there."""
        for scheduler in self._schedulers:
            scheduler._restart()
            for _ in range(0 if self.warmup_prefix else self.warmup_iters):
                scheduler.step()
        self._handover_lrs = self._rates() if self._schedulers else self.base_lrs
        super()._begin(last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == self.warmup_iters:
            return self._handover_lrs
        if self.last_epoch > self.warmup_iters:
            for scheduler in self._schedulers:
                scheduler.step()
            return self._rates()
        progress = self.last_epoch / self.warmup_iters if self.warmup_method == "linear" else 0
        starts = [base * self.warmup_factor for base in self.base_lrs]
        ends = self.base_lrs if self.warmup_prefix else self._handover_lrs
        return [start + (end - start) * progress for start, end in zip(starts, ends, strict=True)]


WarmUpLR = WarmupLR
