"""Work on rows that are read only once: folds along them, the maps that use those, and sums down their columns.

The map that reads folds which were put off starts a `RowJob`, which is one launch. Later maps and sums over the same
rows may join it. This is what the devices share: deciding what may join, and giving it all as trees over rows.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitensor_kernels import expression, layout
from minitensor_kernels.expression import Buffer, Call, Expr, Late, Strided
from minitensor_kernels.layout import Shape
from minitensor_kernels.operands import Assignments, Loop, start_of, steps_of
from minitensor_kernels.plan import Plan
from minitensor_kernels.rewriting import overlap, substituted
from minitensor_kernels.rows import RowFold, Rows, RowTotal, by_itself, totals_of, with_totals_stored


class View(NamedTuple):
    """An operand as rows. It has no inner loops if it is the same all along each."""

    dtype: str
    start: Late | int  # 0 for a position
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]

    @property
    def varies_by_row(self) -> bool:
        return any(step for _, (step,) in self.outer)


@dataclass(eq=False)
class Read(Strided):
    view: View


@dataclass(eq=False)
class Folded(Strided):
    combine: str
    term: Expr
    depth: int  # how many folds must come before it, one after another


class Misfit(Exception):
    pass


class RowJob(ABC):
    """Its trees have leaves of their own, which no longer depend on the shape that the rows came in."""

    def __init__(self, plan: Plan, launches: list[Any], rows: Rows) -> None:
        self._plan, self._launches, self._rows, self._place = plan, launches, rows, len(launches)
        self._end = self._place  # of the launches that are its own
        self._nests: dict[tuple[Shape, Shape], tuple[tuple[Loop, ...], tuple[Loop, ...]]] = {}
        self._reads: dict[View, Read] = {}
        self._folds: dict[RowFold, Folded] = {}
        self._calls: dict[tuple[Any, ...], Expr] = {}
        self._stores: dict[View, Expr] = {}
        self._tables: dict[Buffer, Expr] = {}  # of column sums
        self._buffers: dict[View, Buffer] = {}  # all that it reads or stores
        self._written: list[Buffer] = []  # by the job, or by the launches that end its sums

    @abstractmethod
    def _add_launch(self) -> None:
        """Of all that the job holds."""

    @abstractmethod
    def _table_rows(self, terms: Sequence[Expr]) -> int:
        """How many blocks of rows would each leave sums of these terms down their columns, or 0 if it cannot."""

    def _can_follow(self, views: Iterable[View]) -> bool:
        """Whether the kernel can step through these together."""
        return True

    def _kept_and_folded(self, shape: Shape) -> tuple[Sequence[int], Sequence[int]]:
        number, length, _, own, dims, _ = self._rows
        if dims:
            if shape not in (own, tuple(1 if dim in dims else size for dim, size in enumerate(own))):
                raise Misfit
            return [dim for dim in range(len(shape)) if dim not in dims], dims
        splits = (at for at in range(len(shape) + 1) if math.prod(shape[:at]) == number)
        if (split := next(splits, None)) is None or math.prod(shape[split:]) not in (1, length):
            raise Misfit
        return range(split), range(split, len(shape))

    def _view(self, x: Strided, shape: Shape) -> View:
        steps = layout.broadcast_strides(x.shape, steps_of(x), shape)
        if (shape, steps) not in self._nests:  # as a rule, most operands lie alike
            outer, inner = (tuple(layout.coalesce(shape, [steps], dims)) for dims in self._kept_and_folded(shape))
            self._nests[shape, steps] = outer, inner if any(step for _, (step,) in inner) else ()
        view = View(x.dtype, start_of(x), *self._nests[shape, steps])
        if isinstance(x, Buffer):
            self._buffers[view] = x
        return view

    def _adopted(self, values: Iterable[Expr], shape: Shape) -> list[Expr]:
        """What the job already stores is not read again."""

        def leaf_for(x: Strided) -> Expr:
            view = self._view(x, shape)
            if isinstance(x, RowTotal):
                if x.fold.rows != self._rows or view.inner or [steps for _, steps in view.outer] not in ([], [(1,)]):
                    raise Misfit
                return self._folded(x.fold)
            if view in self._stores:
                return Call(view.dtype, "cast", (self._stores[view],))  # a bare number would not keep its dtype
            if isinstance(x, Buffer) and any(overlap(x, out) for out in self._written):
                raise Misfit
            return self._reads.setdefault(view, Read(view.dtype, (), (), view))

        # What two trees share stays shared, whichever map or fold they came with, so that a kernel may hold its values.
        return [self._one_of(x, {}) for x in substituted(values, leaf_for)]

    def _one_of(self, x: Expr, done: dict[Expr, Expr]) -> Expr:
        if isinstance(x, Call) and x not in done:
            arguments = tuple([self._one_of(each, done) for each in x.arguments])
            done[x] = self._calls.setdefault((x.dtype, x.function, arguments), Call(x.dtype, x.function, arguments))
        return done.get(x, x)

    def _folded(self, fold: RowFold) -> Folded:
        if fold not in self._folds:
            (term,) = self._adopted([fold.term], fold.shape)
            depths = [x.depth + 1 for x in expression.leaves_of([term]) if isinstance(x, Folded)]
            self._folds[fold] = Folded(term.dtype, (), (), fold.combine, term, max(depths, default=0))
        return self._folds[fold]

    def _clashes(self, out: View) -> bool:
        """Only an element may be written over itself: a value for a whole row is read again for each element."""
        others = [x for view, x in self._buffers.items() if view != out]
        return any(overlap(self._buffers[out], x) for x in others) or (not out.inner and out in self._reads)

    def _taken(
        self, values: Sequence[Expr], shape: Shape, outputs: Iterable[Buffer] = ()
    ) -> tuple[list[Expr], list[View]]:
        """The trees and the outputs as the job has them. A misfit leaves the job as it was."""
        before = dict(self._reads), dict(self._folds), dict(self._buffers)
        try:
            trees, views = self._adopted(values, shape), [self._view(out, shape) for out in outputs]
            if any(map(self._clashes, views)) or not self._can_follow([*self._reads, *self._stores, *views]):
                raise Misfit
        except Misfit:
            self._reads, self._folds, self._buffers = before
            raise
        return trees, views

    def _launch_anew(self) -> None:
        """In place of the launch that the job had so far."""
        self._add_launch()
        self._launches[self._place : self._place + 1] = [self._launches.pop()]
        self._end = len(self._launches)

    def take_map(self, assignments: Assignments) -> bool:
        """Only if nothing has been planned since the job, and no element would depend on another of the same pass."""
        if self._end != len(self._launches) or self._tables:
            return False
        values = [(x if isinstance(x, Expr) else expression.number(x)).to(out.dtype) for out, x in assignments.items()]
        try:
            values, outputs = self._taken(values, next(iter(assignments)).shape, assignments)
        except Misfit:
            return False
        self._stores.update(zip(outputs, values, strict=True))
        self._written += assignments
        self._launch_anew()
        return True

    def take_column_sums(self, terms: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]) -> bool:
        """`Plan.reduce_and_map` of a sum over the rows."""
        plan, terms, rows = self._plan, [term.widen() for term in terms], self._rows
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in expression.leaves_of(terms)))
        down, along = shape[: len(dims)], shape[len(dims) :]
        if not dims or [*dims] != [*range(len(dims))] or (math.prod(down), math.prod(along)) != rows[:2] or rows.dims:
            return False
        if self._end != len(self._launches) or not (blocks := self._table_rows(terms)):
            return False
        if plan.has_freed_room():  # which may still be another's when the job runs
            return False
        try:
            terms, _ = self._taken(terms, shape)
        except Misfit:
            return False
        tables = [plan.temporary(term.dtype, (blocks, *[1] * (len(dims) - 1), *along)) for term in terms]
        self._tables.update(zip(tables, terms, strict=True))
        self._launch_anew()

        def noting_outputs(*totals: Buffer) -> Assignments:
            assignments = finish(*totals)
            self._written += assignments
            return assignments

        self._end = -1  # so that nothing joins meanwhile
        plan.reduce_and_map("add", tables, dims, noting_outputs)
        self._end = len(self._launches)
        return True


class RowPlan(Plan, ABC):
    """The plan of a device that has a `RowJob`."""

    _row_job: RowJob | None = None

    @abstractmethod
    def _rows_of(self, x: Buffer, dims: Sequence[int]) -> Rows | None:
        """If its jobs can fold these dimensions."""

    @abstractmethod
    def _job_for(self, assignments: Assignments) -> RowJob | None:
        """An empty one, if the map is to start one."""

    def _joins_rows(self, assignments: Assignments) -> bool:
        if self._row_job and self._row_job.take_map(assignments):
            return True
        if (job := self._job_for(assignments)) and job.take_map(assignments):
            self._row_job = job
            return True
        return False

    def _with_totals_stored(self, assignments: Assignments) -> Assignments:
        """For a map that no job can take. If it is of a bare total, those that this reads may run across its rows."""
        values = [by_itself(self, x) if isinstance(x, RowTotal) else x for x in assignments.values()]
        return dict(zip(assignments, with_totals_stored(self, values), strict=True))

    def _sums_join_rows(
        self, combine: str, values: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]
    ) -> bool:
        return bool(combine == "add" and self._row_job and self._row_job.take_column_sums(values, dims, finish))

    def reduce(self, combine: str, values: Sequence[Expr], dims: Sequence[int]) -> list[Buffer]:
        return super().reduce(combine, with_totals_stored(self, values), dims)

    def reduce_rows(
        self,
        combine: str,
        values: Sequence[Expr],
        x: Buffer,
        dims: Sequence[int],
        finish: Callable[[Expr], Expr] | None = None,
    ) -> Sequence[Expr]:
        if (rows := self._rows_of(x, dims)) is None:
            return super().reduce_rows(combine, values, x, dims, finish)
        totals = totals_of(combine, with_totals_stored(self, values, unless=rows), x.shape, dims, rows)
        return [*map(finish, totals)] if finish else totals
