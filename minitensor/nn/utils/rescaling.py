"""The arithmetic of weight norm and spectral norm, which each come as a parametrization and as a hook."""

from minitensor.base.spec import dimension
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.ops.common.pointwise import widen
from minitensor.ops.math.norms import normalize, vector_norm


def slice_norms(weight: Tensor, dim: int) -> Tensor:
    """The length of each slice along `dim`. As in PyTorch, -1 stands for that of the whole tensor."""
    if dim == -1:
        return vector_norm(weight)
    kept = dimension("weight_norm", dim, weight.ndim)
    others = [other for other in range(weight.ndim) if other != kept]
    return vector_norm(weight, dim=others, keepdim=True) if others else weight.abs()


def with_lengths(lengths: Tensor, directions: Tensor, dim: int) -> Tensor:
    wide = widen(directions)
    return (wide * (lengths / slice_norms(wide, dim))).to(directions.dtype)


def output_dim(module: Module, dim: int | None) -> int:
    """`dim`, or by default the one that counts a layer's outputs in its weight."""
    return int(getattr(module, "transposed", False)) if dim is None else dim


def check_iterations(count: int) -> int:
    if count < 1:
        raise ValueError(f"spectral_norm: n_power_iterations must be positive, got {count}")
    return count


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def first_guesses(matrix: Tensor, eps: float) -> list[Tensor]:
    """Random unit vectors, to become the leading left and right singular vectors."""
    return [normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


@no_grad()
def refine(matrix: Tensor, left: Tensor, right: Tensor, iterations: int, eps: float) -> None:
    """Steps of the power method, in place. Each moves `left` first."""
    for _ in range(iterations):
        left.copy_(normalize(matrix @ right, dim=0, eps=eps))
        right.copy_(normalize(left @ matrix, dim=0, eps=eps))


def largest_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Backward keeps copies of the vectors, as another forward pass may refine them first."""
    return left.clone() @ (matrix @ right.clone())
