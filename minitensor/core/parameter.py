"""The tensors that a module learns, and those that it only keeps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self, cast

from minitensor.base import devices, mode
from minitensor.core import history
from minitensor.core.tensor import Tensor, require_tensor, wrap


def _leaf_on(kind: type[Tensor], data: Tensor | None, requires_grad: bool) -> Tensor:
    data = Tensor(device=devices.default()) if data is None else data
    spec = require_tensor(kind.__name__, data, "data")
    data._storage.keep()
    return history.requires_grad_(wrap(spec, data._storage, data._offset, kind), requires_grad)


class Parameter(Tensor):
    """A leaf tensor on the memory of `data`. Assigned to an attribute of a module, it joins its `parameters()`."""

    __module__ = "minitensor.nn.parameter"  # as pickles name it

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        return cast(Self, _leaf_on(cls, data, requires_grad))

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Stands in for Tensor's constructor, which would replace the memory."""

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor on the memory of `data`. Assigned to an attribute of a module, it joins its `buffers()`.

    It is in the state dict too, if it is `persistent`.
    """

    __module__ = "minitensor.nn.parameter"
    persistent = True

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        return cast(Self, _leaf_on(cls, data, isinstance(data, Tensor) and history.requires_grad(data)))

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    mode.current().interceptor.on_change("zero_grad", parameters := list(parameters))
    for parameter in parameters:
        if set_to_none or parameter._grad is None:
            parameter._grad = None
        else:
            parameter._grad.detach_().zero_()
