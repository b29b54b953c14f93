"""Queues prepared calls on a GPU, and reports at the next synchronisation what its kernels found wrong."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.memory import available
from minitensor.memory.arena import Reservation
from minitensor.memory.cuda import GpuMemory
from minitensor.vm import verdicts
from minitensor.vm.backing import HostBacking, SpillBacking
from minitensor.vm.cuda_graph import CudaGraph
from minitensor.vm.device import DeviceExecutor, Rates, Replay, tf32
from minitensor.vm.executor import Call
from minitensor.vm.preparing import outline, planned
from minitensor.vm.running import quick_run
from minitensor.vm.spill import host_share
from minitensor.vm.storage import VmStorage
from minitensor.vm.streams import Streams
from minitensor_kernels.cuda.driver import STUCK_TAG, CudaError, Gpu
from minitensor_kernels.cuda.launcher import Queue
from minitensor_kernels.cuda.plan import CudaPlan
from minitensor_kernels.plan import Launch

_FaultRecord = ctypes.c_int64 * 2  # the tag of a call, and the bad value that it met
_RECORD_BYTES = ctypes.sizeof(_FaultRecord)
_NO_TAG = -1
_MOST_STEPS = 256  # of an overlapping move; past this it is quicker to go by way of the host


class CudaExecutor(DeviceExecutor):
    def __init__(self, device: device, gpu: Gpu, allocate_pinned: Callable[[int], VmStorage]) -> None:
        self.gpu, self.streams, self._allocate_pinned = gpu, Streams(gpu, allocate_pinned), allocate_pinned
        self.link = self.streams
        self.memory = GpuMemory(str(device), gpu, self.streams.compute)
        super().__init__(device, self.memory.allocator)
        self.run = quick_run(self)  # type: ignore[method-assign,assignment]
        record, report = gpu.allocate(_RECORD_BYTES), gpu.allocate_pinned(_RECORD_BYTES)
        if record is None or report is None:
            raise OutOfMemoryError(f"{device} is out of memory before its first tensor; is another process using it?")
        gpu.clear(record, _RECORD_BYTES, self.streams.compute)
        self.queue, self._report = Queue(gpu, self.streams.compute, record), report
        self.queue.allows = partial(verdicts.allows, gpu, device.index or 0)
        self.queue.require = partial(verdicts.require, gpu, device.index or 0)
        self.queue.make_room = self.empty_cache
        self._aside = gpu.create_stream()  # for looking at the record without waiting for other work
        self._tags: dict[tuple[Any, ...], tuple[int, Call]] = {}  # from 1, in order, for the calls that can fault
        self._tagging, self._checking = threading.RLock(), threading.RLock()

    def lower(self, call: Call) -> tuple[Launch, int]:
        key = call.op, call.inputs, call.attrs, call.origin
        with self._tagging:
            tag = self._tags.setdefault(key, (len(self._tags) + 1, call))[0] if call.op.fault else _NO_TAG
        return planned(self._plan(tag), call)

    def workspace_size(self, call: Call) -> int:
        return outline(self._plan(_NO_TAG), call)

    def _plan(self, tag: int) -> CudaPlan:
        return CudaPlan(self.queue, tag, tf32_matmul=tf32["matmul"], tf32_convolution=tf32["convolution"])

    def failure(self, call: Call, code: int) -> Exception:
        error = self.gpu.explain(code)
        return type(error)(f"{call.op.name}: {error}")

    def join(self, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Replay:
        return CudaGraph(self.queue, self.streams, calls, count)

    def synchronize(self) -> None:
        """Wait for all queued work, and raise the error of an op that met a bad value."""
        record, stream = self.queue.fault_record, self.streams.compute
        with self._checking:
            ctypes.memset(self._report, 0, _RECORD_BYTES)
            self.gpu.copy(self._report, record, _RECORD_BYTES, "to_host", stream)
            self.streams.drain()
            tag, value = _FaultRecord.from_address(self._report)
            if not tag:
                return
            self.gpu.clear(record, _RECORD_BYTES, stream)
        if tag == STUCK_TAG:
            raise CudaError(f"a kernel on {self.device} gave up waiting for its data, so results since are undefined")
        _, call = list(self._tags.values())[tag - 1]
        error, op = call.fault(value), call.op
        error.add_note(f"{self.device} met this earlier, as it ran {op.name}; what came of that call is undefined.")
        raise error

    def raise_known_fault(self) -> None:
        """If a kernel has already reported a bad value, synchronise and raise its error. Otherwise wait for nothing."""
        with self._checking:
            ctypes.memset(self._report, 0, _RECORD_BYTES)
            self.gpu.copy(self._report, self.queue.fault_record, _RECORD_BYTES, "to_host", self._aside)
            self.gpu.synchronize_stream(self._aside)
            if _FaultRecord.from_address(self._report)[0]:
                self.synchronize()

    def empty_cache(self) -> None:
        self.wait()
        self.memory.empty_cache()

    def rates(self) -> Rates:
        units = self.gpu.properties.multi_processor_count
        return Rates(launches=1e5, operations=1.5e12 * units, bytes=18e9 * units, stored_bytes=20e9)

    def free_bytes(self) -> int:
        return available.less_margin(self.gpu.memory_info()[0])

    def reserve(self) -> Reservation:
        return self.gpu.reserve(self.gpu.properties.total_memory)

    def move(self, destination: int, source: int, nbytes: int) -> None:
        step = abs(source - destination)  # a copy on a GPU must not overlap itself
        if nbytes > _MOST_STEPS * step:
            try:
                on_host = self.host_backing(nbytes)  # and never in a file, which can fail
            except OutOfMemoryError:
                pass
            else:
                on_host.write(self.span(source, nbytes)).wait()
                return on_host.read(self.span(destination, nbytes)).wait()
        for done in range(0, nbytes, step):
            self.gpu.copy(destination + done, source + done, min(step, nbytes - done), "within", self.streams.compute)
        return None

    def host_backing(self, nbytes: int) -> HostBacking:
        return HostBacking(self._allocate_pinned(nbytes), self.synchronize)

    def new_backing(self, nbytes: int) -> HostBacking | SpillBacking:
        return host_share.new_backing(nbytes, self.host_backing)

    def write(self, storage: VmStorage, offset: int, data: bytes) -> None:
        stage = self.streams.stage(len(data))
        ctypes.memmove(stage.address, data, len(data))
        self.streams.transfer(self.span(storage.pin_for_life() + offset, len(data)), stage).wait()

    def follow_borrowers(self) -> None:
        self.streams.follow_all()

    def wait(self) -> None:
        self.streams.drain()
