"""The kernel for matrix products and convolutions on every GPU: an implicit GEMM through a pipeline of shared memory.

An operand is a matrix of *lines*, each a run of 16-byte *chunks* in memory. The depth runs along either. A `Walk` turns
the number of a line, or of a chunk, into an offset, and the address is the sum of the two: so pixels as lines and taps
as chunks give the windows of a convolution. Offsets count chunks, which lets them be 32 bits wide.

Each turn of the main loop takes 64 bytes of depth. It multiplies on the tensor cores, or else by FMA instructions that
keep their sums in the same places, so loading and storing are the same for both.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda.arguments import digits
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, WARP, Thread
from minitensor_kernels.cuda.results import Results, Sums, add_bias, stage_tile
from minitensor_kernels.cuda.tile_epilogue import Recipe, Staging, TileEpilogue
from minitensor_kernels.dtypes import ITEMSIZE, is_float, widened
from minitensor_kernels.emit import Value

TURN_CHUNKS = 4


class Tile(NamedTuple):
    """The part of the result that a block computes, and how its warps stand over it."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP


def stage_count(architecture: int) -> int:
    """Turns of the loop that shared memory holds. Without cp.async, a turn is loaded through registers."""
    return 3 if architecture >= AMPERE else 2


def stage_bytes(tile: Tile) -> int:
    return (tile.rows + tile.columns) * TURN_CHUNKS * ACCESS_BYTES


