"""How much more main memory this process can take, before the system refuses it, swaps or kills it."""

import mmap
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_USUAL_MARGIN = 256 << 20


class _Version(NamedTuple):
    """What a version of cgroups calls things. All but `folder` are files, or lines of `memory.stat`."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # which the system takes back when it must. Files in tmpfs are not among it


_V1 = _Version(
    "memory",
    ("memory.limit_in_bytes", "hierarchical_memory_limit"),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Version("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def memory() -> int:
    """What the machine and each container around this process have free. The page cache counts as free."""
    return max(min([_on_the_machine(), *_in_containers()]), 0)


def mappable() -> int:
    """The same, or less under `ulimit -v`."""
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return memory()
    return max(min(memory(), limit - 1024 * _table(_PROC / "self/status").get("VmSize", 0)), 0)


def less_margin(free: int) -> int:
    """Leave an eighth for the rest of the process: at least 256 MiB, but no more than half."""
    return free - min(max(free // 8, _USUAL_MARGIN), free // 2)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):?[ \t]+(\d+)", _text(path), re.MULTILINE)}


def _on_the_machine() -> int:
    if (kibibytes := _table(_PROC / "meminfo").get("MemAvailable")) is None:  # only Linux tells
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    return 1024 * kibibytes


def _in_containers() -> Iterator[int]:
    """For this process's cgroups and all above them. A container may see only its own, as the root."""
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _text(_PROC / "self/cgroup"), re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            version = _V1 if controllers else _V2
            for level in (PurePosixPath(group), *PurePosixPath(group).parents):
                yield from _under_limits(_CGROUPS / version.folder / level, version)


def _under_limits(group: Path, version: _Version) -> list[int]:
    figures = _table(group / "memory.stat")
    for name in (*version.limits, version.usage):
        if (text := _text(group / name)).isdecimal():  # with no limit, it is "max"
            figures[name] = int(text)
    used = max(figures.get(version.usage, 0) - sum(figures.get(name, 0) for name in version.page_cache), 0)
    return [figures[name] - used for name in version.limits if name in figures]
