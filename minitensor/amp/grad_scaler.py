"""Loss scaling: multiply the loss, so that small float16 gradients survive, and divide the gradients again."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from minitensor.base import devices, dtypes, mode
from minitensor.base.spec import integer
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import as_number, widen
from minitensor.ops.optim.grad_scaling import advance_loss_scale_, scale_each_, total_norm
from minitensor.ops.optim.resuming import Pass
from minitensor.ops.tensor.creation import full, zeros
from minitensor.optim.optimizer import Optimizer

__all__ = ["GradScaler", "StaticGradScaler"]

_FLOAT32 = dtypes.finfo(dtypes.float32)
_IN_A_TRACE = "a scaler cannot be called; pass it to set_grad_scaler, and call backward() on the plain loss"
_KEYS = "scale", "_growth_tracker", "growth_factor", "backoff_factor", "growth_interval"


class _Scaler:
    """The eager protocol. The private methods that a Graph traces apply ops only, and read nothing back."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        # Since the last update: whether each optimizer's gradients overflowed, if that is checked, and who has stepped.
        self._unscaled: dict[Optimizer, Tensor | None] = {}
        self._stepped: frozenset[Optimizer] = frozenset()

    def _variables(self, device: devices.device) -> tuple[Tensor, ...]:
        """The tensors that change from step to step."""
        return ()

    def _multiplier(self, device: devices.device) -> Tensor | float:
        raise NotImplementedError

    def _scaled(self, loss: Tensor) -> Tensor:
        return widen(loss) * self._multiplier(loss.device)

    def _unscale(self, gradients: Sequence[Tensor]) -> Tensor | None:
        """Divide in place. The result says whether any element is not finite, or is None if there is no such check."""
        raise NotImplementedError

    def _advance(self, found_nonfinite: Tensor | None) -> None:
        """Choose the next step's scale."""

    def _warn_if_stuck(self, scale: float) -> None:
        """After a step that was skipped, with the scale that it ran with."""
        if scale <= 1:
            warnings.warn(
                "GradScaler: the step was skipped, as its gradients hold inf or NaN even though the loss scale is down "
                "to 1. So scaling is not the cause, and the weights will not change until it is fixed: look for a loss "
                "that is NaN, bad input, too high a learning rate, or activations that overflow float16",
                RuntimeWarning,
                stacklevel=3,
            )

    def _checked_scale(self, name: str, value: Any) -> float:
        scale = float(as_number(f"{type(self).__name__}: {name}", value))
        if not _FLOAT32.tiny <= scale <= _FLOAT32.max:
            raise ValueError(f"{type(self).__name__}: {name} must be positive and fit in float32, got {scale}")
        return scale

    def _check_keys(self, state: Mapping[str, Any], *keys: str) -> None:
        where = f"{type(self).__name__}.load_state_dict"
        if not state:
            raise RuntimeError(f"{where}: the state is empty; was it saved by a scaler that was disabled?")
        if missing := [key for key in keys if key not in state]:
            raise ValueError(f"{where}: the state lacks {', '.join(missing)}; is it another kind of scaler's?")

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        raise NotImplementedError

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each in an iterable, times the scale. Half precision comes back as float32."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            mode.side_effect(_IN_A_TRACE)
            return self._scaled(outputs)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale: outputs must be a Tensor or an iterable of Tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale ahead of `step`, so as to clip or read them."""
        if not self._enabled:
            return
        mode.side_effect(_IN_A_TRACE)
        if optimizer in self._stepped:
            raise RuntimeError("unscale_() is being called after step(); call update() first")
        if optimizer in self._unscaled:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        mode.current().interceptor.restore_later(self)
        self._unscaled = self._unscaled | {optimizer: self._unscale(_gradients(optimizer))}

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients if that is still to do, and take the optimizer's step unless they overflowed."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError(
                "Closure use is not supported while a scaler is enabled: its gradients would stay scaled"
            )
        if optimizer in self._stepped:
            raise RuntimeError("step() has already been called since the last update()")
        if not _gradients(optimizer):
            raise AssertionError(
                "No inf checks were recorded for this optimizer: none of its parameters has a gradient"
            )
        if optimizer not in self._unscaled:
            self.unscale_(optimizer)
        flag = self._unscaled[optimizer]
        if flag is not None and not flag.is_meta and bool(flag):
            scale = self.get_scale()  # first, as reading it back may be refused
            self._stepped |= {optimizer}
            self._warn_if_stuck(scale)
            return None
        result = optimizer.step(*args, **kwargs)
        self._stepped |= {optimizer}
        return result

    def update(self) -> None:
        """End the iteration, after every optimizer's step."""
        self._unscaled, self._stepped = {}, frozenset()


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    if not hasattr(optimizer, "param_groups"):  # which is all that a wrapper needs to have
        raise TypeError(f"a scaler expected an Optimizer, not {type(optimizer).__name__}")
    return [x._grad for group in optimizer.param_groups for x in group["params"] if x._grad is not None]


@no_grad()
def _divide(gradients: Sequence[Tensor], scale: Tensor | float, done: set[Tensor]) -> None:
    if any(x._spec.dtype is dtypes.float16 for x in gradients):
        raise ValueError(
            "Attempting to unscale FP16 gradients, which would underflow again; keep the parameters in float32 and "
            "run the forward pass under autocast"
        )
    scale_each_(gradients, 1 / scale, done)


