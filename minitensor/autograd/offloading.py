"""The two hooks of `save_on_cpu`."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from minitensor.base.devices import CPU, device
from minitensor.base.spec import Spec
from minitensor.core.node import AccumulateGrad
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of, link_of
from minitensor.vm import offloading
from minitensor.vm.io import Transfer

_ALIGNMENT = 16  # kernels are chosen by an offset's remainder


class _HostCopy:
    """Part of a storage, in main memory. Every saved tensor on that part shares it, there and on the way back."""

    def __init__(self, storage: Storage, start: int, end: int, earlier: weakref.ref[_HostCopy] | None) -> None:
        vm, version = storage.vm, storage.version
        self._device, self._tag, self._earlier = vm.device, vm.tag, earlier
        self.users, self._served, self._is_spoiled = 0, 0, False
        self._restored: Storage | None = None
        self._arriving: Transfer | None = None

        def check() -> None:
            self._is_spoiled = storage.version != version  # a kernel may have raced the copy

        self._backing, self.leaving = offloading.write_behind(vm, start, end - start, check)

    def _prefetch(self) -> Storage:
        if self._restored is None:
            vm, self._arriving = offloading.prefetch(self._backing, self._device)
            vm.tag = self._tag
            self._restored = Storage(vm)
        return self._restored

    def restore(self) -> Storage:
        storage = self._prefetch()
        if self._arriving:
            self._arriving.wait()
            if following := self._earlier and self._earlier():
                following._prefetch()
        self._arriving, self._served = None, self._served + 1
        if self._served >= self.users:
            self._restored, self._served = None, 0
        if self._is_spoiled:
            raise RuntimeError("save_on_cpu: a tensor was modified by an inplace operation after it had been saved")
        return storage


class _Packed(NamedTuple):
    copy: _HostCopy
    spec: Spec
    offset: int


def _is_weight(tensor: Tensor) -> bool:
    """A parameter, another leaf that requires grad, or a view of one: it stays on the device whatever is saved."""
    base = link.base if (link := link_of(tensor)) else tensor
    return type(base) is not Tensor or (base._edge is not None and isinstance(base._edge[0], AccumulateGrad))


class Offloader:
    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Storage, weakref.WeakValueDictionary[object, _HostCopy]]
        self._copies = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[_HostCopy] | None = None
        self._leaving: dict[device, Transfer] = {}  # the last from each; a wait for it ends those before it

    def pack(self, tensor: Tensor) -> Tensor | _Packed:
        spec, storage = tensor._spec, tensor._storage
        if spec.device is CPU or not spec.numel or _is_weight(tensor):
            return tensor
        start, end = 0, storage.vm.nbytes
        if edge_of(tensor) is None:  # it may be one batch of a whole data set
            start, end = tensor._offset - tensor._offset % _ALIGNMENT, tensor._offset + spec.extent
        known = self._copies.setdefault(storage, weakref.WeakValueDictionary())
        key = storage.version, storage.vm.tag, start, end
        if (copy := known.get(key)) is None:
            copy = known[key] = _HostCopy(storage, start, end, self._latest)
            self._latest = weakref.ref(copy)
            self._leaving[spec.device] = copy.leaving
        copy.users += 1
        return _Packed(copy, spec, tensor._offset - start)

    @staticmethod
    def unpack(packed: Tensor | _Packed) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return wrap(packed.spec, packed.copy.restore(), packed.offset)

    def finish(self) -> None:
        """Free the device's side of the last copies."""
        while self._leaving:
            self._leaving.popitem()[1].wait()
