"""Products that are composed from `matmul`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minitensor.base import mode
from minitensor.base.dtypes import dtype, promote_types, widened
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, broadcast, dimension, dimensions, integer, result_dtype
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.destinations import into
from minitensor.ops.common.forms import cast_as_for, overwriting
from minitensor.ops.common.pointwise import Number, as_complex_number, floating_input, pointwise, widen
from minitensor.ops.math.matmul import MATMUL, MM, UNROUNDED_MATMUL, linear, mm
from minitensor.ops.tensor.views import VIEW
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan


def _weighted_sum(x: Expr, product: Expr, beta: Expr, alpha: Expr) -> Expr:
    return expression.where(beta.eq(0), alpha * product, beta * x + alpha * product)


ADD_PRODUCT = pointwise(
    "add_product",
    "x product beta alpha",
    {"x": lambda g, beta: g * beta, "product": lambda g, alpha: g * alpha},
    formula=_weighted_sum,
    compute=lambda x, *_: x.dtype,
)
MV = replace(MATMUL, name="mv", amp="keep")  # autocast lowers it on CUDA alone


def _check_rank(op: str, name: str, x: Spec, ndim: int) -> None:
    if len(x.shape) != ndim:
        raise RuntimeError(f"{op}: {name} must be {ndim}-d, not of shape {list(x.shape)}")


def _check_ranks(op: str, **operands: tuple[Tensor, int]) -> None:
    for name, (x, ndim) in operands.items():
        _check_rank(op, name, require_tensor(op, x, name), ndim)


def _lowered_on_cuda(op: str, *operands: Tensor) -> Sequence[Tensor]:
    for x in operands:
        require_tensor(op, x)
    is_lowered = mode.current().autocast is not None and any(x.is_cuda for x in operands)
    return cast_as_for(MM, *operands) if is_lowered else operands


def _unrounded(a: Tensor, b: Tensor) -> Tensor:
    """In float32 for half precision, where a product may overflow that `alpha` would have brought into range."""
    op = MATMUL if widened(kind := a._spec.dtype) is kind else UNROUNDED_MATMUL
    if op is UNROUNDED_MATMUL and b.ndim == 1:
        return _unrounded(a, b.unsqueeze(1)).squeeze(1)
    if mode.current().autocast is None:
        return apply(op, (a, b))
    with mode.using(autocast=None):  # the caller has chosen the dtypes
        return apply(op, (a, b))


@remembered
def _check_addend(op: str, input: Spec, product: Spec, kind: dtype) -> None:
    sizes = zip(reversed(input.shape), reversed(product.shape), strict=False)
    if input.dtype is not kind or input.ndim > product.ndim or any(a not in (1, b) for a, b in sizes):
        raise RuntimeError(f"{op}: an input of {input} does not fit a product of {product.like(dtype=kind)}")


def _added(op: str, input: Tensor, product: Tensor, kind: dtype, beta: Number, alpha: Number) -> Tensor:
    """`kind` is the dtype of the product's factors."""
    _check_addend(op, input._spec, product._spec, kind)
    return apply(ADD_PRODUCT, (input, product, as_complex_number(op, beta), as_complex_number(op, alpha)))


@remembered
def _check_product(op: str, a: Spec, b: Spec, names: tuple[str, str], ranks: tuple[int, int]) -> None:
    for name, x, ndim in zip(names, (a, b), ranks, strict=True):
        _check_rank(op, name, x, ndim)
    if a.shape[:-2] + a.shape[-1:] != b.shape[: a.ndim - 1] or a.dtype.name == "bool":
        raise RuntimeError(f"{op}: {a} and {b} cannot be multiplied")


@remembered
def _check_factors(op: str, a: Spec, b: Spec, ndim: int) -> None:
    _check_product(op, a, b, ("first", "second"), (ndim, ndim))


