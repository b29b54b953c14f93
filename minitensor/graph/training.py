"""The part of a training step that `build` leaves out: clipping, the update, and the schedules."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator
from functools import reduce
from typing import NamedTuple

from minitensor.base import dtypes, mode
from minitensor.base.devices import CPU, device
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.graph.passes.loss_scaling import LossScaling, ScaledGradients
from minitensor.graph.tracer import TraceError, Tracer
from minitensor.graph.watch import Watch
from minitensor.ops.optim.clipping import clip_gradients_
from minitensor.ops.optim.foreach import by_device_and_dtype
from minitensor.ops.tensor.creation import zeros
from minitensor.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from minitensor.optim.optimizer import Group, Optimizer


class Trainer(NamedTuple):
    optimizer: Optimizer
    schedule: LRScheduler | None


def _require_plain_step(optimizer: Optimizer) -> None:
    if (
        not optimizer._UPDATE
        or getattr(optimizer.step, "__func__", None) is not Optimizer.step
        or optimizer._step_hooks
    ):
        raise TypeError(
            f"add_optimizer: {type(optimizer).__name__} has a step of its own, or hooks on it, which cannot be traced"
        )


def _make_state(optimizer: Optimizer, group: Group, parameters: list[Tensor]) -> None:
    for x in parameters:
        if state := optimizer._ready_state(group, x):
            optimizer.state[x].update(state)


def _batches(parameters: list[Tensor], apart: Container[Tensor]) -> list[list[Tensor]]:
    """The CPU takes them one by one, so that each can be updated while its gradient is in the cache."""
    together = [x for x in parameters if not (x.is_cpu or x in apart)]
    return [together] * bool(together) + [[x] for x in parameters if x.is_cpu or x in apart]


class Training:
    def __init__(self) -> None:
        self.trainers: list[Trainer] = []
        self.scaling = LossScaling()
        self._step: Tensor | None = None

    def add(self, optimizer: Optimizer, schedule: LRScheduler | None) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"add_optimizer: expected an Optimizer, not {type(optimizer).__name__}")
        _require_plain_step(optimizer)
        if isinstance(schedule, ReduceLROnPlateau):
            raise TypeError("add_optimizer: ReduceLROnPlateau needs a metric; leave it out, and step it yourself")
        if schedule is not None and not (isinstance(schedule, LRScheduler) and schedule.optimizer is optimizer):
            raise ValueError("add_optimizer: lr_sch must be a learning-rate scheduler of that optimizer")
        if not set(self.parameters()).isdisjoint(optimizer._parameters()):
            raise ValueError("add_optimizer: a parameter belongs to an optimizer that has been added already")
        self.trainers.append(Trainer(optimizer, schedule))

    def groups(self) -> Iterator[tuple[Optimizer, Group]]:
        return ((optimizer, group) for optimizer, _ in self.trainers for group in optimizer.param_groups)

    def parameters(self) -> list[Tensor]:
        return [x for _, group in self.groups() for x in group["params"]]

    @property
    def device(self) -> device:
        return next((x.device for x in self.parameters()), CPU)

    def step_count(self) -> Tensor:
        """Of the updates that were not skipped."""
        self._step = (zeros(1, dtype=dtypes.int64, device=CPU) if self._step is None else self._step).to(self.device)
        return self._step

    @no_grad()
    def make_variables(self) -> None:
        """As real tensors with their first values, before any trace. The optimizers' state is their own."""
        mode.current().interceptor.on_change("a Graph's optimizer", self.parameters())
        if self.trainers:
            self.step_count()
            self.scaling.variables(self.device)
        for optimizer, group in self.groups():
            _make_state(optimizer, group, [x for x in group["params"] if x.requires_grad])

    def add_to(self, watch: Watch) -> None:
        """Loading an optimizer's state replaces its tensors, and so does using a scaler on another device."""
        watch.add_attributes(vars(self.scaling), "scaling", ["scaler"])
        if self.scaling.scaler:
            watch.add_attributes(vars(self.scaling.scaler), "scaler", ["_tensors"])
        for optimizer, _ in self.trainers:
            watch.add_attributes(vars(optimizer), "optimizer", ["state"])
            watch.add(optimizer.state, "optimizer.state")
        for _, group in self.groups():
            watch.add(group["params"], "optimizer.param_groups")

    def rates(self) -> tuple[list[float], tuple[object, ...]]:
        """The numbers that the updates read at this call, and all else about them that a trace has built in."""
        numbers, built_in = [], [self.scaling.settings()]
        for optimizer, _ in self.trainers:
            _require_plain_step(optimizer)
        for optimizer, group in self.groups():
            rates = optimizer._rates(group)
            numbers += [rate for rate in rates if rate is not None]
            present = tuple([rate is not None for rate in rates])
            options = optimizer._variant(group), present, optimizer._clipping(group), len(group["params"])
            built_in.append((type(optimizer).__name__, *options))
        return numbers, tuple(built_in)

    @no_grad()
    def trace_update(self, tracer: Tracer, scaled: ScaledGradients) -> list[Tensor]:
        """Returns what the loss scaling has to report."""
        if all(x._grad is None for x in self.parameters()):
            raise TraceError(
                "this Graph has an optimizer, so its build() must call backward() on a loss that depends on that "
                "optimizer's parameters. If the model's were replaced, as by load_state_dict(assign=True), make a new "
                "optimizer and Graph"
            )
        tracer.phase = "update"
        skip = overflowed = scaled.finish()
        if (has_nan := tracer.checks.any_error(self.device)) is not None:
            skip = has_nan if skip is None else skip | has_nan
        first = 0
        for optimizer, group in self.groups():
            updated = [x for x in group["params"] if x._grad is not None]
            with mode.using(interceptor=mode.EAGER):  # for those that `build` itself has thawed
                _make_state(optimizer, group, updated)
            if updated and (clipping := optimizer._clipping(group)):
                clip_gradients_([x._grad for x in updated], *clipping)
            places: list[int | None] = []
            for rate in optimizer._rates(group):
                places.append(None if rate is None else first)
                first += rate is not None
            for parameters in by_device_and_dtype(updated[::-1]):  # roughly as their gradients come
                where = parameters[0].device
                rates = [
                    None if at is None else tracer.tensor(tracer.number(at, dtypes.float64, where)) for at in places
                ]
                for batch in _batches(parameters, tracer.maybe_absent):
                    gradients = [x._grad for x in batch if x._grad is not None]
                    skips = [flag.to(where) for flag in (skip, tracer.maybe_absent.get(batch[0])) if flag is not None]
                    optimizer._update(group, batch, gradients, rates, reduce(operator.or_, skips) if skips else None)
        self.step_count().add_(1 if skip is None else ~skip)
        return self.scaling.advance(overflowed, self.device)

    def finish_step(self, report: list[Tensor]) -> None:
        schedules = [schedule for _, schedule in self.trainers if schedule]
        self.scaling.receive(report)
        # A schedule is Python, so with one the host has to know now whether the step was taken.
        if schedules and not self.scaling.was_skipped():
            for schedule in schedules:
                schedule.step()
