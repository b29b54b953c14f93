"""Norms, systems of equations and decompositions of matrices, under the names of `torch.linalg`."""

from minitensor.ops.linalg.cholesky import cholesky, cholesky_ex
from minitensor.ops.linalg.lu import lu, lu_factor, lu_factor_ex, lu_solve
from minitensor.ops.linalg.matrices import LinAlgError
from minitensor.ops.linalg.powers import matrix_exp, matrix_power, multi_dot, vander
from minitensor.ops.linalg.qr import householder_product, qr
from minitensor.ops.linalg.ranks import cond, lstsq, matrix_rank, pinv
from minitensor.ops.linalg.spectra import eigh, eigvalsh, svd, svdvals
from minitensor.ops.linalg.systems import det, inv, inv_ex, slogdet, solve, solve_ex, tensorinv, tensorsolve
from minitensor.ops.linalg.triangular import solve_triangular
from minitensor.ops.math.contractions import linalg_cross as cross
from minitensor.ops.math.contractions import vecdot
from minitensor.ops.math.matmul import matmul
from minitensor.ops.math.norms import linalg_norm as norm
from minitensor.ops.math.norms import matrix_norm, vector_norm
from minitensor.ops.selection.diagonals import linalg_diagonal as diagonal

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "householder_product",
    "inv",
    "inv_ex",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]
