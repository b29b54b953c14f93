"""What a GPU of each compute capability allows a launch."""

import math
import re
from typing import NamedTuple

from minitensor_kernels.cuda.driver import Binary, CudaError, Properties
from minitensor_kernels.cuda.emulator import abi, program
from minitensor_kernels.cuda.emulator.machine import Extent

# capability: (kilobytes of shared memory that a block may opt in to, multiprocessors of a well-known GPU)
_GPUS = {
    (7, 0): (96, 80),
    (7, 5): (64, 40),
    (8, 0): (163, 108),
    (8, 6): (99, 84),
    (8, 7): (163, 16),
    (8, 8): (99, 12),
    (8, 9): (99, 142),
    (9, 0): (227, 132),
    (10, 0): (227, 148),
    (10, 3): (227, 160),
    (11, 0): (227, 20),
    (12, 0): (99, 170),
    (12, 1): (99, 48),
}
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_STATIC_SHARED, _MAX_PARAMETER_BYTES, _REGISTERS = 48 << 10, 32764, 1 << 16


def properties_of(capability: tuple[int, int], total_memory: int) -> Properties:
    if capability not in _GPUS:
        raise ValueError(f"the emulator has no GPU of capability {capability}; choose from {list(_GPUS)}")
    (major, minor), (kilobytes, multiprocessors) = capability, _GPUS[capability]
    return Properties(f"Emulated sm_{major}{minor}", major, minor, total_memory, multiprocessors, kilobytes << 10)


class Function(NamedTuple):
    """A loaded kernel, and the most that a launch of it may ask for."""

    program: program.Program
    max_threads: int
    max_shared_bytes: int
    registers: int  # of each thread

    def check(self, grid: Extent, block: Extent, shared_bytes: int) -> None:
        name, cluster = self.program.description.name, self.program.description.cluster
        if min(grid) < 1 or grid[0] > _MAX_GRID[0] or max(grid[1:]) > _MAX_GRID[1]:
            raise CudaError(f"cannot launch {name} with a grid of {grid}: the limits are 1 and {_MAX_GRID}")
        if not 0 < math.prod(block) <= self.max_threads or block[2] > _MAX_BLOCK[2]:
            raise CudaError(
                f"cannot launch {name} with a block of {block}: "
                f"it takes from 1 to {self.max_threads} threads, within {_MAX_BLOCK}"
            )
        if grid[0] % cluster:
            raise CudaError(f"cannot launch {name} with a grid of {grid}: its clusters have {cluster} blocks")
        if cluster > abi.MAX_CLUSTER or cluster * -(-math.prod(block) // 32) > abi.MAX_CLUSTER_WARPS:
            raise CudaError(
                f"cannot launch {name}: the emulator's clusters have at most {abi.MAX_CLUSTER} blocks "
                f"and {abi.MAX_CLUSTER_WARPS} warps"
            )
        if shared_bytes > self.max_shared_bytes:
            raise CudaError(
                f"cannot launch {name} with {shared_bytes} bytes of dynamic shared memory: "
                f"it was loaded for {self.max_shared_bytes}"
            )


def load(binary: Binary, shared_bytes: int, gpu: Properties) -> Function:
    loaded = program.load(binary.ptx, binary.name)
    kernel, refusal = loaded.description, f"cannot load {binary.name} on {gpu.name}"
    architecture, is_specific = 10 * gpu.major + gpu.minor, f".target sm_{kernel.target}a" in binary.ptx
    if kernel.target > architecture or (is_specific and kernel.target != architecture):
        raise CudaError(f"{refusal}: it is compiled for sm_{kernel.target}{'a' * is_specific}")
    if kernel.argument_bytes > _MAX_PARAMETER_BYTES:
        raise CudaError(f"{refusal}: its {len(kernel.parameters) // 2} parameters exceed {_MAX_PARAMETER_BYTES} bytes")
    room = gpu.shared_memory_per_block_optin
    if kernel.static_shared > _MAX_STATIC_SHARED or not 0 <= shared_bytes <= room - kernel.static_shared:
        raise CudaError(
            f"{refusal}: it asks for {kernel.static_shared} static and {shared_bytes} dynamic bytes of shared memory, "
            f"and the limits are {_MAX_STATIC_SHARED} static and {room} in all"
        )
    used = re.search(r"[Uu]sed ([1-9]\d*) registers", binary.report) or re.search(r"\.maxnreg (\d+)", binary.ptx)
    registers = 8 * (-(-int(used[1]) // 8) if used else _REGISTERS // kernel.max_threads // 8)  # handed out in eights
    return Function(loaded, min(kernel.max_threads, 32 * (_REGISTERS // (32 * registers))), shared_bytes, registers)
