"""The forward pass for decoding, where a few queries read many keys, and memory sets the pace.

A row is a query of a head, and a block owns a few that share their keys. A team of neighbouring threads reads a key, 16
bytes each, and keeps a `Share` of the softmax over the keys that it has read. The shares are merged in a fixed order:
those of a warp, then a block's, and then those of the blocks that have split the keys between them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda import hopper
from minitensor_kernels.cuda.arguments import digits
from minitensor_kernels.cuda.attention.engine import Place
from minitensor_kernels.cuda.attention.scores import Softmax, greater
from minitensor_kernels.cuda.launcher import THREADS
from minitensor_kernels.cuda.maths import fma
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value

_IN_FLIGHT = 4  # keys that a thread reads at once, and as many values


class Form(NamedTuple):
    dtype: str
    mask_dtype: str | None
    width: int  # narrower operands are padded with zeros
    height: int  # rows in a block

    @property
    def lanes(self) -> int:
        return ACCESS_BYTES // ITEMSIZE[self.dtype]

    @property
    def team(self) -> int:
        return self.width // self.lanes

    @property
    def row_bytes(self) -> int:
        """Of a share in memory: its sums, and then its peak and its total."""
        return self.width * 4 + ACCESS_BYTES

    @property
    def share_bytes(self) -> int:
        return self.height * self.row_bytes

    @property
    def shared_bytes(self) -> int:
        return THREADS // WARP * self.share_bytes


class Share(NamedTuple):
    """Of one row, with the sums of this thread's columns."""

    peak: Value
    total: Value
    sums: Value


