"""Runs calls on a remat device, and keeps for each result what is needed to make it again."""

from __future__ import annotations

import heapq
import operator
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

from minitensor.base import devices, mode
from minitensor.base.errors import OutOfMemoryError
from minitensor.base.notices import warn_once
from minitensor.memory.allocator import ALIGNMENT
from minitensor.memory.sizes import format_bytes
from minitensor.vm.backing import Backing
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call, Executor, Usage
from minitensor.vm.remat.chains import is_link
from minitensor.vm.remat.exclusion import exclusively
from minitensor.vm.remat.resident_set import ResidentSet
from minitensor.vm.remat.values import Recipe, Value, dependants
from minitensor.vm.storage import NoAddress, VmStorage
from minitensor_kernels.layout import round_up

SMALL_RESULT = 4096  # bytes. Such results are roots, so that a kept loss holds no recipes
_MOST_DEPTH = 1024  # of a chain of recipes, so that `x = f(x)` can go on for ever
# When a value is let go, this many of its dependants are looked at, and more in proportion to the bytes at stake.
_GLANCE, _BYTES_PER_LOOK = 32, 1024

_MOVABLE = NoAddress("a tensor on a +remat device has no lasting address; copy it to a plain device with .to()")


class _Handle:
    """A remat storage's `memory`. Letting go of it may happen on any thread at any time, so it only joins a queue."""

    __slots__ = ("executor", "release", "value")

    address = _MOVABLE

    def __init__(self, value: Value, executor: RematExecutor) -> None:
        self.value, self.executor, self.release = value, executor, executor.released.append


class RematStorage(VmStorage):
    __slots__ = ()

    @property
    def is_resident(self) -> bool:
        return self.memory.value.piece is not None

    def keep(self) -> None:
        self.memory.executor.make_root(self.memory.value)

    def let_spill(self) -> None:
        self.memory.executor.unmake_root(self.memory.value)

    @contextmanager
    def pin(self, write: bool = False) -> Iterator[VmStorage]:
        with self.memory.executor.resident("a copy", self.memory.value, write) as address:
            yield self.memory.executor.plain.storage_at(address, self.nbytes, self, self.tag)


def value_of(storage: VmStorage) -> Value:
    if not storage.owned:
        operator.index(storage.address)  # which raises, and says why
    value: Value = storage.memory.value
    return value


