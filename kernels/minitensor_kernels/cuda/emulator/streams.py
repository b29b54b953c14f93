"""Streams that hold their work back, and the events that order it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minitensor_kernels.cuda.emulator.memory import Allocation


class Work(NamedTuple):
    run: Callable[[], None]
    needs: Sequence[Allocation] = ()


@dataclass(slots=True)
class Record:
    """One recording of an event: the point after the first `position` items of a stream."""

    stream: "Stream"
    position: int
    polls: int = 0
    seconds: float = 0.0

    @property
    def happened(self) -> bool:
        return self.stream.finished >= self.position

    def stamp(self) -> None:
        self.seconds = time.perf_counter()


@dataclass(slots=True)
class Event:
    timing: bool
    gpu: int
    latest: Record | None = None


class Stream:
    def __init__(self, lazy: bool) -> None:
        self._lazy = lazy
        self._queue: deque[Work | Record] = deque()  # a record is one to wait for
        self.finished = 0

    def submit(self, work: Work) -> None:
        for allocation in work.needs:
            allocation.users += 1
        self._queue.append(work)
        if not self._lazy:
            self.drain()

    def record(self) -> Record:
        record = Record(self, self.finished + len(self._queue) + 1)
        self.submit(Work(record.stamp))
        return record

    def wait(self, record: Record) -> None:
        if not record.happened:
            self._queue.append(record)

    def drain(self) -> None:
        force(Record(self, self.finished + len(self._queue)))

    def advance(self) -> Record | None:
        """Do the next item, or return the record that holds it up."""
        item = self._queue[0]
        if isinstance(item, Work):
            try:
                item.run()
            finally:
                self._finish(item.needs)
        elif item.happened:
            self._finish(())
        else:
            return item
        return None

    def _finish(self, needs: Sequence[Allocation]) -> None:
        self._queue.popleft()
        self.finished += 1
        for allocation in needs:
            allocation.users -= 1


def force(record: Record) -> None:
    """Run the work that the record depends on, and no other."""
    goals = [record]
    while goals:
        if goals[-1].happened:
            goals.pop()
        elif obstacle := goals[-1].stream.advance():
            goals.append(obstacle)
