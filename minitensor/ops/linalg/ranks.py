"""What singular values tell of matrices that may lack full rank, and approximations of low rank."""

from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.spec import integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.matrices import (
    dtype_for,
    linking,
    mirrored,
    require_matrices,
    require_same_dtype,
    widened,
    working,
)
from minitensor.ops.linalg.qr import qr
from minitensor.ops.linalg.spectra import USV, decompose, singular_values, svd_with_v
from minitensor.ops.linalg.systems import inv_ex
from minitensor.ops.math.comparison import where
from minitensor.ops.math.norms import matrix_norm

Tolerance = float | Tensor | None


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _counting(values: Tensor, A: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values lie above both tolerances. With neither, those above the matrix's rounding errors."""
    absolute, relative = (x[..., None] if isinstance(x, Tensor) else float(x or 0) for x in (atol, rtol))
    if rtol is None:
        is_unset, rounding = absolute <= 0, dtypes.finfo(A.dtype).eps * max(A.shape[-2:])
        relative = (is_unset.double() if isinstance(is_unset, Tensor) else is_unset) * rounding
    return (values > absolute) & (values > relative * values[..., :1])


def _pinv_grad(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """It holds the rank as it is."""
    left, right = out @ out.mT @ g, g @ out.mT @ out
    return (left.mT - a @ (out @ left.mT)) + (right.mT - right.mT @ out @ a) - out.mT @ g @ out.mT


PINV = linking("pinv", "a", {"a": _pinv_grad})


def _pseudoinverse(op: str, A: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> tuple[Tensor, ...]:
    """In float64, with the singular values and which of them count."""
    a = widened(op, A, square=hermitian)
    u, s, v = decompose(op, mirrored(a.detach()) if hermitian else a.detach(), dtype=dtypes.float64)
    counts = _counting(s, A, atol, rtol)
    return apply(PINV, (v * where(counts, 1 / s, 0)[..., None, :] @ u.mT, a.double())), s, counts


@takes_out
def pinv(
    A: Tensor, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """The pseudoinverse. Singular values up to `atol`, or `rtol` times the largest, are taken for zero.

    `rcond` is another name for `rtol`. With `hermitian`, only the lower triangle is read.
    """
    return _pseudoinverse("pinv", A, atol, rcond if rtol is None else rtol, hermitian)[0].to(dtype_for(A))


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with another default."""
    return _pseudoinverse("pinverse", input, None, rcond, False)[0].to(dtype_for(input))


@takes_out
def matrix_rank(
    A: Tensor, tol: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """How many singular values `pinv` would keep. `tol` is an `atol` with no `rtol`."""
    a = widened("matrix_rank", A, square=hermitian).detach()
    values = singular_values("matrix_rank", mirrored(a) if hermitian else a)
    return _counting(values, A, *((atol, rtol) if tol is None else (tol, 0.0))).sum(-1)


@takes_out
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The shortest X that brings `A @ X` nearest to B. `driver` only chooses which other results are not empty."""
    require_same_dtype("lstsq", A=A, B=B)
    driver = (driver or ("gels" if A.is_cuda else "gelsy")).lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"lstsq: driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}")
    rcond = 0.0 if driver == "gels" else dtypes.finfo(A.dtype).eps if rcond is not None and rcond < 0 else rcond
    inverse, values, counts = _pseudoinverse("lstsq", A, None, rcond, False)
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    b = working("lstsq", B[..., None] if is_vector else B, "B")
    if (b.ndim, b.shape[-2]) != (A.ndim, A.shape[-2]):
        raise RuntimeError(f"lstsq: shape {list(A.shape)} does not fit a right-hand side of shape {list(B.shape)}")
    x, nothing = inverse @ b, A.new_empty(0)
    has_residuals = A.shape[-2] > A.shape[-1] and (driver == "gels" or (driver != "gelsy" and bool(counts.all())))
    return LeastSquares(
        (x[..., 0] if is_vector else x).to(dtype_for(A)),
        (A.double() @ x - b).square().sum(-2).to(dtype_for(A)) if has_residuals else nothing,
        nothing.long() if driver == "gels" else counts.sum(-1),
        values.to(dtype_for(A)) if driver in ("gelsd", "gelss") else nothing,
    )


@takes_out
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number: the matrix norm of order `p`, by default 2, times that of the inverse."""
    a = working("cond", A, square=p not in (None, 2, -2))
    if not a.numel():
        return A.new_zeros(a.shape[:-2])
    if p is None or p in (2, -2):
        values = singular_values("cond", a)
        return (values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]).to(dtype_for(A))
    inverse, info = inv_ex(a)
    product = matrix_norm(a, p) * matrix_norm(where(info[..., None, None] == 0, inverse, 0), p)
    return where(info == 0, product, float("inf")).to(dtype_for(A))


def svd_lowrank(A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None) -> USV:
    """An estimate of the leading `q` singular values and vectors of `A - M`, from a random sketch of its range.

    Each of `niter` products with the matrix and its transpose sharpens it (Halko, Martinsson and Tropp, 2011).
    """
    require_matrices("svd_lowrank", A)
    a = A if M is None else A - M
    if a.shape[-2] < a.shape[-1]:
        v, s, u = svd_lowrank(a.mT, q, niter)
        return USV(u, s, v)
    basis = qr(a @ a.new_empty(a.shape[-1], 6 if q is None else integer("svd_lowrank", "q", q)).normal_()).Q
    for _ in range(2 if niter is None else integer("svd_lowrank", "niter", niter)):
        basis = qr(a @ qr(a.mT @ basis).Q).Q
    u, s, v = svd_with_v(basis.mT @ a)
    return USV(basis @ u, s, v)


def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> USV:
    """`svd_lowrank` of samples in rows, less their mean. V's columns are the principal directions."""
    most = min(require_matrices("pca_lowrank", A).shape[-2:])
    if (q is not None and not 0 <= q <= most) or niter < 0:
        raise ValueError(f"pca_lowrank: q must lie between 0 and {most} and niter not below 0, got {q} and {niter}")
    return svd_lowrank(A, min(6, most) if q is None else q, niter, A.mean(-2, keepdim=True) if center else None)
