"""PyTorch's default process group. It is the only one, and holds every rank."""

from __future__ import annotations

import importlib.util
from collections import deque
from datetime import timedelta

from minitensor.base import devices, launchers
from minitensor.distributed import communicator, membership
from minitensor.distributed.staging import Work

_BACKENDS = ("nccl", "gloo", "mpi")


class ProcessGroup:
    """What `group.WORLD` is."""

    def __init__(self, backend: str) -> None:
        self._backend, self._communicator = backend, communicator.world()
        self._under_way: deque[Work] = deque()

    def rank(self) -> int:
        """This process's number in the group."""
        return self._communicator.rank

    def size(self) -> int:
        """How many ranks the group has."""
        return self._communicator.size

    def _track(self, work: Work, async_op: bool) -> Work | None:
        """A call that waits also completes the earlier ones, so that a barrier stands for waiting on each.

        Any other completes those that need no waiting, as a `Work` that nobody asks after would keep its tensors.
        """
        self._under_way.append(work)
        while self._under_way:
            earliest = self._under_way[0]
            if async_op and (earliest is work or not (earliest._is_reported or earliest._request.has_succeeded)):
                break
            self._under_way.popleft()
            if not earliest._is_reported:
                earliest.wait()
        return work if async_op else None


class group:
    """`group.WORLD` is the group of all ranks, or None before `init_process_group`."""

    WORLD: ProcessGroup | None = None


def resolve(name: str, given: ProcessGroup | None) -> ProcessGroup:
    if group.WORLD is None:
        raise ValueError(f"{name}: there is no process group; call init_process_group first")
    if given is not None and given is not group.WORLD:
        raise ValueError(f"{name}: group must be None or group.WORLD, as there are no others, not {given!r}")
    return group.WORLD


def is_available() -> bool:
    """Whether mpi4py is installed. A job of one process works without it."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, and its group not destroyed."""
    return group.WORLD is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: devices.DeviceLike | None = None,
) -> None:
    """Join the other ranks. Whichever backend is named, MPI does the work, and needs no `init_method`.

    The launcher has fixed `rank` and `world_size`, so they are only checked. `timeout` limits each wait in a
    collective, by default to 30 minutes.
    """
    if is_initialized():
        raise ValueError("init_process_group: there is a process group already; call destroy_process_group first")
    backend = "mpi" if backend is None else str(backend).lower()
    if any(part.rpartition(":")[2] not in _BACKENDS for part in backend.split(",")):  # as in "cpu:gloo,cuda:nccl"
        raise ValueError(f"init_process_group: backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"init_process_group: timeout must be a datetime.timedelta, not {timeout!r}")
    if device_id is not None:
        devices.device(device_id)
    place = launchers.place()
    if world_size not in (-1, place.world_size) or rank not in (-1, place.rank):
        raise ValueError(
            f"init_process_group: rank={rank} and world_size={world_size} were given, but this process was started as "
            f"rank {place.rank} of {place.world_size}. Start all ranks at once, with multiprocessing.spawn on one "
            f"machine, or on any number with: {membership.LAUNCH}"
        )
    membership.require_rank()
    group.WORLD = ProcessGroup(backend)
    group.WORLD._communicator.timeout = communicator.DEFAULT_TIMEOUT if timeout is None else timeout.total_seconds()


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Finish what is under way, and end the group. A new one may follow, as MPI runs until the process exits."""
    for work in resolve("destroy_process_group", group)._under_way:
        if not work._is_reported:
            work.wait()
    _forget_group()


def _forget_group() -> None:
    group.WORLD = None


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's number in the group. `minitensor.env.get_rank` needs no group."""
    return resolve("get_rank", group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """How many ranks the group has. `minitensor.env.get_world_size` needs no group."""
    return resolve("get_world_size", group).size()


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name that `init_process_group` was given, or else "mpi"."""
    return resolve("get_backend", group)._backend
