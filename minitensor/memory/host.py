"""Blocks of main memory, mapped straight from the system so that returning one really returns it."""

import contextlib
import ctypes
import mmap
import os
import resource
import sys

from minitensor.base.errors import OutOfMemoryError
from minitensor.base.forking import fork_safe
from minitensor.memory.allocator import BinAllocator
from minitensor.memory.arena import Reservation
from minitensor.memory.recycling import with_shortcut
from minitensor_kernels.layout import round_up

_HUGE_PAGE = 2 << 20
# Without it, Linux counts untouched pages against the machine's memory, and may then refuse a fork.
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_libc = ctypes.CDLL(None)
_mappings: dict[int, mmap.mmap] = {}


def _mapped(size: int, flags: int = 0) -> mmap.mmap | None:
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | flags)
    except (OSError, OverflowError, MemoryError):
        return None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _start_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def acquire(size: int, flags: int = 0) -> int | None:
    # The extra length lets the block start on a huge page. Pages that are never touched cost nothing.
    if (mapping := _mapped(size + _HUGE_PAGE - mmap.PAGESIZE, flags)) is None:
        return None
    address = round_up(_start_of(mapping), _HUGE_PAGE)
    _mappings[address] = mapping
    return address


def give_back(address: int) -> None:
    _mappings.pop(address).close()


def discard(address: int, size: int) -> None:
    """Return the whole pages in a range to the system. They read as zeros from then on."""
    start, end = round_up(address, mmap.PAGESIZE), (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


class _WholeRange:
    """Takes all of its addresses at once. The system backs each page when it is first touched."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size, self.committed = address, size, 0

    def commit(self, size: int) -> bool:
        self.committed = max(self.committed, round_up(size, _HUGE_PAGE))
        return True

    def trim(self, size: int) -> None:
        kept, mapping = round_up(size, _HUGE_PAGE), _mappings[self.address]
        if kept < self.committed:
            mapping.madvise(mmap.MADV_DONTNEED, self.address - _start_of(mapping) + kept, self.committed - kept)
            self.committed = kept


class _GrowingRange:
    """Takes only the addresses that it commits, for when those are scarce. The system may move it to let it grow."""

    def __init__(self, size: int) -> None:
        if (mapping := _mapped(mmap.PAGESIZE)) is None:
            raise OutOfMemoryError("cpu is out of address space")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))  # for the same reason as `_mappings`
        self._mapping, self.address, self.size, self.committed = mapping, _start_of(mapping), size, 0

    def commit(self, size: int) -> bool:
        try:
            self._resize(max(size, self.committed))
        except OSError:
            return False
        return True

    def trim(self, size: int) -> None:
        self._resize(min(size, self.committed))

    def _resize(self, size: int) -> None:
        size = round_up(size, _HUGE_PAGE)
        self._mapping.resize(max(size, mmap.PAGESIZE))
        self.address, self.committed = _start_of(self._mapping), size


def reserve() -> Reservation:
    """Room for nearly as much as the machine has."""
    size = round_up(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 7 // 8, _HUGE_PAGE)
    is_limited = sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    address = None if is_limited else acquire(size, NO_RESERVE)
    return _GrowingRange(size) if address is None else _WholeRange(address, size)


allocator = with_shortcut(BinAllocator("cpu", acquire, give_back))
fork_safe(allocator.lock)
# Tensors may be read by finalizers while the interpreter shuts down, so the mappings must never be collected.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_mappings))
