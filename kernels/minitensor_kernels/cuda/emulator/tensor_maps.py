"""Encodes tensor maps as the runtime reads them, under the rules of cuTensorMapEncodeTiled and its im2col twin."""

from collections.abc import Iterator

import numpy as np

from minitensor_kernels.cuda.driver import CudaError, Im2col, TensorMap
from minitensor_kernels.cuda.emulator import abi

_LINE_BYTES = 128


def check_address(address: int) -> None:
    if not address or address % 16:
        raise CudaError(f"a tensor map's address must be a multiple of 16, and {address:#x} is not")


def _im2col_rules(layout: TensorMap, walk: Im2col) -> Iterator[tuple[bool, str]]:
    yield len(layout.sizes) == 4 and len(layout.box) == 2, "im2col takes four dimensions, and a box of two"
    yield 0 < layout.box[0] <= 256 and 0 < layout.box[1] <= 1024, "a box has up to 256 channels and 1,024 pixels"
    yield all(-128 <= x <= 127 for x in walk.lower + walk.upper), "the corners lie between -128 and 127"
    extents = zip(layout.sizes[1:3], walk.lower, walk.upper, strict=True)
    yield all(size + upper > lower for size, lower, upper in extents), "the corners must enclose a pixel"
    yield all(0 < stride <= 8 for stride in walk.strides), "the walk's strides lie between 1 and 8"


def _rules(layout: TensorMap) -> Iterator[tuple[bool, str]]:
    """Each may take for granted that those before it hold."""
    rank = len(layout.sizes)
    yield layout.itemsize in (1, 2, 4, 8), "an element has 1, 2, 4 or 8 bytes"
    yield 1 <= rank <= 5 and len(layout.byte_strides) == rank - 1, "it has 1 to 5 dimensions, and one stride fewer"
    yield all(0 < size <= 1 << 32 for size in layout.sizes), "its sizes lie between 1 and 2**32"
    yield all(0 <= x < 1 << 40 and x % 16 == 0 for x in layout.byte_strides), "strides are multiples of 16 below 2**40"
    if layout.im2col:
        yield from _im2col_rules(layout, layout.im2col)
    else:
        yield len(layout.box) == rank and all(0 < x <= 256 for x in layout.box), "each side of its box is 1 to 256"
    row_bytes = layout.box[0] * layout.itemsize
    yield row_bytes % 16 == 0, "a row of its box is a multiple of 16 bytes"
    yield not layout.swizzled or row_bytes <= _LINE_BYTES, "a swizzled row has at most 128 bytes"
    yield not layout.swizzled or row_bytes == _LINE_BYTES, "the emulator swizzles only rows of 128 bytes"


def encode(layout: TensorMap, address: int, architecture: int) -> bytes:
    if architecture < 90:
        raise CudaError(f"sm_{architecture} has no tensor maps")
    check_address(address)
    if broken := next((rule for holds, rule in _rules(layout) if not holds), None):
        raise CudaError(f"cannot encode {layout}: {broken}")
    encoded, rank = np.zeros((), abi.TENSOR_MAP), len(layout.sizes)
    encoded["address"], encoded["rank"], encoded["signature"] = address, rank, abi.MAP_SIGNATURE
    encoded["strides"][:rank] = layout.itemsize, *layout.byte_strides
    encoded["last"][:rank] = [size - 1 for size in layout.sizes]
    encoded["box"] = *layout.box, *[1] * (5 - len(layout.box))
    encoded["swizzle"] = _LINE_BYTES if layout.swizzled else 16
    if layout.im2col:
        encoded["is_im2col"] = 1
        encoded["lower"], encoded["upper"], encoded["steps"] = layout.im2col
    return encoded.tobytes()
