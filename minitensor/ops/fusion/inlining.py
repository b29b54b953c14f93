"""A plan that stands between several ops and the device, and keeps what they pass to each other out of memory.

It notes each map as the definition of the elements that it writes, and puts that in the place of any view of them that
is read later. So a fold takes in the pointwise work before it, and the maps after it go through the same rows. A join
defines its result piece by piece, and a map that reads several pieces is cut where they meet. What cannot be followed
through a view is stored after all. Nothing is reordered or contracted, but for the terms of a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from minitensor.ops.tensor.views import view_strides
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Call, Expr, Late, Position, Strided, lower, number
from minitensor_kernels.operands import Assignments, Loop
from minitensor_kernels.plan import Plan
from minitensor_kernels.rewriting import substituted
from minitensor_kernels.rows import totals_in

Leaf = TypeVar("Leaf", bound=Strided)

_FIRST_NAME = -1 << 16  # with those below it, the operands that stand for values with no address as yet
_MOST_CUTS = 3  # one within another


class _Opaque(Exception):
    """No strides lead from a view to the elements that define it."""


class _Crossing(Exception):
    """A view runs past an end, along `dim` and after `size` elements. Halves or rows of that size might not."""

    def __init__(self, dim: int, size: int, repeats: bool) -> None:
        self.dim, self.size, self.repeats = dim, size, repeats


class _Piece(NamedTuple):
    view: Buffer
    value: Expr


@dataclass
class _Value:
    whole: Buffer
    home: Late | None
    pieces: list[_Piece] = field(default_factory=list)  # that are yet to be stored. Later ones lie over earlier ones


class _Walk(NamedTuple):
    """A view, in indices along some loops."""

    first: list[int]
    last: list[int]
    steps: list[list[int]]  # for each of its dimensions


def _walk(view: Buffer, through: Buffer, loops: Sequence[Loop]) -> _Walk:
    def indices(count: int) -> list[int]:
        found = []
        for _, (stride, *_) in loops:
            index, count = divmod(count, stride)
            found.append(index)
        if count or min(found, default=0) < 0:
            raise _Opaque
        return found

    if view.dtype != through.dtype:
        raise _Opaque
    first = last = indices((view.address.constant - through.address.constant) // view.itemsize)
    steps = [indices(stride * (size > 1)) for size, stride in zip(view.shape, view.strides, strict=True)]
    for dim, (size, step) in enumerate(zip(view.shape, steps, strict=True)):
        last = [index + (size - 1) * move for index, move in zip(last, step, strict=True)]
        for (length, _), move in zip(loops, step, strict=True):
            if move and not length % move and 1 < (inner := length // move) < size and not size % inner:
                raise _Crossing(dim, inner, repeats=True)
    if any(index >= length for index, (length, _) in zip(last, loops, strict=True)):
        raise _Opaque
    return _Walk(first, last, steps)


def _moved(leaf: Strided, count: int) -> Expr:
    """The leaf from so many elements further on."""
    if not count:
        return leaf
    if isinstance(leaf, Buffer):
        return replace(leaf, address=leaf.address + count * leaf.itemsize)
    if isinstance(leaf, Position):
        return leaf + count
    raise _Opaque


def _seen_through(piece: _Piece, view: Buffer) -> Expr:
    """The definition of a view that lies within the piece."""
    own, order = piece.view, layout.memory_order(piece.view.strides)

    def leaf_for(leaf: Strided) -> Expr:
        loops = layout.coalesce(own.shape, [own.strides, leaf.expand(own.shape).strides], order)
        walk = _walk(view, own, loops)
        offset, *strides = (
            sum(index * stride for index, (_, (_, stride)) in zip(indices, loops, strict=True))
            for indices in (walk.first, *walk.steps)
        )
        return _moved(leaf.restride(view.shape, strides), offset)

    return substituted([piece.value], leaf_for)[0]


def _piece_under(view: Buffer, value: _Value) -> _Piece:
    whole = value.whole
    if len(value.pieces) == 1 and (value.pieces[0].view.numel, view.dtype) == (whole.numel, whole.dtype):
        return value.pieces[0]
    dims = (dim for dim in layout.memory_order(whole.strides) if whole.shape[dim] > 1)
    loops = [(whole.shape[dim], (whole.strides[dim],)) for dim in dims]
    ours = _walk(view, whole, loops)
    for piece in reversed(value.pieces):
        try:
            theirs = _walk(piece.view, whole, loops)
        except _Crossing:
            break
        bounds = list(zip(ours.first, ours.last, theirs.first, theirs.last, strict=True))
        if any(last < low or high < first for first, last, low, high in bounds):
            continue
        if piece.view.numel != math.prod(high - low + 1 for _, _, low, high in bounds):  # it has gaps
            break
        for loop, (first, last, low, high) in enumerate(bounds):
            if edge := next((x for x in (low, high + 1) if first < x <= last), 0):
                dim, *others = (dim for dim, step in enumerate(ours.steps) if step[loop])
                if others:
                    raise _Opaque
                raise _Crossing(dim, layout.ceil_div(edge - first, ours.steps[dim][loop]), repeats=False)
        return piece
    raise _Opaque


def _in_rows(x: Leaf, dim: int, size: int) -> Leaf:
    """With one dimension as two, of which the inner has that size."""
    shape = *x.shape[:dim], x.shape[dim] // size, size, *x.shape[dim + 1 :]
    return x.restride(shape, (*x.strides[:dim], x.strides[dim] * size, *x.strides[dim:]))


def _halves(piece: _Piece, dim: int, size: int) -> Iterator[_Piece]:
    for start, length in (0, size), (size, piece.view.shape[dim] - size):
        view = piece.view.slice(dim, start, length)

        def leaf_for(leaf: Strided, start: int = start, view: Buffer = view) -> Expr:
            strides = leaf.expand(piece.view.shape).strides
            return _moved(leaf.restride(view.shape, strides), start * strides[dim])

        yield _Piece(view, substituted([piece.value], leaf_for)[0])


def _as_stored(value: Expr | float, dtype: str) -> Expr:
    """A bare number would take the dtype of its neighbours, where a tensor of that number gives them its own."""
    value = (value if isinstance(value, Expr) else number(value)).to(dtype)
    return value if isinstance(value, Call | Strided) else Call(dtype, "cast", (value,))


class Inlining:
    """Ops that only map and fold take it for their `Plan`. None may overwrite what was read. End with `flush`."""

    compute, dense, widened, map_each = Plan.compute, Plan.dense, Plan.widened, Plan.map_each

    def __init__(self, plan: Plan) -> None:
        self._plan, self.accumulator = plan, plan.accumulator
        plan.may_recut_rows = True
        self._values: dict[tuple[int, ...], _Value] = {}
        self._column_sums: list[Callable[[], None]] = []
        self._distinct: dict[tuple[Any, ...], Expr] = {}

    def declare(self, dtype: str, shape: Sequence[int], strides: Sequence[int], home: Late | None = None) -> Buffer:
        """A value with no gaps for the ops to write. With a `home`, it ends up there."""
        whole = Buffer(dtype, tuple(shape), tuple(strides), Late((_FIRST_NAME - len(self._values),)))
        self._values[whole.address.operands] = _Value(whole, home)
        return whole

    def temporary(self, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Buffer:
        return self.declare(dtype, shape, layout.dense_strides(shape, order))

    def _value_of(self, x: Strided) -> _Value | None:
        return self._values.get(x.address.operands) if isinstance(x, Buffer) else None

    def _at_home(self, view: Buffer) -> Buffer:
        value = self._values[view.address.operands]
        value.home = value.home or self._plan.temporary(value.whole.dtype, value.whole.shape).address
        return replace(view, address=value.home + view.address.constant)

    def _store(self, value: _Value) -> None:
        for view, definition in value.pieces:
            self._plan.map({self._at_home(view): definition})
        value.pieces.clear()

    def _shared(self, x: Expr, done: dict[Expr, Expr]) -> Expr:
        """With one object for each distinct value, so that each is read or computed once."""
        if x not in done:
            new = replace(x, arguments=tuple(self._shared(y, done) for y in x.arguments)) if isinstance(x, Call) else x
            done[x] = self._distinct.setdefault((type(new), *vars(new).values()), new)
        return done[x]

    def _inlined(
        self, trees: Sequence[Expr], shape: Sequence[int], may_cross: Callable[[_Crossing], bool]
    ) -> list[Expr]:
        """The trees in terms of memory. A crossing that the caller can do something about is raised."""

        def leaf_for(x: Any) -> Expr:
            if not (value := self._value_of(x)):
                return x.expand(shape)
            if value.pieces:
                try:
                    return _seen_through(_piece_under(x.expand(shape), value), x.expand(shape))
                except (_Crossing, _Opaque) as problem:
                    if isinstance(problem, _Crossing) and may_cross(problem):
                        raise
                    self._store(value)
            else:
                self._add_column_sums()  # it may be one of those
            return self._at_home(x).expand(shape)

        done: dict[Expr, Expr] = {}
        return [self._shared(tree, done) for tree in substituted(trees, leaf_for)]

    def _define(self, piece: _Piece, cuts_left: int) -> None:
        view, tree = piece
        may_cut = cuts_left > 0 and not totals_in([tree])
        try:
            (tree,) = self._inlined([tree], view.shape, lambda crossing: crossing.repeats or may_cut)
        except _Crossing as crossing:
            dim, size = crossing.dim, crossing.size
            if crossing.repeats:
                (tree,) = substituted([tree], lambda x: _in_rows(x.expand(view.shape), dim, size))
                view, value = _in_rows(view, dim, size), self._values[view.address.operands]
                if view.numel == value.whole.numel:  # so that its pieces will have no gaps
                    value.whole = view
                self._define(_Piece(view, tree), cuts_left)
            else:
                for half in _halves(piece, dim, size):
                    self._define(half, cuts_left - 1)
        else:
            self._values[view.address.operands].pieces.append(_Piece(view, tree))

    def map(self, assignments: Assignments) -> None:
        for out, value in assignments.items():
            if out.numel:
                self._define(_Piece(out, _as_stored(value, out.dtype)), _MOST_CUTS)

    def _terms(self, values: Sequence[Expr], shape: Sequence[int], may_split: bool) -> list[Expr]:
        """A fold takes its shape and its order from memory, so it has to read some."""
        terms = self._inlined(values, shape, lambda crossing: crossing.repeats and may_split)
        if all(any(isinstance(leaf, Buffer) for leaf in lower([term]).leaves) for term in terms):
            return terms
        for value in filter(None, map(self._value_of, lower(values).leaves)):
            self._store(value)
        return self._inlined(values, shape, lambda crossing: False)

    def _totals(self, combine: str, values: Sequence[Expr], x: Buffer, dims: Sequence[int]) -> Sequence[Any]:
        try:
            return self._plan.reduce_rows(combine, self._terms(values, x.shape, may_split=True), x, dims)
        except _Crossing as crossing:
            at, size = crossing.dim, crossing.size
        values = substituted(values, lambda leaf: _in_rows(leaf.expand(x.shape), at, size))
        dims = [dim for dim in range(len(x.shape) + 1) if dim - (dim > at) in dims]
        return self._totals(combine, values, _in_rows(x, at, size), dims)

    def reduce_rows(
        self,
        combine: str,
        values: Sequence[Expr],
        x: Buffer,
        dims: Sequence[int],
        finish: Callable[[Expr], Expr] | None = None,
    ) -> Sequence[Expr]:
        kept, totals = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape)), list[Expr]()
        for total in self._totals(combine, values, x, dims):
            strides = view_strides(total, kept)
            totals.append(total.restride(kept, strides) if strides else self._plan.dense(total).reshape(*kept))
        return [*map(finish, totals)] if finish else totals

    def reduce_and_map(
        self, combine: str, values: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]
    ) -> None:
        """Sums down the columns wait for the last map, as they end the pass over the rows."""
        leaves = lower(values).leaves
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in leaves))
        if 0 not in dims:
            x = next(leaf for leaf in leaves if isinstance(leaf, Buffer) and leaf.shape == shape)
            self.map(finish(*self.reduce_rows(combine, values, x, dims)))
            return
        terms = self._terms(values, shape, may_split=False)

        def at_home(*totals: Buffer) -> Assignments:
            return {self._at_home(out): value for out, value in finish(*totals).items()}

        self._column_sums.append(lambda: self._plan.reduce_and_map(combine, terms, dims, at_home))

    def _add_column_sums(self) -> None:
        while self._column_sums:
            self._column_sums.pop(0)()

    def flush(self, results: Sequence[Buffer]) -> None:
        """Store these. Pieces of one shape share a pass, and those that read folds go first, for the rest to join."""
        maps: dict[tuple[int, ...], dict[Buffer, Expr]] = {}
        for value in filter(None, map(self._value_of, results)):
            if sum(piece.view.numel for piece in value.pieces) > value.whole.numel:
                self._store(value)
            for view, definition in value.pieces:
                maps.setdefault(view.shape, {})[self._at_home(view)] = definition
        if any(totals_in(each.values()) for each in maps.values()):
            for each in sorted(maps.values(), key=lambda each: (not totals_in(each.values()), -next(iter(each)).numel)):
                self._plan.map(each)
        elif maps:
            self._plan.map_each([*maps.values()])
        self._add_column_sums()