class StaticGradScaler(_Scaler):
    """A scale that never changes. Nothing is checked, so no step is skipped."""

    def __init__(self, scale_factor: float) -> None:
        super().__init__(enabled=True)
        self.scale_factor = self._checked_scale("scale_factor", scale_factor)

    def _multiplier(self, device: devices.device) -> float:
        return self.scale_factor

    def _unscale(self, gradients: Sequence[Tensor]) -> None:
        with Pass("unscale", gradients) as unscaling:
            _divide(gradients, self.scale_factor, unscaling.done)

    def get_scale(self) -> float:
        return self.scale_factor

    def state_dict(self) -> dict[str, Any]:
        return {"scale_factor": self.scale_factor}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._check_keys(state_dict, "scale_factor")
        self.scale_factor = self._checked_scale("scale_factor", state_dict["scale_factor"])


def _checked_rule(growth_factor: float, backoff_factor: float, growth_interval: int) -> tuple[float, float, int]:
    if not 1 < growth_factor < math.inf:
        raise ValueError(f"GradScaler: growth_factor must be finite and above 1, got {growth_factor}")
    if not 0 < backoff_factor < 1:
        raise ValueError(f"GradScaler: backoff_factor must be between 0 and 1, got {backoff_factor}")
    if (interval := integer("GradScaler", "growth_interval", growth_interval)) < 1:
        raise ValueError(f"GradScaler: growth_interval must be positive, got {growth_interval}")
    return float(growth_factor), float(backoff_factor), interval


class GradScaler(_Scaler):
    """Finds the largest scale that does not overflow, and skips the steps that do.

    An overflow multiplies the scale by `backoff_factor`, down to 1, and `growth_interval` good steps in a row multiply
    it by `growth_factor`. A device may come first, as in PyTorch, but the scale always lives where the loss does.
    """

    @overload
    def __init__(
        self,
        device: str | devices.device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None: ...
    @overload
    def __init__(self, init_scale: float, *others: float, **named: Any) -> None: ...
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], str | devices.device):
            devices.device(args[0])
            args = args[1:]
        else:
            devices.device(kwargs.pop("device", "cuda"))
        self._configure(*args, **kwargs)

    def _configure(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(bool(enabled))
        self._growth, self._backoff, self._interval = _checked_rule(growth_factor, backoff_factor, growth_interval)
        self._initial = self._checked_scale("init_scale", init_scale), 0
        self._tensors: tuple[Tensor, Tensor] | None = None

    def _variables(self, device: devices.device) -> tuple[Tensor, Tensor]:
        """The scale, and the count of good steps. They are made on first use, and replaced if asked for elsewhere."""
        mode.current().interceptor.restore_later(self)
        scale, counter = self._tensors or (
            full((1,), self._initial[0], dtype=dtypes.float32, device=device),
            full((1,), self._initial[1], dtype=dtypes.int64, device=device),
        )
        self._tensors = scale.to(device), counter.to(device)
        return self._tensors

    def _existing(self, action: str) -> tuple[Tensor, Tensor]:
        if self._tensors is None:
            raise AssertionError(
                f"Attempted to {action}, but no loss has been scaled; use scaler.scale(loss).backward()"
            )
        return self._tensors

    def _multiplier(self, device: devices.device) -> Tensor:
        return (self._tensors or self._variables(device))[0].to(device).view(())

    @no_grad()
    def _unscale(self, gradients: Sequence[Tensor]) -> Tensor:
        scale = self._existing("unscale")[0]
        if not gradients:
            return zeros((), dtype=dtypes.bool_, device=scale.device)
        with Pass("unscale", gradients) as unscaling:
            _divide(gradients, scale.view(()), unscaling.done)
            return (~total_norm(gradients, math.inf).isfinite()).to(scale.device)

    def _advance(self, found_nonfinite: Tensor | None) -> None:
        assert found_nonfinite is not None
        advance_loss_scale_(*self._existing("update"), found_nonfinite, self._growth, self._backoff, self._interval)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration, after every optimizer's step: adjust the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        scale = self._existing("update")[0]
        if new_scale is not None:
            scale.fill_(self._checked_scale("new_scale", new_scale))
        else:
            flags = [flag.to(scale.device) for flag in self._unscaled.values() if flag is not None]
            if not flags:
                raise AssertionError("No inf checks were recorded prior to update; call scaler.step(optimizer) first")
            self._advance(functools.reduce(operator.or_, flags))
        super().update()

    def _values(self) -> tuple[float, int]:
        return (float(self._tensors[0]), int(self._tensors[1])) if self._tensors else self._initial

    def get_scale(self) -> float:
        """The current scale, which waits for the device. It falls after a step that was skipped, unless it is 1."""
        return self._values()[0] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth = _checked_rule(new_factor, self._backoff, self._interval)[0]

    def get_backoff_factor(self) -> float:
        return self._backoff

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff = _checked_rule(self._growth, new_factor, self._interval)[1]

    def get_growth_interval(self) -> int:
        return self._interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._interval = _checked_rule(self._growth, self._backoff, new_interval)[2]

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers under PyTorch's keys, or nothing if the scaler is disabled."""
        if not self._enabled:
            return {}
        scale, good_steps = self._values()
        return dict(zip(_KEYS, (scale, good_steps, self._growth, self._backoff, self._interval), strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """On an error nothing is changed."""
        if not self._enabled:
            return
        self._check_keys(state_dict, *_KEYS)
        scale, good_steps, *rule = (state_dict[key] for key in _KEYS)
        values = self._checked_scale("scale", scale), integer("GradScaler", "_growth_tracker", good_steps)
        self._growth, self._backoff, self._interval = _checked_rule(*rule)
        self._initial = values
        for variable, value in zip(self._tensors or (), values, strict=False):
            variable.fill_(value)  # in place, as a Graph may hold it
