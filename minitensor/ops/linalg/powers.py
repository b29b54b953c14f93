"""Powers and exponentials of matrices, and products of several."""

import functools
import math
from collections.abc import Callable, Sequence

from minitensor.base.dtypes import bool_
from minitensor.base.spec import integer
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.matrices import can_read, identity, working
from minitensor.ops.linalg.systems import inv
from minitensor.ops.math.comparison import where
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.joining import stack

_GROUP, _GROUPS = 4, 5  # of Taylor's terms. Twenty give all of float64's digits up to a norm of 1
_COEFFICIENTS = [[1 / math.factorial(_GROUP * group + k) for k in range(_GROUP)] for group in range(_GROUPS)]
_MOST_SQUARINGS = 64


@takes_out
def matrix_power(input: Tensor, n: int) -> Tensor:
    """The product of `n` copies of each matrix, or of its inverse if `n` is negative."""
    shape, n = require_tensor("matrix_power", input).shape, integer("matrix_power", "n", n)
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise RuntimeError(f"matrix_power: expected square matrices, not shape {list(shape)}")
    if input.dtype is bool_:
        raise RuntimeError("matrix_power: not defined for bool")
    if n == 0:
        return where(input.new_ones((), dtype=bool_), identity(input, shape[-1]), input)  # with a gradient of zero
    result = base = inv(input) if n < 0 else input.clone()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def matrix_exp(A: Tensor) -> Tensor:
    """The sum of `matrix_power(A, k) / k!`. It is found for a small fraction of A, and then squared again and again."""
    a = working("matrix_exp", A, square=True)
    if not a.numel():
        return A.clone()
    halvings = a.detach().abs().sum(-1, keepdim=True).amax(-2, keepdim=True).log2().ceil().clamp(min=0)
    halvings = where(halvings <= _MOST_SQUARINGS, halvings, math.nan)
    small, one = a / halvings.exp2(), identity(a, a.shape[-1])
    # Paterson and Stockmeyer's way takes seven products: Horner's rule, in the fourth power.
    powers = stack([one, small, square := small @ small, square @ small])
    *groups, result = (a.new_tensor(_COEFFICIENTS) @ powers.flatten(1)).view(_GROUPS, *a.shape).unbind()
    stride = square @ square
    for group in reversed(groups):
        result = stride @ result + group
    for done in range(int(halvings.nan_to_num().amax()) if can_read(a) else _MOST_SQUARINGS):
        factor = where(halvings > done, result, one)
        result = result @ factor
    return result.to(A.dtype)


@takes_out
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more matrices, in the order that takes the least work. The ends may be vectors."""
    shapes = [list(require_tensor("multi_dot", x, "each factor").shape) for x in tensors]
    if len(shapes) < 2 or any(len(shape) != 2 for shape in shapes[1:-1]) or {len(shapes[0]), len(shapes[-1])} - {1, 2}:
        raise RuntimeError(f"multi_dot: expected two or more matrices, not shapes {shapes}")
    sizes = [math.prod(shapes[0][:-1]), *(shape[0] for shape in shapes[1:]), math.prod(shapes[-1][1:])]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The work for these factors, and where their last product joins them."""
        works = (
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop], cut)
            for cut in range(start + 1, stop)
        )
        return min(works, default=(0, start))

    return _product(tensors, cheapest, 0, len(tensors))


def _product(
    tensors: Sequence[Tensor], cheapest: Callable[[int, int], tuple[int, int]], start: int, stop: int
) -> Tensor:
    if stop - start == 1:
        return tensors[start]
    _, cut = cheapest(start, stop)
    return _product(tensors, cheapest, start, cut) @ _product(tensors, cheapest, cut, stop)


def vander(x: Tensor, N: int | None = None) -> Tensor:
    """The powers of each element from 0 up to `N - 1`, along a new last dimension. By default the result is square."""
    require_tensor("vander", x, "x")
    x = x if x.ndim else x[None]
    if (count := x.shape[-1] if N is None else integer("vander", "N", N)) < 0:
        raise RuntimeError(f"vander: N must not be negative, got {N}")
    return where(arange(count, device=x.device) > 0, x[..., None], x.new_ones(())).cumprod(-1)


def falling_vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """`linalg.vander` of a vector, by default from the highest power down."""
    if require_tensor("vander", x, "x").ndim != 1:
        raise RuntimeError(f"vander: x must be a vector, not of shape {list(x.shape)}")
    return vander(x, N) if increasing else vander(x, N).flip(-1)
