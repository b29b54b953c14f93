"""Times work on the GPU by events."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import minitensor as flow

_ROUNDS, _ROUND_SECONDS = 7, 0.01


class Work(NamedTuple):
    """Something to time. `enqueue` does it `count` times, on the stream that the events of `api.cuda` go to."""

    enqueue: Callable[[], object]
    count: int = 1
    api: object = flow

    def seconds(self, calls):
        start, end = (self.api.cuda.Event(enable_timing=True) for _ in range(2))
        self.enqueue()  # which keeps the GPU busy while the host gets ahead
        start.record()
        for _ in range(calls):
            self.enqueue()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls


def race(trial, *works, rounds=_ROUNDS, round_seconds=_ROUND_SECONDS):
    """The median seconds of doing each once. They alternate, so that a change in the GPU's clock meets them alike.

    With no GPU each is done once, and takes a second.
    """
    if not trial.on_gpu:
        for work in works:
            work.enqueue()
        return [1.0] * len(works)
    with trial.turn():
        calls = [math.ceil(round_seconds / max(work.seconds(1), 1e-5)) for work in works]
        times = [[work.seconds(n) / work.count for work, n in zip(works, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
