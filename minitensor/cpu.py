"""The CPU as a device: its memory and its threads. The counters cover workspace and remat tensors too."""

from minitensor.base.devices import CPU as _CPU
from minitensor.memory import spill_file as _spill_file
from minitensor.vm import runtime as _runtime
from minitensor.vm.executor import prepared as _prepared
from minitensor_kernels.cpu import threads as _threads

__all__ = [
    "current_device",
    "device_count",
    "empty_cache",
    "get_num_threads",
    "is_available",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_peak_memory_stats",
    "set_num_threads",
    "synchronize",
]


def is_available() -> bool:
    """Always True."""
    return True


def device_count() -> int:
    """Always 1, however many cores there are."""
    return 1


def current_device() -> str:
    """Always "cpu"."""
    return "cpu"


def synchronize(device: object = None) -> None:
    """Do nothing, as an op on the CPU has ended when it returns."""


def memory_allocated() -> int:
    """Bytes in use, with each allocation rounded up to 512."""
    return _runtime.statistics(_CPU).live


def max_memory_allocated() -> int:
    """The peak of `memory_allocated` since the start, or since `reset_peak_memory_stats`."""
    return _runtime.statistics(_CPU).peak_live


def memory_reserved() -> int:
    """Bytes held from the system: those in use, and those cached for reuse."""
    return _runtime.statistics(_CPU).reserved


def max_memory_reserved() -> int:
    """The peak of `memory_reserved` since the start, or since `reset_peak_memory_stats`."""
    return _runtime.statistics(_CPU).peak_reserved


def reset_peak_memory_stats() -> None:
    """Start the peaks again from what is held now."""
    _runtime.reset_peaks(_CPU)


def memory_stats() -> dict[str, int]:
    """Every counter, under the keys that PyTorch uses for a CUDA device."""
    return _runtime.statistics(_CPU).as_dict()


def memory_summary() -> str:
    """The counters as a table."""
    return _runtime.statistics(_CPU).summary("cpu")


def empty_cache() -> None:
    """Return the blocks that hold no tensor to the system, and the spill file's spare space to the disk."""
    _runtime.empty_cache(_CPU)
    _spill_file.give_back()


def get_num_threads() -> int:
    """How many threads a kernel may use: at first `OMP_NUM_THREADS`, or else the cores open to it, within any quota."""
    return _threads.pool().count


def set_num_threads(count: int) -> None:
    """Results are the same, bit for bit, with any number of threads."""
    _threads.pool().resize(count)
    _prepared.clear()  # each call was cut into parts for the old number
