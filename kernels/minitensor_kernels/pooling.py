"""Pooling over channels-last images, on any device: a pixel comes from a box of pixels, some channels at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from minitensor_kernels.dtypes import ITEMSIZE, limits, widened
from minitensor_kernels.emit import Code, Value, greatest, least, select
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.layout import CHANNELS_LAST
from minitensor_kernels.window import Axis, Window


class Pool(NamedTuple):
    kind: str  # "max" or "average", with "_grad" for their gradients
    adaptive: bool
    written: Buffer
    read: Buffer
    axes: list[int]  # six numbers for each, as `PoolAxis` reads them
    options: Sequence[int | Late]  # the address of the places; or whether padding counts, and the divisor
    work: int


def describe(kind: str, written: Buffer, read: Buffer, window: Window | None, options: Sequence[int | Late]) -> Pool:
    x, y = (written, read) if kind.endswith("_grad") else (read, written)
    axes: list[int] = []
    for inputs, outputs, axis in zip(x.shape[2:], y.shape[2:], window or (Axis(1), Axis(1)), strict=True):
        axes += inputs, outputs, axis.span, axis.stride, axis.padding, axis.dilation
    work = x.numel + y.numel * math.prod(axis.size for axis in window or ())
    return Pool(kind, window is None, written, read, axes, options, work)


def as_pixels(images: Buffer) -> Buffer:
    """Channels-last images with no gaps, as [N, pixels, C]."""
    return images.permute(*CHANNELS_LAST).reshape(images.shape[0], math.prod(images.shape[2:]), images.shape[1])


def is_greater(value: Value, best: Value) -> Value:
    """NaN is, so that it reaches the result."""
    return (value > best) | (value != value)


class Range(NamedTuple):
    start: Value
    stop: Value
    step: Value | int = 1


class PoolAxis:
    """The arithmetic of windows along one axis."""

    def __init__(self, words: Sequence[Value], adaptive: bool) -> None:
        self.inputs, self.outputs, self._span, self._stride, self._padding, self.dilation = words
        self._adaptive = adaptive

    def padded_window(self, p: Value) -> Range:
        if self._adaptive:
            return _scaled(p, self.inputs, self.outputs)
        start = p * self._stride - self._padding
        return Range(start, least(start + self._span, self.inputs + self._padding))

    def window(self, p: Value) -> Range:
        """The inputs that an output reads."""
        start, stop, _ = self.padded_window(p)
        skipped = (greatest(-start, 0) + self.dilation - 1) // self.dilation
        return Range(start + skipped * self.dilation, least(stop, self.inputs), self.dilation)

    def size(self, p: Value, count_padding: Value) -> Value:
        padded, inside = self.padded_window(p), self.window(p)
        return select(count_padding != 0, padded.stop - padded.start, inside.stop - inside.start)

    def readers(self, h: Value) -> Range:
        """The outputs whose windows span an input."""
        if self._adaptive:
            return _scaled(h, self.outputs, self.inputs)
        start = greatest(h + self._padding - self._span + self._stride, 0) // self._stride
        return Range(start, least((h + self._padding) // self._stride + 1, self.outputs))


def _scaled(index: Value, numerator: Value, denominator: Value) -> Range:
    return Range(index * numerator // denominator, ((index + 1) * numerator + denominator - 1) // denominator)


@contextmanager
def _box(code: Code, rows: Range, columns: Range) -> Iterator[tuple[Value, Value]]:
    with code.loop(*rows) as row, code.loop(*columns) as column:
        yield row, column


class Pooler:
    """Emits the work for one pixel. The axes, and the pixel's row and column, share one integer dtype."""

    def __init__(
        self,
        variant: tuple[str, bool, str, str, int],
        buffers: Sequence[Value],
        channels: Value,
        axes: Sequence[PoolAxis],
        options: Sequence[Value],
    ) -> None:
        self._kind, _, self._dtype, self._accumulator, self._lanes = variant
        (self._written, self._read), self._channels, self._options = buffers, channels, options
        self._code, self._backward = channels.code, self._kind.endswith("_grad")
        self._down, self._along = down, along = axes
        sizes = (down.outputs, along.outputs), (down.inputs, along.inputs)
        self.written_size, self._read_size = reversed(sizes) if self._backward else sizes

    def _element(self, size: Sequence[Value], image: Value, row: Value, column: Value, channel: Value) -> Value:
        height, width, image, row, column, channel = (x.to("int64") for x in (*size, image, row, column, channel))
        return ((image * height + row) * width + column) * self._channels + channel

    def _divisor(self, p: Value, q: Value) -> Value:
        count_padding, given = self._options
        area = self._down.size(p, count_padding).to("int64") * self._along.size(q, count_padding).to("int64")
        return select(given != 0, given, area).to(self._accumulator)

    def boxes(self, row: Value, column: Value) -> tuple[Range, Range]:
        if self._backward:
            return self._down.readers(row), self._along.readers(column)
        return self._down.window(row), self._along.window(column)

    def write(
        self, pixel: tuple[Value, Value, Value], box: tuple[Range, Range], channel: Value, mask: Value | None
    ) -> None:
        code, lanes, item, (image, row, column) = self._code, self._lanes, ITEMSIZE[self._dtype], pixel
        (height, width), is_max = self._read_size, self._kind == "max"
        dtype = widened(self._dtype) if is_max else self._accumulator
        result = code.variable(code.value(limits(dtype)[0] if is_max else 0, dtype).splat(lanes))
        corner = least(box[0].start, height - 1) * width + least(box[1].start, width - 1)
        place = code.variable(corner.to("int32").splat(lanes))
        with _box(code, *box) as (h, w):
            element = self._element(self._read_size, image, h, w, channel)
            value = code.load(self._read + element * item, self._dtype, lanes, mask).to(dtype)
            if is_max:
                better = is_greater(value, result.value)
                result.value = select(better, value, result.value)
                place.value = select(better, (h * width + w).to("int32"), place.value)
            elif self._kind == "max_grad":
                chosen = code.load(self._options[0] + element * 4, "int32", lanes, mask)
                result.value += select(chosen == (row * self._along.inputs + column).to("int32"), value, 0)
            else:
                result.value += value / self._divisor(h, w) if self._backward else value
        if self._kind == "average":
            result.value /= self._divisor(row, column)
        element = self._element(self.written_size, image, row, column, channel)
        code.store(self._written + element * item, result.value.to(self._dtype), mask)
        if is_max:
            code.store(self._options[0] + element * 4, place.value, mask)
