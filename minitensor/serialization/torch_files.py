"""The two forms of file that `torch.save` writes: a pickle, and beside it the bytes of each storage.

The pickle is read first, so every storage's size is checked against the file before any is allocated.
"""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, BinaryIO, cast

from minitensor.base import dtypes
from minitensor.core.storage import Storage
from minitensor.serialization import allowed, header, limits, unpickling
from minitensor.serialization.errors import Unreadable, interpreting
from minitensor.serialization.limits import natural, of_type
from minitensor.serialization.placement import Placement, fill
from minitensor.serialization.torch_objects import NAMES, TypedStorage

_ZIP = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a member: it ends with the lengths of the two fields that follow it
# The older form starts with a pickle of this number. From protocol 4, a frame's length comes before it.
_OLDER_FORM = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19\.", re.DOTALL)
_OLDER_VERSION = 1001
_NEWEST_ZIP_VERSION = 10
_BIG_ENDIAN = "it was saved on a big-endian machine, which is not supported"


def is_zip_form(opening: bytes) -> bool:
    return opening.startswith(_ZIP) and opening[4:8] != bytes(4)  # or it is the length of a safetensors header


def is_older_form(opening: bytes) -> bool:
    return bool(_OLDER_FORM.match(opening))


class _Storages:
    """Those that a pickle refers to: first their sizes and devices, and then their bytes."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.nbytes: dict[str, int] = {}
        self.counts: dict[str, int] = {}
        self._devices: dict[str, str] = {}
        self._loaded: dict[str, Storage] = {}

    def refer(self, reference: Any) -> Callable[[], TypedStorage]:
        kind, dtype, key, place, count, *view = of_type(tuple, reference)
        if kind != "storage":
            raise ValueError("it refers to something other than a storage")
        nbytes = natural(count) * of_type(dtypes.dtype, dtype).itemsize
        if self.nbytes.setdefault(of_type(str, key), nbytes) != nbytes:
            raise ValueError(f"storage {key!r} has two sizes")
        self.counts[key], self._devices[key] = count, of_type(str, place)
        start = natural(of_type(tuple, view[0])[1]) if any(view) else 0
        return lambda: TypedStorage(self._loaded[key], dtype, start)

    def fill(self, key: str, stream: IO[bytes], expected: int | None = None) -> None:
        nbytes, saved = self.nbytes[key], self._devices[key]
        storage = self._placement.allocate(nbytes, saved)
        _check(key, fill(storage, 0, nbytes, cast(BinaryIO, stream), None if expected is None else 0), expected)
        self._loaded[key] = self._placement.finish(storage, saved)

    def can_adopt(self, key: str) -> bool:
        return self._placement.can_adopt(self._devices[key])

    def adopt(self, key: str, position: int, expected: int | None = None) -> None:
        start = None if expected is None else 0
        self._loaded[key], crc32 = self._placement.adopt(position, self.nbytes[key], self._devices[key], start)
        _check(key, crc32, expected)


def _check(key: str, crc32: int | None, expected: int | None) -> None:
    if crc32 != expected:
        raise Unreadable(f"it is damaged: the bytes of storage {key!r:.40} do not match their checksum")


def read_older_form(stream: BinaryIO, placement: Placement, allow_more: bool) -> Any:
    """Five pickles, of which the fourth is the object and the fifth lists the storages that follow."""
    _, version, machine = (unpickling.build(unpickling.parse(stream, {})) for _ in range(3))
    with interpreting("its header"):
        if of_type(int, version) != _OLDER_VERSION:
            raise Unreadable(f"it is in PyTorch's format {version}, and only {_OLDER_VERSION} is known")
        if not of_type(dict, machine)["little_endian"]:
            raise Unreadable(_BIG_ENDIAN)
    storages = _Storages(placement)
    pickle = unpickling.parse(stream, allowed.makers() | NAMES, storages.refer)
    keys = unpickling.build(unpickling.parse(stream, {}))
    with interpreting("its list of storages"):
        if sorted(of_type(str, key) for key in of_type(list, keys)) != sorted(storages.nbytes):
            raise ValueError("they are not those that its tensors use")
    needed, left = sum(8 + nbytes for nbytes in storages.nbytes.values()), header.bytes_left(stream)
    if needed > left:
        raise Unreadable(f"it is truncated: its storages take {needed} bytes, but there are {left}")
    if needed < left and not allow_more:
        raise Unreadable(f"it is damaged: {left - needed} bytes follow its last storage")
    for key in keys:
        header.fill(stream, memoryview(count := bytearray(8)))
        if int.from_bytes(count, "little") != storages.counts[key]:
            raise Unreadable(f"it is damaged: storage {key!r:.40} is not of the size that its pickle gives")
        if storages.can_adopt(key):
            storages.adopt(key, stream.tell())
            stream.seek(storages.nbytes[key], io.SEEK_CUR)
        else:
            storages.fill(key, stream)
    return unpickling.build(pickle)


def read_zip_form(stream: BinaryIO, placement: Placement) -> Any:
    """One folder, with the pickle as `data.pkl` and each storage as `data/<key>`. It takes the rest of the stream."""
    size = header.bytes_left(stream)
    try:
        with zipfile.ZipFile(stream) as archive:
            result = _read_archive(archive, _members(archive, size), placement)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError, UnicodeError) as error:
        raise Unreadable(f"it is a truncated or damaged zip archive: {error}") from None
    stream.seek(0, io.SEEK_END)
    return result


def _members(archive: zipfile.ZipFile, size: int) -> dict[str, zipfile.ZipInfo]:
    """What lies in the pickle's folder, by its name there."""
    pickles = [name for name in archive.namelist() if re.fullmatch(r"[^/]*/data\.pkl", name)]
    if len(pickles) != 1:
        raise Unreadable("it is a zip archive, but no PyTorch checkpoint: it has no single <folder>/data.pkl")
    folder = pickles[0].removesuffix("data.pkl")
    members = {x.filename.removeprefix(folder): x for x in archive.infolist() if x.filename.startswith(folder)}
    if "constants.pkl" in members:
        raise Unreadable("it is a TorchScript program, which is not supported; save the model's state_dict()")
    for name, member in members.items():
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unreadable(f"its member {name!r} is encrypted, or compressed by a method other than deflate")
        if not 0 <= member.header_offset < archive.start_dir:
            raise Unreadable(f"it is damaged: its member {name!r} lies outside the archive")
        if not member.CRC:  # PyTorch can be told to leave checksums out
            member.CRC = None  # type: ignore[assignment]
    is_compressed = any(member.compress_type for member in members.values())
    most = size * (limits.MAX_INFLATION if is_compressed else 1)
    if (total := sum(member.file_size for member in members.values())) > most:
        raise Unreadable(f"its members claim {total} bytes, and the limit for a file of its size is {most}")
    return members


