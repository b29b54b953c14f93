"""Automatic mixed precision."""

from minitensor.amp.autocast_mode import autocast, get_autocast_dtype, is_autocast_available, is_autocast_enabled
from minitensor.amp.custom import custom_bwd, custom_fwd
from minitensor.amp.grad_scaler import GradScaler, StaticGradScaler

__all__ = [
    "GradScaler",
    "StaticGradScaler",
    "autocast",
    "custom_bwd",
    "custom_fwd",
    "get_autocast_dtype",
    "is_autocast_available",
    "is_autocast_enabled",
]
