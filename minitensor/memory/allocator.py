"""A caching allocator for any device, over two callbacks that get and return blocks.

- A request is rounded up to a multiple of 512 bytes and gets a piece of exactly that size.
- Free pieces wait in 20 bins, by powers of two. The smallest that fits is taken, the lowest address on ties, and what
  is left over is split off. A freed piece merges with its free neighbours.
- Requests under 1 MiB have a pool of their own, of 2 MiB blocks, so a small tensor never pins a large block. Those
  under 10 MiB share 20 MiB blocks, and larger ones get a block of their size, rounded up to 2 MiB.
- A new block replaces as many bytes of wholly free blocks, which have just proved too small. So sizes that drift
  upwards do not pile up memory.
- When the system refuses a block, every free block goes back and the request is tried again.

A release can come from any thread, and from the garbage collector in the middle of an allocation. So it only joins a
queue, which the next caller to take the lock empties. And Ctrl-C can cut any step short, after which the bins are built
again from the two things that change in a single step: which blocks there are, and which pieces are out. A signal's
handler or a finalizer may also ask for memory in the middle of a step, and gets it from a spare allocator.
"""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

from minitensor.base.errors import OutOfMemoryError
from minitensor.memory.sizes import format_bytes
from minitensor.memory.statistics import Statistics
from minitensor_kernels.layout import round_up

Result = TypeVar("Result")

MIB = 1 << 20
ALIGNMENT = 512
BIN_COUNT = 20
SMALL_REQUEST, SMALL_BLOCK = MIB, 2 * MIB
MEDIUM_REQUEST, MEDIUM_BLOCK = 10 * MIB, 20 * MIB
# Pieces up to this size are kept whole for the next request of the same size, and merged only when space runs out.
RECYCLED_SIZE = 256 << 10


class Piece:
    """A part of a block, linked to the parts below and above it. While it is free, `bin` is where it waits."""

    __slots__ = ("above", "address", "below", "bin", "pool", "release", "size")

    def __init__(self, address: int, size: int, pool: Pool, below: Piece | None = None) -> None:
        self.address, self.size, self.pool, self.release = address, size, pool, pool.release
        self.below = below
        self.above: Piece | None = None
        self.bin: Bin | None = None


Bin = list[tuple[int, int, Piece]]  # sorted by size and then by address


class Pool:
    """The free pieces of some blocks."""

    def __init__(self, release: Callable[[Piece], None]) -> None:
        self.release = release
        self.blocks: dict[int, int] = {}  # sizes by address
        self.taken: set[Piece] = set()
        self._bins: list[Bin] = [[] for _ in range(BIN_COUNT)]
        # By the bit length of a size: its own bin, and then those of larger sizes.
        numbers = (min(max(bits - ALIGNMENT.bit_length(), 0), BIN_COUNT - 1) for bits in range(65))
        self._bins_from = [self._bins[number:] for number in numbers]

    def _add(self, piece: Piece) -> None:
        piece.bin = entries = self._bins_from[piece.size.bit_length()][0]
        insort(entries, (piece.size, piece.address, piece))

    @staticmethod
    def remove(piece: Piece) -> None:
        entries: Any = piece.bin
        del entries[bisect_left(entries, (piece.size, piece.address))]
        piece.bin = None

    def take(self, size: int) -> Piece | None:
        for entries in self._bins_from[size.bit_length()]:
            if entries and entries[-1][0] >= size:
                piece = entries.pop(bisect_left(entries, (size,)))[2]
                piece.bin = None
                return self.split(piece, size)
        return None

    def split(self, piece: Piece, size: int) -> Piece:
        """Hand out the first `size` bytes of a piece, and free the rest."""
        if piece.size > size:
            rest = Piece(piece.address + size, piece.size - size, self, piece)
            if above := piece.above:
                rest.above, above.below = above, rest
            piece.above, piece.size = rest, size
            self._add(rest)
        self.taken.add(piece)
        return piece

    def put_back(self, piece: Piece) -> None:
        self.taken.remove(piece)
        below, above, size = piece.below, piece.above, piece.size
        if above and above.bin:
            self.remove(above)
            size += above.size
            above = above.above
        if below and below.bin:
            self.remove(below)
            piece, size = below, size + below.size
        piece.above, piece.size = above, size
        if above:
            above.below = piece
        self._add(piece)

    def rebuild(self) -> None:
        """Link the pieces that are out, and make a free piece of each gap between them."""
        for entries in self._bins:
            entries.clear()
        pending = sorted(self.taken, key=lambda piece: -piece.address)
        for start, size in sorted(self.blocks.items()):
            chain: list[Piece] = []
            cursor = start
            while cursor < start + size:
                following = min(pending[-1].address, start + size) if pending else start + size
                chain.append(pending.pop() if following == cursor else Piece(cursor, following - cursor, self))
                cursor += chain[-1].size
            for below, piece, above in zip([None, *chain], chain, [*chain[1:], None], strict=False):
                piece.below, piece.above = below, above
                if piece not in self.taken:
                    self._add(piece)

    def shift(self, distance: int) -> None:
        """The blocks have moved this far, with all that is in them."""
        self.blocks = {start + distance: size for start, size in self.blocks.items()}
        for piece in self.taken:
            piece.address += distance
        for entries in self._bins:
            for _, _, piece in entries:
                piece.address += distance
            entries[:] = [(size, piece.address, piece) for size, _, piece in entries]

    def largest(self, count: int) -> list[Piece]:
        """Up to this many free pieces, from the largest."""
        pieces = (entry[2] for entries in reversed(self._bins) for entry in reversed(entries))
        return list(islice(pieces, count))

    def free_blocks(self) -> list[Piece]:
        """The pieces that are whole blocks, from the smallest."""
        return [piece for entries in self._bins for _, _, piece in entries if not piece.below and not piece.above]


