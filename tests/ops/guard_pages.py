"""An allocator for tests, whose every piece lies flush against a page that nothing may touch."""

import ctypes
import mmap

from minitensor.memory import host
from minitensor_kernels.layout import round_up

_PAGE, _NO_ACCESS = mmap.PAGESIZE, 0
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class GuardedPiece:
    pool = None  # of an allocator

    def __init__(self, size, side):
        room = round_up(size, _PAGE)
        self.mapping, self.size = mmap.mmap(-1, room + 2 * _PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), size
        first = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping)) + _PAGE
        for page in (first - _PAGE, first + room):
            assert _protect(page, _PAGE, _NO_ACCESS) == 0
        self.address = {"start": first, "end": first + room - size}[side]

    @staticmethod
    def release(piece):
        piece.mapping.close()


def install(side):
    """From now on, one byte past the "end" of a piece, or before its "start", is a segmentation fault."""
    host.allocator.allocate = lambda size: GuardedPiece(size, side)
