"""wgmma, which four warps execute together. `first` is their first thread.

A product is made at once, in the threads' frames. A register has 64 bits there, and the upper half of each that wgmma
holds gets the number of the product's group. Translated code refuses to use it until that group has been waited for.
"""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.abi import OPERANDS
from minitensor_kernels.cuda.emulator.bulk import swizzled
from minitensor_kernels.cuda.emulator.checks import SHARED_START
from minitensor_kernels.cuda.emulator.native import (
    State,
    address_of,
    as_float,
    as_word,
    halves_at,
    longs_at,
    native,
    words_at,
)
from minitensor_kernels.cuda.emulator.ordering import PRODUCTS, fail, note_use
from minitensor_kernels.cuda.emulator.shared import check_async_read
from minitensor_kernels.cuda.emulator.warps import half_in

# The mailbox has two descriptors, `scale-d`, and where the instruction's constants lie in constant memory.
_DESCRIPTORS, _ACCUMULATES, _CONSTANTS = OPERANDS, OPERANDS + 4, OPERANDS + 5
# Those end with the frame offsets of the sums' registers, and then of the left operand's, if it has any.
_COLUMNS, _KIND, _TRANSPOSED, _LEFT_IN_REGISTERS, _OFFSETS = 0, 1, 2, 4, 5
_FIELD = 0x3FFF  # a descriptor's address and steps, which count 16 bytes
_BASE_OFFSET = 7 << 17  # of its upper word


@native
def _read_matrix(s: State, first: int, side: int, count: int, is_transposed: int, kind: int) -> int:
    """`count` rows or columns, by 16 of depth, to `s.sides[side]`. Returns a fault, or 0."""
    word = _DESCRIPTORS + 2 * side
    low, high = s.mail[first, word] & -1, s.mail[first, word + 1] & -1
    for thread in range(first, first + 128):
        if s.mail[thread, word] != low or s.mail[thread, word + 1] != high or high & _BASE_OFFSET or not high >> 30:
            return abi.BAD_DESCRIPTOR
    start, strip_step, group_step = (low & _FIELD) << 4, (low >> 16 & _FIELD) << 4, (high & _FIELD) << 4
    span_bits, block = 8 - (high >> 30), (first >> 5) // s.block_warps << abi.BLOCK_BITS
    span = 1 << span_bits
    for chunk in range(2 * count):
        if is_transposed:
            across, depth = chunk >> 4 << 3, chunk & 15
            offset = (2 * across >> span_bits) * strip_step + (2 * across & span - 1)
            offset += (depth >> 3) * group_step + (depth & 7) * span
        else:
            across, depth = chunk >> 1, (chunk & 1) * 8
            offset = (across >> 3) * group_step + (across & 7) * span + depth * 2
        offset = swizzled(start + offset, span)
        if offset + 16 > s.static_shared + s.dynamic_shared:
            return abi.BOUNDS
        fault = check_async_read(s, block | offset, 4 * (first >> 5) + PRODUCTS, 4)
        if fault:
            return fault
        halves = halves_at(address_of(s) + SHARED_START + (block | offset))
        if is_transposed:
            for i in range(8):
                s.sides[side, depth, across + i & 255] = half_in(halves[i], 0, kind)
        else:
            for i in range(8):
                s.sides[side, depth + i & 15, across & 255] = half_in(halves[i], 0, kind)
    return 0


@native
def _read_left_registers(s: State, first: int, offsets: int, kind: int, tag: int) -> None:
    for thread in range(128):
        frame, row = s.frames + (first + thread) * s.frame_bytes, (thread >> 5) * 16 + (thread >> 2 & 7)
        for r in range(4):
            register = longs_at(frame + words_at(offsets)[r])
            for half in range(2):
                depth = 8 * (r >> 1) + 2 * (thread & 3) + half
                s.sides[0, depth, row + 8 * (r & 1)] = half_in(register[0], half, kind)
            register[0] = register[0] & 0xFFFFFFFF | tag


