"""The loop nest of Winograd's forward pass, which is also that of its input gradient.

A task transforms its own filters, straight into panels, and transforms its own products back. So only the image's
planes ever pass from one core to another, and not even those if the task has all the filters.
"""

import llvmlite.binding as llvm

from minitensor_kernels.cpu.blocking import Winograd
from minitensor_kernels.cpu.loops.panels import describe_task, next_block, open_scratch, packed_at
from minitensor_kernels.cpu.loops.prefetching import (
    NOTHING,
    Region,
    filters_region,
    list_prefetches,
    run_region,
    share_for_tile,
    share_of,
)
from minitensor_kernels.cpu.loops.support import compile_kernel, helper, invoke, reader, take_next, words
from minitensor_kernels.cpu.tile import ROWS
from minitensor_kernels.cpu.winograd_transforms import LANES, TAPS, Tiles

_read_winograd = reader(Winograd)
_FILTER_TAPS = TAPS * TAPS


@helper
def _corner(job: Winograd, start: int, depth: int, left: int) -> int:
    if job.is_packed:
        return packed_at(job.blocks, job.weight.address, _FILTER_TAPS, start, depth, left)
    return job.weight.address + start * job.weight.row_step + left * job.weight.column_step


@helper
def _weights_at(job: Winograd, task: int, start: int) -> Region:
    """What a thread will transform for this block, which is nothing if all tasks share one set of panels."""
    blocks, weight = job.blocks, job.weight
    if task >= blocks.tasks or (blocks.depth <= blocks.depth_block and blocks.columns <= blocks.column_block):
        return NOTHING
    _, _, _, left, columns = describe_task(blocks, task)
    depth = min(blocks.depth_block, blocks.depth - start)
    corner = _corner(job, start, depth, left)
    if job.is_packed:
        return run_region(corner, _FILTER_TAPS * depth * columns * blocks.item)
    return filters_region(corner, weight, depth, columns, _FILTER_TAPS, weight.batch_step, blocks.item)


@helper
def _pack_taps(job: Winograd, taps: int, corner: int, columns: int) -> None:
    """Copy LANES channels of some filters as [channel][tap][filter], in the longest runs that the weight has."""
    pack, pitch = job.blocks.pack, job.blocks.panel_width * job.blocks.item
    _, tap_step, channel_step, filter_step = job.weight
    channel_pitch = _FILTER_TAPS * pitch
    if channel_step == _FILTER_TAPS * tap_step:
        invoke(pack, (taps, pitch, corner, tap_step, filter_step, LANES * _FILTER_TAPS, columns))
    elif channel_step == job.blocks.item:
        for tap in range(_FILTER_TAPS):
            source = corner + tap * tap_step
            invoke(pack, (taps + tap * pitch, channel_pitch, source, channel_step, filter_step, LANES, columns))
    else:
        for channel in range(LANES):
            source = corner + channel * channel_step
            invoke(pack, (taps + channel * channel_pitch, pitch, source, tap_step, filter_step, _FILTER_TAPS, columns))


@helper
def _spread_filters(job: Winograd, scratch: int, taps: int, start: int, depth: int, left: int, columns: int) -> None:
    """A few channels at a time, so that their taps go from the packer to the transform in the first-level cache."""
    blocks, weight = job.blocks, job.weight
    for column in range(0, columns, blocks.panel_width):
        width = min(blocks.panel_width, columns - column)
        for top in range(0, depth, LANES):
            _pack_taps(job, taps, _corner(job, start, depth, left + column) + top * weight.row_step, width)
            line = scratch + blocks.panels_offset + (column * depth + top * blocks.panel_width) * blocks.item
            invoke(job.spread, (line, job.panels_step, taps, width))


