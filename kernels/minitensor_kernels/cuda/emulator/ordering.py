"""What has happened before what, by vector clocks.

Asynchronous work is done at once, but under the name of an *agent* that no warp has heard from until it waits. So a
missing wait is caught whichever way the warps take turns. `s.seen[warp, agent]` is the time before which all that the
agent did is ordered before the warp's next instruction. Warps pass their rows on through those of barriers.

The lanes of a warp share one row. They run in turn, so a lane that arrives for all covers only those that ran first.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.native import State, native

# Warp w is agent 4w. The next stand for its writes behind a proxy fence, its bulk stores, and its warpgroup's wgmma.
# After all those come the kernel ahead, and then each mbarrier, for the copies that count at it.
FENCED, STORES, PRODUCTS = 1, 2, 3

# A stamp is `time << WHO_BITS | who`. Who is a thread, or one of these:
WHO_BITS = 13
WHO = (1 << WHO_BITS) - 1
COPIED = 32 * abi.MAX_CLUSTER_WARPS  # plus the thread whose cp.async it was
AGENT = 2 * COPIED  # plus an agent
ATOMICS, IN_FLIGHT, SOME_WARPS = range(WHO - 2, WHO + 1)


@native
def fail(s: State, fault: int, line: int, address: int) -> int:
    s.fault, s.line, s.address = fault, line, address
    return 0


@native
def join(s: State, row: int, other: int) -> None:
    for agent in range(s.agents):
        s.seen[row, agent] = max(s.seen[row, agent], s.seen[other, agent])


@native
def release(s: State, row: int, warp: int) -> None:
    """Pass on all that the warp has seen and done."""
    s.clock += 1
    join(s, row, warp)
    s.seen[row, 4 * warp] = s.clock


@native
def is_before(s: State, stamp: int, warp: int) -> bool:
    """Whether all lanes of the warp are ordered after it."""
    time, who = stamp >> WHO_BITS, stamp & WHO
    if who < AGENT:
        return time < s.synced or time < s.seen[warp, 4 * (who >> 5 & abi.MAX_CLUSTER_WARPS - 1)]
    return time < s.synced if who >= ATOMICS else time < s.started or time < s.seen[warp, who - AGENT]


@native
def happened_before(s: State, stamp: int) -> bool:
    """Before the running thread's instruction."""
    return stamp & WHO & ~COPIED == s.thread or is_before(s, stamp, s.thread >> 5)


@native
def fence_proxy(s: State) -> int:
    """One fence anywhere between a write and the asynchronous access is enough."""
    warp = s.thread >> 5
    s.clock += 1
    for other in range(s.warps):
        s.seen[warp, 4 * other + FENCED] = s.clock if other == warp else s.seen[warp, 4 * other]
    return 1


@native
def await_kernel_ahead(s: State) -> int:
    s.seen[s.thread >> 5, 4 * s.warps] = s.started
    return 1


@native
def note_use(s: State, line: int, rank: int, agent: int) -> None:
    """The agent uses this block's shared memory, which must last until the block has heard that it is done."""
    s.last_use[rank, agent], s.last_use_line[rank, agent] = s.clock, line


@native
def check_departure(s: State, rank: int) -> None:
    first = rank * s.block_warps
    for agent in range(s.agents):
        if s.last_use[rank, agent] >= s.started:
            heard = 0
            for warp in range(first, first + s.block_warps):
                heard = max(heard, s.seen[warp, agent])
            if heard <= s.last_use[rank, agent]:
                s.thread = 32 * first
                fail(s, abi.LEFT_EARLY, s.last_use_line[rank, agent], 0)
