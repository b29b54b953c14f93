"""Many calls as one CUDA graph."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.vm.executor import Call
from minitensor.vm.storage import VmStorage
from minitensor.vm.streams import Streams
from minitensor_kernels.cpu import launcher
from minitensor_kernels.cpu.linking import Linker
from minitensor_kernels.cuda.launcher import Queue, on_stream


class CudaGraph:
    """A graph holds its addresses, so it is captured again whenever a storage has moved."""

    def __init__(self, queue: Queue, streams: Streams, calls: Sequence[tuple[Call, list[Any]]], count: int) -> None:
        linker = Linker()
        for call, operands in calls:
            linker.add(call.launch, operands)
        self._queue, self._streams, self._is_empty = queue, streams, not linker.stages
        self._launch = launcher.assemble(on_stream(linker.stages, streams.capturing), count, releases_gil=True)
        self._addresses: list[int] | None = None
        self._destroy: Callable[[], object] = lambda: None

    def __call__(self, storages: list[VmStorage]) -> None:
        addresses, gpu = [operator.index(storage.address) for storage in storages], self._streams.gpu
        if self._is_empty:
            return
        if addresses != self._addresses:
            self._addresses = None
            self._destroy()
            self._graph = self._queue.with_room(lambda: self._streams.capture(lambda: self._enqueue(addresses)))
            self._destroy = finalizer = weakref.finalize(self, gpu.destroy_graph, self._graph)
            finalizer.atexit, self._addresses = False, addresses
        gpu.launch_graph(self._graph, self._streams.compute)

    def _enqueue(self, addresses: list[int]) -> None:
        if (code := self._launch(addresses)) is not None:
            raise self._streams.gpu.explain(code)
