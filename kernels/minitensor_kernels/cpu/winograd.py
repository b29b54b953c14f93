"""Plans the three passes of a 3 x 3 convolution of stride 1 with about a quarter of the multiplications.

Each pass transforms its two operands into 36 or 49 planes, multiplies those as a batch of matrices, and transforms the
products back. It takes some tiles at a time, so that the planes stay in the last-level cache.
The planes are float32. The transforms read and write half-precision images as they are.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import blocking, matmul, pairs, target, tile
from minitensor_kernels.cpu.blocking import Matrices, Problem, Winograd, even_block, spread_over_sets
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.cpu.winograd_transforms import FIVE, FOUR, LANES, TAPS, Matrix, Scheme, Tiles
from minitensor_kernels.dtypes import widened
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer, number
from minitensor_kernels.layout import CHANNELS_LAST
from minitensor_kernels.window import Window

_TILES_AT_ONCE = 256
_FEW_TILES = 24  # of a task whose thread keeps all the panels
# Of a task's panels. With fewer it would wait for the image's planes, or for its own products, more than it multiplies.
_DEPTH_BLOCK, _FILTERS_PER_TASK = 64, 64
_WEIGHTS_AT_ONCE = 1 << 14  # filters times channels, of a gradient
# What the transforms cost, as so many more rows or columns in each product.
_WEIGHT_COST_IN_TILES, _IMAGE_COST_IN_CHANNELS = 24, 32
_GAIN_OF_PAIRS = 1.9  # in a direct convolution. The planes need more digits than bfloat16 has
_LEAST_GAIN_OF_FIVE = 1.05  # for which tiles of 5 x 5 are worth twice the error of 4 x 4


class _Grid(NamedTuple):
    """The tiles that cover a batch of outputs."""

    down: int
    across: int
    tiles: range

    @classmethod
    def over(cls, y: Buffer, scheme: Scheme) -> "_Grid":
        down, across = (layout.ceil_div(side, scheme.outputs) for side in y.shape[2:])
        return cls(down, across, range(y.shape[0] * down * across))

    def parts(self) -> Iterator["_Grid"]:
        size = even_block(len(self.tiles), _TILES_AT_ONCE, 6)
        return (self._replace(tiles=self.tiles[start : start + size]) for start in self.tiles[::size])


def _work(scheme: Scheme, y: Buffer, channels: int) -> int:
    filters, tiles = y.shape[1], len(_Grid.over(y, scheme).tiles)
    transforms = channels * filters * _WEIGHT_COST_IN_TILES + tiles * (channels + filters) * _IMAGE_COST_IN_CHANNELS
    return scheme.planes * (tiles * channels * filters + transforms)


def _scheme_for(y: Buffer, channels: int) -> Scheme:
    return FIVE if _work(FIVE, y, channels) * _LEAST_GAIN_OF_FIVE < _work(FOUR, y, channels) else FOUR


def _is_less_work(y: Buffer, channels: int) -> bool:
    direct = TAPS * TAPS * y.numel * channels / (_GAIN_OF_PAIRS if pairs.suit(y, channels) else 1)
    return _work(_scheme_for(y, channels), y, channels) < direct


def _phases(y: Buffer, x: Buffer, window: Window) -> Iterator[tuple[Buffer, Buffer, tuple[int, int]]]:
    """A dilated window is a plain one over every so many pixels. Gives those of y and x, and x's first corner."""
    for firsts in itertools.product(
        *(range(min(axis.dilation, side)) for axis, side in zip(window, y.shape[2:], strict=True))
    ):
        outputs, inputs, corner = y, x, []
        for dim, first, (_, _, padding, gap) in zip((2, 3), firsts, window, strict=True):
            start, phase = divmod(first - padding, gap)
            outputs = outputs.slice(dim, first, layout.ceil_div(y.shape[dim] - first, gap), gap)
            inputs = inputs.slice(dim, phase, max(layout.ceil_div(x.shape[dim] - phase, gap), 0), gap)
            corner.append(start)
        yield outputs, inputs, (corner[0], corner[1])


def pays(y: Buffer, x: Buffer, window: Window, groups: int) -> bool:
    """Whether to take this way from x to y. Only shapes decide, as it changes the rounding."""
    is_plain = groups == 1 and all((axis.size, axis.stride) == (TAPS, 1) for axis in window)
    fills_vectors = all(image.numel and image.shape[1] % LANES == 0 for image in (x, y))
    if not (is_plain and fills_vectors and widened(x.dtype) == "float32"):
        return False
    return _is_less_work(next(_phases(y, x, window))[0], x.shape[1])


