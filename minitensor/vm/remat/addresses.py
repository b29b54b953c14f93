"""Addresses that hold while values move: for a block, for as long as an array lives, or for life."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import ClassVar

from minitensor.memory.mapped_extent import MappedExtent
from minitensor.vm.io import Span
from minitensor.vm.remat.replays import Replayer
from minitensor.vm.remat.resident_set import ResidentSet
from minitensor.vm.remat.values import Value

_NO_MEMORY = 1 << 62  # addresses from here on are beyond any machine's


class Addresses:
    _next_token: ClassVar[int] = _NO_MEMORY

    def __init__(self, residents: ResidentSet, replayer: Replayer) -> None:
        self._residents, self._replayer = residents, replayer

    @classmethod
    def token_for(cls, value: Value) -> int:
        """An address that is good only for comparing."""
        token, cls._next_token = cls._next_token, cls._next_token + value.size
        return token

    @contextmanager
    def holding(self, values: Collection[Value], scratch: Value) -> Iterator[None]:
        """For the block, the values are resident, the scratch has room, and nothing moves."""
        residents = self._residents
        self._replayer.fetch(values)
        if scratch.size:
            residents.place(scratch, values)
        was_still, residents.is_still = residents.is_still, True
        try:
            residents.report()
            yield
        finally:
            residents.is_still = was_still
            residents.arena.remove(scratch)

    def lend(self, value: Value) -> None:
        """Until `take_back`, a root stays at one address, where it may be written unseen."""
        residents = self._residents
        if not value.loans:
            if value.own_range or value.mapping:
                self._replayer.fetch([value])
            else:
                self._move_outside(value)
            residents.make_dirty(value)
            residents.policy.dequeue(value)
            residents.lent += value.size
        value.loans += 1

    def take_back(self, value: Value) -> None:
        value.loans -= 1
        if not value.loans:
            self._residents.lent -= value.size
            self._residents.policy.enqueue(value)

    def _move_outside(self, value: Value) -> None:
        residents = self._residents
        self._make_room_for_copy(value)
        try:
            residents.change_outside(value.size)
            own_range = residents.plain.allocate(value.nbytes)
            self._copy_to(residents.plain.span(own_range.address, value.nbytes), value)
        except BaseException:
            residents.change_outside(-value.size)
            raise
        residents.discard(value)
        value.piece, value.own_range, residents.outside[value] = own_range.memory, own_range, None

    def map(self, value: Value) -> None:
        """From now on a root lies in the spill file, which is mapped. So its address holds even while it is dropped."""
        self._make_room_for_copy(value)
        mapping = MappedExtent(value.nbytes)
        self._copy_to(self._residents.plain.span(mapping.address, value.nbytes), value)
        self._residents.discard(value)
        mapping.drop()
        value.mapping = mapping
        self._residents.counts.bytes_written += value.nbytes

    def _make_room_for_copy(self, value: Value) -> None:
        residents = self._residents
        residents.require_movable()
        residents.wait_for(value)
        if value.piece is not None and 2 * value.size > residents.room:
            residents.spill(value)
        residents.needed[value] = 1
        while residents.free < value.size:
            residents.free_some([value])
        residents.counts.peak = max(residents.counts.peak, residents.used + value.size)

    def _copy_to(self, span: Span, value: Value) -> None:
        if value.piece is None:
            assert value.backing
            value.backing.read(span).wait()
        elif value.nbytes:
            self._residents.plain.move(span.address, value.address, value.nbytes)
