"""Products whose right operand is read where it lies: small matrices, and weights that were packed for many uses.

One kernel has both the loops and the register tile. So nothing is packed, listed or called between two tiles, which
for a product of some thousand multiplications is most of what the general loop nest does.
"""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import pair_product, pairs, target, tile
from minitensor_kernels.cpu.blocking import Matrices, even_block
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_half, widened
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.plan import Multiplier

_LARGEST_RIGHT_BYTES = 1 << 15  # it must stay in the first-level cache, whatever its strides
_LEAST_RESULTS = 1 << 10  # for fewer, another kernel is not worth compiling
_DEPTH_BLOCK = 512
_HEIGHTS = 1, 4, 6, 8
_MULTIPLIES_PER_WORK = 16


class _Job(NamedTuple):
    """Steps count bytes. The parts share the batches, the panels or the blocks of rows."""

    out: Any
    bias: Any
    a: Any
    a_batch_step: int
    a_row_step: int
    a_depth_step: int
    b: Any
    b_batch_step: int
    b_depth_step: int
    b_column_step: int
    panel_step: int
    pack: Any  # null if the rows of b are consecutive already
    batches: int
    rows: int
    columns: int
    depth: int
    row_block: int
    depth_block: int
    shared_loop: int


def _height(rows: int, vectors: int) -> int:
    """Of the tile that takes the least time. Fewer than 8 sums would wait on each other."""
    fitting = [height for height in _HEIGHTS if height * vectors <= target.host().vector_registers * 3 // 4]
    return min(fitting, key=lambda height: ceil_div(rows, height) * (max(height * vectors, 8) + height / 8 + 1))


def _add(
    plan: StagedPlan,
    out: Buffer,
    factors: str,
    a: Matrices,
    b: Matrices,
    panel_step: int,
    depth: int,
    bias: Buffer | None,
) -> None:
    batches, rows, columns = out.shape
    (lanes, widest), width, item = tile.tile_shape(factors), tile.panel_width(factors), ITEMSIZE[factors]
    height = _height(rows, min(ceil_div(columns, lanes), widest))
    # Rows go through a large right operand together, and through a small one a tile at a time, to write in order.
    row_block = height * (1 if depth * columns * item <= _LARGEST_RIGHT_BYTES else 16)
    pack = 0 if b.column_step == item else Kernel("cpu.tile", "build_pack", (factors,))
    counts = [batches, ceil_div(columns, width), ceil_div(rows, row_block)]
    shared_loop = 0 if batches >= 4 * plan.threads else counts.index(max(counts))
    sizes = batches, rows, columns, depth, row_block, even_block(depth, _DEPTH_BLOCK, 1)
    job = _Job(out.address, plan.dense(bias).address if bias else 0, *a, *b, panel_step, pack, *sizes, shared_loop)
    variant = factors, out.dtype, height, columns >= width, ceil_div(columns % width, lanes), columns % lanes > 0
    work = out.numel + batches * max(rows, 8) * max(columns, lanes) * depth // _MULTIPLIES_PER_WORK
    # With one part for each thread, a thread mostly meets the same panels at each use, and finds them in its cache.
    most_parts = min(counts[shared_loop], plan.threads) if shared_loop == 1 else counts[shared_loop]
    plan.add_stage(Kernel("cpu.small_products", "build", variant), job, work, most_parts)


def suit(out: Buffer, b: Buffer) -> bool:
    """Only shapes decide. `b` is as the micro-kernel takes it."""
    depth, columns = b.shape[-2:]
    fits = 0 < depth <= _DEPTH_BLOCK and depth * max(columns, 16) * b.itemsize <= _LARGEST_RIGHT_BYTES
    return fits and out.numel >= _LEAST_RESULTS and b.itemsize == 4


def add_product(
    plan: StagedPlan, out: Buffer, factors: str, a: Matrices, b: Matrices, depth: int, bias: Buffer | None
) -> None:
    """Fill `out`, which is dense and has the shape [batches, rows, columns]. It may be in half precision."""
    _add(plan, out, factors, a, b, tile.panel_width(factors) * b.column_step, depth, bias)


def multiplier(plan: StagedPlan, b: Buffer, rows: int) -> Multiplier:
    """It holds b as [panels, depth, panel width]."""
    out = plan.temporary(widened(b.dtype), [rows, b.shape[1]])
    is_paired, width = pairs.suit(b, b.shape[0]), tile.panel_width(out.dtype)
    (whole, ragged), depth = divmod(b.shape[1], width), b.shape[0] >> is_paired
    panels = plan.temporary(pair_product.PAIR if is_paired else out.dtype, [whole + bool(ragged), depth, width])
    with plan.scope():
        b = pairs.factor(plan, b, 0, is_paired)
        plan.map({panels.slice(0, 0, whole): b.restride([whole, depth, width], [width * b.strides[1], *b.strides])})
        plan.map({panels.slice(0, whole, 1).slice(2, 0, ragged): b.slice(1, whole * width, ragged)})
    return Multiplier(panels, out)


def multiply(plan: StagedPlan, a: Buffer, by: Multiplier) -> Buffer:
    with plan.scope():
        a, (panel_step, *steps) = pairs.factor(plan, a, 1, by.b.dtype == pair_product.PAIR), by.b.byte_strides
        left, right = Matrices(a.address, 0, *a.byte_strides), Matrices(by.b.address, 0, *steps)
        _add(plan, by.out.unsqueeze(0), a.dtype, left, right, panel_step, a.shape[1], None)
    return by.out


def _multiply_tile(
    job: _Job,
    factors: str,
    result: str,
    height: int,
    masks: list[Value | None],
    corners: tuple[Value, Value, Value, Value],
    pitch: Value,
    rows: Value,
    depth: Value,
    accumulates: Value,
) -> None:
    """`corners` are those of the result, the bias, a and b. There is a mask for each vector across the tile."""
    (out, bias, a, b), code, dtype, item = corners, rows.code, widened(result), ITEMSIZE[factors]
    lanes, _ = tile.tile_shape(factors)
    sums = [[code.variable(code.value(0, dtype).splat(lanes)) for _ in masks] for _ in range(height)]
    starts = [a + emit.least(rows - 1, r) * job.a_row_step for r in range(height)]  # past the end, the last repeats
    with code.loop(0, depth) as k:
        line = [code.load(b + k * pitch + at * lanes * item, factors, lanes, mask) for at, mask in enumerate(masks)]
        for start, totals in zip(starts, sums, strict=True):
            factor = code.load(start + k * job.a_depth_step, factors).splat(lanes)
            for vector, total in zip(line, totals, strict=True):
                total.value = pair_product.add_product(factor, vector, total.value)
    for r, totals in enumerate(sums):
        row = out + job.columns * (r * ITEMSIZE[result])
        with code.when(rows > r):
            with code.when(accumulates | (job.bias != 0)):
                addend = bias if is_half(result) else emit.select(accumulates, row, bias)
                for at, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    total.value += code.load(addend + at * lanes * item, dtype, lanes, mask)
            for at, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                code.store(row + at * lanes * ITEMSIZE[result], total.value.to(result), mask)


def _share(code: Code, count: Value, is_shared: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    return emit.select(is_shared, count * part // parts, 0), emit.select(is_shared, count * (part + 1) // parts, count)


def build(factors: str, result: str, height: int, has_whole: bool, last_vectors: int, is_masked: bool) -> ir.Module:
    """The columns are whole panels, if there are any, and then `last_vectors` more vectors."""
    module, item, (lanes, widest) = ir.Module(), ITEMSIZE[factors], tile.tile_shape(factors)
    width = lanes * widest
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        job: Any = _Job(*code.words(args, len(_Job._fields)))
        counts = job.batches, (job.columns + (width - 1)) // width, (job.rows + job.row_block - 1) // job.row_block
        batches, panels, blocks = (_share(code, n, job.shared_loop == at, part, parts) for at, n in enumerate(counts))
        packs, packed_pitch = job.pack != 0, (job.columns + (lanes - 1) & -lanes) * item
        room = code.stack(emit.select(packs, packed_pitch * job.depth // 8 + 8, 0)) + 63 & -64
        pitch, panel_step = (
            emit.select(packs, packed_pitch, job.b_depth_step),
            emit.select(packs, width * item, job.panel_step),
        )
        last_mask = code.first_lanes(job.columns & (lanes - 1), lanes) if is_masked else None

        def run_panel(batch: Value, b: Value, top: Value, panel: Value, masks: list[Value | None]) -> None:
            with code.loop(0, job.depth, job.depth_block) as start:
                depth = emit.least(job.depth - start, job.depth_block)
                with code.loop(top, emit.least(top + job.row_block, job.rows), height) as row:
                    corners = (
                        job.out + ((batch * job.rows + row) * job.columns + panel * width) * ITEMSIZE[result],
                        job.bias + panel * (width * item),
                        job.a + batch * job.a_batch_step + row * job.a_row_step + start * job.a_depth_step,
                        b + panel * panel_step + start * pitch,
                    )
                    _multiply_tile(
                        job, factors, result, height, masks, corners, pitch, job.rows - row, depth, start > 0
                    )

        with code.loop(*batches) as batch:
            b = job.b + batch * job.b_batch_step
            with code.when(packs & ((job.b_batch_step != 0) | (batch == batches[0]))):
                steps = job.b_depth_step, job.b_column_step
                code.call(job.pack, room, pitch, b, *steps, job.depth, job.columns, result=None)
            with code.loop(*blocks) as block:
                run, whole = (
                    partial(run_panel, batch, emit.select(packs, room, b), block * job.row_block),
                    job.columns // width,
                )
                if has_whole:
                    with code.loop(panels[0], emit.least(panels[1], whole)) as panel:
                        run(panel, [None] * widest)
                if last_vectors:
                    with code.when(panels[1] > whole):
                        run(whole, [*[None] * (last_vectors - 1), last_mask])
    return module