class _Block:
    def __init__(self, thread: Thread, a: Any, form: Form, number: Value) -> None:
        self._thread, self._a, self._form, self._softmax = thread, a, form, Softmax(a, bool(form.mask_dtype))
        self._chunk = thread.lane & (form.team - 1)
        self._owner, tile = a.tiles.split(number)
        self._top = tile * form.height

    def _place(self, row: Value | int) -> Place:
        """Rows beyond the last repeat it."""
        a = self._a
        head, query = a.queries.split(
            self._owner * a.rows.to("int32") + emit.least(self._top + row, a.rows.to("int32") - 1)
        )
        return Place(head, digits(a.batch, head), query)

    def _chunk_in(self, x: Any, place: Place, row: Value) -> Value:
        return place.in_head(x) + row.to("int64") * x.pitch + self._chunk.to("int64") * ACCESS_BYTES

    def _read(self, x: Any, place: Place, row: Value, is_wanted: Value | bool = True) -> Value:
        thread, form = self._thread, self._form
        chunk = thread.variable(thread.value(0, "float32").splat(form.lanes).to(form.dtype))
        with thread.when((self._chunk < x.chunks.to("int32")) & is_wanted):
            chunk.value = thread.load(self._chunk_in(x, place, row), form.dtype, form.lanes)
        return chunk.value

    def _biases(self, places: Sequence[Place], key: Value) -> list[Value]:
        """For each row. Keys past the end are hidden."""
        thread, a, dtype = self._thread, self._a, self._form.mask_dtype
        biases, last = [thread.value(0, "float32")] * len(places), a.keys.to("int32") - 1
        if dtype:
            column = emit.least(key, last).to("int64") * a.mask.moves[1]
            biases = [
                thread.load(x.in_head(a.mask) + x.row.to("int64") * a.mask.moves[0] + column, dtype) for x in places
            ]
            biases = [emit.select(x, thread.value(0, "float32"), -math.inf) if dtype == "bool" else x for x in biases]
        return [emit.select(key > last, -math.inf, bias.to("float32")) for bias in biases]

    def _score(self, query: Value, key: Value, bias: Value) -> Value:
        thread, pairs = self._thread, zip(*map(self._thread.lanes_of, (query, key)), strict=True)
        product = functools.reduce(lambda total, pair: fma(*pair, total), pairs, thread.value(0, "float32"))
        for distance in _powers_of_two(1, self._form.team):
            product += thread.from_partner(product, distance)
        return emit.select(bias == -math.inf, bias, self._softmax.scored(product, bias))

    def walk(self, split: Value, splits: Value) -> list[Share]:
        """The teams take the keys in turn, so the part of a cache that is in use is shared evenly."""
        thread, a, form, softmax = self._thread, self._a, self._form, self._softmax
        places, teams = [self._place(row) for row in range(form.height)], WARP // form.team
        queries = [self._read(a.q, place, place.row).to("float32") for place in places]
        running = [[thread.variable(x) for x in self._nothing()] for _ in places]
        first, step = (
            (split * (THREADS // WARP) + thread.warp) * (_IN_FLIGHT * teams),
            _IN_FLIGHT * THREADS // form.team,
        )
        with thread.loop(first, a.keys.to("int32"), splits * step) as left:
            keys = [left + turn * teams + thread.lane // form.team for turn in range(_IN_FLIGHT)]
            biases = [self._biases(places, key) for key in keys]
            are_seen = [functools.reduce(operator.or_, [bias != -math.inf for bias in each]) for each in biases]
            with thread.when(thread.ballot(functools.reduce(operator.or_, are_seen)) != 0):
                read = [
                    [self._read(x, places[0], *each) for each in zip(keys, are_seen, strict=True)] for x in (a.k, a.v)
                ]
                ks, vs = ([x.to("float32") for x in each] for each in read)
                for row, (query, (peak, total, sums)) in enumerate(zip(queries, running, strict=True)):
                    scores = [self._score(query, k, each[row]) for k, each in zip(ks, biases, strict=True)]
                    before, peak.value = peak.value, functools.reduce(greater, scores, peak.value)
                    decay, *weights = (softmax.weight(x, peak.value) for x in (before, *scores))
                    total.value = fma(total.value, decay, functools.reduce(Value.__add__, weights))
                    sums.value *= decay
                    for weight, v in zip(weights, vs, strict=True):
                        sums.value = fma(v, weight, sums.value)
        return [Share(*(x.value for x in row)) for row in running]

    # Merging

    def _nothing(self) -> Share:
        zero = self._thread.value(0, "float32")
        return Share(self._thread.value(-math.inf, "float32"), zero, zero.splat(self._form.lanes))

    def _merged(self, first: Share, second: Share) -> Share:
        peak = greater(first.peak, second.peak)
        decays = [self._softmax.weight(share.peak, peak) for share in (first, second)]
        return Share(peak, *(fma(x, decays[0], y * decays[1]) for x, y in zip(first[1:], second[1:], strict=True)))

    def _addresses(self, start: Value, row: Value | int) -> tuple[Value, Value]:
        """Of a row's peak and total, and of this thread's sums."""
        start, form = start + self._thread.value(row, "int32").to(start.dtype) * self._form.row_bytes, self._form
        return start + form.width * 4, start + self._chunk.to(start.dtype) * (form.lanes * 4)

    def store(self, start: Value, row: Value | int, share: Share) -> None:
        terms, sums = self._addresses(start, row)
        self._thread.store(sums, share.sums)
        with self._thread.when(self._chunk == 0):
            self._thread.store(terms, self._thread.vector(share[:2]))

    def leave_in_shared_memory(self, shares: Sequence[Share]) -> None:
        """One share of each row for each warp."""
        thread, form = self._thread, self._form
        for row, share in enumerate(shares):
            for distance in _powers_of_two(form.team, WARP):
                share = self._merged(share, Share(*(thread.from_partner(x, distance) for x in share)))
            with thread.when(thread.lane < form.team):
                self.store(thread.shared_memory() + thread.warp * form.share_bytes, row, share)
        thread.barrier()

    def merge(self, start: Value, count: Value | int, then: Callable[[Value, Share], None]) -> None:
        """Shares that lie one after another. A team takes each row."""
        thread, form = self._thread, self._form
        with thread.when((row := thread.index // form.team) < form.height):
            running = [thread.variable(x) for x in self._nothing()]
            with thread.loop(0, thread.value(count, "int32")) as place:
                terms, sums = self._addresses(start + place.to(start.dtype) * form.share_bytes, row)
                peak, total = thread.lanes_of(thread.load(terms, "float32", 2))
                share = Share(peak, total, thread.load(sums, "float32", form.lanes))
                for x, merged in zip(running, self._merged(Share(*(x.value for x in running)), share), strict=True):
                    x.value = merged
            then(row, Share(*(x.value for x in running)))

    def finish(self, row: Value, share: Share) -> None:
        thread, a, place = self._thread, self._a, self._place(row)
        factor, terms = self._softmax.finished(share.peak, share.total)
        with thread.when((self._top + row < a.rows.to("int32")) & (self._chunk < a.out.chunks.to("int32"))):
            thread.store(self._chunk_in(a.out, place, place.row), (share.sums * factor).to(self._form.dtype))
            with thread.when(self._chunk == 0):
                number = (place.head * a.queries.size + place.row).to("int64")
                thread.store(a.log_sums + number * 8, thread.vector(terms))


def _powers_of_two(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


def build(thread: Thread, a: Any, merger: str, *variant: Any) -> None:
    """`merger` says who merges the blocks that split the keys: "nobody", their "cluster", or the next "kernel"."""
    form, (number, split) = Form(*variant), a.splits.split(thread.block)
    block, shares = _Block(thread, a, form, number), a.shares + (thread.block - split).to("int64") * form.share_bytes
    block.leave_in_shared_memory(block.walk(split, a.splits.size))
    pass_on = functools.partial(block.store, shares + split.to("int64") * form.share_bytes)
    block.merge(thread.shared_memory(), THREADS // WARP, block.finish if merger == "nobody" else pass_on)
    if merger == "cluster":
        hopper.cluster_barrier(thread)
        with thread.when(split == 0):
            block.merge(shares, a.splits.size, block.finish)


def build_merge(thread: Thread, a: Any, *variant: Any) -> None:
    form = Form(*variant)
    block = _Block(thread, a, form, thread.block)
    block.merge(a.shares + (thread.block * a.splits.size).to("int64") * form.share_bytes, a.splits.size, block.finish)
