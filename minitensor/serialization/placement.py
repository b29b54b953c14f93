"""Where each loaded storage goes, and getting its bytes there with no whole copy on the way."""

import io
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import BinaryIO

from minitensor.base import mode
from minitensor.base.devices import CPU, DeviceLike, device, resolve
from minitensor.core.storage import Storage, empty_storage, memory_of
from minitensor.serialization import header
from minitensor.serialization.errors import Unreadable
from minitensor.serialization.header import CHUNK_BYTES
from minitensor.vm.backing import FileBacking, FileChangedError, OpenFile
from minitensor.vm.runtime import executor_for
from minitensor.vm.transfer import write_bytes
from minitensor_kernels.cpu import checksum, reading

MapLocation = DeviceLike | Mapping[str, DeviceLike] | Callable[[Storage, str], Storage | None] | None


class Placement:
    """Follows a `map_location`. Each storage is allocated, filled and then finished, with its saved device's name.

    Or it is adopted, given a `lasting` file in which the caller allows its bytes to stay.
    """

    def __init__(self, map_location: MapLocation, lasting: BinaryIO | None) -> None:
        self._lasting = lasting
        self._choose = map_location if callable(map_location) else None
        self._everywhere, self._places = None, {}
        try:
            if isinstance(map_location, Mapping):
                self._places = {name: resolve(place) for name, place in map_location.items()}
            elif not callable(map_location) and map_location is not None:
                self._everywhere = resolve(map_location)
        except (RuntimeError, TypeError) as error:
            raise type(error)(f"load: map_location: {error}") from None

    def allocate(self, nbytes: int, saved: str) -> Storage:
        if self._choose:  # which is shown the values in main memory
            return empty_storage(nbytes)
        return Storage(executor_for(self._destination(saved)).allocate(nbytes))

    def _destination(self, saved: str) -> device:
        return _available(self._everywhere or self._places.get(saved, saved))

    def can_adopt(self, saved: str) -> bool:
        """A device that would read the bytes at once is better filled, which checks them in the same pass."""
        return bool(self._lasting) and not self._choose and executor_for(self._destination(saved)).can_spill

    def adopt(self, position: int, nbytes: int, saved: str, crc32: int | None = None) -> tuple[Storage, int | None]:
        """A storage whose bytes stay in the file until they are used, and their checksum as `fill` gives it."""
        backing = FileBacking(self._file, position, nbytes)
        if crc32 is not None:
            try:
                for chunk in backing.chunks(0, nbytes, CHUNK_BYTES):
                    crc32 = checksum.crc32(chunk, crc32)
            except FileChangedError:
                raise Unreadable("it changed while it was being read") from None
        return Storage(executor_for(self._destination(saved)).adopt(backing)), crc32

    @cached_property
    def _file(self) -> OpenFile:
        assert self._lasting
        return OpenFile(self._lasting.fileno(), os.path.abspath(os.fsdecode(self._lasting.name)))

    def finish(self, storage: Storage, saved: str) -> Storage:
        if not self._choose:
            return storage
        if (chosen := self._choose(storage, saved)) is None:
            return storage.to(device=_available(saved))
        if not isinstance(chosen, Storage) or chosen.nbytes() != storage.nbytes():
            raise TypeError(
                f"load: map_location must return None or a storage of {storage.nbytes()} bytes, not {chosen!r}"
            )
        chosen.make_row_major()
        return chosen


def _available(destination: DeviceLike) -> device:
    try:
        executor_for(resolved := resolve(destination))
    except RuntimeError as error:
        raise RuntimeError(
            f"load: cannot put a tensor on {destination}; map_location='cpu' would keep it in main memory. {error}"
        ) from None
    return resolved


def fill(storage: Storage, offset: int, nbytes: int, stream: BinaryIO, crc32: int | None = None) -> int | None:
    """Read part of a storage from a stream. Given a checksum to start from, it returns that of the bytes."""
    mode.side_effect()
    is_direct = storage.device is CPU and not executor_for(CPU).can_spill
    memory = memory_of(storage.vm) if is_direct else memoryview(bytearray(min(nbytes, CHUNK_BYTES)))
    is_file = is_direct and type(stream) is io.BufferedReader and type(stream.raw) is io.FileIO
    while is_file and nbytes >= reading.STRETCH:
        if (found := reading.read_stretch(stream.fileno(), stream.tell(), memory[offset:])) is None:
            break  # the loop below goes on from here, and says what is wrong
        crc32 = None if crc32 is None else checksum.joined(crc32, found, reading.STRETCH)
        stream.seek(reading.STRETCH, io.SEEK_CUR)
        offset, nbytes = offset + reading.STRETCH, nbytes - reading.STRETCH
    for start in range(offset, offset + nbytes, CHUNK_BYTES):
        chunk = memory[start if is_direct else 0 :][: min(CHUNK_BYTES, offset + nbytes - start)]
        header.fill(stream, chunk)
        if crc32 is not None:
            crc32 = checksum.crc32(chunk, crc32)
        if not is_direct:
            write_bytes(storage.vm, start, chunk)
    return crc32