class RematExecutor(Executor):
    """Keeps any device to a budget.

    Whether a call fits depends only on the program, never on what was evicted: it does if the roots and its own
    operands do. So a program that works under some budget works under every larger one.
    """

    can_spill = True
    budget: int | None = None  # set on the class, for each device
    has_been_used: ClassVar[bool] = False

    def __init__(self, plain: DeviceExecutor) -> None:
        self.plain, self.device, self.has_values = plain, devices.with_remat(plain.device), plain.has_values
        self.residents = ResidentSet(plain, self.prepare)
        self.released: deque[_Handle] = deque()
        RematExecutor.has_been_used = True
        self.apply_budget()

    def __enter__(self) -> ResidentSet:
        """Begin the bookkeeping."""
        exclusively.__enter__()
        try:
            while self.released:
                self._let_go(self.released.popleft().value)
        except BaseException:
            exclusively.__exit__()
            raise
        return self.residents

    def __exit__(self, *exception: object) -> None:
        self.residents.let_go()
        exclusively.__exit__()

    def collect(self) -> None:
        """Bring the counters up to date."""
        with self as residents:
            residents.report()

    def usage(self) -> Usage:
        counts = self.residents.counts
        return Usage(self.residents.arena.used, counts.evictions + counts.spills)

    # Running

    def prepare(self, call: Call) -> Call:
        call = self.plain.prepare(call)
        return call if call.op.host else replace(call, run=self.run)

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        with self as residents:
            values = [value_of(x) if isinstance(x, VmStorage) else x for x in operands]
            inputs = list({x: None for x in values if type(x) is Value})
            policy, seconds, current = residents.policy, residents.rates.seconds(call), mode.current()
            outputs = [Value(nbytes, policy.clock + seconds) for nbytes, _ in call.allocations]
            self._check_room(call.op.name, inputs, outputs, call.workspace_size)
            if current.makes_activations:
                policy.advance(inputs, seconds)
            elif current.inside == "backward":
                policy.retreat(inputs)
            residents.counts.useful_seconds += seconds
            # A write to several tensors is a side effect, such as an update, and is never done again.
            recipe = Recipe(call, values, inputs, seconds) if current.makes_activations and call.mutates < 2 else None
            if call.mutates:
                self._write(call, values, inputs, list(dict.fromkeys(operands[: 2 * call.mutates : 2])), recipe)
                return []
            residents.fetch(inputs)
            residents.launch(call, values, inputs, outputs, is_replay=False)
            for value in outputs:
                self._hold(value, is_root=recipe is None or value.size <= SMALL_RESULT)
            self._record(recipe, outputs)
            pairs = zip(outputs, call.allocations, strict=True)
            return [RematStorage(_Handle(x, self), nbytes, True, tag, self.device) for x, (nbytes, tag) in pairs]

    def _write(
        self, call: Call, values: list[Any], inputs: list[Value], targets: list[VmStorage], recipe: Recipe | None
    ) -> None:
        residents = self.residents
        # What has no recipe is lost once it is overwritten, so nothing may depend on it then. That goes for the other
        # targets too, as one that depends on it is about to lose its own recipe.
        used = [x for x in map(value_of, targets) if x.users]
        if any(x.recipe is None for x in used):
            for value in sorted((x for x in dependants(used) if x.is_held), key=lambda x: x.serial):
                self._cut_loose(value)
        if recipe and is_link(recipe) and (earlier := values[0].recipe) and is_link(earlier):
            recipe.seconds -= 2 * values[0].nbytes / residents.rates.bytes  # the two will be replayed in one pass
        residents.fetch(inputs)
        is_whole = False
        try:
            residents.launch(call, values, inputs, [], is_replay=False)
            is_whole = True
        finally:  # a kernel that met a bad value may have written part of its target
            for storage in targets:
                if (old := storage.memory.value).is_root:  # which nothing else refers to now
                    old.backing = None
                    continue
                new = Value(storage.nbytes, residents.policy.clock)
                residents.policy.dequeue(old)
                residents.arena.hand_over(old, new)
                storage.memory.value = new
                self._hold(new, is_root=is_whole and recipe is None)
                self._record(recipe if is_whole and old.recipe else None, [new])
                self._let_go(old)

    def _record(self, recipe: Recipe | None, outputs: list[Value]) -> None:
        droppable = [None if value.is_root else value for value in outputs]
        if recipe and recipe.depth <= _MOST_DEPTH and any(droppable):
            self.residents.lineage.record(recipe, droppable)
        for value in outputs:
            self.residents.policy.enqueue(value)

    def _check_room(
        self, what: str, inputs: Collection[Value], outputs: Sequence[Value] = (), workspace: int = 0
    ) -> None:
        read, written = sum([x.size for x in inputs if not x.is_root]), sum([x.size for x in outputs])
        workspace = round_up(workspace, ALIGNMENT)
        needed, residents = self.residents.root_bytes + read + written + workspace, self.residents
        if needed > residents.arena.limit:
            can_rise = residents.arena.limit < residents.arena.space.size
            raise OutOfMemoryError(
                f"{self.device} is out of memory: {what} needs a budget of at least {needed} bytes "
                f"({format_bytes(needed)}), but {'it is' if can_rise else 'the device can give only'} "
                f"{format_bytes(residents.arena.limit)}. It has "
                f"{format_bytes(read)} of other inputs, {format_bytes(written)} of outputs and "
                f"{format_bytes(workspace)} of workspace, and {self._describe_roots()}. "
                f"{'Raise it with remat.set_budget, use' if can_rise else 'Use'} a smaller batch, or offload something."
            )
        residents.counts.floor = max(residents.counts.floor, needed)

    def _describe_roots(self) -> str:
        occupants: Any = self.residents.arena.occupants.values()
        sizes = [x.size for x in occupants if x.is_root]
        largest = ", ".join(map(format_bytes, heapq.nlargest(3, sizes)))
        return (
            f"{format_bytes(self.residents.root_bytes)} is held by tensors that cannot be made again: "
            "parameters, gradients, optimizer state, data copied in and results made under no_grad"
            + (f" ({len(sizes)} in all, the largest of {largest})" if sizes else "")
        )

    # Holding and letting go

    def _hold(self, value: Value, is_root: bool) -> None:
        value.is_held, value.is_root = True, is_root
        self.residents.root_bytes += value.size * is_root

    def _let_go(self, value: Value) -> None:
        residents = self.residents
        self.residents.root_bytes -= value.size * value.is_root
        value.is_held = value.is_root = False
        if not value.users:
            residents.drop(value)
            value.backing = None
            residents.forget_recipe(value)
        elif value.recipe:
            residents.drop(value)
            if value.recipe.dead_bytes:
                self._pass_on(value, value.recipe.dead_bytes)
        else:
            (residents.drop if value.backing else residents.policy.enqueue)(value)
            self._pass_on(value, value.size)

    def _pass_on(self, value: Value, dead_bytes: int) -> None:
        """These bytes now stay only for the sake of the value's dependants, and are shared out among their recipes.

        Once the dependants would take no more room standing alone, they lose those recipes. So a running sum never
        keeps more of its old terms than its own size.
        """
        most = _GLANCE + dead_bytes // _BYTES_PER_LOOK
        if len(nearby := list(islice(dependants([value]), most))) == most:
            return
        held = [x for x in nearby if x.is_held]
        recipes = {x.recipe for x in held if x.recipe}
        is_worth_it = sum(x.size for x in held) <= dead_bytes + sum(recipe.dead_bytes for recipe in recipes)
        if is_worth_it and not any(x.is_absent for x in held):
            for dependant in held:
                self.residents.forget_recipe(dependant)
        else:
            for recipe in recipes:
                recipe.dead_bytes += dead_bytes // len(recipes)

    def _cut_loose(self, value: Value) -> None:
        """Have its bytes, and no recipe."""
        if value.is_absent:
            self.residents.fetch([value])
            self.residents.let_go()
        self.residents.forget_recipe(value)

    def make_root(self, value: Value) -> None:
        if not value.is_root:
            with self:
                self._check_room("a new parameter, buffer or gradient", [value])
                self._cut_loose(value)
                self._hold(value, is_root=True)
                self.residents.policy.dequeue(value)

    def unmake_root(self, value: Value) -> None:
        with self as residents:
            residents.root_bytes -= value.size * value.is_root
            value.is_root = False
            residents.policy.enqueue(value)

    # Bytes in and out

    def allocate(self, nbytes: int) -> VmStorage:
        with self as residents:
            value = Value(nbytes, residents.policy.clock)
            self._check_room("a copy", [], [value])
            residents.place(value, ())
            residents.report()
            self._hold(value, is_root=True)
            return RematStorage(_Handle(value, self), nbytes, True, None, self.device)

    @contextmanager
    def resident(self, what: str, value: Value, write: bool) -> Iterator[int]:
        with self as residents:
            self._check_room(what, [value])
            residents.fetch([value])
            if write:
                value.backing = None
            assert value.piece
            yield value.piece.address

    def store(self, storage: VmStorage) -> Backing:
        """A copy for offloading. The value shares it, so the recipes that read it keep nothing in the arena."""
        with self as residents:
            if (value := value_of(storage)).is_absent:
                self._check_room("offload", [value])
                residents.fetch([value])
            return residents.store(value)

    def backing_of(self, storage: VmStorage) -> Backing | None:
        return None if (value := value_of(storage)).piece else value.backing

    def adopt(self, backing: Backing) -> VmStorage:
        """It takes no room until it is read, and is no root until it is kept."""
        with self as residents:
            value = Value(backing.nbytes, residents.policy.clock)
            value.backing = backing
            self._hold(value, is_root=False)
            return RematStorage(_Handle(value, self), value.nbytes, True, None, self.device)

    def evict(self, value: Value) -> None:
        with self as residents:
            if value.piece is not None:
                (residents.evict if value.recipe else residents.spill)(value)

    # The budget

    def check_budget(self, budget: int | None) -> None:
        self.collect()
        if self.residents.root_bytes > self.residents.arena.limit_for(budget):
            raise OutOfMemoryError(
                f"the budget cannot be lowered to {format_bytes(budget or 0)}: "
                f"on {self.device}, {self._describe_roots()}"
            )

    def apply_budget(self) -> None:
        with self as residents:
            limit = residents.arena.limit_for(self.budget)
            while residents.arena.used > limit:
                residents.free_some()
            residents.arena.resize(limit)
            self._trim(limit)

    def empty_cache(self) -> None:
        with self as residents:
            residents.arena.pack_below(residents.arena.used)
            self._trim(residents.arena.used)

    def _trim(self, size: int) -> None:
        if (space := self.residents.arena.space).committed > size:
            self.plain.wait()
            space.trim(size)
        self.residents.report()


def warn_of_idle_budget() -> None:
    if RematExecutor.budget is not None and not RematExecutor.has_been_used:
        warn_once(
            "remat: a budget is set, but no tensor has ever been under it, so it limits nothing; "
            "move the model and each batch with .to('cpu+remat') or .to('cuda+remat')"
        )
