"""PyTorch's streams. A GPU has one queue here, which every `Stream` stands for, so work is never out of order."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Self

from minitensor.base import devices
from minitensor.base.devices import DeviceLike
from minitensor.cuda import gpus
from minitensor.cuda.events import Event


class Stream:
    """The one queue of a GPU, by default the current one. Its work overlaps no other stream's on that GPU."""

    def __init__(self, device: DeviceLike | None = None, priority: int = 0) -> None:
        self.device = devices.resolve_gpu("Stream", device)
        self._blocks: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        self._blocks.append(gpus.device(self.device))
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().__exit__(None, None, None)

    def synchronize(self) -> None:
        gpus.synchronize(self.device)

    def query(self) -> bool:
        return self.record_event().query()

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        if event.device is not self.device:
            event.synchronize()

    def wait_stream(self, stream: Stream) -> None:
        if stream.device is not self.device:
            stream.synchronize()


def current_stream(device: DeviceLike | None = None) -> Stream:
    """The one queue of a GPU, by default the current one."""
    return Stream(device)


default_stream = current_stream


def stream(stream: Stream | None) -> AbstractContextManager[Stream | None]:
    """A block in which a stream's GPU is the current one. With None it changes nothing."""
    return stream or nullcontext()
