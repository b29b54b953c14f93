"""Transfers of bytes between a device, main memory and files, which may run beside the caller.

Those between a GPU and pinned memory run on its copy stream. Those of files run on one thread, which is made when the
first of them is started.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, Self

from minitensor.base.forking import fork_safe
from minitensor_kernels.cpu import moving

STAGE_BYTES = 32 << 20  # what passes through pinned memory goes in parts, so that it pins little
_MOST_PER_CALL = 64 << 20  # Ctrl-C waits for a call on a file to end

_WRITABLE = 0x200
_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Link(Protocol):
    """A GPU's way to and from pinned memory, and through that to files."""

    def transfer(self, to: Span, source: Span) -> Transfer: ...

    def from_file(self, read: FileAccess, into: Span) -> Transfer: ...

    def to_file(self, write: FileAccess, source: Span) -> Transfer: ...


class Span(NamedTuple):
    """Bytes at an address, on the GPU that has this `link` or else in main memory. A transfer keeps `owner` alive."""

    address: int
    nbytes: int
    owner: object = None
    link: Link | None = None

    @classmethod
    def over(cls, memory: memoryview) -> Span:
        return cls(ctypes.addressof(ctypes.c_char.from_buffer(memory)), len(memory), memory)

    def part(self, start: int, nbytes: int) -> Span:
        return Span(self.address + start, nbytes, self.owner, self.link)


# Moves a span of main memory to or from a file. The number is that span's offset within the transfer.
FileAccess = Callable[[Span, int], None]


class Transfer:
    """A copy to be made. `wait` makes it, or finishes it if `start` has set it going, and raises its errors.

    Its bytes must not be moved or written until `wait` or `cancel` has ended, even by raising. After that it touches
    and holds nothing. Between a GPU and pinned memory it is later kernels that wait, and not the host.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work  # what `wait` has yet to do
        self._on_done: Callable[[], None] | None = None

    def start(self, on_done: Callable[[], None] | None = None) -> Self:
        """Let it run beside the caller, if it is of a kind that can. The wait that ends it calls `on_done`."""
        self._on_done = on_done
        self._begin()
        return self

    def _begin(self) -> None:
        pass

    def wait(self) -> None:
        if self._work:
            try:
                self._work()
            except BaseException:
                self.cancel()
                raise
            self.finish()

    def cancel(self) -> None:
        """Give up the result and its errors: skip what has not begun, and see the rest out."""
        self._on_done = None
        try:
            self._stop()
        finally:
            self._work = self._work and _refuse

    def _stop(self) -> None:
        pass

    def finish(self) -> None:
        on_done, self._work, self._on_done = self._on_done, None, None
        if on_done:
            on_done()


def _refuse() -> None:
    raise RuntimeError("this transfer has failed, or was cancelled")


def copy(to: Span, source: Span) -> Transfer:
    """Within main memory, or between pinned memory and a GPU."""
    if link := to.link or source.link:
        return link.transfer(to, source)
    return Transfer(lambda: moving.move(to.address, source.address, to.nbytes))


# Files


class FileTransfer(Transfer):
    """Its work must be safe to repeat. What the thread has not begun, or has failed at, `wait` does for itself.

    So an error is raised where it is waited for, and a forked child, which has no such thread, misses nothing.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._job = _Job(work)
        super().__init__(self._job.complete)

    def _begin(self) -> None:
        _thread.submit(self._job.attempt)

    def _stop(self) -> None:
        self._job.abandon()


class _Job:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._lock, self._is_claimed = threading.RLock(), False

    def attempt(self) -> None:
        """On the thread, unless the caller has come for it."""
        if self._lock.acquire(blocking=False):
            with suppress(Exception):
                if not self._is_claimed:
                    self._run()
            self._lock.release()

    def complete(self) -> None:
        self._is_claimed = True
        with self._lock:
            self._run()

    def abandon(self) -> None:
        self._work = None
        try:
            with self._lock:
                pass
        except BaseException:  # Ctrl-C, which has to wait, since the thread is still at the bytes
            self.abandon()
            raise

    def _run(self) -> None:
        if work := self._work:
            work()
            self._work = None


class _Thread:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] | None = None
        self._busy = fork_safe(threading.RLock())  # so that no fork finds a transfer half done
        os.register_at_fork(after_in_child=partial(setattr, self, "_jobs", None))
        atexit.register(self._busy.acquire)  # Python would end the thread within a job, which a finalizer may wait for

    def submit(self, job: Callable[[], None]) -> None:
        if self._jobs is None and not sys.is_finalizing():
            jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            with suppress(RuntimeError):  # the system has no thread to give
                threading.Thread(target=self._serve, args=[jobs], name="minitensor-io", daemon=True).start()
                self._jobs = jobs
        if self._jobs is not None:
            self._jobs.put(job)

    def _serve(self, jobs: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            self._run(jobs.get())

    def _run(self, job: Callable[[], None]) -> None:
        with self._busy:
            job()


_thread = _Thread()


def from_file(read: FileAccess, into: Span) -> Transfer:
    return into.link.from_file(read, into) if into.link else FileTransfer(partial(read, into, 0))


def to_file(write: FileAccess, source: Span) -> Transfer:
    """`write` gets the parts in order."""
    return source.link.to_file(write, source) if source.link else FileTransfer(partial(write, source, 0))


def _rest_of(span: Span, done: int) -> memoryview:
    view: memoryview = _view_at(span.address + done, min(span.nbytes - done, _MOST_PER_CALL), _WRITABLE)
    return view


def read_at(descriptor: int, position: int, into: Span) -> bool:
    """False if the file ends too soon."""
    done = 0
    while done < into.nbytes and (count := os.preadv(descriptor, [_rest_of(into, done)], position + done)):
        done += count
    return done == into.nbytes


def write_at(descriptor: int, position: int, source: Span) -> None:
    done = 0
    while done < source.nbytes:
        done += os.pwrite(descriptor, _rest_of(source, done), position + done)
