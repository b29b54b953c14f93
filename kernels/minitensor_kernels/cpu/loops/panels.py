"""What the loop nests of products share: tasks, scratch, and the packing of panels."""

from minitensor_kernels.cpu.blocking import Blocks, Sweep
from minitensor_kernels.cpu.loops.support import helper, invoke, words
from minitensor_kernels.cpu.tile import ROWS

ROWS_PER_COPY = 16


@helper
def open_scratch(blocks: Blocks, part: int) -> int:
    """The address of a thread's scratch, which starts with a row of zeros."""
    scratch = blocks.scratch + part * blocks.scratch_size
    for index in range(blocks.tables_offset // 8):
        words(scratch)[index] = 0
    words(scratch + blocks.prefetch_offset)[0] = scratch  # what the micro-kernel prefetches when its list is empty
    return scratch


@helper
def describe_task(blocks: Blocks, task: int) -> tuple[int, int, int, int, int]:
    """The batch, the first row, the row after the last, the first column, and the count of columns."""
    rest, row_block = divmod(task, (blocks.rows + blocks.row_block - 1) // blocks.row_block)
    batch, column_block = divmod(rest, (blocks.columns + blocks.column_block - 1) // blocks.column_block)
    top, left = row_block * blocks.row_block, column_block * blocks.column_block
    return batch, top, min(top + blocks.row_block, blocks.rows), left, min(blocks.column_block, blocks.columns - left)


@helper
def next_block(blocks: Blocks, task: int, end: int) -> tuple[int, int]:
    """The task and the depth at which a thread will probably go on from `end`, as threads mostly take tasks in turn."""
    return (task, end) if end < blocks.depth else (task + blocks.threads, 0)


@helper
def packed_at(blocks: Blocks, weight: int, taps: int, start: int, depth: int, left: int) -> int:
    """A panel of a weight that was packed ahead, as all the panels of one block of the depth after another."""
    return weight + (start * blocks.columns + left * depth) * taps * blocks.item


@helper
def next_pixel(down: Sweep, along: Sweep, image: int, p: int, q: int) -> tuple[int, int, int]:
    if q + 1 < along.outputs:
        return image, p, q + 1
    return (image, p + 1, 0) if p + 1 < down.outputs else (image + 1, 0, 0)


@helper
def choose_addends(scratch_tables: int, accumulate: bool, bias: int, offset: int) -> int:
    """The micro-kernel's `addends`. The tables start with its outputs, and then have room for the bias."""
    if accumulate:
        return scratch_tables
    for row in range(ROWS):
        words(scratch_tables)[ROWS + row] = bias + offset
    return scratch_tables + 8 * ROWS if bias else 0


@helper
def pack_matrix(
    blocks: Blocks, panels: int, lines: int, source: int, row_step: int, column_step: int, rows: int, columns: int
) -> None:
    """Copy a matrix into the first `rows` lines of panels that have `lines` each, reading in the order of memory."""
    pitch = blocks.panel_width * blocks.item
    rows_at_once = ROWS_PER_COPY if 0 < column_step <= blocks.item else max(rows, 1)
    for top in range(0, rows, rows_at_once):
        for left in range(0, columns, blocks.panel_width):
            destination = panels + left * blocks.item * lines + top * pitch
            size = min(rows_at_once, rows - top), min(blocks.panel_width, columns - left)
            corner = source + top * row_step + left * column_step
            invoke(blocks.pack, (destination, pitch, corner, row_step, column_step, *size))


@helper
def clear_margin(blocks: Blocks, panels: int, lines: int, columns: int, zeros: int) -> None:
    """Zero the unused end of the last panel. Its products are dropped, but stray subnormals would slow them."""
    used = columns % blocks.panel_width
    if used:
        margin = panels + ((columns - used) * lines + used) * blocks.item
        invoke(
            blocks.pack,
            (margin, blocks.panel_width * blocks.item, zeros, 0, blocks.item, lines, blocks.panel_width - used),
        )
