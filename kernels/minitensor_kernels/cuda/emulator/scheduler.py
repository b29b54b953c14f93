"""Runs a launch: a cluster of blocks at a time, and within it each warp in turn until it has to wait for another.

A lane is ready, or meets other lanes at a warp-wide instruction, or polls a condition, or is held by a barrier or by
its warpgroup. When no warp can move and some thread has not exited, that is a deadlock.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.barriers import (
    arrive_at_barrier,
    has_cluster_met,
    has_set_registers,
    open_if_all_wait,
)
from minitensor_kernels.cuda.emulator.counters import end_round
from minitensor_kernels.cuda.emulator.mbarriers import has_phase_ended
from minitensor_kernels.cuda.emulator.native import State, address_of, bytes_at, call, leading_zeros, longs_at, native
from minitensor_kernels.cuda.emulator.ordering import check_departure, fail
from minitensor_kernels.cuda.emulator.warpgroups import meet_in_warpgroup
from minitensor_kernels.cuda.emulator.warps import move_matrices, multiply_matrices, shuffle, vote

_LAUNCH_WORDS = abi.LAUNCH.itemsize // 8
_MAIL_START = abi.STATE.fields["mail"][1]  # type: ignore[index]


@native
def _meet(s: State, warp: int) -> int:
    """Execute each warp-wide instruction at which all its lanes have arrived, and return those that may go on."""
    first, untried, released = 32 * warp, s.meeting[warp], 0
    while untried and not s.fault:
        lane = 63 - leading_zeros(untried)
        status, mask = s.status[first + lane], s.mail[first + lane, abi.MASK] & -1
        why, arrived = status & 255, 0
        for other in range(32):
            arrived |= (s.status[first + other] == status and s.mail[first + other, abi.MASK] == mask) << other
        arrived &= s.meeting[warp] & mask
        untried &= ~(arrived | 1 << lane)
        if mask & ~arrived & (s.alive[warp] if why <= abi.VOTE else -1) or not arrived >> lane & 1:
            continue
        s.meeting[warp] &= ~arrived
        if why <= abi.BARRIER_ARRIVAL:
            arrive_at_barrier(s, first + lane, why == abi.BARRIER)
        elif why == abi.SYNCWARP:
            s.clock += 1
            s.seen[warp, 4 * warp] = s.clock
        elif why == abi.SHUFFLE:
            shuffle(s, first, arrived)
        elif why == abi.VOTE:
            vote(s, first, arrived)
        elif why <= abi.STMATRIX:
            move_matrices(s, first, why == abi.STMATRIX)
        elif why <= abi.MMA_TF32:
            multiply_matrices(s, first, why)
        else:
            meet_in_warpgroup(s, warp)
        if abi.BARRIER < why < abi.WGMMA:
            released |= arrived
    return released


@native
def _poll(s: State, warp: int) -> int:
    """The lanes whose conditions now hold."""
    released = 0
    for lane in range(32 if s.polling[warp] else 0):
        if s.polling[warp] >> lane & 1 and not s.fault:
            s.thread = 32 * warp + lane
            why = s.status[s.thread] & 255
            if why == abi.AWAIT_PHASE:
                released |= has_phase_ended(s) << lane
            elif why == abi.AWAIT_CLUSTER:
                released |= has_cluster_met(s) << lane
            else:
                released |= has_set_registers(s, why == abi.GAIN_REGISTERS) << lane
    s.polling[warp] &= ~released
    return released


@native
def _run_lanes(s: State, warp: int, lanes: int) -> None:
    state = address_of(s)
    for i in range(32):
        lane = 31 - i if s.reverse else i
        if lanes >> lane & 1:
            thread = s.thread = 32 * warp + lane
            frame, mail = s.frames + thread * s.frame_bytes, state + _MAIL_START + 4 * abi.MAILBOX_WORDS * thread
            status = s.status[thread] = call(s.step, (state, frame, mail, s.arguments, s.status[thread] >> 8))
            if status == abi.FAULT:
                return
            if status == abi.EXIT:
                s.alive[warp] ^= 1 << lane
            elif status & 255 < abi.BARRIER:
                s.polling[warp] |= 1 << lane
            else:
                s.meeting[warp] |= 1 << lane


@native
def _run_warp(s: State, warp: int) -> bool:
    """Until each lane has exited or waits for other warps. Returns whether any ran."""
    ready = s.ready[warp] | _poll(s, warp)
    s.ready[warp], has_run = 0, ready != 0
    while ready and not s.fault:
        _run_lanes(s, warp, ready)
        ready = _meet(s, warp) | _poll(s, warp)
        if s.profiling:
            end_round(s)
    if has_run and not s.alive[warp]:
        open_if_all_wait(s, warp // s.block_warps)
    return has_run


@native
def _report_stuck(s: State) -> None:
    """Blame a thread that waits for a condition, or else one that its warp has left alone, or else any."""
    for choice in range(3):
        for warp in range(s.warps):
            lanes = s.polling[warp] if choice == 0 else s.meeting[warp] if choice == 1 else s.alive[warp]
            if lanes:
                s.thread = 32 * warp + 63 - leading_zeros(lanes & -lanes)
                fail(s, abi.DIVERGED if choice == 1 else abi.DEADLOCK, s.mail[s.thread, abi.LINE], 0)
                return


@native
def _start_block(s: State, rank: int) -> None:
    block, threads = s.block + rank, s.block_x * s.block_y * s.block_z
    x, y, z = block % s.grid_x, block // s.grid_x % s.grid_y, block // (s.grid_x * s.grid_y)
    first, cluster = rank * s.block_warps, x // s.cluster
    for i in range(s.block_warps):
        s.alive[first + i] = s.ready[first + i] = (1 << min(32, threads - 32 * i)) - 1
        s.meeting[first + i] = s.polling[first + i] = s.warps_met[first + i] = s.is_fenced[first + i] = 0
    for thread in range(32 * first, 32 * first + threads):
        frame = longs_at(s.frames + thread * s.frame_bytes)
        frame[abi.CTAID], frame[abi.CTAID + 1], frame[abi.CTAID + 2], frame[abi.CLUSTER_ID] = x, y, z, cluster
        s.status[thread], s.held_registers[thread] = abi.BARRIER, s.registers
        s.copies_begun[thread] = s.copies_done[thread] = s.groups[thread] = s.cluster_arrivals[thread] = 0
    for barrier in range(rank * abi.NAMED_BARRIERS, (rank + 1) * abi.NAMED_BARRIERS):
        s.barrier_arrivals[barrier] = s.barrier_waiters[barrier] = s.barrier_status[barrier] = 0
    s.free_registers[rank] = 0


@native
def _run_cluster(s: State) -> None:
    for rank in range(s.cluster):
        _start_block(s, rank)
    s.started = s.synced = s.clock = s.clock + 1
    s.agents, s.mbarriers, s.cluster_phase, s.block_sectors = 4 * s.warps + 1, 0, 0, 0
    has_moved = True
    while has_moved:
        has_moved = False
        for i in range(s.warps):
            has_moved |= _run_warp(s, s.warps - 1 - i if s.reverse else i)
            if s.fault:
                return
    _report_stuck(s)
    for rank in range(0 if s.fault else s.cluster):
        check_departure(s, rank)


@native
def _prepare_frames(s: State, rank: int) -> None:
    x = y = z = 0
    for own in range(32 * s.block_warps):
        thread = 32 * rank * s.block_warps + own
        s.status[thread], s.store_groups[thread], s.product_groups[thread >> 5] = abi.EXIT, 0, 0
        if z == s.block_z:  # the last warp is not full
            continue
        frame = longs_at(s.frames + thread * s.frame_bytes)
        for i in range(s.frame_bytes >> 3):
            frame[i] = -1  # NaN, for registers and local memory that are read before they are written
        frame[abi.TID], frame[abi.TID + 1], frame[abi.TID + 2] = x, y, z
        frame[abi.NTID], frame[abi.NTID + 1], frame[abi.NTID + 2] = s.block_x, s.block_y, s.block_z
        frame[abi.NCTAID], frame[abi.NCTAID + 1], frame[abi.NCTAID + 2] = s.grid_x, s.grid_y, s.grid_z
        frame[abi.LANE_ID], frame[abi.WARP_ID], frame[abi.DYNAMIC_SHARED] = own & 31, own >> 5, s.dynamic_shared
        frame[abi.RANK], frame[abi.UNFINISHED] = rank, 1 << 32
        x += 1
        if x == s.block_x:
            x, y, z = (0, 0, z + 1) if y + 1 == s.block_y else (0, y + 1, z)


@native
def run_grid(s: State, launch: int) -> int:
    """Run the `abi.LAUNCH` at this address, and return its fault or 0."""
    for i in range(_LAUNCH_WORDS):
        longs_at(address_of(s))[i] = longs_at(launch)[i]
    s.fault = s.bytes_read = s.sectors_read = s.traced = 0
    s.round += 1
    for kind in range(len(s.conflicts)):
        s.conflicts[kind] = s.instructions[kind] = 0
    s.warps, clusters = s.cluster * s.block_warps, s.grid_x * s.grid_y * s.grid_z // s.cluster
    for rank in range(s.cluster):
        _prepare_frames(s, rank)
    count = min(s.sample_blocks, clusters) if s.sample_blocks else clusters
    for i in range(count):
        n = count - 1 - i if s.reverse else i
        s.block = (n if count == clusters else n * clusters // count) * s.cluster
        _run_cluster(s)
        if s.fault:
            break
    return s.fault


@native
def gather(values: int, pointers: int, layout: int, count: int) -> int:
    """Copy a launch's arguments from where `kernelParams` points. The layout is an offset and a size for each."""
    for i in range(count):
        target, source = bytes_at(values + longs_at(layout)[2 * i]), bytes_at(longs_at(pointers)[i])
        for byte in range(longs_at(layout)[2 * i + 1]):
            target[byte] = source[byte]
    return count
