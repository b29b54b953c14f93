"""Changes of a tensor's own shape and strides, which move no element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import mode
from minitensor.base.memory_formats import Format, wants_row_major
from minitensor.base.spec import integers
from minitensor.core import history
from minitensor.core.node import set_history
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.core.views import check_recordable_write, edge_of, link_of
from minitensor.ops.common.arguments import spread_or_named
from minitensor.ops.tensor import shaping, views
from minitensor.ops.tensor.creation import Shape


def _becoming(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The in-place form of a view."""
    name = f"{view.__name__}_"

    @functools.wraps(view)
    def become(self: Tensor, *args: Any, **keywords: Any) -> Tensor:
        edge, link = edge_of(self), link_of(self)
        if edge and mode.current().grad_enabled and not link:
            check_recordable_write(name, self)
        old = history.detach(self)
        old._edge, old._view = edge if edge and history.grad_fn(self) else None, link
        if mode.current().grad_enabled:
            new = view(old, *args, **keywords)
        else:  # a gradient must find its way back to the old shape
            new = mode.call_using(lambda: view(old, *args, **keywords), grad_enabled=True)
        history.set_data(self, new)
        self._view = new._view if link else None
        if old._edge:
            set_history(self, new._edge)
        return self

    become.__name__ = become.__qualname__ = name
    become.__module__, become.__doc__ = __name__, f"Make this tensor its own `{view.__name__}`."
    return become


squeeze_, unsqueeze_ = _becoming(views.squeeze), _becoming(views.unsqueeze)
t_, transpose_, swapaxes_ = _becoming(views.t), _becoming(views.transpose), _becoming(shaping.swapaxes)
as_strided_ = _becoming(views.as_strided)


def resize_(self: Tensor, *sizes: Shape, size: Sequence[int] | None = None, memory_format: Format = None) -> Tensor:
    """Give this tensor another shape, over its memory as that lies. What is added is not initialised.

    If the storage is too small, the tensor moves to a larger copy of it, and its views stay behind.
    """
    spec = require_tensor("resize_", self).like(integers("resize_", "size", spread_or_named("resize_", sizes, size)))
    wants_row_major("resize_", memory_format, spec.ndim)
    if spec.shape == self.shape:
        return self
    if self.requires_grad:
        raise RuntimeError(f"resize_: a tensor that requires grad cannot change from {self._spec} to {spec}")
    storage, offset = self._storage, self._offset
    storage.make_row_major()
    if (held := (storage.nbytes() - offset) // self.itemsize) >= spec.numel:
        resized = wrap(spec, storage, offset)
    else:
        resized = self.new_empty(spec.shape)
        if held > 0:
            resized.view(-1)[:held] = wrap(spec.like([held]), storage, offset)
    history.set_data(self, resized)
    return self


def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: Format = None) -> Tensor:
    """`resize_`, to the shape of another tensor."""
    return resize_(self, require_tensor("resize_as_", the_template, "the_template").shape, memory_format=memory_format)