@helper
def _multiply_planes(
    job: Winograd,
    scratch: int,
    planes: int,
    products: int,
    rows: int,
    start: int,
    depth: int,
    columns: int,
    far: tuple[Region, Region],
) -> None:
    """Meanwhile, each tile prefetches the inputs of the one after, and its share of what is `far`."""
    blocks, inputs = job.blocks, job.inputs
    outputs, prefetches = scratch + blocks.tables_offset, scratch + blocks.prefetch_offset
    sources, addends = outputs + 16 * ROWS, outputs if start else 0
    for plane in range(job.planes):
        a = planes + plane * inputs.batch_step + start * blocks.item
        panels, out = scratch + blocks.panels_offset + plane * job.panels_step, products + plane * job.products_step
        one, other = share_of(far[0], job.planes, plane), share_of(far[1], job.planes, plane)
        for first in range(0, rows, ROWS):
            for r in range(ROWS):
                row = min(first + r, rows - 1)
                words(sources)[r] = a + row * inputs.row_step
                words(outputs)[r] = out + row * columns * blocks.item
            next_a = a + (first + ROWS) * inputs.row_step if first + ROWS < rows else a + inputs.batch_step
            wanted = (
                Region(next_a, ROWS, inputs.row_step, depth * blocks.item),
                share_for_tile(one, rows, first),
                share_for_tile(other, rows, first),
            )
            tile = sources, 1, depth, panels, outputs, min(ROWS, rows - first), columns, addends
            invoke(blocks.multiply, (*tile, prefetches, list_prefetches(prefetches, wanted), 0, 0, 0, 0))


@helper
def _transform(
    job: Winograd,
    routine: int,
    whole: Tiles,
    room: int,
    planes: int,
    step: int,
    top: int,
    bottom: int,
    left: int,
    columns: int,
) -> None:
    """Between some tiles and channels of an image, and their planes. The routine's record goes first in the room."""
    offset = left * job.item
    part = Tiles(
        whole.first + top, whole.first + bottom, whole.down, whole.across, whole.top, whole.left,
        columns, whole.height, whole.width, whole.image + offset, whole.image_step, whole.row_step, whole.pixel_step,
        whole.outside + left * job.blocks.item, whole.residual + offset, planes, step,
    )  # fmt: skip
    for place, field in enumerate(part):
        words(room)[place] = field
    invoke(routine, (room, 0, 1))


@helper
def _rows_of(job: Winograd, image: Tiles, top: int, bottom: int) -> Region:
    """About those of the image that hold these tiles, unless its pixels lie apart."""
    if image.pixel_step != image.channels * job.item:
        return NOTHING
    first, last = top // image.across, (min(bottom, image.last) + image.across - 1) // image.across
    line = image.image_step // image.down
    return run_region(image.image + first * line, max(last - first, 0) * line)


def _kernel(args: int, part: int, parts: int) -> None:
    job = _read_winograd(args)
    blocks, room = job.blocks, job.rooms + part * job.room_size
    scratch, products, spread = open_scratch(blocks, part), room + job.products_offset, (-1, -1)
    while True:
        task = take_next(args)
        if task >= blocks.tasks:
            return
        _, top, bottom, left, columns = describe_task(blocks, task)
        planes = job.inputs.address + (room if job.spread_image else top * job.inputs.row_step)
        if job.spread_image:
            _transform(
                job, job.spread_image, job.image, room, planes, job.inputs.batch_step, top, bottom, 0, blocks.depth
            )
        for start in range(0, blocks.depth, blocks.depth_block):
            depth = min(blocks.depth_block, blocks.depth - start)
            if spread != (start, left):
                spread = (start, left)
                _spread_filters(job, scratch, room, start, depth, left, columns)
            far = _weights_at(job, *next_block(blocks, task, start + depth)), NOTHING
            if job.spread_image:
                later = blocks.threads * blocks.row_block
                far = _rows_of(job, job.image, top + later, bottom + later), _rows_of(job, job.result, top, bottom)
            _multiply_planes(job, scratch, planes, products, bottom - top, start, depth, columns, far)
        _transform(job, job.collect, job.result, room, products, job.products_step, top, bottom, left, columns)


def build() -> llvm.ModuleRef:
    return compile_kernel(_kernel)
