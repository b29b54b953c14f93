"""The forward and the backward kernel."""

import math
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit, transcendental
from minitensor_kernels.cpu.attention import softmax
from minitensor_kernels.cpu.attention.arguments import Block, Matrix, Reader
from minitensor_kernels.cpu.attention.blocks import WORD, lanes, multiply_add
from minitensor_kernels.cpu.attention.scores import PANEL, Form, Scores, Tile
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.vectors import at_most
from minitensor_kernels.emit import Code, Value

TERMS = 3  # rows of numbers that a panel keeps for its queries


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    mask: Any
    places: Any  # its "addresses" are the indices that dropout draws by
    out: Any
    log_sums: Any


class Grads(NamedTuple):
    dout: Any
    dq: Any
    dk: Any
    dv: Any
    dmask: Any  # sums in float32, which lie as the tiles do


class ForwardScratch(NamedTuple):
    terms: Any  # each query's peak and total so far
    sums: Any


class BackwardScratch(NamedTuple):
    terms: Any  # each query's two of `log_sums`, and its level: the sum of dout * out
    douts: Any  # transposed, as are the next
    dqueries: Any
    query_rows: Any
    dout_rows: Any
    dscores: Any
    dkeys: Any  # these two are of the whole head
    dvalues: Any
    # A pair lies along one depth, so bfloat16 needs these a second time. For float32 they have no room.
    keys_down: Any
    weights_along: Any
    dscores_along: Any


