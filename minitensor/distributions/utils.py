"""What distributions do to their parameters."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.creation import scalar_tensor
from minitensor.ops.tensor.shaping import broadcast_tensors

__all__ = ["broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits"]


class lazy_property:
    """An attribute that is computed when it is first read. It has its history even if that is under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped, self.__doc__ = wrapped, wrapped.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with mode.using(grad_enabled=True):
            value = vars(instance)[self.wrapped.__name__] = self.wrapped(instance)
        return value


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors of one shape. A number takes the dtype and the device of the first tensor."""
    if strays := [x for x in values if not isinstance(x, Tensor | numbers.Real)]:
        raise ValueError(f"a distribution's parameters must be tensors or numbers, not {type(strays[0]).__name__}")
    first = next((x for x in values if isinstance(x, Tensor)), None)
    kind = first.dtype if first is not None and first.is_floating_point() else None
    where = None if first is None else first.device
    tensors = [x if isinstance(x, Tensor) else scalar_tensor(x, dtype=kind, device=where) for x in values]
    return tuple(tensors if len({x.shape for x in tensors}) == 1 else broadcast_tensors(*tensors))


def sum_last(x: Tensor, count: int) -> Tensor:
    return x.flatten(-count).sum(-1) if count else x


def clamp_probs(probs: Tensor) -> Tensor:
    """Kept an `eps` away from 0 and from 1."""
    eps = dtypes.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The softmax of the last dimension, or with `is_binary` the sigmoid of each element."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The logarithms, or with `is_binary` the log-odds, of `clamp_probs(probs)`."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()
