"""Reading images and volumes between their pixels. An output is a weighted sum of taps, which `gather` fetches."""

import itertools
from collections.abc import Sequence

from minitensor.base import mode as modes
from minitensor.base.spec import integers
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.nn.interpolation import cubic
from minitensor.ops.tensor.creation import arange

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")

# Along one axis: the pixel to read, whether it is on the image if that is in doubt, and its weight unless that is 1.
_Tap = tuple[Tensor, Tensor | None, Tensor | None]


def _reflected(places: Tensor, low: float, high: float) -> Tensor:
    if low == high:
        return places * 0
    distance, span = (places - low).abs(), high - low
    rest = distance.fmod(span)
    return where((distance / span).floor().fmod(2) == 0, rest + low, span - rest + low)


def _padded(places: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """The places that stand in for those off the image. On the very edge they have no slope."""
    if padding == "zeros":
        return places
    if padding == "reflection":
        places = _reflected(places, 0, size - 1) if align_corners else _reflected(places, -0.5, size - 0.5)
    return where(places > 0, where(places < size - 1, places, size - 1), 0)


def _taps(coordinates: Tensor, size: int, mode: str, padding: str, align_corners: bool) -> list[_Tap]:
    def tap(pixel: Tensor, weight: Tensor | None) -> _Tap:
        if padding != "zeros":
            return pixel.clamp(max=size - 1).long(), None, weight
        is_inside = (pixel >= 0) & (pixel < size)
        return where(is_inside, pixel, 0).long(), is_inside, weight

    places = (coordinates + 1) * ((size - 1) / 2) if align_corners else (coordinates + 1) * (size / 2) - 0.5
    if mode == "bicubic":
        before = places.detach().floor()
        return [
            tap(_padded(before + step, size, padding, align_corners), cubic((places - before - step).abs(), -0.75))
            for step in range(-1, 3)
        ]
    places = _padded(places, size, padding, align_corners)
    if mode == "nearest":
        return [tap(places.detach().round(), None)]
    before = places.detach().floor()
    beyond = places - before
    return [tap(before, 1 - beyond), tap(before + 1, beyond)]


def _joined(outer: _Tap, inner: _Tap, size: int) -> _Tap:
    """The tap of two axes, the inner of which has this size."""
    both = [None if a is None or b is None else a * b for a, b in zip(outer[1:], inner[1:], strict=True)]
    return outer[0] * size + inner[0], both[0], both[1]


def _check_sampling(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    x, points = floating_input("grid_sample", input), floating_input("grid_sample", grid, "grid")
    for name, given, known in (("mode", mode, MODES), ("padding_mode", padding_mode, PADDINGS)):
        if given not in known:
            raise ValueError(f"grid_sample: {name} must be one of {known}, not {given!r}")
    if x.ndim not in (4, 5) or points.shape[:1] + points.shape[x.ndim - 1 :] != (x.shape[0], x.ndim - 2):
        raise RuntimeError(
            "grid_sample: expected shapes [N, C, H, W] and [N, h, w, 2], or [N, C, D, H, W] and [N, d, h, w, 3], "
            f"got {list(x.shape)} and {list(points.shape)}"
        )
    if 0 in x.shape[2:]:
        raise RuntimeError(f"grid_sample: an input of shape {list(x.shape)} has no pixels")
    if mode == "bicubic" and x.ndim == 5:
        raise RuntimeError(f"grid_sample: mode 'bicubic' takes images, not volumes of shape {list(x.shape)}")
    if x.dtype is not points.dtype and not modes.is_autocasting(x.device.type):
        raise RuntimeError(f"grid_sample: the input is {x.dtype.name}, but the grid is {points.dtype.name}")


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read [N, C, H, W] at the points (x, y) of a grid [N, h, w, 2], or a volume at points (x, y, z).

    -1 and 1 are the outer edges of the first and the last pixel, or with `align_corners` their centres. `mode` is
    "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or "reflection".
    """
    _check_sampling(input, grid, mode, padding_mode)
    (images, channels, *sizes), counts = input.shape, grid.shape[1:-1]
    pixels, points = widen(input).flatten(2), widen(grid).reshape(images, 1, counts.numel(), len(sizes))
    first, *others = (
        _taps(points[..., -1 - axis].contiguous(), size, mode, padding_mode, bool(align_corners))
        for axis, size in enumerate(sizes)
    )
    for taps, size in zip(others, sizes[1:], strict=True):
        first = [_joined(outer, inner, size) for outer, inner in itertools.product(first, taps)]

    def term(places: Tensor, is_inside: Tensor | None, weight: Tensor | None) -> Tensor:
        values = pixels.gather(2, places.expand(-1, channels, -1))
        values = values if is_inside is None else where(is_inside, values, 0)
        return values if weight is None else values * weight

    terms = itertools.starmap(term, first)
    total = sum(terms, next(terms)).view(images, channels, *counts)
    if mode == "nearest" and grid.requires_grad:  # its gradient is zero, not missing
        total = total + points[..., :0].sum()
    return total if modes.is_autocasting(input.device.type) else total.to(input.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies affine maps, [N, 2, 3] or [N, 3, 4], to give an output of `size`."""
    spec, shape = floating_input("affine_grid", theta, "theta"), integers("affine_grid", "size", size)
    axes = len(shape) - 2
    if axes not in (2, 3) or spec.shape != (shape[0], axes, axes + 1) or min(shape[1:]) < 1:
        raise ValueError(
            "affine_grid: expected theta [N, 2, 3] for a size [N, C, H, W], or [N, 3, 4] for [N, C, D, H, W], "
            f"with positive sizes, got {list(spec.shape)} and {list(shape)}"
        )
    columns = widen(theta).view(shape[0], *[1] * axes, axes, axes + 1)
    grid = columns[..., axes]
    for dim, count in enumerate(shape[2:]):
        steps = arange(1 - count, count, 2, dtype=columns.dtype, device=theta.device)
        centres = steps / (max(count - 1, 1) if align_corners else count)
        grid = grid + centres.view(count, *[1] * (axes - dim)) * columns[..., axes - 1 - dim]
    return grid.contiguous().to(theta.dtype)
