"""The engines in which each warp multiplies by itself, and all threads copy: `mma.sync`, and plain FMA."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cuda.attention.engine import (
    BAND,
    QUAD,
    TERM_BYTES,
    Engine,
    Form,
    Matrix,
    Place,
    Sums,
    TensorCores,
    column_of,
)
from minitensor_kernels.cuda.maths import fma
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, WARP
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value

_SIDE = 16  # of what one ldmatrix loads
_LINES = 8  # the chunks that span all banks


def _stage_bytes(form: Form) -> int:
    return 2 * form.tile.step * form.row_bytes + form.table_bytes


class _Warps(Engine, ABC):
    """Shared memory holds the owned operands, and then the stages: each a pair, and its part of the table."""

    @staticmethod
    def shared_bytes(form: Form) -> int:
        return form.owned * form.tile.rows * form.row_bytes + form.tile.stages * _stage_bytes(form)

    def _owned(self, which: int) -> Value:
        return self._thread.shared_memory() + which * self._tile.rows * self._form.row_bytes

    def _streamed(self, which: int) -> Value:
        return self._reading.value + which * self._tile.step * self._form.row_bytes

    def _table(self) -> Value:
        return self._streamed(2)

    def _copy(self, shared: Value, source: Value, wanted: Value) -> None:
        thread = self._thread
        if thread.architecture >= AMPERE:
            thread.copy_async(shared, source, wanted)
            return
        chunk = thread.variable(thread.value(0, "int32").splat(4))
        with thread.when(wanted):
            chunk.value = thread.load(source, "int32", 4)
        thread.store(shared, chunk.value)

    def _slot(self, start: Value, row: Value, chunk: Value, more_rows: int = 0, more_chunks: int = 0) -> Value:
        """Where a chunk lies. A row permutes its chunks, so that any eight neighbours have one in different banks.

        What is known beforehand comes apart, and mostly ends as an offset in the instruction.
        """
        row, row_bytes = row + more_rows % _LINES, self._form.row_bytes
        place = row * row_bytes + ((chunk + more_chunks % _LINES) ^ (row & (_LINES - 1))) * ACCESS_BYTES
        return start + place + ((more_rows & -_LINES) * row_bytes + (more_chunks & -_LINES) * ACCESS_BYTES)

    def _copy_rows(self, start: Value, operand: Any, head: Value, top: Value, rows: int) -> None:
        """From the head at this address."""
        thread, across = self._thread, self._form.row_bytes // ACCESS_BYTES
        row, chunk = thread.index >> (across.bit_length() - 1), thread.index & (across - 1)
        source = head + (chunk * ACCESS_BYTES).to("int64") + (top + row).to("int64") * operand.pitch
        rows_left = emit.select(chunk < operand.chunks.to("int32"), operand.rows.to("int32") - row, 0) - top
        for more in range(0, rows, self._tile.warps * WARP // across):
            self._copy(self._slot(start, row, chunk, more), source + operand.pitch * more, rows_left > more)

    def _fetch(self, stage: Value, turn: Value) -> None:
        thread, form, step = self._thread, self._form, self._tile.step
        place = self._place_of(turn)
        heads = [place.in_head(x) for x in self._a.streamed]  # before the branch, so that they can leave the loop
        with thread.when(turn < self._turns):
            for which, operand in enumerate(self._a.streamed):
                self._copy_rows(stage + which * step * form.row_bytes, operand, heads[which], place.row, step)
            if form.terms:
                table, at = self._a.table, thread.index * ACCESS_BYTES
                start = table.address + place.in_table(table).to("int64") * (form.terms * BAND * TERM_BYTES)
                with thread.when(is_inside := at < form.table_bytes):
                    self._copy(stage + 2 * step * form.row_bytes + at, start + at.to("int64"), is_inside)
        if thread.architecture >= AMPERE:
            thread.commit_copies()

    def start(self, own: Place, turns: Value, streamed: Callable[[Value], Place]) -> None:
        self._turns, self._place_of = turns, streamed
        self._reading = self._thread.variable(self._owned(self._form.owned))
        for which, operand in enumerate(self._a.owned):
            self._copy_rows(self._owned(which), operand, own.in_head(operand), own.row, self._tile.rows)
        for turn in range(self._tile.stages - 1):
            self._fetch(self._reading.value + turn * _stage_bytes(self._form), self._thread.value(turn, "int32"))

    @contextmanager
    def each_turn(self, is_needed: Callable[[Value], Value]) -> Iterator[Value]:
        thread, ahead, reading = self._thread, self._tile.stages - 1, self._reading
        first, last = reading.value, reading.value + ahead * _stage_bytes(self._form)
        writing = thread.variable(last)
        with thread.loop(0, self._turns) as turn:
            if thread.architecture >= AMPERE:
                thread.wait_for_copies(ahead - 1)
            thread.barrier()  # this turn's stage is whole, and everyone has finished with the one before
            self._fetch(writing.value, turn + ahead)
            with thread.when(is_needed(turn)):
                yield turn
            writing.value = reading.value
            reading.value = emit.select(reading.value == last, first, reading.value + _stage_bytes(self._form))

    def compare(self) -> list[Callable[[], Matrix]]:
        return [functools.partial(self._compare, which) for which in range(self._form.owned)]

    @abstractmethod
    def _compare(self, which: int) -> Matrix: ...


class Mma(_Warps, TensorCores):
    def _square(
        self, start: Value, row: int, column: int, by_rows: bool = False, transposed: bool = False
    ) -> list[Value]:
        """16 x 16 elements as four quarters, which are counted down the columns unless `by_rows`."""
        lane = self._thread.lane
        down, across = (lane >> 4, (lane >> 3) & 1) if by_rows else ((lane >> 3) & 1, lane >> 4)
        chunk = column * ITEMSIZE[self._form.dtype] // ACCESS_BYTES
        return self._thread.load_matrices(self._slot(start, down * BAND + (lane & 7), across, row, chunk), transposed)

    def _multiply(self, sums: Matrix, lefts: Sequence[Sequence[Value]], square: Callable[[int], list[Value]]) -> None:
        """Add 16 of the depth. `sums` and `lefts` have an entry for every 16 rows, and `square` takes a column."""
        for column in range(0, 2 * len(sums[0]), _SIDE):
            rights = square(column)
            for (registers, left), half in itertools.product(zip(sums, lefts, strict=True), range(2)):
                part, right = slice(column // 2 + 4 * half, column // 2 + 4 * half + 4), rights[2 * half : 2 * half + 2]
                registers[part] = self._thread.multiply_tiles(self._form.dtype, left, right, registers[part])

    def _compare(self, which: int) -> Matrix:
        tops, own = range(0, self.warp_rows, _SIDE), self._owned(which) + self.warp_top * self._form.row_bytes
        sums = [[self._thread.value(0, "float32")] * (self._tile.step // 2) for _ in tops]
        for depth in range(0, self._form.width, _SIDE):
            square = functools.partial(self._square, self._streamed(which), column=depth, by_rows=True)
            self._multiply(sums, [self._square(own, top, depth) for top in tops], square)
        return [row for registers in sums for row in self._rows(registers)]

    def mix(self, sums: Sums, weights: Matrix, which: int) -> None:
        pairs = range(0, len(sums), 2)
        totals = [self._registers(*sums[i : i + 2]) for i in pairs]
        values = [[total.value for total in registers] for registers in totals]
        for at, lefts in enumerate(zip(*(self._left_operands(*weights[i : i + 2]) for i in pairs), strict=True)):
            square = functools.partial(self._square, self._streamed(which), at * _SIDE, transposed=True)
            self._multiply(values, lefts, square)
        for registers, results in zip(totals, values, strict=True):
            for total, value in zip(registers, results, strict=True):
                total.value = value


class Fma(_Warps):
    """Scores lie as on the tensor cores. Of the sums, the lanes of a quad hold whole chunks in turn."""

    def _chunk(self, address: Value) -> list[Value]:
        dtype = self._form.dtype
        return self._thread.lanes_of(self._thread.load(address, dtype, ACCESS_BYTES // ITEMSIZE[dtype]).to("float32"))

    def _compare(self, which: int) -> Matrix:
        thread, own = self._thread, self._owned(which) + self.warp_top * self._form.row_bytes
        first_row, first_column = thread.lane >> 2, (thread.lane & (QUAD - 1)) * 2
        tops, columns = range(0, self.warp_rows, BAND), range(self._tile.step // QUAD)
        sums = [[thread.variable(0, "float32") for _ in columns] for _ in tops]
        with thread.loop(0, self._a.owned[which].chunks.to("int32")) as chunk:
            rows = [self._chunk(self._slot(own, first_row, chunk, top)) for top in tops]
            for j in columns:
                column = self._chunk(self._slot(self._streamed(which), first_column, chunk, column_of(j)))
                for totals, row in zip(sums, rows, strict=True):
                    for x, y in zip(row, column, strict=True):
                        totals[j].value = fma(x, y, totals[j].value)
        return [[total.value for total in totals] for totals in sums]

    def mix(self, sums: Sums, weights: Matrix, which: int) -> None:
        thread, chunks = self._thread, range(0, self._form.row_bytes // ACCESS_BYTES, QUAD)
        with thread.loop(0, thread.value(QUAD, "int32")) as holder:  # the lane of the quad whose weights are next
            slot = functools.partial(self._slot, self._streamed(which), 2 * holder, thread.lane & (QUAD - 1))
            for j in range(len(weights[0])):
                row = [x for chunk in chunks for x in self._chunk(slot(column_of(j), chunk))]
                for totals, held in zip(sums, weights, strict=True):
                    weight = thread.from_lane(held[j], (thread.lane & -QUAD) + holder)
                    for total, x in zip(totals, row, strict=True):
                        total.value = fma(weight, x, total.value)

    def chunks(self, row: Sequence[Value]) -> list[Value]:
        count = ACCESS_BYTES // ITEMSIZE[self._form.dtype]
        return [self._thread.vector(row[at : at + count]).to(self._form.dtype) for at in range(0, len(row), count)]
