"""Sums over all pixels of each channel, with the same bits from either order of memory.

A run of pixels is dealt out to as many sums as a vector has lanes. They are the lanes of one vector in a row-major
image, and a vector each in a channels-last one.
"""

import math
import operator

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST

_RUN = 512


def add_sums(plan: StagedPlan, x: Buffer) -> Buffer:
    """Of each run of pixels, as [N, C, runs, 1]."""
    images, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    is_planar = not layout.is_dense(x.shape, x.strides, CHANNELS_LAST) or channels == 1
    x, runs = plan.dense(x) if is_planar else x, layout.ceil_div(pixels, _RUN)
    sums = plan.temporary(widened(x.dtype), [images, channels, runs, 1], CHANNELS_LAST)
    kernel, tasks = Kernel("cpu.image_sums", "build", (x.dtype, is_planar)), images * runs * channels**is_planar
    plan.add_stage(kernel, [sums.address, x.address, tasks, runs, channels, pixels], x.numel, tasks)
    return sums


def build(dtype: str, is_planar: bool) -> ir.Module:
    module, wide, item = ir.Module(), widened(dtype), ITEMSIZE[dtype]
    lanes = target.host().vector_bytes // ITEMSIZE[wide]
    with vectors.kernel(module) as (code, (args, part, parts)):
        sums, x, tasks, runs, channels, pixels = code.words(args, 6)
        zero = code.value(0, wide).splat(lanes)
        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            whole, run = task // runs, task % runs  # a plane or an image
            start, stop = run * _RUN, emit.least((run + 1) * _RUN, pixels)

            def add_pixels(pixel: Value, mask: Value | None) -> None:
                total.value += code.load(x + (whole * pixels + pixel) * item, dtype, lanes, mask).to(wide)

            def sum_channels(channel: Value, mask: Value | None) -> None:
                totals, step = [code.variable(zero) for _ in range(lanes)], channels * item
                address, tail = code.variable(x + (whole * pixels + start) * step + channel * item), stop & -lanes

                def add_next(total: emit.Variable) -> None:
                    total.value += code.load(address.value, dtype, lanes, mask).to(wide)
                    address.value += step

                with code.loop(start, tail, lanes):
                    for total in totals:
                        add_next(total)
                for lane, total in enumerate(totals[:-1]):
                    with code.when(tail + lane < stop):
                        add_next(total)
                values = [total.value for total in totals]
                while half := len(values) // 2:  # as `fold` goes
                    values = [*map(operator.add, values[:half], values[half:])]
                code.store(sums + (task * channels + channel) * ITEMSIZE[wide], values[0], mask)

            if is_planar:
                total = code.variable(zero)
                code.sweep(start, stop, lanes, add_pixels)
                place = (whole // channels * runs + run) * channels + whole % channels
                code.store(sums + place * ITEMSIZE[wide], total.value.fold(operator.add))
            else:
                code.sweep(code.value(0), channels, lanes, sum_channels)
    return module
