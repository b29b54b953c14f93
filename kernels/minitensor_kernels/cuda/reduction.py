"""One pass of a reduction.

A team of threads, which is a warp or a whole block, folds one chunk. Its threads stand in rows: those in a row take
neighbouring results, and the rows take turns along the folded loop. Shuffles then fold the rows of a warp, and shared
memory the warps of a block, always in the same order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit, expression, scalar
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import Divisor, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.pointwise import thread_accesses, vector_lanes
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.expression import Buffer, Instruction
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Access, Fold, Line, identity, start_of

_WARPS = THREADS // WARP
_WANTED_TEAMS = 1024
_LEAST_TURNS, _MOST_TURNS = 16, 64  # of one thread: enough to pay for the shuffles, and few enough to keep digits
_SMALL = 1024


class _Teams(NamedTuple):
    lanes: int
    row: int  # threads in a row
    size: int
    strips: int  # teams side by side across the inner loop
    chunk: int


def _form_teams(fold: Fold) -> _Teams:
    """From the operands' layouts alone, so that a sum has the same order on every card."""
    (width, steps), length = fold.inner, fold.folded[0]
    lines = math.prod(size for size, _ in fold.outer)
    lanes = vector_lanes(fold.leaves, steps, [*fold.outer, *([fold.folded] if fold.across else [])])
    if lines * width * length < _SMALL or (fold.across and width % lanes):
        lanes = 1
    vectors = width // lanes if fold.across else 1
    row = min(1 << (vectors - 1).bit_length(), WARP if lanes == 1 or length < _LEAST_TURNS else 8)
    per_thread = 1 if fold.across else lanes
    size = THREADS if length > WARP // row * per_thread * _LEAST_TURNS else WARP
    per_turn, strips = size // row * per_thread, ceil_div(vectors, row)
    turns = min(max(ceil_div(length, per_turn) * lines * strips // _WANTED_TEAMS, _LEAST_TURNS), _MOST_TURNS)
    return _Teams(lanes, row, size, strips, per_turn * turns)


def chunk_length(fold: Fold) -> int:
    return _form_teams(fold).chunk


def add_fold(plan: GridPlan, fold: Fold, partials: Sequence[Buffer]) -> None:
    teams, tree, (width, steps) = _form_teams(fold), fold.tree, fold.inner
    lines = math.prod(size for size, _ in fold.outer)
    count = ceil_div(fold.folded[0], teams.chunk) * lines * teams.strips
    named = {
        "teams": Divisor(count),
        "strips": Divisor(teams.strips),
        "lines": Divisor(lines),
        "row_shift": teams.row.bit_length() - 1,
        "chunk": teams.chunk,
        "outputs": [partial.address for partial in partials],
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
    plan.add_grid(Kernel("cuda.reduction", "build", variant), blocks, named, shared_bytes=cells * ITEMSIZE[fold.dtype])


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
) -> None:
    fold, team_size = scalar.FUNCTIONS[combine], THREADS if whole_block else WARP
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

        def add_terms(totals: Sequence[Variable], turn: Value, count_of_lanes: int) -> None:
            moved = [place + turn.to("int64") * step for place, step in zip(places, fold_steps, strict=True)]
            lines = [Line(*operand, count_of_lanes) for operand in zip(kinds, moved, steps, strict=True)]
            values = expression.evaluate(instructions, [line.read(column, None) for line in lines], a.numbers)
            for total, result in zip(totals, results, strict=True):
                total.value = fold(total.value, values[result])

        totals = [thread.variable(thread.value(identity(combine, dtype), dtype).splat(lanes)) for _ in results]
        stride = 1 if across else lanes
        with thread.loop(row * stride, count & -stride, rows * stride) as turn:
            add_terms(totals, turn, lanes)
        if stride > 1:
            totals = [thread.variable(total.value.fold(fold)) for total in totals]
            with thread.when((count & -stride) + row < count):
                add_terms(totals, (count & -stride) + row, 1)

        for distance in (16, 8, 4, 2, 1):
            with thread.when((thread.value(distance, "int32") >> shift) > 0):
                for total in totals:
                    total.value = fold(total.value, thread.from_partner(total.value, distance))
        if whole_block:
            _fold_warps(thread, totals, fold, row == 0)
        with thread.when((row == 0) & (column < width)):
            for total, output in zip(totals, a.outputs, strict=True):
                thread.store(output + (result_line.to("int64") * width + column) * ITEMSIZE[dtype], total.value)
