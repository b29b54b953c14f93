"""Pooling, with a thread for each vector of channels of each pixel.

Max pooling in small windows has kernels of its own. They are unrolled, so that all of a thread's loads are under way
together, and give the same results as the general one.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.dtypes import ITEMSIZE, limits, widened
from minitensor_kernels.emit import Value, greatest, least, select
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.pooling import Pool, PoolAxis, Pooler, is_greater

_MOST_UNROLLED = 3  # a window's size and its stride


def add_pool(plan: GridPlan, job: Pool) -> None:
    (images, channels, *sides), dtype = job.written.shape, job.written.dtype
    lanes = min(ACCESS_BYTES // job.written.itemsize, 8)
    lanes = 1 if channels % lanes else lanes
    _, _, spans, strides, paddings, dilations = zip(job.axes[:6], job.axes[6:], strict=True)
    is_small = max(job.axes) < 2**15  # the arithmetic of windows multiplies sizes together
    is_unrolled = job.kind.startswith("max") and not job.adaptive and is_small and lanes > 1
    if is_unrolled and dilations == (1, 1) and max(*spans, *strides) <= _MOST_UNROLLED:
        kernel = Kernel("cuda.pooling", f"build_{job.kind}", (dtype, lanes, spans, strides))
        if job.kind == "max_grad":
            sides = [
                ceil_div(side + padding, stride) for side, padding, stride in zip(sides, paddings, strides, strict=True)
            ]
    else:
        variant = job.kind, job.adaptive, dtype, plan.accumulator(dtype), lanes
        kernel = Kernel("cuda.pooling", "build", (variant, "int32" if is_small else "int64"))
    per_image = math.prod(sides) * channels // lanes
    images_per_launch = (INDEX_LIMIT - THREADS) // per_image
    if not images_per_launch:
        raise RuntimeError(f"on CUDA, an image of shape {list(job.written.shape[1:])} is too large to pool")
    for first in range(0, images, images_per_launch):
        count = min(images_per_launch, images - first) * per_image
        named = {"count": count, "first_image": first, "sizes": [*map(Divisor, (channels // lanes, *sides[::-1]))]}
        named |= {"buffers": [job.written.address, job.read.address], "axes": job.axes, "options": job.options}
        # Left to choose, ptxas spills a little in the general kernel to fit one more block.
        plan.add_grid(kernel, ceil_div(count, THREADS), named, resident=4 * (kernel.builder == "build"))


@contextmanager
def _own_place(thread: Thread, a: Any, lanes: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """The thread's image, row, column and first channel, if it has any."""
    index = thread.block * THREADS + thread.index
    with thread.when(index < a.count.to("int32")):
        pixel, vector = a.sizes[0].split(index)
        line, column = a.sizes[1].split(pixel)
        image, row = a.sizes[2].split(line)
        yield image.to("int64") + a.first_image, row, column, vector * lanes


def build(thread: Thread, a: Any, variant: tuple[str, bool, str, str, int], index_dtype: str) -> None:
    with _own_place(thread, a, variant[-1]) as (image, row, column, channel):
        channels, axes = a.sizes[0].size.to("int64") * variant[-1], [word.to(index_dtype) for word in a.axes]
        pooler = Pooler(
            variant, a.buffers, channels, [PoolAxis(axes[at : at + 6], variant[1]) for at in (0, 6)], a.options
        )
        row, column = row.to(index_dtype), column.to(index_dtype)
        pooler.write((image, row, column), pooler.boxes(row, column), channel, None)


class _Image:
    """Some channels of the input's image, or of the output's. A pixel's place is `row * width + column`."""

    def __init__(self, a: Any, is_output: bool, image: Value, channel: Value, lanes: int) -> None:
        self.height, self.width = (a.axes[at + is_output].to("int32") for at in (0, 6))
        self._channels = a.sizes[0].size.to("int64") * lanes
        self._first = image * (self.height * self.width).to("int64") * self._channels + channel.to("int64")

    def has(self, row: Value, column: Value) -> Value:
        return (row >= 0) & (row < self.height) & (column >= 0) & (column < self.width)

    def nearest_place(self, row: Value, column: Value) -> Value:
        return least(greatest(row, 0), self.height - 1) * self.width + least(greatest(column, 0), self.width - 1)

    def address(self, start: Value, dtype: str, place: Value) -> Value:
        return start + (self._first + place.to("int64") * self._channels) * ITEMSIZE[dtype]


def _corner(a: Any, row: Value, column: Value, strides: Sequence[int]) -> tuple[Value, Value]:
    """Of an output's window."""
    return row * strides[0] - a.axes[4].to("int32"), column * strides[1] - a.axes[10].to("int32")


def build_max(thread: Thread, a: Any, dtype: str, lanes: int, spans: Sequence[int], strides: Sequence[int]) -> None:
    """The nearest pixel stands in for padding. It is in the window anyway, and meeting it twice changes nothing."""
    with _own_place(thread, a, lanes) as (image, row, column, channel):
        x, y = (_Image(a, is_output, image, channel, lanes) for is_output in (False, True))
        top, left = _corner(a, row, column, strides)
        places = [x.nearest_place(top + down, left + along) for down, along in itertools.product(*map(range, spans))]
        loaded = [thread.load(x.address(a.buffers[1], dtype, place), dtype, lanes) for place in places]
        best, chosen = thread.value(limits(widened(dtype))[0], widened(dtype)), places[0]
        for place, value in zip(places, (each.to(widened(dtype)) for each in loaded), strict=True):
            better = is_greater(value, best)
            best, chosen = select(better, value, best), select(better, place, chosen)
        thread.store(y.address(a.buffers[0], dtype, row * y.width + column), best.to(dtype))
        thread.store(y.address(a.options[0], "int32", row * y.width + column), chosen)


def build_max_grad(
    thread: Thread, a: Any, dtype: str, lanes: int, spans: Sequence[int], strides: Sequence[int]
) -> None:
    """A thread takes the pixels from one window's corner up to the next one's, since they share their windows."""
    with _own_place(thread, a, lanes) as (image, row, column, channel):
        x, y = (_Image(a, is_output, image, channel, lanes) for is_output in (False, True))
        windows, (top, left) = {}, _corner(a, row, column, strides)
        for above, before in itertools.product(
            *(range(ceil_div(*sizes))[::-1] for sizes in zip(spans, strides, strict=True))
        ):
            place = y.nearest_place(row - above, column - before)
            dy = thread.load(y.address(a.buffers[1], dtype, place), dtype, lanes)
            chosen = thread.load(y.address(a.options[0], "int32", place), "int32", lanes)
            windows[above * strides[0], before * strides[1]] = y.has(row - above, column - before), dy, chosen
        for down, along in itertools.product(*map(range, strides)):
            place, total = (top + down) * x.width + left + along, thread.value(0, widened(dtype)).splat(lanes)
            for (above, before), (exists, dy, chosen) in windows.items():
                if above + down < spans[0] and before + along < spans[1]:
                    total = select(chosen == select(exists, place, -1), total + dy.to(total.dtype), total)
            with thread.when(x.has(top + down, left + along)):
                thread.store(x.address(a.buffers[0], dtype, place), total.to(dtype))
