"""Running totals in one pass. A line is never cut, so no bit depends on the threads."""

import itertools
import math
from collections.abc import Sequence

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import maths, operands, vectors
from minitensor_kernels.cpu.stage import GRAIN, StagedPlan
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import Access, Line, accesses, start_of, steps_of
from minitensor_kernels.scanning import Formula, Scan, State, Steps, chosen

# By the least length of the vectorised loop: a vector's lanes, and how many neighbours along a line each lane takes.
# They are the same on every processor, because the order of a sum depends on them.
_VECTORS = {128: (16, 4), 5: (8, 1), 0: (4, 1)}
_FAR = 64  # bytes between the elements of a line, from which on it is quicker to transpose them first
_STRIP = 1024  # the most lines in one task
_ROWS_AT_ONCE = 8  # elements that a line advances for each load and store of its state


def add_scan(plan: StagedPlan, scan: Scan, dim: int, reverse: bool) -> None:
    out, leaves = scan.outputs[0], scan.leaves
    if out.strides[dim] == 1 and out.numel > GRAIN:
        leaves = [plan.compute(x, x.shape) if isinstance(x, Buffer) and x.strides[dim] > 1 else x for x in leaves]
    arrays = [*scan.outputs, *leaves]
    steps = [steps_of(x) for x in arrays]
    outer = layout.coalesce(out.shape, steps, [other for other in layout.memory_order(out.strides) if other != dim])
    along = out.shape[dim], tuple(step[dim] for step in steps)
    inner = outer.pop() if outer else (1, along[1])
    across = inner[0] > 1 and (inner[1][0] < along[1][0] or along[0] == 1)
    planes = math.prod(size for size, _ in outer)
    strip = min(_STRIP, layout.ceil_div(inner[0], layout.ceil_div(plan.threads * (1 if across else 8), planes)))
    vectorised = (inner if across else along)[0]
    lanes, depth = next(form for least, form in _VECTORS.items() if vectorised >= least)
    depth = 1 if across else depth
    strip = layout.round_up(strip, lanes) if across else strip
    tasks = planes * layout.ceil_div(inner[0], strip)
    arguments = [tasks, strip, len(outer), *(word for words in scan.numbers for word in words), *map(start_of, arrays)]
    expressions = scan.formulas, tuple(map(len, scan.numbers)), accesses(arrays, (inner if across else along)[1])
    kernel = Kernel("cpu.scan", "build", (across, lanes, depth, reverse, scan.dtypes, *expressions))
    work = out.numel * math.ceil(len(scan.formulas[1][0]) / 4)
    plan.add_stage(kernel, arguments + operands.table([*outer, inner, along]), work, tasks)


def _read(variables: Sequence[Variable]) -> State:
    return [variable.value for variable in variables]


def _write(variables: Sequence[Variable], state: State) -> None:
    for variable, value in zip(variables, state, strict=True):
        variable.value = value


def build(
    across: bool,
    lanes: int,
    depth: int,
    reverse: bool,
    dtypes: tuple[str, ...],
    formulas: tuple[Formula, ...],
    number_counts: tuple[int, ...],
    accesses: tuple[Access, ...],
) -> ir.Module:
    """The vectors run `across` neighbouring lines, or else along one. `accesses` starts with the outputs."""
    module, row_words, output_count = ir.Module(), 1 + len(accesses), len(formulas[2][1])
    with vectors.kernel(module) as (code, (args, part, parts)):
        tasks, strip, outer_count, *rest = code.words(args, 3 + sum(number_counts) + len(accesses))
        table, words = args + 8 * (3 + len(rest)), iter(rest)
        steps = Steps(maths.evaluate, formulas, [[next(words) for _ in range(count)] for count in number_counts], lanes)
        starts, (length, *along_steps) = list(words), code.words(table, row_words)
        width, *inner_steps = code.words(table + 8 * row_words, row_words)
        strips, lane = (width + strip - 1) // strip, code.lane_numbers(lanes)
        carry, state = ([code.variable(code.value(0, dtype).splat(lanes)) for dtype in dtypes] for _ in range(2))
        kept = [code.stack(_STRIP) for _ in dtypes if across]  # the states of a strip

        def lines_at(corners: Sequence[Value], index: Value) -> tuple[list[Line], list[Line]]:
            moves, strides = (along_steps, inner_steps) if across else (inner_steps, along_steps)
            places = [corner + index * move for corner, move in zip(corners, moves, strict=True)]
            lines = [Line(*operand, lanes * depth) for operand in zip(accesses, places, strides, strict=True)]
            return lines[:output_count], lines[output_count:]

        def take_in(later: State, is_first: Value) -> State:
            _write(state, later)
            with code.when(~is_first):
                _write(state, steps.combine(_read(carry), later))
            return _read(state)

        def scan_along(corners: Sequence[Value], left: Value, right: Value) -> None:
            size = lanes * depth
            memory = range(size)[:: -1 if reverse else 1]  # the elements of a step, in the order of the scan
            woven = [place % depth * lanes + place // depth for place in memory]

            def before_run(x: Value, length: int) -> Value:
                return x.shuffle(x, [place & -2 * length | length - 1 for place in range(lanes)])

            with code.loop(left, right) as number:
                outputs, leaves = lines_at(corners, number)

                def step(done: Value, mask: Value | None) -> None:
                    index = length - size - done if reverse else done
                    mask = None if mask is None else mask.shuffle(mask, memory)
                    read = [leaf.read(index, mask).splat(size) for leaf in leaves]
                    rows = (steps.start([x.shuffle(x, memory[row::depth]) for x in read]) for row in range(depth))
                    *partials, own = itertools.accumulate(rows, steps.combine)
                    totals = take_in(steps.among_lanes(own, lane, lanes, before_run), done == 0)
                    before = [
                        old.shuffle(new, range(lanes - 1, 2 * lanes - 1))
                        for old, new in zip(_read(carry), totals, strict=True)
                    ]
                    _write(carry, [x.shuffle(x, [lanes - 1] * lanes) for x in totals])
                    states = [chosen(lane + done > 0, steps.combine(before, x), x) for x in partials]
                    for output, *values in zip(outputs, *map(steps.finish, [*states, totals]), strict=True):
                        joined = vectors.joined(values)
                        output.write(index, joined.shuffle(joined, woven), mask)

                code.sweep(code.value(0), length, size, step)

        def scan_across(corners: Sequence[Value], left: Value, right: Value) -> None:
            with code.loop(0, length, _ROWS_AT_ONCE) as top:

                def step(column: Value, mask: Value | None) -> None:
                    cells = [room + (column - left) * 8 for room in kept]
                    _write(carry, [code.load(cell, dtype, lanes) for cell, dtype in zip(cells, dtypes, strict=True)])
                    with code.loop(top, emit.least(top + _ROWS_AT_ONCE, length)) as done:
                        outputs, leaves = lines_at(corners, length - 1 - done if reverse else done)
                        _write(carry, take_in(steps.start([leaf.read(column, mask) for leaf in leaves]), done == 0))
                        for output, value in zip(outputs, steps.finish(_read(carry)), strict=True):
                            output.write(column, value, mask)
                    for cell, value in zip(cells, _read(carry), strict=True):
                        code.store(cell, value)

                code.sweep(left, right, lanes, step)

        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            corners = operands.locate(code, starts, table + 16 * row_words, outer_count, task // strips)
            left = task % strips * strip
            (scan_across if across else scan_along)(corners, left, emit.least(left + strip, width))
    return module
