"""The loop nest of a matrix product, which is also that of a convolution's weight gradient."""

from typing import NamedTuple

import llvmlite.binding as llvm

from minitensor_kernels.cpu.blocking import STRIP_ROWS, Product
from minitensor_kernels.cpu.loops.panels import (
    ROWS_PER_COPY,
    choose_addends,
    clear_margin,
    describe_task,
    next_pixel,
    open_scratch,
    pack_matrix,
    packed_at,
)
from minitensor_kernels.cpu.loops.prefetching import NOTHING, Region, list_prefetches, matrix_region, share_for_tile
from minitensor_kernels.cpu.loops.support import compile_kernel, helper, invoke, reader, take_next, words
from minitensor_kernels.cpu.tile import ROWS

_read_product = reader(Product)
_ENDING_ROWS = 2 * STRIP_ROWS  # whose results are still in the second-level cache


class Block(NamedTuple):
    """What a task reads for one block of the depth."""

    a: int  # its corner
    depth: int
    b: Region


@helper
def _pack_strided(job: Product, scratch: int, b: int, start: int, depth: int, left: int, columns: int) -> None:
    corner, panels = b + start * job.b.row_step + left * job.b.column_step, scratch + job.blocks.panels_offset
    pack_matrix(job.blocks, panels, depth, corner, job.b.row_step, job.b.column_step, depth, columns)


@helper
def _pack_windows(job: Product, scratch: int, b: int, start: int, depth: int, left: int, columns: int) -> None:
    """Copy the windows of `depth` output pixels, a run of pixels in one image row at a time."""
    blocks, down, along = job.blocks, job.down, job.along
    item, width, panels = blocks.item, blocks.panel_width, scratch + blocks.panels_offset
    channels, pitch, pixel_step = (
        blocks.columns // (down.taps * along.taps),
        width * item,
        along.stride * along.input_step,
    )
    rest, q = divmod(start, along.outputs)
    image, p = divmod(rest, down.outputs)
    first_tap, first_channel = divmod(left, channels)
    first_i, first_j = divmod(first_tap, along.taps)
    done = 0
    while done < depth:
        run = min(depth - done, along.outputs - q, 4 * ROWS_PER_COPY)
        column, channel, i, j = 0, first_channel, first_i, first_j
        while column < columns:
            place = column & (width - 1)
            count = min(channels - channel, width - place, columns - column)
            destination = panels + ((column - place) * depth + place) * item + done * pitch
            h, w = down.first + p * down.stride + i * down.dilation, along.first + q * along.stride + j * along.dilation
            # The pixels from `low` up to `high` read the image at this tap, and the others read padding.
            low, high = 0, run if 0 <= h < down.inputs else 0
            while low < high and w + low * along.stride < 0:
                low += 1
            while low < high and w + (high - 1) * along.stride >= along.inputs:
                high -= 1
            source = b + image * job.b.row_step + h * down.input_step + w * along.input_step + channel * item
            if low > 0:
                invoke(blocks.pack, (destination, pitch, scratch, 0, item, low, count))
            invoke(
                blocks.pack,
                (destination + low * pitch, pitch, source + low * pixel_step, pixel_step, item, high - low, count),
            )
            if high < run:
                invoke(blocks.pack, (destination + high * pitch, pitch, scratch, 0, item, run - high, count))
            column, channel = column + count, channel + count
            if channel == channels:
                channel, i, j = (0, i, j + 1) if j + 1 < along.taps else (0, i + 1, 0)
        done += run
        image, p, q = next_pixel(down, along, image, p, q + run - 1)