@native
def _accumulate(s: State, first: int, offsets: int, columns: int, tag: int) -> None:
    """In the order of mma.sync, so that the two give the same bits."""
    for thread in range(128):
        frame, row = s.frames + (first + thread) * s.frame_bytes, (thread >> 5) * 16 + (thread >> 2 & 7)
        kept = -1 if s.mail[first + thread, _ACCUMULATES] else 0
        for r in range(columns >> 1):
            total = as_float(longs_at(frame + words_at(offsets)[r])[0] & kept)
            s.sums[row + 4 * (r & 2), 8 * (r >> 2) + 2 * (thread & 3) + (r & 1) & 255] = total
    for row in range(64):
        for k in range(16):
            left = s.sides[0, k, row]
            for column in range(columns):
                s.sums[row, column] += left * s.sides[1, k, column]
    for thread in range(128):
        frame, row = s.frames + (first + thread) * s.frame_bytes, (thread >> 5) * 16 + (thread >> 2 & 7)
        for r in range(columns >> 1):
            total = s.sums[row + 4 * (r & 2), 8 * (r >> 2) + 2 * (thread & 3) + (r & 1) & 255]
            longs_at(frame + words_at(offsets)[r])[0] = as_word(total) | tag


@native
def _needs_fence(s: State, first: int, offsets: int, count: int) -> bool:
    """Only sums that go straight from one product to the next may do without."""
    needs = not s.mail[first, _ACCUMULATES]
    for r in range(count):
        needs |= longs_at(s.frames + first * s.frame_bytes + words_at(offsets)[r])[0] >> 32 <= 0
    return needs


@native
def _multiply(s: State, first: int) -> int:
    """Returns a fault, or 0."""
    warp, start = first >> 5, s.constants + s.mail[first, _CONSTANTS]
    constants, offsets, tag = words_at(start), start + 4 * _OFFSETS, s.product_groups[warp] + 1 << 32
    columns, kind, in_registers = constants[_COLUMNS], constants[_KIND], constants[_LEFT_IN_REGISTERS]
    if not s.is_fenced[warp] and _needs_fence(s, first, offsets, (columns >> 1) + 4 * in_registers):
        return abi.NO_WGMMA_FENCE
    if in_registers:
        _read_left_registers(s, first, offsets + 2 * columns, kind, tag)
    for side in range(in_registers, 2):
        fault = _read_matrix(s, first, side, columns if side else 64, constants[_TRANSPOSED + side], kind)
        if fault:
            return fault
    _accumulate(s, first, offsets, columns, tag)
    note_use(s, s.mail[first, abi.LINE], warp // s.block_warps, 4 * warp + PRODUCTS)
    return 0


@native
def _finish_groups(s: State, first: int, pending: int) -> None:
    warp = first >> 5
    last, agent = s.product_groups[warp] - pending, 4 * warp + PRODUCTS
    for each in range(warp, warp + 4):
        s.seen[each, agent] = max(s.seen[each, agent], s.product_group_times[warp, last & abi.MAX_PENDING_GROUPS - 1])
    for thread in range(first, first + 128):
        frame = longs_at(s.frames + thread * s.frame_bytes)
        frame[abi.UNFINISHED] = max(frame[abi.UNFINISHED], last + 1 << 32)


@native
def meet_in_warpgroup(s: State, own: int) -> None:
    """A warp has reached a wgmma instruction. The last of the four executes it, and readies them all."""
    warp = own - (own % s.block_warps & 3)
    first, why = 32 * warp, s.status[32 * own] & 255
    s.warps_met[warp] += 1
    if s.warps_met[warp] < 4:
        return
    s.warps_met[warp], s.thread, fault = 0, first, 0
    for each in range(warp, warp + 4):
        s.ready[each] = s.alive[each]
        if s.status[32 * each] != s.status[first]:
            fault = abi.DIVERGED
    if why == abi.WGMMA:
        fault = fault or _multiply(s, first)
    elif why == abi.WGMMA_FENCE:
        s.is_fenced[warp] = 1
    elif why == abi.WGMMA_COMMIT:
        s.clock += 1
        s.product_groups[warp] += 1
        s.product_group_times[warp, s.product_groups[warp] & abi.MAX_PENDING_GROUPS - 1] = s.clock
    else:
        s.is_fenced[warp] = 0
        _finish_groups(s, first, s.mail[first, OPERANDS])
    if fault:
        fail(s, fault, s.mail[first, abi.LINE], 0)
