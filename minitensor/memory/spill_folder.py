"""The folder of the spill file. Unless the user names one, it is on a disk: to spill to memory would free none."""

import ctypes
import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from minitensor_kernels import cache

VARIABLE = "MINITENSOR_SPILL_DIR"

_IN_MEMORY = 0x01021994, 0x858458F6  # statfs's numbers for tmpfs and ramfs
_libc = ctypes.CDLL(None)


def open_in(folder: str) -> IO[bytes]:
    """A file with no name, which the system removes however the process ends."""
    return tempfile.TemporaryFile(prefix="minitensor-", dir=folder, buffering=0)


def open_file(chosen: str | None) -> tuple[IO[bytes], str]:
    """A nameless file, and its folder."""
    if folder := chosen or os.environ.get(VARIABLE):
        try:
            return open_in(folder), folder
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder) from None
    faults = {}
    for folder in _candidates():
        try:
            stream = open_in(folder)
        except OSError as error:
            faults[folder] = error.strerror
            continue
        if not _is_in_memory(folder):
            return stream, folder
        stream.close()
        faults[folder] = "it is in memory"
    tried = ", ".join(f"'{folder}' ({fault})" for folder, fault in faults.items())
    raise OSError(errno.ENODEV, f"there is no folder on a disk among {tried}")


def _candidates() -> Iterator[str]:
    with suppress(OSError):
        yield tempfile.gettempdir()
    yield "/var/tmp"
    with suppress(OSError):
        cache.folder().mkdir(parents=True, exist_ok=True)
    yield str(cache.folder())


def _is_in_memory(folder: str) -> bool:
    status = (ctypes.c_ulong * 32)()  # a `struct statfs`, which begins with the type
    return sys.platform == "linux" and not _libc.statfs(os.fsencode(folder), status) and status[0] in _IN_MEMORY
