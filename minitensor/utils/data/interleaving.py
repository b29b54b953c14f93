"""A sampler or a stream may draw as it goes, from a generator that the training step draws from too.

Run again without those steps, it would give another order. So this notes where each generator stood whenever others
had moved it, and a second run goes there before the same draw. The first run is only watched, and is not changed.
"""

import base64
import json
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from minitensor.utils.data.randomness import Mark, Sources


def packed(log: bytearray) -> str:
    return base64.b64encode(zlib.compress(log)).decode()


def unpacked(text: str) -> bytearray:
    return bytearray(zlib.decompress(base64.b64decode(text)) if text else b"")


def _entries(log: bytearray) -> Iterator[Any]:
    return map(json.loads, bytes(log).splitlines())


def drawn_from(log: bytearray) -> set[str]:
    return {name for _, name, _ in _entries(log)}


class Interleaving:
    """`log` gets a line of JSON for each such draw and each first one: the batch's number, the generator, its mark."""

    def __init__(self, sources: Sources, log: bytearray) -> None:
        self._sources, self._log = sources, log
        self._left: dict[str, Mark] = {}  # where the sampler's latest draw from each left it
        self._entries = _entries(log)
        self._due = next(self._entries, None)

    def _marks(self) -> dict[str, Mark]:
        return {name: source.mark() for name, source in self._sources.items()}

    def draw(self, number: int, requests: Iterator[Any]) -> Any:
        if not self._sources:
            return next(requests)
        before = self._marks()
        try:
            return next(requests)
        finally:
            for name, mark in self._marks().items():
                if mark != before[name]:
                    if before[name] != self._left.get(name):
                        self._log += f"{json.dumps([number, name, before[name]])}\n".encode()
                    self._left[name] = mark

    def draw_again(self, number: int, requests: Iterator[Any]) -> Any:
        while self._due and self._due[0] <= number:
            (_, name, mark), self._due = self._due, next(self._entries, None)
            if name in self._sources and not self._sources[name].seek(mark):
                self._due = None
                warnings.warn(
                    f"DataLoader: the sampler or the stream draws from {name}, which was seeded again during the saved "
                    "epoch, so this epoch may repeat or miss samples. Give it a generator of its own",
                    stacklevel=2,
                )
        try:
            return next(requests)
        finally:
            self._left = self._marks()
