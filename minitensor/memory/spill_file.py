"""Room in a temporary file, for bytes that leave main memory.

One file serves the whole process, so a thousand tensors need no thousand descriptors, and it closes with its last
extent. What the system's cache cannot hold goes to a second, which bypasses that cache. They are apart because a system
need not keep the two kinds of access to one file coherent.

A forked child can read what was in a file at the fork. So it starts files of its own, and its parent leaves those
extents as they are until the child has ended.
"""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from minitensor.base.forking import before_fork, fork_safe
from minitensor.memory import available, spill_folder
from minitensor.memory.disk_space import DiskSpace
from minitensor.memory.sizes import format_bytes
from minitensor_kernels.layout import round_up

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_HOW_TO_MOVE = f"choose another folder with remat.set_spill or {spill_folder.VARIABLE}"

# A byte for each fork. The hook is a built-in function, which Ctrl-C cannot cut short. It runs before the lock is free.
_forks = bytearray()
os.register_at_fork(after_in_parent=partial(_forks.append, 0))
_lock = fork_safe(threading.RLock())


class _Piece(NamedTuple):
    start: int
    size: int


class _Readers:
    """The children of some forks, and the pieces that they can read. Each has a copy of `_theirs` while it can."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self.pieces: set[_Piece] = set()
        self.forks_before = len(_forks)

    def admit_no_more(self, pieces: set[_Piece]) -> None:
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
    def __init__(self, chosen_folder: str | None) -> None:
        self.stream, self.folder = spill_folder.open_file(chosen_folder)
        weakref.finalize(self, self.stream.close).atexit = False
        self.released: deque[_Piece] = deque()
        self.live_bytes, self._space = 0, DiskSpace(self.stream.fileno())
        self._process, self._is_busy = os.getpid(), False
        self._live: set[_Piece] = set()
        self._lingering: set[_Piece] = set()  # released, but a child may still read them
        self._readers: list[_Readers] = []
        self._next_readers: _Readers | None = None

    @property
    def is_usable(self) -> bool:
        # The garbage collector may close it before the extents that it finds with it are released.
        return not self._is_busy and self.is_ours and not self.stream.closed

    @property
    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def take(self, size: int) -> _Piece:
        self._is_busy = True  # if this is cut short, the flag stays, and a new file takes over
        self.live_bytes += size
        self._live.add(piece := _Piece(self._space.take(size, self.live_bytes), size))
        self._is_busy = False
        return piece

    def expect_readers(self) -> None:
        self.collect()
        if self.is_usable:
            self._is_busy = True
            self._next_readers = self._next_readers or _Readers()
            self._is_busy = False

    def collect(self) -> None:
        if not (self.released or self._readers or self._next_readers) or not self.is_usable:
            return
        self._is_busy = True
        if self._next_readers and self._next_readers.forks_before < len(_forks):
            self._next_readers.admit_no_more(self._live.copy())
            self._readers.append(self._next_readers)
            self._next_readers = None
        unwanted = [self.released.popleft() for _ in range(len(self.released))]
        self._live.difference_update(unwanted)
        self.live_bytes -= sum(piece.size for piece in unwanted)
        for readers in [readers for readers in self._readers if readers.are_gone]:
            self._readers.remove(readers)
            unwanted += readers.pieces & self._lingering
            self._lingering -= readers.pieces
        for piece in unwanted:
            if any(piece in readers.pieces for readers in self._readers):
                self._lingering.add(piece)
            else:
                self._space.free(*piece)
        if self in _files.current.values():
            self._space.trim(self.live_bytes)
        else:
            self._space.give_back()
        self._is_busy = False

    def give_back(self) -> bool:
        self.collect()
        if not self.is_usable:
            return False
        self._is_busy = True
        had_any = self._space.give_back()
        self._is_busy = False
        return had_any


def _bypass_cache(descriptor: int) -> None:
    """If the file system can, for blocks of a page. The file is empty."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        with mmap.mmap(-1, mmap.PAGESIZE) as page:
            os.pwritev(descriptor, [page], 0)
    except OSError:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


