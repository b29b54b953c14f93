"""The memory functions of `minitensor.cpu`, for the current GPU or a given one."""

from minitensor.base.devices import DeviceLike, resolve_gpu
from minitensor.cuda.gpus import executor_of, is_initialized
from minitensor.memory.statistics import Statistics
from minitensor.vm import runtime


def _statistics(op: str, device: DeviceLike | None) -> Statistics:
    return runtime.statistics(resolve_gpu(op, device))


def memory_allocated(device: DeviceLike | None = None) -> int:
    """Bytes in use, with each allocation rounded up to 512."""
    return _statistics("memory_allocated", device).live


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    """The peak of `memory_allocated` since the start, or since `reset_peak_memory_stats`."""
    return _statistics("max_memory_allocated", device).peak_live


def memory_reserved(device: DeviceLike | None = None) -> int:
    """Bytes held from the driver: those in use, and those cached for reuse."""
    return _statistics("memory_reserved", device).reserved


def max_memory_reserved(device: DeviceLike | None = None) -> int:
    """The peak of `memory_reserved` since the start, or since `reset_peak_memory_stats`."""
    return _statistics("max_memory_reserved", device).peak_reserved


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start a GPU's peaks again from what it holds now."""
    runtime.reset_peaks(resolve_gpu("reset_peak_memory_stats", device))


def memory_stats(device: DeviceLike | None = None) -> dict[str, int]:
    """Every counter, under PyTorch's keys."""
    return _statistics("memory_stats", device).as_dict()


def memory_summary(device: DeviceLike | None = None) -> str:
    """The counters as a table."""
    gpu = resolve_gpu("memory_summary", device)
    return runtime.statistics(gpu).summary(str(gpu))


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU, as its driver counts them over all processes."""
    return executor_of("mem_get_info", device).gpu.memory_info()


def empty_cache() -> None:
    """Wait for every GPU in use, and return the blocks that hold no tensor, pinned ones too, to the driver."""
    if is_initialized():
        for gpu in list(runtime.cuda.executors):
            runtime.empty_cache(gpu)
        if runtime.cuda.pinned:
            runtime.cuda.pinned.empty_cache()
