"""The disk that holds the spill file: its room, and its speed with no page cache and no library in the way."""

import fcntl
import mmap
import os
import shutil
import time
from typing import NamedTuple

from minitensor.memory import spill_folder

_CHUNK = 16 << 20


class Rates(NamedTuple):
    read: float  # bytes a second
    write: float

    def seconds(self, bytes_read, bytes_written):
        return bytes_read / self.read + bytes_written / self.write

    def __str__(self):
        return f"reads {self.read / 2**20:.0f} MiB/s, writes {self.write / 2**20:.0f} MiB/s"


def free_bytes():
    file, folder = spill_folder.open_file(None)
    file.close()
    return shutil.disk_usage(folder).free


def measure(nbytes):
    """Of writing over blocks that the file already has, as the spill file does, and then of reading them."""
    with spill_folder.open_file(None)[0] as file, mmap.mmap(-1, _CHUNK) as chunk:
        chunk.write(os.urandom(_CHUNK))
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | getattr(os, "O_DIRECT", 0))

        def rate(transfer):
            start = time.perf_counter()
            moved = sum(transfer(file.fileno(), [chunk], at) for at in range(0, nbytes, _CHUNK))
            os.fsync(file)
            return moved / (time.perf_counter() - start)

        _, write, read = map(rate, (os.pwritev, os.pwritev, os.preadv))
    return Rates(read, write)
