"""The rules for sums, products, matrix products and convolutions of complex numbers."""

import math
from typing import Any

from minitensor.base import mode
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.lowering import lowers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.complex.arithmetic import conj
from minitensor.ops.complex.pairs import complex, require_one_dtype, result_from, view_as_real
from minitensor.ops.math.contractions import crossed
from minitensor.ops.math.matmul import dot
from minitensor.ops.tensor.joining import cat, stack


@lowers("sum", "mean", "cumsum")
def _of_each_part(op: Op, x: Tensor, *attrs: Any) -> Tensor:
    if not x.ndim:
        return x.clone()
    with mode.using(autocast=None):
        return result_from(apply(op, (view_as_real(x),), attrs))


@lowers("any", "all")
def _of_truths(op: Op, x: Tensor, *attrs: Any) -> Tensor:
    return apply(op, (x != 0,), attrs)


@lowers("cross")
def _cross(op: Op, a: Tensor, b: Tensor, dim: int) -> Tensor:
    require_one_dtype(op, a, b)
    return stack(crossed(a.unbind(dim), b.unbind(dim)), dim)


@lowers("prod")
def _prod(op: Op, x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    """One half of the factors times the other, until one is left."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    rest = [x.shape[dim] for dim in kept]
    factors = x.permute([*dims, *kept]).reshape(math.prod(x.shape[dim] for dim in dims), *rest)
    factors = cat([factors, x.new_ones(1, *rest)]) if not len(factors) else factors
    while (half := len(factors) // 2) > 0:
        products = factors[:half] * factors[half : 2 * half]
        factors = cat([products, factors[-1:]]) if len(factors) % 2 else products
    return factors.reshape([1 if d in dims else size for d, size in enumerate(x.shape)] if keepdim else rest).clone()


@lowers("cumprod")
def _cumprod(op: Op, x: Tensor, dim: int, reverse: bool) -> Tensor:
    """Each step doubles the number of factors in each element."""
    length, reach, result = x.shape[dim] if x.ndim else 1, 1, x.clone()
    while reach < length:
        later, earlier = (result.narrow(dim, start, length - reach) for start in (reach, 0))
        result, reach = cat([result.narrow(dim, 0, reach), earlier * later], dim), 2 * reach
    return result


@lowers("matmul", "mm", "bmm", "mv", "dot")
def _matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    """One real product: a row of pairs, times a matrix in which each number has become a block of 2 x 2."""
    require_one_dtype(op, a, b)
    real, imag = view_as_real(b if b.ndim > 1 else b[:, None]).unbind(-1)
    blocks = stack([stack([real, imag], -1), stack([-imag, real], -1)], -3).flatten(-2).flatten(-3, -2)
    with mode.using(autocast=None):
        product = view_as_real(a).flatten(-2) @ blocks
    return result_from(product.unflatten(-1, (real.shape[-1], 2)) if b.ndim > 1 else product)


@lowers("linear")
def _linear(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_one_dtype(op, x, bias)
    product = _matmul(op, x, weight.mT)
    return product if bias is None else product + bias


@lowers("conv2d", "conv_transpose2d")
def _convolve(op: Op, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, attrs = (rest[0], rest[1:]) if op.name == "conv2d" else (None, rest)
    require_one_dtype(op, x, weight, bias)

    def product(image: Tensor, filters: Tensor) -> Tensor:
        with mode.using(autocast=None):
            return apply(op, (image, filters, None)[: len(op.inputs.split())], attrs)

    (a, b), (c, d) = view_as_real(x).unbind(-1), view_as_real(weight).unbind(-1)
    result = complex(product(a, c) - product(b, d), product(a, d) + product(b, c))
    return result if bias is None else result + bias[:, None, None]


@takes_out
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, with the first vector conjugated."""
    require_tensor("vdot", input)
    return dot(conj(input), other)
