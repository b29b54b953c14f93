"""Shares out independent maps among the threads, where each is too small to be shared itself."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler
from minitensor_kernels.cpu.stage import Stage, StagedPlan
from minitensor_kernels.operands import Assignments
from minitensor_kernels.rows import totals_in


def build_stages() -> ir.Module:
    """The arguments are the count of stages, the place of each, and there its kernel and its own arguments."""
    module = ir.Module()
    with emit.function(module, compiler.ENTRY, 3) as (code, (args, part, parts)):
        count = code.load(args)
        with code.loop(count * part // parts, count * (part + 1) // parts) as number:
            stage = args + 8 * code.load(args + 8 * (number + 1))
            code.call(code.load(stage), stage + 8, 0, 1, result=None)
    return module


def add_maps(plan: StagedPlan, many: Sequence[Assignments]) -> None:
    small: list[Stage] = []
    work = 0
    for assignments in many:
        count, before = len(plan.stages), plan.work
        plan.map(assignments)
        # A row job's stage must stay in its place, where a later map that joins the job replaces it.
        if len(plan.stages) == count + 1 and plan.stages[-1].parts == 1 and not totals_in(assignments.values()):
            small.append(plan.stages.pop())
            work += plan.work - before
    if (parts := plan.parts_for(work, len(small))) == 1:
        plan.stages += small
        return
    places: list[int] = []
    listed: list[Any] = []
    for stage in small:
        places.append(1 + len(small) + len(listed))
        listed += stage.kernel, *stage.arguments
    plan.stages.append(Stage(Kernel("cpu.side_by_side", "build_stages"), [len(small), *places, *listed], parts))
