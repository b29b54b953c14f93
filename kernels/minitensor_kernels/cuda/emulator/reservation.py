"""Addresses whose memory is committed on demand."""

from collections.abc import Callable

from minitensor_kernels.cuda.driver import Reservation, whole_granules
from minitensor_kernels.cuda.emulator.machine import Machine

GRANULARITY = 2 << 20  # as on NVIDIA's GPUs


class EmulatedReservation(Reservation):
    granularity = GRANULARITY

    def __init__(self, machine: Machine, gpu: int, size: int, free_bytes: Callable[[], int]) -> None:
        self._lock, self._memory, self._free_bytes = machine.lock, machine.device_memory, free_bytes
        self.size, self.committed = whole_granules(size, GRANULARITY), 0
        self._allocation = self._memory.reserve(self.size, gpu)
        self.address = self._allocation.address

    def commit(self, size: int) -> bool:
        with self._lock:
            size = max(self.committed, whole_granules(size, GRANULARITY))
            if size > min(self.size, self.committed + self._free_bytes()):
                return False
            self._resize(size)
            return True

    def trim(self, size: int) -> None:
        with self._lock:
            self._resize(min(self.committed, whole_granules(size, GRANULARITY)))

    def _resize(self, size: int) -> None:
        self._memory.resize(self._allocation, size)
        self.committed = size
