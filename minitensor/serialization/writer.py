"""From an object to a file, entry by entry: one pass for the header's checksums, and one that writes the bytes."""

from collections.abc import Callable
from typing import BinaryIO

from minitensor.serialization import header, manifest, packing, structure
from minitensor.serialization.sink import Sink
from minitensor_kernels.cpu import checksum


class Writer:
    """An object that is ready to be written. All that could be wrong with it is found before any file is touched."""

    def __init__(self, contents: structure.Encoded) -> None:
        packed = packing.pack(contents.found)
        self._entries = packed.entries
        self._shown = {name: entry.in_place() for name, entry in self._entries.items()}
        self._crc32 = {name: self._checksum(name) for name in self._entries}
        specs = {name: entry.spec.like() for name, entry in self._entries.items()}
        listing = manifest.Manifest(contents.structure, packed.tensors, packed.storages, self._crc32)
        try:
            self._header = header.encode(specs, manifest.to_metadata(listing, specs, contents.has_objects))
        except ValueError as error:
            raise ValueError(f"save: {error}; put long lists in tensors") from None
        self._order = header.in_file_order(specs)

    def to_stream(self, stream: BinaryIO) -> None:
        sink = Sink(stream)
        sink.write(self._header)
        for name in self._order:
            # A write by another thread would leave a file that fails its checksums, in place of one that loads.
            if self._checksum(name, sink.write) != self._crc32[name]:
                raise RuntimeError(f"save: tensor {name!r} changed while it was being saved; save a clone() of it")
        sink.flush()

    def _checksum(self, name: str, consume: Callable[[packing.Chunk], object] = len) -> int:
        crc32 = 0
        for chunk in self._shown[name] or self._entries[name].chunks():
            consume(chunk)
            crc32 = checksum.crc32(chunk, crc32)
        return crc32
