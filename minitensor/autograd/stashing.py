"""The two hooks of `save_on_cpu`."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, NamedTuple

from minitensor.base.devices import CPU
from minitensor.base.spec import Spec
from minitensor.core.node import AccumulateGrad
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of, link_of
from minitensor.vm import runtime
from minitensor.vm.storage import VmStorage
from minitensor.vm.transfer import move_bytes

if TYPE_CHECKING:
    from minitensor.vm.streams import Flight, Streams

_ALIGNMENT = 16  # kernels are chosen by an offset's remainder


class _Stash:
    """A copy of part of a storage in main memory. Every saved tensor on that part shares it, there and on the way back.

    A remat device may move a storage at any time, so only copies from a plain GPU run beside the kernels.
    """

    def __init__(self, storage: Storage, start: int, end: int, earlier: weakref.ref[_Stash] | None) -> None:
        vm, version = storage.vm, storage.version
        self._device, self._tag, self.earlier = vm.device, vm.tag, earlier
        self.users, self.is_spoiled = 0, False
        self._served = 0
        self._restored: Storage | None = None
        self._arriving: Flight | None = None
        self.streams: Streams | None = None
        if vm.device.rematable:
            self._host = move_bytes(vm, start, end - start, CPU, non_blocking=True)
            return

        def check() -> None:
            self.is_spoiled = storage.version != version  # a kernel may have raced the copy

        self.streams, self._host = runtime.cuda.executor(vm.device).streams, runtime.cuda.allocate_pinned(end - start)
        self.streams.fly(self._host, vm, start, check)

    def prefetch(self) -> None:
        if self._restored is None:
            vm: VmStorage
            if self.streams:
                vm = runtime.executor_for(self._device).allocate(self._host.nbytes)
                self._arriving = self.streams.fly(vm, self._host, 0)
            else:
                vm = move_bytes(self._host, 0, self._host.nbytes, self._device, non_blocking=True)
            vm.tag = self._tag
            self._restored = Storage(vm)

    def restore(self) -> Storage:
        self.prefetch()
        storage = self._restored
        assert storage
        if self.streams and self._arriving:
            self.streams.land(self._arriving)
            if (following := self.earlier and self.earlier()) and following.streams:
                following.prefetch()
        self._arriving, self._served = None, self._served + 1
        if self._served >= self.users:
            self._restored, self._served = None, 0
        if self.is_spoiled:
            raise RuntimeError("save_on_cpu: a tensor was modified by an inplace operation after it had been saved")
        return storage


class _Stashed(NamedTuple):
    stash: _Stash
    spec: Spec
    offset: int


def _is_weight(tensor: Tensor) -> bool:
    """A parameter, another leaf that requires grad, or a view of one: it stays on the device whatever is saved."""
    base = link.base if (link := link_of(tensor)) else tensor
    return type(base) is not Tensor or (base._edge is not None and isinstance(base._edge[0], AccumulateGrad))


class Stasher:
    def __init__(self) -> None:
        self._stashes: weakref.WeakKeyDictionary[Storage, weakref.WeakValueDictionary[object, _Stash]]
        self._stashes = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[_Stash] | None = None
        self._streams: set[Streams] = set()

    def pack(self, tensor: Tensor) -> Tensor | _Stashed:
        spec, storage = tensor._spec, tensor._storage
        if spec.device is CPU or not spec.numel or _is_weight(tensor):
            return tensor
        start, end = 0, storage.vm.nbytes
        if edge_of(tensor) is None:  # it may be one batch of a whole data set
            start, end = tensor._offset - tensor._offset % _ALIGNMENT, tensor._offset + spec.extent
        known = self._stashes.setdefault(storage, weakref.WeakValueDictionary())
        key = storage.version, storage.vm.tag, start, end
        if (stash := known.get(key)) is None:
            stash = known[key] = _Stash(storage, start, end, self._latest)
            self._latest = weakref.ref(stash)
            self._streams.update(filter(None, [stash.streams]))
        stash.users += 1
        return _Stashed(stash, spec, tensor._offset - start)

    @staticmethod
    def unpack(packed: Tensor | _Stashed) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return wrap(packed.spec, packed.stash.restore(), packed.offset)

    def finish(self) -> None:
        """Free the device's side of the last copies."""
        while self._streams:
            self._streams.pop().land()
