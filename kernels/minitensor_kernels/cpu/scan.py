"""Running totals in one pass. A line is never cut, so no bit depends on the threads.

Vectors run `across` lines that lie side by side, each lane through its own. Otherwise they run `along` a line, and
their lanes are scanned among themselves.
"""

import itertools
import math
from collections.abc import Sequence

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import maths, operands, vectors
from minitensor_kernels.cpu.stage import GRAIN, StagedPlan
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import Access, Line, accesses, start_of, steps_of
from minitensor_kernels.scanning import Formula, Scan, State, States, Steps, chosen

# By the least length of the vectorised loop: a vector's lanes, and how many neighbours along a line each lane takes.
# They are the same on every processor, because the order of a sum depends on them.
_VECTORS = {128: (16, 4), 9: (16, 1), 5: (8, 1), 0: (4, 1)}
_STRIP = 1024  # the most lines in one task
_ROWS_AT_ONCE = 8  # elements that a line advances for each load and store of its state


def add_scan(plan: StagedPlan, scan: Scan, dim: int, reverse: bool, needed: Buffer | None) -> None:
    out, leaves = scan.outputs[0], scan.leaves
    if out.numel > GRAIN:  # a map gathers, or transposes, more quickly
        last = max(range(len(out.shape)), key=lambda other: (out.shape[other] > 1, -out.strides[other]))
        leaves = [plan.compute(x, x.shape) if isinstance(x, Buffer) and x.strides[last] > 1 else x for x in leaves]
    arrays = [*scan.outputs, *leaves]
    steps = [steps_of(x) for x in arrays]
    outer = layout.coalesce(out.shape, steps, [other for other in layout.memory_order(out.strides) if other != dim])
    length, along = out.shape[dim], tuple(step[dim] for step in steps)
    width, inner = outer.pop() if outer else (1, along)
    planes = math.prod(size for size, _ in outer)
    strip = min(_STRIP, layout.ceil_div(width, layout.ceil_div(plan.threads, planes)))
    if width > 1 and (inner[0] < along[0] or length == 1):
        way, lanes, depth = "across", _vector_for(width)[0], 1
        strip = layout.round_up(strip, lanes)
    else:
        way, (lanes, depth), strip = "along", _vector_for(length), layout.ceil_div(strip, 8)
    tasks = planes * layout.ceil_div(width, strip)
    arguments = [needed.address if needed else 0, tasks, strip, len(outer)]
    arguments += [*(word for words in scan.numbers for word in words), *map(start_of, arrays)]
    arguments += operands.table([*outer, (width, inner), (length, along)])
    expressions = scan.formulas, tuple(map(len, scan.numbers)), accesses(arrays, inner if way == "across" else along)
    kernel = Kernel("cpu.scan", "build", (way, lanes, depth, reverse, scan.dtypes, *expressions))
    plan.add_stage(kernel, arguments, out.numel * math.ceil(len(scan.formulas[1][0]) / 4), tasks)


def _vector_for(length: int) -> tuple[int, int]:
    return next(form for least, form in _VECTORS.items() if length >= least)


