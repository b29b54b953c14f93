"""Adds the stages of an attention to a plan. Whatever cuts a sum depends on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minitensor_kernels import layout
from minitensor_kernels.attention import Problem
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands, pairs
from minitensor_kernels.cpu.attention import few_queries
from minitensor_kernels.cpu.attention.arguments import Job, Matrix
from minitensor_kernels.cpu.attention.blocks import WORD, lanes
from minitensor_kernels.cpu.attention.passes import TERMS, BackwardScratch, ForwardScratch, Grads, Inputs
from minitensor_kernels.cpu.attention.scores import PANEL, Draw, Form, Scratch, Walk
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.expression import Buffer, Strided, position
from minitensor_kernels.layout import ceil_div, round_up
from minitensor_kernels.operands import start_of

_FEW_QUERIES = 8  # more would fill enough of a vector to be faster in its lanes
_MOST_ROWS = 32  # of few queries, in a task
_LEAST_SHARE = 128  # of their keys
_WANTED_TASKS = 8  # with fewer heads, sums are cut so that more threads can help, at a price in workspace
_RUN_WIDTH = 512  # a run's panels times the width of a key and a value: what the second-level cache holds backward
_MULTIPLIES_PER_WORK = 8

Operand = tuple[Strided | None, Sequence[Any]]  # with its routines


def _fetch(x: Buffer, pairing: str | None = None) -> Kernel:
    return Kernel("cpu.attention.blocks", "build_fetch", (x.dtype, _is_consecutive(x), pairing))


def _read(x: Buffer | None) -> Operand:
    return x, [_fetch(x)] if x else []


def _written(x: Buffer) -> Operand:
    return x, [Kernel("cpu.attention.blocks", "build_store", (x.dtype, _is_consecutive(x)))]


def _is_consecutive(x: Buffer) -> bool:
    return x.strides[-1] == 1


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


class FusedAttention:
    def __init__(self, plan: StagedPlan, problem: Problem) -> None:
        q, k, v, mask, *_ = self._problem = problem
        self._plan, self._batch = plan, q.shape[:-2]
        self._sizes = self._queries, self._keys, *_ = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
        self._width, self._value_width = round_up(q.shape[-1], lanes()), round_up(v.shape[-1], lanes())
        self._heads = math.prod(self._batch)
        self._members = self._heads // math.prod(k.shape[:-2])
        self._mask = mask and mask.expand([*mask.shape[:-2], self._queries, self._keys])

    @classmethod
    def of(cls, plan: StagedPlan, problem: Problem) -> FusedAttention | None:
        """None for what these kernels do not serve."""
        q, _, v, *_ = problem
        return None if q.dtype == "float64" or 0 in q.shape + v.shape else cls(plan, problem)

    def forward(self, out: Buffer, log_sums: Buffer) -> None:
        # Backward rounds its scores as the panels do, so they serve wherever there are too few keys for time to matter.
        is_few = self._queries <= (_FEW_QUERIES if self._keys > PANEL else 1)
        if is_few and not (self._problem.is_causal or self._problem.dropout):
            self._forward_of_few(out, log_sums)
            return
        # Panels do not meet forward, so here the threads may have a say.
        panels = min(self._run_panels(), max(self._heads * self._queries // (PANEL * 4 * self._plan.threads), 1))
        runs = ceil_div(self._queries, panels * PANEL)
        own = ForwardScratch(terms=(panels * TERMS, PANEL), sums=(panels * self._value_width, PANEL))
        matrices = self._inputs(_written(out), log_sums)
        self._add_pass("forward", (), (self._heads * runs, 1, runs), (panels, 1, 1), own, matrices, self._batch)

    def backward(
        self, grads: Sequence[Buffer], dmask: Buffer | None, dout: Buffer, out: Buffer, log_sums: Buffer
    ) -> None:
        if self._queries == 1 and self._members > 1 and not self._problem.is_causal:
            self._backward_of_groups(grads, dmask, dout, out, log_sums)
            return
        plan, (dq, dk, dv), panels, dims = self._plan, grads, self._run_panels(), range(len(self._batch))
        # The heads that add to one part of the mask's gradient are neighbours, and so are the members of a group.
        grouped = dims[-1:] if self._members > 1 else ()
        shared = [dim for dim in dims if dmask and dmask.shape[dim] == 1 and dim not in grouped]
        order = [*(dim for dim in dims if dim not in (*shared, *grouped)), *shared, *grouped]
        sharers = math.prod(self._batch[dim] for dim in shared)
        owners = self._heads // self._members // sharers
        wanted = _power_of_two_from(ceil_div(_WANTED_TASKS, owners))
        chains = min(wanted, sharers)
        splits = 1 if dmask else min(wanted, self._members * ceil_div(self._queries, panels * PANEL))

        sums = [x if splits == 1 else plan.temporary("float32", [splits, *x.shape]) for x in (dk, dv)]
        mask_sums = dmask and self._room_for_mask_sums(dmask, chains)
        width, value_width, second = self._width, self._value_width, self._form().in_pairs * PANEL
        own = BackwardScratch(
            terms=(panels * TERMS, PANEL),
            douts=(panels * value_width, PANEL),
            dqueries=(panels * width, PANEL),
            query_rows=(panels * PANEL, width),
            dout_rows=(panels * PANEL, value_width),
            dscores=(PANEL + 1, PANEL),
            dkeys=(self._keys, width),
            dvalues=(self._keys, value_width),
            keys_down=(second, width),
            weights_along=(second, PANEL // 2),
            dscores_along=(second, PANEL // 2),
        )
        more = Grads(self._factor(dout), _written(dq), _written(sums[0]), _written(sums[1]), (mask_sums, []))
        matrices, parts = [*self._inputs(self._factor(out), log_sums), *more], splits * chains
        cuts, batch = (parts * owners, self._members, splits), (parts, *self._batch)
        order = [0, *(1 + dim for dim in order)]
        with plan.scope():
            self._add_pass("backward", (bool(dmask),), cuts, (panels, sharers, chains), own, matrices, batch, order)
        if splits > 1:
            for grad, terms in zip((dk, dv), sums, strict=True):
                self._add_up(grad, terms, [0])
        if dmask and mask_sums:
            if dmask.shape[-2] == 1:
                by_lane = mask_sums.restride(mask_sums.shape, (*mask_sums.strides[:-2], 1, mask_sums.strides[-1]))
                self._add_up(dmask, by_lane, [0, len(batch)])
            else:
                self._add_up(dmask, mask_sums.slice(-2, 0, self._queries), [0])

    def _backward_of_groups(self, grads: Sequence[Buffer], dmask: Buffer | None, *rows: Buffer) -> None:
        """The single queries of a group's heads pose as one head's, so that they share a panel."""

        def turned(x: Buffer) -> Buffer:
            return x.permute(*range(len(x.shape) - 3), -2, -3, -1)

        (q, _, _, mask, *_), (dq, dk, dv) = self._problem, grads
        fused = FusedAttention(self._plan, self._problem._replace(q=turned(q), mask=mask and turned(mask)))
        fused.backward((turned(dq), dk, dv), dmask and turned(dmask), *map(turned, rows))

    def _room_for_mask_sums(self, dmask: Buffer, chains: int) -> Buffer:
        """The queries lie along vectors. If they share a row of the mask, all their vectors are added to one."""
        *batch, queries, keys = dmask.shape
        last = len(dmask.shape)
        sums = self._plan.temporary(
            "float32", [chains, *batch, round_up(queries, lanes()), keys], [*range(last - 1), last, last - 1]
        )
        self._plan.map({sums: 0})
        return sums.restride(sums.shape, (*sums.strides[:-2], int(queries > 1), sums.strides[-1]))

    def _add_up(self, result: Buffer, terms: Buffer, dims: Sequence[int]) -> None:
        with self._plan.scope():
            self._plan.reduce_and_map("add", [terms], dims, lambda total: {result.unsqueeze(0): total})

    def _forward_of_few(self, out: Buffer, log_sums: Buffer) -> None:
        q, k, v, *_ = self._problem
        members = next(
            n for n in range(min(self._members, _MOST_ROWS // self._queries), 0, -1) if self._members % n == 0
        )
        owners, rows, step = self._heads // members, members * self._queries, few_queries.STEP
        splits = min(_power_of_two_from(ceil_div(_WANTED_TASKS, owners)), ceil_div(self._keys, _LEAST_SHARE))
        shares = self._plan.temporary("float32", [owners * splits * rows, self._value_width + lanes()])
        scratch = few_queries.Scratch(
            queries=(rows, self._width),
            stream=(step, max(self._width, self._value_width)),
            scores=(rows, round_up(ceil_div(self._keys, splits), step)),
            biases=(int(bool(self._mask)), round_up(self._keys, lanes())),
        )

        def streamed(x: Buffer) -> Operand:
            lies_as_read = x.dtype == "float32" and _is_consecutive(x) and x.shape[-1] % lanes() == 0
            return x, [_fetch(x), int(not lies_as_read)]

        matrices = few_queries.Matrices(
            _read(q), streamed(k), streamed(v), _read(self._mask), _written(out), (log_sums, ())
        )
        work = (owners + self._heads * self._queries // 4) * self._keys * sum(self._sizes[2:])
        table, cuts = (shares.address, shares.shape[1] * WORD), (owners * splits, members, splits)
        kernel = Kernel("cpu.attention.few_queries", "build_shares", (bool(self._mask),))
        arguments = self._add(kernel, cuts, False, table, scratch, matrices, work, self._batch)
        if splits > 1:
            self._plan.add_stage(Kernel(kernel.family, "build_merge"), arguments, shares.numel, 1)

    # Arguments

    def _form(self) -> Form:
        mask = ("queries" if self._mask.strides[-2] and self._queries > 1 else "keys") if self._mask else None
        return Form(self._problem.q.dtype == "bfloat16" and pairs.are_faster(), mask, bool(self._problem.dropout))

    def _run_panels(self) -> int:
        panels = ceil_div(self._queries, PANEL)
        return ceil_div(panels, ceil_div(panels, max(_RUN_WIDTH // (self._width + self._value_width), 1)))

    def _factor(self, x: Buffer) -> Operand:
        return x, [0, *(_fetch(x, pairing if self._form().in_pairs else None) for pairing in ("along", "down"))]

    def _inputs(self, out: Operand, log_sums: Buffer) -> Inputs:
        places = position([*self._batch, self._queries, self._keys])
        q, k, v = map(self._factor, self._problem[:3])
        return Inputs(q, k, v, _read(self._mask), (places, []), out, (log_sums, []))

    def _draw(self) -> Draw:
        if not self._problem.dropout:
            return Draw()
        p, scale, *stream = self._problem.dropout
        words = [0 if isinstance(x, Buffer) else x.word for x in stream]
        return Draw(p.word, scale.word, *words, *(x.address if isinstance(x, Buffer) else 0 for x in stream))

    def _add_pass(
        self,
        role: str,
        variant: tuple[bool, ...],
        cuts: tuple[int, int, int],
        runs: tuple[int, int, int],
        own: Sequence[tuple[int, int]],
        matrices: Sequence[Operand],
        batch: Sequence[int],
        order: Sequence[int] | None = None,
    ) -> None:
        (panels, sharers, chains), form = runs, self._form()
        reach = 0 if self._problem.is_causal else self._keys
        walk = Walk(Kernel("cpu.tile", "build_pack", ("float32",)), panels * PANEL, reach, sharers, chains)
        scratch = Scratch(
            staging=(PANEL, max(self._width, self._value_width, PANEL)),
            queries=(panels * self._width, PANEL),
            keys=(PANEL, self._width),
            values=(PANEL, self._value_width),
            scores=(PANEL + 1, PANEL),
            biases=(PANEL * bool(self._mask), PANEL),
        )
        work = self._heads * self._queries * self._keys * sum(self._sizes[2:]) // _MULTIPLIES_PER_WORK
        kernel = Kernel("cpu.attention.passes", f"build_{role}", (*variant, *form))
        self._add(kernel, cuts, form.in_pairs, [*walk, *self._draw()], [*scratch, *own], matrices, work, batch, order)

    def _add(
        self,
        kernel: Kernel,
        cuts: tuple[int, int, int],
        in_pairs: bool,
        records: Sequence[Any],
        blocks: Sequence[tuple[int, int]],
        matrices: Sequence[Operand],
        work: int,
        batch: Sequence[int],
        order: Sequence[int] | None = None,
    ) -> list[Any]:
        """`cuts` are the job's tasks, members and splits. `blocks` are the rows and words of each in the scratch.

        Returns the stage's arguments.
        """
        plan, (tasks, members, splits) = self._plan, cuts
        arguments, size = [*records], 0
        for rows, words in blocks:
            arguments += size, words * WORD
            size += round_up(rows * words * WORD, 64)
        steps, ndim = [], len(batch) + 2
        for x, routines in matrices:
            own = [0] * ndim
            if x:
                unit = x.itemsize if isinstance(x, Buffer) else 1
                own[-len(x.shape) :] = [step * unit if n > 1 else 0 for n, step in zip(x.shape, x.strides, strict=True)]
            steps.append(tuple(own))
            arguments += Matrix(start_of(x) if x else 0, *own[-2:], *routines)
        loops = layout.coalesce(batch, steps, order or range(len(batch)))
        threads = plan.parts_for(work, min(plan.threads, tasks))
        scratch = plan.temporary("uint8", [threads, size]).address
        multiply = Kernel("cpu.attention.blocks", "build_multiply", (in_pairs,))
        job = Job(0, tasks, multiply, *self._sizes, self._problem.scale.word, members, splits, scratch, size)
        arguments = [*job, *arguments, len(loops), *operands.table(loops)]
        plan.add_stage(kernel, arguments, work, threads)
        return arguments
