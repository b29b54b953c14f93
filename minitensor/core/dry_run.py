"""Whether a program fits a budget, found by running it with no kernels and no memory."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from minitensor.base import devices, mode
from minitensor.base.errors import OutOfMemoryError
from minitensor.core.generator import Generator, default_generator
from minitensor.core.tensor import Tensor
from minitensor.memory.sizes import format_bytes
from minitensor.vm import runtime
from minitensor.vm.budgets import Budgets, Size, parse_size
from minitensor.vm.dry import DryDevices, refuse_change
from minitensor.vm.executor import prepared
from minitensor.vm.meta import NoValuesError


@dataclass(frozen=True)
class DryRun:
    """What `dry_run` found, over the whole function. Sizes are in bytes. If it does not fit, they are for no budget."""

    fits: bool
    budget: int | None
    peak: int
    floor: int  # the least budget that fits
    bytes_read: int
    bytes_written: int
    extra_seconds: float  # estimated, as in `Stats`
    extra_time: float  # the same, as a share of the estimated time of the program's own ops
    uncounted: int  # in the tensors from before the dry run that it read

    def __str__(self) -> str:
        peak, floor, budget = map(format_bytes, (self.peak, self.floor, self.budget or 0))
        if not self.fits:
            text = f"does not fit in {budget}: floor {floor} ({self.floor} bytes), peak {peak} with no budget"
        elif self.budget is None:
            text = f"with no budget: peak {peak}, floor {floor}"
        else:
            text = (
                f"fits in {budget}: peak {peak}, floor {floor}, {format_bytes(self.bytes_written)} written, "
                f"{format_bytes(self.bytes_read)} read, about {self.extra_time:.0%} extra time"
            )
        return text + f"; {format_bytes(self.uncounted)} of older tensors is not counted" * bool(self.uncounted)


class _Guard(mode.Interceptor):
    """Keeps what there was before a dry run as it is."""

    def __init__(self, dry: DryDevices, undo: ExitStack) -> None:
        super().__init__()
        self.calls, self._dry = prepared, dry
        self._made: WeakSet[object] = WeakSet()
        self._attributes: WeakKeyDictionary[object, dict[str, object]] = WeakKeyDictionary()
        self.restore_later(default_generator)  # other threads draw from it too
        undo.callback(self._restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())

    def draw(self, generator: Generator) -> tuple[int, int]:
        return generator._advance()

    def restore_later(self, thing: object) -> None:
        self._attributes.setdefault(thing, vars(thing).copy())

    def _restore(self) -> None:
        for thing, attributes in list(self._attributes.items()):
            vars(thing).update(attributes)

    def needs_values(self, what: str) -> None:
        raise NoValuesError(f"dry_run: {what} depends on values, and a dry run computes none")

    def on_made(self, thing: object) -> None:
        self._made.add(thing)

    def _owns(self, thing: object) -> bool:
        if isinstance(thing, Tensor):
            return thing.is_meta or self._dry.owns(thing._storage) or thing._storage in self._made
        return thing in self._made

    def on_change(self, what: str, things: Iterable[object]) -> None:
        if not all(map(self._owns, things)):
            raise refuse_change(what)

    def on_new_data(self, tensor: Tensor) -> None:
        self.on_change("moving or casting a module, or setting data,", [tensor])

    def on_accumulate(self, leaf: Tensor) -> None:
        self.on_change("backward", [leaf])

    def set_grad(self, leaf: Tensor, grad: Tensor | None) -> None:
        self.on_change("setting grad", [leaf])
        super().set_grad(leaf, grad)


class _Fixed(Budgets):
    """The function's own calls of `set_budget` may put more devices under a budget, but they change no size."""

    def changed(self, size: Size, devices: list[devices.device] | None) -> Budgets:
        return replace(self, covered=self.covered.union(devices or ()))


def _budgets(size: Size, where: devices.device) -> Budgets:
    wanted = runtime.budgets.changed(size, [where._plain])
    return wanted if where is where._plain else replace(wanted, covered=runtime.budgets.covered)


@contextmanager
def _dry(budgets: Budgets) -> Iterator[DryDevices]:
    with ExitStack() as undo:
        undo.enter_context((dry := DryDevices()).installed(budgets))
        undo.enter_context(mode.using(interceptor=_Guard(dry, undo)))
        yield dry


def dry_run(step: Callable[[], object], budget: int | str | None = None, device: devices.DeviceLike = "cpu") -> DryRun:
    """Whether `step()` fits a budget on a device, with its peak, its floor and its traffic. Nothing is computed.

    `step` builds its model and takes a few steps, as it would for real. Every value reads as zero there. If it does not
    fit, it is called again with no budget, to find the floor.
    """
    if not callable(step):
        raise TypeError(f"dry_run: expected a function that builds a model and runs it, not {type(step).__name__}")
    mode.side_effect("a dry run cannot be made")
    size, where = parse_size("dry_run", budget), devices.resolve(device)
    if where.type == "meta":
        raise ValueError("dry_run: name the device that the real run is for, not meta")
    wanted = _budgets(size, where)
    with _dry(wanted if size is None else _Fixed(**vars(wanted))) as dry:
        try:
            step()
            return report(dry, where)
        except OutOfMemoryError:
            too_small = dry.budget_of(where)
    with _dry(_Fixed(covered=wanted.covered)) as dry:
        step()
        return replace(report(dry, where), fits=False, budget=too_small)


def report(dry: DryDevices, where: devices.device) -> DryRun:
    counts = dry.counts_of(where)
    if not counts.peak:
        raise ValueError(f"dry_run: the function made no tensor on {where}; pass the device that it uses")
    times = counts.cost, counts.cost / (counts.useful_seconds or 1)
    sizes = counts.peak, counts.floor, counts.bytes_read, counts.bytes_written
    budget = dry.too_small.get(where, dry.budget_of(where))
    return DryRun(where not in dry.too_small, budget, *sizes, *times, dry.older_bytes)
