"""Writing to a stream of any kind."""

import io
from typing import BinaryIO

from minitensor.serialization.packing import Chunk

_KEEP_NOTHING = io.BufferedWriter, io.BufferedRandom, io.FileIO, io.BytesIO


class Sink:
    """Writes all that it is given. An unbuffered stream may take only a part, and a simple one gives no count."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def write(self, data: Chunk) -> int:
        stream = self._stream
        rest = data if type(stream) in _KEEP_NOTHING else bytes(data)
        while rest:
            count = stream.write(rest)
            if count == 0 or (count is None and isinstance(stream, io.RawIOBase)):
                raise OSError(f"save: {stream!r} accepts no more bytes")
            rest = b"" if count is None else rest[count:]
        return len(data)

    def flush(self) -> None:
        if hasattr(self._stream, "flush"):
            self._stream.flush()
