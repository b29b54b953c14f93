"""What the loops of maps, folds and rows share: stepping through lines of elements, and through each by vectors."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from minitensor_kernels import emit, scalar
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.dtypes import ITEMSIZE, is_float
from minitensor_kernels.emit import Code, Value, select
from minitensor_kernels.expression import Buffer, Instruction, Strided
from minitensor_kernels.operands import Access, identity

SUM_LANES = 16  # the same on every processor, because the order of a sum depends on it
_KINDS = {0: "uniform", 1: "consecutive", 2: "alternate", -1: "reversed"}  # by the step in elements


def accesses(operands: Sequence[Strided], steps: Sequence[int]) -> tuple[Access, ...]:
    return tuple(
        (_KINDS.get(step // x.itemsize, "strided") if isinstance(x, Buffer) else "position", x.dtype)
        for x, step in zip(operands, steps, strict=True)
    )


def are_regular(accesses: Sequence[Access]) -> bool:
    """Whether each moves whole vectors. A "streamed" output is consecutive and aligned, and passes by the cache."""
    return all(kind in ("consecutive", "reversed", "streamed", "uniform") for kind, _ in accesses)


def varying(instructions: Sequence[tuple], varies: Callable[[int], bool]) -> list[bool]:
    """For each instruction, whether it depends on a leaf that `varies`."""
    found: list[bool] = []
    for function, _, *arguments in instructions:
        if function in ("leaf", "number"):
            found.append(function == "leaf" and varies(arguments[0]))
        else:
            found.append(any(found[place] for place in arguments))
    return found


def widest(instructions: Sequence[Instruction]) -> int:
    """The largest item size among the values that differ from element to element."""
    kinds = (str(x[1]) for x, varies in zip(instructions, varying(instructions, lambda _: True), strict=True) if varies)
    return max((max(ITEMSIZE[kind], 4 * is_float(kind)) for kind in kinds), default=4)


def lanes_for(itemsize: int) -> int:
    return target.host().vector_bytes // min(itemsize, 4)


class Span(NamedTuple):
    """The elements that one vector takes: `lanes` from `start`, or else so many `taken` as `mask` marks."""

    start: Value
    lanes: int
    taken: Value | None = None
    mask: Value | None = None


def sweep(start: Value, stop: Value, lanes: int, body: Callable[[Span], None], together: int = 1) -> None:
    """Emit `body` for whole vectors, so many `together` that one hides another's latency, and again for the rest."""
    code, wide = start.code, lanes * together
    tail = stop - ((stop - start) & (wide - 1))
    with code.loop(start, tail, wide) as index:
        body(Span(index, wide))
    with code.loop(tail, stop, lanes) as index:
        body(Span(index, lanes, emit.least(stop - index, lanes), code.first_lanes(stop - index, lanes)))


