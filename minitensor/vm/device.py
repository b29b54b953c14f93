"""What the executors of devices have in common. A new device fills in the abstract methods."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol

from minitensor.base.devices import device
from minitensor.base.spec import Spec
from minitensor.memory import available
from minitensor.memory.allocator import BinAllocator
from minitensor.memory.arena import Reservation
from minitensor.vm.backing import Backing, HostBacking, SpillBacking
from minitensor.vm.executor import Call, Executor, Usage
from minitensor.vm.io import Link, Span
from minitensor.vm.storage import ForeignMemory, VmStorage
from minitensor_kernels.plan import Launch

_new = object.__new__

Replay = Callable[[list[VmStorage]], None]

# Whether a GPU may round float32 inputs to TF32. Prepared calls have this built in.
tf32 = {"matmul": False, "convolution": True}


class Timer(Protocol):
    def __call__(self, call: Call, launch: Callable[[], Any], kind: str | None, module: str | None) -> Any:
        """Launch the call, and return what that does. It works out a `kind` or a `module` that is None."""


class Rates(NamedTuple):
    """A device's rough speeds, a second, for choosing what to recompute. They are not measured, so choices repeat."""

    launches: float
    operations: float
    bytes: float  # read and written by kernels
    stored_bytes: float  # written to a backing, or read from one
    copied_bytes: float = math.inf  # the same for all cores together, where transfers take their time from the kernels

    def seconds(self, call: Call) -> float:
        return 1 / self.launches + call.operations / self.operations + call.traffic / self.bytes


class DeviceExecutor(Executor):
    """A device's memory and kernels. No op knows more of its device than the plan that it is handed."""

    timer: ClassVar[Timer | None] = None  # the profiler's, for every device
    link: Link | None = None  # its way to main memory, unless it works there

    def __init__(self, device: device, allocator: BinAllocator, storage_type: type[VmStorage] = VmStorage) -> None:
        self.device, self.allocator, self.storage_type = device, allocator, storage_type
        # Told of each launch, and whether it is a replay, while it still has its workspace.
        self.watcher: Callable[[Call, bool], None] | None = None

    # Calls

    def prepare(self, call: Call) -> Call:
        if call.op.host:
            return replace(call, run=call.op.host)
        return call.run_by(self.run, *self.lower(call))

    def allocate(self, nbytes: int, tag: Spec | None = None) -> VmStorage:
        # This is `VmStorage(piece, ...)`, at half the cost.
        piece, storage = self.allocator.allocate(nbytes), _new(self.storage_type)
        storage.__del__ = MethodType(piece.release, piece)
        storage.memory, storage.address, storage.nbytes = piece, piece.address, nbytes
        storage.owned, storage.delete_hooks = True, ()
        storage.tag, storage.device = tag, self.device
        return storage

    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        results = []
        for nbytes, tag in call.allocations:
            results.append(self.allocate(nbytes, tag))
        operands += results
        if not call.workspace_size:
            self.launch(call, operands)
            return results
        # Nothing else ever sees the workspace, so it needs no storage.
        operands.append(workspace := self.allocator.allocate(call.workspace_size))
        try:
            self.launch(call, operands)
        finally:
            workspace.release(workspace)
        return results

    def launch(self, call: Call, operands: list[Any], is_replay: bool = False) -> None:
        """`operands` go on with the outputs and the workspace. Anything with an address will do for a storage."""
        try:
            if self.timer is None:
                fault = call.launch(operands)
            else:
                fault = self.timer(call, partial(call.launch, operands), "recomputed" if is_replay else None, None)
        except OverflowError:
            self.refuse_number(call, operands)
        if fault is not None:
            raise self.failure(call, fault)
        if self.watcher is not None:
            self.watcher(call, is_replay)

    @staticmethod
    def refuse_number(call: Call, operands: list[Any]) -> NoReturn:
        number = next(x for x in operands if isinstance(x, int) and not -(2**63) <= x < 2**63)
        raise OverflowError(f"{call.op.name}: {number} does not fit in 64 bits") from None

    def failure(self, call: Call, value: int) -> Exception:
        """The error for a launch that returned this value."""
        return call.fault(value)

    @abstractmethod
    def lower(self, call: Call) -> tuple[Launch, int]:
        """Its launch, and the size of its workspace. As a rule, `preparing.planned` with the device's plan."""

    def workspace_size(self, call: Call) -> int:
        """For a dry run, so override it to compile nothing."""
        return self.lower(call)[1]

    @abstractmethod
    def join(self, calls: Sequence[tuple[Call, list[Any]]], count: int) -> Replay:
        """Many calls as one function of `count` storages. Their operands are numbers, and Places in those storages."""

    @abstractmethod
    def rates(self) -> Rates: ...

    def wait(self) -> None:
        """For all queued work."""

    def follow_borrowers(self) -> None:
        """Have later work wait for whatever other libraries have queued."""

    # Memory. On a GPU, moves and writes are queued in order with the kernels.

    def storage_at(self, address: int, nbytes: int, owner: object, tag: Spec | None = None) -> VmStorage:
        """Bytes that `owner` keeps in place."""
        return self.storage_type(ForeignMemory(address, owner, True), nbytes, False, tag, self.device)

    def on_repointing(self, storage: Any) -> None:
        """A one-side storage is about to be pointed at other bytes with the same values."""

    def usage(self) -> Usage:
        return Usage(self.allocator.statistics().live)

    def empty_cache(self) -> None:
        self.allocator.empty_cache()

    def free_bytes(self) -> int:
        """What the system could still give, less a margin for the rest of the process. What it holds is not counted."""
        return available.less_margin(available.mappable())

    @abstractmethod
    def reserve(self) -> Reservation: ...

    @abstractmethod
    def move(self, destination: int, source: int, nbytes: int) -> None:
        """The two may overlap if the destination is the lower."""

    @abstractmethod
    def write(self, storage: VmStorage, offset: int, data: bytes) -> None: ...

    # Backings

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
        return self.write_out(self.span(storage.address, storage.nbytes, storage))

    def adopt(self, backing: Backing) -> VmStorage:
        storage = self.allocate(backing.nbytes)
        backing.read(self.span(storage.address, storage.nbytes, storage)).wait()
        return storage
