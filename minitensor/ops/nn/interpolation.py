"""Resizing, and rearranging pixels into channels."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, integer, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating_input
from minitensor.ops.math.norms import kept_wide_on_cuda
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan
from minitensor_kernels.resampling import Filter

Steps = tuple[float | None, ...]  # for each axis, from one output to the next in inputs; None leaves it as it is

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
_FILTERS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}  # the others have their modes' names
_IMAGE_MODES = "bilinear", "bicubic", "lanczos"  # which can antialias, and blend bytes


def _infer(x: Spec, sizes: tuple[int, ...], *attrs: Any) -> Spec:
    return x.like((*x.shape[: -len(sizes)], *sizes))


def _kernel(
    plan: Plan, out: Buffer, x: Buffer, sizes: Sequence[int], steps: Steps, how: tuple[Any, ...], is_transposed: bool
) -> None:
    plan.resample(out, x, steps, Filter(*how), is_transposed)


def _grad(g: Tensor, specs: Sequence[Spec], steps: Steps, how: tuple[Any, ...], is_transposed: bool) -> Tensor:
    return apply(RESAMPLE, (g,), (specs[0].shape[-len(steps) :], steps, how, not is_transposed))


RESAMPLE: Op = Op(
    "resample", "x", _infer, _kernel, {"x": _grad}, attrs="sizes steps how is_transposed", order=Order.KEEP
)


def _for_each_axis(name: str, value: Any, shape: Sequence[int]) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else [value] * (len(shape) - 2)
    if len(values) != len(shape) - 2:
        raise ValueError(f"interpolate: {name} {value} does not fit the last {len(shape) - 2} sizes of {list(shape)}")
    return values


def _sizes_and_steps(
    shape: Sequence[int], size: Any, scale_factor: Any, align_corners: bool, uses_sizes: bool
) -> tuple[tuple[int, ...], list[float]]:
    olds, factors = shape[2:], None if scale_factor is None else _for_each_axis("scale_factor", scale_factor, shape)
    if factors:
        news = tuple(math.floor(old * factor) for old, factor in zip(olds, factors, strict=True))
    else:
        news = integers("interpolate", "size", list(_for_each_axis("size", size, shape)))
    if not 1 <= min(*olds, *news) <= max(*olds, *news) < 2**31:
        raise RuntimeError(
            f"interpolate: cannot resize {list(olds)} to {list(news)}; every size must be positive, and below 2**31"
        )
    if align_corners:
        return news, [(old - 1) / (new - 1) if new > 1 else 0.0 for old, new in zip(olds, news, strict=True)]
    if factors and not uses_sizes:
        return news, [1 / float(factor) for factor in factors]
    return news, [old / new for old, new in zip(olds, news, strict=True)]


@remembered
def resampling_attrs(
    shape: Sequence[int],
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute: bool | None,
    antialias: bool,
    in_fixed_point: bool,
) -> tuple[Any, ...]:
    """Bytes that are not blended in fixed point are blended as floats, and rounded at the end."""
    if len(shape) - 2 not in _AXES.get(mode, ()):
        raise NotImplementedError(f"interpolate: there is no mode {mode!r} for an input of shape {list(shape)}")
    if align_corners is not None and mode.startswith(("nearest", "area")):
        raise ValueError(f"interpolate: mode {mode!r} takes no align_corners, got {align_corners}")
    if antialias and mode not in _IMAGE_MODES:
        raise ValueError(f"interpolate: antialias needs one of the modes {_IMAGE_MODES}, not {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate: mode 'lanczos' needs antialias=True, and takes no align_corners=True")
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        raise ValueError(
            f"interpolate: give either size, or scale_factor and perhaps recompute_scale_factor, not size={size}, "
            f"scale_factor={scale_factor} and recompute_scale_factor={recompute}"
        )
    news, steps = _sizes_and_steps(shape, size, scale_factor, bool(align_corners), bool(recompute) or mode == "area")
    # As in PyTorch, only these modes heed a factor that is too near 1 to change a size.
    heeds = mode.startswith("nearest") or (mode == "bicubic" and not antialias and not in_fixed_point)
    axes = zip(shape[2:], news, steps, strict=True)
    changes = tuple(None if old == new and (step == 1 or not heeds) else step for old, new, step in axes)
    return news, changes, (_FILTERS.get(mode, mode), bool(align_corners), bool(antialias), in_fixed_point), False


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
    x = require_tensor("interpolate", input)
    is_bytes = x.dtype is dtypes.uint8 and mode in _IMAGE_MODES
    if type(scale_factor) is float and scale_factor.is_integer():  # so that the call can be remembered
        scale_factor = int(scale_factor)
    attrs = resampling_attrs(
        x.shape, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias, is_bytes
    )
    if x.dtype.is_floating_point:
        input = input if (kind := kept_wide_on_cuda(x.dtype, input)) is x.dtype else input.to(kind)
    elif not is_bytes and not mode.startswith("nearest"):
        floating_input("interpolate", input)
    return apply(RESAMPLE, (input,), attrs)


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
