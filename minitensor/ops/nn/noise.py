"""Layers that draw random numbers, apart from plain dropout."""

from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.draws import rand
from minitensor.ops.nn.activation import leaky_relu

_SELU_FLOOR = -1.7580993408473766  # what `selu` gives far below zero


def _fractions(x: Tensor, shape: Sequence[int]) -> Tensor:
    return rand(shape, dtype=dtypes.widened(x.dtype), device=x.device)


def _to_floor(op: str, x: Tensor, p: float, training: bool, inplace: bool, by_channel: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: a probability must be between 0 and 1, got {p}")
    if not training or p == 0:
        return x
    shape = floating_input(op, x).shape
    if by_channel and len(shape) < 2:
        raise RuntimeError(f"{op}: expected an input of shape [N, C, ...], got {list(shape)}")
    is_dropped = _fractions(x, (*shape[:2], *[1] * (len(shape) - 2)) if by_channel else shape) < p
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5 if p < 1 else 0.0
    result = (widen(x).masked_fill(is_dropped, _SELU_FLOOR) - p * _SELU_FLOOR) * scale
    return x.copy_(result) if inplace else result.to(x.dtype)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for use after `selu`, which keeps a mean of 0 and a variance of 1."""
    return _to_floor("alpha_dropout", input, p, training, inplace, by_channel=False)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of [N, C, ...]."""
    return _to_floor("feature_alpha_dropout", input, p, training, inplace, by_channel=True)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with a slope for each element drawn from between `lower` and `upper`, or else with their mean."""
    if not lower <= upper:
        raise RuntimeError(f"rrelu: lower={lower} must not exceed upper={upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    slopes = (_fractions(input, floating_input("rrelu", input).shape) * (upper - lower) + lower).where(input <= 0, 1)
    return input.mul_(slopes) if inplace else (input * slopes).to(input.dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A draw among classes, softened by the temperature `tau`. With `hard` it is one-hot, with the soft gradient.

    As in PyTorch, `eps` is not used.
    """
    floating_input("gumbel_softmax", logits, "logits")
    waits = logits.new_empty(logits.shape, dtype=dtypes.widened(logits.dtype)).exponential_()
    soft = ((logits - waits.log()) / tau).softmax(dim)
    if hard:
        soft = soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())
    return soft.to(logits.dtype)