class _Forward:
    """A task is a run of one head's queries. It walks the keys with a running peak and total."""

    def __init__(self, code: Code, reader: Reader, form: Form) -> None:
        self._code, self._reader, self._job, self._scores = code, reader, reader.job, Scores(code, reader, form)
        self._own = reader.read_blocks(ForwardScratch)
        reader.read_matrices(len(Inputs._fields))

    def run(self) -> None:
        job, scores, own = self._job, self._scores, self._own
        with self._reader.each_task() as task:
            x = Inputs(*self._reader.at_head(task // job.splits))
            top = (job.splits - 1 - task % job.splits) * scores.walk.run  # the runs that see the most keys go first

            def fetch(left: Value, count: Value) -> None:
                x.k.at(left).copy(scores.scratch.keys, count, job.width, "along")
                x.v.at(left).copy(scores.scratch.values, count, job.value_width, "down")

            with scores.each_panel(top) as (panel, first, count):
                self._start(panel, x.q.at(first), count)
            with scores.each_tile(top, x.mask, fetch) as tile:
                with self._code.loop(0, tile.queries, lanes()) as column:
                    self._weigh(tile, column, x.places)
                scores.add_to_panel(tile, own.sums, scores.scratch.values, scores.scratch.scores, job.value_width)
            with scores.each_panel(top) as (panel, first, count):
                self._finish(panel, x.out.at(first), x.log_sums.at(first), count)

    def _sums(self, panel: Value) -> Block:
        return self._scores.panel_of(self._own.sums, panel, self._job.value_width)

    def _start(self, panel: Value, q: Matrix, count: Value) -> None:
        code, job, scores = self._code, self._job, self._scores
        scores.fetch_panel(q, scores.panel_of(scores.scratch.queries, panel, scores.words(job.width)), count, job.width)
        self._sums(panel).clear(0, job.value_width)
        with code.loop(0, count, lanes()) as column:
            for term, initial in enumerate((-math.inf, 0)):
                self._own.terms.write(panel * TERMS + term, column, code.value(initial, "float32").splat(lanes()))

    def _scale_sums(self, panel: Value, column: Value, factor: Value) -> None:
        sums = self._sums(panel)
        with self._code.loop(0, self._job.value_width) as row:
            sums.write(row, column, sums.read(row, column) * factor)

    def _weigh(self, tile: Tile, column: Value, places: Matrix) -> None:
        code, scores, block = self._code, self._scores, self._scores.scratch.scores
        terms = self._own.terms.at(tile.panel * TERMS, tile.column + column)
        before = terms.read(0, 0)
        peak = emit.greatest(scores.score(tile, column), before)
        shift, total = softmax.finite(peak), code.variable(code.value(0, "float32").splat(lanes()))
        with code.loop(0, tile.keys, 2) as row:
            weights = [softmax.decay(block.read(row + below, column) - shift) for below in range(2)]
            total.value += weights[0] + weights[1]
            kept = [scores.dropper(tile, row + below, column, places)(x) for below, x in enumerate(weights)]
            scores.write_down(block, row, column, kept)
        decay = softmax.decay(before - shift)
        terms.write(0, 0, peak)
        terms.write(1, 0, terms.read(1, 0) * decay + total.value)
        with code.when(((peak > before) & (before > -math.inf)).fold(Value.__or__)):
            self._scale_sums(tile.panel, tile.column + column, decay)

    def _finish(self, panel: Value, out: Matrix, log_sums: Matrix, count: Value) -> None:
        code, terms = self._code, self._own.terms.at(panel * TERMS)
        with code.loop(0, count, lanes()) as column:
            total = softmax.positive(terms.read(1, column))
            self._scale_sums(panel, column, 1 / total)
            terms.write(0, column, softmax.finite(terms.read(0, column)))
            terms.write(1, column, transcendental.log(total))
        with code.loop(0, count) as query:
            for term in range(2):
                code.store(log_sums.at(query, term).address, code.load(terms.at(term, query).address, "float32"))
        self._scores.store_panel(out, self._sums(panel), count, self._job.value_width)


class _Backward:
    """A task owns a head of the keys, and takes its queries a run at a time. So five products give all the gradients.

    Several tasks may share the runs of a head (`splits`), or the heads that add to one part of the mask's gradient
    (`chains`). Each then has sums of its own, which the outermost loop over the heads leads to.
    """

    def __init__(self, code: Code, reader: Reader, form: Form, wants_mask: bool) -> None:
        self._code, self._reader, self._job, self._scores = code, reader, reader.job, Scores(code, reader, form)
        self._in_pairs, self._wants_mask, self._own = form.in_pairs, wants_mask, reader.read_blocks(BackwardScratch)
        if not form.in_pairs:
            keys, weights = self._scores.scratch.keys, self._scores.scratch.scores
            self._own = self._own._replace(keys_down=keys, weights_along=weights, dscores_along=self._own.dscores)
        reader.read_matrices(len(Inputs._fields) + len(Grads._fields))

    def _at_head(self, head: Value) -> tuple[Inputs, Grads]:
        matrices, count = self._reader.at_head(head), len(Inputs._fields)
        return Inputs(*matrices[:count]), Grads(*matrices[count:])

    def run(self) -> None:
        code, job, walk, own = self._code, self._job, self._scores.walk, self._own
        runs, tasks_in_a_part = (job.queries + walk.run - 1) // walk.run, job.tasks // (job.splits * walk.chains)
        with self._reader.each_task() as task:
            part = task // tasks_in_a_part
            with code.loop(part % walk.chains, walk.sharers, walk.chains) as sharer:
                first = (task * walk.sharers + sharer) * job.members
                for sums in (own.dkeys, own.dvalues):
                    sums.clear(0, job.keys)
                with code.loop(part % job.splits, runs * job.members, job.splits) as turn:
                    top = (runs - 1 - turn // job.members) * walk.run
                    self._run(*self._at_head(first + turn % job.members), top)
                _, grads = self._at_head(first)
                grads.dk.copy(own.dkeys, job.keys, job.width)
                grads.dv.copy(own.dvalues, job.keys, job.value_width)

    def _run(self, x: Inputs, grads: Grads, top: Value) -> None:
        job, scores, own = self._job, self._scores, self._own

        def fetch(left: Value, count: Value) -> None:
            x.k.at(left).copy(scores.scratch.keys, count, job.width, "along")
            x.v.at(left).copy(scores.scratch.values, count, job.value_width, "along")
            if self._in_pairs:
                x.k.at(left).copy(own.keys_down, count, job.width, "down")

        with scores.each_panel(top) as (panel, first, count):
            factors = (
                (x.q, scores.scratch.queries, own.query_rows, job.width),
                (grads.dout, own.douts, own.dout_rows, job.value_width),
            )
            for source, panels, rows, width in factors:
                scores.fetch_panel(source.at(first), scores.panel_of(panels, panel, scores.words(width)), count, width)
                source.at(first).copy(rows.at(scores.words(panel * PANEL)), count, width, "down")
            scores.panel_of(own.dqueries, panel, job.width).clear(0, job.width)
            self._fetch_terms(panel, x.out.at(first), x.log_sums.at(first), count)
        with scores.each_tile(top, x.mask, fetch) as tile:
            scores.multiply(tile, own.dscores, scores.scratch.values, own.douts, job.value_width)
            with self._code.loop(0, tile.queries, lanes()) as column:
                self._differentiate(tile, column, x.places, grads.dmask)
            row, depth = scores.words(tile.panel * PANEL + tile.column), scores.words(tile.queries)
            for sums, weights, rows, width in (
                (own.dvalues, own.weights_along, own.dout_rows, job.value_width),
                (own.dkeys, own.dscores_along, own.query_rows, job.width),
            ):
                job.product(sums.at(tile.key), weights, rows.at(row), (tile.keys, width, depth), adds=1)
            scores.add_to_panel(tile, own.dqueries, own.keys_down, own.dscores, job.width)
        with scores.each_panel(top) as (panel, first, count):
            scores.store_panel(grads.dq.at(first), scores.panel_of(own.dqueries, panel, job.width), count, job.width)

    def _fetch_terms(self, panel: Value, out: Matrix, log_sums: Matrix, count: Value) -> None:
        """A level is summed as a product's element is. So where one key has all the weight, the two cancel exactly."""
        code, scores, terms = self._code, self._scores, self._own.terms.at(panel * TERMS)
        depth, dtype = scores.words(self._job.value_width), PAIR if self._in_pairs else "float32"
        douts = scores.panel_of(self._own.douts, panel, depth)
        outs = Block(scores.scratch.values.address, PANEL * WORD)  # no step has been fetched yet
        scores.fetch_panel(out, outs, count, self._job.value_width)
        with code.loop(0, count, lanes()) as column:
            level = code.variable(zeros := code.value(0, "float32").splat(lanes()))
            with code.loop(0, depth) as row:
                a, b = (block.read(row, column).bits(dtype) for block in (outs, douts))
                level.value = multiply_add(a, b, level.value)
            # The lanes beyond the last query keep this peak, and so weigh nothing.
            for term, value in enumerate((zeros + math.inf, zeros, level.value)):
                terms.write(term, column, value)
        with code.loop(0, count) as query:
            for term in range(2):
                code.store(terms.at(term, query).address, code.load(log_sums.at(query, term).address, "float32"))

    def _differentiate(self, tile: Tile, column: Value, places: Matrix, dmask: Matrix) -> None:
        """From a tile's two products to its weights and the gradients of its products."""
        code, scores, own = self._code, self._scores, self._own
        peak, rest, level = (own.terms.read(tile.panel * TERMS + term, tile.column + column) for term in range(TERMS))
        scores.score(tile, column)
        own.dscores.write(tile.keys, column, level)  # the row that makes a pair must be finite
        with code.loop(0, tile.keys, 2) as top:
            dproducts = []
            for row in (top, top + 1):
                # Few queries' products were summed in another order, so a huge one may now be far above its peak.
                weight = softmax.decay(at_most(scores.scratch.scores.read(row, column) - peak, 0) - rest)
                dropped = scores.dropper(tile, row, column, places)
                dscore = weight * (dropped(own.dscores.read(row, column)) - level)
                dproducts.append(dscore * scores.scale)
                scores.write_along(own.weights_along, row, column, dropped(weight))
                if self._in_pairs:
                    scores.write_along(own.dscores_along, row, column, dproducts[-1])
                if self._wants_mask:
                    with code.when(row < tile.keys):
                        place = dmask.at(tile.query + column, tile.key + row).address
                        code.store(place, code.load(place, "float32", lanes()) + dscore)
            scores.write_down(own.dscores, top, column, dproducts)


def build_forward(*form: Any) -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, _)):
        _Forward(code, Reader(code, args, part), Form(*form)).run()
    return module


def build_backward(wants_mask: bool, *form: Any) -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, _)):
        _Backward(code, Reader(code, args, part), Form(*form), wants_mask).run()
    return module
