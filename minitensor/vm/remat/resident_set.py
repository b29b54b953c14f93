"""Gets values into the arena. When no hole fits it evicts, then moves occupants, and as the last resort spills."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from minitensor.base.errors import OutOfMemoryError
from minitensor.memory.arena import Arena
from minitensor.memory.sizes import format_bytes
from minitensor.vm.backing import Backing
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call
from minitensor.vm.io import Span
from minitensor.vm.remat.chains import as_one, chains
from minitensor.vm.remat.policy import Policy
from minitensor.vm.remat.values import Lineage, Recipe, Value, recipes_for

_SLACK = 0.05  # of the budget, which cheap evictions may free beyond a request, so that moves stay rare


@dataclass(slots=True)
class Counts:
    peak: int = 0
    floor: int = 0
    evictions: int = 0
    replays: int = 0
    moves: int = 0
    spills: int = 0
    useful_seconds: float = 0.0
    extra_seconds: float = 0.0


class ResidentSet:
    def __init__(self, plain: DeviceExecutor, prepare: Callable[[Call], Call]) -> None:
        self.plain, self.rates, self._prepare = plain, plain.rates(), prepare
        # What the plain side has cached is no use to a program that has moved here.
        self.arena = Arena(plain.reserve(), self._move, plain.empty_cache)
        self.policy, self.lineage, self.counts = Policy(), Lineage(), Counts()
        self.root_bytes = 0
        self._needed: Counter[Value] = Counter()  # by the op at hand, and by the replays still to come for it
        self._blank: Collection[Value] = ()  # outputs that have room but no contents yet

    def _span(self, value: Value) -> Span:
        assert value.piece
        return self.plain.span(value.piece.address, value.nbytes)

    # Leaving

    def drop(self, value: Value) -> None:
        self.policy.dequeue(value)
        self.arena.remove(value)

    def evict(self, value: Value) -> None:
        self.drop(value)
        self.counts.evictions += 1

    def store(self, value: Value) -> Backing:
        """Have a copy off the device, of a value that is not absent."""
        if value.backing is None:
            value.backing = self.plain.write_out(self._span(value))
        return value.backing

    def spill(self, value: Value) -> None:
        if value.backing is None:
            self.store(value)
            self.counts.extra_seconds += value.size / self.rates.stored_bytes
        self.drop(value)
        self.counts.spills += 1

    def forget_recipe(self, value: Value) -> None:
        """The value has its bytes, or is done with. Whatever was kept only for its sake goes."""
        for ancestor in self.lineage.forget_recipe(value):
            self.drop(ancestor)
            ancestor.backing = None
        self.policy.enqueue(value)

    def free_some(self, pinned: Collection[Value] = ()) -> None:
        """Take one value out of the arena, by the cheapest means that there is."""
        if choice := self.policy.victim(self._needed):
            return self.evict(choice[0])
        if oldest := self.policy.oldest_spill_only(self._needed):
            return self.spill(oldest) if self.policy.cost(oldest) == math.inf else self.evict(oldest)
        # Only replays come this far, which may need more room than the op that asked for them.
        others: Iterable[Any] = (x for x in self.arena.occupants.values() if x not in pinned)
        if (largest := max(others, key=lambda x: (not x.is_root, x.size, x.serial), default=None)) is None:
            raise OutOfMemoryError(
                "an evicted tensor cannot be made again: it came from an op that needs more than the "
                f"{format_bytes(self.arena.limit)} to which the budget has since been lowered"
            )
        return self.spill(largest)

    # Arriving

    def _move(self, value: Any, source: int) -> None:
        if value not in self._blank:
            self.plain.move(value.piece.address, source, value.size)
            self.counts.moves += 1
            self.counts.extra_seconds += self._seconds_to_move(value.size)

    def _seconds_to_move(self, nbytes: int) -> float:
        return 1 / self.rates.launches + 3 * nbytes / self.rates.bytes

    def place(self, value: Value, pinned: Collection[Value]) -> None:
        arena, size = self.arena, value.size
        while not arena.admit(value):
            if arena.free < size:
                self.free_some(pinned)
                continue
            clearance = arena.plan_hole(size)
            choice = arena.free < size + _SLACK * arena.limit and self.policy.victim(self._needed)
            if choice and choice[1] < self._seconds_to_move(clearance.moved):
                self.evict(choice[0])
            else:
                clearance.carry_out()
        self.counts.peak = max(self.counts.peak, arena.used)

    def _bring_back(self, values: Collection[Value]) -> None:
        """The values are resident, or have backings."""
        for value in values:
            if value.piece is None:
                assert value.backing
                self.place(value, values)
                try:
                    value.backing.read(self._span(value)).wait()
                except BaseException:
                    self.arena.remove(value)
                    raise
                self.policy.enqueue(value)
                self.counts.extra_seconds += value.size / self.rates.stored_bytes

    def fetch(self, values: Collection[Value]) -> None:
        """Make values resident, and keep them so until `let_go`.

        Each missing ancestor is made once, in the order of the first time, and is dropped after its last use unless a
        storage holds it. So a replay holds no more at once than the first run did with nothing saved.
        """
        needed = self._needed
        is_missing = False
        for value in values:
            needed[value] = 1
            is_missing = is_missing or value.piece is None
        if is_missing:
            recipes = recipes_for(values)
            for recipe in recipes:
                needed.update(recipe.inputs)
            for group in chains(recipes, needed):
                is_done = len(group) > 1 and self._replay_fused(group)
                for recipe in group:
                    if not is_done:
                        self._replay(recipe)
                    needed.subtract(recipe.inputs)
                    self._drop_spare(x for x in (*recipe.inputs, *recipe.outputs) if x and not needed[x])
            self._bring_back(values)

    def let_go(self) -> None:
        self._drop_spare([value for value in self._needed if not value.is_held])
        self._needed.clear()

    def _drop_spare(self, values: Iterable[Value]) -> None:
        for value in values:
            self._needed.pop(value, None)
            if not value.is_held and value.recipe:
                self.drop(value)

    def _replay_fused(self, group: list[Recipe]) -> bool:
        """False if all of its inputs at once would take too much of the arena."""
        call, operands = as_one(group, self._prepare)
        inputs, made = list(dict.fromkeys(x for x in operands if type(x) is Value)), group[-1].outputs[0]
        assert made
        if self.root_bytes + sum(x.size for x in (*inputs, made, Value(call.workspace_size))) > self.arena.limit:
            return False
        self._bring_back(inputs)
        self.launch(call, operands, inputs, [made])
        self.policy.enqueue(made)
        self.counts.replays += len(group)
        self.counts.extra_seconds += self.rates.seconds(call)
        return True

    def _replay(self, recipe: Recipe) -> None:
        call, operands, inputs = recipe.call, recipe.operands, recipe.inputs
        self._bring_back(inputs)
        if call.mutates:
            old, new = operands[0], recipe.outputs[0]
            assert new
            self._inherit(old, new, inputs)
            try:
                pinned = [new, *(x for x in inputs if x.piece and x is not old)]
                self.launch(call, [new if x is old else x for x in operands], pinned, [])
            except BaseException:
                self.arena.remove(new)
                raise
            made = [new]
        else:
            pairs = zip(recipe.outputs, call.allocations, strict=True)
            made = [value if value and value.piece is None else Value(nbytes) for value, (nbytes, _) in pairs]
            self.launch(call, operands, inputs, made)
        for value in made:
            (self.policy.enqueue if value.recipe else self.arena.remove)(value)
        self.counts.replays += 1
        self.counts.extra_seconds += recipe.seconds

    def _inherit(self, old: Value, new: Value, inputs: list[Value]) -> None:
        """Give the result of a write in place the old bytes, or a copy of them if a later replay reads them too."""
        if self._needed[old] > 1 or old.recipe is None:
            if sum(x.size for x in (*inputs, new)) <= self.arena.limit:
                self.place(new, inputs)
                assert new.piece and old.piece
                self.plain.move(new.piece.address, old.piece.address, old.size)
                return
            self.store(old)
            self.counts.spills += 1
        self.policy.dequeue(old)
        self.arena.hand_over(old, new)

    def launch(
        self,
        call: Call,
        operands: list[Any],
        inputs: Collection[Value],
        outputs: Sequence[Value],
        is_replay: bool = True,
    ) -> None:
        """Run a call whose inputs are resident. If it fails, its outputs get no room."""
        fresh = [*outputs, Value(call.workspace_size)] if call.workspace_size else outputs
        self._blank = fresh
        try:
            pinned = *inputs, *fresh
            for value in sorted(fresh, key=attrgetter("size"), reverse=True):
                self.place(value, pinned)
            self.report()
            self.plain.launch(call, [x.piece if type(x) is Value else x for x in (*operands, *fresh)], is_replay)
        except BaseException:
            for value in outputs:
                self.arena.remove(value)
            raise
        finally:
            self._blank = ()
            if call.workspace_size:
                self.arena.remove(fresh[-1])

    def report(self) -> None:
        self.plain.allocator.count_arena(self.arena.used, self.arena.space.committed)
