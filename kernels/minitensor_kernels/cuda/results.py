"""The end of the GEMM kernel: from a thread's sums, through the bias and the epilogue, to memory."""

from collections.abc import Sequence
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cuda.arguments import digits
from minitensor_kernels.cuda.hopper import LINE_BYTES
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.cuda.tile_epilogue import Staging
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.finishing import finished

# A thread's sums. In its warp's part, sums[i][j] is at row 8i + lane/4 and column 8(j/2) + 2(lane%4) + j%2.
Sums = list[list[Variable]]

_ROWS_AT_ONCE = 2  # whose residuals are loaded together. No load can pass a store, and more would spill registers


def _column_offset(j: int) -> int:
    return j // 2 * 8 + j % 2


def _moved(address: Value, indices: Sequence[Value], steps: Sequence[Value]) -> Value:
    return sum((index.to("int64") * step for index, step in zip(indices, steps, strict=True)), address)


def add_bias(
    thread: Thread, sums: list[list[Value]], address: Value, dtype: str, left: Value, columns: Value, batch: Value
) -> None:
    for j in range(len(sums[0])):
        channel = (batch * columns + emit.least(left + _column_offset(j), columns - 1)).to("int64")
        bias = thread.load(address + channel * ITEMSIZE[dtype], dtype).to(widened(dtype))
        for values in sums:
            values[j] += bias


def stage_tile(
    thread: Thread, staging: Staging, sums: list[list[Value]], dtype: str, row: Value, column: Value
) -> None:
    """Leave the block's rounded sums in shared memory. This thread's first is at that row and column of the tile."""
    thread.barrier()  # everyone has finished with the stages
    for j in range(0, len(sums[0]), 2):
        first = staging.chunk(thread, row, column + _column_offset(j)) + (column & 7) * 2
        for i, values in enumerate(sums):
            thread.store(first + 8 * i * LINE_BYTES, thread.pack(values[j], values[j + 1], dtype))
    thread.barrier()


class Results:
    """One thread's share of one matrix of the result. `corner` is the row and the column of its first sum."""

    def __init__(
        self,
        thread: Thread,
        out: Any,
        sums: Sums,
        matrix: Sequence[Value],
        corner: Sequence[Value],
        dtype: str,
        run: int,
    ) -> None:
        self._thread, self._out, self._dtype, self._run = thread, out, dtype, run
        self._values = [[total.value for total in totals] for totals in sums]
        (self._top, self._left), self._batch = corner, matrix[1]
        self._rows, self._columns = out.rows.to("int32"), out.columns.to("int32")
        self._start = _moved(out.address, matrix, out.matrix_steps)

    def _row_address(self, row: Value) -> Value:
        return _moved(self._start, digits(self._out, row), self._out.steps)

    def _column(self, j: int, count: int = 1) -> Value:
        """Past the edge, the last `count` columns stand in. So loads need no branches, and overlap in time."""
        return emit.least(self._left + _column_offset(j), self._columns - count)

    def _channel(self, j: int) -> Value:
        """The column's place among those of all batches."""
        return (self._batch * self._columns + self._column(j)).to("int64")

    def add_bias(self, address: Value, dtype: str) -> None:
        add_bias(self._thread, self._values, address, dtype, self._left, self._columns, self._batch)

    def _finish_row(self, i: int, residual: Value | None, relu: bool) -> None:
        thread, values, dtype, run = self._thread, self._values[i], self._dtype, self._run
        row = self._row_address(emit.least(self._top + 8 * i, self._rows - 1))
        for j in range(0, len(values), run):
            place = row + self._column(j, run).to("int64") * ITEMSIZE[dtype]
            addend = None if residual is None else thread.load(place + (residual - self._out.address), dtype, run)
            values[j : j + run] = thread.lanes_of(finished(thread.vector(values[j : j + run]), addend, relu, dtype))

    def _store_row(self, i: int) -> None:
        thread, values, item, row = self._thread, self._values[i], ITEMSIZE[self._dtype], self._top + 8 * i
        with thread.when(row < self._rows):
            address = self._row_address(row) + self._left.to("int64") * item
            for j in range(0, len(values), self._run):
                with thread.when(self._left + _column_offset(j) < self._columns):
                    stored = thread.vector(values[j : j + self._run]).to(self._dtype)
                    thread.store(address + _column_offset(j) * item, stored)

    def store(self, residual: Value | None, relu: bool) -> None:
        for first in range(0, len(self._values), _ROWS_AT_ONCE):
            rows = range(first, min(first + _ROWS_AT_ONCE, len(self._values)))
            if relu or residual is not None:
                for i in rows:
                    self._finish_row(i, residual, relu)
            for i in rows:
                self._store_row(i)

    def _column_moments(self, j: int) -> tuple[Value, Value, Value]:
        thread, wide = self._thread, widened(self._dtype)
        stored = [values[j].to(self._dtype).to(wide) for values in self._values]
        first = thread.from_lane(stored[0], thread.lane & 3)
        total = squares = thread.value(0, wide)
        for i, value in enumerate(stored):
            deviation = emit.select(self._top + 8 * i < self._rows, value - first, 0)
            total, squares = total + deviation, thread.intrinsic("fma", deviation, deviation, squares)
        for distance in (16, 8, 4):
            total, squares = (part + thread.from_partner(part, distance) for part in (total, squares))
        return first, total, squares

    def measure(self, address: Value, pitch: Value) -> None:
        """Fill a `Moments` table in which the rows of a warp are one run."""
        thread, height = self._thread, 8 * len(self._values)
        # All shuffles come before the first branch. Between branches, they spill registers on sm_80.
        columns = [self._column_moments(j) for j in range(len(self._values[0]))]
        cells = address + (self._top >> (height.bit_length() - 1)).to("int64") * 3 * pitch
        with thread.when((thread.lane < 4) & (self._top < self._rows)):
            for j, moments in enumerate(columns):
                with thread.when(self._left + _column_offset(j) < self._columns):
                    for row, moment in enumerate(moments):
                        thread.store(cells + pitch * row + self._channel(j) * ITEMSIZE[moment.dtype], moment)
