"""The formats within an event file: records, protocol buffers and PNG."""

import functools
import struct
import zlib

_CASTAGNOLI = 0x82F63B78
_CRC_TABLE = [functools.reduce(lambda x, _: x >> 1 ^ _CASTAGNOLI * (x & 1), range(8), byte) for byte in range(256)]
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def _checked(data: bytes) -> bytes:
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(data: bytes) -> bytes:
    return _checked(struct.pack("<Q", len(data))) + _checked(data)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def field(number: int, value: int | float | str | bytes) -> bytes:
    """A message is its fields end to end. An int is an int64, and a float a double."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    if isinstance(value, float):
        return _varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def float32_field(number: int, value: float) -> bytes:
    return _varint(number << 3 | 5) + struct.pack("f", value)  # the native form overflows to an infinity


def png(pixels: bytes, height: int, width: int, channels: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    length = width * channels
    rows = b"".join(b"\0" + pixels[row * length : (row + 1) * length] for row in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
