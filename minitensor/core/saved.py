"""Tensors that backward will need. This is the one place that notices later writes, and that calls the hooks."""

from __future__ import annotations

import math
import weakref
from typing import Any

from minitensor.base import mode
from minitensor.base.mode import SavedTensorHooks
from minitensor.base.spec import Spec
from minitensor.core.node import Edge, Node
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap

_new = object.__new__
_IN_A_HOOK = {"grad_enabled": False, "autocast": None, "saved_hooks": None, "region": None}


class Saved:
    """`origin` is the tensor's edge. For an output of the saving node it is only the output's number: no cycle."""

    __slots__ = ("offset", "origin", "spec", "storage", "version")

    def __init__(self, tensor: Tensor, origin: Edge | int | None) -> None:
        self.spec, self.storage, self.offset, self.origin = tensor._spec, tensor._storage, tensor._offset, origin
        self.version = self.storage.version

    def unpack(self, node: Node, label: str) -> Tensor:
        if self.storage.version != self.version:
            raise self._modified(self.storage, node, label)
        tensor = _new(Tensor)  # `wrap`, without the cost of a call
        tensor._spec, tensor._storage, tensor._offset = self.spec, self.storage, self.offset
        tensor._edge = (node, self.origin) if type(self.origin) is int else self.origin  # type: ignore[assignment]
        tensor._view = tensor._grad = None
        return tensor

    def _modified(self, storage: Storage, node: Node, label: str) -> RuntimeError:
        return RuntimeError(
            f"{node.name()} needs {node.describe(label)}, a {self.spec} tensor that has been modified by an "
            f"inplace operation: it was saved at version {self.version} and is now at {storage.version}. "
            "Change a clone() instead."
        )


class Packed(Saved):
    """Keeps what a pack hook made of a tensor, and only watches the storage.

    If the hook's result shares the tensor's memory, it keeps the storage alive, and a write is seen. If the storage is
    gone, the result was a copy.
    """

    __slots__ = ("packed", "unpack_hook", "watched")

    def __init__(self, tensor: Tensor, origin: Edge | int | None, hooks: SavedTensorHooks) -> None:
        self.spec, self.origin, self.version = tensor._spec, origin, tensor._storage.version
        self.watched, self.unpack_hook = weakref.ref(tensor._storage), hooks.unpack
        with mode.using(**_IN_A_HOOK):
            packed = hooks.pack(tensor)
        # The tensor itself would lead back to the node that saves it.
        self.packed: Any = wrap(tensor._spec, tensor._storage, tensor._offset) if packed is tensor else packed

    def unpack(self, node: Node, label: str) -> Tensor:
        if (storage := self.watched()) is not None and storage.version != self.version:
            raise self._modified(storage, node, label)
        with mode.using(**_IN_A_HOOK):
            given = self.unpack_hook(self.packed)
        if not isinstance(given, Tensor) or given._spec.like() is not self.spec.like():
            found = f"{given._spec} on {given.device}" if isinstance(given, Tensor) else type(given).__name__
            raise RuntimeError(
                f"{node.name()} needs {node.describe(label)}, a {self.spec} tensor on {self.spec.device}, "
                f"but the unpack hook returned {found}"
            )
        if given._spec is not self.spec and (order := _order_of(self.spec)) != _order_of(given._spec):
            # The order of a sum can depend on it, and hooks are to change no bit.
            with mode.using(**_IN_A_HOOK):
                given = given.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
        return Saved(given, self.origin).unpack(node, label)


def _order_of(spec: Spec) -> list[int]:
    """The dimensions from the outermost in memory. Those that lead to no other element come first."""
    return sorted(range(spec.ndim), key=lambda dim: -(spec.strides[dim] * (spec.shape[dim] > 1) or math.inf))


def save(tensor: Tensor, origin: Edge | int | None, hooks: SavedTensorHooks | None) -> Saved:
    return Saved(tensor, origin) if hooks is None else Packed(tensor, origin, hooks)
