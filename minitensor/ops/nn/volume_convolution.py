"""Convolution in three dimensions, as one in two: planes join the batch, and taps along the depth join the channels."""

from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.base.spec import integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.common.pointwise import floats_only, same_dtype
from minitensor.ops.math.matmul import linear
from minitensor.ops.nn.convolution import (
    CONV2D,
    check_convolution,
    conv2d,
    conv_transpose2d,
    padding_of,
    transposed_sizes,
    transposed_window,
    with_bias,
)
from minitensor.ops.nn.images import Pair, batched, named, output_size, per_axis
from minitensor.ops.nn.planes import CUT_PLANES, JOIN_PLANES
from minitensor_kernels.window import Axis


def _as_images(weight: Tensor) -> Tensor:
    return weight.transpose(1, 2).flatten(1, 2)


def _check_dtype(x: Tensor, weight: Tensor) -> None:
    if same_dtype(input=x._spec, weight=weight._spec) is not dtypes.int64:
        floats_only(x._spec)


def _are_patches(window: Sequence[Axis], groups: int, padding: Pair | str) -> bool:
    """Whether the windows tile the input, as those of a vision transformer's first layer do."""
    return groups == 1 and padding != "same" and all(axis == Axis(axis.size, axis.size) for axis in window)


def _embed_patches(x: Tensor, weight: Tensor, bias: Tensor | None, counts: Sequence[int]) -> Tensor:
    cuts = list(zip(counts, weight.shape[2:], strict=True))
    for dim, (count, size) in enumerate(cuts, 2):
        x = x if x.shape[dim] == count * size else x.narrow(dim, 0, count * size)
    patches = x.reshape(*x.shape[:2], *(size for cut in cuts for size in cut)).permute(0, 2, 4, 6, 1, 3, 5, 7)
    return linear(patches.flatten(4), weight.flatten(1), bias).permute(0, 4, 1, 2, 3).contiguous()


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, [filters, channels / groups, kD, kH, kW], over volumes. `padding` may be "valid" or "same"."""
    op = "conv3d"
    require_tensor(op, input)
    shape, groups = require_tensor(op, weight, "weight").shape, integer(op, "groups", groups)
    if len(shape) != 5 or 0 in shape[2:]:
        raise RuntimeError(f"{op}: expected a weight of shape [filters, channels, kD, kH, kW], got {list(shape)}")
    strides, dilations = per_axis(op, "stride", stride, 3), per_axis(op, "dilation", dilation, 3)
    window = tuple(map(Axis, shape[2:], strides, padding_of(op, padding, strides), dilations))
    if bias is not None:
        require_tensor(op, bias, "bias")

    def convolve(x: Tensor) -> Tensor:
        x, filters, *offsets = cast_as_for(CONV2D, x, weight, *([] if bias is None else [bias]))
        offset, depth = offsets[0] if offsets else None, window[0]
        with named(op):
            _check_dtype(x, filters)
            check_convolution(x._spec, filters._spec, None if offset is None else offset._spec, groups)
            counts = x.shape[2:] if padding == "same" else output_size(x._spec, window)
        if _are_patches(window, groups, padding):
            return _embed_patches(x, filters, offset, counts)
        if padding == "same":
            depth = depth._replace(padding=(depth.span - 1) // 2)
        planes = apply(CUT_PLANES, (x,), (depth, counts[0], groups))
        margins = padding if isinstance(padding, str) else [axis.padding for axis in window[1:]]
        y = conv2d(planes, _as_images(filters), offset, strides[1:], margins, dilations[1:], groups)
        return apply(JOIN_PLANES, (y,), (Axis(1), (len(x), len(filters), *counts), 1))

    return batched(op, input, convolve, 3)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The transpose of `conv3d`, with a `weight` of shape [channels, filters / groups, kD, kH, kW]."""
    op = "conv_transpose3d"
    require_tensor(op, input)
    window, extras = transposed_window(op, 3, weight, bias, stride, padding, output_padding, groups, dilation)
    _, strides, paddings, dilations = zip(*window[1:], strict=True)

    def spread(x: Tensor) -> Tensor:
        sizes = transposed_sizes(op, x, weight, window, extras)
        x, filters = cast_as_for(CONV2D, x, weight)
        with named(op):
            _check_dtype(x, filters)
        planes = apply(CUT_PLANES, (x,), (Axis(1), x.shape[2], 1))
        y = conv_transpose2d(planes, _as_images(filters), None, strides, paddings, extras[1:], groups, dilations)
        shape = len(x), filters.shape[1] * int(groups), *sizes
        return with_bias(op, apply(JOIN_PLANES, (y,), (window[0], shape, int(groups))), weight, bias)

    return batched(op, input, spread, 3)
