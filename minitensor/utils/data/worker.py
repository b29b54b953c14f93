"""A worker process: it loads the batches that it is asked for, until its channel closes."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import dataclasses
import gc
import os
import pickle
import queue
import signal
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from minitensor.core.generator import default_generator
from minitensor.utils.data.channel import Channel
from minitensor.utils.data.collate import batch_memory
from minitensor.utils.data.fetching import Fetcher
from minitensor.utils.data.randomness import PROCESS_WIDE, Sources, States, derived_seed, digest, owned_by, seed_process
from minitensor.utils.data.sampler import until_first_end
from minitensor.utils.data.transport import Message, Outbox, Return
from minitensor.vm import runtime
from minitensor_kernels.cpu import threads

Batch = TypeVar("Batch")  # a Message, which the loader makes an Arrival of

GRACE_SECONDS = 2.0  # to finish a batch that nobody wants any more, as the data set may be writing a file
_MALLOC_TRIM_THRESHOLD, _MALLOC_MMAP_THRESHOLD = -1, -3


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker, its `id`, `num_workers`, its `seed` for this epoch and its copy of the `dataset`. Elsewhere None."""
    return _info


class Job(NamedTuple):
    """What every worker of a loader starts with."""

    fetcher: Fetcher
    stream: Iterable[Any] | None  # an IterableDataset, or its samples in lists
    worker_init_fn: Callable[[int], None] | None
    num_workers: int


class Start(NamedTuple):
    """How a worker begins an epoch."""

    seed: int  # of this epoch on this rank
    seeds_each_batch: bool
    states: States  # for the generators that it does not seed


class Task(NamedTuple):
    epoch: int
    start: Start | None  # with the worker's first task of the epoch
    number: int  # of the batch. A stream's batches are numbered as if the workers took turns for ever
    request: Any
    returns: list[Return]


