"""Error functions, and the relatives of the logarithm."""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from statistics import NormalDist

from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import binary, binary_forms, overwriting, unary, unary_forms
from minitensor.ops.common.pointwise import floating, floats_only
from minitensor.ops.math.formulas import applied, fusing, where
from minitensor.ops.math.gamma import in_float64, polynomial
from minitensor.ops.math.trigonometry import smooth
from minitensor_kernels import expression
from minitensor_kernels.expression import Expr, call
from minitensor_kernels.fitting import fit
from minitensor_kernels.scalar import PEAK_DENSITY

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero


def _inverse_of_erf(size: Expr, rest: Expr, log_rest: Expr, steps: int) -> Expr:
    """Winitzki's estimate, which is good to 0.2%, and then Halley's method. `rest` is `1 - size`."""
    depth = -(log_rest + call("log1p", size))
    middle, product = 2 / (math.pi * 0.147) - depth * 0.5, call("abs", depth) / 0.147
    y = call("sqrt", product / (call("sqrt", middle * middle + product) + middle))
    for _ in range(steps):
        miss = expression.where(size < 0.5, call("erf", y) - size, rest - call("erfc", y))
        step = miss * call("exp", y * y) / _ERF_SLOPE
        y = y - step / (1 + y * step)
    return expression.where(rest.eq(0), math.inf, y)


_CENTRAL_DEPTH, _CENTRE, _TAIL_CENTRE = 5, 2.5, 0.27


@cache
def _float32_series() -> tuple[list[float], list[float]]:
    """Of erfinv(x) / x, where d = -log(1 - x^2): in powers of d; and over sqrt(d), in those of 1 / sqrt(d)."""

    def ratio(depth: float) -> Decimal:
        size = math.sqrt(-math.expm1(-depth))
        return Decimal(-NormalDist().inv_cdf(math.exp(-depth) / (1 + size) / 2) / math.sqrt(2) / size)

    def tail(offset: Decimal) -> Decimal:
        root = float(offset) + _TAIL_CENTRE
        return ratio(root**-2) * Decimal(root)

    central = fit(lambda offset: ratio(float(offset) + _CENTRE), -_CENTRE, _CENTRAL_DEPTH - _CENTRE, 10)
    return central, fit(tail, 0.098 - _TAIL_CENTRE, _CENTRAL_DEPTH**-0.5 - _TAIL_CENTRE, 11)


def _float32_inverse(size: Expr, rest: Expr) -> Expr:
    (central, tail), depth = _float32_series(), -call("log", rest * (1 + size))
    root = call("sqrt", depth)
    far = polynomial(1 / root - _TAIL_CENTRE, tail) * root
    return size * expression.where(depth < _CENTRAL_DEPTH, polynomial(depth - _CENTRE, central), far)


def _erfinv(x: Expr) -> Expr:
    size = call("abs", x)
    if size.dtype == "float32":
        return call("copysign", _float32_inverse(size, 1 - size), x)
    return call("copysign", _inverse_of_erf(size, 1 - size, call("log1p", -size), 3), x)


def _ndtri(p: Expr) -> Expr:
    rest = 2 * call("minimum", p, 1 - p)
    if rest.dtype == "float32":
        return call("copysign", _float32_inverse(1 - rest, rest) * math.sqrt(2), p - 0.5)
    return call("copysign", _inverse_of_erf(1 - rest, rest, call("log", rest), 4) * math.sqrt(2), p - 0.5)


def _erfcx(x: Expr) -> Expr:
    series = polynomial(-0.5 / (x * x), [float(math.prod(range(1, 2 * k, 2))) for k in range(12)])
    return expression.where(x < 12, call("exp", x * x) * call("erfc", x), series * (_ERF_SLOPE / 2) / x)


def _ndtr(x: Expr) -> Expr:
    """Far down the tail, `erfc` magnifies the rounding of its argument. In float32, its slope takes that out again."""
    exact = x.to("float64") * -math.sqrt(0.5)
    rounded = exact.to(x.widen().dtype)
    share = call("erfc", rounded) * 0.5
    if x.dtype != "float32":
        return share
    slip = (exact - rounded.to("float64")).to("float32") * rounded
    return expression.where((rounded > 1) & (share > 0), share - share * (2 * slip), share)


def _log_ndtr(x: Expr) -> Expr:
    t = call("abs", x) * math.sqrt(0.5)
    return expression.where(x < 0, call("log", _erfcx(t) / 2) - t * t, call("log1p", call("erfc", t) / -2))


def _entr(x: Expr) -> Expr:
    return expression.where(x < 0, -math.inf, expression.where(x.eq(0), 0, -x * call("log", x)))


def log_of_sum(x: Expr, y: Expr, log_base: float = 1.0) -> Expr:
    gap = expression.where(x.eq(y), 0, call("abs", x - y))  # equal infinities have no difference
    return call("maximum", x, y) + call("log1p", call("exp", gap * -log_base)) / log_base


