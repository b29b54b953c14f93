"""What all schedules share: the count of epochs, and state that can be saved."""

import copy
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from minitensor.base import mode
from minitensor.base.scope import missing
from minitensor.optim.optimizer import Group, Optimizer

PerGroup = float | Sequence[float]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

_is_close = functools.partial(math.isclose, rel_tol=1e-12)  # as a formula is to the steps that it stands for


def taking_last_step(constructor: Constructor) -> Constructor:
    """OneFlow's schedules call `last_epoch` `last_step`."""

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        renamed = {"last_epoch": kwargs.pop("last_step")} if "last_step" in kwargs else {}
        constructor(*args, **kwargs, **renamed)

    return cast(Constructor, construct)


class LRScheduler:
    """A subclass defines `get_lr`. Making a schedule sets the rates for epoch `last_epoch + 1`."""

    _unsaved: tuple[str, ...] = ("optimizer", "_is_initial")
    _step_count = 0  # of the calls of `step`, with the one that sets the first rates. accelerate adds to it

    @taking_last_step
    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer, last_epoch)
        self._begin(last_epoch)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> int:
            """OneFlow's name for `last_epoch`. A property would stop a subclass from using it for something else."""
            if name != "last_step":
                raise missing(f"{type(self).__name__!r} object", name)
            return self.last_epoch

    def _require(self, holds: bool, rule: str, value: object) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: {rule}, got {value}")

    def _checked_gamma(self, gamma: float) -> float:
        self._require(0 <= gamma < math.inf, "gamma must be finite and not negative", gamma)
        return gamma

    def _groups_of(self, optimizer: Optimizer) -> list[Group]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an Optimizer, not {type(optimizer).__name__}")
        return optimizer.param_groups

    def _per_group(self, optimizer: Optimizer, name: str, given: PerGroup) -> list[float]:
        count = len(self._groups_of(optimizer))
        values = [float(value) for value in (given if isinstance(given, Sequence) else [given] * count)]
        self._require(len(values) == count, f"expected {count} values for {name}", len(values))
        self._require(all(0 <= x < math.inf for x in values), f"{name} must be finite and not negative", given)
        return values

    def _attach(self, optimizer: Optimizer, last_epoch: int) -> None:
        for place, group in enumerate(self._groups_of(optimizer)):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"{type(self).__name__}: last_epoch={last_epoch} resumes a run, but parameter group {place} has no "
                    "'initial_lr'; load the optimizer's state first"
                )
            group.setdefault("initial_lr", float(group["lr"]))
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]

    def _begin(self, last_epoch: int) -> None:
        self.last_epoch, self._is_initial = last_epoch, True
        self.step()
        self._is_initial = False

    def _restart(self) -> None:
        self._set_rates(self.base_lrs)
        self._begin(-1)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        groups = self.optimizer.param_groups
        if len(rates) != len(groups):
            raise ValueError(
                f"{type(self).__name__}: has rates for {len(rates)} parameter groups, but the optimizer has "
                f"{len(groups)}; make a new schedule after add_param_group"
            )
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = float(rate)

    def get_lr(self) -> list[float]:
        """Each group's rate for epoch `last_epoch`. This is for `step` to call: read rates with `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def get_last_lr(self) -> list[float]:
        """The rates that the latest step set."""
        return list(self._last_lr)

    def _side_effect(self) -> None:
        mode.side_effect("a schedule cannot be stepped; pass it to add_optimizer")

    def _get_closed_form_lr(self) -> list[float]:
        """`get_lr` after a jump, when the current rates may be those of any epoch."""
        return self.get_lr()

    def _checked_epoch(self, epoch: Any) -> Any:
        self._require(isinstance(epoch, numbers.Real), "epoch must be a number", type(epoch).__name__)
        self._require(0 <= epoch < math.inf, "epoch must be finite and not negative", epoch)
        return int(epoch) if epoch == int(epoch) else float(epoch)

    def step(self, epoch: float | None = None) -> None:
        """Go on by one epoch, or to `epoch`, with the rates that this schedule alone would have given it."""
        self._side_effect()
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else self._checked_epoch(epoch)
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())
        self._last_lr = self._rates()

    def _walk_to(self, epoch: float) -> None:
        """`step(epoch)` for a schedule that has no formula for any epoch but the next."""
        self._require(isinstance(epoch := self._checked_epoch(epoch), int), "epoch must be a whole number", epoch)
        if epoch < self.last_epoch:
            self._restart()
        while self.last_epoch < epoch:
            self.step()

    def state_dict(self) -> dict[str, Any]:
        """Plain data. It has the optimizer's rates too, so that the order of making and loading does not matter."""
        state = {name: value for name, value in vars(self).items() if name not in self._unsaved}
        return copy.deepcopy(state) | {"optimizer_lrs": self._rates()}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        where = f"{type(self).__name__}.load_state_dict"
        optional = "optimizer_lrs", "base_lrs", *dir(type(self))  # an option may have a default on the class
        if absent := sorted(self.state_dict().keys() - {*optional, *state}):
            raise ValueError(f"{where}: the state lacks {', '.join(absent)}; is it another schedule's?")
        saved, ours = len(state["_last_lr"]), len(self.optimizer.param_groups)
        if saved != ours:
            raise ValueError(f"{where}: the state is for {saved} parameter groups, but the optimizer has {ours}")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved epoch, at its rates. On an error nothing is changed."""
        self._check_state(state_dict)
        state = copy.deepcopy({name: value for name, value in state_dict.items() if name not in self._unsaved})
        self._set_rates(state.pop("optimizer_lrs", None) or self._rates())
        vars(self).update(state)


class RelativeLR(LRScheduler):
    """A schedule that works from the optimizer's current rates. A subclass defines `_advanced` and `_rates_at`."""

    def _advanced(self, rates: list[float]) -> list[float]:
        """The rates for epoch `last_epoch`, from those before it."""
        raise NotImplementedError

    def _rates_at(self, epoch: float) -> list[float]:
        """An epoch's rates, if nothing else has changed them."""
        raise NotImplementedError

    def _get_closed_form_lr(self) -> list[float]:
        return self._rates_at(self.last_epoch)

    def get_lr(self) -> list[float]:
        return self._resumed() if self._is_initial and self.last_epoch > 0 else self._advanced(self._rates())

    def _resumed(self) -> list[float]:
        """A rate is brought up to date if it was saved just before this epoch's step, or if it is the initial one.

        Any other has had this epoch's step, perhaps with those of other schedules, and must not have it twice.
        """
        rates, previous = self._rates(), self._rates_at(self.last_epoch - 1)
        starts = [rate if _is_close(rate, old) else old for rate, old in zip(rates, previous, strict=True)]
        return [
            due if rate in (start, base) and not _is_close(rate, due) else rate
            for rate, start, base, due in zip(rates, starts, self.base_lrs, self._advanced(starts), strict=True)
        ]


def half_cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def attributes_of(function: Callable[..., float] | None) -> dict[str, Any] | None:
    """What a state dict keeps of a callable: an object's attributes, and nothing of a function."""
    return None if inspect.isroutine(function) else copy.deepcopy(getattr(function, "__dict__", None))


def restore_attributes(function: Callable[..., float] | None, attributes: Mapping[str, Any] | None) -> None:
    if attributes and function is not None:
        vars(function).update(copy.deepcopy(attributes))
