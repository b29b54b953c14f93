"""mbarriers. The 8 bytes of one in shared memory hold its number in the state's tables.

Each has two vector clocks: one that gathers arrivals, and one as of the end of its last phase. `ended` and
`copied` are the times of its latest end and copy, and those `_before` of the ones a phase earlier.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.checks import access
from minitensor_kernels.cuda.emulator.native import State, longs_at, native
from minitensor_kernels.cuda.emulator.ordering import fail, happened_before, join, note_use, release
from minitensor_kernels.cuda.emulator.shared import place_of


@native
def agent_of(s: State, number: int) -> int:
    return 4 * s.warps + 1 + number


@native
def init_mbarrier(s: State, line: int, address: int, arrivals: int) -> int:
    """With no arrivals, it is invalidated."""
    host = access(s, line, address, 8, abi.STORE)
    if not host:
        return 0
    place, number = place_of(s, address, 8), 0
    while number < s.mbarriers and s.mbarrier_place[number] != place:
        number += 1
    if number == abi.MAX_MBARRIERS:
        return fail(s, abi.TOO_MANY_MBARRIERS, line, address)
    s.mbarriers = max(s.mbarriers, number + 1)
    s.agents = agent_of(s, s.mbarriers)
    longs_at(host)[0] = number
    s.mbarrier_place[number], s.mbarrier_stamp[number] = place, s.last_write[place] if arrivals else -1
    s.arrivals[number] = s.missing_arrivals[number] = arrivals
    s.phase[number] = s.missing_bytes[number] = 0
    s.ended[number] = s.ended_before[number] = s.copied[number] = s.copied_before[number] = 0
    return 1


@native
def find_mbarrier(s: State, line: int, address: int) -> int:
    """Its number, or -1 after a fault."""
    place = place_of(s, address, 8)
    if place < 0:
        return fail(s, abi.BOUNDS, line, address) - 1
    number = s.shared[place] & abi.MAX_MBARRIERS - 1
    stamp = s.mbarrier_stamp[number]
    is_intact = number < s.mbarriers and s.mbarrier_place[number] == place and s.last_write[place] == stamp
    return number if is_intact and happened_before(s, stamp) else fail(s, abi.NO_MBARRIER, line, address) - 1


@native
def count_at(s: State, line: int, number: int, arrivals: int, expected_bytes: int) -> int:
    """A copy expects a negative number of bytes."""
    agent, row = agent_of(s, number), abi.MBARRIER_CLOCKS + 2 * number
    s.missing_arrivals[number] -= arrivals
    s.missing_bytes[number] += expected_bytes
    missing = s.missing_arrivals[number]
    # Copies take time on the hardware, so the phase before is over only for those who have heard so.
    may_be_early = s.copied_before[number] >= max(s.started, s.seen[s.thread >> 5, agent])
    if may_be_early or missing < 0 or (missing == 0 and s.missing_bytes[number] < 0):
        return fail(s, abi.OVERFULL_PHASE, line, 0)
    if expected_bytes < 0:
        s.copied[number] = s.clock
        note_use(s, line, s.mbarrier_place[number] >> abi.BLOCK_BITS, agent)
    if missing == s.missing_bytes[number] == 0:
        s.clock += 1
        s.seen[row, agent] = s.clock
        join(s, row + 1, row)
        s.phase[number] += 1
        s.ended[number], s.ended_before[number] = s.clock, s.ended[number]
        s.missing_arrivals[number], s.copied_before[number] = s.arrivals[number], s.copied[number]
    return 1


@native
def arrive(s: State, line: int, address: int, arrivals: int, expected_bytes: int) -> int:
    number = find_mbarrier(s, line, address)
    if number < 0:
        return 0
    warp, rank = s.thread >> 5, s.mbarrier_place[number] >> abi.BLOCK_BITS
    if rank != warp // s.block_warps:
        note_use(s, line, rank, 4 * warp)
    if arrivals:
        release(s, abi.MBARRIER_CLOCKS + 2 * number, warp)
    return count_at(s, line, number, arrivals, expected_bytes)


@native
def has_phase_ended(s: State) -> bool:
    address = abi.SHARED << abi.REGION_BITS | s.mail[s.thread, abi.OPERANDS]
    number = find_mbarrier(s, s.mail[s.thread, abi.LINE], address)
    if number < 0 or not (s.phase[number] ^ s.mail[s.thread, abi.OPERANDS + 1]) & 1:
        return False
    if s.seen[s.thread >> 5, agent_of(s, number)] < s.ended_before[number]:
        fail(s, abi.SKIPPED_PHASE, s.mail[s.thread, abi.LINE], address)
    join(s, s.thread >> 5, abi.MBARRIER_CLOCKS + 2 * number + 1)
    return True
