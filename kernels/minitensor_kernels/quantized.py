"""Quantised weights: their format, and the work on them that is the same on every device.

A weight of [outputs, depth] is cut into tiles of 16 outputs, and those into blocks of 64 along the depth. A block is
lines of 64 bytes, each of which has a little-endian word for each output: first a header, and then the codes in order,
from the low bits up. So one vector holds the same depth of many outputs, no sum crosses lanes, and a tile is one run
of memory with its scales. What the last tile and the last block hold beyond the weight's edges has no meaning.

A block's halves are its groups, and in each

    weight = steps * 2**(exponent - 127) * (code - zero * 2**bits / 64)

From its low bits up, a header has `steps` and `zero` for each group, of 6 bits each, and then 8 of `exponent`. Every
such weight is exact in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, least
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.layout import ceil_div, round_up

if TYPE_CHECKING:
    from minitensor_kernels.plan import Plan

TILE, BLOCK, GROUP = 16, 64, 32
WORD, LINE = 4, 4 * TILE
FIELD_BITS = 6
_PANELS, _LEAST_PANEL_ELEMENTS = 8, 1 << 17


def stored_shape(outputs: int, depth: int, bits: int) -> tuple[int, ...]:
    """Of the bytes that hold such a weight."""
    return ceil_div(outputs, TILE), ceil_div(depth, BLOCK), 1 + 2 * bits, TILE, WORD


def block_bytes(bits: int) -> int:
    return (1 + 2 * bits) * LINE


class Quantized(NamedTuple):
    """`data` has the `stored_shape`, and is dense and aligned."""

    data: Buffer
    outputs: int
    depth: int

    @property
    def bits(self) -> int:
        return self.data.shape[2] // 2

    @property
    def blocks(self) -> int:
        """In each tile."""
        return self.data.shape[1]

    @property
    def tile_bytes(self) -> int:
        return self.blocks * block_bytes(self.bits)


# In a kernel


def header_of(data: Value, tile_bytes: Value, output: Value, block: Value | int, bits: int) -> Value:
    """The address of an output's word in a block's first line."""
    return data + (output // TILE) * tile_bytes + (output & (TILE - 1)) * WORD + block * block_bytes(bits)


def scale_and_zero(header: Value, group: Value | int, bits: int) -> tuple[Value, Value]:
    """Of a group, for weight = scale * (code - zero). The header is uint32."""
    fields, mask = header >> group * (2 * FIELD_BITS), (1 << FIELD_BITS) - 1
    steps, zero = ((x & mask).bits("int32").to("float32") for x in (fields, fields >> FIELD_BITS))
    return steps * ((header >> 24) << 23).bits("float32"), zero * 2.0 ** (bits - FIELD_BITS)


class Decoder:
    """Turns the codes of one group into weights. `fused` names the device's multiply-add."""

    def __init__(self, header: Value, group: Value, bits: int, fused: str) -> None:
        self._scale, zero = scale_and_zero(header, group.to("uint32"), bits)
        self._offset, self._bits, self._fused = self._scale * (-(2.0**bits) - zero), bits, fused

    def weights(self, word: Value) -> list[Value]:
        """A code that is laid in the top of a float's fraction gives 2**bits + code, with no conversion."""
        bits, low = self._bits, 23 - self._bits
        moved = (word << (low - at) if at < low else word >> (at - low) for at in range(0, 32, bits))
        raised = (((x & ((1 << bits) - 1) << low) | (127 + bits) << 23).bits("float32") for x in moved)
        return [word.code.intrinsic(self._fused, x, self._scale, self._offset) for x in raised]


class Cells(NamedTuple):
    """Work on each cell of a grid, around which a device supplies only the loops or threads.

    `routine` names one of `quantizing.ROUTINES`, which takes a `Cell`, the words, and the variant.
    """

    routine: str
    variant: tuple[Any, ...]
    words: Sequence[int | Late]
    height: int
    width: int
    in_vectors: bool  # whether the columns are the outputs of whole tiles, which a vector may run along
    work: int  # for each cell


class Cell(NamedTuple):
    row: Value
    column: Value
    lanes: int
    fused: str


