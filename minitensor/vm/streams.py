"""A GPU's two streams, the events between them, and what has to outlive the work on them."""

from __future__ import annotations

import operator
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from minitensor.base.devices import CPU
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cuda.driver import Direction, Gpu

_MOST_HELD_BYTES = 256 << 20  # past this the host waits, rather than pin ever more memory ahead of the GPU
_MOST_FLIGHTS = 2


class _Held(NamedTuple):
    event: int
    owner: object
    nbytes: int


class Flight:
    """A copy that kernels do not wait for. Until it has landed, `cargo` keeps its device memory from being reused."""

    def __init__(self, event: int, cargo: object, on_landing: Callable[[], None] | None) -> None:
        self.event, self.cargo, self.on_landing = event, cargo, on_landing


class Streams:
    """Kernels go on `compute`. A copy goes on `copying`, after the kernels before it.

    Later kernels wait for it, so device memory needs no more care than kernels give it. The exceptions are the few
    copies in flight, which run beside later kernels.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.compute, self.copying = gpu.create_stream(), gpu.create_stream()
        self.capturing = gpu.create_stream()  # on which nothing runs: kernels go there to be made into a graph
        self._lock = threading.RLock()
        self._all_work, self._process = gpu.create_event(), os.getpid()
        self._held: deque[_Held] = deque()
        self._held_bytes = 0
        self._flights: deque[Flight] = deque()
        # Owners of foreign memory that no tensor uses any more, though a kernel may. A finalizer may append to it.
        self.orphans: deque[object] = deque()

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
        if self._process == os.getpid():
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
            self._queue_copy(destination, source, nbytes, direction, pinned)
            self.order(self.copying, self.compute)

    def _queue_copy(self, destination: int, source: int, nbytes: int, direction: Direction, pinned: object) -> None:
        self.let_go()
        self.order(self.compute, self.copying)
        if nbytes:
            self.gpu.copy(destination, source, nbytes, direction, self.copying)
        self._hold(self.copying, pinned, nbytes)

    def fly(
        self, to: VmStorage, source: VmStorage, offset: int, on_landing: Callable[[], None] | None = None
    ) -> Flight:
        """Queue a copy between pinned and device memory, beside the kernels that follow."""
        pinned, cargo = (to, source) if to.device is CPU else (source, to)
        with self._lock:
            if len(self._flights) >= _MOST_FLIGHTS:
                self.land(self._flights[0])
            direction: Direction = "to_host" if pinned is to else "to_device"
            self._queue_copy(to.address, operator.index(source.address) + offset, to.nbytes, direction, pinned)
            self._flights.append(flight := Flight(self._mark(self.copying), cargo, on_landing))
        return flight

    def land(self, last: Flight | None = None) -> None:
        """Make later kernels wait for a flight and those before it, or for all. The host does not wait."""
        with self._lock:
            while self._flights and (last is None or last in self._flights):
                flight = self._flights[0]
                self.gpu.wait_event(self.compute, flight.event)
                self._flights.popleft()
                self.gpu.destroy_event(flight.event)
                if flight.on_landing:
                    flight.on_landing()
                flight.cargo = flight.on_landing = None

    def _hold(self, stream: int, owner: object, nbytes: int) -> None:
        self._held.append(_Held(self._mark(stream), owner, nbytes))
        self._held_bytes += nbytes

    def let_go(self) -> None:
        """Drop what finished work was holding."""
        with self._lock:
            while self.orphans:
                self._hold(self.compute, self.orphans.popleft(), 0)
            while self._held and (self._held_bytes > _MOST_HELD_BYTES or self.gpu.query_event(self._held[0].event)):
                self.gpu.synchronize_event(self._held[0].event)
                done = self._held.popleft()
                self._held_bytes -= done.nbytes
                self.gpu.destroy_event(done.event)

    def drain(self) -> None:
        self.land()
        self.let_go()
        self.gpu.synchronize_stream(self.compute)
        self.let_go()
