"""Gradient clipping. `foreach` changes nothing: every function here works on many tensors at once."""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.optim import grad_scaling
from minitensor.ops.optim.resuming import Pass
from minitensor.ops.tensor.creation import zeros
from minitensor.vm.runtime import executor_for

Tensors = Tensor | Iterable[Tensor]

_EPSILON = 1e-6  # PyTorch's, which keeps a norm of zero out of the divisor


def _as_float(owner: str, name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{owner}: {name} must be a number, not {value!r}") from None


def checked_limit(owner: str, name: str, value: Any) -> float:
    if not (limit := _as_float(owner, name, value)) >= 0:
        raise ValueError(f"{owner}: {name} must be zero or more, got {value}")
    return limit


def checked_order(owner: str, name: str, value: Any) -> float:
    if math.isnan(order := _as_float(owner, name, value)):
        raise ValueError(f"{owner}: {name} must be a number or 'inf', got {value}")
    return order


def _listed(owner: str, tensors: Tensors) -> list[Tensor]:
    if not isinstance(tensors, Tensor | Iterable):
        raise TypeError(f"{owner}: expected tensors, such as model.parameters(), not {type(tensors).__name__}")
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for place, x in enumerate(listed):
        require_tensor(owner, x, f"item {place}")
    return listed


def _gradients(owner: str, parameters: Tensors) -> list[Tensor]:
    listed = _listed(owner, parameters)
    if not listed and isinstance(parameters, Iterator):
        warnings.warn(
            f"{owner}: `parameters` is an empty generator, so nothing is clipped; is it used up?", stacklevel=3
        )
    mode.current().interceptor.on_grads_used()
    return [x._grad for x in listed if x._grad is not None]


@no_grad()
def _measure(tensors: Sequence[Tensor], order: float, error_if_nonfinite: bool) -> tuple[Tensor, Tensor]:
    """The norm in float64, and in the tensors' dtype, where half precision may overflow."""
    if not tensors:
        return zeros((), dtype=dtypes.float64), zeros(())
    norm = grad_scaling.total_norm(tensors, order)
    if error_if_nonfinite and not math.isfinite(value := norm.item()):
        raise RuntimeError(
            f"the total norm of order {order} is non-finite ({value}), so the gradients cannot be clipped; "
            "error_if_nonfinite=False scales them by it all the same"
        )
    return norm, norm.to(functools.reduce(dtypes.promote_types, {x._spec.dtype for x in tensors}))


@no_grad()
def _shrink(gradients: Sequence[Tensor], max_norm: float, norm: Tensor, done: set[Tensor]) -> None:
    factor = (max_norm / (norm + _EPSILON)).clamp(max=1.0)
    # Under a budget, even a factor of 1 would have every gradient read back and written out. A GPU is not waited for.
    if not (factor.is_cpu and executor_for(factor.device).has_values and factor.item() == 1):
        grad_scaling.scale_each_(gradients, factor, done)


def clip_gradients_(
    gradients: Sequence[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`clip_grad_norm_` on the gradients themselves, with arguments that have been checked."""
    with Pass(("clip", max_norm, norm_type), gradients) as clipping:
        if clipping.found is None:
            clipping.done.clear()
            clipping.found = _measure(gradients, norm_type, error_if_nonfinite)
        _shrink(gradients, max_norm, clipping.found[0], clipping.done)
    norm: Tensor = clipping.found[1]
    return norm


def get_total_norm(
    tensors: Tensors, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of the tensors as if they were one vector. It has no gradient."""
    order = checked_order("get_total_norm", "norm_type", norm_type)
    return _measure(_listed("get_total_norm", tensors), order, error_if_nonfinite)[1]


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients together, so that their norm is at most `max_norm`. Returns the norm that they had."""
    owner = "clip_grad_norm_"
    limit, order = checked_limit(owner, "max_norm", max_norm), checked_order(owner, "norm_type", norm_type)
    return clip_gradients_(_gradients(owner, parameters), limit, order, error_if_nonfinite)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """`clip_grad_norm_` with a norm that is known already."""
    owner = "clip_grads_with_norm_"
    if (spec := require_tensor(owner, total_norm, "total_norm")).numel != 1:
        raise RuntimeError(f"{owner}: total_norm must have one element, but is {spec}")
    gradients, limit = _gradients(owner, parameters), checked_limit(owner, "max_norm", max_norm)
    with Pass((owner, limit), gradients) as clipping:
        _shrink(gradients, limit, total_norm.double().reshape(()), clipping.done)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Hold each element of the gradients between `-clip_value` and `clip_value`."""
    owner = "clip_grad_value_"
    gradients, limit = _gradients(owner, parameters), checked_limit(owner, "clip_value", clip_value)
    mode.call_using(lambda: grad_scaling.clamp_each_(gradients, limit), grad_enabled=False)
