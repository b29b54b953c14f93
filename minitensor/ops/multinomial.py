"""Indices that are drawn in proportion to weights."""

import math
from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.generator import Generator, generator_or_default
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import check, guard, offending
from minitensor.ops.common.pointwise import floating_input
from minitensor.ops.draws import waiting_time
from minitensor.ops.math import comparison
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.plan import Plan

CHECK_DRAWN = guard(
    "check_drawn", lambda x: x > 0, RuntimeError, "without replacement, each sample needs a weight of its own above 0"
)


def _largest(plan: Plan, weights: Buffer) -> Buffer:
    """Of each row, as float64, once the weights are checked."""
    largest, negated = plan.reduce("maximum", [weights, -weights], [len(weights.shape) - 1])
    check(plan, plan.compute(-negated, negated.shape), lambda least: least >= 0)
    return plan.compute(check(plan, largest, lambda x: (x > 0) & (x < math.inf)), largest.shape)


def _shares(weights: Buffer, largest: Buffer) -> Expr:
    """The reciprocal of a tiny float64 would overflow."""
    return weights / largest if weights.dtype == "float64" else weights.to("float64") * (1 / largest)


def _bad_weights(fault: int, *_: Any) -> Exception:
    weight = offending(fault)
    rule = "a weight must be finite and not negative" if weight else "the weights of a row must add up to more than 0"
    return RuntimeError(f"multinomial: {rule}, got {weight:.9g}")


def _race(plan: Plan, out: Buffer, weights: Buffer, seed: Expr, offset: Expr, count: int) -> None:
    """Each index waits for a time of mean 1 / weight, and the first to arrive are drawn."""
    speeds = _shares(weights, _largest(plan, weights)) / waiting_time(weights.shape, seed, offset)
    if weights.dtype == "float64":  # a speed may underflow, and must still beat a weight of zero
        speeds = where(weights > 0, speeds, -1)
    plan.rank(out, plan.compute(speeds, weights.shape), len(out.shape) - 1, True)


def _by_edges(plan: Plan, out: Buffer, weights: Buffer, seed: Expr, offset: Expr, count: int) -> None:
    """Each index takes a stretch of a line, in which random points then fall."""
    out, weights = (x if len(x.shape) == 2 else x.unsqueeze(0) for x in (out, weights))
    (rows, length), largest = weights.shape, _largest(plan, weights)
    together = max(plan.tile_elements // length, 1)  # rows, whose edges then stay in the cache
    for top in range(0, rows, together):
        drawn, *block = (x.slice(0, top, min(together, rows - top)) for x in (out, weights, largest))
        with plan.scope():
            edges = plan.temporary("int64", block[0].shape)  # exact, so that rounding opens no gap for a weight of zero
            plan.running_sums(edges, _shares(*block) * 2.0 ** (63 - length.bit_length()), 1)
            total = edges.slice(1, length - 1, 1)
            fractions = call("uniform_float64", seed, offset, position(drawn.shape) + top * count)
            points = call("minimum", (fractions * total.to("float64")).to("int64"), total - 1)
            plan.search(drawn, edges, plan.compute(points, drawn.shape), True)


def _drawing_indices(name: str, kernel: Callable[..., None]) -> Op:
    def infer(weights: Spec, seed: Spec, offset: Spec, count: int) -> Spec:
        return weights.like((*weights.shape[:-1], count), dtypes.int64)

    return Op(name, "weights seed offset", infer, kernel, attrs="count", numbers="seed offset", fault=_bad_weights)


DRAW_DISTINCT, DRAW_ANY = _drawing_indices("draw_distinct", _race), _drawing_indices("draw_any", _by_edges)


@takes_out
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights in a vector, or in each row of a matrix."""
    floating_input("multinomial", input)
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise RuntimeError(f"multinomial: expected a vector or a matrix of weights, got shape {list(input.shape)}")
    if not 0 < integer("multinomial", "num_samples", num_samples) <= (math.inf if replacement else input.shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} samples from shape {list(input.shape)}")
    op = DRAW_ANY if replacement and num_samples > 1 else DRAW_DISTINCT
    key = generator_or_default("multinomial", generator)._draw(input.device)
    winners: Tensor = apply(op, (input, *key), (int(num_samples),))
    if replacement or num_samples == 1:
        return winners
    drawn = apply(CHECK_DRAWN, (input.gather(-1, winners),), ("multinomial",))
    return comparison.where(drawn > 0, winners, 0)  # a Graph would drop a check that nothing depends on