class Line:
    """An operand along the vectorised loop. Strided elements move one by one, which is quicker than a gather."""

    def __init__(self, access: Access, start: Value, step: Value) -> None:
        self._kind, self._dtype = access
        self._stored = "uint8" if self._dtype == "bool" else self._dtype
        self._code, self._start, self._item = start.code, start, ITEMSIZE[self._dtype]
        steps = {kind: times * self._item for times, kind in (*_KINDS.items(), (1, "streamed"))}
        self._step = self._code.value(steps.get(self._kind, step))
        self._uniform = self._code.load(start, self._dtype) if self._kind == "uniform" else None

    def _gathers(self, span: Span) -> bool:
        """For the last vector, one instruction is nearly as quick, and far quicker to compile."""
        return span.mask is not None and self._item >= 4 and vectors.has("avx512f")

    def _each(self, span: Span) -> list[Value]:
        """An address for each lane. Those past the end repeat the last."""
        first, last = self._start + span.start * self._step, None if span.taken is None else span.taken - 1
        return [first + self._step * (at if last is None else emit.least(last, at)) for at in range(span.lanes)]

    def read(self, span: Span) -> Value:
        code, lanes, first = self._code, span.lanes, self._start + span.start * self._step
        if self._uniform is not None:
            return self._uniform
        if self._kind == "position":
            return first + code.lane_numbers(lanes) * self._step
        if self._kind == "consecutive":
            value = code.load(first, self._stored, lanes, span.mask)
        elif self._kind == "reversed":
            mask = None if span.mask is None else _reversed(span.mask)
            value = _reversed(code.load(first - (lanes - 1) * self._item, self._stored, lanes, mask))
        elif self._kind == "alternate" and span.mask is None:
            low, high = (code.load(first + at * self._item, self._stored, lanes) for at in (0, lanes - 1))
            value = low.shuffle(high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])
        elif self._gathers(span):
            value = code.load(first + code.lane_numbers(lanes) * self._step, self._stored, lanes, span.mask)
        else:
            vector = ir.Constant(emit.ir_type(self._stored, lanes), ir.Undefined)
            for lane, address in enumerate(self._each(span)):
                vector = code.builder.insert_element(vector, code.load(address, self._stored).ir, code.value(lane).ir)
            value = Value(code, vector, self._stored, lanes)
        return value.to(self._dtype)

    def write(self, span: Span, value: Value) -> None:
        value = value.splat(span.lanes).to(self._stored)
        code, first = self._code, self._start + span.start * self._step
        if self._kind == "streamed" and span.mask is None and span.lanes * self._item >= 16:
            store = code.builder.store(value.ir, code.pointer(first, value.ir.type), align=16)
            store.set_metadata("nontemporal", code.builder.module.add_metadata([emit.ir_type("int32")(1)]))
        elif self._kind in ("consecutive", "streamed"):
            code.store(first, value, span.mask)
        elif self._kind == "alternate" and vectors.has("avx512bw"):
            twice = [lane // 2 for lane in range(2 * span.lanes)]
            mask = (code.lane_numbers(2 * span.lanes, "int32") & 1) == 0
            mask = mask if span.mask is None else mask & span.mask.shuffle(span.mask, twice)
            code.store(first, value.shuffle(value, twice), mask)
        elif self._gathers(span):
            code.store(first + code.lane_numbers(span.lanes) * self._step, value, span.mask)
        else:
            for lane, address in reversed([*enumerate(self._each(span))]):  # so that the last element's own lane stays
                code.store(address, value.shuffle(value, [lane]))

    def prefetch(self, span: Span, ahead: Value | int, write: bool = False) -> None:
        """The bytes that lie so far `ahead` of a span."""
        if self._kind == "consecutive" and span.mask is None:
            for offset in range(0, span.lanes * self._item, 64):
                self._code.prefetch(self._start + span.start * self._item + ahead + offset, write=write)


def _reversed(x: Value) -> Value:
    return x.shuffle(x, range(x.lanes - 1, -1, -1))


def report_faults(fault: Value, mask: Value | None) -> None:
    """Of the functions that have been evaluated since the last report."""
    code = fault.code
    if code.faults:
        bad = reduce(operator.or_, code.faults)
        with code.when((bad if mask is None else bad & mask).fold(operator.or_)):
            code.store(fault, 1)
            code.store(fault + 8, 0)
        code.faults.clear()


class Total:
    """A fold in each lane. An extreme of floats keeps its NaN apart, which takes that test out of the loop's chain."""

    def __init__(self, code: Code, combine: str, dtype: str, lanes: int) -> None:
        self._combine, self._neutral = combine, code.value(identity(combine, dtype), dtype).splat(lanes)
        self._total = code.variable(self._neutral)
        self._nan = code.variable(self._neutral) if is_float(dtype) and combine in ("maximum", "minimum") else None

    def _joined(self, term: Value, total: Value) -> Value:
        if self._nan is None:
            return scalar.FUNCTIONS[self._combine](total, term)
        return select(term > total if self._combine == "maximum" else term < total, term, total)

    def resume(self, totals: Value) -> None:
        """From what `by_lane` gave."""
        self._total.value = totals
        if self._nan is not None:
            self._nan.value = totals

    def take(self, term: Value, mask: Value | None = None) -> None:
        term = term if mask is None else select(mask, term, self._neutral)
        self._total.value = self._joined(term, self._total.value)
        if self._nan is not None:
            self._nan.value = select(term != term, term, self._nan.value)

    def by_lane(self) -> Value:
        if self._nan is None:
            return self._total.value
        return select(self._nan.value != self._nan.value, self._nan.value, self._total.value)

    def of_all_lanes(self) -> Value:
        total = self._total.value.fold(self._joined)
        if self._nan is None:
            return total
        return select((self._nan.value != self._nan.value).fold(operator.or_), float("nan"), total)


def share(lines: Value, width: Value, part: Value, parts: Value, few: int = 8) -> tuple[Value, Value, Value, Value]:
    """A part's first and last lines and columns. With under `few` lines for each part, each has some of all.

    Those meet at multiples of 64 elements, so that two threads rarely write one cache line.
    """
    is_few, each = (lines < few * parts) & (width > lines), (width // parts + 64) & -64
    first, last = select(is_few, 0, lines * part // parts), select(is_few, lines, lines * (part + 1) // parts)
    left, right = (emit.least(each * at, width) for at in (part, part + 1))
    return first, last, select(is_few, left, 0), select(is_few, right, width)


@contextmanager
def stepping(
    starts: Sequence[Value], table: Value, loop_count: Value, first: Value, last: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """Gives each step's number, and where the operands stand, through a table of one or more loops.

    Only the first step takes divisions. A kernel may run this once, since it takes room on the stack.
    """
    code, words = table.code, 1 + len(starts)
    places, rest, counters = [code.variable(x) for x in starts], code.variable(first), code.stack(loop_count)

    def move(steps: Sequence[Value], times: Value | int) -> None:
        for place, step in zip(places, steps, strict=True):
            place.value += step * times

    with code.loop(0, loop_count) as level:
        size, *steps = code.words(table + level * (8 * words), words)
        code.store(counters + 8 * level, rest.value % size)
        move(steps, rest.value % size)
        rest.value //= size
    inner_size, *inner_steps = code.words(table, words)
    done, end = code.variable(first), code.variable(first - code.load(counters) + inner_size)
    with code.as_long_as(lambda: done.value < last):
        with code.loop(done.value, emit.least(end.value, last)) as number:
            yield number, [place.value for place in places]
            move(inner_steps, 1)
        move(inner_steps, -inner_size)
        done.value, end.value = end.value, end.value + inner_size
        carried = code.variable(1)
        with code.as_long_as(lambda: carried.value < loop_count):
            size, *steps = code.words(table + carried.value * (8 * words), words)
            counter = code.load(counters + 8 * carried.value) + 1
            code.store(counters + 8 * carried.value, select(counter == size, 0, counter))
            move(steps, select(counter == size, 1 - size, 1))
            carried.value = select(counter == size, carried.value + 1, loop_count)
