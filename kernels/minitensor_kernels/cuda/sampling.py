"""Sampling, with a thread for each point. The images' gradient is an ordered scatter for each tap."""

from collections.abc import Callable
from typing import Any

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.nests import add_nest, own_places
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value, greatest
from minitensor_kernels.expression import Buffer, call, where
from minitensor_kernels.rewriting import flattened
from minitensor_kernels.sampling import Reading, Sampling, slopes_of, tap_values, taps, weighted_sum


def _flat(plan: GridPlan, x: Buffer, first: int, stop: int) -> Buffer:
    return flattened(x, first, stop) or _flat(plan, plan.dense(x), first, stop)


def add_sampling(plan: GridPlan, job: Sampling) -> None:
    ndim, sizes = len(job.images.shape), job.images.shape[:1:-1]
    images, samples = (_flat(plan, x, 2, ndim) for x in (job.images, job.samples))
    grid, (count, channels, points) = _flat(plan, job.grid, 1, ndim - 1), samples.shape

    def launch(builder: str, others: list[Buffer], named: dict[str, Any], *variant: Any) -> None:
        """The other buffers start with the dimensions of the images and the points."""
        buffers = [grid, *others]
        loops = [(size, tuple(x.byte_strides[dim] for x in buffers)) for dim, size in enumerate((count, points))]
        named |= {"sizes": list(sizes), "coordinate_step": grid.byte_strides[2]}
        kernel = Kernel("cuda.sampling", builder, (tuple(job.reading), *variant))
        add_nest(plan, kernel, [x.address for x in buffers], loops, named)

    if job.kind != "input_grad":
        each_point = images.restride((count, points), (images.strides[0], 0)), samples.permute(0, 2, 1)
        slopes = [_flat(plan, job.slopes, 1, ndim - 1)] if job.slopes else []
        named = {"channels": channels, "steps": [*images.byte_strides[1:], samples.byte_strides[1]]}
        launch("build", [*each_point, *slopes], named, job.kind, samples.dtype)
        return
    shape = job.reading.tap_count, count, points
    pixels, weights = plan.temporary("int32", shape), plan.temporary(grid.dtype, shape)
    launch("build_taps", [pixels.permute(1, 2, 0), weights.permute(1, 2, 0)], {"step": count * points}, grid.dtype)
    with plan.narrowing(images) as totals:
        plan.map({totals: 0})
        for tap in range(shape[0]):
            with plan.scope():
                pixel, weight = (x.slice(0, tap, 1).permute(1, 0, 2) for x in (pixels, weights))
                terms = plan.compute(where(pixel < 0, 0, weight * samples), samples.shape)
                places = plan.compute(call("maximum", pixel, 0), pixel.shape)
                plan.scatter(totals, terms, places.expand(samples.shape), 2, "add")


def _coordinates(thread: Thread, a: Any, point: Value, dtype: str) -> list[Value]:
    return [thread.load(point + axis * a.coordinate_step, dtype) for axis in range(len(a.sizes))]


def build_taps(thread: Thread, a: Any, reading: tuple[Any, ...], dtype: str) -> None:
    with own_places(thread, a) as (point, *tables):
        pixels, (weights,) = taps(_coordinates(thread, a, point, dtype), a.sizes, [Reading(*reading)])
        for table, values in zip(tables, (pixels, weights), strict=True):
            for tap, value in enumerate(values):
                thread.store(table + tap * ITEMSIZE[value.dtype] * a.step, value)


def build(thread: Thread, a: Any, fields: tuple[Any, ...], kind: str, dtype: str) -> None:
    reading, wide, (channel_step, pixel_step, sample_step) = Reading(*fields), widened(dtype), a.steps
    with own_places(thread, a) as (point, image, sample, *slopes):
        pixels, weights = taps(_coordinates(thread, a, point, wide), a.sizes, reading.needed_for(kind))

        def values(channel: Value) -> list[Value]:
            start = image + channel * channel_step
            loaded = [thread.load(start + greatest(pixel, 0).to("int64") * pixel_step, dtype) for pixel in pixels]
            return tap_values(pixels, loaded, reading)

        def each_channel(add: Callable[[Value, list[Value]], None]) -> None:
            with thread.loop(0, a.channels) as channel:
                add(thread.load(sample + channel * sample_step, dtype), values(channel))

        if kind == "forward":
            with thread.loop(0, a.channels) as channel:
                thread.store(sample + channel * sample_step, weighted_sum(weights[0], values(channel)).to(dtype))
        else:
            for axis, slope in enumerate(slopes_of(weights, thread.value(0, wide), each_channel)):
                thread.store(slopes[0] + axis * ITEMSIZE[wide], slope)
