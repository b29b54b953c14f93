"""The loop nest of the products of groups. It reads each group's bounds as it comes to its tasks."""

import llvmlite.binding as llvm

from minitensor_kernels.cpu.grouped import Groups
from minitensor_kernels.cpu.loops.matmul import Block, multiply_rows
from minitensor_kernels.cpu.loops.panels import choose_addends, clear_margin, describe_task, open_scratch, pack_matrix
from minitensor_kernels.cpu.loops.prefetching import NOTHING
from minitensor_kernels.cpu.loops.support import compile_kernel, helper, invoke, reader, take_next, words

_read_groups = reader(Groups)
_HALF, _WIDE = 2, 4  # bytes


@helper
def _pack(job: Groups, part: int, scratch: int, corner: int, depth: int, columns: int) -> None:
    row_step, column_step, panels = job.b.row_step, job.b.column_step, scratch + job.blocks.panels_offset
    if job.widen:
        room = job.rooms + part * job.room_size
        if column_step == _HALF:
            invoke(job.widen, (room, corner, row_step, depth, columns))
            corner, row_step, column_step = room, columns * _WIDE, _WIDE
        else:
            invoke(job.widen, (room, corner, column_step, columns, depth))
            corner, row_step, column_step = room, _WIDE, depth * _WIDE
    pack_matrix(job.blocks, panels, depth, corner, row_step, column_step, depth, columns)
    clear_margin(job.blocks, panels, depth, columns, scratch)


def build() -> llvm.ModuleRef:
    def kernel(args: int, part: int, parts: int) -> None:
        job = _read_groups(args)
        blocks = job.blocks
        scratch = open_scratch(blocks, part)
        while True:
            task = take_next(args)
            if task >= blocks.tasks:
                return
            group, top, bottom, left, columns = describe_task(blocks, task)
            first, last = words(job.bounds)[group], words(job.bounds)[group + 1]
            if job.cuts_depth:
                row = group * blocks.rows + top
            else:
                count = last - first
                top, bottom = first + top * count // blocks.rows, first + bottom * count // blocks.rows
                row, first, last = top, 0, blocks.depth
            if top == bottom:
                continue
            out = job.out + (row * blocks.columns + left) * blocks.item
            a, b = job.a.address + top * job.a.row_step, job.b.address + group * job.b.batch_step
            for start in range(first, max(last, first + 1), blocks.depth_block):
                depth = min(blocks.depth_block, last - start)
                _pack(job, part, scratch, b + start * job.b.row_step + left * job.b.column_step, depth, columns)
                addends = choose_addends(scratch + blocks.tables_offset, start > first, 0, 0)
                corner, following = a + start * job.a.column_step, Block(0, 0, NOTHING)
                panels = scratch + blocks.panels_offset
                multiply_rows(
                    job, scratch, blocks.multiply, out, corner, panels, bottom - top, depth, columns, addends, following
                )

    return compile_kernel(kernel)
