"""Chooses the engine and the tiles for an attention, and adds its launches to a plan."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels import layout
from minitensor_kernels.attention import Problem
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, Mapped
from minitensor_kernels.cuda.attention.engine import BAND, TERM_BYTES, Form, Tile
from minitensor_kernels.cuda.attention.passes import ENGINES
from minitensor_kernels.cuda.attention.scores import is_exact
from minitensor_kernels.cuda.attention.warpgroups import STRIP
from minitensor_kernels.cuda.driver import TensorMap
from minitensor_kernels.cuda.launcher import GridPlan, Queue
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, HOPPER, WARP
from minitensor_kernels.dtypes import is_half
from minitensor_kernels.expression import Buffer, Narrowed, Number
from minitensor_kernels.layout import ceil_div, round_up

_WIDTHS = 64, 128
_BATCH_DIMS = 3
_MOST_ROWS = INDEX_LIMIT // 4  # so that a row, the reach and a tile add up in 32 bits
_SECTION_BYTES = 12 << 20  # that stream past the blocks of a section, and should stay in the cache meanwhile
_PASSES = "forward", "query_grad", "key_grad"

# By engine and width, for each of the passes.
_TILES = {
    ("wgmma", 64): (Tile(128, 8, 128, 3, 2), Tile(128, 8, 64, 4, 2), Tile(64, 4, 64, 3, 3)),
    ("wgmma", 128): (Tile(128, 8, 64, 2, 2), Tile(64, 4, 64, 2, 2), Tile(64, 4, 64, 2, 2)),
    ("mma", 64): (Tile(128, 4, 64, 2, 2), Tile(64, 4, 64, 2, 3), Tile(64, 4, 64, 2, 2)),
    ("mma", 128): (Tile(64, 4, 64, 2, 2), Tile(64, 4, 32, 2, 2), Tile(64, 4, 32, 2, 2)),
    ("fma", 64): (Tile(128, 4, 32, 2, 2), Tile(64, 4, 32, 2, 2), Tile(64, 4, 32, 2, 2)),
    ("fma", 128): (Tile(64, 4, 16, 2, 2), Tile(64, 4, 16, 2, 2), Tile(64, 4, 16, 2, 2)),
}
# A mask, or dropout, takes more registers.
_ROOMY_TILES = _TILES | {
    ("wgmma", 64): (Tile(128, 8, 64, 4, 2), Tile(64, 4, 64, 3, 3), Tile(64, 4, 64, 3, 2)),
    ("wgmma", 128): (Tile(64, 4, 64, 2, 2), Tile(64, 4, 64, 2, 2), Tile(64, 4, 32, 3, 2)),
    ("mma", 64): (Tile(64, 4, 64, 2, 3), Tile(64, 4, 32, 3, 3), Tile(64, 4, 64, 2, 2)),
}


def _is_chunked(x: Buffer) -> bool:
    """Whether each row is a run of aligned chunks. Rows do not repeat, which TMA has no words for."""
    *outer, (width, step) = zip(x.shape, x.byte_strides, strict=True)
    is_aligned = x.address.is_multiple_of(ACCESS_BYTES) and not any(s % ACCESS_BYTES for size, s in outer if size > 1)
    repeats = x.shape[-2] > 1 and not x.strides[-2]
    return is_aligned and step == x.itemsize and width * step % ACCESS_BYTES == 0 and not repeats


def _batch_loops(problem: Problem, operands: Sequence[Buffer]) -> list[tuple[int, ...]]:
    """The fewest loops over the heads, each as its size and every operand's step in bytes."""
    batch = problem.q.shape[:-2]
    steps = [x.expand([*batch, *x.shape[-2:]]).byte_strides for x in operands]
    return [(size, *each) for size, each in layout.coalesce(batch, steps, range(len(batch)))]


def _choose_engine(queue: Queue, dtype: str) -> str | None:
    has_tensor_cores = is_half(dtype) and queue.architecture >= AMPERE
    if has_tensor_cores and queue.architecture == HOPPER and queue.allows("wgmma_attention"):
        return "wgmma"
    if queue.allows("fused_attention"):
        return "mma" if has_tensor_cores else "fma"
    return None


