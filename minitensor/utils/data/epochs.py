"""The iterators of a loader. Unlike generators, they can go on to the next batch after a bad sample has raised."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Protocol

from minitensor import env
from minitensor.base import mode
from minitensor.utils.data.fetching import Fetcher
from minitensor.utils.data.pinning import pinned
from minitensor.utils.data.pool import Pool
from minitensor.utils.data.progress import Progress, Requests
from minitensor.utils.data.randomness import derived_seed
from minitensor.utils.data.transport import Arrival
from minitensor.utils.data.worker import Failure, Reply, Start
from minitensor.vm import runtime

IN_A_TRACE = "a DataLoader cannot be drawn from; pass each batch as an argument"


class Loader(Protocol):
    """The settings that an epoch reads, and where it gets its fetcher and its workers."""

    num_workers: int
    pin_memory: bool
    persistent_workers: bool
    in_order: bool

    def __len__(self) -> int: ...
    def _fetcher(self) -> Fetcher: ...
    def _workers(self, seed: int) -> Pool: ...


class _Epoch(Iterator[Any]):
    def __init__(self, loader: Loader, progress: Progress) -> None:
        self._loader, self._progress, self._requests = loader, progress, Requests(progress)
        self._is_over = False
        self._pins = loader.pin_memory and runtime.cuda.device_count() > 0

    def __next__(self) -> Any:
        mode.side_effect(IN_A_TRACE)
        if self._is_over:
            raise StopIteration
        batch = self._next_batch()
        return pinned(batch) if self._pins else batch

    def __len__(self) -> int:
        return len(self._loader)

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def _end(self) -> StopIteration:
        self._is_over = True
        self._progress.end()
        return StopIteration()


class LocalEpoch(_Epoch):
    """Loads each batch when it is asked for, and leaves the process's generators to run on."""

    def _next_batch(self) -> Any:
        if (drawn := self._requests.draw()) is None:
            raise self._end()
        (number, request), fetcher = drawn, self._loader._fetcher()
        try:
            batch = fetcher.collate(fetcher.samples(request))
        except Exception:  # a bad batch is passed over, whereas one that Ctrl-C cut short is still to come
            self._requests.hand_out(number)
            raise
        self._requests.hand_out(number)
        return batch


class _WorkerEpoch(_Epoch):
    """Keeps `prefetch_factor` batches on order for each worker, by asking for one whenever it hands one out."""

    def __init__(self, loader: Loader, progress: Progress, prefetch_factor: int) -> None:
        super().__init__(loader, progress)
        self._position, self._depth, self._in_order = progress.begin(), prefetch_factor, loader.in_order
        seed = derived_seed(self._position.seed, env.get_rank())
        states = progress.workers_begin(loader.num_workers, loader.persistent_workers)
        self._starts = dict(enumerate(Start(seed, self._position.seeds_each_batch, each) for each in states))
        self._asked: dict[int, int] = {}  # the worker for each batch's number
        self._arrived: dict[int, Reply[Arrival]] = {}
        self._pool = loader._workers(seed)
        self._pool.epoch = self._epoch = self._pool.epoch + 1
        self._ask_for_first()
        progress.use_up_seed()

    def _ask_for_first(self) -> None:
        raise NotImplementedError

    def _hand_out(self, number: int, worker: int) -> None:
        """Record that the batch is done with, and ask for another."""
        raise NotImplementedError

    def _ask(self, worker: int, number: int, request: Any = None) -> None:
        self._pool.ask(worker, self._starts.pop(worker, None), number, request)
        self._asked[number] = worker

    def _wait(self) -> int:
        """The number of the batch to hand out next, once it is here."""
        since = time.monotonic()
        while not (min(self._asked) in self._arrived if self._in_order else self._arrived):
            self._pool.receive(self._arrived, since)
        return min(self._asked) if self._in_order else next(iter(self._arrived))

    def _next_batch(self) -> Any:
        if self._pool.epoch != self._epoch:
            raise RuntimeError("DataLoader: a newer iterator has taken over this one's persistent workers")
        if not self._pool.is_running:
            raise RuntimeError("DataLoader: this iterator's workers have stopped, or belong to another process")
        while self._asked:
            number = self._wait()
            worker, (*_, outcome, states, first_digest) = self._asked[number], self._arrived[number]
            if first_digest is not None:
                self._position.check_digest(worker, first_digest)
            if outcome is not None:
                self._hand_out(number, worker)
            self._progress.workers[worker] = states
            del self._asked[number], self._arrived[number]
            if isinstance(outcome, Failure):
                raise outcome.error()
            if outcome is not None:
                return outcome.open()
        if not self._loader.persistent_workers:
            self._pool.stop()
        raise self._end()


class IndexedEpoch(_WorkerEpoch):
    """The sampler runs here, and the workers get its indices."""

    def _ask_for_first(self) -> None:
        for turn in range(self._depth * self._pool.size):
            self._ask_for_next(turn % self._pool.size)

    def _ask_for_next(self, idle_worker: int) -> None:
        if (drawn := self._requests.draw()) is not None:
            number, request = drawn
            self._ask(number % self._pool.size if self._in_order else idle_worker, number, request)

    def _hand_out(self, number: int, worker: int) -> None:
        self._ask_for_next(worker)  # first, so that the batch is not lost if the sampler raises
        self._requests.hand_out(number)


class StreamedEpoch(_WorkerEpoch):
    """Each worker reads its own copy of the stream, and they take turns until all have ended."""

    def _ask_for_first(self) -> None:
        size = self._pool.size
        self._position.taken = self._position.taken or [0] * size
        for worker, taken in enumerate(self._position.taken):
            for turn in range(taken, taken + self._depth):
                self._ask(worker, turn * size + worker)

    def _hand_out(self, number: int, worker: int) -> None:
        self._ask(worker, number + self._depth * self._pool.size)
        self._position.taken[worker] += 1
