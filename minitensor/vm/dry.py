"""Executors that stand in for every device's own during a dry run: the real policy, with no kernels and no memory.

Their storages have real addresses, of pages that nothing has touched. So the host reads zeros there, and all the code
that copies data in and out runs as it does for real, with the same pins.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.base.spec import Spec
from minitensor.memory.allocator import BinAllocator
from minitensor.memory.arena import Reservation
from minitensor.memory.host import NO_RESERVE
from minitensor.vm import runtime
from minitensor.vm.backing import Backing
from minitensor.vm.budgets import Budgets
from minitensor.vm.device import DeviceExecutor, Rates
from minitensor.vm.executor import Call
from minitensor.vm.meta import Addresses, MetaExecutor, NoValuesError, meta_executor
from minitensor.vm.remat.counts import Counts
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.remat.storage import RematStorage
from minitensor.vm.remat.values import Value
from minitensor.vm.storage import ForeignMemory, NoAddress, VmStorage
from minitensor_kernels.plan import Launch

_NOWHERE = 1 << 61  # where an arena begins: beyond any machine's memory
_ENDED = NoAddress("this tensor was made in remat.dry_run, so it has no values; make it again", "dry")


def refuse_change(what: str) -> NoValuesError:
    return NoValuesError(
        f"dry_run: {what} would change something from before the dry run, which has been left as it was. Build the "
        "model, its optimizer and any Graph inside the function, or take a copy.deepcopy of the model there"
    )


class _Zeros:
    """A storage's `memory`, which goes with its last reference."""

    pool = None

    def __init__(self, nbytes: int) -> None:
        self._pages = mmap.mmap(-1, nbytes or 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    @staticmethod
    def release(memory: _Zeros) -> None:
        pass


class DryDevices:
    """Tells the storages of a dry run from older ones, which it may read but never change."""

    def __init__(self, lifts_budgets: bool = False) -> None:
        self.lifts_budgets = lifts_budgets  # at a call that does not fit, for a program that cannot be run twice
        self.too_small: dict[device, int | None] = {}  # the budgets that it has lifted
        self.older_bytes = 0  # of those that calls have read
        self._made: WeakSet[VmStorage] = WeakSet()
        self._stand_ins: WeakKeyDictionary[VmStorage, VmStorage] = WeakKeyDictionary()
        # One-side storages that have been pointed at other bytes: what the older ones had, and None for its own.
        self._repointed: WeakKeyDictionary[Any, VmStorage | None] = WeakKeyDictionary()
        self._bystanders = set(threading.enumerate()) - {threading.current_thread()}

    @contextmanager
    def installed(self, budgets: Budgets) -> Iterator[None]:
        def plain(like: DeviceExecutor) -> DeviceExecutor:
            return like if like is meta_executor else _DryExecutor(self, like)

        def remat(plain: DeviceExecutor, budget: int | None) -> RematExecutor:
            return (RematExecutor if plain is meta_executor else _DryRematExecutor)(plain, budget)

        try:
            with runtime.standing_in(functools.cache(plain), remat, budgets):
                yield
        finally:
            for storage, before in list(self._repointed.items()):
                if before is not None:
                    storage.point_at(before)
            for vm in list(self._made):  # a real executor must not take one that outlives the run for its own
                vm.__class__, vm.memory = VmStorage, ForeignMemory(0, vm.memory, True)
                vm.owned, vm.address = False, _ENDED

    def budget_of(self, where: device) -> int | None:
        return runtime.remat_executor(where).budget

    def counts_of(self, where: device) -> Counts:
        return runtime.remat_executor(where).residents.counts

    def claim(self, storage: VmStorage) -> VmStorage:
        self._made.add(storage)
        return storage

    def owns(self, storage: Any) -> bool:
        """Whether a one-side storage is the dry run's."""
        return self._repointed[storage] is None if storage in self._repointed else storage.vm in self._made

    def on_repointing(self, storage: Any) -> None:
        self._repointed.setdefault(storage, None if storage.vm in self._made else storage.vm)

    def operand_for(self, x: Any) -> Any:
        """An older storage is replaced by a plain one, as its own executor may have it under another budget."""
        if not isinstance(x, VmStorage) or not x.owned or x in self._made:
            return x
        if x not in self._stand_ins:
            self.older_bytes += x.nbytes
            self._stand_ins[x] = self.claim(VmStorage(_Zeros(x.nbytes), x.nbytes, True, x.tag, x.device._plain))
        return self._stand_ins[x]

    def operands_for(self, call: Call, operands: list[Any]) -> list[Any]:
        if self._bystanders and threading.current_thread() in self._bystanders:
            raise NoValuesError(f"{call.op.name}: another thread is in remat.dry_run, and no op can run until it ends")
        if any(x.owned and x not in self._made for x in operands[: 2 * call.mutates : 2]):
            raise refuse_change(call.op.name)
        return [*map(self.operand_for, operands)]


class _DryExecutor(MetaExecutor):
    """It has another device's name, rates and workspaces."""

    has_values = True  # zeros, so that whatever asks takes the same way as it does for real

    def __init__(self, devices: DryDevices, like: DeviceExecutor) -> None:
        super().__init__(like.device, BinAllocator(str(like.device), Addresses().acquire, lambda address: None))
        self.devices, self._like, self.link = devices, like, like.link and self.link

    def lower(self, call: Call) -> tuple[Launch, int]:
        return super().lower(call)[0], self._like.workspace_size(call)

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        return super().run(call, self.devices.operands_for(call, operands))

    def rates(self) -> Rates:
        return self._like.rates()

    def free_bytes(self) -> int:
        return self._like.free_bytes()

    def reserve(self) -> Reservation:
        return Addresses(_NOWHERE)

    def allocate(self, nbytes: int, tag: Spec | None = None) -> VmStorage:
        return self.devices.claim(VmStorage(_Zeros(nbytes), nbytes, True, tag, self.device))

    def storage_at(self, address: int, nbytes: int, owner: object, tag: Spec | None = None) -> VmStorage:
        if address >= _NOWHERE:  # a pin in the arena, which has pages only while it lasts
            zeros = _Zeros(nbytes)
            address, owner = zeros.address, (zeros, owner)
        return super().storage_at(address, nbytes, owner, tag)

    def on_repointing(self, storage: Any) -> None:
        self.devices.on_repointing(storage)


class _DryRematExecutor(RematExecutor):
    plain: _DryExecutor

    def _storage_of(self, value: Value, tag: Spec | None = None) -> VmStorage:
        return self.plain.devices.claim(super()._storage_of(value, tag))

    def _check_room(self, what: str, inputs: Collection[Value], outputs: int = 0, workspace: int = 0) -> None:
        try:
            super()._check_room(what, inputs, outputs, workspace)
        except OutOfMemoryError:
            if not self.plain.devices.lifts_budgets:
                raise
            self.plain.devices.too_small[self.plain.device] = self.budget
            self.residents.set_budget(None)
            super()._check_room(what, inputs, outputs, workspace)

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        return super().run(call, self.plain.devices.operands_for(call, operands))

    def hold(  # type: ignore[override]
        self, what: str, storages: Sequence[VmStorage], written: Sequence[VmStorage] = (), scratch: int = 0
    ) -> AbstractContextManager[tuple[list[VmStorage], VmStorage]]:
        return super().hold(what, [*map(self.plain.devices.operand_for, storages)], written, scratch)

    def store(self, storage: VmStorage) -> Backing:
        return super().store(self.plain.devices.operand_for(storage))

    def replace(self, storage: VmStorage, backing: Backing) -> None:
        super().replace(self.plain.devices.operand_for(storage), backing)

    def evict(self, value: Value) -> None:
        if value.piece in self.residents.arena.occupants:
            super().evict(value)

    def lend(self, storage: RematStorage) -> VmStorage:
        if self.plain.link:
            raise NoValuesError(f"dry_run: a tensor on {self.device} has no memory there to share")
        return super().lend(storage)
