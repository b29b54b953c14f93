"""The CPU's `RowJob`: one stage of `row_kernel`, in which all operands step through the same loops."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from minitensor_kernels import expression, layout, row_job
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import lines, maths, operands, row_kernel
from minitensor_kernels.cpu.lines import SUM_LANES
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.expression import Buffer, Expr, Late, Position, Strided
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Loop, unit_loop
from minitensor_kernels.plan import FAULT
from minitensor_kernels.row_job import Read, View
from minitensor_kernels.rows import Rows

_LONGEST_ACROSS = 128  # beyond which too many lines of the cache are under way at once
_LONGEST, _LONGEST_OF_FEW, _FEW_ROWS = 1 << 18, 1 << 15, 16  # longer rows are better shared among threads
_MOST_HELD_BYTES = 1 << 18  # on a thread's stack
_MOST_BLOCKS, _LEAST_BLOCK = 32, 32  # of rows. Each block leaves a row of column sums


def rows_of(x: Buffer, dims: Sequence[int]) -> Rows | None:
    """From x alone, whatever the other operands are, as this fixes the order of the sums."""
    order = [dim for dim in layout.memory_order([step or math.inf for step in x.strides]) if x.shape[dim] > 1]  # type: ignore[misc]
    folded, length = [dim for dim in order if dim in dims], math.prod(x.shape[dim] for dim in dims)
    if not (folded and x.numel):
        return None
    number, run = x.numel // length, layout.coalesce(x.shape, [x.strides], folded)[-1][0]
    across = order[-1] not in dims or run < SUM_LANES
    if length > (_LONGEST_ACROSS if across else _LONGEST if number >= _FEW_ROWS else _LONGEST_OF_FEW):
        return None
    if folded == sorted(order)[-len(folded) :]:
        return Rows(number, length, x.itemsize, across=across)
    return Rows(number, length, x.itemsize, x.shape, tuple(folded), across)


def _in_step(nests: Sequence[Sequence[Loop]]) -> list[Loop] | None:
    """Loops through all the nests at once, if each is cut where the others are. An empty nest stands still."""
    if max(map(len, nests)) == 1 and len(sizes := {nest[0][0] for nest in nests if nest}) == 1:  # nothing to cut
        return [(size, tuple([nest[0][1][0] if nest else 0 for nest in nests])) for size in sizes - {1}]
    ends = [[*itertools.accumulate((size for size, _ in reversed(nest)), operator.mul, initial=1)] for nest in nests]
    cuts = sorted({end for each in ends for end in each})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return None

    def step_at(cut: int, nest: Sequence[Loop], ends: Sequence[int]) -> int:
        found = [step * (cut // end) for (_, (step,)), end in zip(reversed(nest), ends, strict=False) if end <= cut]
        return found[-1] if found else 0

    steps = [tuple(step_at(cut, *each) for each in zip(nests, ends, strict=True)) for cut in cuts]
    return [(high // low, each) for (low, high), each in zip(itertools.pairwise(cuts), steps, strict=False)][::-1]


class RowJob(row_job.RowJob):
    _plan: StagedPlan

    def __init__(self, plan: StagedPlan, rows: Rows) -> None:
        super().__init__(plan, plan.stages, rows)

    def _loops(self, views: Sequence[View]) -> tuple[list[Loop] | None, list[Loop] | None]:
        """Over the rows, and within one. A last operand, which is left out, spans them whatever the others do."""
        outer = _in_step([*(x.outer for x in views), [(self._rows.number, (0,))]])
        inner = _in_step([*(x.inner for x in views), [(self._rows.length, (0,))]])
        return tuple(loops and [(size, steps[:-1]) for size, steps in loops] for loops in (outer, inner))  # type: ignore[return-value]

    def _can_follow(self, views: Iterable[View]) -> bool:
        """A later map must not cut a row's loops anew, which would change the order of its sums."""
        outer, inner = self._loops([*views])
        if outer is None or inner is None:
            return False
        folded = expression.leaves_of(fold.term for fold in self._folds.values())
        own = self._loops([x.view for x in folded if isinstance(x, Read)])[1] or ()
        return self._rows.across or self._plan.may_recut_rows or len(own) == len(inner)

    def _block_bits(self) -> int:
        return (max(ceil_div(self._rows.number, _MOST_BLOCKS), _LEAST_BLOCK) - 1).bit_length()

    def _table_rows(self, terms: Sequence[Expr]) -> int:
        rows, blocks = self._rows, ceil_div(self._rows.number, 1 << self._block_bits())
        return 0 if rows.across or rows.length > _LONGEST_OF_FEW * blocks // _FEW_ROWS else blocks

    def _across_last(self, outer: list[Loop], arrays: Sequence[Strided], views: Sequence[View]) -> list[Loop]:
        """The same steps in the order of memory, and last, the loop that vectors are quickest along."""

        def cost(loop: Loop) -> float:
            kinds = zip(lines.accesses(arrays, loop[1]), views, strict=True)
            weights = [(self._rows.length if x.inner else 1, kind) for (kind, _), x in kinds]
            each = sum(
                weight * (1 if kind in ("consecutive", "uniform", "position") else 4) for weight, kind in weights
            )
            return each * layout.round_up(loop[0], SUM_LANES) / loop[0]

        outer = outer or [unit_loop(arrays)]
        outer.append(outer.pop(outer.index(min(reversed(outer), key=cost))))
        return outer

    def _add_launch(self) -> None:
        rows, views = self._rows, [*dict.fromkeys([*self._reads, *self._stores])]
        arrays: list[Strided] = [self._buffers.get(x) or Position("int64", (), ()) for x in views]
        outer, inner = (loops or [] for loops in self._loops(views))
        if rows.across:
            *outer, vector = self._across_last(outer, arrays, views)
        else:
            vector = inner.pop()
        outer = outer or [unit_loop(arrays)]

        folds = sorted(self._folds.values(), key=lambda fold: fold.depth)
        tree = expression.lower([*(x.term for x in folds), *self._stores.values(), *self._tables.values()])
        results = iter(tree.results)
        turns = math.prod(size for size, _ in inner) * (1 if rows.across else ceil_div(vector[0], SUM_LANES))
        job = row_kernel.Job(
            rows.across,
            len(inner),
            tuple((*access, bool(x.inner)) for access, x in zip(lines.accesses(arrays, vector[1]), views, strict=True)),
            tree.instructions,
            len(tree.numbers),
            tuple(views.index(x.view) if isinstance(x, Read) else ~folds.index(x) for x in tree.leaves),  # type: ignore[arg-type]
            tuple((x.combine, x.depth, next(results)) for x in folds),
            tuple((views.index(view), next(results)) for view in self._stores),
            tuple(results),
        )
        held = row_kernel.worth_holding(job)
        if turns * SUM_LANES * sum(ITEMSIZE[str(tree.instructions[at][1])] for at in held) <= _MOST_HELD_BYTES:
            job = job._replace(held=held)
        count, bits = math.prod(size for size, _ in outer), self._block_bits() if self._tables else 0
        arguments = [Late((FAULT,)), count, bits, turns, len(outer), *tree.numbers]
        arguments += [*(table.address for table in self._tables), *(x.start for x in views)]
        arguments += operands.table([*outer, *inner, vector])
        work = rows.number * rows.length * math.ceil(maths.cost(tree.instructions) / 8)
        most_parts = max(count, vector[0] // 64) if rows.across else ceil_div(count, 1 << bits)
        self._plan.add_stage(Kernel("cpu.row_kernel", "build", tuple(job)), arguments, work, most_parts)