def staging_of(tile: Tile, recipe: Recipe) -> Staging:
    """The tile takes the place of the stages."""
    return Staging(0, tile.rows, tile.columns, 0, tile.threads // WARP, recipe.table_rows)


class _Step(NamedTuple):
    offset: Value
    position: list[Value]  # its share of the row and the column of the pixel that is read, if that may be padding


def _step(walk: Any, index: Value) -> _Step:
    """A walk has one step, or three and two sizes. That of a window also says how it moves in the image."""
    parts = digits(walk, index) if len(walk.steps) == 3 else [index]

    def weighted(factors: Sequence[Value]) -> Any:
        return sum(part * factor.to("int32") for part, factor in zip(parts, factors, strict=True))

    if not hasattr(walk, "moves"):
        return _Step(weighted(walk.steps), [])
    # Pixels move with their last two parts, and taps with their first two.
    moving = parts[1:] if hasattr(walk, "origin") else parts[:2]
    position = [part * move.to("int32") for part, move in zip(moving, walk.moves, strict=True)]
    if hasattr(walk, "origin"):
        position = [place + origin.to("int32") for place, origin in zip(position, walk.origin, strict=True)]
    return _Step(weighted(walk.steps), position)


class _Operand:
    """One side of the product, for one block: how its tile gets into shared memory, and out into registers."""

    def __init__(
        self, thread: Thread, given: Any, dtype: str, deep_chunks: bool, tensor_cores: bool, threads: int, size: int
    ) -> None:
        self._thread, self._given, self._dtype, self._size = thread, given, dtype, size
        self._deep_chunks, self._tensor_cores = deep_chunks, tensor_cores
        self.per_chunk = ACCESS_BYTES // ITEMSIZE[dtype]
        lines, self._chunks = (
            (size, TURN_CHUNKS) if deep_chunks else (TURN_CHUNKS * self.per_chunk, size // self.per_chunk)
        )
        # A thread has one place along the depth, worked out anew each turn, and several fixed ones across it.
        side_by_side = TURN_CHUNKS if deep_chunks else threads // lines
        self._line, self._chunk = thread.index >> (side_by_side.bit_length() - 1), thread.index & (side_by_side - 1)
        self._per_turn = TURN_CHUNKS if deep_chunks else lines
        self._spread = range(0, lines, threads // TURN_CHUNKS) if deep_chunks else range(0, self._chunks, side_by_side)

    def aim(self, base: int, batch: Value, first: Value, last_turn: Value) -> None:
        """Take the tile that starts at row or column `first`, and keep it at `base` in each stage."""
        given, self._base = self._given, base
        self._address = given.address + batch.to("int64") * given.batch_step
        self._moving, fixed = (given.chunks, given.lines) if self._deep_chunks else (given.lines, given.chunks)
        self._depth = emit.least(self._moving.count.to("int32"), last_turn * self._per_turn)
        start = first + self._line if self._deep_chunks else (first >> (self.per_chunk.bit_length() - 1)) + self._chunk
        # Past the edge, the last line or chunk is read again. Those products are never stored.
        self._fixed = [_step(fixed, emit.least(start + more, fixed.count.to("int32") - 1)) for more in self._spread]

    def _slot(self, stage: Value, line: Value, chunk: Value, more_lines: int = 0, more_chunks: int = 0) -> Value:
        """Where a chunk lies. The swizzle spreads any eight lines over all banks; `more_lines` is a multiple of 8."""
        if self._deep_chunks:
            swizzle = (line >> 1) & 3
        else:
            swizzle = ((line & 1) << 2) | (line & 2) | ((line >> 2) & 1) if self._tensor_cores else line * 0
        place = line * self._chunks + ((chunk + more_chunks % 8) ^ swizzle)
        return (
            stage
            + place * ACCESS_BYTES
            + (self._base + (more_lines * self._chunks + more_chunks // 8 * 8) * ACCESS_BYTES)
        )

    def fetch(self, stage: Value, turn: Value) -> list[tuple[Value, Value]]:
        """Start loading a turn. Returns the stores that the caller has yet to make, if it goes through registers."""
        thread, stores = self._thread, []
        index = turn * self._per_turn + (self._chunk if self._deep_chunks else self._line)
        moving = _step(self._moving, index)
        for more, fixed in zip(self._spread, self._fixed, strict=True):
            wanted = index < self._depth
            for axis, (one, other) in enumerate(zip(moving.position, fixed.position, strict=True)):
                wanted &= (one + other).bits("uint32") < self._given.image[axis].to("uint32")
            source = self._address + (moving.offset + fixed.offset).to("int64") * ACCESS_BYTES
            slot = self._slot(stage, self._line, self._chunk, *((more, 0) if self._deep_chunks else (0, more)))
            if thread.architecture >= AMPERE:
                thread.copy_async(slot, source, wanted)
                continue
            chunk = thread.variable(thread.value(0, "int32").splat(4))
            with thread.when(wanted):
                chunk.value = thread.load(source, "int32", 4)
            stores.append((slot, chunk.value))
        return stores

    def fragment(self, stage: Value, corner: Value, offset: int, half: int, is_left: bool) -> list[Value]:
        """16 rows or columns by 32 bytes of depth, as the four registers that mma wants, in its order."""
        thread, lane = self._thread, self._thread.lane
        if not self._deep_chunks and self._dtype == "float32":  # ldmatrix can transpose only 16-bit elements
            group, registers = lane >> 2, []
            for outer, inner in itertools.product(range(2), repeat=2):
                down, aside = (outer, inner) if is_left else (inner, outer)
                slot = self._slot(
                    stage, (lane & 3) + 4 * down, (corner + group) >> 2, 8 * half, offset // 4 + 2 * aside
                )
                registers.append(thread.load(slot + (group & 3) * 4, "int32"))
        else:
            deeper, wider = (lane >> 4, (lane >> 3) & 1) if is_left else ((lane >> 3) & 1, lane >> 4)
            if self._deep_chunks:
                slot = self._slot(stage, corner + wider * 8 + (lane & 7), deeper, offset, 2 * half)
            else:
                slot = self._slot(stage, deeper * 8 + (lane & 7), (corner >> 3) + wider, 16 * half, offset // 8)
            registers = thread.load_matrices(slot, transposed=not self._deep_chunks)
        return [thread.to_tf32(word) for word in registers] if self._dtype == "float32" else registers

    def elements(self, stage: Value, place: Value, offset: int, chunk: int) -> list[Value]:
        """One row or column, through one chunk's worth of depth."""
        thread, dtype = self._thread, self._dtype
        if self._deep_chunks:
            slot = self._slot(stage, place, thread.value(0, "int32"), offset, chunk)
            return thread.lanes_of(thread.load(slot, dtype, self.per_chunk).to(widened(dtype)))
        lines = range(chunk * self.per_chunk, (chunk + 1) * self.per_chunk)
        start = stage + place * ITEMSIZE[dtype]
        offsets = (self._base + (line * self._size + offset) * ITEMSIZE[dtype] for line in lines)
        return [thread.load(start + at, dtype).to(widened(dtype)) for at in offsets]


def _on_tensor_cores(
    thread: Thread, dtype: str, sums: Sums, left: Callable[..., Any], right: Callable[..., Any]
) -> None:
    for half in range(2):
        columns = [register for offset in range(0, 4 * len(sums[0]), 16) for register in right(offset, half)]
        for i in range(0, len(sums), 2):
            rows = left(8 * i, half)
            for j in range(0, len(sums[0]), 2):
                block = [*sums[i][j : j + 2], *sums[i + 1][j : j + 2]]
                totals = thread.multiply_tiles(dtype, rows, columns[j : j + 2], [total.value for total in block])
                for total, value in zip(block, totals, strict=True):
                    total.value = value


def _by_fma(thread: Thread, sums: Sums, left: Callable[..., Any], right: Callable[..., Any]) -> None:
    for chunk in range(TURN_CHUNKS):
        columns = [right(j, chunk) for j in range(len(sums[0]))]
        for i, totals in enumerate(sums):
            row = left(i, chunk)
            for total, column in zip(totals, columns, strict=True):
                value = total.value
                for x, y in zip(row, column, strict=True):
                    value = thread.intrinsic("fma", x, y, value) if is_float(x.dtype) else x * y + value
                total.value = value


def _build(
    tensor_cores: bool,
    thread: Thread,
    a: Any,
    tile_sizes: Sequence[int],
    dtype: str,
    deep_chunks: tuple[bool, bool],
    out_dtype: str,
    paired: bool,
    relu: bool,
    steps: Sequence[Any] | None,
) -> None:
    """`deep_chunks` says of each operand whether the depth runs along its chunks. `paired` stores results by twos.

    With `steps`, a `Recipe`, the results go through a `TileEpilogue` instead.
    """
    tile, stages = Tile(*tile_sizes), stage_count(thread.architecture)
    rest, tile_column = a.tiles[1].split(thread.block)
    rest, tile_row = a.tiles[0].split(rest)
    split, batch = a.batches.split(rest)
    first_turn = split * a.split_turns.to("int32")
    last_turn = emit.least(first_turn + a.split_turns.to("int32"), a.turns.to("int32"))

    left = _Operand(thread, a.left, dtype, deep_chunks[0], tensor_cores, tile.threads, tile.rows)
    right = _Operand(thread, a.right, dtype, deep_chunks[1], tensor_cores, tile.threads, tile.columns)
    left.aim(0, batch, tile_row * tile.rows, last_turn)
    right.aim(tile.rows * TURN_CHUNKS * ACCESS_BYTES, batch, tile_column * tile.columns, last_turn)

    height, width = tile.rows // tile.warps_down, tile.columns // tile.warps_across
    top, edge = (
        (thread.warp >> (tile.warps_across.bit_length() - 1)) * height,
        (thread.warp & (tile.warps_across - 1)) * width,
    )
    own_row, own_column = top + (thread.lane >> 2), edge + (thread.lane & 3) * 2
    sums = [[thread.variable(0, widened(dtype)) for _ in range(width // 4)] for _ in range(height // 8)]

    def load_while(stage: Value, turn: Value, work: Callable[[], None]) -> None:
        stores = left.fetch(stage, turn) + right.fetch(stage, turn)
        if thread.architecture >= AMPERE:
            thread.commit_copies()
        work()
        for slot, chunk in stores:
            thread.store(slot, chunk)

    def multiply(stage: Value) -> None:
        if tensor_cores:
            _on_tensor_cores(
                thread, dtype, sums,
                lambda offset, half: left.fragment(stage, top, offset, half, True),
                lambda offset, half: right.fragment(stage, edge, offset, half, False),
            )  # fmt: skip
        else:
            _by_fma(
                thread, sums,
                lambda i, chunk: left.elements(stage, own_row, 8 * i, chunk),
                lambda j, chunk: right.elements(stage, own_column + j % 2, j // 2 * 8, chunk),
            )  # fmt: skip

    shared, size = thread.shared_memory(), stage_bytes(tile)
    for ahead in range(stages - 1):
        load_while(shared + ahead * size, first_turn + ahead, lambda: None)
    reading, writing = thread.variable(shared), thread.variable(shared + (stages - 1) * size)
    with thread.loop(first_turn, last_turn) as turn:
        if thread.architecture >= AMPERE:
            thread.wait_for_copies(stages - 2)
        thread.barrier()  # this turn's stage is whole, and everyone has finished with the one before
        load_while(writing.value, turn + (stages - 1), lambda: multiply(reading.value))
        writing.value = reading.value
        reading.value = emit.select(reading.value == shared + (stages - 1) * size, shared, reading.value + size)
    if thread.architecture >= AMPERE:
        thread.wait_for_copies(0)

    corner = tile_row * tile.rows + own_row, tile_column * tile.columns + own_column
    if steps:
        recipe, values = Recipe(*steps), [[total.value for total in totals] for totals in sums]
        if hasattr(a, "bias"):
            add_bias(thread, values, a.bias, dtype, corner[1], a.epilogue.columns.to("int32"), batch)
        staging = staging_of(tile, recipe)
        stage_tile(thread, staging, values, dtype, own_row, own_column)
        epilogue = TileEpilogue(thread, a.epilogue, staging, dtype, recipe)
        epilogue.sweep(batch, tile_row * tile.rows, tile_column * tile.columns)
        if staging.terms:
            epilogue.store_sums(tile_row, tile_column * tile.columns)
        return
    results = Results(thread, a.out, sums, (split, batch), corner, out_dtype, 2 if paired else 1)
    if hasattr(a, "bias"):
        results.add_bias(a.bias, dtype)
    results.store(getattr(a, "residual", None), relu)
    if hasattr(a, "moments"):
        results.measure(*a.moments)


build_on_tensor_cores, build_by_fma = functools.partial(_build, True), functools.partial(_build, False)
