"""Blocks of a GPU's memory."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from minitensor.memory.allocator import BinAllocator, ExactAllocator
from minitensor.memory.recycling import with_shortcut

if TYPE_CHECKING:
    from minitensor_kernels.cuda.driver import Gpu

_MOST_RETIRED = 256


class GpuMemory:
    """Whatever uses a GPU's memory is ordered with one stream, so a freed piece may be handed out again at once.

    The driver knows nothing of that order. A block that the allocator gives back is only retired, and is freed after a
    wait for the stream.
    """

    def __init__(self, name: str, gpu: Gpu, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._retired: deque[int] = deque()
        parts = name, self._acquire, self._retired.append
        self.allocator = with_shortcut(BinAllocator(*parts)) if gpu.wants_pooling else ExactAllocator(*parts)

    def _acquire(self, size: int) -> int | None:
        # Without pooling every tensor retires a block, and a wait for each would hide any missing event.
        if self._gpu.wants_pooling or len(self._retired) >= _MOST_RETIRED:
            self._free_retired()
        address = self._gpu.allocate(size)
        if address is None and self._retired:
            self._free_retired()
            address = self._gpu.allocate(size)
        return address

    def _free_retired(self) -> None:
        if self._retired:
            self._gpu.synchronize_stream(self._stream)
        while self._retired:
            self._gpu.free(self._retired.popleft())

    def empty_cache(self) -> None:
        self.allocator.empty_cache()
        self.allocator.under_lock(self._free_retired)
