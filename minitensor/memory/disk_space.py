"""Which ranges of a file are free, and which of those still have their disk blocks."""

import ctypes
import os
from bisect import bisect_left, insort
from collections import defaultdict
from contextlib import suppress

_SPARE_PER_LIVE_BYTE = 3
_SLACK = 1.5  # times the peak of live bytes, up to which it is better to grow than to cut up ranges
_PUNCH_HOLE = 3  # with KEEP_SIZE

_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)  # only Linux has it
if _fallocate:
    _fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class _Ranges:
    """Ranges that merge where they meet."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # each size, with its start
        self._ends: dict[int, int] = {}  # by their starts
        self._starts: dict[int, int] = {}  # by their ends

    def add(self, start: int, end: int) -> None:
        start = self.take_before(start)
        if end in self._ends:
            end = self._remove(end)
        insort(self._by_size, (end - start, start))
        self._ends[start], self._starts[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end

    def take(self, size: int) -> int | None:
        """From the smallest that fits, and the lowest of those."""
        if (index := bisect_left(self._by_size, (size,))) == len(self._by_size):
            return None
        start = self._by_size[index][1]
        if (end := self._remove(start)) > start + size:
            self.add(start + size, end)
        return start

    def take_before(self, end: int) -> int:
        """The start of the range that ends here. With none, that is `end`."""
        if (start := self._starts.get(end, end)) < end:
            self._remove(start)
        return start

    def take_largest(self) -> tuple[int, int]:
        start = self._by_size[-1][1]
        return start, self._remove(start)


class DiskSpace:
    """A freed range is kept as *spare*, and is used first: to overwrite pages is many times quicker than to make them.

    It stays whole for the next request of its size, so a loop soon has ranges for all its needs. To merge and cut them
    would leave one request or another with no fit, for hundreds of steps. That is done only for sizes that drift.

    Spare bytes go back to the disk once they are over three times the live ones. A program that then takes them again
    is in a loop with a wider swing, so the multiple rises to cover that swing, and the loop gives back no more.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._end = descriptor, 0
        self._whole: defaultdict[int, list[int]] = defaultdict(list)  # spare: their starts, by size
        self._merged, self._holes = _Ranges(), _Ranges()  # the rest of what is spare, and what has no blocks
        self._spare, self._peak, self._multiple = 0, 0, _SPARE_PER_LIVE_BYTE
        self._trimmed, self._trough = 0, 0  # bytes not yet taken again, and the least that were live as they went

    def take(self, size: int, live: int) -> int:
        """Where these bytes start. `live` counts them."""
        self._peak = max(self._peak, live)
        if (start := self._take_spare(size, live)) is not None:
            self._spare -= size
            return start
        if self._trimmed and self._trough:
            self._multiple = max(self._multiple, 2 * (live + self._spare) // self._trough)
        self._trimmed = max(self._trimmed - size, 0)
        if (start := self._holes.take(size)) is None:
            start = self._merged.take_before(self._end)
            self._spare -= self._end - start
            self._end = start + size
        return start

    def _take_spare(self, size: int, live: int) -> int | None:
        if starts := self._whole.get(size):
            return starts.pop()
        if (start := self._merged.take(size)) is None and live + self._spare > _SLACK * self._peak:
            self._merge()
            return self._merged.take(size)
        return start

    def _merge(self) -> None:
        for size, starts in self._whole.items():
            for start in starts:
                self._merged.add(start, start + size)
        self._whole.clear()

    def free(self, start: int, size: int) -> None:
        self._whole[size].append(start)
        self._spare += size

    def trim(self, live: int) -> None:
        while self._spare > self._multiple * live:
            self._peak, self._trough = live, min(self._trough, live) if self._trimmed else live
            self._trimmed += self._give_back_largest()

    def give_back(self) -> bool:
        """All that is spare. False if nothing was."""
        had_any = self._spare > 0
        while self._spare:
            self._give_back_largest()
        return had_any

    def _give_back_largest(self) -> int:
        self._merge()
        start, end = self._merged.take_largest()
        self._spare -= end - start
        self._holes.add(start, end)
        if (last := self._holes.take_before(self._end)) < self._end:
            self._end = last
            with suppress(OSError):
                os.ftruncate(self._descriptor, last)
        elif _fallocate:  # a file system that has no holes refuses, and the space is only used again
            _fallocate(self._descriptor, _PUNCH_HOLE, start, end - start)
        return end - start
