"""A plan that stands between several ops and the device, and does their maps and sums in as few passes as it can.

It holds back each `map` and each sum that ends in a map, until an op asks for anything else. Maps over the same
elements then become one, in which a value that was just written is not read again. Unrelated maps share a launch. A
product takes the maps and the sums of columns that follow it, and a sum takes the maps of its results. What does not
fit runs by itself, so the results are the same whatever the ops are. Only the terms of a sum may change their order.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from minitensor.ops.tensor.views import view_strides
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Call, Expr, Late, Number, Strided, lower, number
from minitensor_kernels.layout import Shape
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan
from minitensor_kernels.rewriting import overlap, substituted

Leaf = TypeVar("Leaf", bound=Strided)
Map = dict[Buffer, Expr]

_PRODUCTS = "matmul", "matmul_packed", "convolve", "convolve_input_grad"  # whose first argument is the result
_LAUNCH_NOTHING = "accumulator", "temporary"


class _CannotMerge(Exception):
    pass


class _Sums(NamedTuple):
    terms: Sequence[Expr]
    shape: Shape
    dims: Shape
    finish: Callable[..., Assignments]

    @property
    def result_shape(self) -> Shape:
        return tuple(1 if dim in self.dims else size for dim, size in enumerate(self.shape))

    def can_join(self, earlier: Sequence[_Sums]) -> bool:
        """Whether the terms are of the same dtype as theirs, and read nothing that they end in."""
        written = [out for each in earlier for out in each._outputs()]
        is_alike = all(each.terms[0].dtype == self.terms[0].dtype for each in earlier)
        return is_alike and not _any_overlap([*_buffers_in(self.terms), *self._outputs()], written)

    def _outputs(self) -> list[Buffer]:
        total = Buffer(
            self.terms[0].widen().dtype, self.result_shape, layout.dense_strides(self.result_shape), Late(())
        )
        return list(self.finish(*[total] * len(self.terms)))


def _as_map(assignments: Assignments) -> Map:
    return {out: x if isinstance(x, Expr) else number(x) for out, x in assignments.items()}


def _buffers_in(values: Iterable[Expr]) -> list[Buffer]:
    return [leaf for leaf in lower(list(values)).leaves if isinstance(leaf, Buffer)]


def _reshaped(x: Leaf, shape: Shape) -> Leaf:
    if x.numel != math.prod(shape) or (strides := view_strides(x, shape)) is None:
        raise _CannotMerge
    return x.restride(shape, strides).expand(shape)


def _in_memory_order(assignments: Map) -> Map:
    """The same map, with its dimensions as its first output has them in memory."""
    first = next(iter(assignments))
    order = layout.memory_order(first.strides)
    turned: list[Any] = substituted(
        [*assignments, *assignments.values()], lambda x: x.expand(first.shape).permute(*order)
    )
    return dict(zip(turned, turned[len(assignments) :], strict=False))


def _any_overlap(these: Iterable[Buffer], those: Collection[Buffer]) -> bool:
    return any(overlap(x, y) for x in these for y in those)


class _Pass:
    """Maps that run as one. It has one object for each distinct value, so that each is read or computed once."""

    def __init__(self, shape: Shape, product: Buffer | None = None) -> None:
        self.shape = shape
        self.assignments: Map = {}
        self._distinct: dict[tuple[Any, ...], Any] = {}
        self._product = [self._in_step(product, shape)] if product else []
        self._read = list(self._product)

    def _one_of(self, x: Any) -> Any:
        return self._distinct.setdefault((type(x), *vars(x).values()), x)

    def _in_step(self, x: Leaf, shape: Shape) -> Leaf:
        """A leaf of a map of that shape, as this pass goes through it."""
        leaf: Leaf = self._one_of(_reshaped(x.expand(shape), self.shape))
        return leaf

    def _rewritten(self, value: Expr, shape: Shape, forwards: bool, done: dict[Expr, Expr]) -> Expr:
        """With `forwards`, what the pass writes is replaced by the value that it writes there."""
        if value not in done:
            if isinstance(value, Call):
                arguments = tuple(self._rewritten(x, shape, forwards, done) for x in value.arguments)
                done[value] = self._one_of(replace(value, arguments=arguments))
            elif isinstance(value, Strided):
                leaf = self._in_step(value, shape)
                if isinstance(leaf, Buffer):
                    self._check(leaf, [*self.assignments, *self._product])
                done[value] = self._as_stored(leaf) if forwards and leaf in self.assignments else leaf
            else:
                done[value] = self._one_of(value)
        return done[value]

    def _as_stored(self, out: Any) -> Expr:
        value = self.assignments[out].to(out.dtype)
        # A bare number would take the dtype of its neighbours, where a tensor of that number gives them its own.
        return Call(out.dtype, "cast", (value,)) if isinstance(value, Number) else value

    @staticmethod
    def _check(buffer: Buffer, others: Iterable[Buffer]) -> None:
        """No element may depend on another of the same pass."""
        if any(x is not buffer and overlap(x, buffer) for x in others):
            raise _CannotMerge

    def is_related_to(self, assignments: Map) -> bool:
        """Whether the order of the two matters, or running them as one would save reading something twice."""
        read = _buffers_in(assignments.values())
        whole = [x for x in read if x.numel == math.prod(self.shape) and 0 not in x.strides]
        return _any_overlap([*read, *assignments], self.assignments) or _any_overlap([*whole, *assignments], self._read)

    def take(self, assignments: Map) -> bool:
        if self._product and len(self.shape) == 2:
            assignments = _in_memory_order(assignments)
        shape, done = next(iter(assignments)).shape, dict[Expr, Expr]()
        try:
            new = {self._in_step(out, shape): self._rewritten(x, shape, True, done) for out, x in assignments.items()}
            for out in new:
                self._check(out, [*self.assignments, *self._read])
        except _CannotMerge:
            return False
        self.assignments |= new
        self._read += _buffers_in(new.values())
        return True

    def take_leading(self, work: Iterable[Map | _Sums]) -> int:
        """Takes maps until one does not fit, and says how many."""
        return len(list(takewhile(lambda x: isinstance(x, dict) and self.take(x), work)))

    def terms_of(self, sums: _Sums) -> list[Expr] | None:
        """Those of sums over the columns of the pass's product, and None for other sums."""
        columns = 1 if len(self.shape) > 2 else len(sums.shape) - 1
        if len(self.shape) > 2 and sums.shape != self.shape:
            return None
        if set(range(len(sums.shape))).difference(sums.dims) != {columns} or sums.shape[columns] != self.shape[1]:
            return None
        try:
            return [self._rewritten(term, sums.shape, False, {}) for term in sums.terms]
        except _CannotMerge:
            return None


