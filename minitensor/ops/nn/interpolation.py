"""Resizing, one axis at a time: each output is a weighted sum of a few taps, which `index_select` fetches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.base.spec import integer, integers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.math.arithmetic import mul
from minitensor.ops.math.comparison import where
from minitensor.ops.math.norms import kept_wide_on_cuda
from minitensor.ops.math.weighting import weighted
from minitensor.ops.nn.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d
from minitensor.ops.nn.volume_pooling import adaptive_avg_pool3d
from minitensor.ops.tensor.creation import arange

# How many axes each mode can resize.
_AXES = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "lanczos": (2,),
    "trilinear": (3,),
}
_AVERAGES = {1: adaptive_avg_pool1d, 2: adaptive_avg_pool2d, 3: adaptive_avg_pool3d}
_IMAGE_MODES = "bilinear", "bicubic", "lanczos"  # which can antialias, and blend bytes
_REACHES = {"bicubic": 2, "lanczos": 3}  # in pixels; that of the linear modes is 1
_MOST_FRACTION_BITS = 22  # so that a sum of weighted bytes fits in int32


class _Resize(NamedTuple):
    dim: int
    old: int
    new: int
    step: float  # from one output to the next, in inputs


def _nearest(x: Tensor, axis: _Resize, is_exact: bool) -> Tensor:
    places = arange(axis.new, dtype=dtypes.float32, device=x.device)  # whose rounding settles ties as in PyTorch
    sources = ((places + 0.5) if is_exact else places) * axis.step
    return x.index_select(axis.dim, sources.long().clamp(max=axis.old - 1))


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' kernel, which has this slope at a distance of 1."""
    inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return where(distance < 1, inner, slope * (distance - 1) * (distance - 2).clamp(max=0).square())


def _lanczos(distance: Tensor) -> Tensor:
    angle = math.pi * distance
    return where(distance == 0, 1, where(distance < 3, 3 * angle.sin() * (angle / 3).sin() / angle.square(), 0))


def _weights(distances: Tensor, mode: str, antialias: bool) -> Tensor:
    if mode == "bicubic":
        return cubic(distances, -0.5 if antialias else -0.75)
    return _lanczos(distances) if mode == "lanczos" else _tent(distances)


def _taps(places: Tensor, axis: _Resize, mode: str, align_corners: bool, antialias: bool) -> tuple[Tensor, Tensor]:
    """The inputs that the outputs at these places read, and their weights. Both have a row for each tap."""
    centres = places * axis.step if align_corners and not antialias else (places + 0.5) * axis.step - 0.5
    if mode != "bicubic" and not antialias:
        centres = centres.clamp(min=0)
    stretch = max(axis.step, 1) if antialias else 1
    reach = math.ceil(_REACHES.get(mode, 1) * stretch)
    taps = centres.floor() + arange(1 - reach, reach + 1, dtype=places.dtype, device=places.device).unsqueeze(1)
    weights = _weights((taps - centres).abs() / stretch, mode, antialias)
    if antialias:  # taps beyond the edge drop out, where otherwise they repeat it
        weights = where((taps >= 0) & (taps < axis.old), weights, 0)
        weights = weights / weights.sum(0)
    return taps.long(), weights


def _total(x: Tensor, axis: _Resize, taps: Tensor, weights: Tensor, times: Callable[..., Tensor]) -> Tensor:
    rows = zip(taps.clamp(0, axis.old - 1), weights.view(*taps.shape, *[1] * (x.ndim - axis.dim - 1)), strict=True)
    terms = (times(weight, x.index_select(axis.dim, source)) for source, weight in rows)
    return sum(terms, next(terms))


def _blend(x: Tensor, axis: _Resize, *how: Any) -> Tensor:
    return _total(x, axis, *_taps(arange(axis.new, dtype=x.dtype, device=x.device), axis, *how), weighted)


def _blend_bytes(x: Tensor, axis: _Resize, mode: str, align_corners: bool, antialias: bool) -> Tensor:
    """In fixed point, with as many bits as keep the greatest weight within int16. That gives PyTorch's very bytes."""
    places = arange(axis.new, dtype=dtypes.float64, device=x.device)
    taps, weights = _taps(places, axis, mode, align_corners, antialias)
    greatest = weights.max()
    if not antialias:  # the weights of taps beyond the edge join that of the edge before they are rounded
        sources = taps.clamp(0, axis.old - 1)
        running = (weights.unsqueeze(1) * (sources.unsqueeze(1) == sources)).cumsum(0)
        weights, greatest = running[-1] * (taps == sources), running.max()
    unit = (((2**15 - 0.5) / greatest).log2().ceil() - 1).clamp(max=_MOST_FRACTION_BITS).exp2()
    total = _total(x, axis, taps, (weights * unit + 0.5 * weights.sign()).int(), mul)
    return ((total + (unit / 2).int()) >> unit.log2().int()).clamp(0, 255).to(dtypes.uint8)


def _for_each_axis(name: str, value: Any, shape: Sequence[int]) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else [value] * (len(shape) - 2)
    if len(values) != len(shape) - 2:
        raise ValueError(f"interpolate: {name} {value} does not fit the last {len(shape) - 2} sizes of {list(shape)}")
    return values


