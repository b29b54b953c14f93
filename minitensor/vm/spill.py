"""Where values go when they leave their device, and the setting for that."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from minitensor.base import launchers
from minitensor.base.forking import fork_safe
from minitensor.base.paths import StrPath
from minitensor.memory import available, spill_file, spill_folder
from minitensor.memory.sizes import parse_bytes
from minitensor.vm.backing import HostBacking, SpillBacking


class _HostShare:
    """The pinned memory that holds values of GPUs. It counts live backings alone, so that choices repeat."""

    def __init__(self) -> None:
        self.limit: int | None = None  # until it is first needed, the default
        self._live = 0
        self._freed: deque[int] = deque()
        self._lock = fork_safe(threading.RLock())

    def new_backing(self, nbytes: int, pinned: Callable[[int], HostBacking]) -> HostBacking | SpillBacking:
        with self._lock:
            if (limit := self.limit) is None:
                limit = self.limit = available.mappable() // (2 * launchers.place().local_size)
            while self._freed:
                self._live -= self._freed.popleft()
            if self._live + nbytes > limit:
                return SpillBacking(nbytes)
            backing = pinned(nbytes)
            backing.when_freed(partial(self._freed.append, nbytes))
            self._live += nbytes
            return backing


host_share = _HostShare()


def set_spill(folder: StrPath | None = None, *, page_cache: bool = True, host_limit: int | str | None = None) -> None:
    """Set where values go from now on, when they leave their device. What is left out goes back to its default.

    The spill file lies in `folder`, or else in MINITENSOR_SPILL_DIR, or else in a temporary folder that is on a disk.
    Without `page_cache` it bypasses the system's cache. The values of GPUs take up to `host_limit` of pinned memory, by
    default half of what is free, and the rest go to the file.
    """
    if not isinstance(page_cache, bool):
        raise TypeError(f"set_spill: page_cache must be True or False, not {type(page_cache).__name__}")
    limit = None if host_limit is None else parse_bytes("set_spill", host_limit)
    spill_file.configure(None if folder is None else _checked(folder), page_cache)
    host_share.limit = limit


def _checked(folder: StrPath) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"set_spill: folder must be a path, not {type(folder).__name__}")
    if not (name := os.fsdecode(folder)):
        raise ValueError("set_spill: the folder's name is empty; None is the default folder")
    try:
        spill_folder.open_in(path := os.path.abspath(name)).close()
    except OSError as error:
        raise OSError(error.errno, f"set_spill: cannot make a file in {name!r}: {error.strerror}") from None
    return path