class FusedAttention:
    def __init__(self, plan: GridPlan, problem: Problem, engine: str) -> None:
        self._plan, self._problem, self._engine = plan, problem, engine
        self._width = next(width for width in _WIDTHS if width >= max(problem.q.shape[-1], problem.v.shape[-1]))
        self._mask_dtype = problem.mask.dtype if problem.mask else None
        self._heads, self._key_heads = (math.prod(x.shape[:-2]) for x in (problem.q, problem.k))

    @classmethod
    def of(cls, plan: GridPlan, problem: Problem, others: Sequence[Buffer]) -> "FusedAttention | None":
        """None for what these kernels do not serve. `others` are the results and their gradients."""
        q, k, v, mask, *_ = problem
        architecture, lengths = plan.queue.architecture, (math.prod(q.shape[:-1]), k.shape[-2])
        copied = k.restride(k.shape, layout.dense_strides(k.shape))  # whose heads may take one more loop
        operands = [q, k, v, copied, *others, *([mask] if mask else [])]
        widest = _WIDTHS[0 if architecture < AMPERE and q.dtype == "float32" else -1]  # for want of shared memory
        if (
            q.dtype == "float64"
            or not all(x.numel for x in operands)
            or max(q.shape[-1], v.shape[-1]) > widest
            or max(*lengths, *(mask.byte_strides[-2:] if mask else ())) >= _MOST_ROWS
            or len(_batch_loops(problem, operands)) > _BATCH_DIMS
        ):
            return None
        engine = _choose_engine(plan.queue, q.dtype)
        return cls(plan, problem, engine) if engine else None

    def forward(self, out: Buffer, log_sums: Buffer) -> None:
        q, k, v = map(self._readable, self._problem[:3])
        with self._writable(out) as (out,):
            self._add("forward", self._form("forward"), [q], [k, v], {"out": out}, {"log_sums": log_sums.address})

    def backward(self, grads: Sequence[Buffer], dout: Buffer, out: Buffer, log_sums: Buffer) -> None:
        q, k, v, dout, out = map(self._readable, (*self._problem[:3], dout, out))
        by_queries, by_keys = self._form("query_grad"), self._form("key_grad")
        assert by_queries.tile.rows % by_keys.tile.step == 0, (
            "the first must fill all of the table that the second reads"
        )
        bands = round_up(q.shape[-2], by_queries.tile.rows) // BAND
        table = self._plan.temporary("float32", [self._heads * bands, by_keys.terms * BAND])
        named: dict[str, Any] = {"table": {"address": table.address, "bands": bands}}
        with self._writable(*grads) as (dq, dk, dv):
            more = named | {"log_sums": self._plan.dense(log_sums).address}
            self._add("query_grad", by_queries, [q, dout], [k, v], {"dq": dq, "dout": dout, "out": out}, more)
            if self._engine == "wgmma":
                box = table.shape[1], by_keys.tile.step // BAND
                rows = TensorMap(TERM_BYTES, table.shape[::-1], table.byte_strides[:1], box, swizzled=False)
                named["table"] = {"map": Mapped(table.address, rows), "bands": bands}
            if self._key_heads != self._heads:
                named["members"] = Divisor(self._heads // self._key_heads)
            self._add("key_grad", by_keys, [k, v], [q, dout], {"dk": dk, "dv": dv}, named)

    def _padded(self, x: Buffer) -> Buffer:
        """Room for a copy in whole chunks."""
        return self._plan.temporary(x.dtype, [*x.shape[:-1], round_up(x.shape[-1], ACCESS_BYTES // x.itemsize)])

    def _readable(self, x: Buffer) -> Buffer:
        if _is_chunked(x):
            return x
        copy = self._padded(x)
        if copy.shape != x.shape:
            self._plan.map({copy: 0})
        self._plan.map({copy.slice(-1, 0, x.shape[-1]): x})
        return copy

    @contextmanager
    def _writable(self, *results: Buffer) -> Iterator[list[Buffer]]:
        targets = [x if _is_chunked(x) else self._padded(x) for x in results]
        yield targets
        pairs = zip(results, targets, strict=True)
        self._plan.map_each([{x: target.slice(-1, 0, x.shape[-1])} for x, target in pairs if target is not x])

    def _form(self, name: str) -> Form:
        tiles = _ROOMY_TILES if self._problem.mask or self._problem.dropout else _TILES
        dtype, tile = self._problem.q.dtype, tiles[self._engine, self._width][_PASSES.index(name)]
        terms = (3 if is_exact(dtype, self._mask_dtype) else 2) * (name == "key_grad")
        form = Form(tile, dtype, self._width, 1 if name == "forward" else 2, terms)
        while ENGINES[self._engine].shared_bytes(form) > self._plan.queue.card.properties.shared_memory_per_block_optin:
            form = form._replace(tile=form.tile._replace(rows=form.tile.rows // 2, warps=form.tile.warps // 2))
        return form

    def _add(
        self,
        name: str,
        form: Form,
        owned: Sequence[Buffer],
        streamed: Sequence[Buffer],
        direct: dict[str, Buffer],
        named: dict[str, Any],
    ) -> None:
        """The engine loads the `owned` and the `streamed` operands, and each thread reaches those that are `direct`."""
        (q, k, _, mask, scale, dropout, is_causal), tile = self._problem, form.tile
        operands = [*owned, *streamed, *direct.values(), *([mask] if mask else [])]
        loops = _batch_loops(self._problem, operands)
        sizes, *steps = zip(*[(1, *[0] * len(operands))] * (_BATCH_DIMS - len(loops)), *loops, strict=True)
        steps_of = dict(zip(operands, steps, strict=True))

        def plain(x: Buffer) -> dict[str, Any]:
            extent = {"rows": x.shape[-2], "chunks": x.shape[-1] * x.itemsize // ACCESS_BYTES}
            return {"address": x.address, "steps": steps_of[x], "pitch": x.byte_strides[-2]} | extent

        def loaded(x: Buffer, rows: int) -> dict[str, Any]:
            return _mapped(x, sizes, steps_of[x], rows) if self._engine == "wgmma" else plain(x)

        heads = self._key_heads if name == "key_grad" else self._heads
        fitting = max(_SECTION_BYTES * heads // sum(x.numel * x.itemsize for x in streamed), 1)
        section = next(count for count in range(min(fitting, heads), 0, -1) if heads % count == 0)
        tiles = ceil_div(owned[0].shape[-2], tile.rows)
        named = named | {
            "section": Divisor(section),
            "tiles": Divisor(tiles),
            "batch": {"sizes": [*map(Divisor, sizes[1:])]},
            "queries": q.shape[-2],
            "keys": k.shape[-2],
            "reach": 0 if is_causal else k.shape[-2],
            "scale": Narrowed(scale.word),
            "fault": self._plan.queue.fault_record,
            "owned": [loaded(x, tile.rows) for x in owned],
            "streamed": [loaded(x, tile.step) for x in streamed],
        }
        named |= {label: plain(x) for label, x in direct.items()}
        if mask:
            moves = mask.expand([*q.shape[:-1], k.shape[-2]]).byte_strides[-2:]
            named["mask"] = {"address": mask.address, "steps": steps_of[mask], "moves": moves}
        if dropout:
            named["dropout"] = {"seed": _integer(dropout.seed), "offset": _integer(dropout.offset)}
            named["dropout"] |= {"p": Narrowed(dropout.p.word), "scale": Narrowed(dropout.scale.word)}
        kernel = Kernel("cuda.attention.passes", name, (self._engine, tuple(tile), tuple(form[1:]), self._mask_dtype))
        shared_bytes = ENGINES[self._engine].shared_bytes(form)
        self._plan.add_grid(kernel, heads * tiles, named, tile.warps * WARP, shared_bytes, tile.resident)


def _integer(x: Number | Buffer) -> dict[str, Any]:
    """A Graph keeps those of a random draw in memory."""
    return {"address": x.address} if isinstance(x, Buffer) else {"word": x.word}


def _mapped(x: Buffer, batch: Sequence[int], steps: Sequence[int], rows: int) -> dict[str, Any]:
    """An operand for TMA. A dimension that it is broadcast along has one element, and its coordinate does not move."""
    dims = [(x.shape[-2], x.byte_strides[-2]), *zip(reversed(batch), reversed(steps), strict=True)]
    sizes, strides = zip(
        *((size, step) if size > 1 and step else (1, ACCESS_BYTES) for size, step in dims), strict=True
    )
    tensor = TensorMap(x.itemsize, (x.shape[-1], *sizes), strides, (STRIP, rows, 1, 1, 1))
    return {"map": Mapped(x.address, tensor), "moves": [int(step != 0) for step in steps]}