def _axes(shape: Sequence[int], size: Any, scale_factor: Any, align_corners: bool, recompute: bool) -> list[_Resize]:
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        raise ValueError(
            f"interpolate: give either size, or scale_factor and perhaps recompute_scale_factor, not size={size}, "
            f"scale_factor={scale_factor} and recompute_scale_factor={recompute}"
        )
    olds, factors = shape[2:], None if scale_factor is None else _for_each_axis("scale_factor", scale_factor, shape)
    if factors:
        news = tuple(math.floor(old * factor) for old, factor in zip(olds, factors, strict=True))
    else:
        news = integers("interpolate", "size", list(_for_each_axis("size", size, shape)))
    if min(*olds, *news) < 1:
        raise RuntimeError(f"interpolate: cannot resize {list(olds)} to {list(news)}; every size must be positive")
    if align_corners:
        steps = [(old - 1) / (new - 1) if new > 1 else 0.0 for old, new in zip(olds, news, strict=True)]
    elif factors and not recompute:
        steps = [1 / factor for factor in factors]
    else:
        steps = [old / new for old, new in zip(olds, news, strict=True)]
    return list(map(_Resize, range(2, len(shape)), olds, news, steps))


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after the first two of [N, C, ...], to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "lanczos" or "trilinear". Images of
    uint8 can be blended too, and are rounded after each axis.
    """
    shape = require_tensor("interpolate", input).shape
    if len(shape) - 2 not in _AXES.get(mode, ()):
        raise NotImplementedError(f"interpolate: there is no mode {mode!r} for an input of shape {list(shape)}")
    if align_corners is not None and mode.startswith(("nearest", "area")):
        raise ValueError(f"interpolate: mode {mode!r} takes no align_corners, got {align_corners}")
    if antialias and mode not in _IMAGE_MODES:
        raise ValueError(f"interpolate: antialias needs one of the modes {_IMAGE_MODES}, not {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate: mode 'lanczos' needs antialias=True, and takes no align_corners=True")
    axes = _axes(shape, size, scale_factor, bool(align_corners), bool(recompute_scale_factor))
    kind = kept_wide_on_cuda(input.dtype, input)
    if mode.startswith("nearest"):
        for axis in reversed(axes):
            input = _nearest(input, axis, mode == "nearest-exact")
        return input.to(kind)
    is_bytes = input.dtype is dtypes.uint8 and mode in _IMAGE_MODES
    if not is_bytes:
        floating_input("interpolate", input)
    if mode == "area":
        return _AVERAGES[len(axes)](input, [axis.new for axis in axes])
    x, blend = widen(input), _blend_bytes if is_bytes else _blend
    for axis in reversed(axes):
        is_kept = axis.old == axis.new and (axis.step == 1 or antialias or is_bytes or mode != "bicubic")
        x = x if is_kept else blend(x, axis, mode, bool(align_corners), antialias)
    return input.clone().to(kind) if x is input else x.to(kind)


def upsample(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """An older name for `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(
    input: Tensor, size: int | Sequence[int] | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """`interpolate` in mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(
    input: Tensor, size: int | Sequence[int] | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """`interpolate` in mode "bilinear", with `align_corners`."""
    return interpolate(input, size, scale_factor, "bilinear", True)


def _image_sizes(op: str, input: Tensor, factor: int) -> Sequence[int]:
    if require_tensor(op, input).ndim < 3 or integer(op, "the factor", factor) < 1:
        raise RuntimeError(
            f"{op}: expected shape [..., C, H, W] and a positive factor, got {list(input.shape)} and {factor}"
        )
    return input.shape


def _rearranged(x: Tensor, parts: Sequence[int], order: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A copy with the last three dimensions cut into parts, which are put in this order and joined again."""
    leading = x.shape[:-3]
    moved = x.reshape(math.prod(leading), *parts).permute(0, *order)
    return (moved.clone() if moved.is_contiguous() else moved.contiguous()).view(*leading, *sizes)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange [..., C * r * r, H, W] as [..., C, H * r, W * r], for a factor of r."""
    (*_, depth, height, width), r = _image_sizes("pixel_shuffle", input, upscale_factor), upscale_factor
    channels, rest = divmod(depth, r * r)
    if rest:
        raise RuntimeError(f"pixel_shuffle: {depth} channels do not form squares of side {r}")
    return _rearranged(input, (channels, r, r, height, width), (1, 4, 2, 5, 3), (channels, height * r, width * r))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Undo `pixel_shuffle`."""
    (*_, channels, height, width), r = _image_sizes("pixel_unshuffle", input, downscale_factor), downscale_factor
    if height % r or width % r:
        raise RuntimeError(f"pixel_unshuffle: images of {height} x {width} do not form squares of side {r}")
    down, along = height // r, width // r
    return _rearranged(input, (channels, down, r, along, r), (1, 3, 5, 2, 4), (channels * r * r, down, along))


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the channels of so many groups in [N, C, ...]."""
    shape, groups = require_tensor("channel_shuffle", input).shape, integer("channel_shuffle", "groups", groups)
    if len(shape) < 3 or groups < 1 or shape[1] % groups:
        raise RuntimeError(f"channel_shuffle: expected [N, C, L, ...] with C in {groups} groups, got {list(shape)}")
    x = input.reshape(shape[0], shape[1], 1, math.prod(shape[2:]))
    return _rearranged(x, (groups, shape[1] // groups, x.shape[3]), (2, 1, 3), shape[1:])
