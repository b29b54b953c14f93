"""The loop nest of a convolution's forward pass, which is also that of its input gradient."""

import llvmlite.binding as llvm

from minitensor_kernels.cpu.blocking import Convolution, Ending, Matrices
from minitensor_kernels.cpu.loops.panels import (
    choose_addends,
    clear_margin,
    describe_task,
    next_block,
    next_pixel,
    open_scratch,
    pack_matrix,
    packed_at,
)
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

_read_convolution = reader(Convolution)


@helper
def _corner(weight: Matrices, group: int, start: int, left: int) -> int:
    return weight.address + group * weight.batch_step + start * weight.row_step + left * weight.column_step


@helper
def _weights_at(job: Convolution, task: int, start: int) -> Region:
    blocks, weight, taps = job.blocks, job.weight, job.down.taps * job.along.taps
    if task >= blocks.tasks:
        return NOTHING
    group, _, _, left, columns = describe_task(blocks, task)
    corner, depth = _corner(weight, group, start, left), min(blocks.depth_block, blocks.depth - start)
    if job.is_packed:
        return run_region(
            packed_at(blocks, weight.address, taps, start, depth, left), taps * depth * columns * blocks.item
        )
    return filters_region(corner, weight, depth, columns, taps, job.along.weight_step, blocks.item)


@helper
def _new_pixels(job: Convolution, x: int, image: int, p: int, q: int, depth: int, from_bottom: int) -> Region:
    """One row of the windows of the tile that starts at this output, unless the outputs above have read it."""
    down, along, length = job.down, job.along, depth * job.blocks.item
    if from_bottom >= min(down.taps, down.stride) or along.input_step < length:  # thin images stream well enough
        return NOTHING
    h, w = down.first + p * down.stride + (down.taps - 1 - from_bottom) * down.dilation, along.first + q * along.stride
    pixel = x + image * job.x_image_step + h * down.input_step + w * along.input_step
    if along.taps == 1:
        return Region(pixel, ROWS, along.stride * along.input_step, length)
    return Region(pixel, (ROWS - 1) * along.stride + along.taps, along.input_step, length)


@helper
def _twin(job: Convolution, operand: int, output: int, columns: int) -> Region:
    """The same tile of an operand that lies as the result does."""
    if not (operand and output):
        return NOTHING
    return Region(operand + output - job.y, ROWS, job.along.output_step, columns * job.finish.item)


