"""The accelerator, whatever its kind. For minitensor that is always CUDA."""

from types import ModuleType

from minitensor import cpu, cuda
from minitensor.base import devices
from minitensor.cuda.gpus import current_device as current_device_index
from minitensor.cuda.gpus import device_count, is_available, synchronize
from minitensor.cuda.gpus import set_device as set_device_index
from minitensor.cuda.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)

__all__ = [
    "current_accelerator",
    "current_device_index",
    "device_count",
    "empty_cache",
    "is_available",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "set_device_index",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> devices.device | None:
    """`device("cuda")` if a GPU can be used, and otherwise None. There is only one build, so this always checks."""
    return devices.CUDA if is_available() else None


def get_device_module(device: devices.DeviceLike | None = None) -> ModuleType:
    """`minitensor.cpu` or `minitensor.cuda`, for a device. With none, the second if a GPU can be used."""
    where = (current_accelerator() or devices.CPU) if device is None else devices.device(device)
    if where.type == "meta":
        raise RuntimeError("get_device_module: there is one for 'cpu' and for 'cuda', but none for 'meta'")
    return cuda if where.type == "cuda" else cpu
