"""Plans the three passes of a convolution as matrix products over channels-last images.

Nothing is unfolded into memory. The forward pass and the input gradient read windows through tables of addresses,
and the weight gradient copies them straight into its panels.
"""

import contextlib
import math
from collections.abc import Sequence

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import blocking, matmul, small_products, tile
from minitensor_kernels.cpu.blocking import Convolution, Ending, Matrices, Problem, Sweep
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.expression import Buffer, number
from minitensor_kernels.layout import CHANNELS_LAST
from minitensor_kernels.window import Axis, Window, phases

_TERMS_PER_BLOCK = 576  # channels times taps in one block of the depth, or twice that in the only one
_THIN = 16  # with fewer channels than this, a tap is too short a run
_LONGEST_RUN = 192  # rows that share their sums. More would lose digits, and leave the tasks less free to balance

NEST = Kernel("cpu.loops.convolution", "build")


def _sweep(dim: int, axis: Axis, y: Buffer, x: Buffer, weight: Buffer) -> Sweep:
    steps = x.byte_strides[dim], y.byte_strides[dim], weight.byte_strides[dim]
    return Sweep(y.shape[dim], x.shape[dim], weight.shape[dim], -axis.padding, axis.stride, axis.dilation, *steps)


def _sweeps(window: Sequence[Axis], y: Buffer, x: Buffer, weight: Buffer) -> tuple[Sweep, Sweep]:
    return _sweep(2, window[0], y, x, weight), _sweep(3, window[1], y, x, weight)


def _is_thin(x: Buffer, window: Window, groups: int) -> bool:
    return x.shape[1] < _THIN and groups == 1 and window[1].size > 1 and window[1].dilation == 1


def _widen(plan: StagedPlan, x: Buffer, window: Window) -> tuple[Buffer, Window]:
    """Recast a thin image so that each row of the window is one tap: neighbouring pixels pose as more channels."""
    (images, channels, height, width), (down, along) = x.shape, window
    padded = plan.temporary(x.dtype, [images, channels, height, width + 2 * along.padding], CHANNELS_LAST)
    for start in (0, along.padding + width):
        plan.map({padded.slice(3, start, along.padding): 0})
    plan.map({padded.slice(3, along.padding, width): x})
    shape = images, channels * along.size, height, padded.shape[3] - along.size + 1
    return padded.restride(shape, padded.strides), (down, Axis(1, along.stride))


def _widened_weight(weight: Buffer) -> Buffer:
    """The same for a channels-last weight."""
    filters, channels, height, width = weight.shape
    return weight.restride([filters, channels * width, height, 1], weight.strides)


