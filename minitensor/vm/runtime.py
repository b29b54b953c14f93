"""Finds the executor of a device, or of a call. CUDA, and all the code that needs it, is loaded on first use."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from minitensor.base import devices, mode
from minitensor.base.devices import CPU, device
from minitensor.base.forking import fork_safe
from minitensor.base.notices import warn_once
from minitensor.base.op import Op
from minitensor.memory.allocator import BinAllocator
from minitensor.memory.statistics import Statistics
from minitensor.vm import fusion
from minitensor.vm.budgets import Budgets, Size, names_for
from minitensor.vm.cpu import cpu_executor
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.executor import Call, Executor, Key, prepared, prepared_apart, remember
from minitensor.vm.meta import meta_executor
from minitensor.vm.preparing import infer, on_pairs
from minitensor.vm.remat.exclusion import exclusively
from minitensor.vm.remat.executor import RematExecutor
from minitensor.vm.storage import VmStorage

if TYPE_CHECKING:
    from minitensor.vm.cuda import CudaExecutor
    from minitensor_kernels.cuda.driver import Driver

_starting = fork_safe(threading.RLock())


def _chosen_driver() -> Driver:
    if (choice := os.environ.get("MINITENSOR_CUDA", "")) not in ("", "emulated"):
        raise RuntimeError(f"MINITENSOR_CUDA is {choice!r}: set it to 'emulated', or unset it to use a real GPU")
    if choice:
        if not importlib.util.find_spec("numba_cuda"):
            raise RuntimeError("the CUDA emulator needs the cuda extra: pip install '.[cuda]' in minitensor's folder")
        from minitensor_kernels.cuda.emulator import EmulatedDriver

        return EmulatedDriver()
    from minitensor_kernels.cuda.bindings import BindingsDriver

    return BindingsDriver()


class Cuda:
    """A driver, and everything that has been made with it."""

    def __init__(self, driver: Driver | None = None) -> None:
        self._driver, self._process = driver, os.getpid()
        self.executors: dict[device, CudaExecutor] = {}
        self.remat_executors: dict[device, RematExecutor] = {}
        self.pinned: BinAllocator | None = None

    @property
    def is_inherited(self) -> bool:
        return self._driver is not None and self._process != os.getpid()

    def driver(self) -> Driver:
        if self.is_inherited:
            raise RuntimeError(
                "CUDA cannot be used in a process forked from one that had started it; "
                "use multiprocessing's 'spawn' start method, or fork before the first use of CUDA"
            )
        with _starting:
            if self._driver is None:
                self._driver, self._process = _chosen_driver(), os.getpid()
            return self._driver

    def device_count(self) -> int:
        try:
            return self.driver().device_count()
        except RuntimeError:
            return 0

    def index_of(self, gpu: device) -> int:
        count = self.driver().device_count()
        if gpu.index is None or gpu.index >= count:
            raise RuntimeError(f"there is no device '{gpu}': the driver sees {count} GPU{'s' * (count != 1)}")
        return gpu.index

    def executor(self, gpu: device) -> CudaExecutor:
        if gpu not in self.executors or self.is_inherited:
            index = self.index_of(gpu)
            from minitensor.vm.cuda import CudaExecutor

            with _starting:
                if gpu not in self.executors:
                    self.executors[gpu] = CudaExecutor(gpu, self.driver().gpu(index), self._take_pinned)
        return self.executors[gpu]

    def allocate_pinned(self, nbytes: int) -> VmStorage:
        return plain_executor(CPU).allocate(nbytes) if _stand_in else self._take_pinned(nbytes)

    def _take_pinned(self, nbytes: int) -> VmStorage:
        if self.pinned is None or self.is_inherited:
            gpu = self.executor(next(iter(self.executors), devices.current.gpu)).gpu
            with _starting:
                self.pinned = self.pinned or BinAllocator("pinned memory", gpu.allocate_pinned, gpu.free_pinned)
        return VmStorage(self.pinned.allocate(nbytes), nbytes, True)

    def is_pinned(self, storage: VmStorage) -> bool:
        pinned = self.pinned
        return storage.owned and storage.device is CPU and pinned is not None and pinned.owns(storage.memory)


cuda = Cuda()
_EXECUTORS = {executor.device: executor for executor in (cpu_executor, meta_executor)}
_remat_executors: dict[device, RematExecutor] = {}  # by both names of their devices. Those of GPUs belong to `cuda`
budgets = Budgets.from_environment()
_stand_in: Callable[[DeviceExecutor], DeviceExecutor] | None = None  # these two differ in a dry run
_make_remat: Callable[..., RematExecutor] = RematExecutor


def plain_executor(where: device) -> DeviceExecutor:
    """That of the device itself, with no budget."""
    executor = _EXECUTORS.get(where._plain) or cuda.executor(where._plain)
    return _stand_in(executor) if _stand_in else executor


def remat_executor(where: device) -> RematExecutor:
    plain = plain_executor(where)
    table = cuda.remat_executors if where.type == "cuda" else _remat_executors
    if where not in table:
        with exclusively:
            if where not in table:
                executor = _make_remat(plain, _bytes_for(budgets.size_for(plain.device), plain))
                table |= {executor.device: executor, plain.device: executor.for_plain_device()}
    return table[where]


def remat_executors(where: device | None = None) -> list[RematExecutor]:
    """One for each budget that is in use, on one device or on all."""
    in_use = [*_remat_executors.values(), *(() if cuda.is_inherited else cuda.remat_executors.values())]
    return [x for x in in_use if x.device.rematable and (where is None or x.plain.device is where._plain)]


def executor_for(where: device) -> Executor:
    if stand_in := mode.current().interceptor.executor:
        return stand_in
    is_under_budget = where.rematable or (budgets.covered and budgets.covers(where))
    return remat_executor(where) if is_under_budget else plain_executor(where)


def can_spill(where: device) -> bool:
    """Whether the device's own executor can. A trace asks this, as what it records will run there."""
    with mode.using(interceptor=mode.EAGER):
        return executor_for(where).can_spill