def build(
    way: str,
    lanes: int,
    depth: int,
    reverse: bool,
    dtypes: tuple[str, ...],
    formulas: tuple[Formula, ...],
    number_counts: tuple[int, ...],
    accesses: tuple[Access, ...],
) -> ir.Module:
    """`accesses` describes the outputs, and then the leaves."""
    module, row_words = ir.Module(), 1 + len(accesses)
    with vectors.kernel(module) as (code, (args, part, parts)):
        needed, tasks, strip, outer_count, *rest = code.words(args, 4 + sum(number_counts) + len(accesses))
        with code.when(needed != 0), code.when(~code.load(needed, "bool")):
            code.builder.ret_void()
        table, words = args + 8 * (4 + len(rest)), iter(rest)
        steps = Steps(maths.evaluate, formulas, [[next(words) for _ in range(count)] for count in number_counts], lanes)
        walk = _Walk(table, steps, accesses, len(formulas[2][1]), dtypes, lanes, depth, reverse)
        strips = (walk.width + strip - 1) // strip
        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            corners = operands.locate(code, list(words), table + 16 * row_words, outer_count, task // strips)
            left = task % strips * strip
            getattr(walk, way)(corners, left, emit.least(left + strip, walk.width))
    return module


class _Walk:
    """The two ways through the lines from `left` up to `right` of a plane, whose operands start at `corners`."""

    def __init__(
        self,
        table: Value,
        steps: Steps,
        accesses: Sequence[Access],
        output_count: int,
        dtypes: Sequence[str],
        lanes: int,
        depth: int,
        reverse: bool,
    ) -> None:
        self._code, self._steps, self._accesses, self._output_count = table.code, steps, accesses, output_count
        self._dtypes, self._lanes, self._depth, self._reverse = dtypes, lanes, depth, reverse
        self._length, *self._along = self._code.words(table, 1 + len(accesses))
        self.width, *self._inner = self._code.words(table + 8 * (1 + len(accesses)), 1 + len(accesses))
        self._carry = States([self._code.value(0, dtype).splat(lanes) for dtype in dtypes])
        self._rooms = [self._code.stack(_STRIP) for _ in dtypes]  # the states of a strip

    def _lines(self, places: Sequence[Value], strides: Sequence[Value], lanes: int) -> tuple[list[Line], list[Line]]:
        lines = [Line(*operand, lanes) for operand in zip(self._accesses, places, strides, strict=True)]
        return lines[: self._output_count], lines[self._output_count :]

    def _stretch(self, done: Value, mask: Value | None, size: int) -> tuple[Value, Value | None]:
        """Where the next elements of a line start in memory, and which of them there are."""
        if not self._reverse:
            return done, mask
        return self._length - size - done, None if mask is None else mask.shuffle(mask, range(size)[::-1])

    def _take_in(self, later: State, done: Value) -> State:
        totals = States(later)
        with self._code.when(done > 0):
            totals.value = self._steps.combine(self._carry.value, later)
        return totals.value

    def across(self, corners: Sequence[Value], left: Value, right: Value) -> None:
        code, lanes = self._code, self._lanes
        with code.loop(0, self._length, _ROWS_AT_ONCE) as top:

            def step(column: Value, mask: Value | None) -> None:
                cells = [
                    (room + (column - left) * 8, dtype) for room, dtype in zip(self._rooms, self._dtypes, strict=True)
                ]
                self._carry.value = [code.load(*cell, lanes) for cell in cells]
                with code.loop(top, emit.least(top + _ROWS_AT_ONCE, self._length)) as done:
                    row = self._stretch(done, None, 1)[0]
                    places = [at + row * move for at, move in zip(corners, self._along, strict=True)]
                    outputs, leaves = self._lines(places, self._inner, lanes)
                    own = self._steps.start([leaf.read(column, mask) for leaf in leaves])
                    self._carry.value = self._take_in(own, done)
                    values = self._steps.finish(self._carry.value)
                    for output, value in zip(outputs, values, strict=True):
                        output.write(column, value, mask)
                for (cell, _), value in zip(cells, self._carry.value, strict=True):
                    code.store(cell, value)

            code.sweep(left, right, lanes, step)

    def along(self, corners: Sequence[Value], left: Value, right: Value) -> None:
        code, steps, lanes, depth, size = self._code, self._steps, self._lanes, self._depth, self._lanes * self._depth
        order, lane = range(size)[:: -1 if self._reverse else 1], code.lane_numbers(lanes)
        woven = [place % depth * lanes + place // depth for place in order]

        def before_run(x: Value, length: int) -> Value:
            return x.shuffle(x, [place & -2 * length | length - 1 for place in range(lanes)])

        with code.loop(left, right) as number:
            places = [at + number * move for at, move in zip(corners, self._inner, strict=True)]
            outputs, leaves = self._lines(places, self._along, size)

            def step(done: Value, mask: Value | None) -> None:
                index, mask = self._stretch(done, mask, size)
                read = [leaf.read(index, mask).splat(size) for leaf in leaves]
                rows = (steps.start([x.shuffle(x, order[row::depth]) for x in read]) for row in range(depth))
                *partials, own = itertools.accumulate(rows, steps.combine)
                totals = self._take_in(steps.among_lanes(own, lane, lanes, before_run), done)
                pairs = zip(self._carry.value, totals, strict=True)
                before = [old.shuffle(new, range(lanes - 1, 2 * lanes - 1)) for old, new in pairs]
                self._carry.value = [x.shuffle(x, [lanes - 1] * lanes) for x in totals]
                states = [chosen(lane + done > 0, steps.combine(before, x), x) for x in partials]
                for output, *values in zip(outputs, *map(steps.finish, [*states, totals]), strict=True):
                    joined = vectors.joined(values)
                    output.write(index, joined.shuffle(joined, woven), mask)

            code.sweep(code.value(0), self._length, size, step)
