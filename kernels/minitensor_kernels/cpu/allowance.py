"""How many threads this process is meant to use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def requested_threads() -> int | None:
    """`OMP_NUM_THREADS` is a list, with a number for each level of nesting, and may have spaces."""
    outermost = re.fullmatch(r"\s*\+?0*([1-9]\d*)\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return int(outermost[1]) if outermost else None


def open_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """A container may see every core, and yet be stopped whenever it has used up its quota of their time."""
    return min([len(open_cores()), *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, for this process's cgroups and all above them. A container may have only its own, as the root."""
    try:
        memberships = _MEMBERSHIPS.read_text(errors="replace")
    except OSError:
        return
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", memberships, re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (PurePosixPath(group), *PurePosixPath(group).parents):
            files = (_CGROUPS / name.parent / level / name.name for name in map(PurePosixPath, names))
            with contextlib.suppress(OSError, ValueError):  # with no limit, version 2 says "max", and version 1 says -1
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    yield quota / period
