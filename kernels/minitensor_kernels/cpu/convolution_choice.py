"""Which kernels take each pass of a convolution. Only shapes and dtypes decide, as the choice changes the rounding."""

from minitensor_kernels.cpu import convolution, depthwise, pairs, winograd
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.depthwise import Depthwise, applies
from minitensor_kernels.epilogue import Epilogue, Moments
from minitensor_kernels.expression import Buffer
from minitensor_kernels.window import Window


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
    if applies(x, y, groups):
        Depthwise(plan, depthwise.add_job).forward(y, x, weight, bias, window, epilogue)
        return None
    bias = bias and plan.widened(bias)
    if winograd.pays(y, x, window, groups):
        winograd.add_forward(plan, y, x, weight, bias, window, epilogue)
        return None
    x, weight = pairs.factors(plan, x, 1, weight, 1, images=1)
    return convolution.add_forward(plan, y, x, weight, bias, window, groups, epilogue)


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
    if applies(dx, dy, groups):
        Depthwise(plan, depthwise.add_job).input_grad(dx, dy, weight, window, epilogue)
    elif winograd.pays(dy, dx, window, groups):
        winograd.add_input_grad(plan, dx, dy, weight, window, epilogue)
    else:
        dy, weight = pairs.factors(plan, dy, 1, weight, 0, images=1, groups=groups)
        convolution.add_input_grad(plan, dx, dy, weight, window, groups, epilogue)


def add_weight_grad(plan: StagedPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
    if applies(x, dy, groups):
        Depthwise(plan, depthwise.add_job).weight_grad(dweight, dy, x, window)
        return
    with plan.narrowing(dweight) as wide:
        if winograd.pays(dy, x, window, groups):
            winograd.add_weight_grad(plan, wide, dy, x, window)
        else:
            convolution.add_weight_grad(plan, wide, *pairs.factors(plan, dy, 0, x, 0, images=2), window, groups)
