"""Sorts and selections. Elements become words for `radix`, whose low bits then say where each came from.

Many rows are shared among the threads. A long one takes its first digit in chunks, and then the buckets are shared.
The leading few of a row are found in one pass, which keeps only what beats the worst of the best so far.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import radix
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value, select
from minitensor_kernels.ordering import Ranking, element_of, sort_key

_MOST_ELEMENTS = 2**32 - 1  # in a row: two rounds of 32 bits then cover any key
_WORK = 16  # for each element that is sorted
_CHUNK = 1 << 14  # the least that one task takes of a long row
_BUCKETS = 1 << radix.DIGIT_BITS
_SIFTED = 32  # elements that are held against the worst at once

# What every kernel here takes first. `values` is 0 if they are not wanted.
_FIELDS = "sort x length largest first last index_bits indices values"


def add_rank(plan: StagedPlan, job: Ranking) -> None:
    (rows, length), kept = job.x.shape, job.indices.shape[1]
    if length > _MOST_ELEMENTS:
        raise RuntimeError(f"cannot sort a dimension of {length} elements; the limit is 2**32 - 1")
    room = max(2 * (job.first + kept), _SIFTED) + _SIFTED
    room = room if 4 * room <= length else length
    if room == length and length >= 2 * _CHUNK and rows < 2 * plan.threads > 2:
        for row in range(rows):
            indices, x = job.indices.slice(0, row, 1), job.x.slice(0, row, 1)
            with plan.scope():
                _add_long_row(
                    plan, job._replace(indices=indices, values=job.values and job.values.slice(0, row, 1), x=x)
                )
        return
    work = rows * (length + _WORK * room)
    parts = plan.parts_for(work, min(rows, plan.threads if room > _CHUNK else rows))
    size = layout.round_up(room * (1 if kept == length else 2), 8)  # whole rows are sorted where their indices go
    arguments = [*_arguments(job), rows, room, size, plan.temporary("int64", [parts, size]).address]
    plan.add_stage(Kernel("cpu.ranking", "build_rows", (job.x.dtype,)), arguments, work, parts)


def _arguments(job: Ranking) -> list[Any]:
    length, last = job.x.shape[1], job.first + job.indices.shape[1]
    ranks = [int(job.largest), job.first, last, length.bit_length()]
    outputs = [job.indices.address, job.values.address if job.values else 0]
    return [Kernel("cpu.radix", "build"), job.x.address, length, *ranks, *outputs]


def _add_long_row(plan: StagedPlan, job: Ranking) -> None:
    length = job.x.shape[1]
    chunks = min(length // _CHUNK, plan.threads)
    words = job.indices if job.indices.numel == length else plan.temporary("int64", [length])
    spare, extremes = plan.temporary("int64", [length]), plan.temporary("int64", [chunks, 2])
    counts, starts = (plan.temporary("uint32", [chunks, _BUCKETS]) for _ in range(2))
    arguments = [*_arguments(job), chunks, *(x.address for x in (words, spare, extremes, counts, starts))]
    for phase, tasks in (("measure", chunks), ("count", chunks), ("place", 1), ("deal", chunks), ("sort", _BUCKETS)):
        plan.add_stage(Kernel("cpu.ranking", "build_long_row", (job.x.dtype, phase)), arguments, _WORK * length, tasks)


class _Row:
    """A row of x in a kernel. A word has the top bits of `key - base << shift`."""

    def __init__(self, a: Any, dtype: str, number: Value | int = 0) -> None:
        self._a, self._code, self._dtype, self._size = a, a.x.code, dtype, ITEMSIZE[dtype]
        self._x, self._outputs_at = a.x + number * a.length * self._size, number * (a.last - a.first) - a.first
        self._index_bits = a.index_bits.to("uint64")
        self._index_mask = (self._code.value(1, "uint64") << self._index_bits) - 1
        self._base, self._shift = (self._code.value(x, "uint64") for x in (0, 64 - 8 * self._size))

    def keys(self, index: Value, lanes: int = 1, mask: Value | None = None) -> Value:
        return sort_key(self._code.load(self._x + index * self._size, self._dtype, lanes, mask), self._a.largest)

    def extremes(self, start: Value, stop: Value) -> tuple[Value, Value]:
        return radix.extremes(start, stop, lambda index, mask: self.keys(index, radix.LANES, mask).to("uint64"))

    def narrow_to(self, low: Value, high: Value) -> None:
        """Spend no bits on what all keys have in common."""
        self._base, self._shift = low, radix.leading_zeros((high - low) | 1)

    def _spread(self, keys: Value) -> Value:
        return keys.to("uint64") - self._base << self._shift

    def word(self, keys: Value, index: Value) -> Value:
        return self._spread(keys) & ~self._index_mask | index.to("uint64")

    def index_in(self, address: Value) -> Value:
        return (self._code.load(address, "uint64") & self._index_mask).to("int64")

    def pack(self, words: Value, start: Value, stop: Value) -> None:
        def step(index: Value, mask: Value | None) -> None:
            indices = index + self._code.lane_numbers(radix.LANES)
            self._code.store(words + index * 8, self.word(self.keys(index, radix.LANES, mask), indices), mask)

        self._code.sweep(start, stop, radix.LANES, step)

    def sort(self, words: Value, spare: Value, count: Value, first: Value, last: Value) -> None:
        """Put the words of these ranks in their places. Ties in keys that were cut short are settled by the rest."""
        code, a = self._code, self._a
        code.call(a.sort, words, spare, count, first, last, a.index_bits, result=None)
        if self._size < 8:
            return

        def top(place: Value) -> Value:
            return code.load(words + emit.least(emit.greatest(place, 0), count - 1) * 8, "uint64") & ~self._index_mask

        def has_ties() -> Value:
            found = code.variable(code.value(False, "bool").splat(radix.LANES))

            def step(place: Value, mask: Value | None) -> None:
                ours, next_ones = (code.load(words + (place + at) * 8, "uint64", radix.LANES, mask) for at in (0, 1))
                is_tied = (ours ^ next_ones) <= self._index_mask
                found.value |= is_tied if mask is None else is_tied & mask

            code.sweep(emit.greatest(first - 1, 0), emit.least(last, count - 1), radix.LANES, step)
            return found.value.as_bits() != 0

        start = code.variable(emit.greatest(first, 0))
        with code.when(self._shift < self._index_bits), code.when(has_ties()):
            with code.as_long_as(lambda: (start.value > 0) & (top(start.value - 1) == top(start.value))):
                start.value -= 1
            with code.as_long_as(lambda: start.value < emit.least(last, count)):
                at, shared, end = start.value, top(start.value), code.variable(start.value + 1)
                with code.as_long_as(lambda: (end.value < count) & (top(end.value) == shared)):
                    end.value += 1
                run, size = words + at * 8, end.value - at
                with code.when(size > 1):
                    with code.loop(run, run + size * 8, 8) as word:
                        rest = self._spread(self.keys(self.index_in(word))) & self._index_mask
                        code.store(word, rest << self._index_bits | self.index_in(word).to("uint64"))
                    code.call(a.sort, run, spare, size, first - at, last - at, a.index_bits, result=None)
                    with code.loop(run, run + size * 8, 8) as word:
                        code.store(word, shared | self.index_in(word).to("uint64"))
                start.value = end.value

    def unpack(self, words: Value, first: Value, last: Value) -> None:
        """A value is made from its key if it can be, as x is read out of order."""
        code, a = self._code, self._a

        def step(rank: Value, mask: Value | None) -> None:
            word, place = code.load(words + rank * 8, "uint64", radix.LANES, mask), self._outputs_at + rank
            index = (word & self._index_mask).to("int64")
            code.store(a.indices + place * 8, index, mask)
            with code.when(a.values != 0):
                made, is_certain = element_of((word >> self._shift) + self._base, a.largest, self._dtype)
                unknown, value = ~is_certain | (self._shift < self._index_bits), code.variable(made)
                unknown = unknown if mask is None else unknown & mask
                with code.when(unknown.as_bits() != 0):
                    read = code.load(self._x + select(unknown, index, 0) * self._size, made.dtype, radix.LANES)
                    value.value = select(unknown, read, made)
                code.store(a.values + place * self._size, value.value, mask)

        code.sweep(first, last, radix.LANES, step)


@contextmanager
def _kernel(module: ir.Module, more_fields: str) -> Iterator[tuple[Code, Any]]:
    names = f"{_FIELDS} {more_fields}".split()
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        yield (
            code,
            SimpleNamespace(**dict(zip(names, code.words(args, len(names)), strict=True)), part=part, parts=parts),
        )


def _share(a: Any, count: Value) -> tuple[Value, Value]:
    return count * a.part // a.parts, count * (a.part + 1) // a.parts


def build_rows(dtype: str) -> ir.Module:
    """With `room` for fewer words than a row has, the best are sorted out whenever it fills up."""
    module = ir.Module()
    with _kernel(module, "rows room size workspace") as (code, a), code.loop(*_share(a, a.rows)) as number:
        row, zero, spare = _Row(a, dtype, number), code.value(0), a.workspace + a.part * a.size * 8
        words = select(a.last - a.first == a.length, a.indices + number * a.length * 8, spare + a.room * 8)
        if ITEMSIZE[dtype] == 8:
            row.narrow_to(*row.extremes(zero, a.length))
        row.pack(words, zero, a.room)
        count, seen = code.variable(a.room), code.variable(a.room)
        with code.as_long_as(lambda: count.value > 0):
            row.sort(words, spare, count.value, select(a.room < a.length, zero, a.first), a.last)
            count.value = select(seen.value < a.length, a.last, 0)
            worst = row.keys(row.index_in(words + (a.last - 1) * 8))
            with code.as_long_as(lambda: (seen.value < a.length) & (count.value + _SIFTED <= a.room)):
                start = emit.least(seen.value, a.length - _SIFTED)  # the last vector overlaps the one before
                better = code.variable((row.keys(start, _SIFTED) < worst).as_bits() >> seen.value - start)
                with code.as_long_as(lambda: better.value != 0):
                    index = seen.value + code.call("llvm.cttz.i64", better.value, code.value(True, "bool"))
                    code.store(words + count.value * 8, row.word(row.keys(index), index))
                    count.value += 1
                    better.value &= better.value - 1
                seen.value += _SIFTED
        row.unpack(words, a.first, a.last)
    return module


def build_long_row(dtype: str, phase: str) -> ir.Module:
    module = ir.Module()
    with _kernel(module, "chunks words spare extremes counts starts") as (code, a):
        row, buckets = _Row(a, dtype), code.value(_BUCKETS)
        if phase in ("count", "sort"):
            ends = radix.extremes(
                code.value(0),
                2 * a.chunks,
                lambda at, mask: code.load(a.extremes + at * 8, "uint64", radix.LANES, mask),
            )
            row.narrow_to(*ends)
        if phase == "place":
            total = code.variable(0, "uint32")
            with code.loop(0, buckets) as bucket, code.loop(bucket * 4, a.chunks * _BUCKETS * 4, _BUCKETS * 4) as at:
                code.store(a.starts + at, total.value)
                total.value += code.load(a.counts + at, "uint32")
        elif phase == "sort":
            _sort_buckets(code, a, row)
        else:
            with code.loop(*_share(a, a.chunks)) as chunk:
                start, stop = a.length * chunk // a.chunks, a.length * (chunk + 1) // a.chunks
                if phase == "measure":
                    for place, end in enumerate(row.extremes(start, stop)):
                        code.store(a.extremes + (2 * chunk + place) * 8, end)
                elif phase == "count":
                    row.pack(a.spare, start, stop)
                    radix.count_digits(a.spare, start, stop, _first_digit, a.counts + chunk * _BUCKETS * 4, buckets)
                else:
                    radix.deal(a.spare, start, stop, _first_digit, a.starts + chunk * _BUCKETS * 4, a.words)
    return module


def _first_digit(word: Value) -> Value:
    return word >> 64 - radix.DIGIT_BITS


def _sort_buckets(code: Code, a: Any, row: _Row) -> None:
    """A part takes the buckets that start in its share of the row. Dealing has left their ends with the last chunk."""
    (low, high), start, spare = _share(a, a.length), code.variable(0), code.variable(0)
    with code.loop(0, _BUCKETS) as bucket:
        at, end = start.value, code.load(a.starts + ((a.chunks - 1) * _BUCKETS + bucket) * 4, "uint32").to("int64")
        first, last = emit.greatest(at, a.first), emit.least(end, a.last)
        with code.when((at >= low) & (at < high) & (first < last)):
            spare.value = select(
                spare.value == 0, a.spare + at * 8, spare.value
            )  # the same for all, so it stays cached
            row.sort(a.words + at * 8, spare.value, end - at, first - at, last - at)
            row.unpack(a.words, first, last)
        start.value = end
