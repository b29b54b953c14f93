"""Copies of values off their device: in main memory, in the spill file, or in a file of the user's.

A backing never changes once it is written, so any number of values may share it. A value that has one is *clean*, and
dropping its bytes from the device costs nothing. A write makes the value *dirty*: it lets the backing go.
"""

from __future__ import annotations

import errno
import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

from minitensor.base.interrupts import Finalized
from minitensor.memory.sizes import format_bytes
from minitensor.memory.spill_file import Extent
from minitensor.vm import direct_io, io
from minitensor.vm.io import Span, Transfer
from minitensor.vm.storage import VmStorage

_FINE_TICK, _COARSE_TICK = 0.02, 2.0  # seconds: of a file system that keeps fractions, and of one that does not


class Backing(ABC):
    nbytes: int

    @abstractmethod
    def read(self, into: Span, start: int = 0) -> Transfer:
        """Fill a span, on the device or in main memory, with the bytes from `start` on."""

    def chunks(self, start: int, nbytes: int, size: int) -> Iterator[memoryview]:
        """Some of the bytes in main memory, `size` at a time. Each chunk lasts until the next, which is read ahead."""
        buffers = [memoryview(bytearray(min(nbytes - done, size))) for done in (0, size) if done < nbytes]

        def read(done: int) -> tuple[memoryview, Transfer]:
            chunk = buffers[done // size % 2][: nbytes - done]
            return chunk, self.read(Span.over(chunk), start + done)

        ahead = None
        for done in range(0, nbytes, size):
            chunk, transfer = ahead or read(done)
            transfer.wait()
            if done + size < nbytes:
                ahead = read(done + size)
                ahead[1].start()
            yield chunk


class HostBacking(Backing):
    """Main memory. For a GPU it is pinned, and the host may read it only after `synchronize()`."""

    def __init__(self, memory: VmStorage, synchronize: Callable[[], None] | None = None) -> None:
        self.nbytes, self._span = memory.nbytes, Span(memory.address, memory.nbytes, memory)
        self._synchronize = synchronize

    def when_freed(self, action: Callable[[], object]) -> None:
        self._finalizer = Finalized()
        self._finalizer.__del__ = action

    def write(self, source: Span) -> Transfer:
        return io.copy(self._span, source)

    def read(self, into: Span, start: int = 0) -> Transfer:
        if self._synchronize and not into.link:
            self._synchronize()
        return io.copy(into, self._span.part(start, into.nbytes))


class SpillBacking(Backing):
    """An extent of the process's temporary file."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def write(self, source: Span) -> Transfer:
        return io.to_file(partial(self._write, Extent(self.nbytes)), source)

    def _write(self, extent: Extent, source: Span, start: int) -> None:
        extent.fill(lambda _: _io_for(extent).write_at(extent.descriptor, extent.position + start, source))
        self._extent = extent

    def read(self, into: Span, start: int = 0) -> Transfer:
        return io.from_file(lambda part, done: self._read(part, start + done), into)

    def _read(self, into: Span, start: int) -> None:
        extent = self._extent
        try:
            if not _io_for(extent).read_at(extent.descriptor, extent.position + start, into):
                raise OSError(errno.EIO, "it has been cut short")
        except OSError as error:
            raise extent.failure(f"read {format_bytes(self.nbytes)} back from", error) from None


def _io_for(extent: Extent) -> ModuleType:
    return direct_io if extent.is_direct else io


class FileChangedError(OSError):
    """A file was written to while values still lay in it."""


class OpenFile:
    """A user's file, held open so that it may be renamed, replaced or removed. A write to it is told by its status."""

    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor, self._path = os.dup(descriptor), path
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        _, modified = self._status = self._read_status()
        # A write in the same tick of the file system's clock would leave the time as it is.
        tick = _FINE_TICK if modified % 10**9 else _COARSE_TICK
        if 0 <= (age := (time.time_ns() - modified) / 10**9) < tick:
            time.sleep(tick - age)

    def _read_status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, into: Span, position: int) -> None:
        try:
            is_whole = io.read_at(self._descriptor, position, into) and self._read_status() == self._status
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None
        if not is_whole:
            raise FileChangedError(
                f"'{self._path}' has been written to since it was loaded, so the tensors that were left in it are "
                "lost; write a new file and rename it, as save does, or load without mmap"
            )


class FileBacking(Backing):
    """A range of a user's file, which is never written."""

    def __init__(self, file: OpenFile, position: int, nbytes: int) -> None:
        self._file, self._position, self.nbytes = file, position, nbytes

    def read(self, into: Span, start: int = 0) -> Transfer:
        return io.from_file(lambda part, done: self._file.read(part, self._position + start + done), into)
