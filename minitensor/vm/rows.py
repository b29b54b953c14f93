"""Joins rows of main memory into a batch, with no call to prepare for each pattern of their places."""

import operator
from array import array
from collections.abc import Iterable, Sequence

from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.collecting import collect

_address_of, _tag_of = operator.attrgetter("address"), operator.attrgetter("tag")


def lie_still(storages: Sequence[VmStorage]) -> bool:
    """Whether these storages of the CPU's keep their addresses, and lie as their tensors' strides say."""
    return set(map(type, storages)) == {VmStorage} and not any(map(_tag_of, storages))


def join_rows(batch: VmStorage, nbytes: int, storages: Sequence[VmStorage], offsets: Iterable[int]) -> None:
    """Row `i` comes from `offsets[i]` in `storages[i]`."""
    addresses = map(operator.add, map(operator.index, map(_address_of, storages)), offsets)
    collect(batch.pin_for_life(), nbytes, array("q", list(addresses)))


def pick_rows(batch: VmStorage, nbytes: int, source: VmStorage, offset: int, step: int, indices: list[int]) -> None:
    """Row `i` comes from `offset + indices[i] * step` in the source."""
    collect(batch.pin_for_life(), nbytes, array("q", indices), source.pin_for_life() + offset, step)
