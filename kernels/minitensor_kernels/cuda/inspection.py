"""What can be told of a kernel's speed from its code alone."""

import re
from typing import NamedTuple

from minitensor_kernels.cuda.driver import Binary
from minitensor_kernels.layout import ceil_div, round_up

_SCHEDULERS, _REGISTERS_OF_A_LANE = 4, 512  # in a multiprocessor, and in one of its schedulers
_RESERVED_SHARED_BYTES = 1024  # for each block


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    spilled_bytes: int


def resources(binary: Binary) -> Resources:
    patterns = r"[Uu]sed (\d+) registers", r"(\d+) bytes stack", r"(\d+) bytes spill"
    return Resources(*(max(map(int, re.findall(pattern, binary.report))) for pattern in patterns))


def resident_blocks(binary: Binary, threads: int, shared_bytes: int, most_shared_bytes: int) -> int:
    """How many blocks a multiprocessor has the registers and the shared memory for, if one block may have so much."""
    warps = _SCHEDULERS * (_REGISTERS_OF_A_LANE // round_up(resources(binary).registers, 8))
    by_shared = (most_shared_bytes + _RESERVED_SHARED_BYTES) // (round_up(shared_bytes, 128) + _RESERVED_SHARED_BYTES)
    return min(warps // ceil_div(threads, 32), by_shared)


def flaws(binary: Binary) -> list[str]:
    """What a kernel on a float32 or half-precision training step must not have."""
    used = resources(binary)
    found = {
        "spills": used.spilled_bytes,
        "stack": used.stack_bytes or ".local" in binary.ptx,
        "float64": ".f64" in binary.ptx,
        "64-bit division": re.search(r"\b(div|rem)\.[su]64", binary.ptx),
        "floating-point atomics": re.search(r"\b(atom|red)\.\S*f(16|32|64)", binary.ptx),
    }
    # These say that it serialised wgmma, added a wait or a fence of its own, or ignored setmaxnreg.
    notes = sorted(set(re.findall(r"\bC75\d\d\b", binary.report)))
    return [name for name, present in found.items() if present] + [f"ptxas's note {note}" for note in notes]
