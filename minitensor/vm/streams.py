"""A GPU's streams, the events between them, and what has to outlive the work on them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from minitensor.vm.io import FileAccess, Span, Transfer
from minitensor.vm.staging import Staging
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cuda.driver import CudaError, Direction, Gpu

_MOST_HELD_BYTES = 256 << 20  # past this the host waits, rather than pin ever more memory ahead of the GPU
_MOST_STARTED = 2  # of the transfers that keep memory on the GPU alive


class _Held(NamedTuple):
    event: int
    owner: object
    nbytes: int


class _GpuTransfer(Transfer):
    def __init__(self, streams: Streams, to: Span, source: Span) -> None:
        direction: Direction = "to_device" if to.link else "to_host"
        pinned, buffer = (source, to) if to.link else (to, source)
        self._streams, self.buffer, self.pinned = streams, buffer.owner, pinned.owner
        self.copy = to.address, source.address, to.nbytes, direction
        super().__init__(partial(streams.copy, *self.copy, self.pinned))

    def _begin(self) -> None:
        self._streams.start(self)
        self._work = partial(self._streams.wait, self)

    def _stop(self) -> None:
        if not self._streams.is_inherited:
            with suppress(CudaError):  # a GPU that has failed copies no more, and says so at the next call
                self._streams.wait(self)
        self.buffer = self.pinned = None

    def finish(self) -> None:
        self.buffer = self.pinned = None
        super().finish()


class Streams:
    """Kernels go on `compute`. A copy goes on `copying`, after the kernels before it.

    Later kernels wait for it, so device memory needs no more care than kernels give it. The exceptions are the
    transfers that have been started, which run beside later kernels.
    """

    def __init__(self, gpu: Gpu, allocate_pinned: Callable[[int], VmStorage]) -> None:
        self.gpu, self._allocate_pinned = gpu, allocate_pinned
        self.compute, self.copying = gpu.create_stream(), gpu.create_stream()
        self.capturing = gpu.create_stream()  # on which nothing runs: kernels go there to be made into a graph
        self._staging = Staging(gpu, self.compute, self.stage)
        self._lock = threading.RLock()
        self._all_work, self._process = gpu.create_event(), os.getpid()
        self._held: deque[_Held] = deque()
        self._held_bytes = 0
        self._started: dict[_GpuTransfer, _Held] = {}  # in order
        # Owners of foreign memory that no tensor uses any more, though a kernel may. A finalizer may append to it.
        self.orphans: deque[object] = deque()

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def _mark(self, stream: int) -> int:
        event = self.gpu.create_event()
        self.gpu.record_event(event, stream)
        return event

    def order(self, earlier: int, later: int, waiter: Gpu | None = None) -> None:
        """Hold `later`, a stream of this GPU or of `waiter`, until what is now on `earlier` is done."""
        event = self._mark(earlier)
        (waiter or self.gpu).wait_event(later, event)
        self.gpu.destroy_event(event)

    def follow_all(self) -> None:
        """Hold later kernels until other libraries' work is done. Their streams may be unknown, or destroyed by now."""
        if not self.is_inherited:
            with self._lock:
                self.gpu.record_all_streams(self._all_work)
                self.gpu.wait_event(self.compute, self._all_work)

    def capture(self, enqueue: Callable[[], object]) -> int:
        """A graph of the kernels that `enqueue` puts on `capturing`."""
        with self._lock:
            return self.gpu.capture(self.capturing, enqueue)

    def copy(self, destination: int, source: int, nbytes: int, direction: Direction, pinned: object) -> None:
        """Queue a copy, and keep `pinned`, which owns the host's side, until it is done."""
        with self._lock:
            self._hold(_Held(self._queue_copy(destination, source, nbytes, direction), pinned, nbytes))
            self.order(self.copying, self.compute)

    def _queue_copy(self, destination: int, source: int, nbytes: int, direction: Direction) -> int:
        """Gives the event of its end."""
        self.let_go()
        self.order(self.compute, self.copying)
        if nbytes:
            self.gpu.copy(destination, source, nbytes, direction, self.copying)
        return self._mark(self.copying)

    def stage(self, nbytes: int) -> Span:
        pinned = self._allocate_pinned(nbytes)
        return Span(pinned.address, nbytes, pinned)

    def transfer(self, to: Span, source: Span) -> Transfer:
        return _GpuTransfer(self, to, source)

    def from_file(self, read: FileAccess, into: Span) -> Transfer:
        return self._staging.from_file(read, into)

    def to_file(self, write: FileAccess, source: Span) -> Transfer:
        return self._staging.to_file(write, source)

    def start(self, transfer: _GpuTransfer) -> None:
        """Queue a copy beside the kernels that follow."""
        with self._lock:
            if transfer.buffer is not None:
                holders = [other for other in self._started if other.buffer is not None]
                if len(holders) >= _MOST_STARTED:
                    self.wait(holders[0])
            self._started[transfer] = _Held(self._queue_copy(*transfer.copy), transfer.pinned, transfer.copy[2])

    def wait(self, last: Transfer | None = None) -> None:
        """Make later kernels wait for a started transfer and those before it, or for all. The host does not wait."""
        with self._lock:
            while self._started and (last is None or last in self._started):
                transfer, held = next(iter(self._started.items()))
                self.gpu.wait_event(self.compute, held.event)
                self._hold(self._started.pop(transfer))  # counted only now, so that no start holds up the host
                transfer.finish()

    def _hold(self, held: _Held) -> None:
        self._held.append(held)
        self._held_bytes += held.nbytes

    def let_go(self) -> None:
        """Drop what finished work was holding."""
        with self._lock:
            while self.orphans:
                self._hold(_Held(self._mark(self.compute), self.orphans.popleft(), 0))
            while self._held and (self._held_bytes > _MOST_HELD_BYTES or self.gpu.query_event(self._held[0].event)):
                self.gpu.synchronize_event(self._held[0].event)
                done = self._held.popleft()
                self._held_bytes -= done.nbytes
                self.gpu.destroy_event(done.event)

    def drain(self) -> None:
        self.wait()
        self.let_go()
        self.gpu.synchronize_stream(self.compute)
        self.let_go()
