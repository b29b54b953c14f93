"""The walk over tiles of scores that the forward and the backward pass share.

A task owns a few panels of queries, and each step of the keys that it fetches serves them all. A tile lies transposed:
a row is a key, and a vector holds neighbouring queries. So the softmax never looks across lanes, and the keys and
values are the factors that are read word by word, which need no packing.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from minitensor_kernels import emit, philox
from minitensor_kernels.cpu.attention import softmax
from minitensor_kernels.cpu.attention.arguments import Block, Matrix, Reader
from minitensor_kernels.cpu.attention.blocks import WORD, lanes
from minitensor_kernels.emit import Code, Value

PANEL = 64  # queries in a panel, and keys in a step


class Form(NamedTuple):
    in_pairs: bool  # whether the factors are bfloat16
    mask: str | None  # what it varies with: "keys" alone, or "queries" too
    drops: bool


class Walk(NamedTuple):
    transpose: Any
    run: Any  # queries that a task holds at once, in whole panels
    reach: Any  # how far beyond its own place a query sees
    sharers: Any  # heads of the keys whose queries add to one part of the mask's gradient
    chains: Any  # tasks that share those


class Draw(NamedTuple):
    p: Any = 0
    scale: Any = 0
    seed: Any = 0
    offset: Any = 0
    seed_address: Any = 0  # either may lie in memory instead
    offset_address: Any = 0


class Scratch(NamedTuple):
    staging: Any  # a panel on its way to or from its transpose
    queries: Any  # transposed, panel after panel
    keys: Any
    values: Any
    scores: Any
    biases: Any


class Tile(NamedTuple):
    panel: Value  # its number within the run
    row: Value  # these two are where it starts within the step and the panel
    column: Value
    key: Value  # and these within the head
    query: Value
    keys: Value
    queries: Value


def padded(count: Value) -> Value:
    return (count + (lanes() - 1)) & -lanes()


class Scores:
    def __init__(self, code: Code, reader: Reader, form: Form) -> None:
        self._code, self._form, self._job = code, form, reader.job
        self.walk, self._draw, self.scratch = reader.read(Walk), reader.read(Draw), reader.read_blocks(Scratch)
        self.scale = softmax.as_float(reader.job.scale)
        self._stream = [code.variable(word) for word in (self._draw.seed, self._draw.offset)]
        if form.drops:
            for word, address in zip(self._stream, self._draw[-2:], strict=True):
                with code.when(address != 0):
                    word.value = code.load(address)

    def words(self, depth: Value) -> Value:
        return (depth + 1) >> 1 if self._form.in_pairs else depth

    # Panels

    @contextmanager
    def each_panel(self, top: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Its number, its first query, and how many it has."""
        with self._code.loop(top, emit.least(top + self.walk.run, self._job.queries), PANEL) as first:
            yield (first - top) // PANEL, first, emit.least(self._job.queries - first, PANEL)

    def _transpose(self, to: Block, source: Block, rows: Value, columns: Value) -> None:
        """The sizes are the source's."""
        arguments = *to, source.address, WORD, source.pitch, padded(columns), padded(rows)
        self._code.call(self.walk.transpose, *arguments, result=None)

    def panel_of(self, block: Block, panel: Value, depth: Value) -> Block:
        return block.at(panel * padded(depth))

    def fetch_panel(self, x: Matrix, to: Block, rows: Value, columns: Value) -> None:
        staging = self.scratch.staging
        x.copy(staging, rows, columns, "along")
        staging.clear(rows, padded(rows))
        self._transpose(to, staging, rows, self.words(columns))

    def store_panel(self, x: Matrix, source: Block, rows: Value, columns: Value) -> None:
        self._transpose(self.scratch.staging, source, columns, rows)
        x.copy(self.scratch.staging, rows, columns)

    # Tiles

    @contextmanager
    def each_tile(self, top: Value, mask: Matrix, fetch: Callable[[Value, Value], None]) -> Iterator[Tile]:
        """Those that a run of queries can see, with their products. `fetch` brings a step's keys when one is wanted."""
        code, job, scratch, reach = self._code, self._job, self.scratch, self.walk.reach
        end = emit.least(emit.least(top + self.walk.run, job.queries) + reach, job.keys)
        with code.loop(0, end, PANEL) as left:
            is_fetched = code.variable(False, "bool")
            with self.each_panel(top) as (panel, first, count):
                seen = code.variable(emit.least(emit.least(first + count + reach, end) - left, PANEL))
                if self._form.mask:
                    with code.when(seen.value > 0):
                        seen.value = self._fetch_biases(mask.at(first, left), count, seen.value)
                with code.when((seen.value > 0) & ~is_fetched.value):
                    fetch(left, emit.least(end - left, PANEL))
                    is_fetched.value = code.value(True, "bool")
                # On the diagonal, the later half of the keys meets only the later half of the queries.
                step = emit.select(left == first + reach, PANEL // 2, PANEL)
                with code.loop(0, seen.value, step) as skip:
                    keys = emit.least(seen.value - skip, step)
                    tile = Tile(panel, skip, skip, left + skip, first + skip, keys, count - skip)
                    self.multiply(tile, scratch.scores, scratch.keys, scratch.queries, job.width)
                    yield tile

    def multiply(self, tile: Tile, products: Block, step: Block, panels: Block, width: Value) -> None:
        depth = self.words(width)
        panel = self.panel_of(panels, tile.panel, depth).at(0, tile.column)
        self._job.product(products, step.at(tile.row), panel, (tile.keys, tile.queries, depth))

    def add_to_panel(self, tile: Tile, panels: Block, step: Block, weights: Block, width: Value) -> None:
        """Add the step's rows, which were fetched "down", in the proportions that each query gives them."""
        sums, sizes = self.panel_of(panels, tile.panel, width), (width, tile.queries, self.words(tile.keys))
        step = step.at(self.words(tile.row))
        self._job.product(sums.at(0, tile.column), step, weights, sizes, transposes=True, adds=1)

    def _fetch_biases(self, mask: Matrix, queries: Value, keys: Value) -> Value:
        """Returns how many of the keys are left without those at the end that no query sees."""
        code, scratch, seen = self._code, self.scratch, self._code.variable(0, "int32")
        rows, block = (code.value(1), scratch.biases) if self._form.mask == "keys" else (queries, scratch.staging)
        mask.copy(block, rows, keys)
        with code.loop(0, keys, lanes()) as left:
            in_sight = code.variable(code.value(False, "bool").splat(lanes()))
            with code.loop(0, rows) as row:
                in_sight.value |= block.read(row, left) != -math.inf
            counts = code.lane_numbers(lanes(), "int32") + (left + 1).to("int32")
            last = emit.select(in_sight.value & code.first_lanes(keys - left, lanes()), counts, 0).fold(emit.greatest)
            seen.value = emit.greatest(seen.value, last)
        if self._form.mask == "queries":
            block.clear(rows, padded(rows))
            self._transpose(scratch.biases, block, rows, seen.value.to("int64"))
        return seen.value.to("int64")

    # A column of vectors in a tile

    def score(self, tile: Tile, column: Value) -> Value:
        """Scale and mask the products in place, and return the greatest. One more row is hidden, to make a pair."""
        code, scores, biases = self._code, self.scratch.scores, self.scratch.biases
        hidden = code.value(-math.inf, "float32").splat(lanes())
        ahead = emit.least(tile.query + column + self.walk.reach - tile.key, PANEL).to("int32")
        highest, last = code.variable(hidden), code.lane_numbers(lanes(), "int32") + ahead
        with code.loop(0, tile.keys) as row:
            bias = None
            if self._form.mask == "keys":
                bias = code.load(biases.at(0, tile.row + row).address, "float32")
            elif self._form.mask:
                bias = biases.read(tile.row + row, tile.column + column)
            x = softmax.scored(scores.read(row, column), self.scale, bias)
            scores.write(row, column, x := emit.select(last < row.to("int32"), hidden, x))
            highest.value = emit.greatest(x, highest.value)
        scores.write(tile.keys, column, hidden)
        return highest.value

    def dropper(self, tile: Tile, row: Value, column: Value, places: Matrix) -> Callable[[Value], Value]:
        """Does to a vector what the dropout op would, in the whole matrix of weights."""
        if not self._form.drops:
            return lambda x: x
        index = places.at(tile.query + column + self._code.lane_numbers(lanes()), tile.key + row).address
        draw = philox.uniform(self._stream[0].value, self._stream[1].value, index, "float32")
        kept = emit.select(draw < softmax.as_float(self._draw.p), 0, softmax.as_float(self._draw.scale))
        return lambda x: x * kept

    def write_down(self, block: Block, row: Value, column: Value, pair: list[Value]) -> None:
        """Two rows, for a product whose depth is the keys."""
        if self._form.in_pairs:
            block.write(row >> 1, column, _rounded(pair[0]) >> 16 | _rounded(pair[1]) & 0xFFFF0000)
        else:
            for below, x in enumerate(pair):
                block.write(row + below, column, x)

    def write_along(self, block: Block, row: Value, column: Value, x: Value) -> None:
        """For a product whose depth is the queries."""
        block.write(row, self.words(column), (_rounded(x) >> 16).to("uint16") if self._form.in_pairs else x)


def _rounded(x: Value) -> Value:
    """A bfloat16 in the high half. Ties go away from zero, which saves two instructions."""
    return x.bits("uint32") + 0x8000
