"""Products that also do the work of the ops after them. A Graph's fusion pass makes them, so they have no gradients."""

import math
from typing import Any

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.ops.common.pointwise import floats_only, same_dtype
from minitensor.ops.math.matmul import LINEAR, plan_linear
from minitensor.ops.nn.batch_norm import BATCH_STATISTICS, plan_statistics
from minitensor.ops.nn.convolution import CONV2D, CONV2D_INPUT_GRAD, plan_input_grad
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST
from minitensor_kernels.packing import Packed
from minitensor_kernels.plan import Plan
from minitensor_kernels.window import Window


def _with_residual(product: Spec, residual: Spec | None) -> Spec:
    same_dtype(product=product, residual=residual)
    if residual and residual.shape != product.shape:
        raise RuntimeError(
            f"a residual of shape {list(residual.shape)} does not fit a product of shape {list(product.shape)}"
        )
    return product


def _conv2d(
    plan: Plan,
    y: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    residual: Buffer | None,
    window: Window,
    groups: int,
    relu: bool,
) -> None:
    plan.convolve(y, x, weight, bias, window, groups, Epilogue(residual and plan.dense(residual, CHANNELS_LAST), relu))


CONV2D_FUSED = Op(
    "conv2d_fused",
    "x weight bias residual",
    lambda x, weight, bias, residual, window, groups, relu: _with_residual(
        CONV2D.infer(x, weight, bias, window, groups), residual
    ),
    _conv2d,
    attrs="window groups relu",
    optional="bias residual",
    order=Order.CHANNELS_LAST,
    cost=CONV2D.cost,
)


def _infer_packed(x: Spec, panels: Spec, bias: Spec | None, residual: Spec | None, window: Window, relu: bool) -> Spec:
    if panels.shape[2:-2] != (sizes := tuple(axis.size for axis in window)):
        raise RuntimeError(f"panels of shape {list(panels.shape)} do not fit a window of {list(sizes)}")
    blocks, count, _, _, depth, width = panels.shape
    weight = panels.like((count * width, blocks * depth, *sizes))
    return _with_residual(CONV2D.infer(x, weight, bias, window, 1), residual)


def _conv2d_packed(
    plan: Plan,
    y: Buffer,
    x: Buffer,
    panels: Buffer,
    bias: Buffer | None,
    residual: Buffer | None,
    window: Window,
    relu: bool,
) -> None:
    plan.convolve_packed(y, x, panels, bias, window, Epilogue(residual and plan.dense(residual, CHANNELS_LAST), relu))


CONV2D_PACKED = Op(
    "conv2d_packed",
    "x panels bias residual",
    _infer_packed,
    _conv2d_packed,
    attrs="window relu",
    optional="bias residual",
    order=Order.CHANNELS_LAST,
    cost=lambda outputs, inputs, *_: 2 * outputs[0].numel * inputs[0].shape[1] * math.prod(inputs[1].shape[2:4]),
)


def _infer_input_grad(dy: Spec, weight: Spec, residual: Spec, *attrs: Any) -> Spec:
    floats_only(dy)
    return _with_residual(CONV2D_INPUT_GRAD.infer(dy, weight, *attrs), residual)


def _input_grad(
    plan: Plan, dx: Buffer, dy: Buffer, weight: Buffer, residual: Buffer, shape: Any, window: Window, groups: int
) -> None:
    plan_input_grad(plan, dx, dy, weight, window, groups, Epilogue(plan.dense(residual, CHANNELS_LAST)))


CONV2D_INPUT_GRAD_FUSED = Op(
    "conv2d_input_grad_fused",
    "dy weight residual",
    _infer_input_grad,
    _input_grad,
    attrs="shape window groups",
    order=Order.CHANNELS_LAST,
    cost=lambda outputs, inputs, *attrs: CONV2D_INPUT_GRAD.cost(outputs, inputs[:2], *attrs),
)


def _linear(
    plan: Plan, out: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, residual: Buffer | None, relu: bool
) -> None:
    plan_linear(plan, out, x, weight, bias, Epilogue(residual and plan.dense(residual), relu))


LINEAR_FUSED = Op(
    "linear_fused",
    "x weight bias residual",
    lambda x, weight, bias, residual, relu: _with_residual(LINEAR.infer(x, weight, bias), residual),
    _linear,
    attrs="relu",
    optional="bias residual",
    cost=lambda outputs, inputs, relu: LINEAR.cost(outputs, inputs),
)


def _infer_panels(matrix: Spec, width: int, starts: tuple[int, ...]) -> Spec:
    """A matrix's shape, if it can be cut so."""
    depth, columns = matrix.shape
    if width < 1 or columns % width or starts[:1] != (0,) or [*starts, depth] != sorted({*starts, depth}):
        raise RuntimeError(f"cannot cut shape {[depth, columns]} into panels of {width}, in blocks from {list(starts)}")
    return matrix.like()


def _pack(plan: Plan, panels: Buffer, weight: Buffer, width: int, starts: tuple[int, ...]) -> None:
    for block, plain in Packed(panels, width, starts).blocks_beside(weight.permute(1, 0)):
        plan.map({block: plain})


PACK_WEIGHT = Op(
    "pack_weight",
    "weight",
    lambda weight, *cuts: _infer_panels(weight.like(weight.shape[::-1]), *cuts),
    _pack,
    attrs="width starts",
)


def _infer_linear_packed(x: Spec, panels: Spec, bias: Spec | None, residual: Spec | None, *attrs: Any) -> Spec:
    weight = panels.like(_infer_panels(panels, *attrs[:2]).shape[::-1])
    return _with_residual(LINEAR.infer(x, weight, bias), residual)


def _linear_packed(
    plan: Plan, out: Buffer, x: Buffer, panels: Buffer, bias: Buffer | None, residual: Buffer | None, *attrs: Any
) -> None:
    (width, starts, relu), (depth, columns) = attrs, panels.shape
    out, x = out.reshape(out.numel // columns, columns), plan.dense(x).reshape(x.numel // depth, depth)
    epilogue = Epilogue(residual and plan.dense(residual), relu).for_view(out)
    plan.matmul_packed(out, x, Packed(plan.dense(panels), width, starts), bias, epilogue)


LINEAR_PACKED = Op(
    "linear_packed",
    "x panels bias residual",
    _infer_linear_packed,
    _linear_packed,
    attrs="width starts relu",
    optional="bias residual",
    cost=lambda outputs, inputs, *_: LINEAR.cost(outputs, inputs),
)


def _infer_statistics(*arguments: Any) -> tuple[Spec, ...]:
    y = CONV2D.infer(*arguments)
    return y, *BATCH_STATISTICS.infer(y)


def _statistics(
    plan: Plan,
    y: Buffer,
    mean: Buffer,
    variance: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    window: Window,
    groups: int,
) -> None:
    if y.numel == 0:
        plan.map({mean: math.nan, variance: math.nan})
    else:
        moments = plan.convolve(y, x, weight, bias, window, groups, Epilogue(measures=True))
        plan_statistics(plan, mean, variance, y, moments)


CONV2D_STATISTICS = Op(
    "conv2d_statistics",
    "x weight bias",
    _infer_statistics,
    _statistics,
    attrs="window groups",
    outputs="y mean variance",
    optional="bias",
    order=Order.CHANNELS_LAST,
    cost=CONV2D.cost,
)
