"""Resizing along some axes, on any device: each output is a weighted sum of a window of inputs.

A small kernel first fills a table for each axis. A record holds a window's first input and its length, as int32, and
then its weights. Both ends of the windows only ever rise. A gradient is the same sum, with the tables transposed.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.dtypes import ITEMSIZE, is_float, widened
from minitensor_kernels.emit import Code, Value, greatest, least, select
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.operands import Loop

_REACHES = {"linear": 1, "cubic": 2, "lanczos": 3}  # in pixels, to each side
_MOST_FRACTION_BITS = 22  # so that a sum of weighted bytes fits in int32
_WEIGHTS = 8  # where they start in a record


class Filter(NamedTuple):
    name: str  # "nearest", "nearest-exact", "area", "linear", "cubic" or "lanczos"
    align_corners: bool = False
    antialias: bool = False
    fixed_point: bool = False  # for bytes, which are then rounded after each axis


class Table(NamedTuple):
    address: Late
    pitch: int
    outputs: int
    inputs: int
    capacity: int  # of a window
    step: float  # from one window to the next, in inputs

    def span(self, outputs: int) -> int:
        """The most inputs that so many neighbouring outputs read."""
        return min(math.ceil(outputs * self.step) + self.capacity + _slack(self.inputs), self.inputs)

    @property
    def end(self) -> Late:
        """The word after the records, where a table in fixed point has its number of fraction bits."""
        return self.address + self.outputs * self.pitch


class Resampling(NamedTuple):
    """`x` lies as [planes][axes][channels], with no gaps within the last axis. `out` has none at all."""

    out: Buffer
    x: Buffer
    planes: list[Loop]  # with x's steps alone
    axes: list[tuple[Table, int]]  # each with x's step
    channels: int
    dtype: str | None  # of the weights and the sums, or None if each output is a copy of one input


def _slack(size: int) -> int:
    """How far the rounding of a place to float32 can move a window."""
    return 2 + (size >> 20)


class Resampler:
    """Describes a resampling to a device, which gives the two kinds of launch."""

    def __init__(
        self,
        plan: Any,
        add_records: Callable[[Any, str, tuple[object, ...], list[int | Late], int], None],
        add_job: Callable[[Any, Resampling], None],
    ) -> None:
        self._plan, self._add_records, self._add_job = plan, partial(add_records, plan), partial(add_job, plan)

    def _room(self, dtype: str, outputs: int, inputs: int, capacity: int, step: float) -> Table:
        capacity = min(capacity, inputs)
        pitch = layout.round_up(_WEIGHTS + (capacity + (dtype == "float64")) * ITEMSIZE[dtype], 8)
        return Table(
            self._plan.temporary("uint8", [outputs * pitch + 8]).address, pitch, outputs, inputs, capacity, step
        )

    def _table(self, old: int, new: int, step: float, how: Filter, dtype: str, is_transposed: bool) -> Table:
        if how.name in _REACHES:
            width = 2 * _REACHES[how.name]
            width = math.ceil(width * max(step, 1)) + _slack(old) if how.antialias else width
        else:
            width = math.ceil(step) + 1 if how.name == "area" else 1
        kind = "float64" if how.fixed_point else dtype
        table = self._room(kind, new, old, width, step)
        words: list[int | Late] = [table.address, table.pitch, new, old, table.capacity]
        self._add_records("weigh", (tuple(how), kind), [*words, *struct.unpack("q", struct.pack("d", step))], new)
        if how.fixed_point:
            rounded = self._room("int32", new, old, width, step)
            self._add_records("count_bits", (), [*words, rounded.end], 1)
            self._add_records("round_weights", (), [*words, rounded.address, rounded.pitch, rounded.end], new)
            return rounded
        if is_transposed:
            readers = math.ceil((width + 1) / step) + _slack(new) if step else new
            turned = self._room(dtype, old, new, readers, 1 / step if step else new)
            self._add_records("transpose", (dtype,), [*words, turned.address, turned.pitch, turned.capacity], old)
            return turned
        return table

    def resample(self, out: Buffer, x: Buffer, steps: Sequence[float | None], how: Filter, is_transposed: bool) -> None:
        """Along the last dimensions, of which those with no step stay as they are."""
        steps_at = {dim: step for dim, step in enumerate(steps, len(x.shape) - len(steps)) if step is not None}
        if not steps_at or not out.numel:
            self._plan.map({out: x})
            return
        order = layout.memory_order(out.strides)
        if how.fixed_point and len(steps_at) > 1:
            wide = self._plan.temporary(x.dtype, [*x.shape[:-1], out.shape[-1]], order)
            self.resample(wide, x, steps[-1:], how, False)
            self.resample(out, wide, [*steps[:-1], None], how, False)
            return
        dims = range(min(steps_at), max(steps_at) + 1)
        # Ties in the order are dimensions of size 1, which may lie anywhere.
        outer = [
            dim for dim in order if dim not in dims and out.strides[dim] >= out.strides[dims[0]] * out.shape[dims[0]]
        ]
        inner = [dim for dim in order if dim not in dims and dim not in outer]
        row = layout.coalesce(x.shape, [x.strides], [dims[-1], *inner])
        if row and row != [(row[0][0], (1,))]:
            x = self._plan.dense(x, [*outer, *dims, *inner])
        dtype = "int32" if how.fixed_point else widened(x.dtype) if is_float(x.dtype) else "float32"
        axes = []
        for dim in dims:
            old, new = (out.shape[dim], x.shape[dim]) if is_transposed else (x.shape[dim], out.shape[dim])
            along = how if dim in steps_at else Filter("nearest-exact")
            axes.append((self._table(old, new, steps_at.get(dim, 1), along, dtype, is_transposed), x.byte_strides[dim]))
        planes, channels = layout.coalesce(x.shape, [x.byte_strides], outer), math.prod(x.shape[dim] for dim in inner)
        only_copies = how.name.startswith("nearest") and not is_transposed
        self._add_job(Resampling(out, x, planes, axes, channels, None if only_copies else dtype))


# What fills one record of a table. Each takes the code, the record's number, its words, and its variant.


def window_of(record: Value) -> tuple[Value, Value]:
    first, count = (record.code.load(record + offset, "int32").to("int64") for offset in (0, 4))
    return first, count


def _set_window(record: Value, first: Value, count: Value) -> None:
    record.code.store(record, first.to("int32"))
    record.code.store(record + 4, count.to("int32"))


def _cell(record: Value, tap: Value | int, dtype: str) -> Value:
    return record + _WEIGHTS + tap * ITEMSIZE[dtype]


def _weight(distance: Value, how: Filter) -> Value:
    if how.name == "linear":
        return greatest(1 - distance, 0)
    if how.name == "cubic":  # Keys' kernel, which has this slope at a distance of 1
        slope, beyond = -0.5 if how.antialias else -0.75, least(distance - 2, 0)
        inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
        return select(distance < 1, inner, slope * (distance - 1) * (beyond * beyond))
    angle, sin = math.pi * distance, lambda x: distance.code.intrinsic("sin", x)
    return select(distance == 0, 1, select(distance < 3, 3 * sin(angle) * sin(angle / 3) / (angle * angle), 0))


def weigh(code: Code, number: Value, words: Sequence[Value], fields: tuple[Any, ...], dtype: str) -> None:
    how, (table, pitch, new, old, capacity, step) = Filter(*fields), words
    record, step = table + number * pitch, step.bits("float64")
    if how.name in _REACHES:
        _weigh_by_distance(record, number.to(dtype), step.to(dtype), old, capacity, how)
        return
    if how.name == "area":
        first = number * old // new
        count = ((number + 1) * old + new - 1) // new - first
    else:  # float32's rounding settles ties as in PyTorch
        place = (number.to("float32") + 0.5 * (how.name == "nearest-exact")) * step.to("float32")
        first, count = least(place.to("int64"), old - 1), code.value(1)
    _set_window(record, first, count)
    with code.loop(0, count) as tap:
        code.store(_cell(record, tap, dtype), 1 / count.to(dtype))


def _weigh_by_distance(record: Value, place: Value, step: Value, old: Value, capacity: Value, how: Filter) -> None:
    code, dtype, reach = record.code, place.dtype, _REACHES[how.name]
    centre = place * step if how.align_corners and not how.antialias else (place + 0.5) * step - 0.5
    if how.antialias:
        stretch = greatest(step, 1)
        low = code.intrinsic("floor", centre - reach * stretch).to("int64") + 1
        high = code.intrinsic("ceil", centre + reach * stretch).to("int64")
    else:
        centre = greatest(centre, 0) if how.name == "linear" else centre
        before = code.intrinsic("floor", centre)
        low = before.to("int64") + 1 - reach
        high = low + 2 * reach
    first = least(greatest(low, 0), old - 1)
    count = least(greatest(least(high, old) - first, 1), capacity)
    _set_window(record, first, count)
    total, peak = code.variable(0, dtype), code.variable(0, dtype)

    def put(cell: Value, weight: Value) -> None:
        code.store(cell, weight)
        peak.value = greatest(peak.value, weight)

    if how.antialias:  # taps beyond the edge drop out
        with code.loop(0, count) as tap:
            weight = _weight(code.intrinsic("fabs", (first + tap).to(dtype) - centre) / stretch, how)
            code.store(_cell(record, tap, dtype), weight)
            total.value += weight
        with code.loop(0, count) as tap:
            put(_cell(record, tap, dtype), code.load(_cell(record, tap, dtype), dtype) / total.value)
    else:  # they repeat it
        for turn in range(2 * reach):
            weight = _weight(code.intrinsic("fabs", before + (turn + 1 - reach) - centre), how)
            cell = least(greatest(low + turn - first, 0), count - 1)
            total.value = select((cell == low + turn - first) & (cell > 0), weight, total.value + weight)
            put(_cell(record, cell, dtype), total.value)
    if how.fixed_point:
        code.store(_cell(record, capacity, dtype), peak.value)


def count_bits(code: Code, _: Value, words: Sequence[Value]) -> None:
    """As many as keep the greatest weight within int16. That gives PyTorch's very bytes."""
    table, pitch, new, _, capacity, result = words
    peak, bits = code.variable(0, "float64"), code.variable(0)
    with code.loop(0, new) as number:
        peak.value = greatest(peak.value, code.load(_cell(table + number * pitch, capacity, "float64"), "float64"))
    with code.as_long_as(lambda: (bits.value < _MOST_FRACTION_BITS) & (2 * peak.value < 2**15 - 0.5)):
        peak.value *= 2
        bits.value += 1
    code.store(result, bits.value)