@helper
def _end(ending: Ending, args: int, top: int, bottom: int, left: int, columns: int, resumes: bool) -> None:
    if ending.map:
        invoke(ending.map, (args + ending.map_offset, top, bottom, left, left + columns))
    invoke(ending.sums, (args + ending.sums_offset, top, bottom, left, left + columns, top // ending.run, int(resumes)))


@helper
def _pack_weights(job: Convolution, scratch: int, weight: int, depth: int, columns: int) -> None:
    blocks, down, along = job.blocks, job.down, job.along
    item, taps, panels = blocks.item, down.taps * along.taps, scratch + blocks.panels_offset
    pitch, depth_step, column_step = blocks.panel_width * item, job.weight.row_step, job.weight.column_step
    if taps > 1 and along.weight_step == item and down.weight_step == along.taps * item:
        # The taps are the only run of consecutive weights, so they are what the packer transposes.
        for left in range(0, columns, blocks.panel_width):
            panel, width = panels + left * item * taps * depth, min(blocks.panel_width, columns - left)
            for k in range(depth):
                source = weight + k * depth_step + left * column_step
                invoke(blocks.pack, (panel + k * pitch, depth * pitch, source, item, column_step, taps, width))
    else:
        for tap in range(taps):
            source = weight + tap // along.taps * down.weight_step + tap % along.taps * along.weight_step
            pack_matrix(
                blocks, panels + tap * depth * pitch, taps * depth, source, depth_step, column_step, depth, columns
            )
    clear_margin(blocks, panels, taps * depth, columns, scratch)


@helper
def _multiply_pixels(
    job: Convolution,
    args: int,
    scratch: int,
    multiply: int,
    y: int,
    x: int,
    panels: int,
    top: int,
    bottom: int,
    depth: int,
    columns: int,
    addends: int,
    moments: int,
    next_weights: Region,
) -> None:
    """Meanwhile, each tile prefetches the pixels of the one after, and its share of the next block of weights.

    `args` is the job's address if the tiles are to take its ending, and otherwise null.
    """
    blocks, down, along = job.blocks, job.down, job.along
    outputs = scratch + blocks.tables_offset
    sources, prefetches, taps = outputs + 16 * ROWS, scratch + blocks.prefetch_offset, down.taps * along.taps
    rest, q = divmod(top, along.outputs)
    image, p = divmod(rest, down.outputs)
    for first in range(top, bottom, ROWS):
        for r in range(ROWS):
            words(outputs)[r] = y + image * job.y_image_step + p * down.output_step + q * along.output_step
            entry, h = r, down.first + p * down.stride
            for _ in range(down.taps):
                line, w = x + image * job.x_image_step + h * down.input_step, along.first + q * along.stride
                for _ in range(along.taps):
                    inside = (h >= 0) & (h < down.inputs) & (w >= 0) & (w < along.inputs)
                    words(sources)[entry] = line + w * along.input_step if inside else scratch
                    entry, w = entry + ROWS, w + along.dilation
                h += down.dilation
            if first + r + 1 < bottom:  # past the end, the last pixel repeats
                image, p, q = next_pixel(down, along, image, p, q)
        pixels = _new_pixels(job, x, image, p, q, depth, 0), _new_pixels(job, x, image, p, q, depth, 1)
        below = words(outputs)[0] + ROWS * along.output_step if args else 0
        operands = (
            _twin(job, job.ending.first_operand, below, columns),
            _twin(job, job.ending.second_operand, below, columns),
        )
        wanted = *pixels, *operands, share_for_tile(next_weights, bottom - top, first - top)
        for_epilogue = job.finish.residual - job.y, moments, job.finish.moments_pitch, int(first == top)
        tile = sources, taps, depth, panels, outputs, min(ROWS, bottom - first), columns, addends
        invoke(multiply, (*tile, prefetches, list_prefetches(prefetches, wanted), *for_epilogue))
        if args:
            _end(
                job.ending, args, first, min(first + ROWS, bottom), (y - job.y) // job.finish.item, columns, first > top
            )


def _kernel(args: int, part: int, parts: int) -> None:
    job = _read_convolution(args)
    blocks, finish, weight = job.blocks, job.finish, job.weight
    scratch, packed = open_scratch(blocks, part), (-1, -1, -1)
    while True:
        task = take_next(args)
        if task >= blocks.tasks:
            return
        group, top, bottom, left, columns = describe_task(blocks, task)
        first_filter = group * blocks.columns + left
        y, filter_offset = job.y + first_filter * finish.item, first_filter * blocks.item
        for start in range(0, max(blocks.depth, 1), blocks.depth_block):
            depth = min(blocks.depth_block, blocks.depth - start)
            panels = scratch + blocks.panels_offset
            if job.is_packed:
                panels = packed_at(blocks, weight.address, job.down.taps * job.along.taps, start, depth, left)
            elif packed != (group, start, left):
                packed = (group, start, left)
                _pack_weights(job, scratch, _corner(weight, group, start, left), depth, columns)
            x = job.x + (group * blocks.depth + start) * blocks.item
            addends = choose_addends(scratch + blocks.tables_offset, start > 0, job.bias, filter_offset)
            multiply = finish.multiply if start + depth == blocks.depth else blocks.multiply
            ends = args if job.ending.sums and start + depth == blocks.depth else 0
            next_weights = _weights_at(job, *next_block(blocks, task, start + depth))
            runs = (bottom - top + finish.run - 1) // finish.run
            for first in range(top, bottom, finish.run):
                last = min(first + finish.run, bottom)
                moments = finish.moments + first // finish.run * 3 * finish.moments_pitch + filter_offset
                share = share_of(next_weights, runs, (bottom - 1 - first) // finish.run)
                _multiply_pixels(
                    job, ends, scratch, multiply, y, x, panels, first, last, depth, columns, addends, moments, share
                )


def build() -> llvm.ModuleRef:
    return compile_kernel(_kernel)
