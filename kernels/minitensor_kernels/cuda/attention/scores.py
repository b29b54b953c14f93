"""What becomes of the scores between two products: scaling, masking, the softmax and dropout.

A row's peak is subtracted from a score before all else, or a huge one would leave its rounding error in the exponent.
Without a mask the scale waits until then, so scores and the peaks in `log_sums` are bare products. Only these kernels
read such peaks: the tiled gradient follows the fused forward pass only for a mask's sake.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cuda import maths
from minitensor_kernels.cuda.attention.engine import BAND, QUAD, Engine, Form, Matrix, Place, column_of
from minitensor_kernels.cuda.maths import LOG2_E, fma, power_of_two
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.emit import Value, Variable

_WORD_BITS = 32

Terms = Callable[[int, int], Sequence[Value]]  # of the query of a matrix's element

greater, _log2 = (functools.partial(maths.instruction, name) for name in ("max", "lg2.approx.ftz"))


def _narrowed(word: Value) -> Value:
    return word.to("int32").bits("float32")


def over_quad(thread: Thread, combine: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = combine(value, thread.from_partner(value, distance))
    return value


def _fold(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """In two chains, so that an instruction seldom waits for the one before."""
    return combine(*(functools.reduce(combine, values[start::2]) for start in range(2)))


class Softmax:
    """Its arithmetic, in the units that the peaks of `log_sums` have."""

    def __init__(self, a: Any, is_masked: bool) -> None:
        self._is_masked, self.scale = is_masked, _narrowed(a.scale)
        size = emit.select(self.scale == 0, 1, greater(self.scale, -self.scale))
        self._factor = LOG2_E if is_masked else size * LOG2_E

    def scored(self, product: Value, bias: Value) -> Value:
        if self._is_masked:
            return fma(product, self.scale, bias)
        return emit.select(self.scale > 0, product, product * self._sign())

    def _sign(self) -> Value:
        """For a scale that is not positive. The factor always is, so as to keep the scores' order."""
        return emit.select(self.scale == 0, self.scale, -1)

    def weight(self, score: Value, peak: Value) -> Value:
        return power_of_two((score - self._finite(peak)) * self._factor)

    @staticmethod
    def _finite(peak: Value) -> Value:
        return emit.select(peak == -math.inf, 0, peak)

    def finished(self, peak: Value, total: Value) -> tuple[Value, list[Value]]:
        """The factor for a row's sums, and its two terms of `log_sums`. A blind row has sums of zero."""
        total = emit.select(total == 0, 1, total)
        return maths.reciprocal(total), [self._finite(peak), _log2(total) * math.log(2)]


