"""Chooses the codes of a quantised weight, on any device.

For each group it tries the scales and zeros near those that just span its values, and keeps the pair with the least
squared error. No multiply is fused with an add, so every device chooses alike.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, or_

from minitensor_kernels.emit import Value, greatest, least, select
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.plan import Plan
from minitensor_kernels.quantized import (
    BLOCK,
    FIELD_BITS,
    GROUP,
    LINE,
    TILE,
    Cell,
    Cells,
    Quantized,
    header_of,
    unpack_row,
    unpack_tiles,
)

LIMIT = 2.0**120  # of a weight's magnitude, beyond which unpacking could overflow
_MOST = (1 << FIELD_BITS) - 1
_SPANNING_STEPS = 61  # at most, for a block's wider group. The rest are to spare for a zero that is off centre
# By the bits: how many scales to try, and how many zeros on each side of the centre.
_SEARCH = {4: (10, 3), 8: (3, 0)}
_ROUNDER = 1.5 * 2**23


def add_quantizing(plan: Plan, out: Quantized, weight: Buffer, importance: Buffer) -> None:
    """`importance`, in float32, weighs the squared errors at each place along the depth."""
    if weight.numel:
        words: list[int | Late] = [out.data.address, out.tile_bytes, weight.address, *weight.byte_strides]
        words += *weight.shape, importance.address, importance.byte_strides[0]
        scales, reach = _SEARCH[out.bits]
        grid, work = (out.blocks, out.data.shape[0] * TILE), BLOCK * scales * (2 * reach + 1)
        plan.run_cells(Cells("pack_block", (weight.dtype, out.bits), words, *grid, True, work))


def _nearest(x: Value, lowest: float, highest: float) -> Value:
    """The nearest whole number in a range."""
    return least(greatest(x, lowest), highest) + _ROUNDER - _ROUNDER  # type: ignore[arg-type]


def _search(values: Sequence[Value], importances: Sequence[Value], bits: int) -> tuple[Value, Value]:
    """The steps and the zero's field for a group, whose values are in units of a step."""
    code, top, (scales, reach) = values[0].code, (1 << bits) - 1, _SEARCH[bits]
    low, high = least(reduce(least, values), 0), greatest(reduce(greatest, values), 0)
    widest, grain = _nearest((high - low) * (1 / top) + 1.5, 1, _MOST), 2.0 ** (bits - FIELD_BITS)
    best = [code.variable(x) for x in (low * 0 + float("inf"), widest, low * 0)]
    with code.loop(0, scales) as narrowing, code.loop(-reach, reach + 1) as shift:
        steps = greatest(widest - narrowing.to("int32").to("float32"), 1)
        inverse = 1 / steps
        centre = (top - (high + low) * inverse) * (0.5 / grain)
        field = _nearest(centre + shift.to("int32").to("float32"), 0, _MOST)
        places = (x * inverse + field * grain for x in values)
        misses = (_nearest(place, 0, top) - place for place in places)
        error = reduce(add, (x * x * weight for x, weight in zip(misses, importances, strict=True))) * (steps * steps)
        is_better = error < best[0].value
        for kept, new in zip(best, (error, steps, field), strict=True):
            kept.value = select(is_better, new, kept.value)
    return best[1].value, best[2].value


def _as_bits(whole: Value) -> Value:
    """A small whole float, as uint32."""
    return (whole + _ROUNDER).bits("uint32") & 0xFF


def pack_block(cell: Cell, words: Sequence[Value], dtype: str, bits: int) -> None:
    data, tile_bytes, weight, output_step, depth_step, outputs, depth, importance, importance_step = words
    code, top, per_word = data.code, (1 << bits) - 1, 32 // bits
    header = header_of(data, tile_bytes, cell.column, cell.row, bits)
    starts = weight + least(cell.column + code.lane_numbers(cell.lanes), outputs - 1) * output_step

    def place(k: Value) -> Value:
        """Beyond the edge, the last one again."""
        return least(cell.row * BLOCK + k, depth - 1)

    def read(k: Value) -> Value:
        return code.load(starts + place(k) * depth_step, dtype, cell.lanes).to("float32")

    nothing = code.value(0, "float32").splat(cell.lanes)
    span = code.variable(nothing)
    with code.loop(0, BLOCK, GROUP) as first:
        low, high = code.variable(nothing), code.variable(nothing)
        with code.loop(first, first + GROUP) as k:
            x = read(k)
            low.value, high.value = least(low.value, x), greatest(high.value, x)
        span.value = greatest(span.value, high.value - low.value)
    exponent = ((span.value * (1 / top / _SPANNING_STEPS)).bits("uint32") >> 23) + 1
    per_unit, fields = ((254 - exponent) << 23).bits("float32"), code.variable(exponent << 24)

    with code.loop(0, BLOCK // GROUP) as group:
        values = [read(group * GROUP + k) * per_unit for k in range(GROUP)]
        importances = [
            code.load(importance + place(group * GROUP + k) * importance_step, "float32") for k in range(GROUP)
        ]
        steps, zero = _search(values, importances, bits)
        fields.value |= (_as_bits(steps) | _as_bits(zero) << FIELD_BITS) << group.to("uint32") * (2 * FIELD_BITS)
        codes = [_as_bits(_nearest(x * (1 / steps) + zero * 2.0 ** (bits - FIELD_BITS), 0, top)) for x in values]
        for line in range(bits):
            word = reduce(or_, (codes[line * per_word + at] << at * bits for at in range(per_word)))
            code.store(header + (group * bits + (line + 1)) * LINE, word)
    code.store(header, fields.value)


ROUTINES: dict[str, Callable[..., None]] = {x.__name__: x for x in (pack_block, unpack_row, unpack_tiles)}
