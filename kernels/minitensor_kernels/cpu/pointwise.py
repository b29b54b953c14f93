"""The loop that evaluates expression trees element by element, at any shape and strides."""

import math
import operator
from functools import reduce

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import maths, operands, target, transposition, vectors
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Instruction, Late
from minitensor_kernels.operands import Access, Assignments, Line, accesses, describe_map, start_of, unit_loop
from minitensor_kernels.plan import FAULT

_NARROW = 8  # an inner loop shorter than this wastes most of each vector


def add_map(plan: StagedPlan, assignments: Assignments) -> None:
    count = next(iter(assignments)).numel
    if count == 0:
        return
    tree, arrays, loops = sweep = describe_map(assignments)
    if len(tree.instructions) == 1 and transposition.try_adding(plan, sweep):
        return
    if len(loops) > 1 and loops[-1][0] < _NARROW <= loops[-2][0] // 4:
        loops[-2:] = loops[-1], loops[-2]
    loops = [unit_loop(arrays)] * (2 - len(loops)) + loops  # the kernel spells out two
    variant = tree.instructions, tree.results, accesses(arrays, loops[-1][1]), len(tree.numbers)
    arguments = [Late((FAULT,)), count, len(loops), *tree.numbers, *map(start_of, arrays)]
    work = count * math.ceil(len(tree.instructions) / 4)
    plan.add_stage(Kernel("cpu.pointwise", "build", variant), arguments + operands.table(loops), work, count // 64)


def build(
    instructions: tuple[Instruction, ...], results: tuple[int, ...], accesses: tuple[Access, ...], number_count: int
) -> ir.Module:
    """`accesses` describes the outputs, one for each result, and then the leaves."""
    module, lanes, row_words = ir.Module(), target.host().vector_bytes // 4, 1 + len(accesses)
    with vectors.kernel(module) as (code, (args, part, parts)):
        fault, count, loop_count = code.words(args, 3)
        numbers = code.words(args + 8 * 3, number_count)
        starts = code.words(args + 8 * (3 + number_count), len(accesses))
        table = args + 8 * (3 + number_count + len(accesses))
        width, *column_steps = code.words(table, row_words)
        height, *row_steps = code.words(table + 8 * row_words, row_words)

        def run_row(places: list[Value], first: Value, last: Value) -> None:
            lines = [Line(*operand, lanes) for operand in zip(accesses, places, column_steps, strict=True)]

            def run_vector(index: Value, mask: Value | None) -> None:
                leaves = [line.read(index, mask) for line in lines[len(results) :]]
                values = maths.evaluate(instructions, leaves, numbers)
                for line, result in zip(lines, results, strict=False):
                    line.write(index, values[result], mask)
                if code.faults:
                    bad = reduce(operator.or_, code.faults)
                    with code.when((bad if mask is None else bad & mask).fold(operator.or_)):
                        code.store(fault, 1)
                        code.store(fault + 8, 0)
                    code.faults.clear()

            code.sweep(first, last, lanes, run_vector)

        # Parts meet at multiples of 64 elements, so that two threads rarely write one cache line.
        share = (count // parts + 64) & -64
        done, end = code.variable(share * part), emit.least(share * (part + 1), count)
        with code.as_long_as(lambda: done.value < end):
            plane, within = done.value // (width * height), done.value % (width * height)
            corners = operands.locate(code, starts, table + 16 * row_words, loop_count - 2, plane)
            row, column = code.variable(within // width), code.variable(within % width)
            with code.as_long_as(lambda: (done.value < end) & (row.value < height)):
                last = emit.least(width, column.value + end - done.value)
                places = [corner + row.value * step for corner, step in zip(corners, row_steps, strict=True)]
                run_row(places, column.value, last)
                done.value += last - column.value
                row.value += 1
                column.value = code.value(0)
    return module