class Failure(NamedTuple):
    pickled: bytes
    summary: str
    note: str

    @staticmethod
    def of(error: Exception, worker: int) -> Failure:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        note = f"\nIt was raised in DataLoader worker {worker}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        return Failure(pickled, traceback.format_exception_only(error)[0].strip(), note)

    def error(self) -> Exception:
        """The worker's own exception if that can be made again here, with the worker's traceback as a note."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = None
        if error is None or isinstance(error, StopIteration):  # which would pass for the end of the epoch
            error = RuntimeError(self.summary)
        error.add_note(self.note)
        return error


class Reply(NamedTuple, Generic[Batch]):
    """A worker that cannot start sends a bare Failure instead."""

    epoch: int
    number: int
    outcome: Batch | Failure | None  # None when the stream has ended
    states: States  # after this batch, of the generators that the worker does not seed
    first_digest: int | None  # of its stream, once an epoch


class _Mailbox:
    """A thread takes in the loader's messages, so that the loader never blocks on a worker that is sending to it.

    The same thread sees the channel close, as it does even when the loader's process is killed.
    """

    def __init__(self, channel: Channel) -> None:
        self._messages: queue.SimpleQueue[bytearray | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(channel,), daemon=True).start()

    def _listen(self, channel: Channel) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    self._messages.put(channel.receive()[0])
        finally:
            self._messages.put(None)
            time.sleep(GRACE_SECONDS)
            os._exit(0)

    def has_more(self) -> bool:
        return not self._messages.empty()

    def take(self) -> Any:
        if (message := self._messages.get()) is None:
            raise SystemExit
        return pickle.loads(message)


class _Worker:
    def __init__(self, job: Job, identity: int, seed: int, channel: Channel) -> None:
        self._job, self._id, self._outbox = job, identity, Outbox(channel)
        self._stream: Iterator[Any] | None = None
        self._next_in_stream = identity
        self._first_digest: int | None = None
        self._users = Sources()  # the generators that are the user's to seed
        self._introduce(seed)
        if job.worker_init_fn is not None:
            default_generator._advance()  # or else to give it the same seed again would not show
            before = Sources(PROCESS_WIDE).save()
            job.worker_init_fn(identity)
            self._users.update({name: x for name, x in PROCESS_WIDE.items() if x.save() != before[name]})
        self._users.update(owned_by(job.fetcher.dataset))

    def _introduce(self, seed: int) -> None:
        global _info
        _info = WorkerInfo(self._id, self._job.num_workers, seed + self._id, self._job.fetcher.dataset)
        seed_process(_info.seed, leaving=self._users)

    def replies(self, mailbox: _Mailbox) -> Iterator[Reply[Message]]:
        tasks: deque[Task] = deque()
        while True:
            while not tasks or mailbox.has_more():
                tasks.append(mailbox.take())
                self._outbox.returns.extend(tasks[-1].returns)
            task = tasks.popleft()
            if not tasks or task.epoch == tasks[-1].epoch:  # or else its epoch has been abandoned
                self._first_digest = None
                yield Reply(task.epoch, task.number, self._outcome(task), self._users.save(), self._first_digest)

    def _seed_batch(self, number: int) -> None:
        if self._start.seeds_each_batch:
            seed_process(derived_seed(self._start.seed, number), leaving=self._users)

    def _outcome(self, task: Task) -> Message | Failure | None:
        if task.start is not None:
            self._start, self._stream, self._next_in_stream = task.start, None, self._id
            self._introduce(task.start.seed)
            self._users.load(task.start.states)
        try:
            if self._job.stream is None:
                self._seed_batch(task.number)
                return self._packed(task.request)
            for request in self._from_stream(self._job.stream, task):
                return self._packed(request)
            return None
        except Exception as error:
            return Failure.of(error, self._id)

    def _from_stream(self, stream: Iterable[Any], task: Task) -> list[Any]:
        """The task's samples, if the stream lasts that long. In a resumed epoch, earlier ones are read and dropped."""
        while True:
            number, self._next_in_stream = self._next_in_stream, self._next_in_stream + self._job.num_workers
            self._seed_batch(number)
            if self._stream is None:
                self._stream = until_first_end(stream)
            try:
                request = next(self._stream)
            except StopIteration:
                return []
            except Exception:
                if number < task.number:  # it was raised before the state was saved
                    continue
                raise
            if number == self._id:
                self._first_digest = digest(request)
            if number >= task.number:
                return [request]
            with contextlib.suppress(Exception):  # for its draws alone
                self._job.fetcher.collate(request)

    def _packed(self, request: Any) -> Message:
        samples = self._job.fetcher.samples(request)
        token = batch_memory.set(self._outbox.empty)
        try:
            batch = self._job.fetcher.collate(samples)
        finally:
            batch_memory.reset(token)
        return self._outbox.pack(batch)


def _serve(job: Job | None, identity: int, seed: int, channel: Channel) -> None:
    mailbox = _Mailbox(channel)
    try:
        worker = _Worker(job or mailbox.take(), identity, seed, channel)
    except Exception as error:
        channel.send(pickle.dumps(Failure.of(error, identity)))
        while True:
            mailbox.take()
    for reply in worker.replies(mailbox):
        channel.send(pickle.dumps(reply))


def _keep_freed_memory() -> None:
    """glibc would hand each decoded image back to the system, and faulting in the next takes a third of the time.

    These are the limits that it would reach by itself, had this process ever freed a large enough block.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ):
        mallopt(_MALLOC_MMAP_THRESHOLD, 32 << 20)
        mallopt(_MALLOC_TRIM_THRESHOLD, 64 << 20)


def main(job: Job | None, identity: int, seed: int, end: socket.socket) -> None:
    """A worker that was not forked gets its job as its first message."""
    # Ctrl-C reaches the loader too, which stops its workers. SIG_IGN would pass on to programs that the data set runs.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an inherited handler might save a stale checkpoint
    gc.freeze()  # the parent's garbage is not ours to finalize, and looking at it would copy its pages
    threads.pool().resize(1)
    runtime.bypass_budgets()
    _keep_freed_memory()
    with contextlib.suppress(ConnectionError):
        # A new context leaves behind the autocast, or any other mode, that the fork happened in.
        contextvars.Context().run(_serve, job, identity, seed, Channel(end))
