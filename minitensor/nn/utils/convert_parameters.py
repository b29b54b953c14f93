"""A model's parameters as one vector."""

from collections.abc import Iterable

from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.tensor.joining import cat

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All their elements, in order. Gradients flow back through it."""
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Put each parameter on the memory of its part of a vector."""
    parameters = list(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if require_tensor("vector_to_parameters", vec, "vec").ndim != 1 or len(vec) < sum(sizes):
        raise RuntimeError(f"vector_to_parameters: needs a vector of {sum(sizes)} elements, got {list(vec.shape)}")
    for parameter, part in zip(parameters, vec.detach()[: sum(sizes)].split(sizes), strict=True):
        parameter.data = part.view(parameter.shape)
