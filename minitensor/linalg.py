"""Norms, systems of equations and decompositions of matrices, under the names of `torch.linalg`."""

from minitensor.ops.linalg.matrices import LinAlgError
from minitensor.ops.linalg.qr import qr
from minitensor.ops.linalg.triangular import solve_triangular
from minitensor.ops.math.contractions import linalg_cross as cross
from minitensor.ops.math.matmul import matmul
from minitensor.ops.math.norms import linalg_norm as norm
from minitensor.ops.math.norms import matrix_norm, vector_norm

__all__ = ["LinAlgError", "cross", "matmul", "matrix_norm", "norm", "qr", "solve_triangular", "vector_norm"]
