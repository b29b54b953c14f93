"""The side of a tensor that autograd sees: `requires_grad`, `grad`, `detach`, hooks and the like."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from minitensor.base import mode
from minitensor.core.node import AccumulateGrad, Edge, Hook, Node, set_history
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.core.views import edge_of, link_of


class RemovableHandle:
    """Takes a hook away again, by `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: dict[Any, Any], key: object) -> None:
        self._hooks, self.id = hooks, key

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def requires_grad(self: Tensor) -> bool:
    """Whether backward computes a gradient for this tensor."""
    return (self._edge if self._view is None else edge_of(self)) is not None


def grad_fn(self: Tensor) -> Node | None:
    """The step that computed this tensor, or None for a leaf."""
    edge = edge_of(self)
    return None if edge is None or isinstance(edge[0], AccumulateGrad) else edge[0]


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Start or stop recording what is done with a leaf tensor."""
    if not requires_grad and grad_fn(self):
        raise RuntimeError("requires_grad can be turned off only on a leaf tensor; use detach()")
    if not requires_grad:
        if self._edge:
            # Hooks wait here for the day it is turned on again, and graphs recorded so far stop filling `grad`.
            self._idle_leaf, self._edge[0].keepers, self._edge = self._edge[0], None, None
    elif edge_of(self) is None:
        if not (kind := self._spec.dtype).is_differentiable:
            raise RuntimeError(f"only floating-point tensors can require gradients, or complex ones, not {kind.name}")
        node = getattr(self, "_idle_leaf", None) or AccumulateGrad(self)
        node.specs = (self._spec,)
        node.keep_gradient(0, self)
        self._view, self._edge = None, (node, 0)
    return self


def set_grad(self: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        if require_tensor("grad", grad, "a gradient").device is not self.device:
            raise RuntimeError(f"grad: a gradient on {grad.device} does not fit a tensor on {self.device}")
        if grad._spec.like() is not self._spec.like():
            raise RuntimeError(f"grad: a {grad._spec} gradient does not fit a {self._spec} tensor")
        if grad is self:
            raise RuntimeError("grad: a tensor cannot be its own gradient")
        grad._storage.keep()
    mode.current().interceptor.set_grad(self, grad)


def detach(input: Tensor) -> Tensor:
    """A tensor on the same memory, with no history."""
    return wrap(require_tensor("detach", input), input._storage, input._offset)


def detach_(self: Tensor) -> Tensor:
    """Forget this tensor's history."""
    if link_of(self):
        raise RuntimeError("detach_: a view cannot be detached in place; use detach()")
    if grad_fn(self):
        set_history(self, None)
    return requires_grad_(self, False)


def set_data(self: Tensor, data: Tensor) -> None:
    spec, edge = require_tensor("data", data, "the new data"), edge_of(self)
    if (data._storage, spec, data._offset) != (self._storage, self._spec, self._offset):
        mode.current().interceptor.on_new_data(self)
    if edge and not spec.dtype.is_differentiable:
        raise RuntimeError(f"data: a tensor that requires grad cannot take {spec.dtype.name} data")
    if edge and isinstance(edge[0], AccumulateGrad):
        edge[0].specs = (spec,)
    data._storage.keep()  # this is how parameters and buffers get their data
    self._spec, self._storage, self._offset, self._view = spec, data._storage, data._offset, None


def _recorded_edge(op: str, tensor: Tensor) -> Edge:
    if (edge := edge_of(tensor)) is None:
        raise RuntimeError(f"{op}: the tensor does not require grad")
    return edge


def register_hook(self: Tensor, hook: Hook) -> RemovableHandle:
    """Call `hook(grad)` whenever this tensor's gradient is ready. A tensor that it returns replaces the gradient."""
    if not callable(hook):
        raise TypeError(f"register_hook: the hook must be callable, not {type(hook).__name__}")
    node, index = _recorded_edge("register_hook", self)
    if node.hooks is None:
        node.hooks = {}
    key = object()
    node.hooks[key] = index, hook
    return RemovableHandle(node.hooks, key)


def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook(self)` whenever backward has added to this leaf's `grad`. It may update the leaf, and clear that."""
    if not callable(hook):
        raise TypeError(f"register_post_accumulate_grad_hook: the hook must be callable, not {type(hook).__name__}")
    node, _ = _recorded_edge("register_post_accumulate_grad_hook", self)
    if not isinstance(node, AccumulateGrad):
        raise RuntimeError("register_post_accumulate_grad_hook: the tensor must be a leaf")
    node.post_hooks[key := object()] = hook
    return RemovableHandle(node.post_hooks, key)


def retain_grad(self: Tensor) -> None:
    """Fill `grad` in backward even though this tensor is not a leaf."""
    node, index = _recorded_edge("retain_grad", self)
    node.keep_gradient(index, self)
