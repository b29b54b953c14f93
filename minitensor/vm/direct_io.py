"""Reads and writes of any span, on a descriptor that bypasses the system's cache and so takes only whole blocks.

Whole blocks go straight, if the system takes their address. All else goes by way of an aligned buffer.
"""

import ctypes
import errno
import mmap
from collections.abc import Callable, Iterator

from minitensor.vm import io
from minitensor.vm.io import Span
from minitensor_kernels.layout import round_up

_BLOCK = mmap.PAGESIZE
_BUFFER_BYTES = 4 << 20


def read_at(descriptor: int, position: int, into: Span) -> bool:
    """False if the file ends too soon."""
    done = _straight(io.read_at, descriptor, position, into)
    for start, blocks, skipped, part in _buffered(position, into, done):
        if not io.read_at(descriptor, start, blocks):
            return False
        ctypes.memmove(part.address, blocks.address + skipped, part.nbytes)
    return True


def write_at(descriptor: int, position: int, source: Span) -> None:
    """What follows in the last block is lost."""
    done = _straight(io.write_at, descriptor, position, source)
    for start, blocks, skipped, part in _buffered(position, source, done):
        if skipped:
            io.read_at(descriptor, start, blocks.part(0, _BLOCK))
        ctypes.memmove(blocks.address + skipped, part.address, part.nbytes)
        io.write_at(descriptor, start, blocks)


def _straight(move: Callable[[int, int, Span], bool | None], descriptor: int, position: int, span: Span) -> int:
    """How many of the first bytes have gone."""
    nbytes = 0 if position % _BLOCK else span.nbytes - span.nbytes % _BLOCK
    try:
        return 0 if move(descriptor, position, span.part(0, nbytes)) is False else nbytes
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):  # for its alignment, or for its kind of memory
            raise
        return 0


def _buffered(position: int, span: Span, done: int) -> Iterator[tuple[int, Span, int, Span]]:
    """For each part after `done`: where its blocks start, a buffer for them, its offset in that, and the part."""
    room = min(round_up(span.nbytes - done, _BLOCK) + _BLOCK, _BUFFER_BYTES)
    buffer = Span.over(memoryview(bytearray(room + _BLOCK)))
    while done < span.nbytes:
        skipped = (position + done) % _BLOCK
        part = span.part(done, min(span.nbytes - done, room - skipped))
        blocks = buffer.part(-buffer.address % _BLOCK, round_up(skipped + part.nbytes, _BLOCK))
        yield position + done - skipped, blocks, skipped, part
        done += part.nbytes
