"""How an operand of the GEMM kernel gets from global memory into shared memory, and how it lies there.

An operand is a matrix of *lines*, each a run of 16-byte *chunks* in memory. The depth runs along either. A walk turns
the number of a line, or of a chunk, into an offset, and the address is the sum of the two: so pixels as lines and taps
as chunks give the windows of a convolution. Offsets count chunks, which lets them be 32 bits wide.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda.arguments import digits
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, Thread
from minitensor_kernels.cuda.tiles import Tile
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value

BANK_CHUNKS = 8  # that cover all the banks of shared memory once


class _Step(NamedTuple):
    offset: Value
    position: list[Value]  # its share of the row and the column of the pixel that is read, if that may be padding


def _step(walk: Any, index: Value) -> _Step:
    """A walk has one step, or three and two sizes. That of a window also says how it moves in the image."""
    parts = digits(walk, index)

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


class Panel:
    """One turn's worth of one side of the product: `size` rows or columns, at `base` in each stage."""

    def __init__(self, thread: Thread, tile: Tile, dtype: str, deep_chunks: bool, size: int, base: int) -> None:
        self._thread, self._engine = thread, tile.engine
        self.deep_chunks, self.base, self.per_chunk = deep_chunks, base, ACCESS_BYTES // ITEMSIZE[dtype]
        self.lines, chunks = (
            (size, tile.turn_chunks) if deep_chunks else (tile.turn_chunks * self.per_chunk, size // self.per_chunk)
        )
        # wgmma reads lines of 128 bytes, so longer ones are cut into strips, which lie one after another.
        self._width = BANK_CHUNKS if tile.engine == "wgmma" else chunks
        across = self._width if deep_chunks or tile.engine == "wgmma" else tile.threads // self.lines
        self._line, self._chunk = thread.index >> (across.bit_length() - 1), thread.index & (across - 1)
        # A thread copies the chunks at these distances from its first: along the depth, and across it.
        spreads = range(0, self.lines, tile.threads // across), range(0, chunks, across)
        self._deeper, self._wider = reversed(spreads) if deep_chunks else spreads
        self._per_turn = chunks if deep_chunks else self.lines

    def aim(self, given: Any, batch: Value, first: Value, last_turn: Value) -> None:
        """Take the part of an operand that starts at row or column `first`."""
        self._address, self._image = given.address + batch.to("int64") * given.batch_step, getattr(given, "image", ())
        self._moving, fixed = (given.chunks, given.lines) if self.deep_chunks else (given.lines, given.chunks)
        self._depth = emit.least(self._moving.count.to("int32"), last_turn * self._per_turn)
        start = first + self._line if self.deep_chunks else (first >> (self.per_chunk.bit_length() - 1)) + self._chunk
        # Past the edge, the last line or chunk is read again. Those products are never stored.
        self._fixed = [_step(fixed, emit.least(start + more, fixed.count.to("int32") - 1)) for more in self._wider]

    def _swizzle(self, line: Value) -> Value:
        """It spreads the same chunk of any eight lines over all banks."""
        if self.deep_chunks or self._engine == "wgmma":
            return line & 7 if self._width == BANK_CHUNKS else (line >> 1) & 3
        return ((line & 1) << 2) | (line & 2) | ((line >> 2) & 1) if self._engine == "mma" else line * 0

    def slot(self, stage: Value, line: Value, chunk: Value, more_lines: int = 0, more_chunks: int = 0) -> Value:
        """Where a chunk lies. `more_lines` is a multiple of 8, unless the panel has no swizzle."""
        strip, more_chunks = divmod(more_chunks, self._width)
        place = line * self._width + ((chunk + more_chunks % BANK_CHUNKS) ^ self._swizzle(line))
        beyond = (strip * self.lines + more_lines) * self._width + more_chunks // BANK_CHUNKS * BANK_CHUNKS
        return stage + place * ACCESS_BYTES + (self.base + beyond * ACCESS_BYTES)

    def fetch(self, stage: Value, turn: Value) -> list[tuple[Value, Value]]:
        """Start loading a turn. Returns the stores that the caller has yet to make, if it goes through registers."""
        stores = []
        for deeper in self._deeper:
            index = turn * self._per_turn + (self._chunk if self.deep_chunks else self._line) + deeper
            moving = _step(self._moving, index)
            for wider, fixed in zip(self._wider, self._fixed, strict=True):
                wanted = index < self._depth
                for one, other, size in zip(moving.position, fixed.position, self._image, strict=True):
                    wanted &= (one + other).bits("uint32") < size.to("uint32")
                source = self._address + (moving.offset + fixed.offset).to("int64") * ACCESS_BYTES
                more = (wider, deeper) if self.deep_chunks else (deeper, wider)
                stores += self._copy(self.slot(stage, self._line, self._chunk, *more), source, wanted)
        return stores

    def _copy(self, slot: Value, source: Value, wanted: Value) -> list[tuple[Value, Value]]:
        thread = self._thread
        if thread.architecture >= AMPERE:
            thread.copy_async(slot, source, wanted)
            return []
        chunk = thread.variable(thread.value(0, "int32").splat(4))
        with thread.when(wanted):
            chunk.value = thread.load(source, "int32", 4)
        return [(slot, chunk.value)]
