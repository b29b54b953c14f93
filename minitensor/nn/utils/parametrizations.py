"""Ready-made parametrizations of a weight."""

from functools import partial
from typing import Any, TypeVar

from minitensor.base.dtypes import finfo
from minitensor.base.spec import dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.linalg import householder_product, matrix_exp, qr, solve
from minitensor.module.module import Module
from minitensor.nn.utils import rescaling
from minitensor.nn.utils.parametrize import is_parametrized, register_parametrization
from minitensor.ops.draws import randn_like
from minitensor.ops.linalg.matrices import identity
from minitensor.ops.linalg.qr import REFLECT
from minitensor.ops.math.norms import normalize
from minitensor.ops.tensor.joining import cat

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

Layer = TypeVar("Layer", bound=Module)


def _weight_of(op: str, module: Module, name: str) -> Tensor:
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ValueError(f"{op}: {type(module).__name__} has no parameter or buffer {name!r}")
    return weight


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return rescaling.with_lengths(weight_g, weight_v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rescaling.slice_norms(weight, self.dim), weight


def _rename_hook_keys(name: str, module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    old = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if is_parametrized(module, name) and all(key in state for key in old):
        for place, key in enumerate(old):
            state[f"{prefix}parametrizations.{name}.original{place}"] = state.pop(key)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn the length of each slice along `dim`, or with None of the whole weight, apart from its direction.

    These are `original0` and `original1`. A state dict with the keys of `nn.utils.weight_norm` loads too.
    """
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(partial(_rename_hook_keys, name))
    return module


class _SpectralNorm(Module):
    _FIRST_ITERATIONS = 15

    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__()
        self.dim, self.eps = dimension("spectral_norm", dim, weight.ndim), eps
        self.n_power_iterations = rescaling.check_iterations(n_power_iterations)
        if weight.ndim > 1:
            left, right = rescaling.first_guesses(matrix := rescaling.as_matrix(weight.detach(), dim), eps)
            rescaling.refine(matrix, left, right, self._FIRST_ITERATIONS, eps)
            self.register_buffer("_u", left)
            self.register_buffer("_v", right)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        matrix = rescaling.as_matrix(weight, self.dim)
        rescaling.refine(matrix, self._u, self._v, self.n_power_iterations * self.training, self.eps)
        return weight / rescaling.largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divide a weight by its largest singular value, as a matrix with a row for each output.

    In training, each read of the weight improves the estimate of that value by `n_power_iterations`.
    """
    weight, dim = _weight_of("spectral_norm", module, name), rescaling.output_dim(module, dim)
    register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, dim, eps))
    return module


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def _squared_off(tall: Tensor, filling: Tensor) -> Tensor:
    return cat([tall, filling[..., tall.shape[-1] :]], -1)


def _is_orthogonal(q: Tensor) -> bool:
    return (q.mT @ q).allclose(identity(q, q.shape[-1]), atol=10 * q.shape[-2] * finfo(q.dtype).eps)


class _Orthogonal(Module):
    """Works on tall matrices, and transposes wide ones. With a `base`, the map only gives a turn away from that."""

    def __init__(self, weight: Tensor, orthogonal_map: str, use_trivialization: bool) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _tall(self, x: Tensor) -> Tensor:
        """Its own inverse."""
        return x.mT if self.shape[-2] < self.shape[-1] else x

    def _mapped(self, x: Tensor) -> Tensor:
        if self.orthogonal_map == "householder":  # the diagonal holds signs, which are not learned
            vectors = x.tril(-1)
            return householder_product(vectors, 2 / (1 + vectors.square().sum(-2))) * _diagonal(x).int().unsqueeze(-2)
        unit = identity(x, x.shape[-2])
        lower = _squared_off(x.tril(), unit * 0)
        skew = lower - lower.mT
        turn = matrix_exp(skew) if self.orthogonal_map == "matrix_exp" else solve(unit - skew / 2, unit + skew / 2)
        return turn[..., : x.shape[-1]]

    def forward(self, x: Tensor) -> Tensor:
        q = self._mapped(self._tall(x))
        return self._tall(self.base @ q if "base" in self._buffers else q)

    def right_inverse(self, weight: Tensor) -> Tensor:
        if weight.shape != self.shape:
            raise ValueError(f"orthogonal: expected a weight of shape {list(self.shape)}, got {list(weight.shape)}")
        q = self._tall(weight)
        if "base" in self._buffers:
            square = _squared_off(q, randn_like(identity(q, q.shape[-2])))
            if weight.is_meta or not _is_orthogonal(square):
                square, r = qr(square)
                square = square * _diagonal(r).sign().unsqueeze(-2)
            self.base = square
            return (-identity(weight, *self.shape[-2:])).contiguous()  # which every map turns into no turn at all
        if self.orthogonal_map != "householder":
            raise NotImplementedError(
                f"orthogonal: cannot assign through {self.orthogonal_map!r} with no trivialization"
            )
        columns, scales = apply(REFLECT, (q,))
        vectors = columns.mT.contiguous()
        # A reflection that QR leaves out is made all the same by `_mapped`, so its column takes the other sign.
        _diagonal(vectors).sign_().mul_(1 - 2 * (scales.squeeze(-2) == 0))
        return self._tall(vectors).to(weight.dtype)


def orthogonal(
    module: Layer, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Layer:
    """Keep a matrix's rows or columns orthonormal, or those of each in a batch.

    The map is "matrix_exp", "cayley" or "householder": by default the first for a square matrix, and else the last.
    `use_trivialization` keeps the starting point as a buffer, and learns only the turn away from it.
    """
    weight = _weight_of("orthogonal", module, name)
    if weight.ndim < 2 or not weight.is_floating_point():
        raise ValueError(f"orthogonal: expected real matrices, got {weight._spec}")
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.shape[-2] == weight.shape[-1] else "householder"
    if orthogonal_map not in ("matrix_exp", "cayley", "householder"):
        raise ValueError(f"orthogonal: the map must be 'matrix_exp', 'cayley' or 'householder', not {orthogonal_map!r}")
    register_parametrization(module, name, _Orthogonal(weight, orthogonal_map, use_trivialization), unsafe=True)
    return module
