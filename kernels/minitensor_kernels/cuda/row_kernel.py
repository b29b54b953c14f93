"""The kernel that folds rows, any number of times in turn, and then maps them. `row_job` plans it.

A team of threads takes a row, a vector each at every turn. It holds a short row in registers, and reads a long one
again from the cache. Where a row starts between two aligned addresses, the vectors follow the addresses, and the
partial ones at its ends are moved element by element.

That changes no bits. With S lanes in the team, elements that lie a multiple of S apart always meet in one lane, in
order. Another alignment only rotates those S totals, and folding them half against half does not see a rotation.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from minitensor_kernels.cuda import maths
from minitensor_kernels.cuda.arguments import locate
from minitensor_kernels.cuda.pointwise import report_faults
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, Variable, greatest, least, select
from minitensor_kernels.operands import identity

_BANKS_BYTES = 128


class Teams(NamedTuple):
    lanes: int  # in a thread's vector
    size: int
    in_block: int
    turns: int  # with `held`, all of them, and otherwise those whose loads are under way together
    held: bool


class Tree(NamedTuple):
    instructions: Sequence[tuple]
    results: Sequence[int]
    sources: Sequence[int]  # for each leaf an operand's place, or ~n for the nth total
    targets: Sequence[Any]  # for each result how to fold it, or the operand to store it in, or None to sum its columns


class _Piece(NamedTuple):
    """A thread's vector at one turn. Where it is not `valid`, it lies somewhere else in the row."""

    at: Value  # the index of its first element, or in a partial vector that of each
    valid: Value | None


class _Operand:
    """One row of an operand."""

    def __init__(self, thread: Thread, access: tuple[str, str], start: Value, loops: Sequence[Any], lanes: int) -> None:
        self._thread, (self._kind, self._dtype), self._start = thread, access, start
        self._loops, self._lanes = loops, lanes

    def _addresses(self, index: Value) -> Value:
        thread = self._thread
        if index.lanes == 1 and self._kind == "consecutive":
            return self._start + index.bits("uint32").to("int64") * ITEMSIZE[self._dtype]
        if index.lanes == 1 and len(self._loops) == 1:
            return (
                locate([self._start], self._loops, index)[0] + thread.lane_numbers(self._lanes) * self._loops[0][1][0]
            )
        each = index if index.lanes > 1 else index + thread.lane_numbers(self._lanes, "int32")
        return thread.vector([locate([self._start], self._loops, one)[0] for one in thread.lanes_of(each)])

    def read(self, piece: _Piece | None) -> Value:
        """Without a piece, the operand must be the same all along the row."""
        addresses = self._addresses(piece.at) if piece and self._loops else self._start
        if self._kind == "position":
            return addresses
        return self._thread.load(addresses, self._dtype, self._lanes if self._loops else 1)

    def write(self, piece: _Piece | None, value: Value) -> None:
        thread = self._thread
        if piece is None:
            thread.store(self._start, value)
            return
        addresses, value = self._addresses(piece.at), value.splat(self._lanes)
        if piece.valid is None or piece.valid.lanes == 1:
            with nullcontext() if piece.valid is None else thread.when(piece.valid):
                thread.store(addresses, value)
            return
        for valid, address, element in zip(*map(thread.lanes_of, (piece.valid, addresses, value)), strict=True):
            with thread.when(valid):
                thread.store(address, element)


def _accumulate(total: Variable, combine: str, term: Value, valid: Value | None) -> None:
    more = maths.call(combine, total.value, term)
    total.value = more if valid is None else select(valid, more, total.value)


