"""Which GPUs there are, which one is current, and waiting for one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minitensor.base import devices
from minitensor.base.devices import DeviceLike
from minitensor.vm import runtime

if TYPE_CHECKING:
    from minitensor.vm.cuda import CudaExecutor
    from minitensor_kernels.cuda.driver import Properties


def executor_of(op: str, device: DeviceLike | None) -> CudaExecutor:
    return runtime.cuda.executor(devices.resolve_gpu(op, device))


def device_count() -> int:
    """Zero if CUDA cannot be used. `init()` says why not."""
    return runtime.cuda.device_count()


def is_available() -> bool:
    """Whether at least one GPU can be used."""
    return device_count() > 0


def advice() -> str | None:
    """If this machine has an NVIDIA driver but CUDA cannot be used, what to do about that."""
    from minitensor_kernels.cuda.bindings import driver_is_installed
    from minitensor_kernels.cuda.driver import CudaUnavailableError

    try:
        if driver_is_installed():
            runtime.cuda.driver()
    except CudaUnavailableError as error:
        return str(error)
    return None


def init() -> None:
    """Start the current GPU now rather than at its first tensor, or raise an error that says what is missing."""
    executor_of("init", None)


def is_initialized() -> bool:
    """Whether this process has started a GPU. One that was started before a fork does not count."""
    return bool(runtime.cuda.executors) and not runtime.cuda.is_inherited


def current_device() -> int:
    """The index of the GPU that `"cuda"` means on this thread."""
    return runtime.cuda.index_of(devices.current.gpu)


def set_device(device: DeviceLike) -> None:
    """Choose the GPU that `"cuda"` means on this thread. As in PyTorch, a negative index does nothing."""
    if not (isinstance(device, int) and device < 0):
        gpu = devices.resolve_gpu("set_device", device)
        runtime.cuda.index_of(gpu)
        devices.current.gpu = gpu


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """`set_device`, for the length of a `with` block."""
    before = devices.current.gpu
    set_device(device)
    try:
        yield
    finally:
        devices.current.gpu = before


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for all of a GPU's work. If an op has met a bad index or divisor, this raises its error."""
    executor_of("synchronize", device).synchronize()


def get_device_properties(device: DeviceLike | None = None) -> Properties:
    """What the driver tells of a GPU, by default the current one."""
    index = runtime.cuda.index_of(devices.resolve_gpu("get_device_properties", device))
    return runtime.cuda.driver().gpu(index).properties


def get_device_name(device: DeviceLike | None = None) -> str:
    """The model name of a GPU, by default the current one."""
    return get_device_properties(device).name


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    """A GPU's compute capability, as (major, minor)."""
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Whether the current GPU's tensor cores take bfloat16. Without them it works too, but slowly."""
    return get_device_capability() >= (8, 0) or including_emulation
