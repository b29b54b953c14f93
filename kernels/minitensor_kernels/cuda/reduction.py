"""One pass of a reduction.

A team of threads, which is a warp or a whole block, folds one chunk. Its threads stand in rows: those in a row take
neighbouring results, and the rows take turns along the folded loop. Shuffles then fold the rows of a warp, and shared
memory the warps of a block, always in the same order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import maths
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.pointwise import thread_accesses, vector_lanes, write_results
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.expression import Buffer, Instruction
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import (
    Access,
    Assignments,
    Fold,
    Line,
    describe_map,
    identity,
    start_of,
    steps_of,
    unit_loop,
)

_WARPS = THREADS // WARP
_WANTED_TEAMS = 1024
_LEAST_TURNS, _MOST_TURNS = 16, 64  # of one thread: enough to pay for the shuffles, and few enough to keep digits
_TURNS_AT_ONCE = 4  # whose loads are under way together
_WIDEST_ROW, _NARROWEST_ROW = 8, 2  # of vectors: a cache line, and a sector
_FEW_TEAMS = 128
_SMALL = 1024
_MOST_SCATTERED = 1 << 19  # results, that cost less to store out of order than a launch to reorder them


class _Teams(NamedTuple):
    lanes: int
    row: int  # threads in a row
    size: int
    strips: int  # teams side by side across the inner loop
    chunk: int


def _form_teams(fold: Fold) -> _Teams:
    """From the operands' layouts alone, so that a sum has the same order on every GPU."""
    (width, steps), length = fold.inner, fold.folded[0]
    lines = math.prod(size for size, _ in fold.outer)
    lanes = vector_lanes(fold.leaves, steps, [*fold.outer, *([fold.folded] if fold.across else [])])
    if lines * width * length < _SMALL or (fold.across and width % lanes):
        lanes = 1
    vectors = width // lanes if fold.across else 1
    row = min(1 << (vectors - 1).bit_length(), WARP if lanes == 1 or length < _LEAST_TURNS else _WIDEST_ROW)
    per_thread, are_few = 1 if fold.across else lanes, lines * ceil_div(vectors, row) < _FEW_TEAMS
    if are_few and lanes > 1 and length <= THREADS // _NARROWEST_ROW * _LEAST_TURNS:
        # So little work takes as long as its threads wait for memory. Narrow teams wait less, and need one pass.
        while row > _NARROWEST_ROW and length > THREADS // row * _TURNS_AT_ONCE:
            row //= 2
    size = THREADS if length > WARP // row * per_thread * (_TURNS_AT_ONCE if are_few else _LEAST_TURNS) else WARP
    per_turn, strips = size // row * per_thread, ceil_div(vectors, row)
    turns = min(max(ceil_div(length, per_turn) * lines * strips // _WANTED_TEAMS, _LEAST_TURNS), _MOST_TURNS)
    return _Teams(lanes, row, size, strips, per_turn * turns)


def chunk_length(fold: Fold) -> int:
    return _form_teams(fold).chunk


class Ending(NamedTuple):
    """A map of a fold's results, which the threads that hold them do instead of storing them."""

    named: dict[str, Any]
    variant: tuple[Any, ...]


def as_ending(plan: GridPlan, fold: Fold, totals: Sequence[Buffer], assignments: Assignments) -> Ending | None:
    """If the map goes through the totals once, and can do so in their order and in the fold's vectors."""
    (tree, arrays, loops), lanes = describe_map(assignments, narrow=True), _form_teams(fold).lanes if fold.across else 1
    starts, addresses = [*map(start_of, arrays)], [total.address for total in totals]
    sources = tuple(addresses.index(start) if start in addresses else None for start in starts)
    if totals[0].numel <= _MOST_SCATTERED:
        order = next((layout.memory_order(x.strides) for x in arrays if start_of(x) in addresses), None)
        loops = layout.coalesce(arrays[0].shape, [*map(steps_of, arrays)], order) if order else loops
    *outer, (width, steps) = loops = loops or [unit_loop(arrays)]
    sizes = [size for size, _ in loops]
    in_order = all(
        layout.is_dense(sizes, [loop[1][place] // ITEMSIZE[fold.dtype] for loop in loops])
        for place, source in enumerate(sources)
        if source is not None
    )
    if not in_order or math.prod(sizes) != totals[0].numel or math.prod(sizes) >= INDEX_LIMIT:
        return None
    if width % lanes or vector_lanes(arrays, steps, outer) < lanes:
        return None
    vectors = nest([*outer, (width // lanes, tuple(step * lanes for step in steps))], len(arrays))
    named = {"fault": plan.fault, "numbers": tree.numbers, "starts": starts, "steps": steps, "loops": vectors}
    return Ending(named, (tree.instructions, tree.results, thread_accesses(arrays, steps, lanes), sources))


def add_fold(plan: GridPlan, fold: Fold, partials: Sequence[Buffer], ending: Ending | None = None) -> None:
    teams, tree, (width, steps) = _form_teams(fold), fold.tree, fold.inner
    lines = math.prod(size for size, _ in fold.outer)
    count = ceil_div(fold.folded[0], teams.chunk) * lines * teams.strips
    named = {
        "teams": Divisor(count),
        "strips": Divisor(teams.strips),
        "lines": Divisor(lines),
        "row_shift": teams.row.bit_length() - 1,
        "chunk": teams.chunk,
        "outputs": ending.named if ending else [x.address for x in partials],
        "numbers": tree.numbers,
        "starts": [*map(start_of, fold.leaves)],
        "outer": nest(fold.outer, len(steps)),
        "inner": [width, steps],
        "folded": fold.folded,
    }
    kinds, whole_block = thread_accesses(fold.leaves, steps, teams.lanes), teams.size == THREADS
    variant = fold.combine, fold.dtype, fold.across, whole_block, tree.instructions, tree.results, kinds, teams.lanes
    cells = len(partials) * (teams.lanes if fold.across else 1) * THREADS * whole_block
    blocks = ceil_div(count * teams.size, THREADS)
    kernel = Kernel("cuda.reduction", "build", (*variant, ending and ending.variant))
    # To fit more blocks, ptxas would put off loads. A few blocks are better off with the registers.
    plan.add_grid(kernel, blocks, named, shared_bytes=cells * ITEMSIZE[fold.dtype], resident=int(blocks <= _FEW_TEAMS))


def _fold_warps(thread: Thread, totals: Sequence[Variable], combine: Any, is_first_row: Value) -> None:
    """Leave the totals of the whole block with its first warp."""
    dtype = totals[0].value.dtype
    item, cell, places = ITEMSIZE[dtype], 0, []
    for total in totals:
        places.append(
            [
                thread.shared_memory() + (thread.index + (cell + lane) * THREADS) * item
                for lane in range(total.value.lanes)
            ]
        )
        cell += total.value.lanes
        thread.store(thread.vector(places[-1]), total.value)
    thread.barrier()
    with thread.when(is_first_row):
        for total, mine in zip(totals, places, strict=True):
            for warp in range(1, _WARPS):
                total.value = combine(
                    total.value, thread.load(thread.vector(mine) + warp * WARP * item, dtype, len(mine))
                )


def _begin_ending(
    thread: Thread,
    a: Any,
    first: Value,
    lanes: int,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    kinds: Sequence[Access],
    sources: Sequence[int | None],
) -> Callable[[Sequence[Value]], None]:
    """Start the loads of an `Ending`, for the totals from number `first` on. Returns what does the rest with those."""
    places = locate(a.starts, a.loops, first.to("int32") >> (lanes.bit_length() - 1))
    lines = {at: Line(kinds[at], places[at], a.steps[at], lanes) for at, source in enumerate(sources) if source is None}
    loaded = {at: line.read(thread.value(0), None) for at, line in lines.items() if at >= len(results)}

    def end(totals: Sequence[Value]) -> None:
        leaves = [loaded[at] if x is None else totals[x] for at, x in enumerate(sources) if at >= len(results)]
        write_results(thread, a, instructions, results, leaves, [lines[at] for at in range(len(results))])

    return end


def build(
    thread: Thread,
    a: Any,
    combine: str,
    dtype: str,
    across: bool,
    whole_block: bool,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    kinds: Sequence[Access],
    lanes: int,
    ending: Sequence[Any] | None,
) -> None:
    fold, team_size = partial(maths.call, combine), THREADS if whole_block else WARP
    (width, steps), (length, fold_steps) = a.inner, a.folded
    team = thread.block if whole_block else thread.block * _WARPS + thread.warp
    shift = a.row_shift.to("int32") if across else thread.value(0, "int32")
    member = thread.index & (team_size - 1)
    row, rows = member >> shift, thread.value(team_size, "int32") >> shift

    with thread.when(team < a.teams.size):
        result_line, strip = a.strips.split(team)
        chunk, line = a.lines.split(result_line)
        column = ((strip.to("int64") << shift.to("int64")) + (member - (row << shift)).to("int64")) * lanes
        first = chunk.to("int64") * a.chunk
        count = emit.select(column < width, emit.least(length - first, a.chunk), 0).to("int32")
        places = [place + first * step for place, step in zip(locate(a.starts, a.outer, line), fold_steps, strict=True)]
        result = result_line.to("int64") * width + emit.least(column, width - (lanes if across else 1))
        end = ending and _begin_ending(thread, a.outputs, result, lanes if across else 1, *ending)

        def add_terms(totals: Sequence[Variable], turns: Sequence[Value], stop: Value | None = None) -> None:
            """Turns from `stop` on add nothing. The first stands in for them, so that the loads need no branches."""
            loaded = []
            for turn in turns:
                inside = (turn if stop is None else emit.select(turn < stop, turn, turns[0])).to("int64")
                moved = [place + inside * step for place, step in zip(places, fold_steps, strict=True)]
                lines = [Line(*operand, totals[0].value.lanes) for operand in zip(kinds, moved, steps, strict=True)]
                loaded.append([line.read(column, None) for line in lines])
            for turn, leaves in zip(turns, loaded, strict=True):
                values = maths.evaluate(instructions, leaves, a.numbers)
                for total, term in zip(totals, results, strict=True):
                    more = fold(total.value, values[term])
                    total.value = more if stop is None else emit.select(turn < stop, more, total.value)

        totals = [thread.variable(thread.value(identity(combine, dtype), dtype).splat(lanes)) for _ in results]
        stride = 1 if across else lanes
        turn, leap, whole = thread.variable(row * stride), rows * stride, count & -stride
        with thread.as_long_as(lambda: turn.value + leap * (_TURNS_AT_ONCE - 1) < whole):
            add_terms(totals, [turn.value + leap * more for more in range(_TURNS_AT_ONCE)])
            turn.value += leap * _TURNS_AT_ONCE
        with thread.when(turn.value < whole):
            add_terms(totals, [turn.value + leap * more for more in range(_TURNS_AT_ONCE - 1)], whole)
        if stride > 1:
            totals = [thread.variable(total.value.fold(fold)) for total in totals]
            with thread.when(whole + row < count):
                add_terms(totals, [whole + row])

        for distance in (16, 8, 4, 2, 1):
            with thread.when((thread.value(distance, "int32") >> shift) > 0):
                for total in totals:
                    total.value = fold(total.value, thread.from_partner(total.value, distance))
        if whole_block:
            _fold_warps(thread, totals, fold, row == 0)
        with thread.when((row == 0) & (column < width)):
            if end:
                end([total.value for total in totals])
            else:
                for total, output in zip(totals, a.outputs, strict=True):
                    thread.store(output + result * ITEMSIZE[dtype], total.value)
