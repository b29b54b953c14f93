"""The modified Bessel functions of the first kind, of orders 0 and 1. They are evaluated in float64."""

import math
from collections.abc import Callable
from functools import partial

from minitensor.base.op import Op
from minitensor.core.tensor import Tensor
from minitensor.ops.common.forms import unary, unary_forms
from minitensor.ops.math.formulas import applied
from minitensor.ops.math.formulas import where as choose
from minitensor.ops.math.gamma import in_float64, polynomial
from minitensor.ops.math.trigonometry import smooth
from minitensor_kernels.expression import Expr, call, where

_FAR = 20  # where the asymptotic series takes over from Taylor's
_TAYLOR_TERMS, _ASYMPTOTIC_TERMS = 36, 22


def _bessel(x: Expr, order: int, scaled: bool) -> Expr:
    size, ratios = call("abs", x), [((2 * k - 1) ** 2 - 4 * order) / k for k in range(1, _ASYMPTOTIC_TERMS)]
    near = polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_TAYLOR_TERMS)])
    near = near * size / 2 if order else near
    far = polynomial(0.125 / size, [math.prod(ratios[:k], start=1.0) for k in range(_ASYMPTOTIC_TERMS)])
    far = far / call("sqrt", math.tau * size)
    if scaled:
        value = where(size < _FAR, near * call("exp", -size), far)
    else:
        root = call("exp", size / 2)  # which overflows later than the result does
        value = where(size < _FAR, near, where(size.eq(math.inf), size, far * root * root))
    return call("copysign", value, x) if order else value


def _over(value: Tensor, x: Tensor) -> Tensor:
    """A function of order 1, divided by its argument."""
    return choose(x == 0, 0.5, value / choose(x == 0, 1, x))


def _record(order: int, scaled: bool, slope: Callable[[Tensor], Tensor]) -> Op:
    return smooth(f"i{order}{'e' * scaled}", slope, in_float64(partial(_bessel, order=order, scaled=scaled)), "keep")


I0: Op = _record(0, False, lambda x: applied(I1, x))
I1: Op = _record(1, False, lambda x: applied(I0, x) - _over(applied(I1, x), x))
I0E: Op = _record(0, True, lambda x: applied(I1E, x) - x.sign() * applied(I0E, x))
I1E: Op = _record(1, True, lambda x: applied(I0E, x) - x.sign() * (y := applied(I1E, x)) - _over(y, x))

i0, i0_ = unary_forms(I0, "The modified Bessel function of the first kind, of order 0.")
i1 = unary(I1, "The modified Bessel function of the first kind, of order 1.", "special")
i0e = unary(I0E, "`exp(-abs(input)) * i0(input)`, which does not overflow.", "special")
i1e = unary(I1E, "`exp(-abs(input)) * i1(input)`, which does not overflow.", "special")
