"""Describes matrix products and the three passes of a convolution to the kernel.

TMA wants consecutive lines that start at multiples of 16 bytes. Another operand is first copied.
"""

import math
from collections.abc import Sequence

from minitensor_kernels import layout
from minitensor_kernels.cuda.finishing import Phase, Product, stacked
from minitensor_kernels.cuda.hopper import STRIP
from minitensor_kernels.cuda.hopper_gemm import operands
from minitensor_kernels.cuda.hopper_gemm.launching import HopperProduct
from minitensor_kernels.cuda.hopper_gemm.operands import Operand
from minitensor_kernels.cuda.launcher import GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, HOPPER
from minitensor_kernels.dtypes import is_half
from minitensor_kernels.epilogue import PLAIN
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST, ceil_div, round_up
from minitensor_kernels.window import Axis, Window, phases

_FAMILY = "wgmma_products"
_CHUNK = ACCESS_BYTES // 2
_LEAST_WORK = 1 << 22  # multiplications. With fewer, the time to set up the pipeline is not won back
_MOST_LINES = 2**31 - 4096  # tiles count a little past the end
_SINGLE = Axis(1), Axis(1)


def _suits(plan: GridPlan, dtype: str, lines: int, work: int) -> bool:
    return plan.queue.architecture == HOPPER and is_half(dtype) and work >= _LEAST_WORK and lines < _MOST_LINES


def takes_matmul(plan: GridPlan, out: Buffer, a: Buffer) -> bool:
    lines = max(math.prod(out.shape[:-1]), out.shape[-1], a.shape[-1])
    return _suits(plan, out.dtype, lines, out.numel * a.shape[-1]) and plan.queue.allows(_FAMILY)