def _unpack_block(
    cell: Cell, header: Value, out: Value, step: Value | int, count: Value, dtype: str, bits: int
) -> None:
    """Store the first `count` weights of a block, `step` bytes apart."""
    code = header.code
    with code.loop(0, BLOCK // GROUP) as group:
        decoder = Decoder(code.load(header, "uint32", cell.lanes), group, bits, cell.fused)
        with code.loop(group * bits, (group + 1) * bits) as line:
            word = code.load(header + (line + 1) * LINE, "uint32", cell.lanes)
            for at, weight in enumerate(decoder.weights(word)):
                with code.when((k := line * (32 // bits) + at) < count):
                    code.store(out + k * step, weight.to(dtype))


def unpack_tiles(cell: Cell, words: Sequence[Value], dtype: str, bits: int) -> None:
    data, tile_bytes, panel, pitch, depth = words
    header, top = header_of(data, tile_bytes, cell.column, cell.row, bits), cell.row * BLOCK
    _unpack_block(cell, header, panel + top * pitch + cell.column * ITEMSIZE[dtype], pitch, depth - top, dtype, bits)


def unpack_row(cell: Cell, words: Sequence[Value], dtype: str, bits: int) -> None:
    data, tile_bytes, out, index, outputs, depth = words
    output = least(data.code.load(index + cell.row * 8, "uint64"), (outputs - 1).bits("uint64")).bits("int64")
    header, left, item = header_of(data, tile_bytes, output, cell.column, bits), cell.column * BLOCK, ITEMSIZE[dtype]
    _unpack_block(cell, header, out + (cell.row * depth + left) * item, item, depth - left, dtype, bits)


# In a plan


def add_lookup(plan: Plan, out: Buffer, weight: Quantized, index: Buffer) -> None:
    """Fill `out`, which is dense, with the weight's row for each index. They are int64, dense, and in range."""
    if out.numel:
        words = weight.data.address, weight.tile_bytes, out.address, index.address, weight.outputs, weight.depth
        variant = out.dtype, weight.bits
        plan.run_cells(Cells("unpack_row", variant, words, index.numel, weight.blocks, False, BLOCK))


def _panel(plan: Plan, weight: Quantized, dtype: str, outputs: range, depth: range) -> Buffer:
    """A part of the weight that starts at a block's corner, unpacked as [depth, outputs]."""
    panel = plan.temporary(dtype, [len(depth), round_up(len(outputs), TILE)])
    corner = outputs.start // TILE * weight.tile_bytes + depth.start // BLOCK * block_bytes(weight.bits)
    words = weight.data.address + corner, weight.tile_bytes, panel.address, panel.byte_strides[0], len(depth)
    grid = ceil_div(len(depth), BLOCK), panel.shape[1]
    plan.run_cells(Cells("unpack_tiles", (dtype, weight.bits), words, *grid, True, BLOCK))
    return panel.slice(1, 0, len(outputs))


def add_product_by_panels(
    plan: Plan, out: Buffer, a: Buffer, weight: Quantized, bias: Buffer | None, epilogue: Epilogue, transposed: bool
) -> None:
    """Unpack an eighth of the weight at a time, or as much as is worth a product, for some columns of the result."""
    (rows, columns), depth = out.shape, a.shape[1]
    elements = min(max(columns * depth // _PANELS, _LEAST_PANEL_ELEMENTS), 4 * plan.tile_elements)
    width = round_up(ceil_div(columns, ceil_div(columns * depth, elements)), BLOCK)
    for left in range(0, columns, width):
        part, whole = range(left, min(left + width, columns)), range(depth)
        with plan.scope():
            panel = _panel(plan, weight, a.dtype, *((whole, part) if transposed else (part, whole)))
            product, view = plan.temporary(out.dtype, [rows, len(part)]), out.slice(1, left, len(part))
            b = panel.permute(1, 0) if transposed else panel
            plan.matmul(product, a, b, bias and bias.slice(0, left, len(part)))
            plan.map({view: epilogue.for_view(view, of=out).applied_to(product, out.dtype)})
