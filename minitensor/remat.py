"""Memory budgets, and what keeping to them has cost."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from minitensor.base.devices import CPU, DeviceLike, resolve
from minitensor.base.devices import device as named
from minitensor.core.dry_run import DryRun, dry_run
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.memory.sizes import format_bytes
from minitensor.vm import offloading, runtime
from minitensor.vm.budgets import parse_size
from minitensor.vm.remat.exclusion import exclusively
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.remat.storage import RematStorage, value_of
from minitensor.vm.spill import set_spill

__all__ = [
    "DryRun",
    "Stats",
    "dry_run",
    "evict",
    "get_budget",
    "is_in_memory",
    "reset_stats",
    "set_budget",
    "set_spill",
    "stats",
]


@dataclass(frozen=True)
class Stats:
    """Sizes are in bytes. All but `live`, `recipes` and `stored` run from the start, or from `reset_stats`."""

    live: int  # in use now
    peak: int
    floor: int  # the least budget under which the same work would have run
    evictions: int  # results dropped to make room
    replays: int  # ops run again
    moves: int  # tensors shifted to close gaps
    spills: int  # tensors that gave up their room, with a copy in pinned memory or on disk
    recipes: int  # ops that are kept in case they have to be run again
    extra_seconds: float  # the estimated time of the replays, moves and transfers, but not of each op's bookkeeping
    extra_time: float  # the same, as a share of the estimated time of the program's own ops
    stored: int  # in such copies now
    bytes_written: int
    bytes_read: int
    wait_seconds: float  # that the host was measured to wait for transfers

    def __str__(self) -> str:
        return (
            f"peak {format_bytes(self.peak)}, floor {format_bytes(self.floor)}, {self.evictions} evictions, "
            f"{self.replays} replays, {self.moves} moves, {self.spills} spills, "
            f"{format_bytes(self.bytes_written)} written, {format_bytes(self.bytes_read)} read, "
            f"{self.wait_seconds:.2f} s of waiting, about {self.extra_time:.0%} extra time"
        )


def _executors(device: DeviceLike | None = None) -> list[RematExecutor]:
    return runtime.remat_executors(None if device is None else resolve(device))


def set_budget(budget: int | str | None, devices: Iterable[DeviceLike] | DeviceLike | None = None) -> None:
    """Set how many bytes each device may hold under its budget, from now on. None is as many as the device has.

    A string is a number and a unit, such as "512B", "1.5GB" or "300MiB", and both spellings mean powers of 1024. Or it
    is "auto", for what is free now, less a margin.

    With `devices`, it is the budget of those alone, and from now on all that is made on them is under it. There "cuda"
    means every GPU. Otherwise only the tensors on "+remat" devices are.
    """
    if devices is not None:
        devices = [named(x)._plain for x in ([devices] if isinstance(devices, DeviceLike) else devices)]
    runtime.set_budgets(runtime.budgets.changed(parse_size("set_budget", budget), devices), devices)


def get_budget(device: DeviceLike | None = None) -> int | None:
    """The bytes that a device may hold, or None if there is no limit. With no device, the least of any."""
    asked = [CPU, *runtime.budgets.sizes] if device is None else [resolve(device)._plain]
    return min((size for size in map(_budget_of, asked) if size is not None), default=None)


def _budget_of(where: named) -> int | None:
    size = runtime.budgets.size_for(where)
    return runtime.remat_executor(resolve(where)).budget if size == "auto" else size


def stats(device: DeviceLike | None = None) -> Stats:
    """For one device, or else for all: their counts are added up, and the sizes are the largest of any."""
    with exclusively:
        for executor in (executors := _executors(device)):
            executor.collect()
        resident_sets = [executor.residents for executor in executors]
        counts = [residents.counts for residents in resident_sets]
        extra, useful = sum(each.cost for each in counts), sum(each.useful_seconds for each in counts)
        return Stats(
            live=max((residents.used for residents in resident_sets), default=0),
            peak=max((each.peak for each in counts), default=0),
            floor=max((each.floor for each in counts), default=0),
            evictions=sum(each.evictions for each in counts),
            replays=sum(each.replays for each in counts),
            moves=sum(each.moves for each in counts),
            spills=sum(each.spills for each in counts),
            recipes=sum(residents.lineage.recipes for residents in resident_sets),
            extra_seconds=float(extra),
            extra_time=extra / useful if useful else 0.0,
            stored=sum(residents.transfers.stored for residents in resident_sets),
            bytes_written=sum(each.bytes_written for each in counts),
            bytes_read=sum(each.bytes_read for each in counts),
            wait_seconds=sum(each.wait_seconds for each in counts),
        )


def reset_stats(device: DeviceLike | None = None) -> None:
    """Zero the counts of `stats`, and start the peak again from what is held now."""
    with exclusively:
        for executor in _executors(device):
            executor.collect()
            executor.residents.counts.reset(peak=executor.residents.used, floor=executor.residents.lent)


def evict(tensor: Tensor) -> None:
    """Free a tensor's bytes, and its views', until they are next read. One that cannot be made again is spilled."""
    require_tensor("evict", tensor, "tensor")
    if isinstance(storage := tensor._storage.vm, RematStorage):
        runtime.remat_executor(tensor.device).evict(value_of(storage))
    elif not (offloading.is_offloaded(storage) and runtime.can_spill(tensor.device)):
        raise ValueError(f"evict: this tensor on {tensor.device} is under no budget; offload() works anywhere")


def is_in_memory(tensor: Tensor) -> bool:
    """Whether its bytes are on its device now: not evicted, spilled or offloaded."""
    require_tensor("is_in_memory", tensor, "tensor")
    return tensor._storage.vm.is_resident
