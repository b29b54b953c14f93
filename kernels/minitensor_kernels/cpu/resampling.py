"""The loops around resampling. A task blends a piece of a row across the earlier axes, and then along the last one.

Vectors run along the channels. Where there is only one, a task takes as many rows as a vector has lanes, and
transposes them so that the rows become the channels. Each lane then has the same weights, whatever the scale.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit, layout, resampling
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands, target, vectors
from minitensor_kernels.cpu.indexing import in_blocks
from minitensor_kernels.cpu.squares import transposed
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Late
from minitensor_kernels.resampling import Resampling, blended, finished, window_of

_SCRATCH_BYTES = 1 << 15  # for a task's inputs, once they are blended across
_FEW_ROWS = 4  # fewer are not worth transposing, and go element by element


class _Job(NamedTuple):
    """The earlier axes' tables and steps follow, and then the loops over rows."""

    out: Any
    x: Any
    scratch: Any
    scratch_size: Any  # of each part
    scratch_pitch: Any
    rows: Any
    width: Any
    piece: Any  # of a row, in outputs
    channels: Any
    table: Any
    pitch: Any
    loop_count: Any


def add_records(plan: StagedPlan, name: str, variant: tuple[object, ...], words: list[int | Late], count: int) -> None:
    kernel = Kernel("cpu.resampling", "build_records", (name, len(words), *variant))
    plan.add_stage(kernel, [count, *words], 32 * count, count)


