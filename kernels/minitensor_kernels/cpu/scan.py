"""Running totals in one pass. A line is never cut, so no bit depends on the threads."""

import math
from collections.abc import Sequence

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.operands import Access, Line, accesses, start_of, steps_of
from minitensor_kernels.scanning import Formula, Scan, State, Steps

_LANES = 8  # the same on every processor, because the order of a sum depends on it
_STRIP = 1024  # the most lines in one task
_ROWS_AT_ONCE = 8  # elements that a line advances for each load and store of its state


def add_scan(plan: StagedPlan, scan: Scan, dim: int, reverse: bool) -> None:
    out, arrays = scan.outputs[0], [*scan.outputs, *scan.leaves]
    steps = [steps_of(x) for x in arrays]
    outer = layout.coalesce(out.shape, steps, [other for other in layout.memory_order(out.strides) if other != dim])
    along = out.shape[dim], tuple(step[dim] for step in steps)
    inner = outer.pop() if outer else (1, along[1])
    across = inner[0] > 1 and (inner[1][0] < along[1][0] or along[0] == 1)
    planes = math.prod(size for size, _ in outer)
    strip = min(_STRIP, layout.ceil_div(inner[0], layout.ceil_div(plan.threads * (1 if across else 8), planes)))
    strip = layout.round_up(strip, 2 * _LANES) if across else strip
    tasks = planes * layout.ceil_div(inner[0], strip)
    arguments = [tasks, strip, len(outer), *(word for words in scan.numbers for word in words), *map(start_of, arrays)]
    expressions = scan.formulas, tuple(map(len, scan.numbers)), accesses(arrays, (inner if across else along)[1])
    kernel = Kernel("cpu.scan", "build", (across, reverse, scan.dtypes, *expressions))
    work = out.numel * math.ceil(len(scan.formulas[1][0]) / 4)
    plan.add_stage(kernel, arguments + operands.table([*outer, inner, along]), work, tasks)


def _read(variables: Sequence[Variable]) -> State:
    return [variable.value for variable in variables]


def _write(variables: Sequence[Variable], state: State) -> None:
    for variable, value in zip(variables, state, strict=True):
        variable.value = value


def build(
    across: bool,
    reverse: bool,
    dtypes: tuple[str, ...],
    formulas: tuple[Formula, ...],
    number_counts: tuple[int, ...],
    accesses: tuple[Access, ...],
) -> ir.Module:
    """The vectors run `across` neighbouring lines, or else along one. `accesses` starts with the outputs."""
    module, row_words, output_count = ir.Module(), 1 + len(accesses), len(formulas[2][1])
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        tasks, strip, outer_count, *rest = code.words(args, 3 + sum(number_counts) + len(accesses))
        table, words = args + 8 * (3 + len(rest)), iter(rest)
        steps = Steps(formulas, [[next(words) for _ in range(count)] for count in number_counts], _LANES)
        starts, (length, *along_steps) = list(words), code.words(table, row_words)
        width, *inner_steps = code.words(table + 8 * row_words, row_words)
        strips, lane = (width + strip - 1) // strip, code.lane_numbers(_LANES)
        carry, state = ([code.variable(code.value(0, dtype).splat(_LANES)) for dtype in dtypes] for _ in range(2))
        kept = [code.stack(_STRIP) for _ in dtypes if across]  # the states of a strip

        def lines_at(corners: Sequence[Value], index: Value) -> tuple[list[Line], list[Line]]:
            moves, strides = (along_steps, inner_steps) if across else (inner_steps, along_steps)
            places = [corner + index * move for corner, move in zip(corners, moves, strict=True)]
            lines = [Line(*operand, _LANES) for operand in zip(accesses, places, strides, strict=True)]
            return lines[:output_count], lines[output_count:]

        def take_in(later: State, is_first: Value) -> State:
            _write(state, later)
            with code.when(~is_first):
                _write(state, steps.combine(_read(carry), later))
            return _read(state)

        def scan_along(corners: Sequence[Value], left: Value, right: Value) -> None:
            def turned(x: Value) -> Value:
                return x.shuffle(x, range(_LANES)[::-1]) if reverse else x

            def behind(x: Value, gap: int) -> Value:
                return x.shuffle(x, [(place - gap) % _LANES for place in range(_LANES)])

            with code.loop(left, right) as number:
                outputs, leaves = lines_at(corners, number)

                def step(done: Value, mask: Value | None) -> None:
                    index, mask = length - _LANES - done if reverse else done, None if mask is None else turned(mask)
                    own = [turned(x) for x in steps.start([leaf.read(index, mask) for leaf in leaves])]
                    totals = take_in(steps.among_lanes(own, lane, _LANES, behind), done == 0)
                    _write(carry, [x.shuffle(x, [_LANES - 1] * _LANES) for x in totals])
                    for output, value in zip(outputs, steps.finish(totals), strict=True):
                        output.write(index, turned(value), mask)

                code.sweep(code.value(0), length, _LANES, step)

        def scan_across(corners: Sequence[Value], left: Value, right: Value) -> None:
            with code.loop(0, length, _ROWS_AT_ONCE) as top:

                def step(column: Value, mask: Value | None) -> None:
                    cells = [room + (column - left) * 8 for room in kept]
                    _write(carry, [code.load(cell, dtype, _LANES) for cell, dtype in zip(cells, dtypes, strict=True)])
                    with code.loop(top, emit.least(top + _ROWS_AT_ONCE, length)) as done:
                        outputs, leaves = lines_at(corners, length - 1 - done if reverse else done)
                        _write(carry, take_in(steps.start([leaf.read(column, mask) for leaf in leaves]), done == 0))
                        for output, value in zip(outputs, steps.finish(_read(carry)), strict=True):
                            output.write(column, value, mask)
                    for cell, value in zip(cells, _read(carry), strict=True):
                        code.store(cell, value)

                code.sweep(left, right, _LANES, step)

        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            corners = operands.locate(code, starts, table + 16 * row_words, outer_count, task // strips)
            left = task % strips * strip
            (scan_across if across else scan_along)(corners, left, emit.least(left + strip, width))
    return module
