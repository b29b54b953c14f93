"""The instructions that a warp executes together, from its mailboxes. `first` is the warp's first thread."""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.abi import OPERANDS, RESULTS
from minitensor_kernels.cuda.emulator.checks import access
from minitensor_kernels.cuda.emulator.native import State, as_float, as_word, halves_at, native
from minitensor_kernels.cuda.emulator.ordering import fail

_A, _B, _C = OPERANDS, OPERANDS + 4, OPERANDS + 6
_TF32_BITS = 0xFFFFE000  # tensor cores ignore the rest
_HALF_TO_SINGLE_BIAS = 127 + 112 << 23  # the bits of 2.0**112


@native
def shuffle(s: State, first: int, lanes: int) -> None:
    for lane in range(32):
        if lanes >> lane & 1:
            thread = first + lane
            b, c, mode = s.mail[thread, OPERANDS + 1] & 31, s.mail[thread, OPERANDS + 2], s.mail[thread, OPERANDS + 3]
            segment = c >> 8 & 31
            limit = lane & segment | c & 31 & ~segment
            if mode == abi.UP:
                source = lane - b
            elif mode == abi.DOWN:
                source = lane + b
            elif mode == abi.BUTTERFLY:
                source = lane ^ b
            else:
                source = lane & segment | b & ~segment
            in_range = source >= limit if mode == abi.UP else source <= limit
            source = source if in_range else lane
            # What an absent lane gives is undefined, so it is NaN here.
            s.mail[thread, RESULTS] = s.mail[first + source, OPERANDS] if lanes >> source & 1 else 0xFFFFFFFF
            s.mail[thread, RESULTS + 1] = in_range


@native
def vote(s: State, first: int, lanes: int) -> None:
    ballot = 0
    for lane in range(32):
        ballot |= (s.mail[first + lane, OPERANDS] & 1) << lane & lanes
    for lane in range(32):
        if lanes >> lane & 1:
            s.mail[first + lane, RESULTS] = ballot


@native
def _deal_rows(s: State, first: int, count: int, stores: bool) -> None:
    """From `s.rows` to the lanes' registers, or back."""
    is_transposed = s.mail[first, OPERANDS + 3]
    for i in range(count):
        for lane in range(32):
            group, pair = lane >> 2, 2 * (lane & 3)
            row, column = (8 * i + pair, group) if is_transposed else (8 * i + group, pair)
            next_row, next_column = (row + 1, column) if is_transposed else (row, column + 1)
            if stores:
                word = s.mail[first + lane, OPERANDS + 4 + i]
                s.rows[row, column], s.rows[next_row, next_column] = word, word >> 16
            else:
                s.mail[first + lane, RESULTS + i] = s.rows[row, column] | s.rows[next_row, next_column] << 16


@native
def move_matrices(s: State, first: int, stores: bool) -> None:
    count, line = s.mail[first, OPERANDS + 2], s.mail[first, abi.LINE]
    if stores:
        _deal_rows(s, first, count, True)
    for row in range(8 * count):  # lane 8i + r has the address of row r of matrix i
        s.thread = first + row
        address = (s.mail[s.thread, OPERANDS + 1] & -1) << 32 | s.mail[s.thread, OPERANDS]
        if address >> abi.REGION_BITS != abi.SHARED:
            fail(s, abi.BOUNDS, line, address)
            return
        host = access(s, line, address, 16, abi.MATRIX_STORE if stores else abi.MATRIX_LOAD)
        if not host:
            return
        for column in range(8):
            if stores:
                halves_at(host)[column] = s.rows[row, column]
            else:
                s.rows[row, column] = halves_at(host)[column]
    if not stores:
        _deal_rows(s, first, count, False)


@native
def half_in(word: int, half: int, kind: int) -> float:
    raw = word >> 16 * half & 0xFFFF
    if kind == abi.MMA_BF16:
        return as_float(raw << 16)
    moved = (raw & 0x8000) << 16 | (raw & 0x7FFF) << 13
    if raw & 0x7C00 == 0x7C00:
        return as_float(moved | 0x7F800000)
    return as_float(moved) * as_float(_HALF_TO_SINGLE_BIAS)


@native
def multiply_matrices(s: State, first: int, kind: int) -> None:
    for lane in range(32):
        thread, group, place = first + lane, lane >> 2, lane & 3
        for r in range(4):
            s.d[group + 8 * (r >> 1), 2 * place + (r & 1)] = as_float(s.mail[thread, _C + r])
        if kind == abi.MMA_TF32:
            for r in range(4):
                s.a[group + 8 * (r & 1), place + 4 * (r >> 1)] = as_float(s.mail[thread, _A + r] & _TF32_BITS)
            for r in range(2):
                s.b[place + 4 * r, group] = as_float(s.mail[thread, _B + r] & _TF32_BITS)
        else:
            for half in range(2):
                k = 2 * place + half
                for r in range(4):
                    s.a[group + 8 * (r & 1), k + 8 * (r >> 1)] = half_in(s.mail[thread, _A + r], half, kind)
                for r in range(2):
                    s.b[k + 8 * r, group] = half_in(s.mail[thread, _B + r], half, kind)
    for k in range(8 if kind == abi.MMA_TF32 else 16):
        for i in range(16):
            for j in range(8):
                s.d[i, j] += s.a[i, k] * s.b[k, j]
    for lane in range(32):
        for r in range(4):
            s.mail[first + lane, RESULTS + r] = as_word(s.d[(lane >> 2) + 8 * (r >> 1), 2 * (lane & 3) + (r & 1)])
