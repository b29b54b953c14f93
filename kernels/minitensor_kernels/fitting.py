"""Polynomials that stand in for functions, fitted in decimal arithmetic as a kernel is built."""

import decimal
import math
from collections.abc import Callable
from decimal import Decimal

Function = Callable[[Decimal], Decimal]

_DIGITS = 100  # the normal equations lose about three for each term


def series(coefficient: Callable[[int], Decimal], terms: int = 40) -> Function:
    """A function from the coefficients of its power series."""
    return lambda x: sum((coefficient(k) * x**k for k in range(terms)), Decimal(0))


def fit(function: Function, low: float, high: float, terms: int, weight: Function | None = None) -> list[float]:
    """The coefficients, constant first, that make `weight * error` least.

    Least squares at Chebyshev's points come within a few percent of the least maximum.
    """
    with decimal.localcontext(decimal.Context(prec=_DIGITS)):
        count, equations = 2 * terms + 2, [[Decimal(0)] * (terms + 1) for _ in range(terms)]
        for k in range(count):
            x = Decimal(f"{low + (high - low) * (1 + math.cos(math.pi * (k + 0.5) / count)) / 2:.6e}")
            scale = weight(x) if weight else 1
            sample = [scale * x**power for power in range(terms)] + [scale * function(x)]
            equations = [[a + b * own for a, b in zip(row, sample, strict=True)] for row, own in zip(equations, sample)]  # noqa: B905
        for at in range(terms):
            pivot = [a / equations[at][at] for a in equations[at]]
            equations = [[a - b * row[at] for a, b in zip(row, pivot, strict=True)] for row in equations]
            equations[at] = pivot
        return [float(row[-1]) for row in equations]
