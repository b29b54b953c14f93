"""Work on rows that are read only once: folds along them, the maps that use those, and sums down their columns.

The map that reads folds which were put off starts a `RowJob`, which is one launch of `row_kernel`. Later maps and sums
over the same rows may join it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitensor_kernels import expression, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import row_kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, nest
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.pointwise import vector_lanes
from minitensor_kernels.cuda.ptx import ACCESS_BYTES
from minitensor_kernels.cuda.row_kernel import Teams
from minitensor_kernels.cuda.rows import RowFold, Rows, RowTotal, totals_in
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.expression import Buffer, Call, Expr, Late, Strided
from minitensor_kernels.layout import Shape, ceil_div
from minitensor_kernels.operands import Assignments, Loop, describe_map, start_of, steps_of
from minitensor_kernels.rewriting import overlap, substituted

_LONG_RAGGED_ROW, _BUSY_THREADS = 256, 1 << 15  # the least for which a map with no folds gains by coming here
_MOST_TURNS_AT_ONCE, _ELEMENTS_AT_ONCE = 4, 32  # whose loads are under way together, in a row that is not held
_SUMMING_BLOCKS, _MOST_ROUNDS = 512, 64  # each block leaves a row of column sums
_MOST_COLUMN_SUMS = 3  # for which a thread has registers


class _View(NamedTuple):
    """An operand as rows. It has no inner loops if it is the same all along each."""

    dtype: str
    start: Late | int  # 0 for a position
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]

    @property
    def is_consecutive(self) -> bool:
        steps = [steps for _, steps in self.inner]
        return isinstance(self.start, Late) and self.start.aligned and steps == [(ITEMSIZE[self.dtype],)]

    @property
    def varies_by_row(self) -> bool:
        return any(step for _, (step,) in self.outer)

    def offsets(self, period: int) -> tuple[int, list[Loop]]:
        """Where its rows start, in elements and modulo `period`: the first, and the loops to the others."""
        start, item = self.start.constant if isinstance(self.start, Late) else 0, ITEMSIZE[self.dtype]
        loops: list[Loop] = [(size, (step // item % period,)) for size, (step,) in self.outer]
        return start // item % period, loops if any(step for _, (step,) in loops) else []


@dataclass(frozen=True, eq=False)
class _Read(Strided):
    view: _View


@dataclass(frozen=True, eq=False)
class _Folded(Strided):
    combine: str
    term: Expr
    depth: int  # how many folds must come before it, one after another


class _Misfit(Exception):
    pass


class RowJob:
    """Its trees have leaves of their own, which no longer depend on the shape that the rows came in."""

    def __init__(self, plan: GridPlan, rows: Rows) -> None:
        self._plan, self._rows, self._place = plan, rows, len(plan.grids)
        self._end = self._place  # of the grids that are its own
        self._reads: dict[_View, _Read] = {}
        self._folds: dict[RowFold, _Folded] = {}
        self._stores: dict[_View, Expr] = {}
        self._tables: dict[Buffer, Expr] = {}  # of column sums
        self._buffers: dict[_View, Buffer] = {}  # all that it reads or stores
        self._written: list[Buffer] = []  # by the job, or by the launches that end its sums

    @classmethod
    def starting_with(cls, plan: GridPlan, assignments: Assignments) -> RowJob | None:
        """If the map reads folds of its rows, or if `pointwise` could not do it in whole vectors."""
        totals = totals_in(assignments.values())
        rows = totals[0].fold.rows if totals else _ragged_rows(assignments)
        if not (rows and plan.queue.allows("row_kernels")):
            return None
        return job if (job := cls(plan, rows)).take_map(assignments) else None

    def _view(self, x: Strided, shape: Shape) -> _View:
        splits = (at for at in range(len(shape) + 1) if math.prod(shape[:at]) == self._rows.number)
        if (split := next(splits, None)) is None or math.prod(shape[split:]) not in (1, self._rows.length):
            raise _Misfit
        steps = [steps_of(x.expand(shape))]
        outer, inner = (layout.coalesce(shape, steps, dims) for dims in (range(split), range(split, len(shape))))
        view = _View(x.dtype, start_of(x), tuple(outer), tuple(inner) if any(step for _, (step,) in inner) else ())
        if isinstance(x, Buffer):
            self._buffers[view] = x
        return view

    def _adopted(self, values: Iterable[Expr], shape: Shape) -> list[Expr]:
        """What the job already stores is not read again."""

        def leaf_for(x: Strided) -> Expr:
            view = self._view(x, shape)
            if isinstance(x, RowTotal):
                if x.fold.rows != self._rows or view.inner or [steps for _, steps in view.outer] not in ([], [(1,)]):
                    raise _Misfit
                return self._folded(x.fold)
            if view in self._stores:
                return Call(view.dtype, "cast", (self._stores[view],))  # a bare number would not keep its dtype
            if isinstance(x, Buffer) and any(overlap(x, out) for out in self._written):
                raise _Misfit
            return self._reads.setdefault(view, _Read(view.dtype, (), (), view))

        return substituted(values, leaf_for)

    def _folded(self, fold: RowFold) -> _Folded:
        if fold not in self._folds:
            (term,) = self._adopted([fold.term], fold.shape)
            depths = [x.depth + 1 for x in expression.lower([term]).leaves if isinstance(x, _Folded)]
            self._folds[fold] = _Folded(term.dtype, (), (), fold.combine, term, max(depths, default=0))
        return self._folds[fold]

    def _clashes(self, out: _View) -> bool:
        """Only an element may be written over itself: a value for a whole row is read by several threads."""
        others = [x for view, x in self._buffers.items() if view != out]
        return any(overlap(self._buffers[out], x) for x in others) or (not out.inner and out in self._reads)

    def take_map(self, assignments: Assignments) -> bool:
        """Only if nothing has been planned since the job, and no element would depend on another of the same pass."""
        if self._end != len(self._plan.grids) or self._tables:
            return False
        shape, before = next(iter(assignments)).shape, (dict(self._reads), dict(self._folds), dict(self._buffers))
        values = [(x if isinstance(x, Expr) else expression.number(x)).to(out.dtype) for out, x in assignments.items()]
        try:
            values, outputs = self._adopted(values, shape), [self._view(out, shape) for out in assignments]
            if any(map(self._clashes, outputs)):
                raise _Misfit
        except _Misfit:
            self._reads, self._folds, self._buffers = before
            return False
        self._stores.update(zip(outputs, values, strict=True))
        self._written += assignments
        self._add_grid()
        return True

    def take_column_sums(self, terms: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]) -> bool:
        """`Plan.reduce_and_map` of a sum over the rows, which must be held in registers."""
        plan, terms, (number, length, itemsize) = self._plan, [term.widen() for term in terms], self._rows
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in expression.lower(terms).leaves))
        down, along = shape[: len(dims)], shape[len(dims) :]
        if not dims or [*dims] != [*range(len(dims))] or (math.prod(down), math.prod(along)) != (number, length):
            return False
        has_room = len(self._tables) + len(terms) <= _MOST_COLUMN_SUMS and ITEMSIZE[terms[0].dtype] <= max(itemsize, 4)
        if self._end != len(plan.grids) or not has_room or not self._teams().held:
            return False
        try:
            terms = self._adopted(terms, shape)
        except _Misfit:
            return False
        used, (blocks, _) = plan.workspace_size, self._blocks(summing=True)
        tables = [plan.temporary(term.dtype, (blocks, *[1] * (len(dims) - 1), *along)) for term in terms]
        if tables[0].address.constant < used:  # room that may still be another's when the job runs
            return False
        self._tables.update(zip(tables, terms, strict=True))
        self._add_grid()

        def noting_outputs(*totals: Buffer) -> Assignments:
            assignments = finish(*totals)
            self._written += assignments
            return assignments

        self._end = -1  # so that nothing joins meanwhile
        plan.reduce_and_map("add", tables, dims, noting_outputs)
        self._end = len(plan.grids)
        return True

    def _blocks(self, summing: bool) -> tuple[int, int]:
        """How many there are, and how many rows each of their teams takes."""
        groups = ceil_div(self._rows.number, self._rows.teams.in_block)
        rounds = min(ceil_div(groups, _SUMMING_BLOCKS), _MOST_ROUNDS) if summing else 1
        return ceil_div(groups, rounds), rounds

    def _offsets(self, period: int) -> tuple[int, list[Loop]]:
        """Of the operand whose addresses the vectors follow. Stores suffer most from going element by element."""
        leaders = (x for x in [*self._stores, *self._reads] if x.is_consecutive and x.varies_by_row)
        return next((x.offsets(period) for x in leaders), (0, []))

    def _teams(self) -> Teams:
        teams = self._rows.teams
        if teams.held and self._offsets(teams.lanes) == (0, []):
            return teams
        elements = sum(teams.lanes for x in self._reads if x.inner and x in self._buffers)
        return teams._replace(turns=min(ceil_div(_ELEMENTS_AT_ONCE, elements or 1), _MOST_TURNS_AT_ONCE), held=False)

    def _kind(self, view: _View, lanes: int) -> str:
        if view not in self._buffers:
            return "position"
        period = min(lanes, ACCESS_BYTES // ITEMSIZE[view.dtype])
        return "consecutive" if view.is_consecutive and view.offsets(period) == self._offsets(period) else "strided"

    def _trees(self, views: Sequence[_View]) -> tuple[tuple[Any, ...], list[Any]]:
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
            sources = [views.index(x.view) if isinstance(x, _Read) else ~folds.index(x) for x in tree.leaves]
            trees.append((tree.instructions, tree.results, tuple(sources), tuple(target for target, _ in each)))
            numbers.append(tree.numbers)
        return tuple(trees), numbers

    def _add_grid(self) -> None:
        """In place of the one that the job had so far."""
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
        plan.grids[self._place : self._place + 1] = [plan.grids.pop()]
        self._end = len(plan.grids)


def _ragged_rows(assignments: Assignments) -> Rows | None:
    """A map's rows, if they are long and many, and do not all consist of whole, aligned vectors."""
    out = next(iter(assignments))
    if out.strides[-1:] != (1,) or not _LONG_RAGGED_ROW <= out.shape[-1] < out.numel < INDEX_LIMIT // 2:
        return None
    _, arrays, (*outer, (length, steps)) = describe_map(assignments)
    lanes, rows = vector_lanes(arrays, steps, outer), Rows(out.numel // length, length, out.itemsize)
    is_ragged = outer and length == out.shape[-1] and (lanes == 1 or length % lanes)
    return rows if is_ragged and rows.number * rows.teams.size >= _BUSY_THREADS else None
