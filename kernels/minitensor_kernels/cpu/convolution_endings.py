"""Gives a convolution's loop nest the map over its result, and the sums of each channel, that would follow it.

Their other operands then arrive from memory while the multipliers are busy.
"""

from collections.abc import Callable, Sequence
from typing import Any

from minitensor_kernels import expression, layout
from minitensor_kernels.cpu import endings
from minitensor_kernels.cpu.blocking import Ending
from minitensor_kernels.cpu.convolution import NEST
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.expression import Buffer, Expr, Strided
from minitensor_kernels.operands import Assignments, describe_map
from minitensor_kernels.rewriting import overlap
from minitensor_kernels.rows import totals_in


def _as_matrices(arrays: Sequence[Strided], y: Buffer) -> list[Strided]:
    """As [pixels, channels]. Empty if one step does not lead through all the pixels of each."""
    arrays = [x.expand(y.shape) for x in arrays]
    loops = layout.coalesce(y.shape, [x.strides for x in arrays], (0, 2, 3))
    if len(loops) != 1:
        return []
    ((pixels, steps),) = loops
    return [x.restride((pixels, y.shape[1]), (step, x.strides[1])) for x, step in zip(arrays, steps, strict=True)]


def try_adding(
    plan: StagedPlan,
    y: Buffer,
    assignments: Assignments,
    terms: Sequence[Expr],
    finish: Callable[..., Assignments] | None,
) -> bool:
    """The arguments are those of `Plan.finish_product`. It takes them only with sums."""
    stage, words = plan.stages[-1], len(Ending._fields)
    if stage.kernel != NEST or not (run := Ending(*stage.arguments[-words:]).run) or plan.has_freed_room():
        return False
    if finish is None or len(y.shape) != 4 or totals_in([*assignments.values(), *terms]):
        return False
    runs, tree = layout.ceil_div(y.numel // y.shape[1], run), expression.lower(terms)
    tables = [plan.temporary(term.dtype, [runs, y.shape[1]]) for term in terms]
    read = _as_matrices(tree.leaves, y)
    summing = read and endings.routine_for(plan, "build_sums", tree, [*tables, *read])
    mapping: Any = [0]
    if assignments:
        tree, arrays, _ = describe_map(assignments)
        mapping = (arrays := _as_matrices(arrays, y)) and endings.routine_for(plan, "build", tree, arrays)
        read += arrays
    if not (summing and mapping):
        return False
    twins = (x for x in read if isinstance(x, Buffer) and x.byte_strides == (y.shape[1] * y.itemsize, y.itemsize))
    far = [*dict.fromkeys(x.address for x in twins if not overlap(x, y)), 0, 0][:2]
    start = 8 * len(stage.arguments)
    ending = Ending(run, mapping[0], start, summing[0], start + 8 * len(mapping[1:]), *far)
    plan.stages[-1] = stage._replace(arguments=[*stage.arguments[:-words], *ending, *mapping[1:], *summing[1:]])
    plan.reduce_and_map("add", [table.unsqueeze(2, 3) for table in tables], [0, 2, 3], finish)
    return True
