"""Points in a GPU's queue of work, to wait for or to time."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import TYPE_CHECKING

from minitensor.cuda.gpus import executor_of

if TYPE_CHECKING:
    from minitensor.base.devices import device
    from minitensor_kernels.cuda.driver import Gpu


def _destroy(gpu: Gpu, handle: int, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(RuntimeError):  # a GPU that has failed refuses this too
            gpu.destroy_event(handle)


class Event:
    """It belongs to the GPU that is current when it is first recorded. `blocking` is a hint, and changes nothing."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timing = bool(enable_timing)
        self.device: device | None = None
        self._handle = 0

    def _gpu(self) -> Gpu:
        return executor_of("Event", self.device).gpu

    def record(self) -> None:
        """Mark the point after all the work that has been queued so far."""
        executor = executor_of("Event.record", self.device)
        if self.device is None:
            self.device, self._handle = executor.device, executor.gpu.create_event(self._timing)
            weakref.finalize(self, _destroy, executor.gpu, self._handle, os.getpid()).atexit = False
        executor.gpu.record_event(self._handle, executor.streams.compute)

    def query(self) -> bool:
        """Whether the GPU has passed the mark, or there is none."""
        return self.device is None or self._gpu().query_event(self._handle)

    def synchronize(self) -> None:
        if self.device is not None:
            self._gpu().synchronize_event(self._handle)
            executor_of("Event.synchronize", self.device).raise_known_fault()

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to the other. Both must have happened."""
        if not (self._timing and end_event._timing):
            raise ValueError("elapsed_time: both events must be made with enable_timing=True")
        if self.device is None or end_event.device is None:
            raise ValueError("elapsed_time: both events must be recorded first")
        if self.device is not end_event.device:
            raise ValueError(f"elapsed_time: the events are on {self.device} and {end_event.device}")
        if not (self.query() and end_event.query()):
            raise RuntimeError("elapsed_time: both events must have happened; call synchronize() first")
        return self._gpu().elapsed_milliseconds(self._handle, end_event._handle)
