"""What importing minitensor does in a process that a launcher has started. It does not load MPI."""

import io
import os
import sys

from minitensor.base import devices, launchers
from minitensor.distributed import cores, ending, membership


def take_place() -> None:
    place = launchers.place()
    if place.told_by is None:
        return
    type(devices.current).gpu = devices.device("cuda", _gpu_of(place.local_rank))  # the default of every thread
    if place.told_by is launchers.PYTORCH:
        return
    os.environ.update(zip(launchers.PYTORCH, map(str, place[:4]), strict=True))
    os.environ[launchers.MACHINES] = str(place.machines)
    if place.world_size > 1 and membership.claim():
        ending.watch()
        if place.local_size > 1:
            cores.take_share(place.local_rank, place.local_size)
        # A line at a time: a killed rank cannot flush more, and less would mix with the other ranks' lines.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True, write_through=False)


def _gpu_of(local_rank: int) -> int:
    """A scheduler may show each rank only its own GPU, and a user may have ranks share GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return local_rank % len(visible.split(",")) if visible else local_rank
