"""A product's loops and its register tile in one kernel, which reads both operands where they lie."""

import itertools
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import pair_product, tile
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.dtypes import ITEMSIZE, is_half, widened
from minitensor_kernels.emit import Value, least, select

BATCHES, PANELS, ROW_BLOCKS = range(3)  # the loops that the parts may share


class Variant(NamedTuple):
    """The columns are whole panels, if there are any, and then `last_vectors` more vectors."""

    factors: str
    result: str  # if it is half precision, the depth must be one block
    height: int  # of a tile
    has_whole: bool
    last_vectors: int
    is_masked: bool
    prefetches: bool  # a tile's outputs, and the next block of a packed b
    adds_residual: bool
    relu: bool
    has_bias_rows: bool  # whether the bias is a matrix that lies as the result does
    is_odd: bool  # whether the last pair in each row of a lacks its second half. The depth must then be one block


class Job(NamedTuple):
    """Steps count bytes."""

    out: Any
    bias: Any
    residual: Any
    a: Any
    a_batch_step: Any
    a_row_step: Any
    a_depth_step: Any
    b: Any
    b_batch_step: Any
    b_depth_step: Any
    b_column_step: Any
    panel_step: Any
    pack: Any  # the routine that copies a matrix of b to the stack, or null if its rows are consecutive already
    batches: Any
    rows: Any
    columns: Any
    depth: Any
    row_block: Any
    depth_block: Any
    shared_loop: Any
    is_backwards: Any  # whether the whole panels are taken from the last to the first


class _Panel(NamedTuple):
    """Some columns of one matrix of b, with a mask for each of their vectors."""

    batch: Value
    left: Value
    address: Value
    pitch: Value
    masks: list[Value | None]


def _multiply_tile(job: Job, variant: Variant, panel: _Panel, top: Value, start: Value) -> None:
    code, (factors, result, height, *_), dtype = top.code, variant, widened(variant.result)
    (lanes, _), item, rows = tile.tile_shape(factors), ITEMSIZE[factors], job.rows - top
    vectors = [(at * lanes, mask) for at, mask in enumerate(panel.masks)]
    sums = [[code.variable(code.value(0, dtype).splat(lanes)) for _ in vectors] for _ in range(height)]
    a = job.a + panel.batch * job.a_batch_step + top * job.a_row_step
    starts = [a + least(rows - 1, r) * job.a_row_step for r in range(height)]  # past the end, the last row repeats
    corner = ((panel.batch * job.rows + top) * job.columns + panel.left) * ITEMSIZE[result]
    for r, (at, _) in itertools.product(range(height), vectors):
        place = corner + (job.columns * r + at) * ITEMSIZE[result]
        if variant.prefetches:
            code.prefetch(job.out + place, write=True)
        if variant.has_bias_rows:
            code.prefetch(job.bias + place, level=2)
    ahead = panel.address + job.depth_block * panel.pitch + (top // height & 1) * (2 * tile.CACHE_LINE)

    def step(k: Value, stored: str) -> None:
        line = [code.load(panel.address + k * panel.pitch + at * item, factors, lanes, mask) for at, mask in vectors]
        for half in range(2 * variant.prefetches):  # two tiles ask for all of it between them
            code.prefetch(ahead + k * panel.pitch + half * tile.CACHE_LINE, level=2)
        for row, totals in zip(starts, sums, strict=True):
            factor = code.load(row + k * job.a_depth_step, stored).to(factors).splat(lanes)
            for vector, total in zip(line, totals, strict=True):
                total.value = pair_product.add_product(factor, vector, total.value)

    with code.loop(start, least(start + job.depth_block, job.depth - variant.is_odd)) as k:
        step(k, factors)
    if variant.is_odd:
        step(job.depth - 1, "uint16")
    for r, totals in enumerate(sums):
        row = corner + job.columns * (r * ITEMSIZE[result])
        bias = job.bias + (row if variant.has_bias_rows else panel.left * item)
        with code.when(rows > r):
            with code.when((start > 0) | (job.bias != 0)):
                addend = bias if is_half(result) else select(start > 0, job.out + row, bias)
                for (at, mask), total in zip(vectors, totals, strict=True):
                    total.value += code.load(addend + at * item, dtype, lanes, mask)
            for (at, mask), total in zip(vectors, totals, strict=True):
                place = row + at * ITEMSIZE[result]
                residual = code.load(job.residual + place, result, lanes, mask) if variant.adds_residual else None
                code.store(job.out + place, pair_product.stored(total.value, residual, variant.relu, result), mask)


def build(variant: Variant) -> ir.Module:
    module, item, (lanes, widest) = ir.Module(), ITEMSIZE[variant.factors], tile.tile_shape(variant.factors)
    width = lanes * widest
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        job = Job(*code.words(args, len(Job._fields)))

        def share(loop: int, count: Value) -> tuple[Value, Value]:
            is_shared = job.shared_loop == loop
            return select(is_shared, count * part // parts, 0), select(is_shared, count * (part + 1) // parts, count)

        batches, panels = share(BATCHES, job.batches), share(PANELS, (job.columns + (width - 1)) // width)
        blocks, whole = share(ROW_BLOCKS, (job.rows + job.row_block - 1) // job.row_block), job.columns // width
        packs, packed_pitch = job.pack != 0, ((job.columns + (lanes - 1)) & -lanes) * item
        room = (code.stack(select(packs, packed_pitch * job.depth // 8 + 8, 0)) + 63) & -64
        pitch, panel_step = select(packs, packed_pitch, job.b_depth_step), select(packs, width * item, job.panel_step)
        last_mask = code.first_lanes(job.columns & (lanes - 1), lanes) if variant.is_masked else None

        def run_panel(batch: Value, b: Value, top: Value, number: Value, masks: list[Value | None]) -> None:
            panel = _Panel(batch, number * width, select(packs, room, b) + number * panel_step, pitch, masks)
            with (
                code.loop(0, job.depth, job.depth_block) as start,
                code.loop(top, least(top + job.row_block, job.rows), variant.height) as row,
            ):
                _multiply_tile(job, variant, panel, row, start)

        with code.loop(*batches) as batch:
            b = job.b + batch * job.b_batch_step
            with code.when(packs & ((job.b_batch_step != 0) | (batch == batches[0]))):
                steps = job.b_depth_step, job.b_column_step
                code.call(job.pack, room, pitch, b, *steps, job.depth, job.columns, result=None)
            with code.loop(*blocks) as block:
                top = block * job.row_block
                if variant.has_whole:
                    with code.loop(panels[0], stop := least(panels[1], whole)) as turn:
                        number = select(job.is_backwards != 0, panels[0] + stop - 1 - turn, turn)
                        run_panel(batch, b, top, number, [None] * widest)
                if variant.last_vectors:
                    with code.when(panels[1] > whole):
                        run_panel(batch, b, top, whole, [*[None] * (variant.last_vectors - 1), last_mask])
    return module
