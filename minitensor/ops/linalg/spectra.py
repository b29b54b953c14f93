"""Singular values, the eigenvalues of symmetric matrices, and their vectors.

A vector's sign is open, and PyTorch leaves it to its library. Here the largest element of each is positive.
"""

from typing import NamedTuple

from minitensor.base import mode
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.jacobi import orthogonal_rows
from minitensor.ops.linalg.matrices import diagonals, dtype_for, identity, linking_factors, mirrored, requiring, working
from minitensor.ops.linalg.qr import magnitudes, orthogonalize
from minitensor.ops.math.comparison import where
from minitensor.ops.tensor.joining import cat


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


_finite = requiring("check_finite", "the matrix must be finite; for the elements that are not")


def _scaled(op: str, a: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices with no history and elements near 1, and the unit of each one's values."""
    a = _finite(op, a.detach(), (~a.isfinite()).sum((-2, -1)))
    unit = magnitudes(a)
    return a / unit, unit[..., 0]


def _signs(columns: Tensor) -> Tensor:
    if not columns.numel():
        return columns.new_ones(*columns.shape[:-2], 1, columns.shape[-1])
    return columns.gather(-2, columns.abs().argmax(-2, keepdim=True)).sign()


def _over(x: Tensor, gaps: Tensor) -> Tensor:
    """Equal values spoil only a gradient that depends on their vectors."""
    return x / where((gaps == 0) & (x == 0), 1, gaps)


def _eigh_gradient(of_values: Tensor, of_vectors: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    turn = vectors.mT @ of_vectors
    inner = _over((turn - turn.mT) / 2, values[..., None, :] - values[..., None]) + of_values.diag_embed()
    return vectors @ inner @ vectors.mT


_linked_eigh = linking_factors("eigh", _eigh_gradient)


def _eigh(op: str, A: Tensor, triangle: str) -> Eigen:
    a = working(op, A, square=True)
    if triangle not in ("L", "U", "l", "u"):
        raise RuntimeError(f"{op}: UPLO must be 'L' or 'U', not {triangle!r}")
    x, unit = _scaled(op, mirrored(a if triangle in "Ll" else a.mT))
    # A shift makes it positive definite, and then its singular vectors are its eigenvectors.
    shift = (1.125 * x.norm(dim=(-2, -1), keepdim=True)).clamp(min=1)
    rows = orthogonal_rows(op, x + shift * identity(x, x.shape[-1]), x.shape[-1])
    rows = rows / rows.norm(dim=-1, keepdim=True)
    values, order = ((rows @ x) * rows).sum(-1).sort()
    vectors = rows.gather(-2, order[..., None].expand(rows.shape)).mT
    return Eigen(*(x.to(dtype_for(A)) for x in _linked_eigh(a, values * unit, vectors * _signs(vectors))))


@takes_out
def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    """The rising eigenvalues of symmetric matrices, and their vectors as columns. Only one triangle is read."""
    return _eigh("eigh", A, UPLO)


@takes_out
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return _eigh("eigvalsh", A, UPLO).eigenvalues


def _svd_gradient(du: Tensor, ds: Tensor, dv: Tensor, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
    """For matrices with no more columns than rows."""
    left, right, row, column = u.mT @ du, v.mT @ dv, s[..., None, :], s[..., None]
    inner = _over((left - left.mT) * row + column * (right - right.mT), row * row - column * column) + ds.diag_embed()
    outside = _over(du - u @ left, row) if u.shape[-2] > u.shape[-1] else 0
    return (u @ inner + outside) @ v.mT


_linked_svd = linking_factors("svd", _svd_gradient)


def decompose(op: str, a: Tensor, full: bool = False) -> USV:
    """The SVD of float64 matrices. The rows of a triangular factor are few, and are soon made orthogonal."""
    rows, count = a.shape[-2:]
    if rows < count:
        v, s, u = decompose(op, a.mT, full)
        return USV(u, s, v)
    x, unit = _scaled(op, a)
    q, r = orthogonalize(x, rows if full else count)
    turned = orthogonal_rows(op, cat([r[..., :count, :], identity(r, count)], -1), count)
    s, order = turned[..., :count].norm(dim=-1).sort(descending=True)
    turned = turned.gather(-2, order[..., None].expand(turned.shape))
    v, lengths = orthogonalize(turned[..., :count].mT, count)  # which also finds vectors for values that are zero
    signs = _signs(v)
    u = q[..., :count] @ turned[..., count:].mT * where(diagonals(lengths)[..., None, :] < 0, -signs, signs)
    u, s, v = _linked_svd(a, u, s * unit, v * signs)
    return USV(cat([u, q[..., count:]], -1) if full else u, s, v)


def singular_values(op: str, a: Tensor) -> Tensor:
    """Of float64 matrices. Only a gradient needs the vectors."""
    if a.requires_grad and mode.current().grad_enabled:
        return decompose(op, a).S
    x, unit = _scaled(op, a if a.shape[-2] >= a.shape[-1] else a.mT)
    r = orthogonalize(x, 0)[1][..., : x.shape[-1], :]
    return orthogonal_rows(op, r, r.shape[-1]).norm(dim=-1).sort(descending=True).values * unit


def _refuse_driver(op: str, driver: str | None) -> None:
    if driver is not None:
        raise NotImplementedError(f"{op}: driver={driver!r} is not supported; there is one method")


@takes_out
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """Orthonormal U and Vh, and falling singular values S, such that `A = U @ diag(S) @ Vh`.

    `full_matrices` makes U and Vh square, with further vectors that have no gradient.
    """
    _refuse_driver("svd", driver)
    u, s, v = (x.to(dtype_for(A)) for x in decompose("svd", working("svd", A), full_matrices))
    return SVD(u, s, v.mT)


@takes_out
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values of each matrix, from the largest down."""
    _refuse_driver("svdvals", driver)
    return singular_values("svdvals", working("svdvals", A)).to(dtype_for(A))


@takes_out
def svd_with_v(input: Tensor, some: bool = True, compute_uv: bool = True) -> USV:
    """`linalg.svd` with `full_matrices=not some`, and V in place of Vh. Without `compute_uv`, U and V are zeros."""
    a = working("svd", input, "input")
    if compute_uv:
        return USV(*(x.to(dtype_for(input)) for x in decompose("svd", a, not some)))
    u, v = (input.new_zeros(*a.shape[:-2], size, size) for size in a.shape[-2:])
    return USV(u, singular_values("svd", a).to(dtype_for(input)), v)
