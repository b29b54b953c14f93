"""The reads and writes of resident values that are under way.

Nothing here asks whether one has ended. It is waited for when its bytes or its room are needed, so that no choice
depends on timing.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from minitensor.memory.spill_file import Extent
from minitensor.vm.backing import Backing, SpillBacking
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.io import Span, Transfer
from minitensor.vm.remat.counts import Counts
from minitensor.vm.remat.values import Value


class _Pending(NamedTuple):
    transfer: Transfer
    end: float  # estimated


class Transfers:
    """A value counts as resident from the start of its read, and as clean from the start of its write."""

    def __init__(self, plain: DeviceExecutor, counts: Counts) -> None:
        self._plain, self._counts, self._rate = plain, counts, plain.rates().stored_bytes
        self.reading: dict[Value, _Pending] = {}
        self.writing: dict[Value, _Pending] = {}
        self.stored = 0  # bytes in the values' backings
        self._idle_from = 0.0
        # Keeps the spill file open between steps, and so its pages, which are much quicker to write again than to make.
        self._anchor: Extent | None = None

    def let_file_close(self) -> None:
        self._anchor = None

    def set_backing(self, value: Value, backing: Backing | None) -> None:
        self.stored += value.nbytes * ((backing is not None) - (value.backing is not None))
        value.backing = backing

    def span(self, value: Value) -> Span:
        return self._plain.span(value.address, value.nbytes)

    def _queued(self, transfer: Transfer, nbytes: int, is_early: bool) -> _Pending:
        self._idle_from = max(self._idle_from, self._counts.now) + nbytes / self._rate
        return _Pending(transfer.start() if is_early else transfer, self._idle_from)

    def read(self, value: Value, is_early: bool) -> None:
        """Unless it `is_early`, nothing is gained by starting it before `wait`."""
        assert value.backing
        self.reading[value] = self._queued(value.backing.read(self.span(value)), value.nbytes, is_early)
        self._counts.bytes_read += value.nbytes

    def write(self, value: Value, is_early: bool) -> None:
        backing = self._plain.new_backing(value.nbytes)
        self.writing[value] = self._queued(backing.write(self.span(value)), value.nbytes, is_early)
        self.set_backing(value, backing)
        if self._anchor is None and isinstance(backing, SpillBacking):
            self._anchor = Extent(1)
        self._counts.bytes_written += value.nbytes

    def wait(self, value: Value) -> None:
        """After a failed write the value is dirty again. After a failed read, its room is the caller's to free."""
        is_write, counts, start = value in self.writing, self._counts, time.perf_counter()
        transfer, end = (self.writing if is_write else self.reading).pop(value)
        try:
            transfer.wait()
        except BaseException:
            if is_write:
                self.set_backing(value, None)
            raise
        finally:
            counts.wait_seconds += time.perf_counter() - start
        counts.extra_seconds += max(end - counts.now, 0.0)

    def cancel(self, value: Value) -> None:
        if pending := self.reading.pop(value, None):
            pending.transfer.cancel()
        elif pending := self.writing.pop(value, None):
            pending.transfer.cancel()
            self.set_backing(value, None)
