"""Attention for decoding, where a few queries read many keys, and memory sets the pace.

A task reads a share of one head's keys and values once, for all the queries of all the heads that share them. Here a
vector holds neighbouring keys. If a head has several shares, a second kernel merges them in order.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit, transcendental
from minitensor_kernels.cpu.attention import softmax
from minitensor_kernels.cpu.attention.arguments import Block, Matrix, Reader
from minitensor_kernels.cpu.attention.blocks import WORD, lanes
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.emit import Code, Value

STEP = 32  # keys that stay in the first-level cache while each query reads them
TERMS = 2  # a share's peak and total, which follow its sums
_FAINT = -1e37  # programs hide a key by adding the least float, which is as good as -inf beside any greater bias


class Scratch(NamedTuple):
    queries: Any
    stream: Any  # a step of the keys or the values, unless they can be read where they lie
    scores: Any
    biases: Any


def _sums_of_each(vectors: Sequence[Value]) -> Value:
    """A vector of the sums of as many vectors as it has lanes. Each level adds neighbouring runs of lanes."""
    count, run = len(vectors), 1
    while run < count:
        low = [lane + count - run if lane & run else lane for lane in range(count)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, low) + a.shuffle(b, [lane + run for lane in low]) for a, b in pairs]
        run *= 2
    return vectors[0]


class Matrices(NamedTuple):
    q: Any
    k: Any
    v: Any
    mask: Any
    out: Any
    log_sums: Any


class _Kernel:
    def __init__(self, code: Code, args: Value, part: Value) -> None:
        self._code, self._reader = code, Reader(code, args, part)
        self._job, self._shares = self._reader.job, self._reader.read(Block)
        self._scratch, self._rows = self._reader.read_blocks(Scratch), self._job.members * self._job.queries
        self._reader.read_matrices(len(Matrices._fields))

    def _at_head(self, head: Value) -> Matrices:
        return Matrices(*self._reader.at_head(head))

    def make_shares(self, is_masked: bool) -> None:
        code, job, scratch = self._code, self._job, self._scratch
        with self._reader.each_task() as task:
            first, share = task // job.splits * job.members, self._shares.at(task * self._rows)
            end = self._keys_in_sight(first) if is_masked else job.keys
            length = (end + job.splits * STEP - 1) // (job.splits * STEP) * STEP
            left = task % job.splits * length
            count = emit.greatest(emit.least(end - left, length), 0)

            with code.loop(0, job.members) as member:
                self._at_head(first + member).q.copy(scratch.queries.at(member * job.queries), job.queries, job.width)
            _, k, v, *_ = self._at_head(first)
            with self._each_step(k.at(left), count, job.width) as (start, size, keys):
                self._multiply(scratch.scores.at(0, start), keys, size)
            with self._each_row(first) as (row, mask):
                if is_masked:
                    mask.at(0, left).copy(scratch.biases, 1, count)
                self._weigh(scratch.scores.at(row), count, is_masked, share.at(row + 1, -TERMS).address, share.at(row))
            with self._each_step(v.at(left), count, job.value_width) as (start, size, values):
                job.product(share, scratch.scores.at(0, start), values, (self._rows, job.value_width, size), adds=1)
            with code.when(job.splits == 1):
                self._merge(task)

    def merge_shares(self) -> None:
        with self._reader.each_task(self._job.tasks // self._job.splits) as owner:
            self._merge(owner)

    @contextmanager
    def _each_row(self, first: Value) -> Iterator[tuple[Value, Matrix]]:
        """A row is a query of a head. It comes with its row of the mask."""
        code, job = self._code, self._job
        with code.loop(0, job.members) as member:
            mask = self._at_head(first + member).mask
            with code.loop(0, job.queries) as query:
                yield member * job.queries + query, mask.at(query)

    def _keys_in_sight(self, first: Value) -> Value:
        """The number of keys before a tail that no row can see, such as the unused part of a cache."""
        code, keys, biases = self._code, self._job.keys, self._scratch.biases
        end, scanned = code.variable(0), code.variable(0)
        with self._each_row(first) as (_, mask), code.when(mask.address != scanned.value):
            scanned.value = mask.address
            mask.copy(biases, 1, keys)
            left, seen = code.variable((keys - 1) & -lanes()), code.variable(0, "int32")
            with code.as_long_as(lambda: (left.value >= 0) & (seen.value == 0)):
                in_sight = ~(biases.read(0, left.value) < _FAINT) & code.first_lanes(keys - left.value, lanes())
                with code.when(in_sight.fold(Value.__or__)):
                    seen.value = emit.select(in_sight, code.lane_numbers(lanes(), "int32") + 1, 0).fold(emit.greatest)
                left.value -= lanes()
            own = emit.select(seen.value == 0, keys, left.value + lanes() + seen.value.to("int64"))
            end.value = emit.greatest(end.value, own)
        return end.value

    @contextmanager
    def _each_step(self, x: Matrix, count: Value, width: Value) -> Iterator[tuple[Value, Value, Block]]:
        """Rows of float32, in whole vectors both ways. `along` is zero for a matrix that lies so already."""
        code, stream = self._code, self._scratch.stream
        with code.loop(0, count, STEP) as start:
            size = emit.least(count - start, STEP)
            is_copied = (x.along != 0) | (size & (lanes() - 1) != 0)
            with code.when(is_copied):
                x.at(start).copy(stream, size, width)
                stream.clear(size, (size + (lanes() - 1)) & -lanes())
            fields = zip(stream, x.at(start)[:2], strict=True)
            yield start, size, Block(*(emit.select(is_copied, copied, direct) for copied, direct in fields))

    def _multiply(self, scores: Block, keys: Block, size: Value) -> None:
        code = self._code
        with code.loop(0, size, lanes()) as left, code.loop(0, self._rows) as row:
            sums = [code.variable(code.value(0, "float32").splat(lanes())) for _ in range(lanes())]
            with code.loop(0, self._job.width, lanes()) as column:
                query = self._scratch.queries.read(row, column)
                for key, total in enumerate(sums):
                    total.value = code.intrinsic("fmuladd", query, keys.read(left + key, column), total.value)
            scores.write(row, left, _sums_of_each([total.value for total in sums]))

    def _weigh(self, scores: Block, count: Value, is_masked: bool, terms: Value, sums: Block) -> None:
        """Turn a row's products into weights against their own peak, and start its part of the share."""
        code, scale = self._code, softmax.as_float(self._job.scale)
        highest, total = (code.variable(code.value(x, "float32").splat(lanes())) for x in (-math.inf, 0))
        with code.loop(0, count, lanes()) as left:
            x = softmax.scored(scores.read(0, left), scale, self._scratch.biases.read(0, left) if is_masked else None)
            scores.write(0, left, x := emit.select(code.first_lanes(count - left, lanes()), x, -math.inf))
            highest.value = emit.greatest(x, highest.value)
        peak = highest.value.fold(emit.greatest)
        with code.loop(0, count, lanes()) as left:
            scores.write(0, left, weights := softmax.decay(scores.read(0, left) - softmax.finite(peak)))
            total.value += weights
        sums.clear(0, code.value(1))
        code.store(terms, peak)
        code.store(terms + WORD, total.value.fold(Value.__add__))

    def _merge(self, owner: Value) -> None:
        """Into the first share, and from there to the result."""
        code, job = self._code, self._job
        with code.loop(0, job.members) as member:
            x = self._at_head(owner * job.members + member)
            merged = self._shares.at(owner * job.splits * self._rows + member * job.queries)
            with code.loop(0, job.queries) as query:
                self._merge_row(Block(merged.at(query).address, merged.pitch * self._rows), x.log_sums.at(query))
            x.out.copy(merged, job.queries, job.value_width)

    def _merge_row(self, shares: Block, log_sums: Matrix) -> None:
        """`shares` has a row for each."""
        code, job = self._code, self._job

        def term(split: Value, which: int) -> Value:
            return code.load(shares.at(split, which - TERMS).address + self._shares.pitch, "float32")

        highest, total = code.variable(-math.inf, "float32"), code.variable(0, "float32")
        with code.loop(0, job.splits) as split:
            highest.value = emit.greatest(term(split, 0), highest.value)
        peak = softmax.finite(highest.value)
        with code.loop(0, job.splits) as split:
            total.value += term(split, 1) * softmax.decay(term(split, 0) - peak)
        with code.loop(0, job.splits) as split:
            factor = softmax.decay(term(split, 0) - peak) / softmax.positive(total.value)
            with code.loop(0, job.value_width, lanes()) as column:
                before = emit.select(split == 0, 0, shares.read(0, column))
                shares.write(0, column, before + shares.read(split, column) * factor)
        code.store(log_sums.at(0, 0).address, peak)
        code.store(log_sums.at(0, 1).address, transcendental.log(softmax.positive(total.value)))


def build_shares(is_masked: bool) -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, _)):
        _Kernel(code, args, part).make_shares(is_masked)
    return module


def build_merge() -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, _)):
        _Kernel(code, args, part).merge_shares()
    return module
