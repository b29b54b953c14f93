"""Plans the products of groups whose bounds are data. A group with no rows costs nothing: its matrix is not read."""

from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import blocking, pairs, tile
from minitensor_kernels.cpu.blocking import Blocks, Finish, Matrices, Problem
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.matmul import matrices, paired_matrices
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_half, widened
from minitensor_kernels.emit import Value
from minitensor_kernels.epilogue import PLAIN
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div, memory_order

_DEPTH_BLOCK = 384


class Groups(NamedTuple):
    """The batches are groups. `blocks` is cut for one of the mean size, and a task takes that share of its own."""

    blocks: Blocks
    finish: Finish
    out: Any
    a: Matrices
    b: Matrices
    bounds: Any
    cuts_depth: int  # or else the rows
    widen: Any  # the routine that takes a block of b to float32 in its thread's room, or 0
    rooms: Any
    room_size: int


def build_widen(dtype: str) -> ir.Module:
    """widen(destination, source, step, lines, length) lays lines of half precision end to end, as float32."""
    module, (lanes, _) = ir.Module(), tile.tile_shape("float32")
    with emit.function(module, ENTRY, 5) as (code, (destination, source, step, lines, length)):  # noqa: SIM117
        with code.loop(0, lines) as line:

            def copy(at: Value, mask: Value | None) -> None:
                vector = code.load(source + line * step + at * ITEMSIZE[dtype], dtype, lanes, mask)
                code.store(destination + (line * length + at) * ITEMSIZE["float32"], vector.to("float32"), mask)

            code.sweep(code.value(0), length, lanes, copy)
    return module


def add_grouped_matmul(plan: StagedPlan, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
    """`out` is float32 if the factors are half-precision."""
    groups, cuts_depth, (rows, depth), columns = bounds.numel - 1, len(b.shape) == 2, a.shape, out.shape[-1]
    if not cuts_depth and pairs.suit(b, depth) and (b.strides[1] == 1 or pairs.can_weave(b, -2)):
        factors, depth = PAIR, depth // 2
        left, right = paired_matrices(plan, a, -1, ()), paired_matrices(plan, b, -2, [groups])
    else:
        factors, left = widened(a.dtype), matrices(plan, plan.widened(a, memory_order(a.strides)), ())
        right = matrices(plan, plan.dense(b) if is_half(b.dtype) and 1 not in b.strides[-2:] else b, b.shape[:-2])
    if cuts_depth:
        depth, depth_block = ceil_div(depth, groups), _DEPTH_BLOCK
    else:
        rows, depth_block = ceil_div(rows, groups), blocking.even_block(depth, _DEPTH_BLOCK, 16)
        plan.map({out: 0})
    packs_strips = left.column_step != ITEMSIZE[factors]
    blocks = blocking.make_blocks(
        plan, Problem(factors, groups, rows, columns, depth, depth_block, packs_strips=packs_strips)
    )
    widening: tuple[Any, ...] = 0, 0, 0
    if is_half(b.dtype) and factors != PAIR:
        rooms = plan.temporary(widened(b.dtype), [blocks.threads, depth_block * blocks.column_block])
        widening = Kernel("cpu.grouped", "build_widen", (b.dtype,)), rooms.address, rooms.byte_strides[0]
    finish = blocking.make_finish(blocks, factors, out.dtype, PLAIN)
    job = Groups(blocks, finish, out.address, left, right, bounds.address, int(cuts_depth), *widening)
    blocking.add_blocked_stage(plan, Kernel("cpu.loops.grouped", "build"), job)  # type: ignore[arg-type]
