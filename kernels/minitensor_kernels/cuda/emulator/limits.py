"""What a card of each compute capability allows a launch."""

import math
import re
from typing import NamedTuple

from minitensor_kernels.cuda.driver import Binary, CudaError, Properties
from minitensor_kernels.cuda.emulator import program
from minitensor_kernels.cuda.emulator.machine import Extent

# capability: (kilobytes of shared memory that a block may opt in to, multiprocessors of a well-known card)
_CARDS = {
    (7, 0): (96, 80),
    (7, 5): (64, 40),
    (8, 0): (163, 108),
    (8, 6): (99, 84),
    (8, 9): (99, 142),
    (9, 0): (227, 132),
    (10, 0): (227, 148),
    (12, 0): (99, 170),
}
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_STATIC_SHARED, _MAX_PARAMETER_BYTES, _REGISTERS = 48 << 10, 32764, 1 << 16
_ACCESS_OR_WAIT = re.compile(r"(@\S+ )?((ld|st)\.(?!param|local|const|shared)|cp\.|atom|red)|griddepcontrol\.wait")


def properties_of(capability: tuple[int, int], total_memory: int) -> Properties:
    if capability not in _CARDS:
        raise ValueError(f"the emulator has no card of capability {capability}; choose from {list(_CARDS)}")
    (major, minor), (kilobytes, multiprocessors) = capability, _CARDS[capability]
    return Properties(f"Emulated sm_{major}{minor}", major, minor, total_memory, multiprocessors, kilobytes << 10)


class Function(NamedTuple):
    """A loaded kernel, and the most that a launch of it may ask for."""

    program: program.Program
    max_threads: int
    max_shared_bytes: int
    waits_first: bool  # for the kernel ahead, before it touches memory

    def check(self, grid: Extent, block: Extent, shared_bytes: int, starts_early: bool) -> None:
        name = self.program.description.name
        if starts_early and not self.waits_first:
            raise CudaError(f"{name} may start early, but does not wait for the kernel ahead before it touches memory")
        if min(grid) < 1 or grid[0] > _MAX_GRID[0] or max(grid[1:]) > _MAX_GRID[1]:
            raise CudaError(f"cannot launch {name} with a grid of {grid}: the limits are 1 and {_MAX_GRID}")
        if not 0 < math.prod(block) <= self.max_threads or block[2] > _MAX_BLOCK[2]:
            raise CudaError(
                f"cannot launch {name} with a block of {block}: "
                f"it takes from 1 to {self.max_threads} threads, within {_MAX_BLOCK}"
            )
        if shared_bytes > self.max_shared_bytes:
            raise CudaError(
                f"cannot launch {name} with {shared_bytes} bytes of dynamic shared memory: "
                f"it was loaded for {self.max_shared_bytes}"
            )


def load(binary: Binary, shared_bytes: int, card: Properties) -> Function:
    loaded = program.load(binary.ptx, binary.name)
    kernel, refusal = loaded.description, f"cannot load {binary.name} on {card.name}"
    architecture, is_specific = 10 * card.major + card.minor, f".target sm_{kernel.target}a" in binary.ptx
    if kernel.target > architecture or (is_specific and kernel.target != architecture):
        raise CudaError(f"{refusal}: it is compiled for sm_{kernel.target}{'a' * is_specific}")
    if 8 * kernel.parameters > _MAX_PARAMETER_BYTES:
        raise CudaError(f"{refusal}: its {kernel.parameters} parameters exceed {_MAX_PARAMETER_BYTES} bytes")
    room = card.shared_memory_per_block_optin
    if kernel.static_shared > _MAX_STATIC_SHARED or not 0 <= shared_bytes <= room - kernel.static_shared:
        raise CudaError(
            f"{refusal}: it asks for {kernel.static_shared} static and {shared_bytes} dynamic bytes of shared memory, "
            f"and the limits are {_MAX_STATIC_SHARED} static and {room} in all"
        )
    max_threads = kernel.max_threads
    if used := re.search(r"[Uu]sed ([1-9]\d*) registers", binary.report):
        per_warp = 256 * -(-int(used[1]) // 8)  # they are handed out in units of 256
        max_threads = min(max_threads, 32 * (_REGISTERS // per_warp))
    first = next(filter(_ACCESS_OR_WAIT.match, kernel.lines), "")
    return Function(loaded, max_threads, shared_bytes, first.startswith("griddepcontrol"))
