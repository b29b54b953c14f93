"""Which kernels take each pass of a convolution. Only shapes and dtypes decide, as the choice changes the rounding."""

import math

from minitensor_kernels.cpu import convolution, direct, pairs, tile, winograd
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import widened
from minitensor_kernels.epilogue import Epilogue, Moments
from minitensor_kernels.expression import Buffer
from minitensor_kernels.window import Window

_FEW = 8  # filters or channels, with which even a window of one pixel makes a poor product
_LEAST_SIDE = 7  # of an image, to fill a block of pixels


def _is_narrow(y: Buffer, x: Buffer, window: Window, groups: int, few: int = _FEW) -> bool:
    """Whether a pass from x to y is better done directly than as products."""
    if not (y.numel and x.numel):
        return False
    filters, channels, taps = y.shape[1] // groups, x.shape[1] // groups, math.prod(axis.size for axis in window)
    if filters == channels == 1 < groups:
        return True
    if y.numel * channels * taps < direct.LEAST_PRODUCTS or (groups == 1 and max(y.shape[2:]) < _LEAST_SIDE):
        return False
    if groups == taps == 1:
        return min(filters, channels) <= few
    return channels <= _FEW or filters <= 2 * tile.tile_shape(widened(y.dtype))[0]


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
    bias = bias and plan.widened(bias)
    if winograd.pays(y, x, window, groups):
        winograd.add_forward(plan, y, x, weight, bias, window, epilogue)
        return None
    if _is_narrow(y, x, window, groups):
        direct.add_forward(plan, y, x, weight, bias, window, groups, epilogue)
        return None
    x, weight = pairs.factors(plan, x, 1, weight, 1, images=1)
    return convolution.add_forward(plan, y, x, weight, bias, window, groups, epilogue)


def takes_panels(y: Buffer, x: Buffer, panels: Buffer, window: Window) -> bool:
    """Not if they were packed for another processor, or if the same convolution would not be a product."""
    is_product = winograd.pays(y, x, window, 1) or not _is_narrow(y, x, window, 1)
    shape = convolution.panels_shape(y.shape[1], x.shape[1], window)
    # The blocks of the depth may be shorter, as they were in earlier releases.
    fits = shape and panels.shape[-1] == shape[-1] and (panels.shape == shape or panels.shape[-2] % winograd.LANES == 0)
    return is_product and panels.dtype == "float32" and bool(fits)


def add_packed(
    plan: StagedPlan, y: Buffer, x: Buffer, panels: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
) -> None:
    panels = plan.dense(panels)
    first = panels.restride(panels.shape[2:], panels.strides[2:]).permute(3, 2, 0, 1)
    add = winograd.add_forward if winograd.pays(y, x, window, 1) else convolution.add_packed
    add(plan, y, x, first, bias, window, epilogue)


def add_input_grad(
    plan: StagedPlan, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue
) -> None:
    if winograd.pays(dy, dx, window, groups):
        winograd.add_input_grad(plan, dx, dy, weight, window, epilogue)
    elif _is_narrow(dx, dy, window, groups):
        direct.add_input_grad(plan, dx, dy, weight, window, groups, epilogue)
    else:
        dy, weight = pairs.factors(plan, dy, 1, weight, 0, images=1, groups=groups)
        convolution.add_input_grad(plan, dx, dy, weight, window, groups, epilogue)


def add_weight_grad(plan: StagedPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
    is_paired = pairs.suit(x, x.shape[0]) and x.shape[1] < dy.shape[1]  # for which a product would copy all of dy
    if _is_narrow(dy, x, window, groups, 4 * _FEW if is_paired else _FEW):
        direct.add_weight_grad(plan, dweight, dy, x, window, groups)
        return
    is_pointwise = groups == 1 and all((axis.size, axis.padding) == (1, 0) for axis in window)
    if is_pointwise and dweight.numel and dy.numel and pairs.suit(dy, dy.numel // dy.shape[1]):
        convolution.add_pointwise_weight_grad(plan, dweight, dy, x, window)
        return
    with plan.narrowing(dweight) as wide:
        if winograd.pays(dy, x, window, groups):
            winograd.add_weight_grad(plan, wide, dy, x, window)
        else:
            convolution.add_weight_grad(plan, wide, *pairs.factors(plan, dy, 0, x, 0, images=2), window, groups)
