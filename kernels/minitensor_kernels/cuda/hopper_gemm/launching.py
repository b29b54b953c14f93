"""From a product's operands, and what is to become of its result, to launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import Divisor
from minitensor_kernels.cuda.hopper_gemm import epilogue, tiling
from minitensor_kernels.cuda.hopper_gemm.operands import Operand
from minitensor_kernels.cuda.hopper_gemm.tiles import MOST_TERMS, Block
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.epilogue import Epilogue, Moments
from minitensor_kernels.expression import Buffer, Call, Expr, Strided, lower, number
from minitensor_kernels.layout import ceil_div, round_up
from minitensor_kernels.operands import Assignments

_BAND = 16  # tiles, one below the other


def _substituted(value: Expr, leaf: Callable[[Strided], Expr], done: dict[Expr, Expr]) -> Expr:
    """The tree with other leaves. Subtrees that were shared stay shared."""
    if value not in done:
        if isinstance(value, Call):
            done[value] = replace(value, arguments=tuple(_substituted(x, leaf, done) for x in value.arguments))
        else:
            done[value] = leaf(value) if isinstance(value, Strided) else value
    return done[value]


def _memory_of(x: Buffer) -> tuple[Any, ...]:
    """Equal for buffers that visit the same elements in the same order."""
    return x.dtype, x.address, tuple(layout.coalesce(x.shape, [x.strides], range(len(x.shape))))


def _overlap(x: Buffer, y: Buffer) -> bool:
    def end(z: Buffer) -> int:
        return z.address.constant + sum((n - 1) * step for n, step in zip(z.shape, z.byte_strides, strict=True)) + 1

    return x.address.operands == y.address.operands and x.address.constant < end(y) and y.address.constant < end(x)


class Product:
    """One product in a plan. `out` is [batch, dimensions of rows, columns]."""

    def __init__(
        self, plan: GridPlan, role: str, out: Buffer, sides: tuple[Operand, Operand], turns: int, bias: Buffer | None
    ) -> None:
        self._plan, self._out, self._sides = plan, out, sides
        self._bias = bias and plan.dense(bias.expand(out.shape[-1:]))
        self._problem = problem = tiling.Problem(role, out.shape[0], math.prod(out.shape[1:-1]), out.shape[-1], turns)
        self._tile, self._splits = tile, splits = tiling.choose(problem)
        self._value = out.restride((), ())  # stands for the rounded product in expressions
        if splits > 1:
            padded = round_up(problem.rows, tile.rows), round_up(problem.columns, tile.columns)
            self._partials = plan.temporary("float32", [splits, problem.batches, *padded])

    def add(self, ending: Epilogue) -> Moments | None:
        """Add the launches that fill `out`."""
        self._ending, self._first_grid = ending, len(self._plan.grids)
        measures = ending.measures and self._splits == 1 and not (ending.residual or ending.relu)
        stored = ending.for_view(self._out).applied_to(self._value, self._out.dtype)
        table = self._add(self._out.shape, {self._out: stored}, (), measures)
        self._last_grid = self._plan.grids[-1]
        return Moments(table, self._tile.rows, self._problem.rows) if table else None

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
        is_same = _memory_of(out) == _memory_of(self._out) and out.shape[-1] == self._problem.columns
        if not (is_last and is_same and self._problem.batches == 1) or self._ending.measures:
            return None
        if terms and (self._splits > 1 or len(terms) > MOST_TERMS or any(x.dtype != "float32" for x in terms)):
            return None

        value = self._ending.for_view(out).applied_to(self._value, out.dtype)
        contents: dict[object, Expr] = {_memory_of(out): value}

        def current(leaf: Strided) -> Expr:
            view = viewed(leaf)
            return contents.setdefault(_memory_of(view), view) if isinstance(view, Buffer) else view

        done: dict[Expr, Expr] = {}
        trees = {viewed(x): new if isinstance(new, Expr) else number(new) for x, new in assignments.items()}
        stores = {x: _substituted(tree.to(x.dtype), current, done) for x, tree in trees.items()}
        if keep and all(_memory_of(x) != _memory_of(out) for x in stores):
            stores[out] = value
        contents |= {_memory_of(x): new for x, new in stores.items()}
        done = {}
        terms = [_substituted(term, current, done) for term in terms]
        read = [x for x in lower([*stores.values(), *terms]).leaves if isinstance(x, Buffer) and x is not self._value]
        if any(_overlap(x, y) and _memory_of(x) != _memory_of(y) for x in read for y in (out, *stores)):
            return None  # an element would be read by one block and written by another

        del self._plan.grids[self._first_grid :]
        table = self._add(out.shape, stores, terms, measures=False)
        return [
            table.slice(1, at, 1).restride(table.shape[::2], table.strides[::2]) for at in range(len(terms)) if table
        ]

    def _add(
        self, shape: Sequence[int], stores: dict[Buffer, Expr], terms: Sequence[Expr], measures: bool
    ) -> Buffer | None:
        """Returns the table of each tile's sums, if there is one."""
        if self._splits > 1:
            self._add_in_parts(shape, stores)
            return None
        recipe, given = epilogue.describe(self._value, shape, stores, terms, measures)
        given["rows"], table = self._problem.rows, None
        if recipe.table_rows:
            runs = ceil_div(self._problem.rows, self._tile.rows)
            table = self._plan.temporary("float32", [runs, recipe.table_rows, self._problem.columns])
            given["table"] = table.address, *table.byte_strides[:2]
        named: dict[str, Any] = {"bias": (self._bias.address, self._problem.columns)} if self._bias else {}
        self._add_grid(Block(self._tile, True, recipe.table_rows), named | {"epilogue": given}, tuple(recipe))
        return table

    def _add_in_parts(self, shape: Sequence[int], stores: dict[Buffer, Expr]) -> None:
        partials = self._partials
        self._add_grid(Block(self._tile, False), {"partials": (partials.address, partials.byte_strides)}, None)
        rows = (stride * partials.strides[2] for stride in layout.dense_strides(shape[1:-1]))
        parts = partials.restride([self._splits, *shape], [*partials.strides[:2], *rows, 1])

        def finish(total: Expr) -> Assignments:
            value, done = (total + self._bias if self._bias else total).to(self._out.dtype), dict[Expr, Expr]()
            return {
                x.unsqueeze(0): _substituted(tree, lambda leaf: value if leaf is self._value else leaf, done)
                for x, tree in stores.items()
            }

        self._plan.reduce_and_map("add", [parts], [0], finish)

    def _add_grid(self, block: Block, named: dict[str, Any], recipe: tuple[Any, ...] | None) -> None:
        plan, problem, tile, (left, right) = self._plan, self._problem, self._tile, self._sides
        down, tasks = ceil_div(problem.rows, tile.rows), problem.tile_count(tile) * self._splits
        band = next(size for size in range(_BAND, 0, -tile.cluster) if down % size == 0)
        blocks = min(tasks, plan.queue.card.properties.multi_processor_count // tile.cluster * tile.cluster)
        common = {
            "fault_record": plan.queue.fault_record,
            "tasks": tasks,
            "blocks": blocks,
            "band": Divisor(band),
            "columns": Divisor(ceil_div(problem.columns, tile.columns)),
            "bands": Divisor(down // band),
            "batches": Divisor(problem.batches),
            "turns": problem.turns,
            "split_turns": ceil_div(problem.turns, self._splits),
            "left": left.arguments(tile.rows),
            "right": right.arguments(tile.columns, tile.cluster),
        }
        variant = tuple(tile), self._out.dtype, (left.transposed, right.transposed), recipe
        kernel = Kernel("cuda.hopper_gemm.kernel", "build", variant)
        plan.add_grid(kernel, blocks, common | named, block.threads, block.shared_bytes, 1, tile.cluster)
