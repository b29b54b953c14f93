"""Hooks on the tensors that are saved for backward."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from minitensor.autograd.offloading import Offloader
from minitensor.base import mode
from minitensor.base.mode import SavedTensorHooks
from minitensor.core.tensor import Tensor

__all__ = ["save_on_cpu", "saved_tensors_hooks"]

# What each open block is to restore. Kept here, one object can be entered twice, or by two threads.
_outer_hooks: ContextVar[tuple[SavedTensorHooks | None, ...]] = ContextVar("minitensor.outer_hooks", default=())


class saved_tensors_hooks:
    """A block in which `pack_hook(tensor)` is kept in place of each tensor that an op or a Function saves.

    Each time that backward needs the tensor, `unpack_hook(packed)` must return its values, with the same shape, dtype
    and device. Both run under `no_grad`. Only the innermost block applies, and only to its own thread.
    """

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        if not (callable(pack_hook) and callable(unpack_hook)):
            raise TypeError("saved_tensors_hooks: pack_hook and unpack_hook must be callable")
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        outer = mode.change(saved_hooks=SavedTensorHooks(self.pack_hook, self.unpack_hook)).saved_hooks
        _outer_hooks.set((*_outer_hooks.get(), outer))

    def __exit__(self, *exception: object) -> None:
        if blocks := _outer_hooks.get():  # a generator may end its block on a thread that never entered it
            _outer_hooks.set(blocks[:-1])
            mode.change(saved_hooks=blocks[-1])


class save_on_cpu(saved_tensors_hooks):
    """A block whose saved activations wait for backward in main memory. Weights stay where they are.

    Copies from a GPU always go to pinned memory, so the arguments change nothing. They run beside the kernels, and
    backward fetches each one a step ahead of its use.
    """

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        self._offloader = Offloader()
        super().__init__(self._offloader.pack, self._offloader.unpack)

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self._offloader.finish()
