"""What every executor does, and the calls that it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.vm.backing import Backing
from minitensor.vm.storage import VmStorage
from minitensor_kernels.plan import Launch

# The op, its attributes, and for each input its spec, its order tag, and whether it is aligned to 16 bytes.
Key = tuple[Any, ...]

CACHE_SIZE = 8192


def _unprepared(*arguments: object) -> Any:
    raise AssertionError("no executor has prepared this call")


@dataclass(slots=True)
class Call:
    """An op on inputs of known layouts. Once an executor has prepared it, it needs only their storages.

    It never changes. To be frozen would only add microseconds to each new shape.
    """

    op: Op
    attrs: tuple[Any, ...]
    inputs: tuple[Spec | None, ...]
    tags: tuple[Spec | None, ...]  # of the inputs
    aligned: tuple[bool, ...]
    outputs: tuple[Spec, ...]
    mutates: int
    allocations: tuple[tuple[int, Spec | None], ...]  # the size and the tag of each new storage
    operations: int
    traffic: int  # bytes in its inputs and outputs
    mixes_widths: bool  # it reads a wider float beside half precision, such as a 0-dim one, and rounds to half
    # What `prepare` adds:
    run: Callable[[Call, list[Any]], list[VmStorage]] = _unprepared  # its executor's, or a host op's own
    launch: Launch = _unprepared
    workspace_size: int = 0
    origin: str = ""  # in a Graph, where it was traced, since no traceback will tell

    def run_by(self, run: Callable[..., list[VmStorage]], launch: Launch, workspace_size: int) -> Call:
        return Call(*_inferred(self), run, launch, workspace_size, self.origin)  # type: ignore[call-arg]

    def fault(self, value: int) -> Exception:
        """The error for a bad value that its kernel met."""
        assert self.op.fault, f"{self.op.name} reported a fault but has no message for it"
        error = self.op.fault(value, *self.inputs, *self.attrs)
        return type(error)(f"{error}{self.origin}") if self.origin else error


_inferred = attrgetter(*Call.__match_args__[: Call.__match_args__.index("run")])


class Usage(NamedTuple):
    live: int  # bytes
    stored: int = 0  # bytes that a budget has written out, and that are still wanted
    # So far:
    evictions: int = 0  # and spills
    bytes_read: int = 0
    bytes_written: int = 0
    wait_seconds: float = 0.0


class Executor(ABC):
    """Gives calls their effect: by launching kernels, by doing so within a budget, or by recording them."""

    has_values = True  # False if its tensors have only shapes
    can_spill = False  # whether a value may move, or be off the device until it is read
    budget: int | None = None

    @abstractmethod
    def prepare(self, call: Call) -> Call:
        """Make an inferred call ready to run, any number of times."""

    @abstractmethod
    def run(self, call: Call, operands: list[Any]) -> list[VmStorage]:
        """The new storages. `operands` has a storage and an offset for each tensor, and each number."""

    @abstractmethod
    def allocate(self, nbytes: int) -> VmStorage:
        """Bytes that are not initialised."""

    @abstractmethod
    def store(self, storage: VmStorage) -> Backing:
        """A copy off the device."""

    @abstractmethod
    def adopt(self, backing: Backing) -> VmStorage:
        """A storage with the backing's bytes. An executor that can spill reads them only when they are used."""

    def backing_of(self, storage: VmStorage) -> Backing | None:
        """Where its bytes are, if they are off the device until they are next used."""
        return None

    @abstractmethod
    def usage(self) -> Usage: ...


prepared: dict[Key, Call] = mode.EAGER.calls  # a trace has its own


def remember(key: Key, call: Call) -> Call:
    if len(calls := mode.current().interceptor.calls) >= CACHE_SIZE:
        calls.clear()  # keeping an order of use would tax every hit, and preparing again compiles nothing
    calls[key] = call
    return call


@contextmanager
def prepared_apart() -> Iterator[None]:
    """The block has none of the prepared calls. They come back unless it clears its own, as a new setting does."""
    before = prepared.copy()
    try:
        prepared.clear()
        prepared[()] = Call.__new__(Call)  # no call has this key
        yield
    finally:
        are_still_good = () in prepared
        prepared.clear()
        prepared.update(before if are_still_good else {})
