"""The modified Bessel functions of the first kind, of orders 0 and 1. They are evaluated in float64."""

import math
from collections.abc import Callable
from functools import partial

from minitensor.base.op import Op
from minitensor.core.tensor import Tensor
from minitensor.ops.common.forms import unary, unary_forms
from minitensor.ops.math.formulas import applied
from minitensor.ops.math.formulas import where as choose
from minitensor.ops.math.gamma import polynomial
from minitensor.ops.math.trigonometry import smooth
from minitensor.ops.math.unary import SIGN
from minitensor_kernels.expression import Expr, call, where

# Where the asymptotic series takes over from Taylor's, and the terms of each: for a result in float64, and for others.
_WIDE, _NARROW = (20, 36, 22), (12, 20, 9)


def _bessel(x: Expr, order: int, scaled: bool) -> Expr:
    (edge, taylor_terms, far_terms), x = _WIDE if x.dtype == "float64" else _NARROW, x.to("float64")
    size, ratios = call("abs", x), [((2 * k - 1) ** 2 - 4 * order) / k for k in range(1, far_terms)]
    near = polynomial(x * x * 0.25, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(taylor_terms)])
    near = near * size * 0.5 if order else near
    far = polynomial(0.125 / size, [math.prod(ratios[:k], start=1.0) for k in range(far_terms)])
    far = far / call("sqrt", math.tau * size)
    if scaled:
        value = where(size < edge, near * call("exp", -size), far)
    else:
        root = call("exp", size * 0.5)  # which overflows later than the result does
        value = where(size < edge, near, where(size.eq(math.inf), size, far * root * root))
    return call("copysign", value, x) if order else value


def _over(value: Tensor, x: Tensor) -> Tensor:
    """A function of order 1, divided by its argument."""
    return choose(x == 0, 0.5, value / choose(x == 0, 1, x))


def _record(order: int, scaled: bool, slope: Callable[[Tensor], Tensor]) -> Op:
    return smooth(f"i{order}{'e' * scaled}", slope, partial(_bessel, order=order, scaled=scaled), "keep")


I0: Op = _record(0, False, lambda x: applied(I1, x))
I1: Op = _record(1, False, lambda x: applied(I0, x) - _over(applied(I1, x), x))
I0E: Op = _record(0, True, lambda x: applied(I1E, x) - applied(SIGN, x) * applied(I0E, x))
I1E: Op = _record(1, True, lambda x: applied(I0E, x) - applied(SIGN, x) * (y := applied(I1E, x)) - _over(y, x))

i0, i0_ = unary_forms(I0, "The modified Bessel function of the first kind, of order 0.")
i1 = unary(I1, "The modified Bessel function of the first kind, of order 1.", "special")
i0e = unary(I0E, "`exp(-abs(input)) * i0(input)`, which does not overflow.", "special")
i1e = unary(I1E, "`exp(-abs(input)) * i1(input)`, which does not overflow.", "special")