def _adding_logs(name: str, log_base: float) -> Op:
    def share(g: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
        return g * ((ours - theirs) * log_base).sigmoid()

    grad: dict[str, Callable[..., Tensor]] = {"x": lambda g, x, y: share(g, x, y), "y": lambda g, x, y: share(g, y, x)}
    return fusing(name, "x y", grad, formula=partial(log_of_sum, log_base=log_base), compute=floats_only)


def _times_logarithm(name: str, logarithm: str, pole: int) -> Op:
    def left_grad(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return g * getattr(where((x == 0) & (y <= pole), pole + 1, y), logarithm)()

    return fusing(
        name,
        "x y",
        {"x": left_grad, "y": lambda g, x, y: g * (x / (y - pole if pole else y))},
        formula=lambda x, y: expression.where(x.eq(0) & y.eq(y), 0, x * call(logarithm, y)),
        compute=floating,
    )


ERF = smooth("erf", lambda x: (-x * x).exp() * _ERF_SLOPE, None, "keep")
ERFC = smooth("erfc", lambda x: (-x * x).exp() * -_ERF_SLOPE, None, "keep")
ERFINV = smooth("erfinv", lambda x: (x.erfinv() ** 2).exp() / _ERF_SLOPE, _erfinv, "float32_on_cuda")
EXP2 = smooth("exp2", lambda x: x.exp2() * math.log(2), None, "keep")
LOG2 = smooth("log2", lambda x: math.log2(math.e) / x, None, "float32_on_cuda")
LOG10 = smooth("log10", lambda x: math.log10(math.e) / x, None, "float32_on_cuda")
XLOGY, XLOG1PY = _times_logarithm("xlogy", "log", 0), _times_logarithm("xlog1py", "log1p", -1)
ENTR = smooth("entr", lambda x: -1 - x.log(), _entr, "keep")
ERFCX: Op = smooth(
    "erfcx", lambda x: 2 * x.double() * applied(ERFCX, x.double()) - _ERF_SLOPE, in_float64(_erfcx), "keep"
)
NDTR = smooth("ndtr", lambda x: (x * x / -2).exp() * PEAK_DENSITY, _ndtr, "keep")
NDTRI: Op = smooth("ndtri", lambda x: (applied(NDTRI, x) ** 2 / 2).exp() / PEAK_DENSITY, _ndtri, "keep")
LOG_NDTR = smooth(
    "log_ndtr", lambda x: 2 * PEAK_DENSITY / applied(ERFCX, x * -math.sqrt(0.5)), in_float64(_log_ndtr), "keep"
)

erf, erf_ = unary_forms(ERF, "The error function.")
erfc, erfc_ = unary_forms(ERFC, "`1 - erf(input)`, accurate where that is tiny.")
erfinv, erfinv_ = unary_forms(ERFINV, "The inverse of `erf`.")
exp2, exp2_ = unary_forms(EXP2, "Two to the power of each element.")
log2, log2_ = unary_forms(LOG2, "The logarithm to base 2.")
log10, log10_ = unary_forms(LOG10, "The logarithm to base 10.")
xlogy, xlogy_ = binary_forms(XLOGY, "`input * log(other)`, and zero where `input` is zero and `other` is not NaN.")
xlog1py = binary(XLOG1PY, "`xlogy(input, 1 + other)`, accurate where `other` is near zero.", "special")
entr = unary(ENTR, "`-input * log(input)`, which is zero at zero and minus infinity below.", "special")
erfcx = unary(ERFCX, "`exp(input**2) * erfc(input)`, which does not underflow.", "special")
ndtr = unary(NDTR, "The share of a standard normal distribution that lies below each element.", "special")
ndtri = unary(NDTRI, "The inverse of `ndtr`.", "special")
log_ndtr = unary(LOG_NDTR, "The logarithm of `ndtr`, without its underflow.", "special")
logaddexp = binary(_adding_logs("logaddexp", 1.0), "`log(exp(input) + exp(other))`, with no overflow on the way.")
logaddexp2 = binary(_adding_logs("logaddexp2", math.log(2)), "`logaddexp` in base 2.")


def _logit(x: Expr, eps: Expr | None) -> Expr:
    x = expression.where(x < eps, eps, call("minimum", x, 1 - eps)) if eps else x
    return call("log", x / (1 - x))


def _logit_grad(g: Tensor, x: Tensor, eps: Tensor | None) -> Tensor:
    is_inside = (x >= 0) & (x <= 1) if eps is None else (x >= eps) & (x <= 1 - eps)
    return where(is_inside, g / where(is_inside, x * (1 - x), 1), math.nan if eps is None else 0)


LOGIT = fusing("logit", "x eps", {"x": _logit_grad}, formula=_logit, compute=lambda x, *_: floating(x), optional="eps")


@takes_out
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first clamped to [eps, 1 - eps]."""
    require_tensor("logit", input)
    return apply(LOGIT, (input, float(eps) if eps is not None and eps >= 0 else None))


logit_ = overwriting(logit)
