"""The one-side storage, which a tensor shares with its views."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

from minitensor.base import devices, mode
from minitensor.base.devices import CPU, META, device
from minitensor.base.dtypes import uint8
from minitensor.base.forking import fork_safe
from minitensor.base.spec import Spec, make_spec
from minitensor.vm.copies import in_standard_order, row_major_copy
from minitensor.vm.runtime import executor_for, plain_executor
from minitensor.vm.storage import ALIGNMENT, VmStorage
from minitensor.vm.transfer import move_bytes

_settling = fork_safe(threading.RLock())


class Storage:
    """An identity and a count of writes. Pointing `vm` at other bytes moves every view at once."""

    __slots__ = ("__weakref__", "version", "vm")

    def __init__(self, vm: VmStorage) -> None:
        self.vm = vm
        self.version = 0

    @property
    def device(self) -> device:
        return self.vm.device

    def cpu(self) -> Storage:
        return self.to(device=devices.for_cpu(self.device))

    def cuda(self, device: devices.DeviceLike | None = None) -> Storage:
        return self.to(device=devices.for_cuda("cuda", device, self.device))

    def to(self, *, device: devices.DeviceLike) -> Storage:
        """The storage itself if it is on that device, and otherwise a copy there."""
        if (destination := devices.resolve(device)) is self.device:
            return self
        return Storage(move_bytes(in_standard_order(self.vm), 0, self.vm.nbytes, destination))

    def nbytes(self) -> int:
        return self.vm.nbytes

    def size(self) -> int:
        return self.nbytes()

    __len__ = size

    def __bool__(self) -> bool:
        return True

    def element_size(self) -> int:
        return 1

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def untyped(self) -> Storage:
        return self

    def clone(self) -> Storage:
        return self.__deepcopy__({})

    def tolist(self) -> list[int]:
        return list(self._bytes(0, self.nbytes()))

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def _bytes(self, start: int, nbytes: int) -> bytes:
        with in_standard_order(self.to(device=CPU).vm).pin() as pinned:
            return bytes(memory_of(pinned)[start : start + nbytes])

    def __getitem__(self, index: int | slice) -> int | Storage:
        try:
            chosen = range(self.nbytes())[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for a storage of {self.nbytes()} bytes") from None
        if isinstance(chosen, int):
            return self._bytes(chosen, 1)[0]
        if chosen.step != 1:
            raise RuntimeError(f"a slice of a storage must have a step of 1, not {chosen.step}")
        return self.part(chosen.start, len(chosen))

    def part(self, start: int, nbytes: int) -> Storage:
        """Some of the same bytes. Under a budget, all of them stay resident while that lives."""
        if self.device._plain is META:
            return empty_storage(nbytes, self.device)
        if self.is_cuda and start % ALIGNMENT:
            raise RuntimeError(f"a slice of a GPU's storage must start at a multiple of {ALIGNMENT} bytes, not {start}")
        return Storage(self.make_row_major().lend().window(start, nbytes))

    def data_ptr(self) -> int:
        return 0 if self.device._plain is META else self.make_row_major().data_ptr()

    def make_row_major(self) -> VmStorage:
        """Put the bytes in standard order for good, as a view or an export needs. No value changes, nor the version."""
        if type(self.vm.tag) is Spec:
            with _settling:
                self.point_at(mode.current().interceptor.reordered(self.vm, in_standard_order))
        return self.vm

    def keep(self) -> None:
        """For parameters, buffers and gradients, which are never tagged, and are no activations to a budget."""
        self.make_row_major().keep()

    def point_at(self, new: VmStorage) -> None:
        """Change to other bytes that hold the same values. The delete hooks go along."""
        plain_executor(self.device).on_repointing(self)
        with _settling:
            if hooks := self.vm.delete_hooks:
                self.vm.set_delete_hooks(())
                new.set_delete_hooks(hooks)
            self.vm = new

    def add_delete_hook(self, hook: Callable[[], object]) -> None:
        with _settling:
            self.vm.set_delete_hooks((*self.vm.delete_hooks, hook))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device._plain is META:
            return empty_storage, (self.nbytes(), self.device)
        data = self._bytes(0, self.nbytes())
        return storage_from_bytes, (data,) if self.device is CPU else (data, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        copy = Storage(row_major_copy(make_spec([self.nbytes()], uint8, self.device), in_standard_order(self.vm)))
        copy.keep()
        return copy


def memory_of(vm: VmStorage) -> memoryview:
    """The bytes of a storage in main memory, as they lie. The view keeps them alive."""
    vm = vm.lend()
    if not vm.nbytes:
        return memoryview(bytearray())
    array: Any = (ctypes.c_ubyte * vm.nbytes).from_address(vm.pin_for_life())
    array.storage = vm
    return memoryview(array).cast("B")


def empty_storage(nbytes: int, device: device = CPU) -> Storage:
    """Pickles refer to this function, so it keeps its place and name."""
    return Storage(executor_for(device).allocate(nbytes))


def storage_from_bytes(data: bytes | memoryview, device: device = CPU) -> Storage:
    """Pickles refer to this function, so it keeps its place and name."""
    storage = empty_storage(len(data))
    with storage.vm.pin(write=True) as pinned:
        memory_of(pinned)[:] = data
    return storage.to(device=device)
