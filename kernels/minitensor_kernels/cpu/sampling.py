"""The loops around sampling. The taps of a vector of points are found at once.

With many channels, each point is then visited in turn, and its vectors run along the channels of a channels-last copy.
With few, each channel is gathered for all those points, from where it lies.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.rewriting import flattened
from minitensor_kernels.sampling import Reading, Sampling, slopes_of, tap_values, taps, weighted_sum

_RUN = 256  # sixteens of samples in a task
_MANY_CHANNELS = 8
_SPARSE = 8  # with so many pixels for each tap, a copy of the images costs more than it saves


class _Job(NamedTuple):
    """The sizes follow, from the width on. Steps are those of an image, a channel, and a pixel or a point."""

    images: Any
    samples: Any
    grid: Any
    slopes: Any
    count: Any
    channels: Any
    points: Any
    task_channels: Any
    task_points: Any
    grid_step: Any


def _flat(plan: StagedPlan, x: Buffer, dtype: str, unit: int, is_written: bool) -> tuple[Buffer, Buffer]:
    """The buffer or one to stand in for it, and that as [N, C, places]. Dimension `unit` must be consecutive."""
    ndim = len(x.shape)
    flat = flattened(x, 2, ndim)
    if flat is None or flat.strides[unit] != 1 or dtype != x.dtype:
        order = [0, *range(2, ndim), 1] if unit == 1 else None
        x = plan.temporary(dtype, x.shape, order) if is_written else plan.compute(x, x.shape, order)
        flat = flattened(x, 2, ndim)
    assert flat is not None
    return x, flat


def add_sampling(plan: StagedPlan, job: Sampling) -> None:
    kind, (count, channels, *sizes), points = job.kind, job.images.shape, math.prod(job.samples.shape[2:])
    is_sparse = _SPARSE * points * job.reading.tap_count < math.prod(sizes)
    # Only the grid's gradient sums over the channels, and so must not heed how they lie.
    in_vectors = channels >= _MANY_CHANNELS and (not is_sparse or (kind != "grid_grad" and job.images.strides[1] == 1))
    in_pairs = job.reading.mode != "nearest" and job.images.itemsize <= 4 and math.prod(sizes) > 1
    unit, summed = 1 if in_vectors else 2, widened(job.images.dtype) if kind == "input_grad" else job.images.dtype
    whole_images, images = _flat(plan, job.images, summed, unit, kind == "input_grad")
    whole_samples, samples = _flat(plan, job.samples, job.samples.dtype, unit, kind == "forward")
    grid = job.grid if layout.is_dense(job.grid.shape[1:], job.grid.strides[1:]) else plan.dense(job.grid)
    task_channels, task_points = channels, max(_RUN // channels, 1) * 16
    if kind == "input_grad":  # whose points must meet in order
        plan.map({whole_images: 0})
        shares = layout.ceil_div(plan.threads, count)
        task_channels, task_points = layout.round_up(layout.ceil_div(channels, shares), 16 if in_vectors else 1), points
    starts = images.address, samples.address, grid.address, job.slopes.address if job.slopes else 0
    arguments = [*starts, count, channels, points, task_channels, task_points, grid.byte_strides[0]]
    arguments += *images.byte_strides, *samples.byte_strides, *sizes[::-1]
    tasks = count * layout.ceil_div(channels, task_channels) * layout.ceil_div(points, task_points)
    kernel = Kernel(
        "cpu.sampling",
        "build",
        (kind, job.reading, samples.dtype, "vectors" if in_vectors else "pairs" if in_pairs else "singles"),
    )
    plan.add_stage(kernel, arguments, count * points * (channels + 4) * job.reading.tap_count, tasks)
    result, stand_in = (job.images, whole_images) if kind == "input_grad" else (job.samples, whole_samples)
    if kind != "grid_grad" and stand_in is not result:
        plan.map({result: stand_in})


def _gathered(start: Value, places: Value, counted_in: str, dtype: str) -> Value:
    """Lane by lane, which is quicker than the processor's own gathers. The places are not negative."""
    code, lanes = start.code, places.lanes
    vector = ir.Constant(emit.ir_type(dtype, lanes), ir.Undefined)
    for lane in range(lanes):
        place = places.shuffle(places, [lane]).bits("uint32").to("int64")
        element = code.load(start + place * ITEMSIZE[counted_in], dtype)
        vector = code.builder.insert_element(vector, element.ir, code.value(lane, "int32").ir)
    return Value(code, vector, dtype, lanes)


