"""Where each loaded storage goes, and getting its bytes there with no whole copy on the way."""

import zlib
from collections.abc import Callable, Mapping
from typing import BinaryIO

from minitensor.base import mode
from minitensor.base.devices import CPU, DeviceLike, device, resolve
from minitensor.core.storage import Storage, empty_storage, memory_of
from minitensor.serialization import header
from minitensor.serialization.header import CHUNK_BYTES
from minitensor.vm.runtime import executor_for
from minitensor.vm.transfer import write_bytes

MapLocation = DeviceLike | Mapping[str, DeviceLike] | Callable[[Storage, str], Storage | None] | None


class Placement:
    """Follows a `map_location`. Each storage is allocated, filled and then finished, with its saved device's name."""

    def __init__(self, map_location: MapLocation) -> None:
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
        destination = _available(self._everywhere or self._places.get(saved, saved))
        return _spillable(Storage(executor_for(destination).allocate(nbytes)))

    def finish(self, storage: Storage, saved: str) -> Storage:
        if not self._choose:
            return storage
        if (chosen := self._choose(storage, saved)) is None:
            return _spillable(storage.to(device=_available(saved)))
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


def _spillable(storage: Storage) -> Storage:
    """A checkpoint is mostly loaded beside the model that it is for, so it must not raise a budget's floor."""
    storage.vm.let_spill()
    return storage


def fill(storage: Storage, offset: int, nbytes: int, stream: BinaryIO, crc32: int | None = None) -> int | None:
    """Read part of a storage from a stream. Given a checksum to start from, it returns that of the bytes."""
    mode.side_effect()
    is_direct = storage.device is CPU
    memory = memory_of(storage.vm) if is_direct else memoryview(bytearray(min(nbytes, CHUNK_BYTES)))
    for start in range(offset, offset + nbytes, CHUNK_BYTES):
        chunk = memory[start if is_direct else 0 :][: min(CHUNK_BYTES, offset + nbytes - start)]
        header.fill(stream, chunk)
        if crc32 is not None:
            crc32 = zlib.crc32(chunk, crc32)
        if not is_direct:
            write_bytes(storage.vm, start, chunk)
    return crc32
