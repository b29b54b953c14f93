"""Room in a temporary file, for bytes that leave main memory.

One file serves the whole process, so a thousand tensors need no thousand descriptors. It has no name, so the system
removes it however the process ends. Free space in it goes back to the disk at once, and is used again.

A forked child can read what was in the file at the fork. So it starts a file of its own, and its parent leaves those
extents as they are until the child has ended.
"""

from __future__ import annotations

import ctypes
import os
import socket
import tempfile
import threading
import weakref
from collections import deque
from functools import partial

from minitensor.base.forking import before_fork, fork_safe
from minitensor.memory.allocator import Piece, Pool
from minitensor_kernels.layout import round_up

_MOST_BYTES = 1 << 60
_PAGE = 4096
_PUNCH_HOLE = 3  # with KEEP_SIZE

_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)  # only Linux has it
if _fallocate:
    _fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

# The hook is a built-in function, which Ctrl-C cannot cut short. It runs before the lock is released.
_has_forked: set[bool] = set()
os.register_at_fork(after_in_parent=partial(_has_forked.add, True))
_lock = fork_safe(threading.RLock())


class _Readers:
    """The children of some forks, and the pieces that they can read. Each has a copy of `_theirs` while it can."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self.pieces: set[Piece] = set()

    def admit_no_more(self, pieces: set[Piece]) -> None:
        self.pieces = pieces
        self._theirs.close()

    @property
    def are_gone(self) -> bool:
        try:
            return not self._ours.recv(1)
        except BlockingIOError:
            return False

    def __del__(self) -> None:
        self._ours.close()
        self._theirs.close()


class _File:
    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile(prefix="minitensor-", buffering=0)  # noqa: SIM115 (closed with `self`)
        weakref.finalize(self, self.stream.close).atexit = False
        self._released: deque[Piece] = deque()
        self._pool = Pool(self._released.append)
        self._pool.blocks[0] = _MOST_BYTES
        self._pool.rebuild()
        self._process, self._is_busy = os.getpid(), False
        self._readers: list[_Readers] = []
        self._next_readers: _Readers | None = None
        self._lingering: set[Piece] = set()  # released, but a child may still read them

    def take(self, nbytes: int) -> Piece:
        self._is_busy = True  # if this is cut short, the flag stays, and a new file takes over
        piece = self._pool.take(round_up(max(nbytes, 1), _PAGE))
        self._is_busy = False
        assert piece
        return piece

    @property
    def is_usable(self) -> bool:
        # The garbage collector may close it before the extents that it finds with it are released.
        return not self._is_busy and self._process == os.getpid() and not self.stream.closed

    def expect_readers(self) -> None:
        if self.is_usable:
            self.collect()
            _has_forked.clear()
            self._is_busy = True
            self._next_readers = self._next_readers or _Readers()
            self._is_busy = False

    def collect(self) -> None:
        if not (self._released or self._readers or self._next_readers) or not self.is_usable:
            return
        self._is_busy = True
        if _has_forked and self._next_readers:
            self._next_readers.admit_no_more(self._pool.taken - self._lingering)
            self._readers.append(self._next_readers)
            self._next_readers = None
        unwanted = [self._released.popleft() for _ in range(len(self._released))]
        for readers in [readers for readers in self._readers if readers.are_gone]:
            self._readers.remove(readers)
            unwanted += readers.pieces & self._lingering
            self._lingering -= readers.pieces
        for piece in unwanted:
            if any(piece in readers.pieces for readers in self._readers):
                self._lingering.add(piece)
            else:
                self._free(piece)
        self._is_busy = False

    def _free(self, piece: Piece) -> None:
        start, size, descriptor = piece.address, piece.size, self.stream.fileno()
        is_last = piece.above is not None and piece.above.above is None  # only the endless free piece follows
        self._pool.put_back(piece)
        if is_last:
            os.ftruncate(descriptor, self._pool.largest(1)[0].address)
        elif _fallocate:  # a file system that has no holes refuses, and the space is only used again
            _fallocate(descriptor, _PUNCH_HOLE, start, size)


def _nothing() -> _File | None:
    return None


_current = _nothing  # a weak reference: the file closes with its last extent


def _expect_readers() -> None:
    if file := _current():
        file.expect_readers()


before_fork.append(_expect_readers)


class Extent:
    """The bytes of the file from `position` on, for as long as this object lives."""

    def __init__(self, nbytes: int) -> None:
        global _current
        with _lock:
            if (file := _current()) is None or not file.is_usable:
                _current = weakref.ref(file := _File())
            file.collect()
            self._file, self._piece = file, file.take(nbytes)
        self.descriptor, self.position = file.stream.fileno(), self._piece.address

    def release(self) -> None:
        if (piece := vars(self).pop("_piece", None)) is not None:
            piece.release(piece)
            if _lock.acquire(blocking=False):
                try:
                    self._file.collect()
                finally:
                    _lock.release()

    __del__ = release
