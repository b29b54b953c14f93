"""Plans the products of groups whose bounds are data. A group with no rows costs nothing: its matrix is not read."""

from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import blocking, pairs, tile
from minitensor_kernels.cpu.blocking import Blocks, Finish, Matrices, Problem
from minitensor_kernels.cpu.compiler import ENTRY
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


def _matrices(x: Buffer) -> Matrices:
    steps = (x.itemsize if size == 1 else step for size, step in zip(x.shape[-2:], x.byte_strides[-2:], strict=True))
    return Matrices(x.address, x.byte_strides[0] if len(x.shape) == 3 else 0, *steps)


def add_grouped_matmul(plan: StagedPlan, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
    """`out` is float32 if the factors are half-precision."""
    groups, cuts_depth = bounds.numel - 1, len(b.shape) == 2
    if not cuts_depth and pairs.suit(b, b.shape[1]) and b.strides[1] == 1:
        a, b = (pairs.paired(plan, x, 1, memory_order(x.strides)) for x in (a, b))
    else:
        a = plan.widened(a, memory_order(a.strides))
        b = plan.dense(b) if is_half(b.dtype) and 1 not in b.strides[-2:] else b
    (rows, depth), columns, factors = a.shape, out.shape[-1], a.dtype
    if cuts_depth:
        depth, depth_block = ceil_div(depth, groups), _DEPTH_BLOCK
    else:
        rows, depth_block = ceil_div(rows, groups), blocking.even_block(depth, _DEPTH_BLOCK, 16)
        plan.map({out: 0})
    left = _matrices(a)
    problem = Problem(factors, groups, rows, columns, depth, depth_block, packs_strips=left.column_step != a.itemsize)
    blocks = blocking.make_blocks(plan, problem)
    widening: tuple[Any, ...] = 0, 0, 0
    if is_half(b.dtype):
        rooms = plan.temporary(widened(b.dtype), [blocks.threads, depth_block * blocks.column_block])
        widening = Kernel("cpu.grouped", "build_widen", (b.dtype,)), rooms.address, rooms.byte_strides[0]
    finish = blocking.make_finish(blocks, factors, out.dtype, PLAIN)
    job = Groups(blocks, finish, out.address, left, _matrices(b), bounds.address, int(cuts_depth), *widening)
    blocking.add_blocked_stage(plan, Kernel("cpu.loops.grouped", "build"), job)  # type: ignore[arg-type]
