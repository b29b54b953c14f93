"""Moving storages to backings and back: whole, for `offload`, and beside the kernels, for `save_on_cpu`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from minitensor.base import mode
from minitensor.base.devices import device
from minitensor.vm import runtime
from minitensor.vm.backing import Backing
from minitensor.vm.io import Span, Transfer
from minitensor.vm.storage import NoAddress, NoAddressError, VmStorage

_AWAY = NoAddress(
    "this tensor is offloaded; call load() on it, or on its module or optimizer, before using it", "offloaded"
)


class _Offloaded(NamedTuple):
    """An offloaded storage's `memory`."""

    backing: Backing
    was_pinned: bool
    address: NoAddress = _AWAY

    @property
    def writable(self) -> bool:
        raise RuntimeError(_AWAY.reason)


def is_offloaded(storage: VmStorage) -> bool:
    return isinstance(storage.memory, _Offloaded)


def require_loaded(storage: VmStorage) -> None:
    if is_offloaded(storage):
        raise NoAddressError(_AWAY.reason)


def offloaded(storage: VmStorage) -> VmStorage:
    memory = _Offloaded(runtime.executor_for(storage.device).store(storage), runtime.cuda.is_pinned(storage))
    return VmStorage(memory, storage.nbytes, False, storage.tag, storage.device)


def loaded(storage: VmStorage) -> VmStorage:
    backing, was_pinned, _ = storage.memory
    if was_pinned:
        result = runtime.cuda.allocate_pinned(storage.nbytes)
        backing.read(_span(result)).wait()
    else:
        result = runtime.executor_for(storage.device).adopt(backing)
        with result.pin(write=True):  # which reads it now, and lets the backing go
            pass
    result.tag = storage.tag
    return result


def _span(storage: VmStorage) -> Span:
    return runtime.plain_executor(storage.device).span(storage.address, storage.nbytes, storage)


def write_behind(storage: VmStorage, start: int, nbytes: int, on_done: Callable[[], None]) -> tuple[Backing, Transfer]:
    """Start a copy of some bytes to main memory. From a device whose values may move, it is done on return."""
    mode.side_effect()
    backing = runtime.plain_executor(storage.device).host_backing(nbytes)
    with storage.pin() as pinned:
        transfer = backing.write(_span(pinned).part(start, nbytes))
        if runtime.executor_for(storage.device).can_spill:
            transfer.wait()
        else:
            transfer.start(on_done)
    return backing, transfer


def prefetch(backing: Backing, where: device) -> tuple[VmStorage, Transfer | None]:
    """`adopt`, with the transfer to wait for before the storage is used, if one has been started."""
    if (executor := runtime.executor_for(where)).can_spill:
        return executor.adopt(backing), None
    storage = executor.allocate(backing.nbytes)
    return storage, backing.read(_span(storage)).start()
