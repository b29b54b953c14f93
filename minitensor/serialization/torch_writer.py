"""From an object to the zip form of `torch.save`, which PyTorch's own `load` opens."""

import functools
import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, BinaryIO, cast

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.base.spec import Size
from minitensor.core.tensor import Tensor
from minitensor.serialization import limits, packing, plain_values, unpickling
from minitensor.serialization.allowed import name_of
from minitensor.serialization.errors import Unreadable
from minitensor.serialization.sink import Sink
from minitensor.serialization.structure import Encoded, Reduction, names_in
from minitensor.serialization.torch_objects import NAMES, STORAGE_NAMES
from minitensor_kernels.cpu import checksum

_PROTOCOL = 2  # the only one that `weights_only` reads in full
_ALIGNMENT = 64  # of each member's bytes, as PyTorch may map the file
_HEADER_BYTES = 30 + 4 + 20  # of a member, without its name: the fixed part, the padding's own, and zip64's sizes
_SIZES_FOLLOW = 0x8  # a member's bytes, and so does its checksum
_WITHOUT_TENSORS = NAMES | {name: unpickling.Maker(lambda *parts: object()) for name in NAMES if "._rebuild_" in name}


def prepare(obj: object, contents: Encoded) -> Callable[[BinaryIO], None] | None:
    """What writes `obj`, which was encoded as `contents`. None if `load`, with nothing allowed, would refuse it."""
    if contents.has_objects and not names_in(contents.structure) <= plain_values.NAMES.keys():
        return None
    # A NumPy array goes in the pickle. `encode` gives it a tensor too, which no pickle will then refer to.
    packed = packing.pack(contents.found, keeps_order=True)
    pickler = _Pickler(contents, packed)
    try:
        data = pickle.PROTO + bytes([_PROTOCOL]) + pickler.dump(obj) + pickle.STOP
        if not pickler.is_plain or len(data) > limits.MAX_VALUES:
            unpickling.build(unpickling.parse(io.BytesIO(data), _WITHOUT_TENSORS, lambda reference: object))
    except Unreadable:
        return None
    return functools.partial(_write, data, packed, sorted(pickler.storages))


def _write(data: bytes, packed: packing.Packed, storages: list[int], stream: BinaryIO) -> None:
    with zipfile.ZipFile(cast(BinaryIO, Sink(stream)), "w") as archive:
        for name, contents in {"data.pkl": data, "byteorder": b"little", "version": b"3\n"}.items():
            _add(archive, name, [contents])
        for number in storages:
            chunks = (chunk for name in packed.storages[number] for chunk in packed.entries[name].chunks())
            _add(archive, f"data/{number}", chunks)


def _add(archive: zipfile.ZipFile, name: str, chunks: Iterable[packing.Chunk]) -> None:
    """`zipfile` would spend most of the time on the checksum, so it writes only the headers and the directory."""
    member, stream = zipfile.ZipInfo(f"archive/{name}"), cast(BinaryIO, archive.fp)
    padding = -(archive.start_dir + _HEADER_BYTES + len(member.filename)) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    member.flag_bits, member.external_attr = _SIZES_FOLLOW, 0o600 << 16
    member.header_offset, member.CRC = archive.start_dir, 0
    stream.write(member.FileHeader(zip64=True))
    for chunk in map(bytes, chunks):  # a copy, which no other thread can change between its two uses
        stream.write(chunk)
        member.CRC = checksum.crc32(chunk, member.CRC)
        member.compress_size = member.file_size = member.file_size + len(chunk)
    stream.write(struct.pack("<4sIQQ", b"PK\x07\x08", member.CRC, member.compress_size, member.file_size))
    archive.filelist.append(member)
    archive.start_dir = stream.tell()


@functools.cache
def _global(name: str) -> bytes:
    module, _, member = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{member}\n".encode()


def _tuple(*members: bytes) -> bytes:
    return pickle.MARK + b"".join(members) + pickle.TUPLE


def _call(name: str, *arguments: bytes) -> bytes:
    return _global(name) + _tuple(*arguments) + pickle.REDUCE


