"""Gamma, Poisson and binomial draws, which are made by rejection."""

import itertools
from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, broadcast, result_dtype
from minitensor.core.apply import apply
from minitensor.core.generator import Generator, generator_or_default
from minitensor.core.tensor import Tensor
from minitensor.ops.common.guards import guard
from minitensor.ops.common.pointwise import floating_input
from minitensor.ops.math.gamma import log_gamma
from minitensor.ops.math.incomplete_gamma import quantile_slope
from minitensor.ops.random import CHECK_PROBABILITIES
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.plan import Plan

# Draws by rejection. A kernel cannot loop until it is done, so each takes enough rounds that fewer than one element in
# 10**12 is turned down in all of them. Such an element is left at the centre of its distribution.

Draws = Callable[[str], Expr]  # gives a fresh "uniform" or "normal" number for each element

_SMALL_MEAN, _SMALL_COUNTS = 10, 48  # a count with a mean below the first is all but never above the second


def _by_rejection(name: str, inputs: str, sample: Callable[..., Expr], **fields: Any) -> Op:
    def kernel(plan: Plan, out: Buffer, seed: Expr, offset: Expr, *parameters: Buffer) -> None:
        turns = itertools.count()

        def draw(distribution: str) -> Expr:
            return call(f"{distribution}_float64", seed, offset, position(out.shape) + next(turns) * out.numel)

        plan.map({out: sample(plan, out, draw, *(x.to("float64") for x in parameters))})

    def infer(seed: Spec, offset: Spec, *parameters: Spec) -> Spec:
        return parameters[0].like(broadcast(*parameters))

    return Op(name, f"seed offset {inputs}", infer, kernel, numbers="seed offset", **fields)


def _accepted(plan: Plan, out: Buffer, centre: Expr, propose: Callable[[], tuple[Expr, Expr]], rounds: int) -> Buffer:
    """The last of the proposals that is accepted, which is as good as the first."""
    kept = plan.compute(centre, out.shape)
    for _ in range(rounds):
        candidate, is_accepted = propose()
        plan.map({kept: where(is_accepted, candidate, kept)})
    return kept


def _gamma(plan: Plan, out: Buffer, draw: Draws, shape: Expr) -> Expr:
    """Marsaglia and Tsang's method (2000). A shape below 1 is raised by 1, and the draw is shrunk to make up for it."""
    centre = where(shape < 1, shape + 1, shape) - 1 / 3

    def propose() -> tuple[Expr, Expr]:
        z = draw("normal")
        root = 1 + z / call("sqrt", 9 * centre)
        cube = root * root * root
        return centre * cube, call("log", 1 - draw("uniform")) < z * z / 2 + centre * (1 - cube + call("log", cube))

    shrinking = where(shape < 1, call("exp", call("log", 1 - draw("uniform")) / shape), 1)
    least = dtypes.finfo(getattr(dtypes, out.dtype)).tiny
    return call("maximum", _accepted(plan, out, centre, propose, 10) * shrinking, least)


def _by_inversion(fraction: Expr, mass: Expr, ratio: Callable[[int], Expr]) -> Expr:
    """A small count, from the probability of 0 and the ratio of each count's probability to that of the one before."""
    count: Any = 0.0
    for k in range(1, _SMALL_COUNTS + 1):
        fraction, mass = fraction - mass, mass * ratio(k)
        count = ((fraction >= 0) & (mass > 0)).to("float64") + count
    return count


def _under_hat(draw: Draws, a: Expr, b: Expr, centre: Expr) -> tuple[Expr, Expr]:
    """A count for Hörmann's transformed rejection (1993), and the logarithm of a random height below the hat there."""
    u = draw("uniform") - 0.5
    margin = 0.5 - call("abs", u)
    height = (1 - draw("uniform")) / (a / (margin * margin) + b)
    return call("floor", (2 * a / margin + b) * u + centre), call("log", height)


def _poisson(plan: Plan, out: Buffer, draw: Draws, rate: Expr) -> Expr:
    b = 0.931 + 2.53 * call("sqrt", rate)
    hat = plan.compute(call("log", 1.1239 + 1.1328 / (b - 3.4)) + rate, out.shape)

    def propose() -> tuple[Expr, Expr]:
        k, height = _under_hat(draw, 0.02483 * b - 0.059, b, rate + 0.43)
        return k, (k >= 0) & (height + hat <= k * call("log", rate) - log_gamma(k + 1))

    small = _by_inversion(draw("uniform"), call("exp", -rate), lambda k: rate * (1 / k))
    return where(rate < _SMALL_MEAN, small, _accepted(plan, out, call("floor", rate), propose, 21))


def _binomial(plan: Plan, out: Buffer, draw: Draws, n: Expr, chance: Expr) -> Expr:
    p = call("minimum", chance, 1 - chance)  # the rarer outcome is the one counted
    spread, odds, peak = call("sqrt", n * p * (1 - p)), p / (1 - p), call("floor", (n + 1) * p)
    b = 1.15 + 2.53 * spread

    def log_mass(k: Expr) -> Expr:
        return k * call("log", odds) - log_gamma(k + 1) - log_gamma(n - k + 1)

    hat = plan.compute(call("log", (2.83 + 5.1 / b) * spread) + log_mass(peak), out.shape)

    def propose() -> tuple[Expr, Expr]:
        k, height = _under_hat(draw, 0.0248 * b - 0.0873 + 0.01 * p, b, n * p + 0.5)
        return k, (k >= 0) & (k <= n) & (height + hat <= log_mass(k))

    small = _by_inversion(draw("uniform"), call("exp", n * call("log1p", -p)), lambda k: odds * (n - (k - 1)) * (1 / k))
    count = where(n * p < _SMALL_MEAN, small, _accepted(plan, out, peak, propose, 23))
    return where(chance > 0.5, n - count, count)


GAMMA = _by_rejection("standard_gamma", "a", _gamma, grad={"a": lambda g, a, out: g * quantile_slope(a, out)})
POISSON, BINOMIAL = _by_rejection("poisson", "rate", _poisson), _by_rejection("binomial", "count chance", _binomial)
CHECK_RATES = guard("check_rates", lambda x: x >= 0, RuntimeError, "a rate or a count must not be negative")


def _sampled(name: str, op: Op, generator: Generator | None, *parameters: Tensor) -> Tensor:
    return apply(op, (*generator_or_default(name, generator)._draw(parameters[0].device), *parameters))


def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from gamma distributions with these shapes and a rate of 1. Their gradient holds each one's quantile."""
    floating_input("_standard_gamma", input)
    return _sampled("_standard_gamma", GAMMA, generator, input)


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Counts from Poisson distributions with these means."""
    kind = floating_input("poisson", input).dtype
    return _sampled("poisson", POISSON, generator, apply(CHECK_RATES, (input,), ("poisson",))).to(kind)


def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """How many of `count` trials succeed, each with probability `prob`."""
    kind = result_dtype(floating_input("binomial", count, "count"), floating_input("binomial", prob, "prob"))
    checked = apply(CHECK_RATES, (count,), ("binomial",)), apply(CHECK_PROBABILITIES, (prob,), ("binomial",))
    return _sampled("binomial", BINOMIAL, generator, *checked).to(kind)