class _Files:
    def __init__(self) -> None:
        self.folder: str | None = None
        self.uses_cache, self._cache_bytes = True, 0
        self.all: weakref.WeakSet[_File] = weakref.WeakSet()
        # Those that new extents go to, by whether they bypass the cache.
        self.current: weakref.WeakValueDictionary[bool, _File] = weakref.WeakValueDictionary()

    def bypasses(self, size: int) -> bool:
        """Whether these bytes are past what the cache can hold. More would only push out what is about to be read."""
        if not self.uses_cache:
            return True
        if cached := self._in_use(False):
            return cached.live_bytes + size > self._cache_bytes
        if not self.current:
            self._cache_bytes = available.memory() // 2
        return size > self._cache_bytes

    def get(self, is_direct: bool) -> _File:
        if not (file := self._in_use(is_direct)):
            self.all.add(file := _File(self.folder))
            self.current[is_direct] = file
            if is_direct:
                _bypass_cache(file.stream.fileno())
        return file

    def _in_use(self, is_direct: bool) -> _File | None:
        if (file := self.current.get(is_direct)) is None or not file.is_usable:
            return None
        file.collect()
        return file


_files = _Files()


def configure(folder: str | None, uses_cache: bool) -> None:
    """For later extents. Earlier ones stay where they are."""
    with _lock:
        _files.folder, _files.uses_cache = folder, uses_cache
        _files.current.clear()
        give_back()


def give_back() -> bool:
    """Return all spare space to the disk. False if there was none."""
    with _lock:
        return any([file.give_back() for file in list(_files.all)])  # noqa: C419 (every file has to be asked)


def _expect_readers() -> None:
    for file in list(_files.all):
        file.expect_readers()


before_fork.append(_expect_readers)


class Extent:
    """Once it is filled, the bytes of a file from `position` on, for as long as this object lives.

    If `is_direct`, its descriptor may take only whole blocks. It is never so for one that is `to_be_mapped`.
    """

    def __init__(self, nbytes: int, to_be_mapped: bool = False) -> None:
        self.nbytes, self._to_be_mapped, self.folder = nbytes, to_be_mapped, ""
        with suppress(OSError):  # which `fill` meets again. A place is taken now so that it does not depend on timing
            self._place()

    def _place(self) -> None:
        self.release()
        size = round_up(max(self.nbytes, 1), mmap.PAGESIZE)
        with _lock:
            self.is_direct = not self._to_be_mapped and _files.bypasses(size)
            self._file = file = _files.get(self.is_direct)
            self._piece = file.take(size)
        self.descriptor, self.position, self.folder = file.stream.fileno(), self._piece.start, file.folder

    def fill(self, write: Callable[[Extent], object]) -> None:
        """Write some of it, or all. After an error it holds no space, and may be filled again from the start."""
        try:
            if not (hasattr(self, "_piece") and self._file.is_ours):
                self._place()
            try:
                write(self)
            except OSError as error:
                if not (error.errno in _NO_ROOM and give_back()):
                    raise
                write(self)
        except OSError as error:
            self.release()  # the traceback would keep the space
            give_back()
            raise self.failure(f"move {format_bytes(self.nbytes)} to", error) from None

    def failure(self, action: str, cause: OSError) -> OSError:
        place = f" in {folder!r}" if (folder := cause.filename or self.folder) else ""
        advice = f"free some disk space, or {_HOW_TO_MOVE}" if cause.errno in _NO_ROOM else _HOW_TO_MOVE
        return OSError(cause.errno, f"cannot {action} a temporary file{place}: {cause.strerror or cause}; {advice}")

    def release(self) -> None:
        if (piece := vars(self).pop("_piece", None)) is not None and not sys.is_finalizing():
            self._file.released.append(piece)
            if _lock.acquire(blocking=False):
                try:
                    self._file.collect()
                finally:
                    _lock.release()

    __del__ = release
