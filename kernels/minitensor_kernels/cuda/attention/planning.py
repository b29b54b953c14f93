"""Adds the launches of an attention to a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels.attention import Problem
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, Mapped
from minitensor_kernels.cuda.attention import few_queries
from minitensor_kernels.cuda.attention.engine import BAND, TERM_BYTES, Form
from minitensor_kernels.cuda.attention.passes import ENGINES
from minitensor_kernels.cuda.attention.tiling import choose_forms, has_few_queries, split_keys
from minitensor_kernels.cuda.attention.warpgroups import STRIP
from minitensor_kernels.cuda.driver import TensorMap
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP
from minitensor_kernels.expression import Buffer, Narrowed, Number
from minitensor_kernels.layout import ceil_div, round_up

_BATCH_DIMS = 3  # as many as a tensor map has room for
_MOST_ROWS = INDEX_LIMIT // 32  # so that they count in 32 bits, even with each head padded to a tile
_MOST_HEIGHT = 4  # rows of few queries, for whose sums a thread has registers
_SECTION_BYTES = 12 << 20  # that stream past the blocks of a section, and should stay in the cache meanwhile


def _is_chunked(x: Buffer) -> bool:
    """Whether each row is a run of aligned chunks of its own."""
    *outer, (width, step) = zip(x.shape, x.byte_strides, strict=True)
    is_aligned = x.address.is_multiple_of(ACCESS_BYTES) and not any(s % ACCESS_BYTES for size, s in outer if size > 1)
    repeats = x.shape[-2] > 1 and not x.strides[-2]
    return is_aligned and step == x.itemsize and width * step % ACCESS_BYTES == 0 and not repeats


def _per_head(values: Sequence[int], batch: Sequence[int], padding: int) -> list[int]:
    """Those of the batch's dimensions that count, as `_BATCH_DIMS` of them."""
    kept = [value for value, size in zip(values, batch, strict=False) if size > 1]
    return [padding] * (_BATCH_DIMS - len(kept)) + kept


def _integer(x: Number | Buffer) -> dict[str, Any]:
    return {"address": x.address} if isinstance(x, Buffer) else {"word": x.word}