def build_records(name: str, word_count: int, *variant: object) -> ir.Module:
    module = ir.Module()
    with vectors.kernel(module) as (code, (args, part, parts)):
        count, *words = code.words(args, 1 + word_count)
        with code.loop(count * part // parts, count * (part + 1) // parts) as number:
            resampling.RECORDS[name](code, number, words, *variant)
    return module


def _dtypes(stored: str, summed: str | None, is_planar: bool) -> tuple[str, str]:
    """That in memory, and that in registers. Copies move only bits, and are transposed as words."""
    size = ITEMSIZE[stored]
    return (stored, summed) if summed else (f"uint{8 * size}", f"uint{8 * max(size, 4 * is_planar)}")


def add_job(plan: StagedPlan, job: Resampling) -> None:
    *earlier, (table, _) = job.axes
    skips_most = job.dtype is None and table.inputs >= 2 * table.outputs
    is_single = job.channels == 1 and (skips_most or (not earlier and job.out.numel < _FEW_ROWS * table.outputs))
    is_planar = job.channels == 1 and not is_single
    stored, held = _dtypes(job.x.dtype, job.dtype, is_planar)
    item, lanes = ITEMSIZE[held], 1 if is_single else target.host().vector_bytes // ITEMSIZE[held]
    together = lanes if is_planar else 1
    loops = [(size, (*steps, *[0] * len(earlier))) for size, steps in job.planes]
    for number, (each, _) in enumerate(earlier):
        loops.append((each.outputs, (0, *(each.pitch * (other == number) for other in range(len(earlier))))))
    rows = math.prod(size for size, _ in loops)
    room = _SCRATCH_BYTES // (item * job.channels * together)
    pieces = layout.ceil_div(table.inputs, max(room, 2 * table.capacity))
    piece = layout.round_up(layout.ceil_div(table.outputs, pieces), together)
    tasks = layout.ceil_div(rows, together) * layout.ceil_div(table.outputs, piece)
    # An odd number of vectors, so that the rows fall into different sets of the cache.
    pitch = (layout.ceil_div(table.span(piece) * job.channels, lanes) | 1) * lanes * item
    size = 2 * lanes * pitch + lanes * lanes * item if is_planar else pitch * bool(earlier and job.dtype)
    work = 2 * (job.out.numel + job.x.numel)
    parts = plan.parts_for(work, min(tasks, plan.threads) if size else tasks)
    scratch = plan.temporary("uint8", [parts * size]).address
    words = job.out.address, job.x.address, scratch, size, pitch, rows, table.outputs, piece, job.channels
    arguments = [
        *words,
        table.address,
        table.pitch,
        len(loops),
        *(x for each, step in earlier for x in (each.address, step)),
    ]
    kernel = Kernel("cpu.resampling", "build", (stored, held, job.dtype is not None, len(earlier), lanes, is_planar))
    plan.add_stage(kernel, arguments + operands.table(loops), work, parts)


class _Task:
    """Emits the work for the outputs from `left` up to `right` of some rows."""

    def __init__(self, code: Code, args: Value, stored: str, held: str, sums: bool, earlier: int, lanes: int) -> None:
        self._code, self._stored, self._held, self._sums = code, stored, held, sums
        self.job = job = _Job(*code.words(args, len(_Job._fields)))
        words = code.words(args + 8 * len(job), 2 * earlier)
        self._tables, self._steps, self._loops = words[::2], words[1::2], args + 8 * (len(job) + 2 * earlier)
        self._size, self._item = ITEMSIZE[stored], ITEMSIZE[held]
        self.lanes = lanes
        self._bits = code.load(job.table + job.width * job.pitch).to("int32") if held == "int32" else None

    def _blend(
        self, axes: Sequence[Any], source: Value, dtype: str, columns: Sequence[Value | int], mask: Value | None
    ) -> list[Value]:
        def read(row: Value) -> list[Value]:
            return [
                self._code.load(row + at * ITEMSIZE[dtype], dtype, self.lanes, mask).to(self._held) for at in columns
            ]

        zeros = [self._code.value(0, self._held).splat(self.lanes)] * len(columns)
        return blended(axes, source, read, zeros if self._sums else None)

    def _locate(self, row: Value) -> list[Value]:
        return operands.locate(self._code, [self.job.x, *self._tables], self._loops, self.job.loop_count, row)

    def _inputs(self, left: Value, right: Value) -> tuple[Value, Value]:
        """The first that these outputs read, and how many."""
        job = self.job
        (first, _), (last, count) = (window_of(job.table + at * job.pitch) for at in (left, right - 1))
        return first, last + count - first

    def _blend_across(self, room: Value, row: Value, first: Value, count: Value) -> None:
        source, *records = self._locate(row)

        def body(columns: list[Value], mask: Value | None) -> None:
            axes, start = list(zip(records, self._steps, strict=True)), source + first * self._size
            for column, total in zip(columns, self._blend(axes, start, self._stored, columns, mask), strict=True):
                self._code.store(room + column * self._item, total)

        in_blocks(self._code, count, self.lanes, body)

    def _store(self, address: Value, total: Value, mask: Value | None) -> None:
        self._code.store(address, finished(total, self._stored, self._bits), mask)

    def by_channels(self, room: Value, row: Value, left: Value, right: Value) -> None:
        code, job, channels = self._code, self.job, self.job.channels
        if self._tables and self._sums:
            first, count = self._inputs(left, right)
            self._blend_across(room, row, first * channels, count * channels)
            dtype, source = self._held, room - first * channels * self._item
        else:
            dtype, (source, *records) = self._stored, self._locate(row)
            (source,) = blended(list(zip(records, self._steps, strict=True)), source, lambda start: [start], None)
        with code.loop(left, right) as place:
            axis = job.table + place * job.pitch, channels * ITEMSIZE[dtype]
            pixel = job.out + (row * job.width + place) * channels * self._size

            def body(columns: list[Value], mask: Value | None) -> None:
                for column, total in zip(columns, self._blend([axis], source, dtype, columns, mask), strict=True):
                    self._store(pixel + column * self._size, total, mask)

            if self.lanes == 1:
                body([code.value(0)], None)
            else:
                in_blocks(code, channels, self.lanes, body)

    def by_rows(self, room: Value, top: Value, left: Value, right: Value) -> None:
        code, job, lanes, held = self._code, self.job, self.lanes, self._held
        vector, (first, count) = lanes * self._item, self._inputs(left, right)
        turned, square = room + lanes * job.scratch_pitch, room + 2 * lanes * job.scratch_pitch
        height = emit.least(job.rows - top, lanes)
        with code.loop(0, height) as row:
            self._blend_across(room + row * job.scratch_pitch, top + row, first, count)
        with code.loop(0, count, lanes) as column:
            rows = [room + emit.least(height - 1, row) * job.scratch_pitch for row in range(lanes)]
            for at, value in enumerate(transposed([code.load(x + column * self._item, held, lanes) for x in rows])):
                code.store(turned + (column + at) * vector, value)

        def write_square(start: Value, mask: Value | None) -> None:
            with code.loop(0, emit.least(right - start, lanes)) as at:
                axis = job.table + (start + at) * job.pitch, vector
                code.store(square + at * vector, *self._blend([axis], turned - first * vector, held, [0], None))
            corner = job.out + (top * job.width + start) * self._size
            for row, total in enumerate(
                transposed([code.load(square + at * vector, held, lanes) for at in range(lanes)])
            ):
                with code.when(height > row):
                    self._store(corner + row * job.width * self._size, total, mask)

        code.sweep(left, right, lanes, write_square)


def build(stored: str, held: str, sums: bool, earlier: int, lanes: int, is_planar: bool) -> ir.Module:
    module = ir.Module()
    with vectors.kernel(module) as (code, (args, part, parts)):
        task = _Task(code, args, stored, held, sums, earlier, lanes)
        job, together = task.job, lanes if is_planar else 1
        pieces = (job.width + job.piece - 1) // job.piece
        tasks = (job.rows + (together - 1)) // together * pieces
        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as number:
            row, left = number // pieces * together, number % pieces * job.piece
            run = task.by_rows if is_planar else task.by_channels
            run(job.scratch + part * job.scratch_size, row, left, emit.least(left + job.piece, job.width))
    return module
