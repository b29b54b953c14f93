"""Moving storages off their device and back. Tensors and their views stay as they are, and follow their storage."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from minitensor.base import mode
from minitensor.core import exchange, sharing
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.vm import offloading
from minitensor.vm.storage import VmStorage


def _storages(tensors: Iterable[Tensor], offloaded: bool) -> dict[Storage, Tensor]:
    return {x._storage: x for x in tensors if offloading.is_offloaded(x._storage.vm) is offloaded}


def _switch(moved: dict[Storage, VmStorage]) -> None:
    """The last step, once every copy has been made, so that a failure has changed nothing."""
    for storage, vm in moved.items():
        storage.point_at(vm)


def offload(tensors: Iterable[Tensor]) -> None:
    mode.side_effect("a tensor cannot be offloaded")
    storages, exported = _storages(tensors, offloaded=False), exchange.exported()
    for storage, tensor in storages.items():
        if not storage.vm.owned or storage.vm in exported:
            raise RuntimeError(
                f"offload: a {tensor._spec} tensor shares its memory with an array or another library; "
                "drop the array, or offload a clone()"
            )
        sharing.wait_for_borrowers(storage.vm)
    _switch({storage: offloading.offloaded(storage.vm) for storage in storages})


def load(tensors: Iterable[Tensor]) -> None:
    _switch({storage: offloading.loaded(storage.vm) for storage in _storages(tensors, offloaded=True)})


def is_offloaded(tensors: Iterable[Tensor]) -> bool:
    return bool(_storages(tensors, offloaded=True))


class Offloadable:
    """Something that holds tensors: a module with its parameters, gradients and buffers, or an optimizer's state."""

    def _offloadable(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def offload(self) -> Self:
        """Move its tensors' bytes to pinned memory, or from the CPU to a temporary file. All move, or none."""
        offload(self._offloadable())
        return self

    def load(self) -> Self:
        """Bring back what has been offloaded."""
        load(self._offloadable())
        return self

    def is_offloaded(self) -> bool:
        """Whether any of its tensors is offloaded."""
        return is_offloaded(self._offloadable())
