"""Joins rows of main memory into a batch, with no call to prepare for each pattern of their places."""

from array import array
from collections.abc import Sequence
from operator import add

from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.collecting import collect


def addresses_of(storages: Sequence[VmStorage]) -> list[int] | None:
    """For the functions below. None unless all of these keep theirs, and lie as their tensors' strides say."""
    found = [x.address for x in storages if type(x) is VmStorage and x.tag is None and type(x.address) is int]
    return found if len(found) == len(storages) else None


def join_rows(batch: VmStorage, nbytes: int, addresses: list[int], offsets: Sequence[int]) -> bool:
    """Row `i` comes from `addresses[i] + offsets[i]`."""
    return pick_rows(batch, nbytes, 0, 1, list(map(add, addresses, offsets)) if any(offsets) else addresses)


def pick_rows(batch: VmStorage, nbytes: int, start: int, step: int, indices: list[int]) -> bool:
    """Row `i` comes from `start + indices[i] * step`. False for a batch under a budget, which only ops may fill."""
    if destination := addresses_of([batch]):
        collect(destination[0], nbytes, array("q", indices), start, step)
    return bool(destination)
