"""`minitensor.amp` under its older name."""

from collections.abc import Callable
from typing import Any

from minitensor import amp
from minitensor.amp import GradScaler
from minitensor.base import dtypes

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


def autocast(enabled: bool = True, dtype: dtypes.dtype = dtypes.float16, cache_enabled: bool = True) -> amp.autocast:
    """`minitensor.autocast("cuda", ...)`."""
    return amp.autocast("cuda", dtype, enabled, cache_enabled)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: dtypes.dtype | None = None) -> Any:
    """`minitensor.amp.custom_fwd` for "cuda"."""
    return amp.custom_fwd(fwd, device_type="cuda", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    """`minitensor.amp.custom_bwd` for "cuda"."""
    return amp.custom_bwd(bwd, device_type="cuda")
