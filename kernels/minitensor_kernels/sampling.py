"""Reading images and volumes between their pixels, on any device: a sample is a weighted sum of a point's taps.

A tap's weight is a product of polynomials, one for each axis. With `orders`, those are differentiated so many times
by each coordinate. So a gradient of any order is made of the same three kinds of work.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minitensor_kernels.dtypes import widened
from minitensor_kernels.emit import Value, greatest, ir_type, least, select
from minitensor_kernels.expression import Buffer

_SLOPE = -0.75  # of Keys' cubic kernel, at a distance of 1
# The first tap's distance from the pixel before the point, and the coefficients of each tap's weight from the lowest.
_KERNELS: dict[str, tuple[int, list[list[float]]]] = {
    "nearest": (0, [[1]]),
    "bilinear": (0, [[1, -1], [0, 1]]),
    "bicubic": (
        -1,
        [
            [0, _SLOPE, -2 * _SLOPE, _SLOPE],
            [1, 0, -_SLOPE - 3, _SLOPE + 2],
            [0, -_SLOPE, 2 * _SLOPE + 3, -_SLOPE - 2],
            [0, 0, _SLOPE, -_SLOPE],
        ],
    ),
}


class Reading(NamedTuple):
    mode: str  # "nearest", "bilinear" or "bicubic"
    padding: str  # "zeros", "border" or "reflection"
    align_corners: bool
    orders: tuple[int, ...]  # for each coordinate, from x on

    def derived(self, axis: int) -> "Reading":
        return self._replace(orders=tuple(order + (other == axis) for other, order in enumerate(self.orders)))

    def needed_for(self, kind: str) -> list["Reading"]:
        """The readings whose weights a kind of work takes."""
        return [*map(self.derived, range(len(self.orders)))] if kind == "grid_grad" else [self]

    @property
    def tap_count(self) -> int:
        return int(len(_KERNELS[self.mode][1]) ** len(self.orders))


class Sampling(NamedTuple):
    """Of the kinds, "forward" writes `samples`, "input_grad" writes `images`, and "grid_grad" writes `slopes`."""

    kind: str
    images: Buffer  # [N, C, *sizes]
    samples: Buffer  # [N, C, *counts]
    grid: Buffer  # [N, *counts, coordinates], of float32 or float64
    slopes: Buffer | None  # like the grid, with no gaps
    reading: Reading


def _padded(place: Value, size: Value, reading: Reading) -> tuple[Value, Value]:
    """The place that stands in for one off the image, and its slope. On the very edge it has none."""
    code, slope = place.code, place.code.value(1, place.dtype)
    if reading.padding == "zeros":
        return place, slope
    if reading.padding == "reflection":
        low, period = (0, 2 * (size - 1)) if reading.align_corners else (-0.5, 2 * size)
        distance = code.intrinsic("fabs", place - low)
        rest = distance - code.intrinsic("floor", distance / period) * period
        slope = select((rest > period - rest) ^ (place < low), -slope, slope)
        place = least(rest, period - rest) + low
    return least(greatest(place, 0), size - 1), select((place > 0) & (place < size - 1), slope, 0)


def _polynomial(coefficients: Sequence[float], order: int, x: Value) -> Value:
    for _ in range(order):
        coefficients = [power * coefficient for power, coefficient in enumerate(coefficients)][1:]
    highest, *others = reversed(coefficients or [0])
    return functools.reduce(lambda total, term: total * x + term, others, x.code.value(highest, x.dtype))


class _Axis:
    """The taps of a coordinate."""

    def __init__(self, coordinate: Value, size: Value, reading: Reading) -> None:
        code, length, (first, self._weights) = size.code, size.to(coordinate.dtype), _KERNELS[reading.mode]
        self._slope = (length - 1) / 2 if reading.align_corners else length / 2
        place = (coordinate + 1) * self._slope if reading.align_corners else (coordinate + 1) * self._slope - 0.5
        if reading.mode != "bicubic":
            place, turn = _padded(place, length, reading)
            self._slope *= turn
        before = code.intrinsic("rint" if reading.mode == "nearest" else "floor", place)
        self._fraction, self.pixels, self.is_inside = place - before, list[Value](), list[Value]()
        for step in range(first, first + len(self._weights)):
            tap = _padded(before + step, length, reading)[0] if reading.mode == "bicubic" else before + step
            nearest = least(greatest(tap, 0), length - 1)
            pixel = nearest.like(code.builder.fptosi(nearest.ir, ir_type("int32", nearest.lanes)), "int32")
            self.pixels.append(least(pixel, size.to("int32") - 1))  # a float32 may have rounded the size up
            self.is_inside.append(nearest == tap)

    def weights(self, order: int) -> list[Value]:
        bare = (_polynomial(each, order, self._fraction) for each in self._weights)
        return [functools.reduce(operator.mul, [self._slope] * order, weight) for weight in bare]


def taps(
    coordinates: Sequence[Value], sizes: Sequence[Value], readings: Sequence[Reading]
) -> tuple[list[Value], list[list[Value]]]:
    """Each tap's row-major pixel as int32, or -1 if it reads a zero; and for each reading, each tap's weight.

    The coordinates start with x, and so do the sizes.
    """
    axes = [_Axis(*each, readings[0]) for each in zip(coordinates, sizes, strict=True)][::-1]
    pixels = []
    for choice in itertools.product(range(len(axes[0].pixels)), repeat=len(axes)):
        pixel = axes[0].pixels[choice[0]]
        for axis, size, tap in zip(axes[1:], sizes[-2::-1], choice[1:], strict=True):
            pixel = pixel * size.to("int32") + axis.pixels[tap]
        is_inside = functools.reduce(operator.and_, (x.is_inside[tap] for x, tap in zip(axes, choice, strict=True)))
        pixels.append(select(is_inside, pixel, -1) if readings[0].padding == "zeros" else pixel)
    weights = []
    for reading in readings:
        factors = (axis.weights(order) for axis, order in zip(axes, reading.orders[::-1], strict=True))
        weights.append([functools.reduce(operator.mul, x).splat(pixel.lanes) for x in itertools.product(*factors)])
    return pixels, weights


def tap_values(pixels: Sequence[Value], loaded: Sequence[Value], reading: Reading) -> list[Value]:
    """What was loaded for each tap, widened. For one that is off the image, any pixel may have been."""
    values = [value.to(widened(value.dtype)) for value in loaded]
    if reading.padding != "zeros":
        return values
    return [select(pixel >= 0, value, 0) for pixel, value in zip(pixels, values, strict=True)]


def weighted_sum(weights: Sequence[Value], terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, itertools.starmap(operator.mul, zip(weights, terms, strict=True)))


def slopes_of(
    weights: Sequence[Sequence[Value]],
    zero: Value,
    each_channel: Callable[[Callable[[Value, list[Value]], None]], None],
) -> list[Value]:
    """The gradient of each coordinate. `each_channel(add)` emits `add(the sample's gradient, the taps' values)`."""
    dots = [zero.code.variable(zero) for _ in weights[0]]

    def add(term: Value, values: list[Value]) -> None:
        for dot, value in zip(dots, values, strict=True):
            dot.value += term.to(zero.dtype) * value

    each_channel(add)
    return [weighted_sum(each, [dot.value for dot in dots]) for each in weights]
