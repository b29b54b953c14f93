"""Points in a GPU's queue of work, to wait for or to time."""

from __future__ import annotations

from typing import Protocol

from minitensor.base import devices
from minitensor.vm import events


class _Queue(Protocol):
    device: devices.device


class Event:
    """It belongs to `device`, or else to the GPU where it is first recorded. `blocking` changes nothing."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, *, device: devices.DeviceLike | None = None
    ) -> None:
        self._timing, self._chosen = bool(enable_timing), device
        self._event: events.Event | None = None

    @property
    def device(self) -> devices.device | None:
        return self._event.device if self._event else None

    def record(self, stream: _Queue | None = None) -> None:
        """Mark the point after all the work that has been queued so far."""
        gpu = devices.resolve_gpu("Event.record", stream.device if stream else self._chosen)
        self._event = self._event or events.Event(gpu, self._timing)
        self._event.record()

    def wait(self, stream: _Queue | None = None) -> None:
        """Make later work wait for the mark. On the event's own GPU it always does."""
        if self.device is not devices.resolve_gpu("Event.wait", stream.device if stream else None):
            self.synchronize()

    def query(self) -> bool:
        """Whether the GPU has passed the mark, or there is none."""
        return self._event is None or self._event.query()

    def synchronize(self) -> None:
        if self._event:
            self._event.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to the other. Both must have happened."""
        if not (self._timing and end_event._timing):
            raise ValueError("elapsed_time: both events must be made with enable_timing=True")
        if self._event is None or end_event._event is None:
            raise ValueError("elapsed_time: both events must be recorded first")
        if self.device is not end_event.device:
            raise ValueError(f"elapsed_time: the events are on {self.device} and {end_event.device}")
        if not (self.query() and end_event.query()):
            raise RuntimeError("elapsed_time: both events must have happened; call synchronize() first")
        return self._event.milliseconds_to(end_event._event)
