"""A product in a plan, which can take on the work that follows it. It holds what both GEMM kernels plan alike."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from minitensor_kernels import layout
from minitensor_kernels.cuda import tile_epilogue
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.tile_epilogue import MOST_TERMS, Recipe
from minitensor_kernels.epilogue import Epilogue, Moments
from minitensor_kernels.expression import Buffer, Expr, Strided, lower, number
from minitensor_kernels.operands import Assignments
from minitensor_kernels.rewriting import overlap, substituted
from minitensor_kernels.window import Window

Phase = Callable[[Window, Buffer, Buffer], "Product"]  # of an input gradient, from what `window.phases` gives


def stacked(x: Buffer, batch: Sequence[int]) -> Buffer | None:
    """[..., M, N] as [batch, M, N], where one matrix stands for a batch of the same; or None if that takes a copy."""
    x = x.expand([*batch, *x.shape[-2:]])
    (count, (step,)), *others = layout.coalesce(batch, [x.strides], range(len(batch))) or [(1, (0,))]
    return None if others else x.restride([count if step else 1, *x.shape[-2:]], [step, *x.strides[-2:]])


def _memory_of(x: Buffer) -> tuple[Any, ...]:
    """Equal for buffers that visit the same elements in the same order."""
    return x.dtype, x.address, tuple(layout.coalesce(x.shape, [x.strides], range(len(x.shape))))


class Product(ABC):
    """`out` is [batch, dimensions of rows, columns], and `bias` is [batch or 1, columns].

    A product whose depth is split leaves float32 sums for each part, and the pass that adds those finishes the result.
    """

    _tile_rows: int
    _splits: int

    def __init__(self, plan: GridPlan, out: Buffer, bias: Buffer | None) -> None:
        self._plan, self._out, self._bias = plan, out, bias and plan.dense(bias)
        self._batches, self._rows, self._columns = out.shape[0], math.prod(out.shape[1:-1]), out.shape[-1]
        self._value = out.restride((), ())  # stands for the rounded product in expressions

    @abstractmethod
    def _add_parts(self) -> Buffer:
        """Launch the kernel to leave [splits, batch, rows, columns], whose matrices may be padded."""

    @abstractmethod
    def _add_whole(self, ending: Epilogue) -> Moments | None:
        """Launch the kernel to fill `out`."""

    @abstractmethod
    def _add_with_epilogue(self, recipe: Recipe, arguments: dict[str, Any]) -> None:
        """Launch the kernel with a `TileEpilogue`."""

    def _has_tile_epilogue(self) -> bool:
        return True

    def add(self, ending: Epilogue) -> Moments | None:
        """Add the launches that fill `out`."""
        self._ending, self._first_grid, moments = ending.for_view(self._out), len(self._plan.grids), None
        if self._splits == 1:
            moments = self._add_whole(self._ending)
        else:
            self._parts, self._first_grid = self._add_parts(), len(self._plan.grids)
            self._sum_parts(self._out.shape, {self._out: self._ending.applied_to(self._value, self._out.dtype)})
        self._last_grid = self._plan.grids[-1]
        return moments

    def add_again(
        self, product: Buffer, assignments: Assignments, terms: Sequence[Expr], keep: bool
    ) -> list[Buffer] | None:
        """Replace those launches by ones that also do the work of `Plan.finish_product`, or else return None.

        Returns each term's sums over runs of rows, as [runs, columns].
        """
        order = 0, *range(2, len(product.shape)), 1

        def viewed(x: Any) -> Any:
            return x.expand(product.shape).permute(*order).unsqueeze(0)

        out, is_last = viewed(product), self._plan.grids[-1] is self._last_grid
        is_same = _memory_of(out) == _memory_of(self._out) and out.shape[-1] == self._columns
        if not (is_last and is_same and self._batches == 1) or self._ending.measures:
            return None
        if self._splits == 1 and not self._has_tile_epilogue():
            return None
        if terms and (self._splits > 1 or len(terms) > MOST_TERMS or any(x.dtype != "float32" for x in terms)):
            return None

        value = self._ending.for_view(out).applied_to(self._value, out.dtype)
        contents: dict[object, Expr] = {_memory_of(out): value}

        def current(leaf: Strided) -> Expr:
            view = viewed(leaf)
            return contents.setdefault(_memory_of(view), view) if isinstance(view, Buffer) else view

        trees = [(new if isinstance(new, Expr) else number(new)).to(x.dtype) for x, new in assignments.items()]
        stores = dict(zip(map(viewed, assignments), substituted(trees, current), strict=True))
        if keep and all(_memory_of(x) != _memory_of(out) for x in stores):
            stores[out] = value
        contents |= {_memory_of(x): new for x, new in stores.items()}
        terms = substituted(terms, current)
        read = [x for x in lower([*stores.values(), *terms]).leaves if isinstance(x, Buffer) and x is not self._value]
        if any(overlap(x, y) and _memory_of(x) != _memory_of(y) for x in read for y in (out, *stores)):
            return None  # an element would be read by one block and written by another

        del self._plan.grids[self._first_grid :]
        if self._splits > 1:
            self._sum_parts(out.shape, stores)
            return []
        if not (table := self._add_tiles(out.shape, stores, terms, measures=False)):
            return []
        return [table.slice(1, at, 1).restride(table.shape[::2], table.strides[::2]) for at in range(len(terms))]

    def _add_tiles(
        self, shape: Sequence[int], stores: dict[Buffer, Expr], terms: Sequence[Expr], measures: bool
    ) -> Buffer | None:
        """Returns each tile's sums, if there are any, as [tiles down, terms, columns]."""
        recipe, arguments = tile_epilogue.describe(self._value, shape, stores, terms, measures)
        arguments["rows"], table = self._rows, None
        if recipe.table_rows:
            runs = layout.ceil_div(self._rows, self._tile_rows)
            table = self._plan.temporary("float32", [runs, recipe.table_rows, self._columns])
            arguments["table"] = table.address, *table.byte_strides[:2]
        self._add_with_epilogue(recipe, arguments)
        return table

    def _sum_parts(self, shape: Sequence[int], stores: dict[Buffer, Expr]) -> None:
        *outer, pitch, _ = self._parts.strides
        rows = (stride * pitch for stride in layout.dense_strides(shape[1:-1]))
        parts = self._parts.restride([self._splits, *shape], [*outer, *rows, 1])
        bias = self._bias and self._bias.unsqueeze(*range(1, len(shape) - 1))

        def finish(total: Expr) -> Assignments:
            value = (total + bias if bias else total).to(self._out.dtype)
            trees = substituted(stores.values(), lambda leaf: value if leaf is self._value else leaf)
            return {x.unsqueeze(0): tree for x, tree in zip(stores, trees, strict=True)}

        self._plan.reduce_and_map("add", [parts], [0], finish)
