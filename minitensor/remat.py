"""The budget of the "cpu+remat" and "cuda+remat" devices, and what keeping to it has cost."""

from __future__ import annotations

from dataclasses import dataclass

from minitensor.base import devices
from minitensor.base.devices import DeviceLike
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.memory.sizes import format_bytes, parse_bytes
from minitensor.vm import offloading, runtime
from minitensor.vm.remat.exclusion import exclusively
from minitensor.vm.remat.executor import RematExecutor, value_of
from minitensor.vm.remat.resident_set import Counts
from minitensor.vm.spill import set_spill

__all__ = ["Stats", "evict", "get_budget", "is_in_memory", "reset_stats", "set_budget", "set_spill", "stats"]


@dataclass(frozen=True)
class Stats:
    """Sizes are in bytes. All but `live` and `recipes` run from the start, or from `reset_stats`."""

    live: int  # in use now
    peak: int
    floor: int  # the least budget under which the same work would have run
    evictions: int  # results dropped to make room
    replays: int  # ops run again
    moves: int  # tensors shifted to close gaps
    spills: int  # tensors sent to pinned memory, or from the CPU to a temporary file
    recipes: int  # ops that are kept in case they have to be run again
    extra_seconds: float  # the estimated time of the replays, moves and spills
    extra_time: float  # the same, as a share of the estimated time of the program's own ops

    def __str__(self) -> str:
        return (
            f"peak {format_bytes(self.peak)}, floor {format_bytes(self.floor)}, {self.evictions} evictions, "
            f"{self.replays} replays, {self.moves} moves, {self.spills} spills, about {self.extra_time:.0%} extra time"
        )


def _executors(device: DeviceLike | None = None) -> list[RematExecutor]:
    return runtime.remat_executors(None if device is None else devices.resolve(device))


def set_budget(budget: int | str | None) -> None:
    """Set how many bytes each remat device may hold, from now on. None is as many as the device has.

    A string is a number and a unit, such as "512B", "1.5GB" or "300MiB". Both spellings mean powers of 1024.
    """
    nbytes = None if budget is None else parse_bytes("set_budget", budget)
    with exclusively:
        executors, before = _executors(), RematExecutor.budget
        for executor in executors:
            executor.check_budget(nbytes)
        try:
            _apply(executors, nbytes)
        except BaseException:  # a spill failed
            _apply(executors, before)
            raise


def _apply(executors: list[RematExecutor], budget: int | None) -> None:
    RematExecutor.budget = budget
    for executor in executors:
        executor.apply_budget()


def get_budget() -> int | None:
    """The bytes that each remat device may hold, or None if there is no limit."""
    return RematExecutor.budget


def stats(device: DeviceLike | None = None) -> Stats:
    """For one device, or else for all: their counts are added up, and the sizes are the largest of any."""
    with exclusively:
        for executor in (executors := _executors(device)):
            executor.collect()
        resident_sets = [executor.residents for executor in executors]
        counts = [residents.counts for residents in resident_sets]
        extra, useful = sum(each.extra_seconds for each in counts), sum(each.useful_seconds for each in counts)
        return Stats(
            live=max((residents.arena.used for residents in resident_sets), default=0),
            peak=max((each.peak for each in counts), default=0),
            floor=max((each.floor for each in counts), default=0),
            evictions=sum(each.evictions for each in counts),
            replays=sum(each.replays for each in counts),
            moves=sum(each.moves for each in counts),
            spills=sum(each.spills for each in counts),
            recipes=sum(residents.lineage.recipes for residents in resident_sets),
            extra_seconds=float(extra),
            extra_time=extra / useful if useful else 0.0,
        )


def reset_stats(device: DeviceLike | None = None) -> None:
    """Zero the counts of `stats`, and start the peak again from what is held now."""
    with exclusively:
        for executor in _executors(device):
            executor.collect()
            executor.residents.counts = Counts(peak=executor.residents.arena.used, floor=executor.residents.root_bytes)


def evict(tensor: Tensor) -> None:
    """Free a tensor's bytes, and its views', until they are next read. One that cannot be made again is spilled."""
    if not require_tensor("evict", tensor, "tensor").device.rematable:
        raise ValueError(f"evict: the tensor is on {tensor.device}, not on a +remat device; offload() works anywhere")
    if not offloading.is_offloaded(storage := tensor._storage.vm):
        runtime.remat_executor(tensor.device).evict(value_of(storage))


def is_in_memory(tensor: Tensor) -> bool:
    """Whether its bytes are on its device now: not evicted, spilled or offloaded."""
    require_tensor("is_in_memory", tensor, "tensor")
    return tensor._storage.vm.is_resident
