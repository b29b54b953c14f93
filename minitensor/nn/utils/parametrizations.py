"""Ready-made parametrizations of a weight."""

from functools import partial
from typing import Any, TypeVar

from minitensor.base.spec import dimension
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.utils import rescaling
from minitensor.nn.utils.parametrize import is_parametrized, register_parametrization
from minitensor.ops.math.norms import normalize

__all__ = ["spectral_norm", "weight_norm"]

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
