"""Memory whose pages lie in the spill file, so that they can be dropped while its address stays good."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from minitensor.base.forking import before_fork, fork_safe
from minitensor.memory.host import NO_RESERVE, discard
from minitensor.memory.spill_file import Extent
from minitensor_kernels.layout import round_up

_MAP_FIXED, _MAP_FAILED = 0x10, -1
_PART_BYTES = 4 << 20
_SWEEP_SECONDS, _MOST_QUIET_SWEEPS = 0.005, 1000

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
        self._is_dropped = False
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
            self._is_dropped = True

    def bring_back(self) -> None:
        """Its pages are wanted again, and come back as they are touched."""
        self._is_dropped = sweeper.is_wanted = False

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


class _Sweeper:
    """Code that has been given addresses brings pages back unseen, and a library that saves a model reads them all.

    So a thread drops them again behind it, until the program goes back to its own work or nothing more is being read.
    """

    def __init__(self) -> None:
        self.is_wanted, self._quiet = False, 0
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with _lock, suppress(RuntimeError):  # the system has no thread to give
            self.is_wanted, self._quiet = True, 0
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="minitensor-sweeper", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        least, is_last = _mapped_bytes(), False
        while not is_last:
            time.sleep(_SWEEP_SECONDS)
            with _lock:
                self._quiet += 1
                if is_last := not self.is_wanted or self._quiet > _MOST_QUIET_SWEEPS:
                    self._thread = None
            least = min(least, now := _mapped_bytes())
            if is_last or now > least + _PART_BYTES:
                _sweep()
                least, self._quiet = _mapped_bytes(), 0


def _sweep() -> None:
    with _lock:
        for mapped in _shared:
            if mapped._is_dropped:
                discard(mapped.address, mapped._size)


def _mapped_bytes() -> int:
    """Of files, in this process's resident memory. Only Linux tells."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[2]) * mmap.PAGESIZE
    return 0


sweeper = _Sweeper()


def _stop_sharing() -> None:
    """The file keeps the contents as of the fork, and both processes copy a page when they write to it."""
    for mapped in list(_shared):
        _shared.remove(mapped)
        mapped._map(mapped._extent, mmap.MAP_PRIVATE | NO_RESERVE)


before_fork.append(_stop_sharing)
os.register_at_fork(after_in_child=_stop_sharing)  # in case Ctrl-C cut that short
