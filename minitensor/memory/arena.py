"""One range of addresses, of a set size, whose occupants can be moved.

Room is found by best fit, with the bins of the caching allocator. When enough is free but no hole is large enough, the
arena makes one. It empties a window whose occupants fit in other holes, or it slides a run of occupants together,
which always works; whichever moves the fewer bytes.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple, Protocol

from minitensor.base.errors import OutOfMemoryError
from minitensor.memory.allocator import ALIGNMENT, MIB, NOTHING, Piece, Pool
from minitensor.memory.sizes import format_bytes
from minitensor_kernels.layout import round_up

_REACH = 64  # pieces on each side of the largest hole that are searched
_MOST_WINDOWS = 4  # that are tried, the emptiest first
_COMMIT_STEP = 16 * MIB


class Reservation(Protocol):
    """Address space, of which the first `committed` bytes have memory behind them. A commit may move it."""

    address: int
    size: int
    committed: int

    def commit(self, size: int) -> bool: ...
    def trim(self, size: int) -> None: ...


class Occupant(Protocol):
    size: int  # a multiple of ALIGNMENT
    piece: Piece | None  # None while it is not in the arena


def _run_from(piece: Piece | None, direction: str) -> Iterator[Piece]:
    while piece is not None:
        yield piece
        piece = getattr(piece, direction)


def _largest_first(window: list[Piece]) -> list[Piece]:
    return sorted((piece for piece in window if not piece.bin), key=lambda piece: -piece.size)


def _fit(window: list[Piece], sizes: list[int]) -> bool:
    """Whether its occupants fit in holes of these sizes, which are in order."""
    for piece in _largest_first(window):
        if (place := bisect_left(sizes, piece.size)) == len(sizes):
            return False
        insort(sizes, sizes.pop(place) - piece.size)
    return True


class Clearance(NamedTuple):
    moved: int  # bytes
    occupants: list[Occupant]  # that it moves
    carry_out: Callable[[], None]


class Arena:
    """`move(occupant, source)` copies an occupant's bytes from an old address, which may overlap its new piece.

    `before_growing()` is called before more memory is committed.
    """

    def __init__(
        self, space: Reservation, move: Callable[[Occupant, int], None], before_growing: Callable[[], None]
    ) -> None:
        self.space, self._move, self._before_growing = space, move, before_growing
        self._pool = Pool(lambda piece: None)
        self.occupants: dict[Piece, Occupant] = {}
        self.limit = self.used = 0

    @property
    def free(self) -> int:
        return self.limit - self.used

    def limit_for(self, budget: int | None) -> int:
        return self.space.size if budget is None else min(budget - budget % ALIGNMENT, self.space.size)

    def admit(self, occupant: Occupant) -> bool:
        """Give it a piece, if some hole is large enough."""
        if not occupant.size:
            occupant.piece = NOTHING
        elif piece := self._take(occupant.size):
            self._seat(occupant, piece)
        return occupant.piece is not None

    def remove(self, occupant: Occupant) -> None:
        piece, occupant.piece = occupant.piece, None
        if piece is not None and piece is not NOTHING:
            del self.occupants[piece]
            self.used -= piece.size
            self._pool.put_back(piece)

    def hand_over(self, leaving: Occupant, successor: Occupant) -> None:
        successor.piece, leaving.piece = leaving.piece, None
        if successor.piece in self.occupants:
            self.occupants[successor.piece] = successor

    def _seat(self, occupant: Occupant, piece: Piece) -> None:
        occupant.piece, self.occupants[piece] = piece, occupant
        self.used += piece.size

    def _take(self, size: int) -> Piece | None:
        piece = self._pool.take(size)
        if piece and (end := piece.address + size - self.space.address) > self.space.committed:
            try:
                self._commit(end)
            except BaseException:
                self._pool.put_back(piece)
                raise
        return piece

    def _commit(self, end: int) -> None:
        self._before_growing()
        start = self.space.address
        if not (self.space.commit(min(round_up(end, _COMMIT_STEP), self.limit)) or self.space.commit(end)):
            raise OutOfMemoryError(
                f"the device is out of memory or of address space, with {format_bytes(self.space.committed)} of the "
                "budget in use; set a budget that it can meet with remat.set_budget"
            )
        if self.space.address != start:
            self._pool.shift(self.space.address - start)

    # Making holes

    def plan_hole(self, size: int) -> Clearance:
        """The cheapest way found to a hole of `size` bytes. At least that many must be free."""
        pieces = self._around_largest_hole(size)
        starts = [0, *accumulate([piece.size for piece in pieces])]
        free = [0, *accumulate([piece.size if piece.bin else 0 for piece in pieces])]
        places = [place for place, piece in enumerate(pieces) if piece.bin]

        def priced(spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
            for first, end in spans:
                if first >= 0 and end <= len(pieces):
                    yield starts[end] - starts[first] - free[end] + free[first], first, end

        moved, first, end = min(priced((place, bisect_left(free, free[place] + size)) for place in places))
        # A window that begins or ends with a hole is as good as any.
        windows = [(place, bisect_left(starts, starts[place] + size)) for place in places]
        windows += [(bisect_right(starts, starts[place + 1] - size) - 1, place + 1) for place in places]
        holes = sorted((pieces[place].size, place) for place in places)
        for occupied, low, high in sorted(set(priced(windows)))[:_MOST_WINDOWS]:
            if occupied >= moved:
                break
            if _fit(pieces[low:high], [hole for hole, place in holes if not low <= place < high]):
                return self._clearance(occupied, self._vacate, pieces[low:high])
        return self._clearance(moved, self._slide, pieces[first:end])

    def _clearance(self, moved: int, way: Callable[[list[Piece]], None], pieces: list[Piece]) -> Clearance:
        return Clearance(moved, [self.occupants[piece] for piece in pieces if not piece.bin], partial(way, pieces))

    def _around_largest_hole(self, size: int) -> list[Piece]:
        """A stretch that has `size` bytes free, and is otherwise of bounded length."""
        hole, reach = self._pool.largest(1)[0], _REACH
        while True:
            pieces = [*islice(_run_from(hole.below, "below"), reach)][::-1]
            pieces += islice(_run_from(hole, "above"), reach)
            if sum([piece.size for piece in pieces if piece.bin]) >= size:
                return pieces
            reach *= 2

    def _vacate(self, window: list[Piece]) -> None:
        pool, leaving = self._pool, _largest_first(window)
        fenced = [piece for piece in window if piece.bin]  # so that nothing moves into the window itself
        for hole in fenced:
            pool.remove(hole)
            pool.split(hole, hole.size)
        try:
            for old in leaving:
                if new := self._take(old.size):
                    occupant = self.occupants.pop(old)
                    occupant.piece, self.occupants[new] = new, occupant
                    fenced.append(old)
                    self._move(occupant, old.address)
        finally:
            for piece in fenced:
                pool.put_back(piece)

    def _slide(self, run: list[Piece]) -> None:
        for old in [piece for piece in run if not piece.bin]:
            if (hole := old.below) and hole.bin:
                occupant, source = self.occupants[old], old.address
                self.remove(occupant)  # which merges its piece into the hole
                self._pool.remove(hole)
                self._seat(occupant, self._pool.split(hole, occupant.size))
                self._move(occupant, source)

    def occupants_beyond(self, size: int) -> list[Occupant]:
        end = self.space.address + size
        return [occupant for piece, occupant in self.occupants.items() if piece.address + piece.size > end]

    def pack_below(self, size: int) -> None:
        """Have every occupant within the first `size` bytes, which must be enough for them."""
        if self.occupants_beyond(size):
            *_, piece = _run_from(next(iter(self.occupants)), "below")
            self._slide(list(_run_from(piece, "above")))

    def resize(self, limit: int) -> None:
        self.pack_below(limit)
        self.limit = self._pool.blocks[self.space.address] = limit
        self._pool.rebuild()