def takes_convolution(plan: GridPlan, x: Buffer, y: Buffer, weight: Buffer, window: Window, groups: int) -> bool:
    """For any of its passes. With groups, a strip would reach into the next group's channels."""
    lines = max(math.prod(image.shape) // max(image.shape[1], 1) for image in (x, y))
    if groups != 1 or not x.numel or not _suits(plan, x.dtype, lines, y.numel * math.prod(weight.shape[1:])):
        return False
    if not operands.can_slide(window, x.shape[2:], y.shape[2:]):  # which also bounds the number of phases
        return False
    backwards = ((back, part) for back, part, taps in phases(x, weight, window) if taps.numel)
    fits = all(operands.can_slide(back, y.shape[2:], part.shape[2:]) for back, part in backwards)
    return fits and plan.queue.allows(_FAMILY)


def _is_in_lines(x: Buffer) -> bool:
    outer = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    aligned = x.address.is_multiple_of(ACCESS_BYTES) and all(stride and not stride % _CHUNK for stride in outer)
    return aligned and (x.strides[-1] == 1 or x.shape[-1] == 1)


def _in_lines(plan: GridPlan, x: Buffer) -> Buffer:
    if _is_in_lines(x):
        return x
    copy = plan.temporary(x.dtype, [*x.shape[:-1], round_up(x.shape[-1], _CHUNK)]).slice(-1, 0, x.shape[-1])
    plan.map({copy: x})
    return copy


def matmul(plan: GridPlan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None) -> Product:
    batch = out.shape[:-2]

    def operand(x: Buffer) -> Operand:
        """From [..., rows or columns, depth]."""
        if not (stack := stacked(x, batch)):
            return operand(plan.compute(x, [*batch, *x.shape[-2:]]))
        transposed = not _is_in_lines(stack) and stack.strides[1] == 1 < stack.shape[1]
        return operands.matrices(_in_lines(plan, stack.permute(0, 2, 1) if transposed else stack), transposed)

    sides, result = (operand(a), operand(b.permute(*range(len(b.shape) - 2), -1, -2))), stacked(out, batch)
    assert result
    return HopperProduct(plan, "matmul", result, sides, ceil_div(a.shape[-1], STRIP), bias)


def _pixels(plan: GridPlan, x: Buffer, outputs: Sequence[int], window: Window, transposed: bool) -> Operand:
    """From [N, H, W, C], the window of each output pixel."""
    x = _in_lines(plan, x)
    (count, (step,)), *others = layout.coalesce(x.shape, [x.strides], range(3)) or [(1, (0,))]
    if window == _SINGLE and tuple(outputs) == x.shape[1:3] and not others:
        return operands.matrices(x.restride([1, count, x.shape[3]], [0, step, 1]), transposed)
    return operands.windows(x, outputs, window, transposed)


def _joined_channels(x: Buffer, window: Window) -> int:
    """Few channels would leave most of each strip empty, so a whole row of the window then counts as one tap.

    Returns how many channels a pixel takes in that row, or 0 if they are not few.
    """
    along, channels = window[1], x.shape[3]
    if channels > STRIP // 2 or along.size == 1 or along.dilation != 1:
        return 0
    return round_up(channels, _CHUNK // math.gcd(along.stride, _CHUNK))


def _padded(plan: GridPlan, x: Buffer, shape: Sequence[int], margin: int = 0) -> Buffer:
    """A copy of [., ., W, C] among zeros, `margin` pixels from the left."""
    copy, x = plan.temporary(x.dtype, shape), x.slice(2, 0, min(x.shape[2], shape[2] - margin))
    plan.map({copy: 0})
    plan.map({copy.slice(2, margin, x.shape[2]).slice(3, 0, x.shape[3]): x})
    return copy


def _with_joined_rows(plan: GridPlan, x: Buffer, width: int, window: Window, channels: int) -> tuple[Buffer, Window]:
    """Images whose pixels are the rows of `width` windows, which overlap in memory; and what is left of the window."""
    down, along = window
    reach = round_up(max((width - 1) * along.stride + along.size, along.padding + 1), _CHUNK)
    copy = _padded(plan, x, [*x.shape[:2], reach, channels], along.padding)
    rows = copy.restride([*x.shape[:2], width, along.size * channels], [*copy.strides[:2], along.stride * channels, 1])
    return rows, (down, Axis(1))


def _turns(window: Window, channels: int) -> int:
    return window[0].size * window[1].size * ceil_div(channels, STRIP)


def forward(plan: GridPlan, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, window: Window) -> Product:
    y, x, weight = (each.permute(*CHANNELS_LAST) for each in (y, x, weight))
    if channels := _joined_channels(x, window):
        x, window = _with_joined_rows(plan, x, y.shape[2], window, channels)
        weight = _padded(plan, weight, [*weight.shape[:3], channels]).reshape(*weight.shape[:2], 1, x.shape[3])
    filters = operands.filters(_in_lines(plan, weight).permute(1, 2, 0, 3), False)
    sides = _pixels(plan, x, y.shape[1:3], window, False), filters
    return HopperProduct(plan, "forward", y.unsqueeze(0), sides, _turns(window, x.shape[3]), bias)


def input_grad(plan: GridPlan, dy: Buffer, weight: Buffer) -> tuple[Buffer, Phase]:
    """The weight's lines are the depth, so it needs no transposing."""
    dy, weight = (_in_lines(plan, each.permute(*CHANNELS_LAST)) for each in (dy, weight))

    def phase(backwards: Window, part: Buffer, taps: Buffer) -> Product:
        sides = _pixels(plan, dy, part.shape[2:], backwards, False), operands.filters(taps.permute(2, 3, 0, 1), True)
        out = part.permute(*CHANNELS_LAST).unsqueeze(0)
        return HopperProduct(plan, "input_grad", out, sides, _turns(backwards, dy.shape[3]), None)

    return weight.permute(0, 3, 1, 2), phase


def add_weight_grad(plan: GridPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window) -> None:
    """The depth is the pixels, which are the lines of both operands."""
    wanted, dy, x = (each.permute(*CHANNELS_LAST) for each in (dweight, dy, x))
    if joined := _joined_channels(x, window):
        x, window = _with_joined_rows(plan, x, dy.shape[2], window, joined)
    sides = _pixels(plan, dy, dy.shape[1:3], _SINGLE, True), _pixels(plan, x, dy.shape[1:3], window, True)
    taps = window[0].size, window[1].size
    shape = wanted.shape[0], *taps, x.shape[3] if taps == (1, 1) else round_up(x.shape[3], STRIP)
    is_direct = shape == wanted.shape and layout.is_dense(wanted.shape, wanted.strides)
    result = wanted if is_direct else plan.temporary(x.dtype, shape)
    out = result.reshape(1, result.shape[0], math.prod(result.shape[1:]))
    HopperProduct(plan, "weight_grad", out, sides, ceil_div(math.prod(dy.shape[:3]), STRIP), None).add(PLAIN)
    if not is_direct:
        plan.map({wanted: result.restride(wanted.shape, [*result.strides[:2], joined or result.strides[2], 1])})
