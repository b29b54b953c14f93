"""The emulated driver and its options."""

from minitensor_kernels.cuda.driver import CudaError, Driver
from minitensor_kernels.cuda.emulator.gpu import EmulatedGpu
from minitensor_kernels.cuda.emulator.idle import IdleGpu
from minitensor_kernels.cuda.emulator.limits import properties_of
from minitensor_kernels.cuda.emulator.machine import Machine


class EmulatedDriver(Driver):
    """GPUs that run PTX on the CPU.

    `lazy` holds each stream's work back until something waits for it, so that a missing event shows. `pooling` is what
    the GPUs answer to `wants_pooling`. `reverse` runs blocks, warps and lanes from last to first. Without
    `run_kernels`, the GPUs only count launches.
    """

    def __init__(
        self,
        *,
        devices: int = 1,
        capability: tuple[int, int] = (9, 0),
        total_memory: int = 16 << 30,
        lazy: bool = True,
        pooling: bool = False,
        reverse: bool = False,
        run_kernels: bool = True,
    ) -> None:
        if devices < 0 or total_memory < 0:
            raise ValueError(f"cannot emulate {devices} devices of {total_memory} bytes")
        properties, machine = properties_of(capability, total_memory), Machine(reverse)
        self._gpus: list[EmulatedGpu | IdleGpu] = [
            EmulatedGpu(machine, index, properties, lazy, pooling) if run_kernels else IdleGpu(properties, pooling)
            for index in range(devices)
        ]

    def device_count(self) -> int:
        return len(self._gpus)

    def gpu(self, index: int) -> EmulatedGpu | IdleGpu:
        if not 0 <= index < len(self._gpus):
            raise CudaError(f"there is no GPU {index}: the emulator has {len(self._gpus)}")
        return self._gpus[index]