def _fold_team(thread: Thread, teams: Teams, combine: str, total: Value) -> Value:
    """Give each thread the fold of all the team's lanes, half against half."""
    fold, item = partial(maths.call, combine), ITEMSIZE[total.dtype]
    if combine in ("maximum", "minimum"):  # for which the order does not matter
        total = total.fold(fold)

    def across_warps(cells: Value, value: Value, width: int) -> Value:
        """Leave `width` totals, of which each thread has the one that goes with its number."""
        lanes, mine = value.lanes, thread.index & (width - 1)
        pitch = teams.size * teams.in_block * item + _BANKS_BYTES // lanes  # between lanes, which so use other banks
        thread.store(cells + thread.index * item + thread.lane_numbers(lanes, "int32") * pitch, value)
        thread.barrier()
        first = cells + (mine & (lanes - 1)) * pitch + ((thread.index & -teams.size) + mine // lanes) * item
        places = range(0, teams.size, width // lanes)
        return thread.vector([thread.load(first + at * item, value.dtype) for at in places]).fold(fold)

    if teams.size > WARP:
        # Each of the two barriers also keeps the next fold from overwriting what is read after the other.
        total = across_warps(thread.shared_memory() + teams.size * teams.in_block * 8, total, teams.size)
        total = across_warps(thread.shared_memory(), total, WARP)
    for distance in (16, 8, 4, 2, 1):
        if distance < teams.size:
            total = fold(total, thread.from_partner(total, distance))
    return total.fold(fold)


def shared_bytes(teams: Teams, itemsize: int, folds: bool, sums_columns: bool) -> int:
    threads = teams.size * teams.in_block
    vectors = threads * teams.lanes * itemsize
    return max(
        (threads * 8 + vectors + _BANKS_BYTES) * (folds and teams.size > WARP), vectors * teams.turns * sums_columns
    )


class _Row:
    def __init__(self, thread: Thread, a: Any, teams: Teams, kinds: Sequence[Any], row: Value) -> None:
        self._thread, self._teams, self._member = thread, teams, thread.index & (teams.size - 1)
        self._length, self._is_real = a.length.to("int32"), row < a.rows.to("int32")
        # A team past the last row repeats it, to keep step with the others, but stores nothing.
        row = least(row, a.rows.to("int32") - 1)
        *starts, offset = (locate([start], loops, row)[0] for start, loops in zip(a.starts, a.outer, strict=True))
        self._phase = offset.to("int32") & (teams.lanes - 1)
        self._operands = [_Operand(thread, *each, teams.lanes) for each in zip(kinds, starts, a.inner, strict=True)]
        self._totals: list[Value] = []
        self._varies = [bool(loops) for loops in a.inner]
        self._held: dict[tuple[int, int], Value] = {}

    def hold(self, places: Sequence[int]) -> None:
        """Start the loads of all that can stay in registers. None of them could pass a barrier or a store later."""
        for place in places:
            if not self._varies[place]:
                self._held[place, 0] = self._operands[place].read(None)
            elif self._teams.held:
                self._held |= {(place, turn): self._operands[place].read(x) for turn, x in enumerate(self._pieces())}

    def _pieces(self) -> list[_Piece]:
        """Of a row that is held. Only the last turn can reach past its end."""
        lanes, size, _, turns, _ = self._teams
        *whole, last = [(self._member + turn * size) * lanes for turn in range(turns)]
        return [
            *(_Piece(index, None) for index in whole),
            _Piece(least(last, self._length - lanes), last < self._length),
        ]

    def _sweep(self, visit: Callable[[Sequence[_Piece]], None]) -> None:
        """Visit the thread's pieces in order, some at a time."""
        thread, (lanes, size, _, turns, held) = self._thread, self._teams
        if held:
            visit(self._pieces())
            return
        index, leap = thread.variable(self._member * lanes - self._phase), size * lanes

        def visit_partial_vector() -> None:
            each = index.value + thread.lane_numbers(lanes, "int32")
            visit([_Piece(least(greatest(each, 0), self._length - 1), (each >= 0) & (each < self._length))])

        with thread.when(index.value < 0):
            visit_partial_vector()
            index.value += leap
        last = self._length - lanes
        with thread.as_long_as(lambda: index.value <= last):
            first, *others = [index.value + turn * leap for turn in range(turns)]
            visit([_Piece(first, None), *(_Piece(select(x <= last, x, first), x <= last) for x in others)])
            index.value = first + leap
            for x in others:
                index.value = select(x <= last, x + leap, index.value)
        with thread.when(index.value < self._length):
            visit_partial_vector()

    def _evaluate(self, tree: Tree, numbers: Sequence[Value], pieces: Sequence[_Piece | None]) -> list[list[Value]]:
        """The results for each piece. All loads come first."""

        def leaf(source: int, turn: int) -> Value:
            if source < 0:
                return self._totals[~source]
            held = self._held.get((source, turn * self._varies[source]))
            return self._operands[source].read(pieces[turn]) if held is None else held

        loaded = [[leaf(source, turn) for source in tree.sources] for turn in range(len(pieces))]
        evaluated = [maths.evaluate(tree.instructions, leaves, numbers) for leaves in loaded]
        return [[values[result] for result in tree.results] for values in evaluated]

    def fold(self, tree: Tree, numbers: Sequence[Value]) -> None:
        thread, totals = self._thread, []
        for combine, result in zip(tree.targets, tree.results, strict=True):
            dtype = tree.instructions[result][1]
            totals.append(thread.variable(thread.value(identity(combine, dtype), dtype).splat(self._teams.lanes)))

        def visit(pieces: Sequence[_Piece]) -> None:
            for piece, terms in zip(pieces, self._evaluate(tree, numbers, pieces), strict=True):
                for total, combine, term in zip(totals, tree.targets, terms, strict=True):
                    _accumulate(total, combine, term, piece.valid)

        self._sweep(visit)
        self._totals += [
            _fold_team(thread, self._teams, how, x.value) for how, x in zip(tree.targets, totals, strict=True)
        ]

    def map_row(self, tree: Tree, numbers: Sequence[Value]) -> None:
        with self._thread.when(self._is_real & (self._member == 0)):
            for target, value in zip(tree.targets, self._evaluate(tree, numbers, [None])[0], strict=True):
                self._operands[target].write(None, value)

    def map_elements(self, tree: Tree, numbers: Sequence[Value], fault: Any, sums: Sequence[list[Variable]]) -> None:
        def visit(pieces: Sequence[_Piece]) -> None:
            evaluated = self._evaluate(tree, numbers, pieces)
            for turn, (piece, values) in enumerate(zip(pieces, evaluated, strict=True)):
                stored = len(values) - len(sums)
                for target, value in zip(tree.targets, values[:stored], strict=False):
                    self._operands[target].write(piece, value)
                for totals, term in zip(sums, values[stored:], strict=True):
                    totals[turn].value += term
            report_faults(self._thread, fault)

        with self._thread.when(self._is_real):
            self._sweep(visit)


def _store_column_sums(thread: Thread, teams: Teams, sums: Sequence[Variable], address: Value, length: Value) -> None:
    """Add up those of the block's teams, in order."""
    lanes, size, in_block, turns, _ = teams
    dtype, member = sums[0].value.dtype, thread.index & (size - 1)
    item = ITEMSIZE[dtype]
    width = min(lanes, ACCESS_BYTES // item)  # the parts of a wider vector lie apart, or they would share banks
    parts = {at: thread.shared_memory() + at * item * size * turns * in_block for at in range(0, lanes, width)}
    thread.barrier()
    for (turn, total), (at, cells) in itertools.product(enumerate(sums), parts.items()):
        cell = cells + ((thread.index - member) * turns + turn * size + member) * (width * item)
        thread.store(cell, thread.vector(thread.lanes_of(total.value)[at : at + width]))
    thread.barrier()
    with thread.loop(thread.index, length.to("int32") // lanes, size * in_block) as vector:
        for at, cells in parts.items():
            places = [cells + (vector + team * size * turns) * (width * item) for team in range(in_block)]
            first, *others = [thread.load(place, dtype, width) for place in places]
            thread.store(address + (vector * lanes + at).to("int64") * item, sum(others, first))


def build(
    thread: Thread, a: Any, shape: Sequence[Any], kinds: Sequence[Any], early: Sequence[int], trees: Sequence[Any]
) -> None:
    """The trees are those of the folds, then that of the values for whole rows, and last that of the elements.

    Blocks go from the last row to the first, as in `pointwise`. Each takes `a.rounds` rows for each of its teams.
    """
    teams, (*folds, of_rows, of_elements) = Teams(*shape), [Tree(*tree) for tree in trees]
    block, rounds = a.last_block.to("int32") - thread.block, a.rounds.to("int32")
    summed = of_elements.results[len(of_elements.results) - len(a.tables) :]
    zeros = [thread.value(0, of_elements.instructions[result][1]).splat(teams.lanes) for result in summed]
    sums = [[thread.variable(zero) for _ in range(teams.turns)] for zero in zeros]

    def take_row(group: Value) -> None:
        row = _Row(thread, a, teams, kinds, group * teams.in_block + (thread.index >> (teams.size.bit_length() - 1)))
        row.hold(early)
        for tree, numbers in zip(folds, a.numbers, strict=False):
            row.fold(tree, numbers)
        if of_rows.results:
            row.map_row(of_rows, a.numbers[-2])
        if of_elements.results:
            row.map_elements(of_elements, a.numbers[-1], a.fault, sums)

    if not sums:
        take_row(block)
        return
    with thread.loop(block * rounds, (block + 1) * rounds) as group:
        take_row(group)
    for table, totals, zero in zip(a.tables, sums, zeros, strict=True):
        _store_column_sums(thread, teams, totals, table + block.to("int64") * a.length * ITEMSIZE[zero.dtype], a.length)
