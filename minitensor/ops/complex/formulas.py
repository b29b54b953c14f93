"""Complex functions as expressions for kernels. The signs of zeros pick the side of a branch cut, as in C."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minitensor.ops.math.trigonometry import asinh_of, cosh_of, hypot_of, sinh_of
from minitensor_kernels.expression import Buffer, Expr, call, where

_SATURATED = 20  # from which tanh's real part is 1 in float64


@dataclass(frozen=True)
class Complex:
    """Two expressions, or two buffers."""

    real: Any
    imag: Any

    @classmethod
    def in_pairs(cls, pairs: Buffer) -> Complex:
        parts = (pairs.slice(len(pairs.shape) - 1, part, 1) for part in (0, 1))
        return cls(*(part.restride(part.shape[:-1], part.strides[:-1]) for part in parts))

    def each(self, function: Callable[[Any], Any]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def takes(self, value: Complex) -> dict[Buffer, Expr]:
        """The assignments for a map that fills these buffers."""
        return {self.real: value.real, self.imag: value.imag}

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex | Expr | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's way: the divisor is scaled by its larger part, so that no square overflows."""
        c, d = other.real, other.imag
        is_flat = call("abs", c) >= call("abs", d)
        scaled = Complex(where(is_flat, 1, c / d), where(is_flat, where(d.eq(0), 0, d / c), 1))
        divisor = c * scaled.real + d * scaled.imag
        return (self * scaled.conj()).each(lambda part: part / divisor)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def swapped(self) -> Complex:
        return Complex(self.imag, self.real)

    def shifted(self, amount: float) -> Complex:
        return Complex(self.real + amount, self.imag)

    def abs(self) -> Expr:
        return hypot_of(self.real, self.imag)


def choose(condition: Expr, chosen: Complex, otherwise: Complex) -> Complex:
    return Complex(where(condition, chosen.real, otherwise.real), where(condition, chosen.imag, otherwise.imag))


def at_angle(angle: Expr) -> Complex:
    return Complex(call("cos", angle), call("sin", angle))


def _times_sine(size: Expr, angle: Expr) -> Expr:
    """On the real axis this stays zero, even if the size has overflowed."""
    return where(angle.eq(0), call("copysign", 1, size) * angle, size * call("sin", angle))


def exp(z: Complex) -> Complex:
    size = call("exp", z.real)
    return Complex(size * call("cos", z.imag), _times_sine(size, z.imag))


def expm1(z: Complex) -> Complex:
    half = call("sin", z.imag * 0.5)
    return Complex(call("expm1", z.real) * call("cos", z.imag) - 2 * half * half, exp(z).imag)


def log(z: Complex) -> Complex:
    return Complex(call("log", z.abs()), call("atan2", z.imag, z.real))


def log1p(z: Complex) -> Complex:
    x, y, far = z.real, z.imag, log(z.shifted(1))
    is_near = call("abs", x) + call("abs", y) < 0.5
    return Complex(where(is_near, 0.5 * call("log1p", x * (x + 2) + y * y), far.real), far.imag)


def sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum that cannot cancel, and the smaller from the larger."""
    larger, height = call("sqrt", call("abs", z.real) * 0.5 + z.abs() * 0.5), call("abs", z.imag)
    smaller = where(larger.eq(0) | height.eq(math.inf), height, height * 0.5 / larger)
    root = choose(z.real >= 0, Complex(larger, smaller), Complex(smaller, larger))
    return Complex(root.real, call("copysign", root.imag, z.imag))


def sinh(z: Complex) -> Complex:
    return Complex(sinh_of(z.real) * call("cos", z.imag), _times_sine(cosh_of(z.real), z.imag))


def cosh(z: Complex) -> Complex:
    return Complex(cosh_of(z.real) * call("cos", z.imag), _times_sine(sinh_of(z.real), z.imag))


def tanh(z: Complex) -> Complex:
    rise, turn, reach = sinh_of(z.real), at_angle(z.imag), call("abs", z.real)
    divisor, swing = rise * rise + turn.real * turn.real, turn.real * turn.imag
    far = Complex(call("copysign", 1, z.real), 4 * swing * call("exp", -2 * reach))
    return choose(reach > _SATURATED, far, Complex(rise * cosh_of(z.real) / divisor, swing / divisor))


# The inverses are Kahan's, from the roots on either side.


def asin(z: Complex) -> Complex:
    below, above = sqrt((-z).shifted(1)), sqrt(z.shifted(1))
    return Complex(call("atan2", z.real, (below * above).real), asinh_of((below.conj() * above).imag))


def acos(z: Complex) -> Complex:
    below, above = sqrt((-z).shifted(1)), sqrt(z.shifted(1))
    return Complex(2 * call("atan2", below.real, above.real), asinh_of((above.conj() * below).imag))


def acosh(z: Complex) -> Complex:
    below, above = sqrt(z.shifted(-1)), sqrt(z.shifted(1))
    return Complex(asinh_of((below.conj() * above).real), 2 * call("atan2", below.imag, above.real))


def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) * 0.5


def turned(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """`f(iz) / i`, which makes sin of sinh, for example."""
    return lambda z: -function(z.times_i()).times_i()