def _run_length(rows: int) -> int:
    """The runs depend on the shape alone, so the threads have no say in the order of the sums."""
    runs = 1 << ((rows - 1) // _LONGEST_RUN).bit_length()  # a power of two, which tasks can share evenly
    return layout.round_up(layout.ceil_div(rows, runs), tile.ROWS)


def _depth_block(depth: int, taps: int) -> int:
    most = depth if depth * taps <= 2 * _TERMS_PER_BLOCK else _TERMS_PER_BLOCK // taps
    return blocking.even_block(depth, most, 16 if taps <= 64 else 1)


def _is_pointwise(sweep: Sweep) -> bool:
    return (sweep.taps, sweep.first, sweep.stride, sweep.inputs) == (1, 0, 1, sweep.outputs)


def _add_convolution(
    plan: StagedPlan,
    y: Buffer,
    x: Buffer,
    weight: Matrices,
    bias: Buffer | None,
    sweeps: Sequence[Sweep],
    groups: int,
    epilogue: Epilogue,
    packed_depth: int = 0,
    may_end: bool = False,
) -> Moments | None:
    if y.numel == 0:
        return None
    down, along = sweeps
    rows, taps, depth = y.shape[0] * down.outputs * along.outputs, down.taps * along.taps, x.shape[1] // groups
    is_plain = groups == 1 and not (packed_depth or epilogue.measures) and all(map(_is_pointwise, sweeps))
    haste = 2 if x.dtype == PAIR else 1  # pairs multiply too fast for a kernel that does not prefetch
    if (
        is_plain
        and all(layout.is_dense(z.shape, z.strides, CHANNELS_LAST) for z in (x, y))
        and small_products.suit(y.permute(*CHANNELS_LAST), x.dtype, depth * haste)
    ):
        pixels, out = (
            Matrices(x.address, 0, depth * x.itemsize, x.itemsize),
            y.permute(*CHANNELS_LAST).reshape(1, rows, y.shape[1]),
        )
        small_products.add_product(plan, out, x.dtype, pixels, weight, depth, bias, epilogue)
        return None
    depth_block = packed_depth or _depth_block(depth, taps)
    if is_half(y.dtype) and depth > depth_block:  # the sums would be rounded between the blocks
        with plan.narrowing(y, epilogue) as wide:
            sweeps = [old._replace(output_step=step) for old, step in zip(sweeps, wide.byte_strides[2:], strict=True)]
            return _add_convolution(plan, wide, x, weight, bias, sweeps, groups, PLAIN)
    run = _run_length(rows) if epilogue.measures or may_end else 0
    moments = plan.room_for_moments(widened(y.dtype), rows, y.shape[1], run) if epilogue.measures else None
    sizes = groups, rows, y.shape[1] // groups, depth, depth_block, taps
    blocks = blocking.make_blocks(plan, Problem(x.dtype, *sizes, row_multiple=run or tile.ROWS))
    finish = blocking.make_finish(blocks, x.dtype, y.dtype, epilogue, moments)._replace(run=run or blocks.row_block)
    images = y.address, y.byte_strides[0], x.address, x.byte_strides[0]
    filters = plan.dense(bias).address if bias else 0, weight, packed_depth > 0
    blocking.add_blocked_stage(
        plan, NEST, Convolution(blocks, finish, *images, *filters, down, along, Ending(run * may_end))
    )
    return moments


def add_forward(
    plan: StagedPlan,
    y: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    window: Window,
    groups: int,
    epilogue: Epilogue,
) -> Moments | None:
    if _is_thin(x, window, groups):
        x, window = _widen(plan, x, window)
        weight = _widened_weight(plan.dense(weight, CHANNELS_LAST))
    else:
        x = plan.dense(x, CHANNELS_LAST)
    filter_step, channel_step = weight.byte_strides[:2]
    matrices = Matrices(weight.address, filter_step * (weight.shape[0] // groups), channel_step, filter_step)
    return _add_convolution(plan, y, x, matrices, bias, _sweeps(window, y, x, weight), groups, epilogue)


def panels_shape(filters: int, channels: int, window: Window) -> tuple[int, ...] | None:
    """That in which the kernels take float32 filters with no packing, if they fill whole panels."""
    sizes, width = [axis.size for axis in window], tile.panel_width("float32")
    depth = _depth_block(channels, math.prod(sizes))
    fills = filters and channels >= _THIN and channels % depth == 0 and filters % width == 0
    return (channels // depth, filters // width, *sizes, depth, width) if fills else None


def add_packed(
    plan: StagedPlan, y: Buffer, x: Buffer, panel: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
) -> None:
    """`panel` is the first of them, as a weight."""
    x, weight = plan.dense(x, CHANNELS_LAST), Matrices(panel.address, 0, 0, 0)
    _add_convolution(plan, y, x, weight, bias, _sweeps(window, y, x, panel), 1, epilogue, packed_depth=panel.shape[1])


def add_input_grad(
    plan: StagedPlan, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue
) -> None:
    dy = plan.dense(dy, CHANNELS_LAST)
    if any(axis.stride > 1 and axis.size > 1 for axis in window):  # or each phase would pick its taps out one by one
        weight = plan.dense(weight, CHANNELS_LAST)
    filter_step, channel_step = weight.byte_strides[:2]
    may_end = window == (Axis(1), Axis(1)) and layout.is_dense(dx.shape, dx.strides, CHANNELS_LAST)
    for (down, along), part, taps in phases(dx, weight, window):
        ending = epilogue.for_view(part, of=dx)
        if taps.numel == 0:
            plan.map({part: ending.applied_to(number(0), dx.dtype)})
        else:
            matrices = Matrices(taps.address, filter_step * (weight.shape[0] // groups), filter_step, channel_step)
            sweeps = _sweeps((down, along), part, dy, taps)
            with contextlib.nullcontext() if may_end else plan.scope():  # an ending needs room beside the scratch
                _add_convolution(plan, part, dy, matrices, None, sweeps, groups, ending, may_end=may_end)


def add_pointwise_weight_grad(plan: StagedPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window) -> None:
    """For one group and one tap, with no padding. It is a plain product, which pairs bfloat16 as it packs."""
    for dim, axis in enumerate(window, 2):
        x = x.slice(dim, 0, dy.shape[dim], axis.stride)
    pixels = dy.numel // dy.shape[1]
    dy, x = (plan.dense(z, CHANNELS_LAST).permute(*CHANNELS_LAST).reshape(pixels, z.shape[1]) for z in (dy, x))
    result = dweight if layout.is_dense(dweight.shape, dweight.strides) else plan.temporary(dy.dtype, dweight.shape)
    matmul.add_matmul(plan, result.reshape(*dweight.shape[:2]), dy.permute(1, 0), x, None, PLAIN)
    if result is not dweight:
        plan.map({dweight: result})


def add_weight_grad(plan: StagedPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
    """Each group is the product of dy's transpose, [filters, pixels], and the windows, [pixels, taps * channels]."""
    if 0 in (dweight.numel, dy.numel):
        plan.map({dweight: 0})
        return
    dy = plan.dense(dy, CHANNELS_LAST)
    x, window = _widen(plan, x, window) if _is_thin(x, window, groups) else (plan.dense(x, CHANNELS_LAST), window)
    direct = layout.is_dense(dweight.shape, dweight.strides, CHANNELS_LAST)
    result = dweight if direct else plan.temporary(dweight.dtype, dweight.shape, CHANNELS_LAST)
    item, filters, pixels = dy.itemsize, dy.shape[1] // groups, dy.numel // dy.shape[1]
    out = result.permute(*CHANNELS_LAST).reshape(groups, filters, dweight.numel // dy.shape[1])
    a = Matrices(dy.address, filters * item, item, dy.shape[1] * item)
    b = Matrices(x.address, x.shape[1] // groups * item, x.byte_strides[0], item)
    if window == (Axis(1), Axis(1)) and x.byte_strides[3] == x.shape[1] * item:
        add = small_products.add_deep_product if small_products.suit_deep(out, pixels) else matmul.add_product
        add(plan, out, x.dtype, a, b._replace(row_step=x.byte_strides[3]), pixels)
    else:
        down, along = (
            sweep._replace(taps=axis.size) for sweep, axis in zip(_sweeps(window, dy, x, dweight), window, strict=True)
        )
        matmul.add_product(plan, out, x.dtype, a, b, pixels, windows=(down, along))
    if not direct:
        plan.map({dweight: result})
