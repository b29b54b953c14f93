"""Work on rows that are read only once: folds along them, the maps that use those, and sums down their columns.

`put_off` gives expressions for folds, and launches nothing. The map that reads them starts a `RowJob`, which is one
launch of `row_kernel`. Later maps and sums over the same rows may join it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from minitensor_kernels import expression, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import row_kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.pointwise import MOST_LANES, vector_lanes
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP
from minitensor_kernels.cuda.row_kernel import Teams
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.expression import Buffer, Call, Expr, Late, Strided
from minitensor_kernels.layout import Shape, ceil_div
from minitensor_kernels.operands import Assignments, Loop, describe_map, start_of, steps_of

_SMALL = 512  # with fewer elements, the general kernels do, and there are fewer to compile
_LINE_BYTES = 128
_HELD_BYTES, _HELD_TURNS = 128, 8  # the most of a row that a thread keeps in registers, as it computes with them
_LARGEST_TEAM = 1024
_MOST_TURNS, _MOST_TURNS_OF_FEW, _FEW_ROWS = 64, 16, 32  # beyond which several teams must share a row
_LONG_RAGGED_ROW, _BUSY_THREADS = 256, 1 << 15
_LOADS_AT_ONCE = 8
_SUMMING_BLOCKS, _MOST_ROUNDS, _MOST_COLUMN_SUMS = 512, 64, 3


class Rows(NamedTuple):
    number: int
    length: int
    itemsize: int  # of the tensor that decides how they are cut into vectors

    @property
    def teams(self) -> Teams:
        """From the length alone, as this fixes the order of the sums."""
        lanes = min(ACCESS_BYTES // self.itemsize, MOST_LANES)
        if self.length % lanes and self.length <= THREADS * _HELD_TURNS:
            lanes = 1
        vectors, most_turns = (
            ceil_div(self.length, lanes),
            min(_HELD_BYTES // (lanes * max(self.itemsize, 4)), _HELD_TURNS),
        )
        wanted = max(ceil_div(vectors, most_turns), min(vectors, _LINE_BYTES // (lanes * self.itemsize), WARP))
        size = min(1 << (wanted - 1).bit_length(), _LARGEST_TEAM)
        held = size <= THREADS and self.length % lanes == 0
        return Teams(lanes, size, max(THREADS // size, 1), ceil_div(vectors, size), held)


@dataclass(frozen=True, eq=False)
class _Fold:
    combine: str
    term: Expr
    shape: Shape
    result_shape: Shape
    rows: Rows


@dataclass(frozen=True, eq=False)
class _RowTotal(Strided):
    """A fold's result, with the strides that it would have in memory."""

    fold: _Fold


