"""Joins rows of main memory into a batch, with no call to prepare for each pattern of their places.

Each function copies nothing, and returns False, unless all the storages lie still and as their tensors' strides say.
"""

from array import array
from collections.abc import Sequence
from operator import add

from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.collecting import collect


def _addresses(storages: Sequence[VmStorage]) -> list[int]:
    """Of those that do."""
    return [x.address for x in storages if type(x) is VmStorage and x.tag is None and type(x.address) is int]


def join_rows(batch: VmStorage, nbytes: int, storages: Sequence[VmStorage], offsets: Sequence[int]) -> bool:
    """Row `i` comes from `offsets[i]` in `storages[i]`."""
    if len(addresses := _addresses([*storages, batch])) <= len(storages):
        return False
    destination = addresses.pop()
    collect(destination, nbytes, array("q", list(map(add, addresses, offsets)) if any(offsets) else addresses))
    return True


def pick_rows(batch: VmStorage, nbytes: int, source: VmStorage, offset: int, step: int, indices: list[int]) -> bool:
    """Row `i` comes from `offset + indices[i] * step` in the source."""
    if len(addresses := _addresses([batch, source])) < 2:
        return False
    collect(addresses[0], nbytes, array("q", indices), addresses[1] + offset, step)
    return True
