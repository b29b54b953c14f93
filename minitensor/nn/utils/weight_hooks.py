"""Weight norm and spectral norm in PyTorch's older form: a hook computes the weight before each forward pass."""

from typing import TypeVar

from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn.utils import rescaling

Layer = TypeVar("Layer", bound=Module)


class _WeightHook:
    op: str
    name: str

    def _parameter(self, module: Module) -> Parameter:
        if self._key_in(module, self.name) is not None:
            raise RuntimeError(f"{self.op}: {self.name!r} of {type(module).__name__} has been given one already")
        if (weight := module._parameters.get(self.name)) is None:
            raise ValueError(f"{self.op}: {type(module).__name__} has no parameter {self.name!r}")
        return weight

    @classmethod
    def _key_in(cls, module: Module, name: str) -> object:
        hooks = module._forward_pre_hooks.items()
        return next((key for key, hook in hooks if isinstance(hook, cls) and hook.name == name), None)

    def compute_weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: object) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @classmethod
    def remove_from(cls, module: Module, name: str, *suffixes: str) -> None:
        if (key := cls._key_in(module, name)) is None:
            raise ValueError(f"remove_{cls.op}: {name!r} of {type(module).__name__} has no {cls.op}")
        weight = module._forward_pre_hooks.pop(key).compute_weight(module)
        for suffix in suffixes:
            delattr(module, name + suffix)
        setattr(module, name, Parameter(weight))


class WeightNorm(_WeightHook):
    op = "weight_norm"

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    def compute_weight(self, module: Module) -> Tensor:
        return rescaling.with_lengths(getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v"), self.dim)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """`parametrizations.weight_norm` as a hook, with the parameters `weight_g` and `weight_v`."""
    hook = WeightNorm(name, dim)
    weight = hook._parameter(module).detach()
    lengths = rescaling.slice_norms(weight, hook.dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(lengths))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`, leaving a parameter with the weight's present values."""
    WeightNorm.remove_from(module, name, "_g", "_v")
    return module


class SpectralNorm(_WeightHook):
    op = "spectral_norm"

    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        self.name, self.dim, self.eps = name, dim, eps
        self.n_power_iterations = rescaling.check_iterations(n_power_iterations)

    def compute_weight(self, module: Module, do_power_iteration: bool = False) -> Tensor:
        weight, left, right = (getattr(module, self.name + suffix) for suffix in ("_orig", "_u", "_v"))
        matrix = rescaling.as_matrix(weight, self.dim)
        rescaling.refine(matrix.T, right, left, self.n_power_iterations * do_power_iteration, self.eps)
        return weight / rescaling.largest_singular_value(matrix, left, right)

    def __call__(self, module: Module, inputs: object) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """`parametrizations.spectral_norm` as a hook, with `weight_orig` and the buffers `weight_u` and `weight_v`."""
    hook = SpectralNorm(name, n_power_iterations, rescaling.output_dim(module, dim), eps)
    weight = hook._parameter(module)
    left, right = rescaling.first_guesses(rescaling.as_matrix(weight.detach(), hook.dim), eps)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.detach())  # on the same memory, for code that goes on to initialise it
    module.register_buffer(f"{name}_u", left)
    module.register_buffer(f"{name}_v", right)
    module.register_forward_pre_hook(hook)
    return module


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `spectral_norm`, leaving a parameter with the weight's present values."""
    SpectralNorm.remove_from(module, name, "_orig", "_u", "_v")
    return module
