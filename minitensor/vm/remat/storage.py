"""What tensors see of a value under a budget."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any, Protocol

from minitensor.base import mode
from minitensor.base.interrupts import Finalized
from minitensor.vm.remat.values import Value
from minitensor.vm.storage import NoAddress, VmStorage

MOVABLE = NoAddress("a tensor on a +remat device has no lasting address; copy it to a plain device with .to()")


class Keeper(Protocol):
    """The executor. Storages and loans may end on any thread at any time, so they only join its queues."""

    released: Any
    returned: Any

    def make_root(self, value: Value) -> None: ...
    def lend(self, storage: RematStorage) -> VmStorage: ...
    def pin_for_life(self, storage: RematStorage) -> int: ...
    def data_ptr(self, storage: RematStorage) -> int: ...
    def hold(
        self, what: str, storages: Sequence[VmStorage], written: Sequence[VmStorage] = ()
    ) -> AbstractContextManager[tuple[list[VmStorage], VmStorage]]: ...


class Handle:
    """A storage's `memory`."""

    __slots__ = ("executor", "is_lent_for_life", "release", "token", "value")

    address, pool = MOVABLE, None

    def __init__(self, value: Value, executor: Keeper) -> None:
        self.value, self.executor, self.release = value, executor, executor.released.append
        self.is_lent_for_life = False
        self.token: int | None = None  # what `data_ptr` gives where the host cannot read the bytes anyway


class Loan(Finalized):
    """Owns the memory of a plain storage that stands for one under a budget, and keeps that one alive."""

    __slots__ = ()

    def __init__(self, storage: RematStorage) -> None:
        self.__del__ = MethodType(storage.memory.executor.returned.append, storage)


class RematStorage(VmStorage):
    """Its `address` is real only while it is lent, so that overlaps with the borrower's views are seen."""

    __slots__ = ()

    can_move = True

    @property
    def is_resident(self) -> bool:
        return self.memory.value.piece is not None

    def keep(self) -> None:
        self.memory.executor.make_root(self.memory.value)

    @contextmanager
    def pin(self, write: bool = False) -> Iterator[VmStorage]:
        mode.side_effect()
        with self.memory.executor.hold("a copy", [self], [self] * write) as ((pinned,), _):
            yield pinned

    def _executor_for_sharing(self) -> Keeper:
        mode.side_effect()
        if self.device.rematable:
            operator.index(MOVABLE)
        executor: Keeper = self.memory.executor
        return executor

    def lend(self) -> VmStorage:
        return self._executor_for_sharing().lend(self)

    def pin_for_life(self) -> int:
        return self._executor_for_sharing().pin_for_life(self)

    def data_ptr(self) -> int:
        return self._executor_for_sharing().data_ptr(self)


def value_of(storage: VmStorage) -> Value:
    if not storage.owned:
        operator.index(storage.address)  # which raises, and says why
    value: Value = storage.memory.value
    return value
