"""The three kernels. Each element of a result is summed by one thread, in order, so there are no atomics.

| Kernel | A block owns | Past them stream | It writes |
|---|---|---|---|
| `forward` | Queries | Keys and values | The result, and `log_sums` |
| `query_grad` | Queries and the result's gradient | Keys and values | dq, and a table for the next |
| `key_grad` | Keys and values | Queries and the result's gradient | dk and dv |

Both gradients compute the weights again: that is seven products, where atomics would allow five.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cuda.arguments import digits
from minitensor_kernels.cuda.attention.engine import BAND, QUAD, TERM_BYTES, Engine, Form, Place, Sums, Tile
from minitensor_kernels.cuda.attention.scores import Scores, over_quad
from minitensor_kernels.cuda.attention.warpgroups import Wgmma
from minitensor_kernels.cuda.attention.warps import Fma, Mma
from minitensor_kernels.cuda.maths import fma
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value

ENGINES: dict[str, type[Engine]] = {"fma": Fma, "mma": Mma, "wgmma": Wgmma}


class _Block:
    """The rows that a block owns, and the columns that it meets in each turn. Query i sees keys 0 to i + reach."""

    def __init__(self, thread: Thread, a: Any, role: str, variant: Sequence[Any]) -> None:
        *settings, tile = variant
        self._thread, self._a, self._form = thread, a, Form._make([role, *settings, Tile(*tile)])
        self._reach, (rows, _, step, *_), by_keys = a.reach.to("int32"), tile, self._form.by_keys
        # Blocks start in order: a section of heads at a time, which fits in the cache, and in it the longest first.
        rest, head = a.section.split(thread.block)
        section, rank = a.tiles.split(rest)
        head += section * a.section.size
        top = (rank if by_keys else a.tiles.size - 1 - rank) * rows
        self._members = getattr(a, "members", None)
        self.own = self._place(head * self._members.size if self._members else head, top)

        if by_keys:
            self._first, end = emit.greatest(top - self._reach, 0) // step * step, a.queries.to("int32")
        else:
            self._first, end = thread.value(0, "int32"), emit.least(top + rows + self._reach, a.keys.to("int32"))
        turns = emit.greatest(end - self._first + (step - 1), 0) // step
        self.engine = ENGINES[self._form.engine](thread, a, self._form)
        self.engine.start(self.own, turns * self._members.size if self._members else turns, self._streamed)
        self.scores = Scores(thread, a, self._form, self.engine, top)

    def _place(self, head: Value, row: Value) -> Place:
        return Place(head, digits(self._a.batch, head), row)

    def _streamed(self, turn: Value) -> Place:
        """The heads of a group take turns, so that their gradients are summed in one order."""
        if not self._members:
            return self.own._replace(row=self._first + turn * self._form.tile.step)
        steps, member = self._members.split(turn)
        return self._place(self.own.head + member, self._first + steps * self._form.tile.step)

    @contextmanager
    def each_turn(self) -> Iterator[Place]:
        def is_needed(turn: Value) -> Value:
            left, (top, rows) = self._streamed(turn).row, self.engine.team
            if self._form.by_keys:
                return left + self._form.tile.step + self._reach > self.own.row + top
            return left < self.own.row + top + rows + self._reach

        with self.engine.each_turn(is_needed) as turn:
            yield self._streamed(turn)

    def _each_chunk(self, operand: Any, row: Value) -> Iterator[tuple[Value, Value]]:
        """The addresses of this thread's share of a row, and whether each lies inside the operand."""
        first = self._thread.lane & (QUAD - 1)
        start = self.own.in_head(operand) + row.to("int64") * operand.pitch + (first * ACCESS_BYTES).to("int64")
        count = emit.select(row < operand.rows.to("int32"), operand.chunks.to("int32") - first, 0)
        for more in range(0, self._form.row_bytes // ACCESS_BYTES, QUAD):
            yield start + more * ACCESS_BYTES, count > more

    def dot_product(self, left: Any, right: Any, row: Value) -> Value:
        """Of one row of two operands. What lies outside is read from their start, as a branch would delay loads."""
        thread, dtype = self._thread, self._form.dtype
        total, lanes = thread.value(0, "float32"), ACCESS_BYTES // ITEMSIZE[dtype]
        for pair in zip(self._each_chunk(left, row), self._each_chunk(right, row), strict=True):
            addresses, (is_inside, _) = zip(*pair, strict=True)
            x, y = (
                thread.load(emit.select(is_inside, address, operand.address), dtype, lanes).to("float32")
                for address, operand in zip(addresses, (left, right), strict=True)
            )
            more = total
            for factors in zip(thread.lanes_of(x), thread.lanes_of(y), strict=True):
                more = fma(*factors, more)
            total = emit.select(is_inside, more, total)
        return over_quad(thread, Value.__add__, total)

    def store(self, operand: Any, sums: Sums, factors: Sequence[Value]) -> None:
        for row, totals, factor in zip(self.scores.rows, sums, factors, strict=True):
            chunks = self.engine.chunks([total.value * factor for total in totals])
            for (address, is_inside), chunk in zip(self._each_chunk(operand, row), chunks, strict=True):
                with self._thread.when(is_inside):
                    self._thread.store(address, chunk)

    def in_log_sums(self, row: Value) -> Value:
        return self._a.log_sums + (self.own.head.to("int64") * self._a.queries + row.to("int64")) * (2 * TERM_BYTES)


def build_forward(thread: Thread, a: Any, *variant: Any) -> None:
    block = _Block(thread, a, "forward", variant)
    engine, scores = block.engine, block.scores
    sums = engine.zeros()
    peaks, totals = ([thread.variable(start, "float32") for _ in sums] for start in (-math.inf, 0))
    with block.each_turn() as keys:
        (products,), weights = engine.compare(), []
        dropped = scores.dropper(keys)
        for held, peak, total, row_sums in zip(scores.masked(products(), keys), peaks, totals, sums, strict=True):
            row_weights, decay = scores.unnormalised(held, peak, total)
            weights.append(row_weights)
            for value in row_sums:
                value.value *= decay
        engine.mix(sums, dropped(weights), 1)

    factors = []
    for row, peak, total in zip(scores.rows, peaks, totals, strict=True):
        factor, terms = scores.normaliser(peak.value, total.value)
        factors.append(factor)
        with thread.when((row < a.queries.to("int32")) & ((thread.lane & (QUAD - 1)) == 0)):
            thread.store(block.in_log_sums(row), thread.vector(terms))
    block.store(a.out, sums, factors)


def _tabulate(thread: Thread, a: Any, block: _Block) -> list[list[Value]]:
    """The `Scores.terms` of this thread's queries, which also go to the table. Those past the end weigh nothing."""
    rows, last, table = block.scores.rows, a.queries.to("int32") - 1, []
    log_sums = [thread.load(block.in_log_sums(emit.least(row, last)), "float32", 2) for row in rows]
    levels = [block.dot_product(a.dout, a.out, row) for row in rows]
    for row, (peak, rest), level in zip(rows, map(thread.lanes_of, log_sums), levels, strict=True):
        terms = block.scores.terms(emit.select(row > last, math.inf, peak), rest, level)
        table.append(terms)
        band = block.own._replace(row=row).in_table(a.table).to("int64")
        start = a.table.address + (band * (len(terms) * BAND) + (row & (BAND - 1)).to("int64")) * TERM_BYTES
        with thread.when((thread.lane & (QUAD - 1)) == 0):
            for at, term in enumerate(terms):
                thread.store(start + at * BAND * TERM_BYTES, term)
    return table


def build_query_grad(thread: Thread, a: Any, *variant: Any) -> None:
    block = _Block(thread, a, "query_grad", variant)
    engine, scores = block.engine, block.scores
    table, sums = _tabulate(thread, a, block), engine.zeros()
    with block.each_turn() as keys:
        products, dweights = engine.compare()
        dropped = scores.dropper(keys)
        weights = scores.weights(scores.masked(products(), keys), lambda i, j: table[i])
        engine.mix(sums, scores.grads(weights, dropped(dweights()), lambda i, j: table[i]), 0)
    block.store(a.dq, sums, [scores.scale] * len(sums))


def build_key_grad(thread: Thread, a: Any, *variant: Any) -> None:
    block = _Block(thread, a, "key_grad", variant)
    engine, scores = block.engine, block.scores
    key_sums, value_sums = engine.zeros(), engine.zeros()
    with block.each_turn() as queries:
        products, dweights = engine.compare()
        dropped = scores.dropper(queries)
        weights = scores.weights(scores.masked(products(), queries), lambda i, j: engine.terms(j))
        engine.mix(value_sums, dropped(weights), 1)
        engine.mix(key_sums, scores.grads(weights, dropped(dweights()), lambda i, j: engine.terms(j)), 0)
    block.store(a.dk, key_sums, [scores.scale] * len(key_sums))
    block.store(a.dv, value_sums, [scores.kept_scale] * len(value_sums))
