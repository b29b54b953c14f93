"""The meta device, whose tensors have shapes but no values. It counts their bytes, and compiles and runs nothing.

Its allocator hands out addresses that have no memory behind them. No storage or span ever shows one.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from minitensor.base.devices import META
from minitensor.base.forking import fork_safe
from minitensor.memory.allocator import BinAllocator
from minitensor.memory.arena import Reservation
from minitensor.vm.backing import Backing, HostBacking
from minitensor.vm.cpu import cpu_executor
from minitensor.vm.device import DeviceExecutor, Rates, Replay
from minitensor.vm.executor import Call
from minitensor.vm.io import FileAccess, Link, Span, Transfer
from minitensor.vm.storage import NoAddress, NoAddressError, VmStorage
from minitensor_kernels.plan import Launch


class NoValuesError(NoAddressError, NotImplementedError):
    """Programs written for PyTorch catch the second of these."""


class _NoValues(NoAddress):
    def __index__(self) -> int:
        raise NoValuesError(self.reason)


NO_VALUES = _NoValues(
    "a meta tensor has no values, so it cannot be read, saved, copied to another device, or given to an op whose "
    "shape depends on values. To give a module memory, use to_empty(device=...) or load_state_dict(assign=True)",
    "meta",
)


class MetaStorage(VmStorage):
    __slots__ = ()

    address = property(lambda self: NO_VALUES, lambda self, address: None)

    @property
    def is_resident(self) -> bool:
        return True

    def pin(self, write: bool = False) -> AbstractContextManager[VmStorage]:
        return nullcontext(self)

    def window(self, offset: int, nbytes: int) -> VmStorage:
        return meta_executor.storage_at(0, nbytes, self)


class Addresses:
    """A range with no end, both for the allocator's blocks and for an arena."""

    def __init__(self, address: int = 0) -> None:
        self.address, self.size, self.committed = address, 1 << 60, 0

    def acquire(self, size: int) -> int:
        self.committed += size
        return self.committed - size

    def commit(self, size: int) -> bool:
        self.committed = max(self.committed, size)
        return True

    def trim(self, size: int) -> None:
        self.committed = min(self.committed, size)


class _Void:
    """The device's link. Bytes may be sent there, and none come back."""

    def from_file(self, read: FileAccess, into: Span) -> Transfer:
        return Transfer(lambda: None)

    def to_file(self, write: FileAccess, source: Span) -> Transfer:
        raise NoValuesError(NO_VALUES.reason)

    def transfer(self, to: Span, source: Span) -> Transfer:
        if to.link is not self:
            raise NoValuesError(NO_VALUES.reason)
        return Transfer(lambda: None)


_VOID = _Void()


class _EmptyBacking(HostBacking):
    def __init__(self, nbytes: int) -> None:
        self.nbytes, self._span, self._synchronize = nbytes, Span(0, nbytes, None, _VOID), None

    def read(self, into: Span, start: int = 0) -> Transfer:
        return _VOID.transfer(into, self._span)


def _check_operands(operands: list[Any]) -> None:
    """All that is left of a launch: it refuses an offloaded tensor."""
    for x in operands:
        if isinstance(x, VmStorage) and not x.is_resident:
            operator.index(x.address)


class MetaExecutor(DeviceExecutor):
    has_values = False
    link: Link | None = _VOID

    def lower(self, call: Call) -> tuple[Launch, int]:
        return _check_operands, 0

    def join(self, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Replay:
        return _check_operands

    def rates(self) -> Rates:
        return cpu_executor.rates()

    def reserve(self) -> Reservation:
        return Addresses()

    def move(self, destination: int, source: int, nbytes: int) -> None:
        pass

    def write(self, storage: VmStorage, offset: int, data: bytes) -> None:
        pass

    def span(self, address: int, nbytes: int, owner: object = None) -> Span:
        return Span(0, nbytes, owner, _VOID)

    def host_backing(self, nbytes: int) -> HostBacking:
        return _EmptyBacking(nbytes)

    new_backing = host_backing

    def adopt(self, backing: Backing) -> VmStorage:
        return self.allocate(backing.nbytes)


meta_executor = MetaExecutor(META, BinAllocator("meta", Addresses().acquire, lambda address: None), MetaStorage)
fork_safe(meta_executor.allocator.lock)
