"""Times work on the GPU by events."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import minitensor as flow
from minitensor.vm import runtime

_ROUNDS, _ROUND_SECONDS = 7, 0.01
_PAST_THE_CACHE = 200 << 20  # four times an H100's L2
_MOST_COPIES = 16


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


def copies_past_the_cache(trial, nbytes):
    """How many sets of tensors to take in turn, so that none is still in the L2 cache when it comes round again."""
    return trial.size(min(math.ceil(_PAST_THE_CACHE / nbytes) + 1, _MOST_COPIES), 1)


def captured(function, count=1):
    """Eager ops as a CUDA graph, which costs the host nothing. What the function returns keeps its memory.

    The graph goes on using the memory of its temporaries, so make every input before the first capture.
    """
    executor = runtime.cuda.executor(flow.device("cuda", 0))
    gpu, stream, results = executor.gpu, executor.streams.compute, []
    function()  # which prepares the calls, and leaves their memory in the pool
    graph = gpu.capture(stream, lambda: results.append(function()))
    return Work(lambda: gpu.launch_graph(graph, stream) or results[0], count)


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
