"""IDX, the file format of MNIST: two zero bytes, a type code, a rank, the sizes and the values, all big-endian."""

import gzip
import io
import math
import os
import re
import struct
import sys
import zlib
from pathlib import Path

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.paths import StrPath
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.creation import empty

_TYPES = {
    0x08: dtypes.uint8,
    0x09: dtypes.int8,
    0x0B: dtypes.int16,
    0x0C: dtypes.int32,
    0x0D: dtypes.float32,
    0x0E: dtypes.float64,
}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20

# A gzipped file may unpack to this many bytes, or to this many times its size, whichever is more.
_ALWAYS_UNPACKED = 64 << 20
_LARGEST_EXPANSION = 100


def _read_header(stream: io.BufferedIOBase) -> tuple[dtypes.dtype, tuple[int, ...]]:
    start = stream.read(4)
    if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in _TYPES:
        raise ValueError(f"it starts with {start!r}, which is no IDX header")
    sizes = stream.read(4 * start[3])
    if len(sizes) < 4 * start[3]:
        raise ValueError("it ends inside its header")
    return _TYPES[start[2]], struct.unpack(f">{start[3]}I", sizes)


def _read(stream: io.BufferedIOBase, file_size: int) -> Tensor:
    dtype, shape = _read_header(stream)
    nbytes = math.prod(shape) * dtype.itemsize
    promise = f"its header promises {nbytes} bytes for shape {list(shape)}"
    if not isinstance(stream, gzip.GzipFile):
        if nbytes != file_size - stream.tell():
            raise ValueError(f"{promise}, but {file_size - stream.tell()} follow")
    elif nbytes > max(_ALWAYS_UNPACKED, _LARGEST_EXPANSION * file_size):
        raise ValueError(f"{promise}, over {_LARGEST_EXPANSION} times the file's size; if that is right, gunzip it")

    values = empty(shape, dtype=dtype, device=CPU)
    array = values.numpy().reshape(-1)
    memory = array.view("uint8").data
    for start in range(0, nbytes, _CHUNK):
        chunk = memory[start : start + _CHUNK]
        if (count := stream.readinto(chunk)) < len(chunk):
            raise ValueError(f"{promise}, but {start + count} follow")
    if stream.read(1):
        raise ValueError(f"{promise}, but more follow")
    if sys.byteorder == "little":
        array.byteswap(inplace=True)
    return values


def read_idx(path: StrPath) -> Tensor:
    """The tensor in an IDX file, which may be gzipped whatever its name."""
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        try:
            return _read(stream, os.fstat(file.fileno()).st_size)
        except (ValueError, RuntimeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"cannot read the IDX file {path}: {error}") from None


def find_idx(folder: StrPath, train: bool, kind: str) -> Path | None:
    """The file of "images" or of "labels" in a folder named like MNIST's. An unpacked copy wins over a gzipped one."""
    pattern = rf"([^.].*-)?({'train' if train else 't10k|test'})-{kind}[-.]idx\d-\w+(\.gz)?"
    names = sorted(path.name for path in Path(folder).iterdir() if re.fullmatch(pattern, path.name) and path.is_file())
    if len({name.removesuffix(".gz").replace(".idx", "-idx") for name in names}) > 1:
        raise ValueError(f"{folder} holds more than one IDX data set: {', '.join(names)}")
    return Path(folder, min(names, key=len)) if names else None