def _tiles(
    image: Buffer,
    grid: _Grid,
    corner: tuple[int, int] = (0, 0),
    outside: Buffer | None = None,
    residual: Buffer | None = None,
) -> Tiles:
    """A transform's arguments, but for its planes."""
    (_, channels, height, width), (image_step, _, row_step, pixel_step) = image.shape, image.byte_strides
    tiles = grid.tiles.start, grid.tiles.stop, grid.down, grid.across, *corner
    extras = outside.address if outside else 0, residual.address if residual else 0
    return Tiles(*tiles, channels, height, width, image.address, image_step, row_step, pixel_step, *extras)


class _Transform(NamedTuple):
    kernel: Kernel
    tiles: Tiles


def _add_transform(plan: StagedPlan, transform: _Transform, planes: Buffer) -> None:
    arguments = transform.tiles._replace(planes=planes.address, plane_step=planes.byte_strides[0])
    plan.add_stage(transform.kernel, arguments, 2 * planes.numel, planes.shape[1])


def _spreading(
    plan: StagedPlan, matrix: Matrix, image: Buffer, grid: _Grid, corner: tuple[int, int] = (0, 0)
) -> _Transform:
    kernel = Kernel("cpu.winograd_transforms", "build_spread", (matrix, image.dtype))
    return _Transform(kernel, _tiles(image, grid, corner, plan.compute(number(0.0).to("float32"), image.shape[1:2])))


