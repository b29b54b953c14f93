"""A rank's time in MPI, from joining the others to taking leave of them.

MPI would let a collective wait for ever for a rank that has exited. So a rank that leaves tells the others how many
collectives it started, and one that waits in a later collective knows that it waits in vain.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections import Counter
from typing import Any, NamedTuple

from minitensor.base import launchers
from minitensor.distributed import membership, progress


class _Departure(NamedTuple):
    started: Counter[str]
    how: str


class Job:
    def __init__(self) -> None:
        self._owns_mpi = membership.running_mpi() is None
        self.mpi = mpi = membership.start_mpi()
        self.everyone = mpi.COMM_WORLD.Dup()  # the script may use COMM_WORLD itself
        self.started: Counter[str] = Counter()  # collectives, by the name of their communicator
        self._notices, self._notices_lock = mpi.COMM_WORLD.Dup(), threading.Lock()
        self._departures: dict[int, _Departure] = {}
        os.environ[launchers.MACHINES] = str(self.everyone.allreduce(int(launchers.place().local_rank == 0)))
        self.takes_cuda_memory = _takes_cuda_memory(mpi)

    def check_present(self, communicator: str, number: int, what: str) -> None:
        """Raise if some rank has left without starting a communicator's collective of this number."""
        for rank, departure in self._departed().items():
            if departure.started[communicator] < number:
                raise RuntimeError(f"rank {self.everyone.rank} waits in {what}, but rank {rank} {departure.how}")

    def leave(self, how: str) -> None:
        """Tell the other ranks, serve the collectives still under way until all have left, and end MPI."""
        others = set(range(self._notices.size)) - {self._notices.rank}
        sends = [self._notices.isend(_Departure(self.started, how), rank) for rank in others]

        def have_all_left() -> bool:
            progress.poll()
            return self.mpi.Request.Testall(sends) and self._departed().keys() == others

        progress.wait_until(have_all_left, lambda seconds: None)
        if self._owns_mpi:
            self.mpi.Finalize()

    def _departed(self) -> dict[int, _Departure]:
        status = self.mpi.Status()
        with self._notices_lock:
            while message := self._notices.improbe(status=status):
                self._departures[status.source] = message.recv()
            return dict(self._departures)


def _takes_cuda_memory(mpi: Any) -> bool:
    if (choice := os.environ.get("MINITENSOR_CUDA_AWARE_MPI", "")) not in ("", "0", "1"):
        raise ValueError(f"MINITENSOR_CUDA_AWARE_MPI must be 0 or 1, not {choice!r}")
    if os.environ.get("MINITENSOR_CUDA") == "emulated":  # whose addresses mean nothing to any MPI
        return False
    if choice:
        return choice == "1"
    # Open MPI says yes as well, though its non-blocking reductions may not take a GPU's memory.
    if mpi.get_vendor()[0] == "Open MPI":
        return False
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


joined: Job | None = None


def join() -> Job:
    global joined
    membership.require_rank()
    joined = joined or Job()
    return joined
