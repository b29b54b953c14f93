"""Hopper's engine: one thread asks TMA for each step, and each warpgroup multiplies 64 rows by wgmma.

Warpgroups never wait for each other, but to reuse a stage. A multiprocessor holds up to four, of several blocks, so
that the products of one run beside the exponentials of another, and beside the start and the end of a block.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels.cuda import hopper
from minitensor_kernels.cuda.attention.engine import Form, Matrix, Place, Sums, TensorCores
from minitensor_kernels.cuda.hopper import LINE_BYTES, MBARRIER_BYTES, WARPGROUP, Mbarrier, Ring
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.emit import Value, Variable

STRIP = LINE_BYTES // 2  # elements
_GROUP_ROWS, _GROUP_WARPS = 64, WARPGROUP // WARP
_DEPTH = 16  # of one instruction


def _offsets(form: Form) -> tuple[int, int, int]:
    """The owned operands come first in shared memory. Where the stages' pairs, their tables, and the barriers start."""
    tile = form.tile
    pairs = form.owned * tile.rows * form.row_bytes
    tables = pairs + tile.stages * 2 * tile.step * form.row_bytes
    return pairs, tables, tables + tile.stages * form.table_bytes


class Wgmma(TensorCores):
    def __init__(self, thread: Thread, a: Any, form: Form) -> None:
        super().__init__(thread, a, form)
        # As a constant, ptxas would read it from a slow special register at each use.
        self._shared = thread.from_lane(thread.shared_memory(), thread.value(0, "int32"))
        self._pairs, self._tables, barriers = (self._shared + at for at in _offsets(form))
        self._own_barrier = Mbarrier(thread, barriers, a.fault)
        self._filling, self._reading = (
            Ring(thread, barriers + MBARRIER_BYTES, form.tile.stages, a.fault) for _ in range(2)
        )
        # The loader is in the team that skips no turn.
        self._is_loader = self._warp == (0 if form.by_keys else form.tile.warps - 1)
        # It keeps a stage in hand for a warpgroup that lags, if there can be one.
        self._ahead = max(form.tile.stages - (1 if form.tile.warps == _GROUP_WARPS else 2), 1)
        self._groups = 0  # of products that this turn has started
        self._mixing: dict[Variable, Value] = {}  # the sums that they will change

    @staticmethod
    def shared_bytes(form: Form) -> int:
        return _offsets(form)[-1] + MBARRIER_BYTES + Ring.size(form.tile.stages)

    @property
    def team(self) -> tuple[Value, int]:
        return self.warp_top & -_GROUP_ROWS, _GROUP_ROWS

    def _owned(self, which: int) -> Value:
        return self._shared + which * self._tile.rows * self._form.row_bytes

    def _streamed(self, stage: Value, which: int) -> Value:
        size = self._tile.step * self._form.row_bytes
        return self._pairs + stage * (2 * size) + which * size

    def _table(self) -> Value:
        return self._tables + self._reading.stage * self._form.table_bytes

    # Loading

    def _load(self, shared: Value, operand: Any, place: Place, rows: int, barrier: Mbarrier) -> None:
        head = [x * moves.to("int32") for x, moves in zip(place.digits, operand.moves, strict=True)]
        for strip, column in enumerate(range(0, self._form.width, STRIP)):
            corner: list[Value | int] = [column, place.row, *reversed(head)]
            hopper.load_box(self._thread, shared + strip * rows * LINE_BYTES, operand.map, corner, barrier)

    def _fetch(self, turn: Value, stage: Value) -> None:
        """From one thread, into a stage that is empty."""
        form, step, place = self._form, self._tile.step, self._place_of(turn)
        full = self._filling.full(stage)
        full.arrive_expecting(2 * step * form.row_bytes + form.table_bytes)
        for which, operand in enumerate(self._a.streamed):
            self._load(self._streamed(stage, which), operand, place, step, full)
        if form.terms:
            table, shared = self._a.table, self._tables + stage * form.table_bytes
            hopper.load_box(self._thread, shared, table.map, [0, place.in_table(table)], full)

    def start(self, own: Place, turns: Value, streamed: Callable[[Value], Place]) -> None:
        thread, form, tile = self._thread, self._form, self._tile
        self._turns, self._place_of = turns, streamed
        with thread.when(self._is_loader & (turns > 0)), thread.when(hopper.is_elected(thread)):
            self._own_barrier.initialise(1)
            self._filling.initialise(1, tile.warps)
            hopper.publish_mbarriers(thread)
            self._own_barrier.arrive_expecting(form.owned * tile.rows * form.row_bytes)
            for which, operand in enumerate(self._a.owned):
                self._load(self._owned(which), operand, own, tile.rows, self._own_barrier)
            for turn in (thread.value(turn, "int32") for turn in range(self._ahead)):
                with thread.when(turn < turns):
                    self._fetch(turn, turn)
        for _ in range(self._ahead):
            self._filling.advance()

    def _refills(self) -> Value:
        return self._is_loader & (self._turn + self._ahead < self._turns)

    @contextmanager
    def each_turn(self, is_needed: Callable[[Value], Value]) -> Iterator[Value]:
        thread, reading = self._thread, self._reading
        thread.barrier()  # after which the mbarriers exist
        with thread.when(self._turns > 0):
            self._own_barrier.wait(0)
            with thread.loop(0, self._turns) as self._turn:
                with thread.when(self._refills()):
                    self._filling.wait_until_empty()
                reading.wait_until_full()
                is_alone = thread.value(self._tile.warps == _GROUP_WARPS, "bool")
                with thread.when(is_alone | is_needed(self._turn)):
                    yield self._turn
                    self._finish_mixing()
                hopper.converge(thread)
                with thread.when(hopper.is_elected(thread)):
                    reading.empty(reading.stage).arrive()
                reading.advance()
                self._filling.advance()

    # Multiplying

    def _along_rows(self, start: Value, rows: int) -> list[Value]:
        """A descriptor for each instruction's share of the width."""
        first, columns = hopper.describe_matrix(start), range(0, self._form.width, _DEPTH)
        return [first + (at // STRIP * rows * LINE_BYTES + at % STRIP * 2) // ACCESS_BYTES for at in columns]

    def _start(self, lefts: Sequence[Any], rights: Sequence[Value], sums: Sequence[Value], mixes: bool) -> list[Value]:
        steps = [*zip(lefts, rights, strict=True)]
        pending = hopper.start_products(self._thread, self._form.dtype, steps, (False, mixes), sums, mixes)
        hopper.commit_products(self._thread)
        self._groups += 1
        return pending

    def compare(self) -> list[Callable[[], Matrix]]:
        def finish(pending: Sequence[Value], groups: int) -> Matrix:
            return self._rows(hopper.wait_for_products(self._thread, self._groups - groups, pending))

        step, results = self._tile.step, list[Callable[[], Matrix]]()
        for which in range(self._form.owned):
            lefts = self._along_rows(self._owned(which) + self.team[0] * LINE_BYTES, self._tile.rows)
            rights = self._along_rows(self._streamed(self._reading.stage, which), step)
            pending = self._start(lefts, rights, [self._thread.value(0, "float32")] * (step // 2), False)
            results.append(functools.partial(finish, pending, self._groups))
        with self._thread.when(self._refills()), self._thread.when(hopper.is_elected(self._thread)):
            self._fetch(self._turn + self._ahead, self._filling.stage)  # while the tensor cores are busy
        return results

    def mix(self, sums: Sums, weights: Matrix, which: int) -> None:
        step, totals = self._tile.step, self._registers(*sums)
        first = hopper.describe_matrix(self._streamed(self._reading.stage, which), step * LINE_BYTES)
        rights = [first + row * LINE_BYTES // ACCESS_BYTES for row in range(0, step, _DEPTH)]
        pending = self._start(self._left_operands(*weights), rights, [total.value for total in totals], True)
        self._mixing |= zip(totals, pending, strict=True)

    def _finish_mixing(self) -> None:
        values = hopper.wait_for_products(self._thread, 0, [*self._mixing.values()])
        for total, value in zip(self._mixing, values, strict=True):
            total.value = value
