"""The arithmetic that image transforms spend their time in, each in one pass. Bytes are computed as floats."""

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import pointwise, result_spec, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.dtypes import is_float, widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

_LUMA_SHARES = 0.2989, 0.587, 0.114


def _as_floats(x: Expr, like: Expr) -> Expr:
    return x.to(widened(like.dtype) if is_float(like.dtype) else "float32")


def _luma(plan: Plan, out: Buffer, x: Buffer) -> None:
    red, green, blue = (share * _as_floats(x.slice(-3, at, 1), x) for at, share in enumerate(_LUMA_SHARES))
    plan.map({out: red + green + blue})


def _blend(plan: Plan, out: Buffer, image: Expr, plain: Expr, factor: Expr) -> None:
    mixed = _as_floats(image, out) * factor + _as_floats(plain, out) * (1.0 - factor).to(_as_floats(image, out).dtype)
    plan.map({out: call("minimum", call("maximum", mixed, 0), 1 if is_float(out.dtype) else 255)})


def _unless_clipped(g: Tensor, image: Tensor, plain: Tensor | float, factor: float) -> Tensor:
    mixed = widen(image) * factor + (widen(plain) if isinstance(plain, Tensor) else plain) * (1.0 - factor)
    return where((mixed >= 0) & (mixed <= 1), g, 0)


def _infer_blend(image: Spec, plain: Spec, factor: Spec) -> Spec:
    return result_spec(image.dtype, image, plain)


# From [..., 3, H, W] to [..., 1, H, W].
LUMA = Op(
    "luma",
    "x",
    lambda x: x.like((*x.shape[:-3], 1, *x.shape[-2:])),
    _luma,
    {"x": lambda g: cat([g * share for share in _LUMA_SHARES], -3)},
    order=Order.ANY,
)
# `plain` at a factor of 0, the image at 1, and an exaggeration of their difference beyond that; from black to white.
BLEND = Op(
    "blend_pixels",
    "image plain factor",
    _infer_blend,
    _blend,
    {
        "image": lambda g, image, plain, factor: _unless_clipped(g, image, plain, factor) * factor,
        "plain": lambda g, image, plain, factor: _unless_clipped(g, image, plain, factor) * (1.0 - factor),
    },
    numbers="plain factor",
    order=Order.KEEP,
)
STANDARDIZE = pointwise(
    "standardize", "x mean std", {"x": lambda g, std: g / std}, formula=lambda x, mean, std: (x - mean) / std
)
STANDARDIZE_ = STANDARDIZE.in_place()
