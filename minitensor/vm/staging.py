"""Transfers between a GPU and a file, through two buffers of pinned memory: one is copied while the file has the other.

Whoever does the work, the I/O thread or the caller, waits for the GPU itself. So a transfer has buffers only while it
runs, any number may be started, and later kernels need no event.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from minitensor.vm import io
from minitensor.vm.io import FileAccess, FileTransfer, Span
from minitensor_kernels.cuda.driver import CudaError, Direction, Gpu


class _Part(NamedTuple):
    start: int
    address: int  # on the GPU
    stage: Span


class _Kernels:
    """Those that a transfer follows: all that were queued at its start, or with no start, at its wait."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu, self._stream, self._process = gpu, stream, os.getpid()
        self._event: int | None = None

    def mark(self) -> None:
        self._event = self._gpu.create_event()
        self._gpu.record_event(self._event, self._stream)

    def wait(self) -> None:
        if self._event is None:
            self._gpu.synchronize_stream(self._stream)
        else:
            self._gpu.synchronize_event(self._event)

    def forget(self) -> None:
        event, self._event = self._event, None
        if event is not None and self._process == os.getpid():
            with suppress(CudaError):
                self._gpu.destroy_event(event)


class _StagedTransfer(FileTransfer):
    def __init__(self, kernels: _Kernels, work: Callable[[_Kernels], None]) -> None:
        super().__init__(partial(work, kernels))
        self._kernels = kernels

    def _begin(self) -> None:
        self._kernels.mark()
        super()._begin()

    def _stop(self) -> None:
        super()._stop()
        self._kernels.forget()

    def finish(self) -> None:
        self._kernels.forget()
        super().finish()


class Staging:
    def __init__(self, gpu: Gpu, compute: int, stage: Callable[[int], Span]) -> None:
        self._gpu, self._compute, self._stage = gpu, compute, stage
        self._stream = gpu.create_stream()  # it waits for no event, so no transfer is held up by another's kernels

    def from_file(self, read: FileAccess, into: Span) -> FileTransfer:
        return _StagedTransfer(_Kernels(self._gpu, self._compute), partial(self._fill, read, into))

    def to_file(self, write: FileAccess, source: Span) -> FileTransfer:
        return _StagedTransfer(_Kernels(self._gpu, self._compute), partial(self._drain, write, source))

    def _fill(self, read: FileAccess, into: Span, kernels: _Kernels) -> None:
        parts = self._parts(into)
        try:
            for start, address, stage in parts:
                read(stage, start)
                kernels.wait()
                self._copy_next(address, stage.address, stage.nbytes, "to_device")
        finally:
            self._gpu.synchronize_stream(self._stream)

    def _drain(self, write: FileAccess, source: Span, kernels: _Kernels) -> None:
        kernels.wait()
        parts = self._parts(source)
        try:
            for earlier, part in zip([None, *parts], parts, strict=False):
                self._copy_next(part.stage.address, part.address, part.stage.nbytes, "to_host")
                if earlier:
                    write(earlier.stage, earlier.start)
        finally:
            self._gpu.synchronize_stream(self._stream)
        write(parts[-1].stage, parts[-1].start)

    def _parts(self, span: Span) -> list[_Part]:
        starts = range(0, max(span.nbytes, 1), io.STAGE_BYTES)
        sizes = [min(span.nbytes - start, io.STAGE_BYTES) for start in starts]
        stages = [self._stage(size) for size in sizes[:2]]
        return [_Part(start, span.address + start, stages[n % 2].part(0, sizes[n])) for n, start in enumerate(starts)]

    def _copy_next(self, destination: int, source: int, nbytes: int, direction: Direction) -> None:
        """Wait for the copy before, which frees the other buffer, and queue this one."""
        self._gpu.synchronize_stream(self._stream)
        if nbytes:
            self._gpu.copy(destination, source, nbytes, direction, self._stream)
