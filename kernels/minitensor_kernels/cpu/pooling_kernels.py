"""The loops around pooling, and the tables that they look each pixel's window up in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.cpu.picking import picked
from minitensor_kernels.dtypes import ITEMSIZE, limits
from minitensor_kernels.emit import Code, Value, least, select
from minitensor_kernels.pooling import PoolAxis, Pooler, Range, is_greater

STRETCH = 1 << 11  # the most columns of a row that stay with one part
_WORDS = 22


def build_ranges(adaptive: bool) -> ir.Module:
    """A table's rows are where each written place's range starts and stops, and the size of each output's window.

    Unless it is clipped, a window starts in the padding.
    """
    module = ir.Module()
    with vectors.kernel(module) as (code, (args, part, parts)):
        table, pitch, length, *words, is_backward, is_clipped, counts_padding = code.words(args, 12)
        axis = PoolAxis(words, adaptive)
        with code.loop(length * part // parts, length * (part + 1) // parts) as place:
            inside, readers = axis.window(place), axis.readers(place)
            start = select(is_clipped != 0, inside.start, axis.padded_window(place).start)
            entries = (
                select(is_backward != 0, *pair) for pair in ((readers.start, start), (readers.stop, inside.stop))
            )
            for row, entry in enumerate([*entries, axis.size(place, counts_padding)]):
                code.store(table + pitch * row + place * 4, entry.to("int32"))
    return module


class _ListedAxis(PoolAxis):
    def __init__(self, words: Sequence[Value], table: Value, pitch: Value) -> None:
        super().__init__(words, False)
        self._table, self._pitch = table, pitch

    def entry(self, row: int, place: Value, lanes: int = 1) -> Value:
        return place.code.load(self._table + self._pitch * row + place * 4, "int32", lanes)

    def readers(self, h: Value) -> Range:
        return Range(self.entry(0, h).to("int64"), self.entry(1, h).to("int64"))

    def window(self, p: Value) -> Range:
        return self.readers(p)._replace(step=self.dilation)

    def size(self, p: Value, count_padding: Value) -> Value:
        return self.entry(2, p)


def _axes(words: Sequence[Value]) -> tuple[_ListedAxis, _ListedAxis]:
    return _ListedAxis(words[4:10], *words[18:20]), _ListedAxis(words[10:16], *words[20:22])


@contextmanager
def _stretches(
    code: Code, images: Value, height: Value, width: Value, part: Value, parts: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """This part's share of the written pixels, as an image, a row, and a range of columns at a time."""
    across = (width + (STRETCH - 1)) // STRETCH
    count = images * height * across
    first = count * part // parts
    image, row, left = map(
        code.variable, (first // across // height, first // across % height, first % across * STRETCH)
    )
    with code.loop(first, count * (part + 1) // parts):
        yield image.value, row.value, left.value, least(left.value + STRETCH, width)
        ends_row = left.value + STRETCH >= width
        ends_image = ends_row & (row.value + 1 == height)
        image.value += ends_image.to("int64")
        row.value = select(ends_image, 0, row.value + ends_row.to("int64"))
        left.value = select(ends_row, 0, left.value + STRETCH)


def build(variant: tuple[str, bool, str, str, int]) -> ir.Module:
    module, lanes = ir.Module(), variant[-1]
    with vectors.kernel(module) as (code, (args, part, parts)):
        written, read, images, channels, *_ = words = code.words(args, _WORDS)
        pooler = Pooler(variant, (written, read), channels, _axes(words), words[16:18])
        with (
            _stretches(code, images, *pooler.written_size, part, parts) as (image, row, *columns),
            code.loop(*columns) as column,
        ):
            pixel, box = (image, row, column), pooler.boxes(row, column)
            if lanes > target.host().vector_bytes // 4:  # which only whole vectors of channels get
                with code.loop(0, channels, lanes) as channel:
                    pooler.write(pixel, box, channel, None)
            else:
                code.sweep(
                    code.value(0), channels, lanes, lambda channel, mask: pooler.write(pixel, box, channel, mask)
                )
    return module


def build_planar(kind: str, dtype: str, accumulator: str) -> ir.Module:
    """For one channel. Each lane is a written column, and picks its next value out of one vector of the row."""
    module, lanes, item = ir.Module(), target.host().vector_bytes // 4, ITEMSIZE[dtype]
    is_max, is_backward = kind == "max", kind == "average_grad"
    wide = "float32" if is_max else accumulator
    with vectors.kernel(module) as (code, (args, part, parts)):
        written, read, images, *_, at_once = words = code.words(args, _WORDS + 1)
        (down, along), (places, given), lane = _axes(words), words[16:18], code.lane_numbers(lanes, "int32")
        sizes = (down.outputs, along.outputs), (down.inputs, along.inputs)
        (height, width), (read_height, read_width) = reversed(sizes) if is_backward else sizes

        def divisor(p: Value, widths: Value) -> Value:
            return select(given != 0, given.to(wide), down.entry(2, p).to(wide) * widths.to(wide))

        with (
            _stretches(code, images, height, width, part, parts) as (image, row, left, right),
            code.loop(left, right, at_once) as column,
        ):
            is_written = code.first_lanes(least(right - column, at_once), lanes)
            starts, first = along.entry(0, column, lanes), along.entry(0, column)
            lengths = select(is_written, along.entry(1, column, lanes) - starts, 0)
            result = code.variable(code.value(limits(wide)[0] if is_max else 0, wide).splat(lanes))
            place = code.variable(code.value(-1, "int32").splat(lanes))
            step = 1 if is_backward else along.dilation.to("int32")
            rows, longest = (down.readers if is_backward else down.window)(row), lengths.fold(emit.greatest)
            with code.loop(*rows) as h, code.loop(0, longest, step) as j:
                meets, w = (lengths > j) & (starts + j >= 0), (first + j).to("int64")
                inside = (lane + first + j).bits("uint32") < read_width.to("uint32")
                vector = code.load(read + ((image * read_height + h) * read_width + w) * item, dtype, lanes, inside)
                value = picked(vector.to("float32"), starts - first).to(wide)
                if is_max:
                    better = meets & (is_greater(value, result.value) | (place.value < 0))
                    result.value = select(better, value, result.value)
                    place.value = select(better, starts + ((h * read_width).to("int32") + j), place.value)
                else:
                    value = (
                        value / divisor(h, picked(along.entry(2, w, lanes), starts - first)) if is_backward else value
                    )
                    result.value += select(meets, value, 0)
            if kind == "average":
                result.value /= divisor(row, along.entry(2, column, lanes))
            element = (image * height + row) * width + column
            code.store(written + element * item, result.value.to(dtype), is_written)
            if is_max:
                code.store(places + element * 4, place.value, is_written)
    return module
