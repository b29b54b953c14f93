"""A map over a product's result, which the product's loop nest runs on each block while that is in the cache."""

import math

from llvmlite import ir

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import lines, maths, vectors
from minitensor_kernels.cpu.lines import Line, Span
from minitensor_kernels.cpu.matmul import NEST
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.expression import Buffer, Instruction, Late
from minitensor_kernels.operands import Access, Assignments, describe_map, start_of, steps_of
from minitensor_kernels.plan import FAULT
from minitensor_kernels.rows import totals_in

_MOST_TOGETHER = 64  # instructions; more hide their own latency


def try_adding(plan: StagedPlan, product: Buffer, assignments: Assignments) -> bool:
    """Only if the last stage is the nest that gives the product its final values, and vectors can follow the map."""
    stage = plan.stages[-1]
    if len(product.shape) != 2 or stage.kernel != NEST or not assignments or totals_in(assignments.values()):
        return False
    tree, arrays, _ = describe_map(assignments)
    down, along = zip(*map(steps_of, arrays), strict=True)
    accesses = lines.accesses(arrays, along)
    if not all(kind in ("consecutive", "uniform", "position") for kind, _ in accesses):
        return False
    kernel = Kernel("cpu.endings", "build", (tree.instructions, tree.results, accesses, len(tree.numbers)))
    own = Late((FAULT,)), *tree.numbers, *map(start_of, arrays), *down, *along
    # The record ends with the routine, and the distance to its arguments.
    plan.stages[-1] = stage._replace(arguments=[*stage.arguments[:-2], kernel, 8 * len(stage.arguments), *own])
    plan.work += product.numel * math.ceil(maths.cost(tree.instructions) / 8)
    return True


def build(
    instructions: tuple[Instruction, ...], results: tuple[int, ...], accesses: tuple[Access, ...], number_count: int
) -> ir.Module:
    """ending(arguments, top, bottom, left, right)"""
    module, itemsize = ir.Module(), lines.widest(instructions)
    together = 2 if lines.are_regular(accesses) and itemsize <= 4 and len(instructions) <= _MOST_TOGETHER else 1
    with vectors.kernel(module, 5) as (code, (args, top, bottom, left, right)):
        fault, *numbers = code.words(args, 1 + number_count)
        starts, down, along = (
            code.words(args + 8 * (1 + number_count + at * len(accesses)), len(accesses)) for at in range(3)
        )
        with code.loop(top, bottom) as index:
            places = (start + index * step for start, step in zip(starts, down, strict=True))
            row = [Line(*operand) for operand in zip(accesses, places, along, strict=True)]

            def run(span: Span) -> None:
                values = maths.evaluate(instructions, [line.read(span) for line in row[len(results) :]], numbers)
                for line, result in zip(row, results, strict=False):
                    line.write(span, values[result])
                for at, (line, step) in enumerate(zip(row, down, strict=True)):  # a block's rows are short, and apart
                    line.prefetch(span, 2 * step, write=at < len(results))
                lines.report_faults(fault, span.mask)

            lines.sweep(left, right, lines.lanes_for(itemsize), run, together)
    return module