def _read_archive(archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], placement: Placement) -> Any:
    def note(name: str, default: bytes) -> bytes:
        if name not in members:
            return default
        with archive.open(members[name]) as member:
            return member.read(32).strip()

    version = note("version", note(".data/version", b"1"))
    if not version.isdigit() or int(version) > _NEWEST_ZIP_VERSION:
        number = version.decode(errors="replace")
        raise Unreadable(f"it is in PyTorch's format {number}, newer than the {_NEWEST_ZIP_VERSION} that is known")
    if note("byteorder", b"little") != b"little":
        raise Unreadable(_BIG_ENDIAN)
    storages = _Storages(placement)
    with io.BufferedReader(archive.open(members["data.pkl"])) as member:  # type: ignore[type-var]
        size = members["data.pkl"].file_size
        pickle = unpickling.parse(cast(BinaryIO, member), allowed.makers() | NAMES, storages.refer, size)
        if member.read(1):  # reaching the end is also what checks the checksum
            raise Unreadable("it is damaged: bytes follow the end of its pickle")
    for key, nbytes in storages.nbytes.items():
        found = members.get(f"data/{key}")
        if found is None or found.file_size != nbytes:
            held = "lacks it" if found is None else f"has {found.file_size}"
            raise Unreadable(f"it is damaged: storage {key!r:.40} should take {nbytes} bytes, but the archive {held}")
    for key in storages.nbytes:
        if (position := _position(archive, found := members[f"data/{key}"])) is None:
            with archive.open(found) as contents:
                storages.fill(key, contents)
        elif storages.can_adopt(key):
            storages.adopt(key, position, found.CRC)
        else:  # `zipfile` would copy the bytes twice, and be slow to check them
            (stream := cast(BinaryIO, archive.fp)).seek(position)
            storages.fill(key, stream, found.CRC)
    return unpickling.build(pickle)


def _position(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int | None:
    """Where a member's bytes begin, if they lie in the archive as they are, after a header with its name."""
    assert archive.fp
    archive.fp.seek(member.header_offset)
    name = member.orig_filename.encode()
    opening = archive.fp.read(_LOCAL_HEADER.size + len(name))
    if not opening.startswith(b"PK\x03\x04") or opening[_LOCAL_HEADER.size :] != name:
        return None
    name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(opening)
    position: int = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    is_stored = member.compress_type == zipfile.ZIP_STORED and member.compress_size == member.file_size
    return (
        position if is_stored and name_bytes == len(name) and position + member.file_size <= archive.start_dir else None
    )
