"""A GPU's `RowJob`: one launch of `row_kernel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor_kernels import expression, row_job
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import row_kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, nest
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.pointwise import vector_lanes
from minitensor_kernels.cuda.ptx import ACCESS_BYTES
from minitensor_kernels.cuda.row_kernel import Teams
from minitensor_kernels.cuda.rows import teams_for
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.expression import Expr, Late
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Assignments, Loop, describe_map
from minitensor_kernels.row_job import Read, View
from minitensor_kernels.rows import Rows, totals_in

_LONG_RAGGED_ROW, _BUSY_THREADS = 256, 1 << 15  # the least for which a map with no folds gains by coming here
_MOST_TURNS_AT_ONCE, _ELEMENTS_AT_ONCE = 4, 32  # whose loads are under way together, in a row that is not held
_SUMMING_BLOCKS, _MOST_ROUNDS = 512, 64  # each block leaves a row of column sums
_MOST_COLUMN_SUMS = 3  # for which a thread has registers


def _is_consecutive(x: View) -> bool:
    return isinstance(x.start, Late) and x.start.aligned and [steps for _, steps in x.inner] == [(ITEMSIZE[x.dtype],)]


def _offsets(x: View, period: int) -> tuple[int, list[Loop]]:
    """Where its rows start, in elements and modulo `period`: the first, and the loops to the others."""
    start, item = x.start.constant if isinstance(x.start, Late) else 0, ITEMSIZE[x.dtype]
    loops: list[Loop] = [(size, (step // item % period,)) for size, (step,) in x.outer]
    return start // item % period, loops if any(step for _, (step,) in loops) else []


class RowJob(row_job.RowJob):
    _plan: GridPlan

    @classmethod
    def for_map(cls, plan: GridPlan, assignments: Assignments) -> RowJob | None:
        """If the map reads folds of its rows, or if `pointwise` could not do it in whole vectors."""
        totals = totals_in(assignments.values())
        rows = totals[0].fold.rows if totals else _ragged_rows(assignments)
        return cls(plan, plan.grids, rows) if rows and plan.queue.allows("row_kernels") else None

    def _table_rows(self, terms: Sequence[Expr]) -> int:
        """The rows must be held in registers."""
        is_narrow = ITEMSIZE[terms[0].dtype] <= max(self._rows.itemsize, 4)
        has_room = len(self._tables) + len(terms) <= _MOST_COLUMN_SUMS and is_narrow
        return self._blocks(summing=True)[0] if has_room and self._teams().held else 0

    def _blocks(self, summing: bool) -> tuple[int, int]:
        """How many there are, and how many rows each of their teams takes."""
        groups = ceil_div(self._rows.number, teams_for(self._rows).in_block)
        rounds = min(ceil_div(groups, _SUMMING_BLOCKS), _MOST_ROUNDS) if summing else 1
        return ceil_div(groups, rounds), rounds

    def _offsets(self, period: int) -> tuple[int, list[Loop]]:
        """Of the operand whose addresses the vectors follow. Stores suffer most from going element by element."""
        leaders = (x for x in [*self._stores, *self._reads] if _is_consecutive(x) and x.varies_by_row)
        return next((_offsets(x, period) for x in leaders), (0, []))

    def _teams(self) -> Teams:
        teams = teams_for(self._rows)
        if teams.held and self._offsets(teams.lanes) == (0, []):
            return teams
        elements = sum(teams.lanes for x in self._reads if x.inner and x in self._buffers)
        return teams._replace(turns=min(ceil_div(_ELEMENTS_AT_ONCE, elements or 1), _MOST_TURNS_AT_ONCE), held=False)

    def _kind(self, view: View, lanes: int) -> str:
        if view not in self._buffers:
            return "position"
        period = min(lanes, ACCESS_BYTES // ITEMSIZE[view.dtype])
        return "consecutive" if _is_consecutive(view) and _offsets(view, period) == self._offsets(period) else "strided"

    def _trees(self, views: Sequence[View]) -> tuple[tuple[Any, ...], list[Any]]:
        """Each as the fields of a `row_kernel.Tree`; and their numbers."""
        folds: list[Any] = sorted(self._folds.values(), key=lambda fold: fold.depth)
        passes = list[list[tuple[Any, Expr]]]()
        for depth in sorted({x.depth for x in folds}):
            passes.append([(x.combine, x.term) for x in folds if x.depth == depth])
        for of_elements in (False, True):
            passes.append([(views.index(out), x) for out, x in self._stores.items() if bool(out.inner) == of_elements])
        passes[-1] += [(None, term) for term in self._tables.values()]
        trees, numbers = [], []
        for each in passes:
            tree = expression.lower([value for _, value in each], narrow=True)
            sources = [views.index(x.view) if isinstance(x, Read) else ~folds.index(x) for x in tree.leaves]
            trees.append((tree.instructions, tree.results, tuple(sources), tuple(target for target, _ in each)))
            numbers.append(tree.numbers)
        return tuple(trees), numbers

    def _add_launch(self) -> None:
        plan, teams, views = self._plan, self._teams(), [*dict.fromkeys([*self._reads, *self._stores])]
        (trees, numbers), (blocks, rounds) = self._trees(views), self._blocks(summing=bool(self._tables))
        offset, offset_loops = self._offsets(teams.lanes)
        named = {
            "rows": self._rows.number,
            "length": self._rows.length,
            "last_block": blocks - 1,
            "rounds": rounds,
            "fault": plan.fault,
            "numbers": numbers,
            "tables": [table.address for table in self._tables],
            "starts": [*(x.start for x in views), offset],
            "outer": [nest(loops, 1) for loops in [*(x.outer for x in views), offset_loops]],
            "inner": [nest(x.inner, 1) if x.inner else [] for x in views],
        }
        kinds = tuple((self._kind(view, teams.lanes), view.dtype) for view in views)
        # Weights are in the cache, and not worth the registers.
        early = tuple(at for at, x in enumerate(self._reads) if x.varies_by_row or not x.inner)
        itemsize = max((ITEMSIZE[x.dtype] for x in [*self._folds.values(), *self._tables]), default=0)
        shared_bytes = row_kernel.shared_bytes(teams, itemsize, bool(self._folds), bool(self._tables))
        kernel = Kernel("cuda.row_kernel", "build", (tuple(teams), kinds, early, trees))
        plan.add_grid(kernel, blocks, named, teams.size * teams.in_block, shared_bytes)


def _ragged_rows(assignments: Assignments) -> Rows | None:
    """A map's rows, if they are long and many, and do not all consist of whole, aligned vectors."""
    out = next(iter(assignments))
    if out.strides[-1:] != (1,) or not _LONG_RAGGED_ROW <= out.shape[-1] < out.numel < INDEX_LIMIT // 2:
        return None
    _, arrays, (*outer, (length, steps)) = describe_map(assignments)
    lanes, rows = vector_lanes(arrays, steps, outer), Rows(out.numel // length, length, out.itemsize)
    is_ragged = outer and length == out.shape[-1] and (lanes == 1 or length % lanes)
    return rows if is_ragged and rows.number * teams_for(rows).size >= _BUSY_THREADS else None
