"""Attention for any device, a tile at a time: some heads, a block of their queries, and every key that those may see.

A tile holds whole rows of scores, so its softmax is exact at once. All tiles take the same room in the workspace, which
therefore grows with the number of keys and not with its square. Half precision is computed as float32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.expression import Buffer, Expr, Number, call, position, where

if TYPE_CHECKING:
    from minitensor_kernels.plan import Plan

# Short blocks skip more of a causal mask, and long ones read the keys less often.
_LEAST_ROWS, _MOST_ROWS, _WANTED_BLOCKS = 64, 256, 8
# Below these exponents a weight counts as zero. Subnormal numbers would slow a processor a hundredfold.
NEGLIGIBLE = {"float32": -80.0, "float64": -700.0}

Box = tuple[tuple[int, int], ...]  # a start and a size for each of the first dimensions


class Dropout(NamedTuple):
    p: Number
    scale: Number
    seed: Number | Buffer  # a Graph keeps these two in memory
    offset: Number | Buffer


class Problem(NamedTuple):
    """q is [..., L, E], k is [..., S, E] and v is [..., S, V]. The mask has as many dimensions, and broadcasts.

    The last dimension of the batch may be a group of q's heads that share one head of k and v.
    """

    q: Buffer
    k: Buffer
    v: Buffer
    mask: Buffer | None
    scale: Number
    dropout: Dropout | None
    is_causal: bool


def _cut(x: Buffer, box: Box) -> Buffer:
    """Dimensions of size 1 are left to broadcast."""
    for dim, (start, size) in enumerate(box):
        x = x if x.shape[dim] == 1 else x.slice(dim, start, size)
    return x


def _transposed(x: Buffer) -> Buffer:
    return x.permute(*range(len(x.shape) - 2), -1, -2)


def _runs(total: int, most: int) -> list[tuple[int, int]]:
    return [(start, min(most, total - start)) for start in range(0, total, most)]


def _slabs(batch: Sequence[int], most_heads: int) -> Iterator[Box]:
    """Boxes that cover the batch, each with no more than this many heads."""
    cuts = []
    for size in reversed(batch):
        pieces = layout.ceil_div(size, max(most_heads, 1))
        cuts.append(_runs(size, layout.ceil_div(size, pieces)))
        most_heads //= size
    return itertools.product(*reversed(cuts))


def _exp(x: Expr) -> Expr:
    is_negligible = x < NEGLIGIBLE[x.dtype]
    return where(is_negligible, 0, call("exp", where(is_negligible, 0, x)))


class TiledAttention:
    def __init__(self, plan: Plan, problem: Problem) -> None:
        q, k, v, self._mask, self._scale, self._dropout, self._is_causal = problem
        self._plan, self._q = plan, q
        self._k, self._v = (x.expand([*q.shape[:-2], *x.shape[-2:]]) for x in (k, v))
        self._dtype, self._shape = widened(q.dtype), (*q.shape[:-1], k.shape[-2])
        self._last = len(q.shape) - 1
        self._rows = min(layout.round_up(max(k.shape[-2] // _WANTED_BLOCKS, 1), _LEAST_ROWS), _MOST_ROWS)

    def _each_slab(self) -> Iterator[Box]:
        *batch, queries, keys = self._shape
        for slab in _slabs(batch, self._plan.tile_elements // (min(self._rows, queries) * keys)):
            with self._plan.scope():
                yield slab

    def _each_tile(self, slab: Box) -> Iterator[Box]:
        *_, queries, keys = self._shape
        for top, rows in _runs(queries, self._rows):
            with self._plan.scope():
                yield *slab, (top, rows), (0, min(top + rows, keys) if self._is_causal else keys)

    def _operand(self, x: Buffer) -> Buffer:
        """Keys or values as the products read them fastest, if enough tiles read them to pay for a copy."""
        x = self._plan.widened(x)
        return self._plan.dense(x) if self._shape[-2] > self._rows else x

    def _product(self, a: Buffer, b: Buffer) -> Buffer:
        plan = self._plan
        out = plan.temporary(self._dtype, [*a.shape[:-1], b.shape[-1]])
        with plan.scope():
            (plan.matmul_of_widened if is_half(self._q.dtype) else plan.matmul)(out, a, b)
        return out

    def _sum(self, terms: Expr, dims: Sequence[int]) -> Expr:
        return self._plan.reduce("add", [terms.to(self._plan.accumulator(self._dtype))], dims)[0].to(self._dtype)

    def _scores(self, tile: Box, q: Buffer, k_transposed: Buffer) -> Buffer:
        """Scaled and masked."""
        plan, ((top, rows), (_, keys)) = self._plan, tile[-2:]
        if not is_half(self._q.dtype):  # which the tensor cores would round again after scaling
            q = plan.compute(q * self._scale, q.shape)
        scores = self._product(plan.widened(q), k_transposed.slice(-1, 0, keys))
        value = scores * self._scale if is_half(self._q.dtype) else scores
        if self._mask:
            mask = _cut(self._mask, tile)
            value = where(mask, value, -math.inf) if mask.dtype == "bool" else value + mask.to(self._dtype)
        if value is not scores:
            plan.map({scores: value})
        if self._is_causal and top < keys:
            corner, shape = scores.slice(-1, top, keys - top), (rows, keys - top)
            plan.map({corner: where(position(shape, 1) > position(shape, 0), -math.inf, corner)})
        return scores

    def _kept(self, tile: Box, dropout: Dropout) -> Expr:
        """The factors that the dropout op would draw for this part of the whole matrix of weights."""
        (starts, sizes), places = zip(*tile, strict=True), position(self._shape)
        first = sum(start * stride for start, stride in zip(starts, places.strides, strict=True))
        draw = call(
            f"uniform_{self._dtype}", dropout.seed, dropout.offset, places.restride(sizes, places.strides) + first
        )
        return where(draw < dropout.p, 0, dropout.scale.to(self._dtype))

    def forward(self, out: Buffer, log_sums: Buffer) -> None:
        plan = self._plan
        if 0 in self._shape:
            plan.map_each([{out: 0}, {log_sums: 0}])
            return
        for slab in self._each_slab():
            k_transposed, v = self._operand(_transposed(_cut(self._k, slab))), self._operand(_cut(self._v, slab))
            for tile in self._each_tile(slab):
                block, keys = tile[:-1], tile[-1][1]
                weights = self._scores(tile, _cut(self._q, block), k_transposed)
                (peak,) = plan.reduce("maximum", [weights], [self._last])
                shift, rest = (_cut(log_sums, block).slice(-1, term, 1) for term in range(2))
                plan.map({shift: where(peak.eq(-math.inf), 0, peak)})
                plan.map({weights: _exp(weights - shift)})
                # The greatest weight is 1, unless the whole row is masked. Such a row gives zeros.
                total = call("maximum", self._sum(weights, [self._last]), 1)
                inverse = plan.temporary(self._dtype, peak.shape)
                plan.map({inverse: 1 / total, rest: call("log", total)})
                if self._dropout:
                    plan.map({weights: weights * self._kept(tile, self._dropout)})
                plan.map({_cut(out, block): self._product(weights, v.slice(-2, 0, keys)) * inverse})

    def backward(
        self, grads: Sequence[Buffer], dmask: Buffer | None, dy: Buffer, out: Buffer, log_sums: Buffer
    ) -> None:
        """`grads` are those of q, k and v."""
        plan = self._plan
        if 0 in self._shape:
            plan.map_each([{x: 0} for x in (*grads, dmask) if x])
        elif grads[1].shape != self._k.shape:
            by_head = [plan.temporary(x.dtype, x.shape) for x in (self._k, self._v)]
            self.backward([grads[0], *by_head], dmask, dy, out, log_sums)
            plan.map_each(
                [{x: self._sum(terms, [self._last - 2])} for x, terms in zip(grads[1:], by_head, strict=True)]
            )
        elif dmask:
            with plan.narrowing(dmask) as wide:
                plan.map({wide: 0})
                for slab in self._each_slab():
                    self._backward(slab, grads, wide, dy, out, log_sums)
        else:
            for slab in self._each_slab():
                self._backward(slab, grads, None, dy, out, log_sums)

    def _backward(
        self, slab: Box, grads: Sequence[Buffer], dmask: Buffer | None, dy: Buffer, out: Buffer, log_sums: Buffer
    ) -> None:
        plan, (dq, dk, dv), k = self._plan, grads, _cut(self._k, slab)
        k_transposed, v_transposed = (self._operand(_transposed(x)) for x in (k, _cut(self._v, slab)))
        k = self._operand(k)
        # The sums for k and v are kept transposed, so that no product has to transpose a tile.
        k_sum, v_sum = (plan.temporary(self._dtype, x.shape) for x in (k_transposed, v_transposed))
        plan.map_each([{k_sum: 0}, {v_sum: 0}])
        for tile in self._each_tile(slab):
            block, keys = tile[:-1], tile[-1][1]
            q, g = _cut(self._q, block), plan.dense(plan.widened(_cut(dy, block)))
            weights = self._scores(tile, q, k_transposed)
            dscores = self._product(g, v_transposed.slice(-1, 0, keys))
            level = plan.compute(self._sum(g * _cut(out, block), [self._last]), [*g.shape[:-1], 1])
            shift, rest = (_cut(log_sums, block).slice(-1, term, 1) for term in range(2))
            softmax = _exp(weights - shift - rest)
            if self._dropout:
                kept = self._kept(tile, self._dropout)
                plan.map({weights: softmax * kept, dscores: softmax * (dscores * kept - level)})
            else:
                plan.map({weights: softmax, dscores: softmax * (dscores - level)})
            for total, left, right in (v_sum, g, weights), (k_sum, plan.widened(q), dscores):
                with plan.scope():
                    part = total.slice(-1, 0, keys)
                    plan.map({part: part + self._product(_transposed(left), right)})
            plan.map({_cut(dq, block): self._product(dscores, k.slice(-2, 0, keys)) * self._scale})
            if dmask:
                part = _cut(dmask, tile)
                shared = [dim for dim, size in enumerate(part.shape) if size != dscores.shape[dim]]
                plan.map({part: part + (self._sum(dscores, shared) if shared else dscores)})
        plan.map({k_sum: k_sum * self._scale})
        plan.map_each([{_cut(dk, slab): _transposed(k_sum)}, {_cut(dv, slab): _transposed(v_sum)}])
