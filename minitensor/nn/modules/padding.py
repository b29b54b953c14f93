"""Padding as layers."""

from collections.abc import Sequence

from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.functional import pad


class _Pad(Module):
    """`padding` is one margin for every side, or (before, after) for each dimension from the last."""

    _dims: int
    _mode = "constant"
    value: float | None = None

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        margins = integers(type(self).__name__, "padding", padding)
        self.padding = margins if isinstance(padding, Sequence) else margins * 2 * self._dims

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ZeroPad1d(_Pad):
    """Pads the last dimension with zeros."""

    _dims = 1


class ZeroPad2d(_Pad):
    """Pads the last two dimensions with zeros."""

    _dims = 2


class ZeroPad3d(_Pad):
    """Pads the last three dimensions with zeros."""

    _dims = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last dimension with `value`."""

    _dims = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two dimensions with `value`."""

    _dims = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three dimensions with `value`."""

    _dims = 3


class ReflectionPad1d(_Pad):
    """Pads the last dimension with a mirror image."""

    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two dimensions with a mirror image."""

    _dims, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three dimensions with a mirror image."""

    _dims, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last dimension with copies of the edge."""

    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two dimensions with copies of the edge."""

    _dims, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three dimensions with copies of the edge."""

    _dims, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last dimension with elements from the other end."""

    _dims, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two dimensions with elements from the other end."""

    _dims, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three dimensions with elements from the other end."""

    _dims, _mode = 3, "circular"
