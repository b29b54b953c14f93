"""Hopper's wgmma. Each of its four warps needs only its own rows of the left matrix, so they need not meet."""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.abi import OPERANDS, SUMS
from minitensor_kernels.cuda.emulator.checks import access, fail
from minitensor_kernels.cuda.emulator.native import State, as_float, as_word, halves_at, native
from minitensor_kernels.cuda.emulator.warps import half_in

_LEFT, _RIGHT, _COLUMNS, _KIND = OPERANDS, OPERANDS + 3, OPERANDS + 6, OPERANDS + 7
_FIELD = 0x3FFF  # a descriptor's address and steps, which count 16 bytes
_SWIZZLED_BY_128_BYTES = 1 << 30  # the rest of its upper word


@native
def _read_matrix(s: State, first: int, operand: int, top: int, count: int, place: int) -> bool:
    """Some rows or columns, by 16 of depth, to `s.sides[:, place:]`. The operand is a descriptor and a flag."""
    low, high, is_transposed = s.mail[first, operand], s.mail[first, operand + 1], s.mail[first, operand + 2]
    start, strip_step, group_step = (low & _FIELD) << 4, (low >> 16 & _FIELD) << 4, (high & _FIELD) << 4
    line, kind = s.mail[first, abi.LINE], s.mail[first, _KIND]
    if high & ~_FIELD != _SWIZZLED_BY_128_BYTES:
        fail(s, abi.UNKNOWN_LAYOUT, line, 0)
        return False
    for chunk in range(2 * count):
        if is_transposed:
            side, depth = top + (chunk >> 4 << 3), chunk & 15
            offset = start + (side >> 6) * strip_step + (side & 63) * 2 + (depth >> 3) * group_step + (depth & 7) * 128
        else:
            side, depth = top + (chunk >> 1), (chunk & 1) * 8
            offset = start + (side >> 3) * group_step + (side & 7) * 128 + depth * 2
        host = access(s, line, abi.SHARED << abi.REGION_BITS | offset ^ (offset >> 7 & 7) << 4, 16, abi.MATRIX_LOAD)
        if not host:
            return False
        for i in range(8):
            across, deeper = (i, 0) if is_transposed else (0, i)
            s.sides[depth + deeper, place + side - top + across] = half_in(halves_at(host)[i], 0, kind)
    return True


@native
def multiply_in_group(s: State, first: int) -> None:
    s.thread, columns = first, s.mail[first, _COLUMNS]
    if not (
        _read_matrix(s, first, _LEFT, (first >> 5 & 3) * 16, 16, 0) and _read_matrix(s, first, _RIGHT, 0, columns, 16)
    ):
        return
    for lane in range(32):
        for r in range(columns >> 1):
            row, column = (lane >> 2) + 4 * (r & 2), 16 + 8 * (r >> 2) + 2 * (lane & 3) + (r & 1)
            total = as_float(s.mail[first + lane, SUMS + r])
            for k in range(16):
                total += s.sides[k, row] * s.sides[k, column]
            s.mail[first + lane, SUMS + r] = as_word(total)
    s.multiplying = 1
