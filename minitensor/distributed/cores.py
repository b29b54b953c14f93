"""Dividing a machine's cores among its ranks. Were each to use all of them, their spinning threads would collide."""

import os
from pathlib import Path

from minitensor_kernels.cpu import allowance


def share(cores: list[int], local_rank: int, local_size: int) -> list[int]:
    return cores[local_rank * len(cores) // local_size : (local_rank + 1) * len(cores) // local_size]


def _position(core: int) -> tuple[int, ...]:
    """A key that sorts the cores of one socket together, and the hardware threads of one core."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return *(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), core
    except (OSError, ValueError):
        return 0, 0, core


def take_share(local_rank: int, local_size: int) -> None:
    """Keep this rank, and the threads and workers that it starts, to its share. What the user has chosen stands."""
    can_bind = hasattr(os, "sched_setaffinity")
    cores = allowance.open_cores()
    if can_bind and cores != os.sched_getaffinity(os.getppid()):  # the launcher has bound this rank already
        return
    ours = share(sorted(cores, key=_position), local_rank, local_size) if local_size <= len(cores) else []
    threads = allowance.requested_threads()
    if threads is None:
        threads = min(len(ours), -(-allowance.usable_cores() // local_size)) or 1
        os.environ["OMP_NUM_THREADS"] = str(threads)
    if can_bind and threads <= len(ours):
        os.sched_setaffinity(0, ours)
