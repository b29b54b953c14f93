"""Results that go into tensors of the caller's, as `out=` asks."""

import warnings
from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.core.views import edge_of


def _needs_grad(value: Any) -> bool:
    return any(map(_needs_grad, value)) if isinstance(value, list | tuple) else getattr(value, "requires_grad", False)


def _check(op: str, out: Tensor, result: Tensor) -> None:
    spec = require_tensor(op, out, "out")
    if spec.device is not result.device or not dtypes.can_cast(result.dtype, spec.dtype):
        raise RuntimeError(f"{op}: out is {spec} on {spec.device}, and cannot hold {result._spec} on {result.device}")
    if spec.numel and spec.shape != result.shape:
        warnings.warn(f"{op}: out is resized from {list(spec.shape)} to {list(result.shape)}", stacklevel=5)


def stored(op: str, out: Any, result: Any) -> Any:
    """Copy a result into `out`, which takes its shape, or each of several results into its own tensor."""
    is_alike = isinstance(out, Tensor) and isinstance(result, Tensor) and out._spec is result._spec
    if is_alike and not (edge_of(out) or edge_of(result)):
        return out.copy_(result)
    several = isinstance(result, tuple)
    targets, results = (out, result) if several else ([out], [result])
    if not isinstance(targets, list | tuple) or len(targets) != len(results):
        raise TypeError(f"{op}: out must be a tuple of {len(results)} tensors")
    if mode.current().grad_enabled and _needs_grad([targets, results]):
        raise RuntimeError(f"{op}: a call with out= has no gradient, but one of its arguments requires grad")
    for target, value in zip(targets, results, strict=True):
        _check(op, target, value)
    for target, value in zip(targets, results, strict=True):
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return getattr(result, "_make", tuple)(targets) if several else out


def without_autocast(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    if mode.current().autocast is None:
        return function(*args, **keywords)
    return mode.call_using(lambda: function(*args, **keywords), autocast=None)


def into(out: Any, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call a function for `out`. As in PyTorch, autocast leaves such a call alone."""
    return stored(function.__name__, out, without_autocast(function, *args, **keywords))
