"""The three ways in which the GEMM kernel multiplies a stage of shared memory into a thread's sums.

In each, a warp's lanes stand in 8 rows of 4, and a lane holds runs of neighbouring rows and of neighbouring columns.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from minitensor_kernels.cuda.panels import BANK_CHUNKS, Panel
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.cuda.tiles import Tile
from minitensor_kernels.dtypes import ITEMSIZE, is_float, widened
from minitensor_kernels.emit import Value

_STEP_CHUNKS = 2  # the depth of one instruction of the tensor cores
_LINE_BYTES = BANK_CHUNKS * ACCESS_BYTES
_GROUP_ROWS = 64  # that the four warps of one wgmma share


def runs_of(tile: Tile, dtype: str, deep_chunks: tuple[bool, bool]) -> tuple[int, int]:
    """Of rows and of columns. The tensor cores dictate theirs, and FMA takes what one load brings."""
    loaded = min(ACCESS_BYTES // ITEMSIZE[dtype], 4)
    by_chunks = [tile.engine == "fma" and not is_deep for is_deep in deep_chunks]
    return loaded if by_chunks[0] else 1, loaded if by_chunks[1] else 2


class Engine(ABC):
    """sums[i][j] is at `row + row_offset(i)` and `column + column_offset(j)` in the tile."""

    def __init__(self, thread: Thread, tile: Tile, dtype: str, left: Panel, right: Panel) -> None:
        self._thread, self._tile, self._dtype, self._left, self._right = thread, tile, dtype, left, right
        self.row_run, self.column_run = runs_of(tile, dtype, (left.deep_chunks, right.deep_chunks))
        self.warp_row = (thread.warp >> (tile.warps_across.bit_length() - 1)) * tile.warp_rows
        self.warp_column = (thread.warp & (tile.warps_across - 1)) * tile.warp_columns
        self.row = self.warp_row + (thread.lane >> 2) * self.row_run
        self.column = self.warp_column + (thread.lane & 3) * self.column_run
        self.sums = [
            [thread.variable(0, widened(dtype)) for _ in range(tile.warp_columns // 4)]
            for _ in range(tile.warp_rows // 8)
        ]

    def row_offset(self, i: int) -> int:
        return i + i // self.row_run * self.row_run * 7

    def column_offset(self, j: int) -> int:
        return j + j // self.column_run * self.column_run * 3

    @abstractmethod
    def multiplying(self, stage: Value) -> AbstractContextManager[None]:
        """Add a stage's products to the sums. The block starts loading another stage, which overlaps that."""


