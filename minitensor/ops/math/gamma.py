"""The gamma function's logarithm and its derivatives, and the zeta function. All are evaluated in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base.op import Op
from minitensor.base.spec import integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting, unary_forms
from minitensor.ops.common.pointwise import Operand, floating, pointwise, widen
from minitensor.ops.math import comparison
from minitensor.ops.math.formulas import applied
from minitensor.ops.math.trigonometry import smooth
from minitensor_kernels.expression import Expr, call, where

_EULER = 0.5772156649015329
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # B2, B4 and so on
_FAR = 10  # from here on, asymptotic series with those numbers have all of float64's digits


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = call("multiply_add", x, total, coefficient)
    return total


def in_float64(formula: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: formula(*(x.to("float64") for x in operands))


def _hurwitz(s: Any, q: Any, power: Callable[[Any], Any]) -> Any:
    """The sum of `power(q + k)`, which is `(q + k) ** -s`, by Euler and Maclaurin. It takes numbers or expressions."""
    edge = q + _FAR
    tail, rising = edge / (s - 1) + 0.5, s / edge
    for k, number in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (number / math.factorial(2 * k))
        rising = rising * (s + (2 * k - 1)) * (s + 2 * k) / (edge * edge)
    return sum((power(q + k) for k in reversed(range(_FAR))), power(edge) * tail)


def _angle(x: Expr) -> Expr:
    """Pi times x, less whole half turns, which are taken off before anything rounds."""
    return (x - call("round", x)) * math.pi


def _lgamma_near_two(offset: Expr) -> Expr:
    """Taylor's series keeps the digits that the other formula cancels at a root."""
    slopes = [(-1) ** k * _hurwitz(k, 2, lambda base, k=k: base**-k) / k for k in range(2, 17)]  # type: ignore[misc]
    return offset * polynomial(offset, [1 - _EULER, *slopes])


def log_gamma(x: Expr) -> Expr:
    """By Stirling's series, for x above zero. Near the roots, its error is small only beside 1."""
    far = where(x < _FAR, x + _FAR, x)
    skipped = where(x < _FAR, math.prod((x + k for k in range(1, _FAR)), start=x), 1)
    excess = polynomial(1 / (far * far), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / far
    return (far - 0.5) * (call("log", far) - 1) + (math.log(math.tau) - 1) / 2 + excess - call("log", skipped)


def _lgamma(x: Expr) -> Expr:
    is_wide, x = x.dtype == "float64", x.to("float64")
    size = call("abs", x)
    root = where(size < 1.5, 1.0, 2.0)
    if is_wide:
        near = _lgamma_near_two(size - root) - call("log", where(size < 1.5, size, 1))
        value = where(call("abs", size - root) < 0.2, near, log_gamma(size))
    else:  # no float32 is so near a root that float64's digits run out
        value = where(size.eq(root), 0, log_gamma(size))
    mirrored = math.log(math.pi) - call("log", call("abs", call("sin", _angle(x)))) - call("log", size) - value
    return where(size.eq(math.inf), math.inf, where(x < 0, mirrored, value))


def _digamma(x: Expr) -> Expr:
    start, angle = where(x < 0, 1 - x, x), _angle(x)
    far = start + _FAR
    series = polynomial(1 / (far * far), [0.0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = call("log", far) - sum((1 / (start + k) for k in range(1, _FAR)), 0.5 / far + series) - 1 / start
    mirrored = value - math.pi * call("cos", angle) / call("sin", angle)
    return where(x < 0, where(angle.eq(0), math.nan, mirrored), value)


def _trigamma(x: Expr) -> Expr:
    start, sine = where(x < 0, 1 - x, x), call("sin", _angle(x))
    value = where(start.eq(math.inf), 0, _hurwitz(2, start, lambda base: 1 / (base * base)))
    return where(x < 0, math.pi**2 / (sine * sine) - value, value)


def _zeta(s: Expr, q: Expr) -> Expr:
    total = where(q.eq(math.inf), 0, _hurwitz(s, q, lambda base: call("pow", base, -s)))
    return where(s > 1, total, where(s.eq(1), math.inf, math.nan))


def no_gradient(op: str, name: str) -> Callable[[], Tensor]:
    def refuse() -> Tensor:
        raise NotImplementedError(f"{op}: there is no gradient for {name}")

    return refuse


LGAMMA = smooth("lgamma", lambda x: x.digamma(), _lgamma, "keep")
DIGAMMA: Op = smooth("digamma", lambda x: applied(TRIGAMMA, x), in_float64(_digamma), "keep")
TRIGAMMA: Op = pointwise(
    "trigamma",
    "x",
    {"x": lambda g, x: g * polygamma_method(widen(x), 2)},
    formula=in_float64(_trigamma),
    compute=floating,
)
ZETA: Op = pointwise(  # for q above zero
    "zeta",
    "s q",
    {"s": no_gradient("zeta", "the exponent"), "q": lambda g, s, q: -g * s * apply(ZETA, (s + 1, q))},
    formula=in_float64(_zeta),
    compute=floating,
)

lgamma, lgamma_ = unary_forms(LGAMMA, "The logarithm of the magnitude of the gamma function.")
digamma, digamma_ = unary_forms(DIGAMMA, "The derivative of `lgamma`.")


def floating_operands(op: str, *operands: Operand) -> tuple[Any, ...]:
    """The dtype of a function's result, and its operands as float64 tensors, of which at least one is given as one."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    for x in operands:
        if not (tensors and isinstance(x, int | float)):
            require_tensor(op, x)
    wide = [x.double() if isinstance(x, Tensor) else tensors[0].new_empty(()).double().fill_(x) for x in operands]
    return floating(*(x._spec for x in tensors)), *wide


@takes_out
def zeta(input: Operand, other: Operand) -> Tensor:
    """Hurwitz's zeta function: the sum of `(other + k) ** -input` over k from 0 up."""
    kind, s, q = floating_operands("zeta", input, other)
    # Below zero, the terms up to zero are those from `1 - fraction` on, less those from `1 - q` on, up to a sign.
    is_negative, fraction = q < 0, q - q.floor()
    first = apply(ZETA, (s, comparison.where(is_negative, fraction, q)))
    near, far = (apply(ZETA, (s, comparison.where(is_negative, 1 - x, 1))) for x in (fraction, q))
    total = comparison.where(
        is_negative & (fraction != 0) & (s != 1), first + (-1.0) ** s.detach() * (near - far), first
    )
    return total.to(kind)


@takes_out
def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    kind, order = floating(require_tensor("polygamma", input)), integer("polygamma", "n", n)
    if order < 0:
        raise RuntimeError(f"polygamma: n must not be negative, got {order}")
    if order < 2:
        return apply(TRIGAMMA if order else DIGAMMA, (input,))
    factorial = float(math.factorial(order)) if order <= 170 else math.inf
    return (zeta(order + 1, input.double()) * (factorial if order % 2 else -factorial)).to(kind)


def polygamma_method(self: Tensor, n: int) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    return polygamma(n, self)


@takes_out
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the gamma function in `p` dimensions, for elements above `(p - 1) / 2`."""
    kind = floating(require_tensor("mvlgamma", input))
    if integer("mvlgamma", "p", p) < 1:
        raise RuntimeError(f"mvlgamma: p must be at least 1, not {p}")
    x = widen(input.to(kind))
    terms = [lgamma(x - k / 2) for k in range(p)]
    return (sum(terms[1:], terms[0]) + p * (p - 1) / 4 * math.log(math.pi)).to(kind)


mvlgamma_, polygamma_ = overwriting(mvlgamma), overwriting(polygamma_method, "polygamma_")
