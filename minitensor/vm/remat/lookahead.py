"""Starts transfers before a launch, so that its kernels hide them: reads of what the schedule expects next, and writes
of what the policy would take out next."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from minitensor.memory.allocator import MIB
from minitensor.vm.remat.resident_set import TRANSFER_ERRORS, ResidentSet
from minitensor.vm.remat.values import Value, recipes_for

# Each of the two may run ahead by this much of the budget.
_SHARE, _MOST_BYTES = 8, 256 * MIB
_MOST_CALLS = 64


class Lookahead:
    def __init__(self, residents: ResidentSet) -> None:
        self._residents, self._policy = residents, residents.policy
        # The expected calls that have been seen to, each by its place in the log, with what was read for it. Those
        # values are no candidates until the call has passed, as the policy cannot know what its replays will read.
        self._ahead: deque[tuple[int, list[Value]]] = deque()
        self._spilled = 0  # the bytes that had been spilled when writes were last started
        self._is_short = False  # whether a read is waiting for room

    def __call__(self, fresh: Collection[Value]) -> None:
        """`fresh` are the outputs and the workspace of the call at hand."""
        residents = self._residents
        if residents.transfers.stored or self._ahead:
            window = min(residents.room // _SHARE, _MOST_BYTES)
            with suppress(*TRANSFER_ERRORS):  # whichever call needs that transfer will meet the error itself
                self._prefetch(window, {*residents.needed, *fresh})
                if self._is_short or residents.spilled - self._spilled > window // 4:
                    self._write_behind(window)

    def _prefetch(self, window: int, needed: set[Value]) -> None:
        residents, ahead, schedule = self._residents, self._ahead, self._policy.schedule
        while ahead and ahead[0][0] != schedule.cursor + 1:  # which is all of them if the cursor has jumped back
            for value in ahead.popleft()[1]:
                self._policy.enqueue(value)
        early = sum(value.size for _, values in ahead for value in values)
        horizon = schedule.now + window / residents.rates.stored_bytes
        for place, time, inputs in islice(schedule.upcoming(ahead[-1][0] if ahead else -1), _MOST_CALLS - len(ahead)):
            if time > horizon or early > window:
                return
            needed.update(inputs)
            wanted = [x for x in _to_read(inputs) if x.size <= 2 * window]
            if not self._make_room(sum(x.size for x in wanted), time - schedule.now, needed):
                return
            ahead.append((place, wanted))
            for value in wanted:
                residents.place(value, needed)
                residents.read(value, is_early=True)
                early += value.size

    def _make_room(self, size: int, distance: float, needed: set[Value]) -> bool:
        """Only at the expense of values that are farther off. Dirty ones are left until they have been written."""
        residents, spared, promised = self._residents, set(needed), 0
        while residents.free + promised < size:
            if (choice := self._policy.choose(spared)) is None or choice.distance <= distance:
                break
            if choice.is_at_once:
                residents.take_out(choice)
            else:
                spared.add(choice.value)
                promised += choice.value.size
        self._is_short = residents.free < size
        return not self._is_short

    def _write_behind(self, window: int) -> None:
        """It keeps pace with the spills, so a program that fits writes nothing, and one that nearly does little."""
        residents = self._residents
        allowed = 2 * (window if self._is_short else residents.spilled - self._spilled)
        self._spilled, self._is_short, ready, chosen = residents.spilled, False, residents.free, set(residents.needed)
        while ready < 2 * window and len(chosen) < _MOST_CALLS and (choice := self._policy.choose(chosen)):
            chosen.add(value := choice.value)
            ready += value.size
            if not choice.is_at_once:
                if (allowed := allowed - value.size) < 0:
                    return
                residents.transfers.write(value, is_early=True)
                self._policy.enqueue(value)


def _to_read(inputs: list[Value]) -> list[Value]:
    """What a call, and the replays that it needs, will wait for."""
    wanted = [*(x for recipe in recipes_for(inputs) for x in recipe.inputs), *inputs]
    return [x for x in dict.fromkeys(wanted) if x.piece is None and x.backing is not None]
