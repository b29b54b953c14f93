"""How the producer finds one turn of an operand for TMA: the host's description, and the kernel's use of it.

A line is a run of consecutive elements: a row of a matrix, or the channels of a pixel. The depth runs along the lines,
or across them in a *transposed* operand. Under a window, an index that runs over channels goes on through the taps, and
each tap takes whole strips. TMA fills in zeros for the rest of a strip, for padding, and past every edge.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit
from minitensor_kernels.cuda import hopper
from minitensor_kernels.cuda.arguments import Divisor, Mapped, digits
from minitensor_kernels.cuda.driver import Im2col, TensorMap
from minitensor_kernels.cuda.hopper import LINE_BYTES, STRIP, Mbarrier
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.window import Axis, Window

_MOST_CORNER, _MOST_REACH, _MOST_STRIDE = 127, 255, 8  # of an im2col map


class Operand(NamedTuple):
    tensor: Buffer  # of four dimensions
    transposed: bool
    walk: dict[str, Any]
    im2col: Im2col | None = None

    def arguments(self, size: int, blocks: int = 1) -> dict[str, Any]:
        """For tiles of `size` rows or columns, of which each of several blocks loads its share of the lines."""
        x, lines = self.tensor, (STRIP if self.transposed else size) // blocks
        strides = [stride if count > 1 else ACCESS_BYTES for count, stride in zip(x.shape, x.byte_strides, strict=True)]
        box = (STRIP, lines) if self.im2col else (STRIP, lines, 1, 1)
        layout = TensorMap(x.itemsize, x.shape[::-1], tuple(strides[-2::-1]), box, im2col=self.im2col)
        return {"map": Mapped(x.address, layout), **self.walk}


def _taps(height: int, width: int, channels: int) -> dict[str, Any]:
    strips = ceil_div(channels, STRIP)
    return {"sizes": [Divisor(width), Divisor(strips)], "last": height * width * strips - 1}


def matrices(x: Buffer, transposed: bool) -> Operand:
    """From [batch, lines, elements]. A batch of one is repeated."""
    return Operand(x.unsqueeze(0), transposed, {"batch_step": int(x.shape[0] > 1)})


def filters(x: Buffer, transposed: bool) -> Operand:
    """From [kH, kW, filters, channels]."""
    if x.shape[:2] == (1, 1):
        return matrices(x.restride(x.shape[1:], x.strides[1:]), transposed)
    return Operand(x, transposed, {"taps": _taps(x.shape[0], x.shape[1], x.shape[2 if transposed else 3])})


def _corners(axis: Axis, inputs: int, outputs: int) -> tuple[int, int]:
    """TMA only adds to a pixel, so a window that runs backwards starts from its far end."""
    lower = min((axis.size - 1) * axis.dilation, 0) - axis.padding
    return lower, lower + (outputs - 1) * axis.stride - (inputs - 1)


def can_slide(window: Window, inputs: Sequence[int], outputs: Sequence[int]) -> bool:
    """Whether an im2col map can describe the window, between images of these sizes."""
    return all(
        max(map(abs, _corners(axis, *sizes))) <= _MOST_CORNER
        and (axis.size - 1) * abs(axis.dilation) <= _MOST_REACH
        and axis.stride <= _MOST_STRIDE
        for axis, *sizes in zip(window, inputs, outputs, strict=True)
    )


def windows(x: Buffer, outputs: Sequence[int], window: Window, transposed: bool) -> Operand:
    """From [N, H, W, C]: a line is an output pixel, and its elements are its window."""
    down, along = window
    (top, bottom), (left, right) = map(_corners, window, x.shape[1:3], outputs)
    walk = {
        "taps": _taps(down.size, along.size, x.shape[3]),
        "pixels": {"sizes": [*map(Divisor, outputs)]},
        "origins": [(left, along.stride), (top, down.stride)],
        "reaches": [(max((1 - axis.size) * axis.dilation, 0), axis.dilation) for axis in (along, down)],
    }
    return Operand(x, transposed, walk, Im2col((left, top), (right, bottom), (along.stride, down.stride)))


def _scaled(lines: Sequence[Sequence[Value]], *indices: Value) -> list[Value]:
    return [start.to("int32") + index * step.to("int32") for (start, step), index in zip(lines, indices, strict=True)]


class Loader:
    """One side of the product in the kernel: `size` rows or columns, which `blocks` of a cluster load together."""

    def __init__(self, thread: Thread, given: Any, transposed: bool, size: int, blocks: int = 1) -> None:
        self._thread, self._given, self._transposed, self._size, self._blocks = thread, given, transposed, size, blocks
        rank = hopper.cluster_rank(thread) if blocks > 1 else thread.value(0, "int32")
        self._own_line = rank * ((STRIP if transposed else size) // blocks)

    def load(self, shared: Value, batch: Value, first: Value, turn: Value, barrier: Mbarrier) -> None:
        """Start loading one turn of the rows or columns from `first` on."""
        for offset in range(0, self._size, STRIP) if self._transposed else [0]:
            place = shared + (self._own_line + offset) * LINE_BYTES
            if hasattr(self._given, "pixels"):
                corner, tap = self._in_images(first + offset, turn)
            else:
                corner, tap = self._in_matrices(batch, first + offset, turn), []
            hopper.load_box(self._thread, place, self._given.map, corner, barrier, tap, self._blocks)

    def _in_matrices(self, batch: Value, across: Value, turn: Value) -> list[Value]:
        if hasattr(self._given, "taps"):
            tap_row, matrix, turn = digits(self._given.taps, turn)
        else:
            tap_row, matrix = batch * 0, batch * self._given.batch_step.to("int32")
        element, line = (across, turn * STRIP) if self._transposed else (turn * STRIP, across)
        return [element, line + self._own_line, matrix, tap_row]

    def _in_images(self, across: Value, turn: Value) -> tuple[list[Value], list[Value]]:
        given = self._given
        if self._transposed:  # past the last tap, the last strip stands in
            strip, pixel = emit.least(across >> (STRIP.bit_length() - 1), given.taps.last.to("int32")), turn * STRIP
        else:
            strip, pixel = turn, across
        tap_row, tap_column, strip = digits(given.taps, strip)
        image, row, column = digits(given.pixels, pixel + self._own_line)
        return [strip * STRIP, *_scaled(given.origins, column, row), image], _scaled(given.reaches, tap_column, tap_row)
