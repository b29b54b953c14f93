"""The part of `torch.linalg` that needs no matrix decomposition."""

from minitensor.ops.math.contractions import linalg_cross as cross
from minitensor.ops.math.matmul import matmul
from minitensor.ops.math.norms import linalg_norm as norm
from minitensor.ops.math.norms import matrix_norm, vector_norm

__all__ = ["cross", "matmul", "matrix_norm", "norm", "vector_norm"]
