"""The tensors that a module learns, and those that it only keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self, cast

from minitensor.base import devices, dtypes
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


class Uninitialized(Tensor):
    """A tensor of a lazy layer, which has a dtype and a device but no shape yet."""

    _to_become: ClassVar[type[Tensor]]

    @property
    def shape(self) -> NoReturn:
        raise RuntimeError(f"an {type(self).__name__} has no shape yet; first call its module on an input")

    def size(self, dim: Any = None) -> Any:
        return self.shape

    def numel(self) -> int:
        return self.shape

    def materialize(
        self, shape: Sequence[int], device: devices.DeviceLike | None = None, dtype: dtypes.dtype | None = None
    ) -> None:
        """Become an ordinary tensor of this shape, with no values yet. It stays the same object."""
        self.data = self.new_empty(shape, device=device, dtype=dtype)
        self.__class__ = self._to_become  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def _nothing(device: devices.DeviceLike | None, dtype: dtypes.dtype | None) -> Tensor:
    return Tensor(device=devices.default()).new_empty(0, device=device, dtype=dtype)


class UninitializedParameter(Uninitialized, Parameter):
    """A parameter whose shape is yet to be learned from an input. `materialize` gives it one."""

    __module__ = "minitensor.nn.parameter"
    _to_become = Parameter

    def __new__(
        cls, requires_grad: bool = True, device: devices.DeviceLike | None = None, dtype: dtypes.dtype | None = None
    ) -> Self:
        return cast(Self, _leaf_on(cls, _nothing(device, dtype), requires_grad))


class UninitializedBuffer(Uninitialized, Buffer):
    """A buffer whose shape is yet to be learned from an input. `materialize` gives it one."""

    __module__ = "minitensor.nn.parameter"
    _to_become = Buffer

    def __new__(
        cls,
        requires_grad: bool = False,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        persistent: bool = True,
    ) -> Self:
        buffer = cast(Self, _leaf_on(cls, _nothing(device, dtype), requires_grad))
        buffer.persistent = persistent
        return buffer

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Stands in for Buffer's, which takes other arguments."""


def is_lazy(param: object) -> bool:
    """Whether a parameter or a buffer has no shape yet."""
    return isinstance(param, Uninitialized)
