"""A point in a GPU's queue of kernels."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import TYPE_CHECKING

from minitensor.base.devices import device
from minitensor.vm import runtime

if TYPE_CHECKING:
    from minitensor_kernels.cuda.driver import Gpu


def _destroy(gpu: Gpu, handle: int, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(RuntimeError):  # a GPU that has failed refuses this too
            gpu.destroy_event(handle)


class Event:
    """It asks for its executor at each use, so that a forked child gets that error and never reaches the driver."""

    def __init__(self, device: device, timing: bool = False) -> None:
        executor = runtime.cuda.executor(device._plain)
        self.device, self._handle = executor.device, executor.gpu.create_event(timing)
        weakref.finalize(self, _destroy, executor.gpu, self._handle, os.getpid()).atexit = False

    def record(self) -> None:
        executor = runtime.cuda.executor(self.device)
        executor.gpu.record_event(self._handle, executor.streams.compute)

    def query(self) -> bool:
        return runtime.cuda.executor(self.device).gpu.query_event(self._handle)

    def synchronize(self) -> None:
        executor = runtime.cuda.executor(self.device)
        executor.gpu.synchronize_event(self._handle)
        executor.raise_known_fault()

    def milliseconds_to(self, end: Event) -> float:
        return runtime.cuda.executor(self.device).gpu.elapsed_milliseconds(self._handle, end._handle)
