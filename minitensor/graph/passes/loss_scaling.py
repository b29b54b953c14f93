"""Loss scaling. Its ops are put in around backward as the step is traced, so they run on the device with the rest.

The host only learns afterwards whether a step was skipped, and waits for that only if it is asked.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from minitensor.amp.grad_scaler import GradScaler, StaticGradScaler
from minitensor.base.devices import CPU, device
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.joining import stack
from minitensor.vm.events import Event


class _Report(NamedTuple):
    values: Tensor  # in main memory: whether the step was skipped, and the scale that it ran with
    arrival: Event | None


class LossScaling:
    def __init__(self) -> None:
        self.scaler: GradScaler | StaticGradScaler | None = None
        self._reports: deque[_Report] = deque()
        self._was_skipped = False

    def use(self, scaler: GradScaler | StaticGradScaler | None) -> None:
        if scaler is not None and not isinstance(scaler, GradScaler | StaticGradScaler):
            raise TypeError(
                f"set_grad_scaler: expected a GradScaler or a StaticGradScaler, not {type(scaler).__name__}"
            )
        self.scaler = scaler if scaler and scaler.is_enabled() else None

    def settings(self) -> tuple[Any, ...]:
        """The numbers that a trace builds in."""
        if isinstance(scaler := self.scaler, GradScaler):
            return scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
        return (scaler.get_scale(),) if scaler else ()

    def variables(self, where: device) -> tuple[Tensor, ...]:
        """The scale and the count of good steps, if the scale changes."""
        return self.scaler._variables(where) if self.scaler else ()

    # In the trace

    def advance(self, skip: Tensor | None, where: device) -> list[Tensor]:
        if self.scaler is None or skip is None:
            return []
        report = stack([skip.float(), self.variables(where)[0][0]])
        self.scaler._advance(skip)
        return [report]

    # After a call

    def receive(self, report: list[Tensor]) -> None:
        self._was_skipped = False
        for values in (x for x in report if not x.is_meta):
            self._reports.append(_Report(values.to(CPU, non_blocking=True), _event_after(values)))
        while self._reports and (self._reports[0].arrival is None or self._reports[0].arrival.query()):
            self._read_report()

    def _read_report(self) -> None:
        values, arrival = self._reports.popleft()
        if arrival:
            arrival.synchronize()
        skipped, scale = values.tolist()
        self._was_skipped = bool(skipped)
        if skipped and self.scaler:
            self.scaler._warn_if_stuck(scale)

    def was_skipped(self) -> bool:
        while self._reports:
            self._read_report()
        return self._was_skipped


class ScaledGradients:
    """The gradients of one trace. They are scaled from a backward pass until `build` or the update uses one."""

    def __init__(self, scaling: LossScaling, parameters: Sequence[Tensor], holders: Iterable[Tensor]) -> None:
        """`holders` grows, as tensors are given a `grad`."""
        self._scaler, self._parameters, self._holders = scaling.scaler, dict.fromkeys(parameters), holders
        self._are_scaled = False
        self._overflows: list[Tensor] = []

    def _held(self) -> list[tuple[Tensor, Tensor]]:
        return [(x, x._grad) for x in self._holders if x._grad is not None]

    def scale(self, loss: Tensor) -> Tensor:
        """And the gradients that the pass from this loss will add to."""
        if not self._scaler:
            return loss
        if not self._are_scaled:
            self._are_scaled = True
            for x, grad in self._held():
                x._grad = self._scaler._scaled(grad).to(grad.dtype)
        return self._scaler._scaled(loss)

    def unscale(self, is_partial: bool = False) -> None:
        """Partial sums differ between ranks, so they do not decide whether the step is skipped."""
        if not (self._scaler and self._are_scaled):
            return
        self._are_scaled = False
        checked = [x._grad for x in self._parameters if x._grad is not None]
        for x, grad in self._held():
            if grad.requires_grad or x not in self._parameters:
                x._grad = grad / self._scaler._multiplier(grad.device)
        overflow = self._scaler._unscale([x.detach().clone() if x.requires_grad else x for x in checked])
        if overflow is not None and not is_partial:
            self._overflows.append(overflow)

    def finish(self) -> Tensor | None:
        """Returns whether to skip the update, if that is ever done."""
        self.unscale()
        if self._overflows:
            return reduce(operator.or_, self._overflows)
        return self._scaler._unscale([]) if self._scaler else None


def _event_after(tensor: Tensor) -> Event | None:
    if tensor.is_cpu:
        return None
    (event := Event(tensor.device)).record()
    return event