# Budgets


def _bytes_for(size: Size, plain: DeviceExecutor, in_use: int = 0) -> int | None:
    return plain.free_bytes() + in_use if size == "auto" else size


def set_budgets(wanted: Budgets, devices: Sequence[device] | None = None) -> None:
    """It works out the sizes of these devices afresh, or of all. If one of them refuses, none has changed."""
    global budgets
    with exclusively, ExitStack() as undo:
        for executor in remat_executors():
            if devices is None or not set(devices).isdisjoint(names_for(executor.plain.device)):
                undo.callback(executor.set_budget, executor.budget)
                size, in_use = wanted.size_for(executor.plain.device), executor.residents.arena.space.committed
                executor.set_budget(_bytes_for(size, executor.plain, in_use))
        undo.pop_all()
        if wanted.covered != budgets.covered:
            prepared.clear()
        budgets = wanted


def bypass_budgets() -> None:
    """For a loader's worker. Its new tensors are plain, and it can still read those that it has inherited."""
    RematExecutor.is_bypassed = True


def warn_of_idle_budget() -> None:
    if budgets.limits_any and not any(executor.residents.largest for executor in remat_executors()):
        warn_once(
            "remat: a budget is set, but no tensor has ever been under it, so it limits nothing; "
            "name the device, as in remat.set_budget(size, devices=['cpu']), before the model is made"
        )


# Calls


def prepare(key: Key) -> Call:
    """A call runs where its outputs are."""
    if (real := on_pairs(key)) is not key:  # `apply` must never find a complex call, as it has to lower them
        return prepared.get(real) or prepare(real)
    call = infer(key)
    return remember(key, executor_for(call.outputs[0].device).prepare(call))


def call_on(op: Op, attrs: tuple[Any, ...], inputs: Sequence[Any]) -> tuple[Call, list[Any]]:
    """From Reads and numbers, the prepared call and its operands."""
    key = fusion.key_of(op, attrs, inputs)
    return prepared.get(key) or prepare(key), fusion.operands_of(inputs)


# A device's counters, which cover its "+remat" side too


def statistics(where: device) -> Statistics:
    for executor in remat_executors(where):
        executor.collect()
    return plain_executor(where).allocator.statistics()


def reset_peaks(where: device) -> None:
    statistics(where)
    plain_executor(where).allocator.reset_peaks()


def empty_cache(where: device) -> None:
    for executor in remat_executors(where):
        executor.empty_cache()
    plain_executor(where).empty_cache()


@contextmanager
def using_driver(driver: Driver | None) -> Iterator[None]:
    """For tests and benchmarks: run with this driver, or with None choose one afresh. Tensors must not cross over."""
    global cuda
    before, cuda = (cuda, devices.current.gpu), Cuda(driver)
    devices.current.gpu = device("cuda", 0)
    prepared.clear()
    try:
        yield
    finally:
        cuda, devices.current.gpu = before
        prepared.clear()


@contextmanager
def standing_in(
    plain: Callable[[DeviceExecutor], DeviceExecutor], remat: Callable[..., RematExecutor], wanted: Budgets
) -> Iterator[None]:
    """For a dry run: each device has other executors for the block, with budgets and prepared calls of their own."""
    global _stand_in, _make_remat, _remat_executors, budgets
    before = _stand_in, _make_remat, _remat_executors, cuda.remat_executors, budgets
    with prepared_apart():
        try:
            _stand_in, _make_remat, _remat_executors, cuda.remat_executors, budgets = plain, remat, {}, {}, wanted
            yield
        finally:
            _stand_in, _make_remat, _remat_executors, cuda.remat_executors, budgets = before


def _forget_calls_on_gpus() -> None:
    """A prepared call would reach the parent's driver with no check."""
    if cuda.executors:
        prepared.clear()


os.register_at_fork(after_in_child=_forget_calls_on_gpus)
