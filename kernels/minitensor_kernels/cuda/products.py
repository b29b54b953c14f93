"""Plans matrix products and the three passes of a convolution for the GEMM kernel on mma.sync and FMA.

The kernel reads whole, aligned chunks. An operand that does not consist of them is first copied, padded with zeros.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import gemm
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor
from minitensor_kernels.cuda.finishing import Phase, Product, stacked
from minitensor_kernels.cuda.gemm import TURN_CHUNKS, Tile
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE
from minitensor_kernels.cuda.tile_epilogue import Recipe
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div, round_up
from minitensor_kernels.window import Axis, Window

# From the largest. The choice depends on sizes alone, so that a result is the same on every GPU of a generation.
_TENSOR_CORE_TILES = Tile(128, 256, 2, 4), Tile(128, 128, 2, 2), Tile(128, 64, 2, 2), Tile(64, 64, 2, 2)
_FMA_TILES = Tile(128, 128, 2, 4), Tile(64, 64, 2, 2)
_WANTED_BLOCKS = 128
_LEAST_SPLIT_TURNS = 16
_MOST_WASTE = 1.15  # the area that a larger tile may cover, as a multiple of the smallest one's
_INDEX_MARGIN = 4096  # tiles and the pipeline count a little past the end


class _Operand(NamedTuple):
    arguments: dict[str, Any]
    deep_chunks: bool


def _walk(
    sizes: Sequence[int], byte_steps: Sequence[int], moves: Sequence[int] = (), origin: Sequence[int] = ()
) -> dict[str, Any]:
    steps = [step // ACCESS_BYTES for step in byte_steps]
    loops = layout.coalesce(sizes, [tuple(steps)], range(len(sizes)))
    count, reach = math.prod(sizes), sum((size - 1) * abs(step) for size, step in zip(sizes, steps, strict=True))
    if max(count, 2 * reach) >= INDEX_LIMIT - _INDEX_MARGIN:
        raise RuntimeError("on CUDA, a matrix or a batch of images may span at most 16 GiB, in under 2**31 rows")
    if len(loops) <= 1 and not moves:
        return {"count": count, "steps": [loops[0][1][0] if loops else 0]}
    walk = {"count": count, "steps": steps, "sizes": [*map(Divisor, sizes[1:])]}
    return walk | ({"moves": moves} if moves else {}) | ({"origin": origin} if origin else {})


def _per_chunk(x: Buffer) -> int:
    return ACCESS_BYTES // x.itemsize


def _plain(x: Buffer, line_dims: int, deep_chunks: bool) -> _Operand:
    """From [batch, the dimensions of the lines, those of the chunks]."""
    sizes, steps = [*x.shape[:-1], x.shape[-1] // _per_chunk(x)], [*x.byte_strides[:-1], ACCESS_BYTES]
    lines, chunks = (_walk(sizes[part], steps[part]) for part in (slice(1, 1 + line_dims), slice(1 + line_dims, None)))
    return _Operand({"address": x.address, "batch_step": steps[0], "lines": lines, "chunks": chunks}, deep_chunks)


def _windows(x: Buffer, size: Sequence[int], window: Window, deep_chunks: bool) -> _Operand:
    """From [groups, N, H, W, C]: a line is an output pixel of this size, and its chunks are its window."""
    if window == (Axis(1), Axis(1)) and tuple(size) == x.shape[2:4]:
        return _plain(x, 3, deep_chunks)
    group_step, image_step, *steps, _ = x.byte_strides

    def scaled(factors: Sequence[int]) -> list[int]:
        return [factor * step for factor, step in zip(factors, steps, strict=True)]

    taps, strides, paddings, dilations = zip(*window, strict=True)
    lines = _walk([x.shape[1], *size], [image_step, *scaled(strides)], strides, [-padding for padding in paddings])
    chunks = _walk([*taps, x.shape[4] // _per_chunk(x)], [*scaled(dilations), ACCESS_BYTES], dilations)
    address = x.address + -sum(scaled(paddings))
    arguments = {"address": address, "batch_step": group_step, "lines": lines, "chunks": chunks, "image": x.shape[2:4]}
    return _Operand(arguments, deep_chunks)


def _is_in_runs(x: Buffer, count: int) -> bool:
    """Whether the last dimension consists of aligned runs of `count` elements."""
    outer_strides = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    aligned = x.address.is_multiple_of(count * x.itemsize) and not any(stride % count for stride in outer_strides)
    return aligned and x.strides[-1] == 1 and x.shape[-1] % count == 0


def _is_chunked(x: Buffer) -> bool:
    return _is_in_runs(x, _per_chunk(x))


def _chunked(plan: GridPlan, x: Buffer, also: int | None = None, order: Sequence[int] | None = None) -> Buffer:
    """x, or a copy, in whole chunks along its last dimension. Dimension `also` is padded to match such a one."""
    padded = [
        round_up(size, _per_chunk(x)) if dim in (also, len(x.shape) - 1) else size for dim, size in enumerate(x.shape)
    ]
    if _is_chunked(x) and tuple(padded) == x.shape:
        # A dimension of one element may have any stride, but a window's padding is measured in those too.
        return x.restride(
            x.shape, [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True)]
        )
    copy = plan.temporary(x.dtype, padded, order)
    if copy.shape != x.shape:
        plan.map({copy: 0})
    plan.map({copy.restride(x.shape, copy.strides): x})
    return copy


def _choose_tile(tiles: Sequence[Tile], batches: int, rows: int, columns: int, most_splits: int) -> Tile:
    def area(tile: Tile) -> int:
        return round_up(rows, tile.rows) * round_up(columns, tile.columns)

    for tile in tiles:
        blocks = batches * area(tile) // (tile.rows * tile.columns)
        if area(tile) <= _MOST_WASTE * area(tiles[-1]) and blocks * most_splits >= _WANTED_BLOCKS:
            return tile
    return tiles[-1]


class _Gemm(Product):
    """`out` is [batch, three dimensions of rows, columns], with consecutive columns."""

    def __init__(
        self, plan: GridPlan, out: Buffer, left: _Operand, right: _Operand, bias: Buffer | None, tf32: bool
    ) -> None:
        super().__init__(plan, out, bias and bias.expand([out.shape[0], out.shape[4]]))
        self._sides, dtype = (left, right), out.dtype
        per_turn = TURN_CHUNKS * (1 if left.deep_chunks else _per_chunk(out))
        self._turns = turns = ceil_div(left.arguments["chunks" if left.deep_chunks else "lines"]["count"], per_turn)
        self._tensor_cores = plan.queue.architecture >= AMPERE and (is_half(dtype) or (tf32 and dtype == "float32"))
        tiles = _TENSOR_CORE_TILES if self._tensor_cores else _FMA_TILES if dtype == "float32" else _FMA_TILES[-1:]
        most_splits = max(turns // _LEAST_SPLIT_TURNS, 1)
        self._tile = tile = _choose_tile(tiles, self._batches, self._rows, self._columns, most_splits)
        self._counts, self._tile_rows = (
            (ceil_div(self._rows, tile.rows), ceil_div(self._columns, tile.columns)),
            tile.rows,
        )
        self._blocks = self._batches * math.prod(self._counts)
        self._split_turns = max(ceil_div(turns, min(max(2 * _WANTED_BLOCKS // self._blocks, 1), most_splits)), 1)
        self._splits = max(ceil_div(turns, self._split_turns), 1)

    def _add_parts(self) -> Buffer:
        parts = self._plan.temporary(widened(self._out.dtype), [self._splits, *self._out.shape])
        self._add_storing(parts, PLAIN)
        return parts.reshape(self._splits, self._batches, self._rows, self._columns)

    def _add_whole(self, ending: Epilogue) -> Moments | None:
        return self._add_storing(self._out.unsqueeze(0), ending)

    def _add_storing(self, target: Buffer, ending: Epilogue) -> Moments | None:
        """With the sums going straight from their registers to memory."""
        steps, moments = target.byte_strides, None
        out = {"address": target.address, "rows": self._rows, "columns": self._columns, "matrix_steps": steps[:2]}
        named: dict[str, Any] = {"out": out | {"sizes": [*map(Divisor, target.shape[3:5])], "steps": steps[2:5]}}
        if ending.residual:
            named["residual"] = ending.residual.address
        if ending.measures:
            run, columns = self._tile.rows // self._tile.warps_down, self._batches * self._columns
            moments = self._plan.room_for_moments(widened(target.dtype), self._rows, columns, run)
            named["moments"] = moments.table.address, moments.table.byte_strides[1]
        paired = all(_is_in_runs(x, 2) for x in (target, ending.residual) if x)
        self._add_grid(named, (target.dtype, paired, ending.relu, None))
        return moments

    def _has_tile_epilogue(self) -> bool:
        return self._tensor_cores and is_half(self._out.dtype) and self._plan.queue.allows("mma_epilogues")

    def _add_with_epilogue(self, recipe: Recipe, arguments: dict[str, Any]) -> None:
        least_shared_bytes = gemm.staging_of(self._tile, recipe).end
        self._add_grid({"epilogue": arguments}, (self._out.dtype, False, False, tuple(recipe)), least_shared_bytes)

    def _add_grid(self, ending: dict[str, Any], options: tuple[Any, ...], least_shared_bytes: int = 0) -> None:
        plan, tile, (left, right) = self._plan, self._tile, self._sides
        named = {
            "tiles": [*map(Divisor, self._counts)],
            "batches": Divisor(self._batches),
            "turns": self._turns,
            "split_turns": self._split_turns,
            "left": left.arguments,
            "right": right.arguments,
        }
        if self._bias and self._splits == 1:
            named["bias"] = self._bias.address
        variant = tuple(tile), self._out.dtype, (left.deep_chunks, right.deep_chunks), *options
        kernel = Kernel("cuda.gemm", "build_on_tensor_cores" if self._tensor_cores else "build_by_fma", variant)
        shared_bytes = max(gemm.stage_count(plan.queue.architecture) * gemm.stage_bytes(tile), least_shared_bytes)
        resident = int(is_half(self._out.dtype) and not self._tensor_cores)  # or ptxas spills, to fit one more block
        plan.add_grid(kernel, self._blocks * self._splits, named | ending, tile.threads, shared_bytes, resident)


def matmul(plan: GridPlan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, tf32: bool) -> Product:
    *batch, rows, columns = out.shape

    def operand(x: Buffer) -> _Operand:
        """From [..., rows or columns, depth]."""
        if not (stack := stacked(x, batch)):
            return operand(plan.compute(x, [*batch, *x.shape[-2:]]))
        x = stack
        deep_chunks = _is_chunked(x) or not (x.strides[1] == 1 < x.shape[1])
        x = _chunked(plan, x if deep_chunks else x.permute(0, 2, 1))
        return _plain(x.expand([math.prod(batch), *x.shape[1:]]), 1, deep_chunks)

    sides = operand(a), operand(b.permute(*range(len(b.shape) - 2), -1, -2))
    pitch = out.strides[-2] if rows > 1 else columns
    result = out.restride([math.prod(batch), 1, 1, rows, columns], [rows * pitch] * 3 + [pitch, 1])
    return _Gemm(plan, result, *sides, bias, tf32)


def _by_group(x: Buffer, groups: int) -> Buffer:
    """Images [N, C, H, W] as [groups, N, H, W, C / groups]."""
    (images, channels, *size), (image_step, channel_step, *steps) = x.shape, x.strides
    channels //= groups
    return x.restride([groups, images, *size, channels], [channels * channel_step, image_step, *steps, channel_step])


def _images(plan: GridPlan, x: Buffer, groups: int) -> Buffer:
    return _chunked(plan, _by_group(x, groups), order=(1, 2, 3, 0, 4))


def _filters(weight: Buffer, groups: int) -> Buffer:
    """A weight [K, C, kH, kW] as [groups, K / groups, kH, kW, C]."""
    x, filters = weight.permute(*layout.CHANNELS_LAST), weight.shape[0] // groups
    return x.restride([groups, filters, *x.shape[1:]], [filters * x.strides[0], *x.strides])


def forward(
    plan: GridPlan,
    y: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    window: Window,
    groups: int,
    tf32: bool,
) -> Product:
    left = _windows(_images(plan, x, groups), y.shape[2:], window, True)
    right = _plain(_chunked(plan, _filters(weight, groups)), 1, True)
    bias = bias and plan.dense(bias).reshape(groups, y.shape[1] // groups)
    return _Gemm(plan, _by_group(y, groups), left, right, bias, tf32)


def input_grad(plan: GridPlan, dy: Buffer, weight: Buffer, groups: int, tf32: bool) -> tuple[Buffer, Phase]:
    """The weight's lines are the depth, tap by tap and then filter by filter, so it needs no transposing."""
    dy, filters = _images(plan, dy, groups), _chunked(plan, _filters(weight, groups), also=1)

    def phase(backwards: Window, part: Buffer, taps: Buffer) -> Product:
        sides = _windows(dy, part.shape[2:], backwards, True), _plain(taps.permute(0, 3, 4, 1, 2), 3, False)
        return _Gemm(plan, _by_group(part, groups), *sides, None, tf32)

    return filters.permute(0, 1, 4, 2, 3), phase


def add_weight_grad(
    plan: GridPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int, tf32: bool
) -> None:
    """The depth is the pixels, which are the lines of both operands."""
    if dweight.numel == 0:
        return
    x, wanted = _images(plan, x, groups), _filters(dweight, groups)
    sides = _plain(_images(plan, dy, groups), 3, False), _windows(x, dy.shape[2:], window, False)
    direct = wanted.shape[4] == x.shape[4] and layout.is_dense(wanted.shape, wanted.strides)
    result = wanted if direct else plan.temporary(dweight.dtype, [*wanted.shape[:4], x.shape[4]])
    out = result.reshape(groups, 1, 1, wanted.shape[1], math.prod(result.shape[2:]))
    _Gemm(plan, out, *sides, None, tf32).add(PLAIN)
    if not direct:
        plan.map({wanted: result.slice(4, 0, wanted.shape[4])})
