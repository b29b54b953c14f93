"""Every access to memory passes through here. What a kernel calls returns 0 once it has recorded a fault."""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.counters import note_global_read, note_shared_access
from minitensor_kernels.cuda.emulator.native import State, address_of, bytes_at, native, words_at
from minitensor_kernels.cuda.emulator.ordering import ATOMICS, COPIED, IN_FLIGHT, WHO_BITS, fail
from minitensor_kernels.cuda.emulator.shared import check_read, check_write, place_of

SHARED_START = abi.STATE.fields["shared"][1]  # type: ignore[index]


@native
def require(s: State, line: int, condition: int, fault: int) -> int:
    return 1 if condition else fail(s, fault, line, 0)


@native
def _global_fault(s: State, marks: int, address: int, size: int, kind: int) -> int:
    """An allocation has a mark for each of its bytes, which is 1 once that is written."""
    if kind == abi.STORE:
        for i in range(size >> 2):
            words_at(marks)[i] = 0x01010101
        for i in range(size & ~3, size):
            bytes_at(marks)[i] = 1
        return 0
    missing = 0
    for i in range(size >> 2):
        missing |= words_at(marks)[i] != 0x01010101
    for i in range(size & ~3, size):
        missing |= bytes_at(marks)[i] != 1
    if missing and not s.sample_blocks:
        return abi.UNINITIALISED
    return note_global_read(s, address, size) if s.profiling and kind == abi.LOAD else 0


@native
def _locate_shared(s: State, line: int, address: int, size: int, kind: int) -> int:
    """Ordinary instructions reach only their own block's."""
    place = place_of(s, address, size)
    if place < 0 or (s.cluster > 1 and place >> abi.BLOCK_BITS != (s.thread >> 5) // s.block_warps):
        return fail(s, abi.BOUNDS, line, address)
    if place & size - 1:
        return fail(s, abi.MISALIGNED, line, address)
    if kind < abi.STORE:
        fault = check_read(s, place, size)
    else:
        who = IN_FLIGHT if kind == abi.ASYNC_STORE else ATOMICS if kind == abi.ATOMIC else s.thread
        fault = check_write(s, place, size, kind, who)
    if s.profiling and not fault and kind != abi.ATOMIC:
        fault = note_shared_access(s, line, place, size, kind)
    return fail(s, fault, line, address) if fault else address_of(s) + SHARED_START + place


@native
def locate(s: State, line: int, address: int, size: int, alignment: int, kind: int) -> int:
    """Check an access to any but shared memory, and return its address on the host."""
    region, offset, fault = address >> abi.REGION_BITS, address & abi.OFFSET_MASK, 0
    if region == abi.LOCAL:
        base, limit = s.frames + s.thread * s.frame_bytes + abi.LOCAL_START, s.local_bytes
    elif region in (abi.CONSTANT, abi.ARGUMENT):
        base, limit = (s.constants, s.constant_bytes) if region == abi.CONSTANT else (s.arguments, s.argument_bytes)
        fault = abi.READ_ONLY if kind >= abi.STORE else 0
    else:
        row = region & abi.REGION_ROWS - 1
        base, limit = s.regions[row, 1], s.regions[row, 2]
        if region <= 0 or s.regions[row, 0] != region:
            fault = abi.FREED if region > 0 and s.regions[row, 0] == -region and offset < limit else abi.BOUNDS
        elif s.regions[row, 3] != s.gpu:
            fault = abi.FOREIGN
        elif s.starts_early and s.seen[s.thread >> 5, 4 * s.warps] < s.started:
            fault = abi.BEFORE_KERNEL_AHEAD
    if fault:
        return fail(s, fault, line, address)
    if offset + size > limit:
        return fail(s, abi.BOUNDS, line, address)
    if offset & alignment - 1:
        return fail(s, abi.MISALIGNED, line, address)
    if region > abi.ARGUMENT:
        fault = _global_fault(s, s.regions[region & abi.REGION_ROWS - 1, 4] + offset, address, size, kind)
    return fail(s, fault, line, address) if fault else base + offset


@native
def access(s: State, line: int, address: int, size: int, kind: int) -> int:
    if address >> abi.REGION_BITS == abi.SHARED:
        return _locate_shared(s, line, address, size, kind)
    return locate(s, line, address, size, size, kind)


@native
def copy_async(s: State, line: int, target: int, source: int, size: int, valid: int) -> int:
    """Copy at once, but forbid any use of the target until the copy has been waited for."""
    thread = s.thread
    if valid > size:
        return fail(s, abi.BOUNDS, line, source)
    if s.copies_begun[thread] - s.copies_done[thread] == abi.MAX_COPIES:
        return fail(s, abi.TOO_MANY_COPIES, line, target)
    written = access(s, line, target, size, abi.ASYNC_STORE)
    read = locate(s, line, source, valid, size, abi.LOAD) if valid and written else written
    if read:
        for i in range(size):
            bytes_at(written)[i] = bytes_at(read)[i] if i < valid else 0
        slot = s.copies_begun[thread] & abi.MAX_COPIES - 1
        s.copies[thread, slot, 0], s.copies[thread, slot, 1] = place_of(s, target, size), size
        s.copies[thread, slot, 2] = s.groups[thread]
        s.copies_begun[thread] += 1
    return read


@native
def await_copies(s: State, commits: int, pending: int) -> int:
    """Close a group if `commits`. Then, unless `pending` is negative, finish all but that many of the latest groups."""
    thread = s.thread
    s.groups[thread] += commits
    while pending >= 0 and s.copies_done[thread] < s.copies_begun[thread]:
        slot = s.copies_done[thread] & abi.MAX_COPIES - 1
        if s.copies[thread, slot, 2] >= s.groups[thread] - pending:
            break
        start = s.copies[thread, slot, 0]
        for i in range(start, start + s.copies[thread, slot, 1]):
            s.last_write[i] = s.clock << WHO_BITS | COPIED + thread
        s.copies_done[thread] += 1
    return 1
