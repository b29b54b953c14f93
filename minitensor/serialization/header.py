"""The header of a safetensors file: eight bytes of length, then JSON that places each tensor in the rest.

The safetensors library reads only into memory of its own, and writes only with every tensor's address at once. Neither
keeps to a budget, so both are done here.
"""

import io
import re
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.spec import MAX_DIMS, Spec, make_spec
from minitensor.serialization import limits
from minitensor.serialization.errors import Unreadable, interpreting

METADATA = "__metadata__"
DTYPES = {
    "BOOL": dtypes.bool_,
    "U8": dtypes.uint8,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
    "C64": dtypes.complex64,
    "U16": dtypes.uint16,
    "U32": dtypes.uint32,
    "U64": dtypes.uint64,
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": dtypes.float8_e4m3fnuz,
    "F8_E5M2": dtypes.float8_e5m2,
    "F8_E5M2FNUZ": dtypes.float8_e5m2fnuz,
    "F8_E8M0": dtypes.float8_e8m0fnu,
}
# Safetensors has no code for these. Only a manifest names them, and their entries are pairs of floats, or bytes.
TENSOR_DTYPES = DTYPES | {"C32": dtypes.complex32, "C128": dtypes.complex128, "F4_X2": dtypes.float4_e2m1fn_x2}
CODES = {dtype: code for code, dtype in TENSOR_DTYPES.items()}

CHUNK_BYTES = 1 << 20  # still in the cache for its checksum, and all that a decompressing stream has to buffer

_LENGTH_BYTES = 8
# The library puts the dtype first, so this order shows that no other tool has written the file since.
_OWN_FIELDS = ["shape", "dtype", "data_offsets"]
_OTHER_FILES = {
    rb"version https://git-lfs": "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    rb"(?s).{257}ustar": "it is a tar archive. If an early PyTorch wrote it, save it again with a later one",
    rb"\x80[\x02-\x05][^\x00]": "it is a pickle, but not a whole one from torch.save (nothing in it was run)",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)": "it is an HTML page, perhaps from a failed download",
}


class Header(NamedTuple):
    entries: dict[str, Spec]
    order: list[str]  # in which the entries' bytes follow the header
    metadata: dict[str, str]
    bytes_after: int  # how much the stream holds beyond the last of them
    is_own: bool  # whether `encode` wrote it


def in_file_order(entries: Mapping[str, Spec]) -> list[str]:
    """The widest dtypes come first, so that every entry is aligned."""
    return sorted(entries, key=lambda name: (-entries[name].dtype.itemsize, name))


def encode(entries: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the entries' bytes."""
    fields: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name in in_file_order(entries):
        spec, begin = entries[name], end
        end += spec.extent
        fields[name] = dict(zip(_OWN_FIELDS, (spec.shape, CODES[spec.dtype], (begin, end)), strict=True))
    text = limits.to_json(fields, ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > limits.MAX_HEADER_BYTES:
        raise ValueError(f"the header would take {len(text)} bytes, past its limit of {limits.MAX_HEADER_BYTES}")
    for part in (text, *(value.encode() for value in metadata.values())):
        limits.check_json(part)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def fill(stream: BinaryIO, memory: memoryview) -> None:
    while memory:
        count = stream.readinto(memory)  # type: ignore[attr-defined]
        if not count:
            raise Unreadable("it is truncated: it ended while it was being read")
        memory = memory[count:]


def bytes_left(stream: BinaryIO) -> int:
    start = stream.tell()
    stream.seek(0, io.SEEK_END)
    end = stream.tell()
    stream.seek(start)
    return max(end - start, 0)


def peek(stream: BinaryIO) -> bytes:
    """Enough of what comes next to tell the kind of file. The position does not change."""
    start = stream.tell()
    opening = _read_at(stream, start, min(bytes_left(stream), 512))
    stream.seek(start)
    return opening


def read(stream: BinaryIO) -> Header:
    """Read the header at the stream's position, up to its end, and check that its tensors lie within the stream."""
    start, size = stream.tell(), bytes_left(stream)
    length = _header_length(peek(stream), size)
    text = _read_at(stream, start + _LENGTH_BYTES, length)
    with interpreting("its header"):
        fields = limits.of_type(dict, limits.parse_json(text))
        metadata = fields.pop(METADATA, None) or {}
        for value in limits.of_type(dict, metadata).values():
            limits.of_type(str, value)

    entries, offsets = {}, {}
    for name, field in fields.items():
        with interpreting(f"the entry of tensor {name!r}"):
            entries[name], offsets[name] = _entry(name, field)
    order = _order(entries, offsets)
    needed = _LENGTH_BYTES + length + sum(spec.extent for spec in entries.values())
    if needed > size:
        raise Unreadable(f"it is truncated: its header describes {needed} bytes, but there are {size}")
    return Header(entries, order, metadata, size - needed, all([*field] == _OWN_FIELDS for field in fields.values()))


def _read_at(stream: BinaryIO, position: int, count: int) -> bytes:
    buffer = bytearray(count)
    stream.seek(position)
    fill(stream, memoryview(buffer))
    return bytes(buffer)


def _header_length(opening: bytes, size: int) -> int:
    if not opening:
        raise Unreadable("it is empty")
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    opens_json = opening[_LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if length > min(size, limits.MAX_HEADER_BYTES) or not opens_json:
        for signature, cause in _OTHER_FILES.items():
            if re.match(signature, opening):
                raise Unreadable(cause)
    if not opens_json:
        raise Unreadable(f"it is not a safetensors file: it starts with {opening[:16]!r}")
    if size <= _LENGTH_BYTES:
        raise Unreadable(f"it is truncated: there are only {size} bytes")
    if length > limits.MAX_HEADER_BYTES:
        raise Unreadable(f"its header claims {length} bytes, and the limit is {limits.MAX_HEADER_BYTES}")
    if _LENGTH_BYTES + length > size:
        raise Unreadable(
            f"it is truncated: its header alone takes {_LENGTH_BYTES + length} bytes, but there are {size}"
        )
    return length


def _entry(name: str, field: Any) -> tuple[Spec, int]:
    code = limits.of_type(str, limits.of_type(dict, field)["dtype"])
    if code not in DTYPES:
        raise Unreadable(f"tensor {name!r} has dtype {code:.20}, and minitensor has only {', '.join(DTYPES)}")
    spec = spec_from(field["shape"], DTYPES[code])
    begin, end = limits.naturals(field["data_offsets"])
    if end - begin != spec.extent:
        raise ValueError(f"{spec} takes {spec.extent} bytes, but its offsets are {begin} and {end}")
    return spec, begin


def spec_from(shape: Any, dtype: dtypes.dtype) -> Spec:
    """A contiguous spec, from a shape as a file gives it."""
    if len(shape := limits.naturals(shape)) > MAX_DIMS:  # `make_spec` would work out the strides before it refused
        raise ValueError(f"a tensor may have at most {MAX_DIMS} dimensions, not {len(shape)}")
    return make_spec(shape, dtype, CPU)


def _order(entries: dict[str, Spec], offsets: dict[str, int]) -> list[str]:
    """The format allows neither gaps nor overlaps, so loading never takes more memory than the file is long."""
    order, end = sorted(entries, key=lambda name: (offsets[name], entries[name].extent)), 0
    for name in order:
        if offsets[name] != end:
            raise Unreadable(f"tensor {name!r} starts at offset {offsets[name]}, but the data before it ends at {end}")
        end += entries[name].extent
    return order
