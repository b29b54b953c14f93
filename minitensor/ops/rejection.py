"""Gamma, Poisson and binomial draws, which are made by rejection."""

from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, broadcast, result_dtype
from minitensor.core.apply import apply
from minitensor.core.generator import Generator, generator_or_default
from minitensor.core.tensor import Tensor
from minitensor.ops.common.guards import guard
from minitensor.ops.common.pointwise import floating_input
from minitensor.ops.draws import CHECK_PROBABILITIES
from minitensor.ops.math.incomplete_gamma import quantile_slope
from minitensor_kernels.expression import Buffer, Expr, call, position
from minitensor_kernels.plan import Plan


def _by_rejection(name: str, inputs: str, function: str, **fields: Any) -> Op:
    def kernel(plan: Plan, out: Buffer, seed: Expr, offset: Expr, *parameters: Buffer) -> None:
        drawn = call(function, seed, offset, position(out.shape), *(x.to("float64") for x in parameters))
        if function == "random_gamma":  # never zero, as its callers take the logarithm
            drawn = call("maximum", drawn, dtypes.finfo(getattr(dtypes, out.dtype)).tiny)
        plan.map({out: drawn})

    def infer(seed: Spec, offset: Spec, *parameters: Spec) -> Spec:
        return parameters[0].like(broadcast(*parameters))

    return Op(name, f"seed offset {inputs}", infer, kernel, numbers="seed offset", **fields)


GAMMA = _by_rejection("standard_gamma", "a", "random_gamma", grad={"a": lambda g, a, out: g * quantile_slope(a, out)})
POISSON = _by_rejection("poisson", "rate", "random_poisson")
BINOMIAL = _by_rejection("binomial", "count chance", "random_binomial")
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