class Merging:
    """Ops take it for their `Plan`. Call `flush` after the last."""

    # They come down to the methods below.
    compute, dense, widened = Plan.compute, Plan.dense, Plan.widened

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._product: Buffer | None = None  # if it is the last thing that the device was given
        self._held: deque[Map | _Sums] = deque()

    def map(self, assignments: Assignments) -> None:
        if next(iter(assignments)).numel:
            self._held.append(_as_map(assignments))

    def reduce_and_map(
        self, combine: str, values: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]
    ) -> None:
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in lower(values).leaves))
        if combine == "add" and 0 not in shape:
            self._held.append(_Sums(values, shape, tuple(dims), finish))
        else:
            self.flush()
            self._plan.reduce_and_map(combine, values, dims, finish)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self._plan.scope():
            yield
            self.flush()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._plan, name)
        if name in _LAUNCH_NOTHING or not callable(member):
            return member

        def in_its_turn(*args: Any, **kwargs: Any) -> Any:
            self.flush()
            if name in _PRODUCTS and args[0].numel and (name != "matmul" or len(args[0].shape) == 2):
                self._product = args[0]
            return member(*args, **kwargs)

        return in_its_turn

    def flush(self, spent: Collection[Buffer] = ()) -> None:
        """Give the device all that is held back. Nothing reads `spent` afterwards."""
        product, self._product = self._product, None
        if product:
            self._finish_product(product, spent)
        while self._held:
            if isinstance(first := self._held[0], _Sums):
                sums = self._sums_in_turn(lambda x: x.terms if (x.shape, x.dims) == (first.shape, first.dims) else None)
                self._sum(sums, lambda terms, finish: self._plan.reduce_and_map("add", terms, first.dims, finish))
            elif len(maps := [each.assignments for each in self._unrelated_passes()]) == 1:
                self._plan.map(maps[0])
            else:
                self._plan.map_each(maps)

    def _unrelated_passes(self) -> list[_Pass]:
        passes: list[_Pass] = []
        while self._held and isinstance(assignments := self._held[0], dict):
            related = [each for each in passes if each.is_related_to(assignments)]
            if not related:
                passes += (related := [_Pass(next(iter(assignments)).shape)])
            if len(related) > 1 or not related[0].take(assignments):
                break
            self._held.popleft()
        return passes

    def _sums_in_turn(self, terms_of: Callable[[_Sums], Sequence[Expr] | None]) -> list[_Sums]:
        sums: list[_Sums] = []
        while self._held and isinstance(first := self._held[0], _Sums) and first.can_join(sums):
            if not (terms := terms_of(first)):
                break
            sums.append(first._replace(terms=terms))
            self._held.popleft()
        return sums

    def _drop(self, count: int) -> None:
        for _ in range(count):
            self._held.popleft()

    def _finish_product(self, product: Buffer, spent: Collection[Buffer]) -> None:
        tiles = _Pass(product.shape, product)
        self._drop(tiles.take_leading(self._held))
        sums = self._sums_in_turn(tiles.terms_of)
        later = _buffers_in(x for held in self._held for x in (held.values() if isinstance(held, dict) else held.terms))
        is_spent = _any_overlap([product], spent) and not _any_overlap([product], later)
        keep = not (is_spent or _any_overlap([product], tiles.assignments))
        if sums:
            self._sum(
                sums, lambda terms, finish: self._plan.finish_product(product, tiles.assignments, terms, keep, finish)
            )
        elif tiles.assignments:
            self._plan.finish_product(product, tiles.assignments, keep=keep)

    def _sum(self, sums: Sequence[_Sums], plan_sums: Callable[[list[Expr], Callable[..., Assignments]], None]) -> None:
        """Sums of one shape, in one reduction, which also takes the maps that follow it."""
        terms = list(dict.fromkeys(term for each in sums for term in each.terms))
        later, taken = list(self._held), 0

        def finish(*totals: Buffer) -> Assignments:
            nonlocal taken
            own = [x.finish(*(_reshaped(totals[terms.index(term)], x.result_shape) for term in x.terms)) for x in sums]
            ending = _Pass(next(iter(own[0])).shape)
            if not all(ending.take(_as_map(assignments)) for assignments in own):
                raise RuntimeError("sums that run as one must end in maps of one shape")
            taken = ending.take_leading(later)
            return ending.assignments

        plan_sums(terms, finish)
        del later[taken:]  # a device may call `finish` again, as more work joins the launch
        self._drop(taken)