@helper
def _block_at(job: Product, task: int, start: int) -> Block:
    """A task's block at `start` along the depth, or its first if its split begins after that."""
    blocks = job.blocks
    if task >= blocks.tasks:
        return Block(0, 0, NOTHING)
    matrix, top, _, left, columns = describe_task(blocks, task)
    split, batch = divmod(matrix, job.batches)
    start = max(start, split * job.split_depth)
    depth = min(blocks.depth_block, blocks.depth - start)
    a = job.a.address + batch * job.a.batch_step + top * job.a.row_step + start * job.a.column_step
    if job.is_packed:
        b, width = packed_at(blocks, job.b.address, 1, start, depth, left), blocks.panel_width
        return Block(
            a, depth, matrix_region(b, depth * columns // width, width * blocks.item, width, blocks.item, blocks.item)
        )
    b = job.b.address + batch * job.b.batch_step + start * job.b.row_step + left * job.b.column_step
    return Block(a, depth, matrix_region(b, depth, job.b.row_step, columns, job.b.column_step, blocks.item))


@helper
def multiply_rows(
    job: Product,
    scratch: int,
    multiply: int,
    out: int,
    a: int,
    panels: int,
    rows: int,
    depth: int,
    columns: int,
    addends: int,
    following: Block,
) -> None:
    """Meanwhile, each tile prefetches its share of the next strip of a, and of the next block of b."""
    blocks, packs_strips = job.blocks, job.a.column_step != job.blocks.item
    outputs = scratch + blocks.tables_offset
    sources, prefetches = outputs + 16 * ROWS, scratch + blocks.prefetch_offset
    strip_rows = STRIP_ROWS if packs_strips else ROWS
    for top in range(0, rows, strip_rows):
        strip, pitch, height = a + top * job.a.row_step, job.a.row_step, min(strip_rows, rows - top)
        corner, width = (strip + height * pitch, depth) if top + height < rows else (following.a, following.depth)
        next_strip = matrix_region(corner, strip_rows, pitch, width, job.a.column_step, blocks.item)
        if packs_strips:
            packed = scratch + blocks.strip_offset
            invoke(blocks.pack, (packed, blocks.strip_pitch, strip, pitch, job.a.column_step, height, depth))
            strip, pitch = packed, blocks.strip_pitch
        for first in range(0, height, ROWS):
            for r in range(ROWS):
                row = min(first + r, height - 1)
                words(sources)[r] = strip + row * pitch
                words(outputs)[r] = out + (top + row) * blocks.columns * job.finish.item
            shares = share_for_tile(next_strip, height, first), share_for_tile(following.b, rows, top + first)
            tile = sources, 1, depth, panels, outputs, min(ROWS, height - first), columns, addends
            listed = list_prefetches(prefetches, shares)
            invoke(multiply, (*tile, prefetches, listed, job.finish.residual - job.out, 0, 0, 0))


def build(windows: bool) -> llvm.ModuleRef:
    pack_right = _pack_windows if windows else _pack_strided

    def kernel(args: int, part: int, parts: int) -> None:
        job = _read_product(args)
        blocks = job.blocks
        scratch, packed = open_scratch(blocks, part), (0, -1, -1)
        while True:
            task = take_next(args)
            if task >= blocks.tasks:
                return
            matrix, top, bottom, left, columns = describe_task(blocks, task)
            split, batch = divmod(matrix, job.batches)
            out = job.out + ((matrix * blocks.rows + top) * blocks.columns + left) * job.finish.item
            a = job.a.address + batch * job.a.batch_step + top * job.a.row_step
            b = job.b.address + batch * job.b.batch_step
            first = split * job.split_depth
            last = min(first + job.split_depth, blocks.depth)
            for start in range(first, max(last, first + 1), blocks.depth_block):
                depth = min(blocks.depth_block, last - start)
                panels = scratch + blocks.panels_offset
                if job.is_packed:
                    panels = packed_at(blocks, b, 1, start, depth, left)
                elif packed != (b, start, left):
                    packed = (b, start, left)
                    pack_right(job, scratch, b, start, depth, left, columns)
                    clear_margin(blocks, panels, depth, columns, scratch)
                bias = job.bias if split == 0 else 0
                addends = choose_addends(scratch + blocks.tables_offset, start > first, bias, left * blocks.item)
                # The threads mostly take the tasks in turn.
                upcoming = (task, start + depth) if start + depth < last else (task + blocks.threads, 0)
                next_a, next_depth, next_b = _block_at(job, *upcoming)
                following = Block(next_a, next_depth, NOTHING if windows else next_b)
                block_a = a + start * job.a.column_step
                multiply = job.finish.multiply if start + depth == last else blocks.multiply
                ends = job.ending != 0 and start + depth == last
                rows_at_once = _ENDING_ROWS if ends else bottom - top
                for row in range(top, bottom, rows_at_once):
                    rows = min(rows_at_once, bottom - row)
                    then = following if row + rows == bottom else Block(block_a + rows * job.a.row_step, depth, NOTHING)
                    corner = out + (row - top) * blocks.columns * job.finish.item
                    multiply_rows(job, scratch, multiply, corner, block_a, panels, rows, depth, columns, addends, then)
                    block_a += rows * job.a.row_step
                    if ends:
                        invoke(job.ending, (args + job.ending_offset, row, row + rows, left, left + columns))

    return compile_kernel(kernel)