def _neighbours(start: Value, pixels: list[Value], count: Value, dtype: str) -> list[Value]:
    """Two taps that lie side by side among `count` pixels, by one load of twice the width."""
    bits, (left, right) = 8 * ITEMSIZE[dtype], (pixel.bits("uint32") for pixel in pixels)
    first = emit.least(emit.least(left, right), (count - 2).to("uint32"))
    pair = _gathered(start, first.bits("int32"), dtype, f"uint{2 * bits}")
    low, high = (half.to(f"uint{bits}").bits(dtype) for half in (pair, pair >> bits))
    return [emit.select(pixel == first, low, high) for pixel in (left, right)]


class _Points:
    """Emits the work for up to a vector of points of one image."""

    def __init__(self, code: Code, args: Value, kind: str, reading: Reading, dtype: str, loads: str) -> None:
        self._code, self._kind, self._reading = code, kind, reading
        self._in_vectors, self._in_pairs = loads == "vectors", loads == "pairs"
        words = code.words(args + 8 * len(_Job._fields), 6 + len(reading.orders))
        self.image_steps, self.sample_steps, self._sizes = words[:3], words[3:6], words[6:]
        self._dtype, self._wide, self._item = dtype, widened(dtype), ITEMSIZE[widened(dtype)]
        self.lanes, self._axes = target.host().vector_bytes // self._item, len(reading.orders)
        self._zero = code.value(0, self._wide).splat(self.lanes)
        self._room = code.stack(reading.tap_count * (1 + self._axes) * target.host().vector_bytes // 8)

    def visit(self, grid: Value, image: Value, samples: Value, slopes: Value, channels: Value, count: Value) -> None:
        code, lanes, axes = self._code, self.lanes, self._axes
        room = lanes * (2 if axes == 2 else 4)
        mask = code.first_lanes(count * axes, room)
        points = code.load(grid, self._wide, room, mask)
        coordinates = [points.shuffle(points, range(axis, axes * lanes, axes)) for axis in range(axes)]
        pixels, weights = taps(coordinates, self._sizes, self._reading.needed_for(self._kind))
        if self._in_vectors or self._kind == "input_grad":
            with self._each_point(count, [pixels, *weights]) as (point, (pixels, *weights)):
                sample = samples + point * self.sample_steps[2]
                found = self._work(pixels, weights, image, sample, channels, None)
                for axis, slope in enumerate(found):
                    code.store(slopes + (point * axes + axis) * self._item, slope.fold(operator.add))
        elif found := self._work(pixels, weights, image, samples, channels, code.first_lanes(count, lanes)):
            whole = vectors.joined(found + found[: axes % 2])
            code.store(
                slopes, whole.shuffle(whole, [at % axes * lanes + at // axes % lanes for at in range(room)]), mask
            )

    @contextmanager
    def _each_point(self, count: Value, rows: list[list[Value]]) -> Iterator[tuple[Value, list[list[Value]]]]:
        """A loop over the lanes of some vectors, by way of memory."""
        code, size = self._code, target.host().vector_bytes
        cells = [[self._room + (i * len(row) + j) * size for j in range(len(row))] for i, row in enumerate(rows)]
        for cell, value in zip(itertools.chain(*cells), itertools.chain(*rows), strict=True):
            code.store(cell, value)
        with code.loop(0, count) as point:
            kinds = [row[0].dtype for row in rows]
            yield (
                point,
                [
                    [code.load(x + point * ITEMSIZE[kind], kind) for x in row]
                    for row, kind in zip(cells, kinds, strict=True)
                ],
            )

    def _work(
        self,
        pixels: list[Value],
        weights: list[list[Value]],
        image: Value,
        sample: Value,
        channels: Value,
        mask: Value | None,
    ) -> list[Value]:
        """Gives the coordinates' gradients, if that is the work."""
        code, dtype, step = self._code, self._dtype, self.image_steps[2]
        lanes = 1 if self._kind == "input_grad" and not self._in_vectors else self.lanes

        def each_channel(body: Callable[[Value, Value, Value | None], None]) -> None:
            def visit(channel: Value, mask: Value | None) -> None:
                body(image + channel * self.image_steps[1], sample + channel * self.sample_steps[1], mask)

            if self._in_vectors:
                code.sweep(code.value(0), channels, lanes, visit)
            else:
                with code.loop(0, channels) as channel:
                    visit(channel, mask)

        def values(start: Value, mask: Value | None) -> list[Value]:
            if self._in_vectors:
                loaded = [code.load(start + emit.greatest(x, 0).to("int64") * step, dtype, lanes, mask) for x in pixels]
            elif self._in_pairs:
                count = functools.reduce(operator.mul, self._sizes)
                loaded = [
                    x for at in range(0, len(pixels), 2) for x in _neighbours(start, pixels[at : at + 2], count, dtype)
                ]
            else:
                loaded = [_gathered(start, emit.greatest(pixel, 0), dtype, dtype) for pixel in pixels]
            return tap_values(pixels, loaded, self._reading)

        def spread(start: Value, sample: Value, mask: Value | None) -> None:
            term = code.load(sample, dtype, lanes, mask).to(self._wide)
            for pixel, weight in zip(pixels, weights[0], strict=True):
                with code.when(pixel >= 0):
                    total = start + pixel.to("int64") * step
                    code.store(total, code.load(total, self._wide, lanes, mask) + weight * term, mask)

        def blend(start: Value, sample: Value, mask: Value | None) -> None:
            code.store(sample, weighted_sum(weights[0], values(start, mask)).to(dtype), mask)

        def each_dot(add: Callable[[Value, list[Value]], None]) -> None:
            each_channel(lambda start, sample, mask: add(code.load(sample, dtype, lanes, mask), values(start, mask)))

        if self._kind == "grid_grad":
            return slopes_of(weights, self._zero, each_dot)
        each_channel(blend if self._kind == "forward" else spread)
        return []


def build(kind: str, reading: Reading, dtype: str, loads: str) -> ir.Module:
    module, point_size = ir.Module(), len(reading.orders) * ITEMSIZE[widened(dtype)]
    with vectors.kernel(module) as (code, (args, part, parts)):
        job, points = _Job(*code.words(args, len(_Job._fields))), _Points(code, args, kind, reading, dtype, loads)
        runs = (job.points + job.task_points - 1) // job.task_points
        blocks = (job.channels + job.task_channels - 1) // job.task_channels
        tasks = job.count * blocks * runs
        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            number, channel = task // runs // blocks, task // runs % blocks * job.task_channels
            image = job.images + number * points.image_steps[0] + channel * points.image_steps[1]
            samples = job.samples + number * points.sample_steps[0] + channel * points.sample_steps[1]
            first, channels = task % runs * job.task_points, emit.least(job.channels - channel, job.task_channels)
            end = emit.least(first + job.task_points, job.points)
            with code.loop(first, end, points.lanes) as start:
                grid = job.grid + number * job.grid_step + start * point_size
                slopes = job.slopes + (number * job.points + start) * point_size
                count = emit.least(end - start, points.lanes)
                points.visit(grid, image, samples + start * points.sample_steps[2], slopes, channels, count)
    return module