class Fma(Engine):
    @contextmanager
    def multiplying(self, stage: Value) -> Iterator[None]:
        yield
        thread, rows, columns = self._thread, len(self.sums), len(self.sums[0])
        with thread.loop(0, thread.value(self._tile.turn_chunks, "int32")) as chunk:
            left = self._elements(self._left, stage, chunk, self.row, [*map(self.row_offset, range(rows))])
            right = self._elements(self._right, stage, chunk, self.column, [*map(self.column_offset, range(columns))])
            for xs, ys in zip(left, right, strict=True):
                for x, totals in zip(xs, self.sums, strict=True):
                    for y, total in zip(ys, totals, strict=True):
                        total.value = (
                            thread.intrinsic("fma", x, y, total.value) if is_float(x.dtype) else x * y + total.value
                        )

    def _elements(
        self, panel: Panel, stage: Value, chunk: Value, first: Value, offsets: list[int]
    ) -> list[list[Value]]:
        """For each step of one chunk's worth of depth, the elements of some rows or columns."""
        thread, dtype, count = self._thread, self._dtype, panel.per_chunk

        def load(address: Value, lanes: int) -> list[Value]:
            return thread.lanes_of(thread.load(address, dtype, lanes).to(widened(dtype)))

        if panel.deep_chunks:
            lines = [load(panel.slot(stage, first + offset % 8, chunk, offset // 8 * 8), count) for offset in offsets]
            return [*map(list, zip(*lines, strict=True))]
        run, steps = min(count, 4), []
        for step in range(count):
            start = panel.slot(stage, chunk * count, chunk * 0, step) + first * ITEMSIZE[dtype]
            steps.append([x for offset in offsets[::run] for x in load(start + offset * ITEMSIZE[dtype], run)])
        return steps


class Mma(Engine):
    """Each warp loads its own fragments into registers, and multiplies those on the tensor cores."""

    @contextmanager
    def multiplying(self, stage: Value) -> Iterator[None]:
        yield
        sums = self.sums
        for chunk in range(0, self._tile.turn_chunks, _STEP_CHUNKS):
            offsets = range(0, self._tile.warp_columns, 16)
            columns = [word for offset in offsets for word in self._fragment(False, stage, offset, chunk)]
            for i in range(0, len(sums), 2):
                rows = self._fragment(True, stage, 8 * i, chunk)
                for j in range(0, len(sums[0]), 2):
                    block = [*sums[i][j : j + 2], *sums[i + 1][j : j + 2]]
                    totals = self._thread.multiply_tiles(
                        self._dtype, rows, columns[j : j + 2], [x.value for x in block]
                    )
                    for total, value in zip(block, totals, strict=True):
                        total.value = value

    def _fragment(self, is_left: bool, stage: Value, offset: int, chunk: int) -> list[Value]:
        """16 rows or columns by two chunks of depth, as the four registers that mma wants, in its order."""
        panel, corner = (self._left, self.warp_row) if is_left else (self._right, self.warp_column)
        thread, lane, line = self._thread, self._thread.lane, chunk * panel.per_chunk
        if not panel.deep_chunks and self._dtype == "float32":  # ldmatrix can transpose only 16-bit elements
            group, words = lane >> 2, []
            for outer, inner in itertools.product(range(2), repeat=2):
                down, aside = (outer, inner) if is_left else (inner, outer)
                slot = panel.slot(stage, (lane & 3) + 4 * down, (corner + group) >> 2, line, offset // 4 + 2 * aside)
                words.append(thread.load(slot + (group & 3) * 4, "int32"))
        else:
            deeper, wider = (lane >> 4, (lane >> 3) & 1) if is_left else ((lane >> 3) & 1, lane >> 4)
            if panel.deep_chunks:
                slot = panel.slot(stage, corner + wider * 8 + (lane & 7), deeper, offset, chunk)
            else:
                slot = panel.slot(stage, deeper * 8 + (lane & 7), (corner >> 3) + wider, line, offset // 8)
            words = thread.load_matrices(slot, transposed=not panel.deep_chunks)
        return [thread.to_tf32(word) for word in words] if self._dtype == "float32" else words


class Wgmma(Engine):
    """Hopper's tensor cores read half precision straight from shared memory, while the threads go on."""

    @contextmanager
    def multiplying(self, stage: Value) -> Iterator[None]:
        thread, (upper, lower) = self._thread, self.sums
        sums = [total for j in range(0, len(upper), 2) for total in (*upper[j : j + 2], *lower[j : j + 2])]
        # Whichever way the left panel lies, a group's rows take as many bytes as that many lines.
        group = thread.uniform(self.warp_row & -_GROUP_ROWS) * _LINE_BYTES
        steps = zip(self._matrices(self._left, stage + group), self._matrices(self._right, stage), strict=True)
        transposed = not self._left.deep_chunks, not self._right.deep_chunks
        pending = thread.start_products(self._dtype, [*steps], transposed, [total.value for total in sums])
        yield
        for total, value in zip(sums, thread.finish_products(pending), strict=True):
            total.value = value

    def _matrices(self, panel: Panel, stage: Value) -> list[Value]:
        """A descriptor for each instruction."""
        chunk_bytes = ACCESS_BYTES if panel.deep_chunks else panel.per_chunk * _LINE_BYTES
        strip_bytes = 0 if panel.deep_chunks else panel.lines * _LINE_BYTES
        first = self._thread.describe_matrix(stage + panel.base, strip_bytes)
        return [first + chunk * chunk_bytes // ACCESS_BYTES for chunk in range(0, self._tile.turn_chunks, _STEP_CHUNKS)]


ENGINES: dict[str, type[Engine]] = {"fma": Fma, "mma": Mma, "wgmma": Wgmma}
