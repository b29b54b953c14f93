"""`save` and `load`, and what their arguments may be."""

import contextlib
import io
import os
from collections.abc import Callable
from typing import IO, Any, BinaryIO, cast

from minitensor.base import mode
from minitensor.base.paths import StrPath
from minitensor.serialization import atomic, header, reader, shards, structure, torch_files, torch_writer
from minitensor.serialization.errors import LoadError, Unreadable
from minitensor.serialization.placement import MapLocation, Placement
from minitensor.serialization.writer import Writer

File = StrPath | IO[bytes]

_BUFFER_BYTES = 1 << 18  # a file system takes many small writes far more slowly than one large one


def save(obj: object, f: File, *, pickle_protocol: int = 2, _use_new_zipfile_serialization: bool = True) -> None:
    """Write `obj` as a safetensors file, to a path or to a binary file object. A path is replaced atomically.

    `obj` is made of tensors, dicts, lists, tuples, strings, numbers, None, sizes, dtypes, devices, and NumPy numbers
    and arrays. Tensors that share a storage are stored once, and share one again when loaded. Any other object is
    stored as its class's name and its state. PyTorch's two options are accepted, and change nothing.
    """
    _write(f, Writer(_encoded(obj)).to_stream)


def save_for_pytorch(
    obj: object, f: File, *, pickle_protocol: int = 2, _use_new_zipfile_serialization: bool = True
) -> None:
    """As `save`, but in the form that PyTorch's `load` opens. It is what `torch.save` means under the alias.

    A file is written as `save` writes it if it holds objects that `load` must be allowed to rebuild, if its name ends
    with ".safetensors", or if its pickle would pass the limits of `load`.
    """
    contents = _encoded(obj)
    is_ours = isinstance(f, str | os.PathLike) and os.fsdecode(f).endswith(".safetensors")
    write = None if is_ours else torch_writer.prepare(obj, contents)
    _write(f, write or Writer(contents).to_stream)


def _encoded(obj: object) -> structure.Encoded:
    mode.current().interceptor.needs_values("a file that is saved")
    return structure.encode(obj)


def _write(f: File, write: Callable[[BinaryIO], None]) -> None:
    if not isinstance(f, str | os.PathLike):
        return write(_binary("save", f, "write"))
    path = os.fsdecode(f)
    # A pipe or a device must not be replaced, and `open` refuses a folder.
    is_special = not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path))
    destination = contextlib.nullcontext(path) if is_special else atomic.replacing(path)
    with destination as place, open(place, "wb", _BUFFER_BYTES) as stream:
        return write(stream)


def load(
    f: File, map_location: MapLocation = None, *, weights_only: bool | None = None, mmap: bool | None = None
) -> Any:
    """Read what `save` or `torch.save` wrote, a plain safetensors file, or the shards that a JSON index lists.

    `map_location` is a device, a dict from saved devices' names to devices, or a function of a storage and its saved
    device's name that returns a storage or None. Whatever `weights_only` says, only plain values and the classes in
    `safe_globals` are rebuilt. A damaged file raises `LoadError`.

    With `mmap` and a path, tensors for a remat device stay in the file until they are used, and are dropped again at no
    cost until they are written. The file may then be replaced, as `save` does, but must not be written in place.
    """
    return _load(f, map_location, bool(mmap), is_shard=False)


def _load(f: File, map_location: MapLocation, mmap: bool, is_shard: bool) -> Any:
    with contextlib.ExitStack() as stack:
        stream = (
            stack.enter_context(open(f, "rb")) if isinstance(f, str | os.PathLike) else _binary("load", f, "readinto")
        )
        path, placement = _path(stream), Placement(map_location, stream if mmap and stream is not f else None)
        try:
            if not stream.seekable():
                raise Unreadable("it cannot seek; read it into an io.BytesIO first")
            opening = header.peek(stream)
            if torch_files.is_zip_form(opening):
                return torch_files.read_zip_form(stream, placement)
            if torch_files.is_older_form(opening):
                return torch_files.read_older_form(stream, placement, allow_more=stream is f)
            if shards.is_index(opening) and not is_shard:
                return shards.read(stream, path, lambda shard: _load(shard, map_location, mmap, is_shard=True))
            return reader.read(stream, placement, allow_more=stream is f)
        except Unreadable as cause:
            name = f"'{path}'" if path else f"the {type(stream).__name__}"
            raise LoadError(f"load: cannot read {name}: {cause}") from None


def _binary(op: str, f: object, method: str) -> BinaryIO:
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise TypeError(f"{op}: f must be a path or a binary file object with {method}(), not {type(f).__name__}")
    return cast(BinaryIO, f)


def _path(stream: BinaryIO) -> str | None:
    name = getattr(stream, "name", None)
    return os.fsdecode(name) if name and isinstance(name, str | os.PathLike) else None