def _factors(op: str, input: Tensor, a: Tensor, b: Tensor, ndim: int) -> list[Tensor]:
    if not (isinstance(input, Tensor) and isinstance(a, Tensor) and isinstance(b, Tensor)):
        require_tensor(op, input), require_tensor(op, a, "first"), require_tensor(op, b, "second")
    _check_factors(op, a._spec, b._spec, ndim)
    return cast_as_for(MM, input, a, b)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`. If `beta` is zero, NaN in `input` does not spread."""
    if out is not None:
        return into(out, addmm, input, mat1, mat2, beta=beta, alpha=alpha)
    bias, mat1, mat2 = _factors("addmm", input, mat1, mat2, 2)
    if beta == alpha == 1 and bias._spec.shape == mat2._spec.shape[1:]:
        return linear(mat1, mat2.t(), bias)
    return _added("addmm", bias, _unrounded(mat1, mat2), mat1.dtype, beta, alpha)


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`addmm` for batches of matrices."""
    if out is not None:
        return into(out, baddbmm, input, batch1, batch2, beta=beta, alpha=alpha)
    input, batch1, batch2 = _factors("baddbmm", input, batch1, batch2, 3)
    return _added("baddbmm", input, _unrounded(batch1, batch2), batch1.dtype, beta, alpha)


def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`addmm` with the sum of a batch of products."""
    if out is not None:
        return into(out, addbmm, input, batch1, batch2, beta=beta, alpha=alpha)
    input, batch1, batch2 = _factors("addbmm", input, batch1, batch2, 3)
    product = _unrounded(batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1))
    return _added("addbmm", input, product, batch1.dtype, beta, alpha)


@takes_out
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """`matmul` for a matrix and a vector."""
    _check_ranks("mv", input=(input, 2), vec=(vec, 1))
    return apply(MV, _lowered_on_cuda("mv", input, vec))


@takes_out
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    input, mat, vec = _lowered_on_cuda("addmv", input, mat, vec)
    _check_product("addmv", mat._spec, vec._spec, ("mat", "vec"), (2, 1))
    return _added("addmv", input, _unrounded(mat, vec), mat._spec.dtype, beta, alpha)


@takes_out
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The product of each element of one vector with each of another."""
    _check_ranks("outer", input=(input, 1), vec2=(vec2, 1))
    return input.unsqueeze(1) * vec2


@takes_out
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    input, vec1, vec2 = _lowered_on_cuda("addr", input, vec1, vec2)
    kind = promote_types(vec1.dtype, vec2.dtype)
    return _added("addr", input, outer(widen(vec1), widen(vec2)), kind, beta, alpha)


addmm_, baddbmm_, addbmm_ = overwriting(addmm), overwriting(baddbmm), overwriting(addbmm)
addmv_, addr_ = overwriting(addmv), overwriting(addr)


@remembered
def _paired_dims(dims: int | Sequence[Sequence[int]] | Tensor, a: Spec, b: Spec) -> list[tuple[int, ...]]:
    listed = (dims.item() if dims.numel() == 1 else dims.tolist()) if isinstance(dims, Tensor) else dims
    if not isinstance(listed, Sequence):
        if not 0 <= (count := integer("tensordot", "dims", listed)) <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: cannot sum over {count} dimensions of {a} and {b}")
        listed = range(-count, 0), range(count)
    pairs = [dimensions("tensordot", side, x.ndim) for side, x in zip(listed, (a, b), strict=False)]
    if len(listed) != 2 or len(pairs[0]) != len(pairs[1]) or (pairs[0] and not (a.ndim and b.ndim)):
        raise RuntimeError(f"tensordot: {dims} does not pair dimensions of {a} and {b}")
    return pairs


@remembered
def _as_matrices(a: Spec, b: Spec, left: tuple[int, ...], right: tuple[int, ...]) -> tuple[Any, Any, tuple[int, ...]]:
    """The order and the shape that make a matrix of each, and the shape of their product."""
    rows, columns = ([dim for dim in range(x.ndim) if dim not in summed] for x, summed in ((a, left), (b, right)))
    height, width = [a.shape[dim] for dim in rows], [b.shape[dim] for dim in columns]
    depth = math.prod(a.shape[dim] for dim in left)
    return (
        ((*rows, *left), (math.prod(height), depth)),
        ((*right, *columns), (depth, math.prod(width))),
        (*height, *width),
    )


@takes_out
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] | Tensor = 2) -> Tensor:
    """Sum products over the last `dims` dimensions of `a` and the first of `b`, or over two lists of dimensions."""
    left, right = _paired_dims(dims, require_tensor("tensordot", a, "a"), require_tensor("tensordot", b, "b"))
    for i, j in zip(left, right, strict=True):
        if 1 in (a.shape[i], b.shape[j]):
            a, b = a.sum(i, keepdim=True, dtype=a.dtype), b.sum(j, keepdim=True, dtype=b.dtype)
        if a.shape[i] != b.shape[j] or a.dtype.name == "bool":
            raise RuntimeError(f"tensordot: dimension {i} of {a._spec} cannot be multiplied by {j} of {b._spec}")
    (a_order, a_shape), (b_order, b_shape), shape = _as_matrices(a._spec, b._spec, left, right)
    return mm(a.permute(a_order).reshape(a_shape), b.permute(b_order).reshape(b_shape)).view(shape)


@takes_out
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sum products over the last dimension of each. A 0-dim tensor only multiplies."""
    a, b = require_tensor("inner", input), require_tensor("inner", other, "other")
    if not (a.ndim and b.ndim):
        return input * other
    if a.shape[-1] != b.shape[-1]:
        raise RuntimeError(f"inner: the last sizes of {a} and {b} differ")
    return tensordot(input, other, ([-1], [-1]))


def crossed(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    """The three components of a cross product, from those of its factors."""
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def _infer_cross(a: Spec, b: Spec, dim: int) -> Spec:
    if a.dtype.name == "bool":
        raise RuntimeError("not defined for bool")
    if any((x.ndim, x.dtype, x.shape[dim : dim + 1]) != (a.ndim, a.dtype, (3,)) for x in (a, b)):
        raise RuntimeError(f"expected one dtype and size 3 at dimension {dim}, got {a} and {b}")
    return a.like(broadcast(a, b))


def _cross(plan: Plan, out: Buffer, a: Buffer, b: Buffer, dim: int) -> None:
    results, *factors = ([x.slice(dim, at, 1) for at in range(3)] for x in (out, a, b))
    plan.map(dict(zip(results, crossed(*factors), strict=True)))


CROSS: Op = Op(
    "cross",
    "a b",
    _infer_cross,
    _cross,
    {"a": lambda g, b, dim: apply(CROSS, (b, g), (dim,)), "b": lambda g, a, dim: apply(CROSS, (g, a), (dim,))},
    attrs="dim",
)


def _cross_along(input: Tensor, other: Tensor, dim: int) -> Tensor:
    require_tensor("cross", other, "other")
    return apply(CROSS, (input, other), (dimension("cross", dim, require_tensor("cross", input).ndim),))


@takes_out
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the vectors of three elements along `dim`."""
    return _cross_along(input, other, dim)


@takes_out
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """`linalg.cross`, by default along the first dimension of size 3."""
    if dim is None:
        shape = require_tensor("cross", input).shape
        dim = shape.index(3) if 3 in shape else -1
    return _cross_along(input, other, dim)


@takes_out
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot products of the vectors along `dim`. The two are broadcast."""
    kind = result_dtype(floating_input("vecdot", x, "x"), floating_input("vecdot", y, "y"))
    return (widen(x) * widen(y)).sum(dim).to(kind)


@remembered
def _kron_shapes(x: Spec, y: Spec) -> tuple[tuple[int, ...], ...]:
    """Of the two factors, with their dimensions interleaved, and of the result."""
    outer, inner = ((1,) * (max(x.ndim, y.ndim) - each.ndim) + each.shape for each in (x, y))
    spread = [n for size in outer for n in (size, 1)], [n for size in inner for n in (1, size)]
    return *map(tuple, spread), tuple(a * b for a, b in zip(outer, inner, strict=True))


@takes_out
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, and scaled by it."""
    outer, inner, shape = _kron_shapes(require_tensor("kron", input), require_tensor("kron", other, "other"))
    return (apply(VIEW, (input,), (outer,)) * apply(VIEW, (other,), (inner,))).reshape(shape)
