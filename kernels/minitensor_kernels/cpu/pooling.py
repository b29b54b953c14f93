"""Plans pooling. Vectors run along a pixel's channels, or along the row if there is only one channel."""

import math
from collections.abc import Sequence

from minitensor_kernels import layout, pooling
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.cpu.pooling_kernels import STRETCH
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_half, widened
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.layout import CHANNELS_LAST, ceil_div
from minitensor_kernels.pooling import Pool
from minitensor_kernels.window import Window

_FEW_TERMS = 64  # are added as float32
_SPARSE = 8  # inputs for each maximum, from which its gradient is scattered rather than looked for
_LARGEST_PLANAR = 1 << 15  # of a window's span, stride and padding, so that places fit in 32 bits


def _most_terms(job: Pool) -> int:
    """About how many values meet in one result."""
    if job.adaptive:
        return math.prod(ceil_div(*sides) + 1 for sides in zip(job.read.shape[2:], job.written.shape[2:], strict=True))
    return job.axes[2] * job.axes[8]


def _add_ranges(plan: StagedPlan, job: Pool, axis: int, is_clipped: bool) -> Buffer:
    """An axis's table, which spares the pooling its divisions."""
    words = job.axes[6 * axis : 6 * axis + 6]
    length = max(words[:2])
    table = plan.temporary("int32", [3, length + target.host().vector_bytes // 4])
    flags = job.kind.endswith("_grad"), is_clipped, job.kind.startswith("average") and job.options[0]
    arguments = [table.address, table.byte_strides[0], length, *words, *flags]
    plan.add_stage(Kernel("cpu.pooling_kernels", "build_ranges", (job.adaptive,)), arguments, 32 * length, length)
    return table


def _outputs_per_vector(job: Pool, lanes: int) -> int:
    """As many neighbours in a written row as start their ranges within one vector of the row that is read."""
    if job.adaptive:
        return (lanes - 1) // ceil_div(job.read.shape[3], job.written.shape[3]) + 1
    return lanes if job.kind.endswith("_grad") else (lanes - 1) // job.axes[9] + 1


def _is_planar(job: Pool) -> bool:
    """Whether the kernel for one channel takes it."""
    dtype, windows = job.written.dtype, (*job.axes[2:6], *job.axes[8:])
    is_small = max(windows) < _LARGEST_PLANAR and max(job.axes) < _LARGEST_PLANAR**2
    can_load = dtype == "float32" or (is_half(dtype) and vectors.has("avx512bw"))  # under a mask
    return job.written.shape[1] == 1 and job.kind != "max_grad" and is_small and can_load


def add_pool(plan: StagedPlan, job: Pool) -> None:
    if not job.read.numel:  # the gradient of an output with no pixels
        plan.map({job.written: 0})
        return
    (images, channels, height, width), dtype = job.written.shape, job.written.dtype
    wide = widened(dtype) if is_float(dtype) and _most_terms(job) <= _FEW_TERMS else plan.accumulator(dtype)
    lanes, is_planar = target.host().vector_bytes // 4, _is_planar(job)
    tables = _add_ranges(plan, job, 0, True), _add_ranges(plan, job, 1, not is_planar)
    arguments = [job.written.address, job.read.address, images, channels, *job.axes, *[*job.options, 0][:2]]
    arguments += [word for table in tables for word in (table.address, table.byte_strides[0])]
    if is_planar:
        kernel = Kernel("cpu.pooling_kernels", "build_planar", (job.kind, dtype, wide))
        arguments.append(_outputs_per_vector(job, lanes))
    else:  # several registers at once share the work of finding addresses, and hide each other's latency
        together = next(count for count in (4, 2, 1) if channels % (count * lanes) == 0 or count == 1)
        together = together if ITEMSIZE[wide] * together * lanes <= target.host().vector_bytes * 4 else together // 2
        kernel = Kernel("cpu.pooling_kernels", "build", ((job.kind, job.adaptive, dtype, wide, together * lanes),))
    plan.add_stage(kernel, arguments, job.work, images * height * ceil_div(width, STRETCH))


def try_global_average(
    plan: StagedPlan, kind: str, written: Buffer, read: Buffer, window: Window | None, options: Sequence[int | Late]
) -> bool:
    """Take over the mean of whole images, which needs no copy in either order of memory, or its gradient."""
    x, y = (read, written) if kind == "average" else (written, read)
    covers = not window or [(axis.size, axis.padding) for axis in window] == [(side, 0) for side in x.shape[2:]]
    if not (kind.startswith("average") and covers and y.shape[2:] == (1, 1) and y.numel and not options[1]):
        return False
    count = math.prod(x.shape[2:])
    if kind != "average":
        plan.map({x: plan.compute((y / count).to(x.dtype), y.shape)})
    elif any(layout.is_dense(x.shape, x.strides, order) for order in (None, CHANNELS_LAST)):
        pixels = x.restride([*x.shape[:2], count], [*x.strides[:2], x.strides[3] if x.shape[3] > 1 else x.strides[2]])
        (total,) = plan.sum_pixels(lambda x: [x.to(plan.accumulator(x.dtype))], pixels)
        plan.map({y: total.unsqueeze(3) / count})
    else:
        plan.reduce_and_map("add", [x.to(plan.accumulator(x.dtype))], [2, 3], lambda total: {y: total / count})
    return True


def try_max_grad(plan: StagedPlan, dx: Buffer, dy: Buffer, places: Buffer, window: Window | None) -> bool:
    """Take over a gradient that is mostly zeros, or whose vectors would have one channel."""
    if not dy.numel:
        return False
    if window:
        overlaps = any(axis.span > axis.stride for axis in window)
    else:
        overlaps = any(inputs % outputs for inputs, outputs in zip(dx.shape[2:], dy.shape[2:], strict=True))
    needs_wide_copy = overlaps and is_half(dx.dtype)
    if dx.shape[1] > 1 and (dy.numel * _SPARSE > dx.numel or needs_wide_copy):
        return False
    plan.map({dx: 0})
    out, source, index = (pooling.as_pixels(plan.dense(x, CHANNELS_LAST)) for x in (dx, dy, places))
    plan.scatter(out, source, index, 1, "add" if overlaps else "set")
    return True