def _plain(value: object) -> bytes:
    """Python's own instructions for a value, with no use of the memo."""
    if type(value) is int and 0 <= value < 2**31:
        return pickle.BININT + value.to_bytes(4, "little")
    if type(value) is str:
        return pickle.BINUNICODE + len(text := value.encode(errors="surrogatepass")).to_bytes(4, "little") + text
    if type(value) is bool:
        return pickle.NEWTRUE if value else pickle.NEWFALSE
    pickler = pickle.Pickler(buffer := io.BytesIO(), _PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


@functools.lru_cache(maxsize=256)
def _layout(offset: int, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool) -> bytes:
    return _plain(offset) + _tuple(*map(_plain, shape)) + _tuple(*map(_plain, strides)) + _plain(requires_grad)


_ORDERED_DICT = _call("collections.OrderedDict")


class _Pickler:
    """Python's pickler names only what it can import, so this gives the instructions itself."""

    def __init__(self, contents: Encoded, packed: packing.Packed) -> None:
        found, self._reductions = contents.found, contents.reductions
        self.storages: set[int] = set()  # those that it has referred to
        self._records = {id(tensor): record for (tensor, _), record in zip(found, packed.tensors, strict=True)}
        self._sizes = [sum(packed.entries[name].spec.like().extent for name in names) for names in packed.storages]
        self._memo: dict[int | str, bytes] = {}  # by the id of a value, or by a name
        # Whether all so far is shallow, and of kinds that `load` always takes. Then only its size could be refused.
        self.is_plain, self._depth = not contents.has_objects, 0
        # PyTorch gives a storage one dtype, and one that has several is bytes.
        self._dtypes: dict[int, dtypes.dtype | None] = {}
        for (tensor, _), record in zip(found, packed.tensors, strict=True):
            if self._dtypes.setdefault(record["storage"], tensor.dtype) is not tensor.dtype:
                self._dtypes[record["storage"]] = None

    def dump(self, value: Any) -> bytes:
        self._depth += 1
        self.is_plain &= self._depth < limits.MAX_DEPTH // 2
        data = self._instructions(value)
        self._depth -= 1
        return data

    def _instructions(self, value: Any) -> bytes:
        if id(value) in self._memo:
            return pickle.LONG_BINGET + self._memo[id(value)]
        if id(value) in self._reductions:
            return self._object(*self._reductions[id(value)]) + self._remember(id(value))
        match value:
            case Tensor():
                return self._tensor(value) + self._remember(id(value))
            case type():
                return _global(name_of(value))
            case Size():
                return _call("torch.Size", _plain(tuple(value)))
            case tuple():
                return _tuple(*map(self.dump, value))
            case list():
                return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(self.dump, value)) + pickle.APPENDS
            case dict():
                return self._dict(value)
            case dtypes.dtype():
                return _global(f"torch.{value.name}")
            case device():
                return _call("torch.device", _plain(str(value._plain)))
            case np.ndarray() if value.nbytes > limits.MAX_PICKLE_BYTES:  # before it is copied several times
                raise Unreadable
        self.is_plain &= type(value) in (str, float, bool, NoneType) or (type(value) is int and abs(value) < 2**63)
        return _plain(value)

    def _named(self, name: str) -> bytes:
        """`_global`, spelled out only the first time."""
        return pickle.LONG_BINGET + self._memo[name] if name in self._memo else _global(name) + self._remember(name)

    def _remember(self, key: int | str) -> bytes:
        place = self._memo[key] = struct.pack("<I", len(self._memo))
        return pickle.LONG_BINPUT + place

    def _object(self, value: object, reduction: Reduction) -> bytes:
        maker, is_called, arguments, state, items = reduction
        data = _global(name_of(maker)) + self.dump(tuple(arguments)) + (pickle.REDUCE if is_called else pickle.NEWOBJ)
        if items:
            add = pickle.SETITEMS if isinstance(value, dict) else pickle.APPENDS
            data += pickle.MARK + b"".join(map(self.dump, items)) + add
        return data if state is None else data + self.dump(state) + pickle.BUILD

    def _dict(self, value: dict[Any, Any]) -> bytes:
        empty = _ORDERED_DICT if isinstance(value, OrderedDict) else pickle.EMPTY_DICT
        filled = empty + pickle.MARK + b"".join(self.dump(part) for pair in value.items() for part in pair)
        metadata = getattr(value, "_metadata", None)
        return filled + pickle.SETITEMS + (self.dump({"_metadata": metadata}) + pickle.BUILD if metadata else b"")

    def _tensor(self, tensor: Tensor) -> bytes:
        record = self._records[id(tensor)]
        self.storages.add(number := record["storage"])
        is_typed = self._dtypes[number] in STORAGE_NAMES
        kind = f"torch.{STORAGE_NAMES[tensor.dtype]}Storage" if is_typed else "torch.storage.UntypedStorage"
        where = str(number), str(tensor.device._plain), self._sizes[number] // (tensor.itemsize if is_typed else 1)
        # In the order of the pickle, as that is the order in which names enter the memo.
        data = self._named("torch._utils._rebuild_parameter") + pickle.MARK if record["parameter"] else b""
        data += self._named(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}") + pickle.MARK
        data += _tuple(_plain("storage"), self._named(kind), *map(_plain, where)) + pickle.BINPERSID
        data += _layout(record["offset"], record["shape"], record["strides"], record["requires_grad"])
        data += self._no_hooks()
        data += (b"" if is_typed else self.dump(tensor.dtype)) + pickle.TUPLE + pickle.REDUCE
        if record["parameter"]:
            data += _plain(record["requires_grad"]) + self._no_hooks() + pickle.TUPLE + pickle.REDUCE
        return data

    def _no_hooks(self) -> bytes:
        return self._named("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
