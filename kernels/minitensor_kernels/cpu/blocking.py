"""How a matrix product is cut into tasks, and the arguments that its loop nests read.

A task is a block of rows by a block of columns. For each block of the depth, its thread packs that part of the right
operand into panels that stay in the second-level cache, and streams the rows past them. Only the blocks of the depth
affect rounding, and those depend on the shapes alone.

Fields of the argument records count bytes, unless they count rows, columns or taps. Those typed `Any` are addresses.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target, tile
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.cpu.winograd_transforms import Tiles
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.layout import ceil_div, round_up

STRIP_ROWS = 48  # rows of a strided left operand that are packed together: whole tiles and whole vectors
MOST_PREFETCHES = 512  # for one call of the micro-kernel

_TASKS_PER_THREAD = 4
_MULTIPLIES_PER_WORK = 16
_PACKING_COST_IN_ROWS = 24  # packing a panel takes as long as multiplying this many rows by it
_FETCHING_COST_IN_ROWS = 40  # likewise, waiting for one that has not been prefetched
# In columns: bringing a row of the left operand into the cache, and transposing it on the way.
_STREAMING_COST_IN_COLUMNS, _TRANSPOSING_COST_IN_COLUMNS = 8, 20


class Problem(NamedTuple):
    """A batch of products to cut into tasks. Each tap has panels of its own."""

    factors: str  # their dtype
    batches: int
    rows: int
    columns: int
    depth: int
    depth_block: int
    taps: int = 1
    row_multiple: int = tile.ROWS
    largest_task: tuple[int, int] | None = None  # its rows and columns, unless the cache is to decide
    packs_strips: bool = False
    column_multiple: int = 1  # a task has whole panels in any case


class Blocks(NamedTuple):
    next_task: int  # the counter that threads draw tasks from
    tasks: int
    threads: int
    work: int
    multiply: Any
    pack: Any
    item: int
    panel_width: int
    rows: int
    columns: int
    depth: int
    row_block: int
    column_block: int
    depth_block: int
    # Each thread's scratch holds zeros, tables of row addresses, a prefetch list, a left strip, and the panels.
    scratch: Any
    scratch_size: int
    tables_offset: int
    prefetch_offset: int
    strip_offset: int
    strip_pitch: int
    panels_offset: int


class Sweep(NamedTuple):
    """One axis of a convolution: output `p` and tap `t` meet input `first + p * stride + t * dilation`."""

    outputs: int = 1
    inputs: int = 1
    taps: int = 1
    first: int = 0
    stride: int = 1
    dilation: int = 1
    input_step: int = 0
    output_step: int = 0
    weight_step: int = 0


class Matrices(NamedTuple):
    address: Any
    batch_step: int
    row_step: int
    column_step: int


class Finish(NamedTuple):
    """The micro-kernel for the last block of the depth, and what its epilogue reads and writes."""

    multiply: Any
    item: int  # of the result
    residual: Any
    moments: Any
    moments_pitch: int
    run: int  # rows that share their moments. It divides the row block


class Product(NamedTuple):
    """out[split][batch] = a[batch] @ b[batch], over one split of the depth.

    For a weight gradient, `b` is a batch of images: `row_step` leads to the next image, a row is an output pixel, and
    the columns are that pixel's window, tap by tap.
    """

    blocks: Blocks
    finish: Finish
    batches: int
    split_depth: int
    out: Any
    bias: Any
    a: Matrices
    b: Matrices
    down: Sweep = Sweep()
    along: Sweep = Sweep()
    is_packed: int = 0  # whether b lies as panels already
    ending: Any = 0  # a routine for each block of the result, as in `endings`
    ending_offset: int = 0  # from this record to that routine's arguments


class Ending(NamedTuple):
    """Routines of `endings` for each tile of a convolution, and how far from the record their arguments are."""

    run: int = 0  # rows that share their sums. It divides the row block. Without it, there can be no ending
    map: Any = 0
    map_offset: int = 0
    sums: Any = 0
    sums_offset: int = 0
    first_operand: Any = 0  # of two that lie as the result does, to prefetch
    second_operand: Any = 0


class Convolution(NamedTuple):
    """Rows are output pixels, columns are filters, and the depth is channels. The batches are groups."""

    blocks: Blocks
    finish: Finish
    y: Any
    y_image_step: int
    x: Any
    x_image_step: int
    bias: Any
    weight: Matrices
    is_packed: int  # whether the weight lies as panels already
    down: Sweep
    along: Sweep
    ending: Ending


class Winograd(NamedTuple):
    """From an image, or its planes, to the result. Rows are tiles, columns are filters, and the depth is channels."""

    blocks: Blocks
    planes: int
    spread_image: Any  # with this routine, a task makes its own tiles' planes, and their address counts from its room
    image: Tiles  # its arguments for all of the tiles
    inputs: Matrices  # the batches are planes
    weight: Matrices  # the batches are taps
    is_packed: int  # as for a `Convolution`. The weight's steps are then those within a panel
    spread: Any  # the routine from the filters' taps to panels
    panels_step: int  # from plane to plane
    rooms: Any  # each thread's holds some taps on their way to that routine, and then the planes of a task's products
    room_size: int
    products_offset: int
    products_step: int
    collect: Any  # the routine from those planes to the result
    result: Tiles  # its arguments for all of the tiles and filters
    item: int  # of the images


def even_block(total: int, most: int, multiple: int) -> int:
    """The size of equal blocks that cover `total`: a multiple of `multiple`, and no more than `most` rounded up."""
    return round_up(max(ceil_div(total, max(ceil_div(total, max(most, 1)), 1)), 1), multiple)


def spread_over_sets(size: int) -> int:
    """A step between runs of this size: an odd number of cache lines, so that they fall into different sets."""
    return round_up(size, tile.CACHE_LINE) | tile.CACHE_LINE


def _multiply(factors: str, result: str, epilogue: Epilogue) -> Kernel:
    flags = bool(epilogue.residual), epilogue.relu, epilogue.measures
    return Kernel("cpu.tile", "build_multiply", (factors, result, *flags))


def _fitting_columns(problem: Problem) -> int:
    """Whole panels that fill at most half of the cache, or else one."""
    width = tile.panel_width(problem.factors)
    panel_bytes = max(problem.taps, 1) * problem.depth_block * width * ITEMSIZE[problem.factors]
    return max(target.level2_cache_bytes() // 2 // panel_bytes, 1) * width


def _cuts(problem: Problem, threads: int) -> Iterator[tuple[int, int]]:
    """The rows and columns that a task might have."""
    narrowest = math.lcm(tile.panel_width(problem.factors), problem.column_multiple)
    most_rows, most_columns = problem.largest_task or (problem.rows, _fitting_columns(problem))
    fewest_down, fewest_across = ceil_div(problem.rows, most_rows), ceil_div(problem.columns, most_columns)
    for across in (fewest_across, fewest_across + 1, *(fewest_across << doublings for doublings in range(1, 8))):
        column_block = round_up(ceil_div(problem.columns, across), narrowest)
        for down in range(fewest_down, fewest_down + 2 * _TASKS_PER_THREAD * threads):
            yield round_up(ceil_div(problem.rows, down), problem.row_multiple), column_block
        if column_block == narrowest:
            return


def _task_count(problem: Problem, row_block: int, column_block: int) -> int:
    return problem.batches * ceil_div(problem.rows, row_block) * ceil_div(problem.columns, column_block)


def _estimated_time(problem: Problem, threads: int, row_block: int, column_block: int) -> float:
    # A thread keeps its panels from task to task if there is only one set of them.
    repacks = problem.depth > problem.depth_block or problem.columns > column_block or problem.batches > 1
    row_cost = _TRANSPOSING_COST_IN_COLUMNS if problem.packs_strips else _STREAMING_COST_IN_COLUMNS
    task = (row_block + repacks * _PACKING_COST_IN_ROWS) * (column_block + row_cost)
    # Nothing prefetches a thread's first block.
    start = _FETCHING_COST_IN_ROWS * column_block * problem.depth_block / max(problem.depth, problem.depth_block)
    # Threads finish a fraction of a task apart even when the tasks divide evenly.
    return start + task * (ceil_div(_task_count(problem, row_block, column_block), threads) + (threads > 1) / 4)


def make_blocks(plan: StagedPlan, problem: Problem) -> Blocks:
    factors, batches, rows, columns, depth, depth_block, taps, *_ = problem
    item, width = ITEMSIZE[factors], tile.panel_width(factors)
    work = batches * columns * ((rows + _PACKING_COST_IN_ROWS) * depth * taps // _MULTIPLIES_PER_WORK + rows)
    threads = plan.parts_for(work, plan.threads)
    row_block, column_block = min(_cuts(problem, threads), key=lambda cut: _estimated_time(problem, threads, *cut))
    tasks = _task_count(problem, row_block, column_block)
    threads = min(threads, tasks)

    tables_offset = round_up(max(depth_block, width) * item, 64)
    prefetch_offset = tables_offset + round_up(8 * tile.ROWS * (taps + 2), 64)
    strip_offset = prefetch_offset + 8 * MOST_PREFETCHES
    strip_pitch = spread_over_sets(depth_block * item)
    panels_offset = strip_offset + problem.packs_strips * STRIP_ROWS * strip_pitch
    scratch_size = panels_offset + taps * spread_over_sets(depth_block * column_block * item)
    scratch = plan.temporary("uint8", [threads, scratch_size]).address

    multiply = _multiply(factors, "float32" if factors == PAIR else factors, PLAIN)
    return Blocks(
        0, tasks, threads, work, multiply, Kernel("cpu.tile", "build_pack", (factors,)), item, width,
        rows, columns, depth, row_block, column_block, depth_block,
        scratch, scratch_size, tables_offset, prefetch_offset, strip_offset, strip_pitch, panels_offset,
    )  # fmt: skip


def make_finish(
    blocks: Blocks, factors: str, result: str, epilogue: Epilogue, moments: Moments | None = None
) -> Finish:
    residual = epilogue.residual.address if epilogue.residual else 0
    table = (moments.table.address, moments.table.byte_strides[1], moments.run) if moments else (0, 0, blocks.row_block)
    return Finish(_multiply(factors, result, epilogue), ITEMSIZE[result], residual, *table)


def _flatten(record: tuple) -> Iterator[Any]:
    for field in record:
        is_record = isinstance(field, Blocks | Ending | Finish | Sweep | Matrices | Tiles)
        yield from _flatten(field) if is_record else (field,)


def add_blocked_stage(plan: StagedPlan, kernel: Kernel, record: Product | Convolution | Winograd) -> None:
    plan.add_stage(kernel, list(_flatten(record)), record.blocks.work, record.blocks.threads)