def put_off(combine: str, values: Sequence[Expr], x: Buffer, dims: Sequence[int]) -> list[Expr] | None:
    """The results of folds, if x's rows are consecutive in memory and a team can take each."""
    first = len(x.shape) - len(dims)
    loops = layout.coalesce(x.shape, [x.strides], dims)
    if x.numel < _SMALL or [*dims] != [*range(first, len(x.shape))] or [steps for _, steps in loops] != [(1,)]:
        return None
    rows, kept = Rows(x.numel // loops[0][0], loops[0][0], x.itemsize), (*x.shape[:first], *[1] * len(dims))
    if (
        rows.teams.turns > (_MOST_TURNS if rows.number >= _FEW_ROWS else _MOST_TURNS_OF_FEW)
        or rows.number >= INDEX_LIMIT // 2
    ):
        return None
    folds = [_Fold(combine, value.widen(), x.shape, kept, rows) for value in values]
    return [_RowTotal(fold.term.dtype, kept, layout.dense_strides(kept), fold) for fold in folds]


def _totals_in(values: Iterable[Expr | float]) -> list[_RowTotal]:
    leaves = expression.lower([value for value in values if isinstance(value, Expr)]).leaves
    return [leaf for leaf in leaves if isinstance(leaf, _RowTotal)]


def _rewritten(value: Expr, leaf_for: Callable[[Any], Expr], done: dict[Expr, Expr]) -> Expr:
    if value not in done and isinstance(value, Call):
        done[value] = replace(value, arguments=tuple(_rewritten(x, leaf_for, done) for x in value.arguments))
    elif value not in done:
        done[value] = leaf_for(value) if isinstance(value, Strided) else value
    return done[value]


def with_totals_stored(plan: GridPlan, values: Iterable[Any]) -> list[Any]:
    """For a kernel that cannot fold rows itself: the same values, read from memory where they were put off."""
    stored: dict[_Fold, Buffer] = {}

    def leaf_for(x: Strided) -> Expr:
        if not isinstance(x, _RowTotal):
            return x
        if x.fold not in stored:
            shape = x.fold.result_shape
            stored[x.fold] = plan.compute(x.restride(shape, layout.dense_strides(shape)), shape)
        return stored[x.fold].restride(x.shape, x.strides)

    done: dict[Expr, Expr] = {}
    return [_rewritten(value, leaf_for, done) if isinstance(value, Expr) else value for value in values]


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

    def may_overlap(self, other: "_View") -> bool:
        if not (isinstance(self.start, Late) and isinstance(other.start, Late)):
            return False
        first = self if self.start.constant <= other.start.constant else other
        reach = sum((size - 1) * step for size, (step,) in (*first.outer, *first.inner)) + ITEMSIZE[first.dtype]
        return self.start.operands == other.start.operands and abs(self.start.constant - other.start.constant) < reach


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
        self._folds: dict[_Fold, _Folded] = {}
        self._stores: dict[_View, Expr] = {}
        self._tables: dict[Buffer, Expr] = {}  # a row of column sums for each block
        self._written_afterwards: list[_View] = []

    @classmethod
    def reading_totals(cls, plan: GridPlan, assignments: Assignments) -> "RowJob | None":
        totals = _totals_in(assignments.values())
        return job if totals and (job := cls(plan, totals[0].fold.rows)).take_map(assignments) else None

    @classmethod
    def of_ragged_rows(cls, plan: GridPlan, assignments: Assignments) -> "RowJob | None":
        """For a map that `pointwise` could not do in whole vectors."""
        out = next(iter(assignments))
        if (
            not out.shape
            or out.strides[-1] != 1
            or not _LONG_RAGGED_ROW <= out.shape[-1] < out.numel < INDEX_LIMIT // 2
        ):
            return None
        _, arrays, (*outer, (length, steps)) = describe_map(assignments)
        lanes, rows = vector_lanes(arrays, steps, outer), Rows(out.numel // length, length, out.itemsize)
        if not outer or length != out.shape[-1] or (lanes > 1 and length % lanes == 0):
            return None
        return (
            job
            if rows.number * rows.teams.size >= _BUSY_THREADS and (job := cls(plan, rows)).take_map(assignments)
            else None
        )

    def _view(self, x: Strided, shape: Shape) -> _View:
        number, length, _ = self._rows
        splits = (at for at in range(len(shape) + 1) if math.prod(shape[:at]) == number)
        if (split := next(splits, None)) is None or math.prod(shape[split:]) not in (1, length):
            raise _Misfit
        steps = [steps_of(x.expand(shape))]
        outer, inner = (layout.coalesce(shape, steps, dims) for dims in (range(split), range(split, len(shape))))
        return _View(x.dtype, start_of(x), tuple(outer), tuple(inner) if any(step for _, (step,) in inner) else ())

    def _adopted(self, values: Iterable[Expr], shape: Shape) -> list[Expr]:
        """What the job already stores is not read again."""

        def leaf_for(x: Strided) -> Expr:
            view = self._view(x, shape)
            if isinstance(x, _RowTotal):
                if x.fold.rows != self._rows or view.inner or [steps for _, steps in view.outer] not in ([], [(1,)]):
                    raise _Misfit
                return self._folded(x.fold)
            if view in self._stores:
                return Call(view.dtype, "cast", (self._stores[view],))  # a bare number would not keep its dtype
            if any(map(view.may_overlap, [*self._stores, *self._written_afterwards])):
                raise _Misfit
            return self._reads.setdefault(view, _Read(view.dtype, (), (), view))

        done: dict[Expr, Expr] = {}
        return [_rewritten(value, leaf_for, done) for value in values]

    def _folded(self, fold: _Fold) -> _Folded:
        if fold not in self._folds:
            (term,) = self._adopted([fold.term], fold.shape)
            depths = [x.depth + 1 for x in expression.lower([term]).leaves if isinstance(x, _Folded)]
            self._folds[fold] = _Folded(term.dtype, (), (), fold.combine, term, max(depths, default=0))
        return self._folds[fold]

    def take_map(self, assignments: Assignments) -> bool:
        """Only if nothing has been planned since the job, and no element would depend on another of the same pass."""
        if self._end != len(self._plan.grids) or self._tables:
            return False
        shape = next(iter(assignments)).shape
        values = [(x if isinstance(x, Expr) else expression.number(x)).to(out.dtype) for out, x in assignments.items()]
        before = dict(self._reads), dict(self._folds)
        try:
            stores = dict(
                zip([self._view(out, shape) for out in assignments], self._adopted(values, shape), strict=True)
            )
            others = [*self._reads, *self._stores]
            if any(out.may_overlap(x) and not (out == x and out.inner) for out in stores for x in others):
                raise _Misfit
        except _Misfit:
            self._reads, self._folds = before
            return False
        self._stores |= stores
        self._add_grid()
        return True

    def take_column_sums(self, terms: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]) -> bool:
        """`Plan.reduce_and_map` of a sum over the rows, which must be held in registers."""
        plan, terms = self._plan, [term.widen() for term in terms]
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in expression.lower(terms).leaves))
        if [*dims] != [*range(len(dims))] or (
            math.prod(shape[: len(dims)]),
            math.prod(shape[len(dims) :]),
        ) != self._rows[:2]:
            return False
        if self._end != len(plan.grids) or not dims or len(self._tables) + len(terms) > _MOST_COLUMN_SUMS:
            return False
        if not self._teams().held or any(ITEMSIZE[term.dtype] > max(self._rows.itemsize, 4) for term in terms):
            return False
        used, table_shape = (
            plan.workspace_size,
            (self._blocks(summing=True)[0], *[1] * (len(dims) - 1), *shape[len(dims) :]),
        )
        try:
            tables = {plan.temporary(term.dtype, table_shape): term for term in self._adopted(terms, shape)}
        except _Misfit:
            return False
        if next(iter(tables)).address.constant < used:  # room that was another's when the job runs
            return False
        self._tables |= tables
        self._add_grid()

        def noting_outputs(*totals: Buffer) -> Assignments:
            assignments = finish(*totals)
            loops = {
                out: tuple(layout.coalesce(out.shape, [out.byte_strides], range(len(out.shape)))) for out in assignments
            }
            self._written_afterwards += [_View(out.dtype, out.address, (), inner) for out, inner in loops.items()]
            return assignments

        self._end = -1  # so that nothing joins meanwhile
        plan.reduce_and_map("add", [*tables], dims, noting_outputs)
        self._end = len(plan.grids)
        return True

    def _blocks(self, summing: bool) -> tuple[int, int]:
        """How many there are, and how many rows each of their teams takes."""
        groups = ceil_div(self._rows.number, self._rows.teams.in_block)
        rounds = min(ceil_div(groups, _SUMMING_BLOCKS), _MOST_ROUNDS) if summing else 1
        return ceil_div(groups, rounds), rounds

    def _leader(self) -> _View | None:
        """The operand whose addresses the vectors follow. Stores suffer most from going element by element."""
        return next((x for x in [*self._stores, *self._reads] if x.is_consecutive and x.varies_by_row), None)

    def _offsets(self, period: int) -> tuple[int, list[Loop]]:
        return leader.offsets(period) if (leader := self._leader()) else (0, [])

    def _teams(self) -> Teams:
        teams = self._rows.teams
        if teams.held and self._offsets(teams.lanes) == (0, []):
            return teams
        loads = sum(bool(view.inner) for view in self._reads) * ceil_div(teams.lanes, 4)
        return teams._replace(turns=min(max(_LOADS_AT_ONCE // max(loads, 1), 1), 4), held=False)

    def _kind(self, view: _View, lanes: int) -> str:
        if not isinstance(view.start, Late):
            return "position"
        period = min(lanes, ACCESS_BYTES // ITEMSIZE[view.dtype])
        return "consecutive" if view.is_consecutive and view.offsets(period) == self._offsets(period) else "strided"

    def _add_grid(self) -> None:
        """In place of the one that the job had so far."""
        plan, teams, views = self._plan, self._teams(), [*dict.fromkeys([*self._reads, *self._stores])]
        folds: list[Any] = sorted(self._folds.values(), key=lambda fold: fold.depth)
        passes: list[list[tuple[Any, Expr]]] = [
            [(x.combine, x.term) for x in folds if x.depth == depth] for depth in sorted({x.depth for x in folds})
        ]
        for inside in (False, True):
            passes.append([(views.index(out), x) for out, x in self._stores.items() if bool(out.inner) == inside])
        passes[-1] += [(None, term) for term in self._tables.values()]
        trees, numbers = [], []
        for each in passes:
            tree = expression.lower([value for _, value in each], narrow=True)
            sources = [views.index(x.view) if isinstance(x, _Read) else ~folds.index(x) for x in tree.leaves]
            trees.append((tree.instructions, tree.results, tuple(sources), tuple(target for target, _ in each)))
            numbers.append(tree.numbers)

        read = {source for _, _, sources, _ in trees for source in sources}
        early = tuple(at for at, x in enumerate(views) if at in read and (x.varies_by_row or not x.inner))
        kinds = tuple((self._kind(view, teams.lanes), view.dtype) for view in views)
        (blocks, rounds), (offset, offset_loops) = self._blocks(bool(self._tables)), self._offsets(teams.lanes)
        named: dict[str, Any] = {
            "rows": self._rows.number,
            "length": self._rows.length,
            "last_block": blocks - 1,
            "rounds": rounds,
        }
        named |= {"fault": plan.fault, "numbers": numbers, "tables": [table.address for table in self._tables]}
        named |= {
            "starts": [*(x.start for x in views), offset],
            "inner": [nest(x.inner, 1) if x.inner else [] for x in views],
        }
        named |= {"outer": [nest(loops, 1) for loops in [*(x.outer for x in views), offset_loops]]}
        itemsize = max((ITEMSIZE[x.dtype] for x in [*folds, *self._tables]), default=0)
        shared_bytes = row_kernel.shared_bytes(teams, itemsize, bool(folds), bool(self._tables))
        kernel = Kernel("cuda.row_kernel", "build", (tuple(teams), kinds, early, tuple(trees)))
        plan.add_grid(kernel, blocks, named, teams.size * teams.in_block, shared_bytes)
        plan.grids[self._place : self._place + 1] = [plan.grids.pop()]
        self._end = len(plan.grids)
