"""A map or sums over a product's result, which its loop nest runs on each block while that is in the cache."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import lines, maths, vectors
from minitensor_kernels.cpu.lines import Line, Span, Total
from minitensor_kernels.cpu.matmul import NEST
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Instruction, Late, Lowered, Strided
from minitensor_kernels.operands import Access, Assignments, describe_map, start_of, steps_of
from minitensor_kernels.plan import FAULT
from minitensor_kernels.rows import totals_in

_MOST_TOGETHER = 64  # instructions; more hide their own latency


def routine_for(plan: StagedPlan, builder: str, tree: Lowered, arrays: Sequence[Strided]) -> list[Any] | None:
    """A kernel and then its arguments, if vectors can follow the rows of the arrays. The outputs come first."""
    down, along = zip(*map(steps_of, arrays), strict=True)
    accesses = lines.accesses(arrays, along)
    if not all(kind in ("consecutive", "uniform", "position") for kind, _ in accesses):
        return None
    kernel = Kernel("cpu.endings", builder, (tree.instructions, tree.results, accesses, len(tree.numbers)))
    plan.work += arrays[-1].numel * math.ceil(maths.cost(tree.instructions) / 8)
    return [kernel, Late((FAULT,)), *tree.numbers, *map(start_of, arrays), *down, *along]


def try_adding(plan: StagedPlan, product: Buffer, assignments: Assignments) -> bool:
    """Only if the last stage is the nest that gives the product its final values, and vectors can follow the map."""
    stage = plan.stages[-1]
    if len(product.shape) != 2 or stage.kernel != NEST or not assignments or totals_in(assignments.values()):
        return False
    if not (routine := routine_for(plan, "build", *describe_map(assignments)[:2])):
        return False
    # The record ends with the routine, and the distance to its arguments.
    kernel, *own = routine
    plan.stages[-1] = stage._replace(arguments=[*stage.arguments[:-2], kernel, 8 * len(stage.arguments), *own])
    return True


def _read_arguments(args: Value, number_count: int, count: int) -> tuple[Value, list[Value], list[list[Value]]]:
    """The fault record, the numbers, and the arrays' starts, steps down and steps along."""
    fault, *numbers = args.code.words(args, 1 + number_count)
    return fault, numbers, [args.code.words(args + 8 * (1 + number_count + at * count), count) for at in range(3)]


def build(
    instructions: tuple[Instruction, ...], results: tuple[int, ...], accesses: tuple[Access, ...], number_count: int
) -> ir.Module:
    """ending(arguments, top, bottom, left, right)"""
    module, itemsize = ir.Module(), lines.widest(instructions)
    together = 2 if lines.are_regular(accesses) and itemsize <= 4 and len(instructions) <= _MOST_TOGETHER else 1
    with vectors.kernel(module, 5) as (code, (args, top, bottom, left, right)):
        fault, numbers, (starts, down, along) = _read_arguments(args, number_count, len(accesses))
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


def build_sums(
    instructions: tuple[Instruction, ...], results: tuple[int, ...], accesses: tuple[Access, ...], number_count: int
) -> ir.Module:
    """The same, but adds up the columns. An output has a row for each run of rows, which starts it afresh.

    sums(arguments, top, bottom, left, right, run, whether the run has begun)
    """
    module, count = ir.Module(), len(results)
    with vectors.kernel(module, 7) as (code, (args, top, bottom, left, right, run, resumes)):
        fault, numbers, (starts, down, along) = _read_arguments(args, number_count, len(accesses))
        operands = [*zip(accesses, starts, down, along, strict=True)]
        outputs = [Line(access, start + run * pitch, step) for access, start, pitch, step in operands[:count]]

        def add_up(span: Span) -> None:
            totals = [Total(code, "add", dtype, span.lanes) for _, dtype in accesses[:count]]
            with code.when(resumes != 0):
                for total, output in zip(totals, outputs, strict=True):
                    total.resume(output.read(span))
            with code.loop(top, bottom) as row:
                leaves = [Line(access, start + row * pitch, step) for access, start, pitch, step in operands[count:]]
                values = maths.evaluate(instructions, [line.read(span) for line in leaves], numbers)
                for total, result in zip(totals, results, strict=True):
                    total.take(values[result])
                lines.report_faults(fault, span.mask)
            for total, output in zip(totals, outputs, strict=True):
                output.write(span, total.by_lane())

        lines.sweep(left, right, lines.lanes_for(4), add_up, 2 if count <= 2 else 1)
    return module
