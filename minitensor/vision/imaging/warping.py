"""Rotations, and affine and perspective maps.

A map is a 3 x 3 matrix that leads from each new point (x, y, 1) to the old one that it shows. As in Pillow, y runs
down, and the first pixel covers the square from (0, 0) to (1, 1).
"""

import functools
import math
from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.base.extras import require
from minitensor.core.tensor import Tensor
from minitensor.nn import functional
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.joining import stack
from minitensor.vision.imaging.images import (
    PILLOW_FILTERS,
    Fill,
    Image,
    Interpolation,
    InterpolationMode,
    dimensions,
    interpolation_mode,
    pillow_colour,
    tensor_colour,
    through_floats,
)

Map = Sequence[Sequence[float]]
Point = Sequence[float]


def _product(*maps: Map) -> Map:
    def times(a: Map, b: Map) -> Map:
        return [[sum(a[i][k] * b[k][j] for k in range(3)) for j in range(3)] for i in range(3)]

    return functools.reduce(times, maps)


def _inverse(op: str, m: Map) -> Map:
    adjugate = [
        [m[j - 2][i - 2] * m[j - 1][i - 1] - m[j - 2][i - 1] * m[j - 1][i - 2] for j in range(3)] for i in range(3)
    ]
    if not (determinant := _product(m, adjugate)[0][0]):
        raise ValueError(f"{op}: these arguments flatten the image to a line")
    return [[value / determinant for value in row] for row in adjugate]


def _shift(x: float, y: float) -> Map:
    return (1, 0, x), (0, 1, y), (0, 0, 1)


def _linear(a: float, b: float, c: float, d: float) -> Map:
    return (a, b, 0), (c, d, 0), (0, 0, 1)


def _clockwise(degrees: float) -> Map:
    cos, sin = (round(wave(math.radians(degrees)), 15) for wave in (math.cos, math.sin))  # so right angles are exact
    return _linear(cos, -sin, sin, cos)


def _about(op: str, image: Image, center: Point | None, *maps: Map) -> Map:
    height, width = dimensions(op, image)
    x, y = (width / 2, height / 2) if center is None else center
    return _product(_shift(x, y), *maps, _shift(-x, -y))


def warp_mode(op: str, interpolation: Interpolation) -> InterpolationMode:
    mode = interpolation_mode(op, interpolation)
    if mode.value not in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        raise ValueError(f"{op}: {mode.value} interpolation is only for resizing")
    return mode


def _sampled(op: str, image: Tensor, m: Map, size: Sequence[int], mode: str, fill: Fill) -> Tensor:
    height, width = image.shape[-2:]
    values = image if image.dtype is dtypes.float64 else image.float()  # a grid of halves would miss its pixels
    y, x = (arange(side, dtype=values.dtype, device=image.device) + 0.5 for side in size)
    to_grid = _product(_shift(-1, -1), _linear(2 / width, 0, 0, 2 / height), m)
    across, down, depth = (a * x + (b * y + c).unsqueeze(1) for a, b, c in to_grid)
    grid = stack([across / depth, down / depth], -1).unsqueeze(0)

    def sample(planes: Tensor) -> Tensor:
        taken = functional.grid_sample(planes.reshape(1, -1, height, width), grid, mode, align_corners=False)
        return taken.reshape(*planes.shape[:-2], *size)

    if fill is None:
        return sample(values)
    colour = tensor_colour(op, values, fill)
    warped, cover = sample(values), sample(values.new_ones(height, width))
    return warped.where(cover > 0, colour) if mode == "nearest" else (warped - colour) * cover + colour


def _warp(op: str, image: Image, m: Map, size: Sequence[int], interpolation: Interpolation, fill: Fill) -> Image:
    mode = warp_mode(op, interpolation).value.removesuffix("-exact")
    if isinstance(image, Tensor):
        return through_floats(image, lambda values: _sampled(op, values, m, size, mode, fill))
    kinds, numbers = require("PIL.Image", op).Transform, [value / m[2][2] for row in m for value in row]
    kind, count = (kinds.PERSPECTIVE, 8) if any(m[2][:2]) else (kinds.AFFINE, 6)
    colour = pillow_colour(op, image, fill)
    return image.transform(tuple(size[::-1]), kind, numbers[:count], PILLOW_FILTERS[mode], fillcolor=colour)


def affine(
    img: Image,
    angle: float,
    translate: Point,
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = InterpolationMode.NEAREST,
    fill: Fill = None,
    center: Point | None = None,
) -> Image:
    """Shear along x and then y, scale, turn clockwise, all about `center`, and then shift by (x, y) pixels.

    Angles are in degrees. The image keeps its size.
    """
    shears = tuple(shear) if isinstance(shear, Sequence) else (shear, 0)
    if len(translate) != 2 or len(shears) not in (1, 2) or not scale > 0:
        raise ValueError(
            f"affine: expected two shifts, a positive scale and one or two shears, not {translate}, {scale} and {shear}"
        )
    along_x, along_y = (-math.tan(math.radians(shears[which])) for which in (0, -1))
    steps = _clockwise(angle), _linear(scale, 0, 0, scale), _linear(1, 0, along_y, 1), _linear(1, along_x, 0, 1)
    forward = _product(_shift(*translate), _about("affine", img, center, *steps))
    return _warp("affine", img, _inverse("affine", forward), dimensions("affine", img), interpolation, fill)


def _room_for(turn: Map, height: int, width: int) -> tuple[int, int]:
    """The height and width that hold a turned image, counted in the whole pixels that Pillow would count."""
    if not turn[0][0]:
        return width, height
    corners = [[round(a * x + b * y + c, 6) for x in (0, width) for y in (0, height)] for a, b, c in turn[:2]]
    columns, rows = (math.ceil(max(places)) - math.floor(min(places)) for places in corners)
    return rows, columns


def rotate(
    img: Image,
    angle: float,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Point | None = None,
    fill: Fill = None,
) -> Image:
    """Turn anticlockwise by `angle` degrees about `center`. With `expand`, the image grows to keep its corners."""
    height, width = dimensions("rotate", img)
    if not isinstance(img, Tensor):
        resample, colour = PILLOW_FILTERS[warp_mode("rotate", interpolation).value], pillow_colour("rotate", img, fill)
        return img.rotate(angle, resample, expand, center and tuple(center), fillcolor=colour)
    back = _about("rotate", img, center, _clockwise(angle))
    rows, columns = _room_for(back, height, width) if expand else (height, width)
    back = _product(back, _shift((width - columns) / 2, (height - rows) / 2))
    return _warp("rotate", img, back, (rows, columns), interpolation, fill)


def _from_basis(points: Sequence[Point]) -> Map:
    """The map that takes the three axes to the first three points, and (1, 1, 1) to the fourth."""
    if len(points) != 4 or any(len(point) != 2 for point in points):
        raise ValueError(f"perspective: expected four points (x, y), not {points}")
    *corners, last = ([float(x), float(y), 1.0] for x, y in points)
    columns = list(zip(*corners, strict=True))
    weights = [sum(a * b for a, b in zip(row, last, strict=True)) for row in _inverse("perspective", columns)]
    return [[value * weight for value, weight in zip(row, weights, strict=True)] for row in columns]


def perspective(
    img: Image,
    startpoints: Sequence[Point],
    endpoints: Sequence[Point],
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    fill: Fill = None,
) -> Image:
    """The view in which four points (x, y) of an image have moved to four others."""
    back = _product(_from_basis(startpoints), _inverse("perspective", _from_basis(endpoints)))
    return _warp("perspective", img, back, dimensions("perspective", img), interpolation, fill)
