"""Copies of values off their device: in main memory, in the spill file, or in a file of the user's.

A backing never changes once it is written, so any number of values may share it. A value that has one is *clean*, and
dropping its bytes from the device costs nothing. A write makes the value *dirty*: it lets the backing go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial

from minitensor.memory.sizes import format_bytes
from minitensor.memory.spill_file import Extent
from minitensor.vm import io
from minitensor.vm.io import Span, Transfer
from minitensor.vm.storage import VmStorage


class Backing(ABC):
    nbytes: int

    @abstractmethod
    def read(self, into: Span, start: int = 0) -> Transfer:
        """Fill a span, on the device or in main memory, with the bytes from `start` on."""


class HostBacking(Backing):
    """Main memory, which for a GPU is pinned."""

    def __init__(self, memory: VmStorage) -> None:
        self.nbytes, self._span = memory.nbytes, Span(memory.address, memory.nbytes, memory)

    def write(self, source: Span) -> Transfer:
        return io.copy(self._span, source)

    def read(self, into: Span, start: int = 0) -> Transfer:
        return io.copy(into, self._span.part(start, into.nbytes))


class SpillBacking(Backing):
    """An extent of the process's temporary file."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def write(self, source: Span) -> Transfer:
        return io.FileTransfer(partial(self._write, source))

    def _write(self, source: Span) -> None:
        extent = None
        try:
            extent = Extent(self.nbytes)
            io.write_at(extent.descriptor, extent.position, source)
        except OSError as error:
            if extent:
                extent.release()  # the traceback would keep the space
            raise OSError(
                error.errno,
                f"cannot move {format_bytes(self.nbytes)} to a temporary file: {error.strerror}; "
                "free some disk space, or point TMPDIR at another disk",
            ) from None
        self._extent = extent

    def read(self, into: Span, start: int = 0) -> Transfer:
        return io.from_file(self._read, into, start)

    def _read(self, into: Span, start: int) -> None:
        if not io.read_at(self._extent.descriptor, self._extent.position + start, into):
            raise OSError("the temporary file that holds offloaded tensors has been cut short")
