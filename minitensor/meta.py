"""What tensors on the meta device would take. The counters cover "meta+remat" too, and leave out kernels' workspace."""

from minitensor.base.devices import META as _META
from minitensor.vm import runtime as _runtime

__all__ = ["max_memory_allocated", "memory_allocated", "reset_peak_memory_stats"]


def memory_allocated() -> int:
    """Bytes that would be in use, with each allocation rounded up to 512."""
    return _runtime.statistics(_META).live


def max_memory_allocated() -> int:
    """The peak of `memory_allocated` since the start, or since `reset_peak_memory_stats`."""
    return _runtime.statistics(_META).peak_live


def reset_peak_memory_stats() -> None:
    """Start the peak again from what is held now."""
    _runtime.reset_peaks(_META)
