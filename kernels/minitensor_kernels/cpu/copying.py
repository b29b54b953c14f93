"""Several copies into the pieces of one result, as joins and padding make, in one pass.

The work is cut into rounds. Pieces that lie between one another each give the same share to every round, so a cache
line of the result is finished while it is still in the cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands, target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.lines import Line, lanes_for, sweep
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.operands import Assignments, Loop

_ROUND_BYTES, _LEAST_SHARE_BYTES = 1 << 17, 1 << 12
_WIDE, _LARGE = 16, 1 << 12  # with such rows and so many elements, `map` reads a strided source faster
_NARROW = 4  # a row of no more elements is unrolled
LONG_BYTES = 1 << 13  # from which the C library's copy is the quicker
_STRING_BYTES = 1 << 17  # for each call of it, as it gives up its string instructions on much more
_PIECE_WORDS = 5  # before its loops


def by_library(code: Code, out: Value, source: Value | None, count: Value) -> None:
    """Copy `LONG_BYTES` or more, or with no source clear them. The two may be the same bytes.

    The C library's string instructions write whole lines of the cache without first reading them.
    """
    with code.loop(0, count, _STRING_BYTES) as at:
        size = emit.least(count - at, _STRING_BYTES)
        if source is None:
            code.call("memset", out + at, code.value(0, "int32"), size)
        else:
            code.call("memmove", out + at, source + at, size)


def copy_bytes(code: Code, out: Value, source: Value, count: Value) -> None:
    """By the widest moves that fit, of which the last overlaps the one before it. So none needs a mask."""

    def move(offset: Value | int, size: int) -> None:
        dtype, lanes = (f"uint{8 * size}", 1) if size <= 8 else ("uint64", size // 8)
        code.store(out + offset, code.load(source + offset, dtype, lanes))

    def by_moves_of(size: int) -> None:
        with code.either(count >= size) as (fits, is_too_wide):
            with fits:
                if size < target.host().vector_bytes:
                    move(0, size)
                else:
                    with code.loop(0, count - size, size) as offset:
                        move(offset, size)
                move(count - size, size)
            with is_too_wide:
                if size > 1:
                    by_moves_of(size // 2)

    with code.either(count >= LONG_BYTES) as (is_long, is_short):
        with is_long:
            by_library(code, out, source, count)
        with is_short:
            by_moves_of(target.host().vector_bytes)


def _loops_of_copy(out: Buffer, source: Expr | float) -> list[Loop] | None:
    """None for what is left to `map`."""
    if not isinstance(source, Buffer) or source.dtype != out.dtype:
        return None
    steps = out.byte_strides, (source if source.shape == out.shape else source.expand(out.shape)).byte_strides
    loops = layout.coalesce(out.shape, steps, layout.memory_order(out.strides)) or [(1, (0, 0))]
    width, (out_step, source_step) = loops[-1]
    is_strided = out_step == out.itemsize and source_step not in (0, out_step)
    return None if is_strided and width >= _WIDE and out.numel >= _LARGE else loops


def add_copies(plan: StagedPlan, many: Sequence[Assignments]) -> list[Assignments]:
    """Take over the plain copies among some independent maps, and return the others."""
    pieces: list[tuple[Buffer, Buffer, list[Loop]]] = []
    others = []
    for assignments in many:
        (out, source), *more = assignments.items()
        loops = None if more or (pieces and out.dtype != pieces[0][0].dtype) else _loops_of_copy(out, source)
        if loops is None or not isinstance(source, Buffer):
            others.append(assignments)
        elif out.numel:
            pieces.append((out, source, loops))
    if not pieces:
        return others
    item, depth = pieces[0][0].itemsize, max(2, *(len(loops) for *_, loops in pieces))
    total = sum(out.numel for out, *_ in pieces)
    is_interleaved = any(len(loops) > 1 or loops[0][1][0] > item for *_, loops in pieces)
    share = max(_ROUND_BYTES, _LEAST_SHARE_BYTES * len(pieces) * is_interleaved) // item
    rounds, before = layout.ceil_div(total, share), 0
    arguments: list[object] = [rounds, len(pieces), depth]
    for out, source, loops in pieces:
        turns = (0, rounds) if is_interleaved else (before // share, layout.ceil_div(out.numel, share))
        padded = [(1, (0, 0))] * (depth - len(loops)) + loops
        arguments += *turns, out.numel, out.address, source.address, *operands.table(padded)
        before += out.numel
    plan.add_stage(Kernel("cpu.copying", "build", (item,)), arguments, total, rounds)
    return others


def _copy_rows(
    code: Code,
    item: int,
    corners: Sequence[Value],
    down: Sequence[Value],
    along: Sequence[Value],
    rows: Value,
    width: Value,
) -> None:
    dtype, lanes, is_dense = f"uint{8 * item}", target.host().vector_bytes // item, along[0] == item

    @contextmanager
    def each_row() -> Iterator[list[Value]]:
        with code.loop(0, rows) as row:
            yield [corner + row * step for corner, step in zip(corners, down, strict=True)]

    is_copy, is_fill = is_dense & (along[1] == item), is_dense & (along[1] == 0) & (width >= lanes)
    with code.when(is_copy), each_row() as (out, source):
        copy_bytes(code, out, source, width * item)
    with code.when(is_fill), each_row() as (out, source):
        value = code.load(source, dtype).splat(lanes)
        with code.loop(0, width - lanes, lanes) as column:
            code.store(out + column * item, value)
        code.store(out + (width - lanes) * item, value)
    is_woven = (along[0] == 2 * item) & (along[1] == item) & (width >= lanes)  # with another piece, as in pairs
    with code.when(is_woven), each_row() as (out, source):
        written, read = Line(("alternate", dtype), out, along[0]), Line(("consecutive", dtype), source, along[1])
        sweep(code.value(0), width, lanes_for(4), lambda span: written.write(span, read.read(span)))
    with code.when(~is_copy & ~is_fill & ~is_woven), code.either(width <= _NARROW) as (narrow, wide):
        with narrow, each_row() as (out, source):
            for at in range(_NARROW):
                with code.when(width > at):
                    code.store(out + at * along[0], code.load(source + at * along[1], dtype))
        with wide, each_row() as (out, source), code.loop(0, width) as column:
            code.store(out + column * along[0], code.load(source + column * along[1], dtype))


def _copy_share(code: Code, item: int, piece: Value, depth: Value, first: Value, end: Value) -> None:
    """A piece's elements from `first` up to `end`, in the order of its loops: whole rows, or a part of one."""
    starts, table = code.words(piece + 8 * 3, 2), piece + 8 * _PIECE_WORDS
    width, *along = code.words(table, 3)
    height, *down = code.words(table + 8 * 3, 3)
    line, column = code.variable(first // width), code.variable(first % width)
    last_line, last_column = end // width, end % width
    with code.as_long_as(lambda: line.value * width + column.value < end):
        row, is_last = line.value % height, line.value == last_line
        corners = operands.locate(code, starts, table + 8 * 6, depth - 2, line.value // height)
        corners = [corner + row * a + column.value * b for corner, a, b in zip(corners, down, along, strict=True)]
        rows = emit.select(is_last | (column.value > 0), 1, emit.least(height - row, last_line - line.value))
        _copy_rows(code, item, corners, down, along, rows, emit.select(is_last, last_column, width) - column.value)
        line.value += rows
        column.value = code.value(0)


def build(item: int) -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        rounds, pieces, depth = code.words(args, 3)
        with code.loop(rounds * part // parts, rounds * (part + 1) // parts) as now, code.loop(0, pieces) as number:
            piece = args + 8 * 3 + number * (8 * _PIECE_WORDS + 8 * 3 * depth)
            first_round, turns, count = code.words(piece, 3)
            turn = now - first_round
            with code.when((turn >= 0) & (turn < turns)):
                _copy_share(code, item, piece, depth, count * turn // turns, count * (turn + 1) // turns)
    return module