def round_weights(code: Code, number: Value, words: Sequence[Value]) -> None:
    table, pitch, _, _, _, rounded, rounded_pitch, bits = words
    record, result = table + number * pitch, rounded + number * rounded_pitch
    unit, (first, count) = (code.value(1) << code.load(bits)).to("float64"), window_of(record)
    _set_window(result, first, count)
    with code.loop(0, count) as tap:
        weight = code.load(_cell(record, tap, "float64"), "float64") * unit
        code.store(_cell(result, tap, "int32"), select(weight < 0, weight - 0.5, weight + 0.5).to("int32"))


def transpose(code: Code, number: Value, words: Sequence[Value], dtype: str) -> None:
    """The outputs that read an input are a run, whose start a bisection finds."""
    table, pitch, new, _, _, turned, turned_pitch, capacity = words
    low, high, result = code.variable(0), code.variable(new), turned + number * turned_pitch
    with code.as_long_as(lambda: low.value < high.value):
        middle = (low.value + high.value) >> 1
        first, count = window_of(table + middle * pitch)
        is_past = first + count > number
        low.value, high.value = select(is_past, low.value, middle + 1), select(is_past, middle, high.value)
    readers, most = code.variable(0), least(new - low.value, capacity)

    def reader() -> Value:
        return table + least(low.value + readers.value, new - 1) * pitch

    with code.as_long_as(lambda: (readers.value < most) & (window_of(reader())[0] <= number)):
        weight = code.load(_cell(reader(), number - window_of(reader())[0], dtype), dtype)
        code.store(_cell(result, readers.value, dtype), weight)
        readers.value += 1
    _set_window(result, low.value, readers.value)


