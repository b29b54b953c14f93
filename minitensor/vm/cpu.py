"""Runs calls in main memory, on the caller's thread."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from minitensor.base.devices import CPU
from minitensor.memory import host
from minitensor.memory.arena import Reservation
from minitensor.vm.device import DeviceExecutor, Rates, Replay
from minitensor.vm.executor import Call
from minitensor.vm.preparing import outline, planned
from minitensor.vm.running import quick_run
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu import launcher, moving, threads
from minitensor_kernels.cpu.linking import Linker
from minitensor_kernels.cpu.plan import CpuPlan
from minitensor_kernels.plan import Launch


class CpuExecutor(DeviceExecutor):
    def lower(self, call: Call) -> tuple[Launch, int]:
        return planned(CpuPlan(), call)

    def workspace_size(self, call: Call) -> int:
        return outline(CpuPlan(), call)

    def join(self, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Replay:
        linker, reached = Linker(), ctypes.c_int64()
        for number, (call, operands) in enumerate(calls):
            if call.op.fault:
                linker.mark(ctypes.addressof(reached), number)
            linker.add(call.launch, operands)
        launch = launcher.assemble(linker.stages, count, releases_gil=True)

        def replay(storages: list[VmStorage]) -> None:
            if (fault := launch(storages)) is not None:
                raise self.failure(calls[reached.value][0], fault)

        return replay

    def rates(self) -> Rates:
        cores = threads.pool().count
        return Rates(
            launches=2e5, operations=150e9 * cores, bytes=18e9 * cores, stored_bytes=4e9, copied_bytes=4e9 * cores
        )

    def reserve(self) -> Reservation:
        moving.copier(1)  # compiled now, since nothing may fail while an arena is moving its occupants
        return host.reserve()

    def move(self, destination: int, source: int, nbytes: int) -> None:
        moving.move(destination, source, nbytes)

    def write(self, storage: VmStorage, offset: int, data: bytes) -> None:
        ctypes.memmove(storage.pin_for_life() + offset, data, len(data))


launcher.expect_operands_of(VmStorage)
cpu_executor = CpuExecutor(CPU, host.allocator)
cpu_executor.run = quick_run(cpu_executor)  # type: ignore[method-assign,assignment]
os.register_at_fork(after_in_child=partial(setattr, cpu_executor, "watcher", None))  # its samples would only pile up
