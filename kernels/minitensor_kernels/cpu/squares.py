"""Transposes a square in registers. Numba's loop nests depend on this file, so it imports no other of the CPU's."""

from minitensor_kernels.emit import Value


def transposed(square: list[Value]) -> list[Value]:
    """By swapping ever larger corner blocks."""
    lanes, block = len(square), 1
    while block < lanes:
        low = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        high = [lane + lanes if lane & block else lane + block for lane in range(lanes)]
        square = [
            square[i - block].shuffle(square[i], high) if i & block else square[i].shuffle(square[i + block], low)
            for i in range(lanes)
        ]
        block *= 2
    return square
