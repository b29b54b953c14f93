"""Gets values into the arena. When no hole fits it takes some out, as the policy chooses, and then moves the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from minitensor.base.errors import OutOfMemoryError
from minitensor.memory import host
from minitensor.memory.allocator import MIB
from minitensor.memory.arena import Arena
from minitensor.memory.sizes import format_bytes
from minitensor.vm.backing import Backing
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call
from minitensor.vm.remat.counts import Counts
from minitensor.vm.remat.policy import Choice, Policy
from minitensor.vm.remat.transfers import Transfers
from minitensor.vm.remat.values import Lineage, Value

TRANSFER_ERRORS = OSError, OutOfMemoryError  # of a disk, and of pinned memory

_SLACK = 1 / 8  # of the budget, that may be freed beyond a request to save a move
_EVICTION_SHARE = 1 / 3  # of its cost, that counts against a move: most such values would soon have had to go anyway
_SEARCH_SECONDS = 5e-4  # to find the cheapest way to a hole
_GRANULE = 2 * MIB  # by which the arena gives way to values that have ranges of their own


class ResidentSet:
    def __init__(self, plain: DeviceExecutor) -> None:
        self.plain, self.rates = plain, plain.rates()
        self.arena = Arena(plain.reserve(), self._move, self._before_growing)
        self.policy, self.lineage, self.counts = Policy(self.rates), Lineage(), Counts(self.rates.copied_bytes)
        self.transfers = Transfers(plain, self.counts)
        self.budget: int | None = None
        self.limit = 0  # the budget, or what the device has
        self.lent = 0  # bytes that arrays keep resident
        self.spilled = 0  # bytes, so far
        self.largest = 0  # of the values so far
        self.needed: Counter[Value] = Counter()  # by the op at hand, and by the replays still to come for it
        self.is_still = False  # whether addresses have been given out, so that nothing may move
        self.outside: dict[Value, None] = {}  # the values that have ranges of their own
        self._outside_bytes = 0
        self._blank: Collection[Value] = ()  # outputs that have room but no contents yet

    @property
    def used(self) -> int:
        return self.arena.used + self._outside_bytes

    @property
    def free(self) -> int:
        return self.limit - self.arena.used - self._outside_bytes

    @property
    def room(self) -> int:
        """The most that one call can have."""
        return self.limit - self.lent

    # Transfers

    def wait_for(self, value: Value) -> None:
        """For its transfer, if it has one. If that fails, the value is as it was before."""
        is_read = value in self.transfers.reading
        if is_read or value in self.transfers.writing:
            try:
                self.transfers.wait(value)
            except BaseException:
                (self.drop if is_read else self.policy.enqueue)(value)
                raise

    def _have_still(self, values: Iterable[Any]) -> bool:
        """Whether none of these was in transfer. None is afterwards."""
        busy = [x for x in values if x in self.transfers.reading or x in self.transfers.writing]
        for value in busy:
            with suppress(*TRANSFER_ERRORS):  # it is tried again if it is needed
                self.wait_for(value)
        return not busy

    def _end_transfers(self) -> None:
        self._have_still([*self.transfers.reading, *self.transfers.writing])

    def read(self, value: Value, is_early: bool) -> None:
        try:
            self.transfers.read(value, is_early)
        except BaseException:
            self.drop(value)
            raise

    def store(self, value: Value) -> Backing:
        """Have a copy off the device, of a value that is resident or has one."""
        if value.loans or value.mapping:  # whose bytes may change unseen
            return self.plain.write_out(self.transfers.span(value))
        if value.backing is None:
            self.transfers.write(value, is_early=False)
            self.policy.enqueue(value)
        if value in self.transfers.writing:
            self.wait_for(value)
        assert value.backing
        return value.backing

    def make_dirty(self, value: Value) -> None:
        """A resident value is about to be written."""
        if value.backing is not None:
            self.transfers.cancel(value)
            self.transfers.set_backing(value, None)
            self.policy.enqueue(value)

    # Leaving

    def drop(self, value: Value) -> None:
        self.policy.dequeue(value)
        if value.backing is not None:  # which any value in transfer has
            self.transfers.cancel(value)
        if value.own_range is not None:
            if not self.plain.link:  # or a neighbour in the allocator's block would keep its pages
                host.discard(value.address, value.nbytes)
            del self.outside[value]
            value.piece = value.own_range = None
            self.change_outside(-value.size)
        else:
            self.arena.remove(value)

    def discard(self, value: Value) -> None:
        """Nothing will read it again."""
        self.drop(value)
        if value.backing is not None:
            self.transfers.set_backing(value, None)
        value.mapping = None
        if not (self.arena.used or self.transfers.stored):
            self.transfers.let_file_close()

    def evict(self, value: Value) -> None:
        self.drop(value)
        self.counts.evictions += 1

    def spill(self, value: Value) -> None:
        if value.mapping:
            value.mapping.drop()
        else:
            self.store(value)
        self.drop(value)
        self.counts.spills += 1
        self.spilled += value.size

    def take_out(self, choice: Choice) -> None:
        (self.evict if choice.is_replayed else self.spill)(choice.value)

    def forget_recipe(self, value: Value) -> None:
        """The value has its bytes, or is done with. Whatever was kept only for its sake goes."""
        for ancestor in self.lineage.forget_recipe(value):
            self.discard(ancestor)
        self.policy.enqueue(value)

    def _occupants(self, but: Container[Value]) -> Iterator[Value]:
        occupants: Any = self.arena.occupants.values()
        return (x for x in (*occupants, *self.outside) if x not in but and not x.loans)

    def free_some(self, pinned: Container[Value] = ()) -> None:
        """Take one value out, by the cheapest means that there is."""
        try:
            if choice := self.policy.choose(self.needed):
                return self.take_out(choice)
            # What is left was read ahead, or is for later replays, which may need more room than the op that asked.
            if largest := max(self._occupants(pinned), key=attrgetter("size", "serial"), default=None):
                return self.spill(largest)
        except TRANSFER_ERRORS:
            # With nowhere to write, the program goes on for as long as anything can be had again without.
            spare = [x for x in self._occupants(pinned) if x not in self.needed and x not in self.transfers.writing]
            if not (oldest := min((x for x in spare if x.recipe or x.is_clean), key=attrgetter("stamp"), default=None)):
                raise
            return (self.spill if oldest.is_clean else self.evict)(oldest)
        raise OutOfMemoryError(
            f"an evicted tensor cannot be made again: it came from an op that needs more than the "
            f"{format_bytes(self.room)} that is left since the budget was lowered, or since tensors were lent to arrays"
        )

    # Arriving

    def _before_growing(self) -> None:
        self._end_transfers()  # as the whole arena may move
        self.plain.empty_cache()  # which is no use to a program that has moved here

    def _move(self, value: Any, source: int) -> None:
        if value.mapping:
            host.discard(value.piece.address, value.size)
        elif value not in self._blank:
            self.plain.move(value.piece.address, source, value.size)
            self.counts.moves += 1
            self.counts.extra_seconds += self._seconds_to_move(value.size)

    def _seconds_to_move(self, nbytes: int) -> float:
        return 1 / self.rates.launches + 3 * nbytes / self.rates.bytes

    def require_movable(self) -> None:
        if self.is_still:
            raise RuntimeError("a tensor under a budget cannot be made or brought back while another is being copied")

    def place(self, value: Value, pinned: Container[Value]) -> None:
        self.require_movable()
        while self.free < value.size:
            self.free_some(pinned)
        if not self.arena.admit(value):
            self._place_in_new_hole(value)
        if (used := self.used) > self.counts.peak:
            self.counts.peak = used
        if value.size > self.largest:
            self.largest = value.size

    def _place_in_new_hole(self, value: Value) -> None:
        """More free room makes a hole cheaper, so values are taken out until that has cost as much as moving would."""
        arena, size, spent = self.arena, value.size, 0.0
        clearance, moving = None, _SEARCH_SECONDS + self._seconds_to_move(size)  # a guess, which may spare the search
        while not arena.admit(value):
            choice = self.free < size + _SLACK * self.limit and self.policy.choose(self.needed)
            if choice and (clearance or choice.is_at_once) and spent + _EVICTION_SHARE * choice.cost < moving:
                clearance, spent = None, spent + _EVICTION_SHARE * choice.cost
                with suppress(*TRANSFER_ERRORS):
                    self.take_out(choice)
            elif clearance is None:
                clearance = arena.plan_hole(size)
                moving = self._seconds_to_move(clearance.moved)
            else:
                if self._have_still(clearance.occupants):
                    clearance.carry_out()
                clearance = None

    def bring_back(self, values: Collection[Value]) -> None:
        """The values are resident, or clean."""
        reading = self.transfers.reading
        while missing := [x for x in values if x.piece is None or x in reading]:
            for value in missing:
                if value.piece is None:
                    self.place(value, values)
                    self.policy.enqueue(value)
                    if value.mapping:
                        value.mapping.bring_back()
                        host.discard(value.piece.address, value.size)  # type: ignore[attr-defined]
                    else:
                        self.read(value, is_early=value is not missing[-1])
            for value in reversed(missing):  # so that the caller makes the last reads while the first are under way
                if value in reading:
                    self.wait_for(value)
                    self.policy.enqueue(value)

    def hand_over(self, old: Value, new: Value) -> None:
        self.policy.dequeue(old)
        self.transfers.cancel(old)
        self.arena.hand_over(old, new)

    def launch(
        self,
        call: Call,
        operands: list[Any],
        inputs: Collection[Value],
        outputs: Sequence[Value],
        when_placed: Callable[[Sequence[Value]], None] | None = None,
    ) -> None:
        """Run a call whose inputs are resident. If it fails, its outputs get no room. A replay has no `when_placed`."""
        fresh = [*outputs, Value(call.workspace_size)] if call.workspace_size else outputs
        self._blank = fresh
        try:
            pinned = *inputs, *fresh
            for value in sorted(fresh, key=attrgetter("size"), reverse=True) if len(fresh) > 1 else fresh:
                self.place(value, pinned)
            if when_placed:
                when_placed(fresh)
            self.report()
            places = [x.mapping or x.piece if type(x) is Value else x for x in (*operands, *fresh)]
            self.plain.launch(call, places, is_replay=when_placed is None)
        except BaseException:
            for value in outputs:
                self.arena.remove(value)
            raise
        finally:
            self._blank = ()
            if call.workspace_size:
                self.arena.remove(fresh[-1])

    # The arena's size

    def set_budget(self, budget: int | None) -> None:
        limit = self.arena.limit_for(budget)
        while self.used > limit:
            self.free_some()
        self.budget, self.limit = budget, limit
        self.change_outside(0)

    def change_outside(self, change: int) -> None:
        self._outside_bytes += change
        if (limit := self.limit - self._outside_bytes // _GRANULE * _GRANULE) != self.arena.limit:
            if change > 0:
                self._spill_beyond(limit)
            self._end_transfers()
            self.arena.resize(limit)
            self._trim(limit)
            if change < 0:
                self.plain.empty_cache()

    def _spill_beyond(self, limit: int) -> None:
        """If that costs less than closing the gaps below, which for loan after loan would take quadratic time."""
        topmost: list[Any] = self.arena.occupants_beyond(limit)
        if 2 * sum(x.size for x in topmost) / self.rates.stored_bytes < self._seconds_to_move(self.arena.used // 2):
            with suppress(*TRANSFER_ERRORS):
                for value in topmost:
                    if not value.loans:
                        self.spill(value)

    def empty_cache(self) -> None:
        self._end_transfers()
        self.arena.pack_below(self.arena.used)
        self._trim(self.arena.used)

    def _trim(self, size: int) -> None:
        if (space := self.arena.space).committed > size:
            self.plain.wait()
            space.trim(size)
        self.report()

    def report(self) -> None:
        self.plain.allocator.count_arena(self.arena.used, self.arena.space.committed)