class FusedAttention:
    def __init__(self, plan: GridPlan, problem: Problem, forms: Sequence[Form]) -> None:
        self._plan, self._problem, self._batch = plan, problem, problem.q.shape[:-2]
        self._forward, self._query_grad, self._key_grad = forms
        self._sizes = _per_head(self._batch, self._batch, 1)
        self._heads, self._key_heads = (math.prod(x.shape[:-2]) for x in (problem.q, problem.k))

    @classmethod
    def of(cls, plan: GridPlan, problem: Problem) -> FusedAttention | None:
        """None for what these kernels do not serve."""
        q, k, v, mask, *_ = problem
        extents = math.prod(q.shape[:-1]), k.shape[-2], *(mask.strides[-2:] if mask else ())
        if not (q.numel and v.numel) or max(extents) >= _MOST_ROWS or sum(n > 1 for n in q.shape[:-2]) > _BATCH_DIMS:
            return None
        forms = choose_forms(plan.queue, problem)
        return cls(plan, problem, forms) if forms else None

    def forward(self, out: Buffer, log_sums: Buffer) -> None:
        q, k, v = map(self._readable, self._problem[:3])
        with self._writable(out) as (out,):
            written = {"out": self._plain(out), "log_sums": log_sums.address}
            if has_few_queries(self._plan.queue, self._problem):
                self._add_few({"q": self._plain(q), "k": self._plain(k), "v": self._plain(v)} | written)
            else:
                self._add(self._forward, [q], [k, v], written)

    def backward(self, grads: Sequence[Buffer], dout: Buffer, out: Buffer, log_sums: Buffer) -> None:
        q, k, v, dout, out = map(self._readable, (*self._problem[:3], dout, out))
        bands = round_up(q.shape[-2], self._query_grad.tile.rows) // BAND
        table = self._plan.temporary("float32", [self._heads * bands, self._key_grad.terms * BAND])
        shared: dict[str, Any] = {"table": {"address": table.address, "bands": bands}}
        with self._writable(*grads) as targets:
            dq, dk, dv = map(self._plain, targets)
            read = {"dout": self._plain(dout), "out": self._plain(out), "log_sums": self._plan.dense(log_sums).address}
            self._add(self._query_grad, [q, dout], [k, v], shared | read | {"dq": dq})
            if self._key_grad.engine == "wgmma":
                box = table.shape[1], self._key_grad.tile.step // BAND
                tensor = TensorMap(TERM_BYTES, table.shape[::-1], table.byte_strides[:1], box, swizzled=False)
                shared["table"]["map"] = Mapped(table.address, tensor)
            group = {"members": Divisor(self._heads // self._key_heads)} if self._key_heads != self._heads else {}
            self._add(self._key_grad, [k, v], [q, dout], shared | group | {"dk": dk, "dv": dv})

    # The kernels move whole, aligned chunks. Other operands go through a copy.

    def _room_for(self, x: Buffer) -> Buffer:
        return self._plan.temporary(x.dtype, [*x.shape[:-1], round_up(x.shape[-1], ACCESS_BYTES // x.itemsize)])

    def _readable(self, x: Buffer) -> Buffer:
        if _is_chunked(x):
            return x
        copy = self._room_for(x)
        if copy.shape != x.shape:
            self._plan.map({copy: 0})
        self._plan.map({copy.slice(-1, 0, x.shape[-1]): x})
        return copy

    @contextmanager
    def _writable(self, *results: Buffer) -> Iterator[list[Buffer]]:
        targets = [x if _is_chunked(x) else self._room_for(x) for x in results]
        yield targets
        pairs = zip(results, targets, strict=True)
        self._plan.map_each([{x: target.slice(-1, 0, x.shape[-1])} for x, target in pairs if target is not x])

    # Arguments

    def _steps(self, x: Buffer) -> list[int]:
        return _per_head(x.expand([*self._batch, *x.shape[-2:]]).byte_strides, self._batch, 0)

    def _plain(self, x: Buffer) -> dict[str, Any]:
        extent = {"rows": x.shape[-2], "chunks": x.shape[-1] * x.itemsize // ACCESS_BYTES}
        return {"address": x.address, "steps": self._steps(x), "pitch": x.byte_strides[-2]} | extent

    def _mapped(self, x: Buffer, rows: int) -> dict[str, Any]:
        """For TMA, a dimension that is broadcast has one element, and its coordinate does not move."""
        dims = [*zip(self._sizes, self._steps(x), strict=True), (x.shape[-2], x.byte_strides[-2])]
        kept = [(size, step) if size > 1 and step else (1, ACCESS_BYTES) for size, step in reversed(dims)]
        sizes, strides = zip(*kept, strict=True)
        tensor = TensorMap(x.itemsize, (x.shape[-1], *sizes), strides, (STRIP, rows, 1, 1, 1))
        return {"map": Mapped(x.address, tensor), "moves": [int(step != 0) for step in self._steps(x)]}

    def _of_scores(self) -> dict[str, Any]:
        q, k, _, mask, scale, dropout, is_causal = self._problem
        queries, keys = q.shape[-2], k.shape[-2]
        named = {"queries": queries, "keys": keys, "reach": 0 if is_causal else keys, "scale": Narrowed(scale.word)}
        if mask:
            moves = mask.expand([*self._batch, queries, keys]).byte_strides[-2:]
            named["mask"] = {"address": mask.address, "steps": self._steps(mask), "moves": moves}
        if dropout:
            draw = {"seed": _integer(dropout.seed), "offset": _integer(dropout.offset)}
            named["dropout"] = draw | {"p": Narrowed(dropout.p.word), "scale": Narrowed(dropout.scale.word)}
        return named

    def _add(self, form: Form, owned: Sequence[Buffer], streamed: Sequence[Buffer], more: dict[str, Any]) -> None:
        def loaded(x: Buffer, rows: int) -> dict[str, Any]:
            return self._mapped(x, rows) if form.engine == "wgmma" else self._plain(x)

        tile, heads = form.tile, self._key_heads if form.by_keys else self._heads
        fitting = max(_SECTION_BYTES * heads // sum(x.numel * x.itemsize for x in streamed), 1)
        section = next(count for count in range(min(fitting, heads), 0, -1) if heads % count == 0)
        tiles = ceil_div(owned[0].shape[-2], tile.rows)
        named = {
            "section": Divisor(section),
            "tiles": Divisor(tiles),
            "batch": {"sizes": [*map(Divisor, self._sizes[1:])]},
            "fault": self._plan.queue.fault_record,
            "owned": [loaded(x, tile.rows) for x in owned],
            "streamed": [loaded(x, tile.step) for x in streamed],
        }
        kernel = Kernel("cuda.attention.passes", f"build_{form.role}", (*form[1:-1], tuple(tile)))
        resources = tile.warps * WARP, ENGINES[form.engine].shared_bytes(form), tile.resident
        self._plan.add_grid(kernel, heads * tiles, named | self._of_scores() | more, *resources)

    def _add_few(self, operands: dict[str, Any]) -> None:
        plan, (q, k, *_) = self._plan, self._problem
        rows = self._heads // self._key_heads * q.shape[-2]
        height = min(1 << (rows - 1).bit_length(), _MOST_HEIGHT)
        form = few_queries.Form(q.dtype, self._forward.mask_dtype, self._forward.width, height)
        tiles = ceil_div(rows, height)
        blocks = self._key_heads * tiles
        splits, merger = split_keys(plan.queue, blocks, k.shape[-2])
        shares = plan.temporary("uint8", [blocks * splits, form.share_bytes]).address if splits > 1 else 0
        named = operands | self._of_scores() | {"rows": rows, "queries": Divisor(q.shape[-2]), "shares": shares}
        named |= {
            "tiles": Divisor(tiles),
            "splits": Divisor(splits),
            "batch": {"sizes": [*map(Divisor, self._sizes[1:])]},
        }
        kernel, cluster = (
            Kernel("cuda.attention.few_queries", "build", (merger, *form)),
            splits if merger == "cluster" else 1,
        )
        plan.add_grid(kernel, blocks * splits, named, THREADS, form.shared_bytes, cluster=cluster)
        if merger == "kernel":
            plan.add_grid(Kernel(kernel.family, "build_merge", tuple(form)), blocks, named)
