"""Finds races in shared memory. A *place* is a byte's index in the shared memory of the whole cluster.

Each byte has a stamp of its last write, and of its last ordinary read. Where several warps may be reading, `read_times`
says when each last read the word. wgmma and bulk stores read chunks of 16 bytes, and have a table of their own.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.native import State, leading_zeros, native
from minitensor_kernels.cuda.emulator.ordering import (
    AGENT,
    ATOMICS,
    COPIED,
    FENCED,
    IN_FLIGHT,
    SOME_WARPS,
    STORES,
    WHO,
    WHO_BITS,
    happened_before,
    is_before,
)

_POSITIVE = 0xFFFFFF  # a mask that spares Numba's test for a negative index


@native
def place_of(s: State, address: int, size: int) -> int:
    """Negative unless these bytes are shared memory of the cluster."""
    rank, offset = (address & abi.OFFSET_MASK) >> abi.RANK_SHIFT, address & (1 << abi.RANK_SHIFT) - 1
    is_inside = rank < s.cluster and offset + size <= s.static_shared + s.dynamic_shared
    return rank << abi.BLOCK_BITS | offset if is_inside and address >> abi.REGION_BITS == abi.SHARED else -1


@native
def _unordered_write(stamp: int) -> int:
    who = stamp & WHO
    return abi.EARLY if who == IN_FLIGHT else abi.STILL_COPYING if AGENT <= who < ATOMICS else abi.RACE


@native
def _async_fault(s: State, write: int, warp: int) -> int:
    """Whether wgmma or a bulk copy of this warp may follow the write. As in Triton, cp.async needs no proxy fence."""
    who = write & WHO
    if who < COPIED:
        if write >> WHO_BITS < s.seen[warp, 4 * (who >> 5) + FENCED]:
            return 0
        return abi.NO_PROXY_FENCE if who >> 5 == warp or is_before(s, write, warp) else abi.RACE
    return 0 if who != IN_FLIGHT and is_before(s, write, warp) else _unordered_write(write)


@native
def _is_read_by_other_warps(s: State, place: int, size: int) -> bool:
    warp, first = s.thread >> 5, (place >> abi.BLOCK_BITS) * s.block_warps
    for reader in range(s.block_warps):
        if first + reader != warp:
            latest = 0
            for word in range(place >> 2, place + size + 3 >> 2):
                latest = max(latest, s.read_times[reader, word & _POSITIVE])
            if latest >= max(s.synced, s.seen[warp, 4 * (first + reader)]):
                return True
    return False


@native
def _is_read_asynchronously(s: State, place: int, size: int) -> bool:
    """Reader 2w is the bulk stores of the block's warp w, and 2w + 1 its wgmma."""
    for chunk in range(place >> 4, place + size + 15 >> 4):
        while s.async_readers[chunk]:
            reader = 63 - leading_zeros(s.async_readers[chunk])
            agent = 4 * ((place >> abi.BLOCK_BITS) * s.block_warps + (reader >> 1)) + STORES + (reader & 1)
            if s.async_read_times[reader, chunk] >= max(s.started, s.seen[s.thread >> 5, agent]):
                return True
            s.async_readers[chunk] ^= 1 << reader
    return False


@native
def check_write(s: State, place: int, size: int, kind: int, who: int) -> int:
    """Returns a fault, or 0."""
    write = read = -1
    stamp, had_many_readers = s.clock << WHO_BITS | who, False
    for byte in range(place, place + size):
        i = byte & _POSITIVE
        if s.last_write[i] != write or s.last_read[i] != read:  # neighbours mostly share a history
            write, read = s.last_write[i], s.last_read[i]
            if write >> WHO_BITS < s.started:
                if kind == abi.ATOMIC and not s.sample_blocks:
                    return abi.UNINITIALISED
            elif kind == abi.BULK_STORE:
                fault = _async_fault(s, write, s.thread >> 5)
                if fault:
                    return fault
            elif write & WHO == IN_FLIGHT or not (happened_before(s, write) or write & WHO == who == ATOMICS):
                return _unordered_write(write)
            if not happened_before(s, read):
                if read & WHO != SOME_WARPS:
                    return abi.RACE
                had_many_readers = True
        s.last_write[i], s.last_read[i] = stamp, 0
    if had_many_readers and _is_read_by_other_warps(s, place, size):
        return abi.RACE
    return abi.STILL_READING if _is_read_asynchronously(s, place, size) else 0


@native
def check_read(s: State, place: int, size: int) -> int:
    """Returns a fault, or 0."""
    now, warp = s.clock << WHO_BITS, s.thread >> 5
    write = read = stamp = -1
    for byte in range(place, place + size):
        i = byte & _POSITIVE
        if s.last_write[i] != write or s.last_read[i] != read:
            write, read, stamp = s.last_write[i], s.last_read[i], now | s.thread
            if write >> WHO_BITS < s.started:
                if not s.sample_blocks:
                    return abi.UNINITIALISED
            elif write & WHO == IN_FLIGHT or not happened_before(s, write):
                return _unordered_write(write)
            if not happened_before(s, read):
                within_warp = (read & WHO) >> 5 == warp or read & WHO == AGENT + 4 * warp
                stamp = now | (AGENT + 4 * warp if within_warp else SOME_WARPS)
        s.last_read[i] = stamp
    reader = warp - (place >> abi.BLOCK_BITS) * s.block_warps
    for word in range(place >> 2, place + size + 3 >> 2):
        s.read_times[reader & 31, word & _POSITIVE] = s.clock
    return 0


@native
def check_async_read(s: State, place: int, agent: int, warps: int) -> int:
    """Of one chunk, for the agent's warp and those that follow it. Returns a fault, or 0."""
    write, first = -1, agent >> 2
    for byte in range(place, place + 16):
        if s.last_write[byte & _POSITIVE] != write:
            write = s.last_write[byte & _POSITIVE]
            if write >> WHO_BITS >= s.started:
                for warp in range(first, first + warps):
                    fault = _async_fault(s, write, warp)
                    if fault:
                        return fault
            elif not s.sample_blocks:
                return abi.UNINITIALISED
    reader = 2 * (first - (place >> abi.BLOCK_BITS) * s.block_warps) + (agent & 1)
    s.async_readers[place >> 4] |= 1 << reader
    s.async_read_times[reader, place >> 4] = s.clock
    return 0
