"""Device memory and pinned memory, with a count of the held-back work that needs each allocation."""

import bisect
import contextlib
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator import abi

Bytes = NDArray[np.uint8]

_MAPPED_FROM = 1 << 20
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names this flag only from Python 3.13
_PAGE = 4096
_SIZE_COLUMN = 2  # of the table of regions


def _pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)


def zeros(size: int) -> Bytes:
    """Large ones take up memory only where they are touched."""
    if size < _MAPPED_FROM:
        return np.zeros(size, np.uint8)
    return np.frombuffer(_pages(size), np.uint8)


def _try_zeros(size: int) -> Bytes | None:
    try:
        return zeros(size)
    except (MemoryError, OSError, OverflowError):
        return None


def _check_size(size: int) -> None:
    if size <= 0:
        raise CudaError(f"cannot allocate {size} bytes")


@dataclass(slots=True, eq=False)
class Allocation:
    address: int
    size: int  # of a reservation, the part that is committed
    content: Bytes  # on a GPU, the second half has a mark for each byte that has been written
    gpu: int = -1
    users: int = 0

    def span(self, address: int, size: int) -> tuple[Bytes, Bytes]:
        """The bytes, and their marks if it has any."""
        start = address - self.address
        marks = start + len(self.content) // (2 if self.gpu >= 0 else 1)
        return self.content[start : start + size], self.content[marks : marks + size]

    def check_unused(self) -> None:
        if self.users:
            raise CudaError(
                f"the {self.size} bytes at {self.address:#x} are freed while queued work still needs them: "
                "wait for an event first"
            )


class DeviceMemory:
    """The memory of all GPUs. An address does not come back until 10^7 allocations later."""

    def __init__(self, table: NDArray[np.int64]) -> None:
        self._table = table
        self._live: dict[int, Allocation] = {}
        self._reserved: dict[Allocation, mmap.mmap] = {}
        self._region = abi.REGIONS.start

    def allocate(self, size: int, gpu: int) -> Allocation | None:
        _check_size(size)
        if size > abi.OFFSET_MASK or len(self._live) == abi.REGION_ROWS or (content := _try_zeros(2 * size)) is None:
            return None
        return self._add(content, size, gpu)

    def reserve(self, size: int, gpu: int) -> Allocation:
        """An allocation of no bytes, which `resize` may grow to this size."""
        if not 0 < size <= abi.OFFSET_MASK or len(self._live) == abi.REGION_ROWS:
            raise CudaError(f"cannot reserve {size} bytes")
        try:
            pages = _pages(2 * size)
        except OSError as error:
            raise CudaError(f"cannot reserve {size} bytes: the system refuses the addresses ({error})") from None
        allocation = self._add(np.frombuffer(pages, np.uint8), 0, gpu)
        self._reserved[allocation] = pages
        return allocation

    def _add(self, content: Bytes, size: int, gpu: int) -> Allocation:
        while True:
            region = self._region = self._region + 1 if self._region + 1 in abi.REGIONS else abi.REGIONS.start
            if self._table[region % abi.REGION_ROWS, 0] <= 0:
                break
        start = content.ctypes.data
        self._table[region % abi.REGION_ROWS] = region, start, size, gpu, start + len(content) // 2
        allocation = self._live[region] = Allocation(region << abi.REGION_BITS, size, content, gpu)
        return allocation

    def is_reserved(self, allocation: Allocation) -> bool:
        return allocation in self._reserved

    def resize(self, reserved: Allocation, size: int) -> None:
        if (surplus := reserved.size - size) > 0:
            reserved.check_unused()
            if sys.platform != "linux":  # only there do dropped pages come back as zeros
                reserved.span(reserved.address + size, surplus)[1][:] = 0
            pages = self._reserved[reserved]
            for half in (0, len(pages) // 2):
                pages.madvise(mmap.MADV_DONTNEED, half + size, surplus)
        reserved.size = size
        self._limit(reserved, size)

    def _limit(self, reserved: Allocation, size: int) -> None:
        self._table[(reserved.address >> abi.REGION_BITS) % abi.REGION_ROWS, _SIZE_COLUMN] = size

    def commitments(self) -> dict[Allocation, int]:
        return {reserved: reserved.size for reserved in self._reserved}

    @contextlib.contextmanager
    def limited_to(self, commitments: Mapping[Allocation, int]) -> Iterator[None]:
        """Hide what was committed after a kernel was queued, as a GPU might have run it by then."""
        try:
            for reserved in self._reserved:
                self._limit(reserved, min(reserved.size, commitments.get(reserved, 0)))
            yield
        finally:
            for reserved in self._reserved:
                self._limit(reserved, reserved.size)

    def free(self, address: int, gpu: int) -> Allocation:
        region = address >> abi.REGION_BITS
        allocation = self._live.get(region)
        if allocation is None or (allocation.address, allocation.gpu) != (address, gpu) or self.is_reserved(allocation):
            raise CudaError(f"cannot free {address:#x}: no allocation of GPU {gpu} starts there")
        allocation.check_unused()
        self._table[region % abi.REGION_ROWS, 0] = -region
        return self._live.pop(region)

    def holding(self, address: int, size: int) -> Allocation:
        allocation = self._live.get(address >> abi.REGION_BITS)
        if allocation is None or not 0 <= size <= allocation.address + allocation.size - address:
            raise CudaError(f"out of bounds: {size} bytes at {self.describe(address)}")
        return allocation

    def pointed_to(self, values: Iterable[int]) -> list[Allocation]:
        """The allocations that any of a launch's arguments point into."""
        live, bits = self._live, abi.REGION_BITS
        return [found for value in values if (found := live.get(value >> bits)) and value - found.address < found.size]

    def describe(self, address: int) -> str:
        nearest = self._live.get(address >> abi.REGION_BITS) or self._live.get((address >> abi.REGION_BITS) + 1)
        if nearest is None or address < nearest.address - (1 << 32):
            return f"{address:#x}, which is in no device allocation"
        return f"{address:#x}, which is byte {address - nearest.address} of an allocation of {nearest.size}"


class PinnedMemory:
    def __init__(self) -> None:
        self._live: dict[int, Allocation] = {}
        self._addresses: list[int] = []

    def allocate(self, size: int) -> int | None:
        _check_size(size)
        if (padded := _try_zeros(size + _PAGE)) is None:
            return None
        content = padded[-padded.ctypes.data % _PAGE :][:size]
        address: int = content.ctypes.data
        self._live[address] = Allocation(address, size, content)
        bisect.insort(self._addresses, address)
        return address

    def free(self, address: int) -> None:
        if address not in self._live:
            raise CudaError(f"cannot free {address:#x}: no pinned allocation starts there")
        self._live[address].check_unused()
        del self._live[address], self._addresses[bisect.bisect_left(self._addresses, address)]

    def holding(self, address: int, size: int) -> Allocation:
        if index := bisect.bisect_right(self._addresses, address):
            allocation = self._live[self._addresses[index - 1]]
            if 0 <= size <= allocation.address + allocation.size - address:
                return allocation
        raise CudaError(f"the {size} bytes of main memory at {address:#x} are not pinned")
