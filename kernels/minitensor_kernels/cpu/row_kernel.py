"""The kernel that takes a row through all its folds and maps while it is in the cache.

Each depth of folds is one pass over the row, and a last pass stores its elements. Vectors run along the row, or else
across neighbouring rows. A costly value that several passes want is held on the stack.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import lines, maths, vectors
from minitensor_kernels.cpu.lines import SUM_LANES, Line, Span, Total
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value

_AHEAD = 256  # bytes, for rows that vectors cross. There are too many of those for the processor to follow


class Job(NamedTuple):
    """A kernel's key. A value is named by its instruction's place."""

    across: bool
    depth: int  # of the loops within a row, without the one that vectors run along
    operands: tuple[tuple[str, str, bool], ...]  # an access, and whether it varies within a row
    instructions: tuple[Any, ...]
    number_count: int
    sources: tuple[int, ...]  # for each leaf an operand's place, or ~n for fold n
    folds: tuple[tuple[str, int, int], ...]  # how it combines, its depth, and its term
    stores: tuple[tuple[int, int], ...]  # an operand and a value
    column_sums: tuple[int, ...]
    held: tuple[int, ...] = ()

    def varying(self) -> list[bool]:
        """For each value, whether it does within a row."""
        return lines.varying(
            self.instructions, lambda leaf: self.sources[leaf] >= 0 and self.operands[self.sources[leaf]][2]
        )

    def passes(self) -> list[list[int]]:
        """The values that each wants."""
        depths = sorted({depth for _, depth, _ in self.folds})
        last = [value for operand, value in self.stores if self.operands[operand][2]] + [*self.column_sums]
        return [*([term for _, own, term in self.folds if own == depth] for depth in depths), last]


def _needed(job: Job, wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """The values to evaluate, in order."""
    needed, known = set(wanted), set(known)
    for at in reversed(range(len(job.instructions))):
        function, _, *arguments = job.instructions[at]
        if at in needed and at not in known and function not in ("leaf", "number"):
            needed.update(arguments)
    return sorted(needed)


@functools.lru_cache(maxsize=256)
def worth_holding(job: Job) -> tuple[int, ...]:
    def is_costly(at: int) -> bool:
        function, _, *arguments = job.instructions[at]
        is_read = function == "leaf" and job.sources[arguments[0]] >= 0
        if not is_read:
            return function in maths.COSTLY
        # The elements of a row that vectors cross may lie so far apart that they drive each other out of the cache.
        return job.across or job.operands[job.sources[arguments[0]]][0] == "strided"

    varying, seen, held = job.varying(), set[int](), set[int]()
    for wanted in job.passes():
        again = {at for at in seen if varying[at] and is_costly(at)}
        needed = _needed(job, wanted, again)
        held.update(again.intersection(needed))
        seen.update(needed)
    return tuple(sorted(held))


class _Row:
    """Emits the work on one row, or on a vector of them."""

    def __init__(self, frame: "_Frame", places: Sequence[Value], rows: Span | None) -> None:
        self._frame, self._job, self._code, self._places, self._rows = frame, frame.job, frame.code, places, rows
        self._totals: dict[int, Value] = {}  # by fold
        self._steady: dict[int, Value] = {}  # the values that do not vary within the row
        self._held: set[int] = set()  # so far

    def _lines(self, places: Sequence[Value]) -> Callable[[int], Line]:
        return lambda at: Line(self._job.operands[at][:2], places[at], self._frame.vector_steps[at])

    def _evaluate(
        self, wanted: Iterable[int], values: dict[int, Value], line: Callable[[int], Line], span: Span
    ) -> None:
        job = self._job
        for at in _needed(job, wanted, values):
            function, dtype, *arguments = job.instructions[at]
            if at in values:
                continue
            if function == "leaf":
                source = job.sources[arguments[0]]
                values[at] = line(source).read(span) if source >= 0 else self._totals[~source]
            elif function == "number":
                values[at] = self._frame.numbers[arguments[0]].bits(dtype)
            elif function == "cast":
                values[at] = values[arguments[0]].to(dtype)
            else:
                values[at] = maths.call(function, *(values[place] for place in arguments))
        lines.report_faults(self._frame.fault, span.mask)

    def _settle(self, wanted: Iterable[int]) -> None:
        """Evaluate what these need that does not vary within the row."""
        varying = self._job.varying()
        steady = [at for at in _needed(self._job, wanted) if not varying[at]]
        self._evaluate(steady, self._steady, self._lines(self._places), self._rows or Span(self._code.value(0), 1))

    def _pass(self, wanted: Sequence[int], use: Callable[..., None], prefetches: bool) -> None:
        """`use(values, line, span, column)` gets each vector of the row."""
        code, frame = self._code, self._frame
        self._settle(wanted)
        turn, column = code.variable(0), code.variable(0)
        needed = [at for at in _needed(self._job, wanted, self._held) if at in self._job.held]

        def run(places: Sequence[Value], span: Span) -> None:
            line, values = self._lines(places), dict(self._steady)
            dtypes = {at: self._job.instructions[at][1] for at in needed}
            slots = {at: frame.holders[at] + turn.value * (SUM_LANES * ITEMSIZE[kind]) for at, kind in dtypes.items()}
            values |= {at: code.load(slots[at], dtypes[at], SUM_LANES) for at in needed if at in self._held}
            self._evaluate(wanted, values, line, span)
            for at in needed:
                if at not in self._held:
                    code.store(slots[at], values[at].splat(SUM_LANES))
            use(values, line, span, column.value + span.start)
            if prefetches:
                self._prefetch(line, span)
            turn.value += 1

        def nest(places: Sequence[Value], level: int) -> None:
            if level:
                size, *steps = frame.inner_loops[level - 1]
                with code.loop(0, size) as index:
                    nest([place + index * step for place, step in zip(places, steps, strict=True)], level - 1)
            elif self._rows:
                run(places, self._rows)
            else:
                lines.sweep(code.value(0), frame.width, SUM_LANES, lambda span: run(places, span))
                column.value += frame.width

        nest(self._places, self._job.depth)
        self._held.update(needed)

    def _prefetch(self, line: Callable[[int], Line], span: Span) -> None:
        """While one pass computes, what the next row's first will read, and what this row's last will write."""
        written = {operand for operand, _ in self._job.stores}
        for at, (_, _, varies) in enumerate(self._job.operands):
            if varies:
                ahead = _AHEAD if self._rows else 0 if at in written else self._frame.row_steps[at]
                line(at).prefetch(span, ahead, at in written)

    def _fold(self, folds: Sequence[int], terms: Sequence[int], prefetches: bool) -> None:
        job = self._job
        totals = [Total(self._code, job.folds[at][0], job.instructions[job.folds[at][2]][1], SUM_LANES) for at in folds]

        def take(values: dict[int, Value], line: object, span: Span, column: Value) -> None:
            for total, term in zip(totals, terms, strict=True):
                total.take(values[term], None if self._rows else span.mask)

        self._pass(terms, take, prefetches)
        for at, total in zip(folds, totals, strict=True):
            self._totals[at] = total.by_lane() if self._rows else total.of_all_lanes()

    def run(self, tables: Sequence[Value]) -> None:
        """`tables` has the address of each row of column sums."""
        job, code = self._job, self._code
        *folding, last = job.passes()
        for depth, terms in enumerate(folding):
            folds = [at for at, (_, own, _) in enumerate(job.folds) if own == depth]
            self._fold(folds, terms, prefetches=depth == len(folding) - 1 and bool(depth or last or self._rows))
        of_rows = [(operand, value) for operand, value in job.stores if not job.operands[operand][2]]
        self._settle([value for _, value in of_rows])

        def store(values: dict[int, Value], line: Callable[[int], Line], span: Span, column: Value) -> None:
            for operand, value in job.stores:
                if job.operands[operand][2]:
                    line(operand).write(span, values[value])
            for table, value in zip(tables, job.column_sums, strict=True):
                address = table + column * ITEMSIZE[values[value].dtype]
                code.store(
                    address, code.load(address, values[value].dtype, SUM_LANES, span.mask) + values[value], span.mask
                )

        if last:
            self._pass(last, store, prefetches=False)
        for operand, value in of_rows:
            if self._rows:
                self._lines(self._places)(operand).write(self._rows, self._steady[value])
            else:
                code.store(self._places[operand], self._steady[value])


class _Frame:
    """A kernel's arguments, and its room on the stack."""

    def __init__(self, job: Job, code: Code, args: Value) -> None:
        self.job, self.code, cursor = job, code, args

        def take(count: int) -> list[Value]:
            nonlocal cursor
            words, cursor = code.words(cursor, count), cursor + 8 * count
            return words

        self.fault, self.count, self.block_bits, turns, self.outer_count = take(5)
        self.numbers, self.tables, self.starts = (
            take(job.number_count),
            take(len(job.column_sums)),
            take(len(job.operands)),
        )
        self.width, *self.vector_steps = take(1 + len(job.operands))
        self.inner_loops = [take(1 + len(job.operands)) for _ in range(job.depth)]
        self.outer_table, self.row_steps = cursor, code.words(cursor + 8, len(job.operands))
        words = {at: turns * (SUM_LANES * ITEMSIZE[job.instructions[at][1]] // 8) for at in job.held}
        self.holders = {at: (code.stack(count + 8) + 63) & -64 for at, count in words.items()}


def build(*key: Any) -> ir.Module:
    module, job = ir.Module(), Job(*key)
    with vectors.kernel(module) as (code, (args, part, parts)):
        frame = _Frame(job, code, args)
        if job.across:
            first, last, left, right = lines.share(frame.count, frame.width, part, parts)
            with lines.stepping(frame.starts, frame.outer_table, frame.outer_count, first, last) as (_, places):
                lines.sweep(left, right, SUM_LANES, lambda rows: _Row(frame, places, rows).run([]))
            return module
        bits, length = frame.block_bits, frame.width
        for size, *_ in frame.inner_loops:
            length *= size
        blocks = ((frame.count - 1) >> bits) + 1
        first, last = blocks * part // parts, blocks * (part + 1) // parts
        dtypes = [job.instructions[value][1] for value in job.column_sums]
        for table, dtype in zip(frame.tables, dtypes, strict=True):
            zeros, line = code.value(0, dtype), Line(("consecutive", dtype), table, table)
            lines.sweep(first * length, last * length, SUM_LANES, lambda span: line.write(span, zeros))  # noqa: B023
        rows = first << bits, emit.least(last << bits, frame.count)
        with lines.stepping(frame.starts, frame.outer_table, frame.outer_count, *rows) as (row, places):
            tables = [x + (row >> bits) * length * ITEMSIZE[kind] for x, kind in zip(frame.tables, dtypes, strict=True)]
            _Row(frame, places, None).run(tables)
    return module