def _spread(plan: StagedPlan, count: int, image: _Transform) -> Buffer:
    """An image's planes, [count, tiles, channels]."""
    tiles, channels = image.tiles.last - image.tiles.first, image.tiles.channels
    room = plan.temporary("float32", [count, spread_over_sets(tiles * channels * 4) // 4])
    planes = room.restride([count, tiles, channels], [room.strides[0], channels, 1])
    _add_transform(plan, image, planes)
    return planes


def _collect(matrix: Matrix, dtype: str, bias: Buffer | None, epilogue: Epilogue) -> Kernel:
    variant = matrix, dtype, bool(bias), bool(epilogue.residual), epilogue.relu
    return Kernel("cpu.winograd_transforms", "build_collect", variant)


def _keeps_filters(plan: StagedPlan, grid: _Grid, channels: int, filters: int) -> bool:
    """Whether each thread is to keep the panels of all the filters. Then no planes pass between cores."""
    return max(channels, filters) <= 2 * _DEPTH_BLOCK and len(grid.tiles) >= 2 * _FEW_TILES * plan.threads


def _add_filtering(
    plan: StagedPlan,
    scheme: Scheme,
    x: _Transform,
    weight: Buffer,
    spread: Kernel,
    y: _Transform,
    item: int,
    is_kept: bool,
) -> None:
    """The loop nest from x to y. A task's products fit in the second-level cache."""
    planes, tiles, channels, filters = scheme.planes, y.tiles.last - y.tiles.first, x.tiles.channels, y.tiles.channels
    is_packed = weight.shape[:2] != (channels, filters)
    is_one_block = channels <= 2 * _DEPTH_BLOCK  # longer sums would add to the error
    depth_block = weight.shape[0] if is_packed or is_one_block else even_block(channels, _DEPTH_BLOCK, LANES)
    fitting_tiles = max(target.level2_cache_bytes() // (planes * _FILTERS_PER_TASK * 4), tile.ROWS)
    # `collect` takes LANES filters at a time, which can be more than a panel has.
    width = layout.round_up(filters, math.lcm(LANES, tile.panel_width("float32")))
    largest, multiple = ((_FEW_TILES, width), width) if is_kept else ((fitting_tiles, _FILTERS_PER_TASK), LANES)
    sizes = 1, tiles, filters, channels, depth_block, planes
    blocks = blocking.make_blocks(plan, Problem("float32", *sizes, largest_task=largest, column_multiple=multiple))
    panels_step = spread_over_sets(blocks.depth_block * blocks.column_block * 4)
    products_step = spread_over_sets(blocks.row_block * blocks.column_block * 4)
    products_offset = LANES * TAPS * TAPS * blocks.panel_width * 4
    room_size = products_offset + planes * products_step
    if is_kept:
        inputs = Matrices(room_size, spread_over_sets(blocks.row_block * channels * 4), channels * 4, 4)
        room_size += planes * inputs.batch_step
    else:
        shared = _spread(plan, planes, x)
        inputs = Matrices(shared.address, *shared.byte_strides)
    rooms = plan.temporary("uint8", [blocks.threads, room_size])
    channel_step, filter_step, _, tap_step = weight.byte_strides
    record = Winograd(
        blocks, planes, x.kernel if is_kept else 0, x.tiles, inputs,
        Matrices(weight.address, tap_step, channel_step, filter_step), is_packed,
        spread, panels_step, rooms.address, room_size, products_offset, products_step, *y, item,
    )  # fmt: skip
    blocking.add_blocked_stage(plan, Kernel("cpu.loops.winograd", "build"), record)


def _convolve(
    plan: StagedPlan,
    y: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    window: Window,
    epilogue: Epilogue,
    is_reversed: bool,
) -> None:
    """`weight` is [channels, filters, 3, 3], or only the first of a packed weight's panels."""
    x, weight = plan.dense(x, CHANNELS_LAST), plan.widened(weight, layout.memory_order(weight.strides))
    if weight.strides[2] != TAPS * weight.strides[3]:  # one step must lead through all nine taps
        weight = plan.dense(weight)
    scheme = _scheme_for(next(_phases(y, x, window))[0], x.shape[1])
    taps = tuple(row[::-1] if is_reversed else row for row in scheme.filter)
    spread = Kernel("cpu.winograd_transforms", "build_spread_filters", (taps,))
    collect = _collect(scheme.output, y.dtype, bias, epilogue)
    for outputs, inputs, corner in _phases(y, x, window):
        whole = _Grid.over(outputs, scheme)
        is_kept = weight.shape[0] == x.shape[1] and _keeps_filters(plan, whole, x.shape[1], y.shape[1])
        for grid in [whole] if is_kept else whole.parts():
            with plan.scope():
                result = _tiles(outputs, grid, outside=bias, residual=epilogue.for_view(outputs, of=y).residual)
                image = _spreading(plan, scheme.input, inputs, grid, corner)
                _add_filtering(plan, scheme, image, weight, spread, _Transform(collect, result), y.itemsize, is_kept)


def add_forward(
    plan: StagedPlan, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
) -> None:
    _convolve(plan, y, x, weight.permute(1, 0, 2, 3), bias and plan.dense(bias), window, epilogue, False)


def add_input_grad(
    plan: StagedPlan, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, epilogue: Epilogue
) -> None:
    """A convolution of dy with the taps reversed."""
    down, along = (axis._replace(padding=axis.span - 1 - axis.padding) for axis in window)
    _convolve(plan, dx, dy, weight, None, (down, along), epilogue, True)


def _filter_runs(filters: int, channels: int) -> list[tuple[int, int]]:
    size = even_block(filters, _WEIGHTS_AT_ONCE // channels, 4 * LANES)
    return [(start, min(size, filters - start)) for start in range(0, filters, size)]


def _collect_filters(
    plan: StagedPlan, scheme: Scheme, dweight: Buffer, outputs: Buffer, inputs: Buffer, epilogue: Epilogue
) -> None:
    """From the planes of dy and of x. Each filter is an image of one tile."""
    planes = plan.temporary("float32", [scheme.planes, *dweight.shape[:2]])
    matmul.add_matmul(plan, planes, outputs.permute(0, 2, 1), inputs, None, PLAIN)
    tiles = _tiles(dweight, _Grid.over(dweight, scheme), residual=epilogue.residual)
    _add_transform(plan, _Transform(_collect(scheme.filter, "float32", None, epilogue), tiles), planes)


def add_weight_grad(plan: StagedPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window) -> None:
    """The forward pass in reverse, with the tiles as the depth of the products."""
    dy, x = plan.dense(dy, CHANNELS_LAST), plan.dense(x, CHANNELS_LAST)
    total = plan.temporary("float32", dweight.shape, CHANNELS_LAST)
    scheme = _scheme_for(next(_phases(dy, x, window))[0], x.shape[1])
    pieces = [(*phase, grid) for phase in _phases(dy, x, window) for grid in _Grid.over(phase[0], scheme).parts()]
    for at, (gradients, image, corner, grid) in enumerate(pieces):
        with plan.scope():
            inputs = _spread(plan, scheme.planes, _spreading(plan, scheme.input, image, grid, corner))
            for run in _filter_runs(dy.shape[1], x.shape[1]):
                with plan.scope():
                    spreading = _spreading(plan, scheme.output, gradients.slice(1, *run), grid)
                    outputs, part = _spread(plan, scheme.planes, spreading), total.slice(0, *run)
                    _collect_filters(plan, scheme, part, outputs, inputs, Epilogue(part) if at else PLAIN)
    plan.map({dweight: total})
