"""Changing the device and dtype of a module's tensors in place, so that optimizers, hooks and ties all carry on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor, wrap
from minitensor.module.protocol import ModuleLike

Placement = Callable[[device], device]  # from where a tensor is, where it is to go


@dataclass(frozen=True)
class Conversion:
    place: Placement
    dtype: dtypes.dtype | None = None
    non_blocking: bool = False
    floats_only: bool = True  # whether other tensors keep their dtypes

    def destination(self, x: Tensor) -> tuple[device, dtypes.dtype]:
        is_cast = (
            x.is_floating_point() or not self.floats_only or (x.is_complex() and self.dtype and self.dtype.is_complex)
        )
        return self.place(x.device), self.dtype if self.dtype and is_cast else x.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return x.to(*self.destination(x), non_blocking=self.non_blocking)


@no_grad()
def apply_to_own(module: ModuleLike, convert: Callable[[Tensor], Tensor]) -> None:
    """As in PyTorch a buffer is replaced, so that an `_apply` that has kept the old one still has its values."""
    for parameter in module.parameters(recurse=False):
        grad = None if parameter.grad is None else convert(parameter.grad)
        if (data := convert(parameter)) is not parameter:
            parameter.data = data
        parameter.grad = grad
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        setattr(module, name, convert(buffer))


@no_grad()
def convert_in_place(tensors: Iterable[Tensor], convert: Conversion) -> None:
    """Goes one storage at a time, so that it needs little spare memory, and a second call can finish a failed one."""
    by_storage: defaultdict[object, list[Tensor]] = defaultdict(list)
    for tensor in dict.fromkeys(tensors):
        by_storage[tensor._storage, tensor.dtype].append(tensor)

    while by_storage:
        sharers = by_storage.popitem()[1]
        if convert.destination(first := sharers[0]) == (first.device, first.dtype):
            continue
        grads = [None if tensor.grad is None else convert(tensor.grad) for tensor in sharers]
        for tensor, data, grad in zip(sharers, _convert_together(sharers, convert), grads, strict=True):
            tensor.data = data
            tensor.grad = grad


def _convert_together(sharers: list[Tensor], convert: Conversion) -> list[Tensor]:
    """Copies of tensors on one storage, which overlap as the originals do."""
    first = sharers[0]
    if len(sharers) == 1:
        return [convert(first)]
    whole = convert(wrap(first._spec.like([first._storage.nbytes() // first.itemsize]), first._storage))
    return [
        wrap(whole._spec.viewed(x.shape, x.stride()), whole._storage, x.storage_offset() * whole.itemsize)
        for x in sharers
    ]
