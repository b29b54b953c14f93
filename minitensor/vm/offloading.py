"""Storages whose bytes are parked off their device."""

from __future__ import annotations

import operator
from typing import NamedTuple

from minitensor.vm import runtime
from minitensor.vm.executor import Parked
from minitensor.vm.storage import NoAddress, VmStorage

_AWAY = NoAddress("this tensor is offloaded; call load() on it, or on its module or optimizer, before using it")


class _Offloaded(NamedTuple):
    """An offloaded storage's `memory`."""

    parked: Parked
    was_pinned: bool
    address: NoAddress = _AWAY

    @property
    def writable(self) -> bool:
        raise RuntimeError(_AWAY.reason)


def is_offloaded(storage: VmStorage) -> bool:
    return isinstance(storage.memory, _Offloaded)


def offloaded(storage: VmStorage) -> VmStorage:
    if storage.device.rematable:
        parked = runtime.remat_executor(storage.device).park(storage)
    else:
        parked = runtime.plain_executor(storage.device).park(operator.index(storage.address), storage.nbytes)
    memory = _Offloaded(parked, runtime.cuda.is_pinned(storage))
    return VmStorage(memory, storage.nbytes, False, storage.tag, storage.device)


def loaded(storage: VmStorage) -> VmStorage:
    parked, was_pinned, _ = storage.memory
    result = (runtime.cuda.allocate_pinned if was_pinned else runtime.executor_for(storage.device).allocate)(
        storage.nbytes
    )
    with result.pin() as pinned:
        parked.restore(pinned.address)
    result.tag = storage.tag
    return result
