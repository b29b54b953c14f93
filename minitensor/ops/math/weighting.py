"""A product in which a weight of zero leaves a term out, even one that is infinite or NaN."""

from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import pointwise
from minitensor.ops.math.formulas import applied, where
from minitensor_kernels import expression

WEIGHTED = pointwise(
    "weighted",
    "weight term",
    {
        "weight": lambda g, weight, term: g * slope_by_weight(weight, term),
        "term": lambda g, weight: weighted(weight, g),
    },
    formula=lambda weight, term: expression.where(weight.eq(0), 0, weight * term),
)


def slope_by_weight(weight: Tensor, term: Tensor) -> Tensor:
    return where((weight == 0) & ~term.isfinite(), 0, term)


def weighted(weight: Tensor, term: Tensor) -> Tensor:
    return applied(WEIGHTED, weight, term)
