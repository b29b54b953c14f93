"""The barriers of a block and of a cluster, and the block's pool of registers.

As on the hardware, a thread that has exited holds up no barrier that is for all threads.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.native import State, native
from minitensor_kernels.cuda.emulator.ordering import fail, join, release

_ARRIVING, _ENDED = abi.CLUSTER_CLOCKS, abi.CLUSTER_CLOCKS + 1


@native
def _open(s: State, rank: int, barrier: int) -> None:
    row = abi.BARRIER_CLOCKS + barrier
    for i in range(s.block_warps):
        if s.barrier_waiters[barrier] >> i & 1:
            warp = rank * s.block_warps + i
            join(s, warp, row)
            s.ready[warp] = s.alive[warp]
    for agent in range(s.agents):
        s.seen[row, agent] = 0
    s.barrier_arrivals[barrier] = s.barrier_waiters[barrier] = s.barrier_status[barrier] = 0


@native
def open_if_all_wait(s: State, rank: int) -> None:
    """Open the barrier that has no count of threads, if every warp of the block is at it or has exited."""
    warps, living = range(rank * s.block_warps, (rank + 1) * s.block_warps), 0
    for warp in warps:
        living += s.alive[warp] != 0
    for barrier in range(rank * abi.NAMED_BARRIERS, (rank + 1) * abi.NAMED_BARRIERS):
        if s.barrier_status[barrier] and s.barrier_arrivals[barrier] == living:
            for warp in warps:
                if not s.alive[warp]:
                    release(s, abi.BARRIER_CLOCKS + barrier, warp)
            _open(s, rank, barrier)
            if s.cluster == 1:
                s.synced = s.clock


@native
def arrive_at_barrier(s: State, thread: int, waits: bool) -> None:
    """For the thread's warp, which counts as 32 threads however many it has left."""
    warp, status, line = thread >> 5, s.status[thread], s.mail[thread, abi.LINE]
    rank, number, threads = warp // s.block_warps, s.mail[thread, abi.OPERANDS], s.mail[thread, abi.OPERANDS + 1]
    barrier, s.thread = rank * abi.NAMED_BARRIERS + number, thread
    if number >= abi.NAMED_BARRIERS or threads & 31:
        fail(s, abi.BOUNDS if number >= abi.NAMED_BARRIERS else abi.MISALIGNED, line, 0)
        return
    # Barrier 0 with no count is `__syncthreads`, which all threads must reach at one instruction.
    if number == threads == 0 and s.barrier_arrivals[barrier] and s.barrier_status[barrier] != status:
        fail(s, abi.DIVERGED, line, 0)
        return
    release(s, abi.BARRIER_CLOCKS + barrier, warp)
    s.barrier_arrivals[barrier] += 1
    s.barrier_waiters[barrier] |= waits << warp - rank * s.block_warps
    if not threads:
        s.barrier_status[barrier] = status
        open_if_all_wait(s, rank)
    elif 32 * s.barrier_arrivals[barrier] == threads:
        _open(s, rank, barrier)


@native
def arrive_in_cluster(s: State) -> int:
    s.cluster_arrivals[s.thread] += 1
    release(s, _ARRIVING, s.thread >> 5)
    return 1


@native
def has_cluster_met(s: State) -> bool:
    if s.cluster_phase < s.cluster_arrivals[s.thread]:
        for thread in range(32 * s.warps):
            if s.cluster_arrivals[thread] == s.cluster_phase and s.status[thread] != abi.EXIT:
                return False
        for warp in range(s.warps):
            if not s.alive[warp]:
                release(s, _ARRIVING, warp)
        join(s, _ENDED, _ARRIVING)
        s.cluster_phase += 1
    join(s, s.thread >> 5, _ENDED)
    return True


@native
def has_set_registers(s: State, gains: bool) -> bool:
    """A thread can gain only what others of its block have shed."""
    rank, more = (s.thread >> 5) // s.block_warps, s.mail[s.thread, abi.OPERANDS] - s.held_registers[s.thread]
    if more < 0 if gains else more > 0:
        fail(s, abi.WRONG_DIRECTION, s.mail[s.thread, abi.LINE], 0)
    if more > s.free_registers[rank]:
        return False
    s.free_registers[rank] -= more
    s.held_registers[s.thread] += more
    return True
