"""The host's side of the runtime: its state, and the running of one launch."""

import ctypes
import functools
import math
import re
import struct
import threading
from array import array
from collections import defaultdict
from typing import NamedTuple

from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.memory import DeviceMemory, PinnedMemory, zeros
from minitensor_kernels.cuda.emulator.program import Program, runtime_functions
from minitensor_kernels.cuda.emulator.streams import Event

Extent = tuple[int, int, int]

_LAUNCH = struct.Struct(f"{abi.LAUNCH.itemsize // 8}q")
_SPACE_NAMES = {abi.SHARED: "shared", abi.LOCAL: "local", abi.CONSTANT: "constant", abi.ARGUMENT: "parameter"}


class Launch(NamedTuple):
    program: Program
    grid: Extent
    block: Extent
    shared_bytes: int
    arguments: "array[int]"
    registers: int  # of each thread, at the start
    starts_early: bool
    gpu: int
    profiling: bool
    sample_blocks: int

    @property
    def block_warps(self) -> int:
        return -(-math.prod(self.block) // 32)


class LaunchProfile(NamedTuple):
    """What the blocks that ran did. The dictionaries are by the instructions of `abi.ACCESS_NAMES`."""

    name: str
    grid: int  # blocks, whether or not they ran
    block: int  # threads
    shared_bytes: int  # static and dynamic
    shared_instructions: dict[str, int]  # counted once for a warp
    bank_conflicts: dict[str, int]  # the passes that those took beyond the fewest possible
    bytes_read: int  # the distinct global bytes that a block read, summed over blocks
    bytes_fetched: int  # and the bytes of the distinct 32-byte sectors that they lie in

    @property
    def load_efficiency(self) -> float:
        return self.bytes_read / self.bytes_fetched if self.bytes_fetched else 1.0


class Machine:
    """What the GPUs of one driver share. It runs one thing at a time, under `lock`."""

    def __init__(self, reverse: bool) -> None:
        self.lock = threading.RLock()
        self._reverse = reverse
        state = zeros(abi.STATE.itemsize)
        self._state, self._state_address = state.view(abi.STATE)[0], state.ctypes.data
        self._frames = array("q")
        self.device_memory = DeviceMemory(self._state["regions"])
        self.pinned_memory = PinnedMemory()
        self.events: dict[int, Event] = {}

    def copy_arguments(self, pointers: int, program: Program) -> "array[int]":
        size, layout = program.description.argument_bytes, program.parameters
        values = array("q", bytes(size + -size % 8))
        _runtime().gather(values.buffer_info()[0], pointers, layout.buffer_info()[0], len(layout) // 2)
        return values

    def run(self, launch: Launch) -> None:
        program, kernel = launch.program, launch.program.description
        if (words := 32 * kernel.cluster * launch.block_warps * kernel.frame_bytes // 8) > len(self._frames):
            self._frames = array("q", bytes(8 * words))
        packed = _LAUNCH.pack(
            *(program.step, kernel.frame_bytes, kernel.local_bytes),
            *(ctypes.addressof(program.constants), len(kernel.constants) // 2),
            *(launch.arguments.buffer_info()[0], kernel.argument_bytes),
            *(kernel.static_shared, launch.shared_bytes, *launch.grid, *launch.block),
            *(kernel.cluster, launch.block_warps, launch.registers, launch.starts_early),
            *(launch.gpu, self._reverse, launch.profiling, launch.sample_blocks, self._frames.buffer_info()[0]),
        )
        if _runtime().run_grid(self._state_address, packed):
            raise CudaError(self._describe_fault(launch))

    def profile(self, launch: Launch) -> LaunchProfile:
        """Of the launch that has just run."""
        state, kernel = self._state, launch.program.description
        return LaunchProfile(
            kernel.name,
            math.prod(launch.grid),
            math.prod(launch.block),
            kernel.static_shared + launch.shared_bytes,
            dict(zip(abi.ACCESS_NAMES, state["instructions"].tolist(), strict=True)),
            dict(zip(abi.ACCESS_NAMES, state["conflicts"].tolist(), strict=True)),
            int(state["bytes_read"]),
            32 * int(state["sectors_read"]),
        )

    def _describe_fault(self, launch: Launch) -> str:
        state, kernel = self._state, launch.program.description
        rank, thread = divmod(state["thread"], 32 * launch.block_warps)
        text = (
            f"{abi.FAULTS[state['fault']]} in kernel {kernel.name}, block {state['block'] + rank}, "
            f"thread {thread}, at `{_shortened(kernel.lines[state['line']])}`"
        )
        if state["fault"] == abi.DEADLOCK:
            return f"{text}: {self._describe_waits(launch)}"
        address = int(state["address"]) % (1 << 64)
        if space := _SPACE_NAMES.get(address >> abi.REGION_BITS):
            offset = address & abi.OFFSET_MASK
            if space == "shared" and offset >> abi.RANK_SHIFT < kernel.cluster:
                offset %= 1 << abi.RANK_SHIFT
            return f"{text}: byte {offset} of {space} memory"
        if address or state["fault"] == abi.BOUNDS:
            return f"{text}: address {self.device_memory.describe(address)}"
        return text

    def _describe_waits(self, launch: Launch) -> str:
        """Where the warps of the stuck cluster stand."""
        state, places = self._state, defaultdict[str, set[int]](set)
        for thread in range(32 * state["warps"]):
            if why := state["status"][thread] & 255:
                _, line, address, parity, *_ = state["mail"][thread]
                detail = f" (byte {address % (1 << abi.RANK_SHIFT)}, parity {parity})" * int(why == abi.AWAIT_PHASE)
                places[f"`{_shortened(launch.program.description.lines[line])}`{detail}"].add(thread >> 5)
        return "; ".join(f"warps {sorted(warps)} wait at {place}" for place, warps in places.items())


def _shortened(line: str) -> str:
    return re.sub(r"\{([^,{}]+), ?[^{}]{80,}\}", r"{\1, ...}", line)


class _Runtime:
    def __init__(self) -> None:
        addresses, long, pointer = runtime_functions(), ctypes.c_int64, ctypes.c_void_p
        self.run_grid = ctypes.CFUNCTYPE(long, pointer, ctypes.c_char_p)(addresses["run_grid"])
        self.gather = ctypes.PYFUNCTYPE(long, pointer, pointer, pointer, long)(addresses["gather"])


_runtime = functools.cache(_Runtime)
