"""The vm-side storage, which holds bytes."""

from __future__ import annotations

import operator
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.base.devices import CPU, device
from minitensor.base.interrupts import Finalized
from minitensor.base.spec import Spec
from minitensor.memory.allocator import outside_locks

ALIGNMENT = 16  # a GPU's kernels take this for granted of a storage's address

DeleteHooks = tuple[Callable[[], object], ...]


class ForeignMemory(NamedTuple):
    """Bytes that stay valid for as long as `owner` lives."""

    address: int
    owner: object
    writable: bool


class NoAddressError(RuntimeError):
    """A tensor's bytes were asked for where they are not to be had. Nothing has been read or written."""


class NoAddress(NamedTuple):
    """Stands in for an address that is not to be had, so that any use of it is an error."""

    reason: str
    absence: str | None = None  # a word to print in place of the values, if they are not to be had either

    def __index__(self) -> int:
        raise NoAddressError(self.reason)


_RELEASED = NoAddress("this tensor's memory has been released")


class VmStorage(Finalized):
    """`memory` is the allocator's piece if `owned`, and otherwise a `ForeignMemory`.

    `tag` is None if the bytes lie as the tensors' strides say. Otherwise they lie channels-last, `tag` is their true
    layout, and every tensor on the storage is contiguous and covers all of it. Inside `vmap`, a storage of samples has
    no bytes, and its tag is its level (`core/batching.py`).
    """

    __slots__ = ("__weakref__", "address", "delete_hooks", "device", "memory", "nbytes", "owned", "tag")

    can_move = False  # whether its address holds only within a pin

    def __init__(self, memory: Any, nbytes: int, owned: bool, tag: Spec | None = None, device: device = CPU) -> None:
        self.memory = memory
        self.owned = owned
        if owned:
            self.__del__ = MethodType(memory.release, memory)
        self.delete_hooks: DeleteHooks = ()
        self.address: Any = memory.address
        self.nbytes = nbytes
        self.tag = tag
        self.device = device

    @property
    def is_resident(self) -> bool:
        """Whether its bytes are on its device now."""
        return not isinstance(self.address, NoAddress)

    @property
    def has_address(self) -> bool:
        """Whether its bytes lie at one that others may know: under a budget, only while they are lent."""
        return not isinstance(self.address, NoAddress)

    @property
    def absence(self) -> str | None:
        """In a word, why its values cannot be read now, if they cannot."""
        if mode.current().interceptor.executor:
            return "traced"
        return self.address.absence if isinstance(self.address, NoAddress) else None

    def distance_from(self, other: VmStorage) -> int | None:
        """How far its bytes begin after another's. None if the two can have no bytes in common."""
        if self is other:
            return 0
        if (self.owned and other.owned) or isinstance(self.address, NoAddress) or isinstance(other.address, NoAddress):
            return None
        return self.address - other.address

    def keep(self) -> None:
        """They are no activation, so a budget need not know how to make them again."""

    def pin(self, write: bool = False) -> AbstractContextManager[VmStorage]:
        """These bytes as a storage on a plain device, whose address holds until the block ends.

        Only with `write` may they be changed, as that lets go of their backing.
        """
        self.pin_for_life()
        return nullcontext(self)

    def lend(self) -> VmStorage:
        """These bytes as a storage on a plain device, whose address holds for as long as that lives."""
        self.pin_for_life()
        return self

    def pin_for_life(self) -> int:
        """An address that holds for as long as the storage has its bytes. A "+remat" device gives none."""
        mode.current().interceptor.side_effect()
        return operator.index(self.address)

    def data_ptr(self) -> int:
        """The same, but it need not keep them resident."""
        return self.pin_for_life()

    def window(self, offset: int, nbytes: int) -> VmStorage:
        """Some of these bytes as they lie, with no order tag."""
        is_writable = not isinstance(self.memory, ForeignMemory) or self.memory.writable
        memory = ForeignMemory(operator.index(self.address) + offset, self, is_writable)
        return VmStorage(memory, nbytes, False, None, self.device)

    def release(self) -> None:
        """Give up the bytes but stay in being. This is not destruction, so no delete hook runs."""
        memory, owned = self.memory, self.owned
        self.memory, self.owned, self.address = None, False, _RELEASED
        self.set_delete_hooks(self.delete_hooks)
        if owned:
            memory.release(memory)

    def set_delete_hooks(self, hooks: DeleteHooks) -> None:
        free = MethodType(self.memory.release, self.memory) if self.owned else _nothing
        self.delete_hooks = hooks
        self.__del__ = partial(outside_locks, partial(_destroy, hooks, free)) if hooks else free


def _nothing() -> None:
    pass


def _destroy(hooks: DeleteHooks, free: Callable[[], object]) -> None:
    for hook in hooks:
        try:
            hook()
        except Exception:  # as in any finalizer, there is no caller to tell
            traceback.print_exc()
    free()
