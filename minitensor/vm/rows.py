"""Joins rows of main memory into a batch, with no call to prepare for each pattern of their places."""

from array import array

from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu.collecting import collect


def fixed_address(storage: VmStorage) -> int | None:
    """None unless it keeps its address, and lies as its tensors' strides say."""
    is_plain = type(storage) is VmStorage and storage.tag is None and type(storage.address) is int
    return storage.address if is_plain else None


def pick_rows(batch: VmStorage, nbytes: int, indices: list[int] | bytes, start: int = 0, step: int = 1) -> bool:
    """Row `i` comes from `start + indices[i] * step`. False for a batch under a budget, which only ops may fill."""
    if (destination := fixed_address(batch)) is not None:
        collect(destination, nbytes, array("q", indices), start, step)
    return destination is not None
