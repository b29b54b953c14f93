"""Memory whose pages lie in the spill file, so that they can be dropped while its address stays good."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
import weakref

from minitensor.base.forking import before_fork, fork_safe
from minitensor.memory.host import NO_RESERVE, discard
from minitensor.memory.spill_file import Extent
from minitensor_kernels.layout import round_up

_MAP_FIXED, _MAP_FAILED = 0x10, -1
_PART_BYTES = 4 << 20

_libc = ctypes.CDLL(None, use_errno=True)  # Python's `mmap` chooses the address, and takes a descriptor for each map
_range = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.argtypes, _libc.mmap.restype = (*_range, *[ctypes.c_int] * 3, ctypes.c_int64), ctypes.c_ssize_t
_libc.munmap.argtypes = _range

_lock = fork_safe(threading.RLock())
_shared: weakref.WeakSet[MappedExtent] = weakref.WeakSet()  # those whose writes reach the file


class MappedExtent:
    """`nbytes` of undefined contents at `address`, which is on a page and holds for as long as this object lives.

    Its disk blocks are reserved at once, so a full disk is an OSError here, and no signal at a later write. A file
    system that copies on write, such as Btrfs or ZFS, cannot promise that.

    After a fork neither process sees the other's writes. Each keeps its own in memory until its next `drop`.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.address, self._size = nbytes, 0, round_up(max(nbytes, 1), mmap.PAGESIZE)
        with _lock:
            self._move_to_new_extent()

    def drop(self) -> None:
        """Take its pages out of the process, and lose nothing.

        The first after a fork copies them to a new extent. Nothing may write to them meanwhile, and on a full disk it
        raises OSError and changes nothing.
        """
        with _lock:
            if self not in _shared:
                self._move_to_new_extent()
            discard(self.address, self._size)

    def _move_to_new_extent(self) -> None:
        extent = Extent(self._size, to_be_mapped=True)
        extent.fill(self._copy_to if self.address or not hasattr(os, "posix_fallocate") else self._reserve)
        self._newest = extent  # so that it outlives its mapping, even if Ctrl-C comes next
        self._map(extent, mmap.MAP_SHARED)
        _shared.add(self)

    def _reserve(self, extent: Extent) -> None:
        os.posix_fallocate(extent.descriptor, extent.position, self._size)

    def _copy_to(self, extent: Extent) -> None:
        done = 0
        while count := min(self._size - done, _PART_BYTES):
            part = ctypes.string_at(self.address + done, count) if self.address else bytes(count)
            done += os.pwrite(extent.descriptor, part, extent.position + done)

    def _map(self, extent: Extent, flags: int) -> None:
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, flags | (_MAP_FIXED if self.address else 0)
        address = _libc.mmap(self.address, self._size, access, flags, extent.descriptor, extent.position)
        if address == _MAP_FAILED:
            raise extent.failure("map", OSError(code := ctypes.get_errno(), os.strerror(code)))
        self.address, self._extent = address, extent

    def __del__(self) -> None:
        if self.address and not sys.is_finalizing():  # when other finalizers may still read it
            _libc.munmap(self.address, self._size)


def _stop_sharing() -> None:
    """The file keeps the contents as of the fork, and both processes copy a page when they write to it."""
    for mapped in list(_shared):
        _shared.remove(mapped)
        mapped._map(mapped._extent, mmap.MAP_PRIVATE | NO_RESERVE)


before_fork.append(_stop_sharing)
os.register_at_fork(after_in_child=_stop_sharing)  # in case Ctrl-C cut that short
