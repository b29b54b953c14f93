"""Runs a launch: a block at a time, and within it a warp at a time from one barrier to the next.

As on the hardware, a thread that has exited holds up no barrier. Threads that wait at different ones are a fault.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.checks import fail
from minitensor_kernels.cuda.emulator.counters import end_round
from minitensor_kernels.cuda.emulator.native import State, address_of, call, longs_at, native
from minitensor_kernels.cuda.emulator.warps import load_matrices, multiply_matrices, shuffle, vote

_LAUNCH_WORDS = abi.LAUNCH.itemsize // 8
_MAIL_START = abi.STATE.fields["mail"][1]  # type: ignore[index]


@native
def _meet(s: State, first: int, count: int, waiting: int) -> int:
    """Execute each warp-wide instruction at which all its lanes have arrived, and return those lanes."""
    released = 0
    for lane in range(count):
        if (waiting & ~released) >> lane & 1:
            status, mask = s.status[first + lane], s.mail[first + lane, abi.MASK] & -1
            why, arrived, gone = status & 255, 0, -1 << count
            for other in range(count):
                arrived |= (s.status[first + other] == status and s.mail[first + other, abi.MASK] == mask) << other
                gone |= (s.status[first + other] == abi.EXIT) << other
            arrived &= waiting & mask
            if mask & ~arrived & ~(gone if why <= abi.VOTE else 0) or not arrived >> lane & 1:
                continue
            if why == abi.SYNCWARP:
                s.clock += 1
                s.warp_synced[first >> 5] = s.clock
            elif why == abi.SHUFFLE:
                shuffle(s, first, arrived)
            elif why == abi.VOTE:
                vote(s, first, arrived)
            elif why <= abi.LDMATRIX_TRANSPOSED:
                load_matrices(s, first, why == abi.LDMATRIX_TRANSPOSED)
            else:
                multiply_matrices(s, first, why)
            released |= arrived
    return released


@native
def _run_warp(s: State, first: int, count: int, arguments: int) -> None:
    """Until each lane has exited or waits at a barrier."""
    state, ready, waiting = address_of(s), 0, 0
    for lane in range(count):
        ready |= (s.status[first + lane] != abi.EXIT) << lane
    while ready and not s.fault:
        for i in range(count):
            lane = count - 1 - i if s.reverse else i
            if ready >> lane & 1:
                thread = s.thread = first + lane
                frame, mail = s.frames + thread * s.frame_bytes, state + _MAIL_START + 4 * abi.MAILBOX_WORDS * thread
                status = s.status[thread] = call(s.step, (state, frame, mail, arguments, s.status[thread] >> 8))
                if status == abi.FAULT:
                    return
                waiting |= (status & 255 > abi.BARRIER) << lane
        ready = _meet(s, first, count, waiting) if waiting else 0
        waiting &= ~ready
        if s.profiling:
            end_round(s)
    for lane in range(count):
        if waiting >> lane & 1 and not s.fault:
            s.thread = first + lane
            fail(s, abi.DIVERGED, s.mail[s.thread, abi.LINE], 0)


@native
def _run_block(s: State, threads: int, arguments: int) -> None:
    x, y, z = s.block % s.grid_x, s.block // s.grid_x % s.grid_y, s.block // (s.grid_x * s.grid_y)
    for thread in range(threads):
        frame = longs_at(s.frames + thread * s.frame_bytes)
        frame[abi.CTAID], frame[abi.CTAID + 1], frame[abi.CTAID + 2] = x, y, z
        s.status[thread], s.copies_begun[thread], s.copies_done[thread], s.groups[thread] = abi.BARRIER, 0, 0, 0
    s.started, s.block_sectors = s.clock + 1, 0
    warps, barrier = threads + 31 >> 5, abi.BARRIER
    while barrier != abi.EXIT:
        s.clock += 1
        s.synced, barrier = s.clock, abi.EXIT
        for i in range(warps):
            first = 32 * (warps - 1 - i if s.reverse else i)
            _run_warp(s, first, min(32, threads - first), arguments)
            if s.fault:
                return
        for thread in range(threads):
            if s.status[thread] != abi.EXIT:
                if barrier != abi.EXIT and s.status[thread] != barrier:
                    s.thread = thread
                    fail(s, abi.DIVERGED, s.mail[thread, abi.LINE], 0)
                    return
                barrier = s.status[thread]


@native
def _prepare_frames(s: State, threads: int) -> None:
    x = y = z = 0
    for thread in range(threads):
        frame = longs_at(s.frames + thread * s.frame_bytes)
        for i in range(s.frame_bytes >> 3):
            frame[i] = -1  # NaN, for registers and local memory that are read before they are written
        frame[abi.TID], frame[abi.TID + 1], frame[abi.TID + 2] = x, y, z
        frame[abi.NTID], frame[abi.NTID + 1], frame[abi.NTID + 2] = s.block_x, s.block_y, s.block_z
        frame[abi.NCTAID], frame[abi.NCTAID + 1], frame[abi.NCTAID + 2] = s.grid_x, s.grid_y, s.grid_z
        frame[abi.LANE_ID], frame[abi.WARP_ID], frame[abi.DYNAMIC_SHARED] = thread & 31, thread >> 5, s.dynamic_shared
        x += 1
        if x == s.block_x:
            x, y, z = (0, 0, z + 1) if y + 1 == s.block_y else (0, y + 1, z)


@native
def run_grid(s: State, launch: int, arguments: int) -> int:
    """Run the `abi.LAUNCH` at this address, and return its fault or 0."""
    for i in range(_LAUNCH_WORDS):
        longs_at(address_of(s))[i] = longs_at(launch)[i]
    s.fault = s.bytes_read = s.sectors_read = s.traced = 0
    s.round += 1
    for kind in range(len(s.conflicts)):
        s.conflicts[kind] = s.instructions[kind] = 0
    threads, blocks = s.block_x * s.block_y * s.block_z, s.grid_x * s.grid_y * s.grid_z
    _prepare_frames(s, threads)
    count = min(s.sample_blocks, blocks) if s.sample_blocks else blocks
    for i in range(count):
        n = count - 1 - i if s.reverse else i
        s.block = n if count == blocks else n * blocks // count
        _run_block(s, threads, arguments)
        if s.fault:
            break
    return s.fault


@native
def gather(values: int, pointers: int, count: int) -> int:
    """Copy a launch's arguments from where `kernelParams` points."""
    for i in range(count):
        longs_at(values)[i] = longs_at(longs_at(pointers)[i])[0]
    return count
