"""Decorators that settle what autocast does in the `forward` and `backward` of an `autograd.Function`."""

import functools
from collections.abc import Callable
from typing import Any

from minitensor.amp.autocast_mode import _cast, autocast, get_autocast_dtype, is_autocast_enabled
from minitensor.autograd.function import FunctionCtx
from minitensor.base import dtypes


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: dtypes.dtype | None = None
) -> Any:
    """Notes the autocast that `forward` runs under, for `custom_bwd`.

    With `cast_inputs`, under autocast its floating-point inputs are cast to that dtype, and it runs without autocast.
    """
    get_autocast_dtype(device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(ctx, FunctionCtx):
            raise TypeError("custom_fwd: forward must take ctx as its first argument, and so have no setup_context")
        is_enabled = is_autocast_enabled(device_type)
        ctx._fwd_used_autocast, ctx._dtype = is_enabled and cast_inputs is None, get_autocast_dtype(device_type)
        if not is_enabled or cast_inputs is None:
            return fwd(ctx, *args, **kwargs)
        with autocast(device_type, enabled=False):
            args, kwargs = _cast((args, kwargs), device_type, cast_inputs)
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Runs `backward` under the autocast that `forward`, which must have `custom_fwd`, ran under."""
    get_autocast_dtype(device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "_fwd_used_autocast"):
            raise RuntimeError(f"custom_bwd: the forward that goes with {bwd.__qualname__} needs custom_fwd")
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *grads)

    return backward