class Scores(Softmax):
    """Those of one thread. Its rows are queries and its columns keys, or `by_keys` the reverse."""

    def __init__(self, thread: Thread, a: Any, form: Form, engine: Engine, top: Value) -> None:
        super().__init__(a, bool(form.mask_dtype))
        self._thread, self._a, self._step = thread, a, form.tile.step
        self._by_keys, self._mask_dtype = form.by_keys, form.mask_dtype
        self._queries, self._keys, self._reach = (x.to("int32") for x in (a.queries, a.keys, a.reach))
        self._warp_top, self._warp_rows = top + engine.warp_top, engine.warp_rows
        self._first_column = (thread.lane & (QUAD - 1)) * 2
        self.rows = [self._warp_top + (thread.lane >> 2) + more for more in range(0, engine.warp_rows, BAND)]
        self.kept_scale = thread.value(1, "float32")
        if hasattr(a, "dropout"):
            self.kept_scale = _narrowed(a.dropout.scale)
            self._seed, self._offset = (
                x.word if hasattr(x, "word") else thread.load(x.address) for x in (a.dropout.seed, a.dropout.offset)
            )

    def _query_and_key(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self._by_keys else (row, column)

    # Masking

    def masked(self, products: Matrix, place: Place) -> Matrix:
        """The scores of the columns that start at `place`. Those that a query may not see are -inf."""
        thread = self._thread
        if self._mask_dtype:
            products = self._with_mask(products, place)
        scores = [[thread.variable(x) for x in row] for row in products]
        if not self._mask_dtype:
            with thread.when(self.scale <= 0):
                sign = self._sign()
                for score in (score for row in scores for score in row):
                    score.value *= sign
        with thread.when(self._is_at_edge(place.row)):
            for row, held in zip(self.rows, scores, strict=True):
                edge = self._edge(row) - place.row - self._first_column
                for j, score in enumerate(held):
                    is_hidden = edge > column_of(j) if self._by_keys else edge < column_of(j)
                    score.value = emit.select(is_hidden, -math.inf, score.value)
        return [[score.value for score in row] for row in scores]

    def _edge(self, row: Value) -> Value:
        """The first query that sees a key, or the last key that a query sees."""
        return row - self._reach if self._by_keys else emit.least(row + self._reach, self._keys - 1)

    def _is_at_edge(self, left: Value) -> Value:
        if self._by_keys:
            return left < self._edge(self._warp_top + (self._warp_rows - 1))
        return left + (self._step - 1) > self._edge(self._warp_top)

    def _with_mask(self, products: Matrix, place: Place) -> Matrix:
        thread, mask, dtype = self._thread, self._a.mask, self._mask_dtype
        assert dtype
        last_row, last_column = self._query_and_key(self._queries - 1, self._keys - 1)
        row_step, column_step = (x.to("uint32").to("int64") for x in self._query_and_key(*mask.moves))
        starts = [place.in_head(mask) + emit.least(row, last_row).to("int64") * row_step for row in self.rows]
        scores: Matrix = [[] for _ in products]
        for j in range(len(products[0])):
            column = emit.least(place.row + self._first_column + column_of(j), last_column).to("uint32").to("int64")
            for start, row, held in zip(starts, products, scores, strict=True):
                entry = thread.load(start + column * column_step, dtype)
                if dtype == "bool":
                    held.append(emit.select(entry, row[j] * self.scale, -math.inf))
                else:
                    held.append(fma(row[j], self.scale, entry.to("float32")))
        return scores

    # Forward

    def unnormalised(self, scores: Sequence[Value], peak: Variable, total: Variable) -> tuple[list[Value], Value]:
        """Take a row's next scores into its running peak, and into this thread's share of its total.

        Returns their weights against the new peak, and the factor that brings earlier weights to it.
        """
        highest, before = over_quad(self._thread, greater, _fold(greater, scores)), peak.value
        peak.value = greater(before, highest)
        decay, *weights = (self.weight(score, peak.value) for score in (before, *scores))
        total.value = fma(total.value, decay, _fold(Value.__add__, weights))
        return weights, decay

    def normaliser(self, peak: Value, share: Value) -> tuple[Value, list[Value]]:
        """`finished`, from this thread's share of the total."""
        factor, terms = self.finished(peak, over_quad(self._thread, Value.__add__, share))
        return factor * self.kept_scale, terms

    # Backward

    def terms(self, peak: Value, rest: Value, level: Value) -> list[Value]:
        """What backward needs of a query, from its `log_sums` and its level: the sum of dout * out."""
        return [peak, rest * LOG2_E, level]

    def weights(self, scores: Matrix, terms: Terms) -> Matrix:
        def weight(score: Value, shift: Value, rest: Value, _: Value) -> Value:
            return power_of_two(fma(score - shift, self._factor, -rest))

        return [[weight(score, *terms(i, j)) for j, score in enumerate(row)] for i, row in enumerate(scores)]

    def grads(self, weights: Matrix, dweights: Matrix, terms: Terms) -> Matrix:
        """Of the scores, but for the scale."""
        return [
            [weight * fma(dweights[i][j], self.kept_scale, -terms(i, j)[-1]) for j, weight in enumerate(row)]
            for i, row in enumerate(weights)
        ]

    # Dropout

    def dropper(self, place: Place) -> Callable[[Matrix], Matrix]:
        """A function that zeroes what the dropout op would, in the whole matrix of weights. It does not scale."""
        if not hasattr(self._a, "dropout"):
            return lambda matrix: matrix
        thread, a = self._thread, self._a
        assert self._step // QUAD <= _WORD_BITS
        row_step, column_step = self._query_and_key(a.keys, thread.value(1))
        first = place.head.to("int64") * a.queries * a.keys + (place.row + self._first_column).to("int64") * column_step
        kept = [thread.variable(0, "int32") for _ in self.rows]
        # A draw takes some forty instructions, so this stays a loop, which leaves a bit for each.
        with thread.loop(0, thread.value(self._step // BAND, "int32")) as band:
            for (row, bits), j in itertools.product(zip(self.rows, kept, strict=True), range(2)):
                index = first + row.to("int64") * row_step + (band * BAND + j).to("int64") * column_step
                is_kept = maths.uniform(self._seed, self._offset, index) >= _narrowed(a.dropout.p)
                bits.value |= is_kept.to("int32") << (2 * band + j)
        return lambda matrix: [
            [emit.select(((bits.value >> j) & 1) != 0, x, 0) for j, x in enumerate(row)]
            for row, bits in zip(matrix, kept, strict=True)
        ]
