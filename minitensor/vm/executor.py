"""Runs prepared calls on the caller's thread."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from minitensor.base.devices import device
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.memory import host
from minitensor.memory.allocator import BinAllocator
from minitensor.memory.arena import Reservation
from minitensor.memory.statistics import Statistics
from minitensor.vm.backing import Backing, HostBacking, SpillBacking
from minitensor.vm.io import Link, Span
from minitensor.vm.storage import VmStorage
from minitensor_kernels.cpu import launcher, moving, threads
from minitensor_kernels.cpu.linking import Linker
from minitensor_kernels.cpu.plan import CpuPlan
from minitensor_kernels.plan import Launch, Plan

if TYPE_CHECKING:
    from minitensor.vm.remat.executor import RematExecutor


class Runner(Protocol):
    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]: ...


@dataclass(frozen=True, slots=True)
class Call:
    op: Op
    attrs: tuple[Any, ...]
    tags: tuple[Spec | None, ...]  # of the inputs
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec, ...]
    mutates: int
    allocations: tuple[tuple[int, Spec | None], ...]  # the size and the tag of each new storage
    workspace_size: int
    launch: Launch
    executor: Runner
    operations: int = 0
    traffic: int = 0  # bytes in its inputs and outputs
    mixes_widths: bool = False  # it reads a wider float beside half precision, such as a 0-dim one, and rounds to half


# A key is the op, its attributes, and for each input its spec, its order tag, and whether it is aligned to 16 bytes.
prepared: dict[tuple[Any, ...], Call] = {}
CACHE_SIZE = 8192
# Whether a GPU may round float32 inputs to TF32. Prepared calls have this built in.
tf32 = {"matmul": False, "convolution": True}


def remember(key: tuple[Any, ...], call: Call) -> Call:
    if len(prepared) >= CACHE_SIZE:
        prepared.clear()  # keeping an order of use would tax every hit, and preparing again compiles nothing
    prepared[key] = call
    return call


class Timer(Protocol):
    def __call__(self, call: Call, launch: Callable[[], Any], kind: str | None, module: str | None) -> Any:
        """Launch the call, and return what that does. It works out a `kind` or a `module` that is None."""


class Rates(NamedTuple):
    """A device's rough speeds, a second, for choosing what to recompute. They are not measured, so choices repeat."""

    launches: float
    operations: float
    bytes: float  # read and written by kernels
    stored_bytes: float  # written to a backing, or read from one

    def seconds(self, call: Call) -> float:
        return 1 / self.launches + call.operations / self.operations + call.traffic / self.bytes


class Executor:
    """A device's memory and kernels. No op knows more of its device than the plan that it is handed."""

    timer: ClassVar[Timer | None] = None  # the profiler's, for every device
    can_spill = False  # whether a value may move, or be off the device until it is read
    link: Link | None = None

    def __init__(self, device: device, allocator: BinAllocator) -> None:
        self.device, self.allocator = device, allocator
        self.remat: RematExecutor | None = None  # its "+remat" side, once that is in use
        # Told of each call on either side, and whether it is a replay, while it still has its workspace.
        self.watcher: Callable[[Call, bool], None] | None = None

    def new_plan(self, op: Op, arguments: tuple[Any, ...]) -> Plan:
        """`arguments` are the call's input specs and attributes."""
        return CpuPlan()

    def allocate(self, nbytes: int) -> VmStorage:
        return VmStorage(self.allocator.allocate(nbytes), nbytes, True, None, self.device)

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        """`operands` has a storage and an offset for each tensor, and each number. It keeps them alive meanwhile."""
        results = []
        for nbytes, tag in call.allocations:
            results.append(VmStorage(self.allocator.allocate(nbytes), nbytes, True, tag, self.device))
        operands += results
        # A launch takes anything with an address, and nothing else ever sees the workspace, so it needs no storage.
        if workspace := call.workspace_size and self.allocator.allocate(call.workspace_size):
            operands.append(workspace)
        try:
            if self.timer is None:
                fault = call.launch(operands)
            else:
                fault = self.timer(call, partial(call.launch, operands), None, None)
            if fault is not None:
                raise self.failure(call, fault)
            if self.watcher is not None:
                self.watcher(call, False)
        except OverflowError:
            raise overflow(call, operands) from None
        finally:
            if workspace:
                workspace.release(workspace)
        return results

    def failure(self, call: Call, value: int) -> Exception:
        """The error for a launch that returned this value."""
        assert call.op.fault, f"{call.op.name} reported a fault but has no message for it"
        return call.op.fault(value, *call.inputs, *call.attrs)

    def join(self, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Callable[[list[VmStorage]], None]:
        """Many calls as one function of `count` storages. Their operands are numbers, and Places in those storages."""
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

    # Counters

    def statistics(self) -> Statistics:
        if self.remat:
            self.remat.collect()
        return self.allocator.statistics()

    def reset_peaks(self) -> None:
        self.statistics()
        self.allocator.reset_peaks()

    def empty_cache(self) -> None:
        if self.remat:
            self.remat.empty_cache()
        self.return_free_blocks()

    def return_free_blocks(self) -> None:
        self.allocator.empty_cache()

    # Raw bytes, for offloading and for the remat side. On a GPU these are queued in order with the kernels.

    def rates(self) -> Rates:
        cores = threads.pool().count
        return Rates(launches=2e5, operations=150e9 * cores, bytes=18e9 * cores, stored_bytes=1.5e9)

    def reserve(self) -> Reservation:
        moving.copier(1)  # compiled now, since nothing may fail while an arena is moving its occupants
        return host.reserve()

    def move(self, destination: int, source: int, nbytes: int) -> None:
        """The two may overlap if the destination is the lower."""
        moving.move(destination, source, nbytes)

    def span(self, address: int, nbytes: int, owner: object = None) -> Span:
        return Span(operator.index(address), nbytes, owner, self.link)

    def host_backing(self, nbytes: int) -> HostBacking:
        return HostBacking(self.allocate(nbytes))

    def new_backing(self, nbytes: int) -> HostBacking | SpillBacking:
        return SpillBacking(nbytes)

    def write_out(self, source: Span) -> Backing:
        backing = self.new_backing(source.nbytes)
        backing.write(source).wait()
        return backing

    def store(self, storage: VmStorage) -> Backing:
        """A copy off the device."""
        return self.write_out(self.span(storage.address, storage.nbytes, storage))

    def adopt(self, backing: Backing) -> VmStorage:
        """A storage with the backing's bytes. An executor that can spill reads them only when they are used."""
        storage = self.allocate(backing.nbytes)
        backing.read(self.span(storage.address, storage.nbytes, storage)).wait()
        return storage

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def wait(self) -> None:
        """For all queued work."""


def overflow(call: Call, operands: list[Any]) -> OverflowError:
    numbers = [x for x in operands if isinstance(x, int) and not -(2**63) <= x < 2**63]
    return OverflowError(f"{call.op.name}: {numbers[0]} does not fit in 64 bits")
