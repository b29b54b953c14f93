"""Singular values, the eigenvalues of symmetric matrices, and their vectors.

A vector's sign is open, and PyTorch leaves it to its library. Here the largest element of each is positive.
"""

from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import pointwise
from minitensor.ops.linalg.eigen import ASSEMBLE_SVD, EIGH, PRINCIPAL_ROWS, SINGULAR_VALUES
from minitensor.ops.linalg.jacobi import orthogonal_rows
from minitensor.ops.linalg.matrices import dtype_for, is_recorded, linking, linking_factors, widened
from minitensor.ops.math.comparison import where
from minitensor.ops.tensor.joining import cat
from minitensor_kernels import expression


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class USV(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


def _divisor(x: Tensor, gaps: Tensor) -> Tensor:
    return where((gaps == 0) & (x == 0), 1, gaps)


OVER_GAPS = pointwise(
    "over_gaps",
    "x gaps",
    {"x": lambda g, x, gaps: g / _divisor(x, gaps), "gaps": lambda g, x, gaps, out: -g * out / _divisor(x, gaps)},
    formula=lambda x, gaps: x / expression.where(gaps.eq(0) & x.eq(0), 1, gaps),
)


def _over(x: Tensor, gaps: Tensor) -> Tensor:
    """Equal values spoil only a gradient that depends on their vectors."""
    return apply(OVER_GAPS, (x, gaps))


def _eigh_gradient(of_values: Tensor, of_vectors: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    turn = vectors.mT @ of_vectors
    inner = _over((turn - turn.mT) / 2, values[..., None, :] - values[..., None]) + of_values.diag_embed()
    return vectors @ inner @ vectors.mT


_linked_eigh = linking_factors("eigh", "values vectors", _eigh_gradient)


def _eigh(op: str, A: Tensor, triangle: str, with_vectors: bool) -> Eigen:
    a = widened(op, A, square=True)
    if triangle not in ("L", "U", "l", "u"):
        raise RuntimeError(f"{op}: UPLO must be 'L' or 'U', not {triangle!r}")
    with_vectors = with_vectors or is_recorded(a)
    values, rows = apply(EIGH, ((a if triangle in "Ll" else a.mT).detach(),), (with_vectors, op))
    return Eigen(*(x.to(dtype_for(A)) for x in _linked_eigh(a, values, rows.mT if with_vectors else rows)))


@takes_out
def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    """The rising eigenvalues of symmetric matrices, and their vectors as columns. Only one triangle is read."""
    return _eigh("eigh", A, UPLO, True)


@takes_out
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return _eigh("eigvalsh", A, UPLO, False).eigenvalues


def _svd_gradient(du: Tensor, ds: Tensor, dv: Tensor, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
    """For matrices with no more columns than rows."""
    left, right, row, column = u.mT @ du, v.mT @ dv, s[..., None, :], s[..., None]
    inner = _over((left - left.mT) * row + column * (right - right.mT), row * row - column * column) + ds.diag_embed()
    outside = _over(du - u @ left, row) if u.shape[-2] > u.shape[-1] else 0
    return (u @ inner + outside) @ v.mT


_linked_svd = linking_factors("svd", "u s v", _svd_gradient)


def decompose(op: str, a: Tensor, full: bool = False, dtype: dtypes.dtype | None = None) -> USV:
    """The SVD of matrices in float32 or float64, to the digits that they have. It is in their dtype, or in this one."""
    rows, count = a.shape[-2:]
    if rows < count:
        v, s, u = decompose(op, a.mT, full, dtype)
        return USV(u, s, v)
    principal, unit = apply(PRINCIPAL_ROWS, (a.detach(),), (op,))
    if a.dtype is dtypes.float64:
        principal = orthogonal_rows(op, principal, rows)
    ut, s, vt = apply(ASSEMBLE_SVD, (principal, unit), (rows if full else count, dtype or a.dtype))
    if not is_recorded(a):
        return USV(ut.mT, s, vt.mT)
    u, s, v = _linked_svd(a, ut.mT[..., :count] if full else ut.mT, s, vt.mT)
    return USV(cat([u, ut.mT[..., count:]], -1) if full else u, s, v)


def _values_gradient(g: Tensor, a: Tensor, u: Tensor, v: Tensor) -> Tensor:
    if is_recorded(a):  # a second derivative needs vectors that have a history
        u, _, v = decompose("svdvals", a)
    return u * g.unsqueeze(-2) @ v.mT


LINK_VALUES = linking("link_svdvals", "a u v", {"a": _values_gradient})


def singular_values(op: str, a: Tensor) -> Tensor:
    """Of matrices in float32 or float64. A gradient needs the vectors, and so do the last digits of float64."""
    if is_recorded(a) or a.dtype is dtypes.float64:
        u, s, v = decompose(op, a.detach())
        return apply(LINK_VALUES, (s, a.clone(), u, v)) if is_recorded(a) else s  # the caller may overwrite `a`
    return apply(SINGULAR_VALUES, (a if a.shape[-2] >= a.shape[-1] else a.mT,), (op,))


def _refuse_driver(op: str, driver: str | None) -> None:
    if driver is not None:
        raise NotImplementedError(f"{op}: driver={driver!r} is not supported; there is one method")


@takes_out
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """Orthonormal U and Vh, and falling singular values S, such that `A = U @ diag(S) @ Vh`.

    `full_matrices` makes U and Vh square, with further vectors that have no gradient.
    """
    _refuse_driver("svd", driver)
    u, s, v = (x.to(dtype_for(A)) for x in decompose("svd", widened("svd", A), full_matrices))
    return SVD(u, s, v.mT)


@takes_out
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values of each matrix, from the largest down."""
    _refuse_driver("svdvals", driver)
    return singular_values("svdvals", widened("svdvals", A)).to(dtype_for(A))


@takes_out
def svd_with_v(input: Tensor, some: bool = True, compute_uv: bool = True) -> USV:
    """`linalg.svd` with `full_matrices=not some`, and V in place of Vh. Without `compute_uv`, U and V are zeros."""
    a = widened("svd", input, "input")
    if compute_uv:
        return USV(*(x.to(dtype_for(input)) for x in decompose("svd", a, not some)))
    u, v = (input.new_zeros(*a.shape[:-2], size, size) for size in a.shape[-2:])
    return USV(u, singular_values("svd", a).to(dtype_for(input)), v)
