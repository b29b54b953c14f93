"""Convolution layers."""

from collections.abc import Sequence
from typing import ClassVar

from minitensor.base import devices, dtypes
from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.nn import functional
from minitensor.nn.modules.linear import _Affine
from minitensor.ops.nn.convolution import transposed_size
from minitensor.ops.nn.images import Pair, per_axis
from minitensor_kernels.window import Axis

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


class _ConvNd(_Affine):
    _axes: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        name, kernel_size, stride = (
            type(self).__name__,
            self._each("kernel_size", kernel_size),
            self._each("stride", stride),
        )
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups={groups} must be positive, and divide in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )
        if isinstance(padding, str) and padding not in ("valid", "same"):
            raise ValueError(f"{name}: padding must be 'valid', 'same' or integers, not {padding!r}")
        if padding == "same" and max(stride) > 1:
            raise ValueError(f"{name}: padding='same' needs a stride of 1, not {stride}")
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"{name}: padding_mode must be one of {_PADDING_MODES}, not {padding_mode!r}")
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        super().__init__((first, second // groups, *kernel_size), bias, device, dtype, out_channels)
        self.output_padding = (0,) * self._axes
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, self._each("dilation", dilation)
        self.padding = padding if isinstance(padding, str) else self._each("padding", padding, 0)
        self.padding_mode = padding_mode
        self.reset_parameters()

    def _each(self, name: str, value: Pair, least: int = 1) -> tuple[int, ...]:
        """An option, with a value for each axis."""
        return per_axis(type(self).__name__, name, value, self._axes, least)

    @property
    def _reversed_padding_repeated_twice(self) -> list[int]:
        """Before and after, from the last axis to the first."""
        if isinstance(self.padding, str):
            spans = zip(self.kernel_size, self.dilation, strict=True)
            totals = [(size - 1) * gap if self.padding == "same" else 0 for size, gap in spans]
        else:
            totals = [2 * margin for margin in self.padding]
        return [margin for total in reversed(totals) for margin in (total // 2, total - total // 2)]

    def extra_repr(self) -> str:
        options = [
            ("padding", self.padding, (0,) * self._axes),
            ("dilation", self.dilation, (1,) * self._axes),
            ("output_padding", self.output_padding, (0,) * self._axes),
            ("groups", self.groups, 1),
            ("bias", self.bias is not None, True),
            ("padding_mode", self.padding_mode, "zeros"),
        ]
        unusual = "".join(f", {name}={value}" for name, value, default in options if value != default)
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}{unusual}"


class _Convolving(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses written for PyTorch call this with a weight of their own."""
        padding: Pair | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[self._axes - 1]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Convolving):
    """Convolves [N, C, L] or [C, L] sequences. `padding` may also be "valid" or "same"."""

    _axes = 1


class Conv2d(_Convolving):
    """Convolves [N, C, H, W] or [C, H, W] images. `padding` may also be "valid" or "same"."""

    _axes = 2


class Conv3d(_Convolving):
    """Convolves [N, C, D, H, W] or [C, D, H, W] volumes. `padding` may also be "valid" or "same"."""

    _axes = 3


class _ConvTransposeNd(_ConvNd):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        if padding_mode != "zeros":
            raise ValueError(f"{type(self).__name__}: padding_mode must be 'zeros', not {padding_mode!r}")
        window = kernel_size, stride, self._each("padding", padding, 0), dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)
        self.output_padding = self._each("output_padding", output_padding, 0)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        name = type(self).__name__
        shape, wanted = require_tensor(name, input).shape, integers(name, "output_size", output_size)
        if len(wanted) not in (self._axes, len(shape)) or len(shape) <= self._axes:
            raise ValueError(f"{name}: output_size {list(wanted)} does not fit an input of shape {list(shape)}")
        axes = map(Axis, self.kernel_size, self.stride, self.padding, self.dilation)
        least = list(map(transposed_size, shape[-self._axes :], axes))
        extras = [size - smallest for size, smallest in zip(wanted[-self._axes :], least, strict=True)]
        if not all(0 <= extra < step for extra, step in zip(extras, self.stride, strict=True)):
            raise ValueError(
                f"{name}: output_size {list(wanted)} must be {least}, plus less than the stride {self.stride}"
            )
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extras = self.output_padding if output_size is None else self._padding_for(input, output_size)
        spread = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)[self._axes - 1]
        return spread(input, self.weight, self.bias, self.stride, self.padding, extras, self.groups, self.dilation)


class ConvTranspose1d(_ConvTransposeNd):
    """The transpose of `Conv1d`, which a stride makes longer. A call may ask for an `output_size`."""

    _axes = 1


class ConvTranspose2d(_ConvTransposeNd):
    """The transpose of `Conv2d`, which a stride makes larger. A call may ask for an `output_size`."""

    _axes = 2


class ConvTranspose3d(_ConvTransposeNd):
    """The transpose of `Conv3d`, which a stride makes larger. A call may ask for an `output_size`."""

    _axes = 3