NOTHING = Piece(0, 0, Pool(lambda piece: None))

_allocators: weakref.WeakSet[BinAllocator] = weakref.WeakSet()
_postponed: deque[Callable[[], None]] = deque()


def outside_locks(action: Callable[[], None]) -> None:
    """Run something that may allocate: now, or else as soon as this thread is out of the allocator."""
    _postponed.append(action)
    _catch_up()


def _catch_up() -> None:
    while not any(allocator.lock._is_owned() for allocator in list(_allocators)):
        try:
            action = _postponed.popleft()
        except IndexError:
            return
        action()


class BinAllocator:
    """`acquire(size)` gives a block's address, or None if the system refuses. `give_back(address)` returns it."""

    __slots__ = ("__dict__", "__weakref__", "_is_in_step", "_recycled", "_released")  # which `recycling.py` reads

    def __init__(self, name: str, acquire: Callable[[int], int | None], give_back: Callable[[int], None]) -> None:
        self.name, self._acquire, self._give_back = name, acquire, give_back
        self.lock: Any = threading.RLock()  # only so that it can tell who holds it
        self._is_in_step = False  # if Ctrl-C leaves it set, that only costs time until the next step
        self._released: deque[Piece] = deque()
        self._small, self._large = Pool(self._released.append), Pool(self._released.append)
        self._recycled: defaultdict[int, list[Piece]] = defaultdict(list)
        self._counts = Statistics()
        self._arena = 0, 0  # the live and the reserved bytes of the device's remat arena
        self._spare: BinAllocator | None = None
        _allocators.add(self)

    def allocate(self, nbytes: int) -> Piece:
        """A piece of at least this size. Free it, once, with `piece.release(piece)`."""
        size = (nbytes + (ALIGNMENT - 1)) & -ALIGNMENT
        if not size:
            return NOTHING
        if self.lock._is_owned():
            return self._from_spare(nbytes)
        counts = self._counts
        with self.lock:
            try:
                self._is_in_step = True
                if self._released:
                    self._collect()
                recycled = self._recycled.get(size)
                piece = recycled.pop() if recycled else self._find(size)
                counts.allocations += 1
                counts.live = live = counts.live + size
                if live > counts.peak_live:
                    counts.peak_live = live
            except BaseException:
                self._repair()
                raise
            finally:
                self._is_in_step = False
        if _postponed:
            _catch_up()
        return piece

    def _from_spare(self, nbytes: int) -> Piece:
        self._spare = self._spare or type(self)(self.name, self._acquire, self._give_back)
        return self._spare.allocate(nbytes)

    def _repair(self) -> None:
        pools = self._small, self._large
        for pool in pools:
            pool.rebuild()
        recycled = sum(size * len(pieces) for size, pieces in self._recycled.items())
        self._counts.live = sum(piece.size for pool in pools for piece in pool.taken) - recycled + self._arena[0]
        self._counts.reserved = sum(sum(pool.blocks.values()) for pool in pools) + self._arena[1]

    def owns(self, piece: Piece) -> bool:
        return piece.pool in (self._small, self._large)

    def _collect(self) -> None:
        released = self._released
        while released:
            piece = released.popleft()
            self._counts.live -= piece.size
            if piece.size <= RECYCLED_SIZE:
                self._recycled[piece.size].append(piece)
            else:
                piece.pool.put_back(piece)

    def _merge_recycled(self) -> None:
        for pieces in self._recycled.values():
            while pieces:
                piece = pieces.pop()
                piece.pool.put_back(piece)

    def _find(self, size: int) -> Piece:
        pool, other = (self._small, self._large) if size < SMALL_REQUEST else (self._large, self._small)
        piece = pool.take(size)
        if not piece and pool is self._small:
            self._merge_recycled()
            piece = pool.take(size)
        if piece:
            return piece

        fitted = round_up(size, SMALL_BLOCK)
        usual = MEDIUM_BLOCK if SMALL_REQUEST <= size < MEDIUM_REQUEST else fitted
        self._return_free_blocks(pool, usual)
        if piece := self._grow(pool, usual, size):
            return piece
        self._counts.retries += 1
        self._return_all_free_blocks()
        # Better a snug block, or a piece of the wrong pool, than no memory.
        if piece := self._grow(pool, usual, size) or self._grow(pool, fitted, size) or other.take(size):
            return piece
        raise self._refusal(size)

    def _refusal(self, size: int) -> OutOfMemoryError:
        self._counts.failures += 1
        return OutOfMemoryError(
            f"{self.name} is out of memory: {format_bytes(size)} requested, with {format_bytes(self._counts.live)} "
            f"live and {format_bytes(self._counts.reserved)} reserved"
        )

    def _grow(self, pool: Pool, block_size: int, size: int) -> Piece | None:
        if (address := self._acquire(block_size)) is None:
            return None
        pool.blocks[address] = block_size
        self._counts.add_block(block_size)
        return pool.split(Piece(address, block_size, pool), size)

    def _return_free_blocks(self, pool: Pool, enough: float) -> None:
        for block in pool.free_blocks():
            if enough <= 0:
                break
            enough -= block.size
            del pool.blocks[block.address]
            pool.remove(block)
            self._counts.remove_block(block.size)
            self._give_back(block.address)

    def _return_all_free_blocks(self) -> None:
        self._merge_recycled()
        for pool in (self._small, self._large):
            self._return_free_blocks(pool, float("inf"))

    def under_lock(self, action: Callable[[], Result]) -> Result:
        """Do something once the released pieces are back. This thread must not be in the middle of a step."""
        with self.lock:
            try:
                self._is_in_step = True
                self._collect()
                result = action()
            except BaseException:
                self._repair()
                raise
            finally:
                self._is_in_step = False
        _catch_up()
        return result

    def count_arena(self, live: int, reserved: int) -> None:
        """The arena is not made of this allocator's blocks, but it belongs in the device's counters."""
        if self.lock._is_owned():  # the next report will tell
            return
        with self.lock:
            try:
                self._is_in_step = True
                self._collect()
                before, self._arena = self._arena, (live, reserved)
                self._counts.change(live - before[0], reserved - before[1])
            except BaseException:
                self._repair()
                raise
            finally:
                self._is_in_step = False

    def empty_cache(self) -> None:
        if self._spare:
            self._spare.empty_cache()
        if not self.lock._is_owned():
            self.under_lock(self._return_all_free_blocks)

    def reset_peaks(self) -> None:
        self._with_counts(self._counts.reset_peaks)

    def statistics(self) -> Statistics:
        return self._with_counts(self._counts.copy)

    def _with_counts(self, action: Callable[[], Result]) -> Result:
        return action() if self.lock._is_owned() else self.under_lock(action)


class ExactAllocator(BinAllocator):
    """Caches nothing and pads nothing, so that an overrun leaves its block. It counts bytes as its parent does."""

    def allocate(self, nbytes: int) -> Piece:
        if self.lock._is_owned():
            return self._from_spare(nbytes)
        return self.under_lock(lambda: self._new_block(nbytes)) if nbytes else NOTHING

    def _new_block(self, nbytes: int) -> Piece:
        size, counts = round_up(nbytes, ALIGNMENT), self._counts
        if (address := self._acquire(nbytes)) is None:
            raise self._refusal(size)
        counts.add_block(size)
        counts.allocations += 1
        counts.change(size, 0)
        return Piece(address, size, self._large)

    def _repair(self) -> None:
        """It has no bins."""

    def _collect(self) -> None:
        while self._released:
            piece = self._released.popleft()
            self._counts.live -= piece.size
            self._counts.remove_block(piece.size)
            self._give_back(piece.address)
