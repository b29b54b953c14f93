"""When each storage will next be read. A script marks no steps, so this logs the calls and expects them to repeat.

A cursor follows the log a step behind, and what lies just after it is what comes next. A call that does not fit there
is looked up by its oldest root, which is a weight if it reads one, and the cursor jumps to where the same op last read
that. A fresh storage, such as a gradient, takes over the reads of the one that was made at the cursor.

Shapes play no part, so batches may differ in length. A wrong guess costs only time.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minitensor.vm.remat.values import Trail, Value

_MOST_CALLS = 1 << 15  # the older half is then forgotten, so a step may have half as many
_MOST_READS_SEARCHED = 16
_MOST_MISSES = 64  # calls in a row that fit nowhere, after which the program is taken to be doing something new


@dataclass(slots=True)
class _Entry:
    what: object
    start: float
    read: list[Trail]
    made: list[Trail]


class Schedule:
    def __init__(self) -> None:
        self.now = 0.0  # in estimated seconds of the program's own calls, to the end of the one at hand
        self.cursor = -1  # the place that stands for the call at hand. Before `_first`, it stands for nothing
        self._log: list[_Entry] = []
        self._first = 0  # the place of the log's first entry
        self._period = 0.0  # the seconds from the cursor to the call at hand
        self._misses = 0

    def note(self, what: object, inputs: Sequence[Value], outputs: Sequence[Value], seconds: float) -> None:
        """The program makes a call. `what` is equal for calls that do the same work."""
        start, self.now = self.now, self.now + seconds
        read, made, oldest = [], [], None
        for value in inputs:
            if value.trail:
                read.append(value.trail)
                if value.is_root and (oldest is None or value.serial < oldest.serial):
                    oldest = value
        for value in outputs:
            if value.trail:
                made.append(value.trail)
        if not (read or made):
            return
        if (match := self._match(what, oldest.trail.reads if oldest and oldest.trail else [])) is None:
            self._period, self._misses = self._period + seconds, self._misses + 1
            self.cursor = self.cursor if self._misses < _MOST_MISSES else -1
        else:
            self.cursor, earlier = match, self._log[match - self._first]
            self._period, self._misses = start - earlier.start, 0
            for old, new in zip(earlier.made, made, strict=False):
                old.successor, new.reads = new, old.reads[bisect_right(old.reads, match) :]
        for trail in read:
            trail.reads.append(self._first + len(self._log))
        self._log.append(_Entry(what, start, read, made))
        if len(self._log) == _MOST_CALLS:
            self._forget_older_half()

    def _match(self, what: object, reads: list[int]) -> int | None:
        """The place of the earlier call that this one repeats. `reads` are those of its oldest root."""
        log, first, expected = self._log, self._first, self.cursor + 1
        fits = expected > first and log[expected - first].what == what
        if fits and (at := bisect_left(reads, expected)) < len(reads) and reads[at] == expected:
            return expected
        latest_first = reversed(reads[-_MOST_READS_SEARCHED:])
        found = (place for place in latest_first if place >= first and log[place - first].what == what)
        return next(found, expected if fits else None)

    def _forget_older_half(self) -> None:
        half = len(self._log) // 2
        self._first += half
        for entry in self._log[:half]:
            for trail in entry.read:
                del trail.reads[: bisect_left(trail.reads, self._first)]
            for trail in entry.made:
                trail.successor = None
        del self._log[:half]

    def next_read(self, value: Value) -> float | None:
        reads = value.trail.reads if value.trail and self.cursor >= self._first else []
        if (at := bisect_right(reads, self.cursor)) == len(reads):
            return None
        return self._log[reads[at] - self._first].start + self._period

    def upcoming(self, after: int) -> Iterator[tuple[int, float, list[Value]]]:
        """The calls that are expected beyond a place: each one's place, its time, and its inputs that exist by now."""
        if self.cursor >= self._first:
            for place in range(max(after, self.cursor) + 1, self._first + len(self._log)):
                entry = self._log[place - self._first]
                values = ((x.successor and x.successor.value) or x.value for x in entry.read)
                yield place, entry.start + self._period, [x for x in values if x]