RECORDS: dict[str, Callable[..., None]] = {x.__name__: x for x in (weigh, count_bits, round_weights, transpose)}


def blended(
    axes: Sequence[tuple[Value, Value | int]],
    source: Value,
    read: Callable[[Value], list[Value]],
    zeros: Sequence[Value] | None,
) -> list[Value]:
    """The sums over the windows of some records, each with its step. The last one's loop is the innermost.

    The sums start from `zeros`; with none, they are copies. A weight of zero leaves out even an infinite term.
    """
    if not axes:
        return read(source)
    code, ((record, step), *inner) = source.code, axes
    first, count = window_of(record)
    if zeros is None:
        return blended(inner, source + first * step, read, None)
    totals, dtype = [*map(code.variable, zeros)], zeros[0].dtype
    with code.loop(0, count) as tap:
        weight = code.load(_cell(record, tap, dtype), dtype)
        with code.when(weight != 0 if is_float(dtype) else code.value(True, "bool")):
            for total, term in zip(totals, blended(inner, source + (first + tap) * step, read, zeros), strict=True):
                total.value += weight * term
    return [total.value for total in totals]


def finished(total: Value, dtype: str, bits: Value | None) -> Value:
    """A sum as it is stored. `bits` are those of its fraction, if it is in fixed point."""
    if bits is not None:
        total = (total + ((total.code.value(1, "int32") << bits) >> 1)) >> bits
        return least(greatest(total, 0), 255).to(dtype)
    if is_float(total.dtype) and not is_float(dtype):  # the addition rounds to a whole number, in the lowest bits
        return (least(greatest(total, 0), 255) + 2.0**23).bits("int32").to(dtype)
    return total.to(dtype)
