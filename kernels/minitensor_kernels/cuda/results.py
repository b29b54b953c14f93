"""The end of the GEMM kernel: from the threads' sums, through the bias and the epilogue, to memory.

A thread's sums are scattered over the tile in twos, and storing them so would write half sectors. So they are laid out
in shared memory first, a band of rows at a time, and then each thread takes whole vectors from one column of vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda.arguments import digits
from minitensor_kernels.cuda.engines import Engine, runs_of
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.cuda.tiles import Tile
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.finishing import finished

_ROWS_AT_ONCE = 4  # whose loads are under way together, since no load can pass a store


class Band(NamedTuple):
    """Rows of the tile in shared memory. After them come the threads' shares of the moments, if those are wanted."""

    dtype: str
    lanes: int
    rows: int
    pitch: int  # in bytes, like the next two. The padding in both pitches keeps a warp's accesses in different banks
    moment_pitch: int
    size: int

    @classmethod
    def of(
        cls, tile: Tile, dtype: str, deep_chunks: tuple[bool, bool], out_dtype: str, lanes: int, measures: bool
    ) -> Band:
        """As many warps' rows as fit where the pipeline was."""
        row_run, column_run = runs_of(tile, dtype, deep_chunks)
        pitch = (tile.columns + max(4 * column_run // row_run, lanes)) * ITEMSIZE[out_dtype]
        moment_pitch = (tile.threads + WARP // lanes) * ITEMSIZE[widened(out_dtype)] * measures
        rows, moments = tile.rows, 2 * lanes * moment_pitch
        while rows > tile.warp_rows and rows * pitch + moments > tile.stages * tile.stage_bytes:
            rows //= 2
        return cls(out_dtype, lanes, rows, pitch, moment_pitch, rows * pitch + moments)


def _moved(address: Value, indices: Sequence[Value], steps: Sequence[Value]) -> Value:
    return sum((index.to("int64") * step for index, step in zip(indices, steps, strict=True)), address)


class Results:
    """One block's tile, which has its `corner` in one `matrix` of the result: that of a split and a batch."""

    def __init__(
        self,
        thread: Thread,
        a: Any,
        tile: Tile,
        band: Band,
        matrix: Sequence[Value],
        corner: Sequence[Value],
        relu: bool,
    ) -> None:
        self._thread, self._a, self._tile, self._band, self._relu = thread, a, tile, band, relu
        self._start, self._batch = _moved(a.out.address, matrix, a.out.matrix_steps), matrix[1]
        self._rows, self._columns = a.out.rows.count.to("int32"), a.out.columns.to("int32")
        (self._top, self._left), self._shared, self._item = corner, thread.shared_memory(), ITEMSIZE[band.dtype]
        self._vectors = tile.columns // band.lanes  # in a row, and so the threads that stand side by side

    def write(self, engine: Engine, bias_dtype: str) -> None:
        thread, band = self._thread, self._band
        runs = self._rounded_runs(engine, bias_dtype)
        own = self._shared + (engine.row & (band.rows - 1)) * band.pitch + engine.column * self._item
        with thread.loop(0, thread.value(self._tile.rows, "int32"), band.rows) as first:
            thread.barrier()  # everyone has finished with the pipeline, or with the band before
            with thread.when(engine.warp_row & -band.rows == first):
                for offset, run in runs.items():
                    thread.store(own + offset, run)
            thread.barrier()
            self._store_band(self._top + first)

    def _channel(self, column: Value) -> Value:
        """A column's place among those of all batches."""
        return (self._batch * self._columns + column).to("int64")

    def _rounded_runs(self, engine: Engine, bias_dtype: str) -> dict[int, Value]:
        """The thread's sums with their bias, by their distance in the band from its first."""
        thread, runs = self._thread, {}
        for first in range(0, len(engine.sums[0]), engine.column_run):
            places = range(first, first + engine.column_run)
            vectors = [thread.vector([totals[j].value for j in places]) for totals in engine.sums]
            if hasattr(self._a, "bias"):
                # Past the edge, the last column stands in. So loads need no branches, and overlap in time.
                columns = [
                    emit.least(self._left + engine.column + engine.column_offset(j), self._columns - 1) for j in places
                ]
                addresses = [self._a.bias + self._channel(column) * ITEMSIZE[bias_dtype] for column in columns]
                bias = thread.load(thread.vector(addresses), bias_dtype).to(vectors[0].dtype)
                vectors = [vector + bias for vector in vectors]
            for i, vector in enumerate(vectors):
                offset = engine.row_offset(i) * self._band.pitch + engine.column_offset(first) * self._item
                runs[offset] = vector.to(self._band.dtype)
        return runs

    def _store_band(self, top: Value) -> None:
        thread, band, wide = self._thread, self._band, widened(self._band.dtype)
        own_row, own_column = (
            thread.index >> (self._vectors.bit_length() - 1),
            (thread.index & (self._vectors - 1)) * band.lanes,
        )
        cells, column, down = (
            self._shared + own_column * self._item,
            self._left + own_column,
            self._tile.threads // self._vectors,
        )
        start = self._start + emit.least(column, self._columns - band.lanes).to("int64") * self._item
        pivot = thread.load(cells, band.dtype, band.lanes).to(wide) if hasattr(self._a, "moments") else None
        total, squares = (thread.variable(thread.value(0, wide).splat(band.lanes)) for _ in range(2))
        at_once = min(_ROWS_AT_ONCE * down, band.rows)
        with thread.loop(0, emit.least(self._rows - top, band.rows), at_once) as first:
            rows = [first + own_row + more for more in range(0, at_once, down)]
            finishing = [self._finished(cells + row * band.pitch, start, top + row) for row in rows]
            for row, (address, value) in zip(rows, finishing, strict=True):
                with thread.when((top + row < self._rows) & (column < self._columns)):
                    thread.store(address, value)
                    if pivot is not None:
                        deviation = value.to(wide) - pivot
                        total.value += deviation
                        squares.value = thread.intrinsic("fma", deviation, deviation, squares.value)
        if pivot is not None:
            self._store_moments(top, (total, squares))

    def _finished(self, cell: Value, start: Value, row: Value) -> tuple[Value, Value]:
        """Where a vector of the band belongs, and what the epilogue makes of it."""
        thread, out, dtype, lanes = self._thread, self._a.out, self._band.dtype, self._band.lanes
        address = _moved(start, digits(out.rows, emit.least(row, self._rows - 1)), out.rows.steps)
        value, residual = thread.load(cell, dtype, lanes), None
        if hasattr(self._a, "residual"):
            residual = thread.load(address + (self._a.residual - out.address), dtype, lanes)
        if self._relu or residual is not None:
            value = finished(value.to(widened(dtype)), residual, self._relu, dtype)
        return address, value

    def _store_moments(self, top: Value, shares: Sequence[Variable]) -> None:
        """Fill a `Moments` table in which a band is one run. A thread adds up the shares of one column."""
        thread, band, (table, table_pitch) = self._thread, self._band, self._a.moments
        wide, room = widened(band.dtype), self._shared + band.rows * band.pitch
        item, column = ITEMSIZE[wide], self._left + thread.index
        for place, lane in enumerate(x for share in shares for x in thread.lanes_of(share.value)):
            thread.store(room + thread.index * item + place * band.moment_pitch, lane)
        thread.barrier()
        with thread.when((thread.index < self._tile.columns) & (column < self._columns) & (top < self._rows)):
            vector, lane = thread.index >> (band.lanes.bit_length() - 1), thread.index & (band.lanes - 1)
            moments = [thread.load(self._shared + thread.index * self._item, band.dtype).to(wide)]
            for kind in range(len(shares)):
                first = room + (kind * band.lanes + lane) * band.moment_pitch + vector * item
                parts = [thread.load(first + at * item, wide) for at in range(0, self._tile.threads, self._vectors)]
                moments.append(sum(parts[1:], parts[0]))
            run = (top >> (band.rows.bit_length() - 1)).to("int64")
            for row, moment in enumerate(moments):
                thread.store(table + (run * 3 + row) * table_pitch + self._channel(column) * item, moment)
