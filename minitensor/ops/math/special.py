"""Error functions, and the relatives of the logarithm."""

import math
from collections.abc import Callable

from minitensor.base.op import Op
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import binary, binary_forms, overwriting, unary_forms
from minitensor.ops.common.pointwise import Operand, floating, floats_only, pointwise, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.trigonometry import smooth
from minitensor_kernels import expression
from minitensor_kernels.expression import Expr, call

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero


def _erfinv(x: Expr) -> Expr:
    """Winitzki's estimate, which is good to 0.2%, and then Halley's method."""
    size = call("abs", x)
    depth = -(call("log1p", -size) + call("log1p", size))
    middle, product = 2 / (math.pi * 0.147) - depth * 0.5, call("abs", depth) / 0.147
    y = call("sqrt", product / (call("sqrt", middle * middle + product) + middle))
    for _ in range(3 if size.dtype == "float64" else 2):
        miss = expression.where(size < 0.5, call("erf", y) - size, 1 - size - call("erfc", y))
        step = miss * call("exp", y * y) / _ERF_SLOPE
        y = y - step / (1 + y * step)
    return call("copysign", expression.where(size.eq(1), math.inf, y), x)


def _log_of_sum(name: str, log_base: float) -> Op:
    def formula(x: Expr, y: Expr) -> Expr:
        gap = expression.where(x.eq(y), 0, call("abs", x - y))  # equal infinities have no difference
        return call("maximum", x, y) + call("log1p", call("exp", gap * -log_base)) / log_base

    def share(g: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
        return g * ((ours - theirs) * log_base).sigmoid()

    grad: dict[str, Callable[..., Tensor]] = {"x": lambda g, x, y: share(g, x, y), "y": lambda g, x, y: share(g, y, x)}
    return pointwise(name, "x y", grad, formula=formula, compute=floats_only)


def _xlogy_left_grad(g: Tensor, x: Tensor, y: Operand) -> Tensor:
    y = y if isinstance(y, Tensor) else g.new_full((), y)
    return g * where((x == 0) & (y <= 0), 1, y).to(g.dtype).log()


ERF = smooth("erf", lambda x: (-x * x).exp() * _ERF_SLOPE, None, "keep")
ERFC = smooth("erfc", lambda x: (-x * x).exp() * -_ERF_SLOPE, None, "keep")
ERFINV = smooth("erfinv", lambda x: x.erfinv().square().exp() / _ERF_SLOPE, _erfinv, "float32_on_cuda")
EXP2 = smooth("exp2", lambda x: x.exp2() * math.log(2), None, "keep")
LOG2 = smooth("log2", lambda x: math.log2(math.e) / x, None, "float32_on_cuda")
LOG10 = smooth("log10", lambda x: math.log10(math.e) / x, None, "float32_on_cuda")
XLOGY = pointwise(
    "xlogy",
    "x y",
    {"x": _xlogy_left_grad, "y": lambda g, x, y: g * (x / y)},
    formula=lambda x, y: expression.where(x.eq(0) & y.eq(y), 0, x * call("log", y)),
    compute=floating,
)

erf, erf_ = unary_forms(ERF, "The error function.")
erfc, erfc_ = unary_forms(ERFC, "`1 - erf(input)`, accurate where that is tiny.")
erfinv, erfinv_ = unary_forms(ERFINV, "The inverse of `erf`.")
exp2, exp2_ = unary_forms(EXP2, "Two to the power of each element.")
log2, log2_ = unary_forms(LOG2, "The logarithm to base 2.")
log10, log10_ = unary_forms(LOG10, "The logarithm to base 10.")
xlogy, xlogy_ = binary_forms(XLOGY, "`input * log(other)`, and zero where `input` is zero and `other` is not NaN.")
logaddexp = binary(_log_of_sum("logaddexp", 1.0), "`log(exp(input) + exp(other))`, with no overflow on the way.")
logaddexp2 = binary(_log_of_sum("logaddexp2", math.log(2)), "`logaddexp` in base 2.")


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first clamped to [eps, 1 - eps]."""
    kind = floating(require_tensor("logit", input))
    x = widen(input.to(kind))
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, x.clamp(max=1 - eps))
    return (x / (1 - x)).log().to(kind)


logit_ = overwriting(logit)
